"""`Kernel`: the caller's own CUDA source, launched on any library's arrays and a handle's stream."""

from __future__ import annotations

import math
import numbers
import re
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cydnn._calls.companion import Work
from cydnn._calls.failures import not_supported
from cydnn._calls.operands import operands
from cydnn._kernels import launcher, packing
from cydnn.runtime import compiler, devices, memory
from cydnn.runtime.arguments import as_int_in
from cydnn.runtime.dtypes import as_dtype, as_element
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, Error, named
from cydnn.runtime.layouts import Ints, as_ints
from cydnn.typing import Array, IntsLike

if TYPE_CHECKING:
    from cydnn._calls.extents import Snapshot
    from cydnn.descriptors.handle import Handle

_MARK = b"cydnn signature:"
_ANY_CAPABILITY = 8, 0  # to check a source on the reference device


class _Parameter(NamedTuple):
    """What signature.cuh tells of a parameter. The kind is NumPy's, or "?" for any other type."""

    is_pointer: bool
    is_const: bool
    kind: str
    size: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return as_dtype("bfloat16" if self.kind == "V" else f"{self.kind}{self.size}")

    def __str__(self) -> str:
        if self.kind == "?" and self.is_pointer:
            return "a pointer"
        name = self.dtype.name if self.kind != "?" else f"{self.size} bytes"
        return f"a pointer to {name}" if self.is_pointer else name


class _Loaded(NamedTuple):
    """A kernel on one device, with the bytes of shared memory that it declares and that a block has."""

    function: int
    parameters: list[_Parameter]
    static_shared: int = 0
    most_shared: int = (1 << 31) - 1


class Kernel:
    """The `__global__` function `name` of CUDA C++ source. A template is named as in "axpy<float>".

    `kernel(grid, block, *arguments)` is C's `kernel<<<grid, block>>>(arguments)`. Each argument is
    checked against its parameter's type, but extents are not. On the reference device,
    `reference(*arguments)` runs instead, with NumPy arrays.
    """

    def __init__(
        self, source: str, name: str, *, reference: Callable[..., object] | None = None
    ) -> None:
        if not (isinstance(source, str) and isinstance(name, str)):
            raise ArgumentTypeError("a Kernel takes its source and its name as strings")
        self.source, self.name, self.reference = source, name, reference
        self._loaded: dict[tuple[int, str, str], _Loaded] = {}

    def __repr__(self) -> str:
        return f"<Kernel {self.name}>"

    def _load(self, device: int) -> _Loaded:
        from cuda.pathfinder import find_nvidia_header_directory

        on_gpu = device != devices.CPU
        capability = devices.properties(device).capability if on_gpu else _ANY_CAPABILITY
        headers = "#include" in self.source and find_nvidia_header_directory("cudart")
        text = f"{self.source}\n{packing.text_of('signature.cuh')}\nCYDNN_DESCRIBE({self.name})\n"
        options = (("include_path", headers),) if headers else ()
        compiled = compiler.compile_source(text, self.name, capability, options)
        found = re.search(re.escape(_MARK) + rb"\x00(.)", compiled.cubin, re.DOTALL)
        assert found
        rows = compiled.cubin[found.end() + 2 : found.end() + 2 + 8 * found[1][0]]
        parameters = [
            _Parameter(a, b, c.decode(), d) for a, b, c, d in struct.iter_unpack("??cxi", rows)
        ]
        if not on_gpu:
            return _Loaded(0, parameters)
        function = compiler.load(compiled, device)
        return _Loaded(function, parameters, *compiler.allow_all_shared_memory(function, device))

    def __call__(
        self,
        grid: IntsLike,
        block: IntsLike,
        *arguments: Array | float | bytes | np.generic | None,
        shared_memory: int = 0,
        handle: Handle | None = None,
    ) -> None:
        """Launch it. A pointer takes an array, a plain address or None; a struct takes its bytes."""
        plain = numbers.Number, np.generic, bytes
        arrays = [None if isinstance(x, plain) else x for x in arguments]
        names = tuple(f"argument {n}" for n in range(len(arguments)))
        handle, *layouts = operands(self.name, handle, names, *arrays)
        with named(self.name):
            device, shared = handle.stream._ordinal, as_int_in(shared_memory, "shared_memory", 0)
            key = device, self.source, self.name
            if key not in self._loaded:
                self._loaded[key] = self._load(device)
            function, parameters, static_shared, most_shared = self._loaded[key]
            if len(arguments) != len(parameters):
                raise ArgumentTypeError(f"it takes {len(parameters)} arguments, not {len(arguments)}")
            shape = _three("grid", grid, 0), _three("block", block, 1)
            if math.prod(shape[1]) > 1024 or shape[1][2] > 64:
                raise ArgumentError(f"a block has at most 1024 threads, and 64 along z: {block}")
            if max(shape[0][1:]) > 65535:
                raise ArgumentError(f"a grid has at most 65535 blocks along y and along z: {grid}")
            if static_shared + shared > most_shared:
                raise ArgumentError(
                    f"a block has at most {most_shared:,} bytes of shared memory; the kernel declares "
                    f"{static_shared:,}, and shared_memory adds {shared:,}"
                )
            values: list[Any] = list(map(_converted, names, parameters, arguments, layouts))
            if not all(shape[0]):
                return
            if device != devices.CPU:
                launcher.launch_function(handle, function, *shape, shared, values)
                return
        with Work(self.name, handle) as work:
            if self.reference is None:
                raise not_supported("CUDA is not supported on the reference device; give a reference")
            if memory.is_dry():
                return
            on_host = list(arguments)
            for at, snapshot in enumerate(layouts):
                if snapshot is not None:
                    array, is_written = values[at]
                    on_host[at] = snapshot.layout.at(work.address(array, names[at], is_written), array)
            self.reference(*on_host)


def _three(name: str, sizes: IntsLike, least: int) -> Ints:
    given = as_ints(sizes, name)
    if not 1 <= len(given) <= 3 or not all(least <= size < 1 << 31 for size in given):
        raise ArgumentError(f"{name} must be one to three sizes from {least} up to 2^31, not {sizes}")
    return (*given, 1, 1)[:3]


def _converted(
    name: str, parameter: _Parameter, value: object, snapshot: Snapshot | None
) -> bytes | tuple[object, bool]:
    """What `launch_function` takes."""
    try:
        if parameter.is_pointer and snapshot is not None:
            dtype = snapshot.layout.dtype
            if parameter.kind != "?" and dtype != np.uint8 and dtype != parameter.dtype:
                raise ArgumentTypeError(f"expected {parameter}, and the array is {dtype}")
            return value, not parameter.is_const
        if parameter.is_pointer and (value is None or type(value) is int):
            return as_element(value or 0, np.dtype(np.uint64)).tobytes()
        is_struct = parameter.kind == "?" and not parameter.is_pointer
        if is_struct and isinstance(value, (bytes, np.generic)):
            if len(data := value if isinstance(value, bytes) else value.tobytes()) == parameter.size:
                return data
        elif not (is_struct or parameter.is_pointer) and snapshot is None:
            return as_element(value, parameter.dtype).tobytes()
        raise ArgumentTypeError(f"expected {parameter}, not {value!r:.60}")
    except Error as error:
        raise error._within(name) from None

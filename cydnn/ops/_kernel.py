"""`Kernel`: the caller's own CUDA source, launched on any library's arrays and any stream."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from cydnn._kernels import entries, packing
from cydnn._kernels.parameters import Parameter, parameters_in
from cydnn.runtime import compiler, devices
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, CompileError, named
from cydnn.typing import Array, IntsLike, StreamLike

if TYPE_CHECKING:
    import ctypes

    import numpy as np

    from cydnn.descriptors.handle import Handle
    from cydnn.ops._cu_files import Unit

_ANY_CAPABILITY = 8, 0  # to check a source on the reference device
_Parameter = Parameter  # pickles of kernels that had run name this, and `_Loaded`


class _Loaded(NamedTuple):
    function: int
    parameters: list[Parameter]
    static_shared: int
    most_shared: int


class Kernel:
    """A `__global__` function of CUDA C++, which is compiled at its first launch.

    `kernel(grid, block, *arguments)` is C's `kernel<<<grid, block>>>(arguments)`. Each argument is
    checked against its parameter's type, but extents are not.

    Parameters
    ----------
    source
        The text for NVRTC. It may hold only device code, and include only CUDA's headers.
    name
        The function's name. A template is named with its arguments, as in "axpy<float>".
    reference
        A Python function that runs in the kernel's place on the reference device. It gets the launch's
        arguments, with NumPy arrays of the parameters' types for the pointers.
    """

    _unit: Unit | None = None  # of a kernel from a file
    _options: tuple[str, ...] = ()

    def __init__(
        self, source: str, name: str, *, reference: Callable[..., object] | None = None
    ) -> None:
        if not (isinstance(source, str) and isinstance(name, str)):
            raise ArgumentTypeError("a Kernel takes its source and its name as strings")
        self.source, self.name, self.reference = source, name, reference
        self._loaded: dict[tuple[int, str, str], entries.Entry] = {}

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        name: str,
        include: Iterable[str | os.PathLike[str]] = (),
        *,
        options: Iterable[str] = (),
        reference: Callable[..., object] | None = None,
    ) -> Self:
        """A kernel of a `.cu` file that was written for nvcc. The file's host code is left out.

        Parameters
        ----------
        path
            The file. It and its headers are read now, and compiled at the first launch.
        name
            The kernel's name, with its arguments if it is a template.
        include
            The folders that nvcc got with `-I`.
        options
            NVRTC's options, such as "-DGPU" or "--use_fast_math".
        reference
            A Python function that runs in the kernel's place on the reference device. It gets the
            launch's arguments, with NumPy arrays of the parameters' types for the pointers.
        """
        from cydnn.ops._cu_files import unit_of

        with named("Kernel.from_file"):
            if not isinstance(name, str):
                raise ArgumentTypeError(f"name must be a string, not {type(name).__name__}")
            folders = [_as_path(folder, "include") for folder in _each(include)]
            for folder in folders:
                if not folder.is_dir():
                    raise ArgumentError(f"include: {folder} is not a folder")
            flags = tuple(map(_as_option, _each(options)))
            unit = unit_of(_as_path(path, "path"), name, folders, flags)
        if unit.unset:
            warnings.warn(
                f"{name} reads zeros from {', '.join(unit.unset)} in constant memory, since no host "
                "code runs to fill it; pass the values as an argument",
                stacklevel=2,
            )
        kernel = cls(unit.source, unit.name, reference=reference)
        kernel._unit, kernel._options = unit, flags
        return kernel

    def __repr__(self) -> str:
        return f"<Kernel {self.name}>"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_loaded": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _loaded={})

    def _compile(self, capability: tuple[int, int]) -> compiler.Compiled:
        signature = packing.text_of("signature.cuh")
        text = f'{self.source}\n#line 1 "the name"\n{signature}\n#line 1\nCYDNN_DESCRIBE({self.name})\n'
        if self._unit is not None:
            return _compile_unit(self._unit, text, self.name, capability, self._options)
        folder = "#include" in self.source and compiler.header_folder("cudart")
        options = (("include_path", folder),) if folder else ()
        return compiler.compile_source(text, self.name, capability, options)

    def _load(self, device: int) -> entries.Entry:
        if device == devices.CPU:
            return entries.Entry(0, parameters_in(self._compile(_ANY_CAPABILITY).cubin))
        compiled = self._compile(devices.properties(device).capability)
        function = compiler.load(compiled, device)
        shared_memory = compiler.allow_all_shared_memory(function, device)
        return entries.Entry(function, parameters_in(compiled.cubin), *shared_memory)

    def __call__(
        self,
        grid: IntsLike,
        block: IntsLike,
        *arguments: Array | float | bytes | np.generic | ctypes._CData | None,
        shared_memory: int = 0,
        handle: Handle | None = None,
        stream: StreamLike | None = None,
    ) -> None:
        """Launch it, as C's `kernel<<<grid, block, shared_memory, stream>>>(arguments)`.

        Parameters
        ----------
        grid, block
            The number of blocks, and of threads in each: one int, or up to three for x, y and z.
        *arguments
            The kernel's own. A pointer takes an array, a plain address or None; a struct takes its
            bytes.
        shared_memory
            The bytes of dynamic shared memory for each block.
        handle, stream
            It runs on `stream`, where 0 is the default one, or on the stream of `handle`. With neither,
            it follows its arrays.
        """
        entries.launch(self, grid, block, arguments, shared_memory, handle, stream)


def _compile_unit(
    unit: Unit, text: str, name: str, capability: tuple[int, int], options: tuple[str, ...]
) -> compiler.Compiled:
    from cydnn.ops._cu_files import lacking_mark

    flags = ["-default-device", "-w", *(f"-I{folder}" for folder in unit.folders), *options]
    if not any(option.lstrip("-").startswith("std") for option in options):
        flags.append("-std=c++17")
    try:
        compiled = compiler.compile_with_headers(text, name, capability, unit.headers, flags)
    except CompileError as error:
        raise CompileError("\n".join([str(error), *_advice(unit, str(error))])) from None
    lacking = [x for n, x in enumerate(unit.lacking) if lacking_mark(n).encode() in compiled.cubin]
    if lacking:
        warnings.warn(
            f"{name} was compiled without {', '.join(lacking)}; if the kernel depends on a macro "
            "from there, name the folder in include=",
            stacklevel=5,
        )
    return compiled


def _advice(unit: Unit, log: str) -> Iterable[str]:
    """The likely causes of a compile error that NVRTC cannot know."""
    if "the name(1)" in log and "pointer_to" in log and "undefined" not in log:
        yield 'Name a template as in "axpy<float>", and an overload as in "(void(*)(int, float*))fill".'
    if "undefined" in log or "must be a class or namespace" in log or "cannot open" in log:
        if missing := [*unit.lacking, *unit.skipped][:8]:
            yield f"No folder of include= has these, so they were left out: {', '.join(missing)}"
        if not (compiler.header_folder("cudart") and compiler.header_folder("cccl")):
            yield "CUDA's headers are not all here: pip install 'cydnn[cu13]', or 'cydnn[cu12]'."


def _each(values: Any) -> list[object]:  # noqa: ANN401 (it checks whatever it is given)
    """One value stands for a list of it."""
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def _as_path(value: object, name: str) -> Path:
    if not isinstance(value, (str, os.PathLike)) or "\0" in str(value):
        raise ArgumentTypeError(f"{name}: expected a path, not {value!r:.60}")
    return Path(value)


def _as_option(value: object) -> str:
    if not (isinstance(value, str) and value.startswith("-")):
        raise ArgumentTypeError(f'options: expected a word such as "-DGPU", not {value!r:.60}')
    if value.startswith(("-I", "--include-path", "-include", "--pre-include")):
        raise ArgumentError(f"options: headers come from the folders of include=, and not by {value}")
    return value

"""The other libraries' handles that a `Handle` owns, and the work that they do on its stream."""

from cydnn._calls.blas cimport BlasHandle
from cydnn._calls.call cimport Call, begin
from cydnn._calls.functions cimport Function
from cydnn._calls.handles cimport HandleBase
from cydnn._calls.resources cimport Owner
from cydnn.runtime.arrays cimport new_array
from cydnn.runtime.driver cimport CPU, MAX_DEVICES, Aside, begin_aside, end_aside
from cydnn.runtime.streams cimport Stream

import importlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Self

from cydnn._calls.generated.blas_handle import cublasSetMathMode, cublasSetWorkspace
from cydnn._calls.generated.types import CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
from cydnn.runtime import devices, driver, libraries
from cydnn.runtime.errors import Error, OutOfMemoryError, StateError
from cydnn.runtime.layouts import Layout

cdef enum:
    LEAST_WORKSPACE = 128 << 10  # with too little, cuBLAS's reductions fail

cdef size_t[MAX_DEVICES] wanted_sizes


def workspace_size(device: int, limit: int | None) -> int:
    """What NVIDIA recommends for a GPU's kernels, or as much of it as the limit allows."""
    if device == CPU:
        return 0
    if not wanted_sizes[<int> device]:
        wanted_sizes[<int> device] = (32 if devices.properties(device).capability[0] >= 9 else 4) << 20
    size = wanted_sizes[<int> device]
    return size if limit is None else min(size, limit // 256 * 256)


cdef object workspace_for(Call call):
    """The (address, bytes) of the handle's workspace, which the call now uses."""
    cdef HandleBase handle = call.handle
    cdef size_t size = 0 if call.device == CPU else wanted_sizes[call.device]
    if not size or handle.scratch._limit is not None:
        size = workspace_size(call.device, handle.scratch._limit)
    return lend(call, size) if size else 0, size


cdef object enough_workspace(Call call):
    """The same, or a temporary if the workspace's limit is too low for routines other than GEMM."""
    limit = call.handle.scratch._limit
    if call.device == CPU or limit is None or limit >= LEAST_WORKSPACE:
        return workspace_for(call)
    buffer = new_array(Layout.packed("uint8", (LEAST_WORKSPACE,)), call.stream)
    if call.capturing:
        call.handle._pin(buffer)
    return <size_t> call.take(buffer, True).data, LEAST_WORKSPACE


cdef size_t lend(Call call, size_t nbytes) except? 0:
    buffer = call.handle.scratch.lend(call, nbytes, call.handle.token)
    if call.capturing:
        call.handle._pin(buffer)
    return <size_t> call.take(buffer, True).data


def start_blas(handle: HandleBase) -> None:
    """Give the handle its cuBLAS handle, in a way that spoils no graph capture that is under way."""
    cdef HandleBase owner = <HandleBase?> handle
    cdef int device = owner.queue._ordinal
    cdef Aside aside
    if owner.blas is not None:
        return
    if device != CPU:
        aside = begin_aside(device)
    try:
        made = BlasHandle(owner.device, sync=False)
    finally:
        if device != CPU:
            end_aside(aside)
    # By default, the parts of a split sum may be added up in the output's half type.
    cublasSetMathMode(made, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)
    owner.blas = made


cdef BlasHandle companion(Call call, object space):
    """The companion of the call's handle, on its stream and with `space`, an (address, bytes)."""
    cdef HandleBase handle = call.handle
    if handle.blas is None:
        start_blas(handle)
    cdef BlasHandle blas = <BlasHandle> handle.blas
    if blas.queue is not handle.queue:
        blas._modes.pop("workspace", None)
        blas._move(handle.queue)
    if blas._modes.get("workspace") != space:
        cublasSetWorkspace(blas, space[0], space[1])
        blas._modes["workspace"] = space
    return blas


@cache
def _function(name: str) -> Function:
    return Function(name, "", ("handle",))


cdef class Opaque:
    """A C object of a private library, which the function `destructor` destroys when it is dropped.

    ctypes passes it as its pointer.
    """

    cdef Owner owner
    cdef Stream stream  # of a companion, the one that it was last set to

    def __init__(self, address: int, destructor: str) -> None:
        self.owner = Owner.__new__(Owner)
        self.owner.raw, self.owner.device = <void*> <size_t> address, CPU
        self.owner.destructor = <void*> <size_t> _address_of(destructor)

    @property
    def _as_parameter_(self) -> int:
        if self.owner is None:
            raise StateError("the C object is closed")
        return <size_t> self.owner.raw

    def close(self) -> None:
        """Destroy it now."""
        self.owner = None


cdef class Work:
    """A `with` block in which C functions are called on addresses, on a handle's stream.

    The handle is locked and its context is current. An array whose address the block has asked for is
    ordered against its other uses, whichever library owns it. Errors get `name` in front.
    """

    cdef Call call
    cdef str name

    def __init__(self, name: str, handle: Any) -> None:
        self.name, self.call = name, begin(_function(name), (handle,))

    def __enter__(self) -> Self:
        cdef Call call = self.call
        self.call = None  # a traceback must not keep the lock
        call.on_handle(0)
        self.call = call
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        cdef Call call = self.running()
        self.call = None
        if isinstance(error, Error):
            error._within(self.name)
        call.end()
        if isinstance(error, MemoryError) and not isinstance(error, Error):
            raise OutOfMemoryError(f"the host has no room: {error}")._within(self.name) from None

    cdef Call running(self):
        if self.call is None or self.call.stream is None:
            raise StateError(f"{self.name}: the work is used outside its with block")
        return self.call

    def address(self, array: Any, name: str, write: bool = False) -> int:
        """Where the first element of an array is, which the work reads, or also writes."""
        cdef Call call = self.running()
        cdef size_t address
        try:
            address = <size_t> call.take(array, write).data
        except Error as error:
            raise error._within(name) from error.__cause__
        call.settle()
        return address

    def scratch(self, nbytes: int) -> int:
        """The address of the handle's workspace. It is good until the handle next needs scratch."""
        cdef size_t address = lend(self.running(), nbytes) if nbytes else 0
        self.running().settle()
        return address

    @property
    def stream(self) -> int:
        """The `cudaStream_t`."""
        return <size_t> self.running().stream.raw

    @property
    def capturing(self) -> bool:
        """Whether the work is being recorded as a graph."""
        return self.running().capturing

    def blas(self) -> Any:
        """The handle's `BlasHandle`. Its calls use the workspace, and so overwrite `scratch`."""
        cdef Call call = self.running()
        blas = companion(call, enough_workspace(call))
        call.settle()
        return blas

    def companion(self, library: str) -> Opaque:
        """The handle's own handle of a private library, on its stream."""
        cdef HandleBase handle = self.running().handle
        cdef Opaque made = None if handle._kept is None else handle._kept.get(library)
        if made is None:
            with driver.current(handle.queue._ordinal):  # which allows it during a capture
                made = _handle_function(library, "Create")()
            made.owner.device = handle.queue._ordinal
            handle.hold(library, made)
        if made.stream is not handle.queue:
            _handle_function(library, "SetStream")(made, <size_t> handle.queue.raw)
            made.stream, made.owner.held = handle.queue, {"stream": handle.queue}
        return made


cdef object _address_of = cache(libraries.address_of)


@cache
def _handle_function(library: str, verb: str) -> Any:
    module = importlib.import_module(f"cydnn._calls.generated.{library}")
    return getattr(module, libraries.KNOWN[library].handle + verb)


def with_addresses(name: str, handle: Any, names: tuple[str, ...], arrays: Sequence[Any],
                   run: Callable[..., None]) -> None:
    """Call `run(blas, *addresses)` as a `Work` that reads the arrays, and writes the last."""
    cdef int last = len(arrays) - 1
    cdef Work work
    with Work(name, handle) as work:
        if work.call.dry:
            enough_workspace(work.call)
            return
        addresses = [work.address(arrays[at], names[at], at == last) for at in range(last + 1)]
        run(work.blas(), *addresses)

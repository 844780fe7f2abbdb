"""The CUDA driver: starting it, primary contexts, and what is allowed after a fork or at exit."""

import atexit
import os
from collections.abc import Iterator
from typing import Any

from cydnn.runtime import libraries, old_drivers
from cydnn.runtime.errors import (
    CudaError, Error, LibraryError, NoDeviceError, OutOfMemoryError, StateError)
from cydnn.runtime.scopes import contextmanager

cdef enum:
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    RELAXED_CAPTURE = 2

cdef Api api
cdef void* contexts[MAX_DEVICES]
cdef bint forked = False
cdef bint exiting = False
cdef object bindings = None

# In the order of `Api`.
_SYMBOLS = """
    cuCtxGetCurrent cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuThreadExchangeStreamCaptureMode
    cuStreamIsCapturing cuStreamWaitEvent cuStreamDestroy_v2 cuEventCreate cuEventRecord
    cuEventQuery cuEventDestroy_v2 cuMemAllocFromPoolAsync cuMemFreeAsync cuMemFreeHost
    cuGraphLaunch cuGraphExecDestroy cuLaunchKernel
""".split()
_SPAWN = (
    "CUDA was started before this process was forked, and cannot be used in the child. "
    "Start workers with multiprocessing's 'spawn' method."
)
_REFERENCE = (
    "To run on the NumPy reference device, set CYDNN_DEVICE=cpu, call cydnn.set_device('cpu'), or pass "
    "device='cpu' to each handle and array."
)


def _after_fork() -> None:
    global forked
    forked = bindings is not None


def _at_exit() -> None:
    global exiting
    exiting = True


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_at_exit)


cdef bint ended() noexcept nogil:
    """Whether destructors must do nothing."""
    return forked or exiting


def has_ended() -> bool:
    """Whether destructors must do nothing: in the child of a fork, or at exit."""
    return ended()


def start() -> Any:
    """Start CUDA if need be, and return `cuda.bindings.driver`."""
    global bindings
    if forked:
        raise StateError(_SPAWN)
    if bindings is not None:
        return bindings
    try:
        library = libraries.load("cuda")
    except LibraryError as error:
        raise NoDeviceError(f"No GPU: NVIDIA's driver is not installed. {_REFERENCE}") from error
    if libraries.driver_version() < 12000:
        raise LibraryError("NVIDIA's driver is for CUDA 11 or earlier; install driver 525 or later")
    from cuda.bindings import driver
    status, = driver.cuInit(0)
    if status == NOT_INITIALIZED:
        raise StateError(_SPAWN)
    if status:
        raise NoDeviceError(f"No GPU: starting CUDA gave {status.name}. {_REFERENCE}")
    for index, name in enumerate(_SYMBOLS):
        address = library.address(name)
        if not address:
            raise LibraryError(f"NVIDIA's driver lacks {name}; CUDA 12 needs driver 525 or later")
        (<size_t*> &api)[<int> index] = address
    version = libraries.driver_version()
    if version >= old_drivers.COMPLETE:
        bindings = driver
    else:
        bindings = old_drivers.OldBindings(driver, library.address, version)
    return bindings


cdef int check(int status, str name) except -1:
    if not status:
        return 0
    if status == OUT_OF_MEMORY:
        raise OutOfMemoryError(f"{name}: out of memory")
    try:
        code = bindings.CUresult(status)
        text = f"{code.name}, {bindings.cuGetErrorString(code)[1].decode()}"
    except (ValueError, AttributeError):
        text = f"CUDA error {status}"
    raise CudaError(f"{name}: {text}", status)


def context(device: int) -> int:
    """The address of a GPU's primary context, which is kept for the life of the process."""
    cdef int ordinal = device
    if contexts[ordinal] == NULL:
        contexts[ordinal] = <void*> <size_t> int(call(None, "cuDevicePrimaryCtxRetain", device))
    return <size_t> contexts[ordinal]


cdef inline bint push(int device) noexcept nogil:
    cdef void* current = NULL
    api.cuCtxGetCurrent(&current)
    return current != contexts[device] and api.cuCtxPushCurrent_v2(contexts[device]) == 0


cdef int enter(int device) except -1:
    """Make a device's context current. The result goes to `leave`."""
    if device == CPU:
        return 0
    if forked:
        raise StateError(_SPAWN)
    if contexts[device] == NULL:
        context(device)
    return push(device)


cdef void leave(bint pushed) noexcept nogil:
    cdef void* old
    if pushed:
        api.cuCtxPopCurrent_v2(&old)


cdef Aside begin_aside(int device) noexcept nogil:
    """Like `enter`, for housekeeping: it must not spoil a graph capture that is under way."""
    cdef Aside aside
    aside.pushed = push(device)
    aside.mode = RELAXED_CAPTURE
    api.cuThreadExchangeStreamCaptureMode(&aside.mode)
    return aside


cdef void end_aside(Aside aside) noexcept nogil:
    api.cuThreadExchangeStreamCaptureMode(&aside.mode)
    leave(aside.pushed)


cdef void destroy(int device, int (*function)(void*) noexcept nogil, void* pointer) noexcept:
    """Run a C destructor in its device's context."""
    cdef Aside aside
    if pointer == NULL or ended():
        return
    with nogil:
        if device == CPU:
            function(pointer)
        else:
            aside = begin_aside(device)
            function(pointer)
            end_aside(aside)


def call(device: int | None, name: str, *args: Any) -> Any:
    """Call a function of `cuda.bindings.driver` in a device's context, and return its outputs."""
    cdef Aside aside
    function = getattr(start(), name)
    if device is None:
        status, *results = function(*args)
    else:
        context(device)
        aside = begin_aside(device)
        try:
            status, *results = function(*args)
        finally:
            end_aside(aside)
    check(status, name)
    return results[0] if len(results) == 1 else results


def device_of_stream(stream: int) -> int:
    """The GPU that a stream belongs to."""
    owner = int(call(None, "cuStreamGetCtx", stream))
    call(None, "cuCtxPushCurrent", owner)
    try:
        device = int(call(None, "cuCtxGetDevice"))
    finally:
        leave(True)
    if owner != context(device):
        raise StateError("the stream is not in a primary context; cydnn uses no other kind")
    return device


def unusable() -> str | None:
    """Why no GPU can be used, or None if one can."""
    try:
        start()
    except Error as error:
        return str(error).removesuffix(_REFERENCE).strip()
    return None


@contextmanager
def current(device: int) -> Iterator[None]:
    """Make a device's context current for a block of housekeeping, as `begin_aside` does."""
    cdef Aside aside
    if device == CPU:
        yield
        return
    leave(enter(device))
    aside = begin_aside(device)
    try:
        yield
    finally:
        end_aside(aside)

"""Lends our arrays to other libraries, through DLPack and the CUDA array interface."""

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdlib cimport calloc, free

from cydnn.runtime.dlpack cimport DL_CPU, DL_CUDA, DL_IS_COPIED, Managed, Tensor, Versioned
from cydnn.runtime.driver cimport CPU, check, ended
from cydnn.runtime.launch cimport Launch, launch_on
from cydnn.runtime.memory cimport ESCAPED, LENT, Allocation, Memory, View, get_layout
from cydnn.runtime.stream_numbers cimport LEGACY, PER_THREAD
from cydnn.runtime.streams cimport default_stream, in_capture, stream_at

import sys
from typing import Any

from cydnn.runtime import dry_runs
from cydnn.runtime.errors import ArgumentError, ExportError, OutOfMemoryError
from cydnn.runtime.memory import borrowers
from cydnn.runtime.streams import release_finished

cdef enum:
    UNORDERED = -1
    MAX_BORROWERS = 8


cdef int lend(Memory array, object stream) except -1:
    """Order the borrower's stream, given by DLPack's number for it, after all uses so far."""
    cdef Allocation allocation = array.allocation
    cdef Launch launch
    cdef void* theirs
    if allocation is None:
        return 0
    if stream is not None and (not isinstance(stream, int) or not UNORDERED <= stream < 1 << 63):
        raise ArgumentError(f"stream must be None, -1 or the address of a stream, not {stream!r}")
    # The default stream stands for a thread's own too, since each waits for the other.
    known = stream is None or 0 <= stream <= PER_THREAD
    launch = launch_on(default_stream(array.geometry.device) if known else allocation.writer)
    if launch.dry:
        raise dry_runs.refusal("lending an array")
    launch.take(array, True)
    launch.settle()
    if not known and stream != UNORDERED and launch.device != CPU:
        theirs = <void*> <size_t> stream
        if not (launch.capturing or in_capture(theirs)):
            check(launch.stream.order(launch.stream.anchor(), theirs), "lending an array")
    launch.end()
    allocation.borrowed = allocation.borrowed or known
    allocation.reach = max(allocation.reach, LENT if known else ESCAPED)
    if not known:
        remember_borrowers(allocation, None if stream == UNORDERED else stream)
    release_finished()
    return 0


cdef list current_streams(int device):
    """The (address, object) of the current stream of each library that tells it."""
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    found = []
    if torch is not None and torch.cuda.is_initialized():
        stream = torch.cuda.current_stream(device)
        found.append((stream.cuda_stream, stream))
    if cupy is not None:
        stream = cupy.cuda.get_current_stream(device)
        found.append((stream.ptr, stream))
    return found


cdef int remember_borrowers(Allocation allocation, object told) except -1:
    """Order later uses against the stream at the address `told`, or if None, all current ones.

    A bare address will not do, since the stream could be destroyed. Its object keeps it alive.
    """
    cdef int device = allocation.writer._ordinal
    if device == CPU or allocation.data == NULL:
        return 0
    for address, owner in current_streams(device):
        if address > PER_THREAD and told in (None, address):
            stream = stream_at(<void*> <size_t> address, device, owner)
            others = [s for s in borrowers.get(<size_t> allocation.data, ()) if s is not stream]
            borrowers[<size_t> allocation.data] = [*others, stream][-MAX_BORROWERS:]
    return 0


def dlpack_device(array: Memory) -> tuple[int, int]:
    """DLPack's device type and number."""
    cdef int device = (<Memory?> array).geometry.device
    return DL_CPU if device == CPU else DL_CUDA, max(device, 0)


def capsule(array: Memory, stream: int | None, versioned: bool, is_copy: bool) -> object:
    """A DLPack capsule that keeps the array alive. `is_copy` says that nobody else has the array."""
    cdef Versioned* new
    cdef Managed* old
    if get_layout(&(<Memory?> array).geometry).reach[0] < 0:
        raise ExportError("a reversed view cannot be lent, since PyTorch aborts on one; copy() it")
    lend(array, stream)
    cdef void* block = calloc(1, sizeof(Versioned))
    if block == NULL:
        raise OutOfMemoryError("out of host memory")
    Py_INCREF(array)
    if versioned:
        new = <Versioned*> block
        new.major, new.minor, new.context, new.deleter = 1, 1, <void*> array, delete_versioned
        new.flags = DL_IS_COPIED if is_copy else 0
        describe(array, &new.tensor)
        return PyCapsule_New(block, "dltensor_versioned", drop_unconsumed)
    old = <Managed*> block
    old.context, old.deleter = <void*> array, delete_managed
    describe(array, &old.tensor)
    return PyCapsule_New(block, "dltensor", drop_unconsumed)


cdef int describe(Memory array, Tensor* tensor) except -1:
    cdef View* view = &array.geometry
    tensor.device_type, tensor.device_id = dlpack_device(array)
    tensor.data, tensor.ndim = view.data, view.ndim
    tensor.code, tensor.bits, tensor.lanes = view.dtype >> 8, view.dtype & 0xFF, 1
    tensor.shape, tensor.strides = &view.shape[0], &view.strides[0]
    return 0


cdef void release(void* block, void* array) noexcept nogil:
    free(block)
    if not ended():
        with gil:
            Py_DECREF(<object> array)


cdef void delete_versioned(Versioned* block) noexcept nogil:
    release(block, block.context)


cdef void delete_managed(Managed* block) noexcept nogil:
    release(block, block.context)


cdef void drop_unconsumed(object dropped) noexcept:
    # A borrower renames the capsule, and calls the deleter itself.
    if PyCapsule_IsValid(dropped, "dltensor_versioned"):
        delete_versioned(<Versioned*> PyCapsule_GetPointer(dropped, "dltensor_versioned"))
    elif PyCapsule_IsValid(dropped, "dltensor"):
        delete_managed(<Managed*> PyCapsule_GetPointer(dropped, "dltensor"))


def interface(array: Memory) -> dict[str, Any]:
    """The `__cuda_array_interface__` of an array on a GPU."""
    cdef Memory memory = <Memory?> array
    if memory.geometry.device == CPU:
        raise AttributeError("an array on the reference device has no __cuda_array_interface__")
    lend(memory, None)
    if memory.allocation is not None:
        memory.allocation.reach = ESCAPED  # the borrower does not tell its stream
        remember_borrowers(memory.allocation, None)
    layout = get_layout(&memory.geometry)
    return {
        "version": 3,
        "data": (<size_t> memory.geometry.data, False),
        "typestr": layout.dtype.str,
        "shape": layout.shape,
        "strides": None if layout.is_packed("NCHW") else tuple(
            step * memory.geometry.itemsize for step in layout.strides),
        "stream": LEGACY,
    }

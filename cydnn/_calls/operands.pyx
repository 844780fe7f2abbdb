# cython: boundscheck=False, wraparound=False
"""What the one-line calls on arrays share: their default handle, layouts as keys, and new results."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from cydnn._calls.extents cimport Snapshot, snapshot_of
from cydnn._calls.handles cimport HandleBase
from cydnn.runtime.arrays cimport DeviceArray
from cydnn.runtime.driver cimport CPU
from cydnn.runtime.foreign cimport Origin, read
from cydnn.runtime.launch cimport look
from cydnn.runtime.memory cimport MAX_RANK, Memory, View, allocate, get_layout
from cydnn.runtime.stream_numbers cimport LEGACY
from cydnn.runtime.streams cimport Stream, default_stream, in_capture, stream_at

import sys
import threading
from typing import TYPE_CHECKING, Any

from cydnn._calls.generated import kinds
from cydnn.runtime import copies, devices
from cydnn.runtime.errors import ArgumentTypeError, Error
from cydnn.runtime.layouts import Layout
from cydnn.typing import DeviceLike

if TYPE_CHECKING:
    from cydnn import Handle

cdef enum:
    MAX_LAYOUTS = 1 << 14

cdef object BLAS_HANDLE = kinds.BlasHandle
cdef dict by_bytes = {}
cdef object this_thread = threading.local()


cdef Snapshot snapshot_for(View* view):
    cdef int64_t[1 + 2 * MAX_RANK] words
    cdef size_t size = view.ndim * sizeof(int64_t)
    words[0] = view.dtype
    memcpy(&words[1], view.shape, size)
    memcpy(&words[1 + view.ndim], view.strides, size)
    key = (<char*> words)[:sizeof(int64_t) + 2 * size]
    snapshot = by_bytes.get(key)
    if snapshot is None:
        if len(by_bytes) >= MAX_LAYOUTS:
            by_bytes.clear()
        snapshot = by_bytes[key] = snapshot_of(get_layout(view))
    return <Snapshot> snapshot


cdef tuple read_operands(str function, object handle, tuple names, tuple arrays):
    cdef list found = [handle]
    cdef View spare
    cdef View* view
    cdef Origin origin
    cdef Memory ours = None
    cdef void* stream = NULL
    cdef int at, device = CPU
    theirs = None  # the first array whose library tells its stream
    origin.reader = NULL
    for at in range(len(arrays)):
        array = arrays[at]
        if array is None:
            found.append(None)
            continue
        if isinstance(array, Memory):
            view = &(<Memory> array).geometry
            if ours is None:
                ours = array
        else:
            view = &spare
            try:
                read(array, view, &origin, None)
            except Error as error:
                raise error._within(f"{function}: {names[at]}") from error.__cause__
            if theirs is None and view.device != CPU:
                device = view.device
                if origin.known:
                    theirs, stream = array, origin.stream
        found.append(snapshot_for(view))
    if handle is None:
        found[0] = following(ours, theirs, stream, device)
    elif not isinstance(handle, HandleBase) or (<HandleBase> handle).kind is BLAS_HANDLE:
        mistake = ArgumentTypeError(f"handle: expected a Handle, not {type(handle).__name__}")
        raise mistake._within(function)
    return tuple(found)


cdef HandleBase following(Memory ours, object theirs, void* stream, int device):
    """The thread's default handle, moved to the stream that the arrays are on."""
    if device == CPU:  # another library's host array must not choose the reference device
        device = devices.resolve(None) if ours is None else ours.geometry.device
    cdef HandleBase handle = default_for(device)
    cdef Stream wanted
    if theirs is not None:
        if handle.queue.raw == (NULL if <size_t> stream == LEGACY else stream):
            return handle
        wanted = stream_at(stream, device, stream_object(theirs, device))
    else:
        if ours is not None and ours.allocation is not None and ours.geometry.device == device:
            wanted = ours.allocation.writer
        else:
            wanted = default_stream(device)
        # Arrays do not remember a capture's stream, so a chain of calls stays in its capture.
        if wanted is handle.queue or (handle.queue.raw != NULL and in_capture(handle.queue.raw)):
            return handle
    if handle.queue._recording is None:
        with handle._locked():
            handle._move(wanted)
            handle._given_stream = None
    return handle


cdef object stream_object(object array, int device):
    """CuPy destroys a stream with its object, and our results will be freed on it."""
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(array, cupy.ndarray):
        return cupy.cuda.get_current_stream(device)
    return None


cdef HandleBase default_for(int device):
    cdef dict handles = this_thread.__dict__
    cdef HandleBase handle = handles.get(device)
    if handle is None or handle.is_closed:
        handle = handles[device] = kinds.Handle.cls(devices.public(device))
    return handle


cdef DeviceArray new_result(HandleBase handle, Snapshot snapshot):
    cdef DeviceArray array = DeviceArray.__new__(DeviceArray)
    array.layout, array.geometry = snapshot.layout, snapshot.wanted
    handle.lock()  # or another thread's capture could take the allocation in
    try:
        handle.check_open()
        handle.refresh()
        array.allocation = allocate(snapshot.nbytes, handle.queue)
        array.geometry.data, array.geometry.device = array.allocation.data, handle.queue._ordinal
        if array.allocation.writer is not handle.queue:  # a capture, whose graph will point to it
            handle._pin(array)
    finally:
        handle.unlock()
    return array


cdef (int64_t, int64_t) span(View* view) noexcept:
    """The addresses of the lowest byte, and of one past the highest."""
    cdef int64_t step, low = <size_t> view.data, high = low + view.itemsize
    cdef int axis
    for axis in range(view.ndim):
        step = (view.shape[axis] - 1) * view.strides[axis] * view.itemsize
        low, high = low + min(step, 0), high + max(step, 0)
    return low, high


def default_handle(device: DeviceLike | None = None) -> Handle:
    """The handle that one-line calls use on this thread and device when they are given none."""
    return default_for(devices.resolve(device))


def operands(function: str, handle: Any, names: tuple[str, ...], *arrays: Any) -> tuple[Any, ...]:
    """The handle to use, and each array's `Snapshot`, whose `layout` describes it. None stays None.

    Equal layouts share one snapshot, which makes it a cheap key.
    """
    return read_operands(function, handle, names, arrays)


def spec(layout: Layout) -> Any:
    """The snapshot of a layout with no negative strides, for `result`."""
    return snapshot_of(layout)


def result(handle: Any, snapshot: Any) -> DeviceArray:
    """An uninitialised array on the handle's stream."""
    return new_result(<HandleBase?> handle, <Snapshot?> snapshot)


def repacked(handle: Any, array: Any, snapshot: Any) -> DeviceArray:
    """A copy of any library's array, with the snapshot's strides."""
    copy = result(handle, snapshot)
    copies.copy(copy, array, handle.stream)
    return copy


def address(array: Any) -> int:
    """Where the first element of any library's array is."""
    cdef View spare
    return <size_t> look(array, &spare).data


def apart(array: Any, *others: Any) -> bool:
    """Whether the bytes that an array spans are spanned by none of the others, which may be None."""
    cdef View spare
    cdef int64_t low, high, start, end
    low, high = span(look(array, &spare))
    for other in others:
        if other is not None:
            start, end = span(look(other, &spare))
            if start < high and low < end:
                return False
    return True

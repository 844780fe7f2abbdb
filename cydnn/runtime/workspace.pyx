"""Scratch memory that grows on demand."""

cimport cython

from cydnn.runtime.arrays cimport new_array
from cydnn.runtime.launch cimport Launch, look
from cydnn.runtime.memory cimport View, dense_bytes, in_dry_run
from cydnn.runtime.streams cimport Stream, to_stream

import weakref
from collections.abc import Callable
from typing import Any

from cydnn.runtime import driver, dry_runs, memory
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, Error, OutOfMemoryError
from cydnn.runtime.layouts import ALLOCATION_ALIGNMENT, Layout, as_int
from cydnn.typing import Array, DeviceLike, StreamLike

cdef enum:
    MAX_BUFFERS = 16

cdef object everyone = weakref.WeakValueDictionary()


def as_limit(limit: object, name: str) -> int | None:
    """A checked limit in bytes."""
    if limit is None:
        return None
    limit = as_int(limit, name)
    if limit < 0:
        raise ArgumentError(f"{name} must be None or at least 0 bytes, not {limit}")
    return limit


@cython.final
cdef class Workspace:
    """Scratch memory for cuDNN, which grows on demand.

    It has one buffer for each handle and stream that use it, and one for each graph capture.

    Parameters
    ----------
    limit
        The most bytes that one buffer may have. Plans are chosen to fit it. By default there is none.
    allocator
        A function that takes a number of bytes, and returns a buffer as an array of any library, so
        that the memory can come from that library's pool. By default it comes from cydnn's.
    """

    def __cinit__(self):
        self._buffers = {}
        everyone[id(self)] = self

    def __init__(self, limit: int | None = None, *,
                 allocator: Callable[[int], Array] | None = None) -> None:
        if allocator is not None and not callable(allocator):
            raise ArgumentTypeError(f"allocator must be callable, not {type(allocator).__name__}")
        self._limit, self._allocator = as_limit(limit, "limit"), allocator

    @property
    def limit(self) -> int | None:
        """The most bytes that one buffer may have. Plans are chosen to fit it."""
        return self._limit

    @property
    def nbytes(self) -> int:
        """The bytes held now, in all buffers."""
        return sum([size for _, size in self._buffers.values()])

    def __repr__(self) -> str:
        return f"<Workspace of {self.nbytes:,} bytes, limit={self._limit}>"

    def get(self, nbytes: int, *, device: DeviceLike | None = None,
            stream: StreamLike | None = None) -> DeviceArray | Any:
        """A buffer for a `capi` call on `stream`. It is good until the next `get`.

        Parameters
        ----------
        nbytes
            The least size that it must have.
        """
        cdef Stream queue = to_stream(stream, device)
        size = as_limit(as_int(nbytes, "nbytes"), "nbytes")
        key = None, queue, capture_of(queue)
        entry = self._buffers.get(key)
        if size >= 1 << 62:
            raise OutOfMemoryError(f"no device holds a workspace of {size:,} bytes")
        return entry[0] if entry is not None and entry[1] >= size else self._grow(key, size, queue)

    def release(self) -> None:
        """Give the buffers back, after the work that uses them. Captured graphs keep theirs."""
        for key in list(self._buffers):
            self._drop(key)

    cdef int forget(self, object user) except -1:
        for key in list(self._buffers):
            if key[0] is user:
                self._drop(key)
        return 0

    cdef int _drop(self, object key) except -1:
        entry = self._buffers.pop(key, None)
        cdef Stream stream = key[1]
        # Another library's pool does not know that our stream may still be using the buffer.
        if entry is not None and type(entry[0]) is not DeviceArray and not stream.capturing():
            stream.hold(entry)
        return 0

    cdef object lend(self, Launch launch, size_t nbytes, object user):
        """A buffer for `user` alone: two handles may interleave their kernels on one stream."""
        key = user, launch.stream, capture_of(launch.stream) if launch.capturing else None
        cdef tuple entry = self._buffers.get(key)
        if entry is not None and <size_t> entry[1] >= nbytes:
            return entry[0]
        return self._grow(key, nbytes, launch.stream)

    cdef object _grow(self, object key, size_t nbytes, Stream stream):
        cdef View spare
        if self._limit is not None and nbytes > self._limit:
            raise OutOfMemoryError(f"the call needs a workspace of {nbytes:,} bytes, and the limit "
                                   f"is {self._limit:,}")
        size = (nbytes + ALLOCATION_ALIGNMENT - 1) // ALLOCATION_ALIGNMENT * ALLOCATION_ALIGNMENT
        if in_dry_run():
            return stand_in((self, key), size, stream)
        old = self._buffers.get(key, (None, 0))[1]
        for other in list(self._buffers):  # a capture that has ended keeps its own
            if other == key or (other[2] is not None and other[2] != capture_of(other[1])):
                self._drop(other)
        if key[2] is not None:
            size = max(size, 2 * old)  # a graph keeps every buffer that it outgrew
        if self._limit is not None:
            size = min(size, self._limit)
        if self._allocator is None:
            buffer = new_array(Layout.packed("uint8", (size,)), stream)
        else:
            buffer = self._allocator(size)
            try:
                given = dense_bytes(look(buffer, &spare))
            except Error as error:
                raise error._within("the workspace's allocator") from None
            if given < size:
                raise ArgumentError(f"the workspace's allocator was asked for {size:,} bytes, and "
                                    f"gave {max(given, 0):,} in one block")
        if len(self._buffers) >= MAX_BUFFERS:
            self._drop(next(iter(self._buffers)))
        self._buffers[key] = buffer, size
        return buffer


cdef object stand_in(object key, size_t size, Stream stream):
    """The buffer that a workspace would have grown to in this dry run."""
    cdef dict buffers = dry_runs.kept()
    if key not in buffers or buffers[key].nbytes < size:
        buffers.pop(key, None)
        buffers[key] = new_array(Layout.packed("uint8", (size,)), stream)
    return buffers[key]


def _drop_cached(device: int) -> None:
    """Drop the buffers of all handles on a device. A call that is running keeps its own.

    Those from `get` stay, since the caller may hold just the address.
    """
    cdef Workspace workspace
    for reference in everyone.valuerefs():
        workspace = reference()
        if workspace is not None and workspace._allocator is None:
            for key in list(workspace._buffers):
                if key[0] is not None and key[1]._ordinal == device:
                    workspace._drop(key)


memory.on_shortage.append(_drop_cached)


cdef object capture_of(Stream stream):
    """The number of the capture under way. Graphs may run side by side, so none share a buffer."""
    if not stream.capturing():
        return None
    return int(driver.call(stream._ordinal, "cuStreamGetCaptureInfo", stream.ptr)[1])

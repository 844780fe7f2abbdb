cimport cython
from libc.stdint cimport int64_t

from cydnn.runtime.memory cimport MAX_RANK, View


@cython.final
cdef class Snapshot:
    cdef readonly object value, layout
    cdef View wanted
    cdef int64_t nbytes
    cdef bint dense, overlaps, backwards
    cdef int64_t memory_shape[MAX_RANK]


cdef Snapshot snapshot_of(object value)
cdef int check_tensor(View* given, Snapshot snapshot, str described_by) except -1
cdef int check_block(View* given, size_t nbytes, str described_by) except -1
cdef int check_alignment(void* address, size_t alignment) except -1


cdef inline bint is_flat_with(View* given, size_t nbytes) noexcept:
    """Whether the array is one run of at least `nbytes`, as a typed pointer is."""
    return (given.ndim == 1 and given.strides[0] == 1
            and <size_t> (given.shape[0] * given.itemsize) >= nbytes)


cdef inline bint covers(View* given, View* wanted) noexcept:
    """Whether the array has the descriptor's strides, and is at least as long on each axis."""
    cdef int axis
    if given.ndim != wanted.ndim:
        return False
    for axis in range(given.ndim):
        if given.shape[axis] < wanted.shape[axis] or (
                given.strides[axis] != wanted.strides[axis] and wanted.shape[axis] != 1):
            return False
    return True

cimport cython
from libc.stdint cimport int64_t

from cydnn.runtime.streams cimport Stream
from cydnn.runtime.uses cimport Region

cdef enum:
    MAX_RANK = 8

# An array of any library. `dtype` is a code of dtypes.py, and strides count elements.
cdef struct View:
    char* data
    int device, dtype, itemsize, ndim
    bint readonly
    int64_t shape[MAX_RANK]
    int64_t strides[MAX_RANK]

# Who else may be using an allocation.
cdef enum Reach:
    OURS  # only the streams that it lists
    LENT  # also another library or a graph, on a stream that it lists
    ESCAPED  # streams that we cannot know


@cython.final
@cython.no_gc
cdef class Allocation:
    cdef char* data
    cdef size_t nbytes
    cdef Stream writer  # the last to write any part of it
    cdef list uses  # None while all other streams' uses come before the work on `writer`
    cdef Reach reach
    cdef int busy
    cdef bint freed
    cdef bint borrowed  # another library may use it on the default stream at any time
    cdef object dry_run  # if not None, there is no memory at `data`, and this counts its bytes

    cdef int use(self, Stream stream, Region* region, bint write) except -1
    cdef int follow_readers(self, Stream stream, Region* region) except -1
    cdef void give_back(self) noexcept


cdef class Memory:
    cdef View geometry
    cdef Allocation allocation
    cdef bint is_pointer  # if so, work that does not tell its extent may touch the whole allocation


cdef bint in_dry_run() except -1
cdef Allocation allocate(size_t nbytes, Stream stream)
cdef int set_layout(View* view, object layout) except -1
cdef object get_layout(View* view)
cdef int64_t dense_bytes(View* view) noexcept

cimport cython
from libc.stdint cimport int64_t

from cydnn.runtime.streams cimport Stream

# The bytes from the address `low` to before `high`. If `period` is not 0, only the first `width` of
# each `period` of them.
cdef struct Region:
    int64_t low, high, period, width


@cython.final
@cython.no_gc
cdef class Use:
    cdef Stream stream
    cdef Region region
    cdef bint write
    cdef list followers


cdef Region region_of(char* data, int itemsize, int ndim, int64_t* shape, int64_t* strides) noexcept
cdef bint may_overlap(Region* a, Region* b) noexcept
cdef Use new_use(Stream stream, Region* region, bint write)
cdef int wait_for_conflicts(list uses, Stream stream, Region* region, bint write) except -1
cdef list with_use(list uses, Stream stream, Region* region, bint write)


cdef inline Region run_of(char* data, size_t nbytes) noexcept:
    return Region(<size_t> data, <size_t> data + nbytes, 0, nbytes)


cdef inline bint contains(Region* outer, Region* inner) noexcept:
    """Whether every byte of `inner` is known to be one of `outer`."""
    if not outer.period:
        return outer.low <= inner.low and inner.high <= outer.high
    return (outer.low == inner.low and outer.high == inner.high and outer.period == inner.period
            and outer.width == inner.width)

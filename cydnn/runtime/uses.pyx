# cython: boundscheck=False, wraparound=False, cdivision=True
"""Which streams have used which bytes of an allocation, and which of them new work must wait for.

A region may hold more bytes than the work touches, which costs a wait. It never holds fewer.
"""

cimport cython
from libc.stdint cimport int64_t
from libc.stdlib cimport llabs

from cydnn.runtime.driver cimport CPU
from cydnn.runtime.streams cimport Stream, in_capture

cdef enum:
    MAX_FOLLOWERS = 128


@cython.final
@cython.no_gc
cdef class Use:
    """A stream's last read or write of a region, and the streams that have waited for it since."""


cdef inline int64_t gcd(int64_t a, int64_t b) noexcept:
    while b:
        a, b = b, a % b
    return a


cdef Region region_of(char* data, int itemsize, int ndim, int64_t* shape, int64_t* strides) noexcept:
    """The region of an array. A group of channels is a short run in each image, or in each pixel."""
    cdef Region region = run_of(data, itemsize)
    cdef int64_t reach, width, period, elements = 1
    cdef int axis, other
    for axis in range(ndim):
        if shape[axis] == 0:
            return run_of(data, 0)
        reach = (shape[axis] - 1) * strides[axis] * itemsize
        region.low += min(reach, 0)
        region.high += max(reach, 0)
        elements *= shape[axis]
    region.width = region.high - region.low
    if region.width == elements * itemsize:
        return region
    # Each axis in turn parts the shorter strides, which make a run, from those that repeat it.
    cdef double share, least_share = 1
    for axis in range(ndim):
        width, period = itemsize, 0
        for other in range(ndim):
            if shape[other] == 1:
                continue
            if llabs(strides[other]) < llabs(strides[axis]):
                width += (shape[other] - 1) * llabs(strides[other]) * itemsize
            else:
                period = gcd(period, llabs(strides[other]) * itemsize)
        share = <double> width / period if period else 1
        if share < least_share:
            least_share, region.period, region.width = share, period, width
    return region


cdef bint may_overlap(Region* a, Region* b) noexcept:
    if max(a.low, b.low) >= min(a.high, b.high):
        return False
    cdef int64_t period = a.period if a.period == b.period else gcd(a.period, b.period)
    if not period:
        return True
    # Within one period, the run of `a` is at 0 and the run of `b` is at `offset`.
    cdef int64_t offset = (b.low - a.low) % period
    if offset < 0:
        offset += period
    return offset < a.width or offset + b.width > period


cdef Use new_use(Stream stream, Region* region, bint write):
    cdef Use use = Use.__new__(Use)
    use.stream, use.region, use.write = stream, region[0], write
    return use


cdef inline bint is_followed_by(Use use, Stream stream) noexcept:
    if use.followers is not None:
        for follower in use.followers:
            if follower is stream:
                return True
    return False


cdef int wait_for_conflicts(list uses, Stream stream, Region* region, bint write) except -1:
    """Order `stream` after the uses that it could race with. The context must be current."""
    cdef Use use
    for use in uses:
        if (use.stream is not stream and (write or use.write) and may_overlap(&use.region, region)
                and not is_followed_by(use, stream)):
            follow(uses, stream, use.stream)
    return 0


cdef int follow(list uses, Stream stream, Stream earlier) except -1:
    """A wait is for all that is on `earlier` now, so it settles each of that stream's uses."""
    cdef Use use
    if stream._ordinal != CPU and in_capture(earlier.anchor()):
        return 0
    stream.follow(earlier)
    for use in uses:
        if use.stream is earlier and not is_followed_by(use, stream):
            if use.followers is None or len(use.followers) == MAX_FOLLOWERS:
                use.followers = []
            use.followers.append(stream)
    return 0


cdef inline bint hides(Stream stream, Region* region, bint write, Use old) noexcept:
    """Whether all that must wait for the old use will wait for the new one, which came after it."""
    return (write or (old.stream is stream and not old.write)) and contains(region, &old.region)


cdef list with_use(list uses, Stream stream, Region* region, bint write):
    """The uses after one more, which has waited for its conflicts."""
    cdef Use use, same = None
    cdef bint hides_any = False
    for use in uses:
        if hides(stream, region, write, use):
            if use.stream is stream and use.write == write and contains(&use.region, region):
                same = use
            else:
                hides_any = True
    if same is None:
        same = new_use(stream, region, write)
        uses.append(same)
    same.followers = None
    if not hides_any:
        return uses
    return [use for use in uses if use is same or not hides(stream, region, write, use)]

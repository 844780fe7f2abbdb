"""Checks that an array is the memory that a descriptor, or a size, describes."""

cimport cython
from libc.math cimport signbit
from libc.stdint cimport int64_t

from cydnn.runtime.memory cimport View, dense_bytes, get_layout, set_layout

from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.runtime.layouts import Layout

cdef enum:
    INT8 = 8
    UINT8 = 0x108
    MAX_SNAPSHOTS = 1 << 14

cdef dict snapshots = {}


@cython.final
cdef class Snapshot:
    """A descriptor's contents at one moment. Equal contents share one, so it is a cheap key."""


cdef Snapshot snapshot_of(object value):
    """The snapshot of a `Layout`, or of contents, which may have a `layout`."""
    key = type(value), value, negative_zeros(value)
    cdef Snapshot snapshot = snapshots.get(key)
    if snapshot is not None:
        return snapshot
    snapshot = Snapshot.__new__(Snapshot)
    snapshot.value = value
    layout = snapshot.layout = value if type(value) is Layout else getattr(value, "layout", None)
    if layout is not None:
        set_layout(&snapshot.wanted, layout)
        snapshot.nbytes = min(layout.nbytes, (1 << 63) - 1)
        snapshot.dense, snapshot.overlaps = layout.dense, layout.overlaps
        snapshot.backwards = layout.reach[0] < 0
        for index, axis in enumerate(layout.order):
            snapshot.memory_shape[index] = layout.shape[axis]
    if len(snapshots) >= MAX_SNAPSHOTS:
        snapshots.clear()
    snapshots[key] = snapshot
    return snapshot


cdef int64_t negative_zeros(object value) except -1:
    """A bit for each field that is -0.0, which comparison takes for 0.0."""
    cdef int64_t bits = 0
    if isinstance(value, tuple):
        for field in <tuple> value:
            bits <<= 1
            if type(field) is float and <double> field == 0 and signbit(<double> field):
                bits |= 1
    return bits


cdef bint has_shape(View* given, int ndim, int64_t* shape) noexcept:
    cdef int axis
    for axis in range(ndim if given.ndim == ndim else 0):
        if given.shape[axis] != shape[axis]:
            return False
    return given.ndim == ndim


cdef bint is_row_major(View* given) noexcept:
    cdef int64_t step = 1
    cdef int axis
    for axis in range(given.ndim - 1, -1, -1):
        if given.shape[axis] != 1 and given.strides[axis] != step:
            return False
        step *= given.shape[axis]
    return True


cdef int check_tensor(View* given, Snapshot snapshot, str described_by) except -1:
    cdef View* wanted = &snapshot.wanted
    if given.dtype == wanted.dtype:
        if covers(given, wanted):
            return 0
        if has_shape(given, wanted.ndim, wanted.shape):
            if (snapshot.dense and has_shape(given, wanted.ndim, snapshot.memory_shape)
                    and is_row_major(given)):
                return 0
            raise wrong_strides(get_layout(given), snapshot.layout, described_by)
    elif given.dtype != UINT8 and given.dtype != INT8:
        raise ArgumentTypeError(
            f"the array is {get_layout(given).dtype}, and {described_by} says "
            f"{snapshot.layout.dtype}; convert the array, or change the descriptor, or cast a pointer "
            f"with as_pointer")
    if snapshot.backwards:
        raise ArgumentError(f"{described_by} has the negative strides {snapshot.layout.strides}, which "
                            f"reach below a buffer's start; pass an array with those strides")
    if dense_bytes(given) < snapshot.nbytes:
        check_block(given, snapshot.nbytes,
                    f"{described_by}, {snapshot.layout.dtype} {snapshot.layout.shape},")
    return 0


cdef object wrong_strides(object given, object wanted, str described_by):
    def words(layout):
        return f"{layout.strides}" + (f" ({layout.format})" if layout.format else "")

    return ArgumentError(
        f"the array's strides are {words(given)}, and {described_by} says {words(wanted)}; copy "
        f"the array into that layout, or describe it with TensorDescriptor.from_array")


cdef int check_block(View* given, size_t nbytes, str described_by) except -1:
    cdef int64_t available = dense_bytes(given)
    if available < 0:
        layout = get_layout(given)
        raise ArgumentError(
            f"an array of shape {layout.shape} and strides {layout.strides} is not one dense block, "
            f"and {described_by} does not describe it; pass a contiguous copy")
    if <size_t> available < nbytes:
        raise ArgumentError(f"the array has {available} bytes, and {described_by} needs {nbytes}")
    return 0


cdef int check_alignment(void* address, size_t alignment) except -1:
    if <size_t> address & (alignment - 1):
        raise ArgumentError(f"the address {<size_t> address:#x} is not aligned: it must be a "
                            f"multiple of {alignment} bytes")
    return 0

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_XINCREF

from cydnn.runtime.foreign cimport Origin
from cydnn.runtime.memory cimport Allocation, Memory, View
from cydnn.runtime.streams cimport Stream
from cydnn.runtime.uses cimport Region

cdef enum:
    MAX_USES = 10  # more spill into `spilled`
    MAX_FOREIGN = 4


@cython.no_gc
cdef class Launch:
    cdef Stream stream
    cdef int device
    cdef bint sync, pushed, capturing
    cdef bint dry  # in a dry run: leave the work out, or `settle` will raise
    cdef View spare
    cdef Origin origin
    # Allocations, each with a reference of ours. Those before `settled` are already ordered.
    cdef PyObject* uses[MAX_USES]
    cdef char writes[MAX_USES]
    cdef short n_uses, settled, n_foreign
    cdef Region* regions  # of the uses, once one needs it. One that begins at 0 is the whole.
    cdef void* foreign[MAX_FOREIGN]
    cdef list alive, spilled

    cdef int begin(self, Stream stream, bint sync) except -1
    cdef View* take(self, object array, bint write) except NULL
    cdef View* _take_foreign(self, object array)  except NULL
    cdef void narrow(self, View* extent, char* address) noexcept
    cdef void narrow_to_run(self, char* address, size_t nbytes) noexcept
    cdef void _set_region(self, Region region) noexcept
    cdef int _join(self, void* other) except -1
    cdef int keep(self, object thing) except -1
    cdef int settle(self) except -1
    cdef int end(self) except -1
    cdef int _spill(self) except -1
    cdef void _drop_uses(self) noexcept


cdef Launch launch_on(Stream stream)
cdef View* look(object array, View* view) except NULL


cdef inline bint is_shared(Launch launch, object array) noexcept:
    """Whether other streams use an array's allocation, so that it is worth a `narrow`."""
    if not isinstance(array, Memory) or (<Memory> array).allocation is None:
        return False
    return has_other_users(<PyObject*> (<Memory> array).allocation, launch)


cdef inline bint has_other_users(PyObject* allocation, Launch launch) noexcept:
    return (<Allocation> allocation).writer is not launch.stream or (
        (<Allocation> allocation).uses is not None)


cdef inline bint take_quickly(Launch launch, Memory array, bint write) noexcept:
    """`take` for the common case, with no call and no error. If it is false, `take` decides."""
    return take_part_quickly(launch, array, write, NULL if array.is_pointer else &array.geometry)


cdef inline bint take_part_quickly(Launch launch, Memory array, bint write, View* extent) noexcept:
    """`take_quickly`, and then `narrow` to an extent that is not NULL."""
    cdef PyObject* allocation = <PyObject*> array.allocation
    if (<object> allocation is None or (<Allocation> allocation).freed or array.geometry.readonly
            or array.geometry.device != launch.device or launch.capturing
            or launch.n_uses == MAX_USES or (<Allocation> allocation).dry_run is not None):
        return False
    Py_XINCREF(allocation)
    (<Allocation> allocation).busy += 1
    launch.uses[launch.n_uses], launch.writes[launch.n_uses] = allocation, write
    launch.n_uses += 1
    if has_other_users(allocation, launch) and extent != NULL:
        launch.narrow(extent, array.geometry.data)
    return True

cimport cython

from cydnn._calls.extents cimport Snapshot


@cython.final
cdef class Kind:
    cdef readonly str name, title
    cdef str family, class_name, contents_name, create_name, destroy_name
    cdef bint born_set
    cdef void* destructor
    cdef object found_class

    cdef Resource wrap(self, void* raw, bint owned)


@cython.final
@cython.no_gc
cdef class Owner:
    cdef void* raw
    cdef void* destructor
    cdef int device
    cdef dict held


cdef class Resource:
    cdef void* raw
    cdef Kind kind
    cdef Owner owner
    cdef Snapshot snapshot
    cdef int users  # the calls that are reading it, or -1 while one writes it
    cdef bint has_value, shared, is_closed
    cdef public bint _follows
    cdef Resource twin
    cdef readonly dict _kept
    cdef object __weakref__

    cdef int check_open(self) except -1
    cdef Snapshot current(self)
    cdef Resource for_float64(self)
    cdef void changed(self, bint has_value) noexcept
    cdef int hold(self, object key, object thing) except -1
    cdef void let_go(self) noexcept

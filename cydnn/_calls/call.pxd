cimport cython
from cpython.object cimport PyObject

from cydnn._calls.extents cimport Snapshot
from cydnn._calls.functions cimport Function
from cydnn._calls.handles cimport HandleBase
from cydnn._calls.resources cimport Kind, Resource
from cydnn.runtime.launch cimport Launch
from cydnn.runtime.memory cimport View

cdef enum:
    MAX_ARGUMENTS = 36
    FLOAT64 = 0x240  # its code in dtypes.py

cdef enum Mode:
    ABSENT  # not a descriptor, or None
    USE  # must be set
    GET  # must be set; for the getters that read its contents
    ANY  # may be unset
    UPDATE  # one field is set, so an unset descriptor stays unset
    SET
    DESTROY

cdef union Scalar:
    float single
    double wide

# What is known of one argument. It is small so that a `Call` stays within 1,032 bytes, which glibc
# serves from the thread's cache. A larger request first sorts out the blocks that cuDNN has just freed.
cdef struct Slot:
    void* address  # a buffer's; or a `Resource`, borrowed from the arguments; or a `Scalar`
    Mode mode
    signed char bound  # the position of a buffer's descriptor, or -1
    char is_buffer


@cython.final
@cython.no_gc
cdef class Call(Launch):
    cdef Function function
    cdef tuple arguments
    cdef HandleBase handle
    cdef void* address
    cdef bint writes_descriptors
    cdef list nested, temporaries
    cdef dict values
    cdef Slot slots[MAX_ARGUMENTS]

    cdef object blame(self, int at, object error)
    cdef void* on_handle(self, int at) except? NULL
    cdef void* on_stream(self, int at) except? NULL
    cdef unsigned long long integer(self, int at, long long low, unsigned long long high) except? 99
    cdef int member(self, int at, object enum) except? -1
    cdef double real(self, int at, bint single) except? -1
    cdef object number(self, int at)
    cdef void* descriptor(self, int at, Kind kind, Mode mode, bint optional) except? NULL
    cdef void* _descriptor(self, int at, Kind kind, Mode mode, bint optional) except? NULL
    cdef int _use_kept(self, Resource holder) except -1
    cdef void* follow(self, int at, int tensor) except NULL
    cdef bint is_wide(self, int at) noexcept
    cdef Snapshot snapshot(self, int at)
    cdef void* array(self, int at, int count, str format, bint optional) except? NULL
    cdef void* scalar(self, int at, int typed_by) except NULL
    cdef void* element(self, int at, int typed_by, bint optional) except? NULL
    cdef View* _buffer(self, int at, bint write, bint optional) except? NULL
    cdef void* tensor(self, int at, int bound, bint write, bint optional, int align) except? NULL
    cdef inline bint _take_exact(self, int at, PyObject* snapshot, bint write, int align) noexcept
    cdef inline bint _take_aligned(self, int at, bint write, int align, View* extent) noexcept
    cdef void* shaped(self, int at, Snapshot snapshot, str described_by, bint write, bint optional,
                      int align) except? NULL
    cdef void* block(self, int at, int bound, size_t nbytes, bint write, bint optional,
                     int align) except? NULL
    cdef void* _aligned_stand_in(self, int at, size_t nbytes, int align) except NULL
    cdef void* computed(self, int at, bint write, bint optional, int align) except? NULL
    cdef int apart(self, int written, int read) except -1
    cdef size_t _filled(self, int at) except? 1
    cdef void* room(self, int at, long long count, object item) except NULL
    cdef list listed(self, void* data, long long count, object item)
    cdef object created(self, void* raw, Kind kind)
    cdef object kept(self, int holder, str name, void* raw, Kind kind)
    cdef int destroy(self, int at) except -1
    cdef int _note(self, int at, object value) except -1
    cdef object _value(self, int at, bint as_numpy)
    cdef object _run(self, tuple hook, bint as_numpy)
    cdef int _check(self) except -1
    cdef inline object _gist(self, int at)
    cdef bint ready(self, bint has_results) except -1
    cdef int done(self, int status) except -1
    cdef object emulate(self)
    cdef int _record(self, bint succeeded) except -1


cdef Call begin(Function function, tuple arguments)

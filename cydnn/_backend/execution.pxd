from cydnn._calls.call cimport Call
from cydnn._calls.resources cimport Resource
from cydnn._calls.runners cimport MAX_TENSORS, CompiledRunner

cdef enum:
    PACKS = 4

cdef struct Pack:
    void* descriptor
    void* workspace
    void* tensors[MAX_TENSORS]


cdef class ExecutionPlan(CompiledRunner):
    cdef Resource descriptor
    cdef int count, total, newest
    cdef object constants
    cdef void* constant_addresses[MAX_TENSORS]
    cdef Pack packs[PACKS]

    cdef int execute(self, Call call, void** tensors, char* workspace) except -1
    cdef int _pack(self, void** tensors, void* workspace) noexcept nogil

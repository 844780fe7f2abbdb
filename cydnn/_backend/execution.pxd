cimport cython

from cydnn._calls.resources cimport Resource

cdef enum:
    MAX_TENSORS = 32  # a graph's inputs, outputs and constants
    PACKS = 4

cdef struct Pack:
    void* descriptor
    void* workspace
    void* tensors[MAX_TENSORS]


@cython.final
cdef class ExecutionPlan:
    cdef Resource descriptor
    cdef int count, total, newest
    cdef object constants
    cdef void* constant_addresses[MAX_TENSORS]
    cdef readonly size_t workspace_size
    cdef Pack packs[PACKS]

    cdef int execute(self, void* handle, void** tensors, void* workspace) except -1
    cdef int _pack(self, void** tensors, void* workspace) noexcept nogil

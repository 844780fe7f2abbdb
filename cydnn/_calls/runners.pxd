from cydnn._calls.call cimport Call

cdef enum:
    MAX_TENSORS = 32  # a problem's inputs, outputs and constants


cdef class CompiledRunner:
    cdef readonly size_t workspace_size

    cdef int execute(self, Call call, void** tensors, char* workspace) except -1


cdef int execute_any(object runner, Call call, void** tensors, int count, char* workspace) except -1

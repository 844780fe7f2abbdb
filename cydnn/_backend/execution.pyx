"""Runs an execution plan. This is the hot path, so it calls cuDNN through C pointers."""

from libc.stdint cimport int64_t
from libc.string cimport memcmp, memcpy

from cydnn._calls.call cimport Call
from cydnn._calls.functions cimport clear_error_text, symbol, take_error_text
from cydnn._calls.resources cimport Resource
from cydnn._calls.runners cimport MAX_TENSORS, CompiledRunner
from cydnn.runtime.driver cimport CPU, destroy

from collections.abc import Sequence
from typing import Any

from cydnn._calls import failures
from cydnn._calls.generated import types
from cydnn.runtime.errors import ArgumentError

ctypedef int (*Unary)(void*) noexcept nogil
ctypedef int (*Create)(int, void**) noexcept nogil
ctypedef int (*Set)(void*, int, int, int64_t, void*) noexcept nogil
ctypedef int (*Execute)(void*, void*, void*) noexcept nogil

cdef Create c_create
cdef Set c_set
cdef Unary c_finalize, c_destroy
cdef Execute c_execute = NULL

cdef int VARIANT_PACK = types.CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR
cdef int UNIQUE_IDS = types.CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS
cdef int DATA_POINTERS = types.CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS
cdef int WORKSPACE = types.CUDNN_ATTR_VARIANT_PACK_WORKSPACE
cdef int INT64 = types.CUDNN_TYPE_INT64
cdef int VOID_PTR = types.CUDNN_TYPE_VOID_PTR

TENSOR_LIMIT: int = MAX_TENSORS

cdef int64_t uids[MAX_TENSORS]
for _uid in range(MAX_TENSORS):
    uids[_uid] = _uid + 1


cdef class ExecutionPlan(CompiledRunner):
    """A finalised plan, and the variant packs of its last few sets of addresses.

    A pack costs a microsecond to make and cannot be changed, while programs tend to come back with
    the same buffers. `constants` are NumPy arrays, for the tensors that are passed by value.
    """

    def __init__(self, descriptor: Resource, count: int, workspace_size: int,
                 constants: Sequence[Any] = ()) -> None:
        global c_create, c_set, c_finalize, c_destroy, c_execute
        self.total, self.constants = count + len(constants), tuple(constants)
        if self.total > MAX_TENSORS:
            raise ArgumentError(f"a plan takes at most {MAX_TENSORS} tensors, not {self.total}")
        for index, constant in enumerate(self.constants):
            self.constant_addresses[index] = <void*> <size_t> constant.ctypes.data
        self.descriptor, self.count, self.workspace_size = descriptor, count, workspace_size
        if c_execute == NULL:
            c_create = <Create> symbol("cudnnBackendCreateDescriptor")
            c_set = <Set> symbol("cudnnBackendSetAttribute")
            c_finalize = <Unary> symbol("cudnnBackendFinalize")
            c_destroy = <Unary> symbol("cudnnBackendDestroyDescriptor")
            c_execute = <Execute> symbol("cudnnBackendExecute")

    def __dealloc__(self):
        for index in range(PACKS):
            destroy(CPU, c_destroy, self.packs[index].descriptor)

    cdef int execute(self, Call call, void** tensors, char* workspace) except -1:
        cdef int status
        cdef void* handle = call.handle.raw
        cdef void* plan = self.descriptor.raw
        clear_error_text()
        with nogil:
            status = (self._pack(tensors, workspace)
                      or c_execute(handle, plan, self.packs[self.newest].descriptor))
        if status:
            raise failures.status_error("cudnnBackendExecute", status, take_error_text(), None)
        return 0

    cdef int _pack(self, void** tensors, void* workspace) noexcept nogil:
        """Make `newest` the index of a pack with these addresses, and return the status."""
        cdef size_t size = self.count * sizeof(void*)
        cdef Pack* pack
        cdef int index, status
        for index in range(PACKS):
            pack = &self.packs[index]
            if (pack.descriptor != NULL and pack.workspace == workspace
                    and memcmp(pack.tensors, tensors, size) == 0):
                self.newest = index
                return 0
        self.newest = (self.newest + 1) % PACKS
        pack = &self.packs[self.newest]
        if pack.descriptor != NULL:
            c_destroy(pack.descriptor)
        pack.descriptor, pack.workspace = NULL, workspace
        memcpy(pack.tensors, tensors, size)
        memcpy(pack.tensors + self.count, self.constant_addresses,
               (self.total - self.count) * sizeof(void*))
        status = (c_create(VARIANT_PACK, &pack.descriptor)
                  or c_set(pack.descriptor, UNIQUE_IDS, INT64, self.total, uids)
                  or c_set(pack.descriptor, DATA_POINTERS, VOID_PTR, self.total, pack.tensors)
                  or c_set(pack.descriptor, WORKSPACE, VOID_PTR, 1, &workspace)
                  or c_finalize(pack.descriptor))
        if status and pack.descriptor != NULL:
            c_destroy(pack.descriptor)
            pack.descriptor = NULL
        return status

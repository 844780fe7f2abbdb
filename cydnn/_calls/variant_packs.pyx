# cython: boundscheck=False, wraparound=False
"""`cudnnBackendExecute`, which checks a plan and a pack once, and then only orders the arrays."""

cimport cython

from cydnn._calls.call cimport ANY, Call, begin
from cydnn._calls.functions cimport Function
from cydnn._calls.resources cimport Kind
from cydnn.runtime.driver cimport CPU
from cydnn.runtime.memory cimport View

from typing import TYPE_CHECKING

from cydnn._calls import marshal
from cydnn._calls.families.backend import BackendDescriptor, check_runnable, device_arrays
from cydnn._calls.generated import kinds
from cydnn.runtime.errors import Error, StateError

if TYPE_CHECKING:
    from cydnn import Handle

ctypedef int (*Execute)(void*, void*, void*) noexcept nogil

cdef enum:
    AT_PLAN = 1
    AT_PACK = 2

cdef Kind BACKEND = kinds.Backend
cdef Function EXECUTE = Function(
    "cudnnBackendExecute", "backend", ("handle", "executionPlan", "variantPack"))


@cython.final
cdef class Pointer:
    """An array of a pack, and the address that cuDNN has for it."""

    cdef object array
    cdef str name
    cdef char* address
    cdef bint is_written


@cython.final
cdef class Binding:
    """A pack that has passed the checks with one plan, which is known by its record.

    Initialising the plan gives it a new record, and any change to the pack drops its binding.
    """

    cdef object plan_record
    cdef int device
    cdef list pointers


cdef Binding bind(Call call, object plan, object pack):
    cdef Binding binding = Binding.__new__(Binding)
    cdef Pointer pointer
    try:
        check_runnable(plan, pack)
        if plan._record.is_emulated and call.device != CPU:
            raise StateError("executionPlan is for the reference device, and the handle for a GPU")
    except Error as error:
        raise error._within(EXECUTE.name) from None
    binding.plan_record, binding.device, binding.pointers = plan._record, call.device, []
    for name, array, address in device_arrays(plan, pack):
        pointer = Pointer.__new__(Pointer)
        pointer.name, pointer.array, pointer.address = name, array, <char*> <size_t> address
        pointer.is_written = not marshal.is_readonly(array)
        binding.pointers.append(pointer)
    pack._binding = binding
    return binding


cdef int take_arrays(Call call, Binding binding) except -1:
    cdef Pointer pointer = None
    cdef View* view
    try:
        for pointer in binding.pointers:
            view = call.take(pointer.array, pointer.is_written)
            if view.data != pointer.address:
                raise StateError("the array has moved in memory since it was set; make a new pack")
    except Error as error:
        raise call.blame(AT_PACK, error._within(pointer.name)) from None
    return 0


def cudnnBackendExecute(handle: Handle, executionPlan: BackendDescriptor,
                        variantPack: BackendDescriptor) -> None:
    """Run a plan on the pointers of a variant pack. On a GPU, their extents are not checked."""
    cdef Call call = begin(EXECUTE, (handle, executionPlan, variantPack))
    cdef void* c_handle = call.on_handle(0)
    # ANY leaves out the walk through all that the plan keeps alive.
    cdef void* c_plan = call.descriptor(AT_PLAN, BACKEND, ANY, False)
    cdef void* c_pack = call.descriptor(AT_PACK, BACKEND, ANY, False)
    cdef Binding binding = variantPack._binding
    cdef int status
    if (binding is None or binding.plan_record is not executionPlan._record
            or binding.device != call.device):
        binding = bind(call, executionPlan, variantPack)
    take_arrays(call, binding)
    if not call.ready(False):
        call.emulate()
        return
    with nogil:
        status = (<Execute> call.address)(c_handle, c_plan, c_pack)
    call.done(status)

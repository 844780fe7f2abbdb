"""Refuses a PyTorch tensor whose values are not those in the memory that it points to.

DLPack tells neither of a pending negation or conjugation, nor of a storage that is missing or too
short. Asking the tensor's methods costs more than reading it does, so where PyTorch's C functions
can be called, they let the ordinary tensor pass first.
"""

from cpython.object cimport PyObject
from libc.stdint cimport int32_t, int64_t

from cydnn.runtime.memory cimport View

import ctypes

from cydnn.runtime.errors import ArgumentError, ArgumentTypeError

# Each takes the address of an `at::Tensor`. The first returns a C++ bool, and the second a status.
ctypedef unsigned char (*Flag)(void*) noexcept
ctypedef int32_t (*Count)(void*, int64_t*) noexcept

cdef struct Shortcut:
    Flag is_neg, is_conj
    Count storage_offset, storage_bytes

cdef Shortcut shortcut
cdef bint has_shortcut = False

# In the order of `Shortcut`.
_SYMBOLS = (
    "_ZN2at6native6is_negERKNS_6TensorE",
    "_ZN2at6native7is_conjERKNS_6TensorE",
    "aoti_torch_get_storage_offset",
    "aoti_torch_get_storage_size",
)


cdef inline void** payload(object tensor) noexcept:
    """The `at::Tensor`, which follows the object's header and is one pointer, `_cdata`."""
    return <void**> (<char*> <PyObject*> tensor + sizeof(PyObject))


cdef int find_shortcut(object torch) except -1:
    """Use the C functions, if this PyTorch has them and lays its tensors out as `payload` says."""
    global has_shortcut
    probe, library = torch.empty(0, device="cpu"), ctypes.CDLL(torch._C.__file__)
    if <size_t> payload(probe)[0] == probe._cdata and all([hasattr(library, s) for s in _SYMBOLS]):
        for index, name in enumerate(_SYMBOLS):
            (<size_t*> &shortcut)[<int> index] = ctypes.cast(library[name], ctypes.c_void_p).value
        has_shortcut = True
    return 0


cdef inline int64_t elements_spanned(View* view) noexcept:
    """From the first element to the last. PyTorch has no negative strides."""
    cdef int64_t last = 0
    cdef int axis
    for axis in range(view.ndim):
        if view.shape[axis] == 0:
            return 0
        last += (view.shape[axis] - 1) * view.strides[axis]
    return last + 1


cdef int check_tensor(object tensor, View* view) except -1:
    cdef int64_t offset, stored, spanned = elements_spanned(view)
    cdef void* raw = payload(tensor)
    if not spanned:
        return 0
    if not has_shortcut or (
            shortcut.is_neg(raw) or shortcut.is_conj(raw)
            or shortcut.storage_offset(raw, &offset) or shortcut.storage_bytes(raw, &stored)):
        if tensor.is_neg():
            raise ArgumentError("the tensor is a lazily negated view; call its resolve_neg() first")
        if tensor.is_conj():
            raise ArgumentError("the tensor is a lazily conjugated view; call its resolve_conj() first")
        offset, stored = tensor.storage_offset(), tensor.untyped_storage().nbytes()
    if <size_t> view.data == <size_t> (offset * view.itemsize):  # its storage is at address 0
        raise ArgumentTypeError("the array has no memory behind it")
    if (offset + spanned) * view.itemsize > stored:
        raise ArgumentError(f"the tensor reaches {(offset + spanned) * view.itemsize:,} bytes into "
                            f"a storage that has {stored:,}")
    return 0

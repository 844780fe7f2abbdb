"""Reads where another library's array lies, and on which stream that library works."""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int64_t

from cydnn.runtime.dlpack cimport (
    DL_CPU, DL_CUDA, DL_CUDA_HOST, DL_CUDA_MANAGED, DL_IS_COPIED, DL_READ_ONLY, ExchangeTable, Managed,
    Tensor, Versioned)
from cydnn.runtime.driver cimport CPU
from cydnn.runtime.memory cimport MAX_RANK, View, set_layout
from cydnn.runtime.tensors cimport check_tensor, find_shortcut

import sys

import numpy as np

from cydnn.runtime import c_values, driver, dtypes
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, CudaError, Error
from cydnn.runtime.layouts import packed_strides

cdef enum:
    FIRST_PAGE = 4096  # nobody has memory below this address

cdef enum Protocol:
    TABLE
    CUPY
    TORCH
    DLPACK
    INTERFACE


@cython.final
cdef class Reader:
    """How to read the arrays of one type."""

    cdef object cls, current_stream, last_dtype
    cdef Protocol protocol
    cdef ExchangeTable* table
    cdef bint immutable, is_torch
    cdef int last_code


cdef dict readers = {}
cdef Reader last = Reader()


cdef Reader reader_for(object array):
    cdef Reader reader = Reader()
    cls = reader.cls = type(array)
    table = getattr(cls, "__dlpack_c_exchange_api__", None)
    if PyCapsule_IsValid(table, "dlpack_exchange_api"):
        reader.table = <ExchangeTable*> PyCapsule_GetPointer(table, "dlpack_exchange_api")
        while reader.table != NULL and reader.table.major != 1:
            reader.table = reader.table.previous
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    if isinstance(array, (np.ndarray, np.generic)):
        raise ArgumentTypeError("a NumPy array is in host memory; copy it with cydnn.to_device()")
    if isinstance(array, c_values.POINTERS):
        raise ArgumentTypeError("a pointer of ctypes has no shape; pass an array, or where a bare "
                                "address serves, that address as an int")
    reader.is_torch = torch is not None and isinstance(array, torch.Tensor)
    if reader.is_torch:
        find_shortcut(torch)
    if reader.table != NULL and reader.table.borrow != NULL:
        reader.protocol = TABLE
    elif cupy is not None and isinstance(array, cupy.ndarray):
        # Its attributes are quicker to read than a capsule, and it tells its current stream.
        reader.protocol, reader.current_stream = CUPY, cupy.cuda.get_current_stream
    elif reader.is_torch:  # a version with no table
        reader.protocol, reader.current_stream = TORCH, torch.cuda.current_stream
    elif hasattr(cls, "__dlpack__"):
        reader.protocol = DLPACK
    elif hasattr(cls, "__cuda_array_interface__") or hasattr(array, "__cuda_array_interface__"):
        reader.protocol = INTERFACE
    else:
        hint = ("; a sequence is in host memory, so copy it with cydnn.to_device()"
                if isinstance(array, (list, tuple, bytes, bytearray, memoryview, range)) else "")
        raise ArgumentTypeError(f"expected an array on the device, not {cls.__name__}{hint}")
    reader.immutable = cls.__module__.partition(".")[0] in ("jax", "jaxlib")
    if len(readers) > 256:
        readers.clear()
    readers[cls] = reader
    return reader


cdef object read(object array, View* view, Origin* origin, object stream):
    """Fill `view` and `origin`. Returns what must live until our work is done, or None.

    `stream` is DLPack's number for our stream, for a library that will not tell its own.
    """
    global last
    cdef Tensor tensor
    cdef Reader reader = last
    if reader.cls is not type(array):
        reader = readers.get(type(array)) or reader_for(array)
        last = reader
    view.readonly = reader.immutable
    if origin.reader != <void*> reader:
        origin.known, origin.stream, origin.reader, origin.device = True, NULL, <void*> reader, CPU
    lease = None
    try:
        if reader.protocol == TABLE:
            raise_if(reader.table.borrow(<void*> array, &tensor))
            from_tensor(&tensor, view)
            if must_ask(origin, view):
                raise_if(reader.table.current_stream(
                    tensor.device_type, tensor.device_id, &origin.stream))
        elif reader.protocol == CUPY:
            from_cupy(array, reader, view, origin)
        elif reader.protocol == TORCH:
            from_torch(array, reader, view, origin)
        elif reader.protocol == DLPACK:
            origin.known = False
            lease = from_capsule(array, view, stream)
        else:
            from_interface(array.__cuda_array_interface__, view, origin)
            lease = array
        if reader.is_torch:
            check_tensor(array, view)
    except Error:
        raise
    except Exception as error:
        cause = (str(error).splitlines() or [type(error).__name__])[0]
        raise ArgumentTypeError(
            f"this {type(array).__name__} does not expose its memory: {cause}") from error
    if <size_t> view.data < FIRST_PAGE and not is_empty(view):
        raise ArgumentTypeError("the array has no memory behind it")
    return lease


cdef bint is_empty(View* view) noexcept:
    cdef int axis
    for axis in range(view.ndim):
        if view.shape[axis] == 0:
            return True
    return False


cdef inline bint must_ask(Origin* origin, View* view) noexcept:
    cdef bint new = view.device != CPU and view.device != origin.device
    origin.device = view.device
    return new


cdef inline int raise_if(int failed) except -1:
    # The table's functions set a Python exception themselves.
    return -1 if failed else 0


cdef int set_rank(View* view, Py_ssize_t ndim) except -1:
    if ndim > MAX_RANK:
        raise ArgumentError(f"an array of {ndim} axes; the limit is {MAX_RANK}")
    view.ndim = ndim
    return 0


cdef int from_tensor(Tensor* tensor, View* view) except -1:
    cdef int64_t step = 1
    cdef int axis
    if tensor.lanes != 1 or tensor.bits < 8:
        raise ArgumentTypeError("packed elements are not supported; view the array as uint8")
    set_rank(view, tensor.ndim)
    view.data = <char*> tensor.data + tensor.byte_offset
    if tensor.device_type in (DL_CUDA, DL_CUDA_MANAGED):
        view.device = tensor.device_id
    elif tensor.device_type in (DL_CPU, DL_CUDA_HOST):
        view.device = CPU
    else:
        raise ArgumentTypeError(f"the array is neither on the host nor on an NVIDIA GPU: its DLPack "
                                f"device type is {tensor.device_type}")
    view.dtype = tensor.code << 8 | tensor.bits
    view.itemsize = tensor.bits >> 3
    for axis in range(view.ndim - 1, -1, -1):
        view.shape[axis] = tensor.shape[axis]
        view.strides[axis] = tensor.strides[axis] if tensor.strides != NULL else step
        step *= tensor.shape[axis]
    if tensor.data == NULL and step:
        raise ArgumentTypeError("the array has no memory behind it")
    return 0


cdef int64_t in_elements(int64_t stride, int itemsize) except? -1:
    if stride & (itemsize - 1):
        raise ArgumentError(f"a stride of {stride} bytes is not a whole number of elements")
    return stride // itemsize


cdef int from_cupy(object array, Reader reader, View* view, Origin* origin) except -1:
    cdef tuple shape = array.shape, strides = array.strides
    cdef int axis
    dtype, pointer = array.dtype, array.data
    if dtype is not reader.last_dtype:
        reader.last_code, reader.last_dtype = dtypes.code_of(dtype), dtype
    view.dtype = reader.last_code
    view.itemsize = (view.dtype & 0xFF) >> 3
    set_rank(view, len(shape))
    view.data = <char*> <size_t> pointer.ptr
    device = pointer.device_id
    view.device = device
    for axis in range(view.ndim):
        view.shape[axis] = shape[axis]
        view.strides[axis] = in_elements(strides[axis], view.itemsize)
    if must_ask(origin, view):
        origin.stream = <void*> <size_t> reader.current_stream(device).ptr
    return 0


cdef int from_torch(object array, Reader reader, View* view, Origin* origin) except -1:
    set_layout(view, (dtypes.as_dtype(array.dtype), array.shape, array.stride()))
    view.data = <char*> <size_t> array.data_ptr()
    view.device = array.get_device() if array.is_cuda else CPU
    if must_ask(origin, view):
        origin.stream = <void*> <size_t> reader.current_stream(view.device).cuda_stream
    return 0


cdef object from_capsule(object array, View* view, object stream):
    cdef Versioned* versioned
    if array.__dlpack_device__()[0] not in (DL_CUDA, DL_CUDA_MANAGED):
        stream = None
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
    except TypeError:  # it is older than `copy`
        capsule = any_capsule(array, stream)
    except (BufferError, ValueError):  # it can only give a copy, in which a write would be lost
        capsule, view.readonly = any_capsule(array, stream), True
    # The capsule stays unconsumed, so that dropping it runs its library's deleter.
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        versioned = <Versioned*> PyCapsule_GetPointer(capsule, "dltensor_versioned")
        view.readonly = view.readonly or versioned.flags & (DL_READ_ONLY | DL_IS_COPIED)
        from_tensor(&versioned.tensor, view)
    else:
        from_tensor(&(<Managed*> PyCapsule_GetPointer(capsule, "dltensor")).tensor, view)
    return array, capsule


cdef object any_capsule(object array, object stream):
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        return array.__dlpack__(stream=stream)


cdef int from_interface(object interface, View* view, Origin* origin) except -1:
    if interface.get("mask") is not None:
        raise ArgumentTypeError("masked arrays are not supported")
    dtype, shape = dtypes.as_dtype(interface["typestr"]), tuple(interface["shape"])
    strides = interface.get("strides")
    set_layout(view, (dtype, shape, packed_strides(shape) if strides is None else
                      [in_elements(stride, dtype.itemsize) for stride in strides]))
    address, readonly = interface["data"]
    view.data = <char*> <size_t> (address or 0)
    view.readonly = view.readonly or readonly
    view.device = device_of(address) if address else 0
    origin.known = interface.get("stream") is not None
    origin.stream = <void*> <size_t> (interface.get("stream") or 0)
    return 0


cdef int device_of(object address) except -2:
    key = driver.start().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    try:
        return driver.call(None, "cuPointerGetAttribute", key, address)
    except CudaError:
        return CPU

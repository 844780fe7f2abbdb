"""The handles of cuBLAS and cuBLASLt, and the arguments that only their calls have."""

from cydnn._calls.call cimport Call, Scalar
from cydnn._calls.extents cimport check_alignment
from cydnn._calls.functions cimport symbol
from cydnn._calls.handles cimport HandleBase
from cydnn._calls.resources cimport Kind, Owner, Resource
from cydnn.runtime.arrays cimport DeviceArray, new_array
from cydnn.runtime.driver cimport CPU
from cydnn.runtime.launch cimport is_shared, look
from cydnn.runtime.memory cimport View, dense_bytes, get_layout, set_layout
from cydnn.runtime.streams cimport Stream, default_stream, stream_at, to_stream

import numbers
from typing import Self

import numpy as np

from cydnn._calls.families.blas import OnDevice, batch_alignment, lies_within
from cydnn._calls.generated import kinds, types
from cydnn._calls.marshal import as_member
from cydnn.runtime import c_values, devices, driver, dtypes
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, Error, StateError
from cydnn.runtime.layouts import Layout
from cydnn.typing import Array, DeviceLike, StreamLike

ctypedef int (*Getter)(void*, void*) noexcept nogil

cdef Kind KIND = kinds.BlasHandle
cdef object FLOAT32 = np.dtype("float32"), FLOAT64 = np.dtype("float64")


cdef object raw_calls():
    from cydnn._calls.generated import blas_handle  # which imports this module
    return blas_handle


cdef class BlasHandle(HandleBase):
    """A `cublasHandle_t`, for the cuBLAS functions of `cydnn.capi`. `cydnn.blas` takes a `Handle`.

    Threads that share one take turns.

    Parameters
    ----------
    device, stream, sync
        These are as in `Handle`.
    """

    def __cinit__(self):
        self._modes = {}

    def __init__(self, device: DeviceLike | None = None, stream: StreamLike | None = None, *,
                 sync: bool = True) -> None:
        cdef Stream queue = to_stream(stream, device)
        cdef Owner owner = Owner.__new__(Owner)
        if self.kind is not None:
            raise StateError("this BlasHandle is already made")
        owner.device = queue._ordinal
        if owner.device != CPU:
            owner.destructor = symbol("cublasDestroy_v2")
            with driver.current(owner.device):
                owner.raw = <void*> <size_t> raw_calls().cublasCreate()
        self.raw, self.kind, self.owner, self.has_value = owner.raw, KIND, owner, True
        self.queue, self.ordered = default_stream(owner.device), sync
        self.stream = stream

    def _move(self, stream: Stream) -> None:
        self._space = None  # cuBLAS goes back to its own workspace, even for the same stream
        self.queue = stream  # the call begins on it, since the old one may be gone
        if self.raw != NULL:
            raw_calls().cublasSetStream(self, stream.ptr)
        self.queue = stream
        self.owner.held = {"stream": stream}

    def close(self) -> None:
        """Destroy the handle, after another thread's running call."""
        HandleBase.close(self)
        self._space = None

    cdef int refresh(self) except -1:
        """Notice a stream or a pointer mode that C code has set."""
        cdef void* stream = NULL
        cdef int mode = 0
        if not self.shared:
            return 0
        getter("cublasGetStream_v2")(self.raw, &stream)
        getter("cublasGetPointerMode_v2")(self.raw, &mode)
        self._on_device = mode
        if stream != self.queue.raw:
            self.queue, self._given_stream = stream_at(stream, self.queue._ordinal, None), None
        return 0


cdef class BlasLtHandle(Resource):
    """A `cublasLtHandle_t`, for the cuBLASLt functions of `cydnn.capi`. Threads may share one."""

    def __init__(self, device: DeviceLike | None = None) -> None:
        from cydnn._calls.generated import lt  # which imports this module

        cdef Owner owner = Owner.__new__(Owner)
        if self.kind is not None:
            raise StateError("this BlasLtHandle is already made")
        owner.device = devices.resolve(device)
        if owner.device != CPU:
            owner.destructor = symbol("cublasLtDestroy")
            with driver.current(owner.device):
                owner.raw = <void*> <size_t> lt.cublasLtCreate()
        self.raw, self.kind, self.owner, self.has_value = owner.raw, kinds.LtContext, owner, True

    @classmethod
    def from_handle(cls, ptr: int, device: DeviceLike | None = None) -> Self:
        """Wrap a `cublasLtHandle_t` or `cublasHandle_t` that was made on `device`, and has an owner."""
        ordinal = devices.resolve(device)
        if ordinal == CPU:
            raise ArgumentError("a cublasLtHandle_t belongs to a GPU, not to the reference device")
        cdef Resource handle = super(BlasLtHandle, cls).from_handle(ptr)
        handle.owner.device = ordinal
        return handle

    @property
    def _ordinal(self) -> int:
        self.check_open()
        return self.owner.device

    @property
    def device(self) -> int | str:
        """A GPU's number, or "cpu"."""
        return devices.public(self._ordinal)

    def _stream(self, stream: StreamLike | None) -> Stream:
        """A call's stream, which must be of the handle's device."""
        return to_stream(stream, self.device)


cdef dict getters = {}


cdef Getter getter(str name) except NULL:
    if name not in getters:
        getters[name] = <size_t> symbol(name)
    return <Getter> <size_t> getters[name]


cdef void* on_handle(Call call, int at) except? NULL:
    """Lock the handle, and begin on its stream, with the workspace that it was given."""
    given = call.arguments[at]
    if not isinstance(given, BlasHandle):
        raise call.blame(at, ArgumentTypeError(
            f"expected a BlasHandle, which cublasCreate makes, not {type(given).__name__}"))
    cdef BlasHandle handle = given
    handle.lock()
    call.handle = handle
    try:
        handle.check_open()
        handle.refresh()
        call.begin(handle.queue, handle.ordered)
        if handle._space is not None and not isinstance(handle._space, c_values.POINTERS):
            try:
                call.take(handle._space, True)
            except Error as error:
                raise error._within("its workspace") from None
            if call.capturing:
                handle._pin(handle._space)
    except Error as error:
        raise call.blame(at, error) from None
    return handle.raw


cdef int among(Call call, int at, object enum, tuple usable) except? -1:
    """An enum of which calls take only some values. cuBLAS would print its complaint."""
    cdef int value = call.member(at, enum)
    if value not in usable:
        taken = ", ".join([repr(enum(member)) for member in usable])
        raise call.blame(at, ArgumentError(f"is {as_member(enum, value)!r}; use one of {taken}"))
    return value


cdef object layout_for(Call call, int at):
    """Run the table's expression for an argument."""
    function, positions = call.function.hook(call.function.parameters[at])
    values = [call.arguments[~p] if p < 0 else call._value(p, False) for p in positions]
    try:
        return function(*values)
    except Error as error:
        raise call.blame(at, error) from None


cdef bint plainly_fits(View* view, object layout) except -1:
    """Whether it is an ordinary vector or matrix in a dense array. If not, `check` decides."""
    cdef View wanted
    cdef double span = 1  # in elements. A double cannot overflow
    cdef int axis
    set_layout(&wanted, layout)
    for axis in range(wanted.ndim):
        if wanted.shape[axis] < 1 or wanted.strides[axis] < span:
            return False
        span += <double> (wanted.shape[axis] - 1) * wanted.strides[axis]
    return (view.dtype == wanted.dtype and span * view.itemsize <= dense_bytes(view)
            and not <size_t> view.data & (view.itemsize - 1))


cdef int check(View* view, void* address, object layout, bint write) except -1:
    """Make sure that `layout` may be used at `address`. For a plain int, `view` is NULL."""
    if not layout.size:
        return 0
    if write and layout.overlaps:
        raise ArgumentError(f"is written, and the sizes {layout.shape} with the steps "
                            f"{layout.strides} make its elements overlap")
    if view == NULL and address == NULL:
        raise ArgumentTypeError("expected an array on the device, not NULL")
    if view != NULL:
        given = get_layout(view)
        if given.dtype != layout.dtype and given.dtype.name not in ("uint8", "int8"):
            raise ArgumentTypeError(f"the array is {given.dtype}, and the call takes {layout.dtype}")
        if dense_bytes(view) >= 0:
            if dense_bytes(view) < layout.nbytes:
                raise ArgumentError(
                    f"the array has {dense_bytes(view)} bytes, and the sizes {layout.shape} with the "
                    f"steps {layout.strides} need {layout.nbytes}")
        elif given.dtype != layout.dtype or not lies_within(layout, given):
            raise ArgumentError(
                f"the sizes {layout.shape} with the steps {layout.strides} leave the view, whose "
                f"shape is {given.shape} and strides {given.strides}; take the leading dimension or "
                f"increment from those strides, or pass a contiguous copy")
    return check_alignment(address, layout.dtype.itemsize)


def check_array(array: Array, layout: Layout) -> None:
    """Make sure that each element of `layout` lies in an array that a descriptor points to."""
    cdef View spare
    cdef View* view
    if not isinstance(array, c_values.POINTERS):
        view = look(array, &spare)
        check(view, view.data, layout, False)


cdef int narrow(Call call, object array, char* address, object layout) except -1:
    """Order only the layout's part of the array just taken. As in BLAS, `address` is its lowest."""
    cdef View extent
    if is_shared(call, array):
        set_layout(&extent, layout)
        call.narrow(&extent, address - <Py_ssize_t> layout.reach[0] * extent.itemsize)
    return 0


cdef void* buffer(Call call, int at, object layout, bint write) except? NULL:
    cdef View* view = call._buffer(at, write, True)
    cdef char* address = <char*> call.slots[at].address
    cdef bint fits = view != NULL and plainly_fits(view, layout)
    try:
        if not fits:
            check(view, address, layout, write)
    except Error as error:
        raise call.blame(at, error) from None
    narrow(call, call.arguments[at], address, layout)
    # The slot is what the emulation and `apart` see: the first element, and never NULL.
    call._note(at, layout)
    if not fits and not layout.size:
        call.slots[at].address = <void*> <size_t> (at + 1)
    elif call.device == CPU:
        call.slots[at].address = address - <Py_ssize_t> (layout.reach[0] * layout.dtype.itemsize)
    return address


cdef void* strided(Call call, int at, bint write) except? NULL:
    """A vector, a matrix or a stack of them."""
    return buffer(call, at, layout_for(call, at), write)


cdef void* batch(Call call, int at, bint write, int count) except? NULL:
    """Pointers to `count` matrices: a list of arrays, or an array that holds them on the device."""
    cdef View* view
    cdef void* table
    given, layout = call.arguments[at], layout_for(call, at)
    if count < 0:
        raise call.blame(at, ArgumentError(f"batchCount is {count}, and cannot be negative"))
    if isinstance(given, (list, tuple)):
        try:
            addresses = addresses_of(call, given, count, layout, write)
        except Error as error:
            raise call.blame(at, error) from None
        table = upload(call, addresses)
    else:
        view = call._buffer(at, False, True)
        signed = view != NULL and get_layout(view).dtype == np.int64
        pointers = Layout.packed(np.int64 if signed else np.uint64, (count,))
        table = buffer(call, at, pointers, False)
        addresses = pointers.at(<size_t> table).tolist() if call.device == CPU else ()
    if call.device == CPU:
        if layout.size and not all(addresses):
            raise call.blame(at, ArgumentError("one of its pointers is NULL"))
        call.slots[at].is_buffer = 0
        call._note(at, [layout.at(address) for address in addresses])
    return table


cdef list addresses_of(Call call, object arrays, int count, object layout, bint write):
    cdef View* view
    cdef list addresses = []
    cdef size_t alignment = batch_alignment(
        layout.dtype.itemsize, dict(zip(call.function.parameters, call.arguments)))
    if len(arrays) < count:
        raise ArgumentError(f"has {len(arrays)} arrays, and batchCount is {count}")
    for index, array in enumerate(map(c_values.plain_address, arrays[:count])):
        try:
            if type(array) is int and not 0 <= array < 1 << 64:
                raise ArgumentError(f"{array} is not an address")
            view = NULL if type(array) is int else call.take(array, write)
            addresses.append(array if view == NULL else <size_t> view.data)
            check(view, <void*> <size_t> addresses[index], layout, write)
            check_alignment(<void*> <size_t> addresses[index], alignment if layout.size else 1)
            narrow(call, array, <char*> <size_t> addresses[index], layout)
        except Error as error:
            raise error._within(f"item {index}") from None
    if write and layout.size and len(set(addresses)) < count:
        raise ArgumentError("is written, and two of its arrays are the same memory")
    return addresses


cdef void* upload(Call call, list addresses) except? NULL:
    cdef DeviceArray table = new_array(Layout.packed(np.uint64, (len(addresses),)), call.stream)
    table.copy_from(np.array(addresses, np.uint64))
    if table.allocation.writer is not call.stream:  # a capture, which must not record the copy
        table.allocation.writer.synchronize()
        call.handle._pin(table)
    return call.take(table, False).data


cdef void* moded(Call call, int at, bint read, bint write) except NULL:
    """A scalar or a result, which is on the host or on the device as the pointer mode says."""
    cdef Scalar* scalar = <Scalar*> &call.slots[at].address
    given, layout = call.arguments[at], layout_for(call, at)
    if type(layout) is OnDevice or (call.handle is not None and (<BlasHandle> call.handle)._on_device):
        # A plain int is an address, but nobody has memory in the first pages.
        if given is None or (isinstance(given, numbers.Real) and (
                type(given) is not int or given < 1 << 16)):
            raise call.blame(at, ArgumentTypeError(
                f"in device pointer mode it must be an array of {layout.dtype}, not {given!r}"))
        return buffer(call, at, Layout(*layout) if call.handle is None else layout, write)
    if not read and given is not None:
        raise call.blame(at, ArgumentError(
            "in host pointer mode it is returned; leave it out, or call cublasSetPointerMode"))
    if write and call.capturing:
        raise call.blame(at, StateError(
            "a result on the host waits for the GPU, which a graph capture does not allow; use "
            "device pointer mode"))
    if not (write or layout.shape) and layout.dtype == FLOAT32:
        scalar.single = call.real(at, True)
        return scalar
    if not (write or layout.shape) and layout.dtype == FLOAT64:
        scalar.wide = call.real(at, False)
        return scalar
    if read and not layout.shape and (layout.dtype.kind not in "iu" or type(given) is not int):
        given = call.number(at)
    host = np.zeros(layout.shape, layout.dtype)
    try:
        if read and layout.shape:
            shape = (len(given),) if isinstance(given, (list, tuple)) else None
            if (given.shape if isinstance(given, np.ndarray) else shape) != layout.shape:
                raise ArgumentTypeError(f"expected {layout.size} numbers, not {given!r:.80}")
            host[...] = [dtypes.as_element(number, layout.dtype) for number in given]
        elif read:
            host[...] = dtypes.as_element(given, layout.dtype)
    except Error as error:
        raise call.blame(at, error) from None
    call._note(at, host)
    return <void*> <size_t> host.ctypes.data


cdef object answers(Call call, tuple positions):
    """What the call left on the host: one value, a named tuple, or in device pointer mode None."""
    if (<BlasHandle> call.handle)._on_device:
        return None
    found = [call.values[at].tolist() for at in positions]
    return found[0] if len(found) == 1 else getattr(types, f"{call.function.name}Result")(*found)

"""`DeviceArray`, and the functions that make one."""

cimport cython

from cydnn.runtime.driver cimport CPU, api, destroy
from cydnn.runtime.memory cimport ESCAPED, OURS, Memory, View, allocate, set_layout
from cydnn.runtime.streams cimport Stream, any_capture, default_stream, to_stream
from cydnn.runtime.uses cimport Region, region_of

import numbers
import operator
from typing import TYPE_CHECKING, Any, NoReturn, Self, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from cydnn.runtime import copies, devices, driver, export, memory
from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.errors import (
    ArgumentError, ArgumentTypeError, ArrayIndexError, ExportError, StateError)
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import Layout, as_format, as_ints, as_shape, layout_of_numpy
from cydnn.runtime.staging import as_numpy, host_array, matches, staged
from cydnn.typing import Array, DeviceLike, DTypeLike, Format, IntsLike, StreamLike

if TYPE_CHECKING:
    from types import EllipsisType

    _Index: TypeAlias = int | np.integer[Any] | slice | EllipsisType | None

cdef enum:
    PORTABLE = 1

cdef object new_tuple = tuple.__new__  # for a `Layout`, without its class's slower constructor


@cython.final
cdef class DeviceArray(Memory):
    """Memory on a device, with a shape. Made by `to_device`, `empty` and `zeros`.

    Slices, `reshape`, `transpose` and `view` share the memory. Strides count elements, as in cuDNN.

    A typed pointer, from `cudaMalloc(nbytes, dtype)` or `as_pointer`, is the flat array from its
    address to the end of its allocation. It adds, subtracts and compares as a pointer does in C.

    Notes
    -----
    The methods share these parameters:

    stream
        The stream on which a method's work is enqueued. By default it is the one that last wrote the
        array.
    """

    layout: Layout
    __array_priority__ = -1.0  # above a NumPy scalar's, so that `np.int64(n) + p` comes to us

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise ArgumentTypeError("make a DeviceArray with cydnn.empty, zeros or to_device")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """The step along each axis, in elements."""
        return self.layout.strides

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.layout.dtype

    @property
    def ndim(self) -> int:
        return self.geometry.ndim

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def nbytes(self) -> int:
        """The bytes of the elements, without any gaps between them."""
        return self.layout.size * self.geometry.itemsize

    @property
    def format(self) -> Format | None:
        """Either "NCHW" or "NHWC", or None for any other strides."""
        return self.layout.format

    @property
    def device(self) -> int | str:
        """A GPU's number, or "cpu"."""
        return devices.public(self.geometry.device)

    @property
    def ptr(self) -> int:
        """The address of the first element. Work done through it is not tracked."""
        return <size_t> self.geometry.data

    def __repr__(self) -> str:
        if is_pointer(self):
            return f"<{self.dtype} pointer {self.ptr:#x} to {self.size} elements on {self.device!r}>"
        order = f"format={self.format!r}" if self.format else f"strides={self.strides}"
        return f"DeviceArray({self.shape}, '{self.dtype}', {order}, device={self.device!r})"

    def __len__(self) -> int:
        if not self.geometry.ndim:
            raise ArgumentTypeError("an array without axes has no length")
        return self.geometry.shape[0]

    def __bool__(self) -> bool:
        """The truth of the only element, which waits for it. Any other array is true as a list is."""
        if is_pointer(self):
            return self.geometry.data != NULL
        return bool(self.to_host()) if self.layout.size == 1 else self.geometry.shape[0] > 0

    def __eq__(self, other: object, /) -> bool:
        """Whether the only element is a number. An array equals no other array but itself."""
        if is_pointer(self):
            if is_pointer(other):
                return self.ptr == other.ptr
            return self.ptr == other if isinstance(other, numbers.Integral) else NotImplemented
        if not isinstance(other, (numbers.Number, np.generic)) or isinstance(other, np.flexible):
            return NotImplemented
        if self.layout.size != 1:
            raise ArgumentTypeError(f"only an array of one element compares with a number, and this "
                                    f"one is {self.shape}; compare its to_host(), or test for None")
        return bool(self.to_host() == other)

    def __hash__(self) -> int:
        return hash(self.ptr) if is_pointer(self) else object.__hash__(self)

    def as_pointer(self, dtype: DTypeLike | None = None) -> "DeviceArray":
        """A typed pointer to the first element: C's `(T*) p`.

        Parameters
        ----------
        dtype
            The type that it points to, by default this array's. No value is converted.
        """
        wanted = self.layout.dtype if dtype is None else as_dtype(dtype)
        if self.allocation is None:
            raise ArgumentError("the memory is another library's, so its bounds are unknown; slice it")
        if self.ptr % wanted.itemsize:
            raise ArgumentError(f"cannot point to {wanted} at {self.ptr:#x}, which is not a multiple "
                                f"of {wanted.itemsize} bytes")
        cdef DeviceArray pointer = pointer_like(self)
        set_layout(&pointer.geometry, (wanted, (0,), (1,)))
        return aim(pointer, wanted, self.geometry.data)

    def __add__(self, count: SupportsIndex, /) -> "DeviceArray":
        """A typed pointer `count` elements further on. It may be one past the end."""
        return moved(self, count, 1)

    def __radd__(self, count: SupportsIndex, /) -> "DeviceArray":
        return moved(self, count, 1)

    def __sub__(self, other: "SupportsIndex | DeviceArray", /) -> "DeviceArray | Any":
        """A typed pointer so many elements back; or for two pointers, the elements between them."""
        if not (is_pointer(self) and is_pointer(other)):
            return moved(self, other, -1)
        if self.dtype != other.dtype:
            raise ArgumentTypeError(f"the pointers are to {self.dtype} and {other.dtype}; give them "
                                    f"one type with as_pointer")
        return bytes_between(self, other) // self.geometry.itemsize

    def __lt__(self, other: "DeviceArray", /) -> bool:
        if not (is_pointer(self) and is_pointer(other)):
            return NotImplemented
        return bytes_between(self, other) < 0

    def __le__(self, other: "DeviceArray", /) -> bool:
        if not (is_pointer(self) and is_pointer(other)):
            return NotImplemented
        return bytes_between(self, other) <= 0

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise ArgumentTypeError("a DeviceArray is not in NumPy's memory; call its to_host()")

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError("a DeviceArray does not pickle; use its to_host(), or copy()")

    cdef object _ghost(self):
        """A NumPy array at our address. It does the index arithmetic, and is never read."""
        return self.layout.at(self.ptr)

    cdef DeviceArray _view_of(self, object ghost):
        cdef DeviceArray result = DeviceArray.__new__(DeviceArray)
        result.layout = layout_of_numpy(ghost)
        set_layout(&result.geometry, result.layout)
        result.geometry.data = <char*> <size_t> (ghost.ctypes.data if ghost.size else self.ptr)
        result.geometry.device, result.geometry.readonly = self.geometry.device, self.geometry.readonly
        result.allocation, result._owner = self.allocation, self._owner
        return result

    def __getitem__(self, index: _Index | tuple[_Index, ...], /) -> "DeviceArray":
        parts = index if isinstance(index, tuple) else (index,)
        for part in parts:
            if isinstance(part, bool) or not (
                    part is None or part is ... or isinstance(part, (int, np.integer, slice))):
                raise ArgumentTypeError(
                    f"a DeviceArray takes ints and slices as indices, not {type(part).__name__}")
            if self.is_pointer and isinstance(part, (int, np.integer)) and part < 0:
                raise ArrayIndexError(f"C's p[{part}] lies before the pointer, and NumPy's near the "
                                      f"end; write (p - {-part})[0] for the first")
        try:
            # With an ellipsis NumPy gives a view even of one element.
            ghost = self._ghost()[parts if ... in parts else (*parts, ...)]
        except IndexError as error:
            raise ArrayIndexError(str(error)) from None
        except (TypeError, ValueError) as error:
            raise ArgumentError(str(error)) from None
        return self._view_of(ghost)

    def reshape(self, *shape: IntsLike) -> "DeviceArray":
        """A view of the same elements, in row-major order, under another shape. It never copies.

        Parameters
        ----------
        *shape
            The new sizes, as ints or as one sequence. One of them may be -1, for whatever is left.
        """
        wanted = as_ints(shape[0] if len(shape) == 1 else shape, "shape")
        try:
            return self._view_of(self._ghost().reshape(wanted, copy=False))
        except ValueError as error:
            raise ArgumentError(
                f"cannot view {self!r} as {wanted}: {error}. For its elements in memory order, "
                f"use ravel()") from None

    def ravel(self) -> "DeviceArray":
        """A dense array's elements as one axis, in memory order."""
        if not self.layout.dense:
            raise ArgumentError(f"{self!r} has gaps, so it has no flat view; copy() it first")
        return self._view_of(Layout.packed(self.dtype, (self.size,)).at(self.ptr))

    def transpose(self, *axes: IntsLike) -> "DeviceArray":
        """A view with the axes in another order.

        Parameters
        ----------
        *axes
            For each axis of the view, the axis of this array that it is. By default they are reversed.
        """
        order = as_ints(axes[0] if len(axes) == 1 else axes, "axes") if axes else None
        try:
            return self._view_of(self._ghost().transpose(order))
        except ValueError as error:
            raise ArgumentError(f"cannot transpose {self.shape} by {order}: {error}") from None

    def view(self, dtype: DTypeLike) -> "DeviceArray":
        """The same bytes as another element type.

        Parameters
        ----------
        dtype
            That type. If its width differs, the last axis is scaled.
        """
        wanted = as_dtype(dtype)
        try:
            ghost = self._ghost().view(wanted)
        except ValueError as error:
            raise ArgumentError(f"cannot view {self!r} as {wanted}: {error}") from None
        steps = [step for size, step in zip(ghost.shape, ghost.strides) if size > 1]
        if any([offset % wanted.itemsize for offset in (self.ptr, *steps)]):
            raise ArgumentError(f"cannot view {self!r} as {wanted}: it is not aligned for that")
        return self._view_of(ghost)

    cdef Stream _stream(self, object stream):
        if stream is not None:
            return to_stream(stream, self.device)
        if self.allocation is None:
            return default_stream(self.geometry.device)
        return self.allocation.writer

    def fill(self, value: complex | np.generic, *, stream: StreamLike | None = None) -> Self:
        """Set every element to a number, and return the array.

        Parameters
        ----------
        value
            The number, which must be one that the array's type can hold.
        """
        copies.fill(self, value, self._stream(stream))
        return self

    def copy(self, *, format: Format | None = None, stream: StreamLike | None = None) -> "DeviceArray":
        """A dense copy on the same device.

        Parameters
        ----------
        format
            "NCHW" for row-major order, or "NHWC" for channels last. By default the axes keep their
            order in memory.
        """
        cdef Stream queue = self._stream(stream)
        result = new_array(self.layout.compacted() if format is None else
                           Layout.packed(self.dtype, self.shape, as_format(format)), queue)
        copies.copy(result, self, queue)
        return result

    def copy_from(self, source: ArrayLike | Array, *, stream: StreamLike | None = None,
                  blocking: bool = True) -> Self:
        """Copy values into the array, and return it.

        Parameters
        ----------
        source
            A NumPy array, or any library's array on the same device, of the same shape. Host values are
            converted to this array's type, but not from floats to ints.
        blocking
            With False, a pinned source is read later, so leave it alone until then.
        """
        cdef Stream queue = self._stream(stream)
        if isinstance(source, (np.ndarray, np.generic, list, tuple)):
            target = self if self.layout.dense else new_array(self.layout.compacted(), queue)
            copies.transfer(target, staged(source, target.layout), queue, upload=True,
                            blocking=blocking)
            if target is self:
                return self
            source = target
        elif overlap(locate(self), locate(source)):
            target = new_array(self.layout.compacted(), queue)
            copies.copy(target, source, queue)
            source = target
        copies.copy(self, source, queue)
        return self

    def to_host(self, *, out: np.ndarray[Any, Any] | None = None, stream: StreamLike | None = None,
                blocking: bool = True) -> np.ndarray[Any, Any]:
        """A NumPy copy, made after all work on the array. It has the same order of axes in memory.

        Parameters
        ----------
        out
            A NumPy array of the same type and shape to fill and return. By default it is a new one.
        blocking
            With False and a pinned `out` of the same strides, the copy is only enqueued.
        """
        cdef Stream queue = self._stream(stream)
        cdef View* view = &self.geometry
        cdef Region region
        if out is not None and not (isinstance(out, np.ndarray) and out.flags.writeable
                                    and (out.dtype, out.shape) == self.layout[:2]):
            raise ArgumentError(f"out must be a writable NumPy array of {self.dtype} {self.shape}")
        if blocking and queue.capturing():
            raise StateError("to_host waits for the GPU, which a graph capture does not allow")
        if self.allocation is not None and not queue.capturing():
            if self.allocation.reach == ESCAPED and blocking and not any_capture():
                memory.synchronize(self.device)
            with driver.current(self.geometry.device):
                region = region_of(view.data, view.itemsize, view.ndim, view.shape, view.strides)
                self.allocation.follow_readers(queue, &region)
        source = self if self.layout.dense else self.copy(stream=queue)
        direct = out is not None and matches(out, source.layout)
        host = out if direct else host_array(source.layout)
        copies.transfer(source, host, queue, upload=False, blocking=blocking or not direct)
        if out is None or direct:
            return host
        out[...] = host
        return out

    def close(self) -> None:
        """Free the memory now, after the work already enqueued. All views of it become unusable."""
        if self.allocation is not None:
            self.allocation.freed = True
            # Memory that a borrower or a running call may still touch goes with its last owner.
            if self.allocation.reach == OURS and not self.allocation.busy:
                self.allocation.give_back()

    @property
    def _begins_its_memory(self) -> bool:
        return self.allocation is None or self.allocation.data == self.geometry.data

    @property
    def closed(self) -> bool:
        return self.allocation is not None and self.allocation.freed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __dlpack__(self, *, stream: int | None = None, max_version: tuple[int, int] | None = None,
                   dl_device: tuple[int, int] | None = None, copy: bool | None = None) -> object:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise ExportError(f"the array is on {devices.describe(self.geometry.device)}")
        return export.capsule(self.copy() if copy else self, stream,
                              max_version is not None and max_version[0] >= 1, bool(copy))

    def __dlpack_device__(self) -> tuple[int, int]:
        return export.dlpack_device(self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return export.interface(self)


cdef inline bint is_pointer(object thing) noexcept:
    return type(thing) is DeviceArray and (<DeviceArray> thing).is_pointer


cdef DeviceArray pointer_like(DeviceArray array):
    """A pointer into the same allocation, which has yet to be aimed."""
    if array.allocation.freed:
        raise StateError("the array's memory has been freed")
    cdef DeviceArray pointer = DeviceArray.__new__(DeviceArray)
    pointer.geometry, pointer.allocation, pointer.is_pointer = array.geometry, array.allocation, True
    return pointer


cdef DeviceArray aim(DeviceArray pointer, object dtype, char* address):
    cdef char* end = pointer.allocation.data + pointer.allocation.nbytes
    pointer.geometry.data = address
    pointer.geometry.shape[0] = (end - address) // pointer.geometry.itemsize
    pointer.layout = new_tuple(Layout, (dtype, (pointer.geometry.shape[0],), (1,)))
    return pointer


cdef object moved(DeviceArray array, object count, int sign):
    """`array + sign * count`, in C's sense."""
    if not is_pointer(array):
        if not isinstance(count, numbers.Number):
            return NotImplemented  # another library's array may know what to do
        raise ArgumentTypeError(
            "only a typed pointer moves by + and -: make one with cudaMalloc(nbytes, 'float32') or "
            "with as_pointer('float32'), where 'uint8' counts bytes. To add to the values, use ops.add")
    try:
        step = count if sign == 1 and type(count) is int else sign * operator.index(count)
    except TypeError:
        hint = "; divide with //" if isinstance(count, float) else ""
        raise ArgumentTypeError(
            f"a pointer moves by an int, not by a {type(count).__name__}{hint}") from None
    cdef DeviceArray pointer = pointer_like(array)
    cdef Py_ssize_t itemsize = array.geometry.itemsize
    cdef Py_ssize_t before = (array.geometry.data - array.allocation.data) // itemsize
    if not -before <= step <= array.geometry.shape[0]:
        raise ArrayIndexError(
            f"a step of {step} from element {before} leaves the allocation, which has "
            f"{before + array.geometry.shape[0]} elements of {array.dtype}; a step counts elements, "
            f"not bytes")
    return aim(pointer, array.layout[0], array.geometry.data + <Py_ssize_t> step * itemsize)


cdef object bytes_between(DeviceArray later, DeviceArray earlier):
    if later.allocation is not earlier.allocation:
        raise ArgumentError("the pointers are into two allocations, which have no order")
    return later.geometry.data - earlier.geometry.data


cdef bint overlap(tuple first, tuple second) except -1:
    (a_low, a_high), (b_low, b_high) = [
        [address + end * layout.dtype.itemsize for end in layout.reach]
        for address, layout, _ in (first, second)]
    return a_low < b_high and b_low < a_high


cdef DeviceArray new_array(object layout, Stream stream):
    cdef DeviceArray array = DeviceArray.__new__(DeviceArray)
    array.layout = layout
    set_layout(&array.geometry, layout)
    array.allocation = allocate(layout.nbytes, stream)
    array.geometry.data = array.allocation.data - <Py_ssize_t> layout.reach[0] * array.geometry.itemsize
    array.geometry.device = stream._ordinal
    return array


def allocate_layout(layout: Layout, device: DeviceLike | None = None,
                    stream: StreamLike | None = None) -> DeviceArray:
    """An uninitialised array with any strides."""
    return new_array(layout, to_stream(stream, device))


def array_at(address: int, layout: Layout, device: int, owner: object = None) -> DeviceArray:
    """A view of memory on the device with this ordinal. It keeps `owner` alive, and if that is a
    `DeviceArray`, shares its tracking of streams.
    """
    cdef DeviceArray array = DeviceArray.__new__(DeviceArray)
    array.layout = layout
    set_layout(&array.geometry, layout)
    array.geometry.data, array.geometry.device = <char*> <size_t> address, device
    array._owner = owner
    if isinstance(owner, Memory):
        array.allocation = (<Memory> owner).allocation
    return array


def empty(shape: IntsLike, dtype: DTypeLike = "float32", *, device: DeviceLike | None = None,
          stream: StreamLike | None = None, format: Format = "NCHW") -> DeviceArray:
    """An uninitialised `DeviceArray`.

    Parameters
    ----------
    shape
        The size of each axis. For images it is (N, C, spatial), in either format.
    format
        "NCHW" for row-major order, or "NHWC" to store axis 1 innermost.
    """
    layout = Layout.packed(as_dtype(dtype), as_shape(shape), as_format(format))
    return new_array(layout, to_stream(stream, device))


def zeros(shape: IntsLike, dtype: DTypeLike = "float32", *, device: DeviceLike | None = None,
          stream: StreamLike | None = None, format: Format = "NCHW") -> DeviceArray:
    """A `DeviceArray` of zeros.

    Parameters
    ----------
    shape
        The size of each axis. For images it is (N, C, spatial), in either format.
    format
        "NCHW" for row-major order, or "NHWC" to store axis 1 innermost.
    """
    return empty(shape, dtype, device=device, stream=stream, format=format).fill(0, stream=stream)


def to_device(array: ArrayLike, dtype: DTypeLike | None = None, *, device: DeviceLike | None = None,
              stream: StreamLike | None = None, format: Format = "NCHW") -> DeviceArray:
    """A copy of host values as a `DeviceArray` of the same shape.

    Parameters
    ----------
    array
        A NumPy array, or anything that NumPy makes one of.
    dtype
        The type to convert to, by default the array's own. Floats are not converted to ints.
    format
        "NCHW" for row-major order, or "NHWC" to store axis 1 innermost.
    """
    host = as_numpy(array)
    result = empty(host.shape, host.dtype.newbyteorder("=") if dtype is None else dtype,
                   device=device, stream=stream, format=format)
    return result.copy_from(host, stream=stream)


@cython.final
cdef class _Pinned:
    cdef void* data
    cdef int device

    def __dealloc__(self):
        destroy(self.device, api.cuMemFreeHost, self.data)


def empty_pinned(shape: IntsLike, dtype: DTypeLike = "float32", *, device: DeviceLike | None = None,
                 format: Format = "NCHW") -> np.ndarray[Any, Any]:
    """An uninitialised NumPy array in page-locked memory, for fast and asynchronous copies.

    Parameters
    ----------
    shape
        The size of each axis. For images it is (N, C, spatial), in either format.
    format
        "NCHW" for row-major order, or "NHWC" to store axis 1 innermost.
    """
    cdef _Pinned block = _Pinned()
    layout = Layout.packed(as_dtype(dtype), as_shape(shape), as_format(format))
    block.device = devices.resolve(device)
    if block.device == CPU or not layout.size:
        return host_array(layout)
    block.data = <void*> <size_t> int(
        driver.call(block.device, "cuMemHostAlloc", layout.nbytes, PORTABLE))
    return layout.at(<size_t> block.data, block)

"""`TensorDescriptor` and `FilterDescriptor`: the type, shape and layout of an array."""

from cydnn._calls.resources cimport Resource

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from cydnn._calls.families.filter import Filter, check_filter
from cydnn._calls.families.tensor import Tensor, check_strided
from cydnn._calls.generated.types import cudnnDataType_t
from cydnn._calls.options import DATA_TYPE, DataTypeLike, FormatLike
from cydnn.runtime.arrays import DeviceArray, allocate_layout
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import Layout, packed_strides
from cydnn.typing import Array, DeviceLike, IntsLike, StreamLike, TensorFormat


cdef class ArrayDescriptor(Resource):
    """What tensor and filter descriptors share."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes in cuDNN's order, whatever the memory format."""
        return self.contents.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """The step along each axis, in elements."""
        return self.contents.strides

    @property
    def ndim(self) -> int:
        return len(self.contents.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.contents.dtype

    @property
    def data_type(self) -> cudnnDataType_t:
        """The type as cuDNN names it, which also tells the vector types apart."""
        return self.contents.data_type

    @property
    def format(self) -> TensorFormat | None:
        """One of "NCHW", "NHWC" and "NCHW_VECT_C", at any rank; or None for other strides."""
        return self.contents.format_name

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.contents.layout.size

    @property
    def nbytes(self) -> int:
        """The bytes of memory that an array spans, gaps included."""
        return self.contents.layout.nbytes

    def empty(self, *, device: DeviceLike | None = None,
              stream: StreamLike | None = None) -> DeviceArray:
        """An uninitialised array that this describes."""
        return allocate_layout(self.contents.layout, device, stream)

    def zeros(self, *, device: DeviceLike | None = None,
              stream: StreamLike | None = None) -> DeviceArray:
        """An array of zeros that this describes."""
        return self.empty(device=device, stream=stream).fill(0, stream=stream)

    def to_device(self, values: ArrayLike, *, device: DeviceLike | None = None,
                  stream: StreamLike | None = None) -> DeviceArray:
        """A new array on the device that this describes.

        Parameters
        ----------
        values
            A NumPy array of this shape, which is converted to this type and layout.
        """
        tensor = self.contents
        array = self.empty(device=device, stream=stream)
        if array.ndim > len(tensor.shape) and np.shape(values) == tensor.shape:
            groups = np.reshape(values, (*array.shape[:2], array.shape[-1], *tensor.shape[2:]))
            values = np.moveaxis(groups, 2, -1)
        return array.copy_from(values, stream=stream)

    def _settings(self) -> dict[str, Any]:
        tensor = self.contents
        order = {"format": self.format} if self.format else {"strides": tensor.strides}
        return {"shape": tensor.shape, "dtype": DATA_TYPE.word(tensor.data_type), **order}


cdef class TensorDescriptor(ArrayDescriptor):
    """The shape, the type and the layout in memory of a tensor.

    Parameters
    ----------
    shape
        The sizes (N, C, spatial), in this order whatever the format. Without it, the descriptor is not
        set.
    dtype
        The type of the elements, such as "float16", or one of cuDNN's vector types, such as "int8x4".
    format
        How it is packed, at any rank: "NCHW", which is the default, or "NHWC" for channels last.
        "NCDHW" and "NDHWC" mean the same. The vector types have "NCHW_VECT_C".
    strides
        The step along each axis, in elements. Give these or a format, and not both.
    """

    def __init__(self, shape: IntsLike | None = None, dtype: DataTypeLike = "float32",
                 format: FormatLike | None = None, strides: IntsLike | None = None) -> None:
        self._create(None if shape is None else checked_tensor(shape, dtype, format, strides))

    def set(self, shape: IntsLike, dtype: DataTypeLike = "float32", format: FormatLike | None = None,
            strides: IntsLike | None = None) -> Self:
        """Describe another tensor."""
        checked_tensor(shape, dtype, format, strides).write(self)
        return self

    @classmethod
    def from_array(cls, array: Array) -> Self:
        """The descriptor of an array that exists, with its strides.

        Parameters
        ----------
        array
            Any library's array on a device.
        """
        layout = layout_of(array)
        return cls(layout.shape, layout.dtype, strides=layout.strides)


cdef class FilterDescriptor(ArrayDescriptor):
    """The shape, the type and the layout in memory of a convolution's K filters.

    Parameters
    ----------
    shape
        The sizes (K, C / groups, window), in this order whatever the format. Without it, the descriptor
        is not set.
    dtype, format
        These are as in `TensorDescriptor`. Filters are always packed.
    """

    def __init__(self, shape: IntsLike | None = None, dtype: DataTypeLike = "float32",
                 format: FormatLike | None = None) -> None:
        self._create(None if shape is None else checked_filter(shape, dtype, format))

    def set(self, shape: IntsLike, dtype: DataTypeLike = "float32",
            format: FormatLike | None = None) -> Self:
        """Describe other filters."""
        checked_filter(shape, dtype, format).write(self)
        return self

    @classmethod
    def from_array(cls, array: Array) -> Self:
        """The descriptor of an array that exists.

        Parameters
        ----------
        array
            Any library's array on a device, packed as "NCHW" or "NHWC".
        """
        layout = layout_of(array)
        if layout.format is None:
            raise ArgumentError(f"filters must be packed as NCHW or NHWC, and shape {layout.shape} "
                                f"with strides {layout.strides} is neither; pass a contiguous copy")
        return cls(layout.shape, layout.dtype, layout.format)


cdef object checked_tensor(shape, dtype, format, strides):
    # Checked here too, since a stride past 2^31 would fail as an int, and hide the cause.
    tensor = Tensor.of(shape, dtype, format, strides)
    check_strided(*tensor)
    return tensor


cdef object checked_filter(shape, dtype, format):
    filters = Filter.of(shape, dtype, format)
    check_filter(*filters)
    return filters


cdef object layout_of(array):
    """An array's layout, with cuDNN's strides on axes of size 1, where libraries put anything."""
    _, layout, _ = locate(array)
    if layout.format is not None:
        return Layout(layout.dtype, layout.shape, packed_strides(layout.shape, layout.format))
    return layout._replace(strides=tuple([
        step if size > 1 else max(step, 1) for size, step in zip(layout.shape, layout.strides)]))

"""`Descriptor`, the functions that make one from arrays and settings, and `add_tensor`."""

from __future__ import annotations

import ctypes
import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from cydnn._calls.families.convolution import MODE as CONVOLUTION
from cydnn._calls.families.pooling import MODE as POOLING
from cydnn._calls.generated import cudnn as c
from cydnn._calls.generated import kinds
from cydnn._calls.generated import types as t
from cydnn._calls.manual.handle import as_handle
from cydnn._calls.options import DATA_TYPE, as_data_type
from cydnn.compat.cupyx_cudnn._arrays import LAYOUT, row_major
from cydnn.compat.cupyx_cudnn._handles import on_current_stream
from cydnn.descriptors.convolution import ConvolutionDescriptor
from cydnn.descriptors.pooling import PoolingDescriptor
from cydnn.descriptors.tensor import FilterDescriptor, TensorDescriptor
from cydnn.runtime.arguments import as_int_in, real_type
from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.runtime.layouts import Ints, as_ints
from cydnn.typing import Array, Buffer, DTypeLike

if TYPE_CHECKING:
    from cydnn import Handle

FIRST_PAGE = 4096  # nobody has memory below this address


class Descriptor:
    """Holds a descriptor as its `value`.

    Those that this module makes hold one of cydnn's descriptors, which `cydnn.capi` takes.

    Parameters
    ----------
    descriptor
        The object to hold.
    destroyer
        A function that is called with the value when the holder is dropped, or None.
    """

    _destroyer: Callable[[Any], object] | None = None

    def __init__(self, descriptor: object, destroyer: Callable[[Any], object] | None) -> None:
        self.value: Any = descriptor
        self._destroyer = destroyer

    def __del__(self) -> None:
        if self._destroyer is not None and self.value:
            self._destroyer(self.value)

    def __repr__(self) -> str:
        return f"Descriptor({self.value!r})"


def value_of(descriptor: object, name: str) -> Any:  # noqa: ANN401
    """What a `Descriptor` holds. The call that takes it checks its kind."""
    if not isinstance(descriptor, Descriptor):
        raise ArgumentTypeError(f"{name} must be a Descriptor, not {type(descriptor).__name__}")
    return descriptor.value


def _host_address(address: numbers.Integral, name: str, otherwise: str) -> int:
    if not FIRST_PAGE <= int(address) < 1 << 63:
        raise ArgumentError(f"an int as {name} is an address, and {address} is none; pass {otherwise}")
    return int(address)


def _factor(given: float, name: str, is_double: bool) -> float:
    if not isinstance(given, numbers.Integral):
        return given
    c_type = ctypes.c_double if is_double else ctypes.c_float
    return c_type.from_address(_host_address(given, name, "a float")).value


def _described(arr: Array, format: int) -> tuple[Ints, t.cudnnDataType_t, t.cudnnTensorFormat_t]:
    """The shape in cuDNN's order, the type and the format. CuPy reads NHWC into 4 axes only."""
    layout, order = row_major(arr, "arr"), LAYOUT.member(format)
    shape, data_type = layout.shape, get_data_type(layout.dtype)
    if len(shape) == 4 and order == t.CUDNN_TENSOR_NHWC:
        return (shape[0], shape[3], shape[1], shape[2]), data_type, order
    return shape, data_type, t.CUDNN_TENSOR_NCHW


def get_data_type(dtype: DTypeLike) -> t.cudnnDataType_t:
    """cuDNN's constant for a type of float."""
    name = as_dtype(dtype).name
    if name not in ("float16", "bfloat16", "float32", "float64"):
        raise ArgumentTypeError(f"the type must be float16, bfloat16, float32 or float64, not {name}")
    return as_data_type(name)


def create_tensor_descriptor(arr: Array, format: int = t.CUDNN_TENSOR_NCHW) -> Descriptor:
    """Describe an array as a tensor.

    Parameters
    ----------
    arr
        A C-contiguous array on the device.
    format
        For 4 axes, their order: `CUDNN_TENSOR_NCHW` or `CUDNN_TENSOR_NHWC`. At other ranks it is
        ignored.
    """
    return Descriptor(TensorDescriptor(*_described(arr, format)), None)


def create_tensor_nd_descriptor(arr: Array) -> Descriptor:
    """Describe an array as a tensor. For an empty one, the value is None.

    Parameters
    ----------
    arr
        A C-contiguous array on the device.
    """
    if not row_major(arr, "arr").size:
        return Descriptor(None, None)
    return create_tensor_descriptor(arr)


def create_uninitialized_tensor_descriptor() -> Descriptor:
    """A tensor descriptor for a C call to set."""
    return Descriptor(TensorDescriptor(), None)


def create_filter_descriptor(arr: Array, format: int = t.CUDNN_TENSOR_NCHW) -> Descriptor:
    """Describe an array as a convolution's filters.

    Parameters
    ----------
    arr
        A C-contiguous array on the device.
    format
        For 4 axes, their order: `CUDNN_TENSOR_NCHW` or `CUDNN_TENSOR_NHWC`. At other ranks it is
        ignored.
    """
    return Descriptor(FilterDescriptor(*_described(arr, format)), None)


def create_convolution_descriptor(
    pad: Sequence[int],
    stride: Sequence[int],
    dtype: DTypeLike,
    mode: int = t.CUDNN_CROSS_CORRELATION,
    dilation: Sequence[int] | None = None,
    use_tensor_core: bool = False,
    groups: int = 1,
) -> Descriptor:
    """Describe a convolution of arrays of `dtype`.

    Parameters
    ----------
    mode
        `CUDNN_CROSS_CORRELATION`, or `CUDNN_CONVOLUTION`, which flips the filters.
    use_tensor_core
        Whether the math type is `CUDNN_TENSOR_OP_MATH`.
    """
    convolution = ConvolutionDescriptor(
        pad,
        stride,
        1 if dilation is None else dilation,
        groups,
        CONVOLUTION.member(mode),
        real_type(DATA_TYPE.word(get_data_type(dtype))),
        "tensor_op" if use_tensor_core else "default",
    )
    return Descriptor(convolution, None)


def create_pooling_descriptor(
    ksize: Sequence[int], stride: Sequence[int], pad: Sequence[int], mode: int
) -> Descriptor:
    """Describe pooling.

    Parameters
    ----------
    mode
        A `CUDNN_POOLING_` constant, such as `CUDNN_POOLING_MAX`.
    """
    pooling = PoolingDescriptor(ksize, pad, stride, POOLING.member(mode), propagate_nan=False)
    return Descriptor(pooling, None)


def create_activation_descriptor(
    mode: int, relu_nan_opt: int = t.CUDNN_PROPAGATE_NAN, coef: float = 0.0
) -> Descriptor:
    """Describe an activation.

    Parameters
    ----------
    mode
        A `CUDNN_ACTIVATION_` constant, such as `CUDNN_ACTIVATION_RELU`.
    relu_nan_opt
        `CUDNN_PROPAGATE_NAN` if a ReLU is to pass NaN on, and else `CUDNN_NOT_PROPAGATE_NAN`.
    """
    activation = c.cudnnCreateActivationDescriptor()
    c.cudnnSetActivationDescriptor(activation, mode, relu_nan_opt, coef)
    return Descriptor(activation, None)


def create_spatial_transformer_descriptor(
    sampler_type: int, dtype: DTypeLike, nb_dims: int, dim_A: Sequence[int] | int
) -> Descriptor:
    """Describe sampling into an array of `dtype`.

    Parameters
    ----------
    sampler_type
        `CUDNN_SAMPLER_BILINEAR`, which is the only one.
    nb_dims, dim_A
        The number of that array's axes, and its shape or the host address of that as int32.
    """
    if isinstance(dim_A, numbers.Integral):
        sizes = ctypes.c_int * as_int_in(nb_dims, "nb_dims", 1, t.CUDNN_DIM_MAX)
        dim_A = list(sizes.from_address(_host_address(dim_A, "dim_A", "the shape")))
    transformer = c.cudnnCreateSpatialTransformerDescriptor()
    c.cudnnSetSpatialTransformerNdDescriptor(
        transformer, sampler_type, get_data_type(dtype), nb_dims, as_ints(dim_A, "dim_A")
    )
    return Descriptor(transformer, None)


def create_op_tensor_descriptor(op_type: int, dtype: DTypeLike) -> Descriptor:
    """Describe an elementwise operation that is computed in `dtype`.

    Parameters
    ----------
    op_type
        A `CUDNN_OP_TENSOR_` constant, such as `CUDNN_OP_TENSOR_ADD`.
    """
    operation = c.cudnnCreateOpTensorDescriptor()
    c.cudnnSetOpTensorDescriptor(operation, op_type, get_data_type(dtype), t.CUDNN_NOT_PROPAGATE_NAN)
    return Descriptor(operation, None)


def create_reduce_tensor_descriptor(reduce_type: int, dtype: DTypeLike) -> Descriptor:
    """Describe a reduction that is computed in `dtype`. Minima and maxima give indices.

    Parameters
    ----------
    reduce_type
        A `CUDNN_REDUCE_TENSOR_` constant, such as `CUDNN_REDUCE_TENSOR_ADD`.
    """
    indices = t.CUDNN_REDUCE_TENSOR_NO_INDICES
    if reduce_type in (t.CUDNN_REDUCE_TENSOR_MIN, t.CUDNN_REDUCE_TENSOR_MAX):
        indices = t.CUDNN_REDUCE_TENSOR_FLATTENED_INDICES
    reduction = c.cudnnCreateReduceTensorDescriptor()
    c.cudnnSetReduceTensorDescriptor(
        reduction,
        reduce_type,
        get_data_type(dtype),
        t.CUDNN_NOT_PROPAGATE_NAN,
        indices,
        t.CUDNN_32BIT_INDICES,
    )
    return Descriptor(reduction, None)


def add_tensor(
    handle: Handle,
    alpha: float,
    biasDesc: TensorDescriptor,
    biasData: Buffer,
    beta: float,
    srcDestDesc: TensorDescriptor,
    srcDestData: Buffer,
) -> None:
    """srcDestData = alpha * biasData + beta * srcDestData, with the bias repeated along its axes of 1.

    Parameters
    ----------
    alpha, beta
        Floats; or as ints, the host addresses of a float32, or for float64 data of a float64.
    biasDesc, srcDestDesc
        The `value` of each array's `Descriptor`.
    biasData, srcDestData
        The arrays, or their addresses.
    """
    handle = on_current_stream(as_handle(handle, "add_tensor"))
    is_double = kinds.Tensor.contents_of(srcDestDesc, "srcDestDesc").data_type == t.CUDNN_DATA_DOUBLE
    alpha, beta = _factor(alpha, "alpha", is_double), _factor(beta, "beta", is_double)
    c.cudnnAddTensor(handle, alpha, biasDesc, biasData, beta, srcDestDesc, srcDestData)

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
    """Holds `descriptor` as its `value`, and when it is dropped, passes that to `destroyer`.

    Those that this module makes hold one of cydnn's descriptors, which `cydnn.capi` takes.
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
    """cuDNN's constant for `dtype`, which is float16, bfloat16, float32 or float64."""
    name = as_dtype(dtype).name
    if name not in ("float16", "bfloat16", "float32", "float64"):
        raise ArgumentTypeError(f"the type must be float16, bfloat16, float32 or float64, not {name}")
    return as_data_type(name)


def create_tensor_descriptor(arr: Array, format: int = t.CUDNN_TENSOR_NCHW) -> Descriptor:
    """Describe `arr`, which is C-contiguous. If it has 4 axes, `format` names their order."""
    return Descriptor(TensorDescriptor(*_described(arr, format)), None)


def create_tensor_nd_descriptor(arr: Array) -> Descriptor:
    """Describe `arr`, which is C-contiguous. For an empty one, the value is None."""
    if not row_major(arr, "arr").size:
        return Descriptor(None, None)
    return create_tensor_descriptor(arr)


def create_uninitialized_tensor_descriptor() -> Descriptor:
    """A tensor descriptor for a C call to set."""
    return Descriptor(TensorDescriptor(), None)


def create_filter_descriptor(arr: Array, format: int = t.CUDNN_TENSOR_NCHW) -> Descriptor:
    """Describe the filters `arr`, which are C-contiguous. With 4 axes, `format` names their order."""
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
    """Describe a convolution of arrays of `dtype`, in so many `groups`.

    `pad`, `stride` and `dilation` have a value for each spatial axis. `mode` says whether the filters
    are flipped, and `use_tensor_core` sets the math type to `CUDNN_TENSOR_OP_MATH`.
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
    """Describe pooling by `mode`. `ksize`, `stride` and `pad` have a value for each spatial axis."""
    pooling = PoolingDescriptor(ksize, pad, stride, POOLING.member(mode), propagate_nan=False)
    return Descriptor(pooling, None)


def create_activation_descriptor(
    mode: int, relu_nan_opt: int = t.CUDNN_PROPAGATE_NAN, coef: float = 0.0
) -> Descriptor:
    """Describe the activation `mode`, whose `coef` is the clipped ReLU's ceiling or ELU's alpha.

    `relu_nan_opt` says whether a ReLU passes NaN on.
    """
    activation = c.cudnnCreateActivationDescriptor()
    c.cudnnSetActivationDescriptor(activation, mode, relu_nan_opt, coef)
    return Descriptor(activation, None)


def create_spatial_transformer_descriptor(
    sampler_type: int, dtype: DTypeLike, nb_dims: int, dim_A: Sequence[int] | int
) -> Descriptor:
    """Describe sampling by `sampler_type` into an array of `dtype` with `nb_dims` axes.

    `dim_A` is that array's shape, or the host address of it as int32.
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
    """Describe the elementwise operation `op_type`, computed in `dtype`."""
    operation = c.cudnnCreateOpTensorDescriptor()
    c.cudnnSetOpTensorDescriptor(operation, op_type, get_data_type(dtype), t.CUDNN_NOT_PROPAGATE_NAN)
    return Descriptor(operation, None)


def create_reduce_tensor_descriptor(reduce_type: int, dtype: DTypeLike) -> Descriptor:
    """Describe the reduction `reduce_type`, computed in `dtype`. Minima and maxima give indices."""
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

    `handle` is from `get_handle`, and `biasDesc` and `srcDestDesc` are the values of `Descriptor`s. The
    data are arrays or their addresses. `alpha` and `beta` are floats; or as ints, the host addresses of
    a float32, or for float64 data of a float64.
    """
    handle = on_current_stream(as_handle(handle, "add_tensor"))
    is_double = kinds.Tensor.contents_of(srcDestDesc, "srcDestDesc").data_type == t.CUDNN_DATA_DOUBLE
    alpha, beta = _factor(alpha, "alpha", is_double), _factor(beta, "beta", is_double)
    c.cudnnAddTensor(handle, alpha, biasDesc, biasData, beta, srcDestDesc, srcDestData)

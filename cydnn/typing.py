"""The types that the public signatures use, for annotating programs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from ctypes import c_double, c_float, c_void_p
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    Protocol,
    SupportsIndex,
    TypeAlias,
    TypedDict,
    TypeVar,
)

import numpy.typing

__all__ = [
    *("Array", "Buffer", "DTypeLike", "DeviceLike", "Format", "HostArray", "IntsLike", "StreamLike"),
    *("ActivationMode", "BatchNormMode", "CTCAlgorithm", "CTCGradientMode", "CTCNormalization"),
    *("ConvolutionMode", "FoldingDirection", "MathType", "PoolingMode", "RNNAlgorithm", "RNNBias"),
    *("RNNCell", "RNNDataLayout", "RNNInputMode", "ReduceOp", "SeqDataAxis", "SoftmaxAlgorithm"),
    *("SoftmaxMode", "ScalarLike", "TensorFormat", "TensorOp"),
]


class SupportsDLPack(Protocol):
    """An array of cydnn, PyTorch, CuPy or JAX. NumPy's fit too, but calls refuse them."""

    def __dlpack_device__(self) -> tuple[Any, int]: ...


class SupportsCudaArrayInterface(Protocol):
    """An array of numba-cuda, or of any other library with CUDA's array interface."""

    @property
    def __cuda_array_interface__(self) -> Mapping[str, Any]: ...


class SupportsCudaStream(Protocol):
    """A stream of cydnn, PyTorch, CuPy, Numba or cuda.core."""

    def __cuda_stream__(self) -> tuple[int, int]: ...


class TorchDType(Protocol):
    """A `torch.dtype`."""

    @property
    def is_floating_point(self) -> bool: ...


class TorchDevice(Protocol):
    """A `torch.device`."""

    @property
    def type(self) -> str: ...
    @property
    def index(self) -> int | None: ...


class NumberedDevice(Protocol):
    """A device of CuPy, Numba or JAX."""

    @property
    def id(self) -> int: ...


class CoreDevice(Protocol):
    """A device of cuda.core."""

    @property
    def device_id(self) -> int: ...


Array: TypeAlias = SupportsDLPack | SupportsCudaArrayInterface
Buffer: TypeAlias = Array | int | c_void_p  # where a descriptor gives the layout, an address serves too
DTypeLike: TypeAlias = numpy.typing.DTypeLike | TorchDType
DeviceLike: TypeAlias = int | str | TorchDevice | NumberedDevice | CoreDevice
Format: TypeAlias = Literal["NCHW", "NHWC"]
HostArray: TypeAlias = numpy.ndarray[Any, Any]
IntsLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]  # one for each axis, or one for all
ScalarLike: TypeAlias = "float | c_float | c_double | _CArgObject | _Pointer[Any] | HostArray"
StreamLike: TypeAlias = SupportsCudaStream | int

# The words that the descriptor classes take. Each also takes the C constant that it stands for.
ActivationMode: TypeAlias = Literal[
    "relu", "clipped_relu", "elu", "sigmoid", "tanh", "swish", "identity"
]
BatchNormMode: TypeAlias = Literal["spatial", "per_activation", "spatial_persistent"]
CTCAlgorithm: TypeAlias = Literal["deterministic", "non_deterministic"]
CTCGradientMode: TypeAlias = Literal["zero", "skip"]
CTCNormalization: TypeAlias = Literal["softmax", "none"]
ConvolutionMode: TypeAlias = Literal["cross_correlation", "convolution"]
FoldingDirection: TypeAlias = Literal["fold", "unfold"]
MathType: TypeAlias = Literal["default", "tensor_op", "allow_conversion", "fma"]
PoolingMode: TypeAlias = Literal["max", "max_deterministic", "average", "average_exclude_padding"]
RNNAlgorithm: TypeAlias = Literal[
    "standard", "persist_static", "persist_static_small_h", "persist_dynamic"
]
RNNBias: TypeAlias = Literal["double", "input", "recurrent", "none"]
RNNCell: TypeAlias = Literal["relu", "tanh", "lstm", "gru"]
RNNDataLayout: TypeAlias = Literal["seq_major", "batch_major", "packed"]
RNNInputMode: TypeAlias = Literal["linear", "skip"]
ReduceOp: TypeAlias = Literal[
    "add", "avg", "mul", "mul_no_zeros", "norm1", "norm2", "min", "max", "amax"
]
SeqDataAxis: TypeAlias = Literal["time", "batch", "beam", "vector"]
SoftmaxAlgorithm: TypeAlias = Literal["accurate", "fast", "log"]
SoftmaxMode: TypeAlias = Literal["channel", "instance"]
TensorFormat: TypeAlias = Literal["NCHW", "NHWC", "NCHW_VECT_C", "NCDHW", "NDHWC"]
TensorOp: TypeAlias = Literal["add", "mul", "min", "max", "sqrt", "not"]

# The result of a function that takes `out`: that array, or if none is given, a `DeviceArray`. And the
# parameter of a class that may be named without it. Python 3.11 has no defaults for these at run time.
if TYPE_CHECKING:
    from ctypes import _CArgObject, _Pointer

    import typing_extensions

    from cydnn import DeviceArray, Handle

    Out = typing_extensions.TypeVar("Out", bound=Array, default=DeviceArray)
    Anything = typing_extensions.TypeVar("Anything", default=Any, covariant=True)
else:
    Out, Anything = TypeVar("Out", bound=Array), TypeVar("Anything")
Reduction: TypeAlias = Literal["mean", "sum", "none"]  # of a loss
Lengths: TypeAlias = Array | Sequence[SupportsIndex]  # ints on the host or on the device


class Options(TypedDict, Generic[Out], total=False):
    """The keywords of the functions of `ops` that work along axes."""

    keepdims: bool
    dtype: DTypeLike | None
    out: Out | None
    handle: Handle | None

"""The functions that add an operation to a graph."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias, TypedDict, Unpack, cast

import numpy as np

from cydnn._backend import operations as backend
from cydnn._backend.composites import Softmax
from cydnn._backend.symbolic import Tensor, apply, pointwise, tensor_of
from cydnn._calls.families.arithmetic import REDUCTION
from cydnn._calls.families.convolution import Convolution
from cydnn._calls.generated import kinds
from cydnn._calls.generated import types as t
from cydnn.descriptors.convolution import ConvolutionDescriptor
from cydnn.runtime.arguments import as_axis, as_flag, as_number
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import as_ints, as_shape
from cydnn.typing import ConvolutionMode, DTypeLike, IntsLike, MathType, ReduceOp

NormMode: TypeAlias = Literal["layer", "rms", "instance", "batch"] | t.cudnnBackendNormMode_t
ResampleMode: TypeAlias = Literal["max", "average", "average_exclude_padding"] | t.cudnnResampleMode_t


class Settings(TypedDict, total=False):
    """The keywords of a `ConvolutionDescriptor`."""

    padding: IntsLike
    stride: IntsLike
    dilation: IntsLike
    groups: int
    mode: ConvolutionMode | t.cudnnConvolutionMode_t
    compute_type: DTypeLike | t.cudnnDataType_t | None
    math_type: MathType | t.cudnnMathType_t


_KEYWORDS = tuple(Settings.__annotations__)


def _result(operation: backend.Operation, *inputs: Tensor) -> Tensor:
    return cast(Tensor, apply(operation, *inputs)[0])


def _settings(conv: ConvolutionDescriptor | None, like: Tensor, settings: Settings) -> Convolution:
    if unknown := settings.keys() - _KEYWORDS:
        raise ArgumentError(
            f"a convolution has no setting {min(unknown)}; it has {', '.join(_KEYWORDS)}"
        )
    if conv is None:
        conv = ConvolutionDescriptor(**settings, ndim=max(len(like.shape) - 2, 1))
    elif settings:
        raise ArgumentError(f"give a ConvolutionDescriptor or {', '.join(settings)}, not both")
    contents: Convolution = kinds.Convolution.contents_of(conv, "conv")
    return contents.for_float64() if conv._follows and like.dtype == np.float64 else contents


def convolution(
    x: Tensor, w: Tensor, conv: ConvolutionDescriptor | None = None, **settings: Unpack[Settings]
) -> Tensor:
    """The convolution y (N, K, spatial) of images with filters.

    Parameters
    ----------
    x
        The images (N, C, spatial).
    w
        The filters (K, C / groups, window).
    """
    x, w = tensor_of(x, "convolution: x"), tensor_of(w, "convolution: w")
    contents = _settings(conv, x, settings)
    operation = backend.Convolve("forward", contents, contents.output_shape(x.shape, w.shape))
    return _result(operation, x, w)


def convolution_backward_data(
    w: Tensor,
    dy: Tensor,
    x_shape: IntsLike,
    conv: ConvolutionDescriptor | None = None,
    **settings: Unpack[Settings],
) -> Tensor:
    """The gradient of sum(convolution(x, w) * dy) by x.

    Parameters
    ----------
    w
        The filters (K, C / groups, window).
    dy
        The gradient by y, as (N, K, spatial).
    x_shape
        The shape (N, C, spatial) of x, and so of the result.
    """
    w, dy = (tensor_of(x, "convolution_backward_data") for x in (w, dy))
    operation = backend.Convolve("backward_data", _settings(conv, dy, settings), as_shape(x_shape))
    return _result(operation, w, dy)


def convolution_backward_filter(
    x: Tensor,
    dy: Tensor,
    w_shape: IntsLike,
    conv: ConvolutionDescriptor | None = None,
    **settings: Unpack[Settings],
) -> Tensor:
    """The gradient of sum(convolution(x, w) * dy) by w.

    Parameters
    ----------
    x
        The images (N, C, spatial).
    dy
        The gradient by y, as (N, K, spatial).
    w_shape
        The shape (K, C / groups, window) of w, and so of the result.
    """
    x, dy = (tensor_of(a, "convolution_backward_filter") for a in (x, dy))
    operation = backend.Convolve("backward_filter", _settings(conv, x, settings), as_shape(w_shape))
    return _result(operation, x, dy)


def relu(x: Tensor, **settings: float) -> Tensor:
    """max(x, 0).

    Parameters
    ----------
    **settings
        `lower_clip` and `upper_clip` move its ends, and `slope` makes it leaky.
    """
    return pointwise("relu", x, **settings)


def where(condition: Tensor, a: Tensor | float, b: Tensor | float) -> Tensor:
    """a where the condition holds, and else b.

    Parameters
    ----------
    condition
        A tensor of truth values, such as `x > 0` gives.
    a, b
        Tensors that broadcast with it, or numbers.
    """
    return pointwise("binary_select", a, b, condition)


def reduce(op: ReduceOp | t.cudnnReduceTensorOp_t, x: Tensor, axis: IntsLike | None = None) -> Tensor:
    """A reduction of x. The reduced axes stay, with a size of 1.

    The result is float32, unless x is float64.

    Parameters
    ----------
    op
        "add", "avg", "mul", "mul_no_zeros", "norm1", "norm2", "min", "max" or "amax", as in
        `ReduceTensorDescriptor`.
    axis
        The axis or axes to reduce over. By default it is all of them.
    """
    rank = len(tensor_of(x, "reduce: x").shape)
    axes = {_axis("reduce", x, a) for a in (range(rank) if axis is None else as_ints(axis, "axis"))}
    return _result(backend.Reduce(REDUCTION.word(REDUCTION.member(op)), tuple(sorted(axes))), x)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """exp(x) over its sum along an axis. cuDNN takes it between two products, as attention.

    Parameters
    ----------
    axis
        The one axis that the sum runs along.
    """
    return _result(Softmax(_axis("softmax", x, axis)), x)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """softmax(scale q kᵀ + bias) v, which is (B, H, L, V).

    Parameters
    ----------
    q, k, v
        The queries (B, H, L, E), the keys (B, H, S, E) and the values (B, H, S, V).
    bias
        A tensor that broadcasts to the scores (B, H, L, S).
    causal
        Whether query i sees only the keys up to i.
    scale
        The factor of the scores, by default 1 / sqrt(E).
    """
    if {len(tensor_of(x, "attention").shape) for x in (q, k, v)} != {4}:
        raise ArgumentError(f"attention: {q.shape}, {k.shape} and {v.shape} must all have 4 axes")
    factor = q.shape[3] ** -0.5 if scale is None else as_number(scale, "attention: scale")
    scores = (q @ transpose(k, (0, 1, 3, 2))) * factor
    if bias is not None:
        scores += tensor_of(bias, "attention: bias")
    if as_flag(causal, "attention: causal"):
        scores = where(index(scores, 2) >= index(scores, 3), scores, -np.inf)
    return softmax(scores) @ v


def index(x: Tensor, axis: int) -> Tensor:
    """The int32 index along an axis of each element of x, whose values play no part.

    Parameters
    ----------
    axis
        The axis whose positions are counted, from 0.
    """
    return _result(backend.Index(_axis("index", x, axis) - len(x.shape)), x)


def reshape(x: Tensor, shape: IntsLike) -> Tensor:
    """The elements of a row-major tensor, in their order, under another shape.

    Parameters
    ----------
    shape
        The new sizes, whose product is the number of elements. Each must be given, so -1 is refused.
    """
    return _result(backend.Reshape(as_shape(shape)), tensor_of(x, "reshape: x"))


def transpose(x: Tensor, axes: IntsLike) -> Tensor:
    """The same memory with its axes in another order.

    Parameters
    ----------
    axes
        For each axis of the result, the axis of x that it is.
    """
    order = tuple(_axis("transpose", x, axis) for axis in as_ints(axes, "axes"))
    if sorted(order) != list(range(len(tensor_of(x, "transpose: x").shape))):
        raise ArgumentError(f"transpose: {axes} must name each axis of {x.shape} once")
    return _result(backend.Reshape(tuple(x.shape[axis] for axis in order), order), x)


def _axis(function: str, x: Tensor, axis: int) -> int:
    return as_axis(axis, f"{function}: axis", tensor_of(x, f"{function}: x").shape)


def resample(
    x: Tensor,
    mode: ResampleMode,
    window: IntsLike,
    padding: IntsLike = 0,
    stride: IntsLike | None = None,
) -> Tensor:
    """Pooling: one value for each window of x (N, C, spatial).

    Each setting of the window is one int, or one for each spatial axis.

    Parameters
    ----------
    mode
        "max", "average", which counts the padding as zeros, or "average_exclude_padding".
    window
        The window's size.
    padding
        The cells added on both sides.
    stride
        The step from one window to the next. By default it is `window`.
    """
    axes = max(len(tensor_of(x, "resample: x").shape) - 2, 0)
    given = {"window": window, "padding": padding, "stride": window if stride is None else stride}
    geometry = (as_ints(value, name, axes) for name, value in given.items())
    word = backend.RESAMPLE.word(backend.RESAMPLE.member(mode))
    return _result(backend.Resample(word, *geometry), x)


class Normalized(NamedTuple):
    """A normalisation's result, and the statistics that its backward pass takes. RMS has no mean.

    Parameters
    ----------
    y
        The result, in the shape of x.
    mean, inverse_deviation
        The mean and 1 / sqrt(variance + epsilon), with a size of 1 on the averaged axes.
    """

    y: Tensor
    mean: Tensor | None
    inverse_deviation: Tensor


class NormalizationGradients(NamedTuple):
    """The gradients of sum(y * dy).

    Parameters
    ----------
    dx, dscale, dbias
        The gradients by x, by the scale and by the bias, each in the shape of that tensor.
    """

    dx: Tensor
    dscale: Tensor
    dbias: Tensor


def normalization(
    mode: NormMode, x: Tensor, scale: Tensor, bias: Tensor | None = None, epsilon: float = 1e-5
) -> Normalized:
    """y = scale * (x - mean) / sqrt(variance + epsilon) + bias, by x's own statistics.

    Parameters
    ----------
    mode
        "layer" and "rms" average over the last axes, and "rms" takes the mean to be 0. "instance"
        averages over space, and "batch" over the images too.
    scale
        For "layer" and "rms" it has x's sizes on the averaged axes, and 1 on the others. For "instance"
        and "batch" it is (1, C, 1, ...).
    bias
        A tensor in the shape of `scale`. Only "rms" may go without one.
    epsilon
        A small number that keeps the root away from 0.
    """
    tensors = _tensors("normalization", x=x, scale=scale, bias=bias)
    operation = backend.Normalize(backend.NORM.word(backend.NORM.member(mode)))
    return Normalized(*apply(operation, *tensors, as_number(epsilon, "normalization: epsilon", 0)))


def normalization_backward(
    mode: NormMode, dy: Tensor, x: Tensor, scale: Tensor, mean: Tensor | None, inverse_deviation: Tensor
) -> NormalizationGradients:
    """The gradients of `normalization`, from the statistics that it gave.

    Parameters
    ----------
    mode, x, scale
        These are as in the forward pass.
    dy
        The gradient by y, in the shape of x.
    mean, inverse_deviation
        The statistics of the forward pass. For "rms" the mean is None.
    """
    tensors = _tensors(
        "normalization_backward", dy=dy, x=x, scale=scale, mean=mean, inverse=inverse_deviation
    )
    operation = backend.NormalizeBackward(backend.NORM.word(backend.NORM.member(mode)))
    return NormalizationGradients(*apply(operation, *tensors))


def _tensors(function: str, **given: Tensor | None) -> list[Tensor | None]:
    return [
        None if x is None and name in ("bias", "mean") else tensor_of(x, f"{function}: {name}")
        for name, x in given.items()
    ]

"""Batch normalisation in training and inference, and the gradients of both."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

from cydnn import ops
from cydnn._calls.families.normalization import PER_ACTIVATION, PERSISTENT, PLAIN, SPATIAL, Form
from cydnn._calls.generated import normalization as c
from cydnn._calls.operands import result, spec
from cydnn._kernels.arrays import vector
from cydnn._kernels.parts import Part
from cydnn.functional._layouts import by_channel, tensor
from cydnn.functional._operation import Operation, Recipe, Through, filled
from cydnn.runtime.arguments import as_number, format_of, real_type
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Layout
from cydnn.typing import Array, Out

if TYPE_CHECKING:
    from cydnn._kernels.symbols import Symbol
    from cydnn.descriptors.handle import Handle
    from cydnn.runtime.arrays import DeviceArray


@ops.Formula
def _factor(var: Symbol, weight: Symbol | None, eps: Symbol) -> Symbol:
    return ops.rsqrt(var + eps) * (1 if weight is None else weight)


@ops.Formula
def _normalized(x: Symbol, mean: Symbol | None, factor: Symbol, bias: Symbol | None) -> Symbol:
    y = (x if mean is None else x - mean) * factor
    return y if bias is None else y + bias


class _Settings(NamedTuple):
    per_activation: bool
    eps: float
    training: bool = False
    return_stats: bool = False


class _Geometry:
    """The normalisation of x, and its calls. An absent weight is 1, and an absent bias 0."""

    def __init__(self, x: Layout, settings: _Settings) -> None:
        self.x = by_channel(x)
        images, channels, *space = x.shape
        merged = images, channels, math.prod(space[:-1]), math.prod(space[-1:])
        self.desc, self.eps = tensor(merged, x.dtype, format_of(x)), as_number(settings.eps, "eps", 0)
        mode = PERSISTENT if self.x.format == "NHWC" else SPATIAL
        if settings.per_activation or math.prod(x.shape[2:]) == 1:
            mode = PER_ACTIVATION
        self.form = Form(mode, PLAIN, None)
        dtype, shape = real_type(x.dtype), x.shape[1:] if settings.per_activation else x.shape[1:2]
        self.statistic = Layout.packed(dtype, shape)
        self.bn_desc = tensor(self.form.parameter_shape(self.desc.shape), dtype)
        self.vector = spec(self.statistic)
        self.broadcast_shape = shape + (1,) * (len(x.shape) - 1 - len(shape))

    def like(self, given: Layout | None) -> Through:
        """A parameter. Those of a half-precision model may have the input's type."""
        dtype = self.x.dtype if given and given.dtype == self.x.dtype else self.statistic.dtype
        return Through(self.statistic._replace(dtype=dtype), self.statistic.dtype)

    def given_or(self, handle: Handle, parameter: Array | None, value: float) -> Array:
        return filled(handle, self.vector, value) if parameter is None else parameter

    def _memory(self, handle: Handle, size: int) -> tuple[Any, int, DeviceArray | None, int]:
        """The workspace and the reserve. Only a fused add leaves anything in that for backward."""
        spare = self.form.reserve_size(handle, None, self.desc)
        reserve = vector(handle, "uint8", spare) if spare else None
        return handle._scratch(size), size, reserve, spare

    def infer(
        self,
        handle: Handle,
        x: Array,
        mean: Array | None,
        var: Array,
        weight: Array | None,
        bias: Array | None,
        y: Array,
    ) -> None:
        given = mean, _factor(var, weight, self.eps, handle=handle), bias
        placed = [None if p is None else Part.of(p, "").reshaped(self.broadcast_shape) for p in given]
        _normalized(x, *placed, out=y, handle=handle)

    def train(
        self,
        handle: Handle,
        momentum: float,
        x: Array,
        running_mean: Array | None,
        running_var: Array | None,
        weight: Array | None,
        bias: Array | None,
        y: Array,
        mean: Array,
        invstd: Array,
    ) -> None:
        affine = self.bn_desc, self.given_or(handle, weight, 1), self.given_or(handle, bias, 0)
        running = as_number(momentum, "momentum"), running_mean, running_var
        head = handle, self.form.mode, PLAIN, 1.0, 0.0, self.desc, x, None, None, self.desc, y
        with handle._locked():
            size = self.form.training_size(handle, self.desc, None, self.desc, self.bn_desc, None)
            memory: Any = self._memory(handle, size)
            c.cudnnBatchNormalizationForwardTrainingEx(
                *head, *affine, *running, self.eps, mean, invstd, None, *memory
            )

    def backward(
        self,
        handle: Handle,
        x: Array,
        dy: Array,
        weight: Array | None,
        mean: Array | None,
        invstd: Array | None,
        dx: Array,
        dweight: Array,
        dbias: Array,
    ) -> None:
        desc = self.desc
        if mean is None or invstd is None:
            mean, invstd = result(handle, self.vector), result(handle, self.vector)
            self.train(handle, 0.0, x, None, None, None, None, dx, mean, invstd)
        head = handle, self.form.mode, PLAIN, 1.0, 0.0, 1.0, 0.0
        data = desc, x, desc, None, desc, dy, None, None, desc, dx
        affine = self.bn_desc, self.given_or(handle, weight, 1), None, dweight, dbias
        saved = self.eps, mean, invstd
        with handle._locked():
            size = self.form.backward_size(handle, desc, desc, desc, None, desc, self.bn_desc, None)
            arguments: Any = *head, *data, *affine, *saved, None, *self._memory(handle, size)
            c.cudnnBatchNormalizationBackwardEx(*arguments)

    def inference_backward(
        self,
        handle: Handle,
        x: Array,
        dy: Array,
        mean: Array,
        var: Array,
        weight: Array | None,
        dx: Array,
        dweight: Array,
        dbias: Array,
    ) -> None:
        """The parameters' gradients are those of training with these statistics, and dx is not."""
        invstd = _factor(var, None, self.eps, handle=handle)
        self.backward(handle, x, dy, None, mean, invstd, dx, dweight, dbias)
        self.infer(handle, dy, None, var, weight, None, dx)


def _check_pair(first: Layout | None, second: Layout | None, names: str) -> None:
    if (first is None) != (second is None):
        raise ArgumentError(f"{names} must be both given, or both None")


def _forward(
    x: Layout,
    mean: Layout | None,
    var: Layout | None,
    weight: Layout | None,
    bias: Layout | None,
    settings: _Settings,
) -> Recipe:
    g = _Geometry(x, settings)
    inputs: list[Any] = [g.x, *map(g.like, (mean, var, weight, bias))]
    _check_pair(mean, var, "running_mean and running_var")
    if settings.training:
        if x.size and x.size == g.statistic.size:
            raise ArgumentError(
                f"training needs more than one value to average, and input is {x.shape}"
            )
        return Recipe(g.train, inputs, [g.x, g.statistic, g.statistic], updates=[1, 2])
    if mean is None or settings.return_stats:
        raise ArgumentError(
            "inference needs running_mean and running_var, and gives no statistics; for those of the "
            "batch, pass training=True"
        )
    return Recipe(g.infer, inputs, [g.x])


def _backward(
    x: Layout,
    dy: Layout,
    weight: Layout | None,
    mean: Layout | None,
    invstd: Layout | None,
    settings: _Settings,
) -> Recipe:
    g = _Geometry(x, settings)
    _check_pair(mean, invstd, "mean and invstd")
    inputs: list[Any] = [g.x, g.x, g.like(weight), g.statistic, g.statistic]
    return Recipe(g.backward, inputs, [g.x, g.like(weight), g.like(weight)])


def _inference_backward(
    x: Layout, dy: Layout, mean: Layout, var: Layout, weight: Layout | None, settings: _Settings
) -> Recipe:
    g = _Geometry(x, settings)
    inputs: list[Any] = [g.x, g.x, *map(g.like, (mean, var, weight))]
    return Recipe(g.inference_backward, inputs, [g.x, g.like(weight), g.like(weight)])


_FORWARD = Operation("batch_norm", _forward, "input", "running_mean running_var weight bias", _Settings)
_BACKWARD = Operation(
    "batch_norm_backward", _backward, "input grad_output", "weight mean invstd", _Settings
)
_INFERENCE_BACKWARD = Operation(
    "batch_norm_inference_backward",
    _inference_backward,
    "input grad_output running_mean running_var",
    "weight",
    _Settings,
)


@overload
def batch_norm(
    input: Array,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    per_activation: bool = False,
    return_stats: Literal[False] = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out: ...
@overload
def batch_norm(
    input: Array,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    per_activation: bool = False,
    return_stats: Literal[True],
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray, DeviceArray]: ...
@overload
def batch_norm(
    input: Array,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    per_activation: bool = False,
    return_stats: bool,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out | tuple[Out, DeviceArray, DeviceArray]: ...
def batch_norm(
    input: Array,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    per_activation: bool = False,
    return_stats: bool = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out | tuple[Out, DeviceArray, DeviceArray]:
    """weight * (input - mean) / sqrt(variance + eps) + bias, for input (N, C, ...).

    The other arrays are (C,); or with `per_activation`, which averages over N alone, (C, ...).
    Inference uses the running statistics. Training uses the batch's mean and biased variance, and if
    they are given, sets running = (1 - momentum) * running + momentum * (mean, or unbiased variance).
    There, `return_stats` gives (output, mean, 1 / sqrt(variance + eps)), for `batch_norm_backward`.
    """
    arrays = input, running_mean, running_var, weight, bias
    settings = per_activation, eps, training, return_stats
    extras = (momentum,) if training else ()
    results: tuple[Any, ...] = _FORWARD(handle, out, arrays, settings, *extras)
    output: Out = results[0]
    return results if return_stats else output


def batch_norm_backward(
    grad_output: Array,
    input: Array,
    weight: Array | None = None,
    mean: Array | None = None,
    invstd: Array | None = None,
    eps: float = 1e-5,
    *,
    per_activation: bool = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray, DeviceArray]:
    """The gradients of `batch_norm` in training, by its input, weight and bias.

    `mean` and `invstd` are what `return_stats` gave. Without them, they are computed again.
    """
    arrays = input, grad_output, weight, mean, invstd
    gradients: tuple[Any, ...] = _BACKWARD(handle, out, arrays, (per_activation, eps))
    return gradients


def batch_norm_inference_backward(
    grad_output: Array,
    input: Array,
    running_mean: Array,
    running_var: Array,
    weight: Array | None = None,
    eps: float = 1e-5,
    *,
    per_activation: bool = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray, DeviceArray]:
    """The gradients of `batch_norm` with fixed statistics, by its input, weight and bias."""
    arrays = input, grad_output, running_mean, running_var, weight
    gradients: tuple[Any, ...] = _INFERENCE_BACKWARD(handle, out, arrays, (per_activation, eps))
    return gradients

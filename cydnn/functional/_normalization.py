"""Batch normalisation in training and inference, and the gradients of both."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

from cydnn._calls.operands import result, spec
from cydnn.functional._layouts import by_channel
from cydnn.functional._operation import Operation, Recipe, Through
from cydnn.runtime.arguments import as_number, real_type
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Layout
from cydnn.tuning.batch_norm.kernels import Kernels
from cydnn.typing import Array, Out

if TYPE_CHECKING:
    from cydnn.descriptors.handle import Handle
    from cydnn.runtime.arrays import DeviceArray


class _Settings(NamedTuple):
    per_activation: bool
    eps: float
    training: bool = False
    return_stats: bool = False


class _Geometry:
    """The normalisation of x, and its calls. An absent weight is 1, and an absent bias 0."""

    def __init__(self, x: Layout, settings: _Settings, training: bool) -> None:
        self.x, self.eps = by_channel(x), as_number(settings.eps, "eps", 0)
        shape = x.shape[1:] if settings.per_activation else x.shape[1:2]
        self.statistic = Layout.packed(real_type(x.dtype), shape)
        self.vector = spec(self.statistic)
        self.kernels = Kernels(self.x, self.statistic, training, affine=False)

    def like(self, given: Layout | None) -> Through:
        """A parameter. Those of a half-precision model may have the input's type."""
        dtype = self.x.dtype if given and given.dtype == self.x.dtype else self.statistic.dtype
        return Through(self.statistic._replace(dtype=dtype), self.statistic.dtype)

    def infer(
        self,
        handle: Handle,
        x: Array,
        mean: Array,
        var: Array,
        weight: Array | None,
        bias: Array | None,
        y: Array,
    ) -> None:
        self.kernels.forward(handle, x, y, weight, bias, mean, var, self.eps)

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
        running = running_mean, running_var, as_number(momentum, "momentum")
        self.kernels.forward(handle, x, y, weight, bias, mean, invstd, self.eps, *running)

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
        if mean is None or invstd is None:
            mean, invstd = result(handle, self.vector), result(handle, self.vector)
            self.train(handle, 0.0, x, None, None, None, None, dx, mean, invstd)
        self.kernels.backward(handle, x, dy, dx, weight, mean, invstd, self.eps, dweight, dbias)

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
        self.kernels.backward(handle, x, dy, dx, weight, mean, var, self.eps, dweight, dbias)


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
    g = _Geometry(x, settings, settings.training)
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
    g = _Geometry(x, settings, training=True)
    _check_pair(mean, invstd, "mean and invstd")
    inputs: list[Any] = [g.x, g.x, g.like(weight), g.statistic, g.statistic]
    return Recipe(g.backward, inputs, [g.x, g.like(weight), g.like(weight)])


def _inference_backward(
    x: Layout, dy: Layout, mean: Layout, var: Layout, weight: Layout | None, settings: _Settings
) -> Recipe:
    g = _Geometry(x, settings, training=False)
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

    Parameters
    ----------
    running_mean, running_var
        Arrays (C,). Inference normalises by them. Training updates them in place, and may have None for
        both.
    weight, bias
        Arrays (C,), by default ones and zeros. Like the statistics, they may be float32 for a half
        type.
    training
        Whether to normalise by the batch's own mean and biased variance.
    momentum
        The batch's share in the update: running = (1 - momentum) * running + momentum * (the batch's
        mean, or unbiased variance).
    per_activation
        Whether to average over N alone. The other arrays are then (C, ...).
    return_stats
        In training, whether to return (output, mean, 1 / sqrt(variance + eps)), for
        `batch_norm_backward`.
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

    Parameters
    ----------
    weight, per_activation
        These are as in the forward pass.
    mean, invstd
        What `return_stats` gave. Without them, they are computed again.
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
    """The gradients of `batch_norm` with fixed statistics, by its input, weight and bias.

    Parameters
    ----------
    running_mean, running_var, weight, per_activation
        These are as in the forward pass.
    """
    arrays = input, grad_output, running_mean, running_var, weight
    gradients: tuple[Any, ...] = _INFERENCE_BACKWARD(handle, out, arrays, (per_activation, eps))
    return gradients

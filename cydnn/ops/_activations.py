"""Activations under PyTorch's names, each with its gradient.

A gradient takes the forward pass's input, or where it says so, its output.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Unpack, overload

from cydnn._kernels.arrays import begin, like
from cydnn._kernels.formula import Formula, casts_first, follows_first, not_negative
from cydnn._kernels.parts import Part
from cydnn._kernels.symbols import apply
from cydnn.ops._elementwise import abs, exp, expm1, log, log1p, maximum, tanh, where
from cydnn.ops._reductions import max, sum
from cydnn.runtime.arguments import check_choice
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.typing import Array, IntsLike, Options, Out

if TYPE_CHECKING:
    from cydnn._kernels.symbols import Symbol, Value
    from cydnn.descriptors.handle import Handle
    from cydnn.runtime.arrays import DeviceArray

_ROOT, _BEND = math.sqrt(2 / math.pi), 0.044715


@Formula
def relu(input: Symbol) -> Symbol:
    """max(x, 0)."""
    return maximum(input, 0)


@Formula
def relu_backward(grad_output: Symbol, output: Symbol) -> Symbol:
    """The gradient of `relu`, from its output or its input."""
    return where(output <= 0, 0, grad_output)


@follows_first
def leaky_relu(input: Symbol, negative_slope: Value = 0.01) -> Symbol:
    """x if x > 0, else negative_slope * x.

    Parameters
    ----------
    negative_slope
        The slope where x is not positive. It may be an array that broadcasts.
    """
    return where(input > 0, input, negative_slope * input)


@follows_first
def leaky_relu_backward(grad_output: Symbol, input: Symbol, negative_slope: Value = 0.01) -> Symbol:
    """The gradient of `leaky_relu`.

    Parameters
    ----------
    negative_slope
        The slope where x is not positive. It may be an array that broadcasts.
    """
    return where(input > 0, grad_output, negative_slope * grad_output)


@Formula
def elu(input: Symbol, alpha: Value = 1.0) -> Symbol:
    """x if x > 0, else alpha * (exp(x) - 1).

    Parameters
    ----------
    alpha
        The result tends to -alpha as x falls.
    """
    return where(input > 0, input, alpha * expm1(input))


@not_negative("alpha")
@Formula
def elu_backward(grad_output: Symbol, output: Symbol, alpha: Value = 1.0) -> Symbol:
    """The gradient of `elu`, from its output.

    Parameters
    ----------
    alpha
        That of the forward pass. It must not be negative, or the output would not tell the sign of the
        input.
    """
    return where(output <= 0, grad_output * (output + alpha), grad_output)


@Formula
def sigmoid(input: Symbol) -> Symbol:
    """1 / (1 + exp(-x))."""
    return 1 / (1 + exp(-input))


@Formula
def sigmoid_backward(grad_output: Symbol, output: Symbol) -> Symbol:
    """The gradient of `sigmoid`, from its output."""
    return grad_output * output * (1 - output)


@Formula
def tanh_backward(grad_output: Symbol, output: Symbol) -> Symbol:
    """The gradient of `tanh`, from its output."""
    return grad_output * (1 - output * output)


@Formula
def silu(input: Symbol) -> Symbol:
    """x * sigmoid(x)."""
    return input / (1 + exp(-input))


@Formula
def silu_backward(grad_output: Symbol, input: Symbol) -> Symbol:
    """The gradient of `silu`."""
    gate = sigmoid(input)
    return grad_output * gate * (1 + input * (1 - gate))


def _gelu_gate(x: Symbol, approximate: str) -> tuple[Symbol, Symbol]:
    """What GELU multiplies x by, and the slope of that."""
    if not isinstance(approximate, str):
        raise ArgumentTypeError("approximate must be a string: 'none' or 'tanh'")
    check_choice(approximate, "approximate", ("none", "tanh"))
    if approximate == "none":
        return apply("normal_cdf", x), exp(-0.5 * x * x) * (_ROOT / 2)
    gate = sigmoid(x * (2 * _ROOT + 2 * _ROOT * _BEND * x * x))
    return gate, gate * (1 - gate) * (2 * _ROOT + 6 * _ROOT * _BEND * x * x)


@Formula
def gelu(input: Symbol, approximate: str = "none") -> Symbol:
    """x * (1 + erf(x / sqrt(2))) / 2.

    Parameters
    ----------
    approximate
        "none" for that formula, or "tanh" for BERT's form of it, x * (1 + tanh(sqrt(2 / pi) *
        (x + 0.044715 * x ** 3))) / 2.
    """
    return input * _gelu_gate(input, approximate)[0]


@Formula
def gelu_backward(grad_output: Symbol, input: Symbol, approximate: str = "none") -> Symbol:
    """The gradient of `gelu`.

    Parameters
    ----------
    approximate
        "none" or "tanh", as in the forward pass.
    """
    gate, slope = _gelu_gate(input, approximate)
    return grad_output * (gate + input * slope)


@Formula
def softplus(input: Symbol, beta: Value = 1.0) -> Symbol:
    """log(1 + exp(beta * x)) / beta, without overflow.

    Parameters
    ----------
    beta
        The sharpness of the bend. The larger it is, the nearer the function is to `relu`.
    """
    return (maximum(beta * input, 0) + log1p(exp(-abs(beta * input)))) / beta


@Formula
def softplus_backward(grad_output: Symbol, input: Symbol, beta: Value = 1.0) -> Symbol:
    """The gradient of `softplus`.

    Parameters
    ----------
    beta
        The sharpness of the bend. The larger it is, the nearer the function is to `relu`.
    """
    return grad_output * sigmoid(beta * input)


@Formula
def mish(input: Symbol) -> Symbol:
    """x * tanh(softplus(x))."""
    return input * tanh(softplus(input))


@Formula
def mish_backward(grad_output: Symbol, input: Symbol) -> Symbol:
    """The gradient of `mish`."""
    gate = tanh(softplus(input))
    return grad_output * (gate + input * sigmoid(input) * (1 - gate * gate))


@Formula
def softsign(input: Symbol) -> Symbol:
    """x / (1 + abs(x))."""
    return input / (1 + abs(input))


@Formula
def softsign_backward(grad_output: Symbol, input: Symbol) -> Symbol:
    """The gradient of `softsign`."""
    return grad_output / (1 + abs(input)) ** 2


@casts_first
@Formula
def _softmax(input: Symbol) -> Symbol:
    powers = exp(input - max(input))
    return powers * (1 / sum(powers))


@casts_first
@Formula
def _log_softmax(input: Symbol) -> Symbol:
    shifted = input - max(input)
    return shifted - log(sum(exp(shifted)))


@Formula
def _softmax_backward(grad_output: Symbol, output: Symbol) -> Symbol:
    return output * (grad_output - sum(grad_output * output))


@Formula
def _log_softmax_backward(grad_output: Symbol, output: Symbol) -> Symbol:
    return grad_output - exp(output) * sum(grad_output)


@overload
def softmax(input: Symbol) -> Symbol: ...
@overload
def softmax(input: Array, axis: IntsLike | None = None, **options: Unpack[Options[Out]]) -> Out: ...
def softmax(input: Any, axis: IntsLike | None = None, **options: Any) -> Any:
    """exp(x) / sum(exp(x)) over `axis`, by default all. It takes `dtype`, `out` and `handle`."""
    return _softmax(input, axis=axis, **options)


@overload
def log_softmax(input: Symbol) -> Symbol: ...
@overload
def log_softmax(input: Array, axis: IntsLike | None = None, **options: Unpack[Options[Out]]) -> Out: ...
def log_softmax(input: Any, axis: IntsLike | None = None, **options: Any) -> Any:
    """The logarithm of `softmax`."""
    return _log_softmax(input, axis=axis, **options)


@overload
def softmax_backward(grad_output: Symbol, output: Symbol) -> Symbol: ...
@overload
def softmax_backward(
    grad_output: Array, output: Array, axis: IntsLike | None = None, **options: Unpack[Options[Out]]
) -> Out: ...
def softmax_backward(
    grad_output: Any, output: Any, axis: IntsLike | None = None, **options: Any
) -> Any:
    """The gradient of `softmax`, from its output."""
    return _softmax_backward(grad_output, output, axis=axis, **options)


@overload
def log_softmax_backward(grad_output: Symbol, output: Symbol) -> Symbol: ...
@overload
def log_softmax_backward(
    grad_output: Array, output: Array, axis: IntsLike | None = None, **options: Unpack[Options[Out]]
) -> Out: ...
def log_softmax_backward(
    grad_output: Any, output: Any, axis: IntsLike | None = None, **options: Any
) -> Any:
    """The gradient of `log_softmax`, from its output."""
    return _log_softmax_backward(grad_output, output, axis=axis, **options)


def _slopes(name: str, input: Array, weight: Array) -> tuple[Part, tuple[int, ...]]:
    """The weight along the channels, and the axes that share a slope."""
    shape, slopes = Part.of(input, f"{name}: input").shape, Part.of(weight, f"{name}: weight")
    if slopes.shape not in ((), (1,), shape[1:2]):
        wanted = f"(1,) or {shape[1:2]}" if len(shape) > 1 else "(1,)"
        raise ArgumentError(f"{name}: the weight for {shape} must be {wanted}, not {slopes.shape}")
    placed = tuple(slopes.layout.size if axis == 1 else 1 for axis in range(len(shape)))
    return slopes.reshaped(placed), tuple(axis for axis, size in enumerate(placed) if size == 1)


_prelu = Formula(lambda input, weight: leaky_relu(input, weight), name="prelu", follows=0)


def prelu(input: Array, weight: Array, *, out: Out | None = None, handle: Handle | None = None) -> Out:
    """`leaky_relu` with slopes that are learnt.

    Parameters
    ----------
    input
        The array (N, C, ...).
    weight
        The slopes where x is not positive: (C,) for one in each channel, or a single one for all.
    """
    return _prelu(input, _slopes("prelu", input, weight)[0], out=out, handle=handle)


@Formula
def _prelu_backward(grad_output: Symbol, input: Symbol, weight: Symbol) -> tuple[Symbol, Symbol]:
    by_weight = sum(where(input > 0, 0, grad_output * input))
    return leaky_relu_backward(grad_output, input, weight), by_weight


def prelu_backward(
    grad_output: Array,
    input: Array,
    weight: Array,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray]:
    """The gradients of `prelu` by its input and its weight.

    Parameters
    ----------
    input, weight
        The arrays that `prelu` was given.
    """
    slopes, axes = _slopes("prelu_backward", input, weight)
    handle, x, w = begin("prelu_backward", handle, input=input, weight=weight)
    outs = like(handle, x) if out is None else out, like(handle, w).reshaped(slopes.shape)
    return _prelu_backward(grad_output, x, slopes, axis=axes, keepdims=True, out=outs, handle=handle)

"""Activations under PyTorch's names, each with its gradient.

A gradient takes the forward pass's input, or where it says so, its output.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from cydnn._kernels.arrays import outputs
from cydnn._kernels.formula import Formula, casts_first, not_negative
from cydnn._kernels.parts import Part
from cydnn._kernels.symbols import apply
from cydnn.ops._elementwise import abs, exp, expm1, log, log1p, maximum, tanh, where
from cydnn.ops._reductions import max, sum
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError

_ROOT, _BEND = math.sqrt(2 / math.pi), 0.044715
_first_type = partial(Formula, follows=0)


@Formula
def relu(input: Any) -> Any:
    """max(x, 0)."""
    return maximum(input, 0)


@Formula
def relu_backward(grad_output: Any, output: Any) -> Any:
    """The gradient of `relu`, from its output or its input."""
    return where(output <= 0, 0, grad_output)


@_first_type
def leaky_relu(input: Any, negative_slope: Any = 0.01) -> Any:
    """x if x > 0, else negative_slope * x."""
    return where(input > 0, input, negative_slope * input)


@_first_type
def leaky_relu_backward(grad_output: Any, input: Any, negative_slope: Any = 0.01) -> Any:
    """The gradient of `leaky_relu`."""
    return where(input > 0, grad_output, negative_slope * grad_output)


@Formula
def elu(input: Any, alpha: Any = 1.0) -> Any:
    """x if x > 0, else alpha * (exp(x) - 1)."""
    return where(input > 0, input, alpha * expm1(input))


@not_negative("alpha")
@Formula
def elu_backward(grad_output: Any, output: Any, alpha: Any = 1.0) -> Any:
    """The gradient of `elu`, from its output.

    `alpha` must not be negative, or the output would not tell the sign of the input.
    """
    return where(output <= 0, grad_output * (output + alpha), grad_output)


@Formula
def sigmoid(input: Any) -> Any:
    """1 / (1 + exp(-x))."""
    return 1 / (1 + exp(-input))


@Formula
def sigmoid_backward(grad_output: Any, output: Any) -> Any:
    """The gradient of `sigmoid`, from its output."""
    return grad_output * output * (1 - output)


@Formula
def tanh_backward(grad_output: Any, output: Any) -> Any:
    """The gradient of `tanh`, from its output."""
    return grad_output * (1 - output * output)


@Formula
def silu(input: Any) -> Any:
    """x * sigmoid(x)."""
    return input / (1 + exp(-input))


@Formula
def silu_backward(grad_output: Any, input: Any) -> Any:
    """The gradient of `silu`."""
    gate = sigmoid(input)
    return grad_output * gate * (1 + input * (1 - gate))


def _gelu_gate(x: Any, approximate: str) -> tuple[Any, Any]:
    """What GELU multiplies x by, and the slope of that."""
    if not isinstance(approximate, str):
        raise ArgumentTypeError("approximate must be a string: 'none' or 'tanh'")
    if approximate == "none":
        return apply("normal_cdf", x), exp(-0.5 * x * x) * (_ROOT / 2)
    if approximate != "tanh":
        raise ArgumentError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    gate = sigmoid(x * (2 * _ROOT + 2 * _ROOT * _BEND * x * x))
    return gate, gate * (1 - gate) * (2 * _ROOT + 6 * _ROOT * _BEND * x * x)


@Formula
def gelu(input: Any, approximate: str = "none") -> Any:
    """x * (1 + erf(x / sqrt(2))) / 2, or with approximate="tanh", BERT's form of it."""
    return input * _gelu_gate(input, approximate)[0]


@Formula
def gelu_backward(grad_output: Any, input: Any, approximate: str = "none") -> Any:
    """The gradient of `gelu`."""
    gate, slope = _gelu_gate(input, approximate)
    return grad_output * (gate + input * slope)


@Formula
def softplus(input: Any, beta: Any = 1.0) -> Any:
    """log(1 + exp(beta * x)) / beta, without overflow."""
    return (maximum(beta * input, 0) + log1p(exp(-abs(beta * input)))) / beta


@Formula
def softplus_backward(grad_output: Any, input: Any, beta: Any = 1.0) -> Any:
    """The gradient of `softplus`."""
    return grad_output * sigmoid(beta * input)


@Formula
def mish(input: Any) -> Any:
    """x * tanh(softplus(x))."""
    return input * tanh(softplus(input))


@Formula
def mish_backward(grad_output: Any, input: Any) -> Any:
    """The gradient of `mish`."""
    gate = tanh(softplus(input))
    return grad_output * (gate + input * sigmoid(input) * (1 - gate * gate))


@Formula
def softsign(input: Any) -> Any:
    """x / (1 + |x|)."""
    return input / (1 + abs(input))


@Formula
def softsign_backward(grad_output: Any, input: Any) -> Any:
    """The gradient of `softsign`."""
    return grad_output / (1 + abs(input)) ** 2


@casts_first
@Formula
def _softmax(input: Any) -> Any:
    powers = exp(input - max(input))
    return powers * (1 / sum(powers))


@casts_first
@Formula
def _log_softmax(input: Any) -> Any:
    shifted = input - max(input)
    return shifted - log(sum(exp(shifted)))


@Formula
def _softmax_backward(grad_output: Any, output: Any) -> Any:
    return output * (grad_output - sum(grad_output * output))


@Formula
def _log_softmax_backward(grad_output: Any, output: Any) -> Any:
    return grad_output - exp(output) * sum(grad_output)


def softmax(input: Any, axis: Any = None, **options: Any) -> Any:
    """exp(x) / sum(exp(x)) over `axis`, by default all. It takes `dtype`, `out` and `handle`."""
    return _softmax(input, axis=axis, **options)


def log_softmax(input: Any, axis: Any = None, **options: Any) -> Any:
    """The logarithm of `softmax`."""
    return _log_softmax(input, axis=axis, **options)


def softmax_backward(grad_output: Any, output: Any, axis: Any = None, **options: Any) -> Any:
    """The gradient of `softmax`, from its output."""
    return _softmax_backward(grad_output, output, axis=axis, **options)


def log_softmax_backward(grad_output: Any, output: Any, axis: Any = None, **options: Any) -> Any:
    """The gradient of `log_softmax`, from its output."""
    return _log_softmax_backward(grad_output, output, axis=axis, **options)


def _slopes(name: str, input: Any, weight: Any) -> tuple[Part, tuple[int, ...]]:
    """The weight along the channels, and the axes that share a slope."""
    shape, slopes = Part.of(input, f"{name}: input").shape, Part.of(weight, f"{name}: weight")
    if slopes.shape not in ((), (1,), shape[1:2]):
        wanted = "(1,)" + f" or {shape[1:2]}" * (len(shape) > 1)
        raise ArgumentError(f"{name}: the weight for {shape} must be {wanted}, not {slopes.shape}")
    placed = tuple(slopes.layout.size if axis == 1 else 1 for axis in range(len(shape)))
    return slopes.reshaped(placed), tuple(axis for axis, size in enumerate(placed) if size == 1)


_prelu = Formula(lambda input, weight: leaky_relu(input, weight), name="prelu", follows=0)


def prelu(input: Any, weight: Any, *, out: Any = None, handle: Any = None) -> Any:
    """`leaky_relu` of (N, C, ...), with one slope in `weight` for each channel, or one for all."""
    return _prelu(input, _slopes("prelu", input, weight)[0], out=out, handle=handle)


@Formula
def _prelu_backward(grad_output: Any, input: Any, weight: Any) -> Any:
    by_weight = sum(where(input > 0, 0, grad_output * input))
    return leaky_relu_backward(grad_output, input, weight), by_weight


def prelu_backward(
    grad_output: Any, input: Any, weight: Any, *, out: Any = None, handle: Any = None
) -> tuple[Any, Any]:
    """The gradients of `prelu` by its input and its weight."""
    slopes, axes = _slopes("prelu_backward", input, weight)
    handle, (dx, dweight) = outputs("prelu_backward", handle, out, input, weight)
    by_weight = Part.of(dweight, "").reshaped(slopes.shape)
    options = {"axis": axes, "keepdims": True, "handle": handle}
    return _prelu_backward(grad_output, input, slopes, out=(dx, by_weight), **options)

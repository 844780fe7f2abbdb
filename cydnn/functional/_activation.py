"""Functions of each element of an array of any shape, and their gradients.

A gradient takes the forward pass's output where that is enough, and else its input.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from cydnn import ops
from cydnn.descriptors.activation import ActivationDescriptor
from cydnn.functional._operation import by_kernels
from cydnn.runtime.errors import ArgumentError
from cydnn.typing import Array, Out

if TYPE_CHECKING:
    from cydnn.descriptors.handle import Handle

ActivationLike: TypeAlias = (
    Literal["relu", "relu6", "elu", "sigmoid", "tanh", "silu"] | ActivationDescriptor | None
)
_NAMES = "relu", "relu6", "elu", "sigmoid", "tanh", "silu"
_IN_CUDNN: dict[str, Any] = {
    "relu6": ("clipped_relu", 6.0),
    "elu": ("elu", 1.0),
    "silu": ("swish", None),
}


def as_activation(activation: ActivationLike) -> ActivationDescriptor | None:
    """The descriptor for the name of a function that needs no argument."""
    if activation is None or isinstance(activation, ActivationDescriptor):
        return activation
    if activation not in _NAMES:
        raise ArgumentError(
            f"activation must be one of {', '.join(map(repr, _NAMES))} or an ActivationDescriptor, "
            f"not {activation!r}"
        )
    return ActivationDescriptor(*_IN_CUDNN.get(activation, (activation, None)))


_clip = ops.Formula(lambda x, top=6.0: ops.clip(x, 0, top))
_clip_slope = ops.Formula(lambda dy, x, top=6.0: ops.where((x <= 0) | (x > top), 0, dy))
_RELU, _RELU_BACKWARD = by_kernels("relu", ops.relu, ops.relu_backward, "output")
_RELU6, _RELU6_BACKWARD = by_kernels("relu6", _clip, _clip_slope, "input")
_CLIPPED, _CLIPPED_BACKWARD = by_kernels("clipped_relu", _clip, _clip_slope, "input", "ceiling")
_ELU, _ELU_BACKWARD = by_kernels("elu", ops.elu, ops.elu_backward, "output", "alpha")
_SIGMOID, _SIGMOID_BACKWARD = by_kernels("sigmoid", ops.sigmoid, ops.sigmoid_backward, "output")
_TANH, _TANH_BACKWARD = by_kernels("tanh", ops.tanh, ops.tanh_backward, "output")
_SILU, _SILU_BACKWARD = by_kernels("silu", ops.silu, ops.silu_backward, "input")


def relu(input: Array, *, out: Out | None = None, handle: Handle | None = None) -> Out:
    """max(x, 0)."""
    return _RELU(handle, out, (input,))[0]


def relu_backward(
    grad_output: Array, output: Array, *, out: Out | None = None, handle: Handle | None = None
) -> Out:
    """The gradient of `relu`, from its output."""
    return _RELU_BACKWARD(handle, out, (output, grad_output))[0]


def relu6(input: Array, *, out: Out | None = None, handle: Handle | None = None) -> Out:
    """min(max(x, 0), 6)."""
    return _RELU6(handle, out, (input,))[0]


def relu6_backward(
    grad_output: Array, input: Array, *, out: Out | None = None, handle: Handle | None = None
) -> Out:
    """The gradient of `relu6`, from its input. At 6 itself the slope is 1."""
    return _RELU6_BACKWARD(handle, out, (input, grad_output))[0]


def clipped_relu(
    input: Array, ceiling: float, *, out: Out | None = None, handle: Handle | None = None
) -> Out:
    """min(max(x, 0), ceiling).

    Parameters
    ----------
    ceiling
        The largest value that the activation gives.
    """
    return _CLIPPED(handle, out, (input,), (ceiling,))[0]


def clipped_relu_backward(
    grad_output: Array,
    input: Array,
    ceiling: float,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The gradient of `clipped_relu`, from its input. At the ceiling itself the slope is 1.

    Parameters
    ----------
    ceiling
        The largest value that the activation gives.
    """
    return _CLIPPED_BACKWARD(handle, out, (input, grad_output), (ceiling,))[0]


def elu(
    input: Array, alpha: float = 1.0, *, out: Out | None = None, handle: Handle | None = None
) -> Out:
    """x if x > 0, else alpha * (exp(x) - 1).

    Parameters
    ----------
    alpha
        The result tends to -alpha as x falls.
    """
    return _ELU(handle, out, (input,), (alpha,))[0]


def elu_backward(
    grad_output: Array,
    output: Array,
    alpha: float = 1.0,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The gradient of `elu`, from its output.

    Parameters
    ----------
    alpha
        That of the forward pass. It must not be negative, or the output would not tell the sign of the
        input.
    """
    return _ELU_BACKWARD(handle, out, (output, grad_output), (alpha,))[0]


def sigmoid(input: Array, *, out: Out | None = None, handle: Handle | None = None) -> Out:
    """1 / (1 + exp(-x))."""
    return _SIGMOID(handle, out, (input,))[0]


def sigmoid_backward(
    grad_output: Array, output: Array, *, out: Out | None = None, handle: Handle | None = None
) -> Out:
    """The gradient of `sigmoid`, from its output."""
    return _SIGMOID_BACKWARD(handle, out, (output, grad_output))[0]


def tanh(input: Array, *, out: Out | None = None, handle: Handle | None = None) -> Out:
    """tanh(x)."""
    return _TANH(handle, out, (input,))[0]


def tanh_backward(
    grad_output: Array, output: Array, *, out: Out | None = None, handle: Handle | None = None
) -> Out:
    """The gradient of `tanh`, from its output."""
    return _TANH_BACKWARD(handle, out, (output, grad_output))[0]


def silu(input: Array, *, out: Out | None = None, handle: Handle | None = None) -> Out:
    """x * sigmoid(x)."""
    return _SILU(handle, out, (input,))[0]


def silu_backward(
    grad_output: Array, input: Array, *, out: Out | None = None, handle: Handle | None = None
) -> Out:
    """The gradient of `silu`, from its input."""
    return _SILU_BACKWARD(handle, out, (input, grad_output))[0]

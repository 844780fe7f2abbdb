"""Functions of each element of an array of any shape, and their gradients.

A gradient takes the forward pass's output where that is enough, and else its input.
"""

from __future__ import annotations

from typing import Any

from cydnn import ops
from cydnn.descriptors.activation import ActivationDescriptor
from cydnn.functional._layouts import as_number, dense_like
from cydnn.functional._operation import Operation, Recipe
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Layout

_CLIPPED = (
    ops.Formula(lambda x, top=6.0: ops.clip(x, 0, top)),
    ops.Formula(lambda dy, x, top=6.0: ops.where((x <= 0) | (x > top), 0, dy)),
)
# Each one's kernel, its gradient's, what its coefficient is called, and what the gradient reads.
_FUNCTIONS = {
    "relu": (ops.relu, ops.relu_backward, None, "output"),
    "relu6": (*_CLIPPED, None, "input"),
    "clipped_relu": (*_CLIPPED, "ceiling", "input"),
    "elu": (ops.elu, ops.elu_backward, "alpha", "output"),
    "sigmoid": (ops.sigmoid, ops.sigmoid_backward, None, "output"),
    "tanh": (ops.tanh, ops.tanh_backward, None, "output"),
    "silu": (ops.silu, ops.silu_backward, None, "input"),
}
_IN_CUDNN = {"relu6": ("clipped_relu", 6.0), "elu": ("elu", 1.0), "silu": ("swish", None)}


def as_activation(activation: Any) -> ActivationDescriptor | None:
    """The descriptor for the name of a function that needs no argument."""
    if activation is None or isinstance(activation, ActivationDescriptor):
        return activation
    if activation not in (names := [name for name in _FUNCTIONS if name != "clipped_relu"]):
        raise ArgumentError(
            f"activation must be one of {', '.join(map(repr, names))} or an ActivationDescriptor, "
            f"not {activation!r}"
        )
    return ActivationDescriptor(*_IN_CUDNN.get(activation, (activation, None)))


def _coefficients(name: str, coef: Any) -> list[float]:
    called = _FUNCTIONS[name][2]
    return [] if called is None else [as_number(coef, called, 0)]


def _forward(x: Layout, name: str, coef: Any) -> Recipe:
    x, kernel, more = dense_like(x), _FUNCTIONS[name][0], _coefficients(name, coef)

    def run(handle: Any, x: Any, y: Any) -> None:
        kernel(x, *more, out=y, handle=handle)

    return Recipe(run, [x], [x], in_place=[0])


def _backward(kept: Layout, dy: Layout, name: str, coef: Any) -> Recipe:
    kept, kernel, more = dense_like(kept), _FUNCTIONS[name][1], _coefficients(name, coef)

    def run(handle: Any, kept: Any, dy: Any, dx: Any) -> None:
        kernel(dy, kept, *more, out=dx, handle=handle)

    return Recipe(run, [kept, kept], [kept], in_place=[1])


_FORWARD = {name: Operation(name, _forward, "input") for name in _FUNCTIONS}
_BACKWARD = {
    name: Operation(f"{name}_backward", _backward, f"{kept} grad_output")
    for name, (*_, kept) in _FUNCTIONS.items()
}


def _value(name: str, input: Any, out: Any, handle: Any, coef: Any = None) -> Any:
    return _FORWARD[name](handle, out, (input,), (name, coef))[0]


def _slope(name: str, grad_output: Any, kept: Any, out: Any, handle: Any, coef: Any = None) -> Any:
    return _BACKWARD[name](handle, out, (kept, grad_output), (name, coef))[0]


def relu(input: Any, *, out: Any = None, handle: Any = None) -> Any:
    """max(x, 0)."""
    return _value("relu", input, out, handle)


def relu_backward(grad_output: Any, output: Any, *, out: Any = None, handle: Any = None) -> Any:
    """The gradient of `relu`, from its output."""
    return _slope("relu", grad_output, output, out, handle)


def relu6(input: Any, *, out: Any = None, handle: Any = None) -> Any:
    """min(max(x, 0), 6)."""
    return _value("relu6", input, out, handle)


def relu6_backward(grad_output: Any, input: Any, *, out: Any = None, handle: Any = None) -> Any:
    """The gradient of `relu6`, from its input. At 6 itself the slope is 1."""
    return _slope("relu6", grad_output, input, out, handle)


def clipped_relu(input: Any, ceiling: float, *, out: Any = None, handle: Any = None) -> Any:
    """min(max(x, 0), ceiling)."""
    return _value("clipped_relu", input, out, handle, ceiling)


def clipped_relu_backward(
    grad_output: Any, input: Any, ceiling: float, *, out: Any = None, handle: Any = None
) -> Any:
    """The gradient of `clipped_relu`, from its input. At the ceiling itself the slope is 1."""
    return _slope("clipped_relu", grad_output, input, out, handle, ceiling)


def elu(input: Any, alpha: float = 1.0, *, out: Any = None, handle: Any = None) -> Any:
    """x if x > 0, else alpha * (exp(x) - 1)."""
    return _value("elu", input, out, handle, alpha)


def elu_backward(
    grad_output: Any, output: Any, alpha: float = 1.0, *, out: Any = None, handle: Any = None
) -> Any:
    """The gradient of `elu`, from its output."""
    return _slope("elu", grad_output, output, out, handle, alpha)


def sigmoid(input: Any, *, out: Any = None, handle: Any = None) -> Any:
    """1 / (1 + exp(-x))."""
    return _value("sigmoid", input, out, handle)


def sigmoid_backward(grad_output: Any, output: Any, *, out: Any = None, handle: Any = None) -> Any:
    """The gradient of `sigmoid`, from its output."""
    return _slope("sigmoid", grad_output, output, out, handle)


def tanh(input: Any, *, out: Any = None, handle: Any = None) -> Any:
    """tanh(x)."""
    return _value("tanh", input, out, handle)


def tanh_backward(grad_output: Any, output: Any, *, out: Any = None, handle: Any = None) -> Any:
    """The gradient of `tanh`, from its output."""
    return _slope("tanh", grad_output, output, out, handle)


def silu(input: Any, *, out: Any = None, handle: Any = None) -> Any:
    """x * sigmoid(x)."""
    return _value("silu", input, out, handle)


def silu_backward(grad_output: Any, input: Any, *, out: Any = None, handle: Any = None) -> Any:
    """The gradient of `silu`, from its input."""
    return _slope("silu", grad_output, input, out, handle)

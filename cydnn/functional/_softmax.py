"""Softmax and its logarithm over any axis, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from cydnn.functional._batches import Run, in_batches
from cydnn.functional._layouts import tensor
from cydnn.functional._operation import Operation, Recipe
from cydnn.runtime.arguments import as_axis, dense_like
from cydnn.runtime.layouts import Layout
from cydnn.typing import Array, Out

if TYPE_CHECKING:
    from cydnn.descriptors.handle import Handle
    from cydnn.descriptors.tensor import TensorDescriptor


def _around(layout: Layout, dim: int) -> tuple[Layout, int, Callable[[int], TensorDescriptor]]:
    """The dense layout, the count of what lies outside the axis, and the descriptor of so many.

    The descriptor has (what lies outside the axis, the axis, what lies inside), in memory order.
    """
    layout = dense_like(layout)
    given, order = layout.shape or (1,), layout.order or (0,)
    sizes, at = [given[axis] for axis in order], order.index(as_axis(dim, "dim", given))

    def descriptor(outside: int) -> TensorDescriptor:
        shape: tuple[int, ...] = outside, sizes[at], math.prod(sizes[at + 1 :]), 1
        if shape == layout.shape and not layout.is_packed("NCHW"):
            shape = shape[:3]  # an array of the descriptor's own shape would have to have its strides
        return tensor(shape, layout.dtype)

    return layout, math.prod(sizes[:at]), descriptor


def _forward(x: Layout, dim: int, algo: Literal["accurate", "log"]) -> Recipe:
    x, outside, descriptor = _around(x, dim)

    def run_for(count: int) -> Run:
        desc = descriptor(count)
        return lambda handle, x, y: handle.softmax(desc, x, desc, y, algo=algo)

    return Recipe(in_batches(run_for, outside, {"x": x, "y": x}), [x], [x], in_place=[0])


def _backward(y: Layout, dy: Layout, dim: int, algo: Literal["accurate", "log"]) -> Recipe:
    y, outside, descriptor = _around(y, dim)

    def run_for(count: int) -> Run:
        desc = descriptor(count)
        return lambda handle, y, dy, dx: handle.softmax_backward(desc, y, desc, dy, desc, dx, algo=algo)

    return Recipe(in_batches(run_for, outside, {"y": y, "dy": y, "dx": y}), [y, y], [y], in_place=[1])


_SOFTMAX = Operation("softmax", _forward, "input")
_LOG = Operation("log_softmax", _forward, "input")
_SOFTMAX_BACKWARD = Operation("softmax_backward", _backward, "output grad_output")
_LOG_BACKWARD = Operation("log_softmax_backward", _backward, "output grad_output")


def softmax(input: Array, dim: int, *, out: Out | None = None, handle: Handle | None = None) -> Out:
    """exp(x) / sum(exp(x)) along the axis `dim`. Large values do not overflow.

    Parameters
    ----------
    dim
        The one axis that the sum runs along. A negative one counts from the last.
    """
    return _SOFTMAX(handle, out, (input,), (dim, "accurate"))[0]


def log_softmax(input: Array, dim: int, *, out: Out | None = None, handle: Handle | None = None) -> Out:
    """x - log(sum(exp(x))) along the axis `dim`.

    Parameters
    ----------
    dim
        The one axis that the sum runs along. A negative one counts from the last.
    """
    return _LOG(handle, out, (input,), (dim, "log"))[0]


def softmax_backward(
    grad_output: Array, output: Array, dim: int, *, out: Out | None = None, handle: Handle | None = None
) -> Out:
    """The gradient of `softmax`, from its output.

    Parameters
    ----------
    dim
        The axis of the forward pass.
    """
    return _SOFTMAX_BACKWARD(handle, out, (output, grad_output), (dim, "accurate"))[0]


def log_softmax_backward(
    grad_output: Array, output: Array, dim: int, *, out: Out | None = None, handle: Handle | None = None
) -> Out:
    """The gradient of `log_softmax`, from its output.

    Parameters
    ----------
    dim
        The axis of the forward pass.
    """
    return _LOG_BACKWARD(handle, out, (output, grad_output), (dim, "log"))[0]

"""The functions' passes with no copies and no results, for `cydnn.torch`, which makes those itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cydnn.functional import _attention, _convolution, _sample_norms
from cydnn.functional._layouts import Images
from cydnn.functional._operation import Slot, check_float
from cydnn.runtime.layouts import Ints, Layout
from cydnn.tuning.problems import Problem
from cydnn.typing import Format

__all__ = ["Pass", "Slot", "attention_pass", "check_float", "convolution_pass", "norm_pass"]


class Pass(NamedTuple):
    """A problem, and the layouts in which a caller holds its operands."""

    problem: Problem
    inputs: Sequence[Layout]
    results: Sequence[Layout]


def convolution_pass(
    direction: str,
    x: Layout,
    w: Ints,
    format: Format,
    settings: tuple[Any, ...],
    bias: bool = False,
    residual: bool = False,
    activation: str | None = None,
) -> Pass:
    """One direction of the convolution of a batch x, whose strides do not count, by a weight w.

    `settings` are the stride, an even padding, the dilation, the groups and the math type.
    """
    images = Images(x.dtype, format, len(w) - 2, batched=True)
    shape = images.shape("input", x.shape)
    g = _convolution._Geometry(images, shape, w, _convolution._Settings(*settings), direction)
    if direction == "backward_data":
        return Pass(g.problem, [g.w, g.y], [g.x])
    if direction == "backward_filter":
        return Pass(g.problem, [g.x, g.y], [g.w])
    forward = _convolution._Convolving("conv", g, bias, residual, activation)  # type: ignore[arg-type]
    added = [layout for layout, is_given in ((forward.bias, bias), (g.y, residual)) if is_given]
    return Pass(forward.problem, [g.x, g.w, *added], [g.y])


def norm_pass(
    norm: str, direction: str, x: Layout, parameters: Sequence[Layout], shape: Ints, eps: float | None
) -> Pass:
    """A layer or RMS norm with its statistics. `parameters` are its weight and then any bias."""
    weight = parameters[0] if parameters else None
    call = _sample_norms._Call(norm, x, weight, _sample_norms._Settings(shape, eps))
    dense = [call.parameter] * len(parameters)
    if direction == "forward":
        problem = call.problem(direction, weight is not None, len(parameters) > 1, True)
        return Pass(problem, [call.x, *dense], [call.x, *call.statistics])
    has_bias = weight is not None and norm != "rms"
    problem = call.problem(direction, weight is not None, has_bias, True)
    gradients = [call.parameter] * (len(dense) + has_bias)
    return Pass(problem, [call.x, call.x, *dense, *call.statistics], [call.x, *gradients])


def attention_pass(layouts: dict[str, Layout], settings: tuple[Any, ...], **more: object) -> Pass:
    """Attention on arrays of rank 4 with any strides, under the names that its problem gives them.

    `settings` are the dropout, whether it is causal, and the scale. `more` go to the problem's `of`.
    """
    dropout, causal, scale = settings
    given = [layouts.get(name) for name in ("q", "k", "v", "bias")]
    call = _attention._Call(given, dropout, causal, scale, gqa=True)
    for name, layout in layouts.items():
        call.take(name, layout)
    problem = call.routine("scaled_dot_product_attention", more).problem
    operands = [(layouts.get(each.name, each.layout), each.written) for each in problem._operands]
    inputs = [layout for layout, written in operands if not written]
    return Pass(problem, inputs, [layout for layout, written in operands if written])

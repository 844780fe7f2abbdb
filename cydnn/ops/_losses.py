"""Losses under PyTorch's names, each with its gradient by the input.

`reduction` is "mean", "sum" or "none". A gradient's `grad_output` may be a number, such as 1.0.
An elementwise loss broadcasts its arrays, and its gradient has their common shape.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cydnn._kernels.arrays import begin, check_kind, check_shape, like, sums_type
from cydnn._kernels.formula import Formula, not_negative
from cydnn._kernels.parts import Part
from cydnn._kernels.symbols import REAL, WHOLE, Symbol, count, kind_of, shifted, wide, within
from cydnn.ops._activations import sigmoid, softplus
from cydnn.ops._elementwise import abs, clip, exp, log, where
from cydnn.ops._reductions import max, mean, sum
from cydnn.runtime.arguments import is_number
from cydnn.runtime.errors import ArgumentError, named
from cydnn.runtime.layouts import as_int

_loss = partial(Formula, follows=0)


def _gradient(function: Callable[..., Any]) -> Formula:
    """The formula of a gradient whose first parameter is `grad_output`, and whose last `reduction`."""
    formula = Formula(function, follows=1)

    def check(args: tuple[Any, ...]) -> None:
        dy, reduction = args[0], args[-1]
        is_reduced = isinstance(reduction, str) and reduction in ("mean", "sum")
        if is_reduced and not (isinstance(dy, (float, Symbol)) or is_number(dy)):
            with named(formula._name):
                check_shape(f"grad_output of a {reduction}", Part.of(dy, "grad_output"), ())

    formula._check = check
    return formula


def _check(reduction: Any) -> None:
    if not isinstance(reduction, str) or reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")


def _total(losses: Any, weight: Any, reduction: str) -> Any:
    _check(reduction)
    losses = losses if weight is None else weight * losses
    return losses if reduction == "none" else sum(losses) if reduction == "sum" else mean(losses)


def _share(slopes: Any, grad_output: Any, weight: Any, reduction: str) -> Any:
    _check(reduction)
    factor = grad_output / count() if reduction == "mean" else grad_output
    return slopes * (factor if weight is None else weight * factor)


def _side(d: Any) -> Any:
    """The sign, which as in PyTorch is 0 for NaN."""
    return where(d > 0, 1.0, where(d < 0, -1.0, 0.0))


@_loss
def mse_loss(input: Any, target: Any, weight: Any = None, reduction: str = "mean") -> Any:
    """weight * (input - target) ** 2. The mean is over the number of elements."""
    return _total((input - target) ** 2, weight, reduction)


@_gradient
def mse_loss_backward(
    grad_output: Any, input: Any, target: Any, weight: Any = None, reduction: str = "mean"
) -> Any:
    """The gradient of `mse_loss`."""
    return _share(2 * (input - target), grad_output, weight, reduction)


@_loss
def l1_loss(input: Any, target: Any, weight: Any = None, reduction: str = "mean") -> Any:
    """weight * |input - target|. The mean is over the number of elements."""
    return _total(abs(input - target), weight, reduction)


@_gradient
def l1_loss_backward(
    grad_output: Any, input: Any, target: Any, weight: Any = None, reduction: str = "mean"
) -> Any:
    """The gradient of `l1_loss`."""
    return _share(_side(input - target), grad_output, weight, reduction)


@not_negative("beta")
@_loss
def smooth_l1_loss(input: Any, target: Any, beta: Any = 1.0, reduction: str = "mean") -> Any:
    """With d = |input - target|: d ** 2 / (2 * beta) if d < beta, else d - beta / 2."""
    d = abs(input - target)
    return _total(where(d < beta, d * d / (2 * beta), d - beta / 2), None, reduction)


@not_negative("beta")
@_gradient
def smooth_l1_loss_backward(
    grad_output: Any, input: Any, target: Any, beta: Any = 1.0, reduction: str = "mean"
) -> Any:
    """The gradient of `smooth_l1_loss`."""
    d = input - target
    return _share(where(beta > 0, clip(d / beta, -1, 1), _side(d)), grad_output, None, reduction)


@_loss
def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, reduction: str = "mean"
) -> Any:
    """-weight * (target * log(p) + (1 - target) * log(1 - p)), where p = sigmoid(input)."""
    return _total((1 - target) * input + softplus(-input), weight, reduction)


@_gradient
def binary_cross_entropy_with_logits_backward(
    grad_output: Any, input: Any, target: Any, weight: Any = None, reduction: str = "mean"
) -> Any:
    """The gradient of `binary_cross_entropy_with_logits`."""
    return _share(sigmoid(input) - target, grad_output, weight, reduction)


def _classes_last(part: Part) -> Part:
    return part.view(np.moveaxis, 1, -1) if len(part.shape) > 2 else part


def _by_row(values: Any) -> Any:
    """A value for each row, as an operand of a formula that reduces the classes."""
    return values[..., None].per_row() if isinstance(values, Part) else values


class _Classes:
    """The checked operands of a loss over classes. `x` has its classes last.

    Either `probabilities` is laid out like it, or `labels` has the arguments of `_counted`.
    """

    def __init__(
        self, name: str, handle: Any, input: Any, target: Any, weight: Any, ignored: Any
    ) -> None:
        self.handle, self.input, target, self.weight = begin(
            name, handle, input=input, target=target, weight_=weight
        )
        check_kind("input", self.input, REAL)
        if not self.input.shape:
            raise ArgumentError("input must be (N, C, ...) or (C,), and has no axes")
        self.x, self.probabilities = _classes_last(self.input), None
        self.rows, self.size = self.x.shape[:-1], self.x.shape[-1]
        if self.weight is not None:
            check_shape("weight", self.weight, (self.size,))
        if name.startswith("cross_entropy") and kind_of(target.dtype) == REAL:
            check_shape("a target of probabilities", target, self.input.shape)
            self.probabilities = _classes_last(target)
            return
        check_kind("target", target, WHOLE)
        check_shape("target", target, self.rows)
        weights = (self.weight.table((), ()), *self.weight.layout.strides) if self.weight else (None, 0)
        self.labels: Any = target, self.size, as_int(ignored, "ignore_index"), *weights


def _counted(label: Any, size: Any, ignored: Any, weights: Any, step: Any) -> tuple[Any, Any]:
    """Whether a label counts, and its weight."""
    valid = within(label, 0, size, label != ignored)
    return valid, (valid if weights is None else shifted(weights, label * step, valid)) * 1.0


def _softmax_loss(x: Any, score: Any) -> Any:
    top = max(x)
    return (top - score) + log(sum(exp(x - top)))


def _label_losses(
    x: Any, scores: Any, stride: Any, label: Any, size: Any, ignored: Any, weights: Any, step: Any
) -> Any:
    """Each row's loss and weight. With no x, the scores are logarithms of a softmax already."""
    valid, weight = _counted(label, size, ignored, weights, step)
    score = shifted(scores, label * stride, valid)
    loss = -score if x is None else _softmax_loss(x, score)
    return wide(where(valid, weight * loss, 0)), wide(weight)


def _label_factors(
    dy: Any, averages: bool, label: Any, size: Any, ignored: Any, weights: Any, step: Any
) -> Any:
    """The gradient by each row's loss before its weight."""
    valid, weight = _counted(label, size, ignored, weights, step)
    return where(valid, dy * weight / (sum(weight) if averages else 1), 0)


# A formula for each function, since its name is what reports a label that is out of range.
_CROSS_ENTROPY, _NLL = (Formula(_label_losses, name=name) for name in ("cross_entropy", "nll_loss"))
_FACTORS = {n: Formula(_label_factors, name=n) for n in ("cross_entropy_backward", "nll_loss_backward")}


@Formula
def _probability_losses(x: Any, target: Any, weight: Any) -> Any:
    return wide(sum((target if weight is None else weight * target) * _softmax_loss(x, x)))


@Formula
def _over_rows(losses: Any, weights: Any, reduction: str) -> Any:
    if reduction == "mean" and weights is not None:
        return sum(losses) / sum(weights)
    return _total(losses, None, reduction)


def _class_loss(name: str, reduction: str, out: Any, *operands: Any) -> Any:
    with named(name):
        _check(reduction)
        c = _Classes(name, *operands)
        x, handle = c.x, c.handle
        if out is not None:
            check_shape("out", Part.of(out, "out"), c.rows if reduction == "none" else ())
        scores = x.table(c.rows, x.layout.strides[:-1]), x.layout.strides[-1]
        if c.probabilities:
            rows = _probability_losses(x, c.probabilities, c.weight, axis=-1, handle=handle), None
        elif name == "nll_loss":
            rows = _NLL(None, *scores, *c.labels, handle=handle)
        else:
            rows = _CROSS_ENTROPY(x, *map(_by_row, scores + c.labels), axis=-1, handle=handle)
        dtype = x.dtype if out is None else None
        return _over_rows(*rows, reduction, out=out, dtype=dtype, handle=handle)


@Formula
def _softmax_slopes(x: Any, factor: Any, label: Any, column: Any) -> Any:
    powers = exp(x - max(x))
    return powers * (factor / sum(powers)) - where(column == label, factor, 0)


@Formula
def _likelihood_slopes(factor: Any, label: Any, column: Any) -> Any:
    return where(column == label, -factor, 0)


@Formula
def _probability_slopes(x: Any, target: Any, weight: Any, dy: Any, rows: Any) -> Any:
    powers, target = exp(x - max(x)), target if weight is None else weight * target
    return (powers * (sum(target) / sum(powers)) - target) * (dy / rows)


def _class_gradient(name: str, dy: Any, reduction: str, out: Any, *operands: Any) -> Any:
    with named(name):
        _check(reduction)
        c = _Classes(name, *operands)
        x, handle, averages = c.x, c.handle, reduction == "mean"
        if not isinstance(dy, numbers.Real) and (dy := Part.of(dy, "grad_output")).shape:
            check_shape("grad_output", dy, c.rows if reduction == "none" else ())
        dx = like(handle, c.input) if out is None else Part.of(out, "out")
        check_shape("out", dx, c.input.shape)
        to = {"out": _classes_last(dx), "handle": handle}
        if c.probabilities:
            rows = math.prod(c.rows) if averages else 1
            return _probability_slopes(x, c.probabilities, c.weight, _by_row(dy), rows, axis=-1, **to)
        factors = _FACTORS[name](dy, averages, *c.labels, dtype=sums_type(x.dtype), handle=handle)
        factor, label, column = Part.of(factors, ""), c.labels[0], Part.positions((c.size,))
        if name == "nll_loss_backward":
            return _likelihood_slopes(factor[..., None], label[..., None], column, **to)
        return _softmax_slopes(x, _by_row(factor), _by_row(label), column, axis=-1, **to)


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    out: Any = None,
    handle: Any = None,
) -> Any:
    """-log(softmax(input)[target]) over the classes of (N, C, ...) or (C,), times their `weight`.

    `target` has a label for each row, and the mean is over the weights of those that are not
    `ignore_index`. Or it has probabilities in the input's shape, and the mean is over the rows.
    """
    return _class_loss("cross_entropy", reduction, out, handle, input, target, weight, ignore_index)


def cross_entropy_backward(
    grad_output: Any,
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    out: Any = None,
    handle: Any = None,
) -> Any:
    """The gradient of `cross_entropy`."""
    operands = handle, input, target, weight, ignore_index
    return _class_gradient("cross_entropy_backward", grad_output, reduction, out, *operands)


def nll_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    out: Any = None,
    handle: Any = None,
) -> Any:
    """`cross_entropy` of labels, for an input that is already the logarithm of a softmax."""
    return _class_loss("nll_loss", reduction, out, handle, input, target, weight, ignore_index)


def nll_loss_backward(
    grad_output: Any,
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    out: Any = None,
    handle: Any = None,
) -> Any:
    """The gradient of `nll_loss`."""
    operands = handle, input, target, weight, ignore_index
    return _class_gradient("nll_loss_backward", grad_output, reduction, out, *operands)

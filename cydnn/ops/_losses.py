"""Losses under PyTorch's names, each with its gradient by the input.

`reduction` is "mean", "sum" or "none". A gradient's `grad_output` may be a number, such as 1.0.
An elementwise loss broadcasts its arrays, and its gradient has their common shape.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from cydnn._kernels.arrays import begin, check_kind, check_shape, sums_type, target_like
from cydnn._kernels.formula import Formula, follows_first, not_negative
from cydnn._kernels.parts import Part
from cydnn._kernels.symbols import REAL, WHOLE, Symbol, count, kind_of, shifted, wide, within
from cydnn.ops._activations import sigmoid, softplus
from cydnn.ops._elementwise import abs, clip, exp, log, where
from cydnn.ops._reductions import max, mean, sum
from cydnn.runtime.arguments import check_choice, is_number
from cydnn.runtime.errors import ArgumentError, named
from cydnn.runtime.layouts import as_int
from cydnn.typing import Array, Out, Reduction

if TYPE_CHECKING:
    from cydnn._kernels.parts import Operand
    from cydnn._kernels.symbols import Value
    from cydnn.descriptors.handle import Handle


def _gradient(function: Callable[..., Symbol]) -> Formula[Symbol]:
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


_check = partial(check_choice, name="reduction", words=("mean", "sum", "none"))


def _total(losses: Symbol, weight: Symbol | None, reduction: str) -> Symbol:
    _check(reduction)
    losses = losses if weight is None else weight * losses
    return losses if reduction == "none" else sum(losses) if reduction == "sum" else mean(losses)


def _share(slopes: Symbol, grad_output: Symbol, weight: Symbol | None, reduction: str) -> Symbol:
    _check(reduction)
    factor = grad_output / count() if reduction == "mean" else grad_output
    return slopes * (factor if weight is None else weight * factor)


def _side(d: Symbol) -> Symbol:
    """The sign, which as in PyTorch is 0 for NaN."""
    return where(d > 0, 1.0, where(d < 0, -1.0, 0.0))


@follows_first
def mse_loss(
    input: Symbol, target: Symbol, weight: Symbol | None = None, reduction: Reduction = "mean"
) -> Symbol:
    """weight * (input - target) ** 2. The mean is over the number of elements.

    Parameters
    ----------
    target
        The wanted values, which broadcast with `input`.
    weight
        A factor for each term, which broadcasts too. By default it is 1.
    """
    return _total((input - target) ** 2, weight, reduction)


@_gradient
def mse_loss_backward(
    grad_output: Symbol,
    input: Symbol,
    target: Symbol,
    weight: Symbol | None = None,
    reduction: Reduction = "mean",
) -> Symbol:
    """The gradient of `mse_loss`.

    Parameters
    ----------
    input, target, weight
        These are as in the forward pass.
    """
    return _share(2 * (input - target), grad_output, weight, reduction)


@follows_first
def l1_loss(
    input: Symbol, target: Symbol, weight: Symbol | None = None, reduction: Reduction = "mean"
) -> Symbol:
    """weight * abs(input - target). The mean is over the number of elements.

    Parameters
    ----------
    target
        The wanted values, which broadcast with `input`.
    weight
        A factor for each term, which broadcasts too. By default it is 1.
    """
    return _total(abs(input - target), weight, reduction)


@_gradient
def l1_loss_backward(
    grad_output: Symbol,
    input: Symbol,
    target: Symbol,
    weight: Symbol | None = None,
    reduction: Reduction = "mean",
) -> Symbol:
    """The gradient of `l1_loss`.

    Parameters
    ----------
    input, target, weight
        These are as in the forward pass.
    """
    return _share(_side(input - target), grad_output, weight, reduction)


@not_negative("beta")
@follows_first
def smooth_l1_loss(
    input: Symbol, target: Symbol, beta: Value = 1.0, reduction: Reduction = "mean"
) -> Symbol:
    """With d = abs(input - target): d ** 2 / (2 * beta) if d < beta, else d - beta / 2.

    Parameters
    ----------
    target
        The wanted values, which broadcast with `input`.
    beta
        The distance at which the loss turns from quadratic to linear. With 0 it is `l1_loss`.
    """
    d = abs(input - target)
    return _total(where(d < beta, d * d / (2 * beta), d - beta / 2), None, reduction)


@not_negative("beta")
@_gradient
def smooth_l1_loss_backward(
    grad_output: Symbol, input: Symbol, target: Symbol, beta: Value = 1.0, reduction: Reduction = "mean"
) -> Symbol:
    """The gradient of `smooth_l1_loss`.

    Parameters
    ----------
    input, target, beta
        These are as in the forward pass.
    """
    d = input - target
    return _share(where(beta > 0, clip(d / beta, -1, 1), _side(d)), grad_output, None, reduction)


@follows_first
def binary_cross_entropy_with_logits(
    input: Symbol, target: Symbol, weight: Symbol | None = None, reduction: Reduction = "mean"
) -> Symbol:
    """-weight * (target * log(p) + (1 - target) * log(1 - p)), where p = sigmoid(input).

    Parameters
    ----------
    input
        The scores before the sigmoid.
    target
        The wanted probabilities, from 0 to 1, which broadcast with `input`.
    weight
        A factor for each term, which broadcasts too. By default it is 1.
    """
    return _total((1 - target) * input + softplus(-input), weight, reduction)


@_gradient
def binary_cross_entropy_with_logits_backward(
    grad_output: Symbol,
    input: Symbol,
    target: Symbol,
    weight: Symbol | None = None,
    reduction: Reduction = "mean",
) -> Symbol:
    """The gradient of `binary_cross_entropy_with_logits`.

    Parameters
    ----------
    input, target, weight
        These are as in the forward pass.
    """
    return _share(sigmoid(input) - target, grad_output, weight, reduction)


def _classes_last(part: Part[Out]) -> Part[Out]:
    return part.view(np.moveaxis, 1, -1) if len(part.shape) > 2 else part


def _by_row(values: Operand | None) -> Operand | None:
    """A value for each row, as an operand of a formula that reduces the classes."""
    return values[..., None].per_row() if isinstance(values, Part) else values


class _Classes:
    """The checked operands of a loss over classes. `x` has its classes last.

    Either `probabilities` is laid out like it, or `labels` has the arguments of `_counted`.
    """

    def __init__(
        self,
        name: str,
        handle: Handle | None,
        input: Array,
        given: Array,
        weight: Array | None,
        ignored: int,
    ) -> None:
        found = begin(name, handle, input=input, target=given, weight_=weight)
        self.handle, self.input, target, self.weight = found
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


def _counted(
    label: Symbol, size: Symbol, ignored: Symbol, weights: Symbol | None, step: Symbol
) -> tuple[Symbol, Symbol]:
    """Whether a label counts, and its weight."""
    valid = within(label, 0, size, label != ignored)
    return valid, (valid if weights is None else shifted(weights, label * step, valid)) * 1.0


def _softmax_loss(x: Symbol, score: Symbol) -> Symbol:
    top = max(x)
    return (top - score) + log(sum(exp(x - top)))


def _label_losses(
    x: Symbol | None,
    scores: Symbol,
    stride: Symbol,
    label: Symbol,
    size: Symbol,
    ignored: Symbol,
    weights: Symbol | None,
    step: Symbol,
) -> tuple[Symbol, Symbol]:
    """Each row's loss and weight. With no x, the scores are logarithms of a softmax already."""
    valid, weight = _counted(label, size, ignored, weights, step)
    score = shifted(scores, label * stride, valid)
    loss = -score if x is None else _softmax_loss(x, score)
    return wide(where(valid, weight * loss, 0)), wide(weight)


def _label_factors(
    dy: Symbol,
    averages: bool,
    label: Symbol,
    size: Symbol,
    ignored: Symbol,
    weights: Symbol | None,
    step: Symbol,
) -> Symbol:
    """The gradient by each row's loss before its weight."""
    valid, weight = _counted(label, size, ignored, weights, step)
    return where(valid, dy * weight / (sum(weight) if averages else 1), 0)


# A formula for each function, since its name is what reports a label that is out of range.
_CROSS_ENTROPY, _NLL = (Formula(_label_losses, name=name) for name in ("cross_entropy", "nll_loss"))
_FACTORS = {n: Formula(_label_factors, name=n) for n in ("cross_entropy_backward", "nll_loss_backward")}


@Formula
def _probability_losses(x: Symbol, target: Symbol, weight: Symbol | None) -> Symbol:
    return wide(sum((target if weight is None else weight * target) * _softmax_loss(x, x)))


@Formula
def _over_rows(losses: Symbol, weights: Symbol | None, reduction: str) -> Symbol:
    if reduction == "mean" and weights is not None:
        return sum(losses) / sum(weights)
    return _total(losses, None, reduction)


def _class_loss(
    name: str,
    input: Array,
    target: Array,
    weight: Array | None,
    ignore_index: int,
    reduction: str,
    out: Out | None,
    handle: Handle | None,
) -> Out:
    with named(name):
        _check(reduction)
        c = _Classes(name, handle, input, target, weight, ignore_index)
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
def _softmax_slopes(x: Symbol, factor: Symbol, label: Symbol, column: Symbol) -> Symbol:
    powers = exp(x - max(x))
    return powers * (factor / sum(powers)) - where(column == label, factor, 0)


@Formula
def _likelihood_slopes(factor: Symbol, label: Symbol, column: Symbol) -> Symbol:
    return where(column == label, -factor, 0)


@Formula
def _probability_slopes(
    x: Symbol, target: Symbol, weight: Symbol | None, dy: Symbol, rows: Symbol
) -> Symbol:
    powers, target = exp(x - max(x)), target if weight is None else weight * target
    return (powers * (sum(target) / sum(powers)) - target) * (dy / rows)


def _class_gradient(
    name: str,
    dy: Operand,
    input: Array,
    target: Array,
    weight: Array | None,
    ignore_index: int,
    reduction: str,
    out: Out | None,
    handle: Handle | None,
) -> Out:
    with named(name):
        _check(reduction)
        c = _Classes(name, handle, input, target, weight, ignore_index)
        x, handle, averages = c.x, c.handle, reduction == "mean"
        if not isinstance(dy, numbers.Real) and (dy := Part.of(dy, "grad_output")).shape:
            check_shape("grad_output", dy, c.rows if reduction == "none" else ())
        dx = target_like(handle, out, c.input)
        to = _classes_last(dx)
        if c.probabilities:
            rows = math.prod(c.rows) if averages else 1
            given = x, c.probabilities, c.weight, _by_row(dy), rows
            return _probability_slopes(*given, axis=-1, out=to, handle=handle)
        factors = _FACTORS[name](dy, averages, *c.labels, dtype=sums_type(x.dtype), handle=handle)
        factor, label, column = Part.of(factors, ""), c.labels[0], Part.positions((c.size,))
        if name == "nll_loss_backward":
            return _likelihood_slopes(
                factor[..., None], label[..., None], column, out=to, handle=handle
            )
        return _softmax_slopes(
            x, _by_row(factor), _by_row(label), column, axis=-1, out=to, handle=handle
        )


def cross_entropy(
    input: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """-log(softmax(input)[target]) over the classes, times their `weight`.

    Parameters
    ----------
    input
        The scores before the softmax, as (N, C, ...) or (C,).
    target
        An int label for each row, in the shape of `input` without C. The mean is then over the weights
        of the labels that count. Or it has probabilities in the shape of `input`, and the mean is over
        the rows.
    weight
        A factor for each class, as (C,). By default all are 1.
    ignore_index
        A label that adds nothing to the loss or to its gradient.
    """
    return _class_loss("cross_entropy", input, target, weight, ignore_index, reduction, out, handle)


def cross_entropy_backward(
    grad_output: Array | float,
    input: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The gradient of `cross_entropy`.

    Parameters
    ----------
    input, target, weight, ignore_index
        These are as in the forward pass.
    """
    operands = grad_output, input, target, weight, ignore_index
    return _class_gradient("cross_entropy_backward", *operands, reduction, out, handle)


def nll_loss(
    input: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """`cross_entropy` of labels, for an input that is already the logarithm of a softmax.

    Parameters
    ----------
    input
        The logarithms of the probabilities, as (N, C, ...) or (C,).
    target
        An int label for each row, in the shape of `input` without C.
    weight
        A factor for each class, as (C,). By default all are 1.
    ignore_index
        A label that adds nothing to the loss or to its gradient.
    """
    return _class_loss("nll_loss", input, target, weight, ignore_index, reduction, out, handle)


def nll_loss_backward(
    grad_output: Array | float,
    input: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The gradient of `nll_loss`.

    Parameters
    ----------
    input, target, weight, ignore_index
        These are as in the forward pass.
    """
    operands = grad_output, input, target, weight, ignore_index
    return _class_gradient("nll_loss_backward", *operands, reduction, out, handle)

"""The multibox loss and its gradient."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from cydnn import ops
from cydnn._kernels.arrays import begin, check_kind, check_shape, new, target, target_like
from cydnn._kernels.formula import share_memory
from cydnn._kernels.parts import Part
from cydnn._kernels.symbols import REAL, WHOLE, within
from cydnn.detection._boxes import LEFT_OUT, NO_OBJECT, real_for
from cydnn.runtime import faults
from cydnn.runtime.arguments import as_real, check_choice
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, named
from cydnn.runtime.layouts import as_int
from cydnn.typing import Array, Out, Reduction

if TYPE_CHECKING:
    from cydnn._kernels.symbols import Symbol, Value
    from cydnn.descriptors.handle import Handle
    from cydnn.runtime.arrays import DeviceArray

Named: TypeAlias = dict[str, object]
_CHOICES = {
    "class_loss": ("softmax", "logistic"),
    "box_loss": ("smooth_l1", "l2"),
    "reduction": ("mean", "sum", "none"),
}
_BAD_LABEL = (
    "the label {index} is not an object's among {size} classes; its prior was left out. A label is a "
    "class other than the background, -1 for no object, or -2 to leave a prior out"
)


def _checked(label: Symbol, classes: Symbol, background: Symbol) -> Symbol:
    # The range is empty for the background's own number, which no object may have.
    low = ops.where((label == background) & (label >= 0), classes, LEFT_OUT)
    return ops.where(within(label, low, classes), label, LEFT_OUT)


_CHECKED = {
    name: ops.Formula(_checked, name=faults.worded(name, _BAD_LABEL))
    for name in ("multibox_loss", "multibox_loss_backward")
}


def _by_prior(values: Part) -> Part:
    """As an operand of a formula that gives one value for each prior. No other may take it."""
    return values[..., None].per_row()


class _Operands:
    """The checked arguments. `classes` and `boxes` are the last ones of the formulas for either."""

    def __init__(
        self,
        name: str,
        handle: Handle | None,
        arrays: Named,
        background: int | None,
        weight: float,
        **choices: str,
    ) -> None:
        for option, choice in choices.items():
            check_choice(choice, option, _CHOICES[option])
        self.handle, offsets, scores, targets, labels, *_ = begin(name, handle, **arrays)
        check_kind("labels", labels, WHOLE)
        for what, part in ("offsets", offsets), ("scores", scores), ("targets", targets):
            check_kind(what, part, REAL)
        if not scores.shape or scores.shape[:-1] != labels.shape or not scores.shape[-1]:
            raise ArgumentError(
                f"scores must have the labels' shape {labels.shape} and then an axis of one or more "
                f"classes, not {scores.shape}"
            )
        check_shape("offsets", offsets, (*labels.shape, 4))
        check_shape("targets", targets, offsets.shape)
        count = scores.shape[-1]
        if background is None and choices["class_loss"] == "logistic":
            background = NO_OBJECT
        elif background is None or not 0 <= as_int(background, "background") < count:
            raise ArgumentError(
                f"background must be one of the {count} classes, or None for a logistic loss, "
                f"not {background}"
            )
        weight, background = as_real(weight, "box_weight", 0), int(background)
        self.real = real_for(offsets, scores, targets)
        self.labels = new(self.handle, np.int64, labels.shape)
        _CHECKED[name](labels, count, background, out=self.labels, handle=self.handle)
        column = Part.positions((count,))
        self.classes = scores, column, background, choices["class_loss"]
        self.boxes = offsets, targets, weight, choices["box_loss"]


def _is_wanted(label: Symbol, column: Symbol, background: Symbol) -> Symbol:
    return column == ops.where(label == NO_OBJECT, background, label)


@ops.Formula
def _class_losses(label: Symbol, x: Symbol, column: Symbol, background: Symbol, kind: str) -> Symbol:
    wanted = _is_wanted(label, column, background)
    if kind == "logistic":
        loss = ops.sum(ops.softplus(ops.where(wanted, -x, x)))
    else:
        top = ops.max(x)
        loss = top - ops.sum(ops.where(wanted, x, 0)) + ops.log(ops.sum(ops.exp(x - top)))
    return ops.where(label == LEFT_OUT, 0, loss)


@ops.Formula
def _with_box_losses(
    losses: Symbol, label: Symbol, x: Symbol, goal: Symbol, weight: Symbol, kind: str
) -> Symbol:
    each = (x - goal) ** 2 / 2 if kind == "l2" else ops.smooth_l1_loss(x, goal, 1.0, "none")
    return losses + ops.where((label >= 0) & (weight > 0), weight * ops.sum(each), 0)


def _divisor(label: Symbol, reduction: str) -> Value:
    return ops.maximum(ops.sum(label >= 0), 1) if reduction == "mean" else 1


@ops.Formula
def _total(losses: Symbol, label: Symbol, reduction: str) -> Symbol:
    return ops.sum(losses) / _divisor(label, reduction)


def multibox_loss(
    offsets: Array,
    scores: Array,
    targets: Array,
    labels: Array,
    *,
    background: int | None = 0,
    class_loss: Literal["softmax", "logistic"] = "softmax",
    box_loss: Literal["smooth_l1", "l2"] = "smooth_l1",
    box_weight: float = 1.0,
    reduction: Reduction = "mean",
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The loss of a detector's predictions for its priors.

    A prior's loss is the cross-entropy of its scores against its label, or against `background` for -1.
    If it is matched, the loss of offsets - targets is added. With the label -2 it is 0.

    Parameters
    ----------
    offsets, scores
        The predicted offsets (..., 4), and the scores (..., C) before any softmax.
    targets
        The wanted offsets (..., 4), such as `encode_boxes` gives.
    labels
        Each prior's label (...), such as `match` or `mine` gives.
    background
        The class that stands for no object. A logistic loss may have None, for no such class.
    class_loss
        "softmax" for one class among all, or "logistic" for a sigmoid of each score.
    box_loss
        "smooth_l1", or "l2" for d² / 2.
    box_weight
        The factor of the loss of the offsets.
    reduction
        "sum"; "mean", which divides that by the number of matched priors, or by 1 if there are none; or
        "none" for each prior's loss.
    """
    with named("multibox_loss"):
        arrays: Named = {"offsets": offsets, "scores": scores, "targets": targets, "labels": labels}
        arrays["out_"] = out
        choices = {"class_loss": class_loss, "box_loss": box_loss, "reduction": reduction}
        given = _Operands("multibox_loss", handle, arrays, background, box_weight, **choices)
        handle, priors = given.handle, given.labels.shape
        to = target(handle, out, given.real, priors if reduction == "none" else ())
        of_classes = new(handle, given.real, priors)
        losses = to if reduction == "none" else new(handle, given.real, priors)
        label = _by_prior(given.labels)
        _class_losses(label, *given.classes, axis=-1, out=of_classes, handle=handle)
        _with_box_losses(_by_prior(of_classes), label, *given.boxes, axis=-1, out=losses, handle=handle)
        if reduction != "none":
            _total(losses, given.labels, reduction, out=to, handle=handle)
        return to.array


@ops.Formula
def _factors(dy: Symbol, label: Symbol, reduction: str) -> Symbol:
    return ops.where(label == LEFT_OUT, 0, dy / _divisor(label, reduction))


@ops.Formula
def _class_slopes(
    factor: Symbol, label: Symbol, x: Symbol, column: Symbol, background: Symbol, kind: str
) -> Symbol:
    if kind == "logistic":
        chance = ops.sigmoid(x)
    else:
        powers = ops.exp(x - ops.max(x))
        chance = powers / ops.sum(powers)
    return ops.where(label == LEFT_OUT, 0, factor * (chance - _is_wanted(label, column, background)))


@ops.Formula
def _box_slopes(
    factor: Symbol, label: Symbol, x: Symbol, goal: Symbol, weight: Symbol, kind: str
) -> Symbol:
    slope = x - goal if kind == "l2" else ops.clip(x - goal, -1, 1)
    return ops.where((label >= 0) & (weight > 0), factor * weight * slope, 0)


def multibox_loss_backward(
    grad_output: Array | float,
    offsets: Array,
    scores: Array,
    targets: Array,
    labels: Array,
    *,
    background: int | None = 0,
    class_loss: Literal["softmax", "logistic"] = "softmax",
    box_loss: Literal["smooth_l1", "l2"] = "smooth_l1",
    box_weight: float = 1.0,
    reduction: Reduction = "mean",
    out: tuple[Array | None, Array | None] | None = None,
    handle: Handle | None = None,
) -> tuple[DeviceArray, DeviceArray]:
    """The gradients of `multibox_loss` by the offsets and by the scores.

    Parameters
    ----------
    grad_output
        The gradient by the loss. It may be a number, such as 1.0.
    offsets, scores, targets, labels, background, class_loss, box_loss, box_weight, reduction
        These are as in the forward pass.
    out
        A pair of arrays for the two gradients. A new array is made in place of a None.
    """
    with named("multibox_loss_backward"):
        if out is not None and not (isinstance(out, tuple) and len(out) == 2):
            raise ArgumentTypeError("out must be a pair of arrays, for the offsets and the scores")
        outs, is_number = out or (None, None), isinstance(grad_output, numbers.Real)
        arrays: Named = {"offsets": offsets, "scores": scores, "targets": targets, "labels": labels}
        arrays |= {"out[0]_": outs[0], "out[1]_": outs[1]}
        if not is_number:
            arrays["grad_output"] = grad_output
        choices = {"class_loss": class_loss, "box_loss": box_loss, "reduction": reduction}
        given = _Operands("multibox_loss_backward", handle, arrays, background, box_weight, **choices)
        handle, priors = given.handle, given.labels.shape
        if not is_number and (dy := Part.of(grad_output, "grad_output")).shape:
            check_shape("grad_output", dy, priors if reduction == "none" else ())
        d_offsets: Part = target_like(handle, outs[0], given.boxes[0])
        d_scores: Part = target_like(handle, outs[1], given.classes[0])
        for to in d_offsets, d_scores:
            check_kind("out", to, REAL)
        if out is not None and share_memory(d_offsets, d_scores):
            raise ArgumentError("the two arrays of out share memory")
        settings: Any = given.classes[1:]
        if out is not None and share_memory(d_offsets, scores):  # they are read after it is written
            scores = ops.copy(scores, handle=handle)
        factors = new(handle, given.real, priors)
        _factors(grad_output, given.labels, reduction, out=factors, handle=handle)
        shared = factors[..., None], given.labels[..., None]
        axis = -1 if class_loss == "softmax" else None
        _box_slopes(*shared, *given.boxes, out=d_offsets, handle=handle)
        _class_slopes(*shared, scores, *settings, axis=axis, out=d_scores, handle=handle)
        return d_offsets.array, d_scores.array

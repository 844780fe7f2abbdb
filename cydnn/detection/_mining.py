"""Choosing among priors by rank: the hard examples, and non-maximum suppression."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from cydnn import ops
from cydnn._kernels.arrays import calling, check_kind, check_shape, new, target
from cydnn._kernels.copying import assign
from cydnn._kernels.launcher import Program
from cydnn._kernels.parts import Part
from cydnn._kernels.symbols import REAL, WHOLE
from cydnn.detection._boxes import (
    LEFT_OUT,
    NO_OBJECT,
    boxes_at,
    broadcast,
    check_boxes,
    overlaps,
    packed,
    program,
    real_for,
)
from cydnn.runtime.arguments import as_int_in, as_real
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.runtime.layouts import Layout
from cydnn.typing import Array, Out

if TYPE_CHECKING:
    from cydnn._kernels.symbols import Symbol
    from cydnn.descriptors.handle import Handle

_USUAL_RATIO = 3


def _order(handle: Handle | None, scores: Part[Array]) -> Part:
    """The places along a whole array's last axis, from the highest score down. They are row-major."""
    return Part.of(ops.sort(scores.array, descending=True, handle=handle)[1], "")


@ops.Formula
def _competing(loss: Symbol, label: Symbol, matched_too: bool) -> Symbol:
    return ops.where(label >= NO_OBJECT if matched_too else label == NO_OBJECT, loss, -math.inf)


@ops.Formula
def _hardest(loss: Symbol, rank: Symbol, label: Symbol, size: Symbol) -> Symbol:
    return ops.where((loss != -math.inf) & (rank < size), label, LEFT_OUT)


@ops.Formula
def _hardest_negatives(
    loss: Symbol, rank: Symbol, label: Symbol, numerator: Symbol, denominator: Symbol
) -> Symbol:
    size = ops.sum(label >= 0) * numerator // denominator
    return ops.where(label >= 0, label, _hardest(loss, rank, label, size))


def mine(
    losses: Array,
    labels: Array,
    ratio: float | None = None,
    *,
    sample_size: int | None = None,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The priors' labels, with -2 for those that are not hard enough to train on.

    Parameters
    ----------
    losses
        Each prior's loss (..., P). The highest are chosen, and of equals the first. A loss of -inf is
        never chosen.
    labels
        Each prior's label (..., P), such as `match` gives.
    ratio
        Each image keeps its matched priors, and floor(ratio * their number) of label -1. It is 3 by
        default.
    sample_size
        In place of `ratio`, the number of priors that each image keeps, matched or not.
    """
    with calling("mine", handle, losses=losses, labels=labels, out_=out) as (handle, loss, label, _):
        check_kind("losses", loss, REAL)
        check_kind("labels", label, WHOLE)
        if not loss.shape:
            raise ArgumentError("losses must be (..., P), and has no axes")
        check_shape("labels", label, loss.shape)
        count, to = loss.shape[-1], target(handle, out, np.int64, loss.shape)
        if to.dtype.kind != "i":
            raise ArgumentTypeError(f"out must be an array of signed ints, not of {to.dtype}")
        if sample_size is None:
            given = as_real(_USUAL_RATIO if ratio is None else ratio, "ratio", 0)
            # As a fraction, so that 0.7 of 10 is 7 in any precision.
            numbers = Fraction(min(given, count)).limit_denominator(1 << 16).as_integer_ratio()
        elif ratio is not None:
            raise ArgumentError("give a ratio or a sample_size, and not both")
        else:
            size = min(as_int_in(sample_size, "sample_size", 0), count)

        loss = Part.of(_competing(loss, label, sample_size is not None, handle=handle), "")
        ranks = new(handle, np.int64, loss.shape)
        places: Any = Part.positions((count,))
        ops.put_along_axis(ranks.array, _order(handle, loss).array, places, handle=handle)
        if sample_size is None:
            return _hardest_negatives(loss, ranks, label, *numbers, axis=-1, out=to, handle=handle)
        return _hardest(loss, ranks, label, size, out=to, handle=handle)


@lru_cache(256)
def _program(real: np.dtype[Any], images: int, count: int, step: int, limit: int) -> Program:
    def in_numpy(addresses: Sequence[int], numbers: Sequence[float]) -> None:
        all_boxes = boxes_at(addresses[0], real, images, count, step)
        orders = Layout.packed(np.int64, (images, count)).at(addresses[1])
        all_scores = Layout.packed(real, (images, count)).at(addresses[2])
        for boxes, order, scores in zip(all_boxes, orders, all_scores, strict=True):
            scores[order[limit:]] = -np.inf
            for rank, kept in enumerate(order[:limit]):
                if scores[kept] != -np.inf:
                    later = order[rank + 1 : limit]
                    scores[later[overlaps(boxes[kept], boxes[later]) > numbers[0]]] = -np.inf

    return program("nms.cu", real, images, (count, step, limit), in_numpy)


def nms(
    boxes: Array,
    scores: Array,
    threshold: float,
    top_k: int | None = None,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """Non-maximum suppression: the scores, with -inf for the boxes that are suppressed.

    Parameters
    ----------
    boxes, scores
        Arrays (..., P, 4) and (..., P), whose leading axes broadcast. A score of -inf takes no part.
    threshold
        From the highest score down, a box is kept unless its intersection over union with a kept one
        exceeds this.
    top_k
        If it is given, only so many of the highest take part, and the others are suppressed.
    """
    with calling("nms", handle, boxes=boxes, scores=scores, out_=out) as (handle, box, score, _):
        check_boxes("boxes", box, "P")
        check_kind("scores", score, REAL)
        count, real = box.shape[-2], real_for(box, score)
        if score.shape[-1:] != (count,):
            raise ArgumentError(f"scores must be (..., {count}), one a box, not {score.shape}")
        most = as_real(threshold, "threshold", 0, 1)
        limit = count if top_k is None else min(as_int_in(top_k, "top_k", 0), count)
        batch = broadcast("leading axes", boxes=box.shape[:-2], scores=score.shape[:-1])
        to = target(handle, out, score.dtype, (*batch, count))

        assign(handle, left := new(handle, real, to.shape), score)
        order = _order(handle, left)
        box, step = packed(handle, box, batch, real)
        _program(real, math.prod(batch), count, step, limit).run(handle, [box, order], [left], [most])
        return assign(handle, to, left)

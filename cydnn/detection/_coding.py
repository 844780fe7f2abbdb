"""Boxes as offsets from priors, and back.

The formulas see (..., 4) as (..., 2, 2), and get each operand as its two halves: an x and a y each.
"""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from cydnn import ops
from cydnn._kernels.arrays import begin, target
from cydnn._kernels.parts import Part
from cydnn.detection._boxes import broadcast, check_boxes, real_for
from cydnn.runtime.arguments import as_reals, check_choice
from cydnn.runtime.errors import named
from cydnn.typing import Array, Out

if TYPE_CHECKING:
    from cydnn._kernels.symbols import Symbol
    from cydnn.descriptors.handle import Handle

Coding: TypeAlias = Literal["center_size", "corner", "corner_size"]
_CODINGS = "center_size", "corner", "corner_size"
_USUAL_VARIANCES = 0.1, 0.1, 0.2, 0.2
_LEAST_VARIANCE = 1e-30


def _half(variances: Symbol | tuple[float, float], column: Symbol) -> Symbol:
    """Half of the variances is an operand, or a pair of numbers."""
    return ops.where(column % 2 == 0, *variances) if isinstance(variances, tuple) else variances


@ops.Formula
def _encode_boxes(
    low: Symbol,
    high: Symbol,
    start: Symbol,
    end: Symbol,
    first: Symbol,
    second: Symbol,
    column: Symbol,
    coding: str,
) -> Symbol:
    a, b, size = low - start, high - end, end - start
    if coding == "center_size":
        a, b = (a + b) / (2 * size), ops.log((high - low) / size)
    elif coding == "corner_size":
        a, b = a / size, b / size
    return ops.where(column < 2, a / _half(first, column), b / _half(second, column))


@ops.Formula
def _decode_boxes(
    a: Symbol,
    b: Symbol,
    start: Symbol,
    end: Symbol,
    first: Symbol,
    second: Symbol,
    column: Symbol,
    coding: str,
) -> Symbol:
    a, b, size = a * _half(first, column), b * _half(second, column), end - start
    if coding == "center_size":
        growth = ops.expm1(b) / 2
        a, b = a - growth, a + growth
    unit = 1 if coding == "corner" else size
    return ops.where(column < 2, start + a * unit, end + b * unit)


def _code(
    formula: ops.Formula[Symbol],
    coding: Coding,
    variances: Array | float | Sequence[float],
    out: Out | None,
    handle: Handle | None,
    **arrays: object,
) -> Out:
    with named(formula.__name__):
        check_choice(coding, "coding", _CODINGS)
        pairs: tuple[Any, ...] = ()
        if isinstance(variances, (tuple, list, numbers.Real)):
            a, b, c, d = as_reals(variances, "variances", 4, _LEAST_VARIANCE)
            pairs = (a, b), (c, d)
        else:
            arrays["variances"] = variances
        handle, _, *parts = begin(formula.__name__, handle, out_=out, **arrays)
        for name, part in zip(arrays, parts, strict=True):
            check_boxes(name, part)
        shape = broadcast("shapes", **{name: x.shape for name, x in zip(arrays, parts, strict=True)})
        to = target(handle, out, real_for(*parts), shape)
        halves = (part[..., None, n : n + 2] for part in parts for n in (0, 2))
        split = to.reshaped((*shape[:-1], 2, 2))
        return formula(*halves, *pairs, Part.positions((2, 2)), coding, out=split, handle=handle)


def encode_boxes(
    boxes: Array,
    priors: Array,
    variances: Array | float | Sequence[float] = _USUAL_VARIANCES,
    coding: Coding = "center_size",
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The offsets of boxes from priors, as (..., 4).

    Parameters
    ----------
    boxes, priors
        Arrays (..., 4) that broadcast.
    variances
        What the offsets are divided by: one number, four, or an array (..., 4) that broadcasts too.
    coding
        For a prior of the size (w, h), "corner" is box - prior, and "corner_size" that over
        (w, h, w, h). "center_size" is the shift of the centre over (w, h), and then log(the box's
        size / (w, h)).
    """
    return _code(_encode_boxes, coding, variances, out, handle, boxes=boxes, priors=priors)


def decode_boxes(
    offsets: Array,
    priors: Array,
    variances: Array | float | Sequence[float] = _USUAL_VARIANCES,
    coding: Coding = "center_size",
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The boxes that `encode_boxes` would turn into `offsets`.

    Parameters
    ----------
    offsets, priors
        Arrays (..., 4) that broadcast.
    variances, coding
        These are as in `encode_boxes`.
    """
    return _code(_decode_boxes, coding, variances, out, handle, offsets=offsets, priors=priors)

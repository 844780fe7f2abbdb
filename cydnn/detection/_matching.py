"""Which true box each prior is to predict."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cydnn import ops
from cydnn._kernels.arrays import calling, check_kind, new
from cydnn._kernels.launcher import Program
from cydnn._kernels.parts import Part
from cydnn._kernels.symbols import WHOLE, within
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
from cydnn.runtime import faults
from cydnn.runtime.arguments import as_real
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Layout
from cydnn.typing import Array, HostArray

if TYPE_CHECKING:
    from cydnn._kernels.symbols import Symbol
    from cydnn.descriptors.handle import Handle
    from cydnn.runtime.arrays import DeviceArray

_BAD_BOX = (
    "box {index}, counted through the batch, is inverted or not finite, or has a label below -1; it "
    "was left out. A box is (xmin, ymin, xmax, ymax), and padding has the label -1"
)


class Matches(NamedTuple):
    """What `match` found for each prior. The arrays are (..., P), and `boxes` is (..., P, 4).

    Parameters
    ----------
    indices
        The place of its box in the image's list; -1 if it has none, and -2 if it is left out.
    overlaps
        Its greatest overlap with any box.
    labels
        Its box's label; or again -1 or -2.
    boxes
        Its box; or if it has none, the prior itself.
    """

    indices: DeviceArray
    overlaps: DeviceArray
    labels: DeviceArray
    boxes: DeviceArray


@partial(ops.Formula, name=faults.worded("match", _BAD_BOX))
def _checked(
    left: Symbol, top: Symbol, right: Symbol, bottom: Symbol, label: Symbol, number: Symbol
) -> Symbol:
    finite = ops.isfinite(right - left) & ops.isfinite(bottom - top)
    good = finite & (left <= right) & (top <= bottom) & (label >= 0)
    # The range is empty for a bad box, so that its number is reported.
    return ops.where(within(number, 0, number + good, label != NO_OBJECT), label, NO_OBJECT)


def _match_image(
    priors: HostArray, boxes: HostArray, labels: HostArray, threshold: float, only_inside: bool
) -> tuple[HostArray, ...]:
    """What match.cu does."""
    left_out: Any = ((priors < 0) | (priors > 1)).any(1) & only_inside
    table = overlaps(priors[:, None], boxes) * (labels >= 0) * ~left_out[:, None]
    best, indices, free = table.max(1, initial=0), np.where(left_out, LEFT_OUT, NO_OBJECT), table.copy()
    if (near := (best > 0) & (best >= threshold)).any():
        indices[near] = table[near].argmax(1)
    while free.any():
        prior, box = np.unravel_index(free.argmax(), free.shape)
        indices[prior], free[prior], free[:, box] = box, 0, 0
    found, their_labels, their_boxes = indices >= 0, indices.copy(), priors.copy()
    their_labels[found], their_boxes[found] = labels[indices[found]], boxes[indices[found]]
    return indices, best, their_labels, their_boxes


@lru_cache(256)
def _program(real: np.dtype[Any], images: int, *geometry: int) -> Program:
    count, prior_step, box_count, box_step, only_inside = geometry

    def in_numpy(addresses: Sequence[int], numbers: Sequence[float]) -> None:
        priors = boxes_at(addresses[0], real, images, count, prior_step)
        boxes = boxes_at(addresses[1], real, images, box_count, box_step)
        labels = Layout.packed(np.int64, (images, box_count)).at(addresses[2])
        for n in range(images):
            found = _match_image(priors[n], boxes[n], labels[n], numbers[0], bool(only_inside))
            for address, values in zip(addresses[3:7], found, strict=True):
                Layout.packed(values.dtype, (images, *values.shape)).at(address)[n] = values

    return program("match.cu", real, images, geometry, in_numpy)


def match(
    priors: Array,
    boxes: Array,
    labels: Array,
    threshold: float | None = 0.5,
    *,
    only_inside: bool = False,
    handle: Handle | None = None,
) -> Matches:
    """Find the true box that each prior is to predict, and return the `Matches`.

    Again and again, the free prior and the free box that overlap most are paired, while that
    intersection over union exceeds 1e-6. Of equals, the first wins. The leading axes broadcast.

    Parameters
    ----------
    priors
        The priors (..., P, 4).
    boxes, labels
        The true boxes (..., G, 4) and their classes (..., G). The label -1 pads an image's list.
    threshold
        Each other prior then gets its best box, if their overlap is at least this. With None, none
        does.
    only_inside
        Whether to leave out the priors that leave [0, 1].
    """
    with calling("match", handle, priors=priors, boxes=boxes, labels=labels) as (
        handle,
        prior,
        box,
        label,
    ):
        check_boxes("priors", prior, "P")
        check_boxes("boxes", box, "G")
        check_kind("labels", label, WHOLE)
        count, box_count, real = prior.shape[-2], box.shape[-2], real_for(prior, box)
        if label.shape[-1:] != (box_count,):
            raise ArgumentError(f"labels must be (..., {box_count}), one a box, not {label.shape}")
        least = math.inf if threshold is None else as_real(threshold, "threshold", 0, 1)
        batch = broadcast(
            "leading axes", priors=prior.shape[:-2], boxes=box.shape[:-2], labels=label.shape[:-1]
        )
        checked, bounds, choices = (
            new(handle, t, (*batch, box_count)) for t in (np.int64, real, np.int64)
        )
        sides = (box[..., n] for n in range(4))
        _checked(*sides, label, Part.positions(checked.shape), out=checked, handle=handle)

        (prior, prior_step), (box, box_step) = (packed(handle, x, batch, real) for x in (prior, box))
        results = [new(handle, dtype, (*batch, count)) for dtype in (np.int64, real, np.int64)]
        results.append(new(handle, real, (*batch, count, 4)))
        geometry = count, prior_step, box_count, box_step, int(bool(only_inside))
        kernel = _program(real, math.prod(batch), *geometry)
        kernel.run(handle, [prior, box, checked], [*results, bounds, choices], [least])
        return Matches(*(part.array for part in results))

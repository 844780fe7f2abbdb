"""The CTC loss of empty targets, which cuDNN gets wrong.

cuDNN is given one symbol in the place of each, and its results for those sequences are replaced. Only
blanks spell an empty target, so its loss is minus the sum of the blank's log-probabilities.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from cydnn import ops
from cydnn._kernels.arrays import new
from cydnn._kernels.parts import Part
from cydnn._kernels.symbols import place, scattered, shifted, within
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.typing import Array

if TYPE_CHECKING:
    from cydnn._kernels.symbols import Symbol
    from cydnn.descriptors.handle import Handle
    from cydnn.runtime.arrays import DeviceArray

STAND_IN = 1


@ops.Formula
def _starts(sizes: Symbol, sequence: Symbol) -> tuple[Symbol, Symbol]:
    """Where each sequence's target begins: as given, and among the stand-ins."""
    earlier = place() < sequence
    return ops.sum(ops.where(earlier, sizes, 0)), ops.sum(ops.where(earlier, ops.maximum(sizes, 1), 0))


def _moved(
    targets: Symbol,
    count: Symbol,
    step: Symbol,
    at: Symbol,
    size: Symbol,
    start: Symbol,
    to: Symbol,
    room: Symbol,
) -> Symbol:
    symbol = shifted(targets, (start + at) * step, within(start + at, 0, count, at < size))
    exists = (at < ops.maximum(size, 1)) & (to + at < room)
    return scattered(ops.where(size == 0, STAND_IN, symbol), to + at, exists, False)


_MOVED = ops.Formula(_moved, name="ctc_loss")
_AT_LEAST_ONE = ops.Formula(lambda size: ops.where(size == 0, 1, size), name="ctc_loss")


def _vector(name: str, array: object, count: int | None = None) -> Part:
    part = Part.of(array, name)
    if part.dtype != np.int32:
        raise ArgumentTypeError(f"with max_target_length, {name} must be int32, not {part.dtype}")
    if count is not None and part.layout.size < count:
        raise ArgumentError(f"log_probs has {count} sequences, and {name} {part.layout.size}")
    return part.reshaped((part.layout.size,))[(slice(count),)]


def with_stand_ins(
    handle: Handle, targets: object, sizes: object, steps: object, count: int, longest: int
) -> tuple[DeviceArray, DeviceArray]:
    """`count` targets on the device and their lengths, with one symbol for each that is empty."""
    given = Part.of(targets, "targets").shape
    targets, sizes = _vector("targets", targets), _vector("target_lengths", sizes, count)
    _vector("input_lengths", steps, count)
    start, new_start = _starts(sizes, Part.along(0, count, 2), axis=1, handle=handle)
    if len(given) == 2 and given[0] == count:  # a row for each
        start = Part.positions((count,), given[1:])
    labels = new(handle, np.int32, (count * longest,))
    source = targets.table((), ()), targets.shape[0], targets.layout.strides[0]
    places = Part.along(0, longest, 2), sizes, start, new_start, count * longest
    _MOVED(*source, *places, out=labels.table((), ()), handle=handle)
    return labels.array, _AT_LEAST_ONE(sizes, handle=handle)


@ops.Formula
def _blank_costs(x: Symbol) -> Symbol:
    return ops.logsumexp(x) - ops.sum(ops.where(place() == 0, x, 0))


@ops.Formula
def _costs(
    blank_costs: Symbol, costs: Symbol, sizes: Symbol, steps: Symbol, zero_infinity: bool
) -> tuple[Symbol, Symbol]:
    """The costs, and how many steps of each sequence have a gradient if its target is empty."""
    total = ops.sum(ops.where(place() < steps, blank_costs, 0))
    impossible = ops.isinf(total)
    total = ops.where(impossible, 0, total) if zero_infinity else total
    return ops.where(sizes == 0, total, costs), ops.where(impossible, 0, steps)


@ops.Formula
def _gradient(x: Symbol, dx: Symbol, step: Symbol, sizes: Symbol, steps: Symbol) -> Symbol:
    slope = ops.exp(x - ops.logsumexp(x)) - (place() == 0)
    return ops.where(sizes == 0, ops.where(step < steps, slope, 0), dx)


def correct(
    handle: Handle,
    x: Array,
    lengths: Sequence[Array],
    costs: Array,
    dx: Array | None,
    zero_infinity: bool,
) -> None:
    """Replace the costs of empty targets, and their gradients in `dx` if that is not None.

    x is dense, with the blank as its symbol 0. `lengths` are those of the targets and of the inputs.
    """
    scores, losses = Part.of(x, ""), Part.of(costs, "").per_row()
    shape = scores.shape[0], *losses.shape, scores.shape[-1]
    sizes, steps = (_vector("lengths", array, shape[1]).per_row() for array in lengths)
    scores = scores.reshaped(shape)
    blank_costs = _blank_costs(scores, axis=2, handle=handle)
    given = blank_costs, losses, sizes, steps, zero_infinity
    _, counted = _costs(*given, axis=0, out=(losses, None), handle=handle)
    if dx is not None:
        slopes, step = Part.of(dx, "").reshaped(shape), Part.along(0, shape[0], 3)
        columns = sizes[..., None], Part.of(counted, "")[..., None]
        _gradient(scores, slopes, step, *columns, axis=2, out=slopes, handle=handle)

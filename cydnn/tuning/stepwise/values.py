"""What a stage computes: expressions over arrays, with at most one fold each."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cydnn.runtime.layouts import Ints, Layout

FLOAT64 = np.dtype(np.float64)


class Place(NamedTuple):
    """An array that begins `offset` bytes after the address with the number `slot`."""

    slot: int
    layout: Layout
    offset: int = 0


class Factor(NamedTuple):
    """How a fold's terms move through an array.

    It has a stride for each axis of the result, for the run, for each axis of the taps, and for
    the group. Without a place it is all ones.
    """

    place: Place | None
    strides: Ints = ()
    run_stride: int = 0
    tap_strides: Ints = ()
    group_stride: int = 0


class Window(NamedTuple):
    """A spatial axis of the first factor, which has `size` elements that are `stride` apart.

    A term reads at (result's index along `axis` * `scale` + tap * `step` + `shift`) / `divisor`,
    and is left out where that is no index.
    """

    axis: int
    scale: int
    step: int
    shift: int
    divisor: int
    size: int
    stride: int


class Fold(NamedTuple):
    """`op` over the products of two factors: for each of the `taps`, a run of `run` terms.

    The first axes of the taps move the `windows`. The result's index along `group_axis`, divided by
    `group_size`, is its group.
    """

    op: str
    a: Factor
    b: Factor
    run: int
    taps: Ints = ()
    windows: tuple[Window, ...] = ()
    group_axis: int = 0
    group_size: int = 1


@dataclass(frozen=True, eq=False)
class Value:
    """A pointwise mode of other values; or a "load", "constant", "index", "noise" or "fold".

    It is rounded to `dtype`.
    """

    op: str
    shape: Ints
    operands: tuple[Value, ...] = ()
    settings: tuple[float, ...] = ()
    dtype: np.dtype[Any] = FLOAT64
    place: Place | None = None
    fold: Fold | None = None

    @cached_property
    def steps(self) -> list[Value]:
        """All that it needs, each after its operands, and then itself."""
        needed = (step for operand in self.operands for step in operand.steps)
        return [*dict.fromkeys(needed), self]

    @property
    def folds(self) -> list[Value]:
        return [step for step in self.steps if step.fold is not None]


def load(place: Place) -> Value:
    return Value("load", place.layout.shape, dtype=place.layout.dtype, place=place)


def constant(number: float) -> Value:
    return Value("constant", (), settings=(number,))


def noise(layout: Layout, seed: int, scale: float, signed: bool) -> Value:
    """Random numbers of at most `scale`, which depend only on the seed and the element's index."""
    return Value("noise", layout.shape, settings=(scale, seed, signed), dtype=layout.dtype)


def broadcast_strides(layout: Layout, rank: int) -> Ints:
    """A stride for each of `rank` axes, which is 0 where the array is broadcast."""
    own = (step if size > 1 else 0 for size, step in zip(layout.shape, layout.strides, strict=True))
    return (0,) * (rank - len(layout.shape)) + tuple(own)

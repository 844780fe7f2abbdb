"""Packs a value into the structs of stage.cu, and launches it."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from cydnn._calls.failures import not_supported
from cydnn._kernels import packing
from cydnn._kernels.launcher import Program
from cydnn._kernels.packing import THREADS
from cydnn.reference import pointwise
from cydnn.runtime.layouts import MAX_RANK, Ints, Layout
from cydnn.tuning.stepwise.values import Factor, Fold, Place, Value, Window, broadcast_strides

if TYPE_CHECKING:
    from cydnn import Handle

# With these, the kernel's arguments stay within CUDA's 4 KiB.
MAX_STEPS, MAX_WINDOWS = 20, 3
MAX_BLOCKS = 4096
# A fold's terms are shared among lanes until there are this many threads.
THREADS_WANTED = 1 << 18
# Where both factors' runs are dense, so many lanes read neighbouring elements.
NEIGHBOURS = 8

_ENUMS = {
    "": [
        *("none", "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
        *("bool", "int8", "uint8", "int32", "int64", "store", "measure", "compare"),
    ],
    "op_": [*pointwise.FORMULAS, "load", "constant", "index", "noise", "fold"],
    "fold_": ["add", "dot", "mul", "mul_no_zeros", "min", "max", "amax", "norm1"],
}
_CODES = {prefix + name: code for prefix, names in _ENUMS.items() for code, name in enumerate(names)}
_DOT_TYPES = "float32", "float16", "bfloat16"
_NO_FOLD = Fold("add", Factor(None), Factor(None), run=0, taps=(0,))
_NO_WINDOW = Window(axis=0, scale=0, step=0, shift=0, divisor=1, size=1, stride=0)


class Comparison(NamedTuple):
    """An element is wrong by more than `least_error` + `tolerance` * (its size + a typical size).

    The `tally` has four float64: a sum of squares, their count, the wrong elements, and one of them.
    """

    tally: Place
    tolerance: float = 0.0
    least_error: float = 0.0


@cache
def _source() -> str:
    constants = {"V": 1, "RANK": MAX_RANK, "WINDOWS": MAX_WINDOWS, "MAX_STEPS": MAX_STEPS}
    constants |= {name.upper(): code for name, code in _CODES.items()}
    kernel = Path(__file__).with_name("stage.cu").read_text()
    return packing.source("", np.float64, True, constants) + kernel


def _not_on_the_reference_device(*arguments: object) -> NoReturn:
    raise not_supported("the reference device runs a graph in NumPy, and not by our kernel")


class Stage:
    """One launch. It computes `value` for every `skip`th element of `target`, and then acts.

    The action is to "store" it there, to "measure" its typical size, or to "compare" the two.
    """

    def __init__(
        self,
        action: str,
        value: Value,
        target: Place,
        comparison: Comparison | None = None,
        skip: int = 1,
    ) -> None:
        layout = target.layout
        self.rank, self.order = len(layout.shape), layout.order[::-1]
        self.words: list[int] = []
        self.slots: dict[int, int] = {}  # the words that are offsets from an address
        fold = next((step.fold for step in value.folds if step.fold), _NO_FOLD)
        count = packing.blocks(layout.size, skip)
        run_lanes, lanes = _lanes(fold, count)
        self.blocks = min(packing.blocks(count * lanes, THREADS), MAX_BLOCKS)

        self.words += _CODES[action], count, skip, self.blocks, len(value.steps)
        self._add_padded([layout.shape[axis] for axis in self.order], 1)
        self._add_reals(comparison[1:] if comparison else (0, 0))
        self._add_address(comparison and comparison.tally)
        self._add_access(target, broadcast_strides(layout, self.rank))
        self._add_fold(fold, run_lanes, lanes)
        for step in value.steps:
            self._add_step(step, value.steps)
        step_words = 9 + MAX_RANK
        self.words += [0] * (step_words * (MAX_STEPS - len(value.steps)))

    def run(self, handle: Handle, addresses: Sequence[int]) -> None:
        """Launch it. The places' slots count through `addresses`."""
        words = self.words.copy()
        for position, slot in self.slots.items():
            words[position] += addresses[slot]
        geometry = packing.struct(words)
        Program(_source(), geometry, [self.blocks], _not_on_the_reference_device).run(handle, (), ())

    def index_of(self, number: int, shape: Ints) -> Ints:
        """The index of the element that the kernel counts as `number`."""
        along = np.unravel_index(number, [shape[axis] for axis in self.order], order="F")
        return tuple(int(along[self.order.index(axis)]) for axis in range(self.rank))

    def _add_padded(self, values: Sequence[int], filler: int = 0) -> None:
        self.words += [*values, *[filler] * (MAX_RANK - len(values))]

    def _add_reals(self, values: Iterable[float]) -> None:
        self.words += (struct.unpack("q", struct.pack("d", value))[0] for value in values)

    def _add_strides(self, strides: Ints) -> None:
        """One for each of the target's last axes."""
        strides = (0,) * (self.rank - len(strides)) + strides
        self._add_padded([strides[axis] for axis in self.order])

    def _add_along(self, axis: int, stride: int, rank: int) -> None:
        self._add_strides(tuple(stride if other == axis else 0 for other in range(rank)))

    def _add_address(self, place: Place | None) -> None:
        if place is not None:
            self.slots[len(self.words)] = place.slot
        self.words.append(place.offset if place else 0)

    def _add_access(self, place: Place | None, strides: Ints, dtype: Any = "none") -> None:
        name = str(place.layout.dtype if place else dtype)
        if name not in _CODES:
            raise not_supported(f"our own kernel has no {name}")
        self._add_address(place)
        self.words.append(_CODES[name])
        self._add_strides(strides)

    def _add_fold(self, fold: Fold, run_lanes: int, lanes: int) -> None:
        if len(fold.windows) > MAX_WINDOWS:
            raise not_supported(f"our own kernel has at most {MAX_WINDOWS} spatial axes")
        types = {factor.place.layout.dtype.name if factor.place else "" for factor in (fold.a, fold.b)}
        is_dot = fold.op == "dot" and len(types) == 1 and types <= set(_DOT_TYPES)
        op = "add" if fold.op == "dot" and not is_dot else fold.op
        rank = len(fold.a.strides)
        self.words += _CODES[f"fold_{op}"], fold.run, math.prod(fold.taps), run_lanes, lanes
        self._add_padded(fold.taps, 1)
        self.words.append(fold.group_size)
        self._add_along(fold.group_axis, 1, rank)
        for factor in fold.a, fold.b:
            self._add_access(factor.place, factor.strides)
            self.words.append(factor.run_stride)
            self._add_padded(factor.tap_strides)
            self.words.append(factor.group_stride)
        for window in (*fold.windows, *[_NO_WINDOW] * MAX_WINDOWS)[:MAX_WINDOWS]:
            self._add_along(window.axis, window.scale, rank)
            self.words += window.step, window.shift, window.divisor, window.size, window.stride

    def _add_step(self, step: Value, steps: list[Value]) -> None:
        operands = [steps.index(operand) for operand in step.operands]
        self.words += _CODES[f"op_{step.op}"], *(*operands, 0, 0, 0)[:3]
        self._add_reals((*step.settings, 0, 0, 0)[:3])
        layout = step.place.layout if step.place else Layout.packed(step.dtype, step.shape)
        self._add_access(step.place, broadcast_strides(layout, len(step.shape)), step.dtype)


def _lanes(fold: Fold, elements: int) -> tuple[int, int]:
    """The threads that share a run, and all those that share an element."""
    run_lanes = tap_lanes = 1
    if fold.a.run_stride == fold.b.run_stride == 1 and fold.run >= 8 * NEIGHBOURS:
        run_lanes = NEIGHBOURS
    while run_lanes * tap_lanes < min(THREADS, THREADS_WANTED // elements):
        if 2 * tap_lanes <= math.prod(fold.taps):
            tap_lanes *= 2
        elif 2 * run_lanes <= fold.run:
            run_lanes *= 2
        else:
            break
    return run_lanes, run_lanes * tap_lanes

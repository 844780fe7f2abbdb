"""The arrays that a search runs on, so that it never touches a caller's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cydnn.runtime import copies
from cydnn.runtime.arrays import DeviceArray, allocate_layout, array_at, empty
from cydnn.runtime.layouts import Layout
from cydnn.runtime.streams import Stream

if TYPE_CHECKING:
    from cydnn import Problem

# Random numbers repeat with these periods. They are primes, so that no axis lines up with them.
_PERIODS = (65521, 65519, 65497, 65479)


class Operand(NamedTuple):
    """An array of a problem. A search fills an input with random values in the range `fill`,
    unless only certain `values` make sense.

    An input that `may_be_output` may be the very memory of the last output.
    """

    name: str
    layout: Layout
    written: bool = False
    may_be_output: bool = False
    fill: tuple[float, float] = (-1, 1)
    values: np.ndarray[Any, Any] | None = None


class Sample(NamedTuple):
    """The float64 values that belong in a part of one of the outputs."""

    part: tuple[slice, ...]
    values: np.ndarray[Any, Any]
    output: int = 0


class Scratch:
    """Random inputs and the outputs for a problem, and a workspace that grows."""

    def __init__(self, problem: Problem, stream: Stream, check: bool) -> None:
        self.stream, operands = stream, problem._operands
        self.inputs = [_random(x, seed, stream) for seed, x in enumerate(operands) if not x.written]
        self.outputs = [allocate_layout(x.layout, stream=stream) for x in operands if x.written]
        self.output = self.outputs[-1]
        self.addresses = [array.ptr for array in (*self.inputs, *self.outputs)]
        self.workspace = empty(0, "uint8", stream=stream)
        self.most_workspace = 0
        self.samples = problem._samples(self.inputs) if check else []

    def reserve(self, nbytes: int) -> None:
        """Make the workspace at least this large. Graphs recorded before may no longer be run."""
        if nbytes > self.workspace.nbytes:
            self.workspace = empty(0, "uint8", stream=self.stream)  # free first, to leave room
            self.workspace = empty(nbytes, "uint8", stream=self.stream)
            self.most_workspace = max(self.most_workspace, nbytes)

    def poison(self) -> None:
        """Fill the outputs with values that no right result leaves there."""
        for output in self.outputs:
            output.fill(np.iinfo(output.dtype).max if _is_whole(output.layout) else np.nan)

    def error(self) -> float:
        """The norm of an output's error over the norm of the right output; infinite for NaN."""
        return max(
            _error(output, [sample for sample in self.samples if sample.output == number])
            for number, output in enumerate(self.outputs)
        )


def _error(output: DeviceArray, samples: list[Sample]) -> float:
    wrong = right = 0.0
    for index, expected, _ in samples:
        if _is_whole(output.layout):
            limits = np.iinfo(output.dtype)
            expected = np.clip(expected, limits.min, limits.max)
        defined = np.isfinite(expected)  # a graph may take the logarithm of random numbers
        with np.errstate(invalid="ignore"):
            difference = output[index].to_host().astype(np.float64)[defined] - expected[defined]
        wrong += float(np.vdot(difference, difference))
        right += float(np.vdot(expected[defined], expected[defined]))
    return (wrong / (right or 1)) ** 0.5 if np.isfinite(wrong) else np.inf


def _is_whole(layout: Layout) -> bool:
    return layout.dtype.kind in "iu"


def _random(operand: Operand, seed: int, stream: Stream) -> DeviceArray:
    layout = operand.layout
    low, high = layout.reach
    flat = empty(high - low, layout.dtype, stream=stream)
    array = array_at(flat.ptr - low * layout.dtype.itemsize, layout, stream._ordinal, flat)
    fill_randomly(array, flat, operand, seed, stream)
    return array


def fill_randomly(
    array: DeviceArray, owner: DeviceArray, operand: Operand, seed: int, stream: Stream
) -> None:
    """Fill an input, gaps included. Zeros would flatter a kernel, since they draw less power."""
    layout = operand.layout
    if operand.values is not None:
        array.copy_from(operand.values.astype(layout.dtype), stream=stream)
        return
    low, high = layout.reach
    start, memory = array.ptr + low * layout.dtype.itemsize, Layout.packed(layout.dtype, (high - low,))
    flat = array_at(start, memory, stream._ordinal, owner)
    filled = min(_PERIODS[seed % len(_PERIODS)], flat.size)
    values: np.ndarray[Any, Any] = np.random.default_rng(seed).uniform(*operand.fill, filled)
    if _is_whole(layout):
        values = np.rint(np.abs(values) if layout.dtype.kind == "u" else values)
    elif layout.dtype.kind == "b":
        values = values > np.quantile(values, 0.25)
    flat[:filled].copy_from(values.astype(layout.dtype), stream=stream)
    while filled < flat.size:
        more = min(filled, flat.size - filled)
        copies.copy(flat[filled : filled + more], flat[:more], stream)
        filled += more

"""The trial of an attention engine. The scores would not fit in memory, so it compares some rows."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from cydnn.reference.sdpa import Array
from cydnn.runtime.arrays import DeviceArray, array_at, empty
from cydnn.runtime.streams import Stream
from cydnn.tuning.attention.definition import Definition
from cydnn.tuning.scratch import fill_randomly
from cydnn.tuning.trial import Guarded, scratch_for
from cydnn.tuning.ways import Runner, Terms

if TYPE_CHECKING:
    from cydnn import AttentionProblem, Handle

_VISIBLE = 1e-4  # a probability that no type rounds to 0


def first_fault(handle: Handle, problem: AttentionProblem, runner: Runner, terms: Terms) -> str | None:
    """What is wrong with the runner's outputs."""
    with scratch_for(handle, problem.layouts, runner) as stream:
        return _first_fault(handle, stream, problem, runner, terms)


def _first_fault(
    handle: Handle, stream: Stream, problem: AttentionProblem, runner: Runner, terms: Terms
) -> str | None:
    guarded = [Guarded(layout, terms.alignment, stream) for layout in problem.layouts]
    arrays = [array_at(x.address, x.layout, stream._ordinal, x.block) for x in guarded]
    first = len(arrays) - len(problem._outputs)
    for number, operand in enumerate(problem._operands[:first]):
        fill_randomly(arrays[number], guarded[number].block, operand, number, stream)
    definition = (_Probed if problem.dropout else Definition)(problem, arrays, stream)
    workspace = empty(runner.workspace_size, "uint8", stream=stream).fill(0xFF, stream=stream)
    runner.run(handle, [array.address for array in guarded], workspace.ptr)
    for part, expected, output in definition.samples():
        got = definition.on_host(arrays[first + output][part]).astype(np.float64)
        if not _agrees(got, expected, problem.tolerance):
            return f"{problem._outputs[output]} differs at {part}"
    for name, array in zip(problem._outputs, guarded[first:], strict=True):
        start = array.first + array.layout.reach[0] * array.layout.dtype.itemsize
        bands = array.block[:start], array.block[start + array.layout.nbytes :]
        if any((definition.on_host(band) != array.poison).any() for band in bands):
            return f"it wrote beside the elements of {name}"
    return definition.odd_share() if isinstance(definition, _Probed) else None


def _agrees(got: Array, expected: Array, tolerance: float) -> bool:
    """Whether each row's error is small beside the sum of its size and a typical row's."""
    if expected.ndim == 1:  # statistics, whose absolute error is the probabilities' relative one
        return bool(np.isclose(got, expected, 0, tolerance).all())
    errors, sizes = np.linalg.norm(got - expected, axis=1), np.linalg.norm(expected, axis=1)
    return bool((errors <= tolerance * (sizes + sizes.mean())).all())


class _Probed(Definition):
    """cuDNN does not tell what dropout keeps, so the inputs are chosen to make the outputs show it.

    In forward, v is a unit matrix and zeros, so that o has the first keys' probabilities. In backward,
    that is true of do, for one head's last rows, so that dv has those rows' probabilities.
    """

    def __init__(self, problem: AttentionProblem, arrays: list[DeviceArray], stream: Stream) -> None:
        super().__init__(problem, arrays, stream)
        self.is_backward, self.drops = problem.direction == "backward", True
        name, device = (
            "do" if self.is_backward else "v",
            dict(zip(problem.operands, arrays, strict=True)),
        )
        device[name].fill(0, stream=stream)
        for batch, group in self.sampled_groups:
            if rows := self.probed(batch):
                head = group * self.members if self.is_backward else group
                unit = np.eye(len(rows), problem.value_size).astype(device[name].dtype)
                device[name][self.index(name, batch, head, rows)].copy_from(unit, stream=stream)

    def probed(self, batch: int) -> range:
        """The rows of do, or of v, that are not 0."""
        if self.is_backward:
            return range(self.queries[batch].length)[-self.problem.value_size :]
        return range(self.keys[batch].length)[: self.problem.value_size]

    def kept(self, batch: int, head: int, rows: range, columns: range) -> Array:
        kept, probed = np.ones((len(rows), len(columns)), bool), self.probed(batch)
        if self.drops and self.is_backward:
            shown = self.read("dv", batch, head // self.members)[columns].T != 0
            places = np.array(rows, int) - probed.start
            kept[places >= 0] = shown[places[places >= 0]]
        elif self.drops:
            kept[:, : len(probed)] = self.read("o", batch, head)[rows, : len(probed)] != 0
        return kept

    def odd_share(self) -> str | None:
        """A complaint, if the share of probabilities that were dropped is not near the right one."""
        name, p = "dv" if self.is_backward else "o", self.problem.dropout
        as_run, self.drops = self.samples(), False
        dropped, count = np.intp(0), np.intp(0)
        for sample, whole in zip(as_run, self.samples(), strict=True):
            if self.problem._outputs[sample.output] == name:
                count += np.count_nonzero(whole.values > _VISIBLE)
                dropped += np.count_nonzero(sample.values[whole.values > _VISIBLE] == 0)
        if abs(dropped - p * count) > 6 * math.sqrt(p * (1 - p) * count) + 3:
            return f"it dropped {dropped} of {count} probabilities"
        return None

"""Runs a way once on scratch arrays, and compares every element with what our own kernel computes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cydnn._backend.operations import Convolve, Matmul, NormalizeBackward, Pointwise
from cydnn.runtime import memory
from cydnn.runtime.arrays import array_at, empty, zeros
from cydnn.runtime.layouts import Layout
from cydnn.runtime.streams import Stream
from cydnn.tuning.stepwise.runner import outputs_of
from cydnn.tuning.stepwise.stages import Comparison, Stage
from cydnn.tuning.stepwise.translation import Translation
from cydnn.tuning.stepwise.values import Place, Value, constant, noise
from cydnn.tuning.ways import TOLERANCES, Runner, Terms

if TYPE_CHECKING:
    from cydnn import Handle

if TYPE_CHECKING:
    from cydnn.tuning.graph import GraphProblem

GUARD_BYTES = 4096
# About so many elements tell the typical size of an output.
MEASURED = 2048
# After a trial that took more than this, the memory goes back to the driver.
LARGE_SCRATCH = 256 << 20
# Where a graph has a jump, rounding moves a few elements across it. This share of them may differ.
JUMPS_SHARE = 0.02
_JUMPS = "cmp_", "ceil", "floor", "mod", "relu_backward", "elu_backward"
_NEEDS_POSITIVE = "log", "sqrt", "rsqrt", "pow"
_TALLY = Layout.packed(np.float64, (4,))


def first_fault(
    handle: Handle, graph: GraphProblem, runner: Runner, terms: Terms, tolerance: float
) -> str | None:
    """What is wrong with the runner's outputs. Each should be the graph's + beta * its old value."""
    with scratch_for(handle, graph.layouts, runner):
        return _Trial(handle, graph, terms, tolerance).run(runner)


@contextmanager
def scratch_for(handle: Handle, layouts: Sequence[Layout], runner: Runner) -> Iterator[Stream]:
    """The stream for a trial. Large scratch memory goes back to the driver afterwards."""
    scratch_bytes = sum(layout.nbytes for layout in layouts) + runner.workspace_size
    with _aside(handle) as stream:
        try:
            yield stream
        finally:
            if scratch_bytes > LARGE_SCRATCH:
                stream.synchronize()
                memory.trim_pool(stream._ordinal)


@contextmanager
def _aside(handle: Handle) -> Iterator[Stream]:
    """Move the handle to a stream that neither waits for its work nor enters its capture."""
    with handle._locked():
        home, stream = handle.stream, Stream(handle.device)
        try:
            handle._move(stream)
            yield stream
        finally:
            handle._move(home)


class Guarded:
    """An array with poison in its elements, in its gaps, and in a band at each end."""

    def __init__(self, layout: Layout, alignment: int, stream: Stream) -> None:
        self.layout, self.stream = layout, stream
        # All bits make NaN in each float type.
        self.poison = 0x7F if layout.dtype.kind in "iu" else 0xFF
        below = -layout.reach[0] * layout.dtype.itemsize
        # It is aligned no better than the plan assumes.
        alignment = max(alignment, layout.dtype.itemsize)
        self.first = GUARD_BYTES + below + -below % (2 * alignment) + alignment
        self.block = empty(self.first + layout.nbytes + GUARD_BYTES, "uint8", stream=stream)
        self.block.fill(self.poison, stream=stream)
        self.address = self.block.ptr + self.first

    def surroundings(self, slot: int) -> list[Place]:
        """The bytes that must still be poison. Elements among them are poisoned again."""
        size, end = self.block.size, self.first + self.layout.nbytes
        spans = [(0, self.first), (end, size)]
        if not self.layout.dense:
            bits = self.layout._replace(dtype=np.dtype(f"u{self.layout.dtype.itemsize}"))
            poison = int.from_bytes(bytes([self.poison]) * bits.dtype.itemsize)
            array_at(self.address, bits, self.stream._ordinal).fill(poison, stream=self.stream)
            spans = [(0, size)]
        return [
            Place(slot, Layout.packed(np.uint8, (high - low,)), low - self.first) for low, high in spans
        ]


class _Trial:
    def __init__(self, handle: Handle, graph: GraphProblem, terms: Terms, tolerance: float) -> None:
        self.handle, self.graph, self.beta, stream = handle, graph, terms.beta, handle.stream
        # One element may be further off than the norm that a search's check looks at.
        self.tolerance = 2 * max(tolerance, *(TOLERANCES.get(x.dtype.name, 0) for x in graph.tensors))
        self.arrays = [Guarded(layout, terms.alignment, stream) for layout in graph.layouts]
        self.first_output = len(self.arrays) - graph.outputs
        translation = Translation()
        self.expected = dict(enumerate(outputs_of(graph, translation), self.first_output))
        if self.beta:
            for slot, value in self.expected.items():
                old = self.old_values(slot)
                self.expected[slot] = translation.apply("add", value, old, settings=[self.beta])
        self.earlier_stages = translation.stages
        # Two for each output: of its elements, and of its surroundings.
        self.tallies = zeros((len(self.arrays), 2, _TALLY.size), "float64", stream=stream)
        self.between = empty(translation.workspace_size, "uint8", stream=stream)
        self.addresses = [*(array.address for array in self.arrays), self.tallies.ptr, self.between.ptr]

    def old_values(self, slot: int) -> Value:
        return _Noise().of(self.graph.layouts[slot], slot)

    def launch(self, stage: Stage) -> Stage:
        stage.run(self.handle, self.addresses)
        return stage

    def tally(self, slot: int, which: int) -> Place:
        return Place(len(self.arrays), _TALLY, (2 * slot + which) * _TALLY.nbytes)

    def run(self, runner: Runner) -> str | None:
        layouts, stream = self.graph.layouts, self.handle.stream
        for slot, kind in enumerate(_noises(self.graph)):
            self.launch(Stage("store", kind.of(layouts[slot], slot), Place(slot, layouts[slot])))
        for slot in self.expected if self.beta else ():
            self.launch(Stage("store", self.old_values(slot), Place(slot, layouts[slot])))
        workspace = empty(runner.workspace_size, "uint8", stream=stream).fill(0xFF, stream=stream)
        runner.run(self.handle, self.addresses[: len(layouts)], workspace.ptr)
        for stage in self.earlier_stages:
            self.launch(stage)
        comparisons = {slot: self.compare(slot) for slot in self.expected}
        tallies = self.tallies.to_host(stream=stream)
        for slot, stage in comparisons.items():
            (_, _, wrong, example), (_, _, strays, _) = tallies[slot]
            name, layout = self.graph.operands[slot], layouts[slot]
            if wrong > _jumps_share(self.graph) * layout.size:
                index = stage.index_of(int(example), layout.shape)
                return f"{wrong:,.0f} of the {layout.size:,} elements of {name} differ, as at {index}"
            if strays:
                return f"it wrote {strays:,.0f} bytes beside the elements of {name}"
        return None

    def compare(self, slot: int) -> Stage:
        """Count an output's wrong elements and its stray bytes. Returns the stage of the first."""
        array, value = self.arrays[slot], self.expected[slot]
        target, dtype = Place(slot, array.layout), array.layout.dtype
        if dtype.kind in "iu":
            comparison = Comparison(self.tally(slot, 0), self.tolerance, 1)
        else:
            precision = _finfo(dtype)
            tolerance = max(self.tolerance, 2 * float(precision.eps))
            comparison = Comparison(self.tally(slot, 0), tolerance, float(precision.smallest_normal))
        self.launch(Stage("measure", value, target, comparison, array.layout.size // MEASURED | 1))
        stage = self.launch(Stage("compare", value, target, comparison))
        for place in array.surroundings(slot):
            self.launch(
                Stage("compare", constant(array.poison), place, Comparison(self.tally(slot, 1)))
            )
        return stage


def _finfo(dtype: np.dtype[Any]) -> Any:
    import ml_dtypes

    return ml_dtypes.finfo(dtype)


def _jumps_share(graph: GraphProblem) -> float:
    operations = (node.operation for node in graph.nodes)
    jumps = any(isinstance(x, Pointwise) and x.mode.startswith(_JUMPS) for x in operations)
    rounds_coarsely = any(x.dtype.itemsize == 1 for x in graph.tensors[len(graph.operands) :])
    return JUMPS_SHARE if jumps or rounds_coarsely else 0


class _Noise(NamedTuple):
    """The random values of an input."""

    scale: float = 1.0
    signed: bool = True
    coarse: bool = False  # of so few values that two are often equal

    def of(self, layout: Layout, seed: int) -> Value:
        is_whole = layout.dtype.kind in "iu"
        scale = (
            3.0 if is_whole else max(self.scale, 2**-4) if layout.dtype.itemsize == 1 else self.scale
        )
        values = noise(
            layout, seed, 2.0 if self.coarse else scale, self.signed and layout.dtype.kind != "u"
        )
        return Translation().apply("ceil", values) if self.coarse else values


def _noises(graph: GraphProblem) -> list[_Noise]:
    """For each input, values that keep sums near 1, where an activation still tells them apart, and
    that keep the arguments of roots and logarithms positive.
    """
    wishes = [_Noise()] * len(graph.tensors)
    for operation, inputs, outputs in reversed(graph.nodes):
        present = [n for n in inputs if n is not None]
        if isinstance(operation, Convolve | Matmul):
            shapes = [graph.tensors[n].shape for n in present]
            terms = operation.flops(*shapes) / 2 / math.prod(operation.shapes(*shapes)[0])
            scale = 2.0 ** -round(math.log2(max(terms / 9, 1)) / 2)
            wishes[min(present, key=lambda n: (n >= len(graph.operands), -n))] = _Noise(scale)
        elif isinstance(operation, NormalizeBackward):
            wishes[present[-1]] = _Noise(signed=False)
        elif isinstance(operation, Pointwise):
            is_wanted_positive = any(n is not None and not wishes[n].signed for n in outputs)
            positive = present[:1] if operation.mode in _NEEDS_POSITIVE else []
            for n in present if is_wanted_positive else positive:
                wishes[n] = wishes[n]._replace(signed=False)
            for n in present if operation.mode in ("cmp_eq", "cmp_neq") else ():
                wishes[n] = wishes[n]._replace(coarse=True)
    return wishes[: len(graph.operands) - graph.outputs]

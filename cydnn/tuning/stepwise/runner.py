"""A whole graph as values, and as a way to run it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cydnn.tuning.stepwise.stages import Stage
from cydnn.tuning.stepwise.translation import Translation
from cydnn.tuning.stepwise.values import Place, Value, constant, load

if TYPE_CHECKING:
    from cydnn import Handle

if TYPE_CHECKING:
    from cydnn.tuning.graph import GraphProblem


def outputs_of(graph: GraphProblem, translation: Translation) -> list[Value]:
    """The graph's outputs, not yet rounded to their types. An operand's slot is its number."""
    stored, first_output = len(graph.operands), len(graph.operands) - graph.outputs
    known: dict[int | None, Value] = {n: load(Place(n, graph.tensors[n])) for n in range(first_output)}
    for n, given in enumerate(graph.constants, stored):
        known[n] = constant(float(graph.tensors[n].dtype.type(given)))
    exact = {}
    for node in graph.nodes:
        results = translation.results(node.operation, [known.get(n) for n in node.inputs])
        for number, value in zip(node.outputs, results, strict=True):
            if number is not None and value is not None:
                exact[number] = value
                known[number] = translation.rounded(value, graph.tensors[number].dtype)
    return [exact[n] for n in range(first_output, stored)]


class StepwiseRunner:
    """Computes a graph's outputs. What one stage leaves for another is in the workspace."""

    def __init__(self, graph: GraphProblem) -> None:
        translation = Translation()
        values = outputs_of(graph, translation)
        self.workspace_size = translation.workspace_size
        self.stages = translation.stages + [
            Stage("store", value, Place(slot, graph.tensors[slot]))
            for slot, value in enumerate(values, len(graph.operands) - graph.outputs)
        ]

    def run(self, handle: Handle, addresses: Sequence[int], workspace: int) -> None:
        for stage in self.stages:
            stage.run(handle, [*addresses, workspace])

"""A graph of operations as a value, and the engines that run it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cydnn._backend import tensors
from cydnn._backend.engines import MODES, Configuration, Engine, OperationGraph
from cydnn._backend.operations import Array, Convolve, Operation, Pointwise, Reduce
from cydnn._calls.failures import not_supported
from cydnn._calls.families.common import blend
from cydnn._calls.generated import types as t
from cydnn.runtime import copies
from cydnn.runtime.arrays import DeviceArray, array_at
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, host_memory
from cydnn.runtime.layouts import Layout
from cydnn.tuning import engines, trust
from cydnn.tuning.decisions import passing_over
from cydnn.tuning.problems import REFUSALS, TOLERANCES, OwnKernel, Rewritten, Runner, Sample, Terms, Way
from cydnn.tuning.searchable import Searchable
from cydnn.tuning.stepwise.runner import StepwiseRunner

_REFERENCE_ENGINE = Engine(0)
_STEPWISE = OwnKernel("stepwise")
_FOLDING = "folding axes"


class Node(NamedTuple):
    """An operation, and the numbers of its tensors."""

    operation: Operation
    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]


@dataclass(frozen=True)
class GraphProblem(Searchable):
    """Operations in an order that computes each tensor before its use. `cydnn.graph` makes one.

    `tensors` are the inputs, the outputs, the constants, and then those that are never stored.
    """

    operands: tuple[str, ...]
    outputs: int
    constants: tuple[float, ...]
    tensors: tuple[Layout, ...]
    nodes: tuple[Node, ...]
    math_type: t.cudnnMathType_t = t.CUDNN_DEFAULT_MATH

    def __str__(self) -> str:
        def words(part: slice) -> str:
            pairs = zip(self.operands[part], self.layouts[part], strict=True)
            return ", ".join(f"{n} {'x'.join(map(str, x.shape))} {x.dtype}" for n, x in pairs)

        steps = ", ".join(str(node.operation) for node in self.nodes)
        return f"{steps}: {words(np.s_[: -self.outputs])} -> {words(np.s_[-self.outputs :])}"

    @property
    def layouts(self) -> tuple[Layout, ...]:
        """The memory of each operand."""
        return self.tensors[: len(self.operands)]

    @property
    def flops(self) -> int:
        """The multiplications and additions of its convolutions and matrix products."""
        return sum(
            node.operation.flops(*(self.tensors[n].shape for n in node.inputs if n is not None))
            for node in self.nodes
            if hasattr(node.operation, "flops")
        )

    @property
    def tolerance(self) -> float:
        """The relative error past which a result is wrong, and not merely rounded."""
        return max(TOLERANCES.get(layout.dtype.name, 0) for layout in self.layouts) or 1e-2

    def evaluate(self, *inputs: Any) -> list[Array]:
        """The outputs in float64, from NumPy arrays, with no rounding between the operations."""
        first_output = len(self.operands) - self.outputs
        given, wanted = [np.shape(x) for x in inputs], [x.shape for x in self.layouts[:first_output]]
        if given != wanted:
            raise ArgumentError(f"the graph's inputs are {wanted}, not {given}")
        numbered = *enumerate(inputs), *enumerate(self.constants, len(self.operands))
        known: dict[Any, Any] = {n: np.asarray(x, np.float64) for n, x in numbered}
        with np.errstate(all="ignore"):
            for node in self.nodes:
                results = node.operation.evaluate(*map(known.get, node.inputs))
                pairs = zip(node.outputs, results, strict=True)
                known |= {n: np.asarray(x, np.float64) for n, x in pairs if n is not None}
        return [known[n] for n in range(first_output, len(self.operands))]

    def _samples(self, inputs: Sequence[DeviceArray]) -> list[Sample]:
        """Each output, whole."""
        return [((), x) for x in self.evaluate(*(array.to_host() for array in inputs))]

    def lowered(self, handle: Any, alignment: int) -> OperationGraph:
        """The backend's descriptors."""
        rank = max(3, *(len(layout.shape) for layout in self.tensors))
        layouts = [tensors.with_rank(layout, rank) for layout in self.tensors]
        layouts = tensors.in_one_format(layouts, "NHWC") if rank > 3 else layouts
        stored = len(self.operands)
        made: dict[int | None, Any] = {
            n: tensors.tensor(
                layout,
                n,
                alignment,
                is_by_value=stored <= n < stored + len(self.constants),
                is_virtual=n >= stored + len(self.constants),
            )
            for n, layout in enumerate(layouts)
        }
        wide = any(layout.dtype == np.float64 for layout in self.layouts)
        operations = [
            node.operation.lower([*map(made.get, node.inputs)], [*map(made.get, node.outputs)], wide)
            for node in self.nodes
        ]
        constants = [np.array(x, layouts[n].dtype) for n, x in enumerate(self.constants, stored)]
        return OperationGraph(handle, operations, stored, constants)

    def _definition(self, terms: Terms) -> GraphProblem:
        return self

    def _ways(self, handle: Any, terms: Terms, modes: Sequence[int] = MODES) -> Iterator[Way]:
        """The engines, in the heuristics' order."""
        check_unscaled(terms)
        if handle.device == "cpu":
            yield self._way(handle, terms, _REFERENCE_ENGINE)
            return
        with passing_over("cuDNN's engines", self):
            graph = self.lowered(handle, max(terms.alignment, engines.SAFE_ALIGNMENT))
            for configuration in graph.suggestions(modes):
                yield self._engine(graph, configuration, terms)

    def _last_resorts(self, handle: Any, terms: Terms) -> Iterator[Way]:
        """Every engine with its default knobs, which if it refuses gives cuDNN's reason.

        If cuDNN takes the graph and is not trusted with it, the graph's folded form, and our kernel.
        """
        if handle.device != "cpu" and not trust.has_refused(handle, self):
            yield from self._every_engine(handle, terms)
        if trust.has_refused(handle, self):
            if folded := self._folded:
                for way in folded._ways(handle, terms):
                    yield way._replace(choice=Rewritten(_FOLDING, way.choice))
            yield self._way(handle, terms, _STEPWISE)

    def _every_engine(self, handle: Any, terms: Terms) -> Iterator[Way]:
        graph = self.lowered(handle, max(terms.alignment, engines.SAFE_ALIGNMENT))
        for engine in map(Engine, range(graph.engine_count)):
            try:
                way = self._engine(graph, graph.configure(engine), terms)
            except REFUSALS as error:
                way = Way(engine, self.math_type, (), partial(_ReferenceRunner, self), str(error))
            yield way

    def _way(self, handle: Any, terms: Terms, choice: Any) -> Way:
        """A way that was chosen before."""
        check_unscaled(terms)
        if choice == _STEPWISE:
            return Way(choice, t.CUDNN_FMA_MATH, (), partial(StepwiseRunner, self))
        if isinstance(choice, Rewritten) and choice.rewrite == _FOLDING and (folded := self._folded):
            return folded._way(handle, terms, choice.choice)._replace(choice=choice)
        if not isinstance(choice, Engine):
            raise ArgumentTypeError(f"a graph runs by an Engine, and {choice!r} is none")
        if handle.device == "cpu":
            if choice != _REFERENCE_ENGINE:
                raise not_supported("cuDNN's engines are not supported on the reference device")
            return Way(choice, t.CUDNN_FMA_MATH, ("reference",), partial(_ReferenceRunner, self))
        graph = self.lowered(handle, max(terms.alignment, engines.SAFE_ALIGNMENT))
        return self._engine(graph, graph.configure(choice), terms)

    @property
    def _folded(self) -> GraphProblem | None:
        """A pointwise graph with neighbouring axes joined, if all its tensors allow that for any."""
        if not all(isinstance(node.operation, Pointwise) for node in self.nodes):
            return None
        folded = tensors.folded(self.tensors, len(self.operands))
        return None if folded is None else replace(self, tensors=folded)

    def _engine(self, graph: OperationGraph, configuration: Configuration, terms: Terms) -> Way:
        first, *others = (node.operation for node in self.nodes)
        operation = first.direction if isinstance(first, Convolve) and not others else "graph"
        return self._finish(engines.engine_way(graph, configuration, self.math_type, operation), terms)

    def _finish(self, way: Way, terms: Terms) -> Way:
        starts = [
            (n, self.tensors[n], node.operation.identity)
            for node in self.nodes
            for n in node.outputs
            if isinstance(node.operation, Reduce) and n is not None and n < len(self.operands)
        ]
        if starts:
            build = way.build
            way = way._replace(build=lambda: _ReducingRunner(build(), starts))
        if terms.alignment < engines.SAFE_ALIGNMENT:
            way = engines.on_copies(way, terms, self.layouts, self.layouts, self.outputs)
        return way


def check_unscaled(terms: Terms) -> None:
    """Refuse the scalars of a plain convolution's plan."""
    if (terms.alpha, terms.beta) != (1, 0):
        raise ArgumentError("a fused plan takes no alpha or beta; its scalars are part of its problem")


class _ReducingRunner:
    """Starts each reduction's output at its identity."""

    def __init__(self, inner: Runner, starts: list[tuple[int, Layout, float]]) -> None:
        self.inner, self.starts, self.workspace_size = inner, starts, inner.workspace_size

    def run(self, handle: Any, addresses: Sequence[int], workspace: int) -> None:
        stream = handle.stream
        for number, layout, identity in self.starts:
            copies.fill(array_at(addresses[number], layout, stream._ordinal), identity, stream)
        self.inner.run(handle, addresses, workspace)


class _ReferenceRunner:
    workspace_size = 0

    def __init__(self, problem: GraphProblem) -> None:
        self.problem = problem

    def run(self, handle: Any, addresses: Sequence[int], workspace: int) -> None:
        problem = self.problem
        arrays = [x.at(address) for x, address in zip(problem.layouts, addresses, strict=True)]
        with np.errstate(all="ignore"), host_memory():
            results = problem.evaluate(*arrays[: -problem.outputs])
            for array, result in zip(arrays[-problem.outputs :], results, strict=True):
                blend(array, result)

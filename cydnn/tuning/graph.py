"""A graph of operations as a value, and the engines that run it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from cydnn._backend import numbering, tensors
from cydnn._backend.engines import MODES, Configuration, Engine, LoweredGraph
from cydnn._backend.execution import TENSOR_LIMIT
from cydnn._backend.numbering import Node
from cydnn._backend.operations import Array, Convolve, Matmul, Pointwise, Reduce
from cydnn._backend.symbolic import Tensor, tensor_of
from cydnn._calls.failures import not_supported
from cydnn._calls.families.common import blend
from cydnn._calls.generated import types as t
from cydnn._calls.options import MATH_TYPE, MathTypeLike
from cydnn.runtime import copies
from cydnn.runtime.arrays import DeviceArray, array_at
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, host_memory
from cydnn.runtime.layouts import Layout
from cydnn.tuning import engines, hazards, stand_ins, trust
from cydnn.tuning.choices import Choice, OwnKernel, Record, Rewritten
from cydnn.tuning.decisions import passing_over
from cydnn.tuning.keys import picked
from cydnn.tuning.problems import Problem
from cydnn.tuning.scratch import Operand, Sample
from cydnn.tuning.stepwise.runner import StepwiseRunner
from cydnn.tuning.ways import REFUSALS, Runner, Terms, Way

if TYPE_CHECKING:
    from cydnn import Handle

Tensors: TypeAlias = Tensor | Sequence[Tensor | None]

_REFERENCE_ENGINE = Engine(0)
_STEPWISE = OwnKernel("stepwise")
_FOLDING = "folding axes"


@dataclass(frozen=True)
class GraphProblem(Problem):
    """Operations in an order that computes each tensor before its use. Make one with `of`.

    Parameters
    ----------
    operands
        The names of the inputs, and then of the outputs.
    outputs
        How many of those are outputs.
    constants
        The numbers that are fixed in the graph.
    tensors
        The layouts of the inputs, the outputs, the constants, and then those that are never stored.
    nodes
        The operations, each with the numbers of its inputs and outputs among `tensors`.
    """

    operands: tuple[str, ...] = field()
    outputs: int
    constants: tuple[float, ...]
    tensors: tuple[Layout, ...]
    nodes: tuple[Node, ...]
    math_type: t.cudnnMathType_t = t.CUDNN_DEFAULT_MATH
    _kind = "GraphProblem"

    @classmethod
    def of(cls, inputs: Tensors, outputs: Tensors, *, math_type: MathTypeLike | None = None) -> Self:
        """The problem of all that computes `outputs` from `inputs`.

        Parameters
        ----------
        inputs, outputs
            A tensor of `cydnn.graph`, or a list of them. A plan takes their arrays in this order.
        math_type
            As in `ConvolutionDescriptor`. By default it is that of the graph's convolution.
        """
        inputs, outputs = _listed(inputs, "inputs"), _listed(outputs, "outputs")
        steps = numbering.steps_to(outputs)
        _check_ends(
            inputs, outputs, [x for step in steps for x in step.inputs if isinstance(x, Tensor)]
        )
        names = [str(x.name or f"input {n}") for n, x in enumerate(inputs)]
        names += [str(x.name or f"output {n}") for n, x in enumerate(outputs)]
        if math_type is None:
            convolutions = (step.operation for step in steps if isinstance(step.operation, Convolve))
            math_type = next((operation.conv.math_type for operation in convolutions), "default")
        numbered = numbering.numbered(inputs + outputs, steps)
        if len(names) + len(numbered.constants) > TENSOR_LIMIT:
            raise ArgumentError(f"a graph has at most {TENSOR_LIMIT} inputs, outputs and numbers")
        return cls(tuple(names), len(outputs), *numbered, MATH_TYPE.member(math_type))

    def __str__(self) -> str:
        def words(part: slice) -> str:
            pairs = zip(self.operands[part], self.layouts[part], strict=True)
            return ", ".join(f"{n} {'x'.join(map(str, x.shape))} {x.dtype}" for n, x in pairs)

        steps = ", ".join(str(node.operation) for node in self.nodes)
        return f"{steps}: {words(np.s_[: -self.outputs])} -> {words(np.s_[-self.outputs :])}"

    @property
    def _operands(self) -> tuple[Operand, ...]:
        first_output = len(self.operands) - self.outputs
        return tuple(
            Operand(name, self.tensors[n], written=n >= first_output)
            for n, name in enumerate(self.operands)
        )

    @property
    def flops(self) -> int:
        """The multiplications and additions of its convolutions and matrix products."""
        return sum(
            node.operation.flops(*(self.tensors[n].shape for n in node.inputs if n is not None))
            for node in self.nodes
        )

    def _key(self) -> Record:
        nodes = []
        for node in self.nodes:
            operation = picked(node.operation, node.operation.stored_fields)
            if node.operation.tagged:
                operation["class"] = type(node.operation).__name__
            nodes.append({"operation": operation, **picked(node, "inputs outputs")})
        return {**picked(self, "operands outputs constants tensors math_type"), "nodes": nodes}

    def _keywords(self) -> Record:
        symbols = numbering.symbolic(self._numbered, len(self.operands))
        named = [tensor.set(name=name) for tensor, name in zip(symbols, self.operands, strict=False)]
        inputs, outputs = named[: -self.outputs], named[-self.outputs :]
        return {"inputs": inputs, "outputs": outputs, "math_type": MATH_TYPE.word(self.math_type)}

    @property
    def _numbered(self) -> numbering.Numbered:
        return numbering.Numbered(self.constants, self.tensors, self.nodes)

    @property
    def _expanded(self) -> GraphProblem:
        """The same graph in primitive operations."""
        return replace(self, **numbering.expanded(self._numbered, len(self.operands))._asdict())

    def evaluate(self, *inputs: ArrayLike) -> list[Array]:
        """The outputs in float64, from NumPy arrays, with no rounding between the operations.

        Parameters
        ----------
        *inputs
            A NumPy array for each of the graph's inputs, in their order.
        """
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
        outputs = self.evaluate(*(array.to_host() for array in inputs))
        return [Sample((), values, output) for output, values in enumerate(outputs)]

    def lowered(self, handle: Handle, alignment: int) -> LoweredGraph:
        """The graph as descriptors of cuDNN's backend.

        Parameters
        ----------
        alignment
            The number of bytes that the address of every array will be a multiple of.
        """
        stored = len(self.operands)
        safe = replace(self, tensors=hazards.safe_tensors(self))
        plain = numbering.turned_inputs(safe._expanded._numbered, stored - self.outputs, stored)
        return replace(self, **plain._asdict())._lowered(handle, alignment)

    def _lowered(self, handle: Handle, alignment: int) -> LoweredGraph:
        rank = max(3, *(len(layout.shape) for layout in self.tensors))
        layouts = [tensors.with_rank(layout, rank) for layout in self.tensors]
        if rank > 3:
            has_product = any(isinstance(node.operation, Matmul) for node in self.nodes)
            layouts = tensors.in_one_format(layouts, "NCHW" if has_product else "NHWC")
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
        return LoweredGraph(handle, operations, stored, constants)

    def _definition(self, terms: Terms) -> GraphProblem:
        return self._expanded

    def _stand_ins(self) -> Iterator[Problem]:
        return stand_ins.of(self)

    def _ways(self, handle: Handle, terms: Terms, modes: Sequence[int] = MODES) -> Iterator[Way]:
        """The engines, in the heuristics' order."""
        check_unscaled(terms)
        if handle.device == "cpu":
            yield self._way(handle, terms, _REFERENCE_ENGINE)
            return
        with passing_over("cuDNN's engines", self):
            graph = self.lowered(handle, max(terms.alignment, engines.SAFE_ALIGNMENT))
            for configuration in graph.suggestions(modes):
                yield self._engine(graph, configuration, terms)

    def _last_resorts(
        self, handle: Handle, terms: Terms, owner: Problem | None = None
    ) -> Iterator[Way]:
        """Every engine with its default knobs, which if it refuses gives cuDNN's reason.

        If cuDNN takes the graph and is not trusted with it, the graph's folded form, and our kernel.
        """
        if handle.device != "cpu" and not trust.has_refused(handle, owner or self):
            yield from self._every_engine(handle, terms)
        if trust.has_refused(handle, owner or self) or hazards.misread_broadcast(self):
            if folded := self._folded:
                for way in folded._ways(handle, terms):
                    yield way._replace(choice=Rewritten(_FOLDING, way.choice))
            yield self._way(handle, terms, _STEPWISE)

    def _every_engine(self, handle: Handle, terms: Terms) -> Iterator[Way]:
        graph = self.lowered(handle, max(terms.alignment, engines.SAFE_ALIGNMENT))
        for engine in map(Engine, range(graph.engine_count)):
            try:
                way = self._engine(graph, graph.configure(engine), terms)
            except REFUSALS as error:
                way = Way(engine, self.math_type, (), partial(_ReferenceRunner, self), str(error))
            yield way

    def _way(self, handle: Handle, terms: Terms, choice: Choice | int) -> Way:
        """A way that was chosen before."""
        check_unscaled(terms)
        if choice == _STEPWISE:
            return Way(choice, t.CUDNN_FMA_MATH, (), partial(StepwiseRunner, self._expanded))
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

    def _engine(self, graph: LoweredGraph, configuration: Configuration, terms: Terms) -> Way:
        first, *others = (node.operation for node in self.nodes)
        operation = first.direction if isinstance(first, Convolve) and not others else "graph"
        return self._finish(engines.engine_way(graph, configuration, self.math_type, operation), terms)

    def _finish(self, way: Way, terms: Terms) -> Way:
        way = way._replace(forbidden=way.forbidden or hazards.misread_broadcast(self))
        safe = hazards.safe_layouts(self)
        starts = [
            (n, safe[n], node.operation.identity)
            for node in self._expanded.nodes
            for n in node.outputs
            if isinstance(node.operation, Reduce) and n is not None and n < len(self.operands)
        ]
        if starts:
            build = way.build
            way = way._replace(build=lambda: _ReducingRunner(build(), starts))
        if terms.alignment < engines.SAFE_ALIGNMENT or hazards.needs_copies(self):
            way = engines.on_copies(way, terms, self.layouts, safe, self.outputs)
        return way


class GraphBacked(Problem):
    """A problem that needs to give only its graph, its key and its keywords."""

    @property
    @abstractmethod
    def _graph(self) -> GraphProblem: ...

    @property
    def _operands(self) -> tuple[Operand, ...]:
        return self._graph._operands

    @property
    def flops(self) -> int:
        """The multiplications and additions of its convolutions and matrix products."""
        return self._graph.flops

    def _definition(self, terms: Terms) -> GraphProblem:
        return self._graph._expanded

    def _ways(self, handle: Handle, terms: Terms) -> Iterator[Way]:
        return self._graph._ways(handle, terms)

    def _last_resorts(self, handle: Handle, terms: Terms) -> Iterator[Way]:
        return self._graph._last_resorts(handle, terms, self)

    def _way(self, handle: Handle, terms: Terms, choice: Choice | int) -> Way:
        return self._graph._way(handle, terms, choice)

    def _samples(self, inputs: Sequence[DeviceArray]) -> list[Sample]:
        return self._graph._samples(inputs)


def _listed(tensors: Tensors, what: str) -> list[Tensor]:
    given = tensors if isinstance(tensors, Sequence) else [tensors]
    return [tensor_of(x, f"OperationGraph: {what}") for x in given if x is not None]


def _check_ends(inputs: list[Tensor], outputs: list[Tensor], read: list[Tensor]) -> None:
    if not outputs or len({*inputs, *outputs}) < len(inputs) + len(outputs):
        raise ArgumentError("a graph needs an output, and no tensor twice among its inputs and outputs")
    given = [x for x in read if x._step is None and x._value is None]
    faults = {
        "is computed, so it is no input": [x for x in inputs if x._step],
        "is not computed, so it is no output": [x for x in outputs if not x._step],
        "is needed, and is not among the inputs": [x for x in given if x not in inputs],
        "is an input that no output needs": [x for x in inputs if x not in given],
        "is an output whose elements overlap": [x for x in outputs if x.layout.overlaps],
        "is an output, so it needs a number's type": [x for x in outputs if x.dtype.kind == "b"],
    }
    for words, faulty in faults.items():
        if faulty:
            raise ArgumentError(f"OperationGraph: {faulty[0]} {words}")


def check_unscaled(terms: Terms) -> None:
    """Refuse the scalars of a plain convolution's plan."""
    if (terms.alpha, terms.beta) != (1, 0):
        raise ArgumentError("a fused plan takes no alpha or beta; its scalars are part of its problem")


class _ReducingRunner:
    """Starts each reduction's output at its identity."""

    def __init__(self, inner: Runner, starts: list[tuple[int, Layout, float]]) -> None:
        self.inner, self.starts, self.workspace_size = inner, starts, inner.workspace_size

    def run(self, handle: Handle, addresses: Sequence[int], workspace: int) -> None:
        stream = handle.stream
        for number, layout, identity in self.starts:
            copies.fill(array_at(addresses[number], layout, stream._ordinal), identity, stream)
        self.inner.run(handle, addresses, workspace)


class _ReferenceRunner:
    workspace_size = 0

    def __init__(self, problem: GraphProblem) -> None:
        self.problem = problem

    def run(self, handle: Handle, addresses: Sequence[int], workspace: int) -> None:
        problem = self.problem
        arrays = [x.at(address) for x, address in zip(problem.layouts, addresses, strict=True)]
        with np.errstate(all="ignore"), host_memory():
            results = problem.evaluate(*arrays[: -problem.outputs])
            for array, result in zip(arrays[-problem.outputs :], results, strict=True):
                blend(array, result)

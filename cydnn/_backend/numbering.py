"""Between symbolic tensors and a graph's plain form, in which tensors are numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cydnn._backend.operations import Matmul, Operation, Reshape
from cydnn._backend.symbolic import Composite, Step, Tensor, apply, constant
from cydnn.runtime.arguments import real_type
from cydnn.runtime.layouts import Layout


class Node(NamedTuple):
    """An operation, and the numbers of its tensors."""

    operation: Operation
    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]


class Numbered(NamedTuple):
    """`tensors` are the inputs, the outputs, the constants, and then those that are never stored."""

    constants: tuple[float, ...]
    tensors: tuple[Layout, ...]
    nodes: tuple[Node, ...]


def steps_to(results: Sequence[Tensor]) -> list[Step]:
    """Those that lead to the results, each after the ones that it needs."""
    done: dict[Step, None] = {}
    waiting = [x._step for x in reversed(results) if x._step]
    while waiting:
        needs = [x._step for x in waiting[-1].inputs if isinstance(x, Tensor) and x._step]
        if missing := [step for step in needs if step not in done]:
            waiting += reversed(missing)
        else:
            done[waiting.pop()] = None
    return list(done)


def numbered(
    operands: Sequence[Tensor], steps: Sequence[Step], unread: Sequence[Tensor] = ()
) -> Numbered:
    """The plain form. `unread` are results that nothing uses, and must be computed all the same."""
    sums = real_type(*(x.dtype for x in operands))
    arguments = {
        step: [constant(x, sums) if isinstance(x, float) else x for x in step.inputs] for step in steps
    }
    read = dict.fromkeys(x for inputs in arguments.values() for x in inputs if x is not None)
    constants = {x: x._value for x in read if x._value is not None}
    between = [x for x in (*read, *unread) if x not in operands and x not in constants]
    typed = {x for step in steps if step.operation.typed_inputs for x in step.inputs}
    layouts = [x.layout for x in (*operands, *constants)]
    for x in between:
        keeps_type = x._typed or x in typed or x.dtype.kind == "b"
        layouts.append(x.layout if keeps_type else x.layout._replace(dtype=sums))
    numbers: dict[Tensor | None, int] = {x: n for n, x in enumerate((*operands, *constants, *between))}
    nodes = (
        Node(step.operation, tuple(map(numbers.get, inputs)), tuple(map(numbers.get, step.outputs)))
        for step, inputs in arguments.items()
    )
    return Numbered(tuple(constants.values()), tuple(layouts), tuple(nodes))


def symbolic(graph: Numbered, operand_count: int, expand: bool = False) -> list[Tensor]:
    """The inverse of `numbered`. The unused results of operations that it may `expand` come last."""
    tensors = [Tensor._of(layout) for layout in graph.tensors]
    for tensor, value in zip(tensors[operand_count:], graph.constants, strict=False):
        tensor._value = value
    for operation, input_numbers, output_numbers in graph.nodes:
        inputs = [None if n is None else tensors[n] for n in input_numbers]
        composite = operation if expand and isinstance(operation, Composite) else None
        results = composite.expand(*inputs) if composite else apply(operation, *inputs)
        for number, result in zip(output_numbers, results, strict=True):
            if number is not None:
                result.layout, result._typed, tensors[number] = graph.tensors[number], True, result
            elif composite:
                tensors.append(result)
    return tensors


def expanded(graph: Numbered, operand_count: int) -> Numbered:
    """The same graph with each composite operation replaced by its primitive ones."""
    if not any(isinstance(node.operation, Composite) for node in graph.nodes):
        return graph
    tensors = symbolic(graph, operand_count, expand=True)
    operands, unread = tensors[:operand_count], tensors[len(graph.tensors) :]
    return numbered(operands, steps_to(unread + operands), unread)


def turned_inputs(graph: Numbered, input_count: int, operand_count: int) -> Numbered:
    """The same graph, where an input that only a product reads, through a transpose, is declared
    transposed. No engine takes that transpose as an operation.
    """
    tensors, nodes = list(graph.tensors), list(graph.nodes)
    for node in graph.nodes:
        source, view = node.inputs[0], node.outputs[0]
        if (
            not (isinstance(node.operation, Reshape) and node.operation.axes)
            or source is None
            or view is None
        ):
            continue
        readers = [other for other in nodes if other != node and {source, view} & {*other.inputs}]
        is_plain = all(isinstance(x.operation, Matmul) and source not in x.inputs for x in readers)
        as_read = node.operation.layouts([], tensors[source])
        if source < input_count and view >= operand_count and is_plain and [tensors[view]] == as_read:
            tensors[source] = tensors[view]
            nodes = [
                other._replace(inputs=tuple(source if n == view else n for n in other.inputs))
                for other in nodes
                if other != node
            ]
    return graph._replace(tensors=tuple(tensors), nodes=tuple(nodes))

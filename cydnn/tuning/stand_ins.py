"""Graphs that show what an engine reads, for a graph whose own operations can hide that from a trial.

Engines go wrong in their addresses and in the edges of their tiles, whatever they compute there. But
random numbers never make `where(x > 100, b, x)` show b. A stand-in has the graph's tensors, and
operations that let every operand show.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from cydnn._backend.numbering import Node
from cydnn._backend.operations import Convolve, Index, Matmul, Pointwise, Reduce, Resample, Reshape
from cydnn.runtime.arguments import real_type
from cydnn.runtime.layouts import Ints, Layout

if TYPE_CHECKING:
    from cydnn import GraphProblem

_GENERAL = Convolve | Index | Matmul | Pointwise | Reduce | Resample | Reshape
_HIDING = "cmp_", "logical_", "binary_select", "min", "max", "ceil", "floor", "mod", "relu_backward"
_IDENTITY, _MUL, _SIGMOID = map(Pointwise, ("identity", "mul", "sigmoid"))


def of(graph: GraphProblem) -> Iterator[GraphProblem]:
    """Those that the graph needs. Attention and norms get none: their engines take fixed patterns."""
    operations = [node.operation for node in graph.nodes]
    is_attention = sum(isinstance(operation, Matmul) for operation in operations) > 1
    if is_attention or not all(isinstance(operation, _GENERAL) for operation in operations):
        return
    products = _of_products(graph)
    if products != graph and any(_can_hide(graph, node) for node in graph.nodes):
        yield products
    if len(operations) > 1 and any(isinstance(operation, Reduce) for operation in operations):
        yield _counting(products)


def _can_hide(graph: GraphProblem, node: Node) -> bool:
    """Whether it can drop an operand. A lone number can, by its size or by the sign that it draws."""
    operation = node.operation
    if not isinstance(operation, Pointwise):
        return isinstance(operation, Reduce)
    has_number = any(graph.tensors[number].size == 1 for number in _inputs(node))
    return has_number or bool(operation.settings) or operation.mode.startswith(_HIDING)


def _of_products(graph: GraphProblem) -> GraphProblem:
    """Each pointwise operation multiplies its operands, each reduction adds, and each number is 1."""
    tensors, nodes = list(graph.tensors), []
    for node in graph.nodes:
        if isinstance(node.operation, Pointwise | Index):
            nodes += _multiplying(graph, node, tensors)
        elif isinstance(node.operation, Reduce):
            nodes.append(node._replace(operation=Reduce("add", node.operation.axes)))
        else:
            nodes.append(node)
    ones = (1.0,) * len(graph.constants)
    return replace(graph, constants=ones, tensors=tuple(tensors), nodes=tuple(nodes))


def _multiplying(graph: GraphProblem, node: Node, tensors: list[Layout]) -> list[Node]:
    """Nodes in the place of a pointwise one. It changes `tensors` to suit them."""
    inputs, (result,) = _inputs(node), node.outputs
    assert result is not None
    if result >= len(graph.operands) and tensors[result].dtype.kind in "biu":
        tensors[result] = _virtual(graph, tensors[result].shape, tensors[result])
    if len(inputs) < 3:
        return [node._replace(operation=_MUL if len(inputs) == 2 else _IDENTITY)]
    *pair, smallest = sorted(inputs, key=lambda number: -tensors[number].size)
    shape = np.broadcast_shapes(*(tensors[number].shape for number in pair))
    tensors.append(_virtual(graph, shape, tensors[result]))
    product = len(tensors) - 1
    return [Node(_MUL, tuple(pair), (product,)), Node(_MUL, (product, smallest), (result,))]


def _counting(graph: GraphProblem) -> GraphProblem:
    """Each sum is of sigmoids. None is 0, so the padding of a tile shows if an engine adds it."""
    tensors, nodes = list(graph.tensors), []
    for node in graph.nodes:
        if isinstance(node.operation, Reduce):
            terms = tensors[_inputs(node)[0]]
            tensors.append(_virtual(graph, terms.shape, terms))
            nodes.append(Node(_SIGMOID, node.inputs, (len(tensors) - 1,)))
            node = node._replace(inputs=(len(tensors) - 1,))
        nodes.append(node)
    return replace(graph, tensors=tuple(tensors), nodes=tuple(nodes))


def _virtual(graph: GraphProblem, shape: Ints, like: Layout) -> Layout:
    """A tensor that is never stored, in the type of the graph's sums and the format of another."""
    channels_last = len(shape) == len(like.shape) > 3 and like.order[-1] == 1
    sums = real_type(*(layout.dtype for layout in graph.layouts))
    return Layout.packed(sums, shape, "NHWC" if channels_last else "NCHW")


def _inputs(node: Node) -> list[int]:
    return [number for number in node.inputs if number is not None]

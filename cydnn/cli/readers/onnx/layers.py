"""Goes through a graph's nodes, and hands each to the reader of its operator."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from typing import cast

from onnx import NodeProto

from cydnn.cli.readers import left_out
from cydnn.cli.readers.left_out import LeftOut
from cydnn.cli.readers.onnx import attention, convolutions, norms, products, rnns
from cydnn.cli.readers.onnx.contrib import operator_of
from cydnn.cli.readers.onnx.inputs import Sized
from cydnn.cli.readers.onnx.nodes import Layer, Node, UnknownShape
from cydnn.cli.values import Fields, InputError, Warn, at, shown
from cydnn.cli.workload import Request

_READERS = {
    **convolutions.READERS,
    **rnns.READERS,
    **products.READERS,
    **attention.READERS,
    **norms.READERS,
}
_HEAVY = re.compile(
    "(?i)conv(?!ert)|lstm|gru|rnn|matmul|gemm|einsum|attention|attn|norm(?!al$|allike)|moe|[ds]t?ft|"
    "rfft|search$|epcontext"
)


def requests(model: Sized, warn: Warn) -> Iterator[Request]:
    """The layers of a model at one size."""
    graph = model.graph
    graph.compute_shapes()
    nodes = [Node(proto, graph, warn) for proto in graph.nodes]
    patterns = attention.patterns(nodes)
    omitted: Counter[tuple[str, str]] = Counter()
    unknown: list[str] = []
    known = 0
    for index, node in enumerate(nodes):
        if node.operator not in _READERS:
            omitted.update((text, "") for text in _heavy(node.proto))
            continue
        place = f"node {index}"
        try:
            with at(f"{place} ({node.name[:80]})"):
                layers = patterns[node.output] if node.output in patterns else _read(node)
        except UnknownShape:
            unknown.append(node.name)
            continue
        except LeftOut as cause:
            omitted[shown(node.proto.op_type), str(cause)] += 1
            continue
        known += bool(layers)
        growth = model.growth if any(map(graph.is_data, node.proto.input)) else Fraction(1)
        for layer in layers:
            fields = _grown(layer, growth)
            yield Request(layer.kind, fields, node.name, place, keeps_batch=True, size=model.name)
    left_out.tell(omitted, "node", warn)
    if unknown:
        cause_text = "they depend on data, or on an operator that ONNX does not define"
        which = f"{len(unknown)} of {len(unknown) + known} layers, first {shown(unknown[0])}"
        text = f"the shapes of {which}, are not known: "
        text += model.advice() if model.still_open else cause_text
        if not known:
            raise InputError(text)
        warn(f"{text}. They are skipped")


def _read(node: Node) -> list[Layer]:
    """A node's layers, except those that have no element to compute."""
    layers = _READERS[node.operator](node)
    return [layer for layer in layers if not layer.is_empty]


def _heavy(node: NodeProto, within: str = "") -> Iterator[str]:
    """A description of each heavy operator in a node and its bodies."""
    if _HEAVY.search(operator_of(node).rpartition(".")[2]):
        domain = f" of the domain {shown(node.domain)}" if node.domain else ""
        yield f"{shown(node.op_type)}{domain}{within}"
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _heavy(inner, f" inside {shown(node.op_type)}")


def _grown(layer: Layer, growth: Fraction) -> Fields:
    size = layer.fields[layer.grows]
    if not isinstance(size, tuple):
        return layer.fields | {layer.grows: math.ceil(cast("int", size) * growth)}
    shape = list(size)
    # The tokens of a layer norm may come before its batch.
    rows = len(shape) - 1 if layer.fields.get("norm") in ("layer", "rms") else 1
    axis = next((axis for axis in range(rows) if (shape[axis] * growth).denominator == 1), 0)
    shape[axis] = math.ceil(shape[axis] * growth)
    return layer.fields | {layer.grows: tuple(shape)}

"""Graphs that cuDNN accepts and then reads wrongly, or faults on, which no trial can make safe."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cydnn._backend.operations import Convolve, Pointwise, Reshape
from cydnn._calls.families.convolve import DIRECTIONS
from cydnn.runtime.layouts import VECTOR_ALIGNMENT, Layout

if TYPE_CHECKING:
    from cydnn import GraphProblem


def safe_layouts(graph: GraphProblem) -> tuple[Layout, ...]:
    """The layouts in which the engines get the operands. Those that differ are copies."""
    filters = {
        number
        for operation, inputs, outputs in graph.nodes
        if isinstance(operation, Convolve)
        for role, number in zip(DIRECTIONS[operation.direction].roles, inputs + outputs, strict=True)
        if role == "w"
    }
    return tuple(_safe(layout, number in filters) for number, layout in enumerate(graph.layouts))


def safe_tensors(graph: GraphProblem) -> tuple[Layout, ...]:
    """All tensors, with the operands in their safe layouts. A transpose of a copy views that copy."""
    stored = len(graph.operands)
    tensors = [*safe_layouts(graph), *graph.tensors[stored:]]
    for operation, inputs, outputs in graph.nodes:
        if not (isinstance(operation, Reshape) and operation.axes):
            continue
        source, view = inputs[0], outputs[0]
        if source is None or view is None or view < stored:
            continue
        if [tensors[view]] == operation.layouts([], graph.tensors[source]):
            [tensors[view]] = operation.layouts([], tensors[source])
    return tuple(tensors)


def _safe(layout: Layout, is_filter: bool) -> Layout:
    """Engines take any filter for a packed one, and load vectors whatever the strides."""
    steps = [step for size, step in zip(layout.shape, layout.strides, strict=True) if size > 1]
    gaps_keep_vectors = 1 in steps and all(
        step == 1 or step * layout.dtype.itemsize % VECTOR_ALIGNMENT == 0 for step in steps
    )
    if layout.format or (not is_filter and (layout.dense or gaps_keep_vectors)):
        return layout
    if is_filter or layout.overlaps:
        return Layout.packed(layout.dtype, layout.shape, "NHWC" if layout.order[-1] == 1 else "NCHW")
    return layout.compacted()


def misread_broadcast(graph: GraphProblem) -> str | None:
    """Why no engine may run the graph, if so. Beside a convolution, they see the pixels as one axis."""
    if not any(isinstance(node.operation, Convolve) for node in graph.nodes):
        return None
    for operation, inputs, outputs in graph.nodes:
        if isinstance(operation, Pointwise) and outputs[0] is not None:
            whole = graph.tensors[outputs[0]].shape
            for shape in (graph.tensors[number].shape for number in inputs if number is not None):
                pixels = ((1,) * len(whole) + shape)[-len(whole) :][2:]
                if pixels != whole[2:] and max(pixels) > 1:
                    return f"cuDNN misreads an operand of {shape} beside a convolution's {whole}"
    return None

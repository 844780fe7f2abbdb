"""Graphs that cuDNN accepts and then misreads, faults on or hangs on, which no trial can make safe."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cydnn._backend.operations import Convolve, Pointwise, Reshape
from cydnn._backend.tensors import with_rank
from cydnn._calls.families.convolve import DIRECTIONS
from cydnn.runtime.layouts import VECTOR_ALIGNMENT, Layout, packed_strides

if TYPE_CHECKING:
    from cydnn import GraphProblem


def safe_layouts(graph: GraphProblem) -> tuple[Layout, ...]:
    """The layouts in which the engines get the operands."""
    filters = {
        number
        for operation, inputs, outputs in graph.nodes
        if isinstance(operation, Convolve)
        for role, number in zip(DIRECTIONS[operation.direction].roles, inputs + outputs, strict=True)
        if role == "w"
    }
    layouts = [_safe(layout, number in filters) for number, layout in enumerate(graph.layouts)]
    return _safe_for_prologue(graph, layouts)


def needs_copies(graph: GraphProblem) -> bool:
    """Whether a safe layout puts some element of an operand in another place."""
    pairs = zip(graph.layouts, safe_layouts(graph), strict=True)
    return not all(given.has_strides(safe.strides) for given, safe in pairs)


def safe_tensors(graph: GraphProblem) -> tuple[Layout, ...]:
    """All tensors, with the operands in their safe layouts. A transpose of a copy views that copy."""
    stored = len(graph.operands)
    tensors = [*safe_layouts(graph), *_safe_for_prologue(graph, graph.tensors[stored:])]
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


def _safe_for_prologue(graph: GraphProblem, layouts: Sequence[Layout]) -> tuple[Layout, ...]:
    """NHWC layouts, if the graph has a prologue: a pointwise result that a convolution reads.

    With other strides there, even on axes of size 1, Hopper's engine can hang, and the others
    fail to compile.
    """
    results = {n for node in graph.nodes if isinstance(node.operation, Pointwise) for n in node.outputs}
    convolved = {n for node in graph.nodes if isinstance(node.operation, Convolve) for n in node.inputs}
    if results.isdisjoint(convolved):
        return tuple(layouts)
    return tuple(_channels_last(graph, layout) for layout in layouts)


def _channels_last(graph: GraphProblem, layout: Layout) -> Layout:
    whole = _at_full_rank(graph, layout)
    if whole.strides[1] == 1 and whole.strides.count(1) == 1:
        return layout
    added_axes = len(whole.shape) - len(layout.shape)
    return layout._replace(strides=packed_strides(whole.shape, "NHWC")[added_axes:])


def misread_broadcast(graph: GraphProblem) -> str | None:
    """Why no engine may run the graph, if so.

    Beside a convolution they see the batch and the pixels as one axis, the rows of a matrix.
    """
    if not any(isinstance(node.operation, Convolve) for node in graph.nodes):
        return None
    for operation, inputs, outputs in graph.nodes:
        if isinstance(operation, Pointwise) and outputs[0] is not None:
            whole = graph.tensors[outputs[0]]
            for part in (graph.tensors[number] for number in inputs if number is not None):
                if _rows(graph, part) not in (1, _rows(graph, whole)):
                    return f"cuDNN misreads {part.shape} as an operand for {whole.shape}"
    return None


def _rows(graph: GraphProblem, layout: Layout) -> int:
    return layout.size // _at_full_rank(graph, layout).shape[1]


def _at_full_rank(graph: GraphProblem, layout: Layout) -> Layout:
    return with_rank(layout, max(len(tensor.shape) for tensor in graph.tensors))

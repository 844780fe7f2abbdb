"""A backend graph's engines as ways to run a problem."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from cydnn._backend.engines import Configuration, LoweredGraph
from cydnn._calls.generated import types as t
from cydnn.runtime.layouts import Layout
from cydnn.tuning import errata
from cydnn.tuning.repacking import RepackingRunner
from cydnn.tuning.ways import Terms, Way

# cuDNN offers engines for less, and some of them fault, which ends the process's use of the GPU.
SAFE_ALIGNMENT = 16


def forbids(allowed: int, math_type: int) -> str | None:
    """Why a problem whose math type is `allowed` may not use `math_type`."""
    if allowed == t.CUDNN_FMA_MATH and math_type != allowed:
        return "math_type 'fma' forbids tensor cores"
    if math_type == t.CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION and allowed != math_type:
        return "it needs math_type 'allow_conversion'"
    return None


def engine_way(graph: LoweredGraph, configuration: Configuration, allowed: int, operation: str) -> Way:
    """An engine, whose notes tell its math type. Its number holds for one `operation`."""
    engine, notes = configuration.engine, configuration.notes
    math_type = t.CUDNN_TENSOR_OP_MATH if "tensor_core" in notes else t.CUDNN_FMA_MATH
    if "down_convert_inputs" in notes:
        math_type = t.CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION
    forbidden = forbids(allowed, math_type)
    if any(note.startswith("requires_") for note in notes):
        forbidden = "it needs reordered filters"
    build = partial(graph.plan, configuration)
    way = Way(engine, math_type, notes, build, forbidden, family=(graph, engine.number))
    return errata.applied(way, graph.handle, operation, engine.number)


def on_copies(
    way: Way, terms: Terms, given: Sequence[Layout], copied: Sequence[Layout], outputs: int = 1
) -> Way:
    """A way for aligned arrays of the `copied` layouts, made to take the `given` ones."""
    return way._replace(
        notes=(*way.notes, "on_copies"),
        build=lambda: RepackingRunner(way.build(), given, copied, outputs, bool(terms.beta)),
    )

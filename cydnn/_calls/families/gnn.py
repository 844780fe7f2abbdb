"""The bounds of the graph network calls' arrays, and the arguments that must go together."""

from __future__ import annotations

from typing import Any

from cydnn._calls.families.causal_conv import packed as packed
from cydnn._calls.generated import types as t
from cydnn.runtime.c_values import is_null
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Layout

Graph = t.cudnnGnnCscGraph_t
Params = t.cudnnGnnMhaParams_t


def indices(index_type: int, *shape: int) -> Layout | None:
    """An array of the graph's ints."""
    if index_type not in (t.CUDNN_DATA_INT32, t.CUDNN_DATA_INT64):
        raise ArgumentError(
            f"graph.idxType must be CUDNN_DATA_INT32 or CUDNN_DATA_INT64, not {index_type!r}"
        )
    return packed(index_type, *shape)


def sources(graph: Graph, data_type: int, width: int) -> Layout | None:
    """A row for each source node."""
    return packed(data_type, graph.nSrcNodes, width)


def targets(graph: Graph, data_type: int, width: int) -> Layout | None:
    """A row for each destination node."""
    return packed(data_type, graph.nDstNodes, width)


def edges(graph: Graph, data_type: int, width: int) -> Layout | None:
    """A row for each edge."""
    return packed(data_type, graph.nIndices, width)


def positions(graph: Graph, operation: int, width: int) -> Layout | None:
    """Where each maximum or minimum came from. Sums and means have none."""
    chooses = operation in (t.CUDNN_GNN_AGG_MAX, t.CUDNN_GNN_AGG_MIN)
    return indices(graph.idxType, graph.nDstNodes, width) if chooses else None


def bases(weights: Any, edge_types: int, count: int) -> Layout | None:
    """The weights of the bases. Without them, their count means nothing."""
    return None if is_null(weights) else packed(t.CUDNN_DATA_FLOAT, edge_types, count)


def combined(
    graph: Graph, weights: Any, edge_types: int, count: int, dim: int, own: int
) -> Layout | None:
    """For each destination, the features of each basis, and then its own."""
    parts = (edge_types if is_null(weights) else count) + bool(own)
    return targets(graph, t.CUDNN_DATA_FLOAT, dim * parts)


def attended(graph: Graph, params: Params, data_type: int, dim: int) -> Layout | None:
    """For each destination, the heads side by side, or their mean."""
    if params.numHeads < 1 or dim % params.numHeads:
        raise ArgumentError(f"params.numHeads is {params.numHeads}, and must divide dimNode, {dim}")
    return targets(graph, data_type, dim if params.concatHeads else dim // params.numHeads)


def scores(graph: Graph, params: Params, *regions: int) -> Layout | None:
    """A float for each head and edge, in each of some regions."""
    return packed(t.CUDNN_DATA_FLOAT, *regions, params.numHeads, graph.nIndices)


def saved_scores(graph: Graph, params: Params, weights: Any) -> Layout | None:
    """Scores that are weighted are saved unweighted too."""
    return scores(graph, params, 2 if is_null(weights) else 3)


def check_own(graph: Graph, own: int) -> None:
    if own and graph.nDstNodes > graph.nSrcNodes:
        raise ArgumentError(
            f"concatOwn reads a source's features for each of the {graph.nDstNodes} destinations, "
            f"and the graph has only {graph.nSrcNodes} sources"
        )


def check_deterministic(graph: Graph, *workspaces: Any) -> None:
    """A workspace selects the deterministic backward pass, which walks the reversed graph."""
    needed = (*workspaces, graph.cscRevOffsets, graph.mapRevToCoo)
    if graph.nIndices and not all(map(is_null, workspaces)) and any(map(is_null, needed)):
        raise ArgumentError(
            "a deterministic backward pass needs every gradient workspace, graph.cscRevOffsets and "
            "graph.mapRevToCoo; give them all, or no workspace"
        )

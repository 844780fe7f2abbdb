"""Norms: the operators, and the arithmetic that older exports write for a layer or an RMS norm."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from cydnn.cli.readers.left_out import LeftOut
from cydnn.cli.readers.onnx.nodes import FLOATS, Layer, Node, Reader, UnknownShape
from cydnn.cli.values import Fields

_CASTS = "Cast", "CastLike", "Identity", "QuantizeLinear", "DequantizeLinear"


def _layer(norm: str, shape: list[int], epsilon: float, fields: Fields) -> list[Layer]:
    fields = fields | {"norm": norm, "input": tuple(shape if shape[1:] else [1, *shape])}
    if (norm, epsilon) != ("rms", float(np.finfo(np.float32).eps)):  # which is the default
        fields["epsilon"] = float(f"{epsilon:.6g}")  # as it was before it became a float32
    return [Layer("normalization", fields, "input")]


def _over_last_axes(node: Node, norm: str, weight: int = 1, epsilon: float = 1e-5) -> list[Layer]:
    """`weight` is the place of that input, which the bias follows."""
    x, axis = node.shape(0), node.integer("axis", -1)
    has_bias = norm == "layer" and bool(node.input(weight + 1))
    fields: Fields = {"dtype": node.dtype(), "bias": has_bias}
    return _layer(norm, [*x[:axis], math.prod(x[axis:])], node.real("epsilon", epsilon), fields)


def _of_embeddings(node: Node) -> list[Layer]:
    shape = [*node.shape(0), node.shape(2)[-1]]
    return _layer("layer", shape, node.real("epsilon", 1e-12), {"dtype": node.dtype(2)})


def _group(node: Node) -> list[Layer]:
    x = node.shape(0, 2, 3, 4, 5)
    groups = node.integer("num_groups", node.integer("groups", 0))
    fields: Fields = {"dtype": node.dtype(), "groups": groups}
    if node.proto.domain == "com.microsoft" and node.integer("channels_last", 1):
        x, fields["format"] = [x[0], x[-1], *x[1:-1]], "NHWC"
    return _layer("group", x, node.real("epsilon", 1e-5), fields)


def _instance(node: Node) -> list[Layer]:
    """It is a group norm. Exporters also write a true one so, between two reshapes."""
    x = node.shape(0, 3, 4, 5)
    groups, before, after = x[1], node.producer(node.input(0)), node.only_consumer()
    if before and after and before.operator == after.operator == "Reshape":
        whole = node.graph.shape(before.input(0))
        is_undone = whole[1:] and whole == node.graph.shape(after.output)
        if is_undone and groups and whole[0] == x[0] and whole[1] % groups == 0 and all(whole):
            x = whole
    return _layer("group", x, node.real("epsilon", 1e-5), {"dtype": node.dtype(), "groups": groups})


def _batch(node: Node) -> list[Layer]:
    if not node.integer("training_mode", 0) and not any(node.proto.output[1:]):
        raise LeftOut("in inference it only scales each channel")
    return _layer("batch", node.shape(0), node.real("epsilon", 1e-5), {"dtype": node.dtype()})


def _uncast(node: Node, name: str) -> str:
    """A value before any change of its type."""
    while (source := node.producer(name)) and source.operator in _CASTS:
        name = source.input(0)
    return name


def _scalar(node: Node, name: str) -> float | None:
    name = _uncast(node, name)
    value = node.graph.value(name) if math.prod(node.graph.shape(name)) == 1 else None
    return None if value is None or value.size != 1 else float(value.item())


def _mean_square(root: Node) -> tuple[Node, str, float] | None:
    """For sqrt(mean(x * x) + epsilon): the node of the mean, x and epsilon."""
    total = root.producer(root.input(0), _CASTS)
    if total is None or total.operator != "Add":
        return None
    for first, second in (0, 1), (1, 0):
        mean = root.producer(total.input(first), _CASTS)
        if mean is None or mean.operator != "ReduceMean":
            continue
        square, epsilon = root.producer(mean.input(0), _CASTS), _scalar(root, total.input(second))
        if square is None or root.graph.is_data(total.input(second)):
            continue
        if epsilon is None or not 0 <= epsilon < 1:  # it is quantised, or in another file
            epsilon = 1e-5
        is_power = square.operator == "Pow" and _scalar(root, square.input(1)) == 2
        x = _uncast(root, square.input(0))
        if is_power or (square.operator == "Mul" and _uncast(root, square.input(1)) == x):
            return mean, x, epsilon
    return None


def _quotient(root: Node, x: str) -> Node | None:
    """The node that divides x by the root, or multiplies it by the root's reciprocal."""
    node, wanted = root.only_consumer(_CASTS), "Div"
    if node and (
        node.operator == "Reciprocal" or (node.operator == "Div" and _scalar(node, node.input(0)) == 1)
    ):
        node, wanted = node.only_consumer(_CASTS), "Mul"
    if node is None or node.operator != wanted:
        return None
    places = (0,) if wanted == "Div" else (0, 1)
    return node if any(_uncast(node, node.input(place)) == x for place in places) else None


def _decomposed(root: Node) -> list[Layer]:
    """x / sqrt(mean(x * x) + epsilon) is an RMS norm, and a layer norm if x is y - mean(y)."""
    if not (found := _mean_square(root)):
        return []
    if not (quotient := _quotient(root, found[1])):
        raise LeftOut("its root mean square is not used as a norm's is")
    (mean, x, epsilon), graph, norm = found, root.graph, "rms"
    if not graph.is_known(x) or not graph.is_known(mean.output):
        raise UnknownShape
    shape, kept = graph.shape(x), graph.shape(mean.output)
    if (difference := root.producer(x)) and difference.operator == "Sub":
        centre, y = root.producer(difference.input(1), _CASTS), _uncast(root, difference.input(0))
        is_own_mean = centre and centre.operator == "ReduceMean" and _uncast(root, centre.input(0)) == y
        if centre and is_own_mean and graph.shape(centre.output) == kept:
            norm, x = "layer", y
    axis = next((i for i, pair in enumerate(zip(shape, kept, strict=False)) if pair[0] != pair[1]), -1)
    if len(kept) != len(shape) or set(kept[axis:]) != {1} or graph.dtype(x) not in FLOATS:
        raise LeftOut("it is part of a norm that is not of floats, over the last axes")
    features = math.prod(shape[axis:])
    weight = quotient.parameter("Mul", features, _CASTS)
    bias = weight and norm == "layer" and weight.parameter("Add", features, _CASTS)
    fields: Fields = {"dtype": FLOATS[graph.dtype(x)], "weight": bool(weight), "bias": bool(bias)}
    return _layer(norm, [*shape[:axis], features], epsilon, fields)


_after_skip = partial(_over_last_axes, weight=2, epsilon=1e-12)
READERS: dict[str, Reader] = {
    "LayerNormalization": partial(_over_last_axes, norm="layer"),
    "RMSNormalization": partial(_over_last_axes, norm="rms"),
    "SimplifiedLayerNormalization": partial(_over_last_axes, norm="rms"),
    "GroupNormalization": _group,
    "InstanceNormalization": _instance,
    "BatchNormalization": _batch,
    "Sqrt": _decomposed,
    "com.microsoft.SkipLayerNormalization": partial(_after_skip, norm="layer"),
    "com.microsoft.SkipSimplifiedLayerNormalization": partial(_after_skip, norm="rms"),
    "com.microsoft.EmbedLayerNormalization": _of_embeddings,
    "com.microsoft.GroupNorm": _group,
    "com.microsoft.SkipGroupNorm": _group,
}

"""Attention: ONNX's operator, ONNX Runtime's, and the two products around a Softmax."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from cydnn.cli.readers.left_out import LeftOut
from cydnn.cli.readers.onnx.contrib import factor
from cydnn.cli.readers.onnx.nodes import Layer, Node, Reader, UnknownShape
from cydnn.cli.readers.onnx.products import gemm
from cydnn.cli.values import Fields

_PRODUCTS = "MatMul", "com.microsoft.FusedMatMul"
_NEUTRAL = "Cast", "CastLike", "Identity", "Reshape", "Dropout", "QuantizeLinear", "DequantizeLinear"
_ON_SCORES = *_NEUTRAL, "Add", "Sub", "Mul", "Div", "Where", "Max", "Tanh"
_MOST_STEPS = 12  # between the first product and the Softmax
_BLOCKING = -1e4  # a bias at or below this is a mask
_UNMASKED = "attention with a bias, or with a mask that is not causal, is timed without it"


class _Heads(NamedTuple):
    """The sizes of q, k or v."""

    batch: int
    heads: int
    length: int
    size: int


class _Mask(NamedTuple):
    """A value that is added to the scores, or that chooses them where it equals `keeps`."""

    name: str
    keeps: bool = True


def _attention(node: Node, q: _Heads, keys: int, v: _Heads, fields: Fields) -> Layer:
    sizes = {"batch": q.batch, "heads": q.heads, "queries": q.length, "head_size": q.size}
    sizes |= {"keys": keys, "key_heads": v.heads, "value_size": v.size}
    if node.real("softcap", 0):
        node.warn("attention with a cap on its scores is timed without it")
    return Layer("attention", {**sizes, **fields})


def _causal(node: Node, masks: Iterable[_Mask], queries: int, keys: int) -> str:
    """The corner of the masks if they are causal. Warns of any other that hides or changes a score."""
    corner = "none"
    for mask in masks:
        if not mask.name:
            continue
        if (key := (mask, queries, keys)) not in node.graph.findings:
            node.graph.findings[key] = _corner(node, mask, queries, keys)
        if not (found := node.graph.findings[key]):
            node.warn(_UNMASKED)
        elif found != "none":
            corner = found
    return corner


def _corner(node: Node, mask: _Mask, queries: int, keys: int) -> str:
    """A causal mask's corner, "none" if it changes nothing, and "" for any other."""
    value = node.graph.value(mask.name, unpadded=True)
    if value is None or value.shape[-1:] not in ((), (1,), (keys,)):
        return ""
    if node.graph.has_assumed_masks:
        node.warn("the model's mask of padding is taken to hide nothing")
    if value.dtype == bool:
        seen = value == mask.keeps
    elif np.all((value == 0) | (value <= _BLOCKING)):
        seen = value == 0
    else:
        return ""
    if seen.all():
        return "none"
    for corner, offset in ("top_left", 0), ("bottom_right", keys - queries):
        if seen.shape[-2:] == (queries, keys) and np.all(seen == np.tri(queries, keys, offset, bool)):
            return corner
    return ""


def _split(node: Node, place: int, heads: int) -> _Heads:
    """An input that is (batch, heads, length, size), or has its heads side by side in each token."""
    shape = node.shape(place, 3, 4)
    if len(shape) == 4:
        return _Heads(*shape)
    if heads < 1 or shape[2] % heads:
        raise LeftOut(f"its {heads} heads do not divide its width of {shape[2]}")
    return _Heads(shape[0], heads, shape[1], shape[2] // heads)


def _past(node: Node, place: int) -> int:
    """The length of a cache of keys."""
    return node.shape(place, 4, 5)[-2] if node.input(place) else 0


def _standard(node: Node) -> list[Layer]:
    q = _split(node, 0, node.integer("q_num_heads", 0))
    v = _split(node, 2, node.integer("kv_num_heads", 0))
    keys = v.length + _past(node, 4)
    causal = _causal(node, [_Mask(node.input(3))], q.length, keys)
    order = "BSHD" if len(node.shape(0)) == 3 else _order(node, node.input(0))
    fields: Fields = {"dtype": node.dtype(), "order": order}
    if node.integer("is_causal", 0):
        causal = "bottom_right" if node.input(4) or node.input(6) else "top_left"
    if causal != "none" and node.integer("left_window_size", -1) >= 0:
        fields["window"] = node.integer("left_window_size", -1) + 1
    elif max(node.integer(f"{side}_window_size", -1) for side in ("left", "right")) >= 0:
        node.warn(_UNMASKED)
    return [_attention(node, q, keys, v, fields | {"causal": causal})]


def _runtime_fields(node: Node, queries: int, keys: int, padding: int, bias: int | None) -> Fields:
    """What ONNX Runtime's operators share. `padding` and `bias` are the places of those inputs."""
    if node.input(padding):
        node.warn("the model's mask of padding is taken to hide nothing")
    causal = _causal(node, [] if bias is None else [_Mask(node.input(bias))], queries, keys)
    return {"causal": "bottom_right" if node.integer("unidirectional", 0) else causal, "order": "BSHD"}


def _with_projection(node: Node, is_quantised: bool = False) -> list[Layer]:
    """ONNX Runtime's Attention also multiplies its input by the weights of q, k and v."""
    x, weights, heads = node.shape(0, 3), node.shape(1, 2), node.integer("num_heads", 0)
    widths = node.integers("qkv_hidden_sizes", 3, weights[1] // 3)
    if heads < 1:
        raise LeftOut("it has no heads")
    q, v = (_Heads(x[0], heads, x[1], widths[place] // heads) for place in (0, 2))
    keys = x[1] + _past(node, 8 if is_quantised else 4)
    fields = _runtime_fields(node, x[1], keys, *((5, None) if is_quantised else (3, 5)))
    projection = gemm(
        node, x, weights, {"dtype": node.factors_dtype(0, 1), "bias": bool(node.input(2))}
    )
    fields["dtype"] = node.dtype(3 if is_quantised else 0)
    return [projection, _attention(node, q, keys, v, fields)]


def _multi_head(node: Node) -> list[Layer]:
    """Its first input may pack q, k and v, or its second k and v, in five axes."""

    def packed(place: int) -> _Heads:
        batch, length, heads, _, size = node.shape(place, 5)
        return _Heads(batch, heads, length, size)

    heads = node.integer("num_heads", 0)
    if not node.input(1):
        q = v = packed(0)
    else:
        q, v = _split(node, 0, heads), _split(node, 2, heads) if node.input(2) else packed(1)
    keys = v.length + _past(node, 6)
    fields = _runtime_fields(node, q.length, keys, 4, 5)
    return [_attention(node, q, keys, v, fields | {"dtype": node.dtype()})]


def _group_query(node: Node) -> list[Layer]:
    heads, key_heads = node.integer("num_heads", 0), node.integer("kv_num_heads", 0)
    if node.input(1):
        q, v = _split(node, 0, heads), _split(node, 2, key_heads)
    else:
        packed = _split(node, 0, heads + 2 * key_heads)
        q, v = packed._replace(heads=heads), packed._replace(heads=key_heads)
    keys = v.length + _past(node, 3)
    causal = _causal(node, [_Mask(node.input(10))], q.length, keys)
    fields: Fields = {"dtype": node.dtype(), "order": "BSHD", "causal": causal}
    if node.integer("causal", 1):
        fields["causal"] = "bottom_right"
        if (window := node.integer("local_window_size", -1)) > 0:
            fields["window"] = window
    return [_attention(node, q, keys, v, fields)]


def _order(node: Node, q: str) -> str:
    source = node.producer(q, through=("Mul", "Div", "Cast"))
    is_by_token = source and source.operator == "Transpose" and "perm" in source.attributes
    return (
        "BSHD" if source and is_by_token and source.attributes["perm"].ints == [0, 2, 1, 3] else "BHSD"
    )


def patterns(nodes: Iterable[Node]) -> dict[str, list[Layer]]:
    """The layers that stand for the products around each Softmax, by the names of their outputs."""
    found: dict[str, list[Layer]] = {}
    for softmax in (node for node in nodes if node.operator == "Softmax"):
        scores, second = _scores(softmax, softmax.input(0), _MOST_STEPS), _weighted_sum(softmax)
        if scores and second and scores[0].output not in found:
            with suppress(UnknownShape, LeftOut):  # the products then speak for themselves
                if layer := _pattern(*scores, softmax, second):
                    found[scores[0].output], found[second.output] = [layer], []
    return found


def _scores(node: Node, name: str, steps: int) -> tuple[Node, list[_Mask]] | None:
    """The product that a value comes from, if nothing else reads it, and the masks on the way."""
    source = node.producer(name)
    if source is None or not steps or source.only_consumer() is None:
        return None
    if source.operator in _PRODUCTS:
        return source, []
    if source.operator not in _ON_SCORES:
        return None
    places = {"Add": (0, 1), "Mul": (0, 1), "Where": (1, 2)}.get(source.operator, (0,))
    for place in places:
        if found := _scores(node, source.input(place), steps - 1):
            product, masks = found
            if source.operator in ("Add", "Sub"):
                masks.append(_Mask(source.input(1 - place)))
            elif source.operator == "Where":
                masks.append(_Mask(source.input(0), keeps=place == 1))
            return product, masks
    return None


def _weighted_sum(softmax: Node) -> Node | None:
    """The product that alone reads the probabilities, as its first factor."""
    node, readers = softmax, softmax.consumers()
    is_guarded = sorted(reader.operator for reader in readers) == ["IsNaN", "Where"]
    if is_guarded and softmax.output not in softmax.graph.outputs:  # PyTorch zeroes hidden rows so
        node = next(reader for reader in readers if reader.operator == "Where")
    while (reader := node.only_consumer()) and reader.operator in _NEUTRAL:
        node = reader
    return (
        reader if reader and reader.operator in _PRODUCTS and reader.input(0) == node.output else None
    )


def _pattern(first: Node, masks: list[_Mask], softmax: Node, second: Node) -> Layer | None:
    def factors(node: Node) -> list[list[int]]:
        numbers = {name: attribute.i for name, attribute in node.attributes.items()}
        return [factor(node.shape(place, 3, 4, 5, 6), numbers, side) for place, side in enumerate("AB")]

    (q, k), (probabilities, v), scores = factors(first), factors(second), softmax.shape(0)
    graph, sides = first.graph, [q[-2], k[-1]]
    axis = softmax.integer("axis", -1 if graph.opset >= 13 else 1)
    queries, values = (_Heads(math.prod(x[:-3]), x[-3], *x[-2:]) for x in (q, v))
    conditions = (
        axis in (-1, len(scores) - 1),
        scores[-2:] == probabilities[-2:] == sides == [q[-2], v[-2]] and q[-1] == k[-2],
        math.prod(q[:-2]) == math.prod(scores[:-2]) == math.prod(probabilities[:-2]) > 0,
        k[:-2] == v[:-2] and values.batch == queries.batch and values.heads in (1, queries.heads),
        graph.is_data(first.input(1)) and graph.is_data(second.input(1)),
        min(*sides, q[-1], v[-1]) > 0,
    )
    if not all(conditions):
        return None
    if len(q) == 3 and values.heads == queries.heads:  # the heads are part of the batch
        queries, values = (x._replace(batch=x.heads, heads=1) for x in (queries, values))
    if first.factors_dtype(0, 1) == "int8":
        first.warn(f"quantised attention is timed in {softmax.dtype()}")
    fields: Fields = {"dtype": first.dtype(), "order": _order(first, first.input(0))}
    return _attention(first, queries, k[-1], values, fields | {"causal": _causal(first, masks, *sides)})


READERS: dict[str, Reader] = {
    "Attention": _standard,
    "com.microsoft.Attention": _with_projection,
    "com.microsoft.QAttention": partial(_with_projection, is_quantised=True),
    "com.microsoft.MultiHeadAttention": _multi_head,
    "com.microsoft.GroupQueryAttention": _group_query,
}

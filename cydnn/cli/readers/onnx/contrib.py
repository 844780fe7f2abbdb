"""The shapes that ONNX Runtime's own operators give, which ONNX's inference does not know."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np
from onnx import NodeProto

STANDARD = ("", "ai.onnx")  # the domains of ONNX's own operators
# Those whose output is that of a standard operator, with the places of that one's inputs.
ALIASES = {
    "com.microsoft.FusedConv": ("Conv", (0, 1)),
    "com.microsoft.FusedGemm": ("Gemm", (0, 1)),
    "com.microsoft.GemmFastGelu": ("MatMul", (0, 1)),
    "com.microsoft.QuantizeLinear": ("QuantizeLinear", (0, 1, 2)),
    "com.microsoft.DequantizeLinear": ("DequantizeLinear", (0, 1, 2)),
}
_KEEP_SHAPE = re.compile(
    r"(Simplified)?LayerNormalization|com\.microsoft\.((Bias|Fast|Quick)?Gelu|Bias(Add|Dropout|Softmax)|"
    r"RotaryEmbedding|(Skip)?GroupNorm|Skip(Simplified)?LayerNormalization|"
    r"QLinear(Sigmoid|LeakyRelu|Softmax))"
)


def operator_of(node: NodeProto) -> str:
    """Its type, after its domain unless that is ONNX's own."""
    return str(node.op_type) if node.domain in STANDARD else f"{node.domain}.{node.op_type}"


def outputs(node: NodeProto, shape: Callable[[int], list[int]]) -> dict[int, tuple[list[int], int]]:
    """By each output's place, its shape and the place of an input that has its type.

    `shape` gives an input's by its place. For a node that breaks its operator's rules, or whose
    inputs are not known, this may raise anything.
    """
    operator, x = operator_of(node), shape(0)
    numbers = {attribute.name: attribute.i for attribute in node.attribute}
    if _KEEP_SHAPE.fullmatch(operator):
        residuals = [3] if "LayerN" in operator else [1] if "Skip" in operator else []
        return dict.fromkeys([0, *residuals], (x, 0))
    match operator.removeprefix("com.microsoft.") if node.domain == "com.microsoft" else "":
        case "Attention" | "QAttention":
            given = [size for a in node.attribute if a.name == "qkv_hidden_sizes" for size in a.ints]
            width = given[2] if given else shape(1)[1] // 3
            return {0: ([*x[:2], width], 0 if operator.endswith(".Attention") else 3)}
        case "MultiHeadAttention":
            values = shape(2) if any(node.input[2:3]) else []
            width = x[2] * x[4] if len(x) == 5 else x[2]
            if values:
                width = values[2] if len(values) == 3 else values[1] * values[3]
            return {0: ([*x[:2], width], 0)}
        case "GroupQueryAttention":
            heads, key_heads = numbers["num_heads"], numbers["kv_num_heads"]
            return {0: (x if node.input[1] else [*x[:2], x[2] // (heads + 2 * key_heads) * heads], 0)}
        case "EmbedLayerNormalization":
            return dict.fromkeys((0, 2), ([*x, shape(2)[1]], 2))
        case "BiasSplitGelu":
            return {0: ([*x[:-1], x[-1] // 2], 0)}
        case "MatMulNBits" | "MatMulBnb4":
            return {0: ([*x[:-1], numbers["N"]], 0)}
        case "DynamicQuantizeMatMul" | "MatMulIntegerToFloat":
            return {0: (_product(x, shape(1)), 2)}
        case "FusedMatMul" | "TransposeMatMul":
            a, b = (factor(shape(place), numbers, side) for place, side in enumerate("AB"))
            return {0: (_product(a, b), 0)}
        case "QLinearAdd" | "QLinearMul":
            return {0: (list(np.broadcast_shapes(tuple(x), tuple(shape(3)))), 0)}
        case "QLinearConcat":
            parts, axis = [shape(place) for place in range(2, len(node.input), 3)], numbers["axis"]
            joined = list(parts[0])
            joined[axis] = sum(part[axis] for part in parts)
            return {0: (joined, 2)}
        case "QLinearGlobalAveragePool" if not numbers.get("channels_last"):
            return {0: ([*x[:2], *[1] * len(x[2:])], 0)}
        case "QGemm":
            a, b = factor(x, numbers, "A"), factor(shape(3), numbers, "B")
            return {0: (_product(a, b), 8 if any(node.input[8:]) else 1)}
    return {}


def factor(shape: list[int], numbers: dict[str, int], side: str) -> list[int]:
    """The shape of the factor "A" or "B" as it is multiplied, given the node's integer attributes."""
    if numbers.get(f"transBatch{side}") and len(shape) > 2:
        shape = [*shape[1:-1], shape[0], shape[-1]]
    return [*shape[:-2], *shape[-2:][::-1]] if numbers.get(f"trans{side}") else shape


def _product(a: list[int], b: list[int]) -> list[int]:
    return [*np.broadcast_shapes(tuple(a[:-2]), tuple(b[:-2])), a[-2], b[-1]]

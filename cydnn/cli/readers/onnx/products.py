"""Matrix products: MatMul, Gemm and Einsum, and their fused and quantised forms."""

from __future__ import annotations

import math
import re
from functools import partial

from cydnn.cli.readers.left_out import LeftOut
from cydnn.cli.readers.onnx.contrib import factor
from cydnn.cli.readers.onnx.nodes import Layer, Node, Reader
from cydnn.cli.values import Fields, InputError, shown


def gemm(node: Node, a: list[int], b: list[int], fields: Fields) -> Layer:
    """The product of two shapes as NumPy's matmul takes them. Rows that share one b are one matrix."""
    *a_batch, m, k = a if len(a) > 1 else [1, *a]
    *b_batch, rows, n = b if len(b) > 1 else [*b, 1]
    pairs = list(zip(a_batch[::-1], b_batch[::-1], strict=False))
    if k != rows or any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        raise InputError(f"its factors {shown(a)} and {shown(b)} do not fit")
    longer = max(a_batch, b_batch, key=len)
    batch = math.prod(longer[: len(longer) - len(pairs)]) * math.prod(
        x * y and max(x, y) for x, y in pairs
    )
    has_weights = not node.graph.is_data(node.input(1))
    if math.prod(b_batch) == 1 and str(fields.get("transpose", "N"))[0] == "N":
        m, batch = m * batch, 1
    grows = "batch"
    if batch == 1 and not b_batch:
        grows = "m" if has_weights or node.graph.is_data(node.input(0)) else "n"
    elif batch == 1 and has_weights:
        grows = "m"
    return Layer("gemm", fields | {"m": m, "n": n, "k": k, "batch": batch}, grows)


def _is_transposed(node: Node, place: int) -> bool:
    """Whether a factor comes from a Transpose of its last two axes, which a product does for free."""
    source = node.producer(node.input(place))
    if source is None or source.operator != "Transpose":
        return False
    rank = len(node.shape(place))
    order = source.attributes["perm"].ints if "perm" in source.attributes else range(rank)[::-1]
    return rank > 1 and list(order) == [*range(rank - 2), rank - 1, rank - 2]


def _product(node: Node, second: int = 1, bias: int | None = None) -> list[Layer]:
    """`second` and `bias` are the places of those inputs."""
    numbers = {name: attribute.i for name, attribute in node.attributes.items()}
    a, b = factor(node.shape(0), numbers, "A"), factor(node.shape(second), numbers, "B")
    transpose = "".join(
        "T" if bool(numbers.get(f"trans{side}")) != _is_transposed(node, place) else "N"
        for side, place in (("A", 0), ("B", second))
    )
    if len(b) == 2 and len(a) > 2:  # its rows are copied together, and make one large product
        transpose = "N" + transpose[1]
    is_dynamic = node.operator.endswith("DynamicQuantizeMatMul")
    dtype = "int8" if is_dynamic else node.factors_dtype(0, second)
    has_bias = bool(node.parameter("Add", b[-1]) if bias is None else node.input(bias))
    return [gemm(node, a, b, {"transpose": transpose, "dtype": dtype, "bias": has_bias})]


def _packed_weights(node: Node) -> list[Layer]:
    node.warn(f"products with weights of a few bits are timed in {node.dtype()}")
    b = [node.integer("K", 0), node.integer("N", 0)]
    has_bias = bool(node.input(5) or node.parameter("Add", b[-1]))
    return [gemm(node, node.shape(0), b, {"transpose": "NT", "dtype": node.dtype(), "bias": has_bias})]


def _einsum(node: Node) -> list[Layer]:
    equation = node.text("equation").replace(" ", "")
    if "," not in equation:
        return []
    found = re.fullmatch(r"([a-zA-Z.]+),([a-zA-Z.]+)->([a-zA-Z.]*)", equation)
    if not found:
        raise LeftOut("it is not a product of two factors with a stated result")
    sizes: dict[str, int] = {}
    axes = []
    for place in 0, 1:
        shape, term = node.shape(place), found[place + 1]
        unnamed = len(shape) - len(term.replace("...", ""))
        term = term.replace("...", "9876543210"[10 - unnamed :])
        if len(set(term)) != len(shape) or len(term) != len(shape):
            raise LeftOut("it repeats an axis")
        sizes |= {axis: max(size, sizes.get(axis, 0)) for axis, size in zip(term, shape, strict=True)}
        axes.append({axis for axis, size in zip(term, shape, strict=True) if size != 1})
    a, b = axes
    kept = set(found[3].replace("...", "0123456789"))
    if not a & b - kept:
        return []  # with nothing to sum, it is pointwise
    roles = {"m": a - b & kept, "n": b - a & kept, "k": a & b - kept, "batch": a & b & kept}
    fields: Fields = {name: math.prod(sizes[axis] for axis in role) for name, role in roles.items()}
    is_data = [node.graph.is_data(node.input(place)) for place in (0, 1)]
    grows = "batch" if all(is_data) else "m" if is_data[0] else "n"
    return [Layer("gemm", fields | {"dtype": node.factors_dtype(0, 1)}, grows)]


READERS: dict[str, Reader] = {
    "MatMul": _product,
    "MatMulInteger": _product,
    "QLinearMatMul": partial(_product, second=3),
    "Gemm": partial(_product, bias=2),
    "Einsum": _einsum,
    "com.microsoft.FusedMatMul": _product,
    "com.microsoft.TransposeMatMul": _product,
    "com.microsoft.FusedGemm": partial(_product, bias=2),
    "com.microsoft.GemmFastGelu": partial(_product, bias=2),
    "com.microsoft.QGemm": partial(_product, second=3, bias=6),
    "com.microsoft.DynamicQuantizeMatMul": partial(_product, bias=4),
    "com.microsoft.MatMulIntegerToFloat": partial(_product, bias=6),
    "com.microsoft.MatMulNBits": _packed_weights,
    "com.microsoft.MatMulBnb4": _packed_weights,
}

"""Convolutions, with their transposed and quantised forms."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from cydnn.cli import values
from cydnn.cli.readers.onnx.nodes import Layer, Node, Reader, UnknownShape
from cydnn.cli.values import Fields, InputError, shown


def _convolution(node: Node, weights: int = 1) -> list[Layer]:
    """`weights` is the place of that input."""
    x, w = (node.graph.shape(node.input(place)) for place in (0, weights))
    groups = node.integer("group", 1)
    if not x or not w or min(x[2:] + w) < 1:
        raise UnknownShape
    if not 3 <= len(x) == len(w) <= 5:
        raise InputError(f"its input {shown(x)} and its weights {shown(w)} need 3, 4 or 5 axes each")
    axes, transposed = len(x) - 2, node.operator == "ConvTranspose"
    stride, dilation = node.integers("strides", axes, 1), node.integers("dilations", axes, 1)
    pads, rule = node.integers("pads", 2 * axes, 0), node.text("auto_pad") or "NOTSET"
    if rule not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise InputError(f"auto_pad is {shown(rule)}")
    ends = (pads[:axes], pads[axes:]) if rule == "NOTSET" else ([0] * axes, [0] * axes)
    sizes, reach, channels = x[2:], values.spans(w[2:], dilation), x[1] or w[1] * groups
    if transposed:
        sizes, ends = _transposed(node, stride, reach, ends, rule)
        channels = w[1] * groups
    elif "SAME" in rule:
        ends = values.halves(values.same_padding(sizes, reach, stride))
    fields: Fields = {
        **values.padded((node.batch(x[0]), channels, *sizes), *ends, node.warn),
        "filter": tuple(w),
        "stride": tuple(stride),
        "dilation": tuple(dilation),
        "groups": groups,
        "dtype": node.factors_dtype(0, weights),
        **({"direction": "backward_data"} if transposed else {}),
    }
    if fields["dtype"] == "int8":
        fields |= _in_int8(node, w, groups)
    return [Layer("convolution", fields, "input")]


def _in_int8(node: Node, w: list[int], groups: int) -> Fields:
    """cuDNN's int8 is forward, in NHWC, on channels in fours."""
    is_forward = node.operator != "ConvTranspose"
    if is_forward and len(w) < 5 and w[1] % 4 == 0 and w[0] % (4 * max(groups, 1)) == 0:
        return {"format": "NHWC"}
    node.warn("quantised convolutions that cuDNN lacks in int8 are timed in float16")
    return {"format": "NHWC", "dtype": "float16"}


def _transposed(
    node: Node,
    stride: Sequence[int],
    reach: Sequence[int],
    ends: tuple[list[int], list[int]],
    rule: str,
) -> tuple[list[int], tuple[list[int], list[int]]]:
    """The input and the padding of the convolution whose data gradient this node is."""
    x, extra = node.graph.shape(node.input(0))[2:], node.integers("output_padding", len(stride), 0)
    axes = zip(x, stride, reach, extra, strict=True)
    full = [(size - 1) * step + span + more for size, step, span, more in axes]
    if "output_shape" in node.attributes:
        sizes = node.integers("output_shape", len(stride), 0)
    elif "SAME" in rule:
        sizes = [size * step for size, step in zip(x, stride, strict=True)]
    else:
        return [size - a - b for size, a, b in zip(full, *ends, strict=True)], ends
    return sizes, values.halves([max(a - b, 0) for a, b in zip(full, sizes, strict=True)])


READERS: dict[str, Reader] = {
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "ConvInteger": _convolution,
    "QLinearConv": partial(_convolution, weights=3),
    "com.microsoft.FusedConv": _convolution,
}

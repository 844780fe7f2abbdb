"""An ONNX model's convolutions and RNNs. The values of its weights are not needed."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO, cast

from cydnn.cli import values
from cydnn.cli.readers.sizes import Sizes
from cydnn.cli.values import Fields, InputError, Warn, at, shown
from cydnn.cli.workload import Request

if TYPE_CHECKING:
    from onnx import NodeProto

    from cydnn.cli.readers.onnx_inputs import Sized
    from cydnn.cli.readers.onnx_shapes import Graph
    from cydnn.runtime.layouts import Ints

_DTYPES = {1: "float32", 10: "float16", 11: "float64", 16: "bfloat16"}  # by TensorProto.DataType
_CONVOLUTIONS, _RNNS = ("Conv", "ConvTranspose"), ("LSTM", "GRU", "RNN")
_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"]}
_OPEN_BATCH = "the model leaves its batch open, so it is 1 unless --batch is given"


def recognises(head: bytes) -> bool:
    """Whether it starts as a ModelProto does: a small ir_version, then another of its fields."""
    return bool(re.match(rb"\x08[\x01-\x40][\x12\x1a\x22\x28\x32\x3a\x42]", head))


def requests(stream: BinaryIO, warn: Warn, sizes: Sizes) -> Iterator[Request]:
    """A request for each Conv, ConvTranspose, LSTM, GRU and RNN of the main graph."""
    try:
        import onnx  # noqa: F401
    except ImportError:
        raise InputError("reading an ONNX model needs the extra: pip install 'cydnn[onnx]'") from None
    from cydnn.cli.readers import onnx_inputs, onnx_shapes

    for model in onnx_inputs.sized(onnx_shapes.Model(stream.read()), sizes, warn):
        yield from _requests(model, warn)


def _requests(model: Sized, warn: Warn) -> Iterator[Request]:
    graph, nodes = model.graph, {}
    for index, node in enumerate(graph.nodes):
        if node.op_type in _CONVOLUTIONS + _RNNS and node.domain in ("", "ai.onnx"):
            nodes[f"node {index}"] = node
        else:
            _warn_of_skipped(node, warn)
    if not all(min(graph.shape(x), default=0) for node in nodes.values() for x in node.input[:2]):
        graph.compute_shapes()
    skipped = []
    for place, node in nodes.items():
        name, reader = str(node.name or "".join(map(str, node.output[:1]))), _Node(node, graph, warn)
        with at(f"{place} ({name[:80]})"):
            kind, read = (
                ("rnn", reader.rnn) if node.op_type in _RNNS else ("convolution", reader.convolution)
            )
            if fields := read():
                if kind == "rnn":
                    fields["batch"] = math.ceil(cast("int", fields["batch"]) * model.growth)
                else:
                    batch, *others = cast("Ints", fields["input"])
                    fields["input"] = (math.ceil(batch * model.growth), *others)
                yield Request(kind, fields, name, place, keeps_batch=True)
            else:
                skipped.append(shown(name))
    if skipped:
        cause = (
            model.advice()
            if model.still_open
            else "they depend on data, or on an operator that ONNX does not define"
        )
        which = f"{len(skipped)} of {len(nodes)} layers, first {skipped[0]}"
        text = f"the shapes of {which}, are not known: {cause}"
        if len(skipped) == len(nodes):
            raise InputError(text)
        warn(f"{text}. They are skipped")


def _warn_of_skipped(node: NodeProto, warn: Warn, within: str = "") -> None:
    if re.search("Conv(?!ert)|LSTM|GRU|RNN", str(node.op_type)):
        domain = f" of the domain {shown(node.domain)}" if node.domain else ""
        warn(f"{shown(node.op_type)} nodes{domain}{within} are skipped")
    for attribute in node.attribute:
        for inner in attribute.g.node:
            _warn_of_skipped(inner, warn, f" inside {shown(node.op_type)}")


class _Node:
    """A node with its input and its weights. Its fields are None if their shapes are not known."""

    def __init__(self, node: NodeProto, graph: Graph, warn: Warn) -> None:
        names = [*node.input, "", "", ""][:3]
        self.node, self.warn, self.dtype = node, warn, graph.dtype(names[0])
        self.x, self.w, self.recurrent = map(graph.shape, names)
        self.attributes = {attribute.name: attribute for attribute in node.attribute}

    def _int(self, name: str, default: int) -> int:
        return self.attributes[name].i if name in self.attributes else default

    def _text(self, name: str) -> str:
        return self.attributes[name].s.decode(errors="replace") if name in self.attributes else ""

    def _ints(self, name: str, count: int, default: int) -> list[int]:
        found = list(self.attributes[name].ints) if name in self.attributes else [default] * count
        if len(found) != count:
            raise InputError(f"{name} has {len(found)} values, and needs {count}")
        return found

    def _dtype(self) -> str:
        if self.dtype not in _DTYPES:
            raise InputError(
                f"its input has ONNX's type {self.dtype}, which is not a float of 16 to 64 bits"
            )
        return _DTYPES[self.dtype]

    def _batch(self, size: int) -> int:
        if size < 1:
            self.warn(_OPEN_BATCH)
        return max(size, 1)

    def convolution(self) -> Fields | None:
        x, w, groups = self.x, self.w, self._int("group", 1)
        if not x or not w or min(x[2:] + w) < 1:
            return None
        if not 3 <= len(x) == len(w) <= 5:
            raise InputError(
                f"its input {shown(x)} and its weights {shown(w)} need 3, 4 or 5 axes each"
            )
        axes, transposed = len(x) - 2, self.node.op_type == "ConvTranspose"
        stride, dilation = self._ints("strides", axes, 1), self._ints("dilations", axes, 1)
        pads, rule = self._ints("pads", 2 * axes, 0), self._text("auto_pad") or "NOTSET"
        if rule not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
            raise InputError(f"auto_pad is {shown(rule)}")
        ends = (pads[:axes], pads[axes:]) if rule == "NOTSET" else ([0] * axes, [0] * axes)
        sizes, reach, channels = x[2:], values.spans(w[2:], dilation), x[1] or w[1] * groups
        if transposed:
            sizes, ends = self._transposed(stride, reach, ends, rule)
            channels = w[1] * groups
        elif "SAME" in rule:
            ends = values.halves(values.same_padding(sizes, reach, stride))
        return {
            **values.padded((self._batch(x[0]), channels, *sizes), *ends, self.warn),
            "filter": tuple(w),
            "stride": tuple(stride),
            "dilation": tuple(dilation),
            "groups": groups,
            "dtype": self._dtype(),
            **({"direction": "backward_data"} if transposed else {}),
        }

    def _transposed(
        self, stride: Sequence[int], reach: Sequence[int], ends: tuple[list[int], list[int]], rule: str
    ) -> tuple[list[int], tuple[list[int], list[int]]]:
        """The input and the padding of the convolution whose data gradient this node is."""
        x, extra = self.x[2:], self._ints("output_padding", len(stride), 0)
        axes = zip(x, stride, reach, extra, strict=True)
        full = [(size - 1) * step + span + more for size, step, span, more in axes]
        if "output_shape" in self.attributes:
            sizes = self._ints("output_shape", len(stride), 0)
        elif "SAME" in rule:
            sizes = [size * step for size, step in zip(x, stride, strict=True)]
        else:
            return [size - a - b for size, a, b in zip(full, *ends, strict=True)], ends
        return sizes, values.halves([max(a - b, 0) for a, b in zip(full, sizes, strict=True)])

    def rnn(self) -> Fields | None:
        if len(self.x) != 3 or len(self.w) != 3:
            return None
        steps, batch = self.x[1::-1] if self._int("layout", 0) else self.x[:2]
        hidden = self._int("hidden_size", self.recurrent[-1] if self.recurrent else 0)
        if min(steps, hidden, self.w[2]) < 1:
            return None
        kind, both = self.node.op_type, self._text("direction") == "bidirectional"
        given = self.attributes["activations"].strings if "activations" in self.attributes else []
        activations = [name.decode(errors="replace").lower() for name in given]
        cell = kind.lower() if kind != "RNN" else "relu" if "relu" in activations else "tanh"
        usual = _ACTIVATIONS.get(kind, [cell])
        differences = {
            "other activations": activations not in ([], usual, 2 * usual),
            "peepholes": any(self.node.input[7:]),
            "clip": "clip" in self.attributes,
            "input_forget": self._int("input_forget", 0),
            "linear_before_reset=0": kind == "GRU" and not self._int("linear_before_reset", 0),
        }
        for what in filter(differences.__getitem__, differences):
            self.warn(f"{kind} nodes with {what} are timed as cuDNN's plain cell")
        return {
            "cell": cell,
            "input_size": self.w[2],
            "hidden_size": hidden,
            "batch": self._batch(batch),
            "steps": steps,
            "bidirectional": both,
            "bias": "double" if any(self.node.input[3:4]) else "none",
            "dtype": self._dtype(),
        }

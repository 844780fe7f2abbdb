"""`Node`: an operator with its attributes and its inputs' shapes. `Layer`: what it is read as."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import NamedTuple, TypeAlias

from onnx import NodeProto, TensorProto

from cydnn.cli.readers.left_out import LeftOut
from cydnn.cli.readers.onnx.contrib import operator_of
from cydnn.cli.readers.onnx.shapes import Graph
from cydnn.cli.values import Fields, InputError, Warn

FLOATS: dict[int, str] = {
    TensorProto.FLOAT: "float32",
    TensorProto.FLOAT16: "float16",
    TensorProto.DOUBLE: "float64",
    TensorProto.BFLOAT16: "bfloat16",
}
_BYTES = TensorProto.INT8, TensorProto.UINT8
_MOVES = "Transpose", "Reshape", "Flatten", "Identity", "Squeeze", "Unsqueeze"


class UnknownShape(Exception):
    """An input of a layer has a size that is open, or that depends on data."""


class Layer(NamedTuple):
    """A problem's kind and fields, and the field that grows with the model's batch."""

    kind: str
    fields: Fields
    grows: str = "batch"

    @property
    def is_empty(self) -> bool:
        """Whether one of its sizes is 0."""
        shape = self.fields.get("input")
        sizes = [self.fields.get(name) for name in ("m", "n", "k", "batch", "queries", "keys")]
        return 0 in sizes or (isinstance(shape, tuple) and 0 in shape)


class Node:
    """A node of a graph. Its inputs are asked for by their places."""

    def __init__(self, proto: NodeProto, graph: Graph, warn: Warn) -> None:
        self.proto, self.graph, self.warn = proto, graph, warn
        self.operator = operator_of(proto)
        self.output = proto.output[0] if proto.output else ""
        self.name = str(proto.name or self.output)
        self.attributes = {attribute.name: attribute for attribute in proto.attribute}

    def input(self, place: int) -> str:
        """An input's name, which is empty if the node has none there."""
        return self.proto.input[place] if place < len(self.proto.input) else ""

    def shape(self, place: int, *ranks: int) -> list[int]:
        """An input's shape, which must be known, and have one of the `ranks` if any is given."""
        if not self.graph.is_known(self.input(place)):
            raise UnknownShape
        shape = self.graph.shape(self.input(place))
        if not shape or (ranks and len(shape) not in ranks):
            raise LeftOut(f"an input has {len(shape)} axes")
        return shape

    def integer(self, name: str, default: int) -> int:
        """An attribute that is one integer."""
        return self.attributes[name].i if name in self.attributes else default

    def real(self, name: str, default: float) -> float:
        """An attribute that is one float."""
        return self.attributes[name].f if name in self.attributes else default

    def text(self, name: str) -> str:
        """An attribute that is text, or else an empty one."""
        return self.attributes[name].s.decode(errors="replace") if name in self.attributes else ""

    def integers(self, name: str, count: int, default: int) -> list[int]:
        """An attribute that is a list of `count` integers."""
        found = list(self.attributes[name].ints) if name in self.attributes else [default] * count
        if len(found) != count:
            raise InputError(f"{name} has {len(found)} values, and needs {count}")
        return found

    def batch(self, size: int) -> int:
        """The batch of a layer whose other sizes are known. `size` is 0 if it is not."""
        if size < 1:
            self.warn("the batch of some layers depends on data or on an open axis, and is taken as 1")
        return max(size, 1)

    def dtype(self, place: int = 0) -> str:
        """An input's type, which must be a float."""
        if (code := self.graph.dtype(self.input(place))) not in FLOATS:
            raise LeftOut(f"its input has ONNX's type {code}, which is not a float of 16 to 64 bits")
        return FLOATS[code]

    def factors_dtype(self, first: int, second: int) -> str:
        """The type in which two inputs are multiplied: int8 if both are quantised to bytes."""
        stored = [self._quantised(place) for place in (first, second)]
        if all(code in _BYTES for code in stored):
            if TensorProto.UINT8 in stored:
                self.warn("layers of uint8 are timed in int8")
            return "int8"
        if any(stored):
            self.warn(
                f"quantised layers whose factors are not both int8 are timed in {self.dtype(first)}"
            )
        return self.dtype(first)

    def _quantised(self, place: int) -> int:
        """The type that an input is quantised to, or 0."""
        if (code := self.graph.dtype(self.input(place))) in _BYTES:
            return code
        source = self.producer(self.input(place), through=_MOVES)
        if source and source.operator.endswith("DequantizeLinear"):
            return self.graph.dtype(source.input(0)) or self.graph.dtype(source.input(2))
        return 0

    def producer(self, name: str, through: Container[str] = ()) -> Node | None:
        """The node that gives a value, going back past the operators `through` by their first input."""
        while proto := self.graph.producers.get(name):
            node = Node(proto, self.graph, self.warn)
            if node.operator not in through:
                return node
            name = node.input(0)
        return None

    def consumers(self) -> list[Node]:
        """The nodes that read the elements of its first output."""
        protos = self.graph.consumers.get(self.output, ())
        return [Node(proto, self.graph, self.warn) for proto in protos]

    def only_consumer(self, through: Container[str] = ()) -> Node | None:
        """The node that alone reads its output, going on past the operators `through`."""
        node = self
        while len(found := node.consumers()) == 1 and node.output not in self.graph.outputs:
            if (node := found[0]).operator not in through:
                return node
        return None

    def parameter(self, operator: str, size: int, through: Container[str] = ()) -> Node | None:
        """The only consumer, if it is `operator` with a weight that is one vector of `size`."""
        node = self.only_consumer(through)
        if node is None or node.operator != operator:
            return None
        shapes = [self.graph.shape(name) for name in node.proto.input if not self.graph.is_data(name)]
        is_vector = len(shapes) == 1 and shapes[0][-1:] == [size] and set(shapes[0][:-1]) <= {1}
        return node if is_vector else None


Reader: TypeAlias = Callable[[Node], list[Layer]]

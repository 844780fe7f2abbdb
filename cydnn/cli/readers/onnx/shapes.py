"""The types and shapes of an ONNX graph's values."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from graphlib import CycleError, TopologicalSorter
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import inliner, numpy_helper, shape_inference

from cydnn.cli.readers.onnx import contrib
from cydnn.cli.readers.onnx.contrib import STANDARD
from cydnn.cli.values import InputError

Array: TypeAlias = np.ndarray[Any, Any]

RNNS = ("LSTM", "GRU", "RNN")
# A tensor with more elements is a weight, and not a shape whose values inference may need.
_LARGEST_SHAPE = 64
# What exporters compute shapes and paddings with.
_ARITHMETIC = re.compile(
    "Add|Sub|Mul|Div|Mod|Neg|Min|Max|Floor|Ceil|Clip|Cast|Equal|Less|Greater|Not|Where|Identity|Range|"
    "Constant|ConstantOfShape|Concat|Gather|Slice|Split|Reshape|Transpose|Squeeze|Unsqueeze|Expand|"
    "ReduceProd|Trilu|And|Or|LessOrEqual|GreaterOrEqual|CastLike|Flatten|Tile|Pow|Sqrt"
)
_LARGEST_MASK = 1 << 26
# What reads a constant mask of attention, whose values are kept.
_ON_MASKS = "Add", "Where", "Slice", "Not", "Equal", "Expand", "Trilu", "Attention"


class Axis(NamedTuple):
    """An axis of one of a model's inputs. Its size is None if it is open."""

    input: str
    index: int  # type: ignore[assignment]
    rank: int
    name: str
    size: int | None

    @property
    def place(self) -> str:
        """What --size calls it, whether or not it has a name."""
        return f"{self.input}:{self.index}"


class Model:
    """A model without its weights, and with its functions inlined."""

    def __init__(self, data: bytes) -> None:
        try:
            model = onnx.ModelProto.FromString(data)
        except Exception as error:  # protobuf's parsers differ in what they raise
            raise InputError(f"the ONNX model is damaged or cut off: {error}") from None
        _drop_weights(model.graph)
        _sort_nodes(model.graph)
        with _inference():
            self._model = inliner.inline_local_functions(model) if model.functions else model
        graph = self._model.graph
        self.nodes = graph.node
        weights = {tensor.name for tensor in graph.initializer}
        self.axes = [
            Axis(str(input.name), index, len(dims), _name_of(dim), max(dim.dim_value, 0) or None)
            for input in graph.input
            if input.name not in weights
            for dims in [input.type.tensor_type.shape.dim]
            for index, dim in enumerate(dims)
        ]

    def graph(self, sizes: Mapping[Axis, int]) -> Graph:
        """The main graph, with these sizes for its inputs."""
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        inputs = {str(input.name): input.type.tensor_type.shape for input in model.graph.input}
        for axis in self.axes:
            size = sizes.get(axis, axis.size)
            with _inference():
                inputs[axis.input].dim[axis.index].Clear()
                if size is not None:
                    inputs[axis.input].dim[axis.index].dim_value = size
        # The shapes that were saved may be for other sizes, so they serve only where inference fails.
        by_name = {axis.name: size for axis, size in sizes.items() if axis.name}
        saved = {}
        for value in (*model.graph.value_info, *model.graph.output):
            saved[value.name] = type = onnx.TypeProto()
            type.CopyFrom(value.type)
            for dim in type.tensor_type.shape.dim:
                if dim.dim_param in by_name:
                    dim.dim_value = by_name[dim.dim_param]
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
        with _inference():
            return Graph(shape_inference.infer_shapes(model, data_prop=True), saved)


class Graph:
    """A main graph's nodes, and what is known of its values."""

    def __init__(self, model: onnx.ModelProto, saved: Mapping[str, onnx.TypeProto]) -> None:
        graph = model.graph
        self.nodes, self._saved = graph.node, saved
        self.opset = next((o.version for o in model.opset_import if o.domain in STANDARD), 1)
        self._types = {
            value.name: value.type for value in (*graph.output, *graph.value_info, *graph.input)
        }
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._constants: dict[str, onnx.TensorProto] = {}  # the small values, which may be shapes
        for name, tensor in self._stored.items():
            self._types[name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            if _is_small(tensor.dims) and tensor.data_location != onnx.TensorProto.EXTERNAL:
                self._constants[name] = tensor
        self.outputs = {value.name for value in graph.output}
        self._inputs = {value.name for value in graph.input} - self._stored.keys()
        self._data = set(self._inputs)
        self._unverified: set[str] = set()  # those whose shapes are only as they were saved
        self.has_assumed_masks = False
        self.findings: dict[Hashable, str] = {}  # what readers have worked out about its values
        self.producers: dict[str, onnx.NodeProto] = {}
        self.consumers: dict[str, list[onnx.NodeProto]] = {}
        seen = self._inputs | self._stored.keys()
        for node in self.nodes:
            inputs = set(filter(None, node.input))
            seen |= inputs
            outputs = set(filter(None, node.output)) - seen  # so that no walk can go in a circle
            seen |= outputs
            self.producers |= dict.fromkeys(outputs, node)
            if inputs & self._data or any(attribute.HasField("g") for attribute in node.attribute):
                self._data |= outputs
            if node.op_type not in ("Shape", "Size") and outputs.issuperset(node.output[:1]):
                for name in inputs:
                    self.consumers.setdefault(name, []).append(node)

    def steps(self, rnn: onnx.NodeProto) -> list[int]:
        """The size of an RNN's axis of time, in a list that is empty if its input is not known."""
        axis = any(attribute.name == "layout" and attribute.i for attribute in rnn.attribute)
        return self.shape("".join(map(str, rnn.input[:1])))[axis : axis + 1]

    def dtype(self, name: str) -> int:
        """A value's TensorProto.DataType."""
        return self._types[name].tensor_type.elem_type if name in self._types else 0

    def shape(self, name: str) -> list[int]:
        """A value's shape, with 0 for a size that is not known. It is empty if nothing is known."""
        dims = self._types[name].tensor_type.shape.dim if name in self._types else ()
        return [dim.dim_value for dim in dims]

    def is_data(self, name: str) -> bool:
        """Whether a value depends on the model's inputs."""
        return name in self._data

    def is_known(self, name: str) -> bool:
        """Whether all of a value's sizes are known."""
        return name in self._types and _is_complete(self._types[name])

    def compute_shapes(self) -> None:
        """Go past where inference stops, by doing the arithmetic that the model does on shapes."""
        if all(map(self.is_known, self.producers)):
            return
        for node in self.nodes:
            with suppress(Exception):  # its shapes then stay unknown
                self._infer(node)
                self._keep_if_small(node)
            for name in node.output:
                if not self.is_known(name) and name in self._saved and _is_complete(self._saved[name]):
                    self._types[name] = self._saved[name]
                    self._unverified.add(name)

    def _infer(self, node: onnx.NodeProto) -> None:
        if all(map(self.is_known, node.output)):
            return
        operator = contrib.operator_of(node)
        if operator in contrib.ALIASES:
            node = _standard_twin(node, *contrib.ALIASES[operator])
        elif node.domain not in STANDARD or not onnx.defs.has(operator, self.opset):
            self._infer_contrib(node)
            return
        types = {name: self._types[name] for name in node.input if name}
        data = {name: self._constants[name] for name in node.input if name in self._constants}
        schema = onnx.defs.get_schema(node.op_type, self.opset)
        for name, type in shape_inference.infer_node_outputs(schema, node, types, data).items():
            if _is_complete(type) or not any(self.shape(name)):
                self._types[name] = type

    def _infer_contrib(self, node: onnx.NodeProto) -> None:
        def shape_of(place: int) -> list[int]:
            if not self.is_known(node.input[place]):
                raise LookupError(place)
            return self.shape(node.input[place])

        for place, (shape, like) in contrib.outputs(node, shape_of).items():
            if place < len(node.output) and node.output[place] and min(shape, default=0) > 0:
                dtype, sizes = self.dtype(node.input[like]), list(map(int, shape))
                self._types[node.output[place]] = onnx.helper.make_tensor_type_proto(dtype, sizes)

    def _keep_if_small(self, node: onnx.NodeProto) -> None:
        if not all(self.is_known(name) and _is_small(self.shape(name)) for name in node.output):
            return
        if node.op_type == "Shape" or all(name in self._constants for name in node.input if name):
            results = self._run(node, lambda name: numpy_helper.to_array(self._constants[name]))
            for name, result in results.items():
                self._constants[name] = numpy_helper.from_array(result, name)

    def value(self, name: str, unpadded: bool = False) -> Array | None:
        """The elements of a value that constants and shapes decide, unless it is very large.

        With `unpadded`, the model's inputs that are named as masks are taken to be all ones.
        """
        found: dict[str, Array] = {}

        def compute(name: str) -> Array:
            shape = self.shape(name)
            if name in found:
                return found[name]
            if not self.is_known(name) or name in self._unverified or math.prod(shape) > _LARGEST_MASK:
                raise LookupError(name)
            if tensor := self._constants.get(name) or self._stored.get(name):
                return _elements(tensor)
            if unpadded and name in self._inputs and "mask" in name.lower() and len(shape) == 2:
                self.has_assumed_masks = True
                return np.ones(shape, onnx.helper.tensor_dtype_to_np_dtype(self.dtype(name)))
            found.update(self._run(self.producers[name], compute))
            return found[name]

        with suppress(Exception):  # it depends on data, or on a weight that was dropped
            return compute(name)
        return None

    def _run(self, node: onnx.NodeProto, elements_of: Callable[[str], Array]) -> dict[str, Array]:
        """The outputs of a node of plain arithmetic. It raises for any other."""
        from onnx.reference import ReferenceEvaluator

        inputs, operator = list(filter(None, node.input)), contrib.operator_of(node)
        if operator == "Constant" and node.attribute[0].HasField("t"):
            return {node.output[0]: _elements(node.attribute[0].t)}
        if operator == "Shape" and self.is_known(inputs[0]):
            given = {inputs[0]: np.broadcast_to(np.False_, self.shape(inputs[0]))}
        elif _ARITHMETIC.fullmatch(operator):
            given = {name: elements_of(name) for name in inputs}
        else:
            raise LookupError(operator)
        # A node alone would be run as its operator's latest version, whatever the opset.
        ends = ([onnx.ValueInfoProto(name=name) for name in names] for names in (given, node.output))
        graph = onnx.helper.make_graph([node], "node", next(ends), next(ends))
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(graph, opsets={"": self.opset}).run(None, given)
        return {name: np.asarray(result) for name, result in zip(node.output, results, strict=True)}


def _elements(tensor: onnx.TensorProto) -> Array:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:  # a model may name any file
        raise LookupError(tensor.name)
    return numpy_helper.to_array(tensor)


def _standard_twin(node: onnx.NodeProto, operator: str, places: Sequence[int]) -> onnx.NodeProto:
    inputs = [node.input[place] for place in places if place < len(node.input)]
    twin = onnx.helper.make_node(operator, inputs, node.output[:1])
    twin.attribute.extend(a for a in node.attribute if not a.name.startswith("activation"))
    return twin


def _sort_nodes(graph: onnx.GraphProto) -> None:
    """Put each node after those that it reads. Tools that edit a graph often just append theirs."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    needs = {
        index: [makers[name] for name in node.input if name in makers]
        for index, node in enumerate(graph.node)
    }
    if all(maker < index for index, needed in needs.items() for maker in needed):
        return
    with suppress(CycleError):
        nodes = [graph.node[index] for index in TopologicalSorter(needs).static_order()]
        del graph.node[:]
        graph.node.extend(nodes)


def _drop_weights(graph: onnx.GraphProto) -> None:
    masks = {name for node in graph.node if node.op_type in _ON_MASKS for name in node.input}
    for node in reversed(graph.node):
        if node.op_type in ("Cast", "Identity", "Unsqueeze") and masks.intersection(node.output):
            masks.update(node.input)
    constants = (
        (name, attribute.t)
        for node in graph.node
        for name in node.output[:1]
        for attribute in node.attribute
        if attribute.HasField("t")
    )
    for name, tensor in chain(((tensor.name, tensor) for tensor in graph.initializer), constants):
        if not _is_small(tensor.dims) and name not in masks:
            for field in "raw_data", "float_data", "double_data", "int32_data":
                tensor.ClearField(field)


@contextmanager
def _inference() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever the C++ library throws
        raise InputError(f"ONNX's shape inference failed: {str(error)[:300]}") from None


def _name_of(dim: onnx.TensorShapeProto.Dimension) -> str:
    return "" if dim.dim_param in ("?", "None", "-1") else str(dim.dim_param)


def _is_small(shape: Sequence[int]) -> bool:
    return len(shape) <= 8 and math.prod(shape) <= _LARGEST_SHAPE


def _is_complete(type: onnx.TypeProto) -> bool:
    tensor = type.tensor_type
    return tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)

"""The types and shapes of an ONNX graph's values. It imports onnx, so it is imported only when used."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import NamedTuple

import numpy as np
import onnx
from onnx import inliner, numpy_helper, shape_inference

from cydnn.cli.values import InputError

STANDARD = ("", "ai.onnx")  # the domains of ONNX's own operators
RNNS = ("LSTM", "GRU", "RNN")
# A tensor with more elements is a weight, and not a shape whose values inference may need.
_LARGEST_SHAPE = 64
# What exporters compute shapes and paddings with.
_ARITHMETIC = re.compile(
    "Add|Sub|Mul|Div|Mod|Neg|Min|Max|Floor|Ceil|Clip|Cast|Equal|Less|Greater|Not|Where|Identity|Range|"
    "Constant|ConstantOfShape|Concat|Gather|Slice|Split|Reshape|Transpose|Squeeze|Unsqueeze|Expand|"
    "ReduceProd"
)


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
        values = (a.t for node in model.graph.node for a in node.attribute if a.HasField("t"))
        for tensor in chain(model.graph.initializer, values):
            if not _is_small(tensor.dims):
                for field in "raw_data", "float_data", "double_data", "int32_data":
                    tensor.ClearField(field)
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
        self._opset = next((o.version for o in model.opset_import if o.domain in STANDARD), 1)
        self._types = {
            value.name: value.type for value in (*graph.output, *graph.value_info, *graph.input)
        }
        self._constants: dict[str, onnx.TensorProto] = {}
        for tensor in graph.initializer:
            self._types[tensor.name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            if _is_small(tensor.dims) and tensor.data_location != onnx.TensorProto.EXTERNAL:
                self._constants[tensor.name] = tensor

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

    def _is_known(self, name: str) -> bool:
        return name in self._types and _is_complete(self._types[name])

    def compute_shapes(self) -> None:
        """Go past where inference stops, by doing the arithmetic that the model does on shapes."""
        for node in self.nodes:
            if node.domain in STANDARD:
                with suppress(Exception), np.errstate(all="ignore"):  # its shapes then stay unknown
                    self._infer(node)
                    self._evaluate(node)
            for name in node.output:
                if not self._is_known(name) and name in self._saved and _is_complete(self._saved[name]):
                    self._types[name] = self._saved[name]

    def _infer(self, node: onnx.NodeProto) -> None:
        if all(map(self._is_known, node.output)):
            return
        types = {name: self._types[name] for name in node.input if name}
        data = {name: self._constants[name] for name in node.input if name in self._constants}
        schema = onnx.defs.get_schema(node.op_type, self._opset)
        for name, type in shape_inference.infer_node_outputs(schema, node, types, data).items():
            if _is_complete(type) or not any(self.shape(name)):
                self._types[name] = type

    def _evaluate(self, node: onnx.NodeProto) -> None:
        from onnx.reference import ReferenceEvaluator

        inputs = list(filter(None, node.input))
        if not all(self._is_known(name) and _is_small(self.shape(name)) for name in node.output):
            return
        if node.op_type == "Shape" and self._is_known(inputs[0]):
            given = {inputs[0]: np.broadcast_to(np.False_, self.shape(inputs[0]))}
        elif _ARITHMETIC.fullmatch(node.op_type) and all(name in self._constants for name in inputs):
            given = {name: numpy_helper.to_array(self._constants[name]) for name in inputs}
        else:
            return
        results = ReferenceEvaluator(node, opsets={"": self._opset}).run(None, given)
        for name, result in zip(node.output, results, strict=True):
            self._constants[name] = numpy_helper.from_array(np.asarray(result), name)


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

"""The types and shapes of an ONNX graph's values. It imports onnx, so it is imported only when used."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import onnx
from onnx import inliner, numpy_helper, shape_inference

from cydnn.cli.values import InputError, shown

# A tensor with more elements is a weight, and not a shape whose values inference may need.
_LARGEST_SHAPE = 64
# What exporters compute shapes and paddings with.
_ARITHMETIC = re.compile(
    "Add|Sub|Mul|Div|Mod|Neg|Min|Max|Floor|Ceil|Clip|Cast|Equal|Less|Greater|Not|Where|Identity|Range|"
    "Constant|ConstantOfShape|Concat|Gather|Slice|Split|Reshape|Transpose|Squeeze|Unsqueeze|Expand|"
    "ReduceProd"
)


class Graph:
    """A model's main graph without its weights, with its functions inlined and a batch of 1 if open.

    `free` describes the other axes of its inputs that have no size.
    """

    def __init__(self, data: bytes) -> None:
        try:
            model = onnx.ModelProto.FromString(data)
        except Exception as error:  # protobuf's parsers differ in what they raise
            raise InputError(f"the ONNX model is damaged or cut off: {error}") from None
        self.free: list[str] = []
        self.has_open_batch = False
        self._constants: dict[str, onnx.TensorProto] = {}
        for tensor in model.graph.initializer:
            if not _is_small(tensor.dims):
                for field in "raw_data", "float_data", "double_data", "int32_data":
                    tensor.ClearField(field)
            elif tensor.data_location != onnx.TensorProto.EXTERNAL:
                self._constants[tensor.name] = tensor
        for input in model.graph.input:
            self._fix_batch(input)
        try:
            model = inliner.inline_local_functions(model) if model.functions else model
            graph = shape_inference.infer_shapes(model, data_prop=True).graph
        except Exception as error:  # whatever the C++ library throws
            raise InputError(f"ONNX's shape inference failed: {str(error)[:300]}") from None
        self.nodes = graph.node
        self._opset = next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 1)
        self._types = {
            value.name: value.type for value in (*graph.output, *graph.value_info, *graph.input)
        }
        for tensor in graph.initializer:
            self._types[tensor.name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)

    def _fix_batch(self, input: onnx.ValueInfoProto) -> None:
        dims = input.type.tensor_type.shape.dim
        names = {axis: str(dim.dim_param) for axis, dim in enumerate(dims) if dim.dim_value < 1}
        batches = [axis for axis, name in names.items() if re.search("(?i)batch|^[nb]$", name)]
        if not batches and 0 in names and not re.search("(?i)seq|time|len|step|^[tl]$", names[0]):
            batches = [0]
        for axis, name in names.items():
            dims[axis].Clear()
            if axis in batches:
                dims[axis].dim_value, self.has_open_batch = 1, True
            else:
                called = f" ({name[:40]})" if name else ""
                self.free.append(f"axis {axis}{called} of {shown(input.name)}")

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
            if node.domain in ("", "ai.onnx"):
                with suppress(Exception), np.errstate(all="ignore"):  # its shapes then stay unknown
                    self._infer(node)
                    self._evaluate(node)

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


def _is_small(shape: Sequence[int]) -> bool:
    return len(shape) <= 8 and math.prod(shape) <= _LARGEST_SHAPE


def _is_complete(type: onnx.TypeProto) -> bool:
    tensor = type.tensor_type
    return tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)

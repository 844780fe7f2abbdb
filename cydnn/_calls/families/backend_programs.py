"""An operation graph on the reference device: its order, its checks, and its run on a variant pack."""

from __future__ import annotations

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import numpy as np

from cydnn._calls.failures import not_supported
from cydnn._calls.families.backend_operations import Computation, computation_of, shape_of, unsupported
from cydnn._calls.families.backend_records import Record
from cydnn._calls.families.common import Array, blend
from cydnn._calls.generated import types as t
from cydnn._calls.options import DATA_TYPE
from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Layout

# The attributes that give a tensor another form than its strides say, each with its harmless value.
_PLAIN = {
    "vector_count": 1,
    "reordering_mode": t.CUDNN_TENSOR_REORDERING_NONE,
    "ragged_offset_desc": None,
    "constant_value": None,
}


class Tensor(NamedTuple):
    """A finalised tensor descriptor."""

    uid: int
    layout: Layout
    alignment: int
    is_virtual: bool

    @classmethod
    def of(cls, record: Record) -> Tensor:
        for key, plain in _PLAIN.items():
            if record.one(key, plain) != plain:
                raise unsupported(record, key)
        data_type = record.one("data_type")
        word = "bool" if data_type == t.CUDNN_DATA_BOOLEAN else DATA_TYPE.word(data_type)
        if word != "bool" and (word not in DATA_TYPE.members or "x" in word):
            raise unsupported(record, "data_type", f" of {word}")
        layout = Layout(as_dtype(word), shape_of(record), tuple(record.all("strides")))
        alignment = 1 if record.one("is_by_value") else record.one("byte_alignment", 1)
        return cls(record.one("unique_id"), layout, alignment, bool(record.one("is_virtual")))

    def __str__(self) -> str:
        return f"the tensor with uid {self.uid}"

    def check_memory(self, address: int | None, array: Layout | None) -> None:
        """`array` is the layout of what was given, unless that was a bare address."""
        if address is None:
            raise ArgumentError(f"CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS lacks {self}")
        if not address:
            raise ArgumentError(f"CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS has NULL for {self}")
        if address % self.alignment:
            raise ArgumentError(
                f"{self} is at {address:#x}, and its CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT is "
                f"{self.alignment}"
            )
        if array is None:
            return
        if array.dtype != self.layout.dtype and array.dtype != np.uint8:
            raise ArgumentError(f"{self} is {self.layout.dtype}, and its array is {array.dtype}")
        if (room := array.reach[1] * array.dtype.itemsize) < self.layout.nbytes:
            raise ArgumentError(f"{self} spans {self.layout.nbytes} bytes, and its array has {room}")


class _Step(NamedTuple):
    """An operation, with None for each tensor that is not set."""

    operation: Record
    computation: Computation
    inputs: list[Tensor | None]
    outputs: list[Tensor | None]

    @classmethod
    def of(cls, operation: Record) -> _Step:
        computation = computation_of(operation)
        inputs, outputs = (
            [Tensor.of(operation.one(key)) if operation.one(key) else None for key in keys.split()]
            for keys in (computation.inputs, computation.outputs)
        )
        return cls(operation, computation, inputs, outputs)


class Program:
    """A graph's operations, each after those that give its inputs."""

    def __init__(self, graph: Record) -> None:
        steps = [_Step.of(operation) for operation in graph.all("ops")]
        writers: dict[int, int] = {}
        for number, step in enumerate(steps):
            for tensor in filter(None, step.outputs):
                if writers.setdefault(tensor.uid, number) != number:
                    raise ArgumentError(f"two operations write {tensor}")
                if tensor.layout.overlaps and not tensor.is_virtual:
                    raise ArgumentError(f"{tensor} is written, and its elements overlap")
        order: TopologicalSorter[int] = TopologicalSorter()
        for number, step in enumerate(steps):
            order.add(number)
            for tensor in filter(None, step.inputs):
                if tensor.uid in writers:
                    order.add(number, writers[tensor.uid])
                elif tensor.is_virtual:
                    raise ArgumentError(f"{tensor} is virtual, and no operation writes it")
        try:
            self.steps = [steps[number] for number in order.static_order()]
        except CycleError:
            raise ArgumentError(
                "an operation depends on its own output; give each tensor its own "
                "CUDNN_ATTR_TENSOR_UNIQUE_ID"
            ) from None
        used = (tensor for step in steps for tensor in (*step.inputs, *step.outputs))
        self.in_memory = {tensor for tensor in used if tensor and not tensor.is_virtual}

    def run(self, addresses: Mapping[int, int]) -> None:
        """Outputs are stored last, since one may be the memory of an input."""
        results: dict[int, Array] = {}

        def value_of(tensor: Tensor) -> Array:
            is_result = tensor.uid in results
            stored = results[tensor.uid] if is_result else tensor.layout.at(addresses[tensor.uid])
            return stored.astype(np.float64)

        for step in self.steps:
            inputs, beta = (
                [tensor and value_of(tensor) for tensor in step.inputs],
                step.computation.beta,
            )
            try:
                for tensor, values in zip(step.outputs, step.computation.compute(*inputs), strict=True):
                    if tensor:
                        stored = np.zeros(tensor.layout.shape, tensor.layout.dtype)
                        if beta and not tensor.is_virtual:
                            stored[...] = value_of(tensor)
                        blend(stored, values, 1, beta)
                        results[tensor.uid] = stored
            except (ValueError, TypeError, IndexError) as error:
                shapes = [tensor.layout.shape for tensor in (*step.inputs, *step.outputs) if tensor]
                raise not_supported(
                    f"the reference device cannot run a {step.operation} on {shapes}: {error}"
                ) from None
        for step in self.steps:
            for tensor in step.outputs:
                if tensor and not tensor.is_virtual:
                    tensor.layout.at(addresses[tensor.uid])[...] = results[tensor.uid]

"""The record of a cudnnBackendExecute, as plain data."""

from __future__ import annotations

from collections import Counter
from itertools import cycle
from typing import NamedTuple

from cydnn.cli.readers.log.entries import DAMAGED, Entry, Plain, Unreadable


class Tensor(NamedTuple):
    """A graph's tensor. `value` is that of one passed by value, if the log has it."""

    uid: int
    data_type: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int
    is_virtual: bool
    is_by_value: bool
    value: Plain = None
    ragged_offsets: Tensor | None = None


class Descriptor(NamedTuple):
    """An operation, or a part of one. Its fields are in the log's order, under the log's names.

    `kind` is the middle of its type's name, such as "OPERATION_MATMUL". A tensor that was not set
    is left out. A name may repeat.
    """

    kind: str
    fields: list[tuple[str, Tensor | Descriptor | Entry]]

    def tensors(self) -> list[tuple[str, Tensor]]:
        """Its tensors and those of its parts, with their names."""
        found = []
        for name, field in self.fields:
            if isinstance(field, Descriptor):
                found += field.tensors()
            elif isinstance(field, Tensor):
                found.append((name, field))
                if field.ragged_offsets:
                    found.append(("raggedOffsetDesc", field.ragged_offsets))
        return found


class Execution(NamedTuple):
    """A plan's graph and engine, and the addresses that it ran on, by their tensors' uids."""

    operations: list[Descriptor]
    engine: int
    knobs: dict[str, int]
    addresses: dict[int, int | None]


def kind_of(entry: Entry) -> str:
    """The middle of a backend descriptor's type, or nothing for any other entry."""
    is_backend = entry.type.startswith("CUDNN_BACKEND_") and entry.text is None
    return entry.type.removeprefix("CUDNN_BACKEND_").removesuffix("_DESCRIPTOR") if is_backend else ""


def tensor_of(entry: Entry) -> Tensor:
    """From a backend tensor's entry."""
    shape, strides = entry.at("dimA").ints, entry.at("strideA").ints
    if len(shape) != len(strides):
        raise Unreadable(DAMAGED)
    value, offsets = entry.get("value"), entry.get("raggedOffsetDesc")
    return Tensor(
        entry.at("uid").integer,
        entry.at("type").integer,
        shape,
        strides,
        entry.at("alignmentInBytes").integer,
        entry.at("isVirtual").value is True,
        entry.at("isByVal").value is True,
        value.value if value else None,
        tensor_of(offsets) if offsets and offsets.entries else None,
    )


def descriptor_of(entry: Entry) -> Descriptor:
    """From the entry of any backend descriptor but a tensor."""
    fields: list[tuple[str, Tensor | Descriptor | Entry]] = []
    for field in entry.entries:
        if kind_of(field) != "TENSOR":
            fields.append((field.name, descriptor_of(field) if kind_of(field) else field))
        elif (tensor := tensor_of(field)).shape:
            fields.append((field.name, tensor))
    return Descriptor(kind_of(entry), fields)


def _unread_tensors(execution: Execution, like: Tensor) -> list[Tensor]:
    """The virtual tensors that nothing reads, and a scalar for each uid that only the pack has."""
    shown = [tensor for operation in execution.operations for _, tensor in operation.tensors()]
    uses = Counter(tensor.uid for tensor in shown)
    ones = (1,) * len(like.shape)
    scalar = like._replace(shape=ones, strides=ones, is_virtual=False, is_by_value=True, value=None)
    return [
        *(tensor for tensor in shown if tensor.is_virtual and uses[tensor.uid] == 1),
        *(scalar._replace(uid=uid) for uid in sorted(execution.addresses) if uid not in uses),
    ]


def complete_selections(execution: Execution) -> bool:
    """Give each BINARY_SELECT the `bDesc` that cuDNN does not log, and tell whether there was one.

    It is a tensor that would otherwise have no use: the one such, or else each in turn.
    """
    inputs = [(operation, dict(operation.tensors())) for operation in execution.operations]
    lacking = [(op, x) for op, x in inputs if {"xDesc", "tDesc"} <= x.keys() and "bDesc" not in x]
    if not lacking:
        return False
    unread = _unread_tensors(execution, lacking[0][1]["xDesc"])
    if len(unread) != len(lacking):  # a virtual tensor may be idle, and one in the pack may not
        unread = [tensor for tensor in unread if not tensor.is_virtual] or unread
    if len(unread) not in (1, len(lacking)):
        raise Unreadable("skipped a graph with a BINARY_SELECT whose second input is not in the log")
    for (operation, _), tensor in zip(lacking, cycle(unread)):
        operation.fields.append(("bDesc", tensor))
    return True


def execution_of(arguments: Entry) -> Execution:
    """From what `parse_record` gives."""
    engine = arguments.at("executionPlan", "engcfg", "engine")
    graph = engine.at("opGraph").entries
    addresses = {}
    for pointer in arguments.at("variantPack").entries:
        if pointer.name.startswith("Uid="):
            uid = pointer._replace(text=pointer.name.removeprefix("Uid=")).integer
            addresses[uid] = None if pointer.value is None else pointer.integer
    return Execution(
        [descriptor_of(entry) for entry in graph if kind_of(entry).startswith("OPERATION_")],
        engine.at("engine_id").integer,
        {knob.name: knob.integer for knob in engine.at("knobDesc").entries},
        addresses,
    )

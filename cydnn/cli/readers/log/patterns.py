"""A backend graph as a flow of tensors, in which the readers of its kinds look for their patterns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cydnn._calls.options import DATA_TYPE
from cydnn.cli.readers.log.entries import DAMAGED, Entry, Unreadable
from cydnn.cli.readers.log.graphs import Descriptor, Tensor
from cydnn.runtime.layouts import Ints, Layout

_OUTPUTS = "yDesc", "cDesc", "outputDesc"


class Operation(NamedTuple):
    """An operation with the settings of its parts, by the log's names.

    The `kind` of a pointwise operation is its mode, such as "ADD".
    """

    kind: str
    tensors: dict[str, Tensor]
    settings: dict[str, Entry]

    @property
    def output(self) -> Tensor | None:
        return next((self.tensors[name] for name in _OUTPUTS if name in self.tensors), None)

    @property
    def inputs(self) -> list[Tensor]:
        return [tensor for name, tensor in self.tensors.items() if name not in _OUTPUTS]

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors or min(self.tensors[name].shape) < 1:
            raise Unreadable(DAMAGED)
        return self.tensors[name]

    def number(self, name: str, default: float) -> float:
        value = self.settings[name].value if name in self.settings else default
        if not isinstance(value, (int, float)):
            raise Unreadable(DAMAGED)
        return value


def _flattened(descriptor: Descriptor) -> Iterator[Operation]:
    """The operation, and then those inside it that were given."""
    tensors, settings = {}, {}
    inner: list[Operation] = []
    for name, field in descriptor.fields:
        if isinstance(field, Tensor):
            tensors[name] = field
        elif isinstance(field, Entry):
            settings[name] = field
        elif field.kind.startswith("OPERATION"):
            inner += _flattened(field)
        else:
            settings |= {key: entry for key, entry in field.fields if isinstance(entry, Entry)}
    kind = descriptor.kind.removeprefix("OPERATION_")
    if kind == "POINTWISE" and "mode" in settings:
        kind = (settings["mode"].text or "").partition(" ")[0].removeprefix("CUDNN_POINTWISE_")
    if tensors:
        yield Operation(kind, tensors, settings)
    yield from inner


class Flow:
    """A graph's operations, with the maker and the readers of each tensor."""

    def __init__(self, descriptors: list[Descriptor]) -> None:
        self.operations = [operation for each in descriptors for operation in _flattened(each)]
        self._makers = {op.output.uid: op for op in self.operations if op.output}
        self._readers: dict[int, list[Operation]] = {}
        for operation in self.operations:
            for tensor in operation.inputs:
                self._readers.setdefault(tensor.uid, []).append(operation)

    def of_kind(self, *kinds: str) -> list[Operation]:
        return [operation for operation in self.operations if operation.kind in kinds]

    def maker(self, tensor: Tensor) -> Operation | None:
        return self._makers.get(tensor.uid)

    def before(self, tensor: Tensor) -> Iterator[Operation]:
        """The operations that lead to a tensor, the nearest first, each by its first computed input."""
        maker = self.maker(tensor)
        for _ in self.operations:  # a damaged graph may have a loop
            if maker is None:
                return
            yield maker
            maker = next(filter(None, map(self.maker, maker.inputs)), None)

    def after(self, first: Operation) -> list[tuple[Operation, Tensor | None]] | None:
        """All the other operations, each with its second input, if they form one chain from `first`."""
        steps, result = [], first.output
        for _ in self.operations[1:]:
            if result is None or not result.is_virtual or len(self._readers.get(result.uid, ())) != 1:
                return None
            (step,) = self._readers[result.uid]
            steps.append((step, next((x for x in step.inputs if x.uid != result.uid), None)))
            result = step.output
        return steps


def dtype_of(tensor: Tensor) -> str:
    """The word for a tensor's type."""
    for word, member in DATA_TYPE.members.items():
        if member == tensor.data_type:
            return word
    raise Unreadable("skipped a call with a dtype that cannot be benchmarked")


def has_strides(tensor: Tensor, strides: Ints) -> bool:
    """Whether it lies in memory by these strides. That of an axis of size 1 says nothing."""
    return Layout(np.dtype("uint8"), tensor.shape, tensor.strides).has_strides(strides)

"""A program's own call, made again from its log, so that it can be timed."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np

import cydnn
from cydnn import capi
from cydnn._calls.failures import not_supported
from cydnn.cli.readers.log.entries import Unreadable, parse
from cydnn.cli.replay import backend, legacy, prelude, terms
from cydnn.cli.workload import LoggedCall
from cydnn.runtime.errors import host_memory

# The values of a buffer, by the name of the helper that fills it in a script.
_RANGES = {"random": (-0.5, 0.5), "positive": (0.5, 1)}
_PERIOD = 65521


def _execution_plan(
    handle: cydnn.Handle, operations: list[Any], engine: int, knobs: dict[int, int]
) -> capi.cudnnBackendDescriptor_t:
    """A plan of this very engine. That of a script would fall back on another."""
    descriptors, owner = capi.CUDNN_TYPE_BACKEND_DESCRIPTOR, capi.CUDNN_TYPE_HANDLE
    graph = prelude.descriptor(
        capi.CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
        (capi.CUDNN_ATTR_OPERATIONGRAPH_HANDLE, owner, [handle]),
        (capi.CUDNN_ATTR_OPERATIONGRAPH_OPS, descriptors, operations),
    )
    configuration = prelude.configuration(graph, engine, knobs)
    return prelude.descriptor(
        capi.CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
        (capi.CUDNN_ATTR_EXECUTION_PLAN_HANDLE, owner, [handle]),
        (capi.CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, descriptors, [configuration]),
    )


def _form_of(call: LoggedCall) -> terms.Form:
    slots = count()
    lines = [re.sub("(?<=addr=)0x1(?=;)", lambda _: str(next(slots)), line) for line in call.lines]
    try:
        if call.function == backend.EXECUTE:
            return backend.form_of(parse(lines), backend.Unshown())
        return legacy.form_of(call.function, parse(lines))
    except Unreadable as reason:
        raise not_supported(f"it cannot be made again: {reason}") from None


def _filled(extent: terms.Extent, helper: str, device: int | str) -> cydnn.DeviceArray:
    period = np.random.default_rng(0).uniform(*_RANGES.get(helper, (0, 0)), _PERIOD)
    with host_memory():
        values = np.resize(period.astype(extent.dtype), max(extent.size, 1))
    return cydnn.empty(values.size, extent.dtype, device=device).copy_from(values)


class LoggedRunner:
    """Runs the call on arrays and a workspace of its own, and ignores those that it is given."""

    def __init__(self, handle: cydnn.Handle, call: LoggedCall) -> None:
        self.workspace_size = 0
        self._handle = handle
        self._made: dict[object, Any] = {}  # by their terms; it keeps the arrays alive
        invocation = _form_of(call).invocation
        assert invocation
        self._function = getattr(capi, invocation.function)
        with handle._locked():
            self._arguments = [self._value(term) for term in invocation.arguments]
        cydnn.synchronize(handle.device)  # the arrays were filled on another stream

    def run(self, handle: cydnn.Handle, addresses: Sequence[int], workspace: int) -> None:
        self._function(*self._arguments)

    def _value(self, term: terms.Term, itself: object = None) -> Any:  # noqa: ANN401
        """What a script would compute. An array is its address, which no stream has to wait for."""
        match term:
            case terms.Name():
                return self._handle if term == terms.HANDLE else itself
            case terms.Invocation(name, arguments, keywords):
                function = _execution_plan if name == "execution_plan" else getattr(prelude, name)
                named: dict[str, Any] = {key: self._value(each) for key, each in keywords.items()}
                return function(*(self._value(each, itself) for each in arguments), **named)
            case terms.Definition(_, value, setters):
                if term not in self._made:
                    self._made[term] = self._value(value)
                    for setter in setters:
                        self._value(setter, self._made[term])
                return self._made[term]
            case terms.Buffer(extent=extent, helper=helper):
                if term not in self._made:
                    self._made[term] = _filled(extent, helper, self._handle.device)
                return self._made[term].ptr
            case terms.Workspace(size):
                self.workspace_size = self._value(size)
                room = cydnn.empty(max(self.workspace_size, 1), "uint8", device=self._handle.device)
                return self._made.setdefault(term, room).ptr
            case list() | tuple():
                items = [self._value(each, itself) for each in term]
                return items if isinstance(term, list) else tuple(items)
            case dict():
                return {key: self._value(each) for key, each in term.items()}
        return term

"""Runs a formula on the reference device, with the functions of `cydnn.reference.formulas`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cydnn._kernels.symbols import BOOL, REAL, WHOLE, Symbol
from cydnn._kernels.trace import Slot, Trace
from cydnn.reference import formulas
from cydnn.runtime import devices, faults
from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.layouts import Layout

Array = np.ndarray[Any, Any]
_TYPES = {BOOL: np.bool_, WHOLE: np.int64, REAL: np.float64}


class Evaluation:
    """One call. Values are float64, but numbers are first rounded as the kernel rounds them."""

    def __init__(
        self, trace: Trace, name: str, addresses: Sequence[int], numbers: Sequence[Any]
    ) -> None:
        self.trace, self.name, self.addresses, self.numbers = trace, name, addresses, numbers
        self.known: dict[Symbol, Array] = {}
        for symbol in trace.symbols:
            self.known[symbol] = np.array(self._value(symbol), _TYPES[symbol.kind])
        for n, output in enumerate(trace.outputs, len(trace.inputs)):
            if output.op == "scatter":
                self._scatter(n, output)
            else:
                trace.slots[n].role.layout.at(addresses[n])[...] = self.known[output]

    def _value(self, symbol: Symbol) -> Any:
        trace, args, n = self.trace, [self.known[arg] for arg in symbol.args], symbol.detail
        match symbol.op:
            case "operand" | "place":
                slot = trace.slots[-1 if n is None else n]
                return _offsets(slot) if slot.role.position else slot.role.layout.at(self.addresses[n])
            case "number" | "constant":
                number = self.numbers[n] if symbol.op == "number" else n
                return trace.real.type(number) if symbol.kind == REAL else number
            case "count":
                return trace.count
            case "reduce":
                return formulas.reduce(n, np.broadcast_to(args[0], trace.shape), trace.axes)
            case "shifted":
                memory, index, valid = self._places(n, *args)
                found = np.zeros(valid.shape, memory.dtype)
                found[valid] = memory[index[valid]]
                return found
            case "within":
                return self._within(*np.broadcast_arrays(*args))
            case "fraction":
                return formulas.fraction(args[0], np.finfo(trace.real).nmant + 1)
            case "converted":
                return args[0].astype(as_dtype(n))
            case "scatter" | "wide":
                return args[0]
        return formulas.FUNCTIONS[symbol.op](*args)

    def _within(self, index: Array, low: Array, high: Array, counts: Array) -> Array:
        inside = (low <= index) & (index < high)
        if (wrong := counts & ~inside).any():
            faults.record(devices.CPU, self.name, index[wrong][0], high[wrong][0])
        return counts & inside

    def _places(self, n: int, offset: Array, valid: Array) -> tuple[Array, ...]:
        """A table's memory, and where in it the offsets lead."""
        slot = self.trace.slots[n]
        (low, high), dtype = slot.role.reach or (0, 0), slot.role.layout.dtype
        memory = Layout.packed(dtype, (high - low,)).at(self.addresses[n] + low * dtype.itemsize)
        return memory, *np.broadcast_arrays(_offsets(slot) + offset - low, valid)

    def _scatter(self, n: int, output: Symbol) -> None:
        value, *place = (np.broadcast_to(self.known[arg], self.trace.shape) for arg in output.args)
        memory, index, valid = self._places(n, *place)
        if output.detail:
            np.add.at(memory, index[valid], value[valid].astype(memory.dtype))
        else:
            memory[index[valid]] = value[valid]


def _offsets(slot: Slot) -> Any:
    _, shape, strides = slot.role.layout
    indices = np.indices(shape, np.int64, sparse=True)
    return sum((index * step for index, step in zip(indices, strides, strict=True)), np.int64(0))

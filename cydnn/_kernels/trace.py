"""A formula for operands of known layouts: what it computes, over which elements, into what."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from cydnn._kernels import symbols
from cydnn._kernels.parts import Role
from cydnn._kernels.symbols import BOOL, REAL, WHOLE, Symbol
from cydnn.runtime.arguments import real_type
from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.runtime.layouts import Ints, Layout, as_ints, as_shape, packed_strides

MAX_ARRAYS, MAX_NUMBERS = 16, 12  # as in common.cuh
FLOAT32, INT64 = np.dtype(np.float32), np.dtype(np.int64)


class Slot(NamedTuple):
    """An array of the kernel, with a stride for each axis of the formula's elements."""

    role: Role
    strides: Ints
    varies: bool  # along a row


def as_axes(axis: Any, shape: Ints) -> Ints:
    """One axis, several, or all for None, counted from the front and in order."""
    if axis is None:
        return tuple(range(len(shape)))
    given, rank = as_ints(axis, "axis"), len(shape)
    axes = sorted({a % rank for a in given if -rank <= a < rank})
    if len(axes) < len(given):
        raise ArgumentError(f"axis {axis} is out of range for the shape {shape}, or repeats")
    return tuple(axes)


def promoted(a: np.dtype[Any], b: np.dtype[Any]) -> np.dtype[Any]:
    """The type for both. As in PyTorch, any float type wins over ints."""
    floats = sorted({x for x in (a, b) if x.kind in "fV"}, key=lambda x: x.itemsize)
    if not floats:
        return np.promote_types(a, b)
    are_both_halves = len(floats) == 2 and floats[-1].itemsize == 2
    return FLOAT32 if are_both_halves else floats[-1]


class Trace:
    """`arguments` are `Role`s, the types int and float for numbers, and 1-tuples of settings.

    Real results have the type of the argument with the index `follows`, if that is not None.
    With `casts_first`, the first argument is converted to the `dtype` among the options, if any.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        outs: Sequence[Role | None],
        options: tuple[Any, bool, Any],
        follows: int | None,
        casts_first: bool = False,
    ) -> None:
        axis, self.keepdims, dtype = options
        self.dtype = None if dtype is None else as_dtype(dtype)
        self.inputs = [x for x in arguments if isinstance(x, Role)]
        self.model: Any = None if follows is None else arguments[follows]
        self._record(function, arguments, self.dtype if casts_first else None)
        if outs and len(outs) != len(self.outputs):
            raise ArgumentError(f"there are {len(self.outputs)} results, and out has {len(outs)}")
        outs = outs or [None] * len(self.outputs)
        self.reductions = [x for x in self.symbols if x.op == "reduce"]
        self.reduces = any(x.op in ("reduce", "count", "place") for x in self.symbols)
        if axis is not None and not self.reduces:
            raise ArgumentError("it reduces nothing, so it takes no axis")
        self.per_row = [self.reduces and self._is_per_row(x) for x in self.outputs]
        whole = [out for out, small in zip(outs, self.per_row, strict=True) if out and not small]
        # If out could stretch the inputs, reductions would count their copies too.
        stretched = [] if self.reduces else [x.layout.shape for x in whole]
        self.shape = _broadcast([x.layout.shape for x in self.inputs], stretched)
        self.axes = as_axes(axis, self.shape)
        self.count = math.prod(self.shape[a] for a in self.axes)
        self._check_not_empty()
        types = [x.layout.dtype for x in (*self.inputs, *filter(None, outs))] + [self.dtype]
        self.real = real_type(*(x for x in types if x is not None))
        self.results = [
            self._result(*row) for row in zip(self.outputs, outs, self.per_row, strict=True)
        ]
        self.slots = list(map(self._slot, self.inputs))
        self.slots += map(self._output_slot, self.results, self.per_row)
        if len(self.slots) + 1 > MAX_ARRAYS:
            raise ArgumentError(f"a formula has at most {MAX_ARRAYS - 1} arrays, its results included")
        if any(x.op == "place" for x in self.symbols):
            self.slots.append(self._places())

    def _record(
        self, function: Callable[..., Any], arguments: Sequence[Any], first_type: np.dtype[Any] | None
    ) -> None:
        values, arrays, numbers = [], 0, 0
        for argument in arguments:
            if isinstance(argument, Role):
                kind = symbols.kind_of(argument.layout.dtype)
                values.append(Symbol("table" if argument.reach else "operand", kind, detail=arrays))
                arrays += 1
            elif isinstance(argument, type):
                values.append(Symbol("number", WHOLE if argument is int else REAL, detail=numbers))
                numbers += 1
            else:
                values.append(argument[0])
        if numbers > MAX_NUMBERS:
            raise ArgumentError(f"a formula takes at most {MAX_NUMBERS} numbers, not {numbers}")
        if first_type is not None:
            values[0] = symbols.converted(values[0], first_type)
        with symbols.tracing():
            returned = function(*values)
        self.several = isinstance(returned, (tuple, list))
        self.outputs = [symbols.lift(x) for x in (returned if self.several else [returned])]
        if not self.outputs:
            raise ArgumentError("the formula returns nothing")
        self.symbols = symbols.in_order(self.outputs)

    def _is_per_row(self, output: Symbol) -> bool:
        outside = symbols.in_order([output], stop_at="reduce")
        read = [self.inputs[x.detail] for x in outside if x.op in ("operand", "shifted")]
        return all(role.per_row for role in read) and all(x.op != "place" for x in outside)

    def _check_not_empty(self) -> None:
        rows = math.prod(size for a, size in enumerate(self.shape) if a not in self.axes)
        values = [x.args[0] if x.op.startswith("as_") else x for x in self.outputs]
        if rows and not self.count and any(x.detail in ("min", "max") for x in values):
            raise ArgumentError(f"the axes {self.axes} of {self.shape} are empty, and have no extreme")

    def _result(self, output: Symbol, given: Role | None, per_row: bool) -> Role:
        kept = tuple(1 if per_row and a in self.axes else size for a, size in enumerate(self.shape))
        dropped = self.axes if per_row and not self.keepdims else ()
        shape = tuple(size for a, size in enumerate(kept) if a not in dropped)
        if given is None:
            as_shape(shape)
            strides = _strides_like(self.inputs, self.shape, kept)
            return Role(Layout(self._type_of(output), shape, _without(strides, dropped)))
        layout = given.layout
        if given.reach:
            return given
        if layout.shape != shape:
            raise ArgumentError(f"out must have the shape {shape}, not {layout.shape}")
        if layout.overlaps:
            raise ArgumentError(f"the elements of out overlap: shape {shape} by {layout.strides}")
        if self.dtype is not None and output.op != "wide" and layout.dtype != self.dtype:
            raise ArgumentTypeError(f"dtype is {self.dtype}, and out is {layout.dtype}")
        loses = symbols.KINDS.index(symbols.kind_of(layout.dtype)) < symbols.KINDS.index(output.kind)
        if loses and self.dtype is None:
            raise ArgumentTypeError(
                f"out is {layout.dtype}, which cannot hold the result; to convert it, give dtype too"
            )
        return given

    def _type_of(self, output: Symbol) -> np.dtype[Any]:
        if output.op == "wide":
            return {REAL: self.real, WHOLE: INT64, BOOL: np.dtype(bool)}[output.kind]
        if self.dtype is not None:
            symbols.kind_of(self.dtype)
            return self.dtype
        if output.kind == BOOL:
            return np.dtype(bool)
        counts = any(x.op in ("count", "place") or x.detail in ("sum", "prod") for x in self.symbols)
        if output.kind == WHOLE and counts:
            return INT64
        followed = [self.model] if isinstance(self.model, Role) else []
        for roles in followed, self._valued():
            types = [x.layout.dtype for x in roles if symbols.kind_of(x.layout.dtype) == output.kind]
            if types:
                return reduce(promoted, types)
        return FLOAT32 if output.kind == REAL else INT64

    def _valued(self) -> list[Role]:
        """The inputs, but for those that are only conditions: a mask's type must not be a result's."""
        tested = {x.args[0] for x in self.symbols if x.op == "as_bool"}
        tested -= {arg for x in self.symbols if x.op != "as_bool" for arg in x.args}
        masks = {x.detail for x in tested.difference(self.outputs) if x.op == "operand"}
        return [role for n, role in enumerate(self.inputs) if n not in masks]

    def _slot(self, role: Role) -> Slot:
        _, shape, strides = role.layout
        missing = len(self.shape) - len(shape)
        steps = (0,) * missing + tuple(s * (n > 1) for n, s in zip(shape, strides, strict=True))
        return Slot(role, steps, not (role.per_row and self.reduces))

    def _output_slot(self, role: Role, per_row: bool) -> Slot:
        dtype, shape, strides = role.layout
        for axis in self.axes if per_row and not self.keepdims else ():
            shape, strides = (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:])
        return self._slot(role._replace(layout=Layout(dtype, shape, strides), per_row=per_row))

    def _places(self) -> Slot:
        shape = tuple(size if a in self.axes else 1 for a, size in enumerate(self.shape))
        return self._slot(Role(Layout.packed(INT64, shape), position=True))


def _without(values: Ints, axes: Ints) -> Ints:
    return tuple(value for axis, value in enumerate(values) if axis not in axes)


def _broadcast(inputs: list[Ints], outputs: list[Ints]) -> Ints:
    """The inputs' common shape, which is stretched to that of the outputs if it fits them."""
    try:
        shape = np.broadcast_shapes(*inputs)
    except ValueError:
        raise ArgumentError(f"the shapes {', '.join(map(str, inputs))} do not broadcast") from None
    try:
        return np.broadcast_shapes(shape, *outputs)
    except ValueError:
        return shape  # and the check of out says what is wrong


def _strides_like(inputs: list[Role], shape: Ints, wanted: Ints) -> Ints:
    """Dense strides in the order of the first input that has all elements, or else row-major."""
    for role in inputs:
        layout = role.layout
        if layout.shape == shape and not (role.position or role.reach or layout.overlaps):
            order = layout.order
            steps = packed_strides([wanted[axis] for axis in order])
            return tuple(steps[order.index(axis)] for axis in range(len(order)))
    return packed_strides(wanted)

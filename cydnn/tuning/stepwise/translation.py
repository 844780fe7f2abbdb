"""Turns a graph's operations into values, and the stages that store those which a fold reads."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cydnn._backend import operations
from cydnn._backend.operations import Operation
from cydnn._calls.generated import types as t
from cydnn.reference import pointwise
from cydnn.runtime.layouts import VECTOR_ALIGNMENT, Ints, Layout, round_up
from cydnn.tuning.stepwise.stages import MAX_STEPS, Stage
from cydnn.tuning.stepwise.values import (
    FLOAT64,
    Factor,
    Fold,
    Place,
    Value,
    Window,
    broadcast_strides,
    constant,
    load,
)

WORKSPACE = -1  # its slot: the last address
_ONES = Factor(None)


class Translation:
    """Builds values. Its `stages` must run first, on a workspace of `workspace_size` bytes."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.workspace_size = 0
        self._places: dict[Value, Place] = {}

    def results(self, operation: Operation, operands: Sequence[Value | None]) -> Sequence[Value | None]:
        """The values of an operation's outputs."""
        return _TRANSLATORS[type(operation)](self, operation, *operands)

    def stored(self, value: Value) -> Place:
        """Where the value is in memory."""
        if value.place is not None:
            return value.place
        if value not in self._places:
            layout = Layout.packed(value.dtype, value.shape)
            place = self._places[value] = Place(WORKSPACE, layout, self.workspace_size)
            self.workspace_size += round_up(layout.nbytes, VECTOR_ALIGNMENT)
            self.stages.append(Stage("store", value, place))
        return self._places[value]

    def apply(self, mode: str, *operands: Value, settings: Sequence[float] = ()) -> Value:
        """A pointwise mode. Operands that do not fit into one stage with it are stored first."""
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        value = Value(mode, shape, operands, tuple(settings))
        for operand in sorted(operands, key=lambda x: (x.shape == shape, -len(x.steps))):
            folds = value.folds
            if len(value.steps) <= MAX_STEPS and [fold.shape for fold in folds] in ([], [shape]):
                break
            if operand.operands or operand.fold:
                loaded = load(self.stored(operand))
                swapped = (loaded if other is operand else other for other in value.operands)
                value = replace(value, operands=tuple(swapped))
        return value

    def rounded(self, value: Value, dtype: np.dtype[Any]) -> Value:
        if value.op in ("load", "constant") or value.dtype != FLOAT64:
            value = self.apply("identity", value)
        return replace(value, dtype=dtype)

    def folded(self, op: str, axes: Ints, x: Value, y: Value | None = None, scale: float = 1) -> Value:
        """`scale` times `op` over some axes of x, or of x * y. They stay, with a size of 1."""
        rank = len(x.shape)
        tap_axes = sorted(axes, key=lambda axis: x.shape[axis])
        run_axis = tap_axes.pop() if axes else None

        def factor(value: Value) -> Factor:
            place = self.stored(value)
            strides = broadcast_strides(place.layout, rank)
            kept = tuple(0 if axis in axes else step for axis, step in enumerate(strides))
            run_stride = 0 if run_axis is None else strides[run_axis]
            return Factor(place, kept, run_stride, tuple(strides[axis] for axis in tap_axes))

        run = 1 if run_axis is None else x.shape[run_axis]
        taps = tuple(x.shape[axis] for axis in tap_axes)
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return _value_of(Fold(op, factor(x), factor(y) if y else _ONES, run, taps), shape, scale)

    def mean(self, axes: Ints, x: Value, y: Value | None = None) -> Value:
        """The mean of x, or of x * y."""
        return self.folded("add", axes, x, y, 1 / math.prod(x.shape[axis] for axis in axes))


def _value_of(fold: Fold, shape: Ints, scale: float = 1) -> Value:
    return Value("fold", shape, settings=(scale,), fold=fold)


def _pointwise(to: Translation, operation: operations.Pointwise, *operands: Value) -> list[Value]:
    parameters = inspect.signature(pointwise.FORMULAS[operation.mode]).parameters.values()
    settings = {p.name: p.default for p in parameters if p.default is not p.empty}
    settings.update(operation.settings)
    return [to.apply(operation.mode, *operands, settings=list(settings.values()))]


def _matmul(to: Translation, operation: operations.Matmul, a: Value, b: Value) -> list[Value]:
    (shape,) = operation.shapes(a.shape, b.shape)
    a_place, b_place = to.stored(a), to.stored(b)
    *a_batch, a_row, a_run = broadcast_strides(a_place.layout, len(shape))
    *b_batch, b_run, b_column = broadcast_strides(b_place.layout, len(shape))
    rows = Factor(a_place, (*a_batch, a_row, 0), a_run)
    columns = Factor(b_place, (*b_batch, 0, b_column), b_run)
    return [_value_of(Fold("dot", rows, columns, a.shape[-1]), shape)]


def _convolve(to: Translation, operation: operations.Convolve, a: Value, b: Value) -> list[Value]:
    conv, shape, direction = operation.conv, operation.shape, operation.direction
    # The windows move over `image`, which is x or dy. The taps run over the other's spatial axes.
    image, other = map(to.stored, (b, a) if direction == "backward_data" else (a, b))
    image_outer, image_channel, *image_space = image.layout.strides
    other_outer, other_channel, *other_space = other.layout.strides
    still = (0,) * len(image_space)
    window = shape[2:] if direction == "backward_filter" else other.layout.shape[2:]

    windows = []
    for n, (pad, stride, dilation) in enumerate(zip(*conv[:3], strict=True)):
        # The index into x is: that into y * stride + that into w * dilation + shift.
        shift = -pad
        if conv.mode == t.CUDNN_CONVOLUTION:
            shift, dilation = shift + (window[n] - 1) * dilation, -dilation
        reads = {
            "forward": (stride, dilation, shift, 1),
            "backward_data": (1, -dilation, -shift, stride),
            "backward_filter": (dilation, stride, shift, 1),
        }[direction]
        windows.append(Window(n + 2, *reads, image.layout.shape[n + 2], image_space[n]))

    group_axis = 0 if direction == "backward_filter" else 1
    group_size, image_group = shape[group_axis] // conv.groups, image.layout.shape[1] // conv.groups
    if direction == "backward_filter":
        run = image.layout.shape[0]
        first = Factor(image, (0, image_channel, *still), image_outer)
        second = Factor(other, (other_channel, 0, *still), other_outer)
    else:
        run, first = image_group, Factor(image, (image_outer, 0, *still), image_channel)
        second = Factor(other, (0, other_outer, *still), other_channel)
    if direction == "backward_data":
        next_group = image_group * other_outer - group_size * other_channel
        second = Factor(other, (0, other_channel, *still), other_outer, group_stride=next_group)
    first = first._replace(group_stride=image_group * image_channel)
    second = second._replace(tap_strides=tuple(other_space))
    taps = other.layout.shape[2:]
    fold = Fold("dot", first, second, run, taps, tuple(windows), group_axis, group_size)
    return [_value_of(fold, shape, operation.alpha)]


def _reduce(to: Translation, operation: operations.Reduce, x: Value) -> list[Value]:
    if operation.op == "avg":
        return [to.mean(operation.axes, x)]
    if operation.op == "norm2":
        return [to.apply("sqrt", to.folded("add", operation.axes, x, x))]
    return [to.folded(operation.op, operation.axes, x)]


def _reshape(to: Translation, operation: operations.Reshape, x: Value) -> list[Value]:
    place = to.stored(x)
    return [load(place._replace(layout=operation.layouts([], place.layout)[0]))]


def _index(to: Translation, operation: operations.Index, x: Value) -> list[Value]:
    along = Value("index", (x.shape[operation.axis], *[1] * (-1 - operation.axis)))
    return [Value("identity", x.shape, (along,))]


def _resample(to: Translation, operation: operations.Resample, x: Value) -> list[Value]:
    (shape,), place = operation.shapes(x.shape), to.stored(x)
    strides, still = place.layout.strides, (0,) * len(operation.window)
    windows = tuple(
        Window(axis, stride, 1, -pad, 1, x.shape[axis], strides[axis])
        for axis, (pad, stride) in enumerate(zip(operation.padding, operation.stride, strict=True), 2)
    )
    op = "max" if operation.mode == "max" else "add"
    fold = Fold(op, Factor(place, (*strides[:2], *still)), _ONES, 1, operation.window, windows)
    if operation.mode == "average_exclude_padding":
        counts = _value_of(fold._replace(a=Factor(None, (0, 0, *still))), (1, 1, *shape[2:]))
        return [to.apply("div", _value_of(fold, shape), counts)]
    return [_value_of(fold, shape, 1 if op == "max" else 1 / math.prod(operation.window))]


def _normalize(
    to: Translation,
    operation: operations.Normalize,
    x: Value,
    scale: Value,
    bias: Value | None,
    epsilon: Value,
) -> list[Value | None]:
    axes = operations.statistics_of(operation.norm, x.shape, scale.shape)[0]
    mean, centred, variance = None, x, to.mean(axes, x, x)
    if operation.norm != "rms":
        mean = load(to.stored(to.mean(axes, x)))
        centred = to.apply("sub", x, mean)
        variance = to.apply("max", to.apply("sub", variance, to.apply("mul", mean, mean)), constant(0))
    inverse = load(to.stored(to.apply("rsqrt", to.apply("add", variance, epsilon, settings=[1]))))
    y = to.apply("mul", to.apply("mul", centred, inverse), scale)
    return [y if bias is None else to.apply("add", y, bias, settings=[1]), mean, inverse]


def _normalize_backward(
    to: Translation,
    operation: operations.NormalizeBackward,
    dy: Value,
    x: Value,
    scale: Value,
    mean: Value | None,
    inverse: Value,
) -> list[Value]:
    axes = operations.statistics_of(operation.backward_norm, x.shape, scale.shape)[0]
    sums = np.promote_types(x.dtype, np.float32)
    normal = to.rounded(to.apply("mul", x if mean is None else to.apply("sub", x, mean), inverse), sums)
    weighted = to.rounded(to.apply("mul", dy, scale), sums)
    dx = to.apply("sub", weighted, to.apply("mul", normal, to.mean(axes, weighted, normal)))
    if mean is not None:
        dx = to.apply("sub", dx, to.mean(axes, weighted))
    shared = tuple(axis for axis, size in enumerate(scale.shape) if size == 1)
    dscale, dbias = to.folded("add", shared, dy, normal), to.folded("add", shared, dy)
    return [to.apply("mul", dx, inverse), dscale, dbias]


_TRANSLATORS: dict[type, Callable[..., Sequence[Value | None]]] = {
    operations.Pointwise: _pointwise,
    operations.Matmul: _matmul,
    operations.Convolve: _convolve,
    operations.Reduce: _reduce,
    operations.Reshape: _reshape,
    operations.Index: _index,
    operations.Resample: _resample,
    operations.Normalize: _normalize,
    operations.NormalizeBackward: _normalize_backward,
}

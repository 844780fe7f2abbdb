"""Copies, which may change the layout and the type, and the functions that are made of copies."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from cydnn._kernels.arrays import begin, calling, like, new, target
from cydnn._kernels.copying import assign, fill_value, writing
from cydnn._kernels.formula import Formula
from cydnn._kernels.parts import Part
from cydnn._kernels.trace import promoted
from cydnn.runtime.arguments import as_axis, each_axis, is_finite
from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, named
from cydnn.runtime.layouts import Ints, as_format, as_ints, as_shape
from cydnn.typing import Array, DTypeLike, Format, HostArray, IntsLike, Out

if TYPE_CHECKING:
    from cydnn._kernels.symbols import Symbol
    from cydnn.descriptors.handle import Handle
    from cydnn.runtime.arrays import DeviceArray


def copy(
    x: Array | float,
    *,
    dtype: DTypeLike | None = None,
    format: Format | None = None,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """x in another type or format, or broadcast into `out`.

    Parameters
    ----------
    x
        An array. With `out` it may be a number.
    dtype
        The copy's type, by default that of x. Floats become ints by rounding toward 0.
    format
        "NCHW" for row-major order, or "NHWC" for channels last. By default the axes keep their order in
        memory.
    out
        The array to fill. It has a type and a format already, so give neither with it.
    """
    with named("copy"):
        if out is not None and (dtype is not None or format is not None):
            raise ArgumentError("out has a type and a format already")
        is_number = isinstance(x, (numbers.Real, np.generic)) and out is not None
        handle, source, to = begin("copy", handle, x_=None if is_number else x, out_=out)
        if source is None and not is_number:
            raise ArgumentTypeError("x must be an array, or with out a number")
        if to is None:
            dtype = source.dtype if dtype is None else as_dtype(dtype)
            if format is None:
                to = like(handle, source, dtype)
            else:
                to = new(handle, dtype, source.shape, as_format(format))
        copied: Out = assign(handle, to, fill_value(x, to) if is_number else source)
        return copied


def _rearranged(
    function: str,
    x: Array,
    out: Out | None,
    handle: Handle | None,
    view: Callable[..., object],
    *args: object,
) -> Out:
    with calling(function, handle, x=x, out_=out) as (handle, source, _):
        seen = source.view(view, *args)
        format = source.format if function == "flip" else "NCHW"
        return assign(handle, target(handle, out, seen.dtype, seen.shape, format), seen)


def transpose(
    x: Array, axes: IntsLike | None = None, *, out: Out | None = None, handle: Handle | None = None
) -> Out:
    """A row-major copy with the axes in another order.

    Parameters
    ----------
    axes
        For each axis of the result, the axis of x that it is. By default they are reversed.
    """
    return _rearranged("transpose", x, out, handle, np.transpose, axes)


def flip(
    x: Array, axis: IntsLike | None = None, *, out: Out | None = None, handle: Handle | None = None
) -> Out:
    """A copy with the order of its elements reversed.

    Parameters
    ----------
    axis
        The axis or axes to reverse along. By default it is all of them.
    """
    return _rearranged("flip", x, out, handle, _flipped, axis)


def _flipped(ghost: HostArray, axis: int | Ints | None) -> HostArray:
    return np.flip(ghost, axis) if ghost.ndim else ghost


def tile(x: Array, reps: IntsLike, *, out: Out | None = None, handle: Handle | None = None) -> Out:
    """x repeated along each axis, as in NumPy.

    Parameters
    ----------
    reps
        The number of copies along each axis. If there are fewer than x has axes, they are for the last
        ones; if there are more, x gains axes in front.
    """
    with calling("tile", handle, x=x, out_=out) as (handle, source, _):
        counts = as_ints(reps, "reps")
        if min(counts, default=0) < 0:
            raise ArgumentError(f"reps must be 0 or more, not {reps}")
        rank = max(len(counts), len(source.shape))
        counts, sizes = ((1,) * (rank - len(given)) + given for given in (counts, source.shape))
        pairs = list(zip(counts, sizes, strict=True))
        to = target(handle, out, source.dtype, tuple(a * b for a, b in pairs))
        copies = to.reshaped(tuple(n for pair in pairs for n in pair))
        return assign(handle, copies, source.reshaped(tuple(n for size in sizes for n in (1, size))))


def _joined(
    function: str, arrays: Sequence[Array], axis: int, out: Out | None, handle: Handle | None
) -> Out:
    with named(function):
        if not isinstance(arrays, Sequence) or not arrays:
            raise ArgumentTypeError("arrays must be a list of one or more arrays")
        by_name = {f"arrays[{n}]": x for n, x in enumerate(arrays)}
        handle, _, *parts = begin(function, handle, out_=out, **by_name)
        format = "NCHW" if function == "stack" else parts[0].format
        if function == "stack":
            if len({x.shape for x in parts}) > 1:
                raise ArgumentError(f"the shapes {[x.shape for x in parts]} differ")
            axis = as_axis(axis, "axis", (*parts[0].shape, 1))
            parts = [part.view(np.expand_dims, axis) for part in parts]
        axis = as_axis(axis, "axis", parts[0].shape)
        if len({(len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
            raise ArgumentError(
                f"the shapes {[x.shape for x in parts]} differ, other than on axis {axis}"
            )
        shape = (*parts[0].shape[:axis], sum(x.shape[axis] for x in parts), *parts[0].shape[axis + 1 :])
        to, end = target(handle, out, reduce(promoted, (x.dtype for x in parts)), shape, format), 0
        with writing(handle, to, to.dtype, to.format, *parts) as whole:
            for part in parts:
                start, end = end, end + part.shape[axis]
                assign(handle, whole[(*[slice(None)] * axis, slice(start, end))], part)
        return to.array


def concatenate(
    arrays: Sequence[Array], axis: int = 0, *, out: Out | None = None, handle: Handle | None = None
) -> Out:
    """The arrays, one after another along an axis.

    Parameters
    ----------
    arrays
        A list of arrays whose shapes differ only along `axis`. The result has their common type.
    axis
        The axis along which they are joined.
    """
    return _joined("concatenate", arrays, axis, out, handle)


def stack(
    arrays: Sequence[Array], axis: int = 0, *, out: Out | None = None, handle: Handle | None = None
) -> Out:
    """Arrays of one shape, along a new axis.

    Parameters
    ----------
    arrays
        A list of arrays of one shape. The result has their common type.
    axis
        The place of the new axis in the result.
    """
    return _joined("stack", arrays, axis, out, handle)


def pad(
    x: Array,
    pad_width: int | Sequence[Sequence[int]],
    value: float = 0,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """x within a border.

    Parameters
    ----------
    pad_width
        One width for every side, or a pair (before, after) for each axis. None may be negative.
    value
        The number that fills the border.
    """
    with calling("pad", handle, x=x, out_=out) as (handle, source, _):
        rank = len(source.shape)
        pairs = list(pad_width) if np.iterable(pad_width) else [(pad_width, pad_width)] * rank
        if len(pairs) != rank or not all(map(np.iterable, pairs)):
            raise ArgumentError(f"each axis of {source.shape} needs a pair in pad_width: {pad_width}")
        widths = [each_axis(pair, "each pair of pad_width", 2, 0) for pair in pairs]
        axes = list(zip(source.shape, widths, strict=True))
        to = target(handle, out, source.dtype, tuple(n + sum(w) for n, w in axes), source.format)
        with writing(handle, to, to.dtype, to.format, source) as whole:
            assign(handle, whole, fill_value(value, to))
            assign(handle, whole[tuple(slice(w[0], w[0] + n) for n, w in axes)], source)
        return to.array


_steps: Formula[Symbol] = Formula(lambda start, step, index: start + step * index, name="arange")


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    handle: Handle | None = None,
) -> DeviceArray:
    """A vector of start, start + step, and so on, up to `stop`, which is left out.

    Parameters
    ----------
    start, stop
        The ends of the range. With one argument, the range goes from 0 to it.
    step
        The difference between neighbours. It may be negative, but not 0.
    dtype
        The result's type. By default it is int64 if all three are ints, and else float32.
    """
    given = (0, start, step) if stop is None else (start, stop, step)
    if not all(map(is_finite, given)) or not step:
        raise ArgumentError(f"arange: it takes finite numbers and a step that is not 0: {given}")
    whole = all(isinstance(x, numbers.Integral) for x in given)
    start, stop, step = map(int if whole else float, given)
    if not (whole or math.isfinite((stop - start) / step)):
        raise ArgumentError(f"arange: (stop - start) / step overflows: {given}")
    count = -((start - stop) // step) if whole else math.ceil((stop - start) / step)
    with named("arange"):
        index = Part.positions(as_shape(max(count, 0)))
    return _steps(start, step, index, dtype=dtype, handle=handle)

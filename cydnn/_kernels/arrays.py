"""What the functions that are more than one formula share: their handle, and arrays for results."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from cydnn._calls.operands import operands, result, spec
from cydnn._kernels.parts import Part
from cydnn._kernels.symbols import REAL, WHOLE, kind_of
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, Error
from cydnn.runtime.layouts import Ints, Layout, as_int, as_ints, as_shape


def begin(function: str, handle: Any, **arrays: Any) -> tuple[Any, ...]:
    """The handle to use, and each array as a `Part`. One whose name ends in _ may be None."""
    names = tuple(name.rstrip("_") for name in arrays)
    parts = [
        None if array is None and name[-1] == "_" else Part.of(array, f"{function}: {name.rstrip('_')}")
        for name, array in arrays.items()
    ]
    return operands(function, handle, names, *(part and part.array for part in parts))[0], *parts


@contextmanager
def named(function: str) -> Iterator[None]:
    """Put the function's name in front of an error's message."""
    try:
        yield
    except Error as error:
        is_named = str(error).startswith((f"{function}:", f"{function}("))
        raise error if is_named else error._within(function) from None


def new(handle: Any, dtype: Any, shape: Ints, format: str = "NCHW") -> Part:
    """A new array on the handle's stream."""
    return Part.of(result(handle, spec(Layout.packed(dtype, as_shape(shape), format))), "")


def like(handle: Any, model: Part, dtype: Any = None) -> Part:
    """A new array with the shape and the order of axes of another."""
    layout = model.layout._replace(dtype=np.dtype(dtype or model.dtype))
    dense = Layout.packed(layout.dtype, layout.shape) if layout.overlaps else layout.compacted()
    return Part.of(result(handle, spec(dense)), "")


def target(handle: Any, out: Any, dtype: Any, shape: Ints, format: str = "NCHW") -> Part:
    """`out`, if it has the shape and would not cut off fractions; or if it is None, a new array."""
    if out is None:
        return new(handle, dtype, shape, format)
    part = Part.of(out, "out")
    check_shape("out", part, shape)
    if dtype is not None and part.dtype.kind in "biu" and np.dtype(dtype).kind in "fV":
        check_kind("out", part, REAL)
    return part


def outputs(function: str, handle: Any, out: Any, *models: Any) -> tuple[Any, list[Any]]:
    """The handle, and an array like each model. The first is `out`, if that is given."""
    handle, *parts = begin(function, handle, **{f"array {n}": x for n, x in enumerate(models)})
    return handle, [
        out if out is not None and not n else like(handle, x).array for n, x in enumerate(parts)
    ]


def check_shape(name: str, part: Part, shape: Ints) -> None:
    if part.shape != tuple(shape):
        raise ArgumentError(f"{name} must have the shape {tuple(shape)}, not {part.shape}")


def check_kind(name: str, part: Part, kind: str) -> None:
    """Refuse an array that is not of ints (WHOLE), or not of floats (REAL)."""
    if kind_of(part.dtype) != kind:
        wanted = {WHOLE: "ints", REAL: "floats"}[kind]
        raise ArgumentTypeError(f"{name} must be an array of {wanted}, not of {part.dtype}")


def one_axis(axis: Any, shape: Ints) -> int:
    """An axis, counted from the front."""
    if not -len(shape) <= as_int(axis, "axis") < len(shape):
        raise ArgumentError(f"axis {axis} is out of range for the shape {shape}")
    return int(axis) % len(shape)


def each_axis(name: str, value: Any, count: int, least: int) -> Ints:
    """A setting for each of `count` spatial axes. A bare int serves all."""
    values = as_ints(value, name, count)
    if len(values) != count or not all(least <= x < 1 << 24 for x in values):
        raise ArgumentError(f"{name} needs {count} values from {least} up to 2^24, and is {values}")
    return values


def format_of(part: Part) -> str:
    """NHWC if the channels are innermost, with or without gaps, and else NCHW."""
    layout = part.layout
    return "NCHW" if layout.overlaps else layout.compacted().format or "NCHW"


def sums_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type that an element type is accumulated in."""
    return np.dtype(
        np.int64 if kind_of(dtype) != REAL else np.float64 if dtype.itemsize == 8 else np.float32
    )

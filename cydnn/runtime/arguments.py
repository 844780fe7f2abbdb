"""The rules that calls on arrays share: for their settings, and for what follows from their arrays.

As `as_int` does, each rule takes the value, then its name for the message, and then any limits.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeGuard

import numpy as np

from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.runtime.layouts import Ints, Layout, as_int, as_ints

if TYPE_CHECKING:
    from cydnn.typing import Format, IntsLike


def is_number(value: object) -> TypeGuard[float]:
    """Whether it is a real number. ml_dtypes' scalars are not registered as such."""
    return isinstance(value, numbers.Real) or (
        isinstance(value, np.generic) and "float" in value.dtype.name
    )


def is_finite(value: object) -> TypeGuard[float]:
    """Whether it is a number that a float can hold, and not NaN or an infinity."""
    try:
        return isinstance(value, numbers.Real) and math.isfinite(value)
    except OverflowError:
        return False


def check_number(value: object, name: str) -> None:
    """Refuse what is not a real number. NaN and the infinities pass."""
    if not is_number(value):
        raise ArgumentTypeError(f"{name} must be a number, not {type(value).__name__}")


def as_number(value: float, name: str, least: float = -math.inf, most: float = math.inf) -> float:
    """A number in a range, whose infinite ends it may reach."""
    check_number(value, name)
    if not least <= float(value) <= most:
        raise ArgumentError(f"{name} must be from {least} to {most}, not {value}")
    return float(value)


def as_real(value: object, name: str, least: float, most: float = math.inf) -> float:
    """A finite number in a range."""
    if is_finite(value) and least <= float(value) <= most:
        return float(value)
    wanted = f"number from {least} to {most}" if most < math.inf else f"finite number, {least} or more"
    raise ArgumentError(f"{name} must be a {wanted}, not {value!r:.60}")


def as_reals(value: object, name: str, count: int, least: float, most: float = math.inf) -> list[float]:
    """A tuple or list of `count` such numbers. A bare one serves for all."""
    values = value if isinstance(value, (tuple, list)) else [value] * count
    if len(values) != count:
        raise ArgumentError(f"{name} needs one number or {count}, not {value!r:.60}")
    return [as_real(x, name, least, most) for x in values]


def as_fraction(value: object, name: str) -> float:
    """A number from 0 up to 1, but not 1 itself."""
    if is_number(value) and 0 <= float(value) < 1:
        return float(value)
    raise ArgumentError(f"{name} must be a number from 0 up to 1, not {value!r:.60}")


def check_numbers(least: float = -math.inf, **settings: object) -> None:
    """Refuse a setting that is a number, and is not finite or is below `least`. Arrays pass."""
    for name, value in settings.items():
        if isinstance(value, (float, numbers.Real)) and not (is_finite(value) and value >= least):
            bound = f", and {least} or more" if least > -math.inf else ""
            raise ArgumentError(f"{name} must be finite{bound}, not {value!r:.60}")


def as_int_in(value: SupportsIndex, name: str, least: int, most: float = math.inf) -> int:
    """An int from `least` to `most`."""
    number = as_int(value, name)
    if not least <= number <= most:
        wanted = f"from {least} to {most}" if most < math.inf else f"{least} or more"
        raise ArgumentError(f"{name} must be {wanted}, not {number}")
    return number


def as_axis(value: SupportsIndex, name: str, shape: Ints) -> int:
    """An axis, counted from the front."""
    axis, rank = as_int(value, name), len(shape)
    if not -rank <= axis < rank:
        raise ArgumentError(f"{name} {axis} is out of range for the shape {shape}")
    return axis % rank


def each_axis(value: IntsLike, name: str, count: int, least: int | None = None) -> Ints:
    """An int for each of `count` axes, or one for all. With `least`, they must also suit a kernel."""
    values = as_ints(value, name)
    if len(values) == 1:
        values *= count
    if least is not None and (len(values) != count or not all(least <= x < 1 << 24 for x in values)):
        raise ArgumentError(f"{name} needs {count} values from {least} up to 2^24, and is {values}")
    if len(values) != count:
        raise ArgumentError(f"{name} {values} needs one value, or one for each of {count} axes")
    return values


def as_flag(value: object, name: str) -> bool:
    """Where other libraries take a mode or a factor in a flag's place, truth would hide the mistake."""
    if value is not None and not (isinstance(value, (numbers.Integral, np.bool_)) and value in (0, 1)):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r:.60}")
    return bool(value)


def check_choice(value: object, name: str, words: Collection[str]) -> None:
    """Refuse what is not one of the words."""
    if not (isinstance(value, str) and value in words):
        *others, last = map(repr, words)
        raise ArgumentError(f"{name} must be {', '.join(others)} or {last}, not {value!r:.60}")


def check_given(array: object, name: str) -> None:
    """Refuse None for an array that is needed."""
    if array is None:
        raise ArgumentTypeError("expected an array on the device, not None")._within(name)


def dense_like(layout: Layout) -> Layout:
    """No gaps, and the same order of axes in memory. A broadcast array has none, and is row-major."""
    return Layout.packed(layout.dtype, layout.shape) if layout.overlaps else layout.compacted()


def format_of(layout: Layout) -> Format:
    """NHWC if the channels are innermost, with or without gaps, and else NCHW."""
    return "NHWC" if not layout.overlaps and layout.compacted().format == "NHWC" else "NCHW"


def real_type(*dtypes: np.dtype[Any] | str) -> np.dtype[Any]:
    """The type that arrays of these types are computed in: float64 if one is, and else float32."""
    return np.dtype(np.float64 if "float64" in dtypes else np.float32)

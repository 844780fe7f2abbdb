"""Checks of the settings that are real numbers or flags."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from cydnn.runtime.errors import ArgumentError, ArgumentTypeError


def is_finite(value: Any) -> bool:
    """Whether it is a number that a float can hold, and not NaN or an infinity."""
    try:
        return isinstance(value, numbers.Real) and math.isfinite(value)
    except OverflowError:
        return False


def as_real(name: str, value: Any, least: float, most: float = math.inf) -> float:
    """A finite number in a range."""
    if not (is_finite(value) and least <= float(value) <= most):
        wanted = (
            f"number from {least} to {most}" if most < math.inf else f"finite number, {least} or more"
        )
        raise ArgumentError(f"{name} must be a {wanted}, not {value!r:.60}")
    return float(value)


def as_reals(name: str, value: Any, count: int, least: float, most: float = math.inf) -> list[float]:
    """A tuple or list of `count` such numbers. A bare one serves for all."""
    values = value if isinstance(value, (tuple, list)) else [value] * count
    if len(values) != count:
        raise ArgumentError(f"{name} needs one number or {count}, not {value!r:.60}")
    return [as_real(name, x, least, most) for x in values]


def check_numbers(function: str, least: float = -math.inf, **settings: Any) -> None:
    """Refuse a setting that is a number, and is not finite or is below `least`. Arrays pass."""
    for name, value in settings.items():
        if isinstance(value, (float, numbers.Real)) and not (
            is_finite(value) and float(value) >= least
        ):
            bound = f", and {least} or more" * (least > -math.inf)
            raise ArgumentError(f"{function}: {name} must be finite{bound}, not {value!r:.60}")


def as_flag(name: str, value: Any) -> bool:
    """Where other libraries take a mode or a factor in a flag's place, truth would hide the mistake."""
    if value is not None and not (isinstance(value, (numbers.Integral, np.bool_)) and value in (0, 1)):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r:.60}")
    return bool(value)

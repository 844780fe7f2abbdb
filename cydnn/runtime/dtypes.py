"""Element types, as NumPy dtypes and as the small ints that the C checks compare.

The int is DLPack's type code times 256 plus the width in bits, so a foreign array needs no lookup.
"""

from __future__ import annotations

from functools import cache
from typing import Any, cast

import numpy as np

from cydnn.runtime.errors import ArgumentTypeError, RangeError

_CODES = {
    **{f"int{bits}": bits for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": 0x100 | bits for bits in (8, 16, 32, 64)},
    **{f"float{bits}": 0x200 | bits for bits in (16, 32, 64)},
    "bfloat16": 0x400 | 16,
    "complex64": 0x500 | 64,
    "bool": 0x600 | 8,
    "float8_e4m3fn": 0xA00 | 8,
    "float8_e5m2": 0xC00 | 8,
    "float8_e8m0fnu": 0xE00 | 8,
}
_NAMES = {code: name for name, code in _CODES.items()}


@cache
def _named(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # 30 ms, so only for those who use its types

        return cast(np.dtype[Any], np.dtype(getattr(ml_dtypes, name)))
    return np.dtype(name)


def as_dtype(spec: Any) -> np.dtype[Any]:  # noqa: ANN401 (it checks whatever it is given)
    """The dtype that a name, a NumPy type or a PyTorch dtype stands for."""
    if type(spec).__module__ == "torch":
        spec = str(spec).removeprefix("torch.")
    if isinstance(spec, str) and spec in _CODES:
        return _named(spec)
    # NumPy reads None and "float" as float64. To a C programmer "float" is 32 bits: ask, not guess.
    if spec is None or (isinstance(spec, str) and spec == "float"):
        raise _unknown(spec)
    try:
        dtype: np.dtype[Any] = np.dtype(spec)
    except (TypeError, ValueError, SyntaxError):
        raise _unknown(spec) from None
    code_of(dtype)
    return dtype


@cache
def code_of(dtype: np.dtype[Any]) -> int:
    """The int for a dtype."""
    if dtype.name not in _CODES or not dtype.isnative:
        raise _unknown(dtype)
    return _CODES[dtype.name]


def dtype_of(code: int) -> np.dtype[Any]:
    """The dtype for an int."""
    if code not in _NAMES:
        raise _unknown(f"DLPack type {code >> 8} of {code & 0xFF} bits")
    return _named(_NAMES[code])


def as_element(value: object, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """A number as one element of `dtype`, refused if the type cannot hold it."""
    if not isinstance(value, (int, float, complex, np.generic)) or isinstance(value, np.flexible):
        raise ArgumentTypeError(f"expected a number, not {type(value).__name__}")
    if dtype.kind != "c" and np.iscomplexobj(value):
        raise ArgumentTypeError(f"{value!r} is complex, and {dtype} is not")
    try:
        with np.errstate(all="ignore"):
            element = np.array(value.item() if isinstance(value, np.generic) else value).astype(dtype)
        if dtype.kind in "iub":
            fits = element.item() == value
        else:
            fits = bool(np.isfinite(element)) or not np.isfinite(complex(value))
    except (OverflowError, TypeError, ValueError):
        fits = False
    if not fits:
        raise RangeError(f"{value!r} does not fit {dtype}")
    return element


def _unknown(spec: object) -> ArgumentTypeError:
    return ArgumentTypeError(f"{spec!r} is not an element type; use one of {', '.join(_CODES)}")

"""Moves enums, structs and arrays between Python and C's host memory."""

from __future__ import annotations

import operator
import struct
import warnings
from enum import IntEnum
from functools import cache
from typing import Any

from cydnn.runtime.arguments import is_number as is_number
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, RangeError


class CEnum(IntEnum):
    """The base of the C enums."""

    def __init_subclass__(cls) -> None:
        # Only statuses pay for a comparison in Python. Set this late, it leaves their hash alone.
        if cls.__name__.endswith("Status_t"):
            cls.__eq__, cls.__ne__ = _status_equals, _status_differs  # type: ignore[method-assign, assignment]

    def __repr__(self) -> str:
        return self.name


def _status_equals(status: CEnum, other: object) -> bool:
    _warn_of_none(status, other)
    return int.__eq__(status, other)


def _status_differs(status: CEnum, other: object) -> bool:
    _warn_of_none(status, other)
    return int.__ne__(status, other)


def _warn_of_none(status: CEnum, other: object) -> None:
    """C's `if (call(...) != SUCCESS)` compares None with a status, and takes success for failure."""
    if other is None:
        warnings.warn(
            f"None is compared with {status!r}, and they never are equal. A call returns no status, "
            f"and raises if it fails: drop the test, or catch cydnn.Error",
            RuntimeWarning,
            stacklevel=3,
        )


def as_member(enum: Any, value: int) -> Any:
    """The member with this value, or the plain int if a newer library has added it."""
    return enum._value2member_map_.get(value, value)


@cache
def item_format(item: Any) -> str:
    """The `struct` format of an array's item: a format already, an enum or a struct."""
    if isinstance(item, str):
        return item
    if issubclass(item, CEnum):
        return "i"
    formats = [format for _, format, _ in item._c_fields]
    widest = max((format[-1] for format in formats), key=struct.calcsize)
    return f"{''.join(formats)}0{widest}"  # C pads a struct to the alignment of its widest field


def item_size(item: Any) -> int:
    """The bytes of one item."""
    return struct.calcsize(item_format(item))


def unpack(data: bytes, item: Any) -> list[Any]:
    """The items of a C array."""
    rows = struct.iter_unpack(item_format(item), data)
    if isinstance(item, str):
        return [value for (value,) in rows]
    if issubclass(item, CEnum):
        return [as_member(item, value) for (value,) in rows]
    fields = [enum for name, _, enum in item._c_fields if name != "reserved"]
    return [
        item(*(as_member(e, v) if e else v for e, v in zip(fields, row, strict=False))) for row in rows
    ]


def host_ints(values: Any, count: int, counted_by: str) -> tuple[int, ...]:
    """The first `count` of a sequence of ints. As in C, it may be longer."""
    if count < 0:
        raise ArgumentError(f"{counted_by} is {count}, and a count cannot be negative")
    try:
        on_device = getattr(values, "__dlpack_device__", lambda: (1,))()[0] != 1
        if on_device or isinstance(values, (str, dict)):
            raise TypeError
        given = len(values)
        result = tuple(operator.index(values[i]) for i in range(min(count, given)))
    except (TypeError, LookupError, OverflowError):
        raise ArgumentTypeError(
            f"expected a sequence of ints in host memory, not {values!r:.80}"
        ) from None
    if given < count:
        raise ArgumentError(f"has {given} values, and {counted_by} is {count}")
    return result


def pack(values: tuple[Any, ...], format: str) -> bytes:
    """A C array."""
    try:
        return struct.pack(f"{len(values)}{format}", *values)
    except (struct.error, OverflowError):
        kind = "an unsigned" if format.isupper() else "a"
        raise RangeError(
            f"{values!r:.200} has a value outside {kind} {8 * struct.calcsize(format)}-bit number"
        ) from None


def is_readonly(array: Any) -> bool:
    """Whether its library's arrays may never be written."""
    return type(array).__module__.partition(".")[0] in ("jax", "jaxlib")

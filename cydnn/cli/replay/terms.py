"""The terms that a script is made of.

The log gives them numbers only. Every name in a term comes from the tables or from this package, so
nothing in a log can become code.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from cydnn._calls.generated import types as t
from cydnn._calls.marshal import CEnum
from cydnn._calls.options import DATA_TYPE
from cydnn.cli.readers.log.entries import DAMAGED, Plain, Unreadable
from cydnn.runtime.dtypes import as_dtype

MAX_BYTES = 1 << 40
UNSET = "skipped a call with a descriptor that is not set"


class Name(str):
    """A variable of the script."""


@dataclass(frozen=True, eq=False)
class Invocation:
    """A call in the script."""

    function: str
    arguments: Sequence[Term] = ()
    keywords: dict[str, Term] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Definition:
    """A variable that is named after `stem`. In its setters, `ITSELF` stands for it."""

    stem: str
    value: Invocation
    setters: Sequence[Invocation] = ()


@dataclass(frozen=True, eq=False)
class Item:
    """An item of a variable that is a list."""

    of: Definition
    index: int


class Extent(NamedTuple):
    """The elements that a buffer must hold."""

    dtype: str
    size: int


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory at the record's address number `slot`, and the helper of `prelude` that fills it."""

    stem: str
    slot: int
    extent: Extent
    helper: str = "random"
    holds_state: bool = False  # another call's results must be in it
    asked: Term = None  # its size, if the script asks the device for that


@dataclass(frozen=True, eq=False)
class Workspace:
    """The one workspace that all calls share, and the size that this call needs."""

    size: Term


Term: TypeAlias = (
    "float | str | Invocation | Definition | Item | Buffer | Workspace | list[Term] | tuple[Term, ...] "
    "| dict[Term, Term] | None"
)
ITSELF, HANDLE = Name("itself"), Name("handle")


@dataclass(frozen=True, eq=False)
class Form:
    """A call without its addresses. One that cannot be replayed has no invocation, and one note."""

    function: str
    invocation: Invocation | None
    summary: str = ""
    notes: tuple[str, ...] = ()
    buffers: tuple[Buffer, ...] = ()
    is_invalid: bool = False  # cuDNN must refuse it, whether or not the log says so


def member(c_type: str, value: Plain) -> int:
    """An enum's member, from its number or its name. A number that the tables lack stays a number."""
    enum: type[CEnum] = getattr(t, c_type)
    if isinstance(value, str) and value in enum.__members__:
        return enum[value]
    if not isinstance(value, int):
        raise Unreadable(DAMAGED)
    return next((known for known in enum if known == value), value)


def is_enum(c_type: str) -> bool:
    """Whether the tables have an enum of this name."""
    found = getattr(t, c_type, None)
    return isinstance(found, type) and issubclass(found, CEnum)


def number(c_type: str, value: Plain) -> float:
    """A value of one of C's numbers, or of an enum."""
    if is_enum(c_type):
        return member(c_type, value)
    if c_type in ("float", "double") and isinstance(value, (int, float)):
        return float(value)
    if not isinstance(value, int):
        raise Unreadable(DAMAGED)
    return value


def element_of(data_type: int) -> tuple[str, int]:
    """The NumPy name of a type's values, and how many make one element.

    A type that cydnn has no arrays of gets enough bytes.
    """
    for word, known in DATA_TYPE.members.items():
        if known == data_type:
            name, _, lanes = word.partition("x")
            return name, int(lanes or 1)
    name = getattr(member("cudnnDataType_t", data_type), "name", "")
    if not name:
        raise Unreadable("skipped a call with a data type that is newer than cydnn")
    if name.endswith("BOOLEAN"):
        return "bool", 1
    if "FAST_FLOAT" in name:
        return "float32", 1
    return "uint8", next((size for word, size in _WIDE_TYPES.items() if word in name), 1)


_WIDE_TYPES = {"COMPLEX_FP64": 16, "COMPLEX_FP32": 8, "UINT32": 4}


def extent_of(data_type: int, shape: Sequence[int], strides: Sequence[int] | None = None) -> Extent:
    """The elements from a tensor's first to its last. Without strides it is packed."""
    if not shape:
        raise Unreadable(UNSET)
    if min(*shape, *(strides or ()), 0) < 0 or len(strides or shape) != len(shape) or len(shape) > 32:
        raise Unreadable(DAMAGED)
    size = math.prod(shape)
    if strides and size:
        size = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    dtype, lanes = element_of(data_type)
    return bounded(Extent(dtype, size * lanes))


def bounded(extent: Extent) -> Extent:
    """The extent, if a machine could hold it."""
    if not 0 <= extent.size * as_dtype(extent.dtype).itemsize <= MAX_BYTES:
        raise Unreadable(f"skipped a call with a buffer of more than {MAX_BYTES >> 40} TiB")
    return extent


def stem_of(name: str) -> str:
    """A parameter's name in lower case, with underscores, and without "Data" or "Desc"."""
    name = name.removesuffix("Data").removesuffix("Desc").removesuffix("desc") or name
    pairs = zip(" " + name, name, strict=False)
    return "".join(f"_{c}" if c.isupper() and before.islower() else c for before, c in pairs).lower()


def shape_text(shape: Sequence[int]) -> str:
    """Such as 8x3x32x32."""
    return "x".join(map(str, shape))

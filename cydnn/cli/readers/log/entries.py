"""The one parser of a record's lines, whatever its function.

Each line is an entry, `name: type=T; val=V;`. A descriptor is `name: type=T:`, with its own entries
indented below it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

INDENT = 4
DAMAGED = "skipped a record that is cut off, or broken by other output"

_MAX_NESTING = 32
_LINE = re.compile(r"i!( {5,}+[^\n]*+)")
_PARTS = re.compile(r" ?(?:(?:type|location)=([^;:]*+))?(?:; (?:val|addr|streamId)=([^;!]*+);)?")
# An enum's member comes with its number, as in CUDNN_DATA_HALF (2).
_INT = re.compile(r"(?:[\w|]++ \()?(-?\d{1,20}|0x[0-9a-f]{1,16})\)?", re.ASCII)
_FLOAT = re.compile(r"-?(?:\d++\.\d++(?:e[-+]\d++)?|\d++e[-+]\d++|inf|nan)", re.ASCII)
_WORDS = {"true": True, "false": False, "NULL_PTR": None, "(nil)": None}

Plain: TypeAlias = bool | int | float | str | tuple["Plain", ...] | None


class Unreadable(Exception):
    """A record that cannot be used. The message is the warning."""


class Entry(NamedTuple):
    """An argument, or a field of a descriptor. A pointer's `type` is "dev" or "host"."""

    depth: int
    name: str
    type: str
    text: str | None  # of its value; a descriptor has none
    entries: list[Entry]

    @property
    def value(self) -> Plain:
        """A number, a bool, a tuple, None for NULL, or else the text. An enum's member is an int."""
        if self.text is None:
            raise Unreadable(DAMAGED)
        if self.text.startswith("[") and self.text.endswith("]"):
            return tuple(_decoded(item) for item in self.text[1:-1].split(",") if item)
        return _decoded(self.text)

    @property
    def integer(self) -> int:
        if not isinstance(value := self.value, int):
            raise Unreadable(DAMAGED)
        return value

    @property
    def ints(self) -> tuple[int, ...]:
        items = self.value
        if not isinstance(items, tuple) or not all(type(item) is int for item in items):
            raise Unreadable(DAMAGED)
        return tuple(item for item in items if isinstance(item, int))

    def get(self, name: str) -> Entry | None:
        """The first of its entries that has this name."""
        return next((entry for entry in self.entries if entry.name == name), None)

    def at(self, *path: str) -> Entry:
        """The entry that these names lead to."""
        if not path:
            return self
        if (entry := self.get(path[0])) is None:
            raise Unreadable(DAMAGED)
        return entry.at(*path[1:])

    def walk(self) -> Iterator[Entry]:
        """All the entries below it, in the log's order."""
        for entry in self.entries:
            yield entry
            yield from entry.walk()


def _decoded(text: str) -> Plain:
    if text in _WORDS:
        return _WORDS[text]
    if number := _INT.fullmatch(text):
        return int(number[1], 16 if "x" in number[1] else 10)
    return float(text) if _FLOAT.fullmatch(text) else text


def split_line(line: str) -> tuple[int, str, str, str | None]:
    """The depth, the name, the type and the value's text of a line without its "i!"."""
    name, _, rest = line.partition(":")
    parts = _PARTS.match(rest)
    assert parts  # all of its pattern is optional
    return len(name) - len(name.lstrip(" ")), name.strip(), parts[1] or "", parts[2]


def parse(lines: Iterable[str]) -> Entry:
    """An entry that holds a call's arguments, from lines without their "i!"."""
    path = [Entry(1, "", "", None, [])]
    for line in lines:
        entry = Entry(*split_line(line), [])
        while len(path) > 1 and path[-1].depth >= entry.depth:
            path.pop()
        path[-1].entries.append(entry)
        if entry.text is None:
            path.append(entry)
        if len(path) > _MAX_NESTING:
            raise Unreadable(DAMAGED)
    return path[0]


def record_lines(text: bytes) -> tuple[str, ...]:
    """The lines that `parse` takes, from a text that may have labels and other output among them."""
    return tuple(_LINE.findall(text.decode("latin-1")))


def parse_record(text: bytes) -> Entry:
    """An entry that holds a call's arguments, from its record's text."""
    return parse(record_lines(text))

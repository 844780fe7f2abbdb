"""A row of a user's table."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from cydnn.cli import values
from cydnn.cli.values import InputError, Warn, at, shown

T = TypeVar("T")

# What a message calls the columns whose meaning is not their usual title.
_NAMES = {
    "channels": "in_channels (c)",
    "filters": "out_channels (k)",
    "input_h": "height (h)",
    "input_w": "width (w)",
    "kernel_h": "kernel_h (r)",
    "kernel_w": "kernel_w (s)",
}


@dataclass
class Row:
    """The cells of the known columns by their meaning, those columns' titles, and the decimal mark."""

    cells: dict[str, str]
    titles: dict[str, str]
    point: str
    warn: Warn

    def column(self, meaning: str) -> str:
        """A column's title, for a message."""
        return shown(self.titles[meaning])

    def read(self, meaning: str, read: Callable[[str, str], T], default: T | None = None) -> T:
        """A cell's value. With no default, it must have one."""
        if meaning in self.cells:
            with at(f"column {self.column(meaning)}"):
                return read(self.cells[meaning], self.point)
        if default is not None:
            return default
        if meaning in self.titles:
            raise InputError(f"column {self.column(meaning)} has no value")
        raise InputError(f"the header has no column for {_NAMES.get(meaning, meaning)}")

    def number(self, meaning: str, default: int | None = None) -> int:
        """A cell's whole number."""
        return self.read(meaning, values.integer, default)

    def batch(self) -> int:
        """The batch, which a table of layers often leaves out."""
        if "batch" in self.titles:
            return self.number("batch")
        self.warn("there is no batch column, so the batch is 1 unless --batch is given")
        return 1

    def only(self, *meanings: str) -> str | None:
        """Which of some columns that say the same thing has a value."""
        given = [meaning for meaning in meanings if meaning in self.cells]
        if len(given) > 1:
            first, second = map(self.column, given[:2])
            raise InputError(f"columns {first} and {second} give the same size; rename or remove one")
        return given[0] if given else None

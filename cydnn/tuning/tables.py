"""The columns of every table of candidates, and their layout as plain text."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cydnn._calls.options import MATH_TYPE
from cydnn.tuning.candidates import Candidate, byte_size, microseconds

_NARROWEST_TEXT = 16


@dataclass(frozen=True, kw_only=True)
class Row(Candidate):
    """A candidate with its place, from 1, and the work of its problem."""

    rank: int
    flops: int
    bytes: int

    @property
    def seconds(self) -> float:
        """The GPU time, or 0 if there is none."""
        return self.gpu_time or 0


def ranked(candidates: Iterable[Candidate], flops: int, nbytes: int) -> list[Row]:
    """Rows for candidates that stand best first."""
    return [
        Row(**vars(c), rank=rank, flops=flops, bytes=nbytes) for rank, c in enumerate(candidates, 1)
    ]


class Column(NamedTuple):
    """A heading, the text of a row's cell, and for a spreadsheet its exact value if that differs."""

    heading: str
    text: Callable[[Row], str]
    value: Callable[[Row], float | str | None] | None = None
    is_words: bool = False


def speed(amount: float, seconds: float) -> str:
    """An amount each second, to three digits."""
    if not (amount and seconds):
        return "-"
    rate = amount / seconds
    if rate >= 99.95:
        return f"{rate:,.0f}"
    return f"{rate:#.3g}" if rate >= 0.1 else f"{rate:.2g}"


def in_microseconds(seconds: float | None) -> float | None:
    """A time for a spreadsheet."""
    return None if seconds is None else round(seconds * 1e6, 3)


def _time(heading: str, seconds: Callable[[Row], float | None]) -> Column:
    return Column(
        heading, lambda row: microseconds(seconds(row)), lambda row: in_microseconds(seconds(row))
    )


def _speed(heading: str, amount: Callable[[Row], float]) -> Column:
    def value(row: Row) -> float | None:
        return amount(row) / row.seconds if amount(row) and row.seconds else None

    return Column(heading, lambda row: speed(amount(row), row.seconds), value)


def _spread(row: Row) -> str:
    return f"{row.spread / row.seconds:.1%}" if row.spread is not None and row.seconds else "-"


def _error(row: Row) -> str:
    return "-" if row.error is None else f"{row.error:.0e}"


def _notes(row: Row) -> str:
    """Those that no other column tells."""
    return " ".join(note for note in row.notes if note not in ("nondeterministic", "tensor_core"))


# By their titles in CSV.
COLUMNS: dict[str, Column] = {
    "rank": Column("#", lambda row: str(row.rank)),
    "gpu_time_us": _time("GPU µs", lambda row: row.gpu_time),
    "spread_us": Column("±", _spread, lambda row: in_microseconds(row.spread)),
    "host_time_us": _time("host µs", lambda row: row.host_time),
    "tflops": _speed("TFLOP/s", lambda row: row.flops / 1e12),
    "gb_per_s": _speed("GB/s", lambda row: row.bytes / 1e9),
    "workspace_bytes": Column(
        "workspace", lambda row: byte_size(row.workspace_size), lambda row: row.workspace_size
    ),
    "deterministic": Column("det", lambda row: "yes" if row.deterministic else "no", is_words=True),
    "math_type": Column("math", lambda row: MATH_TYPE.word(row.math_type), is_words=True),
    "error": Column("error", _error, lambda row: row.error),
    "way": Column("way", lambda row: row._label, lambda row: row.name, is_words=True),
    "notes": Column("notes", _notes, is_words=True),
}


def columns_for(rows: Sequence[Row]) -> dict[str, Column]:
    """The columns that say something of a problem's rows. With no arithmetic, its speed is in bytes."""
    columns = dict(COLUMNS)
    del columns["gb_per_s" if any(row.flops for row in rows) else "tflops"]
    if all(row.error is None for row in rows):
        del columns["error"]
    return columns


def table_of(columns: Collection[Column], rows: Iterable[Row], width: int = sys.maxsize) -> list[str]:
    """The lines of a table of candidates."""
    cells = [[column.text(row) for column in columns] for row in rows]
    left = [index for index, column in enumerate(columns) if column.is_words]
    return text_table([[column.heading for column in columns], *cells], width, left)


def text_table(lines: Sequence[Sequence[str]], width: int, left: Collection[int] = ()) -> list[str]:
    """Cells to the right, but in the columns of `left`. The last column wraps at `width`.

    No number is cut: a table whose other columns leave the last too little room is wider.
    """
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    columns = ("\n".join(column).split("\n") for column in zip(*lines, strict=True))
    *widths, last = (max(map(cell_len, column)) for column in columns)
    gap = 2 if sum(widths) + 2 * len(widths) + last <= width else 1
    taken = sum(widths) + gap * len(widths)
    last = min(last, max(width - taken, _NARROWEST_TEXT))
    table = Table.grid(padding=(0, gap, 0, 0))
    for index in range(len(widths)):
        table.add_column(justify="left" if index in left else "right", no_wrap=True)
    table.add_column(overflow="fold")
    for cells in lines:
        table.add_row(*map(Text, cells))  # a bare str would be read as markup
    text = io.StringIO()
    plain = Console(file=text, width=taken + last, force_terminal=False, force_jupyter=False)
    plain.print(table)
    return [line.rstrip() for line in text.getvalue().splitlines()]

"""What a table's columns mean, and the request that a row of them makes."""

from __future__ import annotations

import re
from collections.abc import Collection

from cydnn.cli.kinds import KINDS, convolution, convolution_columns, kind_of
from cydnn.cli.kinds.kind import Kind
from cydnn.cli.kinds.row import Row
from cydnn.cli.values import InputError, key, synonyms
from cydnn.cli.workload import Request

_OF_ANY_TABLE = convolution.KIND.titles | synonyms(
    name="layer layer_name label", count="repeat repeats repetitions occurrences calls", kind=""
)


def header_meanings(titles: list[str]) -> list[frozenset[str]]:
    """What each title may mean. A table is of convolutions, unless its titles tell of other kinds."""
    titles = [title if len(title) < 80 else "" for title in titles]
    usual = [convolution_columns.meanings(title) or _meaning(title, _OF_ANY_TABLE) for title in titles]
    is_of_convolutions = {"channels"} in usual and {"kind"} not in usual
    own: dict[str, str] = {}
    for kind in KINDS.values():
        if kind.needs_kind_column and {"kind"} not in usual:
            continue
        if kind is not convolution.KIND and _has_columns_of(kind, titles, is_of_convolutions):
            own |= kind.titles
    return [_meaning(title, own) or other for title, other in zip(titles, usual, strict=True)]


def _meaning(title: str, known: dict[str, str]) -> frozenset[str]:
    """A remark in brackets may follow a title."""
    meaning = known.get(key(title)) or known.get(key(re.split(r"[(\[]", title)[0]))
    return frozenset([meaning] if meaning else [])


def _has_columns_of(kind: Kind, titles: Collection[str], is_of_convolutions: bool) -> bool:
    """A letter has many meanings: n is a GEMM's only beside its m and k, and else is the batch."""
    present = frozenset().union(*(_meaning(title, kind.titles) for title in titles))
    letters = {name for name in kind.required if len(name) == 1}
    if letters and (is_of_convolutions or not letters <= present):
        return False
    return not present.isdisjoint(kind.marks)


def request(row: Row, place: str) -> Request:
    """A row's problem."""
    kind = kind_of(row.cells)
    fields = kind.from_row(row) if kind.from_row else {}
    for name, field in kind.fields.items():
        if name not in fields and (field.required or name in row.cells):
            fields[name] = row.read(name, field.read)
    if (count := row.number("count", 1)) < 1:
        raise InputError(f"the count is {count}, and must be at least 1")
    return Request(kind.name, fields, row.cells.get("name", ""), place, count)

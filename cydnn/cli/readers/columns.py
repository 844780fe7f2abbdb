"""What a table's columns mean, and the request that a row of them makes."""

from __future__ import annotations

import re
from collections.abc import Collection

from cydnn.cli.kinds import KINDS, convolution, convolution_columns, kind_names, kind_of
from cydnn.cli.kinds.kind import Kind
from cydnn.cli.kinds.row import Row
from cydnn.cli.readers import layer_types
from cydnn.cli.values import InputError, key, shown, synonyms
from cydnn.cli.workload import Request

_OF_ANY_TABLE = convolution.KIND.titles | synonyms(
    name="layer layer_name label", count="repeat repeats repetitions occurrences calls", kind=""
)
# These titles count only where no other column has their meaning.
_LOOSE = synonyms(batch="b", channels="channel", type="layer_type op op_type operator operation")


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
    meanings = [_meaning(title, own) or other for title, other in zip(titles, usual, strict=True)]
    has_matrices = "a" in map(key, titles)  # beside A, B is one too
    for index, title in enumerate(titles):
        loose = _meaning(title, _LOOSE)
        if not meanings[index] and loose not in meanings and not (has_matrices and loose == {"batch"}):
            meanings[index] = loose
    return meanings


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


def request(row: Row, place: str) -> Request | None:
    """A row's problem, or None for a layer of a type that has none."""
    type = shown(row.cells.get("type"))
    if layer_types.is_untimed(row):
        row.warn(f"layers of the type {type} are skipped")
        return None
    if layer_types.apply(row):
        return _request(row, place)
    try:
        found = _request(row, place)
    except InputError as error:
        row.warn(f"layers of the type {type} are skipped where {error}")
        return None
    if kind_names().meaning(row.cells["type"]) != found.kind:
        row.warn(f"layers of the type {type} are read as {KINDS[found.kind].title}")
    return found


def _request(row: Row, place: str) -> Request:
    has_marks = any(mark in row.cells for kind in KINDS.values() for mark in kind.marks)
    if has_marks or row.cells.keys() & {"kind", "channels", "filters", "kernel", "kernel_h"}:
        kind = kind_of(row.cells)
    else:  # so that the error names the empty cell
        kind = kind_of({meaning: "" for meaning in row.titles if meaning != "kind"})
    fields = kind.from_row(row) if kind.from_row else {}
    for name, field in kind.fields.items():
        if name not in fields and (field.required or name in row.cells):
            fields[name] = row.read(name, field.read)
    if (count := row.number("count", 1)) < 1:
        raise InputError(f"the count is {count}, and must be at least 1")
    return Request(kind.name, fields, row.cells.get("name", ""), place, count)

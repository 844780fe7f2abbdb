"""CSV and TSV as people save them: finds the header, and splits the rows under it."""

from __future__ import annotations

import csv
import re
import unicodedata
from collections.abc import Iterator
from typing import IO

from cydnn.cli.kinds import KINDS
from cydnn.cli.kinds.row import Row
from cydnn.cli.readers.columns import header_meanings, request
from cydnn.cli.readers.encoding import decoded
from cydnn.cli.readers.layer_types import cell_named_in
from cydnn.cli.readers.source import lines_and_encoding
from cydnn.cli.values import InputError, Warn, at, key, shown
from cydnn.cli.workload import Request

MAX_TITLE_LINES = 200
_DELIMITERS = ",;\t| "
_MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "null"}
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|average|geomean", re.IGNORECASE)


def recognises(head: bytes) -> bool:
    """Whether one of the first lines is a header."""
    start = b"\n".join(head.splitlines()[:MAX_TITLE_LINES])
    return has_header(decoded(start.replace(b"\0", b"")).split("\n"))


def has_header(lines: list[str]) -> bool:
    """The same, of lines of text."""
    return _find_header(lines[:MAX_TITLE_LINES]) is not None


def requests(stream: IO[bytes], warn: Warn) -> Iterator[Request]:
    """A request for each row."""
    lines, encoding = lines_and_encoding(stream)
    for found in requests_in(lines, warn):
        if encoding == "cp1252" and not found.name.isascii():
            warn(
                "it is not UTF-8, so names are read as Windows-1252; if they look wrong, save as UTF-8"
            )
        yield found


def requests_in(lines: list[str], warn: Warn) -> Iterator[Request]:
    """A request for each row of some lines of text. A later header starts another table."""
    start, delimiter = _find_header(lines[:MAX_TITLE_LINES]) or (0, ",")
    heading = [line for line in lines[:start] if line.strip(_DELIMITERS)][-1:]
    header, last, other_table = None, 0, 0
    for number, cells in _rows(lines, start, delimiter):
        follows_a_gap, last = number > last + 1, number
        with at(f"line {number}"):
            if header is None or _is_header(cells):
                header, heading, other_table = _Header(cells, heading, delimiter, warn), [], 0
            elif header.is_remark(cells):
                heading = cells
                if follows_a_gap and sum(map(bool, cells)) > 1 and not cells[0].startswith("#"):
                    other_table = number  # perhaps the header of a table of something else
            elif not header.is_repeat(cells):
                try:
                    found = request(header.row(cells), f"line {number}")
                except InputError:
                    if not other_table:
                        raise
                    warn(f"rows under line {other_table}, which is no known header, are skipped")
                    continue
                heading = []
                if found:
                    yield found


def _clean(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).strip().strip("\0\u200b\u2060\ufeff")


def _rows(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that has a value, and the number of its first line."""
    texts = (line.strip().expandtabs(1) if delimiter == " " else line for line in lines[start:])
    reader = csv.reader((text + "\n" for text in texts), delimiter=delimiter, skipinitialspace=True)
    number = start + 1
    try:
        for cells in reader:
            if any("\n" in cell and _holds_a_row(cell) for cell in cells) or (
                cells and cells[-1].endswith("\n") and start + reader.line_num == len(lines)
            ):
                raise InputError(f"line {number}: a quote is not closed")
            if any(cell.strip(" -:=+") for cell in cells):
                yield number, [_clean(cell) for cell in cells]
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {number}: {error}; is a quote not closed?") from None


def _is_header(cells: list[str]) -> bool:
    if any(cell.isdecimal() for cell in cells[1:3]):
        return False
    known = frozenset().union(*header_meanings(cells))
    return len(known) >= 3 or any(known.issuperset(kind.required) for kind in KINDS.values())


def _find_header(lines: list[str]) -> tuple[int, str] | None:
    """The index and the delimiter of the line that names most columns, before any row of numbers."""
    best, found = 0, None
    for index, line in enumerate(lines):
        if len(line) > 10_000:
            continue
        if found and re.search(rf"(^|[{found[1]}])\W*\d[\d.x]*\W*[{found[1]}]\W*\d", line[:1000]):
            break
        for delimiter in filter(line.__contains__, _DELIMITERS):
            try:
                _, cells = next(_rows(lines[index : index + 20], 0, delimiter), (0, []))
            except InputError:
                continue
            known = sum(map(bool, header_meanings(cells)))
            has_others = any(line.count(other) > 2 for other in ",;|")  # titles of several words
            is_prose = delimiter == " " and (has_others or known < 0.7 * len(cells))
            if known > best and not is_prose and _is_header(cells):
                best, found = known, (index, delimiter)
    return found


class _Header:
    """Where each known column is."""

    def __init__(self, titles: list[str], heading: list[str], delimiter: str, warn: Warn) -> None:
        if delimiter == " " and titles[0] == "#":
            titles = titles[1:]
        self.width, self.delimiter, self.warn = len(titles), delimiter, warn
        # `cydnn bench --csv` writes a row for each candidate, with the math type that it used.
        self.has_results = not {"way", "gpu_time_us"}.isdisjoint(titles)
        if self.has_results:
            pairs = zip(titles, header_meanings(titles), strict=True)
            titles = ["" if title == "math_type" or not known else title for title, known in pairs]
        meanings = dict(zip(titles, header_meanings(titles), strict=True))
        self.seen: set[object] = set()
        self.places: dict[str, int] = {}
        for index, title in enumerate(titles):
            if len(meanings[title]) > 1:
                raise InputError(
                    f"column {shown(title)} could be {' or '.join(sorted(meanings[title]))}"
                )
            for meaning in meanings[title]:
                first = self.places.setdefault(meaning, index)
                if first != index and meaning != "name":
                    raise InputError(
                        f"columns {shown(titles[first])} and {shown(title)} both mean {meaning}; "
                        f"rename or remove one"
                    )
        self.titles = {meaning: titles[index] for meaning, index in self.places.items()}
        self.implied: dict[str, str] = {}  # cells that every row has
        cell = cell_named_in(titles) or cell_named_in(heading)
        if (
            cell
            and "hidden_size" in self.places
            and self.places.keys().isdisjoint(("cell", "kind", "type"))
        ):
            self.implied["cell"] = self.titles["cell"] = cell
            titles = ["" if cell_named_in([title]) else title for title in titles]
        self.is_scale_sims = key(self.titles.get("input_h", "")) == "ifmapheight"
        self._check_letters({key(title) for title in titles})
        if ignored := [shown(title) for title in titles if title and not meanings[title]]:
            more = ", ..." if len(ignored) > 12 else ""
            warn(f"ignored columns: {', '.join(ignored[:12])}{more}")

    def _check_letters(self, keys: set[str]) -> None:
        if "p" in keys and not any(meaning.startswith("padding") for meaning in self.places):
            raise InputError("column 'p' could be the padding or the output's height; rename it")
        if "d" in keys and "kernel_d" not in self.places:
            raise InputError("column 'd' could be the depth or the dilation; write out its name")

    def is_remark(self, cells: list[str]) -> bool:
        """Whether a row is a comment, a heading, units or a total, and no problem."""
        if self.has_results and len(cells) == self.width:  # its layers may have any name
            return False
        if re.match(r"#(?![0-9A-Z/]+[!?]?$)|//", cells[0]):
            if len(cells) == self.width and self.places.get("name") == 0:
                self.warn("rows whose name starts with # or // are comments, and are skipped")
            return True
        first, *rest = [cell for cell in cells if cell] or [""]
        is_data = re.fullmatch(r"\W*\d[\W\dx]*", first) or re.search(r"\d", "".join(rest))
        if not (is_data or _holds_a_row(first)) or _TOTAL.fullmatch(first):
            self.warn("rows that are headings, notes or totals are skipped")
            return True
        return False

    def is_repeat(self, cells: list[str]) -> bool:
        """Whether a row of results is only another candidate for a problem that was read."""
        if not self.has_results:
            return False
        problem, before = tuple(tuple(cells[i : i + 1]) for i in self.places.values()), len(self.seen)
        self.seen.add(problem)
        return len(self.seen) == before

    def row(self, cells: list[str]) -> Row:
        """The cells by their meaning."""
        if len(cells) > self.width:
            cells = _rejoined(cells, self.delimiter)
        needed = max(
            (index + 1 for m, index in self.places.items() if m not in ("name", "type")), default=0
        )
        if any(cells[self.width :]) or len(cells) < needed:
            raise InputError(f"there are {len(cells)} cells, and the header has {self.width}")
        given = {m: cells[index] for m, index in self.places.items() if index < len(cells)}
        name = given.pop("name", "")
        given = {m: _value(cell) for m, cell in given.items() if cell.lower() not in _MISSING}
        point = "." if self.delimiter == "," else ""
        if re.fullmatch("[0-9]+,0{1,2}", given.get("channels", given.get("batch", ""))):
            point = ","
        if self.is_scale_sims and "DP" in name:  # its mark of a depthwise layer
            given["depthwise"] = "yes"
        return Row({**self.implied, **given, "name": name}, dict(self.titles), point, self.warn)


def _holds_a_row(cell: str) -> bool:
    """Whether one cell is a whole row, as a stray quote or another delimiter would make it."""
    return len(re.findall(r"[,;\t|] ?\d[\dx.]*+(?=[,;\t|\n]|$)| \d++(?= \d)", cell)) >= 2


def _value(cell: str) -> str:
    """A cell without the marks that make a spreadsheet keep it as text."""
    if cell.isascii() and cell.isalnum():
        return cell
    return " ".join(unicodedata.normalize("NFKC", cell).removeprefix("=").strip("'\"").split())


def _rejoined(cells: list[str], delimiter: str) -> list[str]:
    """The cells, with those that a tuple without quotes was split into made one again."""
    joined: list[str] = []
    for cell in cells:
        if joined and re.fullmatch(r"[(\[][^)\]]{0,80}", joined[-1]):
            joined[-1] += delimiter + cell
        else:
            joined.append(cell)
    return joined

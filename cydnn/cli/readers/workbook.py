"""An Excel workbook (.xlsx), each of whose sheets is read as a table."""

from __future__ import annotations

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

from cydnn.cli.readers import table
from cydnn.cli.readers.source import MiB
from cydnn.cli.values import InputError, Warn, at, shown
from cydnn.cli.workload import Request

if TYPE_CHECKING:
    from openpyxl.worksheet.worksheet import Worksheet

MAX_UNPACKED = 32 * MiB
MAX_CELLS = 2_000_000
_TOO_MANY = f"it spans more than {MAX_CELLS:,} cells; save the table as CSV"
# openpyxl makes an object for each cell of these ranges as it loads.
_RANGE = re.compile(rb"""(?:mergeCell|hyperlink)\s[^<>]{0,999}?\bref\s*=\s*["']([^"']{1,40})""")


def recognises(head: bytes) -> bool:
    """Whether it is a zip archive with a workbook's parts."""
    return head.startswith(b"PK\x03\x04") and bool(re.search(rb"xl/(workbook|worksheets|_rels)", head))


def requests(stream: BinaryIO, warn: Warn) -> Iterator[Request]:
    """The requests of each visible sheet that has a header."""
    for sheet in _sheets(io.BytesIO(stream.read())):
        place = f"sheet {shown(sheet.title)}"
        if sheet.sheet_state != "visible":
            warn(f"{place} is hidden, and is skipped")
            continue
        with at(place):
            lines = _lines(sheet)
            if table.has_header(lines):
                for request in table.requests_in(lines, warn):
                    yield request._replace(place=f"{place}: {request.place}")
            elif any(line.strip(',"') for line in lines):
                warn(f"{place} has no header that cydnn knows, and is skipped")


def _sheets(file: BinaryIO) -> list[Worksheet]:
    try:
        import openpyxl
    except ImportError:
        raise InputError("a workbook needs openpyxl: pip install 'cydnn[xlsx]'") from None
    try:
        _check_size(file)
        with warnings.catch_warnings(action="ignore"):  # of styles and charts that it leaves out
            return list(openpyxl.load_workbook(file, data_only=True, keep_links=False).worksheets)
    except InputError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each have their own
        raise InputError(f"the workbook is damaged: {error!r:.200}") from None


def _check_size(file: BinaryIO) -> None:
    from openpyxl.worksheet.cell_range import CellRange

    with zipfile.ZipFile(file) as archive:
        parts = archive.infolist()
        if sum(part.file_size for part in parts) > MAX_UNPACKED:
            raise InputError(f"it is larger than {MAX_UNPACKED // MiB} MiB unpacked; save it as CSV")
        cells = 0
        for part in parts:
            with archive.open(part) as content:
                for found in _RANGE.finditer(content.read(part.file_size)):
                    size = CellRange(found[1].decode()).size
                    cells += size["rows"] * size["columns"]
        if cells > MAX_CELLS:
            raise InputError(_TOO_MANY)


def _lines(sheet: Worksheet) -> list[str]:
    """The sheet as CSV, a line for each row. A merged cell's value counts in each of its rows."""
    if sheet.max_row * sheet.max_column > MAX_CELLS:
        raise InputError(_TOO_MANY)
    rows = [
        ["" if value is None else " ".join(str(value).splitlines()) for value in row]
        for row in sheet.iter_rows(min_row=1, min_col=1, values_only=True)
    ]
    for merged in sheet.merged_cells.ranges:
        for row in rows[merged.min_row : merged.max_row]:
            row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().splitlines()

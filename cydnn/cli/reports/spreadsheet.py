"""The results as CSV, with one row a candidate."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator

from cydnn.cli.results import CUDNN, FIND, Result, Run
from cydnn.cli.text import printable
from cydnn.cli.values import Fields, Value, field_text
from cydnn.tuning.tables import COLUMNS

# The columns after the problem's fields.
RESULTS = (
    "count", "status", *COLUMNS, "heuristic_rank", "find_winner", "cudnn_best_way", "cudnn_best_us",
    "reason", "device", "cudnn", "command",
)  # fmt: skip
_OF_THE_REFUSED = "way", "math_type", "deterministic", "error"

# Where a formula could start. In some countries a spreadsheet starts a new cell at each semicolon.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[-=+@])""")


def csv_text(run: Run) -> str:
    """The table. A problem that failed, or was not run, has one row."""
    settings = [_settings(result) for result in run.results]
    titles = ["name", "kind", *dict.fromkeys(key for cells in settings for key in cells), *RESULTS]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, titles))
    for result, cells in zip(run.results, settings, strict=True):
        cells |= {key: getattr(result, key) for key in ("name", "kind", "count", "command")}
        if run.environment:
            cells |= {"device": run.environment.gpu, "cudnn": run.environment.cudnn}
        if result.won_by_us and (best := result.rivals.get(CUDNN)):
            cells |= {"cudnn_best_way": str(best.choice), "cudnn_best_us": round(best.seconds * 1e6, 3)}
        for outcome in _outcomes(result):
            row = cells | outcome
            writer.writerow(_cell(row.get(title)) for title in titles)
    return text.getvalue()


def _settings(result: Result) -> Fields:
    """The problem's fields, in all their digits. The math type that it allows is not a candidate's."""
    renamed = {"math_type": "allowed_math_type"}
    given = {key: value for key, value in result.fields.items() if value is not None}
    return {renamed.get(key, key): field_text(value) for key, value in given.items()}


def _outcomes(result: Result) -> Iterator[Fields]:
    if not result.winner:
        yield {"status": "failed" if result.cause else "not run", "reason": result.cause}
        return
    for row in result.rows:
        cells: Fields = {"status": "ok" if row.ok else "refused", "reason": row.refusal}
        for title in COLUMNS if row.ok else _OF_THE_REFUSED:
            cells[title] = (COLUMNS[title].value or COLUMNS[title].text)(row)
        cells["notes"] = " ".join(row.notes)  # all of them
        if row.heuristic_rank is not None:
            cells["heuristic_rank"] = row.heuristic_rank + 1
        if FIND in result.rivals:
            cells["find_winner"] = row is result.rivals[FIND]
        yield cells


def _cell(value: Value) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.7g}"
    return _FORMULA.sub(r"\1'", printable(field_text(value)))

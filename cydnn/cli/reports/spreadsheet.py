"""The results as CSV, with one row a candidate."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Iterator

from cydnn.cli.results import CUDNN, FIND, OWN, Result, Run
from cydnn.cli.text import printable
from cydnn.cli.values import Fields, Value, field_text
from cydnn.tuning.choices import named_knobs
from cydnn.tuning.tables import COLUMNS, in_microseconds

# The columns after the problem's fields.
RESULTS = (
    "count", "status", *COLUMNS, "heuristic_rank", "find_winner", "cudnn_best_way", "cudnn_best_us",
    "reason", "device", "cudnn", "command", "way_knobs", "rank_time_us", "used_calls", "gain_us",
    "untimed_calls", "kernel_names", "torch_gpu_time_us", "torch_host_time_us", "torch_reason",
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
    is_profile = any(result.used for result in run.results)
    for result, cells in zip(run.results, settings, strict=True):
        cells |= {key: getattr(result, key) for key in ("name", "kind", "count", "command")}
        if run.environment:
            cells |= {"device": run.environment.gpu, "cudnn": run.environment.cudnn}
        if result.won_by_us and (best := result.rivals.get(CUDNN)):
            cells |= {
                "cudnn_best_way": str(best.choice),
                "cudnn_best_us": in_microseconds(best.seconds),
            }
        if is_profile:
            cells["untimed_calls"] = max(result.count - result.contest(OWN).calls, 0)
        if peer := result.peer:
            cells["torch_gpu_time_us"] = in_microseconds(peer.gpu_time)
            cells["torch_host_time_us"] = in_microseconds(peer.host_time)
            cells["torch_reason"] = peer.refusal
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
    used = {row.rank: calls for row, calls in result.own}
    gains = {row.rank: max(contest.gain, 0) for row, contest in result.own_contests()}
    for row in result.rows:
        cells: Fields = {"status": "ok" if row.ok else "refused", "reason": row.refusal}
        for title in COLUMNS if row.ok else _OF_THE_REFUSED:
            cells[title] = (COLUMNS[title].value or COLUMNS[title].text)(row)
        cells["notes"] = " ".join(row.notes)  # all of them
        cells["way_knobs"] = " ".join(f"{name}={value}" for name, value in named_knobs(row.choice))
        if row.score < math.inf:
            cells["rank_time_us"] = in_microseconds(row.score)
        if row is result.winner:
            cells["kernel_names"] = " | ".join(result.kernels)
        cells["used_calls"] = used.get(row.rank)
        cells["gain_us"] = in_microseconds(gains.get(row.rank))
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

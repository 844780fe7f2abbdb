"""The benchmark's tables, as plain text that fits the terminal, or 80 columns in a pipe."""

from __future__ import annotations

import re
import shutil
import textwrap
from collections.abc import Iterator, Sequence

from cydnn.cli import documents
from cydnn.cli.text import printable
from cydnn.cli.workload import Entry, Record
from cydnn.tuning.candidates import Candidate, byte_size, microseconds, refusals_text

_MATH = {"tensor_op": "tensor", "allow_conversion": "convert"}
_DIRECTIONS = {
    "forward": "fwd",
    "backward_data": "dgrad",
    "backward_filter": "wgrad",
    "training": "train",
}
_SHARED = "direction", "dtype", "format", "math_type"


def _width() -> int:
    return max(shutil.get_terminal_size().columns, 60)


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, _width(), initial_indent=indent, subsequent_indent=indent + "  ", break_on_hyphens=False
    )


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Columns to the right, and a last one of text, which wraps."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    gap = " " * (2 if sum(widths) + 2 * (len(widths) - 1) <= _width() else 1)
    for *cells, text in rows:
        start = "".join(cell.rjust(width) + gap for cell, width in zip(cells, widths, strict=False))
        indent = " " * (len(start) + 2)
        wrapper = textwrap.TextWrapper(_width(), start, indent, break_long_words=len(text.split()) > 2)
        if len(text.split()) < 3 and len(start + text) > _width():
            yield f"{start.rstrip()}\n{text:>{_width()}}"
        else:
            yield wrapper.fill(text) if len(start) < _width() - 12 else start + text


def listing(entries: Sequence[Entry]) -> str:
    """The problems that were read."""
    rows = [(f"{e.count:,}", f"{printable(e.name)}: " * bool(e.name) + str(e.problem)) for e in entries]
    total = f"{_counted(len(entries), 'problem')}, {_counted(sum(e.count for e in entries), 'call')}"
    return "\n".join([*_table([("count", "problem"), *rows]), total])


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def report(document: Record, detailed: bool, top: int | None) -> str:
    """The candidates of each problem if `detailed`; and for several problems, a row for each."""
    environment, done = document["environment"], [p for p in document["problems"] if "candidates" in p]
    options = environment["options"]
    terms = [f"cuDNN {environment['cudnn']}"]
    terms += (
        [] if (limit := options["workspace_limit"]) is None else [f"workspace up to {byte_size(limit)}"]
    )
    terms += [text for name, text in _OPTIONS.items() if options[name]]
    parts = [_wrapped(f"Measured on {printable(environment['gpu'])}, {', '.join(terms)}")]
    parts += ["\n".join(_details(record, top)) for record in done if detailed or record["failure"]]
    if len(document["problems"]) > 1 and done:
        parts.append("\n".join(_summary(done)))
    return "\n\n".join(parts)


_OPTIONS = {"deterministic": "deterministic", "cold": "cold L2", "check": "checked against float64"}


def _rate(flops: float, seconds: float) -> str:
    rate = flops / seconds / 1e12
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}" if rate >= 1 else f"{rate:.2g}"


def _score(row: Record) -> float:
    return Candidate._from_record(row).score


def _rivals(record: Record) -> dict[str, int | None]:
    """The rows that cuDNN's heuristic and its Find chose."""
    first = documents.heuristic(record)
    return {"heuristic": record["candidates"].index(first) if first else None, "Find": record["find"]}


def _short(name: str) -> str:
    """An engine with only the values of its knobs, or an algorithm without "implicit"."""
    name = re.sub(r"^engine ([0-9]+) k[0-9]+=", r"e\1:", name.replace("IMPLICIT_PRECOMP", "PRECOMP"))
    return re.sub(r" k[0-9]+=", ",", name)


def _details(record: Record, top: int | None) -> Iterator[str]:
    name = f"{printable(record['name'])}: " * bool(record["name"])
    yield _wrapped(f"{name}{record['title']}" + f", {record['count']:,} times" * (record["count"] > 1))
    if record["failure"]:
        first, *rest = record["failure"].splitlines()
        yield _wrapped(f"FAILED: {printable(first)}", "  ")
        yield from (_wrapped(printable(line.strip()), "    ") for line in rest)
    else:
        yield from _ranking(record, top)
    # One line, whatever its length, so that it can be copied.
    yield f"  $ {record['command']}"


def _ranking(record: Record, top: int | None) -> Iterator[str]:
    rows, rivals = record["candidates"], _rivals(record)
    ran = [row for row in rows if row["refusal"] is None]
    checked = any(row["error"] is not None for row in ran)
    table = [
        [
            "#",
            "GPU µs",
            "±",
            "host µs",
            "TFLOP/s",
            "workspace",
            "det",
            "math",
            *["error"] * checked,
            "way",
        ]
    ]
    shown = [i for i in range(len(ran)) if top is None or i < top or i in rivals.values()]
    for index in shown:
        row = ran[index]
        table.append([
            str(index + 1),
            microseconds(row["gpu_time"]),
            f"{(row['spread'] or 0) / (row['gpu_time'] or 1):.1%}",
            microseconds(row["host_time"]),
            _rate(record["flops"], row["gpu_time"]),
            byte_size(row["workspace"]),
            "yes" if row["deterministic"] else "no",
            _MATH.get(row["math_type"], row["math_type"]),
            *[f"{row['error'] or 0:.0e}"] * checked,
            row["name"] if _width() >= 130 else _short(row["name"]),
        ])  # fmt: skip
    yield from _table(table)
    if len(shown) < len(ran):
        yield f"  and {len(ran) - len(shown)} more; --top 0 shows all"
    if _width() < 130 and any(_short(ran[index]["name"]) != ran[index]["name"] for index in shown):
        yield "  eN:a,b is engine N with its knobs' values"
    notes = [note for note in ran[0]["notes"] if note != "tensor_core"]
    notes += ["from the cache"] * record["saved"]
    yield _wrapped(f"Winner: {ran[0]['name']}" + f" ({', '.join(notes)})" * bool(notes), "  ")
    for who, chosen in rivals.items():
        if chosen is not None:
            yield _wrapped(f"cuDNN's {who} chose {_verdict(rows, chosen)}", "  ")
    if reasons := refusals_text(map(Candidate._from_record, rows), _width() - 2):
        yield "  Refused:"
        yield from (f"  {printable(line)}" for line in reasons.splitlines())


def _verdict(rows: Sequence[Record], index: int) -> str:
    row, best = rows[index], rows[0]["gpu_time"]
    if row["refusal"] is not None:
        return f"{row['name']}, which was refused"
    if index == 0:
        return "the winner"
    host = f", and {_score(row) / best:.2f}x with its host time" * (_score(row) > row["gpu_time"])
    return f"number {index + 1}, at {row['gpu_time'] / best:.2f}x the winner's GPU time{host}"


def _label(record: Record, varying: Sequence[str]) -> str:
    """A problem in few words: what all of a table's problems share is left out."""
    words = record["title"].split()[1:]
    words = [word for word in words if word not in {record.get(n) for n in _SHARED if n not in varying}]
    first = _DIRECTIONS[record["direction"]] if "direction" in record else record["kind"]
    text = " ".join([*[first] * ("direction" in varying), *words])
    text = re.sub(
        r"\b(p)adding |\b(s)tride |\b(d)ilation |\b(g)roups |\* ", lambda m: m[0][0].strip("*"), text
    )
    return f"{printable(record['name'])} {text}".strip()


def _summary(done: Sequence[Record]) -> Iterator[str]:
    varying = [name for name in _SHARED if len({record.get(name) for record in done}) > 1]
    if shared := [str(done[0][name]) for name in _SHARED if name not in varying and name in done[0]]:
        yield f"All are {', '.join(shared)}."
    table = [["count", "GPU µs", "TFLOP/s", "heur.", "Find", "problem"]]
    total, flops = 0.0, 0
    rivals: dict[str, list[tuple[float, float]]] = {"heuristic": [], "Find": []}
    for record in done:
        cells = ["FAILED", "", "", ""]
        if rows := record["candidates"]:
            count, best = record["count"], rows[0]["gpu_time"]
            total, flops = total + count * best, flops + count * record["flops"]
            cells = [microseconds(best), _rate(record["flops"], best)]
            for who, index in _rivals(record).items():
                theirs = None if index is None else rows[index]["gpu_time"]
                rivals[who] += [(count * theirs, count * best)] if theirs else []
                cells.append(f"{theirs / best:.2f}" if theirs else "-")
        table.append([f"{record['count']:,}", *cells, _label(record, varying)])
    ran = [record for record in done if record["candidates"]]
    if ran:
        sums = [[sum(side) for side in zip(*pairs, strict=True)] for pairs in rivals.values()]
        ratios = [f"{pair[0] / pair[1]:.2f}" if pair else "-" for pair in sums]
        calls = sum(record["count"] for record in ran)
        table.append(
            [
                f"{calls:,}",
                microseconds(total),
                _rate(flops, total),
                *ratios,
                "total, weighted by count",
            ]
        )
    if any(rivals.values()):
        yield from _table(table)
        yield _wrapped("heur. and Find: the GPU time of cuDNN's own choices over the winner's.")
    else:
        yield from _table([[*row[:3], row[-1]] for row in table])
    if len(ran) < len(done):
        yield f"{_counted(len(done) - len(ran), 'problem')} failed, outside the total."

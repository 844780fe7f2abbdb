"""The benchmark's tables, as plain text that fits the terminal, or 80 columns in a pipe."""

from __future__ import annotations

import shutil
import textwrap
from collections.abc import Iterator, Sequence

from cydnn.cli.results import (
    CUDNN,
    FIND,
    HEURISTIC,
    RIVALS,
    Result,
    Run,
    Total,
    rivals_among,
    shared_fields,
)
from cydnn.cli.text import printable
from cydnn.cli.workload import Entry
from cydnn.tuning.candidates import refusals_text
from cydnn.tuning.tables import COLUMNS, Column, Row, columns_for, table_of, text_table

_ROOM_FOR_NAMES = 130
_BRIEF_MATH = {"tensor_op": "tensor", "allow_conversion": "convert"}
_HEADINGS = {HEURISTIC: "heur.", FIND: "Find", CUDNN: "cuDNN"}
_CHOSE = {HEURISTIC: "The heuristic chose", FIND: "cuDNN's Find chose", CUDNN: "cuDNN's own best is"}


def _width() -> int:
    return max(shutil.get_terminal_size().columns, 60)


def _wrapped(text: str, indent: str = "") -> str:
    wrapper = textwrap.TextWrapper(_width(), indent, indent + "  ", break_on_hyphens=False)
    return wrapper.fill(printable(text))


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _named(name: str, problem: object) -> str:
    return printable(f"{name}: {problem}" if name else problem)


def listing(entries: Sequence[Entry]) -> str:
    """The problems that were read."""
    lines = [(f"{entry.count:,}", _named(entry.name, entry.problem)) for entry in entries]
    total = f"{_counted(len(entries), 'problem')}, {_counted(sum(e.count for e in entries), 'call')}"
    return "\n".join([*text_table([("count", "problem"), *lines], _width()), total])


def report(run: Run, detailed: bool, top: int | None) -> str:
    """The candidates of each problem if `detailed`; and for several problems, a row for each."""
    environment, done = run.environment, list(run.finished().values())
    assert environment
    conditions = [environment.gpu, f"cuDNN {environment.cudnn}", *environment.terms]
    parts = [_wrapped(f"Measured on {', '.join(conditions)}")]
    parts += ["\n".join(_details(result, top)) for result in done if detailed or result.cause]
    if len(run.results) > 1 and done:
        parts.append("\n".join(_summary(done)))
    return "\n\n".join(parts)


def _details(result: Result, top: int | None) -> Iterator[str]:
    times = f", {result.count:,} times" if result.count > 1 else ""
    yield _wrapped(_named(result.name, result.title) + times)
    if result.cause:
        first, *rest = result.cause.splitlines()
        yield _wrapped(f"FAILED: {first}", "  ")
        yield from (_wrapped(line.strip(), "    ") for line in rest)
    else:
        yield from _ranking(result, top)
    # One line, whatever its length, so that it can be copied.
    yield f"  $ {printable(result.command)}"


def _brief_math(row: Row) -> str:
    word = COLUMNS["math_type"].text(row)
    return _BRIEF_MATH.get(word, word)


def _ranking(result: Result, top: int | None) -> Iterator[str]:
    ran, winner = result.timed, result.timed[0]
    rivals = {rival: result.rivals[rival] for rival in rivals_among([result])}
    shown = [row for row in ran if top is None or row.rank <= top or row in rivals.values()]
    is_brief = _width() < _ROOM_FOR_NAMES and any(row.choice._brief() != row.name for row in shown)
    columns = columns_for(ran)
    del columns["notes"]
    columns["math_type"] = Column("math", _brief_math)
    columns["way"] = Column("way", lambda row: printable(row.choice._brief() if is_brief else row.name))
    yield from table_of(columns.values(), shown, _width())
    if len(shown) < len(ran):
        yield f"  and {len(ran) - len(shown)} more; --top 0 shows all"
    if is_brief:
        yield "  eN:a,b is engine N with its knobs' values"
    notes = [note for note in winner.notes if note != "tensor_core"]
    if result.saved:
        notes.append("from the cache")
    yield _wrapped(f"Winner: {winner.name}" + (f" ({', '.join(notes)})" if notes else ""), "  ")
    for rival, row in rivals.items():
        yield _wrapped(f"{_CHOSE[rival]} {_verdict(row, winner)}", "  ")
    if reasons := refusals_text(result.candidates, _width() - 2):
        yield "  Refused:"
        yield from (f"  {printable(line)}" for line in reasons.splitlines())


def _verdict(row: Row, winner: Row) -> str:
    if not row.ok:
        return f"{row.name}, which was refused"
    if row is winner:
        return "the winner"
    verdict = f"number {row.rank}, at {row.seconds / winner.seconds:.2f}x the winner's GPU time"
    if row.score > row.seconds:
        verdict += f", and {row.score / winner.seconds:.2f}x with its host time"
    return verdict


def _summary(done: Sequence[Result]) -> Iterator[str]:
    shared, total, rivals = shared_fields(done), Total(done), rivals_among(done)
    if shared:
        yield f"All are {', '.join(shared.values())}."
    measures = total.measures(total)
    lines = [["count", *measures, *(_HEADINGS[rival] for rival in rivals), "problem"]]
    for result in done:
        cells = list(total.measures(result.winner).values()) if result.winner else ["FAILED"]
        cells += [""] * (len(measures) - len(cells))
        label = printable(f"{result.name} {result.label(shared, brief=True)}".strip())
        lines.append([f"{result.count:,}", *cells, *_slowdowns(result, rivals), label])
    if total.results:
        cells = [*measures.values(), *_slowdowns(total, rivals)]
        lines.append([f"{total.count:,}", *cells, "total, weighted by count"])
    yield from text_table(lines, _width())
    if rivals:
        meanings = "; ".join(f"{_HEADINGS[rival]}: {RIVALS[rival]}" for rival in rivals)
        yield _wrapped(f"GPU time over the winner's, for {meanings}.")
    if failed := len(done) - len(total.results):
        yield f"{_counted(failed, 'problem')} failed, outside the total."


def _slowdowns(work: Result | Total, rivals: Sequence[str]) -> list[str]:
    return [f"{ratio:.2f}" if ratio else "-" for ratio in map(work.slowdown, rivals)]

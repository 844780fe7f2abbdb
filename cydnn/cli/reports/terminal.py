"""The benchmark's tables, as plain text that fits the terminal, or 80 columns in a pipe."""

from __future__ import annotations

import shutil
import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence

from cydnn.cli.reports import gains, sweeps
from cydnn.cli.results import (
    CUDNN,
    FIND,
    HEURISTIC,
    HOST_TIME,
    MEANINGS,
    OWN,
    PEER,
    Peer,
    Result,
    Run,
    Total,
    compared_among,
    rivals_among,
    shared_fields,
)
from cydnn.cli.text import counted, printable
from cydnn.cli.workload import Entry
from cydnn.tuning.candidates import duration, microseconds, refusals_text
from cydnn.tuning.choices import innermost, named_knobs
from cydnn.tuning.tables import COLUMNS, Column, Row, columns_for, table_of, text_table

_ROOM_FOR_NUMBERS = 70  # in a table of candidates
_BRIEF_MATH = {"tensor_op": "tensor", "allow_conversion": "convert"}
_HEADINGS = {OWN: "own", HEURISTIC: "heur.", FIND: "Find", CUDNN: "cuDNN", PEER: "torch"}
_CHOSE = {HEURISTIC: "The heuristic chose", FIND: "cuDNN's Find chose", CUDNN: "cuDNN's own best is"}


def _width() -> int:
    return max(shutil.get_terminal_size().columns, 60)


def _wrapped(text: str, indent: str = "") -> str:
    wrapper = textwrap.TextWrapper(_width(), indent, indent + "  ", break_on_hyphens=False)
    return wrapper.fill(printable(text))


def _named(name: str, problem: object) -> str:
    return printable(f"{name}: {problem}" if name else problem)


def listing(entries: Sequence[Entry]) -> str:
    """The problems that were read."""
    lines = [(f"{entry.count:,}", _named(entry.name, entry.problem)) for entry in entries]
    total = f"{counted(len(entries), 'problem')}, {counted(sum(e.count for e in entries), 'call')}"
    return "\n".join([*text_table([("count", "problem"), *lines], _width()), total])


def report(run: Run, detailed: bool, top: int | None) -> str:
    """The candidates of each problem if `detailed`; and for several problems, a row for each."""
    environment, done = run.environment, list(run.finished().values())
    assert environment
    conditions = [environment.gpu, f"cuDNN {environment.cudnn}", *environment.terms]
    parts = [_wrapped(f"Measured on {', '.join(conditions)}")]
    sweep = sweeps.of(run)
    if profile := gains.among(done, sweep):
        parts.append("\n".join(_gains(profile)))
    parts += ["\n".join(_details(result, top)) for result in done if detailed or result.cause]
    if len(run.results) > 1 and done:
        parts.append("\n".join(_summary(done, sweep)))
    if sweep and done:
        parts.append("\n".join(_side_by_side(sweep)))
    return "\n\n".join(parts)


def _label(result: Result, without: Collection[str]) -> str:
    return printable(f"{result.name} {result.label(without, brief=True)}".strip())


def _change(result: Result) -> str:
    """A line with the program's own choices, and the winner."""
    own = ", ".join(row.choice._brief() for row, _ in result.own)
    if not (own and result.winner):
        return ""
    if [row for row, _ in result.own] == [result.winner]:
        return printable(f"ran the winner, {own}")
    winner = result.winner.choice._brief()
    if not result.own_contests():
        return printable(f"ran {own}, not timed; {winner} wins")
    if not gains.worth_changing(result).calls:
        return printable(f"ran {own}; no gain by {winner}")
    return printable(f"ran {own} -> {winner}")


def _gains(profile: gains.Gains) -> Iterator[str]:
    yield from map(_wrapped, profile.sentences())
    if profile.leaders:
        yield _wrapped(profile.leaders_title + ":")
        shared, lines = shared_fields(profile.results), [[*gains.HEADINGS, "problem"]]
        for result in profile.leaders:
            lines.append([*profile.cells(result), f"{_label(result, shared)}\n{_change(result)}"])
        yield from text_table(lines, _width())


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
    named = [*rivals.values(), *(row for row, _ in result.own)]
    shown = [row for row in ran if top is None or row.rank <= top or row in named]
    is_brief = any(_ROOM_FOR_NUMBERS + len(row._label) > _width() for row in shown)
    columns = columns_for(ran)
    del columns["notes"]
    columns["math_type"] = Column("math", _brief_math)
    columns["way"] = Column(
        "way", lambda row: printable(row.choice._brief() if is_brief else row._label)
    )
    yield from table_of(columns.values(), shown, _width())
    if len(shown) < len(ran):
        yield f"  and {len(ran) - len(shown)} more; --top 0 shows all"
    if is_brief:
        yield from _knob_legend(shown)
    notes = [note for note in winner.notes if note != "tensor_core"]
    if result.saved:
        notes.append("from the cache")
    yield _wrapped(f"Winner: {winner._label}" + (f" ({', '.join(notes)})" if notes else ""), "  ")
    if result.tie_break:
        yield _wrapped(result.tie_break, "  ")
    # These are not wrapped, so that they can be sought in a profiler's output.
    yield from (f"  Kernel: {printable(name)}" for name in result.kernels)
    for row, calls in result.own:
        yield _wrapped(f"In {counted(calls, 'call')} the program ran {_own_verdict(row, winner)}", "  ")
    for rival, row in rivals.items():
        yield _wrapped(f"{_CHOSE[rival]} {_verdict(row, winner)}", "  ")
    if result.peer:
        yield _wrapped(_peer_verdict(result.peer, result.contest(PEER).slowdown), "  ")
    if reasons := refusals_text(result.candidates, _width() - 2):
        yield "  Refused:"
        yield from (f"  {printable(line)}" for line in reasons.splitlines())


def _knob_legend(rows: Iterable[Row]) -> Iterator[str]:
    """What the numbers in brief names stand for."""
    legends = []
    for row in rows:
        if names := [name for name, _ in named_knobs(row.choice)]:
            legends.append(f"{innermost(row.choice)._brief().partition(':')[0]}:{','.join(names)}")
    if legends:
        yield _wrapped(f"Knobs: {'  '.join(dict.fromkeys(legends))}", "  ")


def _verdict(row: Row, winner: Row) -> str:
    if not row.ok:
        return f"{row._label}, which was refused"
    if row is winner:
        return "the winner"
    verdict = f"number {row.rank}"
    if winner.seconds:
        verdict += f", at {row.seconds / winner.seconds:.2f}x the winner's GPU time"
        if row._is_host_bound or winner._is_host_bound:
            verdict += f", and {row.score / winner.score:.2f}x with host time"
    return verdict


def _own_verdict(row: Row, winner: Row) -> str:
    if row is winner:
        return "the winner"
    if row.ok:
        return f"{row._label}: {_verdict(row, winner)}"
    if row.seconds and winner.seconds:
        slowdown = row.seconds / winner.seconds
        return f"{row._label}, which is not allowed to win, at {slowdown:.2f}x the winner's GPU time"
    return f"{row._label}, which was not timed"


def _peer_verdict(peer: Peer, slowdown: float | None) -> str:
    if not (peer.gpu_time and slowdown):
        return f"{PEER} {peer.version} was not timed: {peer.refusal}"
    verdict = (
        f"{PEER} {peer.version} takes {duration(peer.gpu_time)}, {slowdown:.2f}x the winner's GPU time"
    )
    return f"{verdict}, and {duration(peer.host_time)} on the host" if peer.host_time else verdict


def _summary(done: Sequence[Result], sweep: sweeps.Sweep | None) -> Iterator[str]:
    shared, whole, rivals = shared_fields(done), Total(done), compared_among(done)
    if shared:
        yield _wrapped(f"All are {', '.join(shared.values())}.")
    headings = whole.headings
    lines = [["count", *headings, *(_HEADINGS[rival] for rival in rivals), "problem"]]
    for result in done:
        failed = ["FAILED", *[""] * (len(headings) - 1)]
        cells = Total.of_one_call(result).measures(headings) if result.winner else failed
        label = f"{_label(result, shared)}\n{_change(result)}".rstrip()
        lines.append([f"{result.count:,}", *cells, *_slowdowns(result, rivals), label])
    totals = {f"total of {name}": total for name, total in sweep.totals.items()} if sweep else {}
    for name, total in (totals or {"total, weighted by count": whole}).items():
        if total.results:
            cells = [*total.measures(headings), *_slowdowns(total, rivals)]
            lines.append([f"{total.count:,}", *cells, printable(name)])
    yield from text_table(lines, _width())
    if whole.has_host_time:
        yield _wrapped(HOST_TIME)
    if rivals:
        meanings = "; ".join(f"{_HEADINGS[rival]}: {MEANINGS[rival]}" for rival in rivals)
        yield _wrapped(f"GPU time over the winner's, for {meanings}.")
    if failures := len(done) - len(whole.results):
        yield f"{counted(failures, 'problem')} failed, outside the total."


def _slowdowns(work: Result | Total, rivals: Sequence[str]) -> list[str]:
    ratios = (work.contest(rival).slowdown for rival in rivals)
    return [f"{ratio:.2f}" if ratio else "-" for ratio in ratios]


def _side_by_side(sweep: sweeps.Sweep) -> Iterator[str]:
    yield "Side by side: each winner's time in µs."
    # A heading has a line for each of its words, which keeps the columns narrow.
    headings = ["\n".join(map(printable, name.split())) for name in sweep.totals]
    lines = [["count", *headings, "problem"]]
    for row in sweep.rows:
        times = [
            microseconds(x.winner.score) if x.winner else "FAILED" if x.cause else "-" for x in row
        ]
        lines.append([f"{row[0].count:,}", *times, _label(row[0], sweep.unsaid)])
    lines += [["", *cells, printable(title)] for title, cells in sweep.footing().items()]
    yield from text_table(lines, _width())

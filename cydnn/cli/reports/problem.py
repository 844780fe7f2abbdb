"""One problem's part of the web page, and the small pieces that the page's tables share with it."""

from __future__ import annotations

from collections.abc import Sequence

from cydnn.cli.reports import figures
from cydnn.cli.reports.figures import anchor, rate
from cydnn.cli.reports.markup import Content, Markup, Table, facts, tag
from cydnn.cli.results import OWN, PEER, Peer, Result, Total, rivals_among
from cydnn.cli.text import counted
from cydnn.tuning.candidates import duration, refusals
from cydnn.tuning.choices import spelled_out
from cydnn.tuning.tables import Row, columns_for

TIMES = "\N{MULTIPLICATION SIGN}"
_LEADING_ROWS = 10


def ratio(value: float | None) -> Content:
    """A time over the winner's, marked if it is well behind."""
    if value is None:
        return "-"
    return tag("span", f"{value:.2f}{TIMES}", class_="behind" if value >= 1.1 else None)


def standing(result: Result, rival: str) -> Content:
    """As "1.25x #3". A saved search has lost the rows that a rank would count."""
    row = result.own[0][0] if rival == OWN and len(result.used) == 1 else result.rivals.get(rival)
    slowdown = result.contest(rival).slowdown
    if row and not (row.ok or slowdown):
        return "not timed" if rival == OWN else "refused"
    rank = f"#{row.rank}" if row and row.ok and not result.saved else None
    return ratio(slowdown), tag("small", rank, class_="rank")


def way(row: Row) -> Markup:
    """A choice with its knobs' names. Its tip has their numbers, as files and cuDNN's log do."""
    return tag("code", spelled_out(row.choice), title=str(row.choice))


def brief_way(row: Row, lead: str = "") -> Markup:
    """A choice for a crowded table. Its tip has the knobs' names."""
    return tag("code", lead, row.choice._brief(), title=spelled_out(row.choice))


def own_ways(result: Result) -> Content:
    """What the program ran, with the calls of each if it ran several."""
    if len(result.used) == 1:
        return way(result.own[0][0])
    return [(way(row), tag("small", counted(calls, "call"))) for row, calls in result.own]


def speed_of(total: Total) -> str:
    """On the GPU, in FLOP, or for work with no arithmetic, in bytes."""
    amount, unit = (total.flops, "FLOP") if total.flops else (total.bytes, "B")
    speed = rate(amount / total.gpu_seconds, unit) if total.gpu_seconds else "-"
    if total.has_host_time:
        return f"with host time; {duration(total.gpu_seconds)} on the GPU, at {speed}"
    return f"at {speed}"


def named(name: str, problem: str) -> Content:
    """A problem under its layer's name, if it has one."""
    return (tag("b", name), " ", tag("small", problem)) if name else tag("span", problem)


def outcome(result: Result) -> Markup:
    """What became of a problem that has no winner."""
    return (
        tag("span", f"Failed: {result.cause}", class_="bad") if result.cause else tag("span", "Not run")
    )


def section(index: int, result: Result, in_full: bool, is_open: bool) -> Markup:
    """All about a problem. If not `in_full`, it lacks the candidates that it would fold away."""
    state: Content = tag("span", "failed", class_="bad") if result.cause else "not run"
    parts: list[Content] = [tag("p", outcome(result))]
    if result.winner:
        state, parts = duration(result.winner.score), _results(result, in_full)
    if result.kernels:
        names = (tag("li", tag("code", name)) for name in result.kernels)
        parts += [tag("h3", "The winner's kernels"), tag("ol", names, class_="kernels")]
    if reasons := refusals(result.candidates):
        count = sum(not row.ok for row in result.candidates)
        parts.append(tag("details", tag("summary", f"{count} refused"), facts(reasons, "refusals")))
    if result.was_run:
        parts += [tag("h3", "To repeat it"), tag("pre", tag("code", result.command))]
    label = tag("span", named(result.name, result.title or result.label()), class_="label")
    heading = tag("summary", tag("i", str(index + 1)), label, tag("b", state))
    # A link to what a closed <details> holds opens it, so the id is on the inside.
    inside = tag("div", parts, id=anchor(index))
    return tag("details", heading, inside, class_="problem", open="" if is_open else None)


def _results(result: Result, in_full: bool) -> list[Content]:
    rows, best = result.timed, result.timed[0]
    rivals = [(rival, result.rivals[rival]) for rival in rivals_among([result])]
    marked = [*((OWN, row) for row, _ in result.own), *rivals]
    leading = {*rows[:_LEADING_ROWS], *figures.pareto_front(rows), *(row for _, row in marked)}
    if not in_full:
        rows = [row for row in rows if row in leading]
    speed = f"{duration(best.score)} {speed_of(Total.of_one_call(result))}"
    items: dict[str, Content] = {"Winner": (speed, way(best), tag("small", result.tie_break))}
    if result.used:
        items[OWN] = standing(result, OWN), own_ways(result)
    for rival, row in rivals:
        host = f" ranked by its {duration(row.score)} on the host" if row._is_host_bound else None
        items[rival] = standing(result, rival), tag("small", host), way(row)
    if result.peer:
        items[f"{PEER} {result.peer.version}"] = _peer(result, result.peer)
    saved = "saved earlier, so only its winning rows are here"
    items["Search"] = saved if result.saved else duration(result.search_seconds)
    verdict = facts(items, "verdict"), figures.time_against_workspace(rows, marked)
    return [tag("div", verdict, class_="beside"), _candidates(rows, marked, leading)]


def _peer(result: Result, peer: Peer) -> Content:
    if not peer.gpu_time:
        return f"Not timed: {peer.refusal}"
    host = f", and {duration(peer.host_time)} on the host" if peer.host_time else None
    return ratio(result.contest(PEER).slowdown), " ", tag("small", duration(peer.gpu_time), host)


def _candidates(rows: Sequence[Row], marked: Sequence[tuple[str, Row]], leading: set[Row]) -> Markup:
    """The table of the ways that ran. Those that are not `leading` are folded away."""
    columns, lines = columns_for(rows), []
    table = Table([f"<{c.heading}" if c.is_words else c.heading for c in columns.values()])
    for row in rows:
        cells: dict[str, Content] = {key: column.text(row) for key, column in columns.items()}
        badges = [(" ", tag("mark", k, class_=k.lower())) for k, v in marked if v is row]
        cells["way"] = tag("code", row._label), badges
        style = None if row in leading else "rest"
        lines.append(table.row(list(cells.values()), "best" if row.rank == 1 else style))
    folded = not leading.issuperset(rows)
    switch = tag("label", tag("input", type="checkbox"), f" Show all {len(rows)}") if folded else None
    return tag("div", tag("h3", "Candidates"), switch, table.around(lines), class_="candidates")

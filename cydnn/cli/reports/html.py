"""The results as one web page, which needs no network and no JavaScript."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from importlib import resources
from statistics import geometric_mean

from cydnn.cli.reports import figures
from cydnn.cli.reports.figures import anchor, rate
from cydnn.cli.reports.markup import Content, Markup, Table, facts, tag
from cydnn.cli.results import RIVALS, Environment, Result, Run, Total, rivals_among, shared_fields
from cydnn.tuning.candidates import byte_size, duration, refusals
from cydnn.tuning.tables import Row, columns_for

# With more problems than this, the page leaves out the candidates that it would fold away.
MOST_IN_FULL = 500
_MOST_OPEN = 3
_LEADING_ROWS = 10
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_TIMES = "\N{MULTIPLICATION SIGN}"


def page(run: Run) -> str:
    """The whole page."""
    environment = run.environment
    device = environment.gpu if environment else "Problems, not yet run"
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    head = (
        tag("meta", charset="utf-8"),
        Markup('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", f"cydnn bench: {device}"),
        tag("style", Markup(style)),
    )
    sections = _sections(run)
    ids = {name: name.lower().replace(" ", "-") for name in sections}
    body = (
        tag("header", tag("p", "cydnn bench", class_="kicker"), tag("h1", device)),
        _environment(environment) if environment else None,
        _headlines(run.results, on_gpu=not (environment and environment.reference_device)),
        tag("nav", (tag("a", name, href=f"#{ids[name]}") for name in sections)),
        tag("main", (tag("section", tag("h2", k), v, id=ids[k]) for k, v in sections.items())),
    )
    return f"<!doctype html>\n{tag('html', tag('head', head), tag('body', body), lang='en')}\n"


def _sections(run: Run) -> dict[str, Content]:
    results = run.results
    shared = shared_fields(results) if len(results) > 1 else {}
    all_are = f" All are {', '.join(shared.values())}." if shared else ""
    summary = f"The winner of each problem, and its share of the total.{all_are}"
    if meanings := "; ".join(f"{rival} is {RIVALS[rival]}" for rival in rivals_among(results)):
        summary += f" {meanings}: each with its GPU time over the winner's, and its rank."
    weighted = f"The winners' GPU times, weighted by count.{all_are}"
    layers = figures.time_by_layer(results) if len(results) > 1 else None
    ceilings = run.environment.ceilings if run.environment else None
    roofline = figures.roofline(results, ceilings) if ceilings else None
    roofs = (
        "The winners, under ceilings that were measured on this device. Bytes count each operand once. "
        "A point can pass a ceiling if its data stays in the L2 cache, or if its method needs fewer "
        "operations than the plain one."
    )
    ranks = (
        "An engine ranks by its GPU time. A legacy algorithm ranks by the larger of its GPU and host "
        "times, and the charts show that time. ± is the interquartile range, as a share of the time, "
        "and det is whether every run gives the same bits."
    )
    if len(results) > MOST_IN_FULL:
        ranks += " With so many problems only the leading candidates are here; --csv has them all."
    details = [_problem(index, result, len(results)) for index, result in enumerate(results)]
    charts = ("Time by layer", weighted, layers), ("Roofline", roofs, roofline)
    tables = ("Summary", summary, _summary(results, shared)), ("Problems", ranks, details)
    # A few problems are the point of their page, and many would push the charts out of sight.
    order = (*tables, *charts) if len(results) <= _MOST_OPEN else (*charts, *tables)
    return {name: (tag("p", note, class_="note"), parts) for name, note, parts in order if parts}


def _environment(environment: Environment) -> Content:
    items: dict[str, Content] = {
        "cuDNN": environment.cudnn,
        "CUDA driver": environment.cuda_driver,
        "cydnn": environment.cydnn,
        "Python": environment.python,
        "Date": environment.date.replace("T", " ", 1),
        "Options": ", ".join(environment.terms) or "defaults",
    }
    warning = (
        tag("b", "No GPU was used."),
        " These times are NumPy's on the reference device, not cuDNN's.",
    )
    return facts(items), tag("p", warning, class_="banner") if environment.reference_device else None


def _ratio(ratio: float | None) -> Content:
    if ratio is None:
        return "-"
    return tag("span", f"{ratio:.2f}{_TIMES}", class_="behind" if ratio >= 1.1 else None)


def _standing(result: Result, rival: str) -> Content:
    """As "1.25x #3". A saved search has lost the rows that a rank would count."""
    row = result.rivals.get(rival)
    if row and not row.ok:
        return "refused"
    rank = f"#{row.rank}" if row and not result.saved else None
    return _ratio(result.slowdown(rival)), tag("small", rank, class_="rank")


def _speed(work: Total | Row) -> str:
    """In FLOP, or for work with no arithmetic, in bytes."""
    amount, unit = (work.flops, "FLOP") if work.flops else (work.bytes, "B")
    return rate(amount / work.seconds, unit) if work.seconds else "-"


def _headlines(results: Sequence[Result], on_gpu: bool) -> Markup:
    total = Total(results)
    done, failed = total.results, sum(result.cause is not None for result in results)
    items: dict[str, Content] = {}
    if total.seconds:
        overall = tag("small", f"weighted by count, at {_speed(total)}")
        items["Total GPU time" if on_gpu else "Total NumPy time"] = duration(total.seconds), overall
    left = {"failed": failed, "not run": len(results) - len(done) - failed}
    if missing := ", ".join(f"{count:,} {state}" for state, count in left.items() if count):
        items["Problems timed"] = (
            f"{len(done):,} of {len(results):,}",
            tag("small", missing, class_="bad"),
        )
    else:
        searched = duration(sum(result.search_seconds for result in done))
        items["Problems timed"] = f"{len(done):,}", tag("small", f"searched in {searched}")
    for rival in rivals_among(results) if on_gpu else ():
        if ratios := [ratio for result in done if (ratio := result.slowdown(rival))]:
            mean = f", geomean of {len(ratios):,}" if len(done) > 1 else ""
            basis = tag("small", f"the winner's GPU time{mean}")
            items[RIVALS[rival]] = f"{geometric_mean(ratios):.2f}{_TIMES}", basis
    return facts(items, "headlines")


def _named(name: str, problem: str) -> Content:
    return (tag("b", name), " ", tag("small", problem)) if name else tag("span", problem)


def _outcome(result: Result) -> Markup:
    """What became of a problem that has no winner."""
    return (
        tag("span", f"Failed: {result.cause}", class_="bad") if result.cause else tag("span", "Not run")
    )


def _summary(results: Sequence[Result], shared: Collection[str]) -> Markup:
    total, rivals, rows = Total(results), rivals_among(results), []
    sums = total.measures(total)
    table = Table(["#", "<problem", "count", *sums, "share", "workspace", *rivals, "<winner"])
    for index, result in enumerate(results):
        link = tag(
            "a", _named(result.name, result.label(shared)), href=f"#{anchor(index)}", class_="label"
        )
        cells: list[Content] = [str(index + 1), link, f"{result.count:,}"]
        if result.winner:
            cells += total.measures(result.winner).values()
            cells.append(f"{result.seconds / total.seconds:.1%}" if total.seconds else "-")
            cells.append(byte_size(result.winner.workspace_size))
            cells += [_standing(result, rival) for rival in rivals]
            cells.append(tag("code", str(result.winner.choice)))
        else:
            cells.append(_outcome(result))
        rows.append(table.row(cells))
    ratios = [(_ratio(total.slowdown(rival)), tag("small", class_="rank")) for rival in rivals]
    foot = ["", "Total, weighted by count", f"{total.count:,}", *sums.values(), "", "", *ratios, ""]
    return table.around(rows, table.row(foot) if total.count else None)


def _problem(index: int, result: Result, among: int) -> Markup:
    state: Content = tag("span", "failed", class_="bad") if result.cause else "not run"
    parts: list[Content] = [tag("p", _outcome(result))]
    if result.winner:
        state, parts = duration(result.winner.seconds), _results(result, among <= MOST_IN_FULL)
    if reasons := refusals(result.candidates):
        count = sum(not row.ok for row in result.candidates)
        parts.append(tag("details", tag("summary", f"{count} refused"), facts(reasons, "refusals")))
    if result.was_run:
        parts += [tag("h3", "To repeat it"), tag("pre", tag("code", result.command))]
    label = tag("span", _named(result.name, result.title or result.label()), class_="label")
    heading = tag("summary", tag("i", str(index + 1)), label, tag("b", state))
    # A link to what a closed <details> holds opens it, so the id is on the inside.
    inside = tag("div", parts, id=anchor(index))
    return tag("details", heading, inside, class_="problem", open="" if among <= _MOST_OPEN else None)


def _results(result: Result, in_full: bool) -> list[Content]:
    rows, best = result.timed, result.timed[0]
    rivals = {rival: result.rivals[rival] for rival in rivals_among([result])}
    leading = {*rows[:_LEADING_ROWS], *figures.pareto_front(rows), *rivals.values()}
    if not in_full:
        rows = [row for row in rows if row in leading]
    speed = f"{duration(best.seconds)}, {_speed(best)}"
    items: dict[str, Content] = {"Winner": (speed, tag("code", str(best.choice)))}
    for rival, row in rivals.items():
        is_host_bound = row in result.timed and row.score > row.seconds
        host = f" ranked by its {duration(row.score)} on the host" if is_host_bound else None
        items[rival] = _standing(result, rival), tag("small", host), tag("code", str(row.choice))
    saved = "saved earlier, so only its winning rows are here"
    items["Search"] = saved if result.saved else duration(result.search_seconds)
    verdict = facts(items, "verdict"), figures.time_against_workspace(rows, rivals)
    return [tag("div", verdict, class_="beside"), _candidates(rows, rivals, leading)]


def _candidates(rows: Sequence[Row], rivals: dict[str, Row], leading: set[Row]) -> Markup:
    """The table of the ways that ran. Those that are not `leading` are folded away."""
    columns, lines = columns_for(rows), []
    table = Table([f"<{c.heading}" if c.is_words else c.heading for c in columns.values()])
    for row in rows:
        cells: dict[str, Content] = {key: column.text(row) for key, column in columns.items()}
        badges = [(" ", tag("mark", k, class_=k.lower())) for k, v in rivals.items() if v is row]
        cells["way"] = tag("code", row.name), badges
        style = None if row in leading else "rest"
        lines.append(table.row(list(cells.values()), "best" if row.rank == 1 else style))
    folded = not leading.issuperset(rows)
    switch = tag("label", tag("input", type="checkbox"), f" Show all {len(rows)}") if folded else None
    return tag("div", tag("h3", "Candidates"), switch, table.around(lines), class_="candidates")

"""The results as one web page, which needs no network and no JavaScript."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources
from statistics import geometric_mean

from cydnn.cli import documents
from cydnn.cli.reports import figures
from cydnn.cli.reports.figures import anchor, duration, rate
from cydnn.cli.reports.markup import Content, Markup, Table, facts, tag
from cydnn.cli.workload import Record
from cydnn.tuning.candidates import byte_size, microseconds

# With more problems than this, the page leaves out the candidates that it would fold away.
MOST_IN_FULL = 500
_MOST_OPEN = 3
_LEADING_ROWS = 10
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_NONE = "\N{EN DASH}"
_TIMES = "\N{MULTIPLICATION SIGN}"


def page(document: Record) -> str:
    """The whole page."""
    problems, environment = document["problems"], document.get("environment")
    device = environment["gpu"] if environment else "Problems, not yet run"
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    head = (
        tag("meta", charset="utf-8"),
        Markup('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", f"cydnn bench: {device}"),
        tag("style", Markup(style)),
    )
    header = tag("header", tag("p", "cydnn bench", class_="kicker"), tag("h1", device))
    sections = _sections(problems, environment or {})
    ids = {name: name.lower().replace(" ", "-") for name in sections}
    body = (
        header,
        environment and _environment(environment),
        _headlines(problems, on_gpu=not (environment and environment["reference_device"])),
        tag("nav", (tag("a", name, href=f"#{ids[name]}") for name in sections)),
        tag("main", (tag("section", tag("h2", k), v, id=ids[k]) for k, v in sections.items())),
    )
    return f"<!doctype html>\n{tag('html', tag('head', head), tag('body', body), lang='en')}\n"


def _sections(problems: Sequence[Record], environment: Record) -> dict[str, Content]:
    alike = figures.shared_words(problems) if len(problems) > 1 else []
    all_are = f" All are {', '.join(alike)}." * bool(alike)
    summary = (
        "The winner of each problem, and its share of the total. Heuristic and Find are cuDNN's own "
        f"choices: their GPU time over the winner's, and their rank.{all_are}"
    )
    weighted = f"The winners' GPU times, weighted by count.{all_are}"
    layers = figures.time_by_layer(problems) if len(problems) > 1 else None
    ceilings = environment.get("ceilings")
    roofline = figures.roofline(problems, ceilings) if ceilings else None
    roofs = (
        "The winners, under ceilings that were measured on this device. Bytes count each operand once. "
        "A point can pass a ceiling if its data stays in the L2 cache, or if its method needs fewer "
        "operations than the plain one."
    )
    ranks = (
        "An engine ranks by its GPU time. A legacy algorithm ranks by the larger of its GPU and host "
        "times, and the charts show that time. ± is the interquartile range, as a share of the time."
    )
    if len(problems) > MOST_IN_FULL:
        ranks += " With so many problems only the leading candidates are here; --csv has them all."
    details = [_problem(index, problem, len(problems)) for index, problem in enumerate(problems)]
    charts = ("Time by layer", weighted, layers), ("Roofline", roofs, roofline)
    tables = ("Summary", summary, _summary(problems, alike)), ("Problems", ranks, details)
    # A few problems are the point of their page, and many would push the charts out of sight.
    order = (*tables, *charts) if len(problems) <= _MOST_OPEN else (*charts, *tables)
    return {name: (tag("p", note, class_="note"), parts) for name, note, parts in order if parts}


def _environment(environment: Record) -> Content:
    options = environment["options"]
    words = {"deterministic": "deterministic", "cold": "cold L2 cache", "check": "results checked"}
    terms = [word for key, word in words.items() if options[key]]
    if options["workspace_limit"] is not None:
        terms.append(f"workspace up to {byte_size(options['workspace_limit'])}")
    items = {
        "cuDNN": environment["cudnn"],
        "CUDA driver": environment["cuda_driver"],
        "cydnn": environment["cydnn"],
        "Python": environment["python"],
        "Date": environment["date"].replace("T", " ", 1),
        "Options": ", ".join(terms) or "defaults",
    }
    warning = (
        tag("b", "No GPU was used."),
        " These times are NumPy's on the reference device, not cuDNN's.",
    )
    return facts(items), tag("p", warning, class_="banner") if environment["reference_device"] else None


def _choices(problem: Record) -> dict[str, Record | None]:
    """The candidates that cuDNN would have chosen without a search."""
    return {"Heuristic": documents.heuristic(problem), "Find": documents.found(problem)}


def _slowdown(problem: Record, row: Record | None) -> float | None:
    best = documents.winner(problem)
    if not (row and best and row["gpu_time"] and best["gpu_time"]) or row["refusal"] is not None:
        return None
    return row["gpu_time"] / best["gpu_time"]


def _rank(problem: Record, row: Record) -> int:
    return next(rank for rank, other in enumerate(problem["candidates"], 1) if other is row)


def _standing(problem: Record, row: Record | None) -> Content:
    """As "1.25x #3". A saved search has lost the rows that a rank would count."""
    ratio = _slowdown(problem, row)
    if row is None or ratio is None:
        return "refused" if row and row["refusal"] is not None else _NONE
    rank = None if problem["saved"] else tag("small", f"#{_rank(problem, row)}", class_="rank")
    return tag("span", f"{ratio:.2f}{_TIMES}", class_="behind" if ratio >= 1.1 else None), rank


def _speed(problem: Record, row: Record, unit: str = "") -> str:
    return rate(problem["flops"] / row["gpu_time"], unit) if row["gpu_time"] else _NONE


def _spread(row: Record) -> str:
    known = row["spread"] is not None and row["gpu_time"]
    return f"{row['spread'] / row['gpu_time']:.1%}" if known else _NONE


def _headlines(problems: Sequence[Record], on_gpu: bool) -> Markup:
    done = [problem for problem in problems if documents.winner(problem)]
    failed, total = sum(bool(documents.failure(p)) for p in problems), documents.total_time(done)
    left = {"failed": failed, "not run": len(problems) - len(done) - failed}
    missing = ", ".join(f"{count:,} {state}" for state, count in left.items() if count)
    searched = f"searched in {duration(sum(problem['search_seconds'] for problem in done))}"
    flops = sum(problem["flops"] * problem["count"] for problem in done)
    items: dict[str, Content] = {}
    if total:
        overall = f"weighted by count, at {rate(flops / total, 'FLOP')}"
        items["Total GPU time" if on_gpu else "Total NumPy time"] = (
            duration(total),
            tag("small", overall),
        )
    state = tag("small", missing, class_="bad") if missing else tag("small", searched)
    items["Problems timed"] = f"{len(done):,}" + f" of {len(problems):,}" * bool(missing), state
    for chooser, label in ("Heuristic", "cuDNN's heuristic"), ("Find", "cudnnFind*"):
        ratios = [ratio for p in done if (ratio := _slowdown(p, _choices(p)[chooser]))]
        if ratios and on_gpu:
            basis = "the winner's GPU time" + f", geomean of {len(ratios):,}" * (len(done) > 1)
            items[label] = f"{geometric_mean(ratios):.2f}{_TIMES}", tag("small", basis)
    return facts(items, "headlines")


def _label(problem: Record, without: Sequence[str] = ()) -> Content:
    title = figures.short_title(problem, without)
    return (
        (tag("b", problem["name"]), " ", tag("small", title)) if problem["name"] else tag("span", title)
    )


def _outcome(problem: Record) -> Markup:
    """What became of a problem that has no winner."""
    cause = documents.failure(problem)
    return tag("span", f"Failed: {cause}", class_="bad") if cause else tag("span", "Not run")


def _summary(problems: Sequence[Record], alike: Sequence[str]) -> Markup:
    table = Table(
        [
            "#",
            "<Problem",
            "Count",
            "GPU µs",
            "Share",
            "TFLOP/s",
            "Workspace",
            "Heuristic",
            "Find",
            "<Winner",
        ]
    )
    total, rows = documents.total_time(problems), []
    for index, problem in enumerate(problems):
        link = tag("a", _label(problem, alike), href=f"#{anchor(index)}", class_="label")
        cells: list[Content] = [str(index + 1), link, f"{problem['count']:,}"]
        if best := documents.winner(problem):
            cells += [
                microseconds(best["gpu_time"]),
                f"{documents.total_time([problem]) / total:.1%}" if total else _NONE,
                _speed(problem, best),
                byte_size(best["workspace"]),
                *(_standing(problem, row) for row in _choices(problem).values()),
                tag("code", documents.way(best)),
            ]
        else:
            cells.append(_outcome(problem))
        rows.append(table.row(cells))
    count = sum(problem["count"] for problem in problems if documents.winner(problem))
    ratios = [_total_slowdown(problems, chooser) for chooser in ("Heuristic", "Find")]
    foot = ["", "Total, weighted by count", f"{count:,}", microseconds(total), "", "", "", *ratios, ""]
    return table.around(rows, table.row(foot) if count else None)


def _total_slowdown(problems: Sequence[Record], chooser: str) -> Content:
    """Over the problems for which it chose a way that ran."""
    pairs = [
        (ratio, documents.total_time([problem]))
        for problem in problems
        if (ratio := _slowdown(problem, _choices(problem)[chooser]))
    ]
    if not (total := sum(time for _, time in pairs)):
        return _NONE
    return f"{sum(ratio * time for ratio, time in pairs) / total:.2f}{_TIMES}", tag(
        "small", class_="rank"
    )


def _problem(index: int, problem: Record, among: int) -> Markup:
    best = documents.winner(problem)
    failed = documents.failure(problem) and tag("span", "failed", class_="bad")
    heading = (
        tag("i", str(index + 1)),
        tag("span", _label(problem), class_="label"),
        tag("b", duration(best["gpu_time"]) if best else failed or "not run"),
    )
    parts = [_results(problem, best, among <= MOST_IN_FULL) if best else tag("p", _outcome(problem))]
    parts.append(_refusals(problem))
    if "command" in problem:
        parts.append((tag("h3", "To repeat it"), tag("pre", tag("code", problem["command"]))))
    # A link to what a closed <details> holds opens it, so the id is on the inside.
    inside = tag("div", parts, id=anchor(index))
    opened = "" if among <= _MOST_OPEN else None
    return tag("details", tag("summary", heading), inside, class_="problem", open=opened)


def _results(problem: Record, best: Record, in_full: bool) -> Content:
    rows, choices = documents.timed(problem), _choices(problem)
    notable = [*rows[:_LEADING_ROWS], *figures.pareto_front(rows), *choices.values()]
    leading = set(map(id, notable))
    rows = [row for row in rows if in_full or id(row) in leading]
    speed = f"{duration(best['gpu_time'])}, {_speed(problem, best, 'FLOP')}"
    items: dict[str, Content] = {"Winner": (speed, tag("code", documents.way(best)))}
    for chooser, row in choices.items():
        if row:
            slow_host = row["gpu_time"] and figures.ranked_time(row) > row["gpu_time"]
            host = f" ranked by its {duration(row['host_time'])} on the host" if slow_host else None
            items[chooser] = (
                _standing(problem, row),
                tag("small", host),
                tag("code", documents.way(row)),
            )
    saved = "saved earlier, so only its winning rows are here"
    items["Search"] = saved if problem["saved"] else duration(problem["search_seconds"])
    chart = figures.time_against_workspace(problem, rows)
    return tag("div", facts(items, "verdict"), chart, class_="beside"), _candidates(
        problem, rows, leading
    )


def _candidates(problem: Record, rows: Sequence[Record], leading: set[int]) -> Markup:
    """The table of the ways that ran. Those whose id is not in `leading` are folded away."""
    checked, choices = any(row["error"] is not None for row in rows), _choices(problem)
    headings = ["#", "<Way", "GPU µs", "±", "Host µs", "TFLOP/s", "Workspace", *["Error"] * checked]
    table, lines = Table([*headings, "<Math", "<Deterministic", "<Notes"]), []
    for row in rows:
        rank = _rank(problem, row)
        badges = [(" ", tag("mark", k, class_=k.lower())) for k, v in choices.items() if v is row]
        cells = [
            str(rank),
            (tag("code", row["name"]), badges),
            microseconds(row["gpu_time"]),
            _spread(row),
            microseconds(row["host_time"]),
            _speed(problem, row),
            byte_size(row["workspace"]),
            *[_NONE if row["error"] is None else f"{row['error']:.0e}"] * checked,
            row["math_type"],
            documents.field_text(row["deterministic"]),
            " ".join(note for note in row["notes"] if note not in ("nondeterministic", "tensor_core")),
        ]
        lines.append(table.row(cells, "best" if rank == 1 else None if id(row) in leading else "rest"))
    folded = any(id(row) not in leading for row in rows)
    switch = tag("label", tag("input", type="checkbox"), f" Show all {len(rows)}") if folded else None
    return tag("div", tag("h3", "Candidates"), switch, table.around(lines), class_="candidates")


def _refusals(problem: Record) -> Content:
    reasons: dict[str, list[str]] = {}
    for row in problem.get("candidates", ()):
        if row["refusal"] is not None:
            reasons.setdefault(row["refusal"], []).append(documents.way(row))
    if not reasons:
        return None
    items: dict[str, Content] = {reason: ", ".join(ways) for reason, ways in reasons.items()}
    summary = tag("summary", f"{sum(map(len, reasons.values()))} refused")
    return tag("details", summary, facts(items, "refusals"))

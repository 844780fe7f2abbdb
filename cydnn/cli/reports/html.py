"""The results as one web page, which needs no network and no JavaScript."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from importlib import resources

from cydnn.cli.reports import figures, gains, problem, sweeps
from cydnn.cli.reports.markup import Content, Markup, Table, facts, tag
from cydnn.cli.results import (
    HOST_TIME,
    MEANINGS,
    OWN,
    Environment,
    Result,
    Run,
    Total,
    compared_among,
    shared_fields,
)
from cydnn.cli.text import counted
from cydnn.tuning.candidates import byte_size, duration, microseconds

# With more problems than this, the page leaves out the candidates that it would fold away.
MOST_IN_FULL = 500
_MOST_OPEN = 3
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_ROOFS = (
    "The winners' speeds on the GPU, under ceilings that were measured on this device. Bytes count "
    "each operand once. A point can pass a ceiling if its data stays in the L2 cache, or if its method "
    "needs fewer operations than the plain one."
)
_RANKS = (
    f"Ways rank by their time, which the headings and the charts show. {HOST_TIME} ± is the "
    "interquartile range, as a share of the GPU time, and det is whether every run gives the same bits."
)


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
    report = _Report(run)
    sections = report.sections()
    ids = {name: name.lower().replace(" ", "-") for name in sections}
    body = (
        tag("header", tag("p", "cydnn bench", class_="kicker"), tag("h1", device)),
        _environment(environment) if environment else None,
        report.headlines(),
        tag("nav", (tag("a", name, href=f"#{ids[name]}") for name in sections)),
        tag("main", (tag("section", tag("h2", k), v, id=ids[k]) for k, v in sections.items())),
    )
    return f"<!doctype html>\n{tag('html', tag('head', head), tag('body', body), lang='en')}\n"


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


def _noted(note: str, content: Content) -> Content:
    return (tag("p", note, class_="note"), content) if content else None


class _Report:
    """The parts of a run's page."""

    def __init__(self, run: Run) -> None:
        self.results, self.environment = run.results, run.environment
        self.shared = shared_fields(run.results) if len(run.results) > 1 else {}
        self.rivals = compared_among(run.results)
        self.sweep = sweeps.of(run)
        self.gains = gains.among(list(run.finished().values()), self.sweep)
        self.whole = Total(run.results)
        # The alternatives of a sweep are never added up.
        self.totals = self.sweep.totals if self.sweep else {"": self.whole}
        self.places = {result.identity(): index for index, result in enumerate(run.results)}

    def sections(self) -> dict[str, Content]:
        count = len(self.results)
        all_are = f" All are {', '.join(self.shared.values())}." if self.shared else ""
        host_time = f" {HOST_TIME}" if self.whole.has_host_time else ""
        summary = f"The winner of each problem, and its share of the total.{all_are}{host_time}"
        if meanings := "; ".join(f"{rival} is {MEANINGS[rival]}" for rival in self.rivals):
            summary += f" {meanings}: each with its GPU time over the winner's, and its rank."
        ranks, in_full = _RANKS, count <= MOST_IN_FULL
        if not in_full:
            ranks += " With so many problems only the leading candidates are here; --csv has them all."
        details = [
            problem.section(index, result, in_full, is_open=count <= _MOST_OPEN)
            for index, result in enumerate(self.results)
        ]
        ceilings = self.environment.ceilings if self.environment else None
        answers = {
            "Gain": self.gain(self.gains) if self.gains else None,
            "Side by side": self.side_by_side(self.sweep, all_are + host_time) if self.sweep else None,
        }
        tables = {"Summary": _noted(summary, self.summary()), "Problems": _noted(ranks, details)}
        charts = {
            "Time by layer": _noted(f"The winners' times, weighted by count.{all_are}", self.layers()),
            "Roofline": _noted(_ROOFS, figures.roofline(self.results, ceilings) if ceilings else None),
        }
        # A few problems are the point of their page, and many would push the charts out of sight.
        order = answers | (tables | charts if count <= _MOST_OPEN else charts | tables)
        return {name: content for name, content in order.items() if content}

    def headlines(self) -> Markup:
        on_gpu = not (self.environment and self.environment.reference_device)
        items: dict[str, Content] = {}
        if self.gains and self.gains.contest.rival:
            gain, own = self.gains.seconds, self.gains.contest.rival
            basis = f"{gain / own:.1%} of the {duration(own)} of the program's own choices"
            items["GPU time to gain"] = duration(gain), tag("small", basis)
        for name, total in self.totals.items():
            if total.seconds:
                title = name or ("Winners' total time" if on_gpu else "Total NumPy time")
                basis = f"{counted(total.count, 'call')}, {problem.speed_of(total)}"
                items[title] = duration(total.seconds), tag("small", basis)
        items["Problems timed"] = self.progress()
        for rival in self.rivals if on_gpu and not self.sweep else ():
            if rival != OWN and (slowdown := self.whole.contest(rival).slowdown):
                basis = "the winners' GPU time, weighted by count"
                items[MEANINGS[rival]] = f"{slowdown:.2f}{problem.TIMES}", tag("small", basis)
        return facts(items, "headlines")

    def progress(self) -> Content:
        done, failed = self.whole.results, sum(result.cause is not None for result in self.results)
        left = {"failed": failed, "not run": len(self.results) - len(done) - failed}
        if missing := ", ".join(f"{count:,} {state}" for state, count in left.items() if count):
            return f"{len(done):,} of {len(self.results):,}", tag("small", missing, class_="bad")
        searched = duration(sum(result.search_seconds for result in done))
        return f"{len(done):,}", tag("small", f"searched in {searched}")

    def address(self, result: Result) -> str:
        return f"#{figures.anchor(self.places[result.identity()])}"

    def link(self, result: Result, without: Collection[str]) -> Markup:
        label = problem.named(result.name, result.label(without))
        return tag("a", label, href=self.address(result), class_="label")

    def gain(self, profile: gains.Gains) -> Content:
        parts = [tag("p", sentence) for sentence in profile.sentences()]
        if profile.leaders:
            table, rows = Table(["<problem", *gains.HEADINGS, "<program's choice", "<winner"]), []
            for result in profile.leaders:
                ways = problem.own_ways(result), problem.way(result.timed[0])
                rows.append(table.row([self.link(result, self.shared), *profile.cells(result), *ways]))
            parts += [tag("h3", profile.leaders_title), table.around(rows)]
        return parts

    def side_by_side(self, sweep: sweeps.Sweep, remarks: str) -> Content:
        table, rows = Table(["<problem", "count", *(f" {name}" for name in sweep.totals)]), []
        for row in sweep.rows:
            least = min((result.winner.score for result in row if result.winner), default=0)
            cells: list[Content] = [self.link(row[0], sweep.unsaid), f"{row[0].count:,}"]
            for result in row:
                text, style = ("failed", "bad") if result.cause else ("not run", None)
                if result.winner:
                    text = microseconds(result.winner.score)
                    style = "least" if result.winner.score == least else None
                cells.append(tag("a", text, href=self.address(result), class_=style))
            rows.append(table.row(cells))
        foot = [table.row([title, "", *cells]) for title, cells in sweep.footing().items()]
        return _noted(
            f"Each winner's time in µs, with the least marked.{remarks}", table.around(rows, foot)
        )

    def layers(self) -> Content:
        if len(self.sweep.rows if self.sweep else self.results) < 2:
            return None
        charts = {
            name: figures.time_by_layer(self.results, total, self.address)
            for name, total in self.totals.items()
        }
        return [(name and tag("h3", name), chart) for name, chart in charts.items() if chart]

    def summary(self) -> Markup:
        measures, ways = self.whole.headings, "<winner, and what ran" if self.gains else "<winner"
        table = Table(["#", "<problem", "count", *measures, "share", "workspace", *self.rivals, ways])
        # A problem that is in several of a sweep's totals has its share of the first.
        shares: dict[Hashable, str] = {}
        for total in self.totals.values():
            for result in total.results:
                if result.seconds:
                    shares.setdefault(result.identity(), f"{result.seconds / total.seconds:.1%}")
        rows = []
        for number, result in enumerate(self.results, 1):
            cells: list[Content] = [str(number), self.link(result, self.shared), f"{result.count:,}"]
            if result.winner:
                cells += Total.of_one_call(result).measures(measures)
                cells.append(shares.get(result.identity(), "-"))
                cells.append(byte_size(result.winner.workspace_size))
                cells += [problem.standing(result, rival) for rival in self.rivals]
                ran = [tag("small", problem.brief_way(row, "ran ")) for row, _ in result.own]
                cells.append((problem.brief_way(result.winner), ran))
            else:
                cells.append(problem.outcome(result))
            rows.append(table.row(cells))
        foot = []
        for name, total in self.totals.items():
            if total.count:
                title = f"Total of {name}" if name else "Total, weighted by count"
                cells = ["", title, f"{total.count:,}", *total.measures(measures), "", ""]
                for rival in self.rivals:
                    cells.append(
                        (problem.ratio(total.contest(rival).slowdown), tag("small", class_="rank"))
                    )
                foot.append(table.row([*cells, ""]))
        return table.around(rows, foot or None)

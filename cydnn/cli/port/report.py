"""A survey as tables for a person, and as JSON."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from cydnn.cli.port import nvidia
from cydnn.cli.port.catalog import Verdict, entry
from cydnn.cli.port.functions import Kernel
from cydnn.cli.port.survey import IN_DEVICE_CODE, Place, Survey, Use
from cydnn.cli.port.traps import SCALAR, STATUS, Trap
from cydnn.cli.text import printable

_FEW_PLACES = 3
_PIPE = 1000  # columns
# For each verdict, its title and what it means.
_SECTIONS = {
    Verdict.MISSING: ("Missing", "cydnn.capi lacks these."),
    Verdict.REPLACED: ("Replaced", "Something else does their work."),
    Verdict.CHANGES: ("Changes form", "Outputs are returned, and scalars go by value."),
    Verdict.WORKS: ("Works as it is", "A call that fails raises."),
    Verdict.UNKNOWN: (
        "Not known",
        "Neither these files nor NVIDIA's installed headers define these. Each is the program's "
        "own, from a header that was not given, or a name that NVIDIA has removed.",
    ),
}
_STATUS_TRAP = (
    "In Python a call returns no status, and raises if it fails. So `call(...) != "
    "CUDNN_STATUS_SUCCESS` is True on success. Drop each test, or catch cydnn.Error."
)
_SCALAR_TRAP = (
    "C takes alpha and beta by address, and Python takes the number: for `&one`, write `one`. "
    "In cuBLAS's device pointer mode they stay arrays."
)


def _load_line(survey: Survey, kernel: Kernel) -> str:
    name = f"{kernel.name}<{', '.join(kernel.template)}>" if kernel.template else kernel.name
    if survey.is_overloaded(kernel):
        name = f"(void(*)({kernel.signature})){name}"
    keywords = {"include": survey.includes.folders_for(kernel.file), "options": _options(kernel)}
    given = "".join(f", {keyword}={values!r}" for keyword, values in keywords.items() if values)
    return f"ops.Kernel.from_file({kernel.file!r}, {name!r}{given})"


def _options(kernel: Kernel) -> list[str]:
    return [f"-D{macro}" for macro in dict.fromkeys(kernel.macros)]


def _advice(trap: Trap) -> str:
    if trap.kind == SCALAR:
        return f"pass {trap.about} as a number"
    returns = entry(trap.about).returns if nvidia.library_of(trap.about) else "None"
    if returns == "None":
        return "no status"
    return f"{trap.about} returns {'a bool' if returns == 'bool' else 'its output'}"


def _without_headers(uses: Sequence[Use]) -> list[str]:
    """The libraries for which a missing name cannot be told from a program's own."""
    libraries = {use.library for use in uses if use.entry.verdict == Verdict.UNKNOWN}
    return sorted(filter(nvidia.lacks_headers, libraries - {"CUDA"}))


def document(survey: Survey) -> dict[str, object]:
    """The content of `--json`."""
    uses, launches = survey.uses(), survey.launches()
    names = [
        {
            "name": use.name,
            "library": use.library,
            "verdict": use.entry.verdict,
            "python": use.entry.python or None,
            "places": [place._asdict() for place in use.places],
        }
        for use in uses
    ]
    kernels = [
        {
            **{key: getattr(kernel, key) for key in ("name", "template", "parameters", "file", "line")},
            "include": survey.includes.folders_for(kernel.file),
            "options": _options(kernel),
            "load": _load_line(survey, kernel),
            "launches": [place._asdict() for place in launches[kernel]],
        }
        for kernel in survey.kernels
    ]
    return {
        "version": 1,
        "files": survey.files,
        "unread": [{"file": file, "why": why} for file, why in survey.unread],
        "without_headers": _without_headers(uses),
        "names": names,
        "kernels": kernels,
        "traps": [
            {"file": file, **trap._asdict(), "advice": _advice(trap)} for file, trap in survey.traps()
        ],
    }


class _Page:
    """Prints titles and tables. Every string becomes plain `Text`, so none is taken for markup."""

    def __init__(self, every_place: bool) -> None:
        self.console = Console(highlight=False)
        self._most = None if every_place else _FEW_PLACES

    def title(self, title: str, count: int, meaning: str, style: str = "bold") -> None:
        self.console.print(Text.assemble((f"{title} ({count:,})", style), f"\n{meaning}"))

    def line(self, text: str) -> None:
        """One line, whole, so that it can be copied."""
        print(printable(text))

    def table(self, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        """In a pipe each row is one line, for grep. A terminal wraps it, and keeps names whole."""
        longest = max((len(word) for row in rows for word in row[0].split()), default=0)
        columns = [Column(heading, overflow="fold") for heading in headings]
        columns[0].min_width = min(longest, self.console.width * 2 // 3)
        table = Table(*columns, box=None, header_style="dim")
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        if self.console.is_terminal:
            self.console.print(table)
        else:
            for line in self.console.render_lines(
                table, self.console.options.update_width(_PIPE), pad=False
            ):
                print("".join(segment.text for segment in line).rstrip())
        print()

    def where(self, places: Sequence[Place], every: bool = False) -> str:
        shown = places if every else places[: self._most]
        parts = [
            f"{file}:{', '.join(str(place.line) for place in lines)}"
            for file, lines in groupby(shown, key=lambda place: place.file)
        ]
        more = f" and {len(places) - len(shown):,} more" if len(shown) < len(places) else ""
        return "; ".join(parts) + more


def show(survey: Survey, every_place: bool) -> None:
    """Print the report, with what needs the most care last, where a terminal leaves it in view."""
    page, uses = _Page(every_place), survey.uses()
    for verdict in Verdict.WORKS, Verdict.CHANGES, Verdict.UNKNOWN:
        _show_names(page, verdict, uses)
    _show_kernels(page, survey)
    for verdict in Verdict.REPLACED, Verdict.MISSING:
        _show_names(page, verdict, uses)
    _show_traps(page, survey, SCALAR, "TRAP: a scalar is passed by address", _SCALAR_TRAP)
    _show_traps(page, survey, STATUS, "TRAP: a status is tested", _STATUS_TRAP)

    counts = Counter(use.entry.verdict for use in uses)
    tally = [f"files {len(survey.files):,}"]
    tally += [f"{verdict} {counts[verdict]:,}" for verdict in Verdict]
    tally += [f"kernels {len(survey.kernels):,}", f"traps {len(survey.traps()):,}"]
    page.line(f"In all: {', '.join(tally)}.")
    for library in _without_headers(uses):
        page.line(f"{library}'s headers are not installed, so its missing names show as not known.")


def _show_names(page: _Page, verdict: Verdict, uses: Sequence[Use]) -> None:
    title, meaning = _SECTIONS[verdict]
    chosen = [use for use in uses if use.entry.verdict == verdict]
    if not chosen:
        return
    page.title(title, len(chosen), meaning)
    if verdict == Verdict.CHANGES:  # a signature is too long for a column, and has the name
        for use in chosen:
            page.line(f" {use.entry.python}")
            page.line(f"     {page.where(use.places)}")
        page.line("")
    elif verdict == Verdict.REPLACED:  # many names share one piece of advice
        for advice in dict.fromkeys(use.entry.python for use in chosen):
            page.console.print(Text(f"{advice[0].upper()}{advice[1:].removesuffix('.')}:"))
            rows = [[x.name, page.where(x.places)] for x in chosen if x.entry.python == advice]
            page.table(["name", "where"], rows)
    elif verdict == Verdict.MISSING:
        rows = [[x.name, ".".join(x.entry.python.split(".")[:3]), page.where(x.places)] for x in chosen]
        page.table(["name", "it is in", "where"], rows)
    else:
        notes = {use.name: " (device code)" for use in chosen if use.entry is IN_DEVICE_CODE}
        rows = [[use.name + notes.get(use.name, ""), page.where(use.places)] for use in chosen]
        page.table(["name", "where"], rows)


def _show_kernels(page: _Page, survey: Survey) -> None:
    if not survey.kernels:
        return
    meaning = "They stay CUDA. Load each as shown, with a template's parameters filled in."
    page.title("Kernels", len(survey.kernels), meaning)
    launches = survey.launches()
    for kernel in survey.kernels:
        page.line(f" {kernel.file}:{kernel.line}: {kernel.name}({kernel.parameters})")
        page.line(f"     {_load_line(survey, kernel)}")
        if launches[kernel]:
            page.line(f"     launched at {page.where(launches[kernel])}")
    page.line("")


def _show_traps(page: _Page, survey: Survey, kind: str, title: str, meaning: str) -> None:
    alike: dict[tuple[str, str, str], list[Place]] = defaultdict(list)
    for file, trap in survey.traps():
        if trap.kind == kind:
            note = trap.about if kind == SCALAR else _advice(trap)
            alike[trap.code, note, file].append(Place(file, trap.line))
    if alike:
        page.title(title, sum(map(len, alike.values())), meaning, style="bold red")
        rows = [
            (code, note, page.where(places, every=True)) for (code, note, _), places in alike.items()
        ]
        page.table(["in C", "as" if kind == SCALAR else "in Python", "where"], rows)

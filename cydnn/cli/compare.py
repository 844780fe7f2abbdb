"""`cydnn compare`: what got faster or slower between two runs of `cydnn bench`."""

from __future__ import annotations

import argparse
import math
import shutil
import sys
import textwrap
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from cydnn.cli import documents
from cydnn.cli.documents import failure, winner
from cydnn.cli.reports.figures import shared_words, short_title
from cydnn.cli.text import printable
from cydnn.cli.workload import InputError, Record
from cydnn.tuning.candidates import microseconds

SUMMARY = "Show what got faster or slower between two runs of `cydnn bench --json`."
_CONDITIONS = {"gpu": "GPU", "cudnn": "cuDNN", "cuda_driver": "CUDA driver", "cydnn": "cydnn"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The two files, and what counts as a change."""
    parser.add_argument("before", help="the results to compare against")
    parser.add_argument("after", help="the new results")
    parser.add_argument(
        "--threshold",
        default="5%",
        metavar="PERCENT",
        help="a change must exceed this, and the sum of the two winners' spreads (default: 5%%)",
    )
    parser.add_argument(
        "--fail-on-regression",
        action="store_true",
        help="exit with 1 if a problem got slower, or ran before and fails now",
    )


class Change(NamedTuple):
    """A problem as the later run has it, and its winner in each run."""

    problem: Record
    old: Record
    new: Record

    @property
    def times(self) -> tuple[float, float]:
        """The GPU times before and after, in seconds."""
        return self.old["gpu_time"], self.new["gpu_time"]

    def trend(self, threshold: float) -> int:
        """1 if it got slower, -1 if faster, and 0 if the difference is within the noise."""
        old, new = self.times
        noise = max(threshold * old, (self.old["spread"] or 0) + (self.new["spread"] or 0))
        return (new > old + noise) - (new < old - noise)


def run(arguments: argparse.Namespace) -> int:
    """Print the differences."""
    threshold = _fraction(arguments.threshold)
    paths = arguments.before, arguments.after
    before, after = map(documents.load, paths)
    old, new = map(_results, (before, after), paths)
    pairs = [(old[key], new[key]) for key in new if key in old]
    if not pairs:
        raise InputError(printable(f"{paths[0]} and {paths[1]} have no finished problem in common"))

    changes = [Change(b, x, y) for a, b in pairs if (x := winner(a)) and (y := winner(b))]
    changes.sort(key=lambda change: -abs(_growth(*change.times)))
    slower, faster, steady = ([c for c in changes if c.trend(threshold) == t] for t in (1, -1, 0))
    broken = [b for a, b in pairs if failure(b) and not failure(a)]
    timings = {
        "Slower": slower,
        "Faster": faster,
        "Another winner, within the noise": [c for c in steady if _winners(c)],
    }
    others = {
        "Newly failed": broken,
        "No longer failing": [b for a, b in pairs if failure(a) and not failure(b)],
        "Failed in both": [b for a, b in pairs if failure(a) and failure(b)],
        f"Run only in {paths[0]}": [old[key] for key in old if key not in new],
        f"Run only in {paths[1]}": [new[key] for key in new if key not in old],
    }

    for label, path, document in zip(("Before:", "After:"), paths, (before, after), strict=True):
        _say(f"{label:8}", _origin(path, document["environment"]))
    for warning in _warnings(before["environment"], after["environment"], pairs):
        _say("Warning: ", warning)
    if alike := shared_words([*old.values(), *new.values()]):
        _say("", f"All are {', '.join(alike)}.")
    _show_timings(timings, alike)
    _show_problems(others, alike)
    if changes:
        _show_total(changes)
    print()
    tally = f"{len(slower)} slower, {len(faster)} faster, {len(steady)} within the noise"
    tally += f" ({threshold * 100:g}%, or the spreads)"
    _say("", f"{tally}, {len(broken)} newly failed." if broken else f"{tally}.")
    return int(arguments.fail_on_regression and bool(slower or broken))


def _fraction(percentage: str) -> float:
    try:
        value = float(percentage.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise InputError(f"--threshold must be a percentage, such as 5%, not {percentage!r:.40}")
    return value / 100


def _results(document: Record, path: str) -> dict[Hashable, Record]:
    finished = {documents.identity(p): p for p in document["problems"] if "candidates" in p}
    if not finished:
        raise InputError(printable(f"{path}: it has no results; --list runs nothing"))
    return finished


def _origin(path: str, environment: Record) -> str:
    return f"{path} ({environment['gpu']}, cuDNN {environment['cudnn']}, {environment['date'][:10]})"


def _warnings(old: Record, new: Record, pairs: list[tuple[Record, Record]]) -> Iterator[str]:
    conditions = [(label, old[key], new[key]) for key, label in _CONDITIONS.items()]
    for key in old["options"] | new["options"]:
        flag = f"--{key.replace('_', '-')}"
        conditions.append((flag, old["options"].get(key), new["options"].get(key)))
    for label, *values in conditions:
        if values[0] != values[1]:
            was, now = ("none" if value is None else documents.field_text(value) for value in values)
            yield f"{label} differs: {was} before, {now} after."
    if old["reference_device"] or new["reference_device"]:
        yield "times from the reference device are NumPy's, not cuDNN's."
    if saved := sum(after["saved"] for _, after in pairs):
        yield f"{saved} of the later results came from a cache, and were not timed again."


def _show_timings(sections: dict[str, list[Change]], alike: list[str]) -> None:
    for heading, changes in sections.items():
        if changes:
            _show_heading(f"{heading} ({len(changes)})", columns=True)
        for change in changes:
            _say(_columns(*change.times), _label(change.problem, alike), *_winners(change))


def _show_problems(sections: dict[str, list[Record]], alike: list[str]) -> None:
    for heading, problems in sections.items():
        if problems:
            _show_heading(f"{heading} ({len(problems)})")
        for problem in problems:
            _say("  - ", _label(problem, alike), *filter(None, [failure(problem)]))


def _show_total(changes: Iterable[Change]) -> None:
    """One set of counts serves both sums, so that only a change of speed shows."""
    weighted = [[time * change.problem["count"] for time in change.times] for change in changes]
    old, new = map(sum, zip(*weighted, strict=True))
    _show_heading("Total", columns=True)
    _say(_columns(old, new), f"{len(weighted)} timed in both, weighted by count")


def _show_heading(text: str, columns: bool = False) -> None:
    print()
    _say("", text)
    if columns:
        _say(f"{'before µs':>11}{'after µs':>10}{'change':>9}  ", "problem")


def _growth(old: float, new: float) -> float:
    return (new - old) / old if old else math.inf if new else 0


def _columns(old: float, new: float) -> str:
    return f" {microseconds(old):>10} {microseconds(new):>9} {_growth(old, new):>+8.1%}  "


def _label(problem: Record, alike: list[str]) -> str:
    return ": ".join(filter(None, (problem["name"], short_title(problem, alike))))


def _winners(change: Change) -> list[str]:
    old, new = documents.way(change.old), documents.way(change.new)
    return [] if old == new else [f"was {old}", f"now {new}"]


def _say(lead: str, *paragraphs: str) -> None:
    """Print paragraphs in a column to the right of `lead`, in what the output's encoding can hold."""
    width = max(shutil.get_terminal_size().columns - len(lead), 20)
    encoding = sys.stdout.encoding or "utf-8"
    for paragraph in paragraphs:
        for line in textwrap.wrap(printable(paragraph), width, break_on_hyphens=False):
            print((lead + line).encode(encoding, "replace").decode(encoding))
            lead = " " * len(lead)

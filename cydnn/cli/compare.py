"""`cydnn compare`: what got faster or slower between two runs of `cydnn bench`."""

from __future__ import annotations

import argparse
import math
import shutil
import textwrap
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from cydnn.cli import documents, flags
from cydnn.cli.reports import sweeps
from cydnn.cli.results import Environment, Result, Run, Total, shared_fields
from cydnn.cli.text import printable
from cydnn.cli.values import InputError, field_text
from cydnn.tuning.candidates import HOST_NOISE, duration, microseconds
from cydnn.tuning.choices import spelled_out
from cydnn.tuning.tables import Row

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

    result: Result
    old: Row
    new: Row
    threshold: float

    @property
    def gpu_moved(self) -> bool:
        """Whether the GPU time moved by more than the threshold, and than the spreads."""
        noise = max(self.threshold * self.old.seconds, (self.old.spread or 0) + (self.new.spread or 0))
        return abs(self.new.seconds - self.old.seconds) > noise

    @property
    def host_moved(self) -> bool:
        """Whether a winner ranks by its host time, and the time that ranks moved past that noise."""
        noise = max(self.threshold, HOST_NOISE) * self.old.score
        is_host_bound = self.old._is_host_bound or self.new._is_host_bound
        return is_host_bound and abs(self.new.score - self.old.score) > noise

    @property
    def times(self) -> tuple[float, float]:
        """Before and after: the times that rank, unless they hide a change on the GPU."""
        if self.gpu_moved and not self.host_moved:
            return self.old.seconds, self.new.seconds
        return self.old.score, self.new.score

    @property
    def remarks(self) -> list[str]:
        """The other pair of times if there is one, and the winners if they differ."""
        on_gpu, ranking = (self.old.seconds, self.new.seconds), (self.old.score, self.new.score)
        remarks = []
        if on_gpu != ranking:
            shown, other = (
                ("GPU time", "with host time")
                if self.times == on_gpu
                else ("with host time", "on the GPU")
            )
            old, new = map(duration, ranking if self.times == on_gpu else on_gpu)
            remarks.append(f"{shown}; {other} {old} before, and {new} after")
        if self.old.choice != self.new.choice:
            remarks += [f"was {spelled_out(self.old.choice)}", f"now {spelled_out(self.new.choice)}"]
        return remarks


def run(arguments: argparse.Namespace) -> int:
    """Print the differences."""
    threshold = _fraction(arguments.threshold)
    earlier, later = documents.load(arguments.before), documents.load(arguments.after)
    before, old = _finished(earlier, arguments.before)
    after, new = _finished(later, arguments.after)
    pairs = [(old[key], new[key]) for key in new if key in old]
    if not pairs:
        both = f"{arguments.before} and {arguments.after}"
        raise InputError(printable(f"{both} have no finished problem in common"))

    changes = [Change(b, a.winner, b.winner, threshold) for a, b in pairs if a.winner and b.winner]
    changes.sort(key=lambda change: -abs(_growth(*change.times)))
    moved = [change for change in changes if change.gpu_moved or change.host_moved]
    steady = [change for change in changes if not (change.gpu_moved or change.host_moved)]
    slower = [change for change in moved if _growth(*change.times) > 0]
    faster = [change for change in moved if _growth(*change.times) < 0]
    broken = [b for a, b in pairs if b.cause and not a.cause]

    for label, path, where in ("Before:", arguments.before, before), ("After:", arguments.after, after):
        _say(f"{label:8}", f"{path} ({where.gpu}, cuDNN {where.cudnn}, {where.date[:10]})")
    for warning in _warnings(before, after, saved=sum(b.saved for _, b in pairs)):
        _say("Warning: ", warning)
    if shared := shared_fields([*old.values(), *new.values()]):
        _say("", f"All are {', '.join(shared.values())}.")
    _show_changes("Slower", slower, shared)
    _show_changes("Faster", faster, shared)
    replaced = [change for change in steady if change.old.choice != change.new.choice]
    _show_changes("Another winner, within the noise", replaced, shared)
    _show_problems("Newly failed", broken, shared)
    _show_problems("No longer failing", [b for a, b in pairs if a.cause and not b.cause], shared)
    _show_problems("Failed in both", [b for a, b in pairs if a.cause and b.cause], shared)
    _show_problems(f"Run only in {arguments.before}", [old[k] for k in old if k not in new], shared)
    _show_problems(f"Run only in {arguments.after}", [new[k] for k in new if k not in old], shared)
    if changes:
        _show_totals(changes, later)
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


def _finished(run: Run, path: str) -> tuple[Environment, dict[Hashable, Result]]:
    if not (run.environment and (finished := run.finished())):
        raise InputError(printable(f"{path}: it has no results; --list runs nothing"))
    return run.environment, finished


def _warnings(old: Environment, new: Environment, saved: int) -> Iterator[str]:
    conditions = [(label, getattr(old, key), getattr(new, key)) for key, label in _CONDITIONS.items()]
    conditions += zip(map(flags.option, old.options._fields), old.options, new.options, strict=True)
    for label, *values in conditions:
        if values[0] != values[1]:
            was, now = ("none" if value is None else field_text(value) for value in values)
            yield f"{label} differs: {was} before, {now} after."
    if old.reference_device or new.reference_device:
        yield "times from the reference device are NumPy's, not cuDNN's."
    if saved:
        yield f"{saved} of the later results came from a cache, and were not timed again."


def _show_changes(heading: str, changes: Sequence[Change], shared: Collection[str]) -> None:
    if changes:
        _show_heading(f"{heading} ({len(changes)})", columns=True)
    for change in changes:
        _say(_columns(*change.times), _label(change.result, shared), *change.remarks)


def _show_problems(heading: str, results: Sequence[Result], shared: Collection[str]) -> None:
    if results:
        _show_heading(f"{heading} ({len(results)})")
    for result in results:
        _say("  - ", _label(result, shared), result.cause or "")


def _show_totals(changes: Sequence[Change], later: Run) -> None:
    """One set of counts serves both sums, so that only a change of speed shows."""
    _show_heading("Total", columns=True)
    before = {change.result.identity(): change.old for change in changes}
    sweep = sweeps.of(later)
    for name, results in (sweep.results if sweep else {"": later.results}).items():
        total = Total(result for result in results if result.identity() in before)
        if not total.results:
            continue
        old = sum(result.count * before[result.identity()].score for result in total.results)
        words = f"{len(total.results)} timed in both, weighted by count"
        _say(_columns(old, total.seconds), f"{name}: {words}" if name else words)


def _show_heading(text: str, columns: bool = False) -> None:
    print()
    _say("", text)
    if columns:
        _say(f"{'before µs':>11}{'after µs':>10}{'change':>9}  ", "problem")


def _growth(old: float, new: float) -> float:
    if not old:
        return math.inf if new else 0
    return (new - old) / old


def _columns(old: float, new: float) -> str:
    return f" {microseconds(old):>10} {microseconds(new):>9} {_growth(old, new):>+8.1%}  "


def _label(result: Result, shared: Collection[str]) -> str:
    return ": ".join(filter(None, (result.name, result.label(shared))))


def _say(lead: str, *paragraphs: str) -> None:
    """Print paragraphs in a column to the right of `lead`."""
    width = max(shutil.get_terminal_size().columns - len(lead), 20)
    for paragraph in paragraphs:
        for line in textwrap.wrap(printable(paragraph), width, break_on_hyphens=False):
            print(lead + line)
            lead = " " * len(lead)

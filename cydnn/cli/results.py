"""A benchmark's results as the reports see them. `documents` turns them into JSON and back."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from cydnn.cli.kinds import KINDS
from cydnn.cli.kinds.fields import Field
from cydnn.cli.values import Fields, whole
from cydnn.cli.workload import Entry
from cydnn.tuning.candidates import Candidate, byte_size, microseconds
from cydnn.tuning.saved import Options
from cydnn.tuning.tables import Row, ranked, speed

# The fields of a `Result` that a run fills in.
OUTCOME = "title command flops bytes candidates find search_seconds saved failure".split()  # noqa: SIM905
# The candidates that reports set beside the winner, and what each is.
HEURISTIC, FIND, CUDNN = "Heuristic", "Find", "cuDNN"
RIVALS = {HEURISTIC: "what runs with no search", FIND: "cudnnFind*'s choice", CUDNN: "cuDNN's own best"}
_BRIEF_DIRECTIONS = {
    "forward": "fwd",
    "backward": "bwd",
    "backward_data": "dgrad",
    "backward_filter": "wgrad",
    "training": "train",
}


class Use(NamedTuple):
    """A candidate that the user's program ran, by its index, and in how many calls."""

    candidate: int
    calls: int


@dataclass(frozen=True)
class Result:
    """A problem, and if it was run, its candidates, best first. `find` is the index of Find's.

    `used` has the program's own choices, if its log told them. A choice that could not be timed is a
    candidate with a refusal and no time. Calls of `count` that `used` lacks had an unknown choice.
    """

    kind: str
    fields: Fields
    name: str
    count: int
    was_run: bool = False
    title: str = ""
    command: str = ""
    flops: int = 0
    bytes: int = 0
    candidates: Sequence[Candidate] = ()
    find: int | None = None
    search_seconds: float = 0.0
    saved: bool = False
    failure: str | None = None
    used: Sequence[Use] = ()

    @classmethod
    def of(cls, entry: Entry) -> Result:
        """A problem that has not been run."""
        return cls(entry.kind, entry.fields, entry.name, entry.count)

    def identity(self, without: str = "") -> Hashable:
        """What is equal for one problem in any two runs, whatever its name, count and results."""
        return self.kind, frozenset(item for item in self.fields.items() if item[0] != without)

    def label(self, without: Collection[str] = (), brief: bool = False) -> str:
        """The problem in words, less some fields. A file may have kinds and fields that we lack."""
        kind = KINDS.get(self.kind)
        known = kind.fields if kind else {}
        words = [] if kind and kind.goes_without_saying else [self.kind]
        for name in sorted(self.fields, key=lambda name: name != "direction"):
            field, value = known.get(name, Field(name, whole, "")), self.fields[name]
            text = field.text(value)
            if text is None or name in without:
                continue
            if brief and name == "direction":
                text = _BRIEF_DIRECTIONS.get(text, text)
            if form := (brief and field.brief) or field.label:
                words.append(form.format(text))
            else:
                words.append(name if value is True else f"{name} {text}")
        return " ".join(words)

    @cached_property
    def rows(self) -> list[Row]:
        """The candidates with their ranks."""
        return ranked(self.candidates, self.flops, self.bytes)

    @cached_property
    def timed(self) -> list[Row]:
        """The rows that ran."""
        return [row for row in self.rows if row.score < math.inf]

    @property
    def winner(self) -> Row | None:
        """The best row, or None if the problem failed or was not run."""
        return self.timed[0] if self.timed else None

    @property
    def cause(self) -> str | None:
        """Why a problem that was run has no winner."""
        return (self.failure or "no candidate ran") if self.was_run and not self.timed else None

    @property
    def seconds(self) -> float:
        """The winner's GPU time, as often as the problem occurs."""
        return self.count * self.timed[0].seconds if self.timed else 0

    @cached_property
    def rivals(self) -> dict[str, Row]:
        """The row of each of `RIVALS` that it has."""
        cudnns = [row for row in self.timed if not row.choice._is_ours()]
        found = {
            HEURISTIC: [row for row in self.rows if row.heuristic_rank == 0],
            FIND: [] if self.find is None else [self.rows[self.find]],
            CUDNN: cudnns,
        }
        return {rival: rows[0] for rival, rows in found.items() if rows}

    @property
    def won_by_us(self) -> bool:
        """Whether the winner is a rewrite or a kernel of cydnn's."""
        return self.winner is not None and self.winner.choice._is_ours()

    def slowdown(self, rival: str) -> float | None:
        """A rival's GPU time over the winner's, if both took time."""
        row, best = self.rivals.get(rival), self.winner
        if row and best and row.ok and row.seconds and best.seconds:
            return row.seconds / best.seconds
        return None


def rivals_among(results: Sequence[Result]) -> list[str]:
    """The rivals to show. cuDNN's own best is of interest only where it is not always the winner."""
    present = {rival for result in results for rival in result.rivals}
    if not any(result.won_by_us for result in results):
        present.discard(CUDNN)
    return [rival for rival in RIVALS if rival in present]


def shared_fields(results: Sequence[Result]) -> dict[str, str]:
    """The settings that all problems have alike, which a report says once."""
    shared = {}
    for name in "direction", "dtype", "format", "math_type":
        settings = {result.fields.get(name) for result in results}
        if len(settings) == 1 and None not in settings:
            shared[name] = str(settings.pop())
    return shared


class Total:
    """Sums over the results that have a winner, weighted by count."""

    def __init__(self, results: Iterable[Result]) -> None:
        self.results = [result for result in results if result.winner]
        self.count = sum(result.count for result in self.results)
        self.seconds = sum(result.seconds for result in self.results)
        self.flops = sum(result.count * result.flops for result in self.results)
        self.bytes = sum(result.count * result.bytes for result in self.results)
        self.has_no_arithmetic = not all(result.flops for result in self.results)  # in some problem

    def slowdown(self, rival: str) -> float | None:
        """Over the problems for which the rival ran."""
        pairs = [(ratio, each.seconds) for each in self.results if (ratio := each.slowdown(rival))]
        seconds = sum(time for _, time in pairs)
        return sum(ratio * time for ratio, time in pairs) / seconds if seconds else None

    def measures(self, work: Total | Row) -> dict[str, str]:
        """A summary's cells for one winner or for the total, by heading: the time and the speeds."""
        cells = {"GPU µs": microseconds(work.seconds)}
        if self.flops:
            cells["TFLOP/s"] = speed(work.flops / 1e12, work.seconds)
        if self.has_no_arithmetic:
            cells["GB/s"] = speed(work.bytes / 1e9, work.seconds)
        return cells


class Ceilings(NamedTuple):
    """The roofline's measured rates: of memory, and of arithmetic in each type."""

    bytes_per_second: float
    flops_per_second: dict[str, float]


@dataclass
class Environment:
    """Where and how a run was made."""

    gpu: str
    cudnn: str
    cuda_driver: str | None
    cydnn: str
    python: str
    date: str
    reference_device: bool
    options: Options
    ceilings: Ceilings | None = None

    @property
    def terms(self) -> list[str]:
        """The options that are not the default, in words."""
        limit = self.options.workspace_limit
        terms = [] if limit is None else [f"workspace up to {byte_size(limit)}"]
        words = {
            "deterministic": "deterministic",
            "cold": "cold L2",
            "check": "checked against float64",
        }
        return terms + [text for name, text in words.items() if getattr(self.options, name)]


@dataclass(frozen=True)
class Run:
    """A benchmark. One that is only a list of problems has no environment."""

    results: list[Result]
    environment: Environment | None = None
    loaded: Mapping[str, object] = field(default_factory=dict, compare=False, repr=False)

    def __getitem__(self, key: str) -> object:
        """A part of the JSON that it was loaded from, which is what 0.1.0's `load` gave."""
        return self.loaded[key]

    def finished(self) -> dict[Hashable, Result]:
        """The problems that were run, by their identity."""
        return {result.identity(): result for result in self.results if result.was_run}

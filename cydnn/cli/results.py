"""A benchmark's results as the reports see them. `documents` turns them into JSON and back."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
HOST_TIME = "A legacy call's time is its host time where that is longer than its GPU time."
# The same comparison is made with what the user's program ran, and with another library.
OWN, PEER = "Program", "PyTorch"
MEANINGS = {OWN: "the program's own choice", **RIVALS, PEER: "PyTorch's own call"}
# The note of a candidate that is a program's own call, made again. No plan of the problem runs it.
AS_LOGGED = "as_logged"
MOST_VARIANTS = 256  # of a sweep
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


class Peer(NamedTuple):
    """Another library's run of a problem, or why it has none. Times are in seconds."""

    library: str
    version: str
    gpu_time: float | None = None
    host_time: float | None = None
    refusal: str | None = None


class Contest(NamedTuple):
    """The GPU times of some calls, by a rival and by their winners."""

    calls: int = 0
    rival: float = 0
    winner: float = 0

    @classmethod
    def total(cls, contests: Iterable[Contest]) -> Contest:
        """All of them together."""
        return cls(*map(sum, zip(*contests, strict=True)))

    @property
    def gain(self) -> float:
        """The seconds that the winners save."""
        return self.rival - self.winner

    @property
    def slowdown(self) -> float | None:
        """The rival's time over the winners', if both took time."""
        return self.rival / self.winner if self.rival and self.winner else None


@dataclass(frozen=True)
class Result:
    """A problem, and if it was run, its candidates, best first. `find` is the index of Find's.

    `used` has the program's own choices, if its log told them. A choice that could not be timed is a
    candidate with a refusal and no time. Calls of `count` that `used` lacks had an unknown choice.
    `kernels` are the winner's, by name.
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
    kernels: Sequence[str] = ()
    peer: Peer | None = None

    @classmethod
    def of(cls, entry: Entry) -> Result:
        """A problem that has not been run."""
        return cls(entry.kind, entry.fields, entry.name, entry.count)

    def identity(self, without: Collection[str] = ()) -> Hashable:
        """What is equal for one problem in any two runs, whatever its name, count and results."""
        return self.kind, frozenset(item for item in self.fields.items() if item[0] not in without)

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
    def tie_break(self) -> str | None:
        """Why the winner stands before a candidate whose time is slightly less."""
        if len(self.timed) < 2 or self.timed[0].score <= self.timed[1].score:
            return None
        winner, fastest = self.timed[:2]
        is_steadier = winner.deterministic and not fastest.deterministic
        merit = "is deterministic" if is_steadier else "needs less workspace"
        return f"It ties with number {fastest.rank}, and {merit}"

    @property
    def cause(self) -> str | None:
        """Why a problem that was run has no winner."""
        return (self.failure or "no candidate ran") if self.was_run and not self.timed else None

    @property
    def seconds(self) -> float:
        """The time that the winner ranks by, as often as the problem occurs."""
        return self.count * self.timed[0].score if self.timed else 0

    @property
    def own(self) -> list[tuple[Row, int]]:
        """The program's own choices with their calls, the commonest first."""
        uses = sorted(self.used, key=lambda use: -use.calls)
        return [(self.rows[use.candidate], use.calls) for use in uses]

    def own_contests(self) -> list[tuple[Row, Contest]]:
        """Each own choice that was timed, against the winner. The search's options may refuse it."""
        best = self.winner.seconds if self.winner else 0
        timed = [(row, calls) for row, calls in self.own if row.seconds and best]
        return [(row, Contest(calls, calls * row.seconds, calls * best)) for row, calls in timed]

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

    def contest(self, rival: str) -> Contest:
        """One of `MEANINGS` against the winner, over the calls for which it was timed."""
        if rival == OWN:
            return Contest.total(contest for _, contest in self.own_contests())
        time = None
        if rival == PEER and self.peer:
            time = self.peer.gpu_time
        elif rival in self.rivals and self.rivals[rival].ok:
            time = self.rivals[rival].gpu_time
        if not (time and self.winner and self.winner.seconds):
            return Contest()
        return Contest(self.count, self.count * time, self.count * self.winner.seconds)


def rivals_among(results: Sequence[Result]) -> list[str]:
    """Which of `RIVALS` to show. cuDNN's own best is of interest only where it does not always win."""
    present = {rival for result in results for rival in result.rivals}
    if not any(result.won_by_us for result in results):
        present.discard(CUDNN)
    return [rival for rival in RIVALS if rival in present]


def compared_among(results: Sequence[Result]) -> list[str]:
    """Which of `MEANINGS` to show."""
    own = [OWN] if any(result.used for result in results) else []
    peer = [PEER] if any(result.peer for result in results) else []
    return [*own, *rivals_among(results), *peer]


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
        self.gpu_seconds = sum(result.count * result.timed[0].seconds for result in self.results)
        self.flops = sum(result.count * result.flops for result in self.results)
        self.bytes = sum(result.count * result.bytes for result in self.results)

    @classmethod
    def of_one_call(cls, result: Result) -> Total:
        """What a summary shows of a problem that has a winner."""
        winner = result.candidates[result.timed[0].rank - 1]
        return cls([replace(result, count=1, candidates=[winner], find=None, used=())])

    @property
    def has_host_time(self) -> bool:
        """Whether some winner ranks by its host time, so that `seconds` is more than the GPU's."""
        return any(result.timed[0]._is_host_bound for result in self.results)

    def contest(self, rival: str) -> Contest:
        """Over the calls for which the rival was timed."""
        return Contest.total(result.contest(rival) for result in self.results)

    @cached_property
    def headings(self) -> list[str]:
        """Which of the `measures` say something of these results."""
        is_shown = {
            "time µs": self.has_host_time,
            "GPU µs": True,
            "TFLOP/s": self.flops > 0,
            "GB/s": not all(result.flops for result in self.results),
            "torch µs": any(result.peer for result in self.results),
        }
        return [heading for heading, shown in is_shown.items() if shown]

    def measures(self, headings: Iterable[str]) -> list[str]:
        """A summary's cells. Speeds are those of the GPU time."""
        peer = self.contest(PEER)
        cells = {
            "time µs": microseconds(self.seconds),
            "GPU µs": microseconds(self.gpu_seconds),
            "TFLOP/s": speed(self.flops / 1e12, self.gpu_seconds),
            "GB/s": speed(self.bytes / 1e9, self.gpu_seconds),
            "torch µs": microseconds(peer.rival if peer.calls == self.count else None),
        }
        return [cells[heading] for heading in headings]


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


class Layer(NamedTuple):
    """Calls of a sweep's source, and their problem in each variant: its index, or None for none."""

    calls: int
    problems: Sequence[int | None]


class Variants(NamedTuple):
    """The alternatives that lists in the flags asked for."""

    names: Sequence[str]
    layers: Sequence[Layer]


@dataclass(frozen=True)
class Run:
    """A benchmark. One that is only a list of problems has no environment."""

    results: list[Result]
    environment: Environment | None = None
    loaded: Mapping[str, object] = field(default_factory=dict, compare=False, repr=False)
    variants: Variants | None = None

    def __getitem__(self, key: str) -> object:
        """A part of the JSON that it was loaded from, which is what 0.1.0's `load` gave."""
        return self.loaded[key]

    def finished(self) -> dict[Hashable, Result]:
        """The problems that were run, by their identity."""
        return {result.identity(): result for result in self.results if result.was_run}

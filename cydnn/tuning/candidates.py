"""`Candidate`: a way with its measurements, as plain data."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from cydnn._calls.generated.types import cudnnMathType_t
from cydnn._calls.options import MATH_TYPE
from cydnn.tuning.choices import Algorithm, Choice, Record, choice_from, spelled_out, whole
from cydnn.tuning.ways import Runner, Way

_MEASURES = "gpu_time", "spread", "host_time", "error"
# Times that differ by less than these shares tell nothing. The host's are much the noisier.
GPU_NOISE, HOST_NOISE = 0.01, 0.1


@dataclass(frozen=True)
class Candidate:
    """One way to run a problem. Times are in seconds, and None if it was not timed.

    Parameters
    ----------
    choice
        The name of the way, such as an `Engine`. It can be passed as `algo`.
    math_type
        The math type that it runs with, as the C constant.
    notes
        Words for its properties, such as "tensor_core" and "nondeterministic".
    workspace_size
        The bytes of workspace that it needs.
    gpu_time, spread
        The median of its times on the GPU, and their interquartile range.
    host_time
        The time that the host takes to enqueue it.
    heuristic_rank
        Its place, counted from 0, among the ways that ran, in the order in which they are tried without
        a search.
    error
        Its relative error against float64, if the search checked that.
    refusal
        The reason why it does not run or may not serve, or else None.
    """

    choice: Choice
    math_type: cudnnMathType_t
    notes: tuple[str, ...] = ()
    workspace_size: int = 0
    gpu_time: float | None = None
    spread: float | None = None
    host_time: float | None = None
    heuristic_rank: int | None = None
    error: float | None = None
    refusal: str | None = None

    @classmethod
    def _of(cls, way: Way, runner: Runner) -> Candidate:
        return cls(way.choice, way.math_type, way.notes, runner.workspace_size)

    @classmethod
    def _refused(cls, way: Way, reason: object) -> Candidate:
        return cls(way.choice, way.math_type, way.notes, refusal=str(reason))

    @property
    def ok(self) -> bool:
        """Whether it runs, and meets the search's terms."""
        return self.refusal is None

    @property
    def deterministic(self) -> bool:
        """Whether every run gives the same bits."""
        return "nondeterministic" not in self.notes

    @property
    def algo(self) -> IntEnum | None:
        """The legacy algorithm, or None for an engine."""
        return self.choice.algo if isinstance(self.choice, Algorithm) else None

    @property
    def name(self) -> str:
        """The engine with its knobs, or the algorithm without its math type."""
        return self.choice.name if isinstance(self.choice, Algorithm) else str(self.choice)

    @property
    def score(self) -> float:
        """What it ranks by: GPU time, but for a legacy call the larger of that and host time."""
        if self.gpu_time is None or not self.ok:
            return math.inf
        return self.gpu_time if self.choice._is_kept_plan() else max(self.gpu_time, self.host_time or 0)

    @property
    def _label(self) -> str:
        """`name`, with the knobs by their names."""
        return self.name if self.algo is not None else spelled_out(self.choice)

    @property
    def _is_host_bound(self) -> bool:
        """Whether it ranks by its host time."""
        return (self.gpu_time or 0) < self.score < math.inf

    def _ties_with(self, fastest: Candidate) -> bool:
        if self._is_host_bound and fastest._is_host_bound:
            is_as_fast = (self.gpu_time or 0) <= (1 + GPU_NOISE) * (fastest.gpu_time or 0)
            return is_as_fast and self.score <= (1 + HOST_NOISE) * fastest.score
        return self.score <= (1 + GPU_NOISE) * fastest.score

    def _record(self) -> Record:
        """JSON has no infinity, so an error that is not finite becomes None."""
        measures = {name: getattr(self, name) for name in _MEASURES}
        return {
            "name": self.name,
            "choice": self.choice._record(),
            "math_type": MATH_TYPE.word(self.math_type),
            "notes": list(self.notes),
            "deterministic": self.deterministic,
            "workspace": self.workspace_size,
            **{name: None if n is None or not math.isfinite(n) else n for name, n in measures.items()},
            "heuristic_rank": self.heuristic_rank,
            "refusal": self.refusal,
        }

    @classmethod
    def _from_record(cls, record: Record) -> Candidate:
        """The inverse of `_record`. Anything else raises a built-in error."""
        rank, refusal = record["heuristic_rank"], record["refusal"]
        return cls(
            choice_from(record["choice"]),
            MATH_TYPE.member(record["math_type"]),
            tuple(map(str, record["notes"])),
            whole(record["workspace"]),
            **{name: None if record[name] is None else float(record[name]) for name in _MEASURES},
            heuristic_rank=None if rank is None else whole(rank),
            refusal=None if refusal is None else str(refusal),
        )


def best_first(rows: Sequence[Candidate]) -> list[Candidate]:
    """By score; but of those that tie with the fastest, the deterministic and then the leanest wins."""
    rows = sorted(rows, key=lambda row: row.score)
    tied = [index for index, row in enumerate(rows) if row._ties_with(rows[0])]
    winner = min(tied, key=lambda index: (not rows[index].deterministic, rows[index].workspace_size))
    rows.insert(0, rows.pop(winner))
    return rows


def refusals_text(rows: Iterable[Candidate], width: int = 100) -> str:
    """Each reason, and the ways that were refused for it."""
    lines = []
    for reason, names in refusals(rows).items():
        lines += textwrap.wrap(
            f"{names}: {reason}", width, initial_indent="  ", subsequent_indent="    "
        )
    return "\n".join(lines)


def refusals(rows: Iterable[Candidate]) -> dict[str, str]:
    """For each reason, the names of the ways. Algorithms with the same math types stand together."""
    reasons: dict[str, dict[str, list[str]]] = {}
    for row in rows:
        if row.refusal is not None:
            math_types = reasons.setdefault(row.refusal, {}).setdefault(row._label, [])
            if row.algo is not None:
                math_types.append(MATH_TYPE.word(row.math_type))
    texts = {}
    for reason, ways in reasons.items():
        groups: dict[str, list[str]] = {}
        for name, math_types in ways.items():
            groups.setdefault(f" ({', '.join(math_types)})" if math_types else "", []).append(name)
        texts[reason] = "; ".join(", ".join(names) + suffix for suffix, names in groups.items())
    return texts


def microseconds(seconds: float | None) -> str:
    """A time in µs, to about three digits."""
    if seconds is None:
        return "-"
    return f"{seconds * 1e6:,.{0 if seconds >= 1e-3 else 1}f}"


def duration(seconds: float) -> str:
    """A time with its unit."""
    if seconds < 1e-3:
        return f"{microseconds(seconds)} µs"
    value, unit = (seconds * 1e3, "ms") if seconds < 1 else (seconds, "s")
    return f"{value:,.{2 if value < 10 else 1}f} {unit}"


def byte_size(nbytes: int) -> str:
    """As in "1.5 MiB"."""
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{nbytes} B"

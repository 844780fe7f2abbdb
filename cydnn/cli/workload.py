"""What to benchmark: the requests that flags, files and suites make, merged into problems."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

from cydnn._calls.families.convolve import DIRECTIONS
from cydnn.runtime.errors import ArgumentError, Error
from cydnn.runtime.layouts import as_ints
from cydnn.tuning.convolution import ConvolutionProblem
from cydnn.tuning.gemm import GemmProblem
from cydnn.tuning.rnn import RNNProblem

MAX_PROBLEMS = 20_000

Record = dict[str, Any]
Warn = Callable[[str], None]


class InputError(ArgumentError):
    """A file or a flag that cannot be read. The message names the place and the cause."""


class Request(NamedTuple):
    """A problem as its source gives it.

    `fields` are keywords of the `of` of the problem's class, by `kind`. What the source
    does not say is left out. `place`, such as "line 7", goes in front of an error.
    """

    kind: str
    fields: Mapping[str, Any]
    name: str = ""
    place: str = ""
    times: int = 1


@dataclass
class Entry:
    """A problem, the first name that its source gave it, and how often it occurs."""

    kind: str
    problem: Any
    name: str = ""
    count: int = 0

    @property
    def fields(self) -> Record:
        """The keywords that make the problem. Rare ones are there only if they are not the default."""
        keywords = self.problem._keywords()
        return {
            name: list(value) if isinstance(value, tuple) else value for name, value in keywords.items()
        }

    @property
    def record(self) -> Record:
        """The problem as the JSON has it."""
        return {"kind": self.kind, "name": self.name, **self.fields, "count": self.count}


def _convolution(input: Any, filter: Any, batch: int | None = None, **settings: Any) -> Any:
    x, w = as_ints(input, "input"), as_ints(filter, "filter")
    x = x if batch is None else (batch, *x[1:])
    if len(x) == len(w) == 3:  # cuDNN has no 1-D convolution, so it becomes one of height 1
        x, w = (*x[:2], 1, x[2]), (*w[:2], 1, w[2])
        for name, neutral in ("padding", 0), ("stride", 1), ("dilation", 1):
            settings[name] = (neutral, *as_ints(settings.get(name, neutral), name))
    if settings.get("direction") == "training":
        raise ArgumentError(f"a convolution's direction is {', '.join(DIRECTIONS)} or all")
    return ConvolutionProblem.of(x, w, **settings)


def _rnn(format: Any = None, direction: str = "forward", **settings: Any) -> Any:
    """An RNN has no format, and its gradients are timed only as part of training."""
    return RNNProblem.of(direction="training" if "backward" in direction else direction, **settings)


def _gemm(
    format: Any = None, direction: str = "forward", compute_type: Any = None, **settings: Any
) -> Any:
    """A GEMM has no format. Its gradients, for a as the data and b as the filter, are GEMMs too."""
    problem = GemmProblem.of(**settings)
    if compute_type not in (None, sums := "float64" if problem.dtype == "float64" else "float32"):
        raise ArgumentError(f"a GEMM of {problem.dtype} sums in {sums}, not in {compute_type}")
    if direction not in DIRECTIONS:
        raise ArgumentError(f"a GEMM's direction is {', '.join(DIRECTIONS)} or all")
    m, n, k, (a, b) = problem.m, problem.n, problem.k, tuple(problem.transpose)
    other = {"N": "T", "T": "N"}
    m, n, k, transpose = {
        "forward": (m, n, k, a + b),
        "backward_data": (m, k, n, "N" + other[b]) if a == "N" else (k, m, n, b + "T"),
        "backward_filter": (k, n, m, other[a] + "N") if b == "N" else (n, k, m, "T" + a),
    }[direction]
    return replace(problem, m=m, n=n, k=k, transpose=transpose)


class Kind(NamedTuple):
    """One kind of problem: its class, and the way from keywords to it."""

    cls: type
    make: Callable[..., Any]


KINDS = {
    "convolution": Kind(ConvolutionProblem, _convolution),
    "rnn": Kind(RNNProblem, _rnn),
    "gemm": Kind(GemmProblem, _gemm),
}


def _variants(request: Request, sweeps: Mapping[str, Sequence[Any]]) -> Iterator[Record]:
    """The request's fields under each combination of the flags, which come before the source."""
    for values in product(*sweeps.values()):
        fields = {**request.fields, **dict(zip(sweeps, values, strict=True))}
        for flag, dependent in ("dtype", "compute_type"), ("format", "filter_format"):
            if flag in sweeps and dependent not in sweeps:
                fields.pop(dependent, None)
        if fields.get("direction") == "all":
            yield from ({**fields, "direction": direction} for direction in DIRECTIONS)
        else:
            yield fields


def collect(requests: Iterable[Request], sweeps: Mapping[str, Sequence[Any]]) -> list[Entry]:
    """The different problems, in the order of their first request. Equal ones merge and are counted."""
    entries: dict[Any, Entry] = {}
    made: dict[str, list[Entry]] = {}
    for request in requests:
        key = repr(request[:2])
        if key not in made:
            if len(made) >= MAX_PROBLEMS:
                made.clear()
            made[key] = list(_entries_for(request, sweeps, entries).values())
        for entry in made[key]:
            entry.count += request.times
            entry.name = entry.name or request.name
    return list(entries.values())


def _entries_for(
    request: Request, sweeps: Mapping[str, Sequence[Any]], entries: dict[Any, Entry]
) -> dict[Any, Entry]:
    found = {}
    for fields in _variants(request, sweeps):
        try:
            problem = KINDS[request.kind].make(**fields)
        except Error as error:
            place = " ".join(filter(None, (request.place, request.name and f"({request.name})")))
            raise InputError(f"{place}: {error}" if place else str(error)) from None
        found[problem] = entries.setdefault(problem, Entry(request.kind, problem))
        if len(entries) > MAX_PROBLEMS:
            raise InputError(
                f"there are more than {MAX_PROBLEMS:,} different problems; split the input"
            )
    return found

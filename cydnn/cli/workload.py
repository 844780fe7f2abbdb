"""What to benchmark: the requests that flags, files and suites make, merged into problems."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple, TypeAlias

from cydnn._backend.engines import Engine
from cydnn.cli.kinds import KINDS
from cydnn.cli.values import Fields, InputError, Value
from cydnn.runtime.errors import Error
from cydnn.tuning.choices import Choice
from cydnn.tuning.problems import Problem

MAX_PROBLEMS = 20_000
# Fields that a source chooses to go with another, which a flag may change.
_FOLLOWS = dict.fromkeys(("compute_type", "b_dtype", "out_dtype"), "dtype") | {
    "filter_format": "format"
}

Sweeps: TypeAlias = Mapping[str, Sequence[Value]]


class LoggedCall(NamedTuple):
    """A call in a cuDNN log: its function, and its record's lines with each address as 0x1."""

    function: str
    lines: tuple[str, ...]
    notes: tuple[str, ...] = ()  # as a way has them


@dataclass(frozen=True)
class Chosen:
    """How a program ran a problem.

    `caveat` says why its time could not be compared with the problem's. An engine's number holds for
    the log's `cudnn` and `gpu`. Where the choice is no way of the problem's, `call` can make it again.
    """

    choice: Choice
    caveat: str = ""
    cudnn: int = 0
    gpu: str = ""
    call: LoggedCall | None = field(default=None, compare=False)


class Request(NamedTuple):
    """A problem as its source gives it.

    `fields` are those of its kind. What the source does not say is left out. `place`, such as
    "line 7", goes in front of an error. `keeps_batch` marks a layer of a whole model, whose reader has
    already applied --batch to the model's input. If the model is read at several sizes, `size` names
    this one.
    """

    kind: str
    fields: Mapping[str, Value]
    name: str = ""
    place: str = ""
    times: int = 1
    from_flags: bool = False
    keeps_batch: bool = False
    chosen: Chosen | None = None
    size: str = ""

    @property
    def key(self) -> str:
        """What is equal for requests that the flags turn into the same problems."""
        choice = type(self.chosen.choice).__name__ if self.chosen else ""
        return repr((self.kind, self.fields, self.from_flags, self.keeps_batch, choice))


@dataclass
class Entry:
    """A problem, the first name that its source gave it, its count, and a program's choices for it."""

    kind: str
    problem: Problem
    name: str = ""
    count: int = 0
    chosen: Counter[Chosen] = field(default_factory=Counter)

    @property
    def fields(self) -> Fields:
        """The keywords that make the problem. Rare ones are there only if they are not the default."""
        return self.problem._keywords()


def collect(requests: Iterable[Request], sweeps: Sweeps) -> list[Entry]:
    """The different problems, in the order of their first request. Equal ones merge and are counted.

    A model's sizes are alternatives, so a problem that occurs at several has the largest count.
    """
    entries: dict[Problem, Entry] = {}
    made: dict[str, list[Problem]] = {}  # a long file repeats a few requests many times
    by_size: dict[Problem, Counter[str]] = defaultdict(Counter)
    for request in requests:
        key = request.key
        if key not in made:
            if len(made) >= MAX_PROBLEMS:
                made.clear()
            made[key] = problems_of(request, sweeps)
        for problem in made[key]:
            entry = entries.setdefault(problem, Entry(request.kind, problem))
            if request.size:
                by_size[problem][request.size] += request.times
            else:
                entry.count += request.times
            entry.name = entry.name or request.name
            if request.chosen:
                entry.chosen[_chosen_for(problem, request, request.chosen, sweeps)] += request.times
        if len(entries) > MAX_PROBLEMS:
            raise InputError(
                f"there are more than {MAX_PROBLEMS:,} different problems; split the input"
            )
    for problem, counts in by_size.items():
        entries[problem].count += max(counts.values())
    return list(entries.values())


def _chosen_for(problem: Problem, request: Request, chosen: Chosen, sweeps: Sweeps) -> Chosen:
    """The program's choice, with a caveat if flags made another problem. A math type only limits it."""
    if not sweeps:
        return chosen
    fields = dict(request.fields)
    if "math_type" in KINDS[request.kind].fields:
        fields["math_type"] = problem._keywords().get("math_type", "default")
    if KINDS[request.kind].make(**fields) == problem:
        return chosen
    return replace(chosen, caveat="the flags have changed the problem that the program ran")


def problems_of(request: Request, sweeps: Sweeps) -> list[Problem]:
    """The different problems that the flags make of a request."""
    try:
        problems = [KINDS[request.kind].make(**fields) for fields in _variants(request, sweeps)]
    except Error as error:
        place = f"{request.place} ({request.name})".lstrip() if request.name else request.place
        raise InputError(f"{place}: {error}" if place else str(error)) from None
    return list(dict.fromkeys(problems))


def _variants(request: Request, sweeps: Sweeps) -> Iterator[Fields]:
    """The request's fields under each combination of the flags, which come before the source."""
    kind, given = KINDS[request.kind], dict(request.fields)
    sweeps = {name: choices for name, choices in sweeps.items() if name in kind.fields}
    if request.keeps_batch:
        sweeps.pop("batch", None)
    for dependent, flag in _FOLLOWS.items():
        if flag in sweeps and not request.from_flags:
            given.pop(dependent, None)
    is_plan = request.chosen is not None and isinstance(request.chosen.choice, Engine)
    for combination in product(*sweeps.values()):
        fields = given | dict(zip(sweeps, combination, strict=True))
        if is_plan and "math_type" not in sweeps and fields.get("dtype") != "float32":
            fields.pop("math_type", None)  # a plan has none, and its engine's speaks only of TF32
        if "direction" in fields:
            for asked in str(fields["direction"]).split("+"):
                yield from (fields | {"direction": each} for each in kind.directions_for(asked))
        else:
            yield fields

"""What to benchmark: the requests that flags, files and suites make, merged into problems."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, TypeAlias

from cydnn.cli.kinds import KINDS
from cydnn.cli.values import Fields, InputError, Value
from cydnn.runtime.errors import Error
from cydnn.tuning.problems import Problem

MAX_PROBLEMS = 20_000
# Fields that a source chooses to go with another, which a flag may change.
_FOLLOWS = dict.fromkeys(("compute_type", "b_dtype", "out_dtype"), "dtype") | {
    "filter_format": "format"
}

Sweeps: TypeAlias = Mapping[str, Sequence[Value]]


class Request(NamedTuple):
    """A problem as its source gives it.

    `fields` are those of its kind. What the source does not say is left out. `place`, such as
    "line 7", goes in front of an error. `keeps_batch` marks a layer of a whole model, whose reader has
    already applied --batch to the model's input.
    """

    kind: str
    fields: Mapping[str, Value]
    name: str = ""
    place: str = ""
    times: int = 1
    from_flags: bool = False
    keeps_batch: bool = False


@dataclass
class Entry:
    """A problem, the first name that its source gave it, and how often it occurs."""

    kind: str
    problem: Problem
    name: str = ""
    count: int = 0

    @property
    def fields(self) -> Fields:
        """The keywords that make the problem. Rare ones are there only if they are not the default."""
        return self.problem._keywords()


def collect(requests: Iterable[Request], sweeps: Sweeps) -> list[Entry]:
    """The different problems, in the order of their first request. Equal ones merge and are counted."""
    entries: dict[Problem, Entry] = {}
    made: dict[str, list[Problem]] = {}  # a long file repeats a few requests many times
    for request in requests:
        key = repr((request.kind, request.fields, request.from_flags, request.keeps_batch))
        if key not in made:
            if len(made) >= MAX_PROBLEMS:
                made.clear()
            made[key] = _problems(request, sweeps)
        for problem in made[key]:
            entry = entries.setdefault(problem, Entry(request.kind, problem))
            entry.count += request.times
            entry.name = entry.name or request.name
        if len(entries) > MAX_PROBLEMS:
            raise InputError(
                f"there are more than {MAX_PROBLEMS:,} different problems; split the input"
            )
    return list(entries.values())


def _problems(request: Request, sweeps: Sweeps) -> list[Problem]:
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
    for combination in product(*sweeps.values()):
        fields = given | dict(zip(sweeps, combination, strict=True))
        if "direction" in fields:
            for asked in str(fields["direction"]).split("+"):
                yield from (fields | {"direction": each} for each in kind.directions_for(asked))
        else:
            yield fields

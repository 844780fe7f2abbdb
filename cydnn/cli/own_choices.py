"""Times a program's own choices beside the candidates of a search."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial

import cydnn
from cydnn._backend.engines import Engine
from cydnn._calls.generated import types as t
from cydnn.cli.logged import LoggedRunner
from cydnn.cli.readers.log.executed import UNSET_KNOB
from cydnn.cli.results import AS_LOGGED, Result, Use
from cydnn.cli.workload import Chosen, Entry
from cydnn.runtime import devices
from cydnn.tuning import errata, race
from cydnn.tuning.candidates import Candidate, best_first
from cydnn.tuning.choices import Algorithm, Choice, Rewritten
from cydnn.tuning.saved import Options
from cydnn.tuning.ways import REFUSALS, Terms, Way

_Key = tuple[str, bool]
_NO_WAY = (*REFUSALS, cydnn.ArgumentError, cydnn.ArgumentTypeError)


def _normal(choice: Choice) -> Choice:
    """Without the knobs that are not set, which cuDNN lists in some places and not in others."""
    if isinstance(choice, Rewritten):
        return choice._replace(choice=_normal(choice.choice))
    if isinstance(choice, Engine):
        return choice._replace(knobs=tuple(knob for knob in choice.knobs if knob[1] != UNSET_KNOB))
    return choice


def _identity(choice: Choice) -> str:
    """Choices are tuples of ints, so two of different classes may be equal."""
    return repr(_normal(choice)._record())


def are_kept(result: Result, entry: Entry) -> bool:
    """Whether an earlier result has just the entry's choices, in as many calls."""
    kept: Counter[str] = Counter()
    wanted: Counter[str] = Counter()
    for index, calls in result.used:
        kept[_identity(result.candidates[index].choice)] += calls
    for chosen, calls in entry.chosen.items():
        wanted[_identity(chosen.choice)] += calls
    return kept == wanted


def _obstacle(handle: cydnn.Handle, chosen: Chosen) -> str:
    """Why a choice's time here would not be that of the program's call."""
    if chosen.caveat or isinstance(chosen.choice, Algorithm):
        return chosen.caveat
    gpu, version = devices.properties(handle.stream._ordinal).name, cydnn.cudnn_version()
    if chosen.gpu not in ("", gpu):
        return f"an engine's number holds for one GPU model, and the log's is {chosen.gpu}"
    if chosen.cudnn not in (0, version):
        return f"an engine's number holds for one version of cuDNN, and the log's is {chosen.cudnn}"
    return ""


def _math_type(choice: Choice) -> t.cudnnMathType_t:
    return choice.math_type if isinstance(choice, Algorithm) else t.CUDNN_DEFAULT_MATH


def _way(handle: cydnn.Handle, problem: cydnn.Problem, chosen: Chosen, terms: Terms) -> Way:
    if chosen.call is None:
        return problem._way(handle, terms, chosen.choice)
    build = partial(LoggedRunner, handle, chosen.call)
    way = Way(chosen.choice, _math_type(chosen.choice), (*chosen.call.notes, AS_LOGGED), build)
    if isinstance(chosen.choice, Engine):
        return errata.applied(way, handle, "graph", chosen.choice.number)
    return way


def _key(of: Chosen | Candidate | Way) -> _Key:
    """The same engine on the program's graph and on ours is two candidates."""
    is_logged = of.call is not None if isinstance(of, Chosen) else AS_LOGGED in of.notes
    return _identity(of.choice), is_logged


def added(handle: cydnn.Handle, entry: Entry, result: Result, options: Options) -> Result:
    """The result of a search, with the entry's choices among its candidates, and in `used`."""
    terms = Terms()  # the program runs its choice whatever the search allows
    fresh = set() if result.saved else {_key(row) for row in result.candidates if row.ok}
    reasons = {chosen: _obstacle(handle, chosen) for chosen in entry.chosen}
    ways: dict[_Key, Way] = {}
    for chosen in entry.chosen:
        if not reasons[chosen] and _key(chosen) not in fresh:
            try:
                ways[_key(chosen)] = _way(handle, entry.problem, chosen, terms)._replace(
                    choice=chosen.choice
                )
            except _NO_WAY as error:
                reasons[chosen] = str(error)
    kept = list(result.candidates)
    if ways and result.saved:  # a cache's times are another day's, so those that matter are taken again
        kept = [row for row in kept if not row.ok]
        for row in (*result.timed[:1], *result.rivals.values()):
            with suppress(*_NO_WAY):
                ways[_key(row)] = entry.problem._way(handle, terms, row.choice)
    rows = [row for row in kept if _key(row) not in ways]
    if ways:
        rows = _in_order(rows + _timed(handle, entry.problem, list(ways.values()), options, result))
    places = {_key(row): index for index, row in reversed(list(enumerate(rows)))}
    used: Counter[int] = Counter()
    for chosen, calls in entry.chosen.items():
        if reasons[chosen]:
            used[len(rows)] = calls
            rows.append(Candidate(chosen.choice, _math_type(chosen.choice), refusal=reasons[chosen]))
        else:
            used[places[_key(chosen)]] += calls
    find = None if result.find is None else places[_key(result.candidates[result.find])]
    return replace(result, candidates=rows, find=find, used=tuple(map(Use._make, sorted(used.items()))))


def _in_order(rows: list[Candidate]) -> list[Candidate]:
    ran = [row for row in rows if row.ok]
    return (best_first(ran) if ran else []) + [row for row in rows if not row.ok]


def _timed(
    handle: cydnn.Handle, problem: cydnn.Problem, ways: list[Way], options: Options, searched: Result
) -> list[Candidate]:
    """The ways' rows, with their ranks in the search. A logged call has no result to check."""
    is_logged = any(AS_LOGGED in way.notes for way in ways)
    lenient = Options(None, False, options.cold, options.check and not is_logged)
    try:
        rows = race.rerun(handle, problem, ways, lenient)
    except _NO_WAY as error:  # a log may hold what our checks refuse, and the search must not be lost
        if len(ways) == 1:
            return [Candidate._refused(ways[0], error)]
        return [row for way in ways for row in _timed(handle, problem, [way], options, searched)]
    ranks = {_key(row): row.heuristic_rank for row in searched.candidates}
    return [
        replace(row, heuristic_rank=ranks.get(_key(row)), refusal=row.refusal or _breach(row, options))
        for row in rows
    ]


def _breach(row: Candidate, options: Options) -> str | None:
    """Why a way that was timed may not win."""
    limit = options.workspace_limit
    if options.deterministic and not row.deterministic:
        return "it is not deterministic"
    if limit is not None and row.workspace_size > limit:
        return f"it needs a workspace of {row.workspace_size} bytes, and may have {limit}"
    return None

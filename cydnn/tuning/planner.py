"""Finds a way to run a problem without timing anything."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from cydnn._calls.failures import not_supported
from cydnn._calls.manual.handle import as_handle
from cydnn.runtime import memory
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, Error, OutOfMemoryError, StateError
from cydnn.runtime.workspace import as_limit
from cydnn.tuning import decisions, trust, winners
from cydnn.tuning.candidates import Candidate, refusals_text
from cydnn.tuning.choices import Choice, as_choice
from cydnn.tuning.ways import REFUSALS, Runner, Terms, Way, without_frames

if TYPE_CHECKING:
    from cydnn import Handle, Problem
    from cydnn.tuning.problems import ChoiceLike


def terms_for(handle: Handle, deterministic: bool, workspace_limit: int | None) -> Terms:
    """The terms of aligned arrays. The limit is the handle's workspace's, if that is lower."""
    limits = as_limit(workspace_limit, "workspace_limit"), handle.workspace.limit
    least = min((limit for limit in limits if limit is not None), default=None)
    return Terms(deterministic=bool(deterministic), workspace_limit=least)


def choose(
    handle: Handle,
    problem: Problem,
    choice: ChoiceLike | None,
    deterministic: bool,
    workspace_limit: int | None,
) -> Candidate:
    """`choice`, or if that is None, the first way that can be built."""
    terms = terms_for(as_handle(handle, "plan"), deterministic, workspace_limit)
    if choice is None:
        search_if_asked(handle, problem)
    chosen = None if choice is None else as_choice(choice)
    return first_that_runs(handle, problem, chosen, terms, lambda runner: None)[0]


def variable_asks_for_searches() -> bool:
    """What `CYDNN_SEARCH` says."""
    value = os.environ.get("CYDNN_SEARCH") or "0"
    if value not in ("0", "1"):
        raise ArgumentError(f"CYDNN_SEARCH must be 0 or 1, not {value!r:.60}")
    return value == "1"


def search_if_asked(handle: Handle, problem: Problem) -> None:
    """Search a problem that has no winner yet, if the handle wants that and can do it now."""
    if not handle.search or memory.is_dry() or winners.lookup(handle, problem):
        return
    # A capture allows no search, and its scratch arrays may not fit. The default way then serves.
    with decisions.passing_over("a search", problem, logging.INFO, (*REFUSALS, StateError)):
        problem.search(handle)


def first_that_runs(
    handle: Handle,
    problem: Problem,
    choice: Choice | int | None,
    terms: Terms,
    run: Callable[[Runner], None],
) -> tuple[Candidate, Runner]:
    """Call `run` with `choice`; or if that is None, with each way until one does not refuse."""
    refused: list[tuple[Way, Error]] = []
    wrong_families = set()
    with handle._locked():
        for way in _ways(handle, problem, choice, terms):
            # Each would cost a compilation, and other knobs seldom mend an engine.
            if way.family is not None and way.family in wrong_families:
                continue
            try:
                runner = trust.runner_of(handle, problem, way, terms)
                run(runner)
            except REFUSALS as error:
                refused.append((way, without_frames(error)))
                if isinstance(error, trust.WrongResult):
                    wrong_families.add(way.family)
            else:
                decisions.taken(problem, way, refused)
                return Candidate._of(way, runner), runner
    if choice is not None and refused:
        raise refused[0][1]._within(f"{refused[0][0].choice} cannot run {problem}")
    raise nothing_runs(problem, refused)


def nothing_runs(problem: Problem, refused: list[tuple[Way, Error]]) -> Error:
    """The error for a problem whose every way failed."""
    reasons = refusals_text([Candidate._refused(*row) for row in refused])
    message = f"nothing in cuDNN runs {problem}" + (f":\n{reasons}" if reasons else "")
    if any(isinstance(error, OutOfMemoryError) for _, error in refused):
        return OutOfMemoryError(message)
    return not_supported(message)


def _ways(handle: Handle, problem: Problem, choice: Choice | int | None, terms: Terms) -> Iterator[Way]:
    if choice is not None:
        try:
            yield problem._way(handle, terms, choice)
        except REFUSALS as error:
            raise error._within(f"{choice} cannot run {problem}") from None
        return
    for winner in winners.lookup(handle, problem):
        stale = (*REFUSALS, ArgumentError, ArgumentTypeError)
        with decisions.passing_over(f"the searched {winner.choice}", problem, logging.INFO, stale):
            yield problem._way(handle, terms, winner.choice)
    yield from problem._ways(handle, terms)
    yield from problem._last_resorts(handle, terms)

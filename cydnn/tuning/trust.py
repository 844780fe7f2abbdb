"""A way that compiles at run time serves a problem only after a trial. This keeps the verdicts."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache
from typing import TYPE_CHECKING

from cydnn._calls.generated import types as t
from cydnn.runtime import devices, memory
from cydnn.runtime.errors import NotSupportedError, OutOfMemoryError
from cydnn.tuning.decisions import LOGGER
from cydnn.tuning.ways import REFUSALS, Runner, Terms, Way

if TYPE_CHECKING:
    from cydnn import Handle, Problem

MAX_PROBLEMS, MAX_VERDICTS = 1 << 14, 1 << 10
DOUBTS = frozenset({"runtime_compilation", "doubted"})
_NO_ROOM = "no room"


class WrongResult(NotSupportedError):
    """A way has failed its trial."""

    def __init__(self, message: str, status: int = t.CUDNN_STATUS_NOT_SUPPORTED) -> None:
        super().__init__(message, status)


@lru_cache(MAX_PROBLEMS)
def _verdicts(gpu: str, problem: Hashable) -> dict[Hashable, str | None]:
    """For each choice and its terms, the fault that its trial found, or None."""
    return {}


def _verdicts_on(handle: Handle, problem: Hashable) -> dict[Hashable, str | None]:
    return _verdicts(devices.properties(handle.stream._ordinal).name, problem)


def runner_of(handle: Handle, problem: Problem, way: Way, terms: Terms) -> Runner:
    """The way made ready to run, if the terms allow it and its results can be trusted."""
    if DOUBTS.isdisjoint(way.notes) or memory.is_dry():
        return way.runner(terms)
    verdicts = _verdicts_on(handle, way.subject or problem)
    key = way.choice, terms.alignment, repr(terms.alpha), repr(terms.beta)
    if fault := verdicts.get(key):
        raise WrongResult(fault)
    runner = way.runner(terms)
    if key in verdicts:
        return runner
    try:
        fault = problem._fault(handle, runner, terms) or _hidden_fault(handle, problem, way, terms)
    except OutOfMemoryError as error:
        verdicts[_NO_ROOM] = _NO_ROOM
        LOGGER.warning("there is no memory to check %s on %s, so it is not used", way.choice, problem)
        raise error._within("there is no memory to check its result") from None
    if len(verdicts) >= MAX_VERDICTS:  # a scalar may change at every call
        verdicts.clear()
    refusal = verdicts[key] = fault and f"it gave a wrong result: {fault}"
    if refusal:
        LOGGER.warning(
            "%s gave a wrong result for %s, so it is not used: %s", way.choice, problem, fault
        )
        raise WrongResult(refusal)
    return runner


def _hidden_fault(handle: Handle, problem: Problem, way: Way, terms: Terms) -> str | None:
    """What the same choice gets wrong on a stand-in. One that it does not take tells nothing."""
    terms = terms._replace(deterministic=False, workspace_limit=None)
    for stand_in in problem._stand_ins():
        try:
            runner = stand_in._way(handle, terms, way.choice).runner(terms)
        except REFUSALS as error:
            LOGGER.info("%s does not take a stand-in for %s: %s", way.choice, problem, error)
            continue
        if fault := stand_in._fault(handle, runner, terms):
            return f"on a stand-in graph, {fault}"
    return None


def has_refused(handle: Handle, problem: Hashable) -> bool:
    """Whether some way that takes the problem has failed its trial, or could not have one."""
    return any(list(_verdicts_on(handle, problem).values()))


forget = _verdicts.cache_clear

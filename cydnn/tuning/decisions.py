"""Tells the `cydnn` logger which way runs a problem, and why others do not."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from cydnn.runtime.errors import Error
from cydnn.tuning.candidates import Candidate, microseconds, refusals_text
from cydnn.tuning.ways import REFUSALS, Way, without_frames

if TYPE_CHECKING:
    from cydnn import Problem

LOGGER = logging.getLogger("cydnn")


def taken(problem: Problem, way: Way, refused: Sequence[tuple[Way, Error]]) -> None:
    """A plan is made."""
    if LOGGER.isEnabledFor(logging.INFO):
        rows = [Candidate._refused(*pair) for pair in refused]
        LOGGER.info("%s runs by %s%s", problem, way.choice, _passed_over(rows))


def searched(problem: Problem, rows: Sequence[Candidate]) -> None:
    """A search has ended."""
    if LOGGER.isEnabledFor(logging.INFO):
        winner = f"{rows[0].choice} in {microseconds(rows[0].gpu_time)} microseconds"
        LOGGER.info("the search for %s was won by %s%s", problem, winner, _passed_over(rows))


def _passed_over(rows: Sequence[Candidate]) -> str:
    reasons = refusals_text(rows)
    return f". Passed over:\n{reasons}" if reasons else ""


@contextmanager
def passing_over(
    ways: str,
    problem: Problem,
    level: int = logging.WARNING,
    errors: tuple[type[Error], ...] = REFUSALS,
) -> Iterator[None]:
    """Go on after a refusal in the block that lists some `ways`, and log its reason."""
    try:
        yield
    except errors as error:
        LOGGER.log(level, "%s cannot serve %s: %s", ways, problem, str(error))
        without_frames(error)

"""`Problem`: what to compute, with all that planning, search and storage need to know of it."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, TypeAlias, TypedDict, Unpack

from cydnn._calls.manual.handle import as_handle
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.runtime.layouts import Layout
from cydnn.tuning import planner, race, trial
from cydnn.tuning.candidates import Candidate
from cydnn.tuning.choices import Algorithm, Choice, Record, Repacked, Unfused  # noqa: F401 (for pickles)
from cydnn.tuning.plan import Plan
from cydnn.tuning.results import SearchResults
from cydnn.tuning.saved import Options
from cydnn.tuning.scratch import Operand, Sample
from cydnn.tuning.ways import TOLERANCES, Runner, Terms, Way

if TYPE_CHECKING:
    from cydnn import GraphProblem, Handle


ChoiceLike: TypeAlias = Choice | Candidate | Plan | int


class PlanOptions(TypedDict, total=False):
    """The terms of a problem's `plan`."""

    deterministic: bool
    workspace_limit: int | None


class SearchOptions(PlanOptions, total=False):
    """The options of `cydnn.search`."""

    time_budget: float | None
    check: bool
    cold: bool
    refresh: bool


class Problem(ABC):
    """An operation with all its shapes and settings. It is immutable, and equal by value.

    A kind of problem is a frozen dataclass. docs/extending.md says what it must define.
    """

    _kind: ClassVar[str]  # its name in saved searches

    @property
    @abstractmethod
    def _operands(self) -> tuple[Operand, ...]:
        """The inputs, and then the outputs."""

    @cached_property
    def operands(self) -> tuple[str, ...]:
        """The names of the arrays, in the order that a plan takes them."""
        return tuple(operand.name for operand in self._operands)

    @property
    def layouts(self) -> tuple[Layout, ...]:
        """The memory of each operand."""
        return tuple(operand.layout for operand in self._operands)

    @property
    @abstractmethod
    def flops(self) -> int:
        """The multiplications and additions of the plain method."""

    @property
    def tolerance(self) -> float:
        """The relative error past which a result is wrong, and not merely rounded."""
        return max(TOLERANCES.get(layout.dtype.name, 0) for layout in self.layouts) or 1e-2

    def plan(
        self,
        handle: Handle,
        choice: ChoiceLike | None = None,
        *,
        deterministic: bool = False,
        workspace_limit: int | None = None,
    ) -> Plan:
        """A `Plan`, which runs the problem when it is called with its arrays.

        Parameters
        ----------
        choice
            The way to run it: a row of a search, a `Plan`, a choice such as an `Engine`, or a legacy
            algorithm's constant. By default it is the winner of a search, or else the way that is
            likeliest to be fast.
        """
        return Plan(handle, self, planner.choose(handle, self, choice, deterministic, workspace_limit))

    def search(self, handle: Handle, **options: Unpack[SearchOptions]) -> SearchResults:
        """Time every way to run the problem, and return `SearchResults`."""
        return search(handle, self, **options)

    @abstractmethod
    def _key(self) -> Record:
        """What tells it from others of its kind in saved searches. It must never change."""

    @abstractmethod
    def _keywords(self) -> Record:
        """The keywords of the class's `of` that make it again. Rare ones only if they are unusual."""

    @abstractmethod
    def _ways(self, handle: Handle, terms: Terms) -> Iterator[Way]:
        """Every way, the likeliest to be fast first."""

    def _last_resorts(self, handle: Handle, terms: Terms) -> Iterator[Way]:
        """The ways to try when none of `_ways` works."""
        return iter(())

    @abstractmethod
    def _way(self, handle: Handle, terms: Terms, choice: Choice | int) -> Way:
        """A way that was chosen before."""

    @abstractmethod
    def _samples(self, inputs: Sequence[DeviceArray]) -> list[Sample]:
        """Enough of the right outputs to tell wrong ones."""

    def _definition(self, terms: Terms) -> GraphProblem:
        """The graph that a trial compares with. Only ways that must earn trust ask for it."""
        raise NotImplementedError(f"{self} has no graph")

    def _fault(self, handle: Handle, runner: Runner, terms: Terms) -> str | None:
        """What a trial finds wrong with a runner."""
        return trial.first_fault(handle, self._definition(terms), runner, terms, self.tolerance)

    def _stand_ins(self) -> Iterator[Problem]:
        """Problems that a way must get right too, since its own trial could miss a fault."""
        return iter(())

    def _found(
        self, handle: Handle, *, workspace_limit: int | None = None, deterministic: bool = False
    ) -> Choice | None:
        """What `cudnnFind*` chooses, for a kind that has such a call."""
        return None


def search(
    handle: Handle,
    problem: Problem,
    *,
    workspace_limit: int | None = None,
    deterministic: bool = False,
    time_budget: float | None = None,
    check: bool = False,
    cold: bool = False,
    refresh: bool = False,
) -> SearchResults:
    """Rank the ways to run a problem, on scratch arrays of random numbers.

    It returns `SearchResults`. Later calls with no `algo` use the winner, on every handle of this
    process.

    Parameters
    ----------
    problem
        What to compute, such as `ConvolutionProblem.of(...)` gives.
    workspace_limit
        The most bytes that a way may need. The handle's own limit holds too.
    deterministic
        Whether to try only ways that give the same bits on every run.
    time_budget
        After this many seconds, and one way that ran, no more are tried. By default all are.
    check
        Whether to compare each result with the float64 reference. A wrong one is refused.
    cold
        Whether to flush the L2 cache before each timed run.
    refresh
        Whether to search even if the cache that is in use has this search.
    """
    if not isinstance(problem, Problem):
        raise ArgumentTypeError(
            f"search takes a problem, such as a ConvolutionProblem, not a {type(problem).__name__}; "
            f"a descriptor has search methods of its own"
        )
    if time_budget is not None and not (isinstance(time_budget, numbers.Real) and time_budget >= 0):
        raise ArgumentError(f"time_budget must be None or a number of seconds, not {time_budget!r}")
    terms = planner.terms_for(as_handle(handle, "search"), deterministic, workspace_limit)
    options = Options(terms.workspace_limit, terms.deterministic, bool(cold), bool(check))
    return race.results_of(handle, problem, options, time_budget, refresh)

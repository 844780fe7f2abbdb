"""Which lengths get a plan of their own, and which share one, since each plan costs a compilation."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from cydnn.runtime.layouts import round_up
from cydnn.tuning.choices import Choice
from cydnn.tuning.ways import Runner

if TYPE_CHECKING:
    from cydnn import AttentionProblem, Handle

# So many lengths of a family get their own plans at once, so fixed shapes meet no bucket.
FIRST_LENGTHS = 2
# A length gets its own plan after so many calls in a bucket.
FREQUENT_CALLS = 256
_FINEST_STEP, _STEPS_TO_DOUBLE = 128, 4
_MAX_FAMILIES, _MAX_LENGTHS = 1024, 4096


def bucket_of(length: int) -> int:
    """The length of the plan that serves this one. A single query has kernels of its own."""
    step = max((1 << (length - 1).bit_length()) // (2 * _STEPS_TO_DOUBLE), _FINEST_STEP)
    return round_up(length, step) if length > 1 else 1


@lru_cache(_MAX_FAMILIES)
def _lengths_of(family: Hashable) -> dict[tuple[int, int], None]:
    """The lengths that have their own plans, the oldest first."""
    return {}


def _owners(problem: AttentionProblem) -> dict[tuple[int, int], None]:
    sizes = problem.batch, problem.heads, problem.key_heads, problem.head_size, problem.value_size
    return _lengths_of((*sizes, problem.dtype, problem.causal, problem.window, problem.operands))


def give_own_plan(problem: AttentionProblem) -> None:
    """Keep the problem out of buckets from now on."""
    owners = _owners(problem)
    if len(owners) >= _MAX_LENGTHS:
        owners.pop(next(iter(owners)), None)
    owners[problem.queries, problem.keys] = None


def should_share(handle: Handle, problem: AttentionProblem) -> bool:
    """Whether a bucket comes first. What is captured will run often."""
    if len(_owners(problem)) < FIRST_LENGTHS or handle.stream.is_capturing:
        give_own_plan(problem)
    return (problem.queries, problem.keys) not in _owners(problem)


@dataclass(eq=False)
class SharedPlan:
    """A bucket's compiled plan. It lives for as long as some length runs it."""

    runner: Runner
    engine: Choice
    notes: tuple[str, ...]


class Counting:
    """Runs a bucket's plan for a problem. When that proves frequent, the handle plans it anew."""

    def __init__(self, plan: SharedPlan, problem: AttentionProblem) -> None:
        self.plan, self.problem, self.calls = plan, problem, 0
        self.workspace_size = plan.runner.workspace_size

    def run(self, handle: Handle, addresses: Sequence[int], workspace: int) -> None:
        self.plan.runner.run(handle, addresses, workspace)
        self.calls += 1
        if self.calls == FREQUENT_CALLS:
            give_own_plan(self.problem)
            for key in [key for key, plan in handle._plans.items() if plan.problem == self.problem]:
                del handle._plans[key]


forget = _lengths_of.cache_clear

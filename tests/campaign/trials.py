"""Runs one problem by each of its ways."""

import importlib
import logging
import math
import re
import time
import traceback
from contextlib import contextmanager

import cydnn
from campaign.comparison import Arena, Mismatch
from campaign.families import FAMILIES
from campaign.problems import Problem
from campaign.reports import Outcome

# How many ways a problem takes from a list that was not timed. To compile one takes up to a second.
MOST_PRECOMPILED, MOST_COMPILED = 48, 1
SEARCH_SECONDS = 5
ROUGH = re.compile("winograd|fft|nondeterministic|reduced_precision", re.IGNORECASE)


def draw(task):
    problem = Problem(*task)
    importlib.import_module(FAMILIES[task.family].module).draw(problem)
    return problem


class Trial:
    """`announce` hears the outcome so far before each way, in case the process does not outlive it.

    No way but the first begins after `deadline`, a time of `time.monotonic`. Without one, a search
    has no time budget either.
    """

    def __init__(self, task, handle, deadline=math.inf, announce=lambda outcome: None):
        self.handle, self.deadline, self.announce = handle, deadline, announce
        self.family, self.outcome = FAMILIES[task.family], Outcome(task)

    def run(self, problem=None):
        began, earlier = time.monotonic(), {id(row): row for _, row in self.handle.plans}
        with _wrong_engines(self.outcome.wrong_engines), self.attempt("drawing the problem"):
            self.problem = problem or draw(self.outcome.task)
            self.outcome.problem = str(self.problem)
            self.arena = Arena(self.problem, self.handle.device)
            self.run_ways()
        for planned, row in self.handle.plans:
            if id(row) not in earlier:
                direction = getattr(planned, "direction", "fused")
                self.outcome.own_ways += [(way, direction) for way in _own_parts(row.choice)]
        cydnn.forget_searches()
        self.outcome.seconds = time.monotonic() - began
        return self.outcome

    def run_ways(self):
        problem, rows = self.problem, []
        if problem.chance(self.family.searched):
            with self.attempt("a search"):
                rows = self.searched_rows()
        else:
            self.compare(None, "the default", problem.rough_default)
            if self.outcome.cases and problem.chance(self.family.listed):
                with self.attempt("a list of ways"):
                    rows = self.listed_rows()
        for row in rows:
            if self.outcome.device_lost or (self.outcome.cases and time.monotonic() > self.deadline):
                break
            name = f"{row.choice} [{', '.join(row.notes)}]"
            self.compare(row.choice, name, bool(ROUGH.search(name)))

    def searched_rows(self):
        left = max(self.deadline - time.monotonic(), 0.1)
        budget = None if left == math.inf else min(left, SEARCH_SECONDS)
        rows = self.problem.search(self.handle, time_budget=budget)
        self.outcome.searched = True
        self.outcome.refusals += [_reason(row.refusal) for row in rows if not row.ok]
        return [row for row in rows if row.ok]

    def listed_rows(self):
        """A search with no time runs the first way, which is the default, and only lists the rest."""
        if self.outcome.device_lost or time.monotonic() > self.deadline:
            return []
        found = self.problem.search(self.handle, time_budget=0)
        rows = list({row.choice: row for row in found if not row.ok}.values())
        self.problem.rng.shuffle(rows)
        compiled = [row for row in rows if "runtime_compilation" in row.notes]
        precompiled = [row for row in rows if row not in compiled]
        return precompiled[:MOST_PRECOMPILED] + compiled[:MOST_COMPILED]

    def compare(self, way, name, rough):
        with self.attempt(name):
            self.arena.reset()
            returned = self.problem.run(self.handle, way)
            self.outcome.cases += 1
            error = self.arena.judge(returned, rough)
            self.outcome.largest_error = max(self.outcome.largest_error, error)

    @contextmanager
    def attempt(self, way):
        """Record how the block ends: in a refusal, a failure, or the loss of the device."""
        outcome = self.outcome
        outcome.way = way
        self.announce(outcome)
        try:
            yield
        except Mismatch as error:
            outcome.failures.append((way, str(error)))
        except Exception as error:
            # A fault of the GPU can come as any of cydnn's errors, and it stays.
            if fault := self.device_fault():
                outcome.device_lost = True
                outcome.failures.append((way, f"the device faulted: {fault}\n{error}"))
            elif isinstance(error, cydnn.Error) and not isinstance(error, cydnn.CudaError):
                outcome.refusals.append(f"{type(error).__name__}: {_reason(str(error))}")
            else:
                outcome.failures.append((way, f"{error!r}\n{traceback.format_exc()}"))

    def device_fault(self):
        try:
            self.handle.synchronize()
        except cydnn.Error as error:
            return str(error)
        return None


def _own_parts(choice):
    """The names of cydnn's rewrites and kernels in a choice."""
    match choice:
        case cydnn.Rewritten(rewrite, inner):
            return [rewrite, *_own_parts(inner)]
        case cydnn.Unfused(inner) | cydnn.Repacked(_, inner):
            return _own_parts(inner)
        case cydnn.OwnKernel(kernel):
            return [f"{kernel} kernel"]
        case cydnn.Cublas():
            return ["cuBLAS"]
    return []


def _reason(message):
    """A message's last cause without its numbers, so that like refusals count together."""
    cause = message.strip().rpartition("\n")[2].rpartition(": ")[2]
    return re.sub(r"\d+", "#", cause).strip()[:120]


class _Collector(logging.Handler):
    def __init__(self, messages):
        super().__init__(logging.WARNING)
        self.messages = messages

    def emit(self, record):
        if "gave a wrong result" in record.getMessage():
            self.messages.append(record.getMessage())


@contextmanager
def _wrong_engines(messages):
    """Collect what cydnn logs of the engines that fail its own check."""
    logger, collector = logging.getLogger("cydnn"), _Collector(messages)
    logger.addHandler(collector)
    try:
        yield
    finally:
        logger.removeHandler(collector)

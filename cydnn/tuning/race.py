"""Times every way to run a problem, and ranks them."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from cydnn._calls.failures import not_supported
from cydnn.runtime import memory
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, Error
from cydnn.runtime.streams import Stream
from cydnn.tuning import decisions, planner, trust, winners
from cydnn.tuning.candidates import Candidate, best_first
from cydnn.tuning.results import SearchResults
from cydnn.tuning.saved import Options
from cydnn.tuning.scratch import Scratch
from cydnn.tuning.timing import Stopwatch, Work, spread
from cydnn.tuning.ways import REFUSALS, Runner, Terms, Way, without_frames

if TYPE_CHECKING:
    from cydnn import Handle, Problem

# Every way is timed in replays of HEAT seconds. The FINALISTS best, if within CLOSE of the first,
# are timed again in longer replays, taking turns so that a change of clock speed hits all alike.
HEAT, HEAT_RUNS = 100e-6, 3
FINAL, FINAL_RUNS = 500e-6, 9
FINALISTS, CLOSE = 6, 1.15
# A way that takes longer than SLOW, and HOPELESS times the best so far, is timed once.
SLOW, HOPELESS = 500e-6, 3
# A way that takes longer than LOST, and ten times cuDNN's best, is not tried with other knobs.
LOST = 5e-3
# After a workspace of more than this, the pool's memory goes back to the driver.
LARGE_WORKSPACE = 1 << 30


def results_of(
    handle: Handle, problem: Problem, options: Options, time_budget: float | None, refresh: bool
) -> SearchResults:
    """A saved search, or a new one."""
    terms = Terms(deterministic=options.deterministic, workspace_limit=options.workspace_limit)
    began = time.perf_counter()
    rows = [] if refresh else list(winners.saved(handle, problem, options))
    if rows and _still_builds(handle, problem, rows[0], terms):
        winners.record(handle, problem, rows)
        return SearchResults(handle, problem, rows, time.perf_counter() - began, saved=True)
    deadline = math.inf if time_budget is None else began + time_budget
    with handle._on_private_stream() as (stream, home):
        home.synchronize()  # work under way would be timed with ours
        race = _Race(handle, problem, terms, stream, deadline, options)
        rows, most_workspace = race.run(), race.scratch.most_workspace
        del race
    if most_workspace > LARGE_WORKSPACE:
        memory.release_memory(handle.device)
    results = SearchResults(handle, problem, rows, time.perf_counter() - began)
    decisions.searched(problem, results)
    winners.record(handle, problem, results, options if time.perf_counter() < deadline else None)
    return results


def rerun(handle: Handle, problem: Problem, ways: list[Way], options: Options) -> list[Candidate]:
    """Just these ways, timed as a search would. Nothing is saved, and none becomes the kept winner."""
    terms = planner.terms_for(handle, options.deterministic, options.workspace_limit)
    with handle._on_private_stream() as (stream, home):
        home.synchronize()
        race = _Race(handle, problem, terms, stream, math.inf, options)
        for way in ways:
            race.enter(way._replace(family=None))
        return (race.final() if race.timed else []) + race.refused


def _still_builds(handle: Handle, problem: Problem, winner: Candidate, terms: Terms) -> bool:
    try:
        planner.first_that_runs(handle, problem, winner.choice, terms, lambda runner: None)
    except (*REFUSALS, ArgumentError, ArgumentTypeError):
        return False
    return True


class _Race:
    def __init__(
        self,
        handle: Handle,
        problem: Problem,
        terms: Terms,
        stream: Stream,
        deadline: float,
        options: Options,
    ) -> None:
        self.handle, self.problem, self.terms, self.deadline = handle, problem, terms, deadline
        self.scratch, self.watch = (
            Scratch(problem, stream, options.check),
            Stopwatch(stream, options.cold),
        )
        self.timed: list[tuple[Candidate, Runner]] = []
        self.refused: list[Candidate] = []
        self.lost: set[Hashable] = set()
        self.errors: list[tuple[Way, Error]] = []

    def run(self) -> list[Candidate]:
        for ways in (self.problem._ways, self.problem._last_resorts):
            for way in () if self.timed else ways(self.handle, self.terms):
                self.enter(way)
        if not self.timed:
            raise planner.nothing_runs(self.problem, self.errors)
        rows = self.final()
        if self.handle.device == "cpu":  # the host is the device, so two times would differ by noise
            rows = [replace(row, host_time=row.gpu_time) for row in rows]
        return best_first(rows) + self.refused

    def enter(self, way: Way) -> None:
        if self.timed and time.perf_counter() > self.deadline:
            self.refused.append(Candidate._refused(way, "the time budget was spent"))
            return
        if way.family is not None and way.family in self.lost:
            self.refused.append(Candidate._refused(way, "with other settings it was far too slow"))
            return
        row = None
        try:
            runner = trust.runner_of(self.handle, self.problem, way, self.terms)
            self.scratch.reserve(runner.workspace_size)
            row = self.heat(Candidate._of(way, runner), self.work(runner))
            if row.error is not None and row.error > self.problem.tolerance:
                raise not_supported(f"its result is wrong, by more than {self.problem.tolerance}")
        except REFUSALS as error:
            self.errors.append((way, without_frames(error)))
            refused = Candidate._refused(way, error)
            self.refused.append(replace(row, refusal=refused.refusal) if row else refused)
        else:
            self.timed.append((replace(row, heuristic_rank=len(self.timed)), runner))
            cudnns = (each.score for each, _ in self.timed if not each.choice._is_ours())
            if row.score > max(LOST, 10 * min(cudnns, default=math.inf)):
                self.lost.add(way.family)

    def work(self, runner: Runner) -> Work:
        return partial(runner.run, self.handle, self.scratch.addresses, self.scratch.workspace.ptr)

    def heat(self, row: Candidate, work: Work) -> Candidate:
        watch, checked = self.watch, bool(self.scratch.samples)
        if checked:
            self.scratch.poison()
        work()  # the first run loads the kernels
        error = self.scratch.error() if checked else None
        replay = watch.record(work)
        times, host_time = [replay.seconds(lead_in=False)], replay.host_time
        best = min((other.score for other, _ in self.timed), default=math.inf)
        if host_time is None or times[0] < max(SLOW, HOPELESS * best):
            host_time = watch.host_time(work, 5 if times[0] < SLOW else 1)
            batch = watch.batch_for(times[0], HEAT)
            replay = replay if batch == 1 else watch.record(work, batch)
            times = [replay.seconds(lead_in=times[0] < SLOW) for _ in range(HEAT_RUNS)]
        return _with_times(replace(row, host_time=host_time, error=error), times)

    def final(self) -> list[Candidate]:
        self.timed.sort(key=lambda entry: entry[0].score)
        rows = [row for row, _ in self.timed]
        finalists = [e for e in self.timed[:FINALISTS] if e[0].score <= CLOSE * rows[0].score + 1e-6]
        if time.perf_counter() > self.deadline or rows[0].score > 100 * SLOW:
            return rows
        self.scratch.reserve(max(runner.workspace_size for _, runner in finalists))
        replays = [
            self.watch.record(self.work(runner), self.watch.batch_for(row.gpu_time or 0, FINAL))
            for row, runner in finalists
        ]
        turns = [[replay.seconds() for replay in replays] for _ in range(FINAL_RUNS)]
        for index, times in enumerate(zip(*turns, strict=True)):
            rows[index] = _with_times(rows[index], list(times))
        return rows


def _with_times(row: Candidate, times: list[float]) -> Candidate:
    return replace(row, gpu_time=statistics.median(times), spread=spread(times))

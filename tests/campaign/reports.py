"""What was found: of one problem, and of a whole campaign."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

SHOWN = 30  # the most failures that the summary prints


class Task(NamedTuple):
    """All that is needed to make one problem again."""

    family: str
    seed: int
    index: int
    nonfinite: bool = False

    def command(self, device):
        words = f"python -m campaign --device {device} --only {self.family}:{self.seed}:{self.index}"
        return f"{words} --nonfinite" if self.nonfinite else words


@dataclass
class Outcome:
    """Of one problem. `failures` are pairs of a way and what went wrong."""

    task: Task
    problem: str = ""
    way: str = "drawing the problem"  # the last that was begun
    cases: int = 0
    searched: bool = False
    largest_error: float = 0
    seconds: float = 0
    refusals: list = field(default_factory=list)
    failures: list = field(default_factory=list)
    wrong_engines: list = field(default_factory=list)
    own_ways: list = field(default_factory=list)  # pairs of a way of ours and the pass that it ran
    device_lost: bool = False


@dataclass
class Totals:
    """Of one family. `largest_error` is among the cases that passed, where 1 is the tolerance."""

    drawn: int = 0
    problems: int = 0  # distinct, and with a case
    searches: int = 0
    cases: int = 0
    failures: int = 0
    seconds: float = 0
    largest_error: float = 0
    refusals: Counter = field(default_factory=Counter)


class Report:
    def __init__(self, device):
        self.device, self.seconds, self.cut_short = device, 0.0, 0
        self.families, self.failures, self.seen = defaultdict(Totals), [], set()
        self.wrong_engines, self.own_ways = defaultdict(list), defaultdict(Counter)

    @property
    def cases(self):
        return sum(totals.cases for totals in self.families.values())

    def add(self, outcome):
        family, command = outcome.task.family, outcome.task.command(self.device)
        totals = self.families[family]
        totals.drawn += 1
        if outcome.cases and outcome.problem not in self.seen:
            self.seen.add(outcome.problem)
            totals.problems += 1
        totals.searches += outcome.searched
        totals.cases += outcome.cases
        totals.failures += len(outcome.failures)
        totals.seconds += outcome.seconds
        totals.largest_error = max(totals.largest_error, outcome.largest_error)
        totals.refusals.update(outcome.refusals)
        for way, direction in outcome.own_ways:
            self.own_ways[way][direction] += 1
        for way, fault in outcome.failures:
            self.failures.append(
                {"command": command, "problem": outcome.problem, "way": way, "fault": fault}
            )
        for message in outcome.wrong_engines:
            engine = re.search(r"engine \d+", message)
            group = f"{family}, {engine[0] if engine else 'no engine named'}"
            self.wrong_engines[group].append({"command": command, "message": message})

    def as_json(self):
        return {
            "device": self.device,
            "seconds": self.seconds,
            "cases": self.cases,
            "cut_short": self.cut_short,
            "families": {name: vars(totals) for name, totals in self.families.items()},
            "failures": self.failures,
            "own_ways": self.own_ways,
            "wrong_engines": self.wrong_engines,
        }

    def __str__(self):
        parts = self._table(), self._own_ways(), self._refusals(), self._failures(), self._engines()
        return "\n".join(chain(*parts))

    def _table(self):
        row = "{:12}{:>9}{:>9}{:>8}{:>9}{:>9}{:>9}{:>15}".format
        yield row(
            "family",
            "problems",
            "searches",
            "cases",
            "refusals",
            "failures",
            "seconds",
            "largest error",
        )
        for name, t in self.families.items():
            counts = t.problems, t.searches, t.cases, t.refusals.total(), t.failures
            yield row(name, *counts, f"{t.seconds:.0f}", f"{t.largest_error:.2f}")
        yield (
            f"{self.cases} cases of {len(self.seen)} problems on device {self.device} in "
            f"{self.seconds:.0f} s, with {len(self.failures)} failures. "
            f"{self.cut_short} problems were stopped at the end."
        )

    def _own_ways(self):
        for way, counts in sorted(self.own_ways.items()):
            passes = ", ".join(f"{count} {direction}" for direction, count in sorted(counts.items()))
            yield f"plans by {way}: {passes}"

    def _refusals(self):
        for name, totals in self.families.items():
            for reason, count in totals.refusals.most_common(3):
                yield f"refused in {name}, {count} times: {reason}"

    def _failures(self):
        by_problem = defaultdict(list)
        for failure in self.failures:
            by_problem[failure["command"]].append(failure)
        for command, (first, *others) in list(by_problem.items())[:SHOWN]:
            more = f" (and {len(others)} more ways)" if others else ""
            yield f"FAILED {command}\n  {first['problem']:.400}"
            yield f"  by {first['way']:.80}{more}: {first['fault'].splitlines()[0]:.200}"
        if len(by_problem) > SHOWN:
            yield f"{len(by_problem) - SHOWN} more problems failed; --json keeps them all."

    def _engines(self):
        for group, found in sorted(self.wrong_engines.items()):
            yield f"cydnn found wrong: {group}, {len(found)} times, as in {found[0]['command']}"
            yield f"  {found[0]['message']:.250}"

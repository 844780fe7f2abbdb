"""What a program would gain if it ran the winners wherever they are faster than its own choices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from cydnn.cli.reports.sweeps import Sweep
from cydnn.cli.results import OWN, Contest, Result, Total
from cydnn.cli.text import counted
from cydnn.tuning.candidates import duration, microseconds
from cydnn.tuning.tables import Row

# The leaders are the fewest problems that hold MOST of the gain, and no more than FEW.
MOST, FEW = 0.8, 5
HEADINGS = "calls", "own µs", "winner µs", "gain µs", "share"


def among(results: Sequence[Result], sweep: Sweep | None = None) -> Gains | None:
    """The gains of problems that were run, if any of them has the program's own choice.

    Each variant of a sweep has all the program's calls, so only the one most like the program counts.
    """
    if not any(result.used for result in results):
        return None
    if sweep is None:
        return Gains(results)
    variant = max(sweep.totals, key=lambda name: sweep.totals[name].contest(OWN).calls)
    return Gains(sweep.results[variant], variant)


def worth_changing(result: Result) -> Contest:
    """The calls in which the winner takes less GPU time than the program's choice."""
    return Contest.total(contest for _, contest in result.own_contests() if contest.gain > 0)


class Gains:
    """They are in GPU time, which is what a profiler shows of the program's kernels.

    `contest` is of all calls whose choice was timed. `seconds` is the gain in those worth changing.
    """

    def __init__(self, results: Sequence[Result], variant: str = "") -> None:
        self.results, self._variant = results, variant
        self.contest = Total(results).contest(OWN)
        self.seconds = sum(map(_gain, results))
        self.leaders: list[Result] = []
        for result in sorted(filter(_gain, results), key=_gain, reverse=True)[:FEW]:
            if self._share(*self.leaders) < MOST:
                self.leaders.append(result)

    def _share(self, *results: Result) -> float:
        return sum(map(_gain, results)) / self.seconds

    @property
    def leaders_title(self) -> str:
        """What to say over the table of `leaders`."""
        problems = counted(len(self.results), "problem")
        return f"{self._share(*self.leaders):.0%} of the gain is in {len(self.leaders)} of {problems}"

    def cells(self, result: Result) -> list[str]:
        """A problem's figures under `HEADINGS`, for all its calls that are worth changing."""
        contest = worth_changing(result)
        times = map(microseconds, (contest.rival, contest.winner, contest.gain))
        return [f"{contest.calls:,}", *times, f"{self._share(result):.0%}"]

    def sentences(self) -> list[str]:
        """The answer, and then what it leaves out."""
        variant = f"The gain is that of the variant {self._variant}." if self._variant else ""
        parts = self._answer(), variant, self._host_time(), self._kept(), self._untimed()
        return [part for part in parts if part]

    def _answer(self) -> str:
        own = self.contest
        if not own.slowdown:
            return "None of the program's own choices could be timed, so its gain is not known."
        saving = "no GPU time"
        if self.seconds:
            saving = f"{duration(self.seconds)} of GPU time, or {self.seconds / own.rival:.1%}"
        return (
            f"The winners would save {saving}. In {counted(own.calls, 'call')}, the program's own "
            f"choices take {duration(own.rival)}, and the winners {duration(own.winner)}."
        )

    def _host_time(self) -> str:
        ranking = Contest.total(each for result in self.results for each in _with_host_time(result))
        own, winners = duration(ranking.rival), duration(ranking.winner)
        if (own, winners) == (duration(self.contest.rival), duration(self.contest.winner)):
            return ""
        return (
            f"With the host time of legacy calls, where it is the longer, they take {own} and "
            f"{winners}. That counts only if the GPU waits for the host."
        )

    def _kept(self) -> str:
        contests = [pair for result in self.results for pair in result.own_contests()]
        faster = [(row, contest) for row, contest in contests if contest.gain < 0]
        if not faster:
            return ""
        kept = Contest.total(contest for _, contest in faster)
        causes = " or ".join(dict.fromkeys(_why_it_lost(row) for row, _ in faster))
        return (
            f"In {counted(kept.calls, 'call')} the winners take {duration(-kept.gain)} more GPU time, "
            f"and won by {causes}. The gain assumes that the program keeps its own choice there."
        )

    def _untimed(self) -> str:
        missing = [result.count - result.contest(OWN).calls for result in self.results]
        untimed = [calls for calls in missing if calls > 0]
        if not untimed:
            return ""
        text = (
            f"Counted apart: {counted(sum(untimed), 'call')} of {counted(len(untimed), 'problem')}, "
            "where the program's choice is unknown or could not be timed."
        )
        reasons: Counter[str] = Counter()
        for result in self.results:
            for row, calls in result.own:
                if row.refusal and not row.seconds:
                    reasons[row.refusal] += calls
        for reason, calls in reasons.most_common(1):
            text += f" The cause in {counted(calls, 'call')}: {reason.removesuffix('.')}."
        return text


def _gain(result: Result) -> float:
    return worth_changing(result).gain


def _why_it_lost(row: Row) -> str:
    """What put a winner before a choice that takes less GPU time."""
    if not row.ok:
        return "the search's options"
    return "host time" if row._is_host_bound else "a tie"


def _with_host_time(result: Result) -> Iterator[Contest]:
    for row, contest in result.own_contests():
        calls, seconds = contest.calls, row.score if row.ok else row.seconds
        yield Contest(calls, calls * seconds, calls * result.timed[0].score)

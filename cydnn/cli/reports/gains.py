"""What a program would gain if it ran the winners in place of its own choices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from cydnn.cli.results import OWN, Contest, Result, Total
from cydnn.cli.text import counted
from cydnn.tuning.candidates import duration, microseconds

# The leaders are the fewest problems that hold MOST of the gain, and no more than FEW.
MOST, FEW = 0.8, 5
HEADINGS = "calls", "own µs", "winner µs", "gain µs", "share"


def among(results: Sequence[Result]) -> Gains | None:
    """The gains of problems that were run, if any of them has the program's own choice."""
    return Gains(results) if any(result.used for result in results) else None


def signed(seconds: float) -> str:
    """A gain with its unit. A loss is negative."""
    return duration(seconds) if seconds >= 0 else f"-{duration(-seconds)}"


class Gains:
    """They are in GPU time, which is what a profiler shows of the program's kernels."""

    def __init__(self, results: Sequence[Result]) -> None:
        self.results = results
        self.contest = Total(results).contest(OWN)
        gainers = sorted((result for result in results if _gain(result) > 0), key=_gain, reverse=True)
        self._all_gains = sum(map(_gain, gainers))
        self.leaders: list[Result] = []
        for result in gainers[:FEW]:
            if self._share(*self.leaders) < MOST:
                self.leaders.append(result)

    def _share(self, *results: Result) -> float:
        """Of the gains alone: what other problems lose would make the shares pass the whole."""
        return sum(map(_gain, results)) / self._all_gains

    @property
    def leaders_title(self) -> str:
        """What to say over the table of `leaders`."""
        problems = counted(len(self.results), "problem")
        return f"{self._share(*self.leaders):.0%} of the gain is in {len(self.leaders)} of {problems}"

    def cells(self, result: Result) -> list[str]:
        """A problem's figures under `HEADINGS`. The times are those of all its calls."""
        contest = result.contest(OWN)
        times = map(microseconds, (contest.rival, contest.winner, contest.gain))
        return [f"{contest.calls:,}", *times, f"{self._share(result):.0%}"]

    def sentences(self) -> Iterator[str]:
        """The answer, and then what it leaves out."""
        own = self.contest
        if own.slowdown:
            outcome = "save" if own.gain >= 0 else "lose"
            yield (
                f"The winners would {outcome} {duration(abs(own.gain))} of GPU time, or "
                f"{abs(own.gain) / own.rival:.1%}. In {counted(own.calls, 'call')}, the program's own "
                f"choices take {duration(own.rival)}, and the winners {duration(own.winner)}."
            )
        else:
            yield "None of the program's own choices could be timed, so its gain is not known."
        ranking = Contest.total(each for result in self.results for each in _with_host_time(result))
        times = [(duration(each.rival), duration(each.winner)) for each in (own, ranking)]
        if times[0] != times[1]:
            yield (
                f"With the host time of legacy calls, where it is the longer, they take {times[1][0]} "
                f"and {times[1][1]}. That counts only if the GPU waits for the host."
            )
        untimed = [calls for x in self.results if (calls := x.count - x.contest(OWN).calls) > 0]
        if untimed:
            yield (
                f"Counted apart: {counted(sum(untimed), 'call')} of "
                f"{counted(len(untimed), 'problem')}, where the program's choice is unknown or could "
                "not be timed."
            )


def _gain(result: Result) -> float:
    return result.contest(OWN).gain


def _with_host_time(result: Result) -> Iterator[Contest]:
    for row, calls in result.own:
        if row.seconds and result.winner and result.winner.seconds:
            seconds = row.score if row.ok else row.seconds
            yield Contest(calls, calls * seconds, calls * result.winner.score)

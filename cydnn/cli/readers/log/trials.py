"""The calls that do no work of the program's: a search's trials, and a new plan's warm-up."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from cydnn.cli.readers.log.calls import Call

FINDS = [
    f"cudnnFindConvolution{direction}Algorithm{end}".encode()
    for direction in ("Forward", "BackwardData", "BackwardFilter")
    for end in ("", "Ex")
]
_MAX_THREADS = 1024

AUTOTUNING = "left out a trial of the framework's autotuning"
# PyTorch runs each candidate twice. XLA does too, and its older versions did up to 11 times.
_FEWEST_RUNS, _MOST_RUNS = 2, 12
_FEWEST_CANDIDATES, _MOST_CANDIDATES = 3, 1024

WARM_UP = "left out a plan's warm-up, which has no arrays"
_FIRST_PAGE = re.compile(rb"Uid=\d+: location=dev; addr=0x[1-9a-f][0-9a-f]{1,2};")


def is_warm_up(record: bytes) -> bool:
    """NVIDIA's frontend loads a plan's kernels by executing it on made-up addresses, in a capture."""
    return bool(_FIRST_PAGE.search(record, max(record.rfind(b" variantPack: "), 0)))


class Searches:
    """Tells the trials of cudnnFind*, some of which are logged just like the program's own calls.

    They come on the thread and the handle of the search, in pairs: one on a stream that it makes
    for them, and one on the handle's own.
    """

    def __init__(self) -> None:
        self._last: dict[bytes, tuple[bytes, bytes, bytes]] = {}

    def begin(self, thread: bytes, handle: bytes, stream: bytes) -> None:
        if len(self._last) > _MAX_THREADS:
            del self._last[next(iter(self._last))]
        self._last[thread] = handle, stream, stream

    def end(self, thread: bytes) -> None:
        self._last.pop(thread, None)

    def is_trial(self, thread: bytes, handle: bytes, stream: bytes) -> bool:
        searching, own, latest = self._last.get(thread, (None, b"", b""))
        if handle == searching and not stream == latest == own:
            self._last[thread] = handle, own, stream
            return True
        self.end(thread)
        return False


@dataclass
class Tally:
    """A call or a warning, the line where it first came, and how often it did."""

    line: int
    result: Call | str
    times: int = 1


@dataclass
class _Streak:
    """Calls in a row that have one problem and one choice."""

    line: int
    call: Call
    times: int = 0


class Autotuning:
    """Tells the trials of a framework that times its candidates by running them.

    Nothing marks them. But a program keeps to one choice for a problem, while a search runs the
    problem with one choice after another, a few times each, and nothing else in between.
    """

    def __init__(self) -> None:
        self._streaks: dict[bytes, list[_Streak]] = {}  # by thread, all of one problem

    def take(self, thread: bytes, line: int, call: Call) -> Iterator[Tally]:
        """Note a call, and give the earlier ones that it settles."""
        streaks = self._streaks.get(thread)
        if streaks and (streaks[0].call.subject != call.subject or len(streaks) > _MOST_CANDIDATES):
            yield from _settled(self._streaks.pop(thread))
        elif len(self._streaks) > _MAX_THREADS:
            yield from self.rest()
        streaks = self._streaks.setdefault(thread, [])
        if not streaks or not _are_alike(streaks[-1].call, call):
            streaks.append(_Streak(line, call))
        streaks[-1].times += 1
        if streaks[-1].times > _MOST_RUNS:
            yield from _settled(self._streaks.pop(thread))

    def rest(self) -> Iterator[Tally]:
        """Give all the calls that are still held."""
        for streaks in self._streaks.values():
            yield from _settled(streaks)
        self._streaks = {}


def _are_alike(first: Call, second: Call) -> bool:
    """Calls of one problem may differ in what no problem holds, such as their alignment."""
    return first is second or (first.chosen, first.fields) == (second.chosen, second.fields)


def _settled(streaks: list[_Streak]) -> Iterator[Tally]:
    """The streaks as calls; or if they are a search, as its trials and the winner's calls after it."""
    tried = {streak.call.chosen for streak in streaks if streak.times >= _FEWEST_RUNS}
    if len(tried) < _FEWEST_CANDIDATES:
        yield from (Tally(streak.line, streak.call, streak.times) for streak in streaks)
        return
    *earlier, last = streaks
    calls = last.times
    if all(streak.call.chosen != last.call.chosen for streak in earlier):  # it begins with its trials
        calls = max(calls - max(streak.times for streak in earlier), 0)
    yield Tally(streaks[0].line, AUTOTUNING, sum(streak.times for streak in streaks) - calls)
    if calls:
        yield Tally(last.line, last.call, calls)

"""Finds the loops in a sequence."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

_MAX_NESTING = 8
# A loop's first item may come this many times in its body, not counting those in an inner loop.
_MAX_PERIODS = 256


class Loop(NamedTuple):
    """`times` passes, each of `period` items, from the index `start`. The body is the first's."""

    start: int
    period: int
    times: int
    body: list[int | Loop]


class Folder:
    """Folds a sequence, by the longest repeat that starts at each place."""

    def __init__(self, items: Sequence[Hashable]) -> None:
        numbers: dict[Hashable, int] = {}
        self._items = [numbers.setdefault(item, len(numbers)) for item in items]
        self._next = [0] * len(items)  # where each item comes again
        later: dict[int, int] = {}
        for index in reversed(range(len(items))):
            self._next[index] = later.get(self._items[index], len(items))
            later[self._items[index]] = index

    def _passes(self, start: int, period: int, stop: int) -> int:
        items, end = self._items, start + period
        # Most periods fail at once, and a long one is costly to copy.
        if any(items[end - back] != items[end + period - back] for back in (1, period // 2 + 1)):
            return 1
        body = items[start:end]
        while end + period <= stop and items[end : end + period] == body:
            end += period
        return (end - start) // period

    def _best(self, start: int, stop: int) -> tuple[int, int]:
        """The period and the passes that cover the most."""
        period, times, tried = 1, 1, 0
        again = self._next[start]
        while 2 * (again - start) <= stop - start and tried < _MAX_PERIODS:
            other = again - start
            if other + period > period * times:  # a shorter one only repeats the best's own passes
                tried += 1
                passes = self._passes(start, other, stop)
                if passes > 1 and other * passes > period * times:
                    period, times = other, passes
            again = self._next[again]
        return period, times

    def folded(self, start: int = 0, stop: int | None = None, depth: int = 0) -> Iterator[int | Loop]:
        """The items' indices, and loops over them."""
        stop = len(self._items) if stop is None else stop
        while start < stop:
            period, times = self._best(start, stop) if depth < _MAX_NESTING else (1, 1)
            if times == 1:
                yield start
            else:
                yield Loop(start, period, times, list(self.folded(start, start + period, depth + 1)))
            start += period * times


def length(nodes: Sequence[int | Loop]) -> int:
    """How many items are left to write."""
    return sum(length(node.body) if isinstance(node, Loop) else 1 for node in nodes)

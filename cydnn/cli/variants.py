"""The variants that lists in the flags make of a workload, and each one's problems.

Results alone cannot tell them: a model's layer at one size may be another of its layers at the next.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from cydnn.cli import workload
from cydnn.cli.readers.sizes import Sizes
from cydnn.cli.results import MOST_VARIANTS, Layer, Variants
from cydnn.cli.workload import Entry, Request, Sweeps

_SETTINGS = "dtype", "format", "math_type"


class _Variant(NamedTuple):
    name: str
    size: str  # as a model's requests name it
    sweeps: Sweeps  # with one value of each flag, but for the directions


class Recorder:
    """Notes the requests that pass through it, if the flags have a list of alternatives."""

    def __init__(self, sweeps: Sweeps, sizes: Sizes) -> None:
        self._variants = list(_variants(sweeps, sizes))
        self._requests: dict[Hashable, Request] = {}

    def passing(self, requests: Iterable[Request]) -> Iterator[Request]:
        """The same requests."""
        for request in requests:
            if self._variants:
                # A model's layer is known by its place, since its fields change with the size.
                key = request.key, request.size, request.place if request.size else ""
                first = self._requests.get(key, request._replace(times=0))
                self._requests[key] = first._replace(times=first.times + request.times)
            yield request

    def variants(self, entries: Sequence[Entry]) -> Variants | None:
        """In terms of the entries that the requests became. None if no list touched any."""
        indices = {entry.problem: index for index, entry in enumerate(entries)}
        # For each layer of the source, and in each variant, its problems with their counts.
        found: dict[Hashable, list[list[tuple[int, int]]]] = defaultdict(
            lambda: [[] for _ in self._variants]
        )
        for key, request in self._requests.items():
            cells = found[request.place if request.size else key]
            for variant, cell in zip(self._variants, cells, strict=True):
                if request.size in ("", variant.size):
                    problems = workload.problems_of(request, variant.sweeps)
                    cell.extend((indices[problem], request.times) for problem in problems)
        counts: Counter[tuple[int | None, ...]] = Counter()
        for cells in found.values():
            counts.update(_side_by_side(cells))
        if all(len(set(problems)) == 1 for problems in counts):
            return None
        layers = [Layer(times, problems) for problems, times in counts.items()]
        return Variants([variant.name for variant in self._variants], layers)


def _variants(sweeps: Sweeps, sizes: Sizes) -> Iterator[_Variant]:
    lists = {name: sweeps[name] for name in _SETTINGS if len(sweeps.get(name, ())) > 1}
    if not 2 <= sizes.number * math.prod(map(len, lists.values())) <= MOST_VARIANTS:
        return
    for (batch, axes), settings in product(sizes.combinations(), product(*lists.values())):
        single: Sweeps = {name: [value] for name, value in zip(lists, settings, strict=True)}
        if batch is not None:
            single = {**single, "batch": [batch]}
        size = sizes.name_of(batch, axes)
        yield _Variant(" ".join([size, *map(str, settings)]).strip(), size, {**sweeps, **single})


def _side_by_side(cells: list[list[tuple[int, int]]]) -> Counter[tuple[int | None, ...]]:
    """Pairs the variants' calls in their order. Where a variant has fewer, it has None."""
    counts: Counter[tuple[int | None, ...]] = Counter()
    while any(cells):
        times = min(cell[0][1] for cell in cells if cell)
        counts[tuple(cell[0][0] if cell else None for cell in cells)] += times
        for cell in filter(None, cells):
            problem, left = cell.pop(0)
            if left > times:
                cell.insert(0, (problem, left - times))
    return counts

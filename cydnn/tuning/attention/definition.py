"""A problem's right outputs in float64, for one sequence and head at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cydnn.reference import formulas, sdpa
from cydnn.reference.sdpa import Array
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.streams import Stream
from cydnn.tuning.scratch import Sample

if TYPE_CHECKING:
    from cydnn import AttentionProblem

SAMPLED_ROWS = 24
_ROWS_AT_ONCE = 512
_BY_KEY = "k", "v", "dk", "dv"
_FP8_LARGEST = 448


class Span(NamedTuple):
    """Where one sequence's queries or keys are. Of its `room` rows, the first `length` count."""

    start: int
    length: int
    room: int


class Part(NamedTuple):
    """The values that belong at an index of an output."""

    name: str
    place: tuple[Any, ...]
    values: Array


def _sampled(count: int) -> list[range]:
    """Some rows, with the last among them."""
    step = count // SAMPLED_ROWS | 1
    return [range((count - 1) % step, count, step)] if count else []


def _every(count: int) -> list[range]:
    return [range(count)[first : first + _ROWS_AT_ONCE] for first in range(0, count, _ROWS_AT_ONCE)]


class Definition:
    """From the problem's arrays, on the host or on the device. It reads only what it is asked for."""

    def __init__(
        self,
        problem: AttentionProblem,
        arrays: Sequence[Array | DeviceArray],
        stream: Stream | None = None,
    ) -> None:
        self.problem, self.stream = problem, stream
        self.arrays: dict[str, Any] = dict(zip(problem.operands, arrays, strict=False))
        self.members = problem.heads // problem.key_heads
        self.queries = self._spans("query", problem.queries, 0)
        self.keys = self._spans("key", problem.keys, 1)
        self.scales = self.on_host(self.arrays.get("scales", np.ones(4))).astype(np.float64)
        self.largest = 0.0  # of the outputs so far, before their scale

    def on_host(self, array: Array | DeviceArray) -> Array:
        return array.to_host(stream=self.stream) if isinstance(array, DeviceArray) else array

    def _spans(self, side: str, longest: int, position: int) -> list[Span]:
        if self.problem.tokens:
            starts = self.on_host(self.arrays[f"{side}_offsets"]).clip(0, self.problem.tokens[position])
            lengths = np.diff(starts).clip(0, longest).tolist()
            return [Span(int(start), n, n) for start, n in zip(starts, lengths, strict=False)]
        given = self.arrays.get(f"{side}_lengths", np.full(self.problem.batch, longest))
        return [Span(0, n, longest) for n in self.on_host(given).clip(0, longest).tolist()]

    def write(self) -> None:
        """Fill the outputs, which are NumPy arrays."""
        problem, arrays = self.problem, self.arrays
        groups = product(range(problem.batch), range(problem.key_heads))
        for name, index, values in self._parts(list(groups), whole=True):
            arrays[name][index] = values
        if "amax" in arrays:
            arrays["amax"][...] = self.largest

    @property
    def sampled_groups(self) -> list[tuple[int, int]]:
        """The first key head of the first sequence, and the last of the last."""
        return sorted({(0, 0), (self.problem.batch - 1, self.problem.key_heads - 1)})

    def samples(self) -> list[Sample]:
        """Some rows of each output but `amax`."""
        outputs = self.problem._outputs
        parts = self._parts(self.sampled_groups, whole=False)
        return [Sample(index, values, outputs.index(name)) for name, index, values in parts]

    def index(self, name: str, batch: int, head: int, rows: range) -> tuple[Any, ...]:
        """Of some rows of one sequence and head."""
        start = (self.keys if name in _BY_KEY else self.queries)[batch].start
        if self.problem.tokens and name != "statistics":
            return slice(start + rows.start, start + rows.stop, rows.step), head
        return batch, head, slice(rows.start, rows.stop, rows.step)

    def read(self, name: str, batch: int, head: int) -> Array:
        """The rows that count."""
        length = (self.keys if name in _BY_KEY else self.queries)[batch].length
        if self.problem.pages and name in _BY_KEY:
            table = self.on_host(self.arrays["page_table"][batch]).clip(0, self.problem.pages[0] - 1)
            pages: Array = self.on_host(self.arrays[name][:, head])[table]
            return pages.reshape(-1, pages.shape[-1])[:length].astype(np.float64)
        return self.on_host(self.arrays[name][self.index(name, batch, head, range(length))]).astype(
            np.float64
        )

    def kept(self, batch: int, head: int, rows: range, columns: range) -> Array:
        """Whether dropout keeps each probability, as our kernel draws it."""
        counters = np.add.outer(np.array(rows, int) * self.problem.keys, np.array(columns, int))
        sequence = np.array([batch * self.problem.heads + head])
        bits = formulas.philox(self.on_host(self.arrays["seed"]), counters, sequence, np.array(False))
        return formulas.fraction(bits, 24) >= self.problem.dropout

    def _settings(self, batch: int, head: int, rows: range, columns: range) -> tuple[Any, ...]:
        """The scale, bias and dropout of some scores."""
        problem, bias = self.problem, np.zeros((len(rows), len(columns)))
        if problem.causal:
            from_bottom = problem.causal == "bottom_right"
            diagonal = self.keys[batch].length - self.queries[batch].length if from_bottom else 0
            bias = sdpa.band(np.array(rows), np.array(columns), diagonal, problem.window)
        if problem.bias and bias.size:
            given = self.on_host(self.arrays["bias"][self._bias_index(batch, head, rows, columns)])
            bias = bias + (np.where(given, 0, -np.inf) if given.dtype == bool else given.astype(float))
        kept = self.kept(batch, head, rows, columns) / (1 - problem.dropout) if problem.dropout else 1
        return problem.scale * self.scales[0] * self.scales[1], bias, kept

    def _bias_index(self, batch: int, head: int, *ranges: range) -> tuple[Any, ...]:
        batches, heads, *sizes = self.problem.bias or ()
        pairs = zip(ranges, sizes, strict=True)
        slices = (slice(x.start, x.stop, x.step) if size > 1 else slice(1) for x, size in pairs)
        return batch % batches, head % heads, *slices

    def _parts(self, groups: list[tuple[int, int]], whole: bool) -> Iterator[Part]:
        chosen = _every if whole else _sampled
        one_group = self._backward if self.problem.direction == "backward" else self._forward
        for batch, group in groups:
            queries, keys = self.queries[batch], self.keys[batch]
            yield from one_group(batch, group, chosen(queries.length), chosen(keys.length))
            yield from self._padding(batch, group)
        if self.problem.bias and self.problem.bias_gradient:
            batches, heads = self.problem.bias[:2]
            places = product(range(batches), range(heads)) if whole else [(0, 0)]
            for batch, head in places:
                yield from self._bias_gradient(batch, head, chosen)

    def _heads(self, group: int) -> range:
        return range(group * self.members, (group + 1) * self.members)

    def _forward(self, batch: int, group: int, blocks: list[range], _: list[range]) -> Iterator[Part]:
        k, v = self.read("k", batch, group), self.read("v", batch, group) * self.scales[2]
        for head in self._heads(group):
            q = self.read("q", batch, head)
            for rows in blocks:
                settings = self._settings(batch, head, rows, range(len(k)))
                o, statistics = sdpa.forward(q[rows], k, v, *settings)
                if "scales" in self.arrays:
                    self.largest = max(self.largest, np.abs(o).max())
                    o = (o * self.scales[3]).clip(-_FP8_LARGEST, _FP8_LARGEST)
                yield Part("o", self.index("o", batch, head, rows), o)
                if self.problem.statistics:
                    yield Part("statistics", self.index("statistics", batch, head, rows), statistics)

    def _gradients_of(
        self, batch: int, head: int, k: Array, v: Array
    ) -> Callable[[range, range], sdpa.Gradients]:
        """A function that gives the part of the gradients that some rows and columns make."""
        q, o, do, statistics = (self.read(x, batch, head) for x in ("q", "o", "do", "statistics"))

        def gradients(rows: range, columns: range) -> sdpa.Gradients:
            i, j = (slice(x.start, x.stop, x.step) for x in (rows, columns))
            settings = self._settings(batch, head, rows, columns)
            return sdpa.backward(q[i], k[j], v[j], o[i], do[i], statistics[i], *settings)

        return gradients

    def _backward(
        self, batch: int, group: int, blocks: list[range], key_blocks: list[range]
    ) -> Iterator[Part]:
        k, v = self.read("k", batch, group), self.read("v", batch, group)
        heads = {head: self._gradients_of(batch, head, k, v) for head in self._heads(group)}
        for (head, gradients), rows in product(heads.items(), blocks):
            yield Part("dq", self.index("dq", batch, head, rows), gradients(rows, range(len(k))).dq)
        for columns in key_blocks:
            shares = [each(range(self.queries[batch].length), columns) for each in heads.values()]
            for name in "dk", "dv":
                total = np.sum([getattr(share, name) for share in shares], 0)
                yield Part(name, self.index(name, batch, group, columns), total)

    def _padding(self, batch: int, group: int) -> Iterator[Part]:
        """The rows past a length, which are 0, and have no statistic."""
        for name, layout, *_ in (x for x in self.problem._operands if x.written):
            span = (self.keys if name in _BY_KEY else self.queries)[batch]
            rows = range(span.length, self.problem.queries if name == "statistics" else span.room)
            if rows and name not in ("amax", "dbias"):
                is_statistic = name == "statistics"
                shape = (len(rows),) if is_statistic else (len(rows), layout.shape[-1])
                values = np.full(shape, -np.inf if is_statistic else 0.0)
                for head in [group] if name in _BY_KEY else self._heads(group):
                    yield Part(name, self.index(name, batch, head, rows), values)

    def _bias_gradient(
        self, batch: int, head: int, chosen: Callable[[int], list[range]]
    ) -> Iterator[Part]:
        problem = self.problem
        batches, heads, rows_held, columns_held = problem.bias or ()
        blocks = chosen(problem.queries) if rows_held > 1 else [range(problem.queries)]
        totals = [np.zeros((len(rows), problem.keys)) for rows in blocks]
        for each, other in product(
            range(batch, problem.batch, batches), range(head, problem.heads, heads)
        ):
            k, v = (self.read(name, each, other // self.members) for name in "kv")
            gradients = self._gradients_of(each, other, k, v)
            for rows, total in zip(blocks, totals, strict=True):
                inside = range(rows.start, min(rows.stop, self.queries[each].length), rows.step)
                total[: len(inside), : len(k)] += gradients(inside, range(len(k))).dbias
        broadcast = tuple(axis for axis, size in enumerate((rows_held, columns_held)) if size == 1)
        for rows, total in zip(blocks, totals, strict=True):
            index = self._bias_index(batch, head, rows, range(problem.keys))
            yield Part("dbias", index, total.sum(broadcast, keepdims=True))

"""Copies in which an index is a sum of steps: padding, flipping, space-to-depth and im2col."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from cydnn._kernels import packing
from cydnn._kernels.copying import transposition
from cydnn._kernels.launcher import Program
from cydnn.runtime.layouts import Ints, Layout

_WARP = 32
_ENOUGH_THREADS = 1 << 17  # to fill a GPU


class Digit(NamedTuple):
    """A part of an index. Each of its `size` steps moves along some axes of the source."""

    size: int
    moves: Mapping[int, int]


Digits = Sequence[Digit]  # the outermost first


@dataclass(frozen=True)
class Remap:
    """How the elements of a packed `result` are found in a `source`.

    Along each axis, the result's index is a number with `digits`. The source's index is `start` plus
    the digits' moves. Where it leaves the source, or the digits run out, the result holds 0.
    """

    source: Layout
    result: Layout
    digits: Sequence[Digits]
    start: Ints

    @classmethod
    def of(cls, source: Layout, result: Layout, digits: Mapping[int, Digits], start: Ints = ()) -> Self:
        """An axis with no digits is the source's. The source gains axes of size 1 to fit `start`."""
        start = start or (0,) * len(source.shape)
        every = [digits.get(axis, [Digit(size, {axis: 1})]) for axis, size in enumerate(source.shape)]
        more = len(start) - len(source.shape)
        wider = Layout(source.dtype, source.shape + (1,) * more, source.strides + (0,) * more)
        return cls(wider, result, every, start)

    @classmethod
    def window(cls, source: Layout, result: Layout, start: Ints) -> Self:
        """The result is a box of the source from the index `start` on, and may reach outside it."""
        return cls(
            source, result, [[Digit(size, {a: 1})] for a, size in enumerate(result.shape)], start
        )

    def mirrored(self, axes: Sequence[int]) -> Self:
        """The same, but that it walks these axes of the source from their other ends."""

        def mirror(digit: Digit) -> Digit:
            return Digit(digit.size, {a: -n if a in axes else n for a, n in digit.moves.items()})

        start = [self.source.shape[a] - 1 - n if a in axes else n for a, n in enumerate(self.start)]
        return replace(self, digits=[list(map(mirror, each)) for each in self.digits], start=(*start,))

    @property
    def is_needless(self) -> bool:
        """Whether the source's memory is the result already."""
        walk = self._walk
        return not walk.checked and not walk.offset and walk.run()[0] == self.result.size

    def gathering(self) -> Program:
        """The program of (source, result) that fills the result. Both are aligned."""
        return self._transposition(self.source, self.result) or self._walk.program(scatters=False)

    def scattering(self) -> Program:
        """The program of (result, source) that puts each element back. None may stand twice."""
        return self._transposition(self.result, self.source) or self._walk.program(scatters=True)

    def _transposition(self, source: Layout, to: Layout) -> Program | None:
        is_copy = self == Remap.of(self.source, self.result, {}) and source.shape == to.shape
        return transposition(source, to, True) if is_copy else None

    @cached_property
    def _walk(self) -> _Walk:
        return _Walk(self)


class _Walk:
    """A remap in the order of the result's memory, the innermost axis and digit first.

    Digits that run out get an index of their own, so that all zeros come from leaving some bounds.
    """

    def __init__(self, remap: Remap) -> None:
        self.source, self.result = remap.source, remap.result
        self.start, self.bounds = list(remap.start), list(remap.source.shape)
        self.axes: list[tuple[int, list[Digit]]] = []
        for axis in reversed(self.result.order):
            size, given = self.result.shape[axis], remap.digits[axis]
            digits = [digit for digit in reversed(given) if digit.size > 1] or [Digit(1, {})]
            if size > math.prod(digit.size for digit in digits):
                digits[-1] = self._bounded(digits, size)
            if size > 1:
                self.axes.append((size, digits))
        self.offset = self.step(dict(enumerate(remap.start)))
        self.checked = [index for index in range(len(self.bounds)) if self._may_leave(index)]

    def _bounded(self, digits: Digits, size: int) -> Digit:
        *inner, outermost = digits
        self.start.append(0)
        self.bounds.append(outermost.size)
        count = packing.blocks(size, math.prod(digit.size for digit in inner))
        return Digit(count, {**outermost.moves, len(self.bounds) - 1: 1})

    @property
    def digits(self) -> list[Digit]:
        return [digit for _, digits in self.axes for digit in digits]

    def step(self, moves: Mapping[int, int]) -> int:
        """The elements by which these moves go through the source's memory."""
        return sum(moves.get(axis, 0) * stride for axis, stride in enumerate(self.source.strides))

    def _may_leave(self, index: int) -> bool:
        ends = [(digit.size - 1) * digit.moves.get(index, 0) for digit in self.digits]
        lowest = self.start[index] + sum(end for end in ends if end < 0)
        highest = self.start[index] + sum(end for end in ends if end > 0)
        return lowest < 0 or highest >= self.bounds[index]

    def run(self) -> tuple[int, list[int]]:
        """How many neighbours are that in the source too, and cross no bounds; and the other steps."""
        length, digits = 1, self.digits
        while (
            digits and self.step(digits[0].moves) == length and not {*digits[0].moves} & {*self.checked}
        ):
            length *= digits.pop(0).size
        return length, [self.step(digit.moves) for digit in digits]

    def program(self, scatters: bool) -> Program:
        # Rows are of channels if those are innermost, and else whole images.
        channels_last = self.result.order[-1] == 1 and self.result.shape[1] > 1
        width = self.result.shape[1] if channels_last else math.prod(self.result.shape[2:])
        sizes = [size for size, _ in self.axes]
        split = next(n for n in range(len(sizes) + 1) if math.prod(sizes[:n]) == width)
        vector = math.gcd(width, packing.VECTOR_BYTES // self.result.dtype.itemsize)
        length, other_steps = self.run()
        run = math.gcd(vector, length, self.offset, *other_steps)
        vector = run if scatters else vector
        rows, vectors = self.result.size // width, width // vector
        # Gathers of single elements need many registers, and gain from using each column longer.
        turns, rounds = (2, 4) if vector > run else (4, 1)
        if rows * vectors < turns * rounds * _ENOUGH_THREADS:
            turns = rounds = 1
        lanes = _WARP if vectors < _WARP // 2 else 1
        table: list[int] = []
        functions = [
            self._spot_function("column", self.axes[:split], table),
            self._spot_function("row", self.axes[split:], table),
        ]
        bounds = [(self.start[index], self.bounds[index]) for index in self.checked] or [(0, 0)]
        settings = {
            "Element": np.dtype(f"uint{8 * self.result.dtype.itemsize}"),
            **{"V": vector, "RUN": run, "TURNS": turns, "ROUNDS": rounds, "LANES": lanes},
            **{"CHECKED": len(self.checked), "BOUNDS": len(bounds), "DIGITS": len(table) // 4 + 1},
            "SCATTERS": scatters,
        }
        wide = packing.needs_wide_index(*self.source.reach, 2 * self.result.size)
        threads = packing.blocks(rows, lanes * turns * rounds) * lanes * vectors
        return Program(
            packing.source("remapping.cu", np.float32, wide, settings) + "".join(functions),
            packing.struct((rows, self.offset), packing.divider(vectors), *bounds, table, [0] * 4),
            [packing.blocks(threads, packing.THREADS)],
            self._scatter_in_numpy if scatters else self._gather_in_numpy,
        )

    def _spot_function(self, name: str, axes: list[tuple[int, list[Digit]]], table: list[int]) -> str:
        """The CUDA that takes a row's or a column's number apart. Its numbers join the `table`."""

        def entry(size: int, step: int = 0) -> str:
            table.extend((*packing.divider(size), step))
            return f"g.digits[{len(table) // 4 - 1}]"

        lines = ["Spot spot = {};", "Index along;"]
        for place, (size, digits) in enumerate(axes, 1):
            lines.append(
                "along = rest;" if place == len(axes) else f"along = {entry(size)}.size.take(rest);"
            )
            for number, digit in enumerate(digits, 1):
                held = entry(digit.size, self.step(digit.moves))
                count = "along" if number == len(digits) else f"{held}.size.take(along)"
                moves = ", ".join(str(digit.moves.get(index, 0)) for index in self.checked)
                lines.append(f"spot.move({held}, {count}, {{{moves}}});")
        body = "\n    ".join([*lines, "return spot;"])
        return f"\nINLINE Spot {name}_spot(const Geometry& g, Index rest) {{\n    {body}\n}}\n"

    def _places(self) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Which elements of the result's memory are inside the source, and their indices there."""
        rest = np.arange(self.result.size)
        indices = np.add.outer(self.start, np.zeros_like(rest))
        for size, digits in self.axes:
            rest, along = np.divmod(rest, size)
            for digit in digits:
                along, count = np.divmod(along, digit.size)
                for index, move in digit.moves.items():
                    indices[index] += move * count
        inside = ((indices >= 0) & (indices < np.array(self.bounds)[:, None])).all(axis=0)
        return np.asarray(inside), tuple(indices[: len(self.source.shape), inside])

    def _memory(self, address: int) -> np.ndarray:
        return Layout.packed(self.result.dtype, (self.result.size,)).at(address)

    def _gather_in_numpy(self, addresses: Sequence[int], numbers: Sequence[float]) -> None:
        (inside, places), result = self._places(), self._memory(addresses[1])
        result[...] = 0
        result[inside] = self.source.at(addresses[0])[places]

    def _scatter_in_numpy(self, addresses: Sequence[int], numbers: Sequence[float]) -> None:
        inside, places = self._places()
        self.source.at(addresses[1])[places] = self._memory(addresses[0])[inside]

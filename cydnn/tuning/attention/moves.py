"""The small copies around cuDNN's attention, several to a launch. See moves.cu."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from cydnn._calls.runners import WORKSPACE, Place, Steps
from cydnn._kernels import packing
from cydnn._kernels.launcher import KernelRunner, Program
from cydnn.reference.sdpa import LEAST_STATISTIC
from cydnn.runtime.layouts import VECTOR_ALIGNMENT, Ints, Layout

_MOVES = 8  # to a launch
_NO_BLOCK = 1 << 40


class Kind(IntEnum):
    """What the result holds."""

    COPY = 0  # the source, and `value` past its rows and channels
    MASK = 1  # 0 where the source is true, and else the 16 bits in `value`
    STATISTIC = 2  # the source, but so large for a row with no key that its probabilities are 0
    CLAMP = 3  # the source, from 0 to `limit`
    START = 4  # that times `value`, as int64
    LENGTH = 5  # the steps between those, from 0 to `value`
    RAMP = 6  # the index along the first axis times `value`, as int64


class Located(NamedTuple):
    """An array of rank 4, and whether its address is known to suit a vector."""

    place: Place
    layout: Layout
    is_aligned: bool = True

    @property
    def has_vectors(self) -> bool:
        """Whether each row is dense, and starts where a vector may."""
        _, shape, strides = self.layout
        lanes = VECTOR_ALIGNMENT // self.layout.dtype.itemsize
        steps = [step for size, step in zip(shape[:3], strides[:3], strict=True) if size > 1]
        return self.is_aligned and strides[3] == 1 and not any(step % lanes for step in steps)


class Move(NamedTuple):
    """Fills all of `result`. With no source, a copy fills it with `value`."""

    kind: Kind
    result: Located
    source: Located | None = None
    value: int = 0
    limit: int = 0

    def words(self, first_block: int, workspace_slot: int) -> tuple[int, Ints]:
        """Its number of threads, and its `Move`."""
        ends = self.source or self.result, self.result
        batch, heads, rows, channels = self.result.layout.shape
        known_rows, known_channels = self.source.layout.shape[2:] if self.source else (0, 0)
        itemsize = self.result.layout.dtype.itemsize
        lanes = VECTOR_ALIGNMENT // itemsize
        is_plain = self.kind == Kind.COPY and not self.value and all(end.has_vectors for end in ends)
        if not is_plain or channels % lanes or known_channels % lanes:
            lanes = 1
        count = batch * heads * rows * channels // lanes
        words = [first_block, count, self.kind, lanes * itemsize, self.value, self.limit]
        for size in channels // lanes, rows, heads:
            words += packing.divider(size)
        words += known_rows, known_channels // lanes
        for (operand, offset), layout, _ in ends:
            *outer, step = (stride * layout.dtype.itemsize for stride in layout.strides)
            words += workspace_slot if operand == WORKSPACE else operand, offset, *outer, step * lanes
        return count, tuple(words)

    def in_numpy(self, addresses: Sequence[int]) -> None:
        """The workspace is the last of the addresses."""
        source, result = (
            end.layout.at(addresses[end.place.operand] + end.place.offset)
            for end in (self.source or self.result, self.result)
        )
        shared = np.s_[..., : source.shape[2], : source.shape[3]]
        source = source[..., : result.shape[2], : result.shape[3]]
        if self.kind == Kind.COPY:
            result[...] = self.value
            if self.source:
                result[shared] = source
        elif self.kind == Kind.MASK:
            result[...] = -np.inf
            result[shared][source] = 0
        elif self.kind == Kind.STATISTIC:
            result[...] = -LEAST_STATISTIC
            result[shared] = np.where(source < LEAST_STATISTIC, -LEAST_STATISTIC, source)
        elif self.kind == Kind.RAMP:
            result[:, 0, 0, 0] = np.arange(len(result)) * self.value
        else:
            clamped = source.clip(0, self.limit).astype(np.int64)
            if self.kind == Kind.LENGTH:
                clamped = np.diff(clamped, axis=0).clip(0, self.value)
            result[...] = clamped * self.value if self.kind == Kind.START else clamped


def add_moves(steps: Steps, moves: Sequence[Move], operand_count: int, device: int) -> None:
    """Have the moves run next. None may read what another writes."""
    places = [Place(operand, 0) for operand in (*range(operand_count), WORKSPACE)]
    for first in range(0, len(moves), _MOVES):
        program = _program(moves[first : first + _MOVES], operand_count)
        steps.add(KernelRunner(program, device, len(places)), *places)


def _program(moves: Sequence[Move], workspace_slot: int) -> Program:
    blocks, table = 0, []
    for move in moves:
        count, words = move.words(blocks, workspace_slot)
        blocks += packing.blocks(count, packing.THREADS)
        table.append(words)
    table += [(_NO_BLOCK, *table[0][1:])] * (_MOVES - len(moves))
    source = _source(packing.needs_wide_index(blocks * packing.THREADS))
    return Program(source, packing.struct(*table), [blocks], partial(_in_numpy, moves))


@cache
def _source(wide: bool) -> str:
    return packing.source("moves.cu", np.float32, wide, {"V": 1, "MOVES": _MOVES})


def _in_numpy(moves: Sequence[Move], addresses: Sequence[int], numbers: Sequence[float]) -> None:
    for move in moves:
        move.in_numpy(addresses)

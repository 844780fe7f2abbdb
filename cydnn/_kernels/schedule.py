"""How a formula's elements are dealt out to threads. fold.cuh explains the words."""

from __future__ import annotations

import math
from typing import NamedTuple

from cydnn._kernels import packing
from cydnn._kernels.packing import THREADS, Axis, blocks
from cydnn._kernels.trace import Slot, Trace

# A thread keeps at most this many vectors in registers: of one array, and of all.
MOST_HELD, MOST_HELD_IN_ALL = 8, 24
# Rows are split until each multiprocessor has this many blocks, so that the last wave matters little.
BLOCKS_WANTED, MOST_SPLITS = 16, 1024
# Where vectors run across rows, this many threads read neighbouring ones: a whole cache line.
LEAST_ROWS = 8
# A block loads nothing while it reduces, so a multiprocessor must have room for this many.
RESIDENT = 4
# The vectors of a row that each of its threads should have.
SHARE = 4
# What a thread loads before it uses any: in a map, in bytes; in a long row, in vectors.
MAP_BYTES, ROW_VECTORS = 32, 4


class Schedule(NamedTuple):
    """The kernel's constants, its `Geometry`, and how each slot's vectors lie."""

    constants: dict[str, int | bool]
    spacings: list[str]
    wide_index: bool
    geometry: bytes
    row_blocks: int
    splits: int
    scratch_bytes: int


def _power_of_two(least: float) -> int:
    return 1 << max(math.ceil(least) - 1, 0).bit_length()


def _lead(trace: Trace) -> Slot:
    """The array whose order in memory the threads follow."""
    plain = [slot for slot in trace.slots if not (slot.role.position or slot.role.reach)]
    outputs = trace.slots[len(trace.inputs) :]
    choices = [*plain] if trace.reduces else [slot for slot in outputs + plain if slot in plain]
    choices.sort(key=lambda slot: -_elements(slot, trace))
    if trace.reduces and _elements(choices[0], trace) < math.prod(trace.shape):
        choices = [slot for slot in outputs if slot in plain]  # the rows are read from tables
    return (choices or trace.slots)[0]


def _elements(slot: Slot, trace: Trace) -> int:
    return math.prod(size for size, step in zip(trace.shape, slot.strides, strict=True) if step)


def _axes(trace: Trace, lead: Slot) -> tuple[list[Axis], list[Axis], bool]:
    """The kept and the folded axes, innermost first; and whether the very innermost is kept."""
    order = [axis for axis, size in enumerate(trace.shape) if size != 1][::-1]
    order.sort(key=lambda axis: abs(lead.strides[axis]) or math.inf)
    kept, folded = (
        packing.merged(
            Axis(trace.shape[axis], tuple(slot.strides[axis] for slot in trace.slots))
            for axis in order
            if (axis in trace.axes) == folds
        )
        or [Axis(1, (0,) * len(trace.slots))]
        for folds in (False, True)
    )
    return kept, folded, bool(order) and order[0] not in trace.axes


def _vector_length(trace: Trace, lead: Slot, inner: Axis) -> int:
    tables = any(slot.role.reach and slot.varies for slot in trace.slots)
    if tables or inner.strides[trace.slots.index(lead)] != 1 or not inner.size:
        return 1
    return math.gcd(inner.size, 8, packing.VECTOR_BYTES // lead.role.layout.dtype.itemsize)


def _lanes(rows: int, length: int, across: bool, rounds: int, threads_wanted: int) -> int:
    """The threads that share a row."""
    if not across:
        return min(_power_of_two(length / SHARE), THREADS)
    most = THREADS // min(LEAST_ROWS, _power_of_two(rows))
    # Later rounds find a row in registers only if it has enough lanes.
    enough = length / SHARE if rounds > 1 else min(threads_wanted / max(rows, 1), length / SHARE)
    return min(_power_of_two(enough), most)


def _resident(vectors: int) -> int:
    """The blocks that must fit on a multiprocessor, and leave a thread registers for its vectors."""
    return RESIDENT if vectors <= MOST_HELD_IN_ALL // 2 else RESIDENT // 2


def schedule(trace: Trace, rounds: int, aligned: bool, multiprocessors: int) -> Schedule:
    """The schedule of a formula that passes `rounds` times over its elements."""
    lead = _lead(trace)
    kept, folded, across = _axes(trace, lead)
    along = kept if across else folded
    vector = _vector_length(trace, lead, along[0]) if aligned else 1
    steps = along[0].strides
    along[0] = Axis(along[0].size // vector, tuple(step * vector for step in steps))
    spacings = [
        "DENSE"
        if vector == 1 or (step == 1 and all(axis.strides[n] % vector == 0 for axis in kept + folded))
        else "STRIDED" if step else "SAME"
        for n, step in enumerate(steps)
    ]  # fmt: skip
    rows, length = (math.prod(axis.size for axis in axes) for axes in (kept, folded))
    loaded = sum(slot.varies and not slot.role.position for slot in trace.slots[: len(trace.inputs)])
    wanted = BLOCKS_WANTED * multiprocessors

    if trace.reduces:
        lanes = _lanes(rows, length, across, rounds, wanted * THREADS)
        row_blocks, batch = blocks(rows, THREADS // lanes), max(blocks(length, lanes), 1)
        held = batch <= min(MOST_HELD, MOST_HELD_IN_ALL // max(loaded, 1))
        batch = batch if held else ROW_VECTORS if loaded < 3 else 2
        few = row_blocks < (wanted if rounds == 1 else 2 * multiprocessors)
        splits = min(blocks(wanted, row_blocks or 1), length // (2 * lanes * batch), MOST_SPLITS)
        splits = max(splits, 1) if few and not held else 1
        chunk = max(blocks(length, splits * lanes * batch), 1) * lanes * batch
    else:
        # Enough bytes in flight for each thread, unless that leaves multiprocessors idle.
        size = vector * lead.role.layout.dtype.itemsize * max(loaded, 1)
        batch = min(blocks(MAP_BYTES, size), 8) if length > 8 * THREADS * multiprocessors else 1
        lanes, row_blocks, held, chunk = THREADS, 1, True, THREADS * batch
    splits = max(blocks(length, chunk), trace.reduces)
    is_split = trace.reduces and splits > 1

    constants = {
        "V": vector,
        "ARRAYS": len(trace.slots),
        "KEPT_RANK": len(kept),
        "FOLDED_RANK": len(folded),
        "LANES": lanes,
        "BATCH": batch,
        "MAP": not trace.reduces,
        "ACROSS": across,
        "HELD": held,
        "SPLIT": is_split,
        "RESIDENT": _resident(loaded * batch) if rounds > 1 and trace.real == "float32" else 1,
    }
    head = rows, row_blocks, length, chunk, splits, trace.count, *steps
    reaches = [end for slot in trace.slots for end in slot.role.layout.reach]
    parts = blocks(rows * splits * (vector if across else 1) * 8, 16) * 16 * len(trace.reductions)
    return Schedule(
        constants,
        spacings,
        packing.needs_wide_index(rows * vector, splits * chunk * vector, *reaches),
        packing.struct(head, packing.axes(kept), packing.axes(folded)),
        row_blocks,
        splits,
        parts * is_split,
    )

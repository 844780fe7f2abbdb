"""Which knobs to try for a layer. The batch plays no part, so that a new one compiles nothing."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice, product

from cydnn._kernels.packing import VECTOR_BYTES, blocks
from cydnn.tuning.depthwise import costs
from cydnn.tuning.depthwise.gpus import Gpu
from cydnn.tuning.depthwise.layers import CHANNEL, DEPTH, HEIGHT, WIDTH, Layer
from cydnn.tuning.depthwise.tiling import Knobs, Tiling, round_up

SEARCHED = 6  # the tilings that a search compiles
PATCHES = 6  # the kinds of patch for which tiles are considered


def is_worth_compiling(layer: Layer) -> bool:
    """Whether the layer is large enough that the kernels should beat cuDNN by some microseconds."""
    return layer.images * math.prod(axis.target for axis in layer.axes) * layer.taps >= 1 << 23


def has_tiling(layer: Layer, gpu: Gpu) -> bool:
    return any(Tiling(layer, knobs).flaw(gpu) is None for knobs in _candidates(layer))


def tilings(layer: Layer, gpu: Gpu) -> Iterator[Tiling]:
    """The likeliest to be fast first. Each later one tends to differ in its patch."""
    left = dict(_costs(layer._replace(images=1), gpu))
    for _ in range(SEARCHED):
        ranked = (Tiling(layer, knobs) for knobs in sorted(left, key=left.__getitem__))
        best = next((tiling for tiling in ranked if tiling.flaw(gpu) is None), None)
        if best is None:
            return
        yield best
        del left[best.knobs]
        for knobs in left:
            if (knobs.rows, knobs.columns) == (best.knobs.rows, best.knobs.columns):
                left[knobs] *= 1.05


@lru_cache(64)
def _costs(layer: Layer, gpu: Gpu) -> dict[Knobs, float]:
    found = {}
    for knobs in _candidates(layer):
        knobs = knobs._replace(resident=costs.resident(Tiling(layer, knobs), gpu))
        found[knobs] = costs.cost(Tiling(layer, knobs))
    return found


def _shares(total: int, sizes: Iterable[int], unit: int = 1) -> list[int]:
    """For each size, the least multiple of `unit` that covers `total` in as many parts."""
    return sorted({round_up(blocks(total, blocks(total, size)), unit) for size in sizes})


def _patches(layer: Layer) -> list[Knobs]:
    """Those that take the fewest instructions, each as a tile of one patch."""
    channel, depth, height, width = layer.axes
    vectors = [2, 1] if layer.channels_last and channel.target % 2 == 0 else [1]
    rows = _shares(height.length, (1, 2, 4, 8), height.spread)
    columns = {*_shares(width.length, (1, 4, 8, 16, 28), width.spread)}
    if not layer.channels_last:  # even sizes are read as vectors
        columns |= {
            round_up(size, width.spread) for size in (2, 4, 8, 16, 24) if size < 2 * width.length
        }
    taps = {min(count, 64) for count in (layer.taps, height.window * width.window, width.window)}
    found = {}
    for vector, high, wide, unrolled in product(vectors, rows, sorted(columns), sorted(taps)):
        knobs = Knobs(vector, depth.spread, high, wide, vector, high, wide, unrolled, 1, 1, 1, 1)
        tiling = Tiling(layer, knobs)
        excess = max(costs.registers(tiling) / 128, tiling.products / 1400, 1)
        found[knobs] = costs.patch_instructions(tiling) * math.prod(tiling.tiles) * excess
    smallest = min(found, key=lambda knobs: (knobs.vector * knobs.rows * knobs.columns, knobs.taps))
    return [*sorted(found, key=found.__getitem__)[:PATCHES], smallest]


def _candidates(layer: Layer) -> Iterator[Knobs]:
    """Tiles of the best patches. All sizes but one are tried, and that one fills the block."""
    channel, depth, height, width = layer.axes
    depths = _shares(depth.length, (1, 4, 16), depth.spread)
    for patch in _patches(layer):
        yield patch  # the last resort, where a window leaves room for no more
        crews = Tiling(layer, patch).crews
        passes = (1, 2) if crews == 1 else (2, 8)
        if layer.channels_last:
            unit = max(layer.widest_vector(channel.target), patch.vector)
            wanted = [size * VECTOR_BYTES // layer.dtype.itemsize for size in (1, 2, 4, 6, 8)]
            sizes = _shares(channel.target, wanted, unit)
            widths = _shares(width.length, [n * patch.columns for n in (1, 2, 4, 16)], patch.columns)
        else:
            sizes = _shares(height.length, [n * patch.rows for n in (2, 8, 64)], patch.rows)
            widths = _shares(width.length, [n * patch.columns for n in (16, 32)], patch.columns)
        for size, deep, wide, threads, turns in product(sizes, depths, widths, (64, 128, 256), passes):
            across = crews * deep // depth.spread * wide // patch.columns
            knobs = patch._replace(depth=deep, width=wide)
            if layer.channels_last:
                room = max(threads * turns // (across * size // patch.vector), 1)
                (high,) = _shares(height.length, [room * patch.rows], patch.rows)
                knobs = knobs._replace(channels=size, height=high)
            else:
                team = blocks(across // crews * size // patch.rows, turns)
                (channels,) = _shares(channel.target, [max(threads // (crews * team), 1)])
                knobs = knobs._replace(channels=channels, height=size)
            turns = min(turns, math.prod(Tiling(layer, knobs).patches[DEPTH:]))
            for buffers in (1, 2):
                yield knobs._replace(passes=turns, buffers=buffers)

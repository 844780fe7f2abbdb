"""Which knobs to try for a layer."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice, product

from cydnn._kernels.packing import blocks
from cydnn.tuning.depthwise import costs
from cydnn.tuning.depthwise.layers import Axis, Layer
from cydnn.tuning.depthwise.tiling import Knobs, Tiling, round_up
from cydnn.tuning.gpus import Gpu

SEARCHED = 6  # the kernels that a search compiles
USUAL_ELEMENTS = 1 << 23  # the default is chosen for a batch with a target of about this size
BLOCK_SIZES = 64, 128, 256


def is_worth_compiling(layer: Layer) -> bool:
    """A smaller layer takes little longer than its launch, whichever kernel runs it."""
    return layer.images * math.prod(axis.target for axis in layer.axes) * layer.taps >= 1 << 23


def has_tiling(layer: Layer, gpu: Gpu) -> bool:
    return any(Tiling(layer, knobs).flaw(gpu) is None for knobs in _candidates(_usual(layer)))


def tilings(layer: Layer, gpu: Gpu) -> Iterator[Tiling]:
    """The default, and then those that are likeliest to be fast for this very batch."""
    default = next(_best_first(layer, _usual(layer), gpu), None)
    if default is None:
        return
    # Short-lived blocks read memory in a better order, which pays if they have few weights to load.
    is_light = layer.taps <= 9 and not layer.channels_last and not layer.sums_filter
    for waves in (4, 1) if is_light else (1, 4):  # these share a kernel
        yield Tiling(layer, default.knobs._replace(waves=waves))
    others = (tiling for tiling in _best_first(layer, layer, gpu) if tiling != default)
    for tiling in islice(others, SEARCHED - 1):
        yield Tiling(layer, tiling.knobs._replace(waves=4 if is_light else 1))


def _usual(layer: Layer) -> Layer:
    """One layer that stands for all batches and for similar lengths, so that they share a kernel."""

    def rounded(axis: Axis) -> Axis:
        if axis.target <= 128:
            return axis
        target = round_up(axis.target, 1 << (axis.target.bit_length() - 3))
        return axis._replace(target=target, source=blocks(target * axis.step, axis.spread))

    channel, *spatial = layer.axes
    axes = channel, *map(rounded, spatial)
    return layer._replace(axes=axes, images=blocks(USUAL_ELEMENTS, math.prod(a.target for a in axes)))


def _best_first(layer: Layer, model: Layer, gpu: Gpu) -> Iterator[Tiling]:
    """The tilings that fit, by their cost for `model`. A patch that has come up counts as slower."""
    left = dict(_costs(model, gpu))
    while left:
        knobs = min(left, key=left.__getitem__)
        del left[knobs]
        tiling = Tiling(layer, knobs)
        if tiling.flaw(gpu) is None:
            yield Tiling(
                layer, knobs._replace(resident=costs.resident(tiling, gpu, tiling.shared_memory))
            )
            for other in left:
                if (other.rows, other.columns) == (knobs.rows, knobs.columns):
                    left[other] *= 1.04


@lru_cache(64)
def _costs(layer: Layer, gpu: Gpu) -> dict[Knobs, float]:
    return {knobs: costs.cost(Tiling(layer, knobs), gpu) for knobs in dict.fromkeys(_candidates(layer))}


def _share(total: int, size: int, unit: int = 1) -> int:
    """The least multiple of `unit` that covers `total` in as many parts as `size` does."""
    return round_up(blocks(total, blocks(total, size)), unit)


def _shares(total: int, sizes: Iterable[int], unit: int = 1) -> list[int]:
    return sorted({_share(total, size, unit) for size in sizes})


def _patches(layer: Layer) -> list[Knobs]:
    """Of large, middling and small patches, those with the fewest instructions. Each is a tile."""
    channel, depth, height, width = layer.axes
    vectors = (2, 1) if layer.channels_last and channel.target % 2 == 0 else (1,)
    rows = _shares(height.length, (1, 2, 4, 7, 8), height.spread)
    columns = _shares(width.length, (1, 4, 8, 16, 28), width.spread)
    if not layer.channels_last:  # even sizes are read as vectors
        columns += [round_up(n, width.spread) for n in (2, 4, 8, 16, 24) if n < 2 * width.length]
    taps = sorted({min(n, 64) for n in (layer.taps, height.window * width.window, width.window)})
    instructions = {}
    for vector, high, wide, unrolled in product(vectors, rows, columns, taps):
        knobs = Knobs(vector, depth.spread, high, wide, vector, high, wide, unrolled)
        tiling = Tiling(layer, knobs)
        excess = max(costs.registers(tiling) / 128, tiling.products / 1600, 1)
        instructions[knobs] = costs.patch_instructions(tiling) * math.prod(tiling.tiles) * excess**2

    def size(knobs: Knobs) -> int:
        return knobs.vector * knobs.rows * knobs.columns

    ranked = sorted(instructions, key=instructions.__getitem__)
    chosen: list[Knobs] = []
    for most, count in (64, 2), (32, 2), (16, 1):
        chosen += [knobs for knobs in ranked if size(knobs) <= most and knobs not in chosen][:count]
    return [*chosen, min(ranked, key=lambda knobs: (size(knobs), knobs.taps))]


def _candidates(layer: Layer) -> Iterator[Knobs]:
    tiles_of = _tiles_of_pixels if layer.channels_last else _tiles_of_planes
    depth = layer.axes[1]
    for patch in _patches(layer):
        yield patch  # the last resort, where a window leaves room for no more
        crews = Tiling(layer, patch).crews
        for deep, passes in product(
            _shares(depth.length, (2, 4, 16), depth.spread), (1,) if crews == 1 else (2, 14)
        ):
            rooms = [threads * passes // (crews * deep // depth.spread) for threads in BLOCK_SIZES]
            for knobs in tiles_of(layer, patch._replace(depth=deep, passes=passes), rooms):
                yield knobs._replace(buffers=2)
                yield knobs


def _tiles_of_pixels(layer: Layer, patch: Knobs, rooms: list[int]) -> Iterator[Knobs]:
    """For NHWC: some channels and columns, and as many rows as fill a room of so many patches."""
    channel, _, height, width = layer.axes
    unit = max(layer.widest_vector(channel.target), patch.vector)
    wanted = [nbytes // layer.dtype.itemsize for nbytes in (16, 32, 64, 96, 128, 192)]
    widths = _shares(width.length, [n * patch.columns for n in (1, 2, 4, 8)], patch.columns)
    for channels, wide, room in product(_shares(channel.target, wanted, unit), widths, rooms):
        count = room // (channels // patch.vector * wide // patch.columns)
        if count or room == rooms[-1]:
            high = _share(height.length, max(count, 1) * patch.rows, patch.rows)
            yield patch._replace(channels=channels, height=high, width=wide)


def _tiles_of_planes(layer: Layer, patch: Knobs, rooms: list[int]) -> Iterator[Knobs]:
    """For NCHW: some long rows, and as many channels as fill a room of so many patches."""
    channel, _, height, width = layer.axes
    heights = _shares(height.length, [n * patch.rows for n in (1, 2, 4, 8, 64)], patch.rows)
    widths = _shares(width.length, [n * patch.columns for n in (16, 32)], patch.columns)
    for high, wide, room in product(heights, widths, rooms):
        count = room // round_up(high // patch.rows * wide // patch.columns, patch.passes)
        if count or room == rooms[-1]:
            yield patch._replace(
                channels=_share(channel.target, max(count, 1)), height=high, width=wide
            )

"""Which knobs to use for a layer. The rules come from timing many knobs on first layers, on Hopper."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from cydnn._kernels.packing import blocks
from cydnn.tuning.depthwise.gpus import REGISTERS, Gpu
from cydnn.tuning.narrow.layers import Layer
from cydnn.tuning.narrow.tiling import VECTOR, WARP, Knobs, Tiling, round_up

SMALLEST = Gpu((8, 6), 16, 1536, 99 << 10)
MOST_WAYS = 4


class Style(NamedTuple):
    """The knobs but for the tile, and about how many pixels that should have."""

    filters: int
    patch: int
    warps: int
    pixels: int


def is_worth_compiling(layer: Layer) -> bool:
    """Whether the layer is large enough that the kernels should beat cuDNN by some microseconds."""
    return layer.pixels * layer.filters * layer.taps >= 1 << 25


def tilings(layer: Layer, gpu: Gpu) -> Iterator[Tiling]:
    """A few that can run, the default first."""
    seen: set[Knobs] = set()
    for style in _styles(layer, gpu):
        tiling = _best_tile(layer, style, gpu)
        if tiling and tiling.knobs not in seen:
            yield tiling
            seen.add(tiling.knobs)
        if len(seen) == MOST_WAYS:
            return


def _even_share(count: int, most: int, unit: int) -> int:
    """The size of the fewest equal parts that are multiples of `unit`, and at most `most`."""
    return round_up(blocks(count, blocks(count, most)), unit)


def _styles(layer: Layer, gpu: Gpu) -> Iterator[Style]:
    """The last needs the least shared memory."""
    unit = 32 if layer.channels_last and not layer.sums_filter else 16
    some, many = (_even_share(layer.filters, most, unit) for most in (64, 128))
    if layer.sums_filter:
        for most_taps, most_warps, pixels in (80, 4, 256), (40, 4, 256), (80, 8, 512), (80, 4, 128):
            patch = _even_share(layer.taps, most_taps, 8)
            team = blocks(layer.taps, patch)
            yield Style(many if patch <= 32 else some, patch, max(most_warps // team, 1) * team, pixels)
        yield Style(16, 160, blocks(layer.taps, 160), 16)
        return
    if layer.pixels * layer.filters < gpu.multiprocessors * 256 * 64:
        yield Style(32, 32, 4, 128)
    yield Style(many, 32, 4, 512)
    yield Style(some, 64, 4, 512)
    yield Style(some, 32, 8, 512)
    yield Style(some, 32, 4, 256)
    yield Style(32, 32, 1, 32)


def _best_tile(layer: Layer, style: Style, gpu: Gpu) -> Tiling | None:
    """Of the tiles with up to so many pixels, the one that is cheapest for the whole layer."""
    y_depth, y_height, y_width = layer.y_sizes
    widths = {_even_share(y_width, most, VECTOR) for most in (8, 16, 32, 64, 128, 256, 512)} | {32, 128}
    depths, heights = ([n for n in (1, 2, 4, 8, 16) if n < 2 * size] for size in (y_depth, y_height))
    fitting = []
    for tile in itertools.product(depths, heights, sorted(widths)):
        if math.prod(tile) <= style.pixels:
            tiling = Tiling(layer, Knobs(*tile, style.filters, style.patch, style.warps, resident=1))
            if tiling.flaw(gpu) is None:
                fitting.append(Tiling(layer, tiling.knobs._replace(resident=_resident(tiling, gpu))))
    return min(fitting, key=lambda tiling: _cost(tiling, gpu), default=None)


def _resident(tiling: Tiling, gpu: Gpu) -> int:
    knobs = tiling.knobs
    threads, sums = WARP * knobs.warps, knobs.filters * knobs.patch // WARP
    registers = sums + (64 if sums > 32 else 32)
    by_memory = (gpu.shared_memory + 1024) // (tiling.shared_memory + 1024)  # the driver's own KiB
    return max(min(REGISTERS // (registers * threads), by_memory, gpu.threads // threads, 16), 1)


def _cost(tiling: Tiling, gpu: Gpu) -> float:
    """About the elements that a multiprocessor moves, with idle warps and short rows counted in."""
    layer, knobs = tiling.layer, tiling.knobs
    sharers = knobs.warps // tiling.team if layer.sums_filter else knobs.warps
    outputs = round_up(tiling.pixels, sharers * tiling.pixels_at_once) * knobs.filters
    if not layer.channels_last and tiling.tiles[2] > 1:
        outputs += outputs * 16 // knobs.width
    each = outputs + layer.planes * math.prod(tiling.extents) + 512 * knobs.warps
    crowding = 1 + 1 / (knobs.warps * knobs.resident)
    return blocks(tiling.tile_count * tiling.groups, gpu.multiprocessors) * each * crowding

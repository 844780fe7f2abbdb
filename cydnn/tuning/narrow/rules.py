"""Which knobs to use for a layer. The rules come from timing many knobs on first layers, on Hopper."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from cydnn._kernels.packing import blocks
from cydnn.tuning.gpus import REGISTERS, Gpu
from cydnn.tuning.narrow.layers import VECTOR, Layer
from cydnn.tuning.narrow.tiling import WARP, Knobs, Tiling, round_up

SMALLEST = Gpu((8, 6), 16, 1536, 99 << 10)
ENOUGH_WARPS = 8


class Style(NamedTuple):
    """The knobs but for the tile, and about how many pixels that should have."""

    filters: int
    patch: int
    warps: int
    pixels: int


def is_worth_compiling(layer: Layer) -> bool:
    """Whether the kernels should win by some microseconds. Short stores would make them lose."""
    stores_vectors = layer.sums_filter or layer.y_vector >= 4
    return stores_vectors and layer.pixels * layer.filters * layer.taps >= 1 << 25


def tilings(layer: Layer, gpu: Gpu) -> Iterator[Tiling]:
    """A few that can run, the default first. Those that leave a multiprocessor few warps come last."""
    is_small = layer.pixels * layer.filters < gpu.multiprocessors << 14
    styles = _gradient_styles if layer.sums_filter else _forward_styles
    sparse, found = [], False
    for style in dict.fromkeys(styles(layer, is_small)):
        if tiling := _best_tile(layer, style, gpu):
            found = True
            if tiling.knobs.warps * tiling.knobs.resident < ENOUGH_WARPS:
                sparse.append(tiling)
            else:
                yield tiling
    yield from sparse
    if not found and (tiling := _best_tile(layer, _leanest(layer), gpu)):
        yield tiling


def _even_share(count: int, most: int, unit: int) -> int:
    """The size of the fewest equal parts that are multiples of `unit`, and at most `most`."""
    return round_up(blocks(count, blocks(count, most)), unit)


def _forward_styles(layer: Layer, is_small: bool) -> list[Style]:
    """A large patch saves reads of deep filters, and many filters save reads of the windows."""
    filters = _even_share(layer.filters, 64, 32 if layer.channels_last else 16)
    styles = [Style(filters, 32, 4, 512), Style(filters, 64, 4, 512), Style(filters, 32, 8, 512)]
    if is_small:
        return styles
    if layer.filters % 128 == 0:
        return [Style(128, 32, 4, 512), *styles]
    if filters <= 32 or layer.taps > 64:
        return [styles[1], *styles]
    return styles


def _gradient_styles(layer: Layer, is_small: bool) -> list[Style]:
    def style(most_taps: int, most_warps: int, pixels: int) -> Style:
        patch = _even_share(layer.taps, most_taps, 8)
        team = blocks(layer.taps, patch)
        filters = _even_share(layer.filters, 128 if patch <= 32 else 64, 16)
        return Style(filters, patch, max(most_warps // team, 1) * team, pixels)

    styles = [style(80, 4, 256), style(40, 4, 256), style(80, 8, 512)]
    if is_small:
        return [styles[1], *styles]
    return [styles[2], *styles] if layer.filters <= 32 else styles


def _leanest(layer: Layer) -> Style:
    """The style that needs the least shared memory."""
    return Style(16, 160, blocks(layer.taps, 160), 16) if layer.sums_filter else Style(32, 32, 1, 32)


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

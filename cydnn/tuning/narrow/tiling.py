"""What follows from a layer and its knobs: the tiles, their place in shared memory, and the limits."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from cydnn._kernels.packing import blocks
from cydnn.runtime.layouts import Ints
from cydnn.tuning.gpus import Gpu
from cydnn.tuning.narrow.layers import VECTOR, Layer

WARP, MOST_SUMS = 32, 160


class Knobs(NamedTuple):
    """What a search varies. docs/narrow.md describes each."""

    depth: int
    height: int
    width: int
    filters: int
    patch: int
    warps: int
    resident: int


def round_up(count: int, unit: int) -> int:
    return blocks(count, unit) * unit


@dataclass(frozen=True)
class Tiling:
    """A layer with its knobs. Along the width, x is measured in elements and y in pixels."""

    layer: Layer
    knobs: Knobs

    @property
    def tile(self) -> Ints:
        return self.knobs.depth, self.knobs.height, self.knobs.width

    @property
    def pixels(self) -> int:
        return math.prod(self.tile)

    @property
    def tiles(self) -> Ints:
        return tuple(map(blocks, self.layer.y_sizes, self.tile))

    @property
    def tile_count(self) -> int:
        return self.layer.images * math.prod(self.tiles)

    @property
    def groups(self) -> int:
        """How many blocks cover the filters."""
        return blocks(self.layer.filters, self.knobs.filters)

    def splits(self, multiprocessors: int) -> int:
        """How many blocks share the tiles, for each group of filters."""
        return min(max(self.knobs.resident * multiprocessors // self.groups, 1), self.tile_count)

    @property
    def team(self) -> int:
        """The warps that cover the taps of a filter gradient."""
        return blocks(self.layer.taps, self.knobs.patch)

    @property
    def pixels_at_once(self) -> int:
        return 16 if self.layer.sums_filter else self.knobs.patch

    @property
    def phase(self) -> int:
        """How far before its first window a row of x's tile starts, so that its vectors are aligned."""
        return -self.layer.padding[2] * self.layer.lanes % self.layer.x_vector

    @property
    def pairs(self) -> int:
        """The words that lie wholly in a row of the window, and are aligned for every pixel."""
        layer = self.layer
        if layer.sums_filter or layer.stride[2] * layer.lanes % 2:
            return 0
        if layer.dilation[2] > 1 and layer.lanes % 2:
            return 0
        return (layer.window[2] * layer.lanes - self.phase % 2) // 2

    @cached_property
    def extents(self) -> Ints:
        """The size of a tile of x."""
        layer = self.layer
        axes = zip(self.tile, layer.stride, layer.window, layer.dilation, strict=True)
        depth, height, width = ((n - 1) * step + (taps - 1) * gap + 1 for n, step, taps, gap in axes)
        return depth, height, round_up(self.phase + width * layer.lanes, layer.x_vector)

    @cached_property
    def pitches(self) -> Ints:
        """The strides of that tile. An odd multiple keeps neighbouring rows in different banks."""
        _, height, width = self.extents
        row = (blocks(width, 16) | 1) * 16
        return height * row, row, 1

    @property
    def x_size(self) -> int:
        return self.layer.planes * self.extents[0] * self.pitches[0]

    @property
    def shared_memory(self) -> int:
        """The size of `Shared` in the source, or of the sums that later take its place."""
        filters, x_bytes = self.knobs.filters, 2 * 2 * self.x_size
        if not self.layer.sums_filter:
            depth = round_up(self.layer.taps, 16)
            return x_bytes + 2 * filters * (depth + 8) + 4 * depth + 4 * filters
        rows = self.pixels if self.layer.channels_last else filters
        dy_bytes = 2 * 2 * (self.pixels * filters + 8 * rows)
        held_sums = filters * (self.team * self.knobs.patch | 8) if self.knobs.warps > self.team else 0
        return max(x_bytes + dy_bytes, 4 * held_sums)

    def flaw(self, gpu: Gpu) -> str | None:
        """Why these knobs cannot run the layer, if they cannot."""
        layer, knobs = self.layer, self.knobs
        if gpu.capability and gpu.capability < (8, 0):
            return "it needs compute capability 8.0"
        if not all(1 <= value <= 4096 for value in knobs):
            return "each knob must be from 1 to 4096"
        if any(
            size == 1 and tile > 1 for size, tile in zip(layer.y_sizes[:2], self.tile, strict=False)
        ):
            return "a tile's depth and height must be 1 where the output's are"
        filter_unit = 32 if layer.channels_last and not layer.sums_filter else 16
        patch_unit = 8 if layer.sums_filter else 16 if layer.channels_last else 32
        if knobs.width % VECTOR or knobs.filters % filter_unit or knobs.patch % patch_unit:
            return f"width, filters and patch must be multiples of 8, {filter_unit} and {patch_unit}"
        if self.pixels % self.pixels_at_once:
            return f"a tile's pixels must be a multiple of {self.pixels_at_once}"
        if knobs.filters * knobs.patch > WARP * MOST_SUMS:
            return f"filters times patch must be at most {WARP * MOST_SUMS}"
        if layer.sums_filter and knobs.warps % self.team:
            return f"warps must be a multiple of the {self.team} that cover the taps"
        if not layer.sums_filter and knobs.filters > WARP * knobs.warps:
            return "a block needs a thread for each of its filters"
        if knobs.warps > 16 or knobs.resident > 16 or WARP * knobs.warps * knobs.resident > gpu.threads:
            return f"{knobs.resident} blocks of {knobs.warps} warps are too many"
        if self.shared_memory > gpu.shared_memory:
            return f"it needs more than the GPU's {gpu.shared_memory} bytes of shared memory"
        return None

"""How knobs divide a layer among blocks and threads, and how a tile lies in shared memory.

A block takes a *tile* of the target, and a thread a *patch* of that. The window is unrolled one
*chunk* at a time.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from cydnn._kernels.packing import VECTOR_BYTES, blocks
from cydnn.runtime.layouts import Ints
from cydnn.tuning.depthwise.layers import CHANNEL, DEPTH, HEIGHT, WIDTH, Layer
from cydnn.tuning.gpus import Gpu

WARP, BANK_BYTES, SECTOR_BYTES = 32, 128, 32
# Past these, a kernel takes too long to compile.
MOST_PRODUCTS, MOST_SUMS, MOST_SPAN, MOST_COPIES = 8192, 256, 2048, 128


class Knobs(NamedTuple):
    """What a search varies. docs/depthwise.md describes each."""

    channels: int
    depth: int
    height: int
    width: int
    vector: int
    rows: int
    columns: int
    taps: int
    passes: int = 1
    buffers: int = 1
    resident: int = 1
    waves: int = 1


class Box(NamedTuple):
    """A tile in shared memory. `copy` elements come from global memory at once, and `read` go on."""

    extents: Ints
    pitches: Ints
    size: int
    copy: int
    read: int
    copiers: Ints


def round_up(count: int, unit: int) -> int:
    return blocks(count, unit) * unit


@dataclass(frozen=True)
class Tiling:
    """A layer with its knobs. Each tuple has a value for the channels, depth, height and width."""

    layer: Layer
    knobs: Knobs

    @cached_property
    def tile(self) -> Ints:
        return self.knobs.channels, self.knobs.depth, self.knobs.height, self.knobs.width

    @cached_property
    def patch(self) -> Ints:
        return self.knobs.vector, self.layer.axes[DEPTH].spread, self.knobs.rows, self.knobs.columns

    @cached_property
    def chunk(self) -> Ints:
        """As much of the window as `taps` allows, in parts that start on a whole, aligned element."""
        sizes, room = [1] * 4, self.knobs.taps
        for n in (WIDTH, HEIGHT, DEPTH):
            axis = self.layer.axes[n]
            unit = axis.spread * (8 if n == WIDTH else 1)
            even_share = blocks(axis.window, blocks(axis.window, max(room, 1)))
            sizes[n] = min(round_up(even_share, unit), axis.window)
            room //= sizes[n]
        return tuple(sizes)

    @cached_property
    def patches(self) -> Ints:
        return tuple(map(blocks, self.tile, self.patch))

    @cached_property
    def chunks(self) -> Ints:
        return tuple(
            blocks(axis.window, n) for axis, n in zip(self.layer.axes, self.chunk, strict=True)
        )

    @cached_property
    def tiles(self) -> Ints:
        return tuple(axis.tiles(n) for axis, n in zip(self.layer.axes, self.tile, strict=True))

    @property
    def lanes(self) -> int:
        return self.patches[CHANNEL]

    @cached_property
    def team(self) -> int:
        """The threads that share the patches of one lane."""
        return blocks(math.prod(self.patches[DEPTH:]), self.knobs.passes)

    @property
    def crews(self) -> int:
        """In a filter gradient each chunk has threads of its own."""
        return math.prod(self.chunks) if self.layer.sums_filter else 1

    @cached_property
    def threads(self) -> int:
        return round_up(self.lanes * self.team * self.crews, WARP)

    @property
    def sums(self) -> int:
        """How many sums a thread keeps."""
        return (
            math.prod(self.chunk) * self.knobs.vector
            if self.layer.sums_filter
            else math.prod(self.patch)
        )

    @property
    def products(self) -> int:
        """The multiplications for one patch and one chunk, which are unrolled."""
        return math.prod(self.patch + self.chunk) // math.prod(axis.spread for axis in self.layer.axes)

    @cached_property
    def copy_widths(self) -> tuple[int, int]:
        """For the source and the target. A vector is aligned, and wholly in or out of the image."""
        inner = self.layer.order[0]
        axis, size = self.layer.axes[inner], self.tile[inner]
        if self.tiles[inner] == 1 and not self.layer.channels_last:
            return self.layer.widest_vector(axis.source), self.layer.widest_vector(axis.target, size)
        return (
            self.layer.widest_vector(axis.source, size * axis.step // axis.spread),
            self.layer.widest_vector(axis.target, size),
        )

    @cached_property
    def read_widths(self) -> tuple[int, int]:
        if self.layer.channels_last:
            return self.knobs.vector, self.knobs.vector
        axis, columns = self.layer.axes[WIDTH], self.knobs.columns
        return self.layer.widest_vector(columns * axis.step // axis.spread), self.layer.widest_vector(
            columns
        )

    @cached_property
    def first(self) -> Ints:
        """Where the first tile of the source starts."""
        starts = [-(axis.padding // axis.spread) for axis in self.layer.axes]
        starts[self.layer.order[0]] -= starts[self.layer.order[0]] % self.copy_widths[0]
        return tuple(starts)

    @cached_property
    def phases(self) -> Ints:
        """Where the first window starts in that tile, before the division by the spread."""
        pairs = zip(self.layer.axes, self.first, strict=True)
        return tuple(-axis.padding - first * axis.spread for axis, first in pairs)

    def spans(self, counts: Ints, taps: Ints) -> Ints:
        """The elements of the source under so many of the target, for so many taps."""
        return tuple(
            max(((count - 1) * axis.step + (k - 1) * axis.dilation + phase) // axis.spread + 1, 1)
            for axis, count, k, phase in zip(self.layer.axes, counts, taps, self.phases, strict=True)
        )

    @cached_property
    def source_extents(self) -> Ints:
        whole_chunks = tuple(count * size for count, size in zip(self.chunks, self.chunk, strict=True))
        extents, inner = list(self.spans(self.tile, whole_chunks)), self.layer.order[0]
        extents[inner] = round_up(extents[inner], max(self.copy_widths[0], self.read_widths[0]))
        return tuple(extents)

    @cached_property
    def source(self) -> Box:
        places, taps = self._places
        steps, dilations, spreads = np.array(
            [(a.step, a.dilation, a.spread) for a in self.layer.axes]
        ).T
        starts = (places * steps + taps * dilations) // spreads
        return self._box(self.source_extents, self.copy_widths[0], self.read_widths[0], starts)

    @cached_property
    def target(self) -> Box:
        return self._box(self.tile, self.copy_widths[1], self.read_widths[1], self._places[0])

    @cached_property
    def weight_pitches(self) -> tuple[int, int]:
        """The floats from a row of the filter to the next, and from a lane's filter to the next."""
        row = round_up(self.chunks[WIDTH] * self.chunk[WIDTH] * self.knobs.vector, 4)
        vectors = row // 4 * self.layer.axes[DEPTH].window * self.layer.axes[HEIGHT].window
        return row, (vectors | 1) * 4  # an odd count puts the lanes into different banks

    def shared_bytes(self, source: int, target: int) -> int:
        """A block's shared memory, for tiles of so many elements."""
        itemsize, buffers = self.layer.dtype.itemsize, self.knobs.buffers
        if self.layer.sums_filter:
            return max(buffers * (source + target) * itemsize, min(self.sums, 16) * self.round_bytes)
        return (buffers * source + target) * itemsize + self.lanes * self.weight_pitches[1] * 4

    @property
    def shared_memory(self) -> int:
        return self.shared_bytes(self.source.size, self.target.size)

    @property
    def unpadded_bytes(self) -> int:
        """A little less than `shared_memory`, and far quicker to find."""
        return self.shared_bytes(math.prod(self.source_extents), math.prod(self.tile))

    @property
    def round_bytes(self) -> int:
        """The room in which a filter gradient adds up one sum of each thread."""
        return self.lanes * self.crews * (self.team | 1) * 4

    def splits(self, multiprocessors: int) -> int:
        """How many blocks share the tiles of one group of channels. They fill the last wave."""
        groups, wave = self.tiles[CHANNEL], self.knobs.resident * multiprocessors
        for waves in range(self.knobs.waves, self.knobs.waves + 8):
            if waves * wave % groups <= 0.08 * waves * wave:
                break
        return min(max(waves * wave // groups, 1), self.layer.images * math.prod(self.tiles[DEPTH:]))

    def flaw(self, gpu: Gpu) -> str | None:
        """Why these knobs cannot run the layer, if they cannot."""
        layer, knobs = self.layer, self.knobs
        if not all(1 <= value <= 1 << 16 for value in knobs):
            return "each knob must be from 1 to 65536"
        if knobs.buffers > 2 or knobs.resident > 32:
            return "buffers must be at most 2, and resident at most 32"
        widest = layer.widest_vector(layer.axes[CHANNEL].target) if layer.channels_last else 1
        if widest % knobs.vector:
            return f"vector must divide {widest}"
        for axis, tile, patch in zip(layer.axes, self.tile, self.patch, strict=True):
            if tile % patch or patch % axis.spread:
                return "a tile must be whole patches, and in a data gradient a patch whole strides"
            if axis.is_flat and tile > 1:
                return "a tile must have a size of 1 along an axis that the problem lacks"
            if (tile * axis.step + axis.window * axis.dilation) * axis.spacing >= 1 << 29:
                return "a tile reaches too far"
        if layer.images * math.prod(self.tiles[DEPTH:]) >= 1 << 30:
            return "there are too many tiles"
        if self.threads > 1024 or self.threads * knobs.resident > gpu.threads:
            return f"{knobs.resident} blocks of {self.threads} threads are too many"
        too_long = self.products > MOST_PRODUCTS or self.sums > MOST_SUMS
        if too_long or math.prod(self.spans(self.patch, self.chunk)) > MOST_SPAN:
            return "a thread's patch is too large"
        if self.unpadded_bytes > gpu.shared_memory or self.shared_memory > gpu.shared_memory:
            return f"it needs more than the GPU's {gpu.shared_memory} bytes of shared memory"
        if max(self.copies(self.source), self.copies(self.target)) > MOST_COPIES:
            return "a tile is too large for its threads"
        return None

    def copies(self, box: Box) -> int:
        """How many vectors of a tile a thread copies."""
        return math.prod(map(blocks, self._vectors(box.extents, box.copy), box.copiers))

    def _vectors(self, extents: Ints, copy: int) -> Ints:
        return tuple(n // copy if axis == self.layer.order[0] else n for axis, n in enumerate(extents))

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        """For each thread, where its first patch and its chunk start. As `Worker` in the source."""
        numbers = np.arange(self.lanes * self.team * self.crews)
        if self.layer.channels_last:
            crew, member, lane = np.unravel_index(numbers, (self.crews, self.team, self.lanes))
        else:
            crew, lane, member = np.unravel_index(numbers, (self.crews, self.lanes, self.team))
        places = np.stack([lane, *np.unravel_index(member, self.patches[DEPTH:])], 1) * self.patch
        return places, np.stack(np.unravel_index(crew, self.chunks), 1) * self.chunk

    def _box(self, extents: Ints, copy: int, read: int, starts: np.ndarray) -> Box:
        """Pads rows and planes so that the threads, which read from `starts`, meet in few banks."""
        order, itemsize, unit = self.layer.order, self.layer.dtype.itemsize, max(copy, read)
        # Copies are slower if they split sectors. With many lanes, that outweighs the banks.
        has_whole_sectors = extents[CHANNEL] * itemsize % SECTOR_BYTES == 0
        if self.layer.channels_last and has_whole_sectors and self.lanes >= 24:
            unit = SECTOR_BYTES // itemsize
        pitches, size = np.zeros(4, int), 1
        for n, axis in enumerate(order):
            pitches[axis] = size
            if n > 0 and axis != WIDTH and starts[:, axis].any():
                # Threads that differ along the axes further out are left for those axes.
                near = starts[~starts[:, list(order[n + 1 :])].any(axis=1)]
                offsets = near @ pitches
                most = min(BANK_BYTES // itemsize, max(size // 2, 2 * unit))
                pads = range(0, most, unit)
                turns = [
                    _bank_turns((offsets + pad * near[:, axis]) * itemsize, read * itemsize)
                    for pad in pads
                ]
                pitches[axis] += pads[turns.index(min(turns))]
            size = int(pitches[axis]) * extents[axis]
        vectors = self._vectors(extents, copy)
        _, inside_out = _copiers(tuple(vectors[axis] for axis in order), self.threads)
        copiers = tuple(inside_out[order.index(axis)] for axis in range(4))
        size = round_up(size, VECTOR_BYTES // itemsize)
        return Box(extents, tuple(pitches.tolist()), size, copy, read, copiers)


def _bank_turns(addresses: np.ndarray, nbytes: int) -> int:
    """The turns that shared memory takes to give `nbytes` from each thread's address."""
    nbytes = max(nbytes, 4)
    at_once = BANK_BYTES // nbytes  # both the threads that are served together, and the banks
    group = np.arange(len(addresses)) // at_once
    groups, slots = np.divmod(np.unique(group << 32 | addresses // nbytes), 1 << 32)
    loads = np.zeros((group[-1] + 1, at_once), int)
    np.add.at(loads, (groups, slots % at_once), 1)
    return int(loads.max(axis=1).sum())


@cache
def _copiers(counts: Ints, threads: int, is_innermost: bool = True) -> tuple[int, Ints]:
    """The box of threads that sweeps `counts`, from the innermost axis, in the fewest steps."""
    if not counts:
        return 1, ()
    # Neighbours along the innermost axis stay together, so that they use whole sectors.
    least = min(counts[0], 8) if is_innermost else 1
    sizes = {blocks(counts[0], blocks(counts[0], n)) for n in range(least, min(counts[0], threads) + 1)}
    options = []
    for size in sorted(sizes, reverse=True):
        steps, rest = _copiers(counts[1:], threads // size, False)
        options.append((steps * blocks(counts[0], size), (size, *rest)))
    return min(options, key=lambda option: option[0])

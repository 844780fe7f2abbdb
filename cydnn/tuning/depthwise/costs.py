"""A rough model of a tiling's time, which ranks the knobs without compiling them.

The unit is one instruction of one thread. The factors were fitted to times on an H100 and an H200.
"""

from __future__ import annotations

import math

from cydnn._kernels.packing import VECTOR_BYTES, blocks
from cydnn.tuning.depthwise.layers import DEPTH, HEIGHT, WIDTH
from cydnn.tuning.depthwise.tiling import SECTOR_BYTES, WARP, Tiling, round_up
from cydnn.tuning.gpus import REGISTERS, SCHEDULERS, Gpu

BYTE = 9  # moving a byte to or from the GPU's memory
LOAD = 1.3  # reading or writing shared memory
COPY = 10  # moving a vector between global and shared memory
WEIGHT, PARTIAL_SUM = 45, 220  # what a block does once for each element of its filters
_RESERVED_BYTES = 1024  # the driver's part of each block's shared memory


def registers(tiling: Tiling) -> int:
    """A thread's sums, the rows that slide past them, and its addresses."""
    rows = min(tiling.knobs.rows, tiling.chunk[HEIGHT])
    if tiling.layer.sums_filter:
        rows = tiling.knobs.rows if tiling.chunk[DEPTH] > 1 else rows
        return tiling.sums + rows * tiling.knobs.columns * tiling.knobs.vector + 40
    return tiling.sums + rows * tiling.chunk[WIDTH] * tiling.knobs.vector + 36


def resident(tiling: Tiling, gpu: Gpu, shared_bytes: int) -> int:
    """How many blocks fit on one multiprocessor."""
    by_memory = (gpu.shared_memory + _RESERVED_BYTES) // round_up(shared_bytes + _RESERVED_BYTES, 256)
    warps_of_scheduler = REGISTERS // SCHEDULERS // (WARP * round_up(registers(tiling), 8))
    threads = min(warps_of_scheduler * SCHEDULERS * WARP, gpu.threads)
    return max(min(by_memory, threads // tiling.threads, 16), 1)


def patch_instructions(tiling: Tiling) -> float:
    """For one patch and the whole window."""
    layer, knobs, axis = tiling.layer, tiling.knobs, tiling.layer.axes[WIDTH]
    conversions = 1 if layer.dtype.itemsize == 2 else 0
    source_read, target_read = tiling.read_widths
    rows = math.prod(_touched(tiling, n) for n in (DEPTH, HEIGHT))
    reach = (knobs.columns * axis.step + (tiling.chunk[WIDTH] - 1) * axis.dilation) / axis.spread
    columns = _touched(tiling, WIDTH)
    loads = columns if layer.channels_last else min(reach / source_read + 1, columns)
    per_chunk = tiling.products + rows * (columns * knobs.vector * conversions + LOAD * loads)
    elements, chunks = math.prod(tiling.patch), math.prod(tiling.chunks)
    if layer.sums_filter:
        return chunks * (per_chunk + elements * (conversions + LOAD / target_read) + 30)
    weights = math.prod(tiling.chunk) * knobs.vector / 3
    return chunks * (per_chunk + weights + 8) + elements * (conversions / 2 + LOAD / target_read) + 20


def _touched(tiling: Tiling, n: int) -> int:
    """The elements of the source along an axis that a patch meets in one chunk."""
    axis, count, taps = tiling.layer.axes[n], tiling.patch[n], tiling.chunk[n]
    return min(((count - 1) * axis.step + (taps - 1) * axis.dilation) // axis.spread + 1, count * taps)


def cost(tiling: Tiling, gpu: Gpu) -> float:
    """The time of the whole layer."""
    layer, knobs, itemsize = tiling.layer, tiling.knobs, tiling.layer.dtype.itemsize
    tiles = layer.images * math.prod(tiling.tiles)
    turns = blocks(tiles, gpu.multiprocessors)
    at_once = min(resident(tiling, gpu, tiling.unpadded_bytes * 17 // 16), turns)

    source, target = math.prod(tiling.source_extents), math.prod(tiling.tile)
    copies = source / tiling.copy_widths[0] + target / tiling.copy_widths[1]
    per_thread = knobs.passes * patch_instructions(tiling) / tiling.crews + 15
    arithmetic = turns * gpu.multiprocessors * (tiling.threads * per_thread + COPY * copies)
    # The schedulers should have equal shares of the warps, and each more than one.
    warps = at_once * tiling.threads / WARP
    arithmetic *= max((round_up(int(warps), SCHEDULERS) / warps) ** 0.4 * (1 + 0.5 / warps), 7 / warps)

    # What tiles read twice comes from the cache. Short runs, and halves of sectors, come slowly.
    arrays = math.prod(a.source for a in layer.axes) + math.prod(a.target for a in layer.axes)
    memory = BYTE * itemsize * (layer.images * arrays + 0.11 * tiles * (source + target))
    inner = layer.order[0]
    if tiling.tiles[inner] > 1:
        run = tiling.tile[inner] * itemsize
        memory *= 1 + 10 / run + (0.1 if run % SECTOR_BYTES == VECTOR_BYTES else 0)

    together = (arithmetic**2.4 + memory**2.4) ** (1 / 2.4)  # the larger, or more if they are close
    waiting = (0.11 if knobs.buffers == 2 else 0.21) / at_once
    first_and_last = 0.16 * at_once / turns  # nothing overlaps these tiles' copies
    filters = knobs.channels * layer.taps * (PARTIAL_SUM if layer.sums_filter else WEIGHT)
    return float(together * (1 + waiting + first_and_last) + at_once * gpu.multiprocessors * filters)

"""A rough model of a tiling's time, which ranks the knobs without compiling them.

The unit is one thread's instruction. The weights were fitted to times measured on an H100.
"""

from __future__ import annotations

import math

from cydnn.tuning.depthwise.gpus import REGISTERS, Gpu
from cydnn.tuning.depthwise.layers import CHANNEL, DEPTH, HEIGHT, WIDTH
from cydnn.tuning.depthwise.tiling import WARP, Tiling, round_up

BYTE = 10  # the GPU runs this many instructions while it moves a byte


def registers(tiling: Tiling) -> int:
    """A thread's sums, the rows that slide past them, and its addresses."""
    rows = min(tiling.knobs.rows, tiling.chunk[HEIGHT])
    if tiling.layer.sums_filter:
        rows = tiling.knobs.rows if tiling.chunk[DEPTH] > 1 else rows
        return tiling.sums + rows * tiling.knobs.columns * tiling.knobs.vector + 40
    return tiling.sums + rows * tiling.chunk[WIDTH] * tiling.knobs.vector + 36


def resident(tiling: Tiling, gpu: Gpu) -> int:
    """How many blocks fit on one multiprocessor."""
    shared = tiling.unpadded_bytes * 9 // 8 + 1024
    by_registers = REGISTERS // (tiling.threads * round_up(registers(tiling), 8))
    return max(min(gpu.shared_memory // shared, by_registers, gpu.threads // tiling.threads, 16), 1)


def patch_instructions(tiling: Tiling) -> float:
    """For one patch and the whole window."""
    layer, knobs, axis = tiling.layer, tiling.knobs, tiling.layer.axes[WIDTH]
    conversions = 1 if layer.dtype.itemsize == 2 else 0
    source_read, target_read = tiling.read_widths
    rows = math.prod(_touched(tiling, n) for n in (DEPTH, HEIGHT))
    reach = (knobs.columns * axis.step + (tiling.chunk[WIDTH] - 1) * axis.dilation) / axis.spread
    columns = _touched(tiling, WIDTH)
    loads = columns if layer.channels_last else min(reach / source_read + 1, columns)
    per_chunk = tiling.products + rows * (columns * knobs.vector * conversions + 1.3 * loads)
    elements, chunks = math.prod(tiling.patch), math.prod(tiling.chunks)
    if layer.sums_filter:
        return chunks * (per_chunk + elements * (conversions + 1.3 / target_read) + 30)
    weights = math.prod(tiling.chunk) * knobs.vector / 3
    return chunks * (per_chunk + weights + 8) + elements * (conversions / 2 + 1.3 / target_read) + 20


def _touched(tiling: Tiling, n: int) -> int:
    """The elements of the source along an axis that a patch meets in one chunk."""
    axis, count, taps = tiling.layer.axes[n], tiling.patch[n], tiling.chunk[n]
    return min(((count - 1) * axis.step + (taps - 1) * axis.dilation) // axis.spread + 1, count * taps)


def cost(tiling: Tiling) -> float:
    """For one image of a large batch."""
    layer, knobs = tiling.layer, tiling.knobs
    source_copy, target_copy = tiling.copy_widths
    copies = math.prod(tiling.source_extents) / source_copy + math.prod(tiling.tile) / target_copy
    per_thread = knobs.passes * patch_instructions(tiling) / tiling.crews + 110
    warps = knobs.resident * tiling.threads / WARP
    compute = math.prod(tiling.tiles) * (tiling.threads * per_thread + 6 * copies)
    compute *= (1 + 2 / warps) * (1 + 0.12 * max(tiling.products / 700 - 1, 0))
    elements = math.prod(a.source for a in layer.axes) + math.prod(a.target for a in layer.axes)
    inner = layer.order[0]
    run = tiling.tile[inner] * layer.dtype.itemsize
    memory = BYTE * elements * layer.dtype.itemsize * (1 + 8 / run if tiling.tiles[inner] > 1 else 1)
    work = knobs.resident * tiling.threads * per_thread
    overlap = 1 if knobs.buffers == 2 else 1 + 0.2 / knobs.resident
    return float((compute**2.5 + memory**2.5) ** 0.4 * (1 + work / 2e7) * overlap)

"""The kernel's `Program` for a pass and a tiling, and its twin in NumPy.

Its arrays are `Arrays`, of which a pass leaves out those it does not use, and its numbers `Numbers`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from cydnn._calls.families.common import Array, blend
from cydnn._calls.operands import spec
from cydnn._kernels import packing
from cydnn._kernels.launcher import Program
from cydnn.reference import normalization as reference
from cydnn.runtime.layouts import Layout
from cydnn.tuning.batch_norm.passes import Channels, Pass
from cydnn.tuning.batch_norm.tiling import WARP, Tiling, most_threads
from cydnn.tuning.epilogue import kernel_settings

SUMS_BYTES = 16
MERGED_BY_A_THREAD = 4


class Arrays(NamedTuple):
    """Addresses. With none, the scale is 1, the bias is 0, and dz and what is kept are not written."""

    x: int
    dy: int
    added: int
    out: int  # y or dx
    dz: int  # dy, after the activation's slope
    mask: int
    scale: int
    bias: int
    mean: int
    spread: int  # the inverse deviation in training, and else the variance
    first_kept: int  # the running mean, or dscale
    second_kept: int  # the running variance, or dbias


class Numbers(NamedTuple):
    """out = alpha * result + beta * added, and kept = new_weight * value + old_weight * kept."""

    epsilon: float
    alpha: float
    beta: float
    new_weight: float
    old_weight: float
    coefficient: float  # the activation's


def _merging_lanes(tiling: Tiling, partial_sums: int) -> int:
    """The channels that a block merges."""
    fitting = tiling.threads * MERGED_BY_A_THREAD // max(partial_sums, 1)
    return min(WARP, 1 << max(fitting.bit_length() - 1, 0))


def program(work: Pass, tiling: Tiling, aligned: bool) -> Program:
    """`aligned` says that every tensor starts at a multiple of a vector's bytes."""
    cover, tensor = tiling.cover, tiling.cover.tensor
    neighbours = 1 if cover.planes else tensor.inner
    partial_sums = tiling.summing_splits * cover.fold * neighbours
    merging_lanes = _merging_lanes(tiling, partial_sums)
    line_bytes = 4 * tensor.parameter_type.itemsize
    lines_offset = partial_sums * tensor.channels * SUMS_BYTES

    grids = [tiling.tiles * tiling.applying_splits]
    entries = tiling.lanes * (1 if cover.planes else cover.vector)
    scratch = None
    if tiling.summing_splits:
        scratch = spec(Layout.packed("uint8", (lines_offset + tensor.channels * line_bytes,)))
        if not cover.planes:
            grids.insert(0, packing.blocks(tensor.channels, merging_lanes))
            entries = max(entries, merging_lanes)
        grids.insert(0, tiling.tiles * tiling.summing_splits)
    sharing_warps = tiling.threads // WARP if work.sums else 0

    sizes = tensor.size, tensor.outer * tensor.inner, cover.width, cover.positions
    splits = tiling.summing_splits, tiling.applying_splits
    divided = tiling.tiles, tensor.channels, tensor.inner, cover.vectors_per_plane, neighbours
    geometry = packing.struct(
        sizes,
        (tiling.lanes.bit_length() - 1, *splits, len(grids)),
        (partial_sums, merging_lanes.bit_length() - 1, lines_offset),
        (tensor.channels // tensor.interleaved,),
        *map(packing.divider, (*divided, tensor.interleaved)),
    )
    settings = {
        "V": cover.vector,
        "Element": tensor.dtype,
        "ROUGH": tensor.dtype.itemsize == 2,
        "PLANES": cover.planes,
        "RAGGED": cover.ragged,
        "ALIGNED": aligned,
        "DEPTH": tiling.depth,
        "MOST_THREADS": most_threads(cover, tiling.depth),
        "TRAINING": work.training,
        "BACKWARD": work.backward,
        "ADDS": work.adds,
        "MASKS": work.masks,
        **kernel_settings(work.activation),
    }
    last_position = cover.positions + max(splits) * tiling.threads * tiling.depth
    is_wide = packing.needs_wide_index(cover.mask_bytes * cover.vector, last_position)
    return Program(
        packing.source("epilogue.cuh batch_norm.cu", tensor.parameter_type, is_wide, settings),
        geometry,
        grids,
        partial(_in_numpy, work, tensor),
        scratch=scratch,
        threads=tiling.threads,
        shared_memory=entries * (line_bytes + sharing_warps * SUMS_BYTES),
    )


class _Views:
    """A call's arrays in NumPy, as (outer, pixels, C, inner), which serves either order."""

    def __init__(self, tensor: Channels) -> None:
        pixels = tensor.channels // tensor.interleaved
        shape = tensor.outer, pixels, tensor.interleaved, tensor.inner
        self.like_x = Layout.packed(tensor.dtype, shape).at
        self.like_scale = Layout(tensor.parameter_type, (1, *shape[1:3], 1), (0, 1, pixels, 0)).at
        self.mask = Layout.packed(np.uint8, (packing.blocks(tensor.size, 8),)).at

    def parameter(self, address: int, default: float, like: Array) -> Array:
        return self.like_scale(address).astype(np.float64) if address else np.full(like.shape, default)


def _in_numpy(work: Pass, tensor: Channels, addresses: Sequence[int], given: Sequence[float]) -> None:
    views, at, numbers = _Views(tensor), Arrays(*addresses), Numbers(*given)
    result, kept = (_backward if work.backward else _forward)(work, views, at, numbers.epsilon)
    result *= numbers.alpha
    if work.adds:
        result += numbers.beta * views.like_x(at.added).astype(np.float64)
    if not work.backward:
        if work.masks:
            views.mask(at.mask)[...] = np.packbits(result > 0)
        result = work.activation.forward(result)
    views.like_x(at.out)[...] = result
    for address, value in zip((at.first_kept, at.second_kept), kept, strict=False):
        if address:
            blend(views.like_scale(address), value, numbers.new_weight, numbers.old_weight)


def _forward(work: Pass, views: _Views, at: Arrays, epsilon: float) -> tuple[Array, list[Array]]:
    x, mean, spread = views.like_x(at.x), views.like_scale(at.mean), views.like_scale(at.spread)
    scale, bias = views.parameter(at.scale, 1, mean), views.parameter(at.bias, 0, mean)
    if not work.training:
        return reference.inference(x, scale, bias, mean, spread, epsilon), []
    y, mean[...], spread[...] = reference.training(x, scale, bias, epsilon)
    nothing = np.zeros(mean.shape)
    return y, list(reference.running(x, nothing, nothing, 1)) if at.first_kept else []


def _backward(work: Pass, views: _Views, at: Arrays, epsilon: float) -> tuple[Array, list[Array]]:
    x, dy = views.like_x(at.x), views.like_x(at.dy).astype(np.float64)
    mean, spread = views.like_scale(at.mean), views.like_scale(at.spread).astype(np.float64)
    scale = views.parameter(at.scale, 1, mean)
    if work.masks:
        dy = np.where(np.unpackbits(views.mask(at.mask), count=x.size).reshape(x.shape), dy, 0)
    inverse_deviation = spread if work.training else 1 / np.sqrt(spread + epsilon)
    dx, *kept = reference.backward(x, dy, scale, mean, inverse_deviation)
    if at.dz:
        views.like_x(at.dz)[...] = dy
    return dx if work.training else dy * scale * inverse_deviation, kept

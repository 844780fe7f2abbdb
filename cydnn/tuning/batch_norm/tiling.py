"""How the kernel's blocks and threads share a tensor. See batch_norm.cu."""

from __future__ import annotations

import math
from typing import NamedTuple

from cydnn._kernels.packing import THREADS, VECTOR_BYTES, blocks
from cydnn.tuning.batch_norm.passes import Channels, Pass

WARP, KIB, MIB = 32, 1 << 10, 1 << 20
LARGE = 96 * MIB  # well past the cache
FEW_ROWS = 512  # which one block sums sooner than three launches do
REFERENCE_MULTIPROCESSORS = 132  # for the reference device, which has none


class Cover(NamedTuple):
    """The vectors that cover a tensor. Passes that share a mask must have the same."""

    tensor: Channels
    planes: bool
    vector: int

    @property
    def vector_bytes(self) -> int:
        return self.vector * self.tensor.dtype.itemsize

    @property
    def ragged(self) -> bool:
        return bool(self.tensor.inner % self.vector) if self.planes else self.fold > 1

    @property
    def fold(self) -> int:
        """How many of the tensor's rows make one that is whole vectors."""
        row = self.tensor.channels * self.tensor.inner
        return 1 if self.planes else self.vector // math.gcd(row, self.vector)

    @property
    def width(self) -> int:
        return self.fold * self.tensor.channels * self.tensor.inner

    @property
    def vectors_per_plane(self) -> int:
        latest_start = self.vector - math.gcd(self.tensor.inner, self.vector)
        return blocks(latest_start + self.tensor.inner, self.vector)

    @property
    def positions(self) -> int:
        """The vectors of a channel, or the rows."""
        outer = self.tensor.outer
        return outer * self.vectors_per_plane if self.planes else blocks(outer, self.fold)

    @property
    def across(self) -> int:
        """The vectors at each position."""
        return self.tensor.channels if self.planes else self.width // self.vector

    @property
    def mask_bytes(self) -> int:
        return self.positions * self.across

    @property
    def has_whole_channels(self) -> bool:
        """Whether a block that has all positions needs no other block's sums."""
        return self.planes or self.width == self.tensor.channels


class Tiling(NamedTuple):
    """A block has `lanes` vectors side by side, and a thread loads `depth` positions at once.

    The splits are how many blocks share those lanes. With no summing splits, there is one launch.
    """

    cover: Cover
    threads: int
    lanes: int
    depth: int
    summing_splits: int
    applying_splits: int

    @property
    def tiles(self) -> int:
        return blocks(self.cover.across, self.lanes)

    @property
    def steps(self) -> int:
        """The loads of `depth` positions that one block would need for a whole tile."""
        return blocks(self.cover.positions, self.threads // self.lanes * self.depth)


def cover_for(tensor: Channels, training: bool) -> Cover:
    """Short images waste a plane's vectors, but columns take two more launches to sum them."""
    itemsize = tensor.dtype.itemsize
    vector, image_bytes = VECTOR_BYTES // itemsize, tensor.inner * itemsize
    if training and tensor.inner == 1 and tensor.nbytes < 4 * MIB:
        return Cover(tensor, False, max(1, 4 // itemsize))  # more threads, with fewer sums to share
    has_short_images = image_bytes < (128 if training else 256)
    launches_matter = training and tensor.nbytes < 8 * MIB
    if tensor.inner == 1 or (has_short_images and not launches_matter):
        return Cover(tensor, False, vector)
    exact = math.gcd(tensor.inner, vector)
    is_exact_enough = exact * itemsize >= 8 or tensor.inner < 2 * vector
    return Cover(tensor, True, exact if is_exact_enough else vector)


def most_threads(cover: Cover, depth: int) -> int:
    """A block's bound, which leaves a thread 64 registers, or 128 if it holds more."""
    return 1024 if cover.planes and cover.vector_bytes * depth <= 32 else 512


def tiling_for(cover: Cover, work: Pass, multiprocessors: int) -> Tiling:
    """By rules that were fitted to timings on an H100. The depth alone changes the kernel's source."""
    rule = _in_planes if cover.planes else _in_columns
    return rule(cover, work, multiprocessors or REFERENCE_MULTIPROCESSORS)


def _in_planes(cover: Cover, work: Pass, multiprocessors: int) -> Tiling:
    tensor, reads_two_tensors = cover.tensor, work.backward or work.adds
    depth = 2 if reads_two_tensors and cover.vector_bytes == VECTOR_BYTES else 4
    batches = blocks(cover.positions, depth)
    if not work.sums:
        threads = _power_of_two(batches, 64, THREADS)
        return Tiling(cover, threads, 1, depth, 0, blocks(batches, threads))
    # A block that has a whole channel finds it in the cache when it reads it again.
    channel_bytes = cover.positions * cover.vector_bytes
    if channel_bytes <= 64 * KIB:
        all_run_at_once = tensor.channels * batches <= 1024 * multiprocessors
        threads = _power_of_two(batches if all_run_at_once else batches // (depth + 1), 64, 512)
        return Tiling(cover, threads, 1, depth, 0, 1)
    if channel_bytes <= 256 * KIB and tensor.channels >= multiprocessors:
        return Tiling(cover, most_threads(cover, depth), 1, depth, 0, 1)
    return _split(Tiling(cover, THREADS, 1, depth, 0, 1), 4 * multiprocessors)


def _in_columns(cover: Cover, work: Pass, multiprocessors: int) -> Tiling:
    tensor, is_narrow = cover.tensor, cover.vector_bytes < VECTOR_BYTES
    if work.sums and cover.has_whole_channels and cover.positions <= FEW_ROWS:
        return Tiling(cover, THREADS, _power_of_two(cover.across, 1, 8 if is_narrow else 4), 4, 0, 1)
    most_lanes = WARP if is_narrow or tensor.inner > 1 or tensor.nbytes >= 16 * MIB else 8
    whole = Tiling(cover, THREADS, _power_of_two(cover.across, 1, most_lanes), 4, 0, 1)
    if work.sums:
        return _split(whole, (4 if is_narrow or tensor.nbytes >= LARGE else 2) * multiprocessors)
    return whole._replace(applying_splits=whole.steps)


def _split(whole: Tiling, resident_blocks: int) -> Tiling:
    """The sums by blocks that all run at once. Past the cache, short blocks write faster."""
    splits = max(1, min(whole.steps, resident_blocks // whole.tiles))
    is_large = whole.cover.tensor.nbytes >= LARGE
    return whole._replace(summing_splits=splits, applying_splits=whole.steps if is_large else splits)


def _power_of_two(wanted: int, least: int, most: int) -> int:
    """The first that is `wanted` or more, within the bounds."""
    return min(most, 1 << (max(wanted, least) - 1).bit_length())

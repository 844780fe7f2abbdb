"""Our direct kernel for convolutions of few pixels, as ways to run a problem. See docs/small.md."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cydnn._calls.failures import not_supported
from cydnn._calls.generated import types as t
from cydnn._calls.runners import Runner
from cydnn._kernels import packing
from cydnn._kernels.launcher import KernelRunner, Program
from cydnn.tuning import direct
from cydnn.tuning.choices import OwnKernel
from cydnn.tuning.epilogue import Epilogue
from cydnn.tuning.gpus import REGISTERS, Gpu, gpu_of
from cydnn.tuning.ways import Terms, Way

if TYPE_CHECKING:
    from cydnn import Handle
    from cydnn.tuning.convolution import ConvolutionProblem

NAME, WARP, CHUNK, MOST_WAYS = "small", 32, 32, 2
_LEAST_FLOPS, _MOST_FLOPS = 2e6, 3e8
_TILES = (16, 8), (16, 16), (16, 32), (32, 16), (32, 32)


class Knobs(NamedTuple):
    """What a search varies. docs/small.md describes each."""

    pixels: int
    filters: int
    warps: int
    ahead: int

    @property
    def shared_memory(self) -> int:
        return 4 * self.warps * self.pixels * (self.filters | 8)

    @property
    def registers(self) -> int:
        """About how many a thread needs: for what it reads ahead, its sums, and its addresses."""
        return self.ahead * (self.pixels + self.filters) // 2 + self.pixels * self.filters // WARP + 36

    def flaw(self, gpu: Gpu) -> str | None:
        """Why a GPU cannot run the kernel with these knobs, if it cannot."""
        if gpu.capability and gpu.capability < (8, 0):
            return "it needs compute capability 8.0"
        if min(self) < 1 or self.pixels % 16 or self.filters % 8 or self.warps > 32:
            return "each must be positive, pixels a multiple of 16, filters of 8, and warps at most 32"
        if self.registers > min(REGISTERS // (WARP * packing.blocks(self.warps, 4) * 4), 255):
            return "a thread would need too many registers"
        if self.shared_memory > gpu.shared_memory:
            return f"it needs more than the GPU's {gpu.shared_memory} bytes of shared memory"
        return None


def applies(problem: ConvolutionProblem) -> bool:
    """Whether the kernel can run the problem, on any GPU that has its instructions, and may win."""
    conv, x, w, y = problem.conv, problem.x, problem.w, problem.y
    is_plain = problem.direction == "forward" and conv.groups == 1 and conv.mode != t.CUDNN_CONVOLUTION
    is_half = x.data_type in (t.CUDNN_DATA_HALF, t.CUDNN_DATA_BFLOAT16)
    if not (is_plain and is_half and x.data_type == w.data_type == y.data_type and len(x.shape) == 4):
        return False
    if x.shape[1] % CHUNK or not all(part.layout.is_packed("NHWC") for part in (x, w, y)):
        return False
    has_short_offsets = max(x.layout.size, *conv.padding, *conv.stride, *conv.dilation) < 1 << 28
    return has_short_offsets and problem.flops <= _MOST_FLOPS


def is_default(problem: ConvolutionProblem) -> bool:
    """Never: it gains microseconds, which only a search asks for, and costs a compilation."""
    return False


def ways(
    handle: Handle, problem: ConvolutionProblem, terms: Terms, epilogue: Epilogue | None = None
) -> Iterator[Way]:
    """The knobs that a search should try, the likeliest first. An older GPU has none."""
    if applies(problem) and problem.flops >= _LEAST_FLOPS:
        device = handle.stream._ordinal
        gpu = gpu_of(device)
        kernels = (Kernel(problem, knobs, terms, epilogue) for knobs in _likeliest(problem, gpu))
        yield from direct.ways_of(kernels, device, gpu.capability)


def way(
    handle: Handle,
    problem: ConvolutionProblem,
    terms: Terms,
    choice: OwnKernel,
    epilogue: Epilogue | None = None,
) -> Way:
    """A way that was chosen before, by a search or by the caller."""
    knobs, device = Knobs(**direct.knobs_in(choice, NAME, Knobs._fields)), handle.stream._ordinal
    if not applies(problem):
        raise not_supported(
            "the small kernel needs a small forward cross-correlation over two axes, in NHWC, in "
            f"float16 or bfloat16, with one group of a multiple of {CHUNK} input channels"
        )
    if flaw := knobs.flaw(gpu_of(device)):
        raise not_supported(f"the small kernel cannot run with these knobs: {flaw}")
    return Kernel(problem, knobs, terms, epilogue).way(device)


def _pixels(problem: ConvolutionProblem) -> int:
    return math.prod(problem.y.shape) // problem.y.shape[1]


def _likeliest(problem: ConvolutionProblem, gpu: Gpu) -> list[Knobs]:
    """The tiles for which a multiprocessor reads the least."""

    def reads(tile: tuple[int, int]) -> int:
        grid = packing.blocks(_pixels(problem), tile[0]) * packing.blocks(problem.y.shape[1], tile[1])
        return packing.blocks(grid, gpu.multiprocessors) * sum(tile)

    def waits(knobs: Knobs) -> int:
        """In units of a chunk's time. Each round of reads has its latency, and each warp its sums."""
        at_once = knobs.warps * knobs.ahead
        rounds = packing.blocks(math.prod(problem.w.shape[1:]) // CHUNK, at_once)
        return rounds * (at_once + 8) + knobs.warps

    likeliest = []
    for tile in sorted(_TILES, key=reads)[:MOST_WAYS]:
        every = (Knobs(*tile, warps, ahead) for warps in range(1, 13) for ahead in range(1, 10))
        if fitting := [knobs for knobs in every if knobs.flaw(gpu) is None]:
            likeliest.append(min(fitting, key=waits))
    return likeliest


class Kernel(direct.DirectKernel[Knobs]):
    """The kernel of some knobs."""

    name, math_type = NAME, t.CUDNN_TENSOR_OP_MATH

    @property
    def knobs(self) -> dict[str, int]:
        return self.tiling._asdict()

    def runner(self, device: int) -> Runner:
        knobs, (images, filters, *y_sizes) = self.tiling, self.problem.y.shape
        pixels, groups = images * math.prod(y_sizes), packing.blocks(filters, knobs.filters)
        geometry = packing.struct(
            (pixels, filters, *self.problem.x.shape[2:]),
            *map(packing.divider, (*y_sizes, groups)),
        )
        program = Program(
            self.source,
            geometry,
            [groups * packing.blocks(pixels, knobs.pixels)],
            self._in_numpy,
            threads=WARP * knobs.warps,
            shared_memory=knobs.shared_memory,
        )
        return KernelRunner(program, device, self._array_count, self._numbers)

    @cached_property
    def source(self) -> str:
        problem, knobs = self.problem, self.tiling
        outputs_a_thread = packing.blocks(knobs.pixels * knobs.filters, WARP * knobs.warps)
        widest = next((n for n in (2, 4) if n >= outputs_a_thread), 8)
        settings = {
            **self._forward_settings,
            "Element": problem.x.dtype,
            "BFLOAT": problem.x.data_type == t.CUDNN_DATA_BFLOAT16,
            "CHANNELS": problem.x.shape[1],
            "V": math.gcd(widest, problem.y.shape[1]),
            "window": problem.w.shape[2:],
            **{name: getattr(problem.conv, name) for name in ("padding", "stride", "dilation")},
            **{name.upper(): value for name, value in knobs._asdict().items()},
        }
        return packing.source("functions.cuh epilogue.cuh small.cu", np.float32, False, settings)

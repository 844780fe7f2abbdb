"""The runner of a tiling: its source, its geometry, its grid, and its twin in NumPy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from cydnn._calls.families.common import blend
from cydnn._calls.runners import Runner
from cydnn._kernels import packing
from cydnn._kernels.launcher import KernelRunner, Program
from cydnn.runtime.layouts import Layout, packed_strides
from cydnn.tuning.depthwise.gpus import gpu_of
from cydnn.tuning.depthwise.layers import CHANNEL, DEPTH
from cydnn.tuning.depthwise.tiling import WARP, Tiling
from cydnn.tuning.epilogue import IDENTITY, Epilogue, kernel_settings
from cydnn.tuning.ways import Terms

if TYPE_CHECKING:
    from cydnn.tuning.convolution import ConvolutionProblem


@dataclass(frozen=True)
class Kernel:
    """A problem with all that decides its kernel."""

    problem: ConvolutionProblem
    tiling: Tiling
    terms: Terms
    epilogue: Epilogue | None = None

    def runner(self, device: int) -> Runner:
        """It compiles the kernel, and neither allocates nor waits."""
        tiling, layer = self.tiling, self.tiling.layer
        splits = tiling.splits(gpu_of(device).multiprocessors)
        weights = math.prod(self.problem.w.shape)
        if layer.sums_filter and self.terms.workspace_limit is not None:
            splits = max(min(splits, self.terms.workspace_limit // (4 * weights)), 1)
        grids, workspace_size, adders = [tiling.tiles[CHANNEL] * splits], 0, _adders(splits // 8)
        if layer.sums_filter and splits > 1:
            grids.append(packing.blocks(weights * adders, tiling.threads))
            workspace_size = 4 * weights * splits
        geometry = packing.struct(
            self._images([axis.source for axis in layer.axes]),
            self._images([axis.target for axis in layer.axes]),
            tiling.first,
            *map(packing.divider, tiling.tiles),
            (layer.images * math.prod(tiling.tiles[DEPTH:]), splits, layer.flips),
            packing.divider(adders),
            (self.problem.direction == "backward_data",),
        )
        program = Program(
            self.source,
            geometry,
            grids,
            self._in_numpy,
            threads=tiling.threads,
            shared_memory=tiling.shared_memory,
        )
        return KernelRunner(program, device, self._array_count, self._numbers, workspace_size)

    @cached_property
    def source(self) -> str:
        """The kernel's text. It holds no size of the problem but the window's."""
        tiling, layer, knobs = self.tiling, self.tiling.layer, self.tiling.knobs
        settings: dict[str, Any] = {
            "Element": layer.dtype,
            "V": knobs.vector,
            "CHANNELS_LAST": layer.channels_last,
            "BLOCK": tiling.threads,
            "TEAM": tiling.team,
            "BUFFERS": knobs.buffers,
            "RESIDENT": knobs.resident,
            "tile": tiling.tile,
            "patch": tiling.patch,
            "chunk": tiling.chunk,
            "phase": tiling.phases,
            "source_extent": tiling.source.extents,
        }
        for name in ("window", "step", "spread", "dilation", "spacing", "is_flat"):
            settings[name] = tuple(int(getattr(axis, name)) for axis in layer.axes)
        for side, box in (("source", tiling.source), ("target", tiling.target)):
            settings |= {f"{side}_pitch": box.pitches, f"{side}_copiers": box.copiers}
            settings |= {f"{side}_{n}".upper(): getattr(box, n) for n in ("size", "copy", "read")}
        if layer.sums_filter:
            files, own = "depthwise_tiles.cuh depthwise_filter.cu", self._filter_settings()
        else:
            files = "functions.cuh epilogue.cuh depthwise_tiles.cuh depthwise.cu"
            own = self._image_settings()
        return packing.source(files, np.float32, False, settings | own)

    def _image_settings(self) -> dict[str, Any]:
        row_pitch, lane_pitch = self.tiling.weight_pitches
        _, beta, _ = self._numbers
        return {
            **kernel_settings(self.epilogue.activation if self.epilogue else IDENTITY),
            "ROUGH": self.tiling.layer.dtype.itemsize == 2,
            "ADDS": bool(beta),
            "BIASED": self.epilogue is not None,
            "TARGET_AT": self._array_count - 1,
            "ROW_PITCH": row_pitch,
            "LANE_PITCH": lane_pitch,
        }

    def _filter_settings(self) -> dict[str, Any]:
        tiling = self.tiling
        rounds = packing.blocks(tiling.sums, tiling.shared_memory // tiling.round_bytes)
        at_once = packing.blocks(tiling.sums, rounds)
        ragged = [
            size > 1 and axis.target % (size * axis.spacing) != 0
            for axis, size in zip(tiling.layer.axes, tiling.patch, strict=True)
        ]
        return {
            "ROUND": at_once,
            "ADDERS": _adders(tiling.team // min(at_once, 16)),
            "is_ragged": tuple(map(int, ragged)),
        }

    @property
    def _array_count(self) -> int:
        if self.epilogue is None:
            return 3
        return 4 if self.epilogue.alpha2 is None else 5

    @property
    def _numbers(self) -> tuple[float, float, float]:
        """alpha, beta and the activation's coefficient."""
        if self.epilogue is None:
            return self.terms.alpha, self.terms.beta, 0.0
        return self.epilogue.alpha1, self.epilogue.alpha2 or 0.0, self.epilogue.activation.formula[1]

    def _images(self, sizes: Sequence[int]) -> list[int]:
        """An `Images`."""
        format = "NHWC" if self.tiling.layer.channels_last else "NCHW"
        image_stride, *strides = packed_strides((1, *sizes), format)
        return [*sizes, *strides, image_stride]

    def _in_numpy(self, addresses: Sequence[int], numbers: Sequence[float]) -> None:
        problem, (alpha, beta, _) = self.problem, numbers
        first, second, last = problem.layouts
        inputs, result = (first.at(addresses[0]), second.at(addresses[1])), last.at(addresses[-1])
        sums = problem._calls.expected(problem.conv, *inputs, last.shape)
        if self.epilogue is None:
            blend(result, sums, alpha, beta)
            return
        bias = Layout.packed(last.dtype, (last.shape[1], *[1] * len(last.shape[2:]))).at(addresses[2])
        total = alpha * sums + bias.astype(float)
        if beta:
            total += beta * last.at(addresses[3]).astype(float)
        blend(result, self.epilogue.activation.forward(total))


def _adders(wanted: int) -> int:
    """The threads that share one sum: a power of two, within a warp."""
    return min(1 << (max(wanted, 1).bit_length() - 1), WARP)

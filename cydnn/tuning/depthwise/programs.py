"""The runner of a tiling: its source, its geometry and its grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from cydnn._calls.generated import types as t
from cydnn._calls.runners import Runner
from cydnn._kernels import packing
from cydnn._kernels.launcher import KernelRunner, Program
from cydnn.runtime.layouts import packed_strides
from cydnn.tuning.depthwise.layers import CHANNEL, DEPTH
from cydnn.tuning.depthwise.tiling import WARP, Tiling
from cydnn.tuning.direct import DirectKernel
from cydnn.tuning.gpus import gpu_of

NAME = "depthwise"


class Kernel(DirectKernel[Tiling]):
    """The kernel of a forward pass or a data gradient, or that of a filter gradient."""

    name, math_type = NAME, t.CUDNN_FMA_MATH

    @property
    def knobs(self) -> dict[str, int]:
        return self.tiling.knobs._asdict()

    def runner(self, device: int) -> Runner:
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
        return {
            **self._forward_settings,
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

    def _images(self, sizes: Sequence[int]) -> list[int]:
        """An `Images`."""
        format = "NHWC" if self.tiling.layer.channels_last else "NCHW"
        image_stride, *strides = packed_strides((1, *sizes), format)
        return [*sizes, *strides, image_stride]


def _adders(wanted: int) -> int:
    """The threads that share one sum: a power of two, within a warp."""
    return min(1 << (max(wanted, 1).bit_length() - 1), WARP)

"""The runner of a tiling: its source, its geometry and its grids."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np

from cydnn._calls.generated import types as t
from cydnn._calls.runners import Runner
from cydnn._kernels import packing
from cydnn._kernels.launcher import KernelRunner, Program
from cydnn.runtime.layouts import packed_strides
from cydnn.tuning.direct import DirectKernel
from cydnn.tuning.gpus import gpu_of
from cydnn.tuning.narrow.tiling import WARP, Tiling

NAME = "narrow"


class Kernel(DirectKernel[Tiling]):
    """The forward kernel, or that of the filter gradient."""

    name, math_type = NAME, t.CUDNN_TENSOR_OP_MATH

    @property
    def knobs(self) -> dict[str, int]:
        return self.tiling.knobs._asdict()

    def runner(self, device: int) -> Runner:
        tiling, knobs, limit = self.tiling, self.tiling.knobs, self.terms.workspace_limit
        splits = tiling.splits(gpu_of(device).multiprocessors)
        later_grids, workspace_size = [], 0
        if tiling.layer.sums_filter:
            sums = tiling.groups * knobs.filters * tiling.team * knobs.patch
            if limit is not None:  # with yet fewer blocks, other ways would be faster
                splits = max(min(splits, limit // (4 * sums)), packing.blocks(splits, 4))
            later_grids, workspace_size = [packing.blocks(sums, 8 * knobs.warps)], 4 * sums * splits
        program = Program(
            self.source,
            self._geometry(splits),
            [tiling.groups * splits, *later_grids],
            self._in_numpy,
            threads=WARP * knobs.warps,
            shared_memory=tiling.shared_memory,
        )
        return KernelRunner(program, device, self._array_count, self._numbers, workspace_size)

    @cached_property
    def source(self) -> str:
        """The kernel's text. It holds no size of the images."""
        tiling, layer, knobs = self.tiling, self.tiling.layer, self.tiling.knobs
        is_planar = (
            layer.x_sizes[0] == layer.y_sizes[0] == layer.window[0] == 1 and not layer.padding[0]
        )
        settings: dict[str, Any] = {
            "Element": self.problem.x.dtype,
            "BFLOAT": self.problem.x.data_type == t.CUDNN_DATA_BFLOAT16,
            "FLAT": int(is_planar),
            "PLANES": layer.planes,
            "LANES": layer.lanes,
            "CHANNELS_LAST": layer.channels_last,
            "window": layer.window,
            "stride": layer.stride,
            "dilation": layer.dilation,
            "tile": tiling.tile,
            "FILTERS": knobs.filters,
            "PATCH": knobs.patch,
            "WARPS": knobs.warps,
            "RESIDENT": knobs.resident,
            "SPAN": math.gcd(knobs.width, tiling.pixels_at_once),
            "V": layer.y_vector,
            "COPY": layer.x_vector,
            "PHASE": tiling.phase,
            "PAIRS": tiling.pairs,
            "extent": tiling.extents,
            "pitch": tiling.pitches,
            "X_SIZE": tiling.x_size,
        }
        if layer.sums_filter:
            files = "narrow_tiles.cuh narrow_filter.cu"
            settings["RAGGED"] = tiling.tile_count * tiling.pixels > layer.pixels
        else:
            files = "functions.cuh epilogue.cuh narrow_tiles.cuh narrow.cu"
            settings |= self._forward_settings
        return packing.source(files, np.float32, False, settings)

    def _geometry(self, splits: int) -> bytes:
        tiling, layer = self.tiling, self.tiling.layer
        x_sizes = (*layer.x_sizes[:2], layer.x_sizes[2] * layer.lanes)
        x_image, plane_stride, *x_strides = packed_strides((1, layer.planes, *x_sizes), "NCHW")
        y_format = "NHWC" if layer.channels_last else "NCHW"
        y_image, filter_stride, *y_strides = packed_strides(
            (1, layer.filters, *layer.y_sizes), y_format
        )
        front, top, left = layer.padding
        w_first, (_, w_channel_stride, *_, w_cell_stride) = 0, self.problem.w.strides
        if self.problem.conv.mode == t.CUDNN_CONVOLUTION:
            w_first, w_cell_stride = (math.prod(layer.window) - 1) * w_cell_stride, -w_cell_stride
        ints = [
            *(*x_sizes, *x_strides, plane_stride, x_image),
            *(*layer.y_sizes, *y_strides, filter_stride, y_image),
            *(-front, -top, -left * layer.lanes - tiling.phase),
            *(layer.filters, w_first, w_channel_stride, w_cell_stride),
            *(tiling.tile_count, splits, 0),
        ]
        dividers = map(packing.divider, (*tiling.tiles, tiling.groups))
        return np.array(ints, np.int32).tobytes() + packing.struct(*dividers)

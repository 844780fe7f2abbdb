"""A depthwise problem as the kernels see it: windows that slide over a source, along four axes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cydnn._calls.generated import types as t
from cydnn._kernels.packing import VECTOR_BYTES, blocks
from cydnn.runtime.layouts import Ints

if TYPE_CHECKING:
    from cydnn.tuning.convolution import ConvolutionProblem

CHANNEL, DEPTH, HEIGHT, WIDTH = range(4)
_TYPES = (t.CUDNN_DATA_HALF, t.CUDNN_DATA_BFLOAT16, t.CUDNN_DATA_FLOAT)


class Axis(NamedTuple):
    """Element t of the target meets tap k at (t * step + k * dilation - padding) / spread.

    A stride is the `step` of a forward pass, and the `spread` of a data gradient. With a `spacing`,
    a tile holds only every so many elements, and among those the window has no dilation.
    """

    source: int
    target: int
    window: int = 1
    padding: int = 0
    step: int = 1
    spread: int = 1
    dilation: int = 1
    spacing: int = 1

    @property
    def is_flat(self) -> bool:
        return self == Axis(1, 1)

    @property
    def length(self) -> int:
        """The most elements of the target that one tile can hold."""
        return blocks(self.target, self.spacing)

    def tiles(self, size: int) -> int:
        """How many tiles of this size cover the target."""
        return blocks(self.length, size) * min(self.spacing, self.target)


class Layer(NamedTuple):
    """The source is x and the target y, except in a data gradient, where they are dy and dx."""

    axes: tuple[Axis, ...]
    images: int
    dtype: np.dtype[Any]
    channels_last: bool
    sums_filter: bool
    flips: bool

    @property
    def order(self) -> Ints:
        """The axes, from the innermost in memory."""
        return (
            (CHANNEL, WIDTH, HEIGHT, DEPTH) if self.channels_last else (WIDTH, HEIGHT, DEPTH, CHANNEL)
        )

    @property
    def taps(self) -> int:
        return math.prod(axis.window for axis in self.axes)

    def widest_vector(self, *counts: int) -> int:
        """The most elements that move in one instruction, if that must divide each of `counts`."""
        return math.gcd(VECTOR_BYTES // self.dtype.itemsize, *counts)


def layer_of(problem: ConvolutionProblem) -> Layer | None:
    """None if the problem is not depthwise, or has a type or a layout that the kernels do not take."""
    conv, x, w, y = problem.conv, problem.x, problem.w, problem.y
    is_depthwise = conv.groups == x.shape[1] == y.shape[1]
    has_one_type = x.data_type in _TYPES and x.data_type == w.data_type == y.data_type
    if not is_depthwise or not has_one_type or len(conv.stride) > 3:
        return None
    formats = [f for f in ("NCHW", "NHWC") if x.layout.is_packed(f) and y.layout.is_packed(f)]
    # Offsets within an image, and within the filter, have 32 bits. So has the number of a tile.
    counts = [math.prod(shape) for shape in (x.shape[1:], y.shape[1:], w.shape)]
    counts += [math.prod(tensor.shape) // tensor.shape[1] for tensor in (x, y)]
    if not formats or max(*counts, *conv.padding, *conv.stride, *conv.dilation) >= 1 << 30:
        return None

    channels_last, transposed = formats[0] == "NHWC", problem.direction == "backward_data"
    axes = [Axis(conv.groups, conv.groups), *[Axis(1, 1)] * (3 - len(conv.stride))]
    for n, (padding, stride) in enumerate(zip(conv.padding, conv.stride, strict=True)):
        window = w.shape[2 + n]
        dilation = conv.dilation[n] if window > 1 else 1
        if transposed:
            padding = (window - 1) * dilation - padding
            axis = Axis(y.shape[2 + n], x.shape[2 + n], window, padding, spread=stride)
        else:
            axis = Axis(x.shape[2 + n], y.shape[2 + n], window, padding, step=stride)
        is_innermost = len(axes) == WIDTH and not channels_last
        if stride == 1 and not is_innermost:
            axes.append(axis._replace(spacing=dilation))
        else:
            axes.append(axis._replace(dilation=dilation))
    flips = (conv.mode == t.CUDNN_CONVOLUTION) != transposed
    return Layer(
        tuple(axes), x.shape[0], x.dtype, channels_last, problem.direction == "backward_filter", flips
    )

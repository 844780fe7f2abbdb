"""A problem with few input channels as the kernels see it: always with three spatial axes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from cydnn._calls.generated import types as t
from cydnn.runtime.layouts import Ints

if TYPE_CHECKING:
    from cydnn.tuning.convolution import ConvolutionProblem

MOST_CHANNELS, VECTOR = 4, 8
NEEDS = (
    "the narrow kernel needs a forward pass or a filter gradient of one to four input channels in one "
    "group, in float16 or bfloat16, with packed images of under 2^30 elements each"
)


class Layer(NamedTuple):
    """`lanes` channels lie side by side in x, in each of `planes`. `channels_last` speaks of y."""

    images: int
    planes: int
    lanes: int
    filters: int
    x_sizes: Ints
    y_sizes: Ints
    window: Ints
    padding: Ints
    stride: Ints
    dilation: Ints
    channels_last: bool
    sums_filter: bool

    @property
    def taps(self) -> int:
        """The weights of one filter."""
        return self.planes * self.lanes * math.prod(self.window)

    @property
    def pixels(self) -> int:
        return self.images * math.prod(self.y_sizes)

    @property
    def x_vector(self) -> int:
        """The elements of x that move in one instruction."""
        return math.gcd(VECTOR, self.x_sizes[2] * self.lanes)

    @property
    def y_vector(self) -> int:
        return math.gcd(VECTOR, self.filters if self.channels_last else self.y_sizes[2])


def layer_of(problem: ConvolutionProblem) -> Layer | None:
    """None if the problem is not as `NEEDS` says."""
    conv, x, w, y = problem.conv, problem.x, problem.w, problem.y
    images, channels, *x_sizes = x.shape
    if problem.direction == "backward_data" or channels > MOST_CHANNELS or conv.groups > 1:
        return None
    is_half = x.data_type in (t.CUDNN_DATA_HALF, t.CUDNN_DATA_BFLOAT16)
    if not is_half or not x.data_type == w.data_type == y.data_type or len(x_sizes) > 3:
        return None
    if not all(any(map(tensor.layout.is_packed, ("NCHW", "NHWC"))) for tensor in (x, y)):
        return None
    # Offsets within an image, and within the filter, have 32 bits. So has the number of a tile.
    counts = [math.prod(shape) for shape in (x.shape[1:], y.shape[1:], w.shape, (images, *y.shape[2:]))]
    if max(counts) >= 1 << 30 or max(*conv.padding, *conv.stride, *conv.dilation) >= 1 << 16:
        return None

    def three(values: Ints, filler: int = 1) -> Ints:
        return (filler,) * (3 - len(values)) + tuple(values)

    lanes = channels if x.layout.is_packed("NHWC") else 1
    return Layer(
        images=images,
        planes=channels // lanes,
        lanes=lanes,
        filters=y.shape[1],
        x_sizes=three(x.shape[2:]),
        y_sizes=three(y.shape[2:]),
        window=three(w.shape[2:]),
        padding=three(conv.padding, 0),
        stride=three(conv.stride),
        dilation=three(conv.dilation),
        channels_last=not y.layout.is_packed("NCHW"),
        sums_filter=problem.direction == "backward_filter",
    )

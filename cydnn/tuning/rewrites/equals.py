"""The rewrites. Each gives a convolution's equal, or None if it does not apply.

A rewrite remaps x, w and y of the forward convolution. The gradients follow, since an array that is
gathered for an input can be scattered for an output, if no element stands in it twice.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from cydnn._calls.families.convolution import Convolution
from cydnn._calls.families.filter import Filter
from cydnn._calls.families.tensor import Tensor
from cydnn._calls.generated import types as t
from cydnn._kernels.packing import VECTOR_BYTES, blocks
from cydnn._kernels.remapping import Digit, Digits, Remap
from cydnn.runtime.layouts import Ints

if TYPE_CHECKING:
    from cydnn import ConvolutionProblem

FEW_CHANNELS = 4
_MERGED_GROUP = 16  # channels
_BEYOND_MEMORY = 1 << 38  # elements; a much larger copy would not even fit a grid
_TYPES = "float16", "bfloat16", "float32"


class Equal(NamedTuple):
    """A problem, and for each of its x, w and y, which of the original's it is, and how.

    If its filter has zeros that meet real data, a NaN or infinity spreads to outputs that it should
    not reach. It then spreads to all of a run of `spread` channels.
    """

    problem: ConvolutionProblem
    remaps: Mapping[str, Remap]
    roles: Mapping[str, str] = {"x": "x", "w": "w", "y": "y"}
    spread: int = 0


class _Array(NamedTuple):
    """A new x, w or y: its shape, and the rest of `Remap.of`'s arguments."""

    shape: Ints
    digits: Mapping[int, Digits] = {}
    start: Ints = ()


def _equal(
    problem: ConvolutionProblem, conv: Convolution, x: _Array, w: _Array, format: str = "NHWC"
) -> Equal:
    """The cross-correlation of these arrays. Its y is the problem's, with perhaps more channels."""
    dtype, y = problem.x.data_type, _Array(conv.output_shape(x.shape, w.shape))
    new = replace(
        problem,
        conv=conv._replace(mode=t.CUDNN_CROSS_CORRELATION),
        x=Tensor.of(x.shape, dtype, format),
        w=Filter.of(w.shape, dtype, format),
        y=Tensor.of(y.shape, dtype, format),
    )
    remaps = {
        role: Remap.of(getattr(problem, role).layout, getattr(new, role).layout, *array[1:])
        for role, array in zip("xwy", (x, w, y), strict=True)
    }
    if problem.conv.mode == t.CUDNN_CONVOLUTION:
        remaps["w"] = remaps["w"].mirrored(range(2, len(w.shape)))
    return Equal(new, remaps)


def _for_tensor_cores(problem: ConvolutionProblem, channels: int) -> int:
    multiple = VECTOR_BYTES // problem.x.dtype.itemsize
    return blocks(channels, multiple) * multiple


def is_pointwise(problem: ConvolutionProblem) -> bool:
    """Whether each pixel of y is that of x times one matrix."""
    conv = problem.conv
    return {*problem.w.shape[2:], *conv.stride, conv.groups} == {1} and not any(conv.padding)


def has_patches(problem: ConvolutionProblem) -> bool:
    """Whether no two windows overlap, and the problem is not a product of matrices as it stands."""
    conv, window = problem.conv, problem.w.shape[2:]
    reach = (d * (size - 1) + 1 for size, d in zip(window, conv.dilation, strict=True))
    return max(conv.stride) > 1 and all(r <= s for r, s in zip(reach, conv.stride, strict=True))


def _reads_all(problem: ConvolutionProblem, counts: Ints) -> bool:
    """Whether so many strides, from the start of the padding, reach the end of x."""
    axes = zip(counts, problem.conv.stride, problem.conv.padding, problem.x.shape[2:], strict=True)
    return all(count * stride - padding >= size for count, stride, padding, size in axes)


def im2col(problem: ConvolutionProblem, format: str = "NHWC", kept: int = 0) -> Equal | None:
    """Each window becomes the channels of one pixel, but along the first `kept` spatial axes."""
    conv, (images, channels, *sizes) = problem.conv, problem.x.shape
    filters, _, *window = problem.w.shape
    is_narrow = channels <= FEW_CHANNELS and math.prod(window[kept:]) > 1
    if conv.groups > 1 or (kept and (window[0] == 1 or has_patches(problem))):
        return None
    if not (is_narrow or has_patches(problem)):
        return None
    if problem.direction == "backward_data":
        tiles = has_patches(problem) and tuple(window) == conv.stride
        if not (tiles and _reads_all(problem, problem.y.shape[2:])):
            return None
    axes, counts = range(kept, len(window)), problem.y.shape[2:]
    x_taps = [Digit(window[a], {2 + a: conv.dilation[a]}) for a in axes]
    w_taps = [Digit(window[a], {2 + a: 1}) for a in axes]
    x_digits: dict[int, Digits] = {2 + a: [Digit(counts[a], {2 + a: conv.stride[a]})] for a in axes}
    w_digits: dict[int, Digits] = {2 + a: [] for a in axes}
    # The new channels follow the order of x's memory, so that neighbours are copied together.
    channel, channels_last = Digit(channels, {1: 1}), problem.x.nearest_format == "NHWC"
    for digits, taps in (x_digits, x_taps), (w_digits, w_taps):
        digits[1] = [*taps, channel] if channels_last else [channel, *taps]
    depth = _for_tensor_cores(problem, channels * math.prod(window[kept:]))
    start = (0, 0, *[0] * kept, *(-conv.padding[a] for a in axes))
    ones = (1,) * len(axes)
    return _equal(
        problem,
        conv._replace(
            padding=conv.padding[:kept] + (0,) * len(axes),
            stride=conv.stride[:kept] + ones,
            dilation=conv.dilation[:kept] + ones,
        ),
        _Array((images, depth, *sizes[:kept], *counts[kept:]), x_digits, start),
        _Array((filters, depth, *window[:kept], *ones), w_digits),
        format,
    )


def space_to_depth(problem: ConvolutionProblem) -> Equal | None:
    """Each block of a stride's size becomes the channels of one pixel, and the stride becomes 1."""
    conv, (images, channels, *_), (filters, _, *window) = problem.conv, problem.x.shape, problem.w.shape
    is_stem = channels <= FEW_CHANNELS and max(conv.stride) > 1 and not has_patches(problem)
    if not is_stem or conv.groups > 1 or max(conv.dilation) > 1:
        return None
    taps = tuple(map(blocks, window, conv.stride))
    counts = tuple(count + more - 1 for count, more in zip(problem.y.shape[2:], taps, strict=True))
    if problem.direction == "backward_data" and not _reads_all(problem, counts):
        return None
    phases = [Digit(stride, {axis: 1}) for axis, stride in enumerate(conv.stride, 2)]
    depth = _for_tensor_cores(problem, channels * math.prod(conv.stride))

    def in_blocks(outer: int, sizes: Ints, start: Ints = ()) -> _Array:
        digits = {a: [Digit(sizes[a - 2], {a: stride})] for a, stride in enumerate(conv.stride, 2)}
        return _Array((outer, depth, *sizes), {1: [*phases, Digit(channels, {1: 1})], **digits}, start)

    equal = _equal(
        problem,
        conv._replace(padding=(0,) * len(taps), stride=(1,) * len(taps)),
        in_blocks(images, counts, (0, 0, *(-padding for padding in conv.padding))),
        in_blocks(filters, taps),
    )
    grows = any(size % stride for size, stride in zip(window, conv.stride, strict=True))
    return _spreading(equal, problem, 1) if grows else equal


def _spreading(equal: Equal, problem: ConvolutionProblem, groups: int) -> Equal:
    """Note that the filter has gained zeros. Its own gradient only drops their results."""
    if problem.direction == "backward_filter":
        return equal
    return equal._replace(spread=problem.layouts[-1].shape[1] // groups)


def padding_channels(problem: ConvolutionProblem) -> Equal | None:
    """x and y gain channels of zeros, up to the multiple that tensor cores read."""
    (images, _, *sizes), given = problem.x.shape, problem.w.shape
    filters, channels = (_for_tensor_cores(problem, count) for count in given[:2])
    if (
        problem.conv.groups > 1
        or (filters, channels) == given[:2]
        or problem.x.nearest_format != "NHWC"
    ):
        return None
    x, w = _Array((images, channels, *sizes)), _Array((filters, channels, *given[2:]))
    return _equal(problem, problem.conv, x, w)


def merging_groups(problem: ConvolutionProblem) -> Equal | None:
    """Neighbouring groups become one, whose filter is 0 between them."""
    groups, (filters, channels, *window) = problem.conv.groups, problem.w.shape
    per_group = filters // groups
    merged = math.gcd(groups, max(_MERGED_GROUP // max(channels, per_group), 1))
    if merged == 1 or channels == per_group == 1:
        return None
    # One more index counts how far a filter's group is from a channel's. Only 0 is inside it.
    apart = len(problem.w.shape)
    digits = {
        0: [
            Digit(groups // merged, {0: merged * per_group}),
            Digit(merged, {0: per_group, apart: 1}),
            Digit(per_group, {0: 1}),
        ],
        1: [Digit(merged, {apart: -1}), Digit(channels, {1: 1})],
    }
    w = _Array((filters, merged * channels, *window), digits, (0,) * (apart + 1))
    equal = _equal(problem, problem.conv._replace(groups=groups // merged), _Array(problem.x.shape), w)
    return _spreading(equal, problem, groups // merged)


def to_nhwc(problem: ConvolutionProblem) -> Equal | None:
    """The same problem with the channels innermost. From NHWC to NCHW never gains."""
    equal = _equal(problem, problem.conv, _Array(problem.x.shape), _Array(problem.w.shape))
    return None if all(remap.is_needless for remap in equal.remaps.values()) else equal


def flipping(problem: ConvolutionProblem) -> Equal | None:
    """With a stride of 1, dx is the forward convolution of dy by the filter turned about."""
    conv, (filters, channels, *window) = problem.conv, problem.w.shape
    axes = zip(window, conv.dilation, conv.padding, strict=True)
    padding = tuple(dilation * (size - 1) - given for size, dilation, given in axes)
    if problem.direction != "backward_data" or max(conv.stride) > 1 or conv.groups > 1:
        return None
    if min(padding) < 0 or max(window) == 1:
        return None
    new = replace(
        problem,
        direction="forward",
        conv=conv._replace(padding=padding, mode=t.CUDNN_CROSS_CORRELATION),
        x=problem.y,
        w=Filter.of((channels, filters, *window), problem.w.data_type, problem.y.nearest_format),
        y=problem.x,
    )
    swapped = {0: [Digit(channels, {1: 1})], 1: [Digit(filters, {0: 1})]}
    w = Remap.of(problem.w.layout, new.w.layout, swapped)
    if conv.mode == t.CUDNN_CROSS_CORRELATION:
        w = w.mirrored(range(2, 2 + len(window)))
    return Equal(new, {"w": w}, {"x": "y", "w": "w", "y": "x"})


def _im2col_in_nchw(problem: ConvolutionProblem) -> Equal | None:
    return im2col(problem, "NCHW") if problem.y.format_name == "NCHW" else None


# The names are stored in saved searches.
IM2COL, IM2COL_IN_NCHW, PARTIAL_IM2COL = "im2col", "im2col in NCHW", "partial im2col"
SPACE_TO_DEPTH, PADDING, MERGING = "space-to-depth", "padding channels", "merging groups"
TO_NHWC, FLIPPING = "a copy to NHWC", "flipping"
REWRITES: dict[str, Callable[[ConvolutionProblem], Equal | None]] = {
    IM2COL: im2col,
    IM2COL_IN_NCHW: _im2col_in_nchw,
    PARTIAL_IM2COL: partial(im2col, kept=1),
    SPACE_TO_DEPTH: space_to_depth,
    PADDING: padding_channels,
    MERGING: merging_groups,
    TO_NHWC: to_nhwc,
    FLIPPING: flipping,
}


def has_plain_floats(problem: ConvolutionProblem) -> bool:
    """Whether its arrays have one of the types that our ways take, and its sums are in float32."""
    return problem.x.dtype.name in _TYPES and problem.conv.compute_type == t.CUDNN_DATA_FLOAT


def equal_of(problem: ConvolutionProblem, rewrite: str) -> Equal | None:
    """The result of the rewrite of this name, if there is one and it applies."""
    equal = REWRITES[rewrite](problem) if rewrite in REWRITES and has_plain_floats(problem) else None
    return equal if equal and equal.problem.x.layout.size <= _BEYOND_MEMORY else None

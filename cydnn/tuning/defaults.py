"""The order in which a convolution's ways are tried. With no search, the first that works runs.

The rules come from timing every way on layers of many shapes, on an H100.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from cydnn.tuning.kernels import KERNELS
from cydnn.tuning.rewrites import equals
from cydnn.tuning.rewrites.equals import FEW_CHANNELS, REWRITES, equal_of

if TYPE_CHECKING:
    from cydnn import ConvolutionProblem, FusedConvolutionProblem

# The sources of ways, beside the rewrites and our kernels.
CUBLAS, ENGINES, LEGACY, UNFUSED = "cuBLAS", "engines", "legacy", "unfused"

# Below this, more launches cost what a rewrite gains, and a kernel is not worth its compilation.
_LEAST_FLOPS = 1e8
# From so many elements in x and y, our change of layout beats the one inside cuDNN's engines.
_LARGE_IMAGES = 1 << 22
# Windows of more elements than this make im2col's copy cost more than the convolution.
_SMALL_WINDOW = 64
# From patches of so many elements, a product in NHWC pays for the copy of y.
_DEEP_PATCH = 512
# The workspace stays with the handle. A copy of more bytes may be only so many times x and y together.
_LARGE_COPY, _MOST_GROWTH = 1 << 30, 4


def order(problem: ConvolutionProblem) -> list[str]:
    """Every source of ways, the likeliest to be fast first. Some may have none for the problem."""
    return list(dict.fromkeys([*favourites(problem), ENGINES, *KERNELS, CUBLAS, *REWRITES, LEGACY]))


def favourites(problem: ConvolutionProblem) -> list[str]:
    """The sources that come before cuDNN's engines."""
    kernels = [name for name, package in KERNELS.items() if package.is_default(problem)]
    if problem.flops < _LEAST_FLOPS or not equals.has_plain_floats(problem):
        return kernels
    others = [name for name in _suggested(problem) if name == CUBLAS or _is_affordable(problem, name)]
    is_product = equals.has_patches(problem) and math.prod(problem.w.shape[1:]) > _SMALL_WINDOW
    return others + kernels if is_product else kernels + others


def _is_affordable(problem: ConvolutionProblem, rewrite: str) -> bool:
    """Whether it applies, with a copy of x that a caller who asked for no search can spare."""
    equal = equal_of(problem, rewrite)
    most_bytes = max(_LARGE_COPY, _MOST_GROWTH * (problem.x.layout.nbytes + problem.y.layout.nbytes))
    return equal is not None and equal.problem.x.layout.nbytes <= most_bytes


def _suggested(problem: ConvolutionProblem) -> list[str]:
    if problem.conv.groups > 1:
        return _for_groups(problem)
    if equals.is_pointwise(problem):
        return _for_products(problem)
    if equals.has_patches(problem):
        return _for_patches(problem)
    if problem.w.shape[1] <= FEW_CHANNELS:
        return _for_few_channels(problem)
    if problem.w.shape[0] <= FEW_CHANNELS and _is_half(problem) and equal_of(problem, equals.FLIPPING):
        return [equals.FLIPPING]
    if _is_nchw(problem):
        return _for_nchw(problem)
    return [equals.PADDING] if _is_half(problem) else []


def _is_nchw(problem: ConvolutionProblem) -> bool:
    """The arrays with the filters' channels decide, since x may have only one."""
    return problem.y.nearest_format == "NCHW"


def _is_half(problem: ConvolutionProblem) -> bool:
    return problem.x.dtype.itemsize == 2


def _alignment(problem: ConvolutionProblem, *sizes: int) -> int:
    """The bytes, up to a vector's 16, to which rows of these sizes are aligned."""
    return math.gcd(16, *(size * problem.x.dtype.itemsize for size in sizes))


def _has_aligned_planes(problem: ConvolutionProblem) -> bool:
    return _alignment(problem, math.prod(problem.y.shape[2:])) == 16


def _for_nchw(problem: ConvolutionProblem) -> list[str]:
    is_large = math.prod(problem.x.shape) + math.prod(problem.y.shape) >= _LARGE_IMAGES
    return [equals.TO_NHWC] if is_large and _is_half(problem) else []


def _for_groups(problem: ConvolutionProblem) -> list[str]:
    if not _is_half(problem) or problem.w.shape[1] == 1:
        return []
    if _is_nchw(problem):
        return [equals.MERGING, *_for_nchw(problem)]
    return [] if problem.direction == "forward" else [equals.MERGING]


def _for_products(problem: ConvolutionProblem) -> list[str]:
    """cuBLAS and cuDNN have much the same kernels, and cuBLAS chooses better in these cases."""
    if _is_nchw(problem):
        return [CUBLAS] if problem.direction == "forward" and _has_aligned_planes(problem) else []
    if _alignment(problem, *problem.w.shape[:2]) < 8:
        return [equals.PADDING]
    return [CUBLAS] if problem.direction == "backward_filter" else []


def _for_patches(problem: ConvolutionProblem) -> list[str]:
    channels, *window = problem.w.shape[1:]
    if _is_nchw(problem):
        stays = _has_aligned_planes(problem) and channels * math.prod(window) < _DEEP_PATCH
        return [equals.IM2COL_IN_NCHW if stays else equals.IM2COL]
    subsamples_few = max(window) == 1 and channels <= 64
    return [equals.IM2COL] if subsamples_few or _alignment(problem, channels) < 16 else []


def _for_few_channels(problem: ConvolutionProblem) -> list[str]:
    direction, strides, window = problem.direction, problem.conv.stride, problem.w.shape[2:]
    if direction == "backward_data":
        return [equals.SPACE_TO_DEPTH]
    if math.prod(problem.w.shape[1:]) > _SMALL_WINDOW:
        if not _is_half(problem):
            return [equals.PARTIAL_IM2COL] if direction == "forward" else []
        grows = any(size % stride for size, stride in zip(window, strides, strict=True))
        if direction == "forward" and grows and max(strides) <= 2:
            return [equals.PARTIAL_IM2COL]
        return [equals.SPACE_TO_DEPTH, equals.PARTIAL_IM2COL]
    if not _is_half(problem):
        return []
    # In NCHW, a filter's gradient is spread over the GPU by images.
    has_images = direction == "forward" or problem.x.shape[0] >= 8
    stays = _is_nchw(problem) and _has_aligned_planes(problem) and has_images
    return [equals.IM2COL_IN_NCHW if stays else equals.IM2COL]


def fused_order(problem: FusedConvolutionProblem) -> list[str]:
    """The same for a fused convolution. cuDNN's fused engines are quick in NHWC alone."""
    return list(dict.fromkeys([*_fused_favourites(problem), ENGINES, UNFUSED, *KERNELS, *REWRITES]))


def _fused_favourites(problem: FusedConvolutionProblem) -> list[str]:
    plain = problem.convolution
    first = next(iter(favourites(plain)), None)
    if first in KERNELS:
        return [first, UNFUSED]
    if plain.conv.groups > 1:
        return [UNFUSED]
    if not _is_nchw(plain):
        return [first, UNFUSED] if first else []
    if first and first not in (CUBLAS, equals.IM2COL_IN_NCHW) and problem.epilogue.alpha2 is None:
        return [first, UNFUSED]
    is_precompiled = problem.epilogue.activation.formula[0] in ("relu", "identity")
    return [] if is_precompiled and plain.flops < _LEAST_FLOPS else [UNFUSED]

"""Depthwise problems, and choices of the depthwise kernel."""

from cydnn import ConvolutionProblem
from cydnn.tuning.choices import OwnKernel
from cydnn.tuning.depthwise.tiling import Knobs

DIRECTIONS = "forward", "backward_data", "backward_filter"


def problem_of(shape, window, dtype="float32", format="NCHW", **settings):
    filter = (shape[1], 1, *window)
    return ConvolutionProblem.of(shape, filter, dtype, format, groups=shape[1], **settings)


def choice_of(tile, patch, taps=64, passes=1, buffers=1, resident=1, waves=1):
    """`tile` is (channels, depth, height, width), and `patch` is (vector, rows, columns)."""
    knobs = Knobs(*tile, *patch, taps, passes, buffers, resident, waves)
    return OwnKernel("depthwise", tuple(knobs._asdict().items()))

"""Random shapes and settings of convolutions and windows, and PyTorch's results for them."""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as T

from campaign.problems import size_of_terms

MOST_ELEMENTS, MOST_PRODUCTS = 60_000, 8_000_000
KINDS = ["any"] * 4 + ["grouped", "depthwise", "few channels", "patches", "1x1", "3x3", "one pixel"]
KINDS += ["depthwise", "few channels"]  # these have the most ways of our own
# The inputs and the output of each direction.
ROLES = {"forward": "xwy", "backward_data": "wyx", "backward_filter": "xyw"}


@dataclass
class Geometry:
    shapes: dict  # of x, w and y
    settings: dict  # stride, padding, dilation and groups
    flips: bool = False

    @property
    def ndim(self):
        return len(self.shapes["x"]) - 2

    @property
    def suits_winograd(self):
        steps = self.settings["stride"] + self.settings["dilation"]
        return set(steps) == {1} and self.shapes["w"][2:] in ((3, 3), (5, 5))

    def as_one_row(self):
        shapes = {role: (*shape[:2], 1, *shape[2:]) for role, shape in self.shapes.items()}
        neutral = {"stride": 1, "padding": 0, "dilation": 1}
        settings = {name: (value, *self.settings[name]) for name, value in neutral.items()}
        return Geometry(shapes, self.settings | settings)

    def values(self, problem, role):
        """Random values, such that y is near 1 in size."""
        scale = math.prod(self.shapes["w"][1:]) ** -0.5 if role == "w" else 1
        return problem.normal(self.shapes[role], scale)

    def compute(self, direction, a, b):
        rank, shapes = f"conv{self.ndim}d", self.shapes
        mirrored = list(range(2, 2 + self.ndim)) if self.flips else []
        if direction == "forward":
            return getattr(T, rank)(a, b.flip(mirrored), **self.settings)
        if direction == "backward_data":
            gradient = getattr(torch.nn.grad, f"{rank}_input")
            return gradient(shapes["x"], a.flip(mirrored), b, **self.settings)
        gradient = getattr(torch.nn.grad, f"{rank}_weight")
        return gradient(a, shapes["w"], b, **self.settings).flip(mirrored)

    def scale(self, direction, a, b):
        return size_of_terms(partial(self.compute, direction), a, b)


class Uneven:
    """A geometry whose x has lost some elements at each end of each axis to its padding."""

    def __init__(self, problem, whole):
        self.whole, self.suits_winograd, self.cuts = whole, whole.suits_winograd, []
        for size in whole.shapes["x"][2:]:
            total = problem.between(0, min(size - 1, 3))
            before = problem.between(0, total)
            self.cuts.append((before, total - before))
        images, channels, *space = whole.shapes["x"]
        sizes = [size - sum(cut) for size, cut in zip(space, self.cuts, strict=True)]
        self.shapes = whole.shapes | {"x": (images, channels, *sizes)}
        ends = zip(whole.settings["padding"], self.cuts, strict=True)
        padding = tuple((both + before, both + after) for both, (before, after) in ends)
        self.settings = whole.settings | {"padding": padding}

    values, scale = Geometry.values, Geometry.scale

    def compute(self, direction, a, b):
        counts = [count for cut in reversed(self.cuts) for count in cut]
        if direction == "backward_data":
            return T.pad(self.whole.compute(direction, a, b), [-count for count in counts])
        return self.whole.compute(direction, T.pad(a, counts), b)


def convolution(problem, kinds=KINDS, round_sizes=0.5, least_axes=2):
    """A geometry that is small enough for float64 on one core.

    cuDNN's own calls need two spatial axes, so a 1-D problem gets a first one of size 1.
    """
    choices = problem.pick(*kinds), problem.pick(1, 2, 2, 2, 2, 3), problem.chance(round_sizes)
    while True:
        geometry = _convolution(problem, *choices)
        if geometry.ndim < least_axes:
            geometry = geometry.as_one_row()
        sizes = {role: math.prod(shape) for role, shape in geometry.shapes.items()}
        products = sizes["y"] * math.prod(geometry.shapes["w"][1:])
        if max(sizes.values()) <= MOST_ELEMENTS and products <= MOST_PRODUCTS:
            problem.describe(**geometry.settings)
            return geometry


def _convolution(problem, kind, ndim, round_sizes):
    groups, c, k = 1, problem.channels(128, round_sizes), problem.channels(128, round_sizes)
    if kind == "grouped":
        groups = problem.pick(2, 3, 4, 8, 32)
        c, k = (problem.pick(4, problem.channels(16, round_sizes)) for _ in range(2))
    elif kind == "depthwise":
        groups, c, k = c, 1, problem.pick(1, 1, 1, 2, 3)
    elif kind in ("few channels", "patches"):
        c = problem.pick(1, 2, 3, 3, 4)
    alike = kind == "3x3" or problem.chance(0.5)
    axes = [_axis(problem, kind, ndim) for _ in range(ndim)]
    if alike:
        axes = [axes[0]] * ndim
    window, stride, padding, dilation = zip(*axes, strict=True)
    space, result = [], []
    for width, step, pad, spread in axes:
        reach = spread * (width - 1) + 1 - 2 * pad
        count = 1 if kind == "one pixel" else problem.size((70, 18, 7)[ndim - 1])
        space.append(max(reach + (count - 1) * step + problem.pick(0, problem.between(0, step - 1)), 1))
        result.append((space[-1] - reach) // step + 1)
    n = problem.size(problem.pick(4, 4, 33))
    shapes = {
        "x": (n, groups * c, *space),
        "w": (groups * k, c, *window),
        "y": (n, groups * k, *result),
    }
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return Geometry(shapes, settings)


def _axis(problem, kind, ndim):
    """The window, stride, padding and dilation of one axis."""
    pick = problem.pick
    if kind == "patches":
        width = pick(2, 3, 4, 7, 14, 16) if ndim < 3 else pick(2, 4)
        return width, width, 0, 1
    if kind == "1x1":
        return 1, pick(1, 1, 2), 0, 1
    if kind == "3x3":
        return 3, 1, pick(0, 1, 1), 1
    if kind == "depthwise":
        width = pick(3, 4, 5, 7, 9, 13, 31) if ndim < 3 else pick(3, 5)
        return width, pick(1, 1, 2), pick(width // 2, width // 2, 0), pick(1, 1, 1, 2)
    width = pick(1, 2, 3, 3, 5, 7)
    padding = pick(0, 0, width // 2) if kind == "one pixel" else pick(0, width // 2, pick(1, 2, 3))
    return width, pick(1, 1, 2, 3), padding, pick(1, 1, 1, 2, 3)


def pooling(problem, ndim, round_sizes=False):
    """The shape of an input, and its window, stride and padding."""
    window = tuple(problem.pick(1, 2, 3, 3, 5) for _ in range(ndim))
    stride = tuple(problem.pick(1, 2, 3, width) for width in window)
    padding = tuple(problem.between(0, width // 2) for width in window)
    space = [width - 1 + problem.size((40, 12, 4)[ndim - 1]) for width in window]
    return (problem.size(4), problem.channels(33, round_sizes), *space), window, stride, padding

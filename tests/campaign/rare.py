"""Plain and fused convolutions by the ways that the other families' shapes seldom or never reach."""

import math
from functools import partial
from unittest import mock

import cydnn
from campaign import convolutions, fusions, geometry
from campaign.problems import FLOATS, HALVES
from cydnn.tuning import small
from cydnn.tuning.rewrites import splitting


def in_pieces(problem, fill):
    """Under a limit on elements that is lowered to a part of the problem's."""
    shapes = geometry.convolution(problem)
    fill(problem, shapes, problem.pick(*FLOATS), problem.pick("NCHW", "NHWC"))
    elements = max(math.prod(shapes.shapes[role]) for role in "xy")
    limit = max(elements // problem.pick(2, 3, 5), 2)
    problem.describe(limit=limit)
    lowered = mock.patch.multiple(splitting, MAX_ELEMENTS=limit, PIECE_ELEMENTS=limit // 2)
    problem.run = lowered(problem.run)


def by_small_kernel(problem, fill):
    """With random knobs, on the problems that it takes."""
    while True:
        shapes = geometry.convolution(problem, ["any", "1x1", "3x3", "one pixel"], round_sizes=0.8)
        if shapes.ndim == 2 and shapes.shapes["x"][1] % small.CHUNK == 0:
            break
        problem.words.clear()
    problem.irregular = False
    choices = {"modes": ["cross_correlation"], "math_types": ["default", "tensor_op"]}
    fill(problem, shapes, problem.pick(*HALVES), "NHWC", **choices)
    knobs = {
        "pixels": problem.pick(16, 32),
        "filters": problem.pick(8, 16, 32),
        "warps": problem.between(1, 8),
        "ahead": problem.between(1, 2),
    }
    problem.describe(**knobs)
    run, choice = problem.run, cydnn.OwnKernel(small.NAME, tuple(knobs.items()))
    problem.run = lambda handle, way: run(handle, choice)


def draw(problem):
    in_any_direction = partial(convolutions.fill, direction=problem.in_turn(list(geometry.ROLES)))
    way, fill = problem.in_turn(
        [
            (in_pieces, in_any_direction),
            (in_pieces, fusions.fill),
            (by_small_kernel, convolutions.fill),
            (by_small_kernel, fusions.fill),
        ]
    )
    way(problem, fill)

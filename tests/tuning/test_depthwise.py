"""The depthwise kernels against PyTorch. On the reference device, the emulator runs their source."""

import numpy as np
import pytest

from cydnn import FusedConvolutionProblem
from cydnn.tuning import depthwise
from cydnn.tuning.ways import Terms
from support.depthwise import DIRECTIONS, choice_of, problem_of
from support.direct import Guarded, by_torch, check, run, whole_numbers

LAYERS = {
    "plain": dict(shape=(3, 16, 9, 16), window=(3, 3), dtype="bfloat16", padding=1),
    "odd": dict(shape=(2, 5, 11, 13), window=(4, 5), dtype="float16", stride=(2, 3), padding=(5, 1)),
    "dilated": dict(
        shape=(1, 6, 17, 12), window=(3, 2), dilation=(4, 3), padding=2, mode="convolution"
    ),
    "3-D": dict(shape=(2, 54, 4, 5, 6), window=(3, 2, 3), dtype="float16", stride=(2, 1, 1), padding=1),
    "sparse": dict(shape=(2, 2, 3, 4, 8), window=(3, 3, 1), dilation=9, padding=(9, 9, 0)),
    "long": dict(shape=(2, 8, 1, 150), window=(1, 75), dtype="bfloat16", padding=(0, 37)),
}


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("layer", "format"),
    [
        ("odd", "NCHW"),
        ("odd", "NHWC"),
        ("dilated", "NCHW"),
        ("dilated", "NHWC"),
        ("3-D", "NHWC"),
        ("long", "NCHW"),
        ("sparse", "NCHW"),
    ],
)
def test_the_default_matches_pytorch(torch, handle, emulated, rng, layer, format, direction):
    problem = problem_of(**LAYERS[layer], format=format, direction=direction)
    check(torch, handle, rng, problem, next(depthwise.ways(handle, problem, Terms())))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("format", "choice"),
    [
        ("NHWC", choice_of((8, 1, 4, 6), (4, 2, 2), taps=10, passes=4, buffers=2)),
        ("NCHW", choice_of((5, 1, 6, 8), (1, 2, 4), taps=5, passes=3)),
    ],
)
def test_tiles_and_chunks_that_divide_nothing(torch, handle, emulated, rng, format, choice, direction):
    settings = dict(stride=2, dilation=(3, 1), padding=(4, 3), direction=direction)
    problem, terms = (
        problem_of((3, 12, 21, 20), (5, 5), "bfloat16", format, **settings),
        Terms(16, 0.5, -2),
    )
    check(torch, handle, rng, problem, depthwise.way(handle, problem, terms, choice), terms)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_numpy_twin_matches_pytorch_for_every_way(torch, cpu_handle, rng, direction):
    problem, terms = problem_of(**LAYERS["odd"], direction=direction), Terms(alpha=2, beta=0.5)
    for way in depthwise.ways(cpu_handle, problem, terms):
        check(torch, cpu_handle, rng, problem, way, terms)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("format", ["NCHW", "NHWC"])
def test_every_way_matches_pytorch(torch, gpu_handle, rng, format, direction):
    problem = problem_of((9, 40, 30, 28), (5, 5), "float16", format, padding=2, direction=direction)
    for way in depthwise.ways(gpu_handle, problem, Terms()):
        check(torch, gpu_handle, rng, problem, way)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_an_infinity_reaches_only_the_windows_that_hold_it(handle, emulated, direction):
    # The patches overhang the image, and the stride leaves some of x in no window.
    problem = problem_of((1, 2, 12, 12), (3, 3), stride=2, direction=direction)
    choice = choice_of((2, 1, 8, 8), (1, 4, 4))
    values = [np.ones(layout.shape) for layout in problem.layouts[:2]]
    image = values[1 if direction == "backward_data" else 0]
    image[0, 0, -2, -2] = image[0, 1, -1, -1] = np.inf
    arrays = [Guarded(handle, *pair) for pair in zip(problem.layouts, [*values, np.nan], strict=True)]
    got = run(handle, depthwise.way(handle, problem, Terms(), choice).build(), arrays)
    infinite = np.zeros(got.shape, bool)
    if direction == "backward_data":
        infinite[0, 0, 6:9, 6:9] = infinite[0, 1, 8:11, 8:11] = True
    else:
        infinite[0, 0, -1, -1] = True
    assert not np.isnan(got).any()
    np.testing.assert_array_equal(np.isinf(got), infinite)


@pytest.mark.parametrize("source", ["kernel", "twin"])
@pytest.mark.parametrize(
    ("format", "activation", "residual"),
    [("NHWC", "swish", None), ("NCHW", "relu", "apart"), ("NHWC", "clipped_relu", "in place")],
)
def test_the_epilogue_is_fused(request, torch, handle, rng, source, format, activation, residual):
    if source == "kernel":
        request.getfixturevalue("emulated")
    settings = dict(activation=activation, coef=1.5, residual=bool(residual), alpha1=0.25, alpha2=-0.5)
    fused = FusedConvolutionProblem.of(
        (9, 6, 7, 10), (6, 1, 3, 3), "float16", format, groups=6, padding=1, **settings
    )
    problem, values = fused.convolution, whole_numbers(rng, fused.layouts[:-1])
    arrays = [Guarded(handle, *pair) for pair in zip(fused.layouts, [*values, np.nan], strict=True)]
    if residual == "in place":
        arrays[-1] = arrays[-2]
    got = run(handle, next(depthwise.ways(handle, problem, Terms(), fused.epilogue)).build(), arrays)
    total = (
        0.25 * by_torch(torch, problem, *values[:2]) + values[2] - (0.5 * values[3] if residual else 0)
    )
    expected = {
        "swish": total / (1 + np.exp(-1.5 * total)),
        "relu": np.maximum(total, 0),
        "clipped_relu": np.clip(total, 0, 1.5),
    }
    np.testing.assert_allclose(got, expected[activation], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("limit", [0, 1200])
def test_the_filter_gradient_keeps_to_a_workspace_limit(torch, handle, emulated, rng, limit):
    problem = problem_of(**{**LAYERS["plain"], "shape": (40, 16, 9, 16)}, direction="backward_filter")
    assert next(depthwise.ways(handle, problem, Terms())).build().workspace_size > limit
    terms = Terms(deterministic=True, workspace_limit=limit)
    check(torch, handle, rng, problem, next(depthwise.ways(handle, problem, terms)), terms)

"""The kernels for few input channels against PyTorch. With no GPU, the emulator runs them."""

from dataclasses import replace

import numpy as np
import pytest

import cydnn
from cydnn import ConvolutionProblem, FusedConvolutionProblem
from cydnn.tuning import narrow
from cydnn.tuning.choices import OwnKernel
from cydnn.tuning.gpus import Gpu
from cydnn.tuning.narrow.tiling import Knobs
from cydnn.tuning.ways import Terms
from support.direct import Guarded, by_torch, check, run, whole_numbers

DIRECTIONS = "forward", "backward_filter"
LAYERS = {
    "stem": dict(input=(2, 3, 18, 32), filter=(40, 3, 7, 7), padding=3, stride=2),
    "odd": dict(
        input=(3, 4, 11, 13), filter=(5, 4, 3, 2), padding=(4, 1), dilation=(2, 3), stride=(3, 1)
    ),
    "3-D": dict(input=(1, 2, 4, 5, 6), filter=(6, 2, 3, 2, 3), padding=1, mode="convolution"),
}


def problem_of(layer, dtype="float16", format="NHWC", **settings):
    return ConvolutionProblem.of(**{**LAYERS[layer], **settings}, dtype=dtype, format=format)


def choice_of(tile=(1, 4, 8), filters=32, patch=32, warps=2, resident=1):
    return OwnKernel("narrow", tuple(Knobs(*tile, filters, patch, warps, resident)._asdict().items()))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_default_matches_pytorch(torch, handle, emulated, rng, layer, format, direction):
    dtype = "bfloat16" if layer == "stem" else "float16"
    problem = problem_of(layer, dtype, format, direction=direction)
    check(torch, handle, rng, problem, next(narrow.ways(handle, problem, Terms())))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_mixed_formats_and_tiles_that_divide_nothing(torch, handle, emulated, rng, direction):
    problem = problem_of("stem", filter=(36, 3, 3, 3), filter_format="NCHW", direction=direction)
    problem, terms = replace(problem, y=problem.y.packed("NCHW")), Terms(16, 0.5, -2)
    choice = choice_of((1, 4, 24), filters=16, warps=3)
    check(torch, handle, rng, problem, narrow.way(handle, problem, terms, choice), terms)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_numpy_twin_matches_pytorch_for_every_way(torch, cpu_handle, rng, direction):
    problem, terms = problem_of("odd", direction=direction), Terms(alpha=2, beta=0.5)
    for way in narrow.ways(cpu_handle, problem, terms):
        check(torch, cpu_handle, rng, problem, way, terms)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("format", ["NCHW", "NHWC"])
def test_every_way_matches_pytorch(torch, gpu_handle, rng, format, direction):
    problem = problem_of("stem", "bfloat16", format, input=(9, 3, 150, 208), direction=direction)
    for way in narrow.ways(gpu_handle, problem, Terms()):
        check(torch, gpu_handle, rng, problem, way)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_an_infinity_reaches_only_the_windows_that_hold_it(torch, handle, emulated, direction):
    # The taps are padded, the tiles overhang the image, and the last column of x is in no window.
    problem = problem_of(
        "stem", input=(1, 3, 13, 12), filter=(8, 3, 3, 3), padding=0, direction=direction
    )
    values = [np.ones(layout.shape) for layout in problem.layouts[:2]]
    values[0][0, 2, 4, 4] = values[0][0, 0, -1, -2] = values[0][0, 1, 7, -1] = np.inf
    arrays = [Guarded(handle, *pair) for pair in zip(problem.layouts, [*values, np.nan], strict=True)]
    got = run(handle, narrow.way(handle, problem, Terms(), choice_of()).build(), arrays)
    np.testing.assert_array_equal(got, by_torch(torch, problem, *values))
    assert np.isinf(got).any()
    assert np.isfinite(got).any()


@pytest.mark.parametrize(
    ("format", "activation", "residual"),
    [("NHWC", "swish", None), ("NCHW", "relu", "apart"), ("NHWC", "relu", "in place")],
)
def test_the_epilogue_is_fused(torch, handle, emulated, rng, format, activation, residual):
    settings = dict(activation=activation, residual=bool(residual), alpha1=0.25, alpha2=-0.5)
    fused = FusedConvolutionProblem.of((3, 1, 7, 10), (40, 1, 3, 3), "float16", format, **settings)
    problem, values = fused.convolution, whole_numbers(rng, fused.layouts[:-1])
    arrays = [Guarded(handle, *pair) for pair in zip(fused.layouts, [*values, np.nan], strict=True)]
    if residual == "in place":
        arrays[-1] = arrays[-2]
    got = run(handle, narrow.way(handle, problem, Terms(), choice_of(), fused.epilogue).build(), arrays)
    total = 0.25 * by_torch(torch, problem, *values[:2]) + values[2]
    if residual:
        total -= 0.5 * values[3]
    expected = total / (1 + np.exp(-total)) if activation == "swish" else np.maximum(total, 0)
    np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-6)


def test_the_filter_gradient_keeps_to_a_workspace_limit(torch, handle, emulated, rng):
    problem = problem_of("stem", "bfloat16", direction="backward_filter")
    limit = next(narrow.ways(handle, problem, Terms())).build().workspace_size - 1
    terms = Terms(deterministic=True, workspace_limit=limit)
    check(torch, handle, rng, problem, next(narrow.ways(handle, problem, terms)), terms)
    terms = Terms(workspace_limit=limit // 5)
    with pytest.raises(cydnn.OutOfMemoryError, match="needs a workspace"):
        next(narrow.ways(handle, problem, terms)).runner(terms)


@pytest.mark.parametrize(
    "settings",
    [
        dict(dtype="float32"),
        dict(direction="backward_data"),
        dict(input=(2, 5, 18, 32), filter=(8, 5, 3, 3)),
        dict(filter=(3, 1, 3, 3), groups=3),
        dict(input=(1, 3, 1 << 15, 1 << 15)),
        dict(input=(1, 3, 4000, 4000), dilation=500),
    ],
)
def test_other_problems_are_left_to_other_ways(cpu_handle, settings):
    problem = problem_of("stem", **settings)
    assert not narrow.applies(problem)
    assert not narrow.is_default(problem)
    assert not list(narrow.ways(cpu_handle, problem, Terms()))
    with pytest.raises(cydnn.NotSupportedError, match="narrow kernel"):
        narrow.way(cpu_handle, problem, Terms(), choice_of())


def test_only_large_layers_with_long_stores_are_the_default():
    assert narrow.applies(problem_of("stem"))
    assert not narrow.is_default(problem_of("stem"))
    assert narrow.is_default(problem_of("stem", input=(32, 3, 224, 224)))
    assert not narrow.is_default(problem_of("stem", format="NCHW", input=(32, 3, 226, 226)))


def test_fma_math_forbids_it(cpu_handle):
    # Each further way would start a compilation.
    (way,) = narrow.ways(cpu_handle, problem_of("stem", math_type="fma"), Terms())
    with pytest.raises(cydnn.NotSupportedError, match="forbids tensor cores"):
        way.runner(Terms())


def test_a_gpu_without_the_instructions_has_no_way(cpu_handle, monkeypatch):
    monkeypatch.setattr(narrow, "gpu_of", lambda device: Gpu((7, 5), 40, 1024, 64 << 10))
    assert not list(narrow.ways(cpu_handle, problem_of("stem"), Terms()))
    with pytest.raises(cydnn.NotSupportedError, match=r"capability 8\.0"):
        narrow.way(cpu_handle, problem_of("stem"), Terms(), choice_of())


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        (OwnKernel("narrow"), "knobs are depth, height"),
        (choice_of(warps=2.0), "must be an int"),
        (choice_of(warps=0), "from 1 to"),
        (choice_of((2, 4, 8)), "must be 1 where"),
        (choice_of(filters=48), "multiples of 8, 32 and 16"),
        (choice_of((1, 3, 8)), "multiple of 32"),
        (choice_of(filters=256), "filters times patch"),
        (choice_of(filters=128), "a thread for each"),
        (choice_of(warps=32), "too many"),
        (choice_of((1, 512, 512)), "shared memory"),
    ],
)
def test_bad_knobs_are_refused(cpu_handle, choice, cause):
    with pytest.raises(cydnn.NotSupportedError, match=cause):
        narrow.way(cpu_handle, problem_of("stem"), Terms(), choice)

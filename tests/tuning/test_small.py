"""The kernel for small layers against PyTorch. With no GPU, the emulator runs it."""

import numpy as np
import pytest

import cydnn
from cydnn import ConvolutionProblem, FusedConvolutionProblem
from cydnn.tuning import small
from cydnn.tuning.choices import OwnKernel
from cydnn.tuning.ways import Terms
from support.direct import Guarded, by_torch, check, run, whole_numbers


def problem_of(input=(2, 64, 9, 7), filter=(24, 64, 3, 3), dtype="float16", format="NHWC", **settings):
    return ConvolutionProblem.of(input, filter, dtype, format, **settings)


def choice_of(pixels=32, filters=16, warps=4, ahead=2):
    return OwnKernel("small", tuple(small.Knobs(pixels, filters, warps, ahead)._asdict().items()))


def test_every_way_matches_pytorch(torch, handle, emulated, rng):
    problem = problem_of(dtype="bfloat16", padding=1)
    ways = list(small.ways(handle, problem, Terms()))
    assert len(ways) == small.MOST_WAYS
    for way in ways:
        check(torch, handle, rng, problem, way)


@pytest.mark.parametrize("filter", [(21, 64, 2, 3), (6, 64, 1, 1)])
def test_tiles_and_chunks_that_divide_nothing(torch, handle, emulated, rng, filter):
    problem = problem_of(filter=filter, padding=(0, 3), stride=(2, 1), dilation=(3, 2))
    terms = Terms(16, 0.5, -2)
    check(torch, handle, rng, problem, small.way(handle, problem, terms, choice_of(warps=5)), terms)


def test_the_epilogue_is_fused_in_place(torch, handle, emulated, rng):
    settings = dict(residual=True, alpha1=0.25, alpha2=-0.5)
    fused = FusedConvolutionProblem.of((1, 32, 7, 7), (40, 32, 1, 1), "float16", "NHWC", **settings)
    problem, values = fused.convolution, whole_numbers(rng, fused.layouts[:-1])
    values[0][0, 5, -1, -1] = np.nan
    arrays = [Guarded(handle, *pair) for pair in zip(fused.layouts, values, strict=False)]
    way = small.way(handle, problem, Terms(), choice_of(32, 32, 1, 1), fused.epilogue)
    total = 0.25 * by_torch(torch, problem, *values[:2]) + values[2] - 0.5 * values[3]
    np.testing.assert_array_equal(run(handle, way.build(), [*arrays, arrays[-1]]), np.maximum(total, 0))


@pytest.mark.parametrize(
    "settings",
    [
        dict(dtype="float32"),
        dict(format="NCHW"),
        dict(filter_format="NCHW"),
        dict(direction="backward_filter"),
        dict(mode="convolution"),
        dict(filter=(24, 32, 3, 3), groups=2),
        dict(input=(2, 48, 9, 7), filter=(24, 48, 3, 3)),
        dict(input=(64, 64, 56, 56)),
    ],
)
def test_other_problems_are_left_to_other_ways(cpu_handle, settings):
    problem = problem_of(**settings)
    assert not list(small.ways(cpu_handle, problem, Terms()))
    with pytest.raises(cydnn.NotSupportedError, match="small kernel needs"):
        small.way(cpu_handle, problem, Terms(), choice_of())


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        (choice_of(pixels=24), "multiple of 16"),
        (choice_of(ahead=0), "positive"),
        (choice_of(ahead=50), "registers"),
    ],
)
def test_bad_knobs_are_refused(cpu_handle, choice, cause):
    with pytest.raises(cydnn.NotSupportedError, match=cause):
        small.way(cpu_handle, problem_of(), Terms(), choice)

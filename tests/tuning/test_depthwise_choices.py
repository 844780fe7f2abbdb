"""Which problems the depthwise kernels take, and with which knobs."""

from dataclasses import replace

import pytest

from cydnn import ConvolutionProblem
from cydnn._calls.families.tensor import Tensor
from cydnn.runtime import compiler
from cydnn.runtime.errors import NotSupportedError
from cydnn.tuning import depthwise
from cydnn.tuning.choices import OwnKernel, choice_from
from cydnn.tuning.depthwise import rules
from cydnn.tuning.depthwise.layers import layer_of
from cydnn.tuning.depthwise.programs import Kernel
from cydnn.tuning.gpus import SMALLEST
from cydnn.tuning.ways import Terms
from support.depthwise import DIRECTIONS, choice_of, problem_of

SMALL = problem_of((2, 8, 12, 12), (3, 3), "float16", "NHWC")
FITTING = choice_of((8, 1, 4, 4), (2, 2, 2))


def default_kernel(problem):
    return Kernel(problem, next(rules.tilings(layer_of(problem), SMALLEST)), Terms())


@pytest.mark.parametrize(
    "problem",
    [
        ConvolutionProblem.of((2, 8, 9, 9), (8, 2, 3, 3), groups=4),
        ConvolutionProblem.of((2, 8, 9, 9), (16, 1, 3, 3), groups=8),
        problem_of((2, 8, 9, 9), (3, 3), "float64"),
        problem_of((1, 64, 4096, 4096), (3, 3)),
        replace(SMALL, y=SMALL.y.packed("NCHW")),
        replace(SMALL, x=Tensor.of(SMALL.x.shape, "float16", strides=(2304, 1, 192, 16))),
    ],
    ids=["groups", "a multiplier", "float64", "a huge image", "two formats", "gaps"],
)
def test_other_problems_are_left_alone(cpu_handle, problem):
    assert not depthwise.applies(problem)
    assert not depthwise.is_default(problem)
    assert not list(depthwise.ways(cpu_handle, problem, Terms()))
    with pytest.raises(NotSupportedError, match="one filter for each channel"):
        depthwise.way(cpu_handle, problem, Terms(), FITTING)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("format", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    "layer",
    [
        dict(shape=(1, 1, 1, 1), window=(1, 1)),
        dict(shape=(4096, 256, 64, 64), window=(3, 3), padding=1),
        dict(shape=(2, 64, 56, 56), window=(51, 51), padding=25),
        dict(shape=(2, 64, 65, 65), window=(3, 3), padding=36, dilation=36),
        dict(shape=(2, 64, 65, 65), window=(3, 3), padding=8, dilation=8, stride=2),
        dict(shape=(2, 64, 64, 64), window=(16, 16), stride=16),
        dict(shape=(2, 64, 1, 9000), window=(1, 1024), padding=(0, 1023)),
        dict(shape=(2, 64, 20, 20, 20), window=(9, 9, 9), padding=4, stride=2),
    ],
    ids=str,
)
def test_extreme_layers_fit_the_smallest_gpu(layer, format, direction):
    assert depthwise.applies(problem_of(**layer, format=format, direction=direction))


def test_only_large_layers_are_worth_a_compilation():
    assert depthwise.is_default(problem_of((32, 96, 56, 56), (7, 7), padding=3))
    assert depthwise.applies(SMALL)
    assert not depthwise.is_default(SMALL)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_new_batch_size_compiles_nothing(direction):
    problems = [problem_of((n, 24, 14, 14), (5, 5), direction=direction) for n in (1, 7, 512)]
    assert len({default_kernel(problem).source for problem in problems}) == 1


@pytest.mark.parametrize("capability", [(7, 5), (12, 0)])
@pytest.mark.parametrize("direction", ["forward", "backward_filter"])
def test_the_kernels_compile_for_the_oldest_and_newest_gpus(capability, direction):
    if 10 * capability[0] > max(compiler.targets()):
        pytest.skip("needs an NVRTC that compiles for that GPU")
    problem = problem_of((2, 8, 8, 8), (3, 3), "bfloat16", "NHWC", direction=direction)
    assert compiler.compile_source(default_kernel(problem).source, "run", capability).cubin


def test_a_search_gets_distinct_choices_that_can_be_saved(cpu_handle):
    problem = problem_of((8, 96, 28, 28), (5, 5), padding=2)
    choices = [way.choice for way in depthwise.ways(cpu_handle, problem, Terms())]
    assert len(set(choices)) == len(choices) >= 4
    for choice in choices:
        assert (
            depthwise.way(cpu_handle, problem, Terms(), choice_from(choice._record())).choice == choice
        )


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        (FITTING._replace(kernel="pointwise"), "no kernel named 'pointwise'"),
        (OwnKernel("depthwise"), "knobs are channels, depth"),
        (OwnKernel("depthwise", (*FITTING.knobs, ("speed", 11))), "knobs are channels, depth"),
        (choice_of((8, 1, 4, 4.0), (2, 2, 2)), "must be an int"),
        (choice_of((8, 1, 4, 0), (2, 2, 2)), "from 1 to"),
        (choice_of((8, 1, 4, 1 << 40), (2, 2, 2)), "from 1 to"),
        (choice_of((8, 1, 4, 4), (2, 2, 2), buffers=3), "buffers must be"),
        (choice_of((6, 1, 4, 4), (3, 2, 2)), "vector must divide 8"),
        (choice_of((8, 1, 4, 5), (2, 2, 2)), "whole patches"),
        (choice_of((8, 2, 4, 4), (2, 2, 2)), "an axis that the problem lacks"),
        (choice_of((8, 1, 64, 64), (2, 2, 2)), "threads are too many"),
        (choice_of((8, 1, 32, 32), (2, 32, 32)), "patch is too large"),
        (choice_of((8, 1, 128, 128), (2, 8, 8)), "bytes of shared memory"),
        (choice_of((8, 1, 80, 80), (2, 2, 2), passes=999), "too large for its threads"),
    ],
)
def test_bad_knobs_are_refused_with_the_cause(cpu_handle, choice, cause):
    with pytest.raises(NotSupportedError, match=cause):
        depthwise.way(cpu_handle, SMALL, Terms(), choice)

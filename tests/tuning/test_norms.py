"""Every way of a `NormalizationProblem` gives PyTorch's values, and a winner serves `functional`."""

import numpy as np
import pytest

import cydnn
from cydnn import functional as F
from support import assert_close

of = cydnn.NormalizationProblem.of
BY_ROWS, BY_CHANNELS = (cydnn.OwnKernel(f"norm by {part}") for part in ("rows", "channels"))
IMAGES = 4, 16, 5, 6

# Those that cuDNN has engines for, and some that it has not.
FOR_CUDNN = {
    "layer": {"norm": "layer", "input": (4, 6, 64), "dtype": "float16", "parameter_dtype": "float32"},
    "rms": {"norm": "rms", "input": (24, 64)},
    "instance": {"norm": "group", "input": IMAGES, "format": "NHWC", "groups": 16},
    "batch": {"norm": "batch", "input": IMAGES, "dtype": "float16", "format": "NHWC"},
}
CASES = FOR_CUDNN | {
    "rms with a bias": {"norm": "rms", "input": (7, 13), "bias": True},
    "group": {"norm": "group", "input": (3, 6, 7), "groups": 2, "bias": False},
    "tall batch": {"norm": "batch", "input": (700, 6)},  # whose blocks share sums in the workspace
    "bare batch": {"norm": "batch", "input": (9, 5, 3), "dtype": "float64", "weight": False},
}


def check_ways(handle, rng, keywords, direction, is_wanted):
    """Run the ways whose choice is wanted, on poisoned outputs. Returns how many there were."""
    from support.norms import by_pytorch

    problem = of(**keywords, direction=direction, statistics=True)
    arrays = {
        name: cydnn.empty(x.shape, x.dtype, format=x.format, device=handle.device)
        for name, x in zip(problem.operands, problem.layouts, strict=True)
    }
    given = {name: arrays[name] for name in ("x", "weight", "bias", "dy") if name in arrays}
    for array in given.values():
        array.copy_from((rng.standard_normal(array.shape) + 1).astype(array.dtype))
    right = by_pytorch(problem, **{name: array.to_host() for name, array in given.items()})
    outputs = [operand.name for operand in problem._operands if operand.written]
    for name in arrays.keys() - {*given, *outputs}:
        arrays[name].copy_from(right[name].astype(arrays[name].dtype))
    ways = problem._ways(handle, cydnn.tuning.ways.Terms())
    choices = [way.choice for way in ways if is_wanted(way.choice)]
    for choice in choices:
        for name in outputs:
            arrays[name].fill(np.nan)
        problem.plan(handle, choice)(*arrays.values())
        for name in outputs:
            assert_close(arrays[name], right[name], problem.tolerance)
    return len(choices)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("case", CASES)
def test_each_of_our_kernels_gives_pytorchs_values(handle, torch, rng, case, direction):
    assert check_ways(handle, rng, CASES[case], direction, lambda choice: choice._is_ours())


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("case", FOR_CUDNN)
def test_the_graph_for_cudnn_means_the_same(cpu_handle, torch, rng, case, direction):
    assert check_ways(cpu_handle, rng, CASES[case], direction, lambda choice: not choice._is_ours())


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("case", CASES)
def test_a_searchs_check_passes_our_kernels(cpu_handle, case, direction):
    problem = of(**CASES[case], direction=direction)
    assert of(**problem._keywords()) == problem
    assert all(row.ok for row in problem.search(cpu_handle, check=True))


def test_a_search_ranks_engines_beside_our_kernel(handle):
    results = of(**FOR_CUDNN["layer"]).search(handle, check=True, time_budget=3)
    assert {type(row.choice) for row in results} == {cydnn.Engine, cydnn.OwnKernel}
    assert next(row for row in results if row.choice == BY_ROWS).ok


def test_a_winner_serves_the_function(cpu_handle):
    problem, x = of("group", IMAGES, groups=4, weight=False), cydnn.zeros(IMAGES, device="cpu")

    def serving():
        F.group_norm(x, 4, handle=cpu_handle)
        return [row.choice for kept, row in cpu_handle.plans if kept == problem]

    assert serving() == [BY_ROWS]
    rows = sorted(problem.search(cpu_handle), key=lambda row: row.choice != BY_CHANNELS)
    cydnn.tuning.winners.record(cpu_handle, problem, rows)
    assert serving() == [BY_CHANNELS]


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"norm": "instance"}, "norm must be"),
        ({"input": (4, 0)}, "no size of 0"),
        ({"norm": "batch", "input": 4}, r"must be \(N, C"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"format": "NHWC"}, "row-major"),
        ({"groups": 2}, "no other norm takes them"),
        ({"norm": "group"}, "needs groups"),
        ({"norm": "group", "groups": 3}, "3 groups do not divide the 16 channels"),
        ({"parameter_dtype": "float16"}, "must be float32, not float16"),
        ({"epsilon": -1}, "epsilon must"),
        ({"direction": "backward", "weight": False, "bias": True}, "only with that of a weight"),
    ],
)
def test_mistakes_are_named(keywords, words):
    with pytest.raises(cydnn.Error, match=words):
        of(**{"norm": "layer", "input": IMAGES} | keywords)

import numpy as np
import pytest

import cydnn
from cydnn import GemmProblem, capi
from cydnn.tuning.choices import choice_from
from support import FLOATS, assert_close
from support.products import E4M3, E5M2, random


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("transpose", ["NN", "NT", "TN", "TT"])
def test_a_plan_multiplies_the_arrays_as_they_are_stored(handle, rng, transpose, batch):
    problem = GemmProblem.of(5, 6, 7, "float64", transpose=transpose, batch=batch)
    a, b, c = host = [rng.standard_normal(layout.shape) for layout in problem.layouts]
    arrays = [cydnn.to_device(values) for values in host]
    problem.plan(handle)(*arrays, alpha=2, beta=3)
    letters = {"NN": "mk,...kn", "NT": "mk,...nk", "TN": "km,...kn", "TT": "km,...nk"}[transpose]
    assert_close(arrays[2], 2 * np.einsum(f"...{letters}->...mn", a, b) + 3 * c)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_checked_search_finds_every_way_right(handle, dtype):
    results = GemmProblem.of(128, 72, 64, dtype, transpose="TN", batch=5).search(handle, check=True)
    assert results.heuristic.algo is capi.CUBLAS_GEMM_DEFAULT
    assert all(row.error <= results.problem.tolerance for row in results if row.error is not None)
    assert results.heuristic.error > 0 or dtype == "float64"


@pytest.mark.gpu
def test_tf32_is_tried_unless_the_math_type_forbids_it(gpu_handle):
    def errors(math_type):
        problem = GemmProblem.of(512, 512, 512, math_type=math_type)
        rows = problem.search(gpu_handle, check=True, workspace_limit=1 << 20)
        assert all(row.workspace_size <= 1 << 20 for row in rows)
        return [row.error for row in rows if row.ok]

    assert max(errors("fma")) < 1e-5 < max(errors("default"))


NARROW = [
    {"dtype": E4M3, "scale_a": "tensor", "scale_b": "tensor", "bias": True, "activation": "relu"},
    {"dtype": E5M2, "b_dtype": E4M3, "scale_a": "row", "out_dtype": "float16", "transpose": "NN"},
    {"dtype": "int8", "batch": 2},
    {"dtype": "int8", "scale_a": "row", "scale_b": "column", "activation": "silu", "batch": 3},
]


@pytest.mark.parametrize("settings", NARROW, ids=lambda settings: " ".join(map(str, settings.values())))
def test_each_way_of_a_narrow_product_is_right_and_comes_back_from_its_record(handle, settings):
    problem = GemmProblem.of(72, 64, 96, **{"transpose": "NT"} | settings)
    rows = problem.search(handle, check=True)
    assert not [row for row in rows if row.error is not None and row.error > problem.tolerance]
    choice = rows.heuristic.choice
    assert type(getattr(choice, "choice", choice)) is cydnn.CublasLt
    assert problem.plan(handle, choice_from(choice._record())).choice == choice


def test_a_plan_of_fp8_takes_arrays_that_are_not_aligned(handle, rng):
    problem = GemmProblem.of(4, 16, 32, E4M3, transpose="NT", scale_b="tensor")
    (a, x), (b, w) = random(rng, (129,), dtype=E4M3), random(rng, (16, 32), dtype=E4M3)
    c = cydnn.empty((4, 16), "bfloat16")
    problem.plan(handle)(a[1:], b, cydnn.zeros(2).fill(3)[1], c, alpha=0.5)
    assert_close(c, 1.5 * x[1:].reshape(4, 32) @ w.T)


@pytest.mark.gpu
def test_a_search_ranks_three_libraries(gpu_handle):
    rows = GemmProblem.of(256, 256, 256, "bfloat16").search(gpu_handle, check=True)
    assert {type(row.choice) for row in rows if row.ok} == {
        cydnn.Algorithm,
        cydnn.CublasLt,
        cydnn.Engine,
    }


def test_a_plain_product_has_the_key_that_it_always_had():
    assert GemmProblem.of(2, 3, 4, "float16", b_dtype="float16", out_dtype="float16")._key() == {
        **{"m": 2, "n": 3, "k": 4, "dtype": "float16", "transpose": "NN", "batch": 1},
        "math_type": "CUDNN_DEFAULT_MATH",
    }


def test_a_saved_search_is_not_run_again(handle, tmp_path):
    cydnn.use_cache(tmp_path / "searches.json")
    first = GemmProblem.of(8, 8, 8).search(handle)
    cydnn.use_cache(tmp_path / "searches.json")
    again = GemmProblem.of(8, 8, 8).search(handle)
    assert again.saved and again[0].choice == first[0].choice


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"k": 0}, "k must be from 1"),
        ({"dtype": "int16"}, "dtype must be"),
        ({"scale_a": "column"}, "scale_a must be 'tensor' or 'row'"),
        ({"transpose": "T"}, "NN, NT"),
    ],
)
def test_a_bad_problem_is_refused(changes, words):
    with pytest.raises(cydnn.Error, match=words):
        GemmProblem.of(**{"m": 2, "n": 2, "k": 2} | changes)

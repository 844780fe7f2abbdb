import pickle

import numpy as np
import pytest

import cydnn
from cydnn import RNNProblem, capi
from cydnn.tuning import rnn as tuning
from cydnn.tuning.candidates import best_first
from support import assert_close, poisoned
from support.rnns import Case

PRECOMPILED = ["standard", "persist_static", "persist_static_small_h"]


@pytest.mark.parametrize("direction", ["forward", "training"])
def test_a_search_ranks_algorithms_whose_results_are_right(handle, direction):
    problem = RNNProblem.of("lstm", 64, 64, 8, 6, "float16", direction=direction, algos=PRECOMPILED)
    results = problem.search(handle, check=True)
    ran = [row for row in results if row.ok]
    assert all(0 < row.error < 3e-3 for row in ran)
    assert ran == best_first(ran)
    assert len({row.algo for row in ran}) == (1 if handle.device == "cpu" else 3)
    assert f"{direction} lstm 64->64 batch 8 steps 6 float16" in str(results)


@pytest.mark.parametrize("layout", ["seq_major", "batch_major"])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_a_large_problem_is_checked_in_part(handle, monkeypatch, training, bidirectional, layout):
    monkeypatch.setattr(tuning, "_WHOLE_CHECK_FLOPS", 0)
    rnn = cydnn.RNNDescriptor("gru", 4, 6, bidirectional=bidirectional, math_type="fma")
    x_desc = cydnn.RNNDataDescriptor((10, 3, 4), 4, layout=layout)
    best, *others = rnn.search(handle, x_desc, training=training, check=True)
    assert 0 < best.error < 1e-5
    assert all("unequal length" in row.refusal for row in others)


def test_a_descriptor_takes_the_algorithm_and_the_math_type_of_a_row(handle):
    case = Case(handle, "gru", (32, 32, 1), (4,) * 8, dtype="float32")
    results = case.rnn.search(handle, case.space.x_desc, algos=PRECOMPILED)
    assert capi.CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION not in {row.math_type for row in results}
    for row in (row for row in results if row.ok):
        assert (case.rnn.use(row).algo, case.rnn.math_type) == row.choice
        case.check()


def test_a_plan_for_training_sets_or_adds_the_weight_gradient(handle):
    case = Case(handle, "tanh", lengths=(4, 4))
    case.arrays = case.some("x", "dy")
    wanted = case.rnn.contents.flatten(case.expected())
    plan = RNNProblem.of("tanh", 7, 13, 2, 4, "float64", layers=2, direction="training").plan(handle)
    dw = poisoned(cydnn.TensorDescriptor((1, wanted.size), "float64")).reshape(-1)
    arrays = case.arrays["x"], case.space.weights.array, case.arrays["dy"], dw
    plan(*arrays)
    plan(*arrays, beta=1)
    assert_close(dw, 2 * wanted)
    with pytest.raises(cydnn.NotSupportedError, match="an RNN has no alpha"):
        plan(*arrays, alpha=2)


def test_a_problem_is_a_value():
    problem = RNNProblem.of("gru", 3, 5, np.int64(2), 7, layers=2, bidirectional=True)
    assert {problem} == {pickle.loads(pickle.dumps(problem))}
    assert problem.flops == 2 * 2 * 7 * 2 * (15 * (3 + 5) + 15 * (10 + 5))
    assert str(problem) == "forward gru 3->5 2 layers bidirectional batch 2 steps 7 float32"
    with pytest.raises(cydnn.ArgumentError, match="forward or training"):
        RNNProblem.of("gru", 3, 5, 2, 7, direction="backward")

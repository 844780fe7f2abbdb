"""`SDPADescriptor` against PyTorch in float64, and the cases that cuDNN accepts and gets wrong."""

import numpy as np
import pytest

import cydnn
from support import relative_error
from support.sdpa import CASES, FORWARD_CASES, TOLERANCE, arrays_for, by_pytorch, problem_of

PLAIN = cydnn.OwnKernel("attention")


def descriptor_of(problem, **more):
    longest = (problem.queries, problem.keys) if problem.tokens else None
    settings = {"scale": problem.scale, "dropout": problem.dropout, "longest": longest}
    return cydnn.SDPADescriptor(problem.causal, problem.window, **settings, **more)


def check(
    handle, keywords, change=None, *, backward=True, algo=None, deterministic=False, tolerance=None
):
    """Run both passes, after a `change` of the arrays. Returns all the arrays."""
    problem = problem_of(**keywords | {"bias_gradient": False})
    sdpa, arrays = descriptor_of(problem, deterministic=deterministic), arrays_for(problem, handle)
    if backward:
        arrays = arrays_for(problem_of(**keywords, direction="backward"), handle) | arrays
    if change:
        change(arrays)
    expected = by_pytorch(problem, arrays, arrays.get("do"))
    sdpa.forward(handle, **{name: arrays[name] for name in problem.operands}, algo=algo)
    if backward:
        sdpa.backward(handle, **arrays, algo=algo)
    errors = {name: relative_error(arrays[name], x) for name, x in expected.items() if name in arrays}
    assert all(error < (tolerance or TOLERANCE[problem.dtype]) for error in errors.values()), errors
    return arrays


def assert_fused(handle):
    assert handle.device == "cpu" or PLAIN not in [row.choice for _, row in handle.plans]


@pytest.mark.parametrize("case", CASES | FORWARD_CASES)
def test_values_and_gradients_are_pytorchs(handle, case):
    check(handle, (CASES | FORWARD_CASES)[case], backward=case in CASES)
    assert_fused(handle)


@pytest.mark.parametrize("case", [case for case in CASES | FORWARD_CASES if case != "fp8"])
def test_the_plain_kernel_agrees_too(handle, case):
    keywords = (CASES | FORWARD_CASES)[case] | {"dtype": "float32"}
    check(handle, keywords, backward=case in CASES, algo=PLAIN)


@pytest.mark.parametrize("keywords", [{"dtype": "float64"}, {"head_size": 300, "queries": 9}])
def test_what_cudnn_cannot_take_runs_by_the_plain_kernel(handle, keywords):
    check(handle, keywords)
    assert {row.choice for _, row in handle.plans} == {PLAIN}


@pytest.mark.parametrize("shape", [(1, 4, 70, 90), (2, 1, 1, 90)])
def test_a_bias_has_a_gradient(handle, shape):
    assert "dbias" in check(handle, {"bias": shape, "bias_gradient": True, "causal": True})
    if shape[2] > 1:
        assert_fused(handle)


def test_a_deterministic_backward_repeats_its_bits(handle):
    runs = [check(handle, {"keys": 700}, deterministic=True)["dq"].to_host() for _ in range(2)]
    assert np.array_equal(*runs)
    assert all(row.deterministic for _, row in handle.plans)
    assert_fused(handle)


def test_lengths_and_pages_out_of_range_are_clamped(handle):
    problem = problem_of(**FORWARD_CASES["paged"])
    arrays, outputs = arrays_for(problem, handle), []
    for lengths, page in ([96, 0], 8), ([10**9, -5], 10**9):
        arrays["key_lengths"].copy_from(np.array(lengths, "int32"))
        arrays["page_table"][0, :1].fill(page)
        descriptor_of(problem).forward(handle, **arrays)
        outputs.append(arrays["o"].to_host())
    assert np.array_equal(*outputs)
    assert (outputs[0][0].any(), outputs[0][1].any()) == (True, False)


def test_empty_sequences_of_a_ragged_batch_are_passed_over(handle):
    def change(arrays):
        arrays["query_offsets"].copy_from(np.array([0, 0, 60, 101], "int32"))
        arrays["key_offsets"].copy_from(np.array([0, 50, 133, 133], "int32"))

    check(handle, CASES["ragged"] | {"batch": 3}, change)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_both_passes_drop_the_same_probabilities(handle, dtype):
    """With a unit matrix as v, o is the matrix of probabilities, and so shows the mask."""
    keywords = {"dtype": dtype, "keys": 64, "head_size": 64, "dropout": 0.25}
    problem = problem_of(**keywords)
    arrays = arrays_for(problem_of(**keywords, direction="backward"), handle)
    arrays["v"].copy_from(np.broadcast_to(np.eye(64, dtype=dtype), arrays["v"].shape))
    descriptor_of(problem).forward(handle, **{name: arrays[name] for name in problem.operands})
    descriptor_of(problem).backward(handle, **arrays)
    q, k, v, o, do = (arrays[name].to_host().astype(float) for name in ("q", "k", "v", "o", "do"))
    kept = (o != 0) / 0.75
    expected, statistics = cydnn.reference.sdpa.forward(q, k, v, problem.scale, 0, kept)
    gradients = cydnn.reference.sdpa.backward(q, k, v, expected, do, statistics, problem.scale, 0, kept)
    assert 0.23 < (o == 0).mean() < 0.27
    for name, values in zip(("o", "dq", "dk", "dv"), (expected, *gradients), strict=False):
        assert relative_error(arrays[name], values) < TOLERANCE[dtype]


def test_a_workspace_of_the_stated_size_serves(handle):
    problem = problem_of(direction="backward")
    arrays, sdpa = arrays_for(problem, handle), cydnn.SDPADescriptor()
    statistics = arrays.pop("statistics")
    assert sdpa.problem(*arrays.values(), statistics=statistics) == problem
    size = sdpa.workspace_size(handle, *arrays.values(), statistics=statistics)
    sdpa.backward(handle, **arrays, statistics=statistics, workspace=cydnn.empty(size, "uint8"))
    assert np.isfinite(arrays["dq"].to_host().astype(float)).all()
    assert_fused(handle)


# cuDNN accepts each of the following, and then computes wrongly.


def test_addresses_and_strides_need_not_be_multiples_of_16_bytes(handle):
    def shift(arrays):
        for name in "q", "v", "o", "dk":
            array = arrays[name]
            arrays[name] = cydnn.empty((*array.shape[:3], 35), array.dtype)[..., 1:33].copy_from(array)

    check(handle, {}, shift)
    assert_fused(handle)


def test_narrow_statistics_are_refused(handle):
    arrays = arrays_for(problem_of(), handle) | {"statistics": cydnn.empty((2, 4, 70), "bfloat16")}
    with pytest.raises(cydnn.ArgumentTypeError, match="statistics must be float32"):
        cydnn.SDPADescriptor().forward(handle, **arrays)


def test_statistics_may_have_gaps(handle):
    check(
        handle,
        {},
        lambda arrays: arrays.update(statistics=cydnn.empty((2, 70, 8)).transpose(0, 2, 1)[:, :4]),
    )


def lower_the_scores(arrays):
    """By 128, through a channel of their own."""
    arrays["q"][..., :1].fill(32)
    arrays["k"][..., :1].fill(-32)


@pytest.mark.parametrize(
    "keywords",
    [
        {"keys": 192, "bias": (1, 4, 70, 192)},
        {"keys": 192},
        {"keys": 90},
        {"keys": 192, "queries": 192, "causal": True},
        {"keys": 160, "head_size": 256, "scale": 0.125},
        {"keys": 192, "queries": 1},
    ],
    ids=str,
)
def test_very_low_scores_leave_no_nan_in_the_gradients(handle, keywords):
    check(handle, {"head_size": 64, "dtype": "float16"} | keywords, lower_the_scores, tolerance=0.05)
    assert_fused(handle)


@pytest.mark.parametrize("keywords", [{"causal": True, "key_heads": 2}, {"keys": 1}], ids=str)
def test_one_query_may_see_one_key(handle, keywords):
    arrays = check(handle, keywords | {"queries": 1})
    assert arrays["dv"].to_host().any()


@pytest.mark.parametrize("hidden", [False, -np.inf])
def test_a_fully_masked_row_is_zero(handle, hidden):
    keywords = {"bias": (2, 1, 70, 90), "bias_dtype": "bool" if hidden is False else None}
    arrays = check(handle, keywords, lambda arrays: arrays["bias"][:, :, 5:8].fill(hidden))
    assert not arrays["o"][:, :, 5:8].to_host().any()


@pytest.mark.parametrize(
    ("settings", "changes", "words"),
    [
        ({}, {"sink": (4,)}, "sink was given, and has no part"),
        ({}, {"query_offsets": (3,)}, "needs both the offsets and the descriptor's longest"),
        ({}, {"seed": (1,)}, "seed was given, and has no part"),
        ({"dropout": 0.5}, {}, "seed is needed"),
        ({}, {"o": (2, 4, 70, 8)}, r"o must have the shape \(2, 4, 70, 32\)"),
        ({}, {"v": (2, 3, 90, 32)}, "3 heads of k and v must divide the 4 of q"),
        ({}, {"q": (70, 32)}, r"q must have the shape \(batch, heads, queries, size\)"),
        ({}, {"bias": (1, 2, 70, 90)}, "does not broadcast"),
        ({}, {"page_table": (2, 3)}, "needs the keys' lengths"),
        ({"window": 3}, {}, "a window needs a causal mask"),
        ({"causal": "left"}, {}, "causal must be 'top_left' or 'bottom_right'"),
        ({"scale": np.nan}, {}, "scale must be a finite number"),
    ],
)
def test_a_mistake_is_named(cpu_handle, settings, changes, words):
    arrays = arrays_for(problem_of(), cpu_handle)
    arrays |= {name: cydnn.empty(shape, "bfloat16") for name, shape in changes.items()}
    with pytest.raises(cydnn.ArgumentError, match=words):
        cydnn.SDPADescriptor(**settings).forward(cpu_handle, **arrays)

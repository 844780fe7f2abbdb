"""Convolutions that are too large for a descriptor. Most tests lower the limit, to use small arrays."""

import numpy as np
import pytest

import cydnn
from cydnn import ConvolutionProblem, FusedConvolutionProblem
from cydnn import functional as F
from cydnn.runtime.arrays import array_at
from cydnn.tuning.rewrites import splitting
from support import assert_close
from support.functional import KINDS, agree, gradients, random, torch

T = torch.nn.functional
DIRECTIONS = "forward", "backward_data", "backward_filter"
LIMIT = 600
# The input's shape, the weight's, and the settings. Those of the batch have images within the limit.
CASES = {
    "batch": ((11, 8, 4, 4), (8, 8, 3, 3), {"padding": 1}),
    "batch of odd images": ((7, 3, 7, 5), (5, 3, 3, 2), {"padding": (2, 1)}),
    "rows": ((2, 4, 37, 6), (6, 2, 3, 3), {"padding": 1, "groups": 2}),
    "strided rows": ((1, 3, 62, 5), (4, 3, 4, 3), {"padding": (3, 0), "stride": (3, 1)}),
    "skipped rows": ((1, 4, 67, 4), (4, 4, 2, 1), {"stride": (4, 1)}),
    "dilated columns": ((2, 2, 4, 90), (2, 1, 2, 3), {"padding": (0, 7), "dilation": 3, "groups": 2}),
    "1-D": ((1, 2, 401), (3, 2, 5), {"padding": 2, "stride": 2}),
    "3-D": ((1, 2, 3, 41, 4), (2, 2, 2, 3, 3), {"padding": 1}),
}


@pytest.fixture
def low_limit(monkeypatch):
    monkeypatch.setattr(splitting, "MAX_ELEMENTS", LIMIT)
    monkeypatch.setattr(splitting, "PIECE_ELEMENTS", LIMIT // 2)


def rewrites_of(handle):
    return {getattr(candidate.choice, "rewrite", None) for _, candidate in handle.plans}


@pytest.mark.parametrize(("dtype", "format"), [KINDS[0], *KINDS[3::2]])
@pytest.mark.parametrize("case", CASES)
def test_every_direction_in_pieces_is_pytorchs(low_limit, handle, rng, case, dtype, format):
    x_shape, w_shape, settings = CASES[case]
    (x, tx), (w, tw), (b, tb) = (random(rng, s, dtype, format) for s in (x_shape, w_shape, w_shape[:1]))
    theirs, ours = getattr(T, f"conv{x.ndim - 2}d"), {**settings, "handle": handle}
    agree(y := F.conv(x, w, **ours), expected := theirs(tx, tw, **settings))
    dy, dx, dw = gradients(rng, expected, y, tx, tw)
    agree(F.conv_backward_input(dy, w, x.shape, **ours), dx)
    agree(F.conv_backward_weight(dy, x, w.shape, **ours), dw)
    z, tz = random(rng, y.shape, dtype, format)
    fused = (theirs(tx, tw, tb, **settings) + tz).relu()
    for out in None, z:
        agree(F.conv(x, w, b, activation="relu", residual=z, out=out, **ours), fused)
    assert rewrites_of(handle) == {"splitting"}


@pytest.mark.parametrize("case", ["batch of odd images", "strided rows"])
def test_the_cuda_of_the_copies_and_the_sum_is_right(low_limit, cpu_handle, emulated, rng, case):
    test_every_direction_in_pieces_is_pytorchs(low_limit, cpu_handle, rng, case, "bfloat16", "NCHW")


def problem_of(case, direction):
    x, w, settings = CASES[case]
    return ConvolutionProblem.of(x, w, "float64", direction=direction, mode="convolution", **settings)


def in_poison(handle, layout, values, margin):
    """An array `margin` elements into a block of NaN, and that block."""
    block = cydnn.empty(layout.size + 2 * margin, layout.dtype).fill(np.nan)
    array = array_at(block[margin:].ptr, layout, handle.stream._ordinal, block)
    return array.copy_from(values), block


@pytest.mark.parametrize("margin", [64, 65])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", ["batch of odd images", "strided rows"])
def test_a_plan_blends_and_writes_only_its_output(low_limit, handle, rng, case, direction, margin):
    problem = problem_of(case, direction)
    a, b, old = values = [rng.standard_normal(layout.shape) for layout in problem.layouts]
    arrays, blocks = zip(
        *(in_poison(handle, *pair, margin) for pair in zip(problem.layouts, values, strict=True)),
        strict=True,
    )
    plan = problem.plan(handle)
    plan(*arrays, alpha=0.5, beta=2.0)
    assert plan.choice.rewrite == "splitting"
    assert_close(arrays[-1], 0.5 * problem._calls.expected(problem.conv, a, b, old.shape) + 2 * old)
    assert np.isnan(blocks[-1].to_host()).sum() == 2 * margin


def test_a_misaligned_fused_convolution_runs_by_rows(low_limit, handle, rng):
    (x, tx), (w, tw), (b, tb) = (random(rng, s) for s in ((1, 4, 37, 6), (4, 4, 3, 3), (4,)))
    moved, _ = in_poison(handle, x.layout, x.to_host(), 1)
    agree(F.conv(moved, w, b, handle=handle), T.conv2d(tx, tw, tb))
    assert rewrites_of(handle) == {"splitting"}


def test_a_row_that_no_window_reads_may_hold_nan(low_limit, handle, rng):
    x_shape, w_shape, settings = CASES["skipped rows"]
    values = rng.standard_normal(x_shape)
    values[:, :, -1] = np.nan
    dy = cydnn.to_device(rng.standard_normal((1, 4, 17, 4)))
    dw = F.conv_backward_weight(dy, cydnn.to_device(values), w_shape, **settings, handle=handle)
    assert np.isfinite(dw.to_host()).all()


def test_the_sum_of_many_pieces_is_rounded_once(low_limit, handle):
    """In bfloat16, 256 + 1 is 256."""
    x = cydnn.zeros((320, 1, 20, 20), "bfloat16")
    x[:, :, 0, 0].fill(1)
    assert F.conv_backward_weight(x, x, (1, 1, 1, 1), handle=handle).to_host().item() == 320


def test_a_search_ranks_and_checks_the_split_ways(low_limit, cpu_handle):
    x, w, settings = CASES["rows"]
    for problem in problem_of("batch", "backward_filter"), FusedConvolutionProblem.of(x, w, **settings):
        rows = problem.search(cpu_handle, check=True)
        split = [row for row in rows if row.ok and getattr(row.choice, "rewrite", None) == "splitting"]
        assert problem.plan(cpu_handle, split[0]).choice == split[0].choice


def test_a_small_problem_is_not_split(cpu_handle):
    problem = problem_of("batch", "forward")
    choice = cydnn.Rewritten("splitting", problem.plan(cpu_handle).choice)
    with pytest.raises(cydnn.NotSupportedError, match=r"2\^31 elements and more"):
        problem.plan(cpu_handle, choice)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("shape", [(64, 128, 513, 513), (1, 2, 32800, 32800), (1, 1, 1, 1 << 32)])
def test_huge_problems_have_plans_of_moderate_workspace(cpu_handle, shape, direction):
    w = shape[1], shape[1], min(shape[2], 3), 3
    plan = ConvolutionProblem.of(shape, w, "bfloat16", direction=direction).plan(cpu_handle)
    assert plan.choice.rewrite == "splitting"
    assert plan.workspace_size < 1.25 * (1 << 30)


def test_a_problem_that_no_memory_holds_is_refused(cpu_handle):
    with pytest.raises(cydnn.NotSupportedError, match="nothing in cuDNN runs"):
        ConvolutionProblem.of((1 << 30, 1, 1 << 14, 1 << 14), (1, 1, 1, 1)).plan(cpu_handle)


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "groups"), [((260, 32, 513, 513), 1), ((1, 2, 32800, 32800), 2)])
def test_the_far_end_of_over_2_to_the_31_elements_is_right(gpu_handle, shape, groups):
    settings, tail = {"padding": 1, "groups": groups}, np.s_[-1:, :, -8:]
    x = torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
    x[-1:, :, -4:].normal_()
    w = torch.randn((shape[1], shape[1] // groups, 3, 3), dtype=x.dtype, device="cuda")
    tx, tw = (tensor.double().cpu().requires_grad_() for tensor in (x[tail], w))
    y = torch.from_dlpack(F.conv(x, w, **settings, handle=gpu_handle))
    expected = T.conv2d(tx, tw, **settings)
    dx, dw = torch.autograd.grad(expected, (tx, tw), y[tail].double().cpu())
    got_dw = torch.from_dlpack(F.conv_backward_weight(y, x, w.shape, **settings, handle=gpu_handle))
    F.conv_backward_input(y, w, shape, **settings, out=x, handle=gpu_handle)
    for got, wanted in (y[tail], expected), (x[tail], dx), (got_dw, dw):
        agree(got.double().cpu().numpy(), wanted, 3e-2)
    assert not x[0, :, :8].any()
    del x, y
    torch.cuda.empty_cache()
    cydnn.release_memory(0)

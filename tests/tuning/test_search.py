import gc

import numpy as np
import pytest

import cydnn
from cydnn import capi
from cydnn._calls.failures import not_supported
from cydnn.tuning import convolution, decisions, winners
from cydnn.tuning.candidates import best_first
from cydnn.tuning.scratch import Scratch
from support import FLOATS, assert_close, poisoned
from support.convolutions import DIRECTIONS, Case

gpu = pytest.mark.gpu
LAYER = (4, 32, 14, 14), (64, 32, 3, 3)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("dtype", "format"), [*zip(FLOATS, ["NCHW", "NCHW", "NHWC", "NHWC"], strict=True)]
)
def test_whatever_a_search_returns_runs(handle, dtype, format, direction):
    case = Case(*LAYER, dtype, format, padding=1)
    results, expected = case.search(handle, direction, check=True), case.expected(direction)
    ran = [row for row in results if row.ok]
    assert ran == list(results[: len(ran)]) == best_first(ran)
    for row in ran:
        assert row.gpu_time > 0 and row.host_time > 0 and row.spread >= 0
        out = poisoned(case.descriptors(direction)[2])
        results.plan(row)(
            *case.inputs(direction), out, workspace=cydnn.empty(row.workspace_size, "uint8")
        )
        assert_close(out, expected, 2 * results.problem.tolerance)


@pytest.mark.parametrize("use", [Case.search, Case.run])
def test_refusals_hold_no_memory_until_a_collection(handle, use, monkeypatch, request):
    listed = cydnn.ConvolutionProblem._ways

    def refuse():
        try:
            raise KeyError
        except KeyError:
            raise not_supported("it has a cause") from None

    def ways(problem, handle, terms):
        with decisions.passing_over("some ways", problem):
            refuse()
        first = next(listed(problem, handle, terms))
        yield from (first._replace(build=refuse), first)

    monkeypatch.setattr(cydnn.ConvolutionProblem, "_ways", ways)
    gc.collect()
    cydnn.synchronize()
    gc.disable()
    request.addfinalizer(gc.enable)
    before = cydnn.memory_usage().used
    try:
        raise ValueError
    except ValueError as callers_own:
        use(Case(), handle)
        assert callers_own.__traceback__ is not None
    cydnn.synchronize()
    handle.workspace.release()
    assert cydnn.memory_usage().used <= before


@gpu
def test_a_search_tries_engines_and_each_algorithm_under_each_math_type(gpu_handle):
    results = Case(*LAYER, math_type="allow_conversion").search(gpu_handle)
    assert sum(isinstance(row.choice, cydnn.Engine) and row.ok for row in results) > 3
    assert len({row.choice for row in results if row.algo is not None}) == 8 * 4
    direct = [row for row in results if row.algo is capi.CUDNN_CONVOLUTION_FWD_ALGO_DIRECT]
    assert all(row.refusal and "DIRECT" in str(results) for row in direct)
    assert isinstance(results.heuristic.choice, cydnn.Engine)


def test_search_leaves_the_callers_output_alone(handle):
    case = Case((1, 1, 1, 1), (1, 1, 1, 1))
    x, w, y = case.x_desc.empty().fill(1), case.w_desc.empty().fill(1), case.y_desc.zeros()
    case.search(handle).best(x, w, y, beta=1)
    assert y.to_host().item() == 1


def test_calls_use_the_winner_on_every_handle_once_it_is_known(handle):
    case = Case(*LAYER)
    case.run(handle)
    results = case.search(handle)
    last = [row for row in results if row.ok][-1]
    for expected in results[0], last:
        for other in handle, cydnn.Handle():
            assert_close(case.run(other), case.expected())
            assert other.plans[-1][1].choice == expected.choice
        winners.record(handle, results.problem, [last])


def test_the_workspace_limit_holds(handle):
    results = Case(*LAYER).search(handle, workspace_limit=0)
    assert {row.workspace_size for row in results if row.ok} == {0}


@gpu
def test_a_deterministic_search_says_why_it_left_rows_out(gpu_handle):
    results = Case(*LAYER).search(gpu_handle, "backward_filter", deterministic=True)
    assert all(row.deterministic for row in results if row.ok)
    assert "it is not deterministic" in {row.refusal for row in results}


@gpu
def test_a_spent_time_budget_still_gives_a_winner(gpu_handle):
    results = Case(*LAYER).search(gpu_handle, time_budget=0)
    assert [row.ok for row in results].count(True) == 1
    assert results[-1].refusal == "the time budget was spent"


def test_a_search_in_which_every_row_fails_raises_with_each_reason(handle, monkeypatch):
    def refuse(runner, handle, addresses, workspace):
        raise cydnn.NotSupportedError(f"reason {int(runner.algo)}", 3000)

    monkeypatch.setattr(convolution._LegacyRunner, "run", refuse)
    monkeypatch.setattr("cydnn._backend.engines.LoweredGraph.suggestions", lambda graph: iter(()))
    with pytest.raises(
        cydnn.NotSupportedError, match=r"(?s)nothing in cuDNN runs.*PRECOMP_GEMM.*reason\s+1"
    ):
        Case().search(handle)


def test_a_wrong_result_cannot_win(handle, monkeypatch):
    monkeypatch.setattr(convolution._LegacyRunner, "run", lambda *arguments: None)
    monkeypatch.setattr("cydnn._backend.engines.LoweredGraph.suggestions", lambda graph: iter(()))
    with pytest.raises(cydnn.NotSupportedError, match=r"its\s+result\s+is\s+wrong"):
        Case().search(handle, check=True)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("groups", [1, 3, 6])
def test_a_large_problem_is_checked_at_its_corners(cpu_handle, monkeypatch, groups, direction):
    monkeypatch.setattr(convolution, "_WHOLE_CHECK_FLOPS", 0)
    problem = cydnn.ConvolutionProblem.of(
        (3, 6, 5, 5), (12, 6 // groups, 2, 2), "float64", groups=groups, direction=direction
    )
    scratch = Scratch(problem, cpu_handle.stream, check=True)
    problem.plan(cpu_handle)(*scratch.inputs, scratch.output)
    assert scratch.error() < 1e-12
    assert sum(sample.values.size for sample in scratch.samples) < scratch.output.size
    scratch.output[-1, -1, -1, -1].fill(100)
    assert scratch.error() > 1e-1


def test_a_legacy_row_ranks_by_the_larger_of_its_two_times():
    times = {"gpu_time": 1e-5, "host_time": 2e-4, "math_type": capi.CUDNN_DEFAULT_MATH}
    algorithm = cydnn.Algorithm(capi.CUDNN_CONVOLUTION_FWD_ALGO_GEMM, capi.CUDNN_DEFAULT_MATH)
    assert cydnn.Candidate(algorithm, **times).score == 2e-4
    assert cydnn.Candidate(cydnn.Engine(1), **times).score == 1e-5


def test_the_frontier_keeps_what_wins_under_other_terms():
    def row(size, *notes):
        return cydnn.Candidate(cydnn.Engine(size), capi.CUDNN_FMA_MATH, notes, size)

    rows = [
        row(90, "nondeterministic"),
        row(95),
        row(99),
        row(10, "nondeterministic"),
        row(20),
        row(30),
    ]
    assert [kept.workspace_size for kept in winners.frontier(rows)] == [90, 95, 10, 20]


@pytest.mark.parametrize(
    "options", [{"workspace_limit": -1}, {"time_budget": np.nan}, {"time_budget": "1"}]
)
def test_a_bad_option_is_named(handle, options):
    with pytest.raises(cydnn.ArgumentError, match=next(iter(options))):
        Case().search(handle, **options)

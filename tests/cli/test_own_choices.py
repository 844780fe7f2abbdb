"""A program's own choices: how its log tells them, and how they are timed."""

import re
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import cydnn
from cydnn import capi
from cydnn.cli import documents, logged, main
from cydnn.cli.results import AS_LOGGED
from cydnn.tuning import race
from support.logs import changed, entries, executions, recorded, records
from support.replays import real_logs, with_an_execution

LEGACY, BACKEND, EXACT = executions("legacy")[1], executions("pytorch"), executions("transformer")[0]
BATCH_NORM = records("pytorch_kinds", "BatchNorm")[0]
PRECOMP = "ALGO_IMPLICIT_PRECOMP_GEMM (1)"
TENSOR_CORES = (
    "numericalNotes: type=cudnnBackendDescriptor_t; val=NULL_PTR;",
    f"numericalNotes: type=cudnnBackendDescriptor_t:\ni!{' ' * 21}"
    "CUDNN_NUMERICAL_NOTE_TENSOR_CORE: type=bool; val=true;",
)


def by_engine(number, record=BACKEND[0]):
    return re.sub(rb"(?<=engine_id: type=int; val=)\d+", b"%d" % number, record)


def by_algorithm(name, record=LEGACY):
    return re.sub(rb"(?<=CUDNN_CONVOLUTION_FWD_)ALGO_\w+ \(\d\)", name.encode(), record)


def runs(*engines, record=BACKEND[0]):
    return b"".join(by_engine(number, record) for number in engines)


def engine_counts(data):
    """For each problem, the calls of each engine; and the trials that were left out."""
    found, warnings = entries(data)
    assert all(entry.count == entry.chosen.total() for entry in found)
    trials = [int(re.search(r"\((\d+) times", text)[1]) for text in warnings if "autotuning" in text]
    return [{x.choice.number: n for x, n in entry.chosen.items()} for entry in found], sum(trials)


class TestReading:
    def test_an_engine_comes_with_its_knobs_and_its_origin(self):
        (entry,), _ = entries(BACKEND[0] * 2)
        knobs = {"TILE_SIZE": 15, "LDGA": 0, "TILEK": 0, "STAGES": 0, "LDGC": 2}
        named = sorted((getattr(capi, f"CUDNN_KNOB_TYPE_{name}"), n) for name, n in knobs.items())
        ((chosen, calls),) = entry.chosen.items()
        assert (chosen.choice, calls) == (cydnn.Engine(47, tuple(named)), 2)
        assert (chosen.cudnn, chosen.gpu) == (91900, "NVIDIA H200")

    def test_each_algorithm_of_one_problem_has_its_count(self):
        (entry,), _ = entries(by_algorithm(PRECOMP) * 3 + by_algorithm("ALGO_FFT (4)"))
        counts = {str(chosen.choice): calls for chosen, calls in entry.chosen.items()}
        assert counts == {"IMPLICIT_PRECOMP_GEMM (default)": 3, "FFT (default)": 1}

    def test_an_rnn_has_its_algorithm_and_math_type(self):
        (entry,), _ = entries(executions("rnn")[1])
        assert [chosen.choice.math_type for chosen in entry.chosen] == [capi.CUDNN_TENSOR_OP_MATH]

    def test_only_the_problem_that_the_program_ran_is_compared_in_a_sweep(self):
        (same, other), _ = entries(BACKEND[0], format=["NHWC", "NCHW"])
        assert [chosen.caveat for chosen in same.chosen] == [""]
        assert ["flags have changed" in chosen.caveat for chosen in other.chosen] == [True]


class TestTf32:
    def test_it_is_allowed_only_where_the_engine_used_tensor_cores(self):
        (exact, rounded), (warning,) = entries(EXACT + changed(EXACT, TENSOR_CORES))
        assert (exact.fields["math_type"], rounded.fields.get("math_type")) == ("fma", None)
        assert "--math-type default" in warning

    def test_the_flag_allows_it_and_keeps_the_comparison(self):
        (entry,), _ = entries(EXACT, math_type=["default"])
        assert "math_type" not in entry.fields and [x.caveat for x in entry.chosen] == [""]

    def test_another_type_keeps_its_tensor_cores(self):
        found, _ = entries(EXACT, dtype=["float32", "float16"])
        assert [entry.fields.get("math_type") for entry in found] == ["fma", None]


class TestAutotuning:
    @pytest.mark.parametrize("winner", [1, 2, 3])
    @pytest.mark.parametrize("calls", [1, 2, 40])
    def test_pytorch_runs_each_plan_twice_and_then_the_winner(self, winner, calls):
        data = runs(1, 1, 2, 2, 3, 3, *[winner] * calls) + BACKEND[1] + runs(winner)
        (tuned, _), trials = engine_counts(data)
        assert (tuned, trials) == ({winner: calls + 1}, 6)

    @pytest.mark.parametrize("lengths", [[2] * 6, [3, 11, 4, 1, 3, 5]], ids=["today", "older"])
    def test_xla_tries_every_layer_before_it_runs_any(self, lengths):
        tried = [
            engine for engine, n in zip([1, 2, 3, 1, 4, 5], lengths, strict=True) for _ in range(n)
        ]
        data = b"".join(runs(*tried, record=record) for record in BACKEND)
        data += b"".join(by_engine(3, record) for record in BACKEND)
        assert engine_counts(data) == ([{3: 1}] * 5, 5 * sum(lengths))

    def test_the_frontends_warm_ups_in_a_real_log_of_jax_are_no_calls(self):
        found, (warning,) = entries(recorded("jax"))
        assert [entry.count for entry in found] == [1] * 5
        assert "a plan's warm-up" in warning and "(3 times" in warning

    def test_trials_with_and_without_tf32_are_one_search(self):
        rounded = changed(EXACT, TENSOR_CORES)
        data = runs(1, 1, record=EXACT) + runs(2, 2, record=rounded) + runs(3, 3, record=EXACT)
        assert engine_counts(data + runs(2, record=rounded)) == ([{2: 1}], 6)

    def test_another_threads_calls_do_not_end_a_search(self):
        other = re.sub(rb"Thread=\d+", b"Thread=1", BACKEND[1])
        counts, trials = engine_counts(other.join(map(by_engine, [1, 1, 2, 2, 3, 3, 1])))
        assert {1: 1} in counts and trials == 6

    @pytest.mark.parametrize(
        "engines", [[1] * 30, [1, 2, 3] * 4, [1, 1, 2, 2] * 3, [1] * 20 + [2] * 20 + [3] * 20]
    )
    def test_a_program_that_only_changes_its_engine_is_counted_whole(self, engines):
        assert engine_counts(runs(*engines)) == ([Counter(engines)], 0)


@pytest.fixture
def bench(tmp_path, capsys):
    """Benchmarks a log of one problem on the reference device, and gives the result that it saved."""

    def result_of(data, *flags):
        log, saved = tmp_path / "calls.log", tmp_path / "run.json"
        log.write_bytes(data)
        assert main(["bench", str(log), "--device", "cpu", "--json", str(saved), *flags]) == 0
        (result,) = documents.load(str(saved)).results
        return result

    return result_of


def own(result):
    return [(result.candidates[index], calls) for index, calls in result.used]


def from_here(record):
    """A plan's record as the reference device would write it."""
    record = re.sub(rb"i! +(deviceName|CUDNN_KNOB_TYPE_\w+):.*\n", b"", by_engine(0, record))
    return record.replace(b"(v91900", b"(v%d" % cydnn.cudnn_version())


class TestTiming:
    def test_a_choice_that_the_search_timed_is_that_candidate(self, bench):
        result = bench(by_algorithm(PRECOMP) * 3)
        assert (len(result.candidates), list(result.used)) == (1, [(0, 3)])

    def test_one_that_the_search_does_not_list_is_timed_too(self, bench):
        result = bench(by_algorithm(PRECOMP) + by_algorithm("ALGO_GEMM (2)") * 2)
        assert {row.name: calls for row, calls in own(result)} == {
            "IMPLICIT_PRECOMP_GEMM": 1,
            "GEMM": 2,
        }
        assert all(row.ok and row.gpu_time for row, _ in own(result))
        assert [row.name for row in result.candidates if row.heuristic_rank == 0] == [
            "IMPLICIT_PRECOMP_GEMM"
        ]

    def test_a_caches_times_are_not_compared_with_new_ones(self, bench, tmp_path):
        cache = tmp_path / "cache.json"
        bench(by_algorithm(PRECOMP), "--cache", str(cache))
        cache.write_text(re.sub(r'("gpu_time": ?)[-.\de]+', r"\g<1>1e-12", cache.read_text()))
        result = bench(by_algorithm("ALGO_GEMM (2)"), "--cache", str(cache))
        assert result.saved and [row.name for row, _ in own(result)] == ["GEMM"]
        assert [row.gpu_time > 1e-6 for row in result.candidates] == [True, True]

    def test_one_that_the_terms_forbid_is_timed_and_cannot_win(self, bench):
        data = re.sub(rb"FILTER_ALGO_1 \(1\)", b"FILTER_ALGO_0 (0)", executions("legacy")[3])
        result = bench(data, "--deterministic")
        ((row, _),) = own(result)
        assert (row.name, row.refusal) == ("ALGO_0", "it is not deterministic")
        assert row.gpu_time and result.winner.deterministic

    @pytest.mark.parametrize(
        ("data", "reason"),
        [
            (BACKEND[0], "the log's is NVIDIA H200"),
            (re.sub(rb"\(v\d+", b"(v90000", from_here(BACKEND[0])), "the log's is 90000"),
            (from_here(BACKEND[0]), "not supported on the reference device"),
            (changed(from_here(BACKEND[0]), ("[6720,1,168,3]", "[8960,1,224,4]")), "only approximates"),
        ],
        ids=["gpu", "version", "refused", "approximated"],
    )
    def test_one_that_cannot_be_compared_says_why_and_has_no_time(self, data, reason, bench):
        ((row, calls),) = own(bench(data * 2))
        assert (row.gpu_time, calls) == (None, 2) and reason in row.refusal

    def test_a_legacy_batch_norm_is_timed_by_that_very_function(self, bench):
        name = "cudnnBatchNormalizationForwardTrainingEx"
        with mock.patch.object(capi, name, wraps=getattr(capi, name)) as function:
            ((row, _),) = own(bench(BATCH_NORM, "--check"))
        assert function.call_count > 3 and row.ok and row.gpu_time and AS_LOGGED in row.notes

    def test_a_logged_call_that_wins_is_not_in_the_script(self, bench, capsys):
        def fastest(*arguments, real=race.rerun):
            return [replace(row, gpu_time=1e-12, host_time=1e-12) for row in real(*arguments)]

        with mock.patch.object(race, "rerun", fastest):
            assert AS_LOGGED in bench(BATCH_NORM, "--emit", "python", "--details").winner.notes
        exec(capsys.readouterr().out, {})

    def test_a_logged_graph_computes_what_the_programs_did(self, torch):
        text = with_an_execution(real_logs("graphs", ["layer_norm"])["layer_norm"])
        (entry,), _ = entries(from_here(text.encode()))
        with cydnn.Handle("cpu") as handle:
            runner = logged.LoggedRunner(handle, next(iter(entry.chosen)).call)
            runner.run(handle, (), 0)
        buffers = {
            term.stem: x for term, x in runner._made.items() if isinstance(term, logged.terms.Buffer)
        }
        x, scale, bias, y = (
            torch.tensor(buffers[n].to_host()).float() for n in ("x", "scale", "bias", "y")
        )
        expected = torch.nn.functional.layer_norm(x.view(24, 64), (64,), scale, bias)
        np.testing.assert_allclose(y.view(24, 64), expected, atol=2e-3)

    def test_a_choice_that_raises_costs_no_other_candidate(self, bench):
        with mock.patch.object(capi, "cudnnBatchNormalizationForwardTrainingEx") as function:
            function.side_effect = cydnn.ArgumentError("x is too small")
            result = bench(BATCH_NORM)
        assert result.winner and "x is too small" in own(result)[0][0].refusal

    def test_attentions_single_operation_is_built_from_its_record(self):
        (entry,), _ = entries(from_here(executions("transformer")[1]))
        planned = mock.patch.object(logged, "_execution_plan", side_effect=InterruptedError)
        with cydnn.Handle("cpu") as handle, planned as plan, pytest.raises(InterruptedError):
            logged.LoggedRunner(handle, next(iter(entry.chosen)).call)
        _, (operation,) = plan.call_args.args
        assert operation.ptr and plan.call_args.kwargs == {"engine": 0, "knobs": {}}

    def test_a_resumed_run_times_a_choice_that_has_changed(self, bench, tmp_path):
        first = bench(by_algorithm(PRECOMP))
        assert bench(by_algorithm(PRECOMP), "--resume").candidates == first.candidates
        assert [row.name for row, _ in own(bench(by_algorithm("ALGO_GEMM (2)"), "--resume"))] == [
            "GEMM"
        ]

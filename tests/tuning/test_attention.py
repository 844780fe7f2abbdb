"""The staging around cuDNN's attention, its trial, its buckets, and our kernels in the emulator."""

import numpy as np
import pytest

import cydnn
from cydnn.tuning.attention import buckets, ways
from cydnn.tuning.attention.staging import Staging
from cydnn.tuning.ways import Terms
from support import relative_error, run_script
from support.sdpa import CASES, FORWARD_CASES, StandIn, arrays_for, problem_of

EVERY = [(case, direction) for case in CASES for direction in ("forward", "backward")]
EVERY += [(case, "forward") for case in FORWARD_CASES]


def fault_of(handle, problem, bucket=None, alignment=32, plan=StandIn):
    """What the trial finds, with a stand-in for cuDNN."""
    terms = Terms(alignment)
    staging = ways._staging(problem, terms, ways.Form(bucket))
    return problem._fault(handle, staging.runner(plan(staging.graph), -1), terms)


@pytest.mark.parametrize(("case", "direction"), EVERY)
def test_staging_keeps_the_values(cpu_handle, case, direction):
    problem = problem_of(**(CASES | FORWARD_CASES)[case], direction=direction)
    assert fault_of(cpu_handle, problem) is None
    assert fault_of(cpu_handle, problem, alignment=4) is None
    if ways._may_share(problem):
        assert fault_of(cpu_handle, problem, "padded" if problem.bias else "ragged") is None


def test_aligned_arrays_need_no_copy():
    staging = Staging(problem_of(direction="backward", order="BSHD", keys=128), True, None, False)
    assert (staging.before, staging.after) == ([], [])


@pytest.mark.parametrize("keywords", [{}, {"order": "BSHD", "key_heads": 2}, {"key_heads": 2}], ids=str)
def test_the_lengths_of_a_bucket_have_one_graph(keywords):
    problems = [
        problem_of(**keywords, queries=n, keys=n, direction="backward") for n in (1030, 1277, 1281)
    ]
    first, second, third = (ways._staging(x, Terms(), ways.Form("ragged")).graph for x in problems)
    assert first == second != third


def test_a_growing_cache_is_not_copied_into_its_bucket():
    staging = ways._staging(problem_of(queries=1, key_heads=2), Terms(), ways.Form("ragged"))
    assert [staging.tensors[name].place.operand for name in "qkvo"] == [0, 1, 2, 3]


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 131])
def test_a_bucket_ignores_what_follows_the_keys_in_a_cache(gpu_handle, monkeypatch, queries):
    monkeypatch.setattr(buckets, "FIRST_LENGTHS", 0)
    problem = problem_of(queries=queries, keys=131, key_heads=2, direction="backward")
    arrays, sdpa = arrays_for(problem, gpu_handle), cydnn.SDPADescriptor()
    for name in "kv":
        cache = cydnn.empty((2, 2, 300, 32), "bfloat16").fill(np.nan)
        arrays[name] = cache[:, :, :131].copy_from(arrays[name])
    sdpa.forward(gpu_handle, *(arrays[name] for name in "qkvo"), statistics=arrays["statistics"])
    sdpa.backward(gpu_handle, **arrays)
    assert all("bucket" in str(row.choice) for _, row in gpu_handle.plans)
    assert all(
        np.isfinite(arrays[name].to_host().astype(float)).all() for name in ("o", "dq", "dk", "dv")
    )


def test_a_bucket_is_at_most_a_quarter_too_long():
    assert all(n <= buckets.bucket_of(n) <= max(1.25 * n, n + 127) for n in range(1, 20000))


@pytest.mark.parametrize(("direction", "words"), [("forward", "o differs"), ("backward", "dq differs")])
def test_the_trial_finds_a_wrong_mask(cpu_handle, direction, words):
    problem = problem_of(causal=True, window=20, direction=direction)
    assert words in fault_of(cpu_handle, problem, plan=lambda graph: StandIn(graph._replace(window=21)))


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_the_trial_reads_the_mask_of_dropout_from_the_outputs(cpu_handle, direction):
    problem = problem_of(dropout=0.3, direction=direction, key_heads=2)
    right, wrong = (problem_of(dropout=p, direction=direction, key_heads=2) for p in (0.3, 0.6))
    faults = [
        problem._fault(cpu_handle, ways._plain(cpu_handle, x).build(), Terms()) for x in (right, wrong)
    ]
    assert (faults[0], "differs" in faults[1]) == (None, True)


SMALL = {"batch": 2, "heads": 2, "key_heads": 1, "queries": 5, "keys": 8, "head_size": 36}


@pytest.mark.parametrize(
    "keywords",
    [
        {"pages": (3, 4), "lengths": "both", "causal": "bottom_right", "window": 3},
        {"direction": "backward", "tokens": (7, 11), "causal": "bottom_right", "dropout": 0.25},
        {"direction": "backward", "bias": (1, 2, 1, 8), "bias_gradient": True, "lengths": "both"},
    ],
    ids=str,
)
def test_the_cuda_of_the_plain_kernel_is_right(cpu_handle, request, keywords):
    problem = problem_of(**SMALL | keywords)
    expected, got = (arrays_for(problem, cpu_handle) for _ in range(2))
    problem.plan(cpu_handle)(*expected.values())
    request.getfixturevalue("emulated")
    problem.plan(cpu_handle)(*got.values())
    for name in problem._outputs:
        np.testing.assert_allclose(
            *(x[name].to_host().astype(float) for x in (got, expected)), 0.01, 1e-4
        )


@pytest.mark.parametrize(
    ("keywords", "bucket"),
    [
        ({"bias": (2, 1, 1, 8), "bias_dtype": "bool", "lengths": "both", "batch": 2}, None),
        ({"direction": "backward", "tokens": (7, 11)}, None),
        ({"direction": "backward", "head_size": 8}, "ragged"),
    ],
    ids=str,
)
def test_the_cuda_of_the_moves_and_the_mending_is_right(cpu_handle, emulated, keywords, bucket):
    assert fault_of(cpu_handle, problem_of(**SMALL | keywords), bucket) is None


@pytest.mark.gpu
@pytest.mark.parametrize(
    "keywords",
    [{"causal": True}, {"order": "BSHD", "key_heads": 2}, {"key_heads": 2}, {"bias": (2, 1, 1, 1)}],
    ids=str,
)
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_new_lengths_share_a_plan_until_they_are_frequent(gpu_handle, monkeypatch, keywords, direction):
    monkeypatch.setattr(buckets, "FIRST_LENGTHS", 0)
    monkeypatch.setattr(buckets, "FREQUENT_CALLS", 3)
    for length in 131, 200, 255:
        problem = problem_of(**keywords, queries=length, keys=length, direction=direction)
        got, expected = (arrays_for(problem, gpu_handle) for _ in range(2))
        sdpa = cydnn.SDPADescriptor(problem.causal)
        run = getattr(sdpa, direction)
        run(gpu_handle, **got)
        assert "bucket" in str(gpu_handle.plans[-1][1].choice)
        run(gpu_handle, **expected, algo=ways.PLAIN)
        assert all(relative_error(got[x], expected[x].to_host()) < 0.03 for x in problem._outputs)
    assert len(gpu_handle._shared_plans) == 1
    for _ in range(3):
        run(gpu_handle, **got)
    assert isinstance(gpu_handle.plans[-1][1].choice, cydnn.Engine)


@pytest.mark.gpu
def test_a_second_process_loads_the_plan_and_a_damaged_one_is_compiled_anew(tmp_path):
    script = """
        import cydnn
        from cydnn._backend import stored
        from cydnn.functional import scaled_dot_product_attention

        loaded, load = [], stored.load
        stored.load = lambda *given: loaded.append(load(*given)) or loaded[-1]
        x = cydnn.ops.normal(size=(1, 2, 64, 32), dtype="float16", generator=cydnn.ops.Generator(1))
        print(scaled_dot_product_attention(x, x, x).to_host().astype(float).sum(), any(loaded))
    """
    first, second = (run_script(script, CYDNN_KERNEL_CACHE=str(tmp_path)).split() for _ in range(2))
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        path.write_bytes(path.read_bytes()[:-100])
    third = run_script(script, CYDNN_KERNEL_CACHE=str(tmp_path)).split()
    assert (first, second, third) == ([first[0], "False"], [first[0], "True"], first)

import pickle

import numpy as np
import pytest

import cydnn
from cydnn import graph
from cydnn._backend import attributes, engines
from cydnn.graph import OperationGraph, Tensor
from support import assert_close, run_script
from support.graphs import CASES, build, images, on_device


@pytest.mark.parametrize("name", CASES)
def test_cudnn_finalises_each_graph_even_with_no_gpu(name, monkeypatch):
    monkeypatch.setattr(engines, "make", lambda kind, handle, **rest: attributes.make(kind, **rest))
    assert build(name)[0].problem.lowered(None, 16).engine_count > 0


def test_results_follow_their_largest_operand_until_they_are_set():
    x, bias = Tensor.like(cydnn.TensorDescriptor((2, 8, 3, 3), "float16", "NHWC")), Tensor((8, 1, 1))
    y = bias + x
    assert (y.shape, y.dtype, y.strides) == (x.shape, x.dtype, x.strides)
    before = OperationGraph([x, bias], y)
    after = OperationGraph([x, bias], y.set("float32", "NCHW", name="y"))
    assert [g.empty_outputs(device="cpu")[0].format for g in (before, after)] == ["NHWC", "NCHW"]
    assert repr(y) == "<Tensor y: (2, 8, 3, 3) float32 NCHW>"


def test_equal_graphs_are_one_problem_and_pickle():
    first, second = (build("convolution_with_a_constant")[0] for _ in range(2))
    assert len({first.problem, second.problem, pickle.loads(pickle.dumps(first)).problem}) == 1
    assert first.problem.flops == 2 * 2 * 32 * 7 * 8 * 16 * 3 * 3


def test_only_what_feeds_the_tensor_cores_is_rounded_between_operations():
    a, b = Tensor((8, 8), "float16"), Tensor((8, 8), "float16")
    problem = OperationGraph([a, b], graph.relu((a * 2) @ b)).problem
    assert [layout.dtype.name for layout in problem.tensors[-2:]] == ["float16", "float32"]


def test_a_long_chain_is_ordered_without_recursion():
    y = x = Tensor(1)
    for _ in range(3001):
        y = -y
    assert OperationGraph(x, y).evaluate([5]) == [-5]


A, B = Tensor(4, name="a"), Tensor(4, name="b")


@pytest.mark.parametrize(
    ("inputs", "outputs", "words"),
    [
        ([A], A + B, "Tensor b: .* is not among the inputs"),
        ([A, B], -A, "Tensor b: .* no output needs"),
        ([A, A], -A, "no tensor twice"),
        ([A], [], "needs an output"),
        ([A], B, "is not computed"),
        ([A, -B], -A, "is computed"),
        ([A], A > 0, "needs a number's type"),
        ([A], (-A).set(strides=0), "elements overlap"),
        ([A], [A + n for n in range(16)], "at most 32"),
        ([np.ones(4)], -A, "inputs: expected a graph.Tensor"),
    ],
)
def test_a_graph_whose_ends_do_not_fit_is_refused(inputs, outputs, words):
    with pytest.raises(cydnn.Error, match=words):
        OperationGraph(inputs, outputs)


def test_a_plan_checks_its_arrays(handle):
    operations, values = build("rms_norm_with_its_statistic")
    (x, scale), (y, inverse) = on_device(operations, values)
    plan = operations.plan(handle)
    for arrays, words in [
        ((x, scale, y), "not 3 arrays"),
        ((x, scale, y, inverse[1:]), "output 1: the array has 92 bytes"),
        ((x, scale, y, y.ravel()[:24]), "output 1: is the same memory as output 0"),
        ((x, scale, x, inverse), "output 0: is the same memory as input 0"),
    ]:
        with pytest.raises(cydnn.Error, match=words):
            plan(*arrays)
    with pytest.raises(cydnn.ArgumentError, match="takes no alpha or beta"):
        plan(x, scale, y, inverse, beta=1)


def test_misaligned_arrays_of_several_outputs_run_on_copies(handle):
    operations, values = build("rms_norm_with_its_statistic")
    inputs, (y, _) = on_device(operations, values)
    inverse = cydnn.zeros(25)[1:]
    operations.plan(handle)(*inputs, y, inverse)
    for got, expected in zip((y, inverse.reshape(24, 1)), operations.evaluate(*values), strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize("name", ["convolution_bias_relu", "rms_norm_with_its_statistic"])
def test_a_graph_is_searched_checked_and_saved_like_a_convolution(handle, tmp_path, name):
    operations, values = build(name)
    cydnn.use_cache(tmp_path / "cache.json")
    results = operations.search(handle, check=True)
    inputs, outputs = on_device(operations, values)
    results.best(*inputs, *outputs)
    assert results[0].error < 5e-3
    assert_close(outputs[0], operations.evaluate(*values)[0])
    cydnn.forget_searches()
    cydnn.use_cache(tmp_path / "cache.json")
    assert build(name)[0].plan(handle).choice == results[0].choice
    assert build(name)[0].search(handle).saved


@pytest.mark.gpu
def test_engines_tell_their_notes_and_knobs_and_any_proposal_runs(gpu_handle):
    operations, values = build("convolution_bias_relu")
    described = {engine.number: engine for engine in operations.engines(gpu_handle)}
    proposals = operations.heuristics(gpu_handle)
    assert "tensor_core" in described[proposals[0].number].notes
    knobs = dict(described[proposals[0].number].knobs)
    assert all(value in knobs[knob] for knob, value in proposals[0].knobs)
    for engine in proposals[1], operations.heuristics(gpu_handle, "fallback")[0]:
        inputs, outputs = on_device(operations, values)
        operations.plan(gpu_handle, engine)(*inputs, *outputs)
        assert_close(outputs[0], operations.evaluate(*values)[0])


@pytest.mark.gpu
def test_a_graph_that_no_engine_takes_gives_each_engines_reason(gpu_handle):
    x, w = images(2, 16, 9, 9), images(16, 16, 1, 1)
    operations = OperationGraph([x, w], graph.convolution(graph.convolution(x, w), w))
    for attempt in operations.plan, operations.search:
        with pytest.raises(cydnn.NotSupportedError, match="nothing in cuDNN runs") as raised:
            attempt(gpu_handle)
        assert all(words in str(raised.value) for words in ("engine 0", "engine 7", "mmaNodeCount"))


def test_asking_cudnn_for_a_reason_leaves_its_log_as_it_was():
    code = """
        import contextlib, cydnn
        from cydnn import capi
        from cydnn._backend.attributes import blank
        from cydnn._calls.manual.library import collected

        def refuse():
            with contextlib.suppress(cydnn.CudnnError):
                capi.cudnnBackendFinalize(blank("ENGINE"))

        for ours in None, []:
            if ours is not None:
                capi.cudnnSetCallback(capi.CUDNN_SEV_ERROR_EN, ours, lambda _, to, *rest: to.append(1))
            with collected() as records:
                refuse()
            refuse()
            print(len(records), capi.cudnnGetCallback().udata)
    """
    assert run_script(code).splitlines() == ["1 None", "1 [1]"]


@pytest.mark.gpu
def test_a_plan_with_constants_and_a_reduction_is_captured(gpu_handle):
    for name in "convolution_with_a_constant", "sum_of_a_convolution":
        operations, values = build(name)
        inputs, outputs = on_device(operations, values)
        plan = operations.plan(gpu_handle)
        with gpu_handle.capture() as recorded:
            plan(*inputs, *outputs)
        recorded.launch()
        recorded.launch()
        assert_close(outputs[0], operations.evaluate(*values)[0], 5e-3)


@pytest.mark.gpu
def test_tensors_of_more_elements_than_an_int_holds_work(gpu_handle):
    shape = 33, 64, 1024, 1024
    x, w, bias = images(*shape), images(64, 64, 1, 1), images(1, 64, 1, 1)
    operations = OperationGraph([x, w, bias], graph.relu(graph.convolution(x, w) + bias))
    arrays = [cydnn.empty(t.shape, "float16", format="NHWC").fill(1) for t in (x, w, bias, x)]
    arrays[0][-1].fill(2)
    operations.plan(gpu_handle)(*arrays)
    assert np.prod(shape) > 1 << 31
    assert (arrays[-1][:, -1, -1, -1].to_host() == [65] * 32 + [129]).all()


@pytest.mark.parametrize("choose", [lambda mask: 2.5 * mask, lambda mask: graph.where(mask, 2.5, 0)])
def test_numbers_computed_from_a_comparison_are_not_cut_to_bools(choose):
    x = Tensor(3)
    chosen = choose(x > 0)
    kinds = [layout.dtype.kind for layout in OperationGraph(x, chosen + x).problem.tensors]
    assert kinds.count("b") == 1
    assert OperationGraph(x, chosen).evaluate([-1, 0, 1])[0].tolist() == [0, 0, 2.5]

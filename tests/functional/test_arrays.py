"""What all the functions have in common: the arrays that they take and give, and graph capture."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cydnn
from cydnn import functional as F
from cydnn._calls.operands import apart
from cydnn.functional import _operation, _softmax
from cydnn.runtime.arrays import array_at
from cydnn.runtime.launch import locate
from support import assert_close

SHAPE = 4, 4, 4, 4  # so that every result has the input's shape, whatever is permuted


@pytest.fixture
def calls(device, rng):
    """Each family as a function of one array. Other tests check their values on dense arrays."""

    def array(*shape):
        return cydnn.to_device(rng.uniform(0.5, 1, shape), "float32", format="NHWC")

    w, b, other = array(4, 4, 3, 3), array(4), array(*SHAPE)
    return {
        "conv": lambda x, **k: F.conv(x, w, padding=1, **k),
        "conv, fused": lambda x, **k: F.conv(x, w, b, padding=1, activation="relu", **k),
        "conv_transpose": lambda x, **k: F.conv_transpose(x, w, b, padding=1, **k),
        "conv, uneven": lambda x, **k: F.conv(x, w, padding=((2, 0), (0, 2)), **k),
        "conv_transpose, uneven": lambda x, **k: F.conv_transpose(x, w, b, padding=[(2, 0)], **k),
        "max_pool": lambda x, **k: F.max_pool(x, 3, 1, 1, **k),
        "avg_pool_backward": lambda x, **k: F.avg_pool_backward(x, x, 3, 1, 1, **k),
        "batch_norm": lambda x, **k: F.batch_norm(x, None, None, b, b, True, **k),
        "batch_norm_backward": lambda x, **k: F.batch_norm_backward(x, x if not len(x) else other, **k)[
            0
        ],
        "softmax": lambda x, **k: F.softmax(x, 2, **k),
        "tanh": F.tanh,
        "tanh_backward": lambda x, **k: F.tanh_backward(x, x, **k),
        "local_response_norm": lambda x, **k: F.local_response_norm(x, 2, 0.5, **k),
    }


def broadcast(array):
    layout = array.layout._replace(strides=(0, *array.strides[1:]))
    return array_at(array.ptr, layout, locate(array)[2], array)


def views(rng):
    def array(*shape):
        return cydnn.to_device(rng.standard_normal(shape), "float32")

    return {
        "gaps": array(4, 4, 4, 8)[..., ::2],
        "gaps, channels last": array(4, 4, 4, 6)[..., :4].transpose(0, 3, 1, 2),
        "reversed": array(*SHAPE)[:, ::-1],
        "permuted": array(*SHAPE).transpose(2, 3, 0, 1),
        "misaligned": array(257)[1:].reshape(SHAPE),
        "misaligned, channels last": array(257)[1:].reshape(SHAPE).transpose(0, 3, 1, 2),
    }


def test_an_input_may_have_any_strides(calls, rng):
    for view in *views(rng).values(), broadcast(views(rng)["gaps"]):
        for call in calls.values():
            assert_close(call(view), call(view.copy(format="NCHW")).to_host())


def test_out_may_have_any_strides_and_may_be_the_input(calls, rng):
    for name in views(rng):
        for call in calls.values():
            x, out = (views(rng)[name] for _ in range(2))
            expected = call(x).to_host()
            for target in out, x:
                assert call(x, out=target) is target
                assert_close(target, expected)


def test_out_may_overlap_part_of_the_input_and_its_gaps_are_left_alone(calls, rng):
    for call in calls.values():
        memory = cydnn.to_device(rng.standard_normal((5, *SHAPE[1:])), "float32")
        expected = call(memory[:4]).to_host()
        assert_close(call(memory[:4], out=memory[1:]), expected)
        wide = cydnn.zeros((*SHAPE, 2))
        call(memory[:4], out=wide[..., 0])
        assert not wide.to_host()[..., 1].any()


def test_results_have_the_inputs_format(calls, rng):
    del calls["batch_norm_backward"]  # which follows its other array
    for name, format in ("gaps", "NCHW"), ("gaps, channels last", "NHWC"):
        assert {call(views(rng)[name]).format for call in calls.values()} == {format}


def test_an_empty_batch_gives_empty_results_and_sums_of_zero(calls):
    x, running = cydnn.empty((0, 4, 4, 4)), cydnn.empty(4).fill(2)
    assert {call(x).shape for call in (*calls.values(), F.dropout)} == {x.shape}
    dw = cydnn.empty((4, 4, 1, 1)).fill(np.nan)
    sums = F.conv_backward_weight(x, x, dw.shape, out=dw), F.conv_backward_bias(x)
    for total in (
        *sums,
        *F.batch_norm_backward(x, x)[1:],
        F.ctc_loss(cydnn.empty((3, 0, 4)), [], [], []),
    ):
        assert total.size and not total.to_host().any()
    F.batch_norm(x, running, running, training=True)
    assert (running.to_host() == 2).all()


def test_a_wrong_array_is_named_with_its_function(calls):
    x = cydnn.zeros(SHAPE)
    for name, call in calls.items():
        for array, options, words in [
            (np.zeros(SHAPE, np.float32), {}, "cydnn.to_device"),
            (x.view("int32"), {}, "must be one of float64"),
            (x, {"out": np.zeros(SHAPE)}, "out: .*cydnn.to_device"),
            (x, {"out": x[1:]}, r"out must have the shape \(4, 4, 4, 4\), not \(3,"),
            (x, {"out": cydnn.zeros(SHAPE, "float16")}, "out must be float32, not float16"),
            (x, {"out": broadcast(x)}, "elements of out overlap"),
            (x, {"handle": 0}, "expected a Handle"),
        ]:
            with pytest.raises(cydnn.Error, match=f"^{name.split(',')[0]}: .*{words}"):
                call(array, **options)
    with pytest.raises(cydnn.ArgumentTypeError, match="conv: weight: expected an array"):
        F.conv(x, None)


def test_arrays_are_apart_unless_their_spans_meet(device):
    a = cydnn.empty(8)
    assert apart(a[:4], None, a[4:], a[:3:-1])
    assert not any(apart(a[:4], other) for other in (a[3:], a[:2:-1], a[::7]))


def test_the_recipes_are_bounded(cpu_handle):
    for size in range(1, _operation.MAX_RECIPES + 10):
        F.softmax(cydnn.zeros(size), 0)
    assert len(_softmax._SOFTMAX.prepared) == _operation.MAX_RECIPES


def test_threads_share_the_recipes(calls, rng):
    x = views(rng)["gaps"]
    with ThreadPoolExecutor(3) as pool:
        for call in calls.values():
            for got in pool.map(call, [x] * 6):
                assert_close(got, call(x).to_host())


@pytest.mark.gpu
@pytest.mark.parametrize("device", [0], indirect=True)
def test_other_libraries_arrays_go_in_and_out(calls, rng, torch, cupy):
    values = rng.standard_normal(SHAPE).astype(np.float32)
    for call in calls.values():
        expected = call(cydnn.to_device(values)).to_host()
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.nn.Parameter(torch.tensor(values, device="cuda"))
            assert_close(torch.from_dlpack(call(x)).cpu().numpy(), expected)
            out = torch.empty((*SHAPE, 2), device="cuda")[..., 1]
            assert_close(call(x, out=out).cpu().numpy(), expected)
        x, out = cupy.asarray(values[::-1].copy())[::-1], cupy.empty(SHAPE, "float32")
        assert_close(call(x, out=out).get(), expected)


def sequence_calls(rng):
    weights = cydnn.RNNWeights(cydnn.RNNDescriptor("lstm", 4, 4)).initialize(seed=0)
    named = {name: weights[name] for name in weights}
    texts = [cydnn.to_device(text, "int32") for text in ([1, 2, 3, 1], [4] * 4, [1] * 4)]

    def lstm(x, **k):
        y, *_, state = F.lstm(x[0], named, lengths=[4, 2, 3, 4], return_state=True, **k)
        return F.lstm_backward(y, state, **k)[1].array

    def ctc(x, **k):
        return F.ctc_loss(x[0], *texts, 0, "sum", True, max_target_length=1, **k)

    return [lstm, ctc]


def test_sequences_may_have_any_strides(device, rng):
    for view in views(rng).values():
        for call in sequence_calls(rng):
            assert_close(call(view), call(view.copy(format="NCHW")).to_host())


def churn():
    gc.collect()
    return [cydnn.empty(size, "uint8").fill(255) for size in (16, 1 << 10, 1 << 14) * 16]


@pytest.mark.gpu
@pytest.mark.parametrize("device", [0], indirect=True)
@pytest.mark.parametrize("sequences", [False, True])
def test_our_graph_repeats_the_calls_on_new_values(calls, handle, rng, sequences):
    for call in sequence_calls(rng) if sequences else calls.values():
        x = views(rng)["gaps"]
        call(x, handle=handle)
        with handle.capture() as graph:
            y = call(x, handle=handle)
        x.copy_from(rng.standard_normal(SHAPE))
        others = churn()
        graph.launch()
        assert_close(y, call(x).to_host())
        assert all((other.to_host() == 255).all() for other in others)


@pytest.mark.gpu
@pytest.mark.parametrize("device", [0], indirect=True)
@pytest.mark.parametrize("sequences", [False, True])
def test_pytorchs_graph_repeats_the_calls_on_the_default_handle(calls, rng, torch, sequences):
    for call in sequence_calls(rng) if sequences else calls.values():
        x, graph = torch.zeros((*SHAPE, 2), device="cuda")[..., 0], torch.cuda.CUDAGraph()
        call(x)
        with torch.cuda.graph(graph):
            y = F.tanh(call(x))
        x.normal_()
        others = churn()
        graph.replay()
        assert_close(y, F.tanh(call(x)).to_host())
        assert all((other.to_host() == 255).all() for other in others)


def test_a_handle_of_cublas_is_refused():
    with pytest.raises(cydnn.Error, match="softmax: handle: expected a Handle, not BlasHandle"):
        F.softmax(cydnn.zeros(3, device="cpu"), 0, handle=cydnn.BlasHandle("cpu"))

"""What only a GPU shows of `cydnn.torch`: streams, graphs, memory, inductor and real training."""

import copy
import gc

import pytest

import cydnn

torch = pytest.importorskip("torch")

from torch.nn import functional as nn
from torch.testing import assert_close

import cydnn.torch as ct
from cydnn.torch import _running, _trial
from cydnn.torch._layers import Outcome
from support import torch_models as models

pytestmark = pytest.mark.gpu


def layers(x, w, depthwise, scale):
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        y = ct.conv(ct.conv(x, w, stride=4), depthwise, padding=3, groups=64)
        y = ct.rms_norm(ct.layer_norm(y.flatten(2).mT, 64, scale), 64, scale).unsqueeze(1)
        return ct.scaled_dot_product_attention(y, y, y, is_causal=True)


def leaves():
    x = torch.randn(8, 3, 64, 64, device="cuda").contiguous(memory_format=torch.channels_last)
    others = [torch.randn(shape, device="cuda") / 7 for shape in [(64, 3, 4, 4), (64, 1, 7, 7), (64,)]]
    return [each.requires_grad_() for each in (x, *others)]


def step(inputs, function=layers):
    y = function(*inputs)
    return y.detach(), *torch.autograd.grad(y.float().square().sum(), inputs)


def assert_near(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.float() - theirs.float()).norm() <= 0.03 * theirs.float().norm()


def captured(work):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = work()
    return graph, results


def test_both_passes_run_on_the_current_stream():
    wanted = step(leaves())
    torch.manual_seed(0)
    x, *others = leaves()
    late = torch.full_like(x, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        found = step([late.copy_(x.detach()).requires_grad_(), *others])
    assert _running.context_of(x).handle.stream.ptr == stream.cuda_stream
    stream.synchronize()
    assert_near(found, wanted)


def test_a_graph_of_both_passes_follows_its_inputs_and_leaves_no_memory_behind():
    def step_on_this_thread():
        """Autograd's own thread lets go of the gradients only some time after it has given them."""
        with torch.autograd.set_multithreading_enabled(False):
            return step(inputs)

    inputs = leaves()
    step_on_this_thread()
    gc.collect()  # or earlier tests' tensors may go between the two counts
    before = torch.cuda.memory_allocated(), cydnn.memory_usage().used
    graph, results = captured(lambda: step(inputs))
    for _ in range(2):
        inputs[0].data.normal_()
        poison = [torch.full((1 << n,), torch.nan, device="cuda") for n in range(8, 24)]
        graph.replay()
        assert all(each.isnan().all() for each in poison)
        assert_near(results, step_on_this_thread())
    del graph, results, poison
    gc.collect()
    assert (torch.cuda.memory_allocated(), cydnn.memory_usage().used) == before


def test_each_launch_of_a_graph_drops_anew():
    q = torch.randn(2, 2, 128, 64, device="cuda", dtype=torch.bfloat16)
    graph, y = captured(lambda: ct.scaled_dot_product_attention(q, q, q, dropout_p=0.5))
    graph.replay()
    first = y.clone()
    graph.replay()
    assert not torch.equal(first, y)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_gives_the_eager_results(mode):
    inputs, compiled = leaves(), torch.compile(layers, fullgraph=True, mode=mode)
    wanted = step(inputs)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_near(step(inputs, compiled), wanted)


def test_float32_is_exact_without_tf32_and_the_same_at_each_run_with_determinism():
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
    inputs = [
        torch.randn(s, device="cuda", requires_grad=True) for s in [(32, 64, 28, 28), (64, 64, 3, 3)]
    ]
    found, wanted = step(inputs, ct.conv), step([each.double() for each in inputs], nn.conv2d)
    assert (found[0] - wanted[0]).norm() < 1e-5 * wanted[0].norm()
    assert_close(found, step(inputs, ct.conv), rtol=0, atol=0)


def test_attention_in_float32_is_pytorchs(ran):
    q = torch.randn(2, 2, 16, 8, device="cuda")
    assert_close(ct.scaled_dot_product_attention(q, q, q), nn.scaled_dot_product_attention(q, q, q))
    assert not ran


@pytest.fixture
def twins(monkeypatch):
    """A short ConvNeXt, its copy with every layer switched, and a batch."""
    monkeypatch.setattr(_trial, "compare", lambda *_: Outcome(2.0, 1.0))
    plain = models.convnext_t(1).to("cuda", memory_format=torch.channels_last)
    x = torch.randn(64, 3, 64, 64, device="cuda").contiguous(memory_format=torch.channels_last)
    with torch.autocast("cuda", torch.bfloat16):
        fast = ct.accelerate(copy.deepcopy(plain), x, search=False, progress=False)
    assert ct.summary(fast).endswith("16 of 16 calls."), ct.summary(fast)
    return plain, fast, x


def gradients(model, x):
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        y = model(x)
    return y.detach(), *torch.autograd.grad(y.float().square().sum(), [*model.parameters()][:2])


def test_an_accelerated_model_can_be_captured_and_compiled(twins):
    plain, fast, x = twins
    graph, results = captured(lambda: gradients(fast, x))
    x.normal_()
    graph.replay()
    assert_near(results, wanted := gradients(plain, x))
    assert_near(gradients(torch.compile(fast, fullgraph=True), x), wanted)


def test_peak_memory_is_at_most_a_tenth_more(twins):
    *pair, x = twins
    peaks = []
    for model in pair:
        train, labels = models.training_step(model, "cuda"), torch.zeros(64, dtype=int, device="cuda")
        train(x, labels)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        train(x, labels)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] <= 1.1 * peaks[0]


def test_200_steps_stay_within_the_noise_between_seeds(twins):
    plain, fast, _ = twins
    runs = (copy.deepcopy(plain), 0), (plain, 1), (fast, 0)
    first, other, ours = (models.losses(model, "cuda", seed) for model, seed in runs)
    assert ours[-20:].mean() < ours[:20].mean() / 2
    assert (ours - first).abs().mean() <= (other - first).abs().mean()

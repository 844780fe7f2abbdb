"""Models that change themselves as they run, or that someone changes around `accelerate`."""

import copy
from types import MethodType

import pytest

import cydnn

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import cydnn.torch as ct
from cydnn.torch import _trial
from cydnn.torch._layers import Call, Outcome, call_of


@pytest.fixture(autouse=True)
def _cydnn_wins(monkeypatch):
    monkeypatch.setattr(_trial, "compare", lambda *_: Outcome(2.0, 1.0))


@pytest.fixture
def x(where):
    return torch.randn(2, 4, 5, 6, device=where, dtype=torch.float64)


@pytest.fixture
def layer(x):
    return nn.Conv2d(4, 4, 3, padding=1).to(x)


def accelerate(model, x):
    return ct.accelerate(model, x, search=False, progress=False)


def doubling(self, x, *_):
    return 2 * F.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation)


class Doubling(nn.Conv2d):
    forward = doubling


PATCHES = {
    "its _conv_forward": lambda layer: (layer, "_conv_forward", MethodType(doubling, layer)),
    "its class": lambda layer: (layer, "__class__", Doubling),
    "the class's forward": lambda layer: (nn.Conv2d, "forward", doubling),
    "the class's _conv_forward": lambda layer: (nn.Conv2d, "_conv_forward", doubling),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("what", PATCHES)
def test_a_replaced_method_runs(what, when, layer, x, monkeypatch, ran):
    wanted = 2 * layer(x)
    if when == "after":
        accelerate(layer, x)
    monkeypatch.setattr(*PATCHES[what](layer))
    if when == "before":
        accelerate(layer, x)
    for model in layer, torch.compile(layer, fullgraph=True, backend="aot_eager"):
        ran.clear()
        assert_close(model(x), wanted)
        assert ran


def test_a_wrapper_around_the_switch_stays_through_a_pin_a_replica_and_undo(layer, x, ran):
    wanted, names = 2 * layer(x), {*vars(layer), "forward"}
    switched = accelerate(layer, x).forward
    layer.forward = wrapper = lambda x: 2 * switched(x)
    assert_close(layer._replicate_for_data_parallel()(x), wanted)
    ct.pin(accelerate(layer, x), "cydnn")
    ran.clear()
    assert_close(layer(x), wanted)
    assert_close(ct.undo(layer)(x), wanted)
    assert (len(ran), layer.forward, set(vars(layer))) == (1, wrapper, names)


class Positions(nn.Module):
    """Keeps a table that grows with its input, as rotary embeddings do."""

    def __init__(self, has_table):
        super().__init__()
        self.length = 0
        if has_table:
            self.register_buffer("table", torch.zeros(1))

    def forward(self, x):
        if x.shape[-1] > self.length:
            self.length = x.shape[-1]
            self.register_buffer("table", torch.arange(self.length).to(x), persistent=False)
        return x + self.table


@pytest.mark.parametrize("has_table", [False, True])
def test_a_module_that_remembers_what_its_buffers_hold_is_put_back_whole(has_table, layer, x):
    plain = nn.Sequential(layer, Positions(has_table))
    model = accelerate(copy.deepcopy(plain), x)
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert_close(model(x), plain(x))


class Remembering(nn.Module):
    """It writes a queue in place, and counts its calls in a new tensor if it is scripted."""

    def __init__(self):
        super().__init__()
        self.next = 0
        self.register_buffer("queue", torch.zeros(3))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.queue[self.next] = 1
        if torch.jit.is_scripting():
            self.calls = self.calls + 1
        else:
            self.next += 1
        return x


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("form", [nn.Module.train, torch.jit.script])
def test_a_queue_is_put_back_also_in_a_scripted_part(form, layer, x):
    model = accelerate(nn.Sequential(layer, form(Remembering().to(x))), x)
    assert ct.summary(model).endswith("1 of 1 calls.")
    assert (model[1].queue.tolist(), model[1].next, model[1].calls) == ([0, 0, 0], 0, 0)


def test_weights_that_are_loaded_under_the_same_autocast_count(layer, x, where):
    model, x = nn.Sequential(layer, nn.Linear(6, 3, bias=False)).to(where, torch.float32), x.float()
    with torch.autocast(where, torch.bfloat16):
        accelerate(model, x)[1].load_state_dict({"weight": torch.zeros(3, 6)})
        assert not model(x).any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_accelerating_for_inference_too_keeps_the_backward_ways(mode, layer, x, ran):
    accelerate(layer, x)
    with mode():
        accelerate(layer.eval(), x)
    ran.clear()
    layer(x).sum().backward()
    assert len(ran) == 2


def test_a_compiled_model_follows_its_own_switches(layer, x, ran):
    plain = nn.Sequential(layer)
    fast = accelerate(copy.deepcopy(plain), x)
    plain, fast = (torch.compile(each, fullgraph=True, backend="aot_eager") for each in (plain, fast))

    def count(model):
        ran.clear()
        assert_close(model(x), layer(x))
        return len(ran)

    assert [count(plain), count(fast), count(plain), count(ct.undo(fast))] == [0, 1, 0, 0]


def test_a_compiled_model_leaves_tensor_subclasses_to_pytorch(layer, x, ran):
    from torch.testing._internal.two_tensor import TwoTensor

    wanted = layer(-x)
    compiled = torch.compile(accelerate(layer, x), fullgraph=True, backend="aot_eager")
    ran.clear()
    assert_close(compiled(TwoTensor(x, -x)).b, wanted)
    assert not ran


class Negating(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return -result if function is torch.conv2d else result


def test_a_mode_sees_pytorchs_functions_unless_it_only_sets_the_device(layer, x, ran):
    wanted = layer(x)
    accelerate(layer, x)
    ran.clear()
    with Negating():
        assert_close(layer(x), -wanted)
    with FlopCounterMode(display=False) as counter:
        layer(x)
    assert (counter.get_total_flops(), ran) == (2 * wanted.numel() * 4 * 3 * 3, [])
    with torch.device("meta"):
        found = layer(x)
    assert_close(found, wanted)
    assert ran


def test_an_rms_norm_stays_where_pytorch_takes_the_eps_of_a_half_type(where, monkeypatch):
    """Its first versions of the layer did."""
    monkeypatch.setattr(F, "rms_norm", lambda x, *given: torch.rms_norm(x, *given[:2], 2**-10))
    x = torch.randn(4, 8, device=where, dtype=torch.float16)
    call = Call(*call_of((x, None, None), ("rms", (8,), None)))
    case = _trial.tried(call, (False,) * 3, is_stock=True, search=False)
    assert case.refusal == "the results differ from PyTorch's"


def test_a_norms_search_has_only_ways_that_a_pin_can_run(x, monkeypatch):
    layer = accelerate(nn.LayerNorm(6).to(x), x)
    monkeypatch.setattr(cydnn.NormalizationProblem, "search", lambda *_, deterministic: deterministic)
    assert ct.search(layer, "backward") is True

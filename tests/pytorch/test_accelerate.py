"""`accelerate` and its companions. The tests say who wins, in place of the clock."""

import copy
import io
import itertools
import pickle
import random
import re

import numpy as np
import pytest

import cydnn

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import cydnn.torch as ct
from cydnn.torch import _timing, _trial
from cydnn.torch._layers import Outcome
from cydnn.tuning import race
from support import ROOT

COMPARE = _trial.compare


@pytest.fixture(autouse=True)
def ratios(monkeypatch):
    """Our time over PyTorch's for each direction, and the list of those that were "timed"."""
    given = {"timed": []}

    def compare(bench, what, theirs, ours):
        theirs(), ours()
        given["timed"].append(what)
        return Outcome(100e-6, 100e-6 * given.get(what, 0.5))

    monkeypatch.setattr(_trial, "compare", compare)
    return given


class LayerNorm2d(nn.LayerNorm):
    """Of the kind that ConvNeXts have."""

    def forward(self, x):
        y = F.layer_norm(x.movedim(1, -1), self.normalized_shape, self.weight, self.bias, self.eps)
        return y.movedim(-1, 1)


class OwnNorm(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(size))

    def forward(self, x):
        return F.layer_norm(x, [x.shape[-1]], bias=self.shift, eps=0.1)


class Standardized(nn.Conv2d):
    def forward(self, x, gain=2):
        return F.conv2d(x, gain * (self.weight - self.weight.mean()), padding=self.padding)


class Doubling(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return 2 * super()._conv_forward(x, weight, bias)


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = self.second = nn.Conv2d(4, 4, 2)

    def forward(self, x):
        return self.second(input=self.first(x).relu_())


class Upsampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.ConvTranspose2d(4, 2, 3, stride=2, padding=1)

    def forward(self, x):
        return self.conv(x, output_size=[2 * size for size in x.shape[2:]])


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("spread", torch.ones(1).expand(3), persistent=False)
        self.register_buffer("sparse", torch.eye(2).to_sparse(), persistent=False)

    def forward(self, x):
        self.calls = self.calls + 1
        return x + random.random() + np.random.rand()


def network(where):
    layers = [nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), LayerNorm2d(8)]
    layers += [nn.Conv2d(8, 8, 3, groups=8), nn.Dropout(0.1), nn.Flatten(), nn.Linear(96, 5)]
    model = nn.Sequential(*layers, nn.LayerNorm(5))
    return model.to(where, torch.float64, memory_format=torch.channels_last)


def images(where, count=2):
    x = torch.randn(count, 4, 5, 6, device=where, dtype=torch.float64)
    return x.contiguous(memory_format=torch.channels_last).requires_grad_()


def accelerate(model, *inputs, **options):
    return ct.accelerate(model, *inputs, **{"search": False, "progress": False} | options)


def step(model, x):
    torch.manual_seed(1)
    y = model(x)
    leaves = [each for each in (x, *model.parameters()) if each.requires_grad]
    loss = (y * torch.arange(y.numel(), device=y.device).cos().view(y.shape)).sum()
    return y, *torch.autograd.grad(loss, leaves, materialize_grads=True)


def directions(steps):
    return [getattr(each.routine.problem, "direction", "forward") for each in steps]


LAYERS = {
    "conv": lambda: nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2),
    "no bias": lambda: nn.Conv2d(4, 6, 1, bias=False),
    "same": lambda: nn.Conv2d(4, 6, (4, 3), padding="same", dilation=(1, 2)),
    "reflect": lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"),
    "circular same": lambda: nn.Conv2d(4, 6, 2, padding="same", padding_mode="circular"),
    "1-D": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 3), nn.ReLU(inplace=True)),
    "3-D, no batch": lambda: nn.Conv3d(2, 3, 2),
    "transpose": Upsampling,
    "shared": Shared,
    "own forward": lambda: Standardized(4, 6, 3, padding=1),
    "own _conv_forward": lambda: Doubling(4, 6, 3),
    "weight norm": lambda: parametrizations.weight_norm(nn.Conv2d(4, 6, 3)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Conv2d(4, 6, 3)),
    "layer norm": lambda: nn.Sequential(nn.LayerNorm((5, 6)), nn.ReLU(inplace=True)),
    "bare layer norm": lambda: nn.LayerNorm(6, elementwise_affine=False),
    "norm of channels": lambda: LayerNorm2d(4),
    "own norm": lambda: OwnNorm(6),
    "rms norm": lambda: nn.Sequential(nn.Flatten(), nn.RMSNorm(120)),
}
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.parametrize("loser", [None, "forward", "backward", "backward_input"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_switched_layer_gives_the_same_results_strides_and_gradients(name, loser, where, ran, ratios):
    ratios[loser] = 2
    plain, x = LAYERS[name]().to(where, torch.float64), images(where)
    model = copy.deepcopy(plain)
    assert accelerate(model, x) is model
    ran.clear()
    found, wanted = step(model, x), step(plain, x)
    assert ran, ct.summary(model)
    assert_close(found, wanted)
    assert_close(found[0], wanted[0], check_stride=True)
    assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ({}, ["forward", "backward_data", "backward_filter"]),
        ({"forward": 1.5, "backward_input": 0.95}, ["backward_filter"]),
        ({"backward_weight": 1}, ["forward", "backward_data"]),
        ({"whole layer": 0.99}, []),
        (dict.fromkeys(["forward", "backward_input", "backward_weight"], 1), []),
    ],
)
def test_only_clear_wins_are_switched(given, wanted, where, ran, ratios):
    ratios |= given
    layer = accelerate(nn.Conv2d(4, 6, 3).to(where, torch.float64), x := images(where))
    ran.clear()
    step(layer, x)
    assert directions(ran) == wanted
    assert ("forward" in vars(layer)) == bool(wanted)


def test_only_the_needed_directions_are_timed_and_equal_layers_once(where, ratios):
    model = nn.Sequential(*(nn.Conv2d(4, 4, 3, padding=1) for _ in range(3))).to(where, torch.float64)
    accelerate(model, images(where).detach().contiguous())
    first = ["forward", "backward_weight", "whole layer"]
    assert ratios["timed"] == [*first, "forward", "backward_input", *first[1:]]
    ratios["timed"].clear()
    with torch.no_grad():
        accelerate(model, images(where, 3).contiguous())
    assert ratios["timed"] == ["forward", "whole layer"]


def test_a_time_is_the_median_of_turns_that_leave_the_warm_up_out(monkeypatch):
    now, costs = [0.0], iter([9, 9, 3, 1, 100, 2, 4])

    def spend(seconds):
        now[0] += seconds

    monkeypatch.setattr(_timing, "perf_counter", lambda: now[0])
    contenders = [lambda: spend(next(costs)), lambda: spend(7)]
    assert _timing.times_of(contenders, torch.device("cpu")) == [(3, 0), (7, 0)]


@pytest.mark.gpu
def test_on_a_gpu_each_direction_has_a_time_on_the_device_and_one_on_the_host(monkeypatch):
    monkeypatch.setattr(_trial, "compare", COMPARE)
    layer = accelerate(nn.Conv2d(4, 6, 3).to("cuda", torch.float64), images("cuda"))
    (case,) = layer._cydnn_switch.cases
    assert case.outcomes.keys() >= {"forward", "backward_input", "backward_weight"}
    for outcome in case.outcomes.values():
        assert min(outcome.theirs, outcome.ours, outcome.their_host, outcome.our_host) > 0


@pytest.mark.parametrize(
    ("ours", "added_host", "is_switched"), [(50, 40, True), (50, 41, False), (99, -50, False)]
)
def test_added_host_time_counts_against_the_gpus_gain(
    ours, added_host, is_switched, where, monkeypatch
):
    monkeypatch.setattr(_trial, "compare", lambda *_: Outcome(100, ours, 500, 500 + added_host))
    layer = accelerate(nn.Conv2d(4, 6, 3).to(where, torch.float64), images(where))
    assert ("forward" in vars(layer)) == is_switched


@pytest.mark.parametrize(("our_cost", "switched"), [(0.25, 0), (-0.25, 1)])
def test_the_clock_decides_who_runs_a_layer(cpu_handle, monkeypatch, ran, our_cost, switched):
    """Any work takes one tick, and each of cydnn's steps in it changes that by `our_cost`."""
    ticks = itertools.count()
    monkeypatch.setattr(_timing, "perf_counter", lambda: next(ticks) + our_cost * len(ran))
    monkeypatch.setattr(_trial, "compare", COMPARE)
    layer = accelerate(nn.Conv2d(16, 16, 3), torch.randn(2, 16, 24, 24))
    assert ct.summary(layer).endswith(f"{switched} of 1 calls.")


def test_a_way_with_another_result_is_not_switched(where, monkeypatch):
    call = ct._running.Context.call
    monkeypatch.setattr(ct._running.Context, "call", lambda *a: (call(*a), a[2][-1].data.mul_(1.2)))
    layer = accelerate(nn.Conv2d(4, 6, 3).to(where, torch.float64), images(where))
    assert "PyTorch: the results differ from PyTorch's" in ct.summary(layer)
    assert "forward" not in vars(layer)


def test_a_layer_that_cydnn_cannot_run_stays_and_says_why(where):
    layer = nn.ConvTranspose2d(4, 2, 3, dilation=2, output_padding=1).to(where, torch.float64)
    assert "PyTorch: output_padding (1, 1) must be below" in ct.summary(
        accelerate(layer, images(where))
    )
    with pytest.raises(cydnn.ArgumentError, match="cydnn cannot run this layer"):
        ct.pin(layer, "cydnn")


def test_a_missing_library_is_an_error_and_no_layers_refusal(cpu_handle, monkeypatch):
    def fail(*_):
        raise cydnn.LibraryError("cuDNN 9 could not be loaded")

    monkeypatch.setattr(ct._running.Context, "call", fail)
    with pytest.raises(cydnn.LibraryError):
        accelerate(nn.LayerNorm(3), torch.randn(2, 3))


def draws(where):
    return random.random(), np.random.rand(), torch.rand(()).item(), torch.rand((), device=where).item()


def seed():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)


@pytest.mark.parametrize("fails", [False, True])
def test_the_trial_leaves_the_model_and_the_generators_as_they_were(fails, where):
    model, x = network(where).append(Counting().to(where)), images(where)
    model[5].eval()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    seen = []
    model[4].register_forward_hook(lambda module, inputs, output: seen.append(output.shape))
    if fails:
        model.append(nn.Linear(3, 3))

    def identities():
        hooks = [
            (*m._forward_hooks, *m._forward_pre_hooks, m.training, type(m)) for m in model.modules()
        ]
        return hooks, [*map(id, model.parameters())], [*map(id, model.buffers())], [*model.state_dict()]

    before, values = identities(), copy.deepcopy(model.state_dict())
    seed()
    if fails:
        with pytest.raises(RuntimeError, match="mat1 and mat2|device"):
            accelerate(model, x)
    else:
        accelerate(model, x, search=True)
    found = draws(where)
    seed()
    assert (found, identities(), len(seen)) == (draws(where), before, 1)
    assert_close(model.state_dict(), values, rtol=0, atol=0)
    assert [p.grad is None for p in (x, *model.parameters())].count(False) == 1
    assert model[0].weight.grad.eq(1).all()
    model[:9](x)
    assert len(seen) == 2


def test_other_shapes_are_pytorchs_until_they_are_accelerated_too(where, ran):
    plain = network(where)
    model, first, other = copy.deepcopy(plain), images(where), images(where, 3)
    accelerate(model, first)
    ran.clear()
    assert_close(step(model, other), step(plain, other))
    assert not ran
    accelerate(model, other)
    for x in first, other:
        ran.clear()
        assert_close(step(model, x), step(plain, x))
        assert len(ran) == 10
    assert_close(step(model.float(), first.float()), step(plain.float(), first.float()))


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_a_copy_is_accelerated_and_runs_on_its_own_weights(copied, where, ran):
    plain, x = network(where), images(where)
    model = accelerate(copy.deepcopy(plain), x)
    twin = copied(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    ct.undo(model)
    ran.clear()
    assert_close(step(twin, x), step(plain, x))
    assert len(ran) == 10


def test_a_replica_for_data_parallel_runs_on_its_own_weights(where):
    layer = accelerate(nn.Conv2d(4, 6, 3, bias=False).to(where, torch.float64), x := images(where))
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = 2 * layer.weight, None
    assert_close(replica(x), 2 * layer(x))


def doubled(x):
    return 2 * F.layer_norm(x, [6])


def test_undo_leaves_nothing_and_keeps_anothers_forward(where, ran):
    model, x = nn.Sequential(nn.LayerNorm(6), network(where)).to(where, torch.float64), images(where)
    model[0].forward = doubled
    before, wanted = [set(vars(module)) for module in model.modules()], step(model, x)
    assert_close(step(accelerate(accelerate(model, x), x), x), wanted)
    assert ct.summary(model).endswith("5 of 5 calls.")
    ran.clear()
    assert_close(step(ct.undo(model), x), wanted)
    assert ([set(vars(module)) for module in model.modules()], ran) == (before, [])
    assert model[0].forward is doubled


def test_the_table_has_each_direction_with_its_gain_and_way(cpu_handle, ratios, capsys):
    ratios["backward_input"] = 2
    model = nn.Sequential()
    model.add_module("[bold]stem", nn.Conv2d(4, 6, 3, bias=False).double())
    accelerate(model, images("cpu"), verbose=True, progress=True)
    out, err = capsys.readouterr()
    head, forward, by_input, _, whole, total = (" ".join(line.split()) for line in out.splitlines())
    assert head == "layer input direction PyTorch µs cydnn µs gain host µs way"
    assert forward == f"[bold]stem 2x4x5x6 forward 100.0 50.0 2.00x +0 {ct.search(model[0])[0].name}"
    assert by_input == "backward_input 100.0 200.0 0.50x +0 PyTorch"
    assert whole == "whole layer 100.0 50.0 2.00x +0 cydnn"
    assert total == "cydnn runs all or part of 1 of 1 calls."
    assert err == "cydnn: timing [bold]stem (1 of 1)\n"


def test_a_terminal_gets_a_bar(cpu_handle, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    accelerate(nn.LayerNorm(3), torch.randn(2, 3), progress=True)
    assert "Timing LayerNorm" in capsys.readouterr().err


@pytest.mark.parametrize("direction", ["forward", "backward_input", "backward_weight"])
def test_a_pinned_row_runs_also_when_compiled_and_accelerated_again(direction, where, ran, ratios):
    ratios["whole layer"] = 2
    plain, x = nn.Conv2d(4, 6, 3).to(where, torch.float64), images(where)
    layer = accelerate(copy.deepcopy(plain), x)
    row = [row for row in ct.search(layer, direction) if row.ok][-1]
    ct.pin(layer, row, direction)
    assert f"{row.name} (pinned)" in ct.summary(accelerate(layer, x))
    for model in layer, torch.compile(layer, fullgraph=True, backend="aot_eager"):
        ran.clear()
        assert_close(step(model, x), step(plain, x))
        assert [each.choice for each in ran] == [row.choice]
    ct.pin(layer, "torch", direction)
    assert "forward" not in vars(layer)


def test_a_pin_is_for_one_layer_and_an_rms_norm_changes_sides_whole(where, ran):
    model = nn.Sequential(nn.RMSNorm(6), nn.RMSNorm(6)).to(where, torch.float64)
    accelerate(model, x := images(where).contiguous())
    for way, count in ("torch", 2), (ct.search(model[0], "backward")[0], 4):
        ct.pin(model[0], way, "backward")
        ran.clear()
        step(model, x)
        assert len(ran) == count


def test_a_second_start_searches_nothing(where, tmp_path, monkeypatch):
    cydnn.use_cache(path := tmp_path / "searches.json")
    accelerate(network(where), images(where), search=True)
    assert path.read_text().count('"candidates"') == 12
    cydnn.forget_searches()
    cydnn.use_cache(path)
    monkeypatch.setattr(race, "_Race", None)
    assert ct.summary(accelerate(network(where), images(where), search=True)).endswith("4 of 4 calls.")


def test_compiling_keeps_the_convolutions_and_leaves_the_norms_to_the_compiler(where, ran, ratios):
    ratios["forward"] = 2
    plain, x = (
        nn.Sequential(Standardized(4, 4, 3, padding=1).to(where, torch.float64), network(where)),
        images(where),
    )
    model = accelerate(copy.deepcopy(plain), x)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for given, count in (x, 6), (images(where, 3), 0), (x, 6):
        ran.clear()
        assert_close(step(compiled, given), step(plain, given))
        assert len(ran) == count


def test_autocast_and_checkpointing_work_as_in_the_plain_model(where, ran):
    plain, x = network(where).float(), images(where).detach().float().requires_grad_()
    with torch.autocast(where, torch.bfloat16):
        model = accelerate(copy.deepcopy(plain), x)
    ran.clear()
    found = []
    for each in model, plain:
        torch.manual_seed(1)
        with torch.autocast(where, torch.bfloat16):
            y = checkpoint(each, x, use_reentrant=False)
        found.append([y, *torch.autograd.grad(y[:, 0].sum(), [x, each[0].weight])])
    assert len(ran) >= 12
    for ours, theirs in zip(*found, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_a_model_that_was_accelerated_for_inference_still_trains(where, ran):
    plain, x = network(where).eval(), images(where)
    with torch.inference_mode():
        model = accelerate(copy.deepcopy(plain), x)
        assert_close(model(x), plain(x))
    model = copy.deepcopy(plain)
    with torch.inference_mode():
        accelerate(model, x)
    ran.clear()
    assert_close(step(model.train(), x), step(plain.train(), x))
    assert directions(ran) == ["forward"] * 4


def test_a_short_training_follows_the_plain_models(where):
    plain, x = network(where), images(where, 8).detach()
    labels, curves = torch.arange(8, device=where) % 5, []
    for model in accelerate(copy.deepcopy(plain), x), plain:
        torch.manual_seed(2)
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), []
        for _ in range(20):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), labels)).backward()
            optimizer.step()
            losses.append(loss.item())
        curves.append(losses)
    assert curves[0] == pytest.approx(curves[1], rel=1e-6)
    assert curves[0][-1] < curves[0][0] / 2


MISTAKES = {
    "takes a torch.nn.Module, not function": lambda layer, x: accelerate(doubled, x),
    "accelerate it first": lambda layer, x: accelerate(torch.compile(layer, backend="eager"), x),
    "lazy parameters": lambda layer, x: accelerate(nn.LazyConv2d(3, 1), x),
    "has not seen this ReLU": lambda layer, x: ct.search(nn.ReLU()),
    "direction must be one of forward, backward_input": lambda layer, x: ct.search(layer, "backward"),
    "call must be from 0 to 0": lambda layer, x: ct.pin(layer, "torch", call=1),
    "row must be a row of a search": lambda layer, x: ct.pin(layer, 0),
    "cannot run": lambda layer, x: ct.pin(layer, ct.search(accelerate(nn.LayerNorm(6).double(), x))[0]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message, cpu_handle):
    layer = accelerate(nn.Conv2d(4, 6, 3).double(), x := images("cpu"))
    with pytest.raises(cydnn.Error, match=message):
        MISTAKES[message](layer, x)


def test_keyword_inputs_reach_the_model(cpu_handle):
    layer = accelerate(Standardized(4, 6, 3).double(), keywords={"x": images("cpu"), "gain": 3})
    assert ct.summary(layer).endswith("1 of 1 calls.")


def test_a_model_on_the_cpu_does_not_choose_the_reference_device():
    with pytest.raises(cydnn.ArgumentError, match="move it to an NVIDIA GPU"):
        accelerate(network("cpu"), images("cpu"))


def test_the_pages_code_runs_from_top_to_bottom(device, tmp_path, monkeypatch):
    """Its blocks are marked `py`, so that the other pages' test needs no PyTorch."""
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs" / "torch.md").read_text(), re.S | re.M)
    exec("".join(blocks), names := {})
    assert names["model"][0].weight.grad.abs().sum() > 0

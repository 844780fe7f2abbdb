"""The operators of `cydnn.torch`, against PyTorch's own."""

import subprocess
import sys
import threading
from functools import partial
from typing import NamedTuple

import pytest

import cydnn

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import cydnn.torch as ct
from cydnn.torch import _running

sdpa = ct.scaled_dot_product_attention


class Case(NamedTuple):
    ours: object
    theirs: object
    shapes: list

    def inputs(self, where, dtype=torch.float64):
        if where == "cuda" and self in ATTENTION.values() and dtype == torch.float64:
            pytest.skip("on a GPU, attention in float64 is PyTorch's")
        return [torch.randn(s, device=where, dtype=dtype, requires_grad=True) for s in self.shapes]


def same(ours, theirs, *shapes, **settings):
    return Case(partial(ours, **settings), partial(theirs, **settings), shapes)


def last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def causal(mask):
    return mask.masked_fill(torch.ones_like(mask, dtype=torch.bool).triu(1), -torch.inf)


def by_token(function):
    return lambda qkv: function(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)


def stripes(q):
    return torch.arange(15, device=q.device).view(3, 5) % 3 > 0


X, W, B = (2, 4, 5, 6), (6, 4, 3, 2), (6,)
Q, KV = (2, 2, 3, 8), (2, 2, 5, 8)
ATTENTION = {
    "attention": same(sdpa, nn.scaled_dot_product_attention, Q, KV, (2, 2, 5, 16), scale=0.3),
    "grouped": same(sdpa, nn.scaled_dot_product_attention, (1, 4, 3, 8), KV, KV, enable_gqa=True),
    "bias": same(sdpa, nn.scaled_dot_product_attention, Q, KV, KV, (3, 5)),
    "rank 2": same(sdpa, nn.scaled_dot_product_attention, (3, 8), (5, 8), (5, 8)),
    "rank 3": same(sdpa, nn.scaled_dot_product_attention, (2, 3, 8), (1, 5, 8), (5, 8)),
    "rank 5": same(sdpa, nn.scaled_dot_product_attention, (2, *Q), KV, (2, 1, 1, 5, 8), (2, 1, 3, 5)),
    "packed": Case(by_token(sdpa), by_token(nn.scaled_dot_product_attention), [(2, 5, 3, 2, 8)]),
    "boolean mask": Case(
        lambda q, k, v: sdpa(q, k, v, stripes(q)),
        lambda q, k, v: nn.scaled_dot_product_attention(q, k, v, stripes(q)),
        [Q, KV, KV],
    ),
    "causal bias": Case(
        partial(sdpa, is_causal=True),
        lambda q, k, v, mask: nn.scaled_dot_product_attention(q, k, v, causal(mask)),
        [Q, KV, KV, (2, 2, 3, 5)],
    ),
    "one tensor thrice": Case(
        lambda x: sdpa(x, x, x), lambda x: nn.scaled_dot_product_attention(x, x, x), [Q]
    ),
}
CASES = ATTENTION | {
    "conv": same(ct.conv, nn.conv2d, X, W, B, stride=(2, 1), padding=[1, 2], dilation=(1, 2)),
    "1-D": same(ct.conv, nn.conv1d, (2, 4, 7), (6, 2, 3), groups=2, padding="valid"),
    "3-D": same(ct.conv, nn.conv3d, (1, 2, 3, 4, 3), (2, 1, 3, 3, 1), (2,), groups=2, padding=1),
    "no batch": same(ct.conv, nn.conv2d, X[1:], W, B),
    "same": same(ct.conv, nn.conv2d, X, W, padding="same"),
    "uneven": Case(
        partial(ct.conv, stride=2, padding=((0, 2), (3, 1))),
        lambda x, w: nn.conv2d(nn.pad(x, (3, 1, 0, 2)), w, stride=2),
        [X, W],
    ),
    "channels last": Case(lambda x, w, b: ct.conv(last(x), w, b), nn.conv2d, [X, W, B]),
    "1-D channels last": Case(lambda x, w: ct.conv(last(x), w), nn.conv1d, [(2, 4, 7), (3, 4, 2)]),
    "gaps": Case(
        lambda x, w: ct.conv(x[:, :, 1:, ::2], w), lambda x, w: nn.conv2d(x[:, :, 1:, ::2], w), [X, W]
    ),
    "residual": Case(
        lambda x, w, z: ct.conv(x, w, activation="silu", residual=z),
        lambda x, w, z: nn.silu(nn.conv2d(x, w) + z),
        [X, W, (2, 6, 3, 5)],
    ),
    "transpose": same(
        ct.conv_transpose,
        nn.conv_transpose2d,
        *(X, (4, 3, 3, 2), B),
        **{"stride": (2, 3), "padding": 1, "output_padding": (1, 2), "groups": 2, "dilation": (2, 1)},
    ),
    "output size": Case(
        partial(ct.conv_transpose, stride=3, padding=[(2, 1)], output_size=(2, 3, 15)),
        lambda x, w: nn.conv_transpose1d(x, w, stride=3, output_padding=2)[..., 2:-1],
        [(2, 4, 5), (4, 3, 4)],
    ),
    "layer": Case(
        lambda x, w, b: ct.layer_norm(x, (3, 5), w, b, 0.1),
        lambda x, w, b: nn.layer_norm(x, (3, 5), w, b, 0.1),
        [(2, 3, 5), (3, 5), (3, 5)],
    ),
    "bare layer": Case(lambda x: ct.layer_norm(x.mT, 3), lambda x: nn.layer_norm(x.mT, (3,)), [(3, 5)]),
    "only a weight": Case(
        lambda x, w: ct.layer_norm(x, 5, w), lambda x, w: nn.layer_norm(x, (5,), w), [(3, 5), (5,)]
    ),
    "only a bias": Case(
        lambda x, b: ct.layer_norm(x, 5, bias=b),
        lambda x, b: nn.layer_norm(x, (5,)) + b,
        [(3, 5), (5,)],
    ),
    "rms": Case(
        lambda x, w: ct.rms_norm(x, 5, w, 0.1),
        lambda x, w: nn.rms_norm(x, (5,), w, 0.1),
        [(3, 5), (5,)],
    ),
    "bare rms": same(ct.rms_norm, nn.rms_norm, (2, 3, 5), normalized_shape=[5]),
}
MAIN = ["conv", "transpose", "layer", "rms", "bias"]
every_case, main_cases = (pytest.mark.parametrize("name", names) for names in (CASES, MAIN))
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def with_gradients(function, inputs):
    output = function(*inputs)
    dy = torch.arange(output.numel(), device=output.device).cos().view(output.shape).to(output.dtype)
    return output, *torch.autograd.grad(output, inputs, dy)


def assert_near(ours, theirs, tolerance):
    for found, wanted in zip(ours, theirs, strict=True):
        assert (found.double() - wanted).norm() <= tolerance * wanted.norm()


@every_case
def test_results_and_gradients_are_pytorchs(name, where, ran):
    case = CASES[name]
    inputs = case.inputs(where)
    wanted = with_gradients(case.theirs, inputs)
    assert_close(with_gradients(case.ours, inputs), wanted)
    assert len(ran) >= 2
    with torch.no_grad():
        assert_close(case.ours(*inputs), wanted[0])


@every_case
def test_bfloat16_is_near_float64(name, where, ran):
    case = CASES[name]
    inputs = case.inputs(where, torch.bfloat16)
    wide = [x.detach().double().requires_grad_() for x in inputs]
    assert_near(with_gradients(case.ours, inputs), with_gradients(case.theirs, wide), 0.03)
    assert ran


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, arguments, keywords=None):
        if function.namespace == "cydnn":
            self.seen.append((function, arguments))
        return function(*arguments, **keywords or {})


def calls_of(name, where):
    case = CASES[name]
    inputs = case.inputs(where, torch.bfloat16 if where == "cuda" else torch.float32)
    with Calls() as calls:
        with_gradients(case.ours, inputs)
        with torch.no_grad():
            case.ours(*inputs)
    assert len(calls.seen) >= 3
    return [
        (op, [x.detach() if torch.is_tensor(x) else x for x in arguments])
        for op, arguments in calls.seen
    ]


@every_case
def test_fake_kernels_give_the_real_strides(name, where):
    for op, arguments in calls_of(name, where):
        fakes = op(*[x.to("meta") if torch.is_tensor(x) else x for x in arguments])
        described = [[(x.shape, x.stride(), x.dtype) for x in xs] for xs in (fakes, op(*arguments))]
        assert described[0] == described[1]


@main_cases
def test_opcheck_passes(name, where):
    (forward, arguments), *others = calls_of(name, where)
    leaves = [x.requires_grad_() if torch.is_tensor(x) else x for x in arguments]
    assert set(torch.library.opcheck(forward, leaves).values()) == {"SUCCESS"}
    for op, arguments in others:
        torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))


@main_cases
def test_gradcheck_passes_in_both_modes_and_twice(name, where):
    case = CASES[name]
    inputs, options = case.inputs(where), {"fast_mode": True, "nondet_tol": 1e-10}
    assert torch.autograd.gradcheck(case.ours, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(case.ours, inputs, **options)


@pytest.mark.parametrize("name", ["one tensor thrice", "causal bias", "grouped", "only a bias", "same"])
def test_gradients_that_are_differentiated_again_are_the_same(name, where):
    case = CASES[name]
    inputs = case.inputs(where)
    found = torch.autograd.grad(case.ours(*inputs).square().sum(), inputs, create_graph=True)
    assert all(each.requires_grad for each in found)
    assert_close(found, torch.autograd.grad(case.theirs(*inputs).square().sum(), inputs))


@pytest.mark.parametrize("name", [*MAIN[:-1], "attention"])
def test_torch_func_falls_back_to_pytorch(name, where):
    case = CASES[name]
    x, *others = case.inputs(where)
    found, wanted = (
        torch.vmap(torch.func.grad(lambda x, f=f: f(x, *others).square().sum()))(torch.stack([x, -x]))
        for f in (case.ours, case.theirs)
    )
    assert_close(found, wanted)


@main_cases
def test_autocast_gives_pytorchs_types(name, where):
    case = CASES[name]
    inputs = case.inputs(where, torch.float32)
    found, wanted = (
        with_gradients(
            torch.autocast(where, torch.bfloat16)(lambda x, *r, f=f: f(x.bfloat16(), *r)), inputs
        )
        for f in (case.ours, case.theirs)
    )
    assert [x.dtype for x in found] == [x.dtype for x in wanted]
    assert_near(found, [x.double() for x in wanted], 0.03)


@every_case
def test_a_compiled_function_is_one_graph(name, where, ran):
    case = CASES[name]
    inputs = case.inputs(where, torch.bfloat16 if where == "cuda" else torch.float32)
    compiled = torch.compile(lambda *xs: case.ours(*xs), fullgraph=True, backend="aot_eager")
    found = with_gradients(compiled, inputs)
    assert len(ran) >= 2
    assert_close(found, with_gradients(case.ours, inputs))


def block(x, w, scale):
    y = ct.conv(x, w, padding="same", activation="relu").flatten(2).mT
    y = ct.rms_norm(ct.layer_norm(y, 8, scale), 8).unsqueeze(1)
    return sdpa(y, y, y, is_causal=True)


def test_a_graph_with_dynamic_shapes_serves_other_sizes_under_autocast(where):
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    w, scale = (torch.randn(s, device=where, requires_grad=True) for s in [(8, 4, 3, 3), (8,)])
    for size in 5, 7:
        inputs = torch.randn(2, 4, size, size + 1, device=where, requires_grad=True), w, scale
        with torch._dynamo.config.patch(error_on_recompile=True), torch.autocast(where, torch.bfloat16):
            assert_close(with_gradients(compiled, inputs), with_gradients(block, inputs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout_again(reentrant, where):
    def layers(x, w):
        y = ct.layer_norm(ct.conv(x, w), 8)
        return sdpa(y, y, y, dropout_p=0.5)

    inputs = Case(None, None, [(2, 4, 6, 9), (2, 4, 3, 2)]).inputs(where, torch.bfloat16)
    torch.use_deterministic_algorithms(True)
    found = []
    for run in layers, partial(checkpoint, layers, use_reentrant=reentrant):
        torch.manual_seed(1)
        run(*inputs).square().sum().backward()
        found.append([x.grad for x in inputs])
        inputs = [x.detach().requires_grad_() for x in inputs]
    assert_close(*found, rtol=0, atol=0)
    assert not torch.equal(layers(*inputs), layers(*inputs))


def test_dropouts_gradient_is_that_of_its_mask_and_has_no_second(cpu_handle):
    def dropped(*inputs):
        torch.manual_seed(3)
        return sdpa(*inputs, dropout_p=0.4)

    inputs = CASES["attention"].inputs("cpu")
    assert torch.autograd.gradcheck(dropped, inputs, fast_mode=True)
    with pytest.raises(cydnn.NotSupportedError, match="with dropout there is no second derivative"):
        torch.autograd.grad(dropped(*inputs).sum(), inputs, create_graph=True)


@pytest.mark.parametrize("switch", ["none", "algorithms", "cudnn"])
def test_the_switches_for_determinism_reach_each_direction(switch, where):
    torch.use_deterministic_algorithms(switch == "algorithms")
    torch.backends.cudnn.deterministic = switch == "cudnn"
    inputs = CASES["conv"].inputs(where)
    plans = _running.context_of(inputs[0]).handle._plans
    plans.clear()
    with_gradients(CASES["conv"].ours, inputs)
    assert [key[5] for key in plans] == [switch != "none"] * 3


@pytest.mark.parametrize(
    ("allowed", "given", "wanted"), [(True, "default", 0), (False, "default", 3), (True, "fma", 3)]
)
def test_the_switch_for_tf32_reaches_each_direction(allowed, given, wanted, where, ran):
    torch.backends.cudnn.allow_tf32 = allowed
    with_gradients(partial(ct.conv, math_type=given), CASES["same"].inputs(where, torch.float32))
    assert [step.routine.problem.conv.math_type for step in ran] == [
        cydnn.capi.cudnnMathType_t(wanted)
    ] * 3


def test_the_newer_switch_for_tf32_counts_too(where, ran):
    if not hasattr(torch.backends.cudnn, "conv"):
        pytest.skip("this PyTorch has only allow_tf32")
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    ct.conv(*CASES["same"].inputs(where, torch.float32))
    assert ran[0].routine.problem.conv.math_type == cydnn.capi.CUDNN_FMA_MATH


@every_case
def test_cydnn_allocates_nothing_itself(name, where):
    case = CASES[name]
    inputs = case.inputs(where, torch.bfloat16)
    with_gradients(case.ours, inputs)
    cydnn.devices.reset_peak_memory()
    before = cydnn.memory_usage().used
    kept = with_gradients(case.ours, inputs)
    assert cydnn.memory_usage().peak <= before
    assert all(each.untyped_storage().resizable() for each in kept)


def test_a_workspace_is_pytorchs_and_lasts_for_one_call(where, monkeypatch):
    sizes, empty = [], torch.empty
    monkeypatch.setattr(torch, "empty", lambda size, **more: sizes.append(size) or empty(size, **more))
    x, w = torch.randn(241, device=where)[1:].view(X), torch.randn(W, device=where)  # x is copied there
    for _ in range(2):
        sizes.clear()
        assert_close(
            ct.conv(x, w, math_type="fma").double(),
            nn.conv2d(x.double(), w.double()),
            atol=1e-4,
            rtol=0,
        )
        assert max(sizes) >= x.nbytes
        context = _running.context_of(x)
        assert (context.lent, context.handle.workspace.nbytes) == ([], 0)


def test_another_thread_runs_the_backward_pass_by_the_same_plans(where):
    case, found = CASES["conv"], []
    inputs = case.inputs(where)
    wanted = torch.autograd.grad(case.ours(*inputs).sum(), inputs)
    plans = dict(_running.context_of(inputs[0]).handle._plans)
    loss = case.ours(*inputs).sum()
    thread = threading.Thread(target=lambda: found.extend(torch.autograd.grad(loss, inputs)))
    thread.start()
    thread.join()
    assert_close(found, list(wanted))
    assert _running.context_of(inputs[0]).handle._plans == plans


@pytest.mark.parametrize("name", ["conv", "transpose", "layer"])
def test_a_result_may_be_changed_in_place_and_a_saved_input_may_not(name, where):
    case = CASES[name]
    inputs = case.inputs(where)
    found, wanted = (with_gradients(lambda *xs, f=f: f(*xs).relu_(), inputs) for f in case[:2])
    assert_close(found, wanted)
    y = case.ours(x := inputs[0].clone(), *inputs[1:])
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("name", ["conv", "layer", "attention"])
def test_an_empty_batch_gives_empty_results(name, where):
    case = CASES[name]
    count = 3 if name == "attention" else 1
    inputs = [x[:0] if at < count else x for at, x in enumerate(case.inputs(where))]
    assert_close(with_gradients(case.ours, inputs), with_gradients(case.theirs, inputs))


ODD_USES = {
    "a lazily negated input": lambda f, x: f(torch.complex(x, x).conj().imag),
    "a gradient of lazy zeros": lambda f, x: torch.autograd.grad(f(x).sgn().sum(), x),
    "an expanded gradient": lambda f, x: torch.autograd.grad(f(x).sum(), x),
    "a batch of gradients": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "an unaligned view that overlaps itself": lambda f, x: with_gradients(
        lambda x: f(x.as_strided(x.shape, [1] * x.dim(), 1)), [x]
    ),
}


@pytest.mark.parametrize("use", ODD_USES)
@main_cases
def test_odd_tensors_give_pytorchs_results(name, use, where):
    case = CASES[name]
    x, *others = case.inputs(where)
    found, wanted = (ODD_USES[use](lambda x, f=f: f(x, *others), x) for f in case[:2])
    assert_close(found, wanted)


@pytest.mark.parametrize("activation", ["relu", "relu6", "elu", "sigmoid", "tanh", "silu"])
def test_a_fused_activation_is_pytorchs(activation, where):
    x, w = (torch.randn(shape, device=where, dtype=torch.float64) for shape in (X, W))
    assert_close(ct.conv(x, w, activation=activation), getattr(nn, activation)(nn.conv2d(x, w)))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_traced_operator_refuses_the_derivatives_that_it_lacks(cpu_handle):
    x, w = torch.randn(X), torch.randn(W)
    traced = torch.jit.trace(lambda x, w: ct.conv(x, w, activation="relu"), (x, w))
    with pytest.raises(cydnn.NotSupportedError, match="inputs that needed no gradient"):
        traced(x.clone().requires_grad_(), w).sum().backward()
    traced = make_fx(lambda x: ct.conv(x, w))(x)
    with pytest.raises(cydnn.NotSupportedError, match="no forward-mode derivative"):
        torch.func.jvp(traced, (x,), (x,))


@pytest.mark.parametrize("trains", [False, True])
def test_a_traced_attention_refuses_the_gradients_that_it_lacks(trains, cpu_handle):
    q, mask = torch.randn(Q, requires_grad=trains), torch.randn(3, 3)
    traced = make_fx(lambda q, mask: sdpa(q, q, q, mask))(q, mask)
    with pytest.raises(cydnn.NotSupportedError, match="inputs that needed no gradient"):
        traced(q.requires_grad_(), mask.requires_grad_(trains)).sum().backward()


MISTAKES = {
    "weight must be a tensor, not list": lambda x, w: ct.conv(x, [1]),
    "1 to 3 spatial axes": lambda x, w: ct.conv(x[0, 0], w),
    "stride must be 1 or 2 ints of at least 1": lambda x, w: ct.conv(x, w, stride=0),
    "stride must be an int": lambda x, w: ct.conv(x, w, stride=1.5),
    "with a stride of 1 'same'": lambda x, w: ct.conv(x, w, stride=2, padding="same"),
    "weight must be float32, not float64": lambda x, w: ct.conv(x, w.double()),
    "input must be one of": lambda x, w: ct.conv(x.int(), w.int()),
    "channels": lambda x, w: ct.conv(x[:, :3], w),
    r"bias must have the shape \(6,\)": lambda x, w: ct.conv(x, w, x[0, 0, :, 0]),
    "activation must be one of": lambda x, w: ct.conv(x, w, activation="gelu"),
    "residual must": lambda x, w: ct.conv(x, w.requires_grad_(), residual=x[0, 0, 0, :1]),
    "conv_transpose: input must have the shape": lambda x, w: ct.conv_transpose(x, w),
    "conv_transpose: bias must": lambda x, w: ct.conv_transpose(x, w[:4], x[0, 0, 0, :1]),
    "below the stride": lambda x, w: ct.conv_transpose(x, w[:4], output_padding=1),
    r"output_size must be at least \(7, 7\)": lambda x, w: ct.conv_transpose(x, w[:4], output_size=9),
    "normalized_shape must be the last sizes": lambda x, w: ct.layer_norm(x, 5),
    "eps must be a number": lambda x, w: ct.layer_norm(x, 6, eps=None),
    "enable_gqa=True": lambda x, w: sdpa(x, x[:, :2], x[:, :2]),
    "dropout_p must be from 0 to 1": lambda x, w: sdpa(x, x, x, dropout_p=2),
    "does not broadcast": lambda x, w: sdpa(x, x, x, x),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message, cpu_handle):
    with pytest.raises(cydnn.Error, match=message):
        MISTAKES[message](torch.randn(X), torch.randn(W))


def test_cpu_tensors_do_not_choose_the_reference_device():
    with pytest.raises(cydnn.ArgumentError, match=r"set_device\('cpu'\)"):
        ct.layer_norm(torch.randn(2, 3), 3)


def test_the_core_does_not_import_pytorch():
    program = "import sys, cydnn.functional, cydnn.cli; cydnn.Handle; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0

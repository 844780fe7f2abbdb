import numpy as np
import pytest

import cydnn
from cydnn import ops
from cydnn._kernels import launcher
from support.formulas import assert_each_close, rounded
from support.ops import arranged

pytestmark = pytest.mark.usefixtures("device")

MOMENTS = "exp_avg", "exp_avg_sq"
# PyTorch's class, its states in our order, and settings other than the defaults.
CASES = {
    "sgd": ("SGD", (), {"lr": 0.1, "weight_decay": 0.01}),
    "momentum": ("SGD", ("momentum_buffer",), {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
    "nesterov": ("SGD", ("momentum_buffer",), {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    "adagrad": ("Adagrad", ("sum",), {"lr": 0.1, "eps": 0.01, "weight_decay": 0.1}),
    "rmsprop": (
        "RMSprop",
        ("square_avg",),
        {"lr": 0.1, "alpha": 0.9, "eps": 0.01, "weight_decay": 0.1},
    ),
    "adadelta": (
        "Adadelta",
        ("square_avg", "acc_delta"),
        {"lr": 0.5, "rho": 0.8, "eps": 0.01, "weight_decay": 0.1},
    ),
    "adam": ("Adam", MOMENTS, {"lr": 0.1, "betas": (0.0, 0.9), "eps": 0.01, "weight_decay": 0.1}),
    "adamw": ("AdamW", MOMENTS, {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.1}),
}


def step(case, param, grad, states, number, **settings):
    kind = CASES[case][0].lower()
    getattr(ops, f"{kind}_step")(param, grad, *states, *[number] * ("adam" in kind), **settings)


def compare(torch, case, start, grads, settings, how="NCHW", state_type=None, tolerance=None):
    kind, names, _ = CASES[case]
    theirs = torch.tensor(start.astype(float))
    optimizer = getattr(torch.optim, kind)([theirs], **settings)
    param = arranged(start, how)
    states = [cydnn.zeros(start.shape, state_type or start.dtype) for _ in names]
    for number, grad in enumerate(grads, 1):
        theirs.grad = torch.tensor(grad.astype(float))
        optimizer.step()
        step(case, param, there := cydnn.to_device(grad), states, number, **settings)
        assert there.to_host().tobytes() == grad.tobytes()
    assert_each_close(param, theirs, "param", tolerance)
    for name, state in zip(names, states, strict=True):
        assert_each_close(state, optimizer.state[theirs][name], name, tolerance)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("case", CASES)
def test_several_steps_agree_with_pytorch(rng, torch, case, dtype):
    start, *grads = rounded(rng.standard_normal((6, 37)), dtype)
    compare(torch, case, start, grads, CASES[case][2])


@pytest.mark.parametrize("case", ["sgd", "adagrad", "rmsprop", "adadelta", "adam", "adamw"])
def test_the_defaults_and_what_is_not_finite_agree_with_pytorch(rng, torch, case):
    start, *grads = rng.standard_normal((5, 37))
    start[0], grads[0][1:5] = np.inf, (np.inf, np.nan, 1e200, 0)
    compare(torch, case, start, grads, {"lr": 0.1} if case == "sgd" else {})


@pytest.mark.parametrize(
    ("shape", "dtype", "how"),
    [((2, 3, 4, 5), "float16", "NHWC"), ((7,), "bfloat16", "gaps"), ((), "float32", "NCHW")],
)
def test_states_may_have_another_type_and_layout(rng, torch, shape, dtype, how):
    start, *grads = (rounded(rng.standard_normal(shape), dtype) for _ in range(3))
    compare(torch, "adamw", start, grads, CASES["adamw"][2], how, "float32")


def test_a_step_on_an_empty_parameter_touches_no_memory():
    arrays = [cydnn.empty((2, 3)).fill(1) for _ in range(4)]
    ops.adam_step(*(array[1:1] for array in arrays), 1, lr=0.5)
    assert [np.unique(array.to_host()).tolist() for array in arrays] == [[1]] * 4


def test_the_rate_and_the_step_may_be_arrays(rng):
    start, results = rng.standard_normal((4, 37)).astype("float32") ** 2, []
    for number, lr in (3, 0.25), map(cydnn.to_device, (np.array(3), np.array(0.25, "float32"))):
        param, *others = map(cydnn.to_device, start)
        ops.adam_step(param, *others, number, lr=lr)
        results.append(param.to_host())
    assert_each_close(*results)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_step_is_one_launch(monkeypatch, case):
    launched = []
    monkeypatch.setattr(launcher, "on_reference", lambda program, *_: launched.extend(program.grids))
    param, grad, *states = (cydnn.zeros(37) for _ in range(2 + len(CASES[case][1])))
    step(case, param, grad, states, 1, **CASES[case][2])
    assert len(launched) == 1


@pytest.mark.parametrize("wrong", [-1, np.nan, np.inf])
@pytest.mark.parametrize("case", CASES)
def test_a_setting_that_would_spoil_the_parameter_is_refused(case, wrong):
    _, states, settings = CASES[case]
    param, grad, *states = (cydnn.zeros(4) for _ in range(2 + len(states)))
    for name in settings.keys() & {"lr", "momentum", "eps", "weight_decay"}:
        with pytest.raises(cydnn.ArgumentError, match=f"_step: {name} must be finite, and 0 or more"):
            step(case, param, grad, states, 1, **settings | {name: wrong})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, g, m, v: ops.sgd_step(p, g[:1], lr=1), r"sgd_step: grad must have the shape \(4,\)"),
        (lambda p, g, m, v: ops.sgd_step(p, g, lr=1, momentum=0.9), "needs a momentum_buffer"),
        (lambda p, g, m, v: ops.sgd_step(p.view("int32"), g, lr=1), "param must be an array of floats"),
        (lambda p, g, m, v: ops.rmsprop_step(p, g, m, alpha=1.5), "rmsprop_step: alpha must be"),
        (lambda p, g, m, v: ops.adam_step(p, g, m, v, 0), "adam_step: step counts from 1"),
        (lambda p, g, m, v: ops.adam_step(p, g, m, v, 1, betas=0.9), "betas must be two numbers"),
        (lambda p, g, m, v: ops.adamw_step(p, g, m, m, 1), "adamw_step: two of the outputs share"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(cydnn.Error, match=message):
        call(*(cydnn.zeros(4) for _ in range(4)))

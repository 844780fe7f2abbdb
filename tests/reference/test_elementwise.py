"""The pointwise operations of graphs, the functions of formulas, and all-reduce, against PyTorch."""

import inspect

import numpy as np
import pytest
from reference.stored import F, torch

from cydnn.reference import collective, formulas, pointwise

# Both signs, ties and halves. No element of A is at a kink, where a gradient is a convention.
A = np.array([-2.5, -1.25, -0.5, -0.1, 0.3, 0.5, 0.9, 1.5, 2.5, 7.0])
B = np.array([0.75, -1.25, 2.0, 0.0, -0.2, 0.5, 3.0, -1.0, 0.0, 2.0])
WITH_ODDITIES = np.r_[A, 0, 0, np.nan, np.inf, -np.inf, 1], np.r_[B, 0, 1, 1, 2, np.nan, np.nan]


def assert_same(got, expected):
    assert got.dtype.kind == expected.dtype.kind
    np.testing.assert_allclose(got, expected, rtol=1e-12, atol=1e-15)


def operands_for(function):
    """A, or A and B."""
    parameters = inspect.signature(function).parameters.values()
    return (A, B)[: sum(parameter.default is parameter.empty for parameter in parameters)]


ACTIVATIONS = [
    ("relu", {}, lambda x: F.relu(x)),
    ("relu", {"lower_clip": -0.2, "upper_clip": 0.6}, lambda x: F.hardtanh(x, -0.2, 0.6)),
    ("relu", {"slope": 0.1}, lambda x: F.leaky_relu(x, 0.1)),
    ("tanh", {}, lambda x: x.tanh()),
    ("sigmoid", {}, lambda x: x.sigmoid()),
    ("elu", {}, lambda x: F.elu(x)),
    ("elu", {"alpha": 0.5}, lambda x: F.elu(x, 0.5)),
    ("gelu", {}, lambda x: F.gelu(x)),
    ("gelu_approx_tanh", {}, lambda x: F.gelu(x, approximate="tanh")),
    ("softplus", {}, lambda x: F.softplus(x)),
    ("softplus", {"beta": 2}, lambda x: F.softplus(x, 2)),
    ("swish", {}, lambda x: F.silu(x)),
    ("swish", {"beta": 2}, lambda x: F.silu(2 * x) / 2),
]
WITH_GRADIENTS = {name for mode, *_ in ACTIVATIONS for name in (mode, f"{mode}_backward")}
UNLIKE_PYTORCHS_NAME = {
    "identity": lambda x: x,
    "mod": lambda a, b: a.fmod(b),
    "add_square": lambda a, b: a.addcmul(b, b),
    "cmp_neq": lambda a, b: a.ne(b),
}


@pytest.mark.parametrize(("mode", "settings", "theirs"), ACTIVATIONS)
def test_an_activation_and_its_gradient_are_pytorchs(pytorch, mode, settings, theirs):
    y, dy, dx = pytorch.with_gradients(theirs, A)
    assert_same(pointwise.FORMULAS[mode](A, **settings), y)
    assert_same(pointwise.FORMULAS[f"{mode}_backward"](dy, A, **settings), dx)


@pytest.mark.parametrize("mode", sorted(pointwise.FORMULAS.keys() - WITH_GRADIENTS - {"binary_select"}))
def test_another_pointwise_mode_is_pytorchs(pytorch, mode):
    ours, name = pointwise.FORMULAS[mode], mode.removeprefix("cmp_")
    theirs = UNLIKE_PYTORCHS_NAME.get(mode, lambda *tensors: getattr(torch, name)(*tensors))
    with np.errstate(all="ignore"):
        assert_same(ours(*operands_for(ours)), pytorch(theirs, *operands_for(ours)))


def test_choosing_and_a_scaled_sum_are_pytorchs(pytorch):
    chosen, total = pytorch(lambda a, b: (a.where(b > 0, b), a.add(b, alpha=3)), A, B)
    assert_same(pointwise.FORMULAS["binary_select"](A, B, B > 0), chosen)
    assert_same(formulas.FUNCTIONS["where"](B > 0, A, B), chosen)
    assert_same(pointwise.FORMULAS["add"](A, B, scale=3), total)


UNLIKE_PYTORCHS_FUNCTION = {
    "equal": lambda a, b: a.eq(b),
    "normal_cdf": lambda x: torch.special.ndtr(x),
    "as_bool": lambda x: x.bool(),
    "as_whole": lambda x: x.long(),
    "as_real": lambda x: x.double(),
}


@pytest.mark.parametrize("name", sorted(formulas.FUNCTIONS.keys() - {"where", "philox"}))
def test_a_formulas_function_is_pytorchs(pytorch, name):
    ours = formulas.FUNCTIONS[name]
    theirs = UNLIKE_PYTORCHS_FUNCTION.get(name, lambda *tensors: getattr(torch, name)(*tensors))
    # A NaN has no int, and PyTorch gives it the sign 0.
    values = (A, B) if name in ("as_whole", "sign") else WITH_ODDITIES
    operands = values[: getattr(ours, "nin", 1)]
    with np.errstate(all="ignore"):
        assert_same(ours(*operands), pytorch(theirs, *operands))


@pytest.mark.parametrize(
    ("in_formulas", "among_ranks", "name"),
    [
        ("sum", "sum", "sum"),
        ("prod", "product", "prod"),
        ("min", "min", "amin"),
        ("max", "max", "amax"),
    ],
)
def test_a_reduction_is_pytorchs(pytorch, rng, in_formulas, among_ranks, name):
    x = rng.standard_normal((3, 5))
    expected = pytorch(lambda x: getattr(torch, name)(x, 0), x)
    assert_same(formulas.reduce(in_formulas, x, [0])[0], expected)
    assert_same(collective.reduce(among_ranks, list(x)), expected)


def test_the_ranks_average_is_pytorchs_mean(pytorch):
    assert_same(collective.reduce("average", [A, B]), pytorch(lambda x: x.mean(0), np.stack([A, B])))

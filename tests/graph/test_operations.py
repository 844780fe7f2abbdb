import inspect
from types import SimpleNamespace

import numpy as np
import pytest

import cydnn
from cydnn import graph
from cydnn.graph import OperationGraph, Tensor
from cydnn.reference.pointwise import FORMULAS
from support import assert_close
from support.graphs import CASES, build, images, run


def listed(results):
    return results if isinstance(results, list) else [results]


@pytest.mark.parametrize("name", CASES)
def test_a_graph_gives_what_pytorch_gives(handle, torch, name):
    operations, values = build(name)
    expected = CASES[name][1](torch.nn.functional, *(torch.tensor(x.astype(float)) for x in values))
    exact = operations.evaluate(*values)
    for got, wide, theirs in zip(run(handle, operations, values), exact, listed(expected), strict=True):
        assert_close(wide, theirs.numpy())
        assert_close(got, wide, 3e-2 if got.dtype == "bfloat16" else 5e-3)


@pytest.mark.parametrize(
    ("mode", "shape", "small"),
    [
        ("layer", (24, 64), (1, 64)),
        ("rms", (24, 64), (1, 64)),
        ("batch", (4, 16, 5, 6), (1, 16, 1, 1)),
        ("instance", (4, 16, 5, 6), (1, 16, 1, 1)),
    ],
)
def test_a_normalisations_gradients_are_the_slopes_of_its_result(handle, rng, mode, shape, small):
    format = "NHWC" if len(shape) > 2 else None
    x, dy = (Tensor(shape, "float16", format) for _ in range(2))
    scale, bias = (Tensor(small, format=format) for _ in range(2))
    normalised = graph.normalization(mode, x, scale, bias)
    forward = OperationGraph([x, scale, bias], normalised)
    saved = [None if part is None else Tensor(part.shape, format=format) for part in normalised[1:]]
    gradients = graph.normalization_backward(mode, dy, x, scale, *saved)
    backward = OperationGraph([dy, x, scale, *saved], gradients)

    weights, *point = (rng.uniform(-1, 1, t.shape).astype(t.dtype) for t in (dy, x, scale, bias))
    inputs = [weights, *point[:2], *forward.evaluate(*point)[1:]]
    exact = backward.evaluate(*inputs)
    for got, expected in zip(run(handle, backward, inputs), exact, strict=True):
        assert_close(got, expected, 5e-3)
    nudges = [1e-6 * rng.standard_normal(part.shape) for part in point]
    ahead, behind = (
        forward.evaluate(*(part + sign * nudge for part, nudge in zip(point, nudges, strict=True)))[0]
        for sign in (1, -1)
    )
    slope = sum(np.vdot(gradient, nudge) for gradient, nudge in zip(exact, nudges, strict=True))
    assert np.vdot(ahead - behind, weights.astype(float)) / 2 == pytest.approx(slope, rel=1e-6)


PLAIN = [mode for mode in graph.POINTWISE_MODES if not mode.startswith(("cmp", "logical", "binary"))]
POSITIVE = "log", "sqrt", "rsqrt", "reciprocal", "pow"
SETTINGS = [
    ("relu", {"lower_clip": -0.2, "upper_clip": 0.5}),
    ("relu", {"slope": 0.1}),
    ("relu_backward", {"slope": 0.1, "upper_clip": 0.5}),
    ("elu", {"alpha": 0.5}),
    ("swish", {"beta": 2}),
    ("softplus", {"beta": 2}),
    ("softplus_backward", {"beta": 2}),
]


def arity(mode):
    return sum(p.default is p.empty for p in inspect.signature(FORMULAS[mode]).parameters.values())


# The same functions on NumPy arrays, with no graph. tests/reference holds them against PyTorch.
IN_NUMPY = SimpleNamespace(
    pointwise=lambda mode, *operands, **settings: FORMULAS[mode](*operands, **settings), where=np.where
)


def check_each(handle, rng, make):
    """`make` gives results from some functions, a tensor with both signs and a positive one."""
    a, b = (images(2, 16, 4, 4, dtype="float32") for _ in range(2))
    operations = OperationGraph([a, b], [*make(graph, a, b), a - b])
    values = [rng.uniform(low, 1.2, a.shape).astype("float32") for low in (-1.2, 0.3)]
    x, y = (value.astype(float) for value in values)
    for got, expected in zip(
        run(handle, operations, values), [*make(IN_NUMPY, x, y), x - y], strict=True
    ):
        assert_close(got, expected)


@pytest.mark.parametrize("group", range(4))
def test_each_pointwise_mode_follows_its_formula(handle, rng, group):
    def make(functions, a, b):
        for mode in PLAIN[group::4]:
            flipped = mode in POSITIVE or mode.endswith("backward")
            yield functions.pointwise(mode, *([b, a] if flipped else [a, b])[: arity(mode)])

    check_each(handle, rng, make)


def test_settings_reach_their_modes(handle, rng):
    def make(functions, a, b):
        return [functions.pointwise(mode, *[b, a][-arity(mode) :], **given) for mode, given in SETTINGS]

    check_each(handle, rng, make)


def test_operators_take_numbers_on_either_side(handle, rng):
    check_each(handle, rng, lambda _, a, b: [1 - a, 3 / b, np.float32(2) * abs(a) + 1, -(b**2) / 4])
    a = Tensor(1)
    assert OperationGraph(a, [1 - a, 3 / a, -(a**2) / 4]).evaluate([2]) == [-1, 1.5, -1]


def test_conditions_choose(handle, rng):
    def make(functions, a, b):
        either = functions.pointwise("logical_or", a >= b, functions.pointwise("logical_not", a > 0))
        return [functions.where(either, a, b)]

    check_each(handle, rng, make)


@pytest.mark.parametrize("choice", [None, cydnn.OwnKernel("stepwise")])
def test_views_indices_and_typed_constants_follow_numpy(cpu_handle, emulated, rng, choice):
    x, values = Tensor((2, 3, 4)), rng.uniform(-1, 1, (2, 3, 4)).astype("float32")
    turned = graph.transpose(graph.reshape(x * 2, (6, 4)), (1, 0))
    y = (graph.softmax(turned, 0) + graph.index(turned, -1) * graph.constant(3, "int32")).set(
        format="NCHW"
    )
    operations, result = OperationGraph(x, y), cydnn.empty((4, 6))
    operations.plan(cpu_handle, choice)(cydnn.to_device(values), result)
    powers = np.exp(2 * values.reshape(6, 4).T)
    assert_close(result, powers / powers.sum(0) + 3 * np.arange(6), 1e-6)
    assert [layout.dtype.name for layout in operations.problem.tensors[2:4]] == ["float32", "int32"]


def test_a_composite_is_lowered_as_its_primitives_and_keeps_its_unused_results():
    problem = build("attention")[0].problem
    assert str(problem).startswith("matmul, mul, softmax, matmul:")
    steps = "matmul, mul, reduce max, sub, exp, reduce add, log, add, div, matmul:"
    assert str(problem._expanded).startswith(steps)
    assert problem._expanded.tensors[problem._expanded.nodes[-1].inputs[0]].dtype == "float16"


def test_a_graph_takes_32_tensors(handle):
    x = y = images(2, 16, 4, 4, dtype="float32")
    for n in range(1, 31):
        y = y + n
    (total,) = run(handle, OperationGraph(x, y), [np.ones(x.shape, "float32")])
    assert np.unique(total.to_host()).tolist() == [466]


X, W, M = images(2, 8, 5, 5), images(4, 8, 3, 3), Tensor((3, 4))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Tensor((2, 0)), "no size of 0"),
        (lambda: Tensor((2, 3), strides=(1,)), "one stride for each axis"),
        (lambda: Tensor((2, 3), strides=(3, -1)), "must be from 0"),
        (lambda: Tensor(2, "complex64"), "dtype must be one of"),
        (lambda: X + W, "add: the shapes .* do not broadcast"),
        (lambda: X + "1", "add: expected a graph.Tensor, not str"),
        (lambda: X * np.ones(5), "make one with Tensor.like"),
        (lambda: M @ M, r"matmul: .* not \(3, 4\) and \(3, 4\)"),
        (lambda: bool(X > 0), "choose with graph.where"),
        (lambda: graph.pointwise("add", X), r"it takes \(a, b\), not 1"),
        (lambda: graph.pointwise("add", 1, 2), "one operand must be"),
        (lambda: graph.pointwise("cbrt", X), "mode must be one of"),
        (lambda: graph.relu(X, alpha=1), "no setting alpha; it has lower_clip"),
        (lambda: graph.convolution(X, W, groups=2), "the filter needs 4 channels"),
        (lambda: graph.convolution(X, W, cydnn.ConvolutionDescriptor(), stride=2), "not both"),
        (lambda: graph.convolution(X, W, pad=1), "no setting pad"),
        (lambda: graph.convolution_backward_data(W, X, X.shape), r"give \(2, 4, 3, 3\), not"),
        (lambda: graph.reshape(M, 11), "has 12 elements"),
        (lambda: graph.reshape(X, -1), "negative size"),
        (lambda: graph.reshape(X, 400), "must be row-major"),
        (lambda: graph.transpose(M, (0, 0)), "each axis of .* once"),
        (lambda: graph.softmax(M, 2), "softmax: axis 2 is out of range"),
        (lambda: graph.constant(1.5, "int32"), "does not fit int32"),
        (lambda: graph.reduce("add", M, 2), "reduce: axis 2 is out of range"),
        (lambda: graph.resample(X, "max", 6), "larger than"),
        (lambda: graph.resample(M, "max", 2), "for each spatial axis"),
        (lambda: graph.normalization("layer", M, Tensor(4), Tensor(4)), r"a scale such as \(1, 4\)"),
        (lambda: graph.normalization("rms", M, Tensor((1, 4)), epsilon=-1), "epsilon must be from 0"),
        (lambda: graph.where(X == 0, 1, X), "compare their elements with .*cmp_eq"),
        (lambda: (X != 0) * X, "mul: an operand is a Python bool"),
        (lambda: Tensor.like(cydnn.ConvolutionDescriptor()), "Tensor.like: .*ConvolutionDescriptor"),
        (lambda: graph.normalization("layer", M, Tensor((1, 4))), "the bias must have"),
    ],
)
def test_a_wrong_operation_is_refused_as_it_is_written(call, words):
    with pytest.raises(cydnn.Error, match=words):
        call()

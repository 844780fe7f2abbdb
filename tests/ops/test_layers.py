"""What holds for every loss, layer, window, lookup and sort."""

import itertools

import numpy as np
import pytest

import cydnn
from cydnn import ops
from support import FLOATS
from support.ops import ARRANGEMENTS, arranged
from support.ops_layers import CASES, GRADIENTS, T, lstm_cell, matches, several, tensor, torch

ALL = CASES | GRADIENTS
KINDS = list(itertools.product(ARRANGEMENTS, FLOATS))
SOME_KINDS = [("NHWC", "float16"), ("gaps", "float32"), ("misaligned", "bfloat16")]
SOME_KINDS += [("reversed", "float16"), ("NCHW", "float32")]
each_function = pytest.mark.parametrize("name", ALL)


@pytest.fixture
def compiles(device, request):
    """Whether each new type or layout costs a kernel, so that a test should take few."""
    return device != "cpu" or request.config.getoption("--emulate-kernels")


@pytest.fixture
def in_numpy(cpu_handle, request):
    """For a test of the checks and views around the kernels, with too many layouts to compile."""
    if request.config.getoption("--emulate-kernels"):
        pytest.skip("too many kernels")


def check(case, values, how="NCHW", dtype="float64", **options):
    values = [x if x.dtype.kind == "i" else cydnn.to_device(x, dtype).to_host() for x in values]
    results = several(case.ours(*(arranged(x, how if x.ndim else "NCHW") for x in values), **options))
    for got, expected in zip(results, case.expected(values), strict=True):
        assert got.dtype == (dtype if expected.is_floating_point() else "int64")
        matches(got, expected)
    return results[0]


@each_function
def test_results_are_pytorchs_in_any_type_and_layout(compiles, rng, name):
    some = [("NCHW", "float64"), SOME_KINDS[list(ALL).index(name) % len(SOME_KINDS)]]
    for how, dtype in some if compiles else KINDS:
        check(ALL[name], ALL[name].values(rng, 3), how, dtype)


@each_function
@pytest.mark.parametrize("batch", [0, 1])
def test_a_batch_may_be_empty_or_single(in_numpy, rng, name, batch):
    check(ALL[name], ALL[name].values(rng, batch))


@pytest.mark.parametrize("name", ["cross_entropy", "embedding, backward", "max_pool", "lrn", "sort"])
def test_the_kernels_take_an_empty_batch(device, rng, name):
    check(ALL[name], ALL[name].values(rng, 0))


@each_function
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_spread_as_in_pytorch(device, rng, name, special):
    values = ALL[name].values(rng, 3)
    x = next(x for x in values[name in GRADIENTS :] if x.dtype.kind == "f")
    x.flat[[1, x.size // 2]] = special
    check(ALL[name], values)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.backward])
def test_a_gradient_is_the_slope_of_its_function(device, rng, name):
    case, values = CASES[name], CASES[name].values(rng, 3)

    def forward(at, move):
        moved = [x + move if n == at else x for n, x in enumerate(values)]
        return several(case.ours(*map(cydnn.to_device, moved)))[0].to_host()

    dy = rng.standard_normal(case.expected(values)[0].shape)
    gradients = several(case.backward(*map(cydnn.to_device, [dy, *values])))
    for at, gradient in zip(case.leaves, gradients, strict=True):
        move = 1e-6 * rng.standard_normal(values[at].shape)
        change = np.vdot(dy, forward(at, move) - forward(at, -move)) / 2
        assert np.vdot(gradient.to_host(), move) == pytest.approx(change, rel=1e-5)


@each_function
def test_out_may_overlap_any_input_and_nothing_around_it_is_written(device, rng, name):
    case, values = ALL[name], ALL[name].values(rng, 3)
    expected = case.expected(values)
    size, shape = expected[0].numel(), expected[0].shape
    for (at, x), start in itertools.product(enumerate(values), (16, 18)):
        if x.dtype.kind == "f":
            memory, arrays = (
                cydnn.zeros(max(x.size, size) + 48, "float64"),
                [*map(cydnn.to_device, values)],
            )
            arrays[at] = memory[16 : 16 + x.size].reshape(x.shape).copy_from(x)
            before, out = memory.to_host(), memory[start : start + size].reshape(shape)
            results = several(case.ours(*arrays, out=out))
            assert results[0] is out
            for got, wanted in zip(results, expected, strict=True):
                matches(got, wanted)
            before[start : start + size] = out.to_host().ravel()
            np.testing.assert_array_equal(memory.to_host(), before)


@each_function
def test_out_may_have_any_strides_and_no_other_shape(in_numpy, rng, name):
    case, values = ALL[name], ALL[name].values(rng, 3)
    shape = case.expected(values)[0].shape
    for how in ARRANGEMENTS if shape else ["NCHW"]:
        out = arranged(np.full(shape, np.nan), how)
        assert check(case, values, out=out) is out
    with pytest.raises(cydnn.ArgumentError, match="shape|broadcast|must be"):
        check(case, values, out=cydnn.empty([size + 1 for size in shape] or [2], "float64"))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss"])
@pytest.mark.parametrize("rows", [(), (1,), (5,), (2, 1, 3)])
def test_a_class_loss_takes_any_rank_and_weights_and_ignores_labels(
    in_numpy, rng, name, reduction, rows
):
    x = rng.standard_normal((*rows[:1], 4, *rows[1:]))
    targets = [rng.integers(0, 4, rows), np.full(rows, 2), np.full(rows, 1)]
    targets += [rng.random(x.shape)] * (name == "cross_entropy")
    for target, weights in itertools.product(targets, ([], [rng.random(4)])):
        options = {"reduction": reduction} | ({"ignore_index": 2} if target.dtype.kind == "i" else {})
        arrays, leaf = [cydnn.to_device(a) for a in (x, target, *weights)], tensor(x).requires_grad_()
        expected = getattr(T, name)(leaf, *map(tensor, (target, *weights)), **options)
        matches(getattr(ops, name)(*arrays, **options), expected)
        got = getattr(ops, f"{name}_backward")(np.float32(2), *arrays, **options)
        matches(got, torch.autograd.grad(2 * expected.sum(), leaf)[0])


@pytest.mark.parametrize("shape", [(7,), (3, 5001)])
def test_cross_entropy_takes_one_row_and_long_rows_of_large_values(device, rng, shape):
    x, labels = (1000 + rng.standard_normal(shape)).astype("f"), rng.integers(0, 7, shape[:-1])
    arrays, leaf = (cydnn.to_device(x), cydnn.to_device(labels, "int32")), tensor(x).requires_grad_()
    matches(ops.cross_entropy(*arrays), expected := T.cross_entropy(leaf, tensor(labels)))
    matches(ops.cross_entropy_backward(1.0, *arrays), torch.autograd.grad(expected, leaf)[0])


def test_smooth_l1_with_no_beta_is_l1(device):
    x, zeros = cydnn.to_device([[-2.0, 0, 3]] * 3), cydnn.zeros((3, 3), "float64")
    matches(ops.smooth_l1_loss(x, zeros, 0.0, "none"), np.abs(x.to_host()))
    matches(ops.smooth_l1_loss_backward(1.0, x, zeros, 0.0, "sum"), np.sign(x.to_host()))


@pytest.mark.parametrize(("shape", "weighted"), [((3, 5, 4), False), ((5,), True)])
def test_layer_norm_takes_a_middle_axis_no_weight_and_one_row(device, rng, shape, weighted):
    (x, dy), w, axis = rng.standard_normal((2, *shape)), rng.standard_normal(5), len(shape) // 2
    leaves = [tensor(a).requires_grad_() for a in (x, w, w)[: 1 + 2 * weighted]]
    expected = T.layer_norm(leaves[0].movedim(axis, -1), (5,), *leaves[1:]).movedim(-1, axis)
    arrays = [cydnn.to_device(a) for a in (x, w, w)[: len(leaves)]]
    matches(ops.layer_norm(*arrays, axis=axis), expected)
    results = several(ops.layer_norm_backward(cydnn.to_device(dy), *arrays[:2], axis=axis))
    for got, wanted in zip(results, torch.autograd.grad(expected, leaves, tensor(dy)), strict=True):
        matches(got, wanted)


def test_the_lstm_cell_takes_a_gradient_by_its_state_too(device, rng):
    values = [rng.standard_normal(shape) for shape in ((3, 7), (3, 7), (3, 28), (3, 7))]
    leaves = [tensor(x).requires_grad_() for x in values[2:]]
    expected = torch.autograd.grad(lstm_cell(*leaves), leaves, [tensor(x) for x in values[:2]])
    for got, wanted in zip(
        ops.lstm_cell_backward(*map(cydnn.to_device, values)), expected, strict=True
    ):
        matches(got, wanted)


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("mse_loss", lambda x, i: (x, x, None, "avg"), "reduction must be 'mean'"),
        ("l1_loss", lambda x, i: (x, x[:, :3]), "do not broadcast"),
        ("smooth_l1_loss", lambda x, i: (x, x, -1), "beta must be finite, and 0 or more, not -1"),
        ("smooth_l1_loss_backward", lambda x, i: (1.0, x, x, -0.5), "beta must be finite, and 0 or"),
        ("smooth_l1_loss_backward", lambda x, i: (x, x, x), "of a mean must have the shape (), not"),
        ("mse_loss_backward", lambda x, i: (x, x, x, None, "sum"), "of a sum must have the shape ()"),
        ("elu_backward", lambda x, i: (x, x, np.float32(-1)), "alpha must be finite, and 0 or more"),
        ("isclose", lambda x, i: (x, x, 0, -1e-8), "atol must be finite, and 0 or more"),
        ("cross_entropy", lambda x, i: (i, i), "input must be an array of floats"),
        ("cross_entropy", lambda x, i: (x, i), "target must have the shape (2, 6), not"),
        ("cross_entropy", lambda x, i: (x, x[0]), "a target of probabilities must have the shape"),
        ("cross_entropy", lambda x, i: (x, x, x[0, 0]), "weight must have the shape (4,)"),
        ("cross_entropy", lambda x, i: (x, [1, 2]), "target: "),
        ("cross_entropy_backward", lambda x, i: (x[:, 0], x, x), "grad_output must have the shape ()"),
        ("nll_loss", lambda x, i: (x, x), "target must be an array of ints"),
        ("take", lambda x, i: (x, x), "indices must be an array of ints"),
        ("take", lambda x, i: (x, i, 3), "axis 3 is out of range"),
        ("take_along_axis", lambda x, i: (x, i[0]), "as many axes"),
        ("put_along_axis", lambda x, i: (x, i[..., :1], x), "must broadcast to the places (2, 4, 1)"),
        ("put_along_axis", lambda x, i: (x[:, :2], i, 1.0), "must broadcast with x (2, 2, 6)"),
        ("lstm_cell_backward", lambda x, i: (x, 0.0, x[..., :4], x[..., :1]), "grad_hy must have"),
        ("index_add", lambda x, i: (x, 0, i[0, 0], x), "source must have the shape (6, 4, 6)"),
        ("index_add", lambda x, i: (i, 2, i[0, 0], x), "int64 cannot hold sums of float32"),
        ("embedding_backward", lambda x, i: (x, i, 3, 3), "padding_idx 3 is not among the 3 rows"),
        ("one_hot", lambda x, i: (i, -1), "negative size"),
        ("layer_norm", lambda x, i: (x, x[0]), "weight must have the shape (6,)"),
        ("layer_norm_backward", lambda x, i: (x[0], x), "grad_output must have the shape"),
        ("lstm_cell", lambda x, i: (x, x), "(..., 4 H) and (..., H)"),
        ("im2col", lambda x, i: (x, 7), "does not fit (6,)"),
        ("im2col", lambda x, i: (x[0], 1), "at least one spatial axis"),
        ("im2col", lambda x, i: (x, (2, 2)), "kernel_size needs 1 values"),
        ("col2im", lambda x, i: (x, (8,), 3), "input must be (N, C * 3, 6)"),
        ("smooth", lambda x, i: (x, 0), "size needs 1 values from 1"),
        ("max_pool_with_indices", lambda x, i: (x, 2, 2, 2), "miss the image"),
        ("max_pool_with_indices", lambda x, i: (x[..., :2], 2, 1, 1, 3), "miss the image"),
        ("max_pool_backward", lambda x, i: (x, x, 2), "grad_output must have the shape (2, 4, 3)"),
        ("max_unpool", lambda x, i: (x, i, (3, 3)), "must be (N, C, spatial) alike"),
        ("local_response_norm", lambda x, i: (x, 0), "a size from 1 to 63"),
        ("local_response_norm", lambda x, i: (x, 3, "1"), "must be numbers"),
        ("topk", lambda x, i: (x, 7), "k must be from 0 to the axis's 6"),
        ("percentile", lambda x, i: (x, 101), "from 0 to 100"),
        ("percentile", lambda x, i: (x[:0], 50), "empty axis"),
        ("sort", lambda x, i: (x, -1, "stable"), "descending must be True or False, not 'stable'"),
        ("topk", lambda x, i: (x, 1, -1, "smallest"), "largest must be True or False"),
        ("max_pool_with_indices", lambda x, i: (x, 2, 2, 0, 1, "floor"), "ceil_mode must be True"),
        ("local_response_norm", lambda x, i: (x, 3, np.nan), "alpha must be finite"),
    ],
)
def test_a_mistake_is_named_with_its_function(device, name, arguments, words):
    with pytest.raises(cydnn.Error, match=f"^{name}: ") as caught:
        getattr(ops, name)(*arguments(cydnn.zeros((2, 4, 6)), cydnn.zeros((2, 4, 6), "int64")))
    assert words in str(caught.value)


@pytest.mark.parametrize("eps", [-1, np.nan])
def test_layer_norm_refuses_an_eps_that_gives_nan(cpu_handle, eps):
    x = cydnn.zeros((2, 3))
    for function, arrays in (ops.layer_norm, [x]), (ops.layer_norm_backward, [x, x]):
        with pytest.raises(cydnn.ArgumentError, match=f"^{function.__name__}: eps must be finite"):
            function(*arrays, eps=eps)

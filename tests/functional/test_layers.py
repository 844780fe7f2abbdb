"""Activations, softmax, pooling and LRN."""

import numpy as np
import pytest

import cydnn
from cydnn import functional as F
from support import FLOATS
from support.functional import KINDS, agree, gradients, random, torch, twins

T = torch.nn.functional
# PyTorch's function, our arguments, and whether the gradient takes the output.
ACTIVATIONS = {
    "relu": (T.relu, (), True),
    "relu6": (T.relu6, (), False),
    "clipped_relu": (lambda x: x.clamp(0, 1.3), (1.3,), False),
    "elu": (lambda x: T.elu(x, 0.7), (0.7,), True),
    "sigmoid": (torch.sigmoid, (), True),
    "tanh": (torch.tanh, (), True),
    "silu": (T.silu, (), False),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_and_its_gradient_are_pytorchs(device, rng, name, dtype):
    theirs, arguments, takes_output = ACTIVATIONS[name]
    x, tx = twins(rng.permutation(np.linspace(-4, 8, 90)).reshape(2, 3, 5, 3), dtype, "NHWC")
    agree(y := getattr(F, name)(x, *arguments), expected := theirs(tx))
    dy, dx = gradients(rng, expected, y, tx)
    agree(getattr(F, f"{name}_backward")(dy, y if takes_output else x, *arguments), dx)


@pytest.mark.parametrize("shape", [(), (3,), (1, 1, 1, 7), (2, 1, 2, 1, 2, 3, 1, 2), (3_000_001,)])
def test_an_activation_takes_any_rank(device, rng, shape):
    x, tx = random(rng, shape)
    agree(F.tanh(x), tx.tanh())


@pytest.mark.parametrize(("dtype", "format"), KINDS)
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_and_its_gradient_are_pytorchs_over_each_axis(device, rng, name, dtype, format):
    for shape in (), (7,), (3, 5), (2, 3, 4, 5), (2, 2, 2, 1), (2, 3, 2, 2, 2, 3):
        x, tx = random(rng, shape, dtype, format)
        for dim in -1, *range(len(shape)):
            agree(y := getattr(F, name)(x, dim), expected := getattr(T, name)(tx, dim))
            dy, dx = gradients(rng, expected, y, tx)
            tolerance = {"float16": 3e-2, "bfloat16": 2e-1}.get(dtype)  # y is rounded
            agree(getattr(F, f"{name}_backward")(dy, y, dim), dx, tolerance)


@pytest.mark.parametrize("dim", [0, 1])
def test_softmax_takes_long_axes_and_large_values(device, rng, dim):
    x, tx = twins(1000 + rng.standard_normal((70_000, 3)))
    agree(F.softmax(x, dim), tx.softmax(dim))


POOLS = {
    "1-D": ((2, 3, 12), (3, 2, 1), 1),
    "2-D": ((2, 4, 8, 7), ((3, 2), (2, 1), (1, 0)), 2),
    "side by side": ((2, 4, 7, 7), (2,), 2),
    "3-D": ((2, 2, 5, 6, 4), (2, (1, 2, 2), 1), 3),
    "no batch": ((3, 6, 7), ((3, 3), 2), 2),
}


@pytest.mark.parametrize(("dtype", "format"), KINDS[:5])
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("case", POOLS)
def test_pooling_and_its_gradient_are_pytorchs(device, rng, case, ceil_mode, dtype, format):
    shape, settings, ndim = POOLS[case]
    values = rng.permuted(np.arange(np.prod(shape)).reshape(shape[0], -1) % 251, axis=1)  # no ties
    x, tx = twins(values.reshape(shape) / 64 - 2, dtype, format)
    for name, more in ("max", {}), ("avg", {}), ("avg", {"count_include_pad": False}):
        more = {"ceil_mode": ceil_mode, **more}
        expected = getattr(T, f"{name}_pool{ndim}d")(tx, *settings, **more)
        agree(y := getattr(F, f"{name}_pool")(x, *settings, **more), expected)
        dy, dx = gradients(rng, expected, y, tx)
        agree(getattr(F, f"{name}_pool_backward")(dy, x, *settings, **more), dx)


def test_pooling_takes_an_empty_stride_and_one_window_size_for_all_axes(device, rng):
    x, tx = random(rng, (2, 4, 7, 7))
    for name in "max_pool", "avg_pool":
        agree(y := getattr(F, name)(x, (2,), ()), expected := getattr(T, f"{name}2d")(tx, (2,), ()))
        dy, dx = gradients(rng, expected, y, tx)
        agree(getattr(F, f"{name}_backward")(dy, x, [2], []), dx)
    agree(F.max_pool(x[0, 0], (2,)), T.max_pool1d(tx[0, 0], (2,)))


def test_the_gradient_of_max_pooling_takes_more_padding_than_pytorch_does(cpu_handle, rng):
    x, tx = random(rng, (2, 3, 7))
    expected = T.max_pool1d(T.pad(tx, (2, 2), value=-np.inf), 3, 2)
    agree(y := F.max_pool(x, 3, 2, 2), expected)
    dy, dx = gradients(rng, expected, y, tx)
    agree(F.max_pool_backward(dy, x, 3, 2, 2), dx)


@pytest.mark.parametrize(("dtype", "format"), KINDS)
@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.parametrize("shape", [(2, 7, 5), (2, 7, 3, 4), (2, 5, 2, 3, 2)])
def test_lrn_and_its_gradient_are_pytorchs_for_even_windows_too(
    device, rng, shape, size, dtype, format
):
    (x, tx), settings = random(rng, shape, dtype, format), (size, 0.8, 0.6, 1.5)
    expected = T.local_response_norm(tx, *settings)
    agree(y := F.local_response_norm(x, *settings), expected)
    dy, dx = gradients(rng, expected, y, tx)
    agree(F.local_response_norm_backward(dy, x, *settings), dx)
    assert (y.dtype, y.format) == (x.dtype, format)


@pytest.mark.parametrize(
    ("function", "arguments", "words"),
    [
        (F.softmax, (4,), "softmax: dim 4 is out of range for the shape (2, 4, 6, 6)"),
        (F.elu, (-1,), "elu: alpha must be from 0"),
        (F.clipped_relu, ("6",), "ceiling must be a number"),
        (F.max_pool, (7,), "max_pool: the window (7, 7) is larger"),
        (F.max_pool, (2, 0), "stride (0, 0) must be at least 1"),
        (F.max_pool, (2, 2, 2), "miss the input"),
        (F.avg_pool, ((2,) * 4,), "1 to 3 spatial axes, not 4"),
        (F.local_response_norm, (64,), "local_response_norm: it takes (N, C, ...) and a size from 1"),
    ],
)
def test_wrong_settings_are_named(device, function, arguments, words):
    with pytest.raises(cydnn.Error) as caught:
        function(cydnn.zeros((2, 4, 6, 6)), *arguments)
    assert words in str(caught.value)
    assert str(caught.value).count(f"{function.__name__}:") == 1


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("padding", [0, 1])
def test_a_maximum_may_be_minus_infinity_or_the_lowest_number(device, rng, padding, format, dtype):
    values = np.full((2, 8, 6, 6), -np.inf)
    values[0, :, 3, 2], values[1, :, 1, 4] = torch.finfo(getattr(torch, dtype)).min, 1
    x, tx = twins(values, dtype, format)
    y, expected = F.max_pool(x, 2, 2, padding), torch.nn.functional.max_pool2d(tx, 2, 2, padding)
    np.testing.assert_array_equal(y.to_host().astype(float), expected.detach())
    dy, dx = gradients(rng, expected, y, tx)
    agree(F.max_pool_backward(dy, x, 2, 2, padding), dx)

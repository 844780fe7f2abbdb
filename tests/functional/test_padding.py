"""Padding that differs at the two ends of an axis, against PyTorch's on a padded copy."""

import pytest

import cydnn
from cydnn import functional as F
from support.functional import KINDS, agree, gradients, random, torch

T = torch.nn.functional
# The input's shape, the weight's, the padding, and the other settings.
CASES = {
    "one side": ((2, 3, 6, 7), (4, 3, 3, 3), ((0, 0), (0, 1)), {}),
    "strided": ((2, 8, 8, 8), (8, 8, 3, 3), ((0, 1),), {"stride": 2}),
    "all differ": ((2, 4, 5, 6), (6, 2, 2, 3), [(3, 1), (1, 4)], {"groups": 2, "dilation": (2, 1)}),
    "causal": ((2, 4, 11), (4, 1, 4), ((3, 0),), {"groups": 4}),
    "one pixel": ((1, 1, 1, 1), (2, 1, 2, 2), ((1, 0), (0, 1)), {}),
    "3-D": ((2, 2, 4, 5, 4), (4, 2, 2, 3, 3), ((1, 0), 1, (0, 2)), {"stride": (1, 2, 1)}),
    "no batch": ((3, 5, 4), (2, 3, 2, 2), ((0, 1), (1, 0)), {}),
}


def ends(padding, ndim):
    pairs = [(each, each) if isinstance(each, int) else each for each in padding]
    return pairs * (ndim // len(pairs))


def for_torch(padding, ndim):
    return [count for pair in reversed(ends(padding, ndim)) for count in pair]


@pytest.mark.parametrize(("dtype", "format"), KINDS[1:5])
@pytest.mark.parametrize("case", CASES)
def test_a_convolution_and_its_gradients_are_those_of_a_padded_input(device, rng, case, dtype, format):
    x_shape, w_shape, padding, settings = CASES[case]
    (x, tx), (w, tw), (b, tb) = (random(rng, s, dtype, format) for s in (x_shape, w_shape, w_shape[:1]))
    ndim = w.ndim - 2
    theirs, padded = getattr(T, f"conv{ndim}d"), T.pad(tx, for_torch(padding, ndim))
    fused = F.conv(x, w, b, padding=padding, activation="relu", **settings)
    agree(fused, theirs(padded, tw, tb, **settings).relu())
    agree(y := F.conv(x, w, padding=padding, **settings), expected := theirs(padded, tw, **settings))
    dy, dx, dw = gradients(rng, expected, y, tx, tw)
    agree(F.conv_backward_input(dy, w, x.shape, padding=padding, **settings), dx)
    agree(F.conv_backward_weight(dy, x, w.shape, padding=padding, **settings), dw)


@pytest.mark.parametrize("case", CASES)
def test_a_transposed_convolution_loses_its_padding_at_each_end(device, rng, case):
    x_shape, w_shape, padding, settings = CASES[case]
    ndim = len(w_shape) - 2
    channels = x_shape[-ndim - 1]
    shapes = (*x_shape[: -ndim - 1], w_shape[0], *x_shape[-ndim:]), w_shape, (channels,)
    (x, tx), (w, tw), (b, tb) = (random(rng, shape, format="NHWC") for shape in shapes)
    whole = getattr(T, f"conv_transpose{ndim}d")(tx, tw, tb, **settings)
    expected = T.pad(whole, [-count for count in for_torch(padding, ndim)])
    agree(y := F.conv_transpose(x, w, b, padding=padding, **settings), expected)
    dy, dx, dw = gradients(rng, expected, y, tx, tw)
    agree(F.conv_transpose_backward_input(dy, w, padding=padding, **settings), dx)
    agree(F.conv_transpose_backward_weight(dy, x, w.shape, padding=padding, **settings), dw)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("window", "dilation"), [((4, 4), 1), ((2, 3), 1), ((2, 4), (3, 2))])
def test_same_splits_an_even_window_as_pytorch_does(device, rng, window, dilation):
    (x, tx), (w, tw) = random(rng, (2, 3, 9, 8)), random(rng, (4, 3, *window))
    settings = {"padding": "same", "dilation": dilation}
    agree(y := F.conv(x, w, **settings), expected := T.conv2d(tx, tw, **settings))
    dy, dx, dw = gradients(rng, expected, y, tx, tw)
    agree(F.conv_backward_input(dy, w, x.shape, **settings), dx)
    agree(F.conv_backward_weight(dy, x, w.shape, **settings), dw)


@pytest.mark.parametrize(("size", "padding"), [(8, (1, 0)), (7, (0, 1))])
def test_padding_that_no_window_reads_costs_no_copy(handle, rng, size, padding):
    (x, tx), (w, tw) = random(rng, (2, 3, size, size)), random(rng, (4, 3, 3, 3))
    y = F.conv(x, w, None, 2, [padding], handle=handle)
    agree(y, T.conv2d(T.pad(tx, padding * 2), tw, stride=2))
    assert [problem.x.shape for problem, _ in handle.plans] == [x.shape]


def test_an_empty_batch_has_the_padded_size(device):
    y = F.conv(cydnn.empty((0, 2, 5, 5)), cydnn.zeros((3, 2, 2, 2)), padding=((0, 0), (0, 3)))
    assert y.shape == (0, 3, 4, 7)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"padding": ((0, 1),) * 3}, "a pair .* for each of 2 axes"),
        ({"padding": ((0, 1, 2), (0, 1))}, "a pair .* for each of 2 axes"),
        ({"padding": ((0, -1), (0, 1))}, "from 0 to 2"),
        ({"padding": ((0, 1.5), (0, 1))}, "padding must be an int or a sequence of ints"),
        ({"padding": ((0, 1 << 62), (0, 1))}, "padding .* from 0 to 2\\^31 - 1"),
        ({"padding": "full"}, "'valid', 'same' or numbers"),
        ({"padding": "same", "stride": 2}, "needs a stride of 1"),
        ({"padding": ((0, 1), (0, 1)), "dilation": 9}, "add padding"),
    ],
)
def test_wrong_padding_is_named(cpu_handle, settings, words):
    with pytest.raises(cydnn.Error, match=f"^conv: .*{words}"):
        F.conv(cydnn.zeros((1, 1, 6, 6)), cydnn.zeros((1, 1, 2, 2)), **settings)

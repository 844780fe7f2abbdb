import numpy as np
import pytest

import cydnn
from cydnn import functional as F
from support.functional import KINDS, agree, gradients, random, torch

T = torch.nn.functional
# The input's shape, the weight's, and the settings.
CASES = {
    "1-D": ((2, 4, 11), (6, 2, 3), {"stride": 2, "padding": 1, "groups": 2}),
    "2-D": ((2, 8, 9, 7), (8, 8, 3, 2), {"stride": (2, 1), "padding": [1, 0], "dilation": (1, 2)}),
    "depthwise": ((2, 8, 6, 6), (8, 1, 3, 3), {"padding": 1, "groups": 8}),
    "3-D": ((2, 4, 5, 6, 4), (4, 4, 2, 3, 1), {"stride": (1, 2, 1), "padding": (1, 1, 0)}),
}


@pytest.mark.parametrize(("dtype", "format"), KINDS)
@pytest.mark.parametrize("case", CASES)
def test_a_convolution_and_its_gradients_are_pytorchs(device, rng, case, dtype, format):
    x_shape, w_shape, settings = CASES[case]
    (x, tx), (w, tw), (b, tb) = (random(rng, s, dtype, format) for s in (x_shape, w_shape, w_shape[:1]))
    theirs = getattr(T, f"conv{x.ndim - 2}d")
    agree(F.conv(x, w, **settings), theirs(tx, tw, **settings))
    agree(y := F.conv(x, w, b, **settings), expected := theirs(tx, tw, tb, **settings))
    dy, dx, dw, db = gradients(rng, expected, y, tx, tw, tb)
    agree(got := F.conv_backward_input(dy, w, x.shape, **settings), dx)
    agree(F.conv_backward_weight(dy, x, w.shape, **settings, deterministic=True), dw)
    agree(F.conv_backward_bias(dy), db)
    assert y.format == got.format == format


@pytest.mark.parametrize(("dtype", "format"), KINDS[1:4])
@pytest.mark.parametrize("case", CASES)
def test_a_transposed_convolution_and_its_gradients_are_pytorchs(device, rng, case, dtype, format):
    x_shape, w_shape, settings = CASES[case]
    shapes = (2, w_shape[0], *x_shape[2:]), w_shape, x_shape[1:2]
    (x, tx), (w, tw), (b, tb) = (random(rng, shape, dtype, format) for shape in shapes)
    extra = (np.array(settings.get("stride", 1)) - 1).tolist()
    expected = getattr(T, f"conv_transpose{x.ndim - 2}d")(tx, tw, tb, output_padding=extra, **settings)
    agree(y := F.conv_transpose(x, w, b, output_padding=extra, **settings), expected)
    agree(F.conv_transpose(x, w, b, output_size=expected.shape, **settings), expected)
    dy, dx, dw = gradients(rng, expected, y, tx, tw)
    agree(F.conv_transpose_backward_input(dy, w, **settings), dx)
    agree(F.conv_transpose_backward_weight(dy, x, w.shape, **settings), dw)


@pytest.mark.parametrize("name", [None, "relu", "relu6", "silu"])
@pytest.mark.parametrize("with_bias", [False, True])
def test_the_residual_comes_before_the_activation_and_may_be_out(device, rng, name, with_bias):
    shapes = (2, 8, 5, 5), (8, 8, 3, 3), (2, 8, 5, 5), (8,)
    (x, tx), (w, tw), (z, tz), (b, tb) = (random(rng, shape, "float16", "NHWC") for shape in shapes)
    b, tb = (b, tb) if with_bias else (None, None)
    expected = getattr(T, name or "", lambda y: y)(T.conv2d(tx, tw, tb, padding="same") + tz)
    agree(F.conv(x, w, b, padding="same", residual=z, activation=name), expected, 2e-2)
    assert F.conv(x, w, b, padding=1, residual=z, activation=name, out=z) is z
    agree(z, expected, 2e-2)


@pytest.mark.parametrize("ndim", [1, 2, 3])
def test_an_input_may_lack_its_batch_axis(device, rng, ndim):
    (x, tx), (w, tw) = random(rng, (3, *[5] * ndim)), random(rng, (4, 3, *[2] * ndim))
    expected = getattr(T, f"conv{ndim}d")(tx, tw)
    agree(y := F.conv(x, w, padding="valid"), expected)
    dy, dx, dw = gradients(rng, expected, y, tx, tw)
    agree(F.conv_backward_input(dy, w, x.shape), dx)
    agree(F.conv_backward_weight(dy, x, w.shape), dw)


def test_the_weight_decides_the_format_only_where_the_input_has_both(device):
    def format_of(channels):
        w = cydnn.zeros((4, channels, 3, 3), format="NHWC")
        return F.conv(cydnn.zeros((2, channels, 5, 5)), w).format

    assert (format_of(1), format_of(2)) == ("NHWC", "NCHW")


def test_fma_keeps_float32_exact(device, rng):
    (x, tx), (w, tw) = (random(rng, s, "float32", "NHWC") for s in ((8, 64, 16, 16), (64, 64, 3, 3)))
    agree(F.conv(x, w, math_type="fma"), T.conv2d(tx, tw), 1e-4)


def test_a_second_call_runs_the_kept_plan_of_the_handle_that_it_is_given(handle):
    x, w = cydnn.zeros((2, 3, 7, 7)), cydnn.zeros((4, 3, 3, 3))
    for _ in range(2):
        F.conv(x, w, handle=handle)
    assert [problem.x.shape for problem, _ in handle.plans] == [x.shape]


@pytest.mark.parametrize("format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_a_call_has_the_problem_of_the_descriptors_so_a_search_serves_both(
    cpu_handle, activation, format
):
    x, w, b = (
        cydnn.zeros(shape, format=format) for shape in ((2, 3, 7, 7), (3, 3, 3, 3), (1, 3, 1, 1))
    )
    x_desc, b_desc = (cydnn.TensorDescriptor(array.shape, format=format) for array in (x, b))
    arrays = x_desc, x, cydnn.FilterDescriptor(w.shape, format=format), w, b_desc, b, x_desc, x.copy()
    mode = "swish" if activation == "silu" else activation
    cydnn.ConvolutionDescriptor(1).forward_bias_activation(cpu_handle, *arrays, activation=mode, z=x)
    F.conv(x, w, b.ravel(), padding=1, activation=activation, residual=x, handle=cpu_handle)
    assert len({problem for problem, _ in cpu_handle.plans}) == 1


@pytest.mark.parametrize(
    ("function", "w_shape", "settings", "words"),
    [
        (F.conv, (4, 3, 3, 3), {}, "conv: the input (2, 4, 6, 6) has 4 channels"),
        (F.conv, (4, 4), {}, "1 to 3 spatial axes"),
        (F.conv, (4, 4, 7, 7), {}, "add padding"),
        (F.conv, (4, 4, 3, 3), {"stride": (1, 1, 1)}, "one for each of 2 axes"),
        (F.conv, (4, 4, 3, 3), {"stride": 0}, "stride (0, 0) must be from 1"),
        (F.conv, (4, 4, 3, 3), {"stride": {}}, "a setting is a number"),
        (F.conv, (4, 4, 3, 3), {"activation": "gelu"}, "activation must be one of 'relu'"),
        (F.conv_transpose, (3, 4, 3, 3), {}, "the weight must be (4, K / groups"),
        (F.conv_transpose, (4, 4, 3, 3), {"output_padding": 1}, "below the stride"),
        (F.conv_backward_input, (4, 4, 3, 3), {"input_size": (2, 4, 6, 6)}, "shape (2, 4, 4, 4)"),
    ],
)
def test_wrong_shapes_and_settings_are_named(device, function, w_shape, settings, words):
    with pytest.raises(cydnn.Error) as caught:
        function(cydnn.zeros((2, 4, 6, 6)), cydnn.zeros(w_shape), **settings)
    assert words in str(caught.value)

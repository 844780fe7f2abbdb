"""Layer, RMS and group norm take PyTorch's arguments, and give its values and gradients."""

import numpy as np
import pytest

import cydnn
from cydnn import functional as F
from support import assert_close

# The function, the input's shape, type and format, and the normalised shape or the groups.
CALLS = {
    "layer": ("layer_norm", (3, 50, 768), "bfloat16", "NCHW", (768,)),
    "layer, two odd axes": ("layer_norm", (4, 3, 5, 7), "float32", "NHWC", (5, 7)),
    "layer, one long row": ("layer_norm", (70001,), "float64", "NCHW", (70001,)),
    "rms": ("rms_norm", (33, 4096), "float16", "NCHW", (4096,)),
    "group": ("group_norm", (2, 40, 48, 48), "float16", "NCHW", 4),
    "group, channels last": ("group_norm", (2, 40, 48, 48), "bfloat16", "NHWC", 4),
    "group, no pixels": ("group_norm", (5, 12), "float32", "NCHW", 2),
}


def random(rng, dtype, *shapes, format="NCHW"):
    return [cydnn.to_device(rng.standard_normal(shape), dtype, format=format) for shape in shapes]


def by_pytorch(torch, name, dy, x, extent, *parameters):
    """The output, and the gradients of x and of each parameter."""
    leaves = [
        torch.tensor(a.to_host().astype(float, order="C"), requires_grad=True) for a in (x, *parameters)
    ]
    y = getattr(torch.nn.functional, name)(leaves[0], extent, *leaves[1:], eps=1e-5)
    gradients = torch.autograd.grad(y, leaves, torch.tensor(dy.to_host().astype(float, order="C")))
    return [a.detach().numpy() for a in (y, *gradients)]


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("call", CALLS)
def test_values_and_gradients_are_pytorchs(device, torch, rng, call, affine):
    name, shape, dtype, format, extent = CALLS[call]
    forward, backward = getattr(F, name), getattr(F, f"{name}_backward")
    x, dy = random(rng, dtype, shape, shape, format=format)
    count = (1 if name == "rms_norm" else 2) if affine else 0
    parameters = random(rng, dtype, *[shape[1:2] if name == "group_norm" else extent] * count)
    weight = parameters[0] if affine else None

    y, *statistics = forward(x, extent, *parameters, eps=1e-5, return_stats=True)
    gradients = backward(dy, x, extent, weight, *statistics)
    assert all(gradient is None for gradient in gradients[1 + count :])
    results = y, *gradients[: 1 + count]
    for got, right in zip(results, by_pytorch(torch, name, dy, x, extent, *parameters), strict=True):
        assert (got.shape, got.dtype) == (right.shape, x.dtype)
        assert_close(got, right)
    assert y.layout.is_packed(format if name == "group_norm" else "NCHW")
    again = backward(dy, x, extent, weight, *statistics)
    for got, first in zip(again[: 1 + count], gradients, strict=False):
        assert got.to_host().tobytes() == first.to_host().tobytes()


@pytest.mark.parametrize(
    ("name", "extent", "format"),
    [("layer_norm", (24, 25), "NCHW"), ("group_norm", 2, "NCHW"), ("group_norm", 2, "NHWC")],
)
def test_a_large_mean_costs_only_the_inputs_own_rounding(device, torch, rng, name, extent, format):
    values = rng.standard_normal((3, 6, 24, 25)) + 3000.1
    x = cydnn.to_device(values, "float32", format=format)
    dy = cydnn.to_device(rng.standard_normal(x.shape), "float32", format=format)
    y, dx = by_pytorch(torch, name, dy, x, extent)
    assert_close(getattr(F, name)(x, extent), y, 1e-3)
    assert_close(getattr(F, f"{name}_backward")(dy, x, extent)[0], dx, 1e-3)
    assert np.abs(getattr(F, name)(x.fill(3000.1), extent).to_host()).max() < 1e-3


def test_statistics_and_the_default_eps_are_pytorchs(device, torch, rng):
    x = cydnn.to_device(rng.standard_normal((2, 6, 4, 8)) / 1000, "float32")
    same = torch.tensor(x.to_host())
    theirs = torch.native_layer_norm(same, (4, 8), None, None, 1e-5)
    theirs += torch.native_group_norm(same, None, None, 2, 6, 32, 3, 1e-5)
    theirs += (torch.nn.functional.rms_norm(same, (8,)),)
    ours = *F.layer_norm(x, [4, 8], return_stats=True), *F.group_norm(x, 3, return_stats=True)
    for got, right in zip((*ours, F.rms_norm(x, 8)), theirs, strict=True):
        assert got.shape == right.shape
        assert_close(got, right.numpy(), 1e-4)


def test_views_float32_parameters_and_an_out_that_is_the_input(device, torch, rng):
    (block,), (dy,) = random(rng, "float16", (9, 50)), random(rng, "float16", (9, 24))
    x, parameters, before = block[::-1, 1:49:2], random(rng, "float32", (24,), (24,)), block.to_host()
    y, *gradients = by_pytorch(torch, "layer_norm", dy, x, (24,), *parameters)
    for got, right in zip(F.layer_norm_backward(dy, x, 24, parameters[0]), gradients, strict=True):
        assert_close(got, right, 5e-3)
    assert F.layer_norm(x, 24, *parameters, out=x) is x
    assert_close(x, y)
    assert (block.to_host()[:, ::2] == before[:, ::2]).all()


def test_a_misaligned_input_is_read_where_it_is(device, torch, rng):
    block, dy = random(rng, "float16", (1 + 9 * 64,), (9, 64))
    x = block[1:].reshape(9, 64)
    y, dx = by_pytorch(torch, "layer_norm", dy, x, (64,))
    assert_close(F.layer_norm(x, 64), y)
    assert_close(F.layer_norm_backward(dy, x, 64)[0], dx)


def test_an_empty_batch_gives_sums_of_zero(cpu_handle):
    x, weight = cydnn.zeros((0, 4, 3), device="cpu"), cydnn.empty(4, device="cpu").fill(1)
    assert F.group_norm(x, 2, weight).shape == x.shape
    dx, dweight, dbias = F.group_norm_backward(x, x, 2, weight)
    assert (dx.shape, dweight.to_host().tolist(), dbias.shape) == (x.shape, [0] * 4, (4,))


def test_mistakes_are_named():
    def zeros(*shape, dtype="float32"):
        return cydnn.zeros(shape, dtype, device="cpu")

    x = zeros(2, 6, 4)
    for call, words in [
        (lambda: F.layer_norm(x, 6), "layer_norm: normalized_shape must be the last sizes"),
        (lambda: F.rms_norm(x, ()), "normalized_shape must be the last sizes"),
        (lambda: F.layer_norm(x, 4, zeros(6)), r"weight must have the shape \(4,\)"),
        (lambda: F.layer_norm(x, 4, zeros(4), zeros(4, dtype="float16")), "bias must be float32"),
        (lambda: F.layer_norm(x, 4, eps=-1), "eps must"),
        (lambda: F.layer_norm(x, 4, eps=None), "eps must"),
        (lambda: F.layer_norm(zeros(2, 4, dtype="int32"), 4), "input must be one of"),
        (lambda: F.group_norm(x, 4), "num_groups 4 does not divide"),
        (lambda: F.group_norm(x, 0), "num_groups must"),
        (lambda: F.group_norm(zeros(6), 2), r"input must be \(N, C"),
        (lambda: F.group_norm_backward(x, x, 2, None, zeros(2, 2)), "both given, or both None"),
        (lambda: F.rms_norm_backward(x, x, 4, None, zeros(2, 6)), "invstd must have the shape"),
        (lambda: F.rms_norm_backward(zeros(2, 6), x, 4), "grad_output must have the shape"),
    ]:
        with pytest.raises(cydnn.Error, match=words):
            call()

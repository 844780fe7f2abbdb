import numpy as np
import pytest

import cydnn
from cydnn import functional as F
from support import TOLERANCE
from support.functional import KINDS, agree, gradients, random, torch, twins

T = torch.nn.functional
SHAPES = [(9, 4), (4, 3, 5), (3, 8, 4, 5), (2, 4, 3, 2, 3), (2, 3, 2, 2, 2, 2)]


def parameters(rng, shape, dtype):
    """The running mean and variance, the weight and the bias: ours, and then PyTorch's."""
    ours, theirs = zip(*(twins(rng.uniform(0.5, 2, shape), dtype) for _ in range(4)), strict=True)
    return ours, [theirs[0].detach(), theirs[1].detach(), *theirs[2:]]


@pytest.mark.parametrize(("dtype", "format"), KINDS)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_batch_norm_and_its_gradients_are_pytorchs(device, rng, shape, training, dtype, format):
    x, tx = random(rng, shape, dtype, format)
    ours, theirs = parameters(rng, shape[1], "float64" if dtype == "float64" else "float32")
    expected = T.batch_norm(tx, *theirs, training, 0.3, 1e-2)
    y = F.batch_norm(x, *ours, training, 0.3, 1e-2)
    agree(y, expected)
    for running, tensor in zip(ours[:2], theirs, strict=False):
        agree(running, tensor)
    dy, *wanted = gradients(rng, expected, y, tx, *theirs[2:])
    if training:
        _, *stats = F.batch_norm(x, None, None, *ours[2:], True, eps=1e-2, return_stats=True)
        results = [F.batch_norm_backward(dy, x, ours[2], *saved, eps=1e-2) for saved in (stats, ())]
    else:
        results = [F.batch_norm_inference_backward(dy, x, *ours[:3], 1e-2)]
    for result in results:
        for got, gradient in zip(result, wanted, strict=True):
            agree(got, gradient, TOLERANCE[dtype])


def test_the_weight_and_the_bias_are_optional(device, rng):
    x, tx = random(rng, (3, 4, 5))
    agree(
        y := F.batch_norm(x, None, None, training=True),
        ty := T.batch_norm(tx, None, None, training=True),
    )
    dy, dx = gradients(rng, ty, y, tx)
    agree(F.batch_norm_backward(dy, x)[0], dx)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_precision_model_keeps_its_type(device, rng, dtype):
    (x, tx), (ours, theirs) = random(rng, (6, 4, 3, 3), dtype, "NHWC"), parameters(rng, 4, dtype)
    agree(y := F.batch_norm(x, *ours, True, 0.5), expected := T.batch_norm(tx, *theirs, True, 0.5))
    agree(ours[1], theirs[1])
    dy, dweight = gradients(rng, expected, y, theirs[2])
    agree(got := F.batch_norm_backward(dy, x, ours[2])[1], dweight)
    assert got.dtype == x.dtype


@pytest.mark.parametrize("format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("training", [False, True])
def test_per_activation_averages_over_the_batch_alone(device, rng, training, format):
    (x, tx), (ours, theirs) = random(rng, (6, 3, 2, 4), format=format), parameters(rng, (3, 2, 4), "f8")
    expected = T.batch_norm(tx.flatten(1), *(t.flatten() for t in theirs), training).view(x.shape)
    agree(y := F.batch_norm(x, *ours, training, per_activation=True), expected)
    dy, *wanted = gradients(rng, expected, y, tx, *theirs[2:])
    if training:
        got = F.batch_norm_backward(dy, x, ours[2], per_activation=True)
    else:
        got = F.batch_norm_inference_backward(dy, x, *ours[:3], per_activation=True)
    for pair in zip(got, wanted, strict=True):
        agree(*pair)


@pytest.mark.parametrize("shape", [(70_001, 3), (70_001, 3, 2)])
def test_inference_takes_more_images_than_cudnn(device, rng, shape):
    (x, tx), (ours, theirs) = random(rng, shape), parameters(rng, 3, "float64")
    agree(F.batch_norm(x, *ours), T.batch_norm(tx, *theirs))


def test_training_takes_more_rows_than_cudnn(device, rng):
    x, tx = random(rng, (200_704, 3))
    expected = T.batch_norm(tx, None, None, training=True)
    agree(y := F.batch_norm(x, None, None, training=True), expected)
    dy, dx = gradients(rng, expected, y, tx)
    agree(F.batch_norm_backward(dy, x)[0], dx)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(33, 3, 4701, 4701), (429_496_731, 5)])
def test_a_tensor_may_have_over_2_to_the_31_elements(shape):
    x = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    x[-1] += 1
    y, mean, invstd = map(
        torch.from_dlpack, F.batch_norm(x, None, None, training=True, return_stats=True)
    )
    moments = [torch.var_mean(x[:, c].float(), correction=0) for c in range(shape[1])]
    variance, expected = map(torch.stack, zip(*moments, strict=True))
    torch.testing.assert_close(mean, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(invstd, (variance + 1e-5).rsqrt(), atol=1e-4, rtol=0)
    for part in slice(2), slice(-2, None):
        wanted = T.batch_norm(x[part].float(), expected, variance)
        torch.testing.assert_close(y[part].float(), wanted, atol=1e-3, rtol=1e-2)
    dx, dweight, _ = map(torch.from_dlpack, F.batch_norm_backward(y, x, None, mean, invstd, out=y))
    torch.testing.assert_close(dweight / x[:, 0].numel(), torch.ones_like(dweight), atol=5e-3, rtol=0)
    assert dx[-2:].abs().max() < 0.05  # y is the one direction that normalising takes out


def test_running_statistics_with_gaps_are_updated_in_place(device, rng):
    (x, tx), both = random(rng, (5, 3, 4)), cydnn.to_device(np.ones((3, 2)))
    expected = torch.ones(2, 3, dtype=torch.float64)
    F.batch_norm(x, both[:, 0], both[:, 1], training=True)
    T.batch_norm(tx, *expected, training=True)
    agree(both, expected.T)


def test_mistakes_are_named(device):
    x, vector = cydnn.zeros((1, 3)), cydnn.zeros(3)
    for arguments, words in [
        ((x, None, None), "inference needs running_mean"),
        ((x, vector, None), "both given, or both None"),
        ((x, None, None, None, None, True), "more than one value"),
        ((x, vector, vector, cydnn.zeros(4)), r"weight must have the shape \(3,\), not \(4,\)"),
        ((x, vector, vector, None, cydnn.zeros(3, "float64")), "bias must be float32, not float64"),
        ((vector, vector, vector), r"input must be \(N, C, ...\)"),
    ]:
        with pytest.raises(cydnn.Error, match=f"batch_norm: .*{words}"):
            F.batch_norm(*arguments)

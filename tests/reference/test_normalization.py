import numpy as np
import pytest
from reference.stored import F, torch

from cydnn.reference import normalization as reference
from cydnn.reference import norms

SHAPES = [
    ((4, 3, 5, 2), (1, 3, 1, 1)),
    ((4, 3, 2, 2, 3), (1, 3, 1, 1, 1)),
    ((6, 3, 2, 2), (1, 3, 2, 2)),
]


def batch_norm(x, scale, bias, mean, variance, training):
    """PyTorch has one value a channel, so each activation is given to it as a channel."""
    vectors = [tensor.view(-1) for tensor in (mean, variance, scale, bias)]
    y = F.batch_norm(x.view(len(x), scale.numel(), -1), *vectors, training, 0.3, 0.01)
    return y.view(x.shape)


@pytest.mark.parametrize(("shape", "small"), SHAPES)
def test_inference_is_pytorchs(pytorch, rng, shape, small):
    values = rng.standard_normal(shape), *rng.uniform(0.5, 2, (4, *small))
    expected = pytorch(lambda *tensors: batch_norm(*tensors, False), *values)
    np.testing.assert_allclose(reference.inference(*values, 0.01), expected, atol=1e-12)


@pytest.mark.parametrize(("shape", "small"), SHAPES)
def test_training_and_its_gradients_are_pytorchs(pytorch, rng, shape, small):
    (x, dy), (scale, bias, *old) = rng.normal(1, 2, (2, *shape)), rng.uniform(0.5, 2, (4, *small))

    def theirs(x, scale, bias, dy, *running):
        leaves = [tensor.requires_grad_() for tensor in (x, scale, bias)]
        y = batch_norm(*leaves, *running, True)
        return y, *running, *torch.autograd.grad(y, leaves, dy)

    y, *saved = reference.training(x, scale, bias, 0.01)
    ours = [y, *reference.running(x, *old, 0.3), *reference.backward(x, dy, scale, *saved)]
    for got, expected in zip(ours, pytorch(theirs, x, scale, bias, dy, *old), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-12)


# For each mode, the axes of its statistics, the shape of its scale, and PyTorch's function.
NORMS = {
    "layer": ((1, 2), (1, 3, 5), lambda x, w, b: F.layer_norm(x, (3, 5), w[0], b[0], 0.01)),
    "rms": ((1, 2), (1, 3, 5), lambda x, w, b: F.rms_norm(x, (3, 5), w[0], 0.01) + b),
    "instance": ((2,), (1, 3, 1), lambda x, w, b: F.group_norm(x, 3, w.ravel(), b.ravel(), 0.01)),
    "batch": (
        (0, 2),
        (1, 3, 1),
        lambda x, w, b: F.batch_norm(x, None, None, w.ravel(), b.ravel(), True, eps=0.01),
    ),
}


@pytest.mark.parametrize("mode", NORMS)
def test_a_graphs_normalisations_and_their_gradients_are_pytorchs(pytorch, rng, mode):
    axes, small, theirs = NORMS[mode]
    x, (scale, bias) = rng.normal(1, 2, (4, 3, 5)), rng.standard_normal((2, *small))
    y, dy, *gradients = pytorch.with_gradients(theirs, x, scale, bias)
    result, mean, inverse = norms.forward(x, scale, bias, axes, 0.01, centred=mode != "rms")
    ours = norms.backward(dy, x, scale, None if mode == "rms" else mean, inverse, axes)
    for got, expected in zip([result, *ours], [y, *gradients], strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-12)

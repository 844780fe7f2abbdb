import numpy as np
import pytest
from reference.stored import torch

from cydnn.reference import convolution as reference


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("seed", range(12))
def test_convolution_and_gradients_equal_pytorchs(pytorch, axes, seed):
    rng = np.random.default_rng([seed, axes])
    window, stride, dilation, padding = (rng.integers(low, 4, axes).tolist() for low in (1, 1, 1, 0))
    groups, flip = int(rng.integers(1, 4)), bool(seed % 2)
    space = np.multiply(dilation, np.subtract(window, 1)) + rng.integers(1, 6, axes)
    x, w = rng.standard_normal((2, 2 * groups, *space)), rng.standard_normal((3 * groups, 2, *window))
    settings = {"padding": padding, "stride": stride, "dilation": dilation, "groups": groups}

    def convolve(x, w, bias):
        filters = w.flip(list(range(2, w.ndim))) if flip else w
        return getattr(torch, f"conv{axes}d")(x, filters, bias, **settings)

    y, dy, *gradients = pytorch.with_gradients(convolve, x, w, np.zeros(len(w)))
    ours = [
        reference.forward(x, w, **settings, flip=flip),
        reference.backward_data(w, dy, x.shape, **settings, flip=flip),
        reference.backward_filter(x, dy, w.shape, **settings, flip=flip),
        reference.backward_bias(dy).reshape(-1),
    ]
    for got, expected in zip(ours, [y, *gradients], strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-11)


def test_true_convolution_equals_numpys():
    x, w = np.arange(7.0), np.array([1.0, 10.0, 100.0])
    y = reference.forward(x[None, None], w[None, None], padding=2, flip=True)
    np.testing.assert_array_equal(y[0, 0], np.convolve(x, w))

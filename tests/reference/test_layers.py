"""Activation, pooling, softmax, LRN, dropout and the spatial transformer, against PyTorch."""

from functools import partial
from itertools import product

import numpy as np
import pytest
from reference.stored import F, torch

from cydnn.reference import activation, dropout, lrn, max_pooling, pooling, softmax, spatial_transformer
from support import assert_close


@pytest.mark.parametrize("mode", activation.FORMULAS)
def test_activations_are_pytorchs(pytorch, rng, mode):
    functions = {
        "identity": lambda x: x.clone(),
        "clipped_relu": lambda x: F.hardtanh(x, 0, 1.5),
        "elu": lambda x: F.elu(x, 1.5),
        "swish": lambda x: F.silu(1.5 * x) / 1.5,
    }
    x = np.append(3 * rng.standard_normal(50), [-800, 800])
    y, dy, dx = pytorch.with_gradients(functions.get(mode, lambda x: getattr(F, mode)(x)), x)
    with np.errstate(over="raise"):
        np.testing.assert_allclose(activation.forward(x, mode, 1.5), y, atol=1e-14)
        np.testing.assert_allclose(activation.backward(y, dy, x, mode, 1.5), dx, atol=1e-14)


@pytest.mark.parametrize("mode", ["max", "average", "average_exclude_padding"])
@pytest.mark.parametrize("geometry", [((3, 2), (1, 0), (2, 3)), ((2, 3, 4), (0, 1, 2), (1, 2, 2))])
def test_pooling_is_pytorchs_ties_included(pytorch, rng, mode, geometry):
    window, padding, stride = geometry
    name = f"{'max' if mode == 'max' else 'avg'}_pool{len(window)}d"
    options = {} if mode == "max" else {"count_include_pad": mode == "average"}
    x = np.rint(rng.standard_normal((2, 3, 7, 8, 6)[: len(window) + 2]))
    y, dy, dx = pytorch.with_gradients(
        lambda x: getattr(F, name)(x, window, stride, padding, **options), x
    )
    assert_close(pooling.forward(x, mode, *geometry), y)
    assert_close(pooling.backward(dy, x, mode, *geometry), dx)


@pytest.mark.parametrize("mode", ["max", "average"])
def test_rounding_the_output_size_up_is_pytorchs_ceil_mode(pytorch, rng, mode):
    name, x = "max_pool1d" if mode == "max" else "avg_pool1d", rng.standard_normal((1, 1, 7))
    cases = list(product(range(3, 8), (2, 3), (0, 1), (1, 2, 3)))

    def theirs(x):
        pool = partial(getattr(F, name), ceil_mode=True)
        return [pool(x[..., :size], window, step, pad) for size, window, pad, step in cases]

    for (size, window, pad, step), y in zip(cases, pytorch(theirs, x), strict=True):
        geometry = [window], [pad], [step]
        sizes = pooling.output_sizes([size], *geometry, ceil=True)
        assert_close(pooling.forward(x[..., :size], mode, *geometry, sizes=sizes), y)


def test_max_pooling_chooses_pytorchs_places_also_among_ties_and_nans(pytorch, rng):
    x, geometry = np.rint(rng.standard_normal((2, 3, 7, 8))), ((3, 2), (2, 3), (1, 0), (1, 2))
    x[0, 0, 1:3, 0] = np.nan
    y, dy, dx = pytorch.with_gradients(lambda x: F.max_pool2d(x, *geometry), x)
    places = pytorch(lambda x: F.max_pool2d(x, *geometry, return_indices=True)[1], x)
    best, taps = max_pooling.choose(x, y.shape[2:], *geometry)
    np.testing.assert_array_equal(best, y)
    np.testing.assert_array_equal(max_pooling.positions(taps, x.shape[2:], *geometry), places)
    assert_close(max_pooling.backward(dy, places, x.shape[2:]), dx)


@pytest.mark.parametrize("probability", [0, 0.3, 1])
def test_dropout_scales_what_it_keeps_as_pytorch_does(pytorch, rng, probability):
    def theirs(x):
        torch.manual_seed(0)
        y = F.dropout(x, probability)
        return y[y != 0][:5] / x[y != 0][:5]

    x = rng.standard_normal(4000)
    factors, keep = pytorch(theirs, x), dropout.draw(rng, x.shape, probability)
    y = dropout.apply(x, keep, probability)
    np.testing.assert_allclose(y[keep][:5] / x[keep][:5], factors)
    assert not y[~keep].any()
    assert keep.mean() == pytest.approx(1 - probability, abs=0.03)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("axis", [1, (1, 2)])
def test_softmax_is_pytorchs_also_of_large_values(pytorch, rng, axis, log):
    def theirs(x):
        function = F.log_softmax if log else F.softmax
        return function(x if axis == 1 else x.flatten(1), 1).reshape(x.shape)

    x = 1000 + rng.standard_normal((2, 3, 4))
    y, dy, dx = pytorch.with_gradients(theirs, x)
    assert_close(softmax.forward(x, axis, log=log), y)
    assert_close(softmax.backward(y, dy, axis, log=log), dx)


@pytest.mark.parametrize("size", [1, 4, 5, 16])
def test_lrn_is_pytorchs_with_an_even_window_leaning_the_other_way(pytorch, rng, size):
    x, settings = rng.standard_normal((2, 6, 3, 4)), (size, 0.7, 0.75, 2)
    y, dy, dx = pytorch.with_gradients(lambda x: F.local_response_norm(x.flip(1), *settings).flip(1), x)
    assert_close(lrn.forward(x, *settings), y)
    assert_close(lrn.backward(dy, x, *settings), dx)


@pytest.mark.parametrize("size", [3, 4])
def test_divisive_normalisation_is_its_formula_in_pytorch(pytorch, rng, size):
    def average(a):
        return F.avg_pool2d(F.pad(a, [(size - 1) // 2, size // 2] * 2), size, 1)

    def normalise(x, means):
        spread = average(x * x) - 2 * means * average(x) + means**2 * average(x.new_ones(x.shape))
        return x / (2 + 0.7 * spread) ** 0.75

    (x, means), settings = rng.standard_normal((2, 2, 3, 5, 6)), (size, 0.7, 0.75, 2)
    y, dy, *gradients = pytorch.with_gradients(normalise, x, means)
    assert_close(lrn.divisive_forward(x, means, *settings), y)
    assert_close(np.array(lrn.divisive_backward(dy, x, means, *settings)), gradients)


def test_the_affine_grid_is_pytorchs_with_aligned_corners(pytorch, rng):
    theta = rng.standard_normal((2, 2, 3))
    grid, dgrid, dtheta = pytorch.with_gradients(
        lambda t: F.affine_grid(t, (2, 1, 4, 5), align_corners=True), theta
    )
    assert_close(spatial_transformer.grid_forward(theta, 4, 5), grid)
    assert_close(spatial_transformer.grid_backward(dgrid), dtheta)


def test_the_sampler_is_pytorchs_also_outside_the_image(pytorch, rng):
    x, grid = rng.standard_normal((2, 3, 4, 7)), rng.standard_normal((2, 5, 6, 2))
    y, dy, dx, dgrid = pytorch.with_gradients(
        lambda x, grid: F.grid_sample(x, grid, align_corners=True), x, grid
    )
    assert_close(spatial_transformer.forward(x, grid), y)
    for ours, theirs in zip(spatial_transformer.backward(dy, x, grid), (dx, dgrid), strict=True):
        assert_close(ours, theirs)

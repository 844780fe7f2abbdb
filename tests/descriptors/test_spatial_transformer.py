import re

import numpy as np
import pytest

import cydnn
from cydnn import SpatialTransformerDescriptor, TensorDescriptor, capi
from cydnn._calls.families import spatial_transformer as limits
from cydnn.reference import spatial_transformer as reference
from support import FLOATS, assert_close, random_for
from support.layers import FORMATS, Output, assert_copies_are_equal, blank

SHAPE = 2, 3, 5, 6


@pytest.fixture(params=["whole", "in parts"])
def parts(request, monkeypatch):
    """Both ways of the class, of which the second is for over 65,535 images."""
    if request.param == "in parts":
        monkeypatch.setattr(limits, "MAX_IMAGES", 1)


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_both_passes_of_the_grid_generator_are_right(parts, handle, rng, dtype):
    layer = SpatialTransformerDescriptor(SHAPE, dtype)
    theta_desc, grid_desc = (TensorDescriptor(s, dtype) for s in (layer.theta_shape, layer.grid_shape))
    (theta, theta_values), grid = random_for(theta_desc, rng), Output(grid_desc, rng)
    layer.grid_forward(handle, theta, grid.array)
    grid.assert_is(reference.grid_forward(theta_values, 5, 6))
    (dgrid, dgrid_values), dtheta = random_for(grid_desc, rng), Output(theta_desc, rng)
    layer.grid_backward(handle, dgrid, dtheta.array)
    dtheta.assert_is(reference.grid_backward(dgrid_values))


@pytest.mark.parametrize("blends", [(1, 0, 1, 0), (0.5, 2, 3, 0.25)])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_both_passes_of_the_sampler_are_right(parts, handle, rng, dtype, format, blends):
    layer, grid_desc = SpatialTransformerDescriptor(SHAPE, dtype), TensorDescriptor((2, 5, 6, 2), dtype)
    x_desc, y_desc = (TensorDescriptor(shape, dtype, format) for shape in [(2, 3, 4, 7), SHAPE])
    (x, grid, dy), values = zip(*(random_for(d, rng) for d in (x_desc, grid_desc, y_desc)), strict=True)
    options = dict(zip(["alpha", "beta", "grid_alpha", "grid_beta"], blends, strict=True))

    y, dx = Output(y_desc, rng, *blends[:2]), Output(x_desc, rng, *blends[:2])
    layer.forward(handle, x_desc, x, grid, y_desc, y.array, alpha=blends[0], beta=blends[1])
    y.assert_is(reference.forward(*values[:2]))
    dgrid = Output(grid_desc, rng, *blends[2:])
    layer.backward(handle, x_desc, x, grid, y_desc, dy, x_desc, dx.array, dgrid.array, **options)
    for out, gradient in zip((dx, dgrid), reference.backward(values[2], *values[:2]), strict=True):
        out.assert_is(gradient)


def test_65536_images_are_mirrored_and_their_gradients_too(handle, rng):
    layer = SpatialTransformerDescriptor((65536, 1, 2, 3), "float64")
    desc, grid = layer.output_descriptor(), cydnn.empty(layer.grid_shape, layer.dtype)
    (x, values), y, dx, dgrid = random_for(desc, rng), desc.empty(), desc.empty(), grid.copy()
    theta = cydnn.to_device(np.tile([[-1.0, 0, 0], [0, 1, 0]], (65536, 1, 1)))
    layer.grid_forward(handle, theta, grid)
    layer.forward(handle, desc, x, grid, desc, y)
    layer.backward(handle, desc, x, grid, desc, y, desc, dx, dgrid)
    layer.grid_backward(handle, dgrid, theta)
    assert_close(y, values[..., ::-1])
    assert_close(dx, values)
    assert_close(theta, reference.grid_backward(dgrid.to_host()))
    with pytest.raises(cydnn.ArgumentError, match="y: is the same memory as x"):
        layer.forward(handle, desc, x, grid, desc, x)
    with pytest.raises(cydnn.Error, match="at most 65535 images.*method"):
        capi.cudnnSpatialTfGridGeneratorForward(handle, layer, theta, grid)


def test_a_theta_that_negates_u_mirrors_the_image(handle, rng):
    layer = SpatialTransformerDescriptor(SHAPE, "float64")
    descriptor, grid = layer.output_descriptor(), cydnn.empty(layer.grid_shape, layer.dtype)
    (x, values), y = random_for(descriptor, rng), descriptor.empty()
    layer.grid_forward(handle, cydnn.to_device(np.array([[[-1.0, 0, 0], [0, 1, 0]]] * 2)), grid)
    layer.forward(handle, descriptor, x, grid, descriptor, y)
    assert_close(y, values[..., ::-1])


@pytest.mark.parametrize(
    ("y_shape", "grid", "words"),
    [
        ((2, 3, 9, 9), (120, "float32"), "the N, H and W of the transformer's (2, 3, 5, 6)"),
        ((2, 4, 5, 6), (120, "float32"), "the N and C of the input"),
        (SHAPE, (119, "float32"), "grid: the array has 476 bytes"),
        (SHAPE, (120, "float64"), "grid: the array is float64"),
    ],
)
def test_the_sampler_refuses_what_would_overrun_or_misread(handle, y_shape, grid, words):
    x, y = blank(TensorDescriptor(SHAPE)), blank(TensorDescriptor(y_shape))
    with pytest.raises(cydnn.Error, match=re.escape(words)):
        SpatialTransformerDescriptor(SHAPE).forward(handle, *x, cydnn.zeros(*grid), *y)


def test_the_samplers_gradient_takes_at_most_1024_channels(handle):
    layer = SpatialTransformerDescriptor((1, 1025, 2, 2))
    descriptor, (grid, dgrid) = layer.output_descriptor(), (cydnn.zeros(8, "float32") for _ in range(2))
    layer.forward(handle, *blank(descriptor), grid, *blank(descriptor))
    with pytest.raises(cydnn.NotSupportedError, match="at most 1024 channels"):
        layer.backward(handle, *blank(descriptor), grid, *blank(descriptor, descriptor), dgrid)


def test_the_settings_are_remembered_since_c_has_no_getter():
    descriptor = capi.cudnnCreateSpatialTransformerDescriptor()
    assert not descriptor.is_set
    capi.cudnnSetSpatialTransformerNdDescriptor(
        descriptor, capi.CUDNN_SAMPLER_BILINEAR, capi.CUDNN_DATA_HALF, 4, [*SHAPE, 9]
    )
    assert (descriptor.shape, descriptor.dtype) == (SHAPE, np.float16)
    assert_copies_are_equal(descriptor)
    capi.cudnnDestroySpatialTransformerDescriptor(descriptor)
    assert descriptor.closed


def test_one_that_c_made_must_be_set_again(handle):
    owner = SpatialTransformerDescriptor(SHAPE)
    borrowed = SpatialTransformerDescriptor.from_handle(owner.ptr)
    theta, grid = cydnn.zeros(12, "float32"), cydnn.empty(120, "float32").fill(1)
    with pytest.raises(cydnn.ArgumentError, match="set it again"):
        borrowed.grid_forward(handle, theta, grid)
    borrowed.set(SHAPE).grid_forward(handle, theta, grid)
    assert not grid.to_host().any()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (((2,) * 100,), "is (N, C, H, W)"),
        (((2, 3, 0, 6),), "a size below 1"),
        (((1, 1, 1 << 15, 1 << 15),), "spans 2147483648 elements"),
        ((SHAPE, "bfloat16"), "and not bfloat16"),
    ],
)
def test_wrong_settings_are_named(settings, words):
    with pytest.raises(cydnn.Error, match=re.escape(words)):
        SpatialTransformerDescriptor(*settings)

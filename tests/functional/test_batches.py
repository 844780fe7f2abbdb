"""Layers on more elements than a descriptor holds. The limit is lowered, or the run is dry."""

import pytest

import cydnn
from cydnn import functional as F
from cydnn.devices import dry_run
from cydnn.functional import _batches, _convolution
from support.functional import KINDS, agree, gradients, random, torch

T = torch.nn.functional
SHAPE = 43, 3, 5, 3  # no other test has it, since recipes outlive the lowered limit


@pytest.fixture
def low_limit(monkeypatch):
    monkeypatch.setattr(_batches, "MAX_ELEMENTS", 800)


@pytest.mark.parametrize(("dtype", "format"), KINDS[:4])
def test_average_pooling_in_parts_is_pytorchs(low_limit, device, rng, dtype, format):
    x, tx = random(rng, SHAPE, dtype, format)
    agree(y := F.avg_pool(x, 3, 2, 1), expected := T.avg_pool2d(tx, 3, 2, 1))
    dy, dx = gradients(rng, expected, y, tx)
    agree(F.avg_pool_backward(dy, x, 3, 2, 1), dx)


@pytest.mark.parametrize("dim", [1, -1])
@pytest.mark.parametrize(("dtype", "format"), KINDS[:4])
def test_softmax_in_parts_is_pytorchs(low_limit, device, rng, dtype, format, dim):
    x, tx = random(rng, SHAPE, dtype, format)
    agree(y := F.log_softmax(x, dim), expected := tx.log_softmax(dim))
    dy, dx = gradients(rng, expected, y, tx)
    agree(F.log_softmax_backward(dy, y, dim), dx)
    agree(F.softmax(x, dim, out=x), tx.softmax(dim))


def test_our_kernel_adds_a_transposes_bias_past_the_limit(monkeypatch, device, rng):
    monkeypatch.setattr(_convolution, "MAX_ELEMENTS", 800)
    (x, tx), (w, tw), (b, tb) = (random(rng, shape) for shape in (SHAPE, (3, 2, 2, 2), (2,)))
    agree(F.conv_transpose(x, w, b), T.conv_transpose2d(tx, tw, tb))


def test_a_part_that_is_still_too_large_is_refused(low_limit, cpu_handle):
    with pytest.raises(cydnn.NotSupportedError, match="^softmax: .*this batch has 1935"):
        F.softmax(cydnn.zeros(SHAPE), 0)


@pytest.mark.parametrize(
    "layer",
    [
        F.relu,
        lambda x: F.tanh_backward(x, x),
        lambda x: F.max_pool(x, 3, 1, 1),
        lambda x: F.max_pool_backward(x, x, 3, 1, 1),
        lambda x: F.avg_pool(x, 3, 1, 1),
        lambda x: F.avg_pool_backward(x, x, 3, 1, 1),
        lambda x: F.softmax(x, 1),
        lambda x: F.softmax_backward(x, x, -1),
        lambda x: F.local_response_norm(x, 3),
        lambda x: F.local_response_norm_backward(x, x, 3),
        lambda x: F.conv_transpose(x, cydnn.empty((128, 128, 1, 1), x.dtype), F.conv_backward_bias(x)),
    ],
)
def test_no_layer_refuses_2_to_the_31_elements(cpu_handle, layer):
    with dry_run():
        x = cydnn.empty((64, 128, 513, 513), "float16")
        assert layer(x).shape == x.shape

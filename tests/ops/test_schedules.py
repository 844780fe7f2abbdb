"""The generic kernels under each way of dealing out the elements, on the GPU and in the emulator."""

import shutil

import numpy as np
import pytest

import cydnn
from cydnn import ops
from cydnn._kernels import packing
from support import assert_close
from support.ops import arranged


@pytest.fixture(autouse=True)
def _kernels(device, request):
    if device == "cpu":
        if not shutil.which("g++"):
            pytest.skip("needs g++")
        request.getfixturevalue("emulated")


def values(rng, shape, dtype="float32"):
    return rng.uniform(-1, 1, shape).astype(cydnn.empty(0, dtype).dtype)


@pytest.mark.parametrize(
    ("shape", "other", "how", "dtype"),
    [
        ((4, 8, 6, 4), (8, 1, 1), "NCHW", "float16"),
        ((4, 8, 6, 4), (8, 1, 1), "NHWC", "bfloat16"),
        ((4, 8, 6, 4), (4, 8, 6, 4), "NHWC", "float32"),
        ((3, 5, 7), (5, 1), "gaps", "float32"),
        ((3, 5, 8), (8,), "reversed", "float64"),
        ((64, 8), (64, 8), "misaligned", "float16"),
        ((1_200_001,), (), "NCHW", "float32"),
    ],
)
def test_a_map_takes_any_strides(rng, shape, other, how, dtype):
    a, b = values(rng, shape, dtype), values(rng, other, dtype)
    assert_close(
        ops.add(arranged(a, how), cydnn.to_device(b), 2), a.astype(float) + 2 * b.astype(float)
    )


@pytest.mark.parametrize(
    ("shape", "axis", "how", "dtype"),
    [
        ((37, 56), 1, "NCHW", "float32"),  # a few lanes for each row
        ((5, 3136), 1, "NCHW", "float32"),  # a block for each row, held in registers
        ((300_007,), None, "NCHW", "float64"),  # split
        ((40, 16, 20, 24), (0, 2, 3), "NCHW", "float16"),  # split, over two axes
        ((40, 16, 20, 24), (0, 2, 3), "NHWC", "float16"),  # split, across rows
        ((3, 100, 6, 6), 1, "NCHW", "float32"),  # across rows, held
        ((3, 4100), 0, "NCHW", "float32"),  # a thread for each row
        ((7, 9, 11), (0, 2), "gaps", "float32"),
        ((64, 8), 0, "misaligned", "float32"),
    ],
)
def test_rounds_of_reductions_run_under_every_schedule(rng, shape, axis, how, dtype):
    @ops.Formula
    def standardised(x):
        mean, top = ops.mean(x), ops.max(x)
        spread = ops.mean((x - mean) ** 2)
        return (x - mean) * ops.rsqrt(spread + 1), top, spread, ops.argmax(x)

    host = values(rng, shape, dtype)
    x, wide = arranged(host, how), host.astype(float)
    y, top, spread, place = standardised(x, axis=axis)
    kept = {"axis": axis, "keepdims": True}
    tolerance = None if dtype != "float32" else 1e-5
    assert_close(y, (wide - wide.mean(**kept)) / np.sqrt(wide.var(**kept) + 1), tolerance)
    assert_close(spread, wide.var(axis), tolerance)
    assert_close(ops.sum(x, axis), wide.sum(axis), tolerance and 1e-4)
    np.testing.assert_array_equal(top.to_host(), host.max(axis))
    axes = range(host.ndim) if axis is None else np.atleast_1d(axis)
    rows = np.moveaxis(host, axes, range(-len(axes), 0)).reshape(*top.shape, -1)
    np.testing.assert_array_equal(place.to_host(), rows.argmax(-1))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 72, 10, 12), "float16"), ((3, 65, 67, 1), "float32"), ((2, 16, 4, 4), "uint8")],
)
def test_a_change_of_format_goes_through_tiles(rng, shape, dtype):
    host = rng.integers(0, 200, shape).astype(dtype)
    there = ops.copy(cydnn.to_device(host), format="NHWC")
    back = ops.copy(there, format="NCHW")
    assert (there.format, back.layout.is_packed("NCHW")) == ("NHWC", True)
    np.testing.assert_array_equal(there.to_host(), host)
    np.testing.assert_array_equal(back.to_host(), host)


def test_offsets_of_64_bits_give_the_same(rng, monkeypatch):
    monkeypatch.setattr(packing, "needs_wide_index", lambda *extents: True)
    host = values(rng, (13, 11, 9, 10))
    x = cydnn.to_device(host)
    weighted = ops.Formula(lambda x, w: ops.sum(x * w))(x, x[0, :, :1, :1], axis=(0, 2))
    assert_close(weighted, (host * host[0, :, :1, :1]).sum((0, 2)), 1e-5)
    np.testing.assert_array_equal(ops.copy(x, format="NHWC").to_host(), host)


@pytest.mark.parametrize("shape", [(5, 33), (3, 2500)])
@pytest.mark.parametrize("descending", [False, True])
def test_sorting_is_stable_within_a_tile_and_across_tiles(rng, torch, shape, descending):
    host = rng.integers(0, 50, shape).astype("float32")
    host[:, ::17] = np.nan
    expected = torch.sort(torch.tensor(host), descending=descending, stable=True)
    for got, theirs in zip(
        ops.sort(cydnn.to_device(host), descending=descending), expected, strict=True
    ):
        np.testing.assert_array_equal(got.to_host(), theirs)


@pytest.mark.parametrize(
    ("channels", "how", "dtype", "size"),
    [(24, "NHWC", "float16", 5), (21, "NCHW", "float32", 4), (11, "NHWC", "float64", 11)],
)
def test_lrn_reaches_across_its_runs_of_channels(rng, torch, channels, how, dtype, size):
    host, dy = (values(rng, (2, channels, 3, 5), dtype) for _ in range(2))
    x, settings = torch.tensor(host.astype(float), requires_grad=True), (size, 2.0, 0.6, 1.5)
    y = torch.nn.functional.local_response_norm(x, *settings)
    y.backward(torch.tensor(dy.astype(float)))
    assert_close(ops.local_response_norm(arranged(host, how), *settings), y.detach())
    assert_close(
        ops.local_response_norm_backward(arranged(dy, how), arranged(host, how), *settings), x.grad
    )


@pytest.mark.parametrize(
    ("shape", "how", "dtype", "settings"),
    [
        ((2, 16, 9, 10), "NHWC", "float16", (3, 2, 1, 1, False)),
        ((2, 8, 9, 10), "NCHW", "float32", (3, 2, 1, 1, True)),
        ((2, 4, 8, 12), "NCHW", "float16", (2, 2, 0, 1, False)),
        ((2, 4, 8, 12), "misaligned", "float32", (3, 2, 1, 1, False)),
        ((2, 3, 22), "NCHW", "float64", (5, 4, 2, 1, True)),
        ((1, 4, 12, 16), "NCHW", "float32", (4, 4, 1, (1, 2), False)),
        ((1, 2, 17, 19), "NHWC", "float32", ((5, 2), (4, 3), (2, 1), 1, True)),
        ((2, 3, 6, 7, 8), "NCHW", "float64", ((2, 3, 3), (1, 2, 1), (1, 1, 0), (2, 1, 2), False)),
    ],
)
def test_max_pooling_chooses_as_pytorch_does(rng, torch, shape, how, dtype, settings):
    host = rng.integers(-3, 3, shape).astype(dtype)
    host.flat[::41], host.flat[5::7] = np.nan, -np.inf
    x = torch.tensor(host.astype(float), requires_grad=True)
    function = getattr(torch.nn.functional, f"max_pool{len(shape) - 2}d")
    y, chosen = function(x, *settings, return_indices=True)
    y.backward(torch.tensor((dy := values(rng, y.shape, dtype)).astype(float)))
    ours, indices = ops.max_pool_with_indices(arranged(host, how), *settings)
    np.testing.assert_array_equal(ours.to_host(), y.detach())
    np.testing.assert_array_equal(indices.to_host(), chosen)
    for given in indices, None:
        assert_close(
            ops.max_pool_backward(arranged(dy, how), arranged(host, how), *settings, indices=given),
            x.grad,
        )

"""`blas.matmul` with narrow types, scales, a bias and an activation."""

import numpy as np
import pytest

import cydnn
from cydnn import blas
from cydnn.tuning.kept import kept_plans
from support import assert_close, relative_error
from support.products import ACTIVATIONS, E4M3, E5M2, VIEWS, random

MIXES = [
    (E4M3, E4M3, "bfloat16"),
    (E4M3, E5M2, "float16"),
    (E5M2, E4M3, "float32"),
    ("int8", "int8", "float32"),
    ("int8", "int8", "bfloat16"),
    ("float16", "float16", "float16"),
    ("bfloat16", "bfloat16", "float32"),
    ("float32", "float32", "float32"),
    ("float64", "float64", "float64"),
]


def scales(rng, shape, size=1.0):
    values = (size * rng.uniform(0.5, 1.5, shape)).astype(np.float32)
    return cydnn.to_device(values), values.astype(np.float64)


def last_plan(handle):
    return kept_plans(handle)[-1]


@pytest.mark.parametrize(("m", "n", "k"), [(24, 32, 48), (5, 7, 19)])
@pytest.mark.parametrize("types", MIXES, ids=" ".join)
def test_scales_bias_and_activation_follow_the_product(handle, rng, types, m, n, k):
    a, x = random(rng, (m, k), dtype=types[0])
    b, w = random(rng, (k, n), "transposed", types[1])
    bias, offsets = random(rng, (n,), dtype=types[2])
    size = 1 / np.std(x @ w)
    shapes = [(None, None), ((), ()), ((m, 1), (n,)), ((m, 1), (1,)), (None, (1, n))]
    for (rows, columns), activation in zip(
        shapes, ["relu", "gelu_tanh", None, "gelu", "silu"], strict=True
    ):
        scale_a, s = (None, 1) if rows is None else scales(rng, rows)
        scale_b, t = (None, 1) if columns is None else scales(rng, columns)
        out, old = random(rng, (m, n), dtype=types[2])
        more = {"scale_a": scale_a, "scale_b": scale_b, "bias": bias, "activation": activation}
        assert blas.matmul(a, b, alpha=size, beta=0.5, out=out, handle=handle, **more) is out
        assert_close(out, ACTIVATIONS[activation](size * s * t * (x @ w) + 0.5 * old + offsets))


@pytest.mark.parametrize(
    "shapes",
    [
        ((8, 16), (16, 32)),
        ((2, 3, 5), (5, 7)),
        ((3, 16), (2, 16, 16)),
        ((2, 1, 4, 3), (3, 3, 5)),
        ((9,), (9,)),
    ],
    ids=str,
)
def test_int8_is_exact_for_all_strides_and_writes_only_its_result(handle, rng, shapes):
    views = list(VIEWS)
    for first, second, third in zip(views, views[1:] + views[:1], views[3:] + views[:3], strict=True):
        (a, x), (b, w) = random(rng, shapes[0], first, "int8"), random(rng, shapes[1], second, "int8")
        expected = x @ w
        size, take = VIEWS[third]
        whole = cydnn.empty(size(expected.shape), "int32").fill(1 << 26)
        blas.matmul(a, b, beta=1, out=take(whole), handle=handle)
        after = np.full(whole.shape, 1 << 26)
        take(after)[...] += expected.astype(int)
        assert np.array_equal(whole.to_host(), after)


def test_fp8_reads_nothing_beside_its_arrays(handle, rng):
    for m, n, k in (3, 16, 17), (4, 18, 16), (1, 1, 1):
        (_, x), (_, w) = random(rng, (m, k), dtype=E4M3), random(rng, (n, k), dtype=E4M3)
        a, b = (cydnn.empty((40, 48), E4M3).fill(np.nan)[: len(v), :k] for v in (x, w))
        a.copy_from(x.astype(a.dtype))
        b.copy_from(w.astype(b.dtype))
        assert_close(blas.matmul(a, b.transpose(), dtype="float32", handle=handle), x @ w.T)


@pytest.mark.parametrize(
    ("b_shape", "rows", "columns"),
    [
        ((32, 16), (2, 3, 4, 1), (16,)),
        ((32, 16), (4, 1), (3, 1, 16)),
        ((2, 3, 32, 16), (3, 1, 1), (1, 1, 1, 1)),
        ((2, 3, 32, 16), (), (1,)),
    ],
)
def test_scales_broadcast_over_a_batch(handle, rng, b_shape, rows, columns):
    (a, x), (b, w) = random(rng, (2, 3, 4, 32), dtype=E4M3), random(rng, b_shape, "transposed", E4M3)
    (scale_a, s), (scale_b, t) = scales(rng, rows), scales(rng, columns)
    bias, offsets = random(rng, (16,), "stepped", "float16")
    out = blas.matmul(a, b, scale_a=scale_a, scale_b=scale_b, bias=bias, handle=handle)
    assert out.dtype == np.float16
    assert_close(out, s * t * (x @ w) + offsets)


def test_a_linear_layer_in_fp8_is_one_call_and_the_problem_that_a_user_would_search(handle, rng):
    (a, x), (b, w) = random(rng, (2, 8, 64), dtype=E4M3), random(rng, (64, 32), "transposed", E4M3)
    every, values = scales(rng, 4)
    out = blas.matmul(
        a, b, scale_a=every[0], scale_b=every[1], handle=handle
    )  # the second is unaligned
    assert_close(out, values[0] * values[1] * (x @ w))
    problem, candidate = last_plan(handle)
    assert problem == cydnn.GemmProblem.of(
        16, 32, 64, E4M3, transpose="NT", scale_a="tensor", scale_b="tensor"
    )
    assert (type(candidate.choice), candidate.notes) == (cydnn.CublasLt, ())


@pytest.mark.parametrize(
    ("dtype", "more", "expected"),
    [
        (E4M3, {}, "bfloat16"),
        ("int8", {}, "int32"),
        ("int8", {"scale_a": 1.0}, "float32"),
        ("float16", {"dtype": "float32"}, "float32"),
        ("float16", {"scale_b": 1}, "float16"),
    ],
)
def test_the_type_of_a_new_result(handle, rng, dtype, more, expected):
    (a, x), (b, w) = random(rng, (16, 16), dtype=dtype), random(rng, (16, 16), dtype=dtype)
    out = blas.matmul(a, b, handle=handle, **more)
    assert out.dtype.name == expected
    assert relative_error(out, x @ w) < 1e-2


def test_the_result_may_be_a_factor_and_the_sizes_may_be_zero(handle, rng):
    (a, x), (bias, offsets) = random(rng, (8, 8)), random(rng, (8,))
    blas.matmul(a, a, beta=2, bias=bias, out=a, handle=handle)
    assert_close(a, x @ x + 2 * x + offsets)
    none = cydnn.empty((8, 0), "float64")
    out = blas.matmul(none, none.transpose(), bias=bias, activation="relu", handle=handle)
    assert_close(out, np.tile(np.maximum(offsets, 0), (8, 1)))
    assert blas.matmul(none.transpose(), a, bias=bias, handle=handle).shape == (0, 8)


def test_our_kernels_pad_and_finish_as_their_references_do(cpu_handle, emulated, rng):
    (a, x), (b, w) = random(rng, (9, 21), dtype="int8"), random(rng, (21, 10), dtype="int8")
    (scale, s), (bias, offsets) = scales(rng, (9, 1), 1e-4), random(rng, (10,), dtype="float16")
    out = blas.matmul(a, b, scale_a=scale, bias=bias, activation="gelu_tanh", handle=cpu_handle)
    assert_close(out, ACTIVATIONS["gelu_tanh"](s * (x @ w) + offsets))


@pytest.mark.gpu
def test_a_captured_product_reads_its_scale_at_each_replay(gpu_handle, rng):
    (a, x), (b, w) = random(rng, (20, 30), dtype=E4M3), random(rng, (30, 32), dtype=E4M3)
    scale, out = cydnn.empty((), "float32"), cydnn.empty((20, 32), "float32")
    with gpu_handle.capture() as graph:
        blas.matmul(a, b, scale_a=scale, out=out, handle=gpu_handle)
    for value in 2, 5:
        scale.fill(value)
        graph.launch()
        assert_close(out, value * (x @ w))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [E4M3, "bfloat16", "float16"])
def test_a_long_sum_is_not_added_up_in_a_half_type(gpu_handle, rng, dtype):
    values = rng.uniform(0.5, 1, (16, 1 << 15))
    a = cydnn.to_device(values, dtype)
    x, bias = a.to_host().astype(np.float64), cydnn.zeros(16, "float32")
    assert_close(
        blas.matmul(a, a.transpose(), bias=bias, dtype="float32", handle=gpu_handle), x @ x.T, 2e-3
    )


@pytest.mark.gpu
def test_fp8_is_pytorchs_scaled_product(gpu_handle, torch):
    a, w = (torch.randn(size, 256, device="cuda").to(torch.float8_e4m3fn) for size in (50, 64))
    bias = torch.randn(64, device="cuda", dtype=torch.bfloat16)
    for shapes in ((), ()), ((50, 1), (1, 64)):
        s, t = (torch.rand(shape, device="cuda") for shape in shapes)
        ours = torch.from_dlpack(blas.matmul(a, w.T, scale_a=s, scale_b=t, bias=bias))
        theirs = torch._scaled_mm(a, w.T, s, t, bias, out_dtype=torch.bfloat16)
        assert relative_error(ours.double().cpu(), theirs.double().cpu()) < 1e-2


@pytest.mark.parametrize(
    ("types", "more", "words"),
    [
        ((E5M2, E5M2), {}, "one factor must be float8_e4m3fn"),
        ((E4M3, "int8"), {}, "a is float8_e4m3fn and b is int8"),
        (("int16", "int16"), {"dtype": "int32"}, "a is int16; convert it"),
        ((E4M3, E4M3), {"dtype": E4M3}, "may be bfloat16 or float16 or float32"),
        (("int8", "int8"), {"alpha": 2}, "int32 takes an alpha of 1"),
        (("int8", "int8"), {"dtype": "int32", "activation": "relu"}, "int32 has no scale"),
        (("float16", "float16"), {"fast_accumulation": True}, "only for fp8"),
        (("float32", "float32"), {"activation": "tanh"}, "activation must be 'relu'"),
        (("float32", "float32"), {"activation": ["relu"]}, "activation must be None or a name"),
        (
            ("float32", "float32"),
            {"scale_a": ((4,), "float32")},
            r"scale_a has the shape \(4,\).*\(4, 1\)",
        ),
        (("float32", "float32"), {"scale_b": ((), "float64")}, "scale_b is float64"),
        (("float32", "float32"), {"scale_b": "2"}, "scale_b"),
        (("float16", "float16"), {"bias": ((6,), "float32")}, "bias is float32; convert it to float16"),
        (("float32", "float32"), {"bias": ((4, 6), "float32")}, "bias has the shape"),
        ((E4M3, E4M3), {"dtype": "float16", "out": ((4, 6), "float32")}, "dtype is float16, and out"),
        ((E4M3, E4M3), {"beta": 1}, "there is no out"),
    ],
)
def test_a_mistake_is_named(cpu_handle, types, more, words):
    a, b = cydnn.zeros((4, 5), types[0]), cydnn.zeros((5, 6), types[1])
    more = {key: cydnn.zeros(*value) if type(value) is tuple else value for key, value in more.items()}
    with pytest.raises(cydnn.Error, match=f"^matmul: (?!matmul).*{words}"):
        blas.matmul(a, b, **more)

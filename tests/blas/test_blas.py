import re

import numpy as np
import pytest

import cydnn
from cydnn import blas, capi
from cydnn._calls.companion import Work
from cydnn.runtime import copies
from support import FLOATS, assert_close, relative_error, stall
from support.products import VIEWS, random

SHAPES = [
    ((4, 3), (3, 5)),
    ((3,), (3,)),
    ((3,), (2, 3, 5)),
    ((2, 4, 3), (3,)),
    ((4, 1), (1, 5)),
    ((1, 3), (3, 1)),
    ((2, 4, 3), (2, 3, 5)),
    ((2, 6, 4, 3), (3, 5)),
    ((4, 3), (2, 6, 3, 5)),
    ((2, 1, 4, 3), (6, 3, 5)),
]


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_matmul_is_numpys_for_all_strides(device, rng, shapes):
    for first in VIEWS:
        for second in VIEWS:
            (a, x), (b, y) = random(rng, shapes[0], first), random(rng, shapes[1], second)
            assert_close(blas.matmul(a, b), x @ y)
            out, old = random(rng, (x @ y).shape, second if first == "packed" else first)
            assert blas.matmul(a, b, alpha=2, beta=-0.5, out=out) is out
            assert_close(out, 2 * x @ y - 0.5 * old)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("view", ["packed", "part", "stepped"])
def test_matmul_keeps_the_type_and_does_not_read_out_for_beta_0(device, rng, dtype, view):
    (a, x), (b, y) = random(rng, (2, 33, 70), view, dtype), random(rng, (2, 70, 9), view, dtype)
    out = cydnn.empty((2, 33, 9), dtype).fill(np.nan)
    assert_close(blas.matmul(a, b, alpha=0.5, out=out), 0.5 * x @ y)
    assert blas.matmul(a[0], b[0]).dtype == dtype


def test_transposed_sliced_and_broadcast_matrices_are_not_copied(device, rng, monkeypatch):
    (a, x), (b, y) = random(rng, (2, 4, 3), "transposed"), random(rng, (3, 5), "part")
    out, _ = random(rng, (2, 4, 5), "transposed")
    with monkeypatch.context() as patch:
        patch.setattr(copies, "copy", None)
        blas.matmul(a, b, out=out)
        square = blas.gram(b)
    assert_close(out, x @ y)
    assert_close(square, y.T @ y)


def test_an_empty_product_is_empty_and_an_empty_sum_is_zero(device):
    assert blas.matmul(cydnn.empty((0, 2, 3)), cydnn.zeros((3, 4))).shape == (0, 2, 4)
    a, b, out = cydnn.empty((2, 0)), cydnn.empty((0, 3)), cydnn.empty((2, 3)).fill(4)
    assert np.all(blas.matmul(a, b, beta=0.5, out=out).to_host() == 2)
    assert np.all(blas.matmul(a, b, out=out.fill(np.nan)).to_host() == 0)
    assert blas.add(a, a).shape == (2, 0)
    assert blas.dot(a, a, out=cydnn.empty(()).fill(1)).to_host() == 0


def test_out_may_be_an_input(device, rng):
    a, x = random(rng, (40, 40))
    assert_close(blas.matmul(a, a, beta=1, out=a), x @ x + x)
    a, x = random(rng, (40, 40))
    assert_close(blas.add(a, a.transpose(), out=a), x + x.T)
    a, x = random(rng, (40,))
    assert_close(blas.scale(a[:-1], 2, out=a[1:]), 2 * x[:-1])
    a, x = random(rng, (4, 5), "part")
    assert_close(blas.scale(a, 3, out=a), 3 * x)


@pytest.mark.parametrize(
    "shapes", [((), ()), ((7,), (7,)), ((4, 6), (6,)), ((4, 1), (2, 4, 6))], ids=str
)
def test_add_and_scale_broadcast_and_take_all_strides(device, rng, shapes):
    for first in VIEWS:
        for second in VIEWS:
            (a, x), (b, y) = random(rng, shapes[0], first), random(rng, shapes[1], second)
            assert_close(blas.add(a, b, beta=-2), x - 2 * y)
            out, _ = random(rng, (x + y).shape, first)
            assert_close(blas.add(a, b, alpha=3, out=out), 3 * x + y)
            assert_close(blas.scale(a, 0.5, out=random(rng, x.shape, second)[0].fill(np.nan)), x / 2)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(), (9,), (4, 6)], ids=str)
def test_reductions_run_over_all_axes(device, rng, shape, dtype):
    for first in VIEWS:
        a, x = random(rng, shape, first, dtype)
        assert_close(blas.asum(a), np.abs(x).sum())
        assert_close(blas.norm(a), np.sqrt((x * x).sum()))
        for b, y in (random(rng, shape, view, dtype) for view in VIEWS):
            assert_close(blas.dot(a, b), (x * y).sum())


def test_outer_and_gram_are_products(handle, rng):
    (u, x), (v, y), (a, z) = random(rng, (4,), "stepped"), random(rng, (5,)), random(rng, (4, 5))
    assert_close(blas.gram(a, rows=True, handle=handle), z @ z.T)
    assert_close(blas.outer(u, v, alpha=2, beta=1, out=a, handle=handle), z + 2 * np.outer(x, y))


def zeros(*shape, dtype="float32"):
    return cydnn.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda a: blas.matmul(a, zeros(3, 2)), "matmul: a (2, 2) has rows of 2, and b (3, 2) columns"),
        (lambda a: blas.matmul(zeros(3, 2, 2), zeros(4, 2, 2)), "(3,) and (4,) do not broadcast"),
        (lambda a: blas.matmul(a, zeros()), "each needs an axis"),
        (lambda a: blas.matmul(a, zeros(2, dtype="float16")), "a is float32 and b is float16"),
        (lambda a: blas.matmul(*[zeros(2, dtype="int32")] * 2), "a is int32; convert it"),
        (lambda a: blas.matmul(a, a, out=zeros(2)), "out has the shape (2,), and the result (2, 2)"),
        (lambda a: blas.matmul(a, a, beta=1), "matmul: beta is 1, and there is no out"),
        (lambda a: blas.matmul(a, a, alpha="2"), "matmul: alpha: expected a number, not str"),
        (lambda a: blas.matmul(a, None), "matmul: b: expected an array on the device, not None"),
        (lambda a: blas.matmul(a, np.zeros(2)), "matmul: b: a NumPy array is in host memory"),
        (lambda a: blas.matmul(a, a, handle=3), "matmul: handle: expected a Handle, not int"),
        (lambda a: blas.add(a, zeros(3)), "add: the shapes (2, 2) and (3,) do not broadcast"),
        (lambda a: blas.scale(zeros(2, dtype="float16"), 2), "scale: x is float16; convert it"),
        (lambda a: blas.scale(a, None), "scale: alpha must be a number, not NoneType"),
        (lambda a: blas.dot(a, zeros(4)), "dot: x has the shape (2, 2), and y (4,)"),
        (lambda a: blas.outer(a, a), "outer: x and y must be vectors"),
        (lambda a: blas.gram(zeros(2)), "gram: a must have at least two axes"),
    ],
)
def test_a_bad_argument_is_named(device, call, words):
    with pytest.raises(cydnn.Error, match=re.escape(words)):
        call(zeros(2, 2))


@pytest.mark.gpu
def test_float32_is_rounded_to_tf32_only_when_asked(rng):
    (a, x), (b, y) = (random(rng, (512, 512), dtype="float32") for _ in range(2))
    assert relative_error(blas.matmul(a, b), x @ y) < 1e-5
    assert 1e-5 < relative_error(blas.matmul(a, b, tf32=True), x @ y) < 3e-3


@pytest.mark.gpu
def test_calls_follow_the_handles_stream(gpu_handle):
    a = cydnn.empty((8, 8)).fill(1)
    blas.matmul(a, a, handle=gpu_handle)
    gpu_handle.stream = stream = cydnn.Stream(0)
    stall(stream)
    product = blas.matmul(a.fill(2, stream=stream), a, handle=gpu_handle)
    assert blas.asum(product, handle=gpu_handle).to_host() == 64 * 32


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [0, 1 << 20])
def test_cublas_keeps_to_the_workspaces_limit(rng, limit):
    a, x = random(rng, (64, 4096), dtype="float16")
    with cydnn.Handle(0, workspace=cydnn.Workspace(limit)) as handle:
        assert_close(blas.gram(a, rows=True, handle=handle), x @ x.T)
        assert handle.workspace.nbytes == limit


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [True, False])
def test_calls_can_be_captured(gpu_handle, rng, warm):
    a, _ = random(rng, (32, 32), dtype="float32")

    def work():
        square = blas.matmul(a, a, handle=gpu_handle)
        return blas.norm(blas.add(square, a[0], handle=gpu_handle), handle=gpu_handle)

    if warm:
        work()
    with gpu_handle.capture() as graph:
        total = work()
    x = rng.standard_normal(a.shape)
    a.copy_from(x)
    graph.launch()
    assert_close(total, np.linalg.norm(x @ x + x[0]))
    assert_close(work(), np.linalg.norm(x @ x + x[0]))


@pytest.mark.gpu
def test_pytorch_can_capture_a_product_of_its_tensors(torch):
    a, b = (torch.randn(4, 64, 64, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    out, graph = torch.empty_like(a), torch.cuda.CUDAGraph()
    blas.matmul(a, b.mT, out=out)
    with torch.cuda.graph(graph):
        blas.matmul(a, b.mT, out=out)
    a.normal_()
    graph.replay()
    torch.testing.assert_close(out, a @ b.mT, atol=0.2, rtol=0.02)


@pytest.mark.gpu
def test_cupy_arrays_with_any_strides_are_taken(cupy):
    a = cupy.arange(48.0).reshape(6, 8)
    product = cupy.from_dlpack(blas.matmul(a[::-1, ::2], a[:4]))
    assert_close(product.get(), a.get()[::-1, ::2] @ a.get()[:4])


@pytest.mark.parametrize("limit", [0, 256, 4096])
def test_reductions_work_under_any_workspace_limit(device, limit):
    x = cydnn.empty(1 << 20).fill(1)
    with cydnn.Handle(workspace=cydnn.Workspace(limit)) as handle:
        assert blas.norm(x, handle=handle).to_host() == pytest.approx(1 << 10)
        assert blas.asum(x, handle=handle).to_host() == 1 << 20
        assert blas.dot(x, x, handle=handle).to_host() == 1 << 20
        assert handle.workspace.nbytes <= limit


def test_the_parts_of_a_long_sum_are_not_added_in_float16(device):
    a, b = np.full((16, 1 << 15), 64, "float16"), np.full((1 << 15, 16), 4, "float16")
    a[:, 1 << 14 :] = -64  # any 256 terms in a row overflow float16, and all of them cancel
    a[:, -1] = -63
    assert (blas.matmul(cydnn.to_device(a), cydnn.to_device(b)).to_host() == 4).all()


def test_only_our_own_cublas_handle_forbids_reduced_precision(handle):
    for stream in None, cydnn.Stream():
        handle.stream = stream
        with Work("test", handle) as work:
            mode = capi.cublasGetMathMode(work.blas())
        assert mode == capi.CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
    assert capi.cublasGetMathMode(capi.cublasCreate()) == capi.CUBLAS_DEFAULT_MATH

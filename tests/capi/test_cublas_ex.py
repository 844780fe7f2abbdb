"""The vector routines that take their types as arguments."""

import pytest
from numpy.testing import assert_array_equal

import cydnn
from cydnn._calls.families.blas import CUDA_TYPES
from cydnn.capi import *
from support import FLOATS, TOLERANCE, assert_close

N = 37


@pytest.fixture(params=FLOATS)
def case(request, device, rng, torch):
    """A handle, the type, its execution type, and x and y with gaps, on the device and in PyTorch."""
    arrays = [cydnn.to_device(rng.standard_normal(step * N), request.param) for step in (2, 3)]
    tensors = [torch.from_numpy(array.to_host().astype(float)) for array in arrays]
    wide = CUDA_R_64F if request.param == "float64" else CUDA_R_32F
    return cublasCreate(), CUDA_TYPES[request.param], wide, *arrays, *tensors


def test_reductions_are_pytorchs(case):
    handle, kind, wide, x, y, a, b = case
    a, b, tolerance = a[::2], b[::3], TOLERANCE[x.dtype.name]
    for got, expected in (
        (cublasDotEx(handle, N, x, kind, 2, y, kind, 3, None, kind, wide), a @ b),
        (cublasDotcEx(handle, N, x, kind, 2, y, kind, -3, None, kind, wide), a @ b.flip(0)),
        (cublasNrm2Ex(handle, N, x, kind, 2, None, kind, wide), a.norm()),
        (cublasAsumEx(handle, N, x, kind, 2, None, wide, wide), a.abs().sum()),
    ):
        assert type(got) is float and got == pytest.approx(expected.item(), tolerance)
    assert cublasIamaxEx(handle, N, x, kind, 2) == a.abs().argmax() + 1
    assert cublasIaminEx(handle, N, x, kind, 2) == a.abs().argmin() + 1
    cublasSetPointerMode(handle, CUBLAS_POINTER_MODE_DEVICE)
    result = cydnn.zeros(1, x.dtype)
    cublasNrm2Ex(handle, N, x, kind, 2, result, kind, wide)
    assert_close(result, a.norm()[None])


def test_updates_are_pytorchs_and_leave_the_gaps(case):
    handle, kind, wide, x, y, a, b = case
    cublasAxpyEx(handle, N, 0.3, wide, x, kind, 2, y, kind, 3, wide)
    cublasScalEx(handle, N, -1.7, wide, x, kind, 2, wide)
    cublasRotEx(handle, N, x, kind, 2, y, kind, 3, 0.75, 0.5, kind, wide)
    u, v = -1.7 * a[::2], b[::3] + 0.3 * a[::2]
    a[::2], b[::3] = 0.75 * u + 0.5 * v, 0.75 * v - 0.5 * u
    assert_close(x, a)
    assert_close(y, b)
    assert_array_equal(x.to_host()[1::2].astype(float), a[1::2])


def test_a_swap_and_a_copy_are_exact(case):
    handle, kind, _, x, y, a, b = case
    cublasSwapEx(handle, N, x, kind, 2, y, kind, 3)
    cublasCopyEx(handle, N, x, kind, 2, y[1:], kind, 3)
    a[::2], b[::3], b[1::3] = b[::3].clone(), a[::2].clone(), b[::3].clone()
    assert_array_equal(x.to_host().astype(float), a)
    assert_array_equal(y.to_host().astype(float), b)


def test_types_that_do_not_agree_are_named(device):
    handle, half, single = cublasCreate(), cydnn.zeros(4, "float16"), cydnn.zeros(4)
    with pytest.raises(cydnn.ArgumentTypeError, match="x: the array is float16, and the call takes"):
        cublasScalEx(handle, 4, 1, CUDA_R_32F, half, CUDA_R_32F, 1, CUDA_R_32F)
    with pytest.raises(cydnn.CublasError, match="execution type, .* must be CUDA_R_32F"):
        cublasScalEx(handle, 4, 1, CUDA_R_32F, half, CUDA_R_16F, 1, CUDA_R_64F)
    with pytest.raises(cydnn.CublasError, match="sum of .x. must be CUDA_R_32F"):
        cublasAsumEx(handle, 4, half, CUDA_R_16F, 1, None, CUDA_R_16F, CUDA_R_32F)
    with pytest.raises(cydnn.CublasError, match="of one type, not CUDA_R_16F and CUDA_R_32F"):
        cublasAxpyEx(handle, 4, 1, CUDA_R_32F, half, CUDA_R_16F, 1, single, CUDA_R_32F, 1, CUDA_R_32F)

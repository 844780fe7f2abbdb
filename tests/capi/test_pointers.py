"""Typed pointers do what C programs do with a pointer, and ctypes' forms are taken."""

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cydnn
from cydnn.capi import *

pytestmark = pytest.mark.usefixtures("device")


def counting(count, dtype="float32"):
    host = np.arange(count).astype(dtype)
    pointer = cudaMalloc(host.nbytes, dtype)
    cudaMemcpy(pointer, host, host.nbytes, cudaMemcpyHostToDevice)
    return pointer


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
def test_steps_count_elements(dtype):
    p = start = counting(11, dtype)
    assert (p + 3).ptr == p.ptr + 3 * np.dtype(dtype).itemsize
    assert (3 + p) == (np.int64(3) + p) == (p + np.int32(3)) == (p + 7 - 4) == (p + 7 + -4)
    p += 9
    p -= 2
    assert p.to_host().tolist() == [7, 8, 9, 10]
    assert (p - start, start - p, start.size) == (7, -7, 11)


def test_a_loop_ends_one_past_the_end():
    p = counting(6)
    end, seen = p + 6, []
    while p != end:
        assert p < end and p <= end and end > p and end >= p and not p >= end
        seen.append(p[0].to_host())
        p += 2
    assert seen == [0, 2, 4]
    assert {end: "end"}[p] == "end"


def test_a_pointer_is_true_unless_it_is_null():
    p = counting(1)
    assert p and p + 1 and p != 0 and p != counting(1)
    assert not cudaMalloc(0, "float32") and cudaMalloc(0, "float32") + 0 == 0


def test_a_cast_keeps_the_address_and_changes_the_step():
    p = counting(6, "int32")
    assert (p.as_pointer("uint8") + 8).as_pointer("int32") == p + 2
    assert (p + 1).as_pointer("int16").to_host()[:4].tolist() == [1, 0, 2, 0]
    assert p[4:5].as_pointer() - 4 == p
    assert cudaMalloc(24).as_pointer("float64").shape == (3,)
    assert cudaMalloc(9, "float32").size == 3  # all the bytes that were asked for


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda p: p + 7, IndexError, "7 from element 0 .* has 6 elements of float32"),
        (lambda p: p + 2 - 3, IndexError, "-3 from element 2"),
        (lambda p: p + (1 << 70), IndexError, "leaves the allocation"),
        (lambda p: p + 4 / 2, TypeError, "divide with //"),
        (lambda p: p + p, TypeError, "moves by an int"),
        (lambda p: p - counting(6), ValueError, "two allocations"),
        (lambda p: p - p.as_pointer("int32"), TypeError, "one type with as_pointer"),
        (lambda p: (p + 2)[-1], IndexError, r"write \(p - 1\)\[0\]"),
        (lambda p: (p + 1).as_pointer("float64"), ValueError, "multiple of 8"),
        (lambda p: cudaMalloc(8) + 1, TypeError, r"cudaMalloc\(nbytes, 'float32'\)"),
        (lambda p: p[1:] + 1, TypeError, "as_pointer"),
        (lambda p: cudaMalloc(8, "flaot"), TypeError, "cudaMalloc: .*not an element type"),
        (lambda p: cudaFree(p + 1), ValueError, "not to its start"),
        (lambda p: cudaMemset(p + 6, 0, 1), ValueError, "has 0 bytes"),
        (lambda p: cudaMemcpy(p, np.ones(6), 24, 1), TypeError, r"astype\('float32'\)"),
        (lambda p: cudaMemcpy(p, np.ones(6), 48, 1), TypeError, r"astype\('float32'\)"),
        (lambda p: cudaMemcpy(p.as_pointer("int32"), np.arange(6), 24, 1), TypeError, "src is int64"),
        (lambda p: cudaMemcpy(np.ones(6), p, 24, 2), TypeError, "make dst an array of float32"),
        (lambda p: cublasSetVector(3, 4, np.ones(6), 2, p, 1), TypeError, "src is float64"),
        (lambda p: cudaMemcpy2D(p, 8, np.arange(6), 8, 8, 3, 1), TypeError, "src is int64"),
        (lambda p: cudaMemcpyPeer(p, 0, counting(6, "int32") + 1, 0, 8), TypeError, "src is int32"),
        (lambda p: cudaMemcpy(p, None, 4, 1), TypeError, "src: is NULL"),
        (lambda p: cudaMemset(ctypes.c_void_p(), 0, 4), ValueError, "0 is not an address"),
        (lambda p: cydnn.ops.relu(ctypes.c_void_p(p.ptr)), TypeError, "has no shape"),
    ],
)
def test_a_mistake_is_named_and_harms_nothing(mistake, error, words):
    p = counting(6)
    with pytest.raises(error, match=words) as caught:
        mistake(p)
    assert isinstance(caught.value, cydnn.Error)
    assert_array_equal(p.to_host(), range(6))


def test_freeing_ends_every_pointer_into_the_memory():
    p = counting(6)
    inner = p + 2
    cudaFree(inner - 2)
    for use in (
        lambda: inner + 1,
        inner.as_pointer,
        lambda: cudaMemset(inner, 0, 4),
        lambda: cudaFree(p),
    ):
        with pytest.raises(cydnn.StateError, match="freed"):
            use()


def test_a_pointer_fits_any_descriptor_with_room(handle):
    p = counting(30)
    gapped = cydnn.TensorDescriptor((2, 1, 1, 3), strides=(10, 3, 3, 1))
    cudnnScaleTensor(handle, gapped, p + 17, -1)
    wanted = np.arange(30.0)
    wanted[[17, 18, 19, 27, 28, 29]] *= -1
    assert_array_equal(p.to_host(), wanted)
    with pytest.raises(cydnn.ArgumentError, match="has 48 bytes.* needs 52"):
        cudnnScaleTensor(handle, gapped, p + 18, 2)
    with pytest.raises(TypeError, match="is int32.*as_pointer"):
        cudnnScaleTensor(handle, gapped, p.as_pointer("int32"), 2)


def test_cublas_multiplies_matrices_of_one_allocation():
    p, host = counting(16), np.arange(16.0)
    cublasSgemm(cublasCreate(), CUBLAS_OP_N, CUBLAS_OP_N, 2, 2, 2, 1, p + 1, 2, p + 9, 2, 0, p + 5, 2)
    host[5:9] = (host[9:13].reshape(2, 2) @ host[1:5].reshape(2, 2)).ravel()
    assert_array_equal(p.to_host(), host)


def test_a_kernel_takes_pointers():
    def reference(x, y, n):
        y[:n] = 2 * x[:n]

    source = 'extern "C" __global__ void twice(const float* x, float* y, int n) '
    source += "{ if (threadIdx.x < n) y[threadIdx.x] = 2 * x[threadIdx.x]; }"
    p = counting(7)
    cydnn.ops.Kernel(source, "twice", reference=reference)(1, 32, p + 1, p + 4, 2)
    assert p.to_host().tolist() == [0, 1, 2, 3, 2, 4, 6]


@pytest.mark.parametrize("odd_bytes", [0, 1, 4, 8])
def test_groups_take_workspaces_cut_at_any_byte(handle, odd_bytes):
    x, w, y = counting(36), counting(8), counting(37)
    group = cydnn.TensorDescriptor((3, 2, 1, 3), strides=(12, 3, 3, 1))
    filters, conv = cydnn.FilterDescriptor((2, 2, 1, 1)), cydnn.ConvolutionDescriptor(math_type="fma")
    algo = CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM
    size = cudnnGetConvolutionForwardWorkspaceSize(handle, group, filters, conv, group, algo)
    size += 16 + odd_bytes
    base = cudaMalloc(2 * size, "uint8")
    for g in range(2):
        inputs = group, x + 6 * g, filters, w + 4 * g
        cudnnConvolutionForward(
            handle, 1, *inputs, conv, algo, base + g * size, size, 0, group, y + 6 * g
        )
    wanted = np.einsum(
        "ngcw,gkc->ngkw", np.arange(36).reshape(3, 2, 2, 3), np.arange(8).reshape(2, 2, 2)
    )
    assert_allclose(y.to_host(), [*wanted.ravel(), 36])


def test_a_buffer_that_keeps_its_values_must_be_aligned(handle):
    size = cudnnDropoutGetStatesSize(handle)
    states = cudaMalloc(size + 4, "uint8") + 4
    with pytest.raises(cydnn.ArgumentError, match="states: .*multiple of 16"):
        cudnnSetDropoutDescriptor(cudnnCreateDropoutDescriptor(), handle, 0.5, states, size, 0)


def test_pointers_of_ctypes_are_addresses(handle):
    p, back = counting(4), np.zeros(4, "float32")
    void = ctypes.c_void_p(p.ptr)
    cudnnScaleTensor(handle, cydnn.TensorDescriptor((1, 1, 1, 4)), void, 2)
    cublasSscal(
        cublasCreate(), ctypes.c_int(2), 5, ctypes.cast(void, ctypes.POINTER(ctypes.c_float)), 1
    )
    cudaMemset(ctypes.c_void_p(p.ptr + 12), 0, 4)
    cudaMemcpy(back.ctypes.data_as(ctypes.c_void_p), void, 16, cudaMemcpyDeviceToHost)
    assert back.tolist() == [0, 10, 4, 0]


@pytest.mark.parametrize("null", [None, 0, ctypes.c_void_p()])
def test_no_bytes_may_be_copied_from_and_to_null(null):
    p = counting(2)
    cudaMemcpy(null, null, 0, cudaMemcpyHostToDevice)
    cudaMemcpyAsync(p, null, 0, cudaMemcpyDeviceToDevice)
    cudaMemset(null, 1, 0)
    cudaFree(null)
    assert p.to_host().tolist() == [0, 1]


def test_null_states_of_ctypes_keep_the_old_ones_alive(handle):
    dropout, size = cudnnCreateDropoutDescriptor(), cudnnDropoutGetStatesSize(handle)
    states = cudaMalloc(size)
    cudnnSetDropoutDescriptor(dropout, handle, 0.5, states, size, 0)
    cudnnSetDropoutDescriptor(dropout, handle, 0.25, ctypes.c_void_p(), 0, 0)
    assert dropout.states is states


def test_a_place_in_weights_at_a_pointer_of_ctypes_is_an_int(handle):
    rnn = cydnn.RNNDescriptor("gru", 3, 5, 1)
    size = cudnnGetRNNWeightSpaceSize(handle, rnn)
    weights = cudaMalloc(size)
    for address in 0, weights.ptr:
        found = cudnnGetRNNWeightParams(handle, rnn, 0, size, ctypes.c_void_p(address), 1, None, None)
        assert type(found.mAddr) is int and found.mAddr == address + 4 * 3 * 5


def test_a_fused_pack_takes_a_pointer_of_ctypes():
    pack = cudnnCreateFusedOpsVariantParamPack(CUDNN_FUSED_SCALE_BIAS_ACTIVATION_CONV_BNSTATS)
    x = counting(4)
    cudnnSetFusedOpsVariantParamPackAttribute(pack, CUDNN_PTR_XDATA, ctypes.c_void_p(x.ptr))
    assert cudnnGetFusedOpsVariantParamPackAttribute(pack, CUDNN_PTR_XDATA) == x.ptr


def scale_three_ways(handle, alpha):
    """Each way that a factor reaches C: as a scalar, as an element, and by cuBLAS's pointer mode."""
    descriptor, ones = cydnn.TensorDescriptor((1, 1, 1, 1)), counting(2) + 1
    yield lambda y: cudnnAddTensor(handle, alpha, descriptor, ones, 0, descriptor, y)
    yield lambda y: cudnnScaleTensor(handle, descriptor, y, alpha)
    yield lambda y: cublasSscal(cublasCreate(), 1, alpha, y, 1)


@pytest.mark.parametrize(
    ("alpha", "value"),
    [
        (ctypes.c_float(2.5), 2.5),
        (ctypes.byref(ctypes.c_double(2.5)), 2.5),
        (ctypes.pointer(ctypes.c_float(2.5)), 2.5),
        ((ctypes.c_float * 1)(2.5), 2.5),
        (np.array(2.5, "float32"), 2.5),
        (np.array([2.5]), 2.5),
        *[(number, number) for number in (65536, 10**7, 1 << 24, 1 << 32, 1 << 40, -(1 << 70))],
    ],
)
def test_alpha_may_be_held_as_c_holds_it(handle, alpha, value):
    for scale in scale_three_ways(handle, alpha):
        y = counting(2) + 1
        scale(y)
        assert y.to_host()[0] == value


@pytest.mark.parametrize("form", [int, np.uintp, ctypes.c_void_p])
def test_an_address_as_alpha_is_refused(handle, form):
    one = ctypes.c_float(1)
    for scale in scale_three_ways(handle, form(ctypes.addressof(one))):
        with pytest.raises(TypeError, match="alpha: 0x.* is an address; pass the number itself"):
            scale(counting(1))


def test_testing_a_call_for_success_warns(handle):
    with pytest.warns(RuntimeWarning, match="A call returns no status") as caught:
        assert cudnnSetStream(handle, None) != CUDNN_STATUS_SUCCESS
        assert not cublasDestroy(cublasCreate()) == CUBLAS_STATUS_SUCCESS  # noqa: SIM201
    assert [warning.filename for warning in caught] == [__file__] * 2
    assert {0: "success"}[CUDNN_STATUS_SUCCESS] == "success"
    assert CUDNN_STATUS_BAD_PARAM != CUDNN_STATUS_SUCCESS != "text"

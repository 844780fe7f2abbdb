import gc
import pickle

import numpy as np
import pytest

import cydnn
from cydnn.capi import *
from support import assert_close
from support.products import ACTIVATIONS, E4M3, random

M, N, K = 32, 16, 48
TYPES = {E4M3: CUDA_R_8F_E4M3, "float32": CUDA_R_32F, "float16": CUDA_R_16F}


class Product:
    """D = A' B, whose arguments a test may change before it calls."""

    def __init__(self, rng, dtype="float32", result="float32"):
        shapes = (K, M), (K, N), (M, N), (M, N)
        types = dtype, dtype, result, result
        self.arguments = {"lightHandle": cublasLtCreate(), "alpha": 1.0, "beta": 0.0, "algo": None}
        self.arguments |= {"workspace": None, "workspaceSizeInBytes": 0, "stream": None}
        self.values = {}
        for name, shape, each in zip("ABCD", shapes, types, strict=True):
            self.arguments[name], self.values[name] = random(rng, shape, "fortran", each)
            self.arguments[f"{name}desc"] = cublasLtMatrixLayoutCreate(TYPES[each], *shape, shape[0])
        self.operation = cublasLtMatmulDescCreate(CUBLAS_COMPUTE_32F, CUDA_R_32F)
        self.set(TRANSA=CUBLAS_OP_T)
        self.sums = self.values["A"].T @ self.values["B"]

    def set(self, **attributes):
        for name, value in attributes.items():
            attribute = getattr(cydnn.capi, f"CUBLASLT_MATMUL_DESC_{name}")
            cublasLtMatmulDescSetAttribute(self.operation, attribute, value)

    @property
    def descriptors(self):
        layouts = (self.arguments[f"{name}desc"] for name in "ABCD")
        return self.arguments["lightHandle"], self.operation, *layouts

    def __call__(self, **changes):
        cublasLtMatmul(computeDesc=self.operation, **self.arguments | changes)
        return self.arguments["D"]


def test_each_algorithm_of_the_heuristics_computes_the_product_with_its_epilogue(device, rng):
    product, room = Product(rng, "float16", "float16"), 1 << 20
    bias, offsets = random(rng, (M,), dtype="float16")
    product.set(EPILOGUE=CUBLASLT_EPILOGUE_GELU_BIAS, BIAS_POINTER=bias)
    del bias
    gc.collect()
    preference = cublasLtMatmulPreferenceCreate()
    cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, room, 8)
    found = cublasLtMatmulAlgoGetHeuristic(*product.descriptors, preference, 4)
    expected = ACTIVATIONS["gelu_tanh"](product.sums / 4 + 2 * product.values["C"] + offsets[:, None])
    assert 1 <= len(found) <= 4
    for result in found:
        assert result.state is CUBLAS_STATUS_SUCCESS
        assert cublasLtMatmulAlgoCheck(*product.descriptors, result.algo).workspaceSize <= room
        product.arguments["D"].fill(np.nan)
        space = {"workspace": cudaMalloc(room), "workspaceSizeInBytes": room}
        assert_close(product(alpha=0.25, beta=2.0, algo=result.algo, **space), expected)


def test_fp8_takes_its_scales_from_the_device(device, rng):
    product = Product(rng, E4M3, "float16")
    (first, s), (second, t) = (random(rng, (size,), dtype="float32") for size in (M, N))
    product.set(A_SCALE_POINTER=first, B_SCALE_POINTER=second)
    assert_close(product(C=None), s[0] * t[0] * product.sums)
    by_rows = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F
    product.set(A_SCALE_MODE=by_rows, B_SCALE_MODE=by_rows)
    assert_close(product(), np.outer(s, t) * product.sums)


def test_a_result_in_fp8_is_scaled_and_tells_its_largest_value(device, rng):
    product, largest = Product(rng, E4M3, "float16"), cydnn.zeros(1)
    product.arguments["D"] = cydnn.zeros((N, M), E4M3).transpose()
    product.arguments["Ddesc"] = cublasLtMatrixLayoutCreate(CUDA_R_8F_E4M3, M, N, M)
    product.set(D_SCALE_POINTER=cydnn.zeros(1).fill(64), AMAX_D_POINTER=largest)
    assert_close(product(), np.clip(64 * product.sums, -448, 448), 0.07)
    assert_close(largest, [np.abs(product.sums).max()])


def test_scalars_may_be_on_the_device(device, rng):
    product = Product(rng)
    product.set(POINTER_MODE=CUBLASLT_POINTER_MODE_DEVICE)
    alpha, beta = cydnn.zeros(1).fill(2), cydnn.zeros(1).fill(3)
    assert_close(product(alpha=alpha, beta=beta), 2 * product.sums + 3 * product.values["C"])
    with pytest.raises(cydnn.ArgumentTypeError, match="alpha: in device pointer mode"):
        product(beta=beta)


def test_a_batch_of_row_major_matrices(device, rng):
    arrays = [random(rng, shape) for shape in ((3, 4, 5), (3, 5, 6), (3, 4, 6))]
    layouts = []
    for array, _ in arrays:
        layouts.append(
            layout := cublasLtMatrixLayoutCreate(CUDA_R_64F, *array.shape[1:], array.shape[2])
        )
        cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_ORDER, CUBLASLT_ORDER_ROW)
        cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 3)
        cublasLtMatrixLayoutSetAttribute(
            layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, array[0].size
        )
    (a, x), (b, w), (c, old) = arrays
    operation, factors = (
        cublasLtMatmulDescCreate(CUBLAS_COMPUTE_64F, CUDA_R_64F),
        (a, layouts[0], b, layouts[1]),
    )
    cublasLtMatmul(
        cublasLtCreate(), operation, 1, *factors, 1, *(c, layouts[2]) * 2, None, None, 0, None
    )
    assert_close(c, x @ w + old)


def test_attributes_come_back_as_they_were_set(device):
    operation, bias = cublasLtMatmulDescCreate(CUBLAS_COMPUTE_32F, CUDA_R_32F), cydnn.zeros(4)
    assert cublasLtMatmulDescGetAttribute(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER) is None
    assert cublasLtMatmulDescGetAttribute(operation, CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE) == -1
    for attribute, value in (
        (CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias),
        (CUBLASLT_MATMUL_DESC_TRANSB, CUBLAS_OP_T),
        (CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_RELU),
        (CUBLASLT_MATMUL_DESC_FAST_ACCUM, 1),
    ):
        cublasLtMatmulDescSetAttribute(operation, attribute, value)
        assert cublasLtMatmulDescGetAttribute(operation, attribute) is value
    preference = cublasLtMatmulPreferenceCreate()
    cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WAVES_COUNT, 1.5)
    assert cublasLtMatmulPreferenceGetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WAVES_COUNT) == 1.5
    assert cublasLtMatmulPreferenceGetAttribute(preference, CUBLASLT_MATMUL_PREF_IMPL_MASK) == 2**64 - 1
    with pytest.raises(cydnn.ArgumentError, match=r"sizeInBytes is 4, and \w+FAST_ACCUM has 1 bytes"):
        cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_FAST_ACCUM, 1, 4)
    with pytest.raises(cydnn.ArgumentTypeError, match="takes a cublasLtEpilogue_t"):
        cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLAS_OP_T)
    with pytest.raises(cydnn.ArgumentTypeError, match="cannot be copied or pickled"):
        pickle.dumps(operation)


BIAS = {"EPILOGUE": CUBLASLT_EPILOGUE_BIAS}
BY_ROWS = dict.fromkeys(("A_SCALE_MODE", "B_SCALE_MODE"), CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F)


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        (BIAS, "BIAS_POINTER: is NULL"),
        (BIAS | {"BIAS_POINTER": (M - 1, "float32")}, "BIAS_POINTER: the array has 124 bytes"),
        (BIAS | {"BIAS_POINTER": (M, "float16")}, "BIAS_POINTER: the array is float16"),
        (
            BY_ROWS | {"A_SCALE_POINTER": (M,), "B_SCALE_POINTER": (1,)},
            "B_SCALE_POINTER: the array has 4",
        ),
        (
            {
                "EPILOGUE": CUBLASLT_EPILOGUE_GELU_AUX,
                "EPILOGUE_AUX_LD": M,
                "EPILOGUE_AUX_POINTER": (M,),
            },
            "AUX_POINTER: the array has 128 bytes",
        ),
        ({"AMAX_D_POINTER": (0,)}, "AMAX_D_POINTER: the array has 0 bytes"),
        ({"TRANSA": CUBLAS_OP_N}, r"op\(A\) is 48 by 32.*make no product"),
        ({"EPILOGUE": 3}, "no cublasLtEpilogue_t"),
    ],
)
def test_what_a_descriptor_points_to_is_checked(device, rng, attributes, words):
    product = Product(rng)
    product.set(**{k: cydnn.zeros(*v) if type(v) is tuple else v for k, v in attributes.items()})
    with pytest.raises(cydnn.Error, match=f"^cublasLtMatmul: .*{words}"):
        product()
    assert_close(product.arguments["D"], product.values["D"], 1e-30)


def test_matrices_are_checked(device, rng):
    product = Product(rng)
    for changes, words in (
        ({"A": cydnn.zeros(M * K - 1)}, "A: the array has 6140 bytes"),
        ({"D": product.arguments["A"]}, "D: is the same memory as A"),
        ({"C": None, "beta": 1.0}, "C: expected an array"),
        ({"Bdesc": cublasLtMatrixLayoutCreate(CUDA_R_32F, K, N, K - 1)}, "B: .*at least 48, not 47"),
    ):
        with pytest.raises(cydnn.Error, match=words):
            product(**changes)


@pytest.mark.parametrize(
    ("attribute", "words"),
    [
        (CUBLASLT_MATRIX_LAYOUT_BATCH_MODE, "batch mode is 99"),
        (CUBLASLT_MATRIX_LAYOUT_ORDER, "order is 99"),
    ],
)
def test_a_layout_whose_memory_is_unknown_is_refused(device, rng, attribute, words):
    product = Product(rng)
    cublasLtMatrixLayoutSetAttribute(product.arguments["Ddesc"], attribute, 99)
    with pytest.raises(cydnn.ArgumentError, match=f"D: its {words}"):
        product()


def test_an_attribute_that_is_newer_than_the_library_names_its_version(monkeypatch):
    monkeypatch.setattr("cydnn._calls.manual.lt.loaded_version", lambda: 120604)
    operation = cublasLtMatmulDescCreate(CUBLAS_COMPUTE_32F, CUDA_R_32F)
    with pytest.raises(cydnn.CublasError, match=r"A_SCALE_MODE needs cuBLAS 12\.8"):
        cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, 0)


def test_a_refusal_of_fp8_names_the_rule(device, rng):
    product = Product(rng, E4M3, "float16")
    layout = cublasLtMatrixLayoutCreate(CUDA_R_8F_E4M3, K, N, K + 1)
    with pytest.raises(cydnn.CublasError, match="multiple of 16 bytes"):
        product(B=cydnn.zeros(2 * K * N, E4M3), Bdesc=layout)

"""cuBLASLt: its descriptors' contents, the memory that a product touches, its rules and emulation."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

from cydnn._calls.families import blas
from cydnn._calls.families.blas import OnDevice
from cydnn._calls.families.common import Array, blend
from cydnn._calls.generated import lt as c
from cydnn._calls.generated import types as t
from cydnn._calls.marshal import as_member
from cydnn._calls.resources import Resource
from cydnn.reference import blas as ref
from cydnn.reference.pointwise import FORMULAS
from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, CublasError
from cydnn.runtime.layouts import VECTOR_ALIGNMENT, Layout, as_shape, round_up

FP8 = "float8_e4m3fn", "float8_e5m2"
CUDA_TYPES = blas.CUDA_TYPES | dict(zip(FP8, (t.CUDA_R_8F_E4M3, t.CUDA_R_8F_E5M2), strict=True))
_NAMES = {int(member): name for name, member in CUDA_TYPES.items()}
_TILE_ROWS: dict[int, int] = {
    t.CUBLASLT_ORDER_COL32: 1,
    t.CUBLASLT_ORDER_COL4_4R2_8C: 8,
    t.CUBLASLT_ORDER_COL32_2R_4R4: 32,
}
# The bits of an epilogue.
_RELU, _BIAS, _DRELU, _BIAS_GRADIENT, _GELU, _AUXILIARY = 2, 4, 8, 16, 32, 128
_SCALE_BLOCKS = {
    t.CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3: 16,
    t.CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0: 32,
}


class _Descriptor(Resource):
    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError(f"a {self._kind.title} cannot be copied or pickled")


class MatmulDescriptor(_Descriptor):
    """A `cublasLtMatmulDesc_t`. It keeps the arrays that it points to."""


class MatrixLayout(_Descriptor):
    """A `cublasLtMatrixLayout_t`."""


class MatmulPreference(_Descriptor):
    """A `cublasLtMatmulPreference_t`."""


def attribute_bytes(getter: Callable[..., int], owner: object, attribute: int) -> bytes:
    """An attribute's value. The library tells its size."""
    room = ctypes.create_string_buffer(getter(owner, attribute, 0, 0))
    getter(owner, attribute, ctypes.addressof(room), len(room))
    return room.raw


def _read(cls: Any, getter: Callable[..., int], descriptor: Resource, prefix: str) -> Any:
    """Each field is named as its attribute is. One that an older library lacks has its default."""
    values = {}
    for name in cls._fields:
        try:
            data = attribute_bytes(getter, descriptor, getattr(t, prefix + name.upper()))
        except CublasError:
            if name not in cls._field_defaults:
                raise
        else:
            values[name] = int.from_bytes(data, "little", signed=not name.endswith("_pointer"))
    return cls(**values)


class Matrices(NamedTuple):
    """The contents of a matrix layout."""

    type: int
    order: int
    rows: int
    cols: int
    ld: int
    batch_count: int
    strided_batch_offset: int
    batch_mode: int = t.CUBLASLT_BATCH_MODE_STRIDED

    @classmethod
    def read(cls, descriptor: Resource) -> Any:
        return _read(cls, c.cublasLtMatrixLayoutGetAttribute, descriptor, "CUBLASLT_MATRIX_LAYOUT_")

    def sizes(self, transposed: int = 0) -> tuple[int, int]:
        """The rows and columns of op(matrix)."""
        return (self.cols, self.rows) if transposed else (self.rows, self.cols)


class Matmul(NamedTuple):
    """The contents of a matmul descriptor."""

    compute_type: int
    scale_type: int
    pointer_mode: int
    transa: int
    transb: int
    transc: int
    fill_mode: int
    epilogue: int
    alpha_vector_batch_stride: int
    bias_pointer: int
    bias_batch_stride: int
    bias_data_type: int
    epilogue_aux_pointer: int
    epilogue_aux_ld: int
    epilogue_aux_batch_stride: int
    epilogue_aux_data_type: int
    a_scale_pointer: int
    b_scale_pointer: int
    c_scale_pointer: int
    d_scale_pointer: int
    amax_d_pointer: int
    a_scale_mode: int = t.CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F
    b_scale_mode: int = t.CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F

    @classmethod
    def read(cls, descriptor: Resource) -> Any:
        return _read(cls, c.cublasLtMatmulDescGetAttribute, descriptor, "CUBLASLT_MATMUL_DESC_")


def _name(code: int) -> str:
    if code not in _NAMES:
        taken = ", ".join(map(repr, CUDA_TYPES.values()))
        raise ArgumentTypeError(f"a type is {as_member(t.cudaDataType, code)!r}; use one of {taken}")
    return _NAMES[code]


def _stacked(
    dtype: str, shape: tuple[int, ...], steps: tuple[int, ...], d: Matrices, step: int
) -> Layout:
    """One for each product of the batch."""
    as_shape((d.batch_count, *shape))
    return blas.stack(Layout(as_dtype(dtype), shape, steps), d.batch_count, step)


@lru_cache(4096)
def matrices(x: Matrices, d: Matrices) -> Layout:
    """The elements of one operand, for as many products as D has."""
    if x.batch_mode != t.CUBLASLT_BATCH_MODE_STRIDED:
        raise ArgumentError(f"its batch mode is {x.batch_mode}; use CUBLASLT_BATCH_MODE_STRIDED")
    if x.order in _TILE_ROWS:  # strips of 32 columns, which lie `ld` apart
        shape, steps = (-(-x.cols // 32), max(x.ld, 0)), (x.ld, 1)
        least = 32 * round_up(x.rows, _TILE_ROWS[x.order])
    elif x.order == t.CUBLASLT_ORDER_ROW:
        shape, steps, least = x.sizes(), (x.ld, 1), x.cols
    elif x.order == t.CUBLASLT_ORDER_COL:
        shape, steps, least = x.sizes(), (1, x.ld), x.rows
    else:
        raise ArgumentError(f"its order is {x.order}, which is no cublasLtOrder_t")
    if x.ld < least:
        raise ArgumentError(
            f"is stored as {x.rows} by {x.cols} in {as_member(t.cublasLtOrder_t, x.order)!r}, so its "
            f"leading dimension must be at least {least}, not {x.ld}"
        )
    return _stacked(_name(x.type), shape, steps, d, x.strided_batch_offset)


def added(array: object, beta: object, x: Matrices, d: Matrices) -> Layout:
    """C, which may be NULL if it is not read."""
    layout = matrices(x, d)
    is_unread = array is None and isinstance(beta, int | float) and beta == 0
    return Layout.packed(layout.dtype, (0,)) if is_unread else layout


def numbers(operation: Matmul, d: Matrices, name: str) -> Layout:
    """alpha or beta: a number, or on the device a number or one for each row of D."""
    dtype, mode = _name(operation.scale_type), operation.pointer_mode
    if mode not in t.cublasLtPointerMode_t.__members__.values():
        raise ArgumentError(f"the pointer mode is {mode}, which is no cublasLtPointerMode_t")
    if mode == t.CUBLASLT_POINTER_MODE_DEVICE:
        return OnDevice(*blas.numbers(dtype))
    if mode == t.CUBLASLT_POINTER_MODE_DEVICE_VECTOR or (mode and name == "alpha"):
        step = operation.alpha_vector_batch_stride if name == "alpha" else 0
        return OnDevice(*_stacked(dtype, (d.rows, 1), (1, 0), d, step))
    return blas.numbers(dtype)


def _bias(operation: Matmul, a: Matrices, d: Matrices) -> Layout:
    if operation.bias_data_type >= 0:
        dtype = _name(operation.bias_data_type)
    elif _name(a.type) in FP8 and _name(d.type) != "float16":
        dtype = "bfloat16"
    else:
        dtype = _name(operation.scale_type if d.type == t.CUDA_R_8I else d.type)
    length = d.cols if operation.epilogue == t.CUBLASLT_EPILOGUE_BGRADB else d.rows
    return _stacked(dtype, (length, 1), (1, 0), d, operation.bias_batch_stride)


def _auxiliary(operation: Matmul, d: Matrices) -> Layout:
    """GELU's input, or a bit for each input of ReLU."""
    ld, step = operation.epilogue_aux_ld, operation.epilogue_aux_batch_stride
    if ld < d.rows:
        raise ArgumentError(f"EPILOGUE_AUX_LD is {ld}, and D has {d.rows} rows")
    if operation.epilogue & (_RELU | _DRELU):
        return _stacked("uint8", (-(-d.rows // 8), d.cols), (1, ld // 8), d, step // 8)
    code = operation.epilogue_aux_data_type
    return _stacked(_name(d.type if code < 0 else code), d.sizes(), (1, ld), d, step)


def _scales(mode: int, lines: int, k: int, batch: int) -> Layout:
    """The scales of a factor with this many rows or columns, each of k elements."""
    if mode == t.CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F:
        return blas.numbers("float32")
    if mode in _SCALE_BLOCKS:
        blocks = -(-k // _SCALE_BLOCKS[t.cublasLtMatmulMatrixScale_t(mode)])
        return Layout.packed(np.uint8, (batch * round_up(lines, 128) * round_up(blocks, 4),))
    counts: dict[int, int] = {
        t.CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F: lines,
        t.CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F: lines * -(-k // 128),
        t.CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F: -(-lines // 128) * round_up(-(-k // 128), 4),
    }
    if mode not in counts:
        raise ArgumentError(f"a scale mode is {mode}, which is no cublasLtMatmulMatrixScale_t")
    return Layout.packed(np.float32, (batch * counts[mode],))


@lru_cache(1024)
def pointed_to(operation: Matmul, a: Matrices, d: Matrices) -> dict[str, Layout]:
    """The memory behind each pointer that the product may use, by the end of the attribute's name."""
    k, batch = a.sizes(operation.transa)[1], d.batch_count
    scalars = "C_SCALE", "D_SCALE", "AMAX_D", "EPILOGUE_AUX_SCALE", "EPILOGUE_AUX_AMAX"
    layouts = {f"{name}_POINTER": blas.numbers("float32") for name in scalars}
    layouts["A_SCALE_POINTER"] = _scales(operation.a_scale_mode, d.rows, k, batch)
    layouts["B_SCALE_POINTER"] = _scales(operation.b_scale_mode, d.cols, k, batch)
    if (
        operation.epilogue & (_BIAS | _BIAS_GRADIENT)
        or operation.epilogue >= t.CUBLASLT_EPILOGUE_BGRADA
    ):
        layouts["BIAS_POINTER"] = _bias(operation, a, d)
    if operation.epilogue & _AUXILIARY:
        layouts["EPILOGUE_AUX_POINTER"] = _auxiliary(operation, d)
    return layouts


def check_shapes(operation: Matmul, a: Matrices, b: Matrices, c: Matrices, d: Matrices) -> None:
    """Refuse settings that are no members of their enums, and sizes that make no product."""
    for name in "transa", "transb", "transc":
        if not 0 <= (op := getattr(operation, name)) <= t.CUBLAS_OP_C:
            raise ArgumentError(f"{name.upper()} is {op}; use CUBLAS_OP_N or CUBLAS_OP_T")
    if not 0 <= operation.fill_mode <= t.CUBLAS_FILL_MODE_FULL:
        raise ArgumentError(f"the fill mode is {operation.fill_mode}, which is no cublasFillMode_t")
    if operation.epilogue not in t.cublasLtEpilogue_t.__members__.values():
        raise ArgumentError(f"the epilogue is {operation.epilogue}, which is no cublasLtEpilogue_t")
    (m, k), (inner, n) = a.sizes(operation.transa), b.sizes(operation.transb)
    if k != inner or not c.sizes(operation.transc) == d.sizes() == (m, n):
        raise ArgumentError(
            f"op(A) is {m} by {k}, op(B) {inner} by {n}, C {c.rows} by {c.cols} and D {d.rows} by "
            f"{d.cols}, which make no product"
        )
    if max(a.batch_count, b.batch_count, c.batch_count) > d.batch_count:
        raise ArgumentError(f"D has a batch of {d.batch_count}, and another matrix a larger one")


def _refusal(words: str) -> CublasError:
    return CublasError(words, t.CUBLAS_STATUS_NOT_SUPPORTED)


def _broken_rules(
    operation: Matmul, a: Matrices, b: Matrices, c: Matrices, d: Matrices
) -> Iterator[str]:
    first, second, old, out = (_name(x.type) for x in (a, b, c, d))
    sums = blas.scalar_type(operation.compute_type)
    is_fp8 = first in FP8 and second in FP8
    if is_fp8:
        is_mix = sums == "float32" and out in ("float16", "bfloat16", "float32", *FP8)
    else:
        is_mix = first == second and (first, out) in [*blas.MIXES[sums], ("int8", "int8")]
    if not is_mix or first == second == "float8_e5m2":
        yield f"sums in {sums} do not multiply {first} by {second} into {out}"
    if old != out and out not in FP8:
        yield f"C is {old}, and D {out}"
    if is_fp8:
        along_k = [
            (x.order == t.CUBLASLT_ORDER_COL) == bool(op)
            for x, op in ((a, operation.transa), (b, not operation.transb))
        ]
        if not all(along_k):
            yield "fp8 needs the terms of each sum side by side: A transposed, and B not"
        if any(x.ld * as_dtype(_name(x.type)).itemsize % VECTOR_ALIGNMENT for x in (a, b, c, d)):
            yield "fp8 needs each leading dimension to be a multiple of 16 bytes"
        if operation.a_scale_mode != operation.b_scale_mode and (
            t.CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F
            in (operation.a_scale_mode, operation.b_scale_mode)
        ):
            yield "if A or B has a scale for each row or column, both must"
    elif operation.a_scale_pointer or operation.b_scale_pointer or operation.d_scale_pointer:
        yield f"only fp8 has scales, and A is {first}"
    if out == "int32" and operation.epilogue != t.CUBLASLT_EPILOGUE_DEFAULT:
        yield "a result of int32 has no epilogue"


def check_supported(operation: Matmul, a: Matrices, b: Matrices, c: Matrices, d: Matrices) -> None:
    """Refuse what no kernel up to Hopper's takes."""
    for words in _broken_rules(operation, a, b, c, d):
        raise _refusal(words)


def check_addresses(a: Matrices, *addresses: int | None) -> None:
    """Refuse matrices that fp8's kernels cannot load."""
    # An empty operand stands as a small number.
    if _name(a.type) in FP8 and any(x and x > 4096 and x % VECTOR_ALIGNMENT for x in addresses):
        raise _refusal("fp8 needs each matrix to be aligned to 16 bytes")


def matmul(
    operation: Matmul, alpha: Any, a: Array, b: Array, beta: Any, c: Array, d: Array, *layouts: Matrices
) -> None:
    """The product, with scales for whole matrices or for rows, a bias, and ReLU or GELU."""
    modes = {operation.a_scale_mode, operation.b_scale_mode}
    if (
        operation.epilogue & ~(t.CUBLASLT_EPILOGUE_DEFAULT | _RELU | _BIAS | _GELU)
        or modes
        - {t.CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F, t.CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F}
        or operation.transc
        or operation.fill_mode != t.CUBLAS_FILL_MODE_FULL
        or any(x.order in _TILE_ROWS for x in layouts)
    ):
        raise _refusal(
            "the reference device has no auxiliary matrix, gradient, block of scales, tiled order, "
            "fill mode or transposed C"
        )
    memory = pointed_to(operation, layouts[0], layouts[-1])

    def at(name: str) -> Array:
        address = getattr(operation, name.lower())
        return ref.wide(memory[name].at(address)) if address else np.ones(())

    if not d.size:
        return
    left, right = (
        x.swapaxes(1, 2) if op else x for x, op in ((a, operation.transa), (b, operation.transb))
    )
    scale_a, scale_b = at("A_SCALE_POINTER"), at("B_SCALE_POINTER")
    if scale_a.ndim:
        scale_a, scale_b = scale_a.reshape(len(d), -1, 1), scale_b.reshape(len(d), 1, -1)
    total = ref.wide(alpha) * scale_a * scale_b * ref.product(left, right)
    if np.any(beta) and operation.pointer_mode != t.CUBLASLT_POINTER_MODE_ALPHA_DEVICE_VECTOR_BETA_ZERO:
        total += ref.wide(beta) * at("C_SCALE_POINTER") * ref.wide(c)
    if operation.epilogue & _BIAS:
        total += at("BIAS_POINTER")
    if operation.epilogue & (_RELU | _GELU):
        total = FORMULAS["relu" if operation.epilogue & _RELU else "gelu_approx_tanh"](total)
    if operation.amax_d_pointer:
        memory["AMAX_D_POINTER"].at(operation.amax_d_pointer)[...] = np.abs(total).max()
    if d.dtype.name in FP8:
        import ml_dtypes

        largest = float(ml_dtypes.finfo(d.dtype).max)
        total = np.clip(total * at("D_SCALE_POINTER"), -largest, largest)
    blend(d, total)

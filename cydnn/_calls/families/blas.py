"""For all of cuBLAS's tables: the memory that a call touches, its rules, and its emulation.

A `Layout` here begins at its lowest address. A negative stride says that the axis is walked from
its far end, as BLAS does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from cydnn._calls.families.common import Array, blend
from cydnn._calls.generated import types as t
from cydnn._calls.generated.types import cublasAtomicsMode_t, cublasMath_t, cublasPointerMode_t
from cydnn._calls.marshal import as_member
from cydnn.reference import blas as ref
from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, CublasError
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import Layout

__all__ = ["as_member", "cublasAtomicsMode_t", "cublasMath_t", "cublasPointerMode_t"]

CUDA_TYPES = {
    "float16": t.CUDA_R_16F,
    "bfloat16": t.CUDA_R_16BF,
    "float32": t.CUDA_R_32F,
    "float64": t.CUDA_R_64F,
    "int8": t.CUDA_R_8I,
    "int32": t.CUDA_R_32I,
}
_NAMES = {int(member): name for name, member in CUDA_TYPES.items()}
_SCALARS = {"16F": "float16", "32F": "float32", "64F": "float64", "32I": "int32"}
# For each type of the sums, the types of A and B, and of C, that GemmEx takes.
MIXES = {
    "float16": [("float16", "float16")],
    "float32": [
        *((name, name) for name in ("float16", "bfloat16", "float32")),
        *((name, "float32") for name in ("float16", "bfloat16", "int8")),
    ],
    "float64": [("float64", "float64")],
    "int32": [("int8", "int32")],
}
_remembered = lru_cache(4096)


class OnDevice(Layout):
    """A scalar that is on the device, in a call whose handle has no pointer mode."""


def _dtype(kind: str | int) -> np.dtype[Any]:
    if isinstance(kind, str):
        return as_dtype(kind)
    if kind not in _NAMES:
        taken = ", ".join(map(repr, CUDA_TYPES.values()))
        raise ArgumentTypeError(f"its type is {as_member(t.cudaDataType, kind)!r}; use one of {taken}")
    return as_dtype(_NAMES[kind])


def _check_sizes(*sizes: int) -> None:
    if min(sizes) < 0:
        raise ArgumentError(f"one of its sizes is {min(sizes)}, and a size cannot be negative")


@_remembered
def numbers(kind: str | int, *count: int) -> Layout:
    """One scalar, or a few."""
    return Layout.packed(_dtype(kind), count)


@_remembered
def vector(kind: str | int, n: int, inc: int) -> Layout:
    """A vector of level 1, where a negative n is none, and an increment of 0 repeats one element."""
    return Layout(_dtype(kind), (max(n, 0),), (inc,))


def line(kind: str, n: int, inc: int) -> Layout:
    """A vector of level 2."""
    _check_sizes(n)
    if not inc:
        raise ArgumentError("its increment is 0, which only level 1 allows")
    return vector(kind, n, inc)


@_remembered
def matrix(kind: str | int, rows: int, columns: int, ld: int, transposed: int = 0) -> Layout:
    """The stored matrix A, where op(A) has these rows and columns."""
    _check_sizes(rows, columns)
    shape = (columns, rows) if transposed else (rows, columns)
    if ld < max(shape[0], 1):
        raise ArgumentError(
            f"is stored as {shape[0]} by {shape[1]} in column-major order, so its leading dimension "
            f"must be at least {max(shape[0], 1)}, not {ld}"
        )
    return Layout(_dtype(kind), shape, (1, ld))


def square(kind: str, n: int, ld: int) -> Layout:
    """An n by n matrix."""
    return matrix(kind, n, n, ld)


def band(kind: str, n: int, ld: int, below: int, above: int = 0, rows: int = 0) -> Layout:
    """The diagonals of a band with n columns."""
    _check_sizes(below, above, rows)
    return matrix(kind, below + above + 1, n, ld)


def packed(kind: str, n: int) -> Layout:
    """One half of an n by n matrix."""
    _check_sizes(n)
    return vector(kind, n * (n + 1) // 2, 1)


@_remembered
def stack(one: Layout, count: int, stride: int) -> Layout:
    """Matrices a stride apart."""
    _check_sizes(count)
    if stride < 0 and count > 1:
        raise ArgumentError(f"its batch stride is {stride}; begin at the lowest matrix, and step up")
    return Layout(one.dtype, (count, *one.shape), (max(stride, 0), *one.strides))


def batch_alignment(itemsize: int, arguments: dict[str, Any]) -> int:
    """cuBLAS cannot see a batch's pointers, so it chooses wide loads of narrow types by the sizes."""
    if itemsize > 2:
        return 1
    k, steps = int(arguments["k"]), (int(arguments[name]) * itemsize for name in ("lda", "ldb", "ldc"))
    return math.gcd(16 if k % 8 == 0 else 4 if k % 2 == 0 else 1, *steps)


def scaled(factor: Any, layout: Layout) -> Layout:
    """A matrix of geam, which is not read when its factor is 0."""
    return layout._replace(shape=(0, 0)) if factor == 0 else layout


def in_place(layout: Layout, out: Any, *inputs: tuple[Any, int, int]) -> Layout:
    """The C of geam, dgmm or trmm. It may be an input, (array, op, ld), only if both lie alike."""

    def address(array: Any) -> int | None:
        return array if array is None or type(array) is int else locate(array)[0]

    for array, transposed, ld in inputs:
        if (transposed or ld != layout.strides[1]) and layout.size and address(array) == address(out):
            raise ArgumentError(
                "is the same memory as an input, which must then have the same leading dimension, "
                "and not be transposed"
            )
    return layout


@_remembered
def lies_within(wanted: Layout, given: Layout) -> bool:
    """Whether each element of `wanted` is one of `given`, when both begin at the same address."""
    axes: list[list[int]] = []  # (stride, size) from the innermost, joined where there is no gap
    for step, size in sorted(zip(given.strides, given.shape, strict=True)):
        if size > 1 and step > 0:
            if axes and step == axes[-1][0] * axes[-1][1]:
                axes[-1][1] *= size
            else:
                axes.append([step, size])
    room = {step: size - 1 for step, size in reversed(axes)}
    for size, stride in zip(wanted.shape, wanted.strides, strict=True):
        left = abs(stride) * (size > 1)
        for step in room:  # one step of ours may move along several axes, as a diagonal does
            moves, left = divmod(left, step)
            room[step] -= moves * (size - 1)
        if left:
            return False
    return bool(given.size) and min(room.values(), default=0) >= 0


def scalar_type(compute_type: int) -> str:
    """The type of GemmEx's alpha and beta."""
    member = as_member(t.cublasComputeType_t, compute_type)
    if not isinstance(member, t.cublasComputeType_t):
        raise ArgumentError(f"computeType is {member}; use a CUBLAS_COMPUTE_ constant")
    return _SCALARS[member.name.split("_")[2]]


def check_types(a: int, b: int, c: int, compute_type: int) -> None:
    """Refuse the types that GemmEx has no kernel for."""
    member, mixes = t.cublasComputeType_t(compute_type), MIXES[scalar_type(compute_type)]
    if a != b or (_NAMES[a], _NAMES[c]) not in mixes:
        taken = ", ".join(f"{ins} into {out}" for ins, out in mixes)
        raise CublasError(
            f"{member!r} multiplies {taken}; not {_NAMES[a]} by {_NAMES[b]} into {_NAMES[c]}",
            t.CUBLAS_STATUS_NOT_SUPPORTED,
        )


def check_vector_types(x: int, *alike: int, wide: Sequence[int] = ()) -> None:
    """Refuse the types that the `Ex` routines of level 1 have no kernel for.

    `alike` must be the type of x, and `wide` the type that sums of x are made in.
    """
    names = [repr(as_member(t.cudaDataType, kind)) for kind in (x, *alike)]
    sums = t.CUDA_R_64F if x == t.CUDA_R_64F else t.CUDA_R_32F
    if "float" not in _NAMES.get(x, ""):
        cause = f"x is {names[0]}, and must be of a float type"
    elif any(kind != x for kind in alike):
        cause = f"the vectors and their results must be of one type, not {' and '.join(names)}"
    elif any(kind != sums for kind in wide):
        cause = f"for {names[0]}, the execution type, any alpha and a sum of |x| must be {sums!r}"
    else:
        return
    raise CublasError(cause, t.CUBLAS_STATUS_NOT_SUPPORTED)


def check_math_mode(mode: int) -> None:
    """Refuse what is no math mode, with or without the flags."""
    if not 0 <= mode < 32 or mode & 7 > t.CUBLAS_FP32_EMULATED_BF16X9_MATH:
        raise CublasError(f"mode is {mode}, which is no cublasMath_t", t.CUBLAS_STATUS_INVALID_VALUE)


def loaded_version() -> int:
    """What cublasGetVersion gives, with no handle."""
    from cydnn._calls.generated.blas_handle import cublasGetProperty

    major, minor, patch = map(cublasGetProperty, t.libraryPropertyType)
    return 10000 * major + 100 * minor + patch


def store(outputs: Sequence[Array], values: Any) -> None:
    """Write each output."""
    for output, value in zip(outputs, values, strict=True):
        output[...] = value


def add_product(y: Array, a: Array, x: Array, alpha: Any, beta: Any) -> None:
    """y = alpha * a x + beta * y. For an empty `a`, level 2 leaves y alone."""
    if a.size:
        gemm(0, 0, alpha, a, x, beta, y)


def blend_half(upper: int, out: Array, result: Array, alpha: Any, beta: Any) -> None:
    """`blend`, in one half of `out`."""
    inside = ref.half(upper, len(out))
    values = out[inside]
    blend(values, result[inside], alpha, beta)
    out[inside] = values


def term(factor: Any, transposed: int, a: Array) -> Any:
    """factor * op(a). `a` is not read when the factor is 0."""
    return float(factor) * ref.wide(ref.op(transposed, a)) if factor else np.zeros(())


def gemm(transa: int, transb: int, alpha: Any, a: Array, b: Array, beta: Any, c: Array) -> None:
    """c = alpha * op(a) op(b) + beta * c. What has a factor of 0 is not read."""
    total = ref.product(ref.op(transa, a), ref.op(transb, b)) if alpha else np.zeros(())
    blend(c, total, alpha, beta)


def gemms(transa: int, transb: int, alpha: Any, a: Any, b: Any, beta: Any, c: Any) -> None:
    """`gemm` for each of a batch."""
    for left, right, out in zip(a, b, c, strict=True):
        gemm(transa, transb, alpha, left, right, beta, out)

"""How row-major arrays, with any strides, become the arguments of one column-major GEMM."""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from cydnn._calls.families.blas import CUDA_TYPES
from cydnn._calls.generated import types as t
from cydnn._calls.generated.blas_gemm import cublasGemmEx, cublasGemmStridedBatchedEx
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, RangeError
from cydnn.runtime.layouts import Ints, Layout

FLOATS = "float16", "bfloat16", "float32", "float64"
MAX_INT = (1 << 31) - 1


class Matrices(NamedTuple):
    """How a batch of matrices lies in memory."""

    row_major: bool
    ld: int
    stride: int


class Gemm(NamedTuple):
    """cuBLAS's arguments. If `swapped`, its A is our b: a row-major c is c' = b' a' to cuBLAS."""

    swapped: bool
    transa: int
    transb: int
    m: int
    n: int
    k: int
    lda: int
    ldb: int
    ldc: int
    stride_a: int
    stride_b: int
    stride_c: int
    batch: int
    type: int

    def compute_type(self, tf32: bool) -> t.cublasComputeType_t:
        """Sums are in float32 or float64, never in a half type."""
        if self.type == t.CUDA_R_64F:
            return t.CUBLAS_COMPUTE_64F
        fast = tf32 and self.type == t.CUDA_R_32F
        return t.CUBLAS_COMPUTE_32F_FAST_TF32 if fast else t.CUBLAS_COMPUTE_32F

    def run(self, blas: Any, addresses: Ints, alpha: float, beta: float, compute_type: int) -> None:
        """Call cuBLAS on the memory of a, b and c."""
        a, b, c = addresses
        a, b = (b, a) if self.swapped else (a, b)
        # Only the batched call has strides.
        function: Any = cublasGemmStridedBatchedEx if self.batch > 1 else cublasGemmEx
        end = 4 if self.batch > 1 else 3
        function(
            *(blas, self.transa, self.transb, self.m, self.n, self.k, alpha),
            *(a, self.type, self.lda, self.stride_a)[:end],
            *(b, self.type, self.ldb, self.stride_b)[:end],
            beta,
            *(c, self.type, self.ldc, self.stride_c)[:end],
            *(self.batch,) * (self.batch > 1),
            *(compute_type, t.CUBLAS_GEMM_DEFAULT),
        )


def check_types(allowed: tuple[str, ...], **layouts: Layout | None) -> None:
    """Refuse arrays that are not all of one of the allowed types."""
    (first, dtype), *others = ((name, each.dtype) for name, each in layouts.items() if each)
    if dtype.name not in allowed:
        raise ArgumentTypeError(f"{first} is {dtype}; convert it to one of {', '.join(allowed)}")
    for name, other in others:
        if other != dtype:
            raise ArgumentTypeError(f"{first} is {dtype} and {name} is {other}; convert one of them")


def result_layout(dtype: Any, shape: Ints, out: Layout | None) -> Layout:
    """The layout of a new result, or `out` if it can hold it."""
    if out is None:
        if math.prod(shape) >= 1 << 59:
            raise RangeError(f"the result {shape} has more elements than any memory holds")
        return Layout.packed(dtype, shape)
    if out.shape != shape:
        raise ArgumentError(f"out has the shape {out.shape}, and the result {shape}")
    if out.overlaps:
        raise ArgumentError(f"out is written, and its strides {out.strides} make its elements overlap")
    return out


def common_shape(a: Ints, b: Ints, what: str) -> Ints:
    """The shape that both broadcast to."""
    try:
        return np.broadcast_shapes(a, b)
    except ValueError:
        raise ArgumentError(f"the {what} {a} and {b} do not broadcast") from None


def broadcast(layout: Layout, shape: Ints) -> Layout:
    """The same memory, repeated along the axes that it lacks or has one of."""
    steps = [step * (size != 1) for size, step in zip(layout.shape, layout.strides, strict=True)]
    return Layout(layout.dtype, shape, (0,) * (len(shape) - len(steps)) + tuple(steps))


def with_axis(layout: Layout, at: int) -> Layout:
    """With a new axis of one element, before the axis `at`."""
    dtype, shape, strides = layout
    return Layout(dtype, (*shape[:at], 1, *shape[at:]), (*strides[:at], 0, *strides[at:]))


def transposed(layout: Layout) -> Layout:
    """With the last two axes swapped."""
    dtype, shape, strides = layout
    return Layout(dtype, (*shape[:-2], *shape[:-3:-1]), (*strides[:-2], *strides[:-3:-1]))


def one_stride(shape: Ints, strides: Ints) -> int | None:
    """The step that walks all these axes in row-major order, if there is one."""
    axes = [(size, step) for size, step in zip(shape, strides, strict=True) if size != 1]
    if any(outer != size * step for (_, outer), (size, step) in pairwise(axes)):
        return None
    return axes[-1][1] if axes else 0


def as_matrices(layout: Layout) -> Matrices | None:
    """The last two axes as a matrix and the others as its batch, if cuBLAS can walk them."""
    stride = one_stride(layout.shape[:-2], layout.strides[:-2])
    if stride is None or stride < 0:
        return None
    for row_major, outer, inner in (True, -2, -1), (False, -1, -2):
        length = layout.shape[inner]
        ld = layout.strides[outer] if layout.shape[outer] > 1 else length
        if (length == 1 or layout.strides[inner] == 1) and length <= ld <= MAX_INT:
            return Matrices(row_major, ld, stride)
    return None


@lru_cache(4096)
def arrange(a: Layout, b: Layout, out: Layout | None) -> tuple[Layout, tuple[Layout, Layout, Layout]]:
    """The result of a @ b, and all three as batches of matrices of one batch shape."""
    check_types(FLOATS, a=a, b=b, out=out)
    return as_batches(a, b, a.dtype, out)


def as_batches(
    a: Layout, b: Layout, dtype: Any, out: Layout | None
) -> tuple[Layout, tuple[Layout, Layout, Layout]]:
    """`arrange` for any types. A new result has `dtype`."""
    if not (a.shape and b.shape):
        raise ArgumentError(f"the shapes are {a.shape} and {b.shape}, and each needs an axis")
    left = a if len(a.shape) > 1 else with_axis(a, 0)
    right = b if len(b.shape) > 1 else with_axis(b, 1)
    (m, k), (inner, n) = left.shape[-2:], right.shape[-2:]
    if k != inner:
        raise ArgumentError(f"a {a.shape} has rows of {k}, and b {b.shape} columns of {inner}")
    batch = common_shape(left.shape[:-2], right.shape[:-2], "batch shapes")
    if max(m, n, k, math.prod(batch)) > MAX_INT:
        raise RangeError(f"cuBLAS takes sizes below 2^31, and the shapes are {a.shape} and {b.shape}")
    shape = (*batch, *(m,) * (left is a), *(n,) * (right is b))
    result = c = result_layout(dtype, shape, out)
    c = c if left is a else with_axis(c, len(batch))
    c = c if right is b else with_axis(c, len(batch) + 1)
    return result, (broadcast(left, (*batch, m, k)), broadcast(right, (*batch, k, n)), c)


def as_rows(layout: Layout) -> Layout | None:
    """A batch of matrices as one taller matrix."""
    rows, step = math.prod(layout.shape[:-1]), one_stride(layout.shape[:-1], layout.strides[:-1])
    if step is None or rows > MAX_INT:
        return None
    tall = Layout(layout.dtype, (rows, layout.shape[-1]), (step, layout.strides[-1]))
    return tall if as_matrices(tall) else None


@lru_cache(4096)
def gemm_for(a: Layout, b: Layout, c: Layout) -> Gemm | None:
    """The call for three layouts of `arrange`, or None if one is empty or must be copied."""
    if not (a.size and b.size):
        return None
    # When all share one b, a single tall product is quicker than a batch.
    if not any(b.strides[:-2]) and (tall_a := as_rows(a)) and (tall_c := as_rows(c)):
        a, b, c = tall_a, Layout(b.dtype, b.shape[-2:], b.strides[-2:]), tall_c
    first, second, out = map(as_matrices, (a, b, c))
    if not (first and second and out):
        return None
    *batch, m, n = c.shape
    if out.row_major:
        first, second, m, n = second, first, n, m
    return Gemm(
        out.row_major,
        *(int(first.row_major != out.row_major), int(second.row_major != out.row_major)),
        *(m, n, a.shape[-1]),
        *(first.ld, second.ld, out.ld),
        *(first.stride, second.stride, out.stride),
        math.prod(batch),
        CUDA_TYPES[c.dtype.name],
    )

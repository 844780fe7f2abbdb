"""The operations with a dense operand: its layout, the copies that it needs, and empty ones."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cydnn._calls import gemm
from cydnn._calls.companion import Work
from cydnn._calls.operands import address, apart, operands, repacked, result, spec
from cydnn._kernels.copying import assign
from cydnn._kernels.parts import Part
from cydnn.ops import multiply
from cydnn.runtime import copies
from cydnn.runtime.arguments import check_given
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.runtime.layouts import VECTOR_ALIGNMENT, Ints, Layout
from cydnn.sparse._cusparse import Cusparse
from cydnn.sparse._devices import Dense, Product, Reference
from cydnn.sparse._storage import Stored, blank, check_type, matrix_shape
from cydnn.typing import Array

if TYPE_CHECKING:
    from cydnn._calls.extents import Snapshot
    from cydnn.descriptors.handle import Handle

# cuSPARSE's kernels fault on some vectors that start anywhere else.
# Before cuSPARSE 12.7.20, a column-major product of over 65535 * 16 columns overflows its grid.
_MOST_COLUMNS = 1 << 19
# The row-major kernel takes as long for 1 column as for 32, and the column-major one as long for each.
# Either is worth a copy of the dense arrays.
_LEAST_BY_ROWS = 7


def device_for(work: Work, handle: Handle) -> Cusparse | Reference:
    return (Reference if handle.device == "cpu" else Cusparse)(work, handle)


def _is_row_major(layout: Layout) -> bool:
    """False only for a matrix that is column-major with no gaps, and not row-major too."""
    return layout.is_packed("NCHW") or not gemm.transposed(layout).is_packed("NCHW")


def _packed(dtype: np.dtype[Any], shape: Ints, row_major: bool) -> Layout:
    if row_major:
        return Layout.packed(dtype, shape)
    return gemm.transposed(Layout.packed(dtype, shape[::-1]))


class _Wanted(NamedTuple):
    """The snapshot of the layout that cuSPARSE is to get, and whether the given array has it."""

    snapshot: Any
    fits: bool

    @classmethod
    def of(cls, given: Layout | None, dtype: np.dtype[Any], shape: Ints, row_major: bool) -> _Wanted:
        layout = _packed(dtype, shape, row_major)
        return cls(spec(layout), given is not None and given.has_strides(layout.strides))

    def suits(self, array: Array) -> bool:
        return self.fits and not address(array) % VECTOR_ALIGNMENT


def _check_output(dtype: np.dtype[Any], shape: Ints, out: Layout | None) -> None:
    gemm.result_layout(dtype, shape, out)
    if out is not None and out.dtype != dtype:
        raise ArgumentTypeError(f"out is {out.dtype}, and the sparse matrix {dtype}")


def _delivered(handle: Handle, draft: Array, out: Array | None) -> Array:
    if out is not None and out is not draft:
        assign(handle, Part.of(out, "out"), Part.of(draft, ""))
    return draft if out is None else out


def from_dense(name: str, x: Array, handle: Handle | None) -> Stored:
    handle, given = operands(name, handle, ("x",), x)
    check_given(x, "x")
    dtype, shape = given.layout.dtype, matrix_shape(given.layout.shape)
    check_type("x", dtype)
    if not given.layout.size:
        return blank(handle, shape, dtype, 0)
    row_major = _is_row_major(given.layout)
    wanted = _Wanted.of(given.layout, dtype, shape, row_major)
    x = x if wanted.suits(x) else repacked(handle, x, wanted.snapshot)
    with Work(name, handle) as work:
        dense = Dense(shape[0], shape[1], row_major)
        return device_for(work, handle).from_dense(dense, dtype, work.address(x, "x"))


def to_dense(name: str, a: Stored, out: Array | None, handle: Handle | None) -> Array:
    handle, _, given = operands(name, handle, ("the matrix", "out"), a.data, out)
    layout = given and given.layout
    _check_output(a.dtype, a.shape, layout)
    row_major = layout is None or _is_row_major(layout)
    wanted = _Wanted.of(layout, a.dtype, a.shape, row_major)
    to = (
        out
        if out is not None and wanted.suits(out) and apart(out, a.data)
        else result(handle, wanted.snapshot)
    )
    copies.fill(to, 0, handle.stream)
    if a.nnz:
        with Work(name, handle) as work:
            dense = Dense(a.shape[0], a.shape[1], row_major)
            device_for(work, handle).to_dense(a, dense, work.address(to, "out", True))
    return _delivered(handle, to, out)


@lru_cache(1024)
def _arrange(
    shape: Ints, dtype: np.dtype[Any], on_left: bool, given: Snapshot, given_out: Snapshot | None
) -> tuple[_Wanted, _Wanted, Any, list[tuple[Product, int, int]]]:
    """How cuSPARSE is to get x and y; the result's layout, if it is another; and the products.

    Each product has its offsets in bytes. With x on the left, the result is (a' x')', and a row-major
    x is a column-major x'.
    """
    x, out = given.layout, given_out and given_out.layout
    name, step = ("a", -1) if on_left else ("b", 1)
    if x.dtype != dtype:
        raise ArgumentTypeError(f"{name} is {x.dtype}, and the sparse matrix {dtype}; convert one")
    if len(x.shape) not in (1, 2):
        raise ArgumentError(f"{name} must be a vector or a matrix, and has the shape {x.shape}")
    (rows, inner), (length, *others) = shape[::step], x.shape[::step]
    if length != inner:
        raise mismatch(*(shape, x.shape)[::step])
    y_shape, given_by_rows = (rows, *others)[::step], not others or _is_row_major(x)
    _check_output(dtype, y_shape, out)
    columns = others[0] if others else 1
    row_major = given_by_rows if on_left or columns == 1 else columns >= _LEAST_BY_ROWS
    by_rows = row_major != on_left
    final = None if row_major == given_by_rows else spec(_packed(dtype, y_shape, given_by_rows))
    products = []
    for start in range(0, columns, (columns or 1) if by_rows else _MOST_COLUMNS):
        count = columns if by_rows else min(columns - start, _MOST_COLUMNS)
        product = Product(on_left, Dense(inner, count, by_rows), Dense(rows, count, by_rows))
        products.append((product, start * inner * dtype.itemsize, start * rows * dtype.itemsize))
    wanted = _Wanted.of(x, dtype, x.shape, row_major), _Wanted.of(out, dtype, y_shape, row_major)
    return *wanted, final, products


def mismatch(a: Ints, b: Ints) -> ArgumentError:
    """The error for two shapes that have no product."""
    return ArgumentError(f"a {a} has rows of {a[-1]}, and b {b} columns of {b[0]}")


def product(
    a: Stored,
    kept: dict[Any, Any],
    x: Array,
    on_left: bool,
    alpha: float,
    beta: float,
    out: Array | None,
    handle: Handle | None,
) -> Array:
    """alpha * a x + beta * out; or with x `on_left`, x a."""
    name = "a" if on_left else "b"
    if x is None:
        raise ArgumentTypeError(f"{name}: expected a CSR or an array on the device, not None")
    handle, *given, _ = operands("matmul", handle, (name, "out", "the matrix"), x, out, a.data)
    for_x, for_y, final, products = _arrange(a.shape, a.dtype, on_left, *given)
    if not for_x.suits(x):
        x = assign(handle, Part.of(result(handle, for_x.snapshot), ""), Part.of(x, name))
    if out is not None and for_y.suits(out) and apart(out, x, a.data):
        y = out
    else:
        y = repacked(handle, out, for_y.snapshot) if beta else result(handle, for_y.snapshot)
    if a.nnz and products:
        with Work("matmul", handle) as work:
            device = device_for(work, handle)
            source, to = work.address(x, name), work.address(y, "out", True)
            for each, x_offset, y_offset in products:
                device.dense_product(a, kept, each, source + x_offset, to + y_offset, alpha, beta)
    elif beta:
        multiply(y, beta, out=y, handle=handle)
    else:
        copies.fill(y, 0, handle.stream)
    return _delivered(handle, y, result(handle, final) if out is None and final else out)

"""The three arrays of a CSR matrix, and the checks that make them safe to hand to cuSPARSE."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cydnn._calls.gemm import MAX_INT
from cydnn._kernels.arrays import vector
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, RangeError
from cydnn.runtime.layouts import Ints, as_shape
from cydnn.typing import HostArray, IntsLike

if TYPE_CHECKING:
    from cydnn.descriptors.handle import Handle

FLOATS = "float32", "float64"


class Stored(NamedTuple):
    """A well-formed matrix. The order of its arrays is the one that cuSPARSE's descriptor takes."""

    shape: Ints
    indptr: DeviceArray
    indices: DeviceArray
    data: DeviceArray

    @property
    def nnz(self) -> int:
        return self.data.shape[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.data.dtype


def uploaded(handle: Handle, values: HostArray, dtype: np.dtype[Any] | type = np.int32) -> DeviceArray:
    return vector(handle, dtype, len(values)).copy_from(values, stream=handle.stream)


def blank(
    handle: Handle,
    shape: Ints,
    dtype: np.dtype[Any] | type,
    nnz: int,
    indptr: DeviceArray | None = None,
) -> Stored:
    """Room for `nnz` values. New row pointers are 0, so with no values it is a matrix of zeros."""
    check_count(nnz)
    if indptr is None:
        indptr = vector(handle, np.int32, shape[0] + 1).fill(0, stream=handle.stream)
    return Stored(shape, indptr, vector(handle, np.int32, nnz), vector(handle, dtype, nnz))


def matrix_shape(shape: IntsLike) -> Ints:
    """Two sizes that 32-bit indices can count."""
    sizes = as_shape(shape)
    if len(sizes) != 2:
        raise ArgumentError(f"a sparse matrix has two axes, and the shape is {sizes}")
    if max(sizes) >= MAX_INT:
        raise RangeError(f"a sparse matrix's sizes must be below 2^31 - 1, and the shape is {sizes}")
    return sizes


def check_count(nnz: int) -> None:
    if not 0 <= nnz <= MAX_INT:
        raise RangeError("a sparse matrix holds fewer than 2^31 values, and this one needs more")


def check_type(name: str, dtype: np.dtype[Any]) -> None:
    if dtype.name not in FLOATS:
        raise ArgumentTypeError(f"{name} is {dtype}; convert it to float32 or float64")


def check_structure(shape: Ints, indptr: HostArray, indices: HostArray, data_shape: Ints) -> None:
    """Refuse arrays that would lead outside each other or the matrix, and name the first fault."""
    rows, columns = shape
    for name, given in ("data", data_shape), ("indices", indices.shape), ("indptr", indptr.shape):
        if len(given) != 1:
            raise ArgumentError(f"{name} must have one axis, and has the shape {given}")
    for name, array in ("indices", indices), ("indptr", indptr):
        if array.size and array.dtype.kind not in "iu":
            raise ArgumentTypeError(f"{name} must be of ints, not of {array.dtype}")
    if len(indptr) != rows + 1:
        raise ArgumentError(f"indptr has {len(indptr)} entries, and {rows} rows need {rows + 1}")
    if len(indices) != data_shape[0]:
        raise ArgumentError(f"indices has {len(indices)} entries, and data {data_shape[0]}")
    check_count(len(indices))
    if indptr[0]:
        raise ArgumentError(f"indptr must start at 0, and starts at {indptr[0]}")
    if (row := _first(indptr[1:] < indptr[:-1])) is not None:
        raise ArgumentError(
            f"indptr must not decrease, and row {row} runs from {indptr[row]} to {indptr[row + 1]}"
        )
    if indptr[-1] != len(indices):
        raise ArgumentError(f"indptr ends at {indptr[-1]}, and there are {len(indices)} values")
    if (at := _first((indices < 0) | (indices >= columns))) is not None:
        raise ArgumentError(
            f"indices[{at}], in row {_row_of(at, indptr)}, is {indices[at]}, which is outside the "
            f"{columns} columns"
        )


def check_order(indptr: HostArray, indices: HostArray) -> None:
    """Refuse a row whose columns do not rise. cuSPARSE would give wrong sums and products for it."""
    falls = np.zeros(len(indices) + 1, bool)
    falls[1:-1] = indices[1:] <= indices[:-1]
    falls[indptr] = False
    if (at := _first(falls)) is not None:
        before, column = indices[at - 1 : at + 1]
        fault = "twice" if column == before else f"after column {before}"
        raise ArgumentError(
            f"row {_row_of(at, indptr)} has column {column} {fault}, at indices[{at}]; a row's columns "
            f"must rise. CSR.from_scipy sorts them, and adds up repeats"
        )


def _first(flags: HostArray) -> int | None:
    return int(flags.argmax()) if flags.any() else None


def _row_of(at: int, indptr: HostArray) -> int:
    return int(np.searchsorted(indptr, at, "right")) - 1

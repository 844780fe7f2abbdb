"""The operations of `_devices.Reference` on a GPU: the sequences of calls that cuSPARSE asks for."""

from __future__ import annotations

from ctypes import byref, c_size_t
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cydnn._calls.companion import Opaque, Work
from cydnn._calls.families.blas import CUDA_TYPES
from cydnn._calls.generated import cusparse as c
from cydnn._kernels.arrays import vector
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.errors import StateError
from cydnn.runtime.layouts import Ints
from cydnn.sparse._devices import Dense, Device, Product
from cydnn.sparse._storage import FLOATS, Stored, blank

if TYPE_CHECKING:
    from cydnn.descriptors.handle import Handle

_TYPES = {np.dtype(name): CUDA_TYPES[name] for name in FLOATS}
_INDICES = c.CUSPARSE_INDEX_32I, c.CUSPARSE_INDEX_32I, c.CUSPARSE_INDEX_BASE_ZERO
_AS_IS = c.CUSPARSE_OPERATION_NON_TRANSPOSE
_SUMS: dict[str, Any] = {
    "float32": (c.cusparseScsrgeam2_bufferSizeExt, c.cusparseScsrgeam2),
    "float64": (c.cusparseDcsrgeam2_bufferSizeExt, c.cusparseDcsrgeam2),
}
_MOST_PLANS = 16
_CHUNK = 0.2  # the share of its terms that a frugal product holds at once


class _Plan(NamedTuple):
    """What a product with a dense operand keeps from call to call.

    cuSPARSE may note what it has learnt of a in the descriptor and the buffer, so no two share them.
    """

    run: Any
    point: Any
    operations: Ints
    algorithm: int
    a: Opaque
    x: Opaque
    y: Opaque
    buffer: DeviceArray


def _scalar(value: float, dtype: np.dtype[Any]) -> bytes:
    return np.array(value, dtype).tobytes()


def _describe(dense: Dense, dtype: np.dtype[Any], address: int) -> Opaque:
    rows, columns, row_major = dense
    ld, order = (columns, c.CUSPARSE_ORDER_ROW) if row_major else (rows, c.CUSPARSE_ORDER_COL)
    return c.cusparseCreateDnMat(rows, columns, ld, address, _TYPES[dtype], order)


class Cusparse(Device):
    """On a GPU."""

    def __init__(self, work: Work, handle: Handle) -> None:
        self.work, self.handle, self.library = work, handle, work.companion("cusparse")

    def _matrix(self, a: Stored, write: bool = False) -> Opaque:
        indptr, indices, data = self.addresses(a, write)
        sizes = a.shape[0], a.shape[1], a.nnz
        return c.cusparseCreateCsr(*sizes, indptr, indices, data, *_INDICES, _TYPES[a.dtype])

    def _older(self, a: Stored, write: bool = False) -> tuple[int, int, int]:
        """The addresses in the order of the functions that take no descriptor of them."""
        indptr, indices, data = self.addresses(a, write)
        return data, indptr, indices

    def _buffer(self, nbytes: int) -> int:
        """Memory that lasts as long as the work. It is never NULL, which would ask for a size."""
        return self.work.address(vector(self.handle, np.uint8, max(nbytes, 1)), "a buffer", True)

    def _uncounted(
        self, shape: Ints, dtype: np.dtype[Any], indptr: DeviceArray | None = None
    ) -> Stored:
        if self.work.capturing:
            raise StateError("counting the result's values waits for the GPU, and a capture cannot")
        return blank(self.handle, shape, dtype, 0, indptr)

    def _counted(self, uncounted: Stored, descriptor: Opaque) -> Stored:
        """Make room for as many values as the descriptor now says, and point it to that."""
        nnz = c.cusparseSpMatGetSize(descriptor)[2]
        found = blank(self.handle, uncounted.shape, uncounted.dtype, nnz, uncounted.indptr)
        if nnz:
            c.cusparseCsrSetPointers(descriptor, *self.addresses(found, True))
        return found

    def from_dense(self, dense: Dense, dtype: np.dtype[Any], address: int) -> Stored:
        found = self._uncounted(dense[:2], dtype)
        source, to = _describe(dense, dtype, address), self._matrix(found, True)
        arguments = self.library, source, to, c.CUSPARSE_DENSETOSPARSE_ALG_DEFAULT
        buffer = self._buffer(c.cusparseDenseToSparse_bufferSize(*arguments))
        c.cusparseDenseToSparse_analysis(*arguments, buffer)
        found = self._counted(found, to)
        if not found.nnz:
            return blank(self.handle, found.shape, dtype, 0)
        c.cusparseDenseToSparse_convert(*arguments, buffer)
        return found

    def to_dense(self, a: Stored, dense: Dense, address: int) -> None:
        to = _describe(dense, a.dtype, address)
        arguments = self.library, self._matrix(a), to, c.CUSPARSE_SPARSETODENSE_ALG_DEFAULT
        buffer = self._buffer(c.cusparseSparseToDense_bufferSize(*arguments))
        c.cusparseSparseToDense(*arguments, buffer)

    def transpose(self, a: Stored) -> Stored:
        found = blank(self.handle, a.shape[::-1], a.dtype, a.nnz)
        arguments: Any = (
            *(self.library, *a.shape, a.nnz, *self._older(a), *self._older(found, True)),
            *(_TYPES[a.dtype], c.CUSPARSE_ACTION_NUMERIC, c.CUSPARSE_INDEX_BASE_ZERO),
            c.CUSPARSE_CSR2CSC_ALG1,
        )
        arguments += (self._buffer(c.cusparseCsr2cscEx2_bufferSize(*arguments)),)
        c.cusparseCsr2cscEx2(*arguments)
        return found

    def add(self, a: Stored, b: Stored, alpha: float, beta: float) -> Stored:
        size, run = _SUMS[a.dtype.name]
        found, general = self._uncounted(a.shape, a.dtype), c.cusparseCreateMatDescr()
        indptr = self.addresses(found, True)[0]
        start, left, right = (self.library, a.shape[0], a.shape[1]), self._older(a), self._older(b)
        terms = (
            *(_scalar(alpha, a.dtype), general, a.nnz, *left),
            *(_scalar(beta, a.dtype), general, b.nnz, *right),
        )
        buffer = self._buffer(size(*start, *terms, general, None, indptr, None))
        nnz = c.cusparseXcsrgeam2Nnz(
            *start, general, a.nnz, *left[1:], general, b.nnz, *right[1:], general, indptr, buffer
        )
        found = blank(self.handle, a.shape, a.dtype, nnz, found.indptr)
        run(*start, *terms, general, *self._older(found, True), buffer)
        return found

    def sparse_product(self, a: Stored, b: Stored, alpha: float, frugal: bool) -> Stored:
        indptr = vector(self.handle, np.int32, a.shape[0] + 1)
        found = self._uncounted((a.shape[0], b.shape[1]), a.dtype, indptr)
        to, state = self._matrix(found, True), c.cusparseSpGEMM_createDescr()
        algorithm = c.CUSPARSE_SPGEMM_ALG3 if frugal else c.CUSPARSE_SPGEMM_DEFAULT
        arguments = (
            *(self.library, _AS_IS, _AS_IS, _scalar(alpha, a.dtype), self._matrix(a), self._matrix(b)),
            *(_scalar(0, a.dtype), to, _TYPES[a.dtype], algorithm, state),
        )
        first, second, third = c_size_t(), c_size_t(), c_size_t()
        c.cusparseSpGEMM_workEstimation(*arguments, byref(first), None)
        c.cusparseSpGEMM_workEstimation(*arguments, byref(first), self._buffer(first.value))
        if frugal:
            chunked = *arguments, _CHUNK, byref(third)
            c.cusparseSpGEMM_estimateMemory(*chunked, None, None)
            c.cusparseSpGEMM_estimateMemory(*chunked, self._buffer(third.value), byref(second))
        else:
            c.cusparseSpGEMM_compute(*arguments, byref(second), None)
        c.cusparseSpGEMM_compute(*arguments, byref(second), self._buffer(second.value))
        found = self._counted(found, to)
        if not found.nnz:
            return blank(self.handle, found.shape, a.dtype, 0)
        c.cusparseSpGEMM_copy(*arguments)
        return found

    def dense_product(
        self,
        a: Stored,
        kept: dict[Any, Any],
        product: Product,
        x: int,
        y: int,
        alpha: float,
        beta: float,
    ) -> None:
        # The handle's lock keeps other threads off a plan, so each handle has its own.
        key, dtype = (id(self.library), product), a.dtype
        factors = _scalar(alpha, dtype), _scalar(beta, dtype)
        self.addresses(a)
        plan = kept.get(key)
        if plan is None:
            if len(kept) >= _MOST_PLANS:
                kept.clear()
            plan = kept[key] = self._plan(a, product, x, y, factors)
        if self.work.capturing:
            self.handle._pin((a, plan))
        plan.point(plan.x, x)
        plan.point(plan.y, y)
        plan.run(
            *(self.library, *plan.operations, factors[0], plan.a, plan.x, factors[1], plan.y),
            *(_TYPES[dtype], plan.algorithm, self.work.address(plan.buffer, "a buffer", True)),
        )

    def _plan(self, a: Stored, product: Product, x: int, y: int, factors: tuple[bytes, bytes]) -> _Plan:
        operations: Ints = (c.CUSPARSE_OPERATION_TRANSPOSE if product.transposed else _AS_IS,)
        operands, matrix = ((product.x, x), (product.y, y)), self._matrix(a)
        functions: Any
        algorithm: int
        if product.x.columns == 1:
            functions = c.cusparseSpMV_bufferSize, c.cusparseSpMV, c.cusparseDnVecSetValues
            algorithm = c.CUSPARSE_SPMV_ALG_DEFAULT
            source, to = (c.cusparseCreateDnVec(v.rows, at, _TYPES[a.dtype]) for v, at in operands)
        else:
            functions = c.cusparseSpMM_bufferSize, c.cusparseSpMM, c.cusparseDnMatSetValues
            by_rows = product.x.row_major and not product.transposed
            algorithm = c.CUSPARSE_SPMM_CSR_ALG2 if by_rows else c.CUSPARSE_SPMM_ALG_DEFAULT
            source, to = (_describe(dense, a.dtype, at) for dense, at in operands)
            operations += (_AS_IS,)
        size, run, point = functions
        terms = factors[0], matrix, source, factors[1], to
        nbytes = size(self.library, *operations, *terms, _TYPES[a.dtype], algorithm)
        buffer = vector(self.handle, np.uint8, max(nbytes, 1))
        return _Plan(run, point, operations, algorithm, matrix, source, to, buffer)

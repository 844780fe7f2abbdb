"""`CSR`, and the sums and products of such matrices."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, cast, overload

import numpy as np

from cydnn import ops
from cydnn._calls.companion import Work
from cydnn._calls.generated.cusparse import CUSPARSE_STATUS_INSUFFICIENT_RESOURCES
from cydnn._calls.operands import operands, repacked, spec
from cydnn.runtime.arguments import check_number
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.dtypes import as_dtype, as_element
from cydnn.runtime.errors import (
    ArgumentError,
    ArgumentTypeError,
    ArrayIndexError,
    CusparseError,
    OutOfMemoryError,
    named,
)
from cydnn.runtime.layouts import Ints, Layout
from cydnn.sparse import _dense, _storage
from cydnn.sparse._dense import device_for
from cydnn.sparse._storage import Stored, blank, uploaded
from cydnn.typing import Array, DTypeLike, HostArray, IntsLike, Out

if TYPE_CHECKING:
    import scipy.sparse

    from cydnn._calls.extents import Snapshot
    from cydnn.descriptors.handle import Handle

Span: TypeAlias = int | slice
_ON_HOST = np.ndarray, list, tuple, range


class CSR:
    """A matrix of float32 or float64 in compressed sparse rows, on one device.

    Row i has the values `data[indptr[i]:indptr[i + 1]]`. The three arrays are NumPy arrays, lists, or
    any library's arrays on the device. They are copied, and the structure is checked on the host.

    Parameters
    ----------
    data
        The stored values, row after row.
    indices
        The column of each value. Within a row they must rise.
    indptr
        Where each row starts in `data`, and then where the last one ends.
    shape
        The numbers of rows and of columns.
    """

    __array_ufunc__ = None  # NumPy's and CuPy's arrays then leave `x @ a` to us
    __iter__ = None  # else Python would iterate through __getitem__

    def __init__(
        self,
        data: Array | Sequence[float],
        indices: Array | Sequence[float],
        indptr: Array | Sequence[float],
        shape: IntsLike,
        *,
        handle: Handle | None = None,
    ) -> None:
        with named("CSR"):
            shape = _storage.matrix_shape(shape)
            given = {"data": data, "indices": indices, "indptr": indptr}
            on_device = (None if isinstance(x, _ON_HOST) else x for x in given.values())
            handle, *found = operands("CSR", handle, tuple(given), *on_device)
            data, *structure = (
                _own(handle, *each) for each in zip(given, given.values(), found, strict=True)
            )
            indices, indptr = (x.to_host() if isinstance(x, DeviceArray) else x for x in structure)
            _storage.check_type("data", data.dtype)
            _storage.check_structure(shape, indptr, indices, data.shape)
            _storage.check_order(indptr, indices)
            if not isinstance(data, DeviceArray):
                data = uploaded(handle, data, data.dtype.name)
            places = [uploaded(handle, x.astype(np.int32, copy=False)) for x in (indptr, indices)]
        self._stored = Stored(shape, places[0], places[1], data)
        self._plans: dict[Any, Any] = {}

    @classmethod
    def _of(cls, stored: Stored) -> Self:
        matrix = cls.__new__(cls)
        matrix._stored, matrix._plans = stored, {}
        return matrix

    @classmethod
    def from_dense(cls, x: Array, *, handle: Handle | None = None) -> Self:
        """The elements of a dense matrix that are not 0.

        Parameters
        ----------
        x
            A matrix on the device, in float32 or float64.
        """
        with named("CSR.from_dense"):
            return cls._of(_dense.from_dense("CSR.from_dense", x, handle))

    @classmethod
    def from_scipy(
        cls,
        matrix: scipy.sparse.sparray | scipy.sparse.spmatrix,
        dtype: DTypeLike | None = None,
        *,
        handle: Handle | None = None,
    ) -> Self:
        """A copy of a SciPy matrix. Columns are sorted, and repeats added up.

        Parameters
        ----------
        matrix
            A sparse array or matrix of any of SciPy's formats.
        dtype
            float32 or float64. By default it is the matrix's own type, which must then be one of those.
        """
        with named("CSR.from_scipy"):
            if not type(matrix).__module__.startswith("scipy.sparse"):
                raise ArgumentTypeError(f"expected a SciPy sparse matrix, not {type(matrix).__name__}")
            shape = _storage.matrix_shape(matrix.shape)
            dtype = matrix.dtype if dtype is None else as_dtype(dtype)
            _storage.check_type("the matrix" if dtype is matrix.dtype else "dtype", dtype)
            if matrix.dtype.kind == "c":
                raise ArgumentTypeError(f"the matrix is {matrix.dtype}, and must be real")
            rows = matrix.tocsr()
            # SciPy takes a malformed structure, and then runs off the ends of its arrays.
            _storage.check_structure(shape, rows.indptr, rows.indices, rows.data.shape)
            rows = type(rows)((rows.data.astype(dtype), rows.indices.copy(), rows.indptr.copy()), shape)
            rows.sum_duplicates()
        return cls(rows.data, rows.indices, rows.indptr, shape, handle=handle)

    def to_dense(self, *, out: Out | None = None, handle: Handle | None = None) -> Out:
        """The whole matrix, with its zeros."""
        with named("CSR.to_dense"):
            return cast(Out, _dense.to_dense("CSR.to_dense", self._stored, out, handle))

    def to_scipy(self) -> scipy.sparse.csr_array:
        """A copy on the host, as a `scipy.sparse.csr_array`."""
        from scipy.sparse import csr_array

        return csr_array(tuple(x.to_host() for x in (self.data, self.indices, self.indptr)), self.shape)

    @property
    def shape(self) -> Ints:
        return self._stored.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._stored.dtype

    @property
    def device(self) -> int | str:
        """A GPU's number, or "cpu"."""
        return self.data.device

    @property
    def nnz(self) -> int:
        """How many values are stored. Some of them may be 0."""
        return self._stored.nnz

    @property
    def data(self) -> DeviceArray:
        """The stored values themselves, which may be written."""
        return self._stored.data

    @property
    def indices(self) -> DeviceArray:
        """Each value's column, in int32. It must not be written."""
        return self._stored.indices

    @property
    def indptr(self) -> DeviceArray:
        """Where each row starts and the last ends, in int32. It must not be written."""
        return self._stored.indptr

    def count_nonzero(self, *, handle: Handle | None = None) -> int:
        """How many of the stored values are not 0."""
        with named("CSR.count_nonzero"):
            return int(ops.count_nonzero(self.data, handle=handle).to_host())

    def transpose(self, *, handle: Handle | None = None) -> Self:
        """The transpose, as a new matrix."""
        with named("CSR.transpose"):
            handle = _handle("CSR.transpose", handle, self)
            return self._of(_transposed("CSR.transpose", handle, self._stored))

    def slice(self, rows: Span, columns: Span = slice(None), *, handle: Handle | None = None) -> Self:
        """A copy of `self[rows, columns]`.

        Parameters
        ----------
        rows, columns
            Each is a slice with a step of 1, or an int for one. The result always has two axes.
        """
        with named("CSR.slice"):
            handle = _handle("CSR.slice", handle, self)
            down, across = _span(rows, self.shape[0], "rows"), _span(columns, self.shape[1], "columns")
            part = _rows(handle, self._stored, down)
            if len(across) < self.shape[1]:
                part = _rows(handle, _transposed("CSR.slice", handle, part), across)
                part = _transposed("CSR.slice", handle, part)
            return self._of(part)

    def __getitem__(self, index: Span | tuple[Span, ...]) -> Self:
        if isinstance(index, tuple) and len(index) not in (1, 2):
            raise ArrayIndexError(f"a CSR takes one or two indices, not {len(index)}")
        return self.slice(*index) if isinstance(index, tuple) else self.slice(index)

    def __add__(self, other: CSR) -> CSR:
        return add(self, other)

    def __sub__(self, other: CSR) -> CSR:
        return add(self, other, beta=-1.0)

    @overload
    def __matmul__(self, other: CSR) -> CSR: ...
    @overload
    def __matmul__(self, other: Array) -> DeviceArray: ...
    def __matmul__(self, other: CSR | Array) -> CSR | DeviceArray:
        return matmul(self, other)

    def __rmatmul__(self, other: Array) -> DeviceArray:
        return matmul(other, self)

    def __repr__(self) -> str:
        return f"<CSR {self.shape} of {self.dtype} with {self.nnz:,} values, device={self.device!r}>"


def _own(
    handle: Handle, name: str, array: object, snapshot: Snapshot | None
) -> DeviceArray | HostArray:
    """A copy of an array on the device, or one on the host as NumPy's."""
    if snapshot is not None:
        return repacked(handle, array, spec(Layout.packed(*snapshot.layout[:2])))
    if array is None:
        raise ArgumentTypeError(f"{name}: expected an array, not None")
    try:
        return np.asarray(array)
    except ValueError as error:
        raise ArgumentError(f"{name}: {error}") from None


def _handle(name: str, handle: Handle | None, a: CSR) -> Handle:
    return cast("Handle", operands(name, handle, ("the matrix",), a.data)[0])


def _span(index: Span, size: int, name: str) -> range:
    try:
        if not isinstance(index, slice):
            index = range(size)[operator.index(index)]
            return range(index, index + 1)
        span = range(size)[index]
    except IndexError:
        raise ArrayIndexError(f"the index {index} is outside the {size} {name}") from None
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"{name} must be an int or a slice, not {index!r:.60}") from None
    if span.step != 1:
        raise ArgumentError(f"a slice of the {name} must have a step of 1, not {span.step}")
    return range(span.start, span.start + len(span))


def _rows(handle: Handle, a: Stored, span: range) -> Stored:
    stream = handle.stream
    indptr = a.indptr[span.start : span.stop + 1].to_host(stream=stream)
    indices, data = (x[indptr[0] : indptr[-1]].copy(stream=stream) for x in (a.indices, a.data))
    return Stored((len(span), a.shape[1]), uploaded(handle, indptr - indptr[0]), indices, data)


def _transposed(name: str, handle: Handle, a: Stored) -> Stored:
    if not a.nnz:
        return blank(handle, a.shape[::-1], a.dtype, 0)
    with Work(name, handle) as work:
        return device_for(work, handle).transpose(a)


def _factor(name: str, value: float, dtype: np.dtype[Any]) -> float:
    if type(value) is float and abs(value) < 1e38:
        return value
    check_number(value, name)
    with named(name):
        return float(as_element(value, dtype))


def _check_alike(a: CSR, b: CSR) -> None:
    for name, matrix in ("a", a), ("b", b):
        if not isinstance(matrix, CSR):
            raise ArgumentTypeError(
                f"{name}: expected a CSR, not {type(matrix).__name__}; CSR.from_dense and "
                f"CSR.from_scipy make one"
            )
    if a.dtype != b.dtype:
        raise ArgumentTypeError(f"a is {a.dtype} and b is {b.dtype}; convert one of them")
    if a.device != b.device:
        raise ArgumentError(f"a is on the device {a.device!r}, and b on {b.device!r}")


def add(a: CSR, b: CSR, *, alpha: float = 1.0, beta: float = 1.0, handle: Handle | None = None) -> CSR:
    """alpha * a + beta * b. It stores a value wherever one of them does, even if that is 0.

    Parameters
    ----------
    a, b
        Two `CSR` matrices of one shape and type, on one device.
    alpha, beta
        The numbers that scale them.
    """
    with named("add"):
        _check_alike(a, b)
        if a.shape != b.shape:
            raise ArgumentError(f"a has the shape {a.shape}, and b {b.shape}")
        alpha, beta = _factor("alpha", alpha, a.dtype), _factor("beta", beta, a.dtype)
        handle = _handle("add", handle, a)
        if a.nnz and b.nnz:
            with Work("add", handle) as work:
                return CSR._of(device_for(work, handle).add(a._stored, b._stored, alpha, beta))
        only, factor = (a, alpha) if a.nnz else (b, beta)
        return CSR._of(only._stored._replace(data=ops.multiply(only.data, factor, handle=handle)))


@overload
def matmul(a: CSR, b: CSR, *, alpha: float = 1.0, handle: Handle | None = None) -> CSR: ...
@overload
def matmul(
    a: CSR,
    b: Array,
    *,
    beta: float = 0.0,
    out: Out | None = None,
    alpha: float = 1.0,
    handle: Handle | None = None,
) -> Out: ...
@overload
def matmul(
    a: Array,
    b: CSR,
    *,
    beta: float = 0.0,
    out: Out | None = None,
    alpha: float = 1.0,
    handle: Handle | None = None,
) -> Out: ...
def matmul(
    a: CSR | Array,
    b: CSR | Array,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: Array | None = None,
    handle: Handle | None = None,
) -> CSR | Array:
    """alpha * (a @ b) + beta * out.

    The result is column-major if the dense operand is. If both are sparse, so is the result: it stores
    a value wherever a term falls, and there is no `out`.

    Parameters
    ----------
    a, b
        One is a `CSR`. The other is a dense vector or matrix of the same type, or a `CSR` too.
    alpha, beta
        The factors of the product, and of what `out` held before. A `beta` that is not 0 needs `out`.
    """
    with named("matmul"):
        on_left = not isinstance(a, CSR)
        matrix, other = (b, a) if on_left else (a, b)
        if not isinstance(matrix, CSR):
            raise ArgumentTypeError("neither a nor b is a CSR; for dense arrays, use blas.matmul")
        alpha, beta = _factor("alpha", alpha, matrix.dtype), _factor("beta", beta, matrix.dtype)
        if beta and out is None:
            raise ArgumentError(f"beta is {beta}, and there is no out to add to; pass out=")
        if not isinstance(other, CSR):
            stored, kept = matrix._stored, matrix._plans
            return _dense.product(stored, kept, other, on_left, alpha, beta, out, handle)
        a, b = matrix, other
        _check_alike(a, b)
        if out is not None:
            raise ArgumentError("the product of two CSRs is a new CSR, so there can be no out")
        if a.shape[1] != b.shape[0]:
            raise _dense.mismatch(a.shape, b.shape)
        return CSR._of(_sparse_product(_handle("matmul", handle, a), a._stored, b._stored, alpha))


def _sparse_product(handle: Handle, a: Stored, b: Stored, alpha: float) -> Stored:
    def attempt(frugal: bool) -> Stored:
        with Work("matmul", handle) as work:
            return device_for(work, handle).sparse_product(a, b, alpha, frugal)

    if not (a.nnz and b.nnz):
        return blank(handle, (a.shape[0], b.shape[1]), a.dtype, 0)
    try:
        return attempt(False)
    except OutOfMemoryError:
        pass
    except CusparseError as error:
        if error.status != CUSPARSE_STATUS_INSUFFICIENT_RESOURCES:
            raise
    return attempt(True)

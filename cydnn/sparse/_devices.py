"""What the two devices do for `cydnn.sparse`, and how the reference device does it.

The operands are checked and of one type, and each sparse one stores at least one value.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cydnn._calls.companion import Work
from cydnn.reference import sparse
from cydnn.runtime.layouts import Ints, Layout
from cydnn.sparse._storage import Stored, check_count, uploaded
from cydnn.typing import HostArray

if TYPE_CHECKING:
    from cydnn.descriptors.handle import Handle


class Dense(NamedTuple):
    """A matrix with no gaps."""

    rows: int
    columns: int
    row_major: bool

    def at(self, address: int, dtype: np.dtype[Any]) -> HostArray:
        strides = (self.columns, 1) if self.row_major else (1, self.rows)
        return Layout(dtype, (self.rows, self.columns), strides).at(address)


class Product(NamedTuple):
    """y = a x, or a' x if `transposed`, for a sparse a. Both dense matrices are in one order."""

    transposed: bool
    x: Dense
    y: Dense


class Device:
    """One operation, inside its `Work`."""

    def __init__(self, work: Work, handle: Handle) -> None:
        self.work, self.handle = work, handle

    def addresses(self, a: Stored, write: bool = False) -> tuple[int, int, int]:
        address = self.work.address
        return (
            address(a.indptr, "the sparse matrix", write),
            address(a.indices, "the sparse matrix", write),
            address(a.data, "the sparse matrix", write),
        )


class Reference(Device):
    """In NumPy."""

    def _entries(self, a: Stored) -> sparse.Entries:
        arrays = zip(a[1:], self.addresses(a), strict=True)
        return sparse.Entries.of_csr(*(array.layout.at(address) for array, address in arrays))

    def _stored(self, entries: sparse.Entries, shape: Ints, dtype: np.dtype[Any]) -> Stored:
        indptr, indices, data = entries.to_csr(shape)
        check_count(len(data))
        structure = uploaded(self.handle, indptr), uploaded(self.handle, indices)
        return Stored(shape, *structure, uploaded(self.handle, data, dtype))

    def from_dense(self, dense: Dense, dtype: np.dtype[Any], address: int) -> Stored:
        return self._stored(sparse.Entries.of_dense(dense.at(address, dtype)), dense[:2], dtype)

    def to_dense(self, a: Stored, dense: Dense, address: int) -> None:
        """Write a's values into a matrix of zeros."""
        rows, columns, values = self._entries(a)
        dense.at(address, a.dtype)[rows, columns] = values

    def transpose(self, a: Stored) -> Stored:
        return self._stored(self._entries(a).transposed(), a.shape[::-1], a.dtype)

    @np.errstate(all="ignore")
    def add(self, a: Stored, b: Stored, alpha: float, beta: float) -> Stored:
        total = sparse.add(self._entries(a).scaled(alpha), self._entries(b).scaled(beta))
        return self._stored(total, a.shape, a.dtype)

    @np.errstate(all="ignore")
    def sparse_product(self, a: Stored, b: Stored, alpha: float, frugal: bool) -> Stored:
        """alpha * a b. If `frugal`, it takes longer and less memory."""
        terms = sparse.product(self._entries(a), self._entries(b))
        return self._stored(terms.scaled(alpha), (a.shape[0], b.shape[1]), a.dtype)

    @np.errstate(all="ignore")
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
        """y = alpha * the product + beta * y. `kept` is a dict that lives as long as a."""
        entries = self._entries(a).transposed() if product.transposed else self._entries(a)
        found = sparse.dense_product(entries, product.y.rows, product.x.at(x, a.dtype))
        out = product.y.at(y, a.dtype)
        out[...] = alpha * found + (beta * out if beta else 0)

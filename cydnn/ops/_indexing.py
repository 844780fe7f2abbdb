"""Reading and writing at indices. One that is out of range is left out, and reported later."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING

import numpy as np

from cydnn._kernels.arrays import calling, check_kind, check_shape, new, sums_type, target, target_like
from cydnn._kernels.copying import assign, fill_value, writing
from cydnn._kernels.formula import Formula
from cydnn._kernels.parts import Part
from cydnn._kernels.symbols import KINDS, WHOLE, kind_of, scattered, shifted, within
from cydnn.ops._elementwise import where
from cydnn.runtime.arguments import as_axis
from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.runtime.layouts import Ints, as_int
from cydnn.typing import Array, DTypeLike, Out

if TYPE_CHECKING:
    from cydnn._kernels.symbols import Symbol
    from cydnn.descriptors.handle import Handle
    from cydnn.runtime.arrays import DeviceArray


class Indexed:
    """The formulas of one function. Where it `wraps`, a negative index counts from the end."""

    def __init__(self, name: str, *, wraps: bool = True, adds: bool = False) -> None:
        def place(
            index: Symbol, size: Symbol, step: Symbol, skipped: Symbol | None = None
        ) -> tuple[Symbol, Symbol]:
            valid = within(index, -size if wraps else 0, size, skipped is None or index != skipped)
            return where(index < 0, index + size, index) * step, valid

        self.read = Formula(
            lambda table, index, size, step: shifted(table, *place(index, size, step)),
            name=name,
            follows=0,
        )
        self.write = Formula(
            lambda values, index, size, step, skipped=None: scattered(
                values, *place(index, size, step, skipped), adds
            ),
            name=name,
        )


def _spread(table: Part, indices: Part, axis: int) -> tuple[Ints, Part, Part]:
    """The shape in which the indices' axes stand for `axis`, and the two operands within it."""
    check_kind("the indices", indices, WHOLE)
    (_, sizes, steps), rank = table.layout, len(indices.shape)
    shape = *sizes[:axis], *indices.shape, *sizes[axis + 1 :]
    seen = table.table(shape, (*steps[:axis], *[0] * rank, *steps[axis + 1 :]))
    return shape, seen, indices.reshaped(indices.shape + (1,) * (len(sizes) - axis - 1))


def _take(
    function: str,
    formulas: Indexed,
    x: Array,
    indices: Array,
    axis: int,
    out: Out | None,
    handle: Handle | None,
) -> Out:
    with calling(function, handle, x=x, indices=indices, out_=out) as (handle, table, index, _):
        axis = as_axis(axis, "axis", table.shape)
        shape, seen, index = _spread(table, index, axis)
        to = target(handle, out, table.dtype, shape)
        return formulas.read(
            seen, index, table.shape[axis], table.layout.strides[axis], out=to, handle=handle
        )


def _add(
    handle: Handle | None,
    formulas: Indexed,
    to: Part[Out],
    start: Part | float,
    axis: int,
    index: Part,
    source: Part,
    *skipped: int,
) -> Out:
    """to = start, plus the rows of `source` at the indices. The sums have at least 32 bits."""
    check_shape("the source", source, _spread(to, index, axis)[0])
    if KINDS.index(kind_of(to.dtype)) < max(KINDS.index(kind_of(source.dtype)), KINDS.index(WHOLE)):
        raise ArgumentTypeError(f"an array of {to.dtype} cannot hold sums of {source.dtype}")
    with writing(handle, to, sums_type(to.dtype), "NCHW", index, source) as total:
        if not (isinstance(start, Part) and start.array is total.array):
            assign(handle, total, start)
        _, seen, spread = _spread(total, index, axis)
        size, step = total.shape[axis], total.layout.strides[axis]
        formulas.write(source, spread, size, step, *skipped, out=seen, handle=handle)
    return to.array


_TAKE, _INDEX_ADD = Indexed("take"), Indexed("index_add", adds=True)
_TAKE_ALONG, _PUT_ALONG = Indexed("take_along_axis"), Indexed("put_along_axis")
_EMBEDDING = Indexed("embedding", wraps=False)
_EMBEDDING_BACKWARD = Indexed("embedding_backward", wraps=False, adds=True)


def take(
    x: Array, indices: Array, axis: int = 0, *, out: Out | None = None, handle: Handle | None = None
) -> Out:
    """The entries of x along an axis at `indices`, whose axes take that axis's place.

    Parameters
    ----------
    indices
        An array of ints, of any shape. A negative one counts from the end.
    axis
        The one axis of x that is indexed.
    """
    return _take("take", _TAKE, x, indices, axis, out, handle)


def index_add(
    x: Array,
    axis: int,
    indices: Array,
    source: Array,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """x with `source` added at `indices` along an axis: from zeros, the gradient of `take`.

    Repeated indices add up, in an order that may differ from run to run. `out` may be x.

    Parameters
    ----------
    axis
        The one axis of x that is indexed.
    indices
        An array of ints, of any shape. A negative one counts from the end.
    source
        The values to add, in the shape that `take(x, indices, axis)` has.
    """
    arrays = {"x": x, "indices": indices, "source": source, "out_": out}
    with calling("index_add", handle, **arrays) as (handle, start, index, added, _):
        to = target_like(handle, out, start, start.dtype)
        return _add(handle, _INDEX_ADD, to, start, as_axis(axis, "axis", start.shape), index, added)


def embedding(
    input: Array, weight: Array, *, out: Out | None = None, handle: Handle | None = None
) -> Out:
    """The rows of a table, looked up by their numbers.

    Parameters
    ----------
    input
        An array of ints of any shape, each from 0 to the number of rows less one.
    weight
        The table (rows, E). The result has the shape of `input`, and then E.
    """
    return _take("embedding", _EMBEDDING, weight, input, 0, out, handle)


def embedding_backward(
    grad_output: Array,
    input: Array,
    num_embeddings: int,
    padding_idx: int | None = None,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The gradient of `embedding` by its weight, as (num_embeddings, E).

    Parameters
    ----------
    input
        The indices that `embedding` was given.
    num_embeddings
        The number of rows in the table.
    padding_idx
        A row whose gradient stays 0. A negative one counts from the end.
    """
    arrays = {"grad_output": grad_output, "input": input, "out_": out}
    with calling("embedding_backward", handle, **arrays) as (handle, dy, index, _):
        rows = as_int(num_embeddings, "num_embeddings")
        if padding_idx is not None and not -rows <= as_int(padding_idx, "padding_idx") < rows:
            raise ArgumentError(f"padding_idx {padding_idx} is not among the {rows} rows")
        to = target(handle, out, dy.dtype, (rows, *dy.shape[len(index.shape) :]))
        skipped = [] if padding_idx is None else [int(padding_idx) % rows]
        return _add(handle, _EMBEDDING_BACKWARD, to, 0, 0, index, dy, *skipped)


def _along(table: Part, index: Part, axis: int) -> tuple[Ints, Part, int, int]:
    """The shape of the places, the table without its axis, and that axis's size and stride."""
    check_kind("the indices", index, WHOLE)
    axis, (_, sizes, steps) = as_axis(axis, "axis", table.shape), table.layout
    if len(index.shape) != len(sizes):
        raise ArgumentError(f"the indices {index.shape} must have as many axes as x {sizes}")
    seen = table.table((*sizes[:axis], 1, *sizes[axis + 1 :]), steps)
    shape = tuple(a if b == 1 else b for a, b in zip(seen.shape, index.shape, strict=True))
    if not _broadcasts(seen.shape, shape):
        raise ArgumentError(
            f"but for axis {axis}, the indices {index.shape} must broadcast with x {sizes}"
        )
    return shape, seen, sizes[axis], steps[axis]


def _broadcasts(shape: Ints, to: Ints) -> bool:
    sizes = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(a in (1, b) for a, b in sizes)


def take_along_axis(
    x: Array, indices: Array, axis: int = -1, *, out: Out | None = None, handle: Handle | None = None
) -> Out:
    """x at `indices` along an axis, and on the other axes at each index's own place, as in NumPy.

    Parameters
    ----------
    indices
        An array of ints with as many axes as x. Except along `axis`, it broadcasts with x. A negative
        index counts from the end.
    axis
        The one axis of x that is indexed.
    """
    with calling("take_along_axis", handle, x=x, indices=indices, out_=out) as (
        handle,
        table,
        index,
        _,
    ):
        shape, seen, *place = _along(table, index, axis)
        to = target(handle, out, table.dtype, shape)
        return _TAKE_ALONG.read(seen, index, *place, out=to, handle=handle)


def put_along_axis(
    x: Array, indices: Array, values: Array | float, axis: int = -1, *, handle: Handle | None = None
) -> None:
    """Write `values` into x, at the places that `take_along_axis` reads.

    Parameters
    ----------
    x
        The array that is changed in place.
    indices
        An array of ints with as many axes as x. If an index repeats, any of its values may be the one
        that stays.
    values
        A number, or an array that broadcasts to those places.
    axis
        The one axis of x that is indexed.
    """
    with calling("put_along_axis", handle, x=x, indices=indices) as (handle, table, index):
        if table.layout.overlaps:
            raise ArgumentError(f"the elements of x overlap: {table.layout}")
        shape, seen, *place = _along(table, index, axis)
        if isinstance(values, (numbers.Real, np.generic)):
            values = fill_value(values, table)
        elif not _broadcasts(given := Part.of(values, "values").shape, shape):
            raise ArgumentError(f"values {given} must broadcast to the places {shape} of the indices")
        _PUT_ALONG.write(values, index, *place, out=seen, handle=handle)


_one_hot: Formula[Symbol] = Formula(
    lambda index, column, size: within(index, 0, size) & (index == column), name="one_hot"
)


def one_hot(
    input: Array, num_classes: int, *, dtype: DTypeLike = "int64", handle: Handle | None = None
) -> DeviceArray:
    """A new last axis that is 1 at each index of `input`, and else 0.

    Parameters
    ----------
    input
        An array of ints, each from 0 to `num_classes` less one.
    num_classes
        The size of the new axis.
    dtype
        The result's type.
    """
    with calling("one_hot", handle, input=input) as (handle, index):
        check_kind("input", index, WHOLE)
        size = as_int(num_classes, "num_classes")
        to: Part[DeviceArray] = new(handle, as_dtype(dtype), (*index.shape, size))
        return _one_hot(index[..., None], Part.positions((size,)), size, out=to, handle=handle)

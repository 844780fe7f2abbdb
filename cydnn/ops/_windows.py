"""Sliding windows over any number of spatial axes, as formulas: im2col, col2im and smoothing."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import and_
from typing import TYPE_CHECKING, Any, NamedTuple

from cydnn._kernels.arrays import calling, target, target_like
from cydnn._kernels.copying import writing
from cydnn._kernels.formula import Formula
from cydnn._kernels.parts import Part
from cydnn._kernels.symbols import shifted
from cydnn.ops._elementwise import where
from cydnn.ops._reductions import sum as total
from cydnn.runtime.arguments import each_axis
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Ints, as_ints
from cydnn.typing import Array, IntsLike, Out

if TYPE_CHECKING:
    from cydnn._kernels.symbols import Symbol, Value
    from cydnn.descriptors.handle import Handle


class Windows(NamedTuple):
    """Windows over an image of `sizes`, of which `counts` fit along each axis."""

    sizes: Ints
    window: Ints
    stride: Ints
    padding: Ints
    dilation: Ints
    counts: Ints

    @classmethod
    def of(
        cls,
        sizes: Ints,
        window: IntsLike,
        stride: IntsLike,
        padding: IntsLike,
        dilation: IntsLike,
        ceil: bool = False,
    ) -> Windows:
        """With `ceil`, the last may overhang the padding, if it starts before that."""
        if not sizes:
            raise ArgumentError("an image must be (N, C, spatial), with at least one spatial axis")
        window = each_axis(window, "kernel_size", len(sizes), 1)
        stride = each_axis(stride, "stride", len(sizes), 1)
        padding = each_axis(padding, "padding", len(sizes), 0)
        dilation = each_axis(dilation, "dilation", len(sizes), 1)
        counts = []
        for size, width, step, pad, gap in zip(sizes, window, stride, padding, dilation, strict=True):
            room = size + 2 * pad - gap * (width - 1) - 1
            last = -(-room // step) if ceil else room // step
            counts.append(last if ceil and last * step >= size + pad else last + 1)
        if min(counts) < 1 or min(sizes) < 1:
            raise ArgumentError(f"a window of {window} does not fit {sizes}, even with its padding")
        return cls(sizes, window, stride, padding, dilation, tuple(counts))


@cache
def _for_axes(function: Callable[..., Symbol], count: int, fixed: int) -> Formula[Symbol]:
    """A formula that takes `fixed` arguments, a position for each axis, and then a size for each."""

    def spread(*args: Symbol) -> Symbol:
        return function(*args[:fixed], args[fixed : fixed + count], args[fixed + count :])

    names = [
        inspect.Parameter(f"operand{n}", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        for n in range(fixed + 2 * count)
    ]
    spread.__signature__ = inspect.Signature(names)  # type: ignore[attr-defined]
    return Formula(spread, name=function.__name__.strip("_"), follows=0)


def _positions(window: Ints, gaps: Ints, sizes: Ints, steps: Ints) -> list[Part]:
    """For each axis, gap * (the index in `window`) + step * (that in `sizes`)."""
    rank = len(window)
    return [
        Part.positions(
            tuple(n if other % rank == axis else 1 for other, n in enumerate(window + sizes)),
            gaps + steps,
        )
        for axis in range(rank)
    ]


def _patches(x: Part, w: Windows) -> tuple[Part, int, list[Part]]:
    """x as a table of (N, C, window, windows), the offset of its padding, and each axis's position."""
    steps = x.layout.strides[2:]
    along = [a * b for factors in (w.dilation, w.stride) for a, b in zip(factors, steps, strict=True)]
    table = x.table((*x.shape[:2], *w.window, *w.counts), (*x.layout.strides[:2], *along))
    start = -sum(pad * step for pad, step in zip(w.padding, steps, strict=True))
    return table, start, _positions(w.window, w.dilation, w.counts, w.stride)


def _inside(padding: Ints, positions: Sequence[Symbol], sizes: Sequence[Symbol]) -> Symbol:
    axes = zip(padding, positions, sizes, strict=True)
    return reduce(and_, ((pad <= at) & (at < pad + size) for pad, at, size in axes))


def _im2col(
    table: Symbol, start: Symbol, padding: Ints, positions: Sequence[Symbol], sizes: Sequence[Symbol]
) -> Symbol:
    return shifted(table, start, _inside(padding, positions, sizes))


def im2col(
    input: Array,
    kernel_size: IntsLike,
    dilation: IntsLike = 1,
    padding: IntsLike = 0,
    stride: IntsLike = 1,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """Each window of (N, C, spatial) as a column of (N, C * window, windows), as PyTorch's `unfold`.

    Each setting of the window is one int, or one for each spatial axis.

    Parameters
    ----------
    input
        The images (N, C, spatial), with any number of spatial axes.
    kernel_size
        The window's size.
    dilation
        The step between the cells of a window.
    padding
        The zeros added on both sides.
    stride
        The step from one window to the next.
    """
    with calling("im2col", handle, input=input, out_=out) as (handle, x, _):
        w = Windows.of(x.shape[2:], kernel_size, stride, padding, dilation)
        table, start, positions = _patches(x, w)
        shape = x.shape[0], x.shape[1] * math.prod(w.window), math.prod(w.counts)
        to = target(handle, out, x.dtype, shape).reshaped(table.shape)
        formula = _for_axes(_im2col, len(w.sizes), 3)
        return formula(table, start, w.padding, *positions, *w.sizes, out=to, handle=handle)


def _col2im(
    table: Symbol,
    step: Symbol,
    padding: Ints,
    stride: Ints,
    positions: Sequence[Symbol],
    counts: Sequence[Symbol],
) -> Symbol:
    column: Value = 0
    valid: Symbol | bool = True
    for pad, jump, at, count in zip(padding, stride, positions, counts, strict=True):
        start = at + pad
        column = column * count + start // jump
        valid = valid & (start >= 0) & (start % jump == 0) & (start < count * jump)
    return total(shifted(table, column * step, valid))


def col2im(
    input: Array,
    output_size: IntsLike,
    kernel_size: IntsLike,
    dilation: IntsLike = 1,
    padding: IntsLike = 0,
    stride: IntsLike = 1,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The adjoint of `im2col`, and so its gradient: each pixel's sum of its entries in the columns.

    Parameters
    ----------
    input
        The columns (N, C * window, windows).
    output_size
        The images' spatial sizes, as in PyTorch's `fold`. One int stands for a square.
    kernel_size, dilation, padding, stride
        These are as in `im2col`.
    """
    with calling("col2im", handle, input=input, out_=out) as (handle, columns, _):
        w = Windows.of(as_ints(output_size, "output_size", 2), kernel_size, stride, padding, dilation)
        cells, rank = math.prod(w.window), len(w.sizes)
        if columns.shape[2:] != (math.prod(w.counts),) or columns.shape[1] % cells:
            raise ArgumentError(
                f"input must be (N, C * {cells}, {math.prod(w.counts)}) for {w.counts} windows of "
                f"{w.window}, not {columns.shape}"
            )
        images, rows, _ = columns.shape
        split = columns.reshaped((images, rows // cells, *w.window, columns.shape[2]))
        table = split.table(split.shape[:-1] + (1,) * rank, split.layout.strides[:-1] + (0,) * rank)
        positions = _positions(w.window, tuple(-gap for gap in w.dilation), w.sizes, (1,) * rank)
        to = target(handle, out, columns.dtype, (*split.shape[:2], *w.sizes))
        operands: Any = table, split.layout.strides[-1], w.padding, w.stride, *positions, *w.counts
        formula = _for_axes(_col2im, rank, 4)
        return formula(*operands, axis=tuple(range(2, 2 + rank)), out=to, handle=handle)


def _smooth(
    table: Symbol,
    centre: Symbol,
    start: Symbol,
    padding: Ints,
    positions: Sequence[Symbol],
    sizes: Sequence[Symbol],
) -> Symbol:
    inside = _inside(padding, positions, sizes)
    return total(where(inside, shifted(table, start, inside) - centre, 0))


def smooth(
    input: Array, size: IntsLike, *, out: Out | None = None, handle: Handle | None = None
) -> Out:
    """For each pixel of (N, C, spatial), the sum of (neighbour - pixel) over the window around it.

    Cells outside the image are left out. A multiple of the result pulls each pixel toward its
    neighbours.

    Parameters
    ----------
    size
        The window's size: one int, or one for each spatial axis. It reaches size // 2 back.
    """
    with calling("smooth", handle, input=input, out_=out) as (handle, x, _):
        rank = len(x.shape[2:])
        window = each_axis(size, "size", rank, 1)
        w = Windows.of(x.shape[2:], window, 1, tuple(n // 2 for n in window), 1)
        table, start, positions = _patches(x, w._replace(counts=w.sizes))
        centre = x[(slice(None), slice(None), *[None] * rank)]
        operands: Any = table, centre, start, w.padding, *positions, *w.sizes
        to, formula = target_like(handle, out, x), _for_axes(_smooth, rank, 4)
        with writing(handle, to, to.dtype, to.format, x) as sums:
            formula(*operands, axis=tuple(range(2, 2 + rank)), out=sums, handle=handle)
        return to.array

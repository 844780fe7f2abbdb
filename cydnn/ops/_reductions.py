"""Reductions over one axis, several, or by default all. Each accumulates in at least float32."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, Unpack, overload

from cydnn._kernels.arrays import check_shape
from cydnn._kernels.formula import Formula, casts_first
from cydnn._kernels.parts import Part
from cydnn._kernels.symbols import BOOL, cast, count, lift, place, reduced
from cydnn.ops._elementwise import abs, exp, isinf, isnan, log, maximum, sqrt, where
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import as_shape
from cydnn.typing import Array, DTypeLike, IntsLike, Options, Out

_NOWHERE = (1 << 63) - 1


if TYPE_CHECKING:
    from cydnn._kernels.parts import Operand
    from cydnn._kernels.symbols import Symbol, Value
    from cydnn.descriptors.handle import Handle

    class Reduction(Protocol):
        """Inside a formula it takes a symbol, and else an array."""

        @overload
        def __call__(self, x: Symbol, *, correction: Value = ...) -> Symbol: ...
        @overload
        def __call__(
            self,
            x: Operand,
            axis: IntsLike | None = None,
            *,
            keepdims: bool = False,
            dtype: DTypeLike | None = None,
            out: Part[Out] | Out | None = None,
            handle: Handle | None = None,
            correction: Operand = ...,
        ) -> Out: ...


def _reduction(function: Callable[..., Symbol]) -> Reduction:
    """The function of a formula of x and its settings, which takes `axis` second as in NumPy."""
    formula = function if isinstance(function, Formula) else Formula(function)

    def call(x: Any, axis: Any = None, **options: Any) -> Any:  # noqa: ANN401
        return formula(x, axis=axis, **options)

    call.__name__ = call.__qualname__ = formula.__name__
    call.__doc__ = f"{function.__doc__}\n\nIt also takes `keepdims`, `dtype`, `out` and `handle`."
    return call


@_reduction
@casts_first
@Formula
def sum(x: Symbol) -> Symbol:
    """The sum. That of ints and bools is an int64. With a `dtype`, x is converted first."""
    return reduced("sum", x)


@_reduction
@casts_first
@Formula
def prod(x: Symbol) -> Symbol:
    """The product. With a `dtype`, x is converted first."""
    return reduced("prod", x)


@_reduction
@casts_first
@Formula
def mean(x: Symbol) -> Symbol:
    """The mean. With a `dtype`, x is converted first."""
    return sum(x) / count()


@_reduction
def var(x: Symbol, correction: Value = 1) -> Symbol:
    """sum((x - mean(x)) ** 2) / (count - correction). As in PyTorch, that is 1 unless given."""
    return sum((x - mean(x)) ** 2) / maximum(count() - correction, 0)


@_reduction
def std(x: Symbol, correction: Value = 1) -> Symbol:
    """The square root of `var`. Like that, it takes `correction`, which is 1 unless given."""
    return sqrt(var(x, correction=correction))


@_reduction
def min(x: Symbol) -> Symbol:
    """The least value; NaN if there is one."""
    return cast(reduced("min", x), lift(x).kind)


@_reduction
def max(x: Symbol) -> Symbol:
    """The greatest value; NaN if there is one."""
    return cast(reduced("max", x), lift(x).kind)


def _first(x: Symbol, chosen: Symbol) -> Symbol:
    return min(where((x == chosen) | isnan(x), place(), _NOWHERE))


@_reduction
def argmin(x: Symbol) -> Symbol:
    """The first place of the least value or of a NaN, counted row-major over the axes."""
    return _first(x, min(x))


@_reduction
def argmax(x: Symbol) -> Symbol:
    """The first place of the greatest value or of a NaN, counted row-major over the axes."""
    return _first(x, max(x))


@_reduction
def count_nonzero(x: Symbol) -> Symbol:
    """How many values are not 0."""
    return sum(cast(x, BOOL))


@_reduction
def any(x: Symbol) -> Symbol:
    """Whether a value is not 0."""
    return count_nonzero(x) > 0


@_reduction
def all(x: Symbol) -> Symbol:
    """Whether no value is 0."""
    return count_nonzero(~x) == 0


@_reduction
def logsumexp(x: Symbol) -> Symbol:
    """log(sum(exp(x))), without overflow."""
    top = max(x)
    top = where(isinf(top), 0, top)
    return top + log(sum(exp(x - top)))


_NORMS = {
    1: casts_first(Formula(lambda x: sum(abs(x) * 1.0), name="norm")),
    2: casts_first(Formula(lambda x: sqrt(sum(x * 1.0 * x)), name="norm")),
    math.inf: casts_first(Formula(lambda x: max(abs(x) * 1.0), name="norm")),
}


@overload
def norm(x: Symbol, *, ord: float = 2) -> Symbol: ...
@overload
def norm(
    x: Array, axis: IntsLike | None = None, *, ord: float = 2, **options: Unpack[Options[Out]]
) -> Out: ...
def norm(x: Any, axis: IntsLike | None = None, *, ord: float = 2, **options: Any) -> Any:
    """The vector norm over `axis`.

    Parameters
    ----------
    ord
        1 for the sum of abs(x), 2 for the root of the sum of x ** 2, or `math.inf` for the greatest
        abs(x).
    """
    if not isinstance(ord, numbers.Real) or float(ord) not in _NORMS:
        raise ArgumentError(f"norm: ord must be 1, 2 or math.inf, not {ord!r}")
    return _NORMS[float(ord)](x, axis=axis, **options)


def sum_to(x: Array, shape: IntsLike, *, out: Out | None = None, handle: Handle | None = None) -> Out:
    """The sums of x that have `shape`, which are the gradient of a broadcast.

    Parameters
    ----------
    shape
        The result's shape. It must broadcast to that of x.
    """
    given, wanted = Part.of(x, "sum_to: x").shape, as_shape(shape)
    padded = (1,) * (len(given) - len(wanted)) + wanted
    if len(padded) != len(given) or [a for a, b in zip(padded, given, strict=True) if a not in (1, b)]:
        raise ArgumentError(f"sum_to: {wanted} does not broadcast to {given}")
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    if out is None:
        sums = sum(x, axes, keepdims=True, handle=handle)
        return sums[(*[0] * (len(given) - len(wanted)), ...)]  # type: ignore[return-value]
    to: Part[Out] = Part.of(out, "sum_to: out")
    check_shape("sum_to: out", to, wanted)
    return sum(x, axes, keepdims=True, out=to.reshaped(padded), handle=handle)

"""Functions of each element, under NumPy's names. Arrays broadcast, and any of them may be a number."""

from __future__ import annotations

import builtins
import math
from typing import TYPE_CHECKING

from cydnn._kernels.formula import Formula, not_negative
from cydnn._kernels.symbols import REAL, apply, lift

if TYPE_CHECKING:
    from cydnn._kernels.symbols import Symbol, Value


def _unary(name: str, doc: str) -> Formula[Symbol]:
    def function(x: Symbol) -> Symbol:
        return apply(name, x)

    function.__doc__ = doc
    return Formula(function, name=name)


def _binary(name: str, doc: str, swapped: str = "") -> Formula[Symbol]:
    def function(a: Symbol, b: Symbol) -> Symbol:
        return apply(swapped, b, a) if swapped else apply(name, a, b)

    function.__doc__ = doc
    return Formula(function, name=name)


abs = _unary("abs", "The absolute value.")
negative = _unary("negative", "-x.")
sign = _unary("sign", "1, -1 or 0; and NaN for NaN, as in NumPy.")
sqrt = _unary("sqrt", "The square root.")
rsqrt = _unary("rsqrt", "1 / sqrt(x).")
exp = _unary("exp", "e ** x.")
expm1 = _unary("expm1", "exp(x) - 1, exact near 0.")
log = _unary("log", "The natural logarithm.")
log2 = _unary("log2", "The logarithm to the base 2.")
log10 = _unary("log10", "The logarithm to the base 10.")
log1p = _unary("log1p", "log(1 + x), exact near 0.")
sin = _unary("sin", "The sine of radians.")
cos = _unary("cos", "The cosine of radians.")
tan = _unary("tan", "The tangent of radians.")
asin = _unary("asin", "The inverse of sin.")
acos = _unary("acos", "The inverse of cos.")
atan = _unary("atan", "The inverse of tan.")
sinh = _unary("sinh", "The hyperbolic sine.")
cosh = _unary("cosh", "The hyperbolic cosine.")
tanh = _unary("tanh", "The hyperbolic tangent.")
asinh = _unary("asinh", "The inverse of sinh.")
acosh = _unary("acosh", "The inverse of cosh.")
atanh = _unary("atanh", "The inverse of tanh.")
erf = _unary("erf", "The error function.")
erfc = _unary("erfc", "1 - erf(x), exact for large x.")
ceil = _unary("ceil", "The next whole number up, as a float.")
floor = _unary("floor", "The next whole number down, as a float.")
trunc = _unary("trunc", "The next whole number toward 0, as a float.")
round = _unary("round", "The nearest whole number, as a float. A half goes to the even one.")
isnan = _unary("isnan", "Whether x is NaN.")
isinf = _unary("isinf", "Whether x is infinite.")
isfinite = _unary("isfinite", "Whether x is neither infinite nor NaN.")
logical_not = _unary("logical_not", "Whether x is 0.")

multiply = _binary("multiply", "a * b.")
divide = _binary("divide", "a / b, as a float.")
floor_divide = _binary("floor_divide", "a // b. An int over 0 gives 0.")
remainder = _binary("remainder", "a % b, with the sign of b.")
fmod = _binary("fmod", "The remainder with the sign of a.")
pow = _binary("pow", "a ** b, as a float.")
atan2 = _binary("atan2", "The angle of the point (b, a).")
copysign = _binary("copysign", "abs(a) with the sign of b.")
minimum = _binary("minimum", "The smaller; NaN if either is.")
maximum = _binary("maximum", "The larger; NaN if either is.")
equal = _binary("equal", "a == b.")
not_equal = _binary("not_equal", "a != b.")
less = _binary("less", "a < b.")
less_equal = _binary("less_equal", "a <= b.")
greater = _binary("greater", "a > b.", swapped="less")
greater_equal = _binary("greater_equal", "a >= b.", swapped="less_equal")
logical_and = _binary("logical_and", "Whether neither is 0.")
logical_or = _binary("logical_or", "Whether either is not 0.")
logical_xor = _binary("logical_xor", "Whether just one is 0.")


@Formula
def add(a: Symbol, b: Symbol, alpha: Symbol | None = None) -> Symbol:
    """a + b, or a + alpha * b.

    Parameters
    ----------
    alpha
        A number or an array that scales b. By default b is not scaled.
    """
    return lift(a) + (b if alpha is None else alpha * b)


@Formula
def subtract(a: Symbol, b: Symbol, alpha: Symbol | None = None) -> Symbol:
    """a - b, or a - alpha * b.

    Parameters
    ----------
    alpha
        A number or an array that scales b. By default b is not scaled.
    """
    return lift(a) - (b if alpha is None else alpha * b)


@Formula
def square(x: Symbol) -> Symbol:
    """x * x."""
    return x * x


@Formula
def reciprocal(x: Symbol) -> Symbol:
    """1 / x."""
    return 1 / x


@Formula
def where(condition: Symbol, a: Symbol, b: Symbol) -> Symbol:
    """a where the condition is not 0, and else b.

    Parameters
    ----------
    condition
        An array of any type, which broadcasts with a and b.
    """
    return apply("where", condition, a, b)


@Formula
def clip(x: Symbol, min: Symbol | None = None, max: Symbol | None = None) -> Symbol:
    """x, raised to `min` and then lowered to `max`.

    Parameters
    ----------
    min, max
        The bounds, as numbers or as arrays that broadcast. None leaves that side open.
    """
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


@Formula
def clip_backward(
    grad_output: Symbol, input: Symbol, min: Symbol | None = None, max: Symbol | None = None
) -> Symbol:
    """The gradient of `clip` by x. At the ends themselves the slope is 1.

    Parameters
    ----------
    min, max
        The bounds that `clip` was given.
    """
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    return where((low <= input) & (input <= high), grad_output, 0)


@Formula
def lerp(a: Symbol, b: Symbol, weight: Symbol) -> Symbol:
    """a + weight * (b - a).

    Parameters
    ----------
    weight
        A number or an array that broadcasts. 0 gives a, and 1 gives b.
    """
    return where(builtins.abs(weight) < 0.5, a + weight * (b - a), b - (b - a) * (1 - weight))


@not_negative("rtol", "atol")
@Formula
def isclose(a: Symbol, b: Symbol, rtol: Value = 1e-5, atol: Value = 1e-8) -> Symbol:
    """Whether abs(a - b) <= atol + rtol * abs(b). An infinity is close only to itself.

    Parameters
    ----------
    rtol, atol
        The relative and the absolute tolerance. Neither may be negative.
    """
    return (a == b) | (isfinite(b) & (abs(a - b) <= atol + rtol * abs(b)))


@Formula
def nan_to_num(
    x: Symbol, nan: Value = 0.0, posinf: Symbol | None = None, neginf: Symbol | None = None
) -> Symbol:
    """x with other values in place of NaN and, if asked, of infinities.

    Parameters
    ----------
    nan
        The value that replaces NaN.
    posinf, neginf
        The values that replace positive and negative infinity. By default the infinities stay.
    """
    if lift(x).kind != REAL:
        return x
    result = where(isnan(x), nan, x)
    for infinity, other in (math.inf, posinf), (-math.inf, neginf):
        result = result if other is None else where(x == infinity, other, result)
    return result

"""The formulas that our normalisations are made of. With no mean, a norm is not centred."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cydnn._kernels.formula import Formula
from cydnn._kernels.symbols import apply, count, reduced

if TYPE_CHECKING:
    from cydnn._kernels.symbols import Symbol


def _sum(x: Symbol) -> Symbol:
    return reduced("sum", x)


def _mean(x: Symbol) -> Symbol:
    return _sum(x) * (1 / count())


def _centred(x: Symbol, mean: Symbol | None) -> Symbol:
    """It comes before any product, or a large mean would round away the differences."""
    return x if mean is None else x - mean


def _moments(x: Symbol, rough_mean: Symbol) -> tuple[Symbol, Symbol, Symbol]:
    """The mean, the variance, and x less its mean. This second pass corrects the first's rounding."""
    gap = x - rough_mean
    error = _mean(gap)
    variance = apply("maximum", _mean(gap * gap) - error * error, 0)
    return rough_mean + error, variance, gap - error


def _affine(normal: Symbol, weight: Symbol | None, bias: Symbol | None) -> Symbol:
    scaled = normal if weight is None else normal * weight
    return scaled if bias is None else scaled + bias


@Formula
def forward(
    x: Symbol, weight: Symbol | None, bias: Symbol | None, eps: Symbol, centres: bool, keeps: bool
) -> tuple[Symbol, ...]:
    """y, and if it `keeps` them, the statistics."""
    mean, variance, centred = _moments(x, _mean(x)) if centres else (None, _mean(x * x), x)
    inverse = apply("rsqrt", variance + eps)
    y = _affine(centred * inverse, weight, bias)
    if not keeps:
        return (y,)
    return (y, inverse) if mean is None else (y, mean, inverse)


@Formula
def input_gradient(
    x: Symbol, dy: Symbol, weight: Symbol | None, mean: Symbol | None, inverse: Symbol
) -> Symbol:
    weighted, centred = _affine(dy, weight, None), _centred(x, mean)
    dx = weighted - centred * (_mean(weighted * centred) * inverse * inverse)
    return (dx if mean is None else dx - _mean(weighted)) * inverse


@Formula
def parameter_gradients(
    x: Symbol, dy: Symbol, mean: Symbol | None, inverse: Symbol, has_bias: bool
) -> tuple[Symbol, ...]:
    dweight = _sum(dy * _centred(x, mean) * inverse)
    return (dweight, _sum(dy)) if has_bias else (dweight,)


# Group normalisation by way of each channel's sums.


@Formula
def average(x: Symbol) -> Symbol:
    return _mean(x)


@Formula
def moments(x: Symbol, rough_mean: Symbol) -> tuple[Symbol, Symbol]:
    mean, variance, _ = _moments(x, rough_mean)
    return mean, variance


@Formula
def pooled(means: Symbol, variances: Symbol, eps: Symbol) -> tuple[Symbol, Symbol]:
    """A group's mean and inverse deviation, from its channels' moments."""
    mean, between, _ = _moments(means, _mean(means))
    return mean, apply("rsqrt", _mean(variances) + between + eps)


@Formula
def spread(mean: Symbol, inverse: Symbol) -> tuple[Symbol, Symbol]:
    return mean, inverse


@Formula
def applied(
    x: Symbol, mean: Symbol, inverse: Symbol, weight: Symbol | None, bias: Symbol | None
) -> Symbol:
    return _affine((x - mean) * inverse, weight, bias)


@Formula
def coefficients(
    products: Symbol, sums: Symbol, weight: Symbol | None, inverse: Symbol, pixels: Symbol
) -> tuple[Symbol, Symbol, Symbol]:
    """Those of `combined`, from each channel's `parameter_gradients` in one image."""
    slope = _mean(_affine(products, weight, None)) / pixels * inverse * inverse
    offset = _mean(_affine(sums, weight, None)) / pixels * inverse
    return _affine(inverse, weight, None), slope, offset


@Formula
def combined(
    x: Symbol, dy: Symbol, mean: Symbol, factor: Symbol, slope: Symbol, offset: Symbol
) -> Symbol:
    return dy * factor - (x - mean) * slope - offset


@Formula
def totals(products: Symbol, sums: Symbol, has_bias: bool) -> tuple[Symbol, ...]:
    return (_sum(products), _sum(sums)) if has_bias else (_sum(products),)

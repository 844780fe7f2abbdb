"""Seeded random numbers, from Philox4x32-10, the counter-based generator that cuRAND has too.

An element's counter is its row-major number and the number of the call, so a seed gives the same values
in any layout, and on the reference device. A captured call repeats its values at each launch.

The settings of a distribution may be arrays, whose shape is then the default `size`.
"""

from __future__ import annotations

import itertools
import math
import numbers
import secrets
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from cydnn._kernels.formula import Formula
from cydnn._kernels.parts import Part
from cydnn._kernels.symbols import apply
from cydnn.ops._elementwise import cos, log, sqrt
from cydnn.runtime.arguments import as_int_in, as_number, check_numbers
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, named
from cydnn.runtime.layouts import Ints, as_shape
from cydnn.typing import Array, DTypeLike, IntsLike, Out

if TYPE_CHECKING:
    from cydnn._kernels.symbols import Symbol
    from cydnn.descriptors.handle import Handle


class Generator:
    """A seed, and a count of the calls that have drawn from it.

    Parameters
    ----------
    seed
        An int from 0 to 2 ** 64 - 1. By default it is random.
    """

    def __init__(self, seed: int | None = None) -> None:
        self.manual_seed(secrets.randbits(64) if seed is None else seed)

    def manual_seed(self, seed: int) -> None:
        """Begin anew, so that the next calls draw what a new generator with this seed would.

        Parameters
        ----------
        seed
            An int from 0 to 2 ** 64 - 1.
        """
        self.seed, self._calls = as_int_in(seed, "seed", 0, (1 << 64) - 1), itertools.count()

    def __repr__(self) -> str:
        return f"Generator({self.seed})"


DEFAULT = Generator()


def manual_seed(seed: int) -> None:
    """Seed the calls that are given no generator, dropout in `functional` among them.

    Each process starts from a random seed.

    Parameters
    ----------
    seed
        An int from 0 to 2 ** 64 - 1.
    """
    DEFAULT.manual_seed(seed)


def _fraction(key: Symbol, call: Symbol, index: Symbol, second: bool = False) -> Symbol:
    return apply("fraction", apply("philox", key, index, call, second))


@Formula
def _uniform(key: Symbol, call: Symbol, index: Symbol, low: Symbol, high: Symbol) -> Symbol:
    return low + (high - low) * _fraction(key, call, index)


@Formula
def _normal(key: Symbol, call: Symbol, index: Symbol, loc: Symbol, scale: Symbol) -> Symbol:
    radius = sqrt(-2 * log(1 - _fraction(key, call, index)))
    return loc + scale * radius * cos(2 * math.pi * _fraction(key, call, index, True))


@Formula
def _bernoulli(key: Symbol, call: Symbol, index: Symbol, p: Symbol) -> Symbol:
    return _fraction(key, call, index) < p


def _shape(settings: tuple[Any, ...], size: IntsLike | None, out: Array | None) -> Ints:
    """That of the result. Settings may not stretch it, or elements would share their random bits."""
    shapes = [
        Part.of(x, "a setting").shape for x in settings if not isinstance(x, (numbers.Real, np.generic))
    ]
    if size is not None and out is not None:
        raise ArgumentError("give a size or out, and not both")
    if size is None and out is None and not shapes:
        raise ArgumentError("give a size or out")
    given = [Part.of(out, "out").shape] if out is not None else [] if size is None else [as_shape(size)]
    with suppress(ValueError):
        shape = np.broadcast_shapes(*shapes, *given)
        if given in ([], [shape]):
            return shape
    raise ArgumentError(f"the shapes {shapes} do not broadcast" + "".join(f" to {x}" for x in given))


def _draw(
    formula: Formula[Symbol],
    settings: tuple[Any, ...],
    size: IntsLike | None,
    dtype: DTypeLike | None,
    generator: Generator | None,
    out: Out | None,
    handle: Handle | None,
) -> Out:
    generator = DEFAULT if generator is None else generator
    if not isinstance(generator, Generator):
        raise ArgumentTypeError(f"generator must be an ops.Generator, not {type(generator).__name__}")
    index = Part.positions(_shape(settings, size, out))
    key = generator.seed - (generator.seed >> 63 << 64)  # the same bits, as a signed int
    dtype = "float32" if dtype is None and out is None else dtype
    return formula(key, next(generator._calls), index, *settings, dtype=dtype, out=out, handle=handle)


def uniform(
    low: Array | float = 0.0,
    high: Array | float = 1.0,
    size: IntsLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    generator: Generator | None = None,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """Values that are spread evenly from `low` to `high`. Rounding can give `high`.

    Parameters
    ----------
    low, high
        The ends of the range, as numbers or as arrays that broadcast to the result.
    size
        The result's shape. Give it or `out`; with neither, it is the shape of the settings that are
        arrays.
    dtype
        The result's type, by default float32 or that of `out`.
    generator
        The `Generator` to draw from. By default it is the one that `manual_seed` seeds.
    """
    with named("uniform"):
        check_numbers(low=low, high=high)
        return _draw(_uniform, (low, high), size, dtype, generator, out, handle)


def normal(
    loc: Array | float = 0.0,
    scale: Array | float = 1.0,
    size: IntsLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    generator: Generator | None = None,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """Values from a normal distribution.

    Parameters
    ----------
    loc, scale
        The mean and the standard deviation, as numbers or as arrays that broadcast to the result.
    size
        The result's shape. Give it or `out`; with neither, it is the shape of the settings that are
        arrays.
    dtype
        The result's type, by default float32 or that of `out`.
    generator
        The `Generator` to draw from. By default it is the one that `manual_seed` seeds.
    """
    with named("normal"):
        check_numbers(loc=loc, scale=scale)
        if isinstance(scale, numbers.Real) and float(scale) < 0:
            raise ArgumentError(f"scale must be 0 or more, not {scale}")
        return _draw(_normal, (loc, scale), size, dtype, generator, out, handle)


def bernoulli(
    p: Array | float = 0.5,
    size: IntsLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    generator: Generator | None = None,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """1 with the probability `p`, and else 0.

    Parameters
    ----------
    p
        A number from 0 to 1, or an array of them that broadcasts to the result.
    size
        The result's shape. Give it or `out`; with neither, it is the shape of the settings that are
        arrays.
    dtype
        The result's type, by default float32 or that of `out`.
    generator
        The `Generator` to draw from. By default it is the one that `manual_seed` seeds.
    """
    with named("bernoulli"):
        if isinstance(p, numbers.Real):
            as_number(float(p), "p", 0, 1)
        return _draw(_bernoulli, (p,), size, dtype, generator, out, handle)

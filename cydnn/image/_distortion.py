"""Random changes of brightness, contrast and gamma, for training."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cydnn import ops
from cydnn._kernels.arrays import calling, real_target
from cydnn._kernels.parts import Part
from cydnn._kernels.symbols import shifted
from cydnn.runtime.arguments import as_real, as_reals
from cydnn.runtime.errors import ArgumentError
from cydnn.typing import Array, Out

if TYPE_CHECKING:
    from cydnn._kernels.symbols import Symbol
    from cydnn.descriptors.handle import Handle

_WHITE, _GREY = 255, 128
_DRAWS = 7  # for each image: whether and how much for each of the three changes, and their order


@ops.Formula
def _distort(
    x: Symbol,
    draws: Symbol,
    p_shift: Symbol,
    p_contrast: Symbol,
    p_gamma: Symbol,
    most_shift: Symbol,
    least_contrast: Symbol,
    most_contrast: Symbol,
    least_gamma: Symbol,
    most_gamma: Symbol,
) -> Symbol:
    def drawn(n: int, p: Symbol, low: Symbol, high: Symbol, otherwise: float) -> Symbol:
        whether, share = shifted(draws, 2 * n, True), shifted(draws, 2 * n + 1, True)
        return ops.where(whether < p, low + (high - low) * share, otherwise)

    shift = drawn(0, p_shift, -most_shift, most_shift, 0)
    u = _WHITE * (drawn(1, p_contrast, least_contrast, most_contrast, 1) - 1)
    gamma = drawn(2, p_gamma, least_gamma, most_gamma, 1)
    contrast_first = shifted(draws, _DRAWS - 1, True) < 0.5

    # What should stay as it is must do so exactly, or `floor` would take a whole level off it.
    def stretched(v: Symbol, now: Symbol) -> Symbol:
        gain = ops.where(now, 514 * u / (_WHITE * (259 - u)), 0)  # the factor less 1
        return ops.clip(v + gain * (v - _GREY), 0, _WHITE)

    v = stretched(ops.clip(x + shift, 0, _WHITE), contrast_first)
    v = ops.floor(ops.where((gamma == 1) | (v == _WHITE), v, _WHITE * (v / _WHITE) ** (1 / gamma)))
    return stretched(v, ~contrast_first)


def _range(name: str, value: object, least: float, most: float) -> list[float]:
    low, high = as_reals(value, name, 2, least, most)
    if low > high:
        raise ArgumentError(f"{name} must be (low, high), not {value!r}")
    return [low, high]


def distort(
    input: Array,
    brightness: float = 32,
    contrast: float | Sequence[float] = (0.5, 1.5),
    gamma: float | Sequence[float] = (0.5, 1.5),
    p: float | Sequence[float] = 0.5,
    *,
    generator: ops.Generator | None = None,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """A batch (N, ...) of values v from 0 to 255, with three random changes to each image.

    Each clips to 0 and 255. The first is v + b, with b uniform within `brightness` of 0. These two
    follow, in either order:

    - f * (v - 128) + 128, where f = 259 * (u + 255) / (255 * (259 - u)), u = 255 * (c - 1), and c is
      uniform in the range `contrast`;
    - floor(255 * (v / 255) ** (1 / g)), with g uniform in the range `gamma`. The floor always happens.

    Parameters
    ----------
    input
        The batch. Its first axis counts the images.
    brightness
        The largest shift b, from 0 to 255.
    contrast
        The range (low, high) of c, within 0 and 2. A c of 1 changes nothing.
    gamma
        The range (low, high) of g, within 0.001 and 1000. A g of 1 changes nothing.
    p
        The probability of each change: one for all, or three for brightness, contrast and gamma.
    generator
        The `ops.Generator` to draw from. By default it is the one that `ops.manual_seed` seeds.
    """
    with calling("distort", handle, input=input, out_=out) as (handle, x, _):
        if not x.shape:
            raise ArgumentError("input must be a batch (N, ...), and has no axes")
        settings = (
            *as_reals(p, "p", 3, 0, 1),
            as_real(brightness, "brightness", 0, _WHITE),
            *_range("contrast", contrast, 0, 2),
            *_range("gamma", gamma, 0.001, 1000),
        )
        to, others = real_target(handle, out, x, x.shape), len(x.shape) - 1
        draws = ops.uniform(size=(x.shape[0], _DRAWS), generator=generator, handle=handle)
        table = Part.of(draws, "").table((x.shape[0], *[1] * others), (_DRAWS, *[0] * others))
        return _distort(x, table, *settings, out=to, handle=handle)

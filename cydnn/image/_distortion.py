"""Random changes of brightness, contrast and gamma, for training."""

from __future__ import annotations

from typing import Any

from cydnn import ops
from cydnn._kernels.arrays import begin
from cydnn._kernels.parts import Part
from cydnn._kernels.symbols import shifted
from cydnn.image._results import result_for
from cydnn.runtime.arguments import as_real, as_reals
from cydnn.runtime.errors import ArgumentError, named

_WHITE, _GREY = 255, 128
_DRAWS = 7  # for each image: whether and how much for each of the three changes, and their order


@ops.Formula
def _distort(
    x: Any,
    draws: Any,
    p_shift: Any,
    p_contrast: Any,
    p_gamma: Any,
    most_shift: Any,
    least_contrast: Any,
    most_contrast: Any,
    least_gamma: Any,
    most_gamma: Any,
) -> Any:
    def drawn(n: int, p: Any, low: Any, high: Any, otherwise: float) -> Any:
        whether, share = shifted(draws, 2 * n, True), shifted(draws, 2 * n + 1, True)
        return ops.where(whether < p, low + (high - low) * share, otherwise)

    shift = drawn(0, p_shift, -most_shift, most_shift, 0)
    u = _WHITE * (drawn(1, p_contrast, least_contrast, most_contrast, 1) - 1)
    gamma = drawn(2, p_gamma, least_gamma, most_gamma, 1)
    contrast_first = shifted(draws, _DRAWS - 1, True) < 0.5

    # What should stay as it is must do so exactly, or `floor` would take a whole level off it.
    def stretched(v: Any, now: Any) -> Any:
        gain = ops.where(now, 514 * u / (_WHITE * (259 - u)), 0)  # the factor less 1
        return ops.clip(v + gain * (v - _GREY), 0, _WHITE)

    v = stretched(ops.clip(x + shift, 0, _WHITE), contrast_first)
    v = ops.floor(ops.where((gamma == 1) | (v == _WHITE), v, _WHITE * (v / _WHITE) ** (1 / gamma)))
    return stretched(v, ~contrast_first)


def _range(name: str, value: Any, least: float, most: float) -> list[float]:
    low, high = as_reals(value, name, 2, least, most)
    if low > high:
        raise ArgumentError(f"{name} must be (low, high), not {value!r}")
    return [low, high]


def distort(
    input: Any,
    brightness: float = 32,
    contrast: Any = (0.5, 1.5),
    gamma: Any = (0.5, 1.5),
    p: Any = 0.5,
    *,
    generator: ops.Generator | None = None,
    out: Any = None,
    handle: Any = None,
) -> Any:
    """A batch (N, ...) of values v from 0 to 255, with three random changes to each image.

    Each happens with the probability `p`, which may be a triple, and clips to 0 and 255. The first is
    v + b, with b uniform within +-`brightness`. These two follow, in either order:

    - f * (v - 128) + 128, where f = 259 * (u + 255) / (255 * (259 - u)), u = 255 * (c - 1), and c is
      uniform in the range `contrast`;
    - floor(255 * (v / 255) ** (1 / g)), with g uniform in the range `gamma`. The floor always happens.
    """
    with named("distort"):
        handle, x, to = begin("distort", handle, input=input, out_=out)
        if not x.shape:
            raise ArgumentError("input must be a batch (N, ...), and has no axes")
        settings = (
            *as_reals(p, "p", 3, 0, 1),
            as_real(brightness, "brightness", 0, _WHITE),
            *_range("contrast", contrast, 0, 2),
            *_range("gamma", gamma, 0.001, 1000),
        )
        to, others = result_for(handle, to, x, x.shape), len(x.shape) - 1
        draws = ops.uniform(size=(x.shape[0], _DRAWS), generator=generator, handle=handle)
        table = Part.of(draws, "").table((x.shape[0], *[1] * others), (_DRAWS, *[0] * others))
        return _distort(x, table, *settings, out=to, handle=handle)

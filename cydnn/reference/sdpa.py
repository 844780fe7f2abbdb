"""Scaled dot-product attention of q (..., L, D), k (..., S, D) and v (..., S, V), and its gradients.

`bias` (..., L, S) is added to the scores, and is -inf where a key is hidden. `kept` multiplies the
probabilities, as dropout does. A row's statistic is the logarithm of its sum of exp(score).
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]

# A statistic below this has lost its digits in float32, so its row gives no gradient.
LEAST_STATISTIC = -1e30


class Gradients(NamedTuple):
    """The gradients of sum(o * do)."""

    dq: Array
    dk: Array
    dv: Array
    dbias: Array


def band(rows: Array, columns: Array, diagonal: int, window: int | None) -> Array:
    """The bias of a causal mask: row i sees the `window` columns that end with i + `diagonal`."""
    behind = rows[:, None] + diagonal - columns
    return np.where((behind >= 0) & (behind < (window or np.inf)), 0, -np.inf)


def forward(
    q: Array, k: Array, v: Array, scale: float, bias: Array | float = 0, kept: Array | float = 1
) -> tuple[Array, Array]:
    """softmax(scale q kᵀ + bias) v, and the statistics (..., L). A row that sees no key is 0."""
    scores = scale * q @ k.swapaxes(-1, -2) + bias
    largest = scores.max(-1, keepdims=True, initial=-np.inf)
    largest = np.where(largest == -np.inf, 0, largest)
    powers = np.exp(scores - largest)
    total = powers.sum(-1, keepdims=True)
    with np.errstate(divide="ignore"):
        statistics = largest + np.log(total)
    return (powers / np.where(total == 0, 1, total) * kept) @ v, statistics[..., 0]


def backward(
    q: Array,
    k: Array,
    v: Array,
    o: Array,
    do: Array,
    statistics: Array,
    scale: float,
    bias: Array | float = 0,
    kept: Array | float = 1,
) -> Gradients:
    """From the results of `forward`. Given some rows or some keys, it gives their part of each sum."""
    statistics = np.where(statistics < LEAST_STATISTIC, np.inf, statistics)
    p = np.exp(scale * q @ k.swapaxes(-1, -2) + bias - statistics[..., None])
    dscores = p * (do @ v.swapaxes(-1, -2) * kept - (do * o).sum(-1, keepdims=True))
    dv = (p * kept).swapaxes(-1, -2) @ do
    return Gradients(scale * dscores @ k, scale * dscores.swapaxes(-1, -2) @ q, dv, dscores)

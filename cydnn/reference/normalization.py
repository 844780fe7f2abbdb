"""Batch normalisation and its gradients.

x is (N, C, spatial). The scale, the bias and the statistics have x's rank, and size 1 on the axes
that are averaged over: (1, C, 1, ...) for one value a channel, (1, C, spatial) for one an activation.

    y = scale * (x - mean) / sqrt(variance + epsilon) + bias
"""

from __future__ import annotations

from typing import Any

import numpy as np

from cydnn.reference import norms

Array = np.ndarray[Any, Any]


def inference(x: Any, scale: Any, bias: Any, mean: Any, variance: Any, epsilon: float) -> Array:
    """y, from a given mean and variance."""
    x, scale, bias, mean, variance = _wide(x, scale, bias, mean, variance)
    return scale * (x - mean) / np.sqrt(variance + epsilon) + bias


def training(x: Any, scale: Any, bias: Any, epsilon: float) -> tuple[Array, Array, Array]:
    """y from the batch's own statistics, then those: its mean, and 1 / sqrt(variance + epsilon)."""
    mean, variance = moments(x, np.shape(scale))
    return inference(x, scale, bias, mean, variance, epsilon), mean, 1 / np.sqrt(variance + epsilon)


def moments(x: Any, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The batch's mean and biased variance, each of `shape`."""
    x, axes = np.asarray(x, np.float64), _averaged(shape)
    return x.mean(axes, keepdims=True), x.var(axes, keepdims=True)


def running(x: Any, mean: Any, variance: Any, momentum: float) -> tuple[Array, Array]:
    """Running statistics, moved by `momentum` towards the batch's mean and unbiased variance."""
    mean, variance = _wide(mean, variance)
    batch_mean, biased = moments(x, mean.shape)
    count = np.size(x) // mean.size
    unbiased = biased * count / (count - 1)
    return (
        (1 - momentum) * mean + momentum * batch_mean,
        (1 - momentum) * variance + momentum * unbiased,
    )


def backward(
    x: Any, dy: Any, scale: Any, mean: Any, inverse_deviation: Any
) -> tuple[Array, Array, Array]:
    """The gradients of sum(y * dy) by x, the scale and the bias, from `training`'s statistics."""
    x, dy, scale, mean, inverse_deviation = _wide(x, dy, scale, mean, inverse_deviation)
    return norms.backward(dy, x, scale, mean, inverse_deviation, _averaged(scale.shape))


def _averaged(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape) if size == 1)


def _wide(*arrays: Any) -> list[Array]:
    return [np.asarray(array, np.float64) for array in arrays]

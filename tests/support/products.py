"""Arrays for matrix products, in every kind of view, and `blas.matmul` in NumPy."""

import math

import numpy as np

import cydnn

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


def turned(a):
    return a.transpose(*range(a.ndim - 2), -1, -2) if a.ndim > 1 else a


# For each kind of view: the shape to allocate for a shape, and how to view it.
VIEWS = {
    "packed": (lambda s: s, lambda a: a),
    "transposed": (lambda s: (*s[:-2], *s[-2:][::-1]), turned),
    "fortran": (lambda s: s[::-1], lambda a: a.transpose()),
    "part": (lambda s: tuple(n + 1 for n in s), lambda a: a[(*[slice(1, None)] * a.ndim, ...)]),
    "stepped": (lambda s: tuple(2 * n for n in s), lambda a: a[(*[slice(0, None, 2)] * a.ndim, ...)]),
    "reversed": (lambda s: s, lambda a: a[(*[slice(None, None, -1)] * a.ndim, ...)]),
}


def random(rng, shape, view="packed", dtype="float64"):
    """An array on the device, and its values."""
    whole, take = VIEWS[view]
    values = (
        rng.integers(-128, 128, whole(shape)) if dtype == "int8" else rng.standard_normal(whole(shape))
    )
    array = take(cydnn.to_device(values, dtype))
    return array, array.to_host().astype(np.float64)

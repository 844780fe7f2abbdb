"""A problem: its random choices, its arrays in guarded memory, and the right results."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.layouts import Layout

POISON = 0xFF  # a byte of which every float type makes a NaN
GUARD = 1024  # bytes before and after each array
FLOATS = ["float64", "float32", "float32", "float16", "float16", "bfloat16", "bfloat16"]
HALVES = ["float16", "bfloat16"]

# What may be irregular about an array. Outputs take all but the last two.
FREEDOMS = ("offset", "format", "order", "gaps", "gaps", "broadcast", "reversed")
STRIDED, PACKED, ALIGNED_OR_NOT = FREEDOMS[:-2], ("offset", "format"), ("offset",)


class Operand:
    """An array in a block of poisoned bytes. `array` is its place on the device, once it has one."""

    def __init__(self, name, layout, offset):
        self.name, self.layout, self.offset, self.array = name, layout, offset, None
        self.shape, self.strides, self.dtype = layout.shape, layout.strides, layout.dtype.name
        low, high = layout.reach
        width = layout.dtype.itemsize
        self.start = GUARD + (offset - low) * width
        blocks = math.ceil((self.start + high * width) / GUARD) + 1
        self.block = np.full(blocks * GUARD, POISON, np.uint8)

    def __str__(self):
        order = self.layout.format or f"strides {self.strides}"
        return f"{self.name} {self.shape} {self.dtype} {order} +{self.offset}"

    def within(self, block):
        """The elements, as a view of a copy of the block."""
        strides = [step * self.layout.dtype.itemsize for step in self.strides]
        return np.ndarray(self.shape, self.layout.dtype, block, self.start, strides)

    @property
    def values(self):
        """What it holds before the call, in float64."""
        return torch.tensor(np.array(self.within(self.block), np.float64, order="C"))

    def assign(self, values):
        self.within(self.block)[...] = np.asarray(values)
        return self


@dataclass
class Expected:
    """A right result. An element may differ by tolerance * (|value| + scale) + margin.

    `values` may be a function of all the results, for what is random.
    """

    values: Any
    precision: str
    scale: float
    margin: float


class Problem:
    """All of it follows from the family, the seed and the index.

    A family sets `run(handle, way)`, where the way is None for the default. `run` may return a dict
    of the results that are not operands. If there are other ways, it sets `search(handle, **options)`.
    """

    def __init__(self, family, seed, index, nonfinite=False):
        self.rng = np.random.default_rng([seed, zlib.crc32(family.encode()), index])
        self.index, self.nonfinite = index, nonfinite
        self.irregular = self.chance(0.4)
        self.operands, self.expected, self.words = [], {}, []
        self.run = self.search = None
        self.rough_default = False  # whether the default way may be Winograd, or sum by atomics

    def __str__(self):
        return "; ".join([" ".join(self.words), *map(str, self.operands)])

    def describe(self, *words, **settings):
        self.words += [*words, *(f"{name}={value}" for name, value in settings.items())]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def in_turn(self, options):
        """One of the options, such that consecutive problems have them all."""
        return options[self.index % len(options)]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def size(self, most):
        """1, an odd size, a multiple of 8, 16 or 64, or any."""
        step = self.pick(8, 16, 64)
        multiple = step * self.between(1, most // step) if step <= most else min(2, most)
        odd = 2 * self.between(0, (most - 1) // 2) + 1
        return self.pick(1, odd, odd, multiple, self.between(1, most))

    def channels(self, most, round_sizes):
        """With `round_sizes`, one that the tensor cores take."""
        if round_sizes:
            return self.pick(*(size for size in (8, 16, 24, 32, 64, 128, 192) if size <= most))
        return self.size(most)

    def shape(self, *most):
        return tuple(map(self.size, most))

    def normal(self, shape, scale=1.0):
        """No value is so near 0 that a half type could lose its sign."""
        values = self.rng.standard_normal(shape)
        return scale * (values + np.copysign(2.0**-8, values))

    def uniform(self, shape, low=0.5, high=1.5):
        return self.rng.uniform(low, high, shape)

    def input(self, name, values, dtype, format="NCHW", freedoms=STRIDED):
        return self.output(name, np.shape(values), dtype, format, freedoms).assign(values)

    def output(self, name, shape, dtype, format="NCHW", freedoms=STRIDED):
        count = self.pick(0, 1, 1, 2) if self.irregular and freedoms and shape else 0
        taken = {self.pick(*freedoms) for _ in range(count)}
        offset = self.pick(1, 2, 3, 4, 8) if "offset" in taken else 0
        return self.add(name, self._layout(tuple(shape), dtype, format, taken), offset)

    def add(self, name, layout, offset=0):
        self.operands.append(Operand(name, layout, offset))
        return self.operands[-1]

    def expect(self, name, values, precision, scale=1.0, margin=0.0):
        """Name a result. An operand of that name may be written, and no other."""
        self.expected[name] = Expected(values, precision, float(scale), margin)

    def _layout(self, shape, dtype, format, taken):
        axes = list(range(len(shape)))
        if (format == "NHWC") != ("format" in taken) and len(shape) > 2:
            axes = [0, *axes[2:], 1]
        if "order" in taken:
            self.rng.shuffle(axes)
        gapped = {self.pick(*axes), self.pick(*axes)} if "gaps" in taken else ()
        strides, step = [0] * len(shape), 1
        for axis in reversed(axes):
            if axis in gapped:
                step = self.pick(2 * step, step + 1, step + 3, step + 8)
            strides[axis] = step
            step *= shape[axis]
        if "broadcast" in taken:
            strides[self.pick(*axes)] = 0
        if "reversed" in taken:
            strides[self.pick(*axes)] *= -1
        return Layout.packed(as_dtype(dtype), shape)._replace(strides=tuple(strides))


def precision_of_products(dtype, math_type="default"):
    return "tf32" if dtype == "float32" and math_type != "fma" else dtype


def size_of_terms(product, a, b):
    """The largest root of the sum of squared terms: what the rounding of a sum is relative to."""
    return float(product(a * a, b * b).max().sqrt())

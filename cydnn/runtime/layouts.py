"""Where the elements of an array lie. Shapes are (N, C, spatial); strides count elements."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, RangeError
from cydnn.typing import Format

MAX_RANK = 8
ALLOCATION_ALIGNMENT = 256  # the bytes that CUDA aligns an allocation to
VECTOR_ALIGNMENT = 16  # the bytes of a kernel's widest load
Ints = tuple[int, ...]

_FORMATS: dict[str, Format] = {
    **dict.fromkeys(("NCHW", "NCDHW", "NCW"), "NCHW"),
    **dict.fromkeys(("NHWC", "NDHWC", "NWC"), "NHWC"),
}


def as_int(value: Any, name: str) -> int:  # noqa: ANN401 (it checks whatever it is given)
    """An int of any integer type."""
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} must be an int, not {type(value).__name__}") from None


def as_ints(values: Any, name: str, repeat: int = 1) -> Ints:  # noqa: ANN401 (likewise)
    """A sequence of ints as a tuple. A bare int stands for `repeat` of itself."""
    try:
        if isinstance(values, (int, np.integer)):
            return (int(values),) * repeat
        if isinstance(values, (str, bytes, set, dict)):
            raise TypeError
        return tuple(map(operator.index, values))
    except TypeError:
        raise ArgumentTypeError(
            f"{name} must be an int or a sequence of ints, not {values!r:.80}"
        ) from None


def as_shape(values: object) -> Ints:
    """A checked shape."""
    shape = as_ints(values, "shape")
    if len(shape) > MAX_RANK:
        raise ArgumentError(f"shape {shape} has {len(shape)} axes; the limit is {MAX_RANK}")
    if any(size < 0 for size in shape):
        raise ArgumentError(f"shape {shape} has a negative size")
    if math.prod(size or 1 for size in shape) >= 1 << 59:
        raise RangeError(f"shape {shape} has more elements than any memory holds")
    return shape


def as_format(format: object) -> Format:
    """Either "NCHW" or "NHWC", from a name of any rank or from cuDNN's constant."""
    name = getattr(format, "name", format)
    if isinstance(name, str) and (found := _FORMATS.get(name.upper().split("TENSOR_")[-1])):
        return found
    raise ArgumentError(f"format must be 'NCHW' or 'NHWC', not {format!r}")


def round_up(size: int, multiple: int) -> int:
    """The least multiple that is not below `size`."""
    return (size + multiple - 1) // multiple * multiple


def packed_strides(shape: Sequence[int], format: str = "NCHW") -> Ints:
    """The strides that leave no gaps, with the channel axis last in memory for "NHWC"."""
    order = list(range(len(shape)))
    if format == "NHWC" and len(shape) > 2:
        order.append(order.pop(1))
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


class Layout(NamedTuple):
    """The element type, shape and strides of an array."""

    dtype: np.dtype[Any]
    shape: Ints
    strides: Ints

    @classmethod
    def packed(cls, dtype: DTypeLike, shape: Sequence[int], format: str = "NCHW") -> Layout:
        """The layout with no gaps."""
        return cls(np.dtype(dtype), tuple(shape), packed_strides(shape, format))

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def reach(self) -> tuple[int, int]:
        """The offsets of the lowest element and of one past the highest."""
        if not self.size:
            return 0, 0
        ends = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0) + 1

    @property
    def nbytes(self) -> int:
        """The bytes from the lowest element to the end of the highest, gaps included."""
        low, high = self.reach
        return (high - low) * self.dtype.itemsize

    @property
    def order(self) -> Ints:
        """The axes from the outermost in memory to the innermost."""
        rank = len(self.shape)
        if rank > 2 and self.format == "NHWC":
            return (0, *range(2, rank), 1)
        return tuple(sorted(range(rank), key=lambda axis: -abs(self.strides[axis])))

    @property
    def format(self) -> Format | None:
        """Either "NCHW" or "NHWC", or None for any other strides."""
        names: tuple[Format, ...] = ("NCHW", "NHWC")
        exact = (name for name in names if self.strides == packed_strides(self.shape, name))
        return next(exact, None) or next((name for name in names if self.is_packed(name)), None)

    def is_packed(self, format: str) -> bool:
        """Whether the strides are those of `format`, axes of size 1 aside."""
        return self.has_strides(packed_strides(self.shape, format))

    def has_strides(self, strides: Sequence[int]) -> bool:
        """Whether `strides` would put every element in the same place."""
        axes = zip(self.shape, self.strides, strides, strict=True)
        return all(size == 1 or ours == theirs for size, ours, theirs in axes)

    @property
    def overlaps(self) -> bool:
        """Whether two elements may share an address."""
        span = 1
        for step, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and step < span:
                return bool(self.size)
            span += (size - 1) * step
        return False

    @property
    def dense(self) -> bool:
        """Whether the elements fill one block that starts at the first, in some order."""
        return not self.overlaps and self.reach == (0, self.size)

    def compacted(self) -> Layout:
        """The same order of axes with the gaps closed."""
        order = self.order
        steps = packed_strides([self.shape[axis] for axis in order])
        return self._replace(strides=tuple(steps[order.index(a)] for a in range(len(order))))

    def at(self, address: int, owner: object = None) -> np.ndarray[Any, Any]:
        """A NumPy view of the memory at `address`, which keeps `owner` alive."""
        itemsize = self.dtype.itemsize
        if not self.size:
            return np.empty(self.shape, self.dtype)
        window = _Window(
            owner,
            data=(address, False),
            typestr=f"|V{itemsize}",
            shape=self.shape,
            strides=tuple(step * itemsize for step in self.strides),
        )
        return np.asarray(window).view(self.dtype)


class _Window:
    def __init__(self, owner: object, **interface: object) -> None:
        self.owner = owner
        self.__array_interface__ = {"version": 3, **interface}


def layout_of_numpy(array: np.ndarray[Any, Any]) -> Layout:
    """The layout of a NumPy array whose strides are whole elements."""
    return Layout(array.dtype, array.shape, tuple(s // (array.itemsize or 1) for s in array.strides))

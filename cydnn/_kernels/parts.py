"""Views of any library's array as a formula's operand, with no copy and no loss of its stream."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeAlias

import numpy as np

from cydnn.runtime.arguments import check_given, format_of
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.errors import ArgumentError, Error
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import Ints, Layout, layout_of_numpy
from cydnn.typing import Anything, Array, Format

# NumPy does the index arithmetic on an array at this address, which is never read.
_NOWHERE = 1 << 60


class Role(NamedTuple):
    """How a formula sees an operand.

    One with a `reach` is a table: it is read or written at computed offsets within that many elements
    of its start. One that is `per_row` may be used outside the reductions. A `position` has no memory,
    and its values are its offsets.
    """

    layout: Layout
    reach: tuple[int, int] | None = None
    per_row: bool = False
    position: bool = False


class Part(Generic[Anything]):
    """An array, seen from `offset` bytes on through another layout."""

    __slots__ = "array", "key", "offset"

    def __init__(self, array: Anything, key: Role, offset: int = 0) -> None:
        self.array, self.key, self.offset = array, key, offset

    @classmethod
    def of(cls: type[Part], array: Any, name: str) -> Part:
        """The whole of an array."""
        if type(array) is cls:
            return array
        if type(array) is DeviceArray:
            return cls(array, Role(array.layout))
        check_given(array, name)
        try:
            return cls(array, Role(locate(array)[1]))
        except Error as error:
            raise error._within(name) from error.__cause__

    @classmethod
    def positions(cls: type[Part], shape: Ints, strides: Ints | None = None) -> Part:
        """The sum of each element's indices times `strides`; by default its row-major number."""
        layout = Layout.packed(np.int64, shape)
        return cls(None, Role(layout._replace(strides=strides or layout.strides), position=True))

    @classmethod
    def along(cls, axis: int, size: int, rank: int) -> Part:
        """The index along one axis."""
        return cls.positions(tuple(size if other == axis else 1 for other in range(rank)))

    @property
    def layout(self) -> Layout:
        return self.key.layout

    @property
    def shape(self) -> Ints:
        return self.key.layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.key.layout.dtype

    @property
    def format(self) -> Format:
        return format_of(self.key.layout)

    def view(self, function: Callable[..., Any], *args: Any) -> Part[Anything]:
        """The view that a NumPy function makes. It must not copy."""
        try:
            ghost = function(self.layout.at(_NOWHERE), *args)
        except (ValueError, IndexError, TypeError, OverflowError) as error:
            raise ArgumentError(f"for an array of {self.shape}: {error}") from None
        moved = ghost.ctypes.data - _NOWHERE if ghost.size else 0
        return Part(self.array, self.key._replace(layout=layout_of_numpy(ghost)), self.offset + moved)

    def __getitem__(self, index: tuple[Any, ...]) -> Part[Anything]:
        return self.view(lambda ghost: ghost[index if ... in index else (*index, ...)])

    def reshaped(self, shape: Ints) -> Part[Anything]:
        return self.view(lambda ghost: ghost.reshape(shape, copy=False))

    def per_row(self, per_row: bool = True) -> Part[Anything]:
        return Part(self.array, self.key._replace(per_row=per_row), self.offset)

    def table(self, shape: Ints, strides: Ints) -> Part[Anything]:
        """A table whose offsets count from the elements with this shape and these strides."""
        role = Role(Layout(self.dtype, shape, strides), self.layout.reach)
        return Part(self.array, role, self.offset)


Operand: TypeAlias = Array | Part | float  # what a formula computes with

"""A convolution's padding, which may differ at the two ends of an axis. cuDNN's cannot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from cydnn._calls.operands import result, spec
from cydnn._kernels.parts import Part, Role
from cydnn._kernels.remapping import Remap
from cydnn.runtime.arguments import each_axis
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Ints, Layout, as_ints
from cydnn.typing import Array, IntsLike

if TYPE_CHECKING:
    from cydnn import DeviceArray, Handle

Padding: TypeAlias = IntsLike | Sequence[IntsLike] | Literal["valid", "same"]


class Ends(NamedTuple):
    """The zeros before and after the elements of one axis."""

    before: int
    after: int

    def shared(self, size: int, reach: int, stride: int) -> tuple[int, Ends]:
        """The padding that cuDNN can give both ends, and the rest, which takes a copy.

        What follows the last window is never read, so only the number of windows must stay.
        """
        room = size + self.before - reach
        if (room + self.after) // stride == (room + self.before) // stride:
            return self.before, Ends(0, 0)
        both = min(self)
        return both, Ends(self.before - both, self.after - both)


def ends_of(padding: Padding, reach: Ints, stride: Ints) -> list[Ends]:
    """The argument `padding`, for windows that cover `reach` elements of each axis."""
    if isinstance(padding, str):
        if padding not in ("valid", "same"):
            raise ArgumentError(f"padding must be 'valid', 'same' or numbers, not {padding!r:.80}")
        if padding == "same" and max(stride) > 1:
            raise ArgumentError(f"padding='same' needs a stride of 1, not {stride}; give it as numbers")
        totals = [size - 1 if padding == "same" else 0 for size in reach]
        return [Ends(total // 2, total - total // 2) for total in totals]
    given: Any = padding
    entries = list(given) if isinstance(given, tuple) or np.ndim(given) else []
    if not any(map(np.iterable, entries)):
        return [Ends(both, both) for both in each_axis(given, "padding", len(reach))]
    pairs = [as_ints(entry, "each axis's padding") for entry in entries]
    if len(pairs) not in (1, len(reach)) or not all(len(pair) in (1, 2) for pair in pairs):
        raise ArgumentError(
            f"padding {tuple(pairs)} needs an int or a pair (before, after) for each of "
            f"{len(reach)} axes"
        )
    if not all(0 <= count < 1 << 31 for pair in pairs for count in pair):
        raise ArgumentError(f"padding {tuple(pairs)} must be from 0 to 2^31 - 1 at every end")
    ends = [Ends(pair[0], pair[-1]) for pair in pairs]
    return ends if len(ends) > 1 else ends * len(reach)


class Border:
    """The copies between dense images `inner`, and `outer`, which hold them from `start` on."""

    def __init__(self, inner: Layout, outer: Layout, start: Ints) -> None:
        self._inner, self._outer, self._snapshot = Role(inner), Role(outer), spec(outer)
        self._adding = Remap.window(inner, outer, tuple(-index for index in start)).gathering()
        self._cropping = Remap.window(outer, inner, start).gathering()

    def empty(self, handle: Handle) -> DeviceArray:
        return result(handle, self._snapshot)

    def added(self, handle: Handle, inner: Array) -> DeviceArray:
        """A copy with zeros around it."""
        outer = self.empty(handle)
        self._adding.run(handle, [Part(inner, self._inner)], [Part(outer, self._outer)])
        return outer

    def crop(self, handle: Handle, outer: Array, inner: Array) -> None:
        self._cropping.run(handle, [Part(outer, self._outer)], [Part(inner, self._inner)])

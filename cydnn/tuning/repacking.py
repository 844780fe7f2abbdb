"""Runs a problem on packed copies of its arrays, which live in the workspace."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from cydnn.runtime import copies
from cydnn.runtime.arrays import array_at
from cydnn.runtime.layouts import ALLOCATION_ALIGNMENT, Layout, round_up
from cydnn.tuning.ways import Runner

if TYPE_CHECKING:
    from cydnn import Handle


def _aligned(offset: int) -> int:
    return round_up(offset, ALLOCATION_ALIGNMENT)


def _as_copied(given: Layout, packed: Layout) -> tuple[Layout, Layout]:
    """An input whose elements overlap, and which keeps its strides, moves as one block."""
    if given == packed and given.overlaps and min(given.strides) >= 0:
        block = Layout.packed(given.dtype, (given.reach[1],))
        return block, block
    return given, packed


class RepackingRunner:
    """Copies the inputs from the `given` layouts to the `packed` ones, and the outputs back."""

    def __init__(
        self,
        inner: Runner,
        given: Sequence[Layout],
        packed: Sequence[Layout],
        outputs: int,
        blends: bool,
    ) -> None:
        self.inner = inner
        self.given, self.packed = zip(*map(_as_copied, given, packed), strict=True)
        self.read = range(len(given) if blends else len(given) - outputs)
        self.written = range(-outputs, 0)
        *self.offsets, self.end = accumulate((_aligned(part.nbytes) for part in packed), initial=0)
        self.workspace_size = ALLOCATION_ALIGNMENT + self.end + inner.workspace_size

    def run(self, handle: Handle, addresses: Sequence[int], workspace: int) -> None:
        stream, start = handle.stream, _aligned(workspace)
        staged = [start + offset for offset in self.offsets]
        theirs, ours = (
            [array_at(*place, stream._ordinal) for place in zip(*side, strict=True)]
            for side in ((addresses, self.given), (staged, self.packed))
        )
        for index in self.read:
            copies.copy(ours[index], theirs[index], stream)
        self.inner.run(handle, staged, start + self.end)
        for index in self.written:
            copies.copy(theirs[index], ours[index], stream)

"""What the solvers share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cydnn import ops
from cydnn.runtime.errors import StateError

if TYPE_CHECKING:
    from cydnn._kernels.symbols import Symbol
    from cydnn.descriptors.handle import Handle

LETTERS = {"float32": "S", "float64": "D"}


@ops.Formula
def length(x: Symbol) -> Symbol:
    """The 2-norm, even where the squares would overflow. It is NaN if an element is not finite."""
    top = ops.max(abs(x))
    return top * ops.sqrt(ops.sum((x / ops.where(top > 0, top, 1)) ** 2))


def check_may_wait(handle: Handle) -> None:
    """Refuse a graph capture before anything is put into it."""
    if handle.stream.is_capturing:
        raise StateError("it waits for the GPU, which a graph capture does not allow")

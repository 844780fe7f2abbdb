"""Operations that cuDNN knows only as a pattern of several."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cydnn._backend.operations import Array, Reduce
from cydnn._backend.symbolic import Composite, Tensor, apply, pointwise
from cydnn.runtime.layouts import Ints, Layout


@dataclass(frozen=True)
class Softmax(Composite):
    """exp(x) / its sum over `axis`, and the logarithm of that sum."""

    axis: int
    stored_fields = "axis"
    typed_outputs = (1,)

    def __str__(self) -> str:
        return "softmax"

    def shapes(self, x: Ints) -> list[Ints]:
        return [x, *Reduce("add", (self.axis,)).shapes(x)]

    def layouts(self, likely: list[Layout], x: Layout) -> list[Layout]:
        return [likely[0], *Reduce("add", (self.axis,)).layouts(likely[1:], x)]

    def expand(self, x: Tensor) -> list[Tensor]:
        """The engines for attention match this very order, the logarithm included."""
        (largest,) = apply(Reduce("max", (self.axis,)), x)
        powers = pointwise("exp", x - largest)
        (total,) = apply(Reduce("add", (self.axis,)), powers)
        return [powers / total, largest + pointwise("log", total)]

    def evaluate(self, x: Array) -> list[Array]:
        logarithm = np.logaddexp.reduce(x, self.axis, keepdims=True)
        return [np.exp(x - logarithm), logarithm]

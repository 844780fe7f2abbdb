"""Turns the ways of an equal problem into ways of the original, with its arrays in the workspace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from cydnn._calls.runners import Place, Runner, Steps
from cydnn._kernels.launcher import KernelRunner
from cydnn._kernels.remapping import Remap
from cydnn.tuning.choices import Rewritten
from cydnn.tuning.ways import Terms, Way

if TYPE_CHECKING:
    from cydnn import Handle


class Staged(NamedTuple):
    """An operand of the equal problem: the number of the original's, and the copy if it needs one."""

    operand: int
    remap: Remap | None


class Staging(NamedTuple):
    """What runs around an equal problem, whose last operand is its output.

    `mending(alpha, device)` runs last, on the original's operands with the numbers in `mended`.
    """

    rewrite: str
    operands: Sequence[Staged]
    mending: Callable[[float, int], Runner] | None = None
    mended: Sequence[int] = ()

    def way(self, handle: Handle, terms: Terms, inner: Way) -> Way:
        """A way of the equal problem as one of the original."""
        forbidden = inner.forbidden
        if self.mending and terms.beta:
            forbidden = "it could not mend a spread of NaN in an output that it adds to"
        return inner._replace(
            choice=Rewritten(self.rewrite, inner.choice),
            build=partial(self._runner, handle, terms, inner),
            forbidden=forbidden,
        )

    def _runner(self, handle: Handle, terms: Terms, inner: Way) -> Runner:
        middle, steps, device = inner.build(), Steps(), handle.stream._ordinal
        places, copy_back = [], None
        for number, (operand, remap) in enumerate(self.operands, 1):
            given = Place(operand, 0)
            if remap is None or remap.is_needless:
                places.append(given)
                continue
            places.append(staged := steps.temporary(remap.result.nbytes))
            is_output = number == len(self.operands)
            if not is_output or terms.beta:
                steps.add(KernelRunner(remap.gathering(), device, 2), given, staged)
            if is_output:
                copy_back = KernelRunner(remap.scattering(), device, 2), staged, given
        steps.add(middle, *places)
        if copy_back:
            steps.add(*copy_back)
        if self.mending:
            steps.add(self.mending(terms.alpha, device), *(Place(n, 0) for n in self.mended))
        return steps

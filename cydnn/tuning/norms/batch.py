"""Batch normalisation's own kernel, as a way to run a `NormalizationProblem`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cydnn._kernels.launcher import KernelRunner
from cydnn.runtime import devices
from cydnn.runtime.layouts import Layout
from cydnn.tuning.batch_norm import programs, tiling
from cydnn.tuning.batch_norm.passes import Channels, Pass

if TYPE_CHECKING:
    from cydnn import Handle
    from cydnn.tuning.norms.problem import NormalizationProblem

# The kernel's names for the operands, where they differ.
_NAMES = {
    "y": "out",
    "dx": "out",
    "weight": "scale",
    "invstd": "spread",
    "dweight": "first_kept",
    "dbias": "second_kept",
}


def takes(problem: NormalizationProblem) -> bool:
    """Its parameters have the statistics' type, and its backward writes both their gradients."""
    has_wide_parameters = problem.parameter_dtype == problem._statistic.dtype.name
    return has_wide_parameters and (problem.direction == "forward" or problem.bias)


class BatchNormRunner:
    """Gives the kernel a null address for each array that the problem lacks."""

    def __init__(self, problem: NormalizationProblem, device: int, aligned: bool) -> None:
        x = Layout.packed(problem.dtype, problem.input, problem.format)
        cover = tiling.cover_for(Channels.of(x, per_activation=False), training=True)
        work = Pass(training=True, backward=problem.direction == "backward")
        tiles = tiling.tiling_for(cover, work, devices.properties(device).multiprocessors)
        program = programs.program(work, tiles, aligned)
        numbers = programs.Numbers(
            problem.epsilon, alpha=1, beta=0, new_weight=1, old_weight=0, coefficient=0
        )
        self.workspace_size = 0 if program.scratch is None else program.scratch.layout.nbytes
        self.kernel = KernelRunner(program, device, len(programs.Arrays._fields), numbers)
        self.names = [_NAMES.get(name, name) for name in problem.operands]

    def run(self, handle: Handle, addresses: Sequence[int], workspace: int) -> None:
        given = dict(zip(self.names, addresses, strict=True))
        self.kernel.run(handle, [given.get(name, 0) for name in programs.Arrays._fields], workspace)

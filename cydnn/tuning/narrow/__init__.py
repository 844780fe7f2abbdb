"""Our direct kernels for one to four input channels, as ways to run a problem. See docs/narrow.md."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from cydnn._calls.failures import not_supported
from cydnn.tuning import direct
from cydnn.tuning.choices import OwnKernel
from cydnn.tuning.epilogue import Epilogue
from cydnn.tuning.gpus import gpu_of
from cydnn.tuning.narrow import rules
from cydnn.tuning.narrow.layers import NEEDS, layer_of
from cydnn.tuning.narrow.programs import NAME, Kernel
from cydnn.tuning.narrow.tiling import Knobs, Tiling
from cydnn.tuning.ways import Terms, Way

if TYPE_CHECKING:
    from cydnn import Handle
    from cydnn.tuning.convolution import ConvolutionProblem


def applies(problem: ConvolutionProblem) -> bool:
    """Whether the kernels can run the problem on any GPU that has their instructions."""
    layer = layer_of(problem)
    return layer is not None and any(rules.tilings(layer, rules.SMALLEST))


def is_default(problem: ConvolutionProblem) -> bool:
    """Whether they should run it when there has been no search."""
    layer = layer_of(problem)
    return layer is not None and rules.is_worth_compiling(layer) and applies(problem)


def ways(
    handle: Handle, problem: ConvolutionProblem, terms: Terms, epilogue: Epilogue | None = None
) -> Iterator[Way]:
    """The default knobs, and then the others that a search should try. An older GPU has none."""
    layer, device = layer_of(problem), handle.stream._ordinal
    if layer is not None:
        gpu = gpu_of(device)
        kernels = (Kernel(problem, tiling, terms, epilogue) for tiling in rules.tilings(layer, gpu))
        yield from direct.ways_of(kernels, device, gpu.capability)


def way(
    handle: Handle,
    problem: ConvolutionProblem,
    terms: Terms,
    choice: OwnKernel,
    epilogue: Epilogue | None = None,
) -> Way:
    """A way that was chosen before, by a search or by the caller."""
    knobs = Knobs(**direct.knobs_in(choice, NAME, Knobs._fields))
    layer, device = layer_of(problem), handle.stream._ordinal
    if layer is None:
        raise not_supported(NEEDS)
    tiling = Tiling(layer, knobs)
    if flaw := tiling.flaw(gpu_of(device)):
        raise not_supported(f"the narrow kernel cannot run with these knobs: {flaw}")
    return Kernel(problem, tiling, terms, epilogue).way(device)

"""Our direct kernels for depthwise convolutions, as ways to run a problem. See docs/depthwise.md."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from cydnn._calls.failures import not_supported
from cydnn.tuning import direct
from cydnn.tuning.choices import OwnKernel
from cydnn.tuning.depthwise import rules
from cydnn.tuning.depthwise.layers import layer_of
from cydnn.tuning.depthwise.programs import NAME, Kernel
from cydnn.tuning.depthwise.tiling import Knobs, Tiling
from cydnn.tuning.epilogue import Epilogue
from cydnn.tuning.gpus import SMALLEST, gpu_of
from cydnn.tuning.ways import Terms, Way

if TYPE_CHECKING:
    from cydnn import Handle
    from cydnn.tuning.convolution import ConvolutionProblem


def applies(problem: ConvolutionProblem) -> bool:
    """Whether the kernels can run the problem, on any GPU."""
    layer = layer_of(problem)
    return layer is not None and rules.has_tiling(layer, SMALLEST)


def is_default(problem: ConvolutionProblem) -> bool:
    """Whether they should run it when there has been no search."""
    layer = layer_of(problem)
    return layer is not None and rules.is_worth_compiling(layer) and applies(problem)


def ways(
    handle: Handle, problem: ConvolutionProblem, terms: Terms, epilogue: Epilogue | None = None
) -> Iterator[Way]:
    """The default knobs, and then the others that a search should try."""
    layer, device = layer_of(problem), handle.stream._ordinal
    if layer is None:
        return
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
    layer, device = layer_of(problem), handle.stream._ordinal
    knobs = Knobs(**direct.knobs_in(choice, NAME, Knobs._fields))
    if layer is None:
        raise not_supported(
            "the depthwise kernel needs one filter for each channel, one of the types float16, "
            "bfloat16 and float32, both images packed in one format, and under 2^30 elements in each"
        )
    tiling = Tiling(layer, knobs)
    if flaw := tiling.flaw(gpu_of(device)):
        raise not_supported(f"the knobs do not fit the problem: {flaw}")
    return Kernel(problem, tiling, terms, epilogue).way(device)

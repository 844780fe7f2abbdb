"""Our direct kernels for depthwise convolutions, as ways to run a problem. See docs/depthwise.md."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import TYPE_CHECKING

from cydnn._calls.failures import not_supported
from cydnn._calls.generated import types as t
from cydnn._calls.runners import Runner
from cydnn.runtime import compiler
from cydnn.tuning.choices import OwnKernel
from cydnn.tuning.depthwise import rules
from cydnn.tuning.depthwise.gpus import SMALLEST, gpu_of
from cydnn.tuning.depthwise.layers import layer_of
from cydnn.tuning.depthwise.programs import Kernel
from cydnn.tuning.depthwise.tiling import Knobs, Tiling
from cydnn.tuning.epilogue import Epilogue
from cydnn.tuning.ways import Terms, Way

if TYPE_CHECKING:
    from cydnn import Handle
    from cydnn.tuning.convolution import ConvolutionProblem

NAME = "depthwise"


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
    if (default := next(kernels, None)) is None:
        return
    yield _way(default, device)
    # Only a search comes this far. The threads fill the cache on disk, while it times what is ready.
    pool = ThreadPoolExecutor(os.cpu_count())
    rest = [(kernel, pool.submit(_compile_ahead, kernel, gpu.capability)) for kernel in kernels]
    pool.shutdown(wait=False)
    for kernel, compilation in rest:
        yield _way(kernel, device)._replace(build=partial(_build_after, compilation, kernel, device))


def way(
    handle: Handle,
    problem: ConvolutionProblem,
    terms: Terms,
    choice: OwnKernel,
    epilogue: Epilogue | None = None,
) -> Way:
    """A way that was chosen before, by a search or by the caller."""
    layer, device = layer_of(problem), handle.stream._ordinal
    if choice.kernel != NAME:
        raise not_supported(f"a convolution has no kernel named {choice.kernel!r}")
    if layer is None:
        raise not_supported(
            "the depthwise kernel needs one filter for each channel, one of the types float16, "
            "bfloat16 and float32, both images packed in one format, and under 2^30 elements in each"
        )
    tiling = Tiling(layer, _knobs_in(choice))
    if flaw := tiling.flaw(gpu_of(device)):
        raise not_supported(f"the knobs do not fit the problem: {flaw}")
    return _way(Kernel(problem, tiling, terms, epilogue), device)


def _knobs_in(choice: OwnKernel) -> Knobs:
    try:
        knobs = Knobs(**dict(choice.knobs))
    except (TypeError, ValueError):
        raise not_supported(f"the depthwise kernel's knobs are {', '.join(Knobs._fields)}") from None
    if not all(type(value) is int for value in knobs):
        raise not_supported("each knob of the depthwise kernel must be an int")
    return knobs


def _way(kernel: Kernel, device: int) -> Way:
    choice = OwnKernel(NAME, tuple(kernel.tiling.knobs._asdict().items()))
    return Way(choice, t.CUDNN_FMA_MATH, (), partial(kernel.runner, device))


def _compile_ahead(kernel: Kernel, capability: tuple[int, int] | None) -> None:
    if capability and compiler.cache_folder():
        compiler.compile_source(kernel.source, "run", capability)


def _build_after(compilation: Future[None], kernel: Kernel, device: int) -> Runner:
    wait([compilation])
    return kernel.runner(device)

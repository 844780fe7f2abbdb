"""What our direct convolution kernels share: their operands, their twin in NumPy, and their ways."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from cydnn._calls.failures import not_supported
from cydnn._calls.families.common import blend
from cydnn._calls.generated.types import cudnnMathType_t
from cydnn._calls.runners import Runner
from cydnn.runtime import compiler
from cydnn.runtime.layouts import Layout
from cydnn.tuning.choices import OwnKernel
from cydnn.tuning.engines import forbids
from cydnn.tuning.epilogue import IDENTITY, Epilogue, kernel_settings
from cydnn.tuning.ways import Terms, Way

if TYPE_CHECKING:
    from cydnn.tuning.convolution import ConvolutionProblem

TilingT = TypeVar("TilingT")


@dataclass(frozen=True)
class DirectKernel(ABC, Generic[TilingT]):
    """A problem with all that decides its kernel."""

    problem: ConvolutionProblem
    tiling: TilingT
    terms: Terms
    epilogue: Epilogue | None = None
    name: ClassVar[str]
    math_type: ClassVar[cudnnMathType_t]

    @property
    @abstractmethod
    def knobs(self) -> dict[str, int]:
        """What its choice records."""

    @property
    @abstractmethod
    def source(self) -> str:
        """The kernel's text."""

    @abstractmethod
    def runner(self, device: int) -> Runner:
        """It compiles the kernel, and neither allocates nor waits."""

    def way(self, device: int) -> Way:
        choice = OwnKernel(self.name, tuple(self.knobs.items()))
        forbidden = forbids(self.problem.conv.math_type, self.math_type)
        return Way(choice, self.math_type, (), partial(self.runner, device), forbidden)

    @property
    def _array_count(self) -> int:
        if self.epilogue is None:
            return 3
        return 4 if self.epilogue.alpha2 is None else 5

    @property
    def _numbers(self) -> tuple[float, float, float]:
        """alpha, beta and the activation's coefficient."""
        if self.epilogue is None:
            return self.terms.alpha, self.terms.beta, 0.0
        return self.epilogue.alpha1, self.epilogue.alpha2 or 0.0, self.epilogue.activation.formula[1]

    @property
    def _forward_settings(self) -> dict[str, int | bool]:
        """The constants that say what follows the sums, and which arrays take part."""
        _, beta, _ = self._numbers
        return {
            **kernel_settings(self.epilogue.activation if self.epilogue else IDENTITY),
            "ROUGH": self.problem.y.dtype.itemsize == 2,
            "ADDS": bool(beta),
            "BIASED": self.epilogue is not None,
            "RESIDUAL_AT": min(self._array_count - 1, 3),
            "TARGET_AT": self._array_count - 1,
        }

    def _in_numpy(self, addresses: Sequence[int], numbers: Sequence[float]) -> None:
        problem, (alpha, beta, _) = self.problem, numbers
        first, second, last = problem.layouts
        inputs, result = (first.at(addresses[0]), second.at(addresses[1])), last.at(addresses[-1])
        sums = problem._calls.expected(problem.conv, *inputs, last.shape)
        if self.epilogue is None:
            blend(result, sums, alpha, beta)
            return
        bias = Layout.packed(last.dtype, (last.shape[1], *[1] * len(last.shape[2:]))).at(addresses[2])
        total = alpha * sums + bias.astype(float)
        if beta:
            total += beta * last.at(addresses[3]).astype(float)
        blend(result, self.epilogue.activation.forward(total))


def ways_of(
    kernels: Iterator[DirectKernel[Any]], device: int, capability: tuple[int, int] | None
) -> Iterator[Way]:
    """The way of the default, which comes first, and then the others that a search should try."""
    if (default := next(kernels, None)) is None:
        return
    yield (way := default.way(device))
    if way.forbidden:  # so are the others
        return
    # The threads fill the cache on disk, while a search times what is ready.
    pool = ThreadPoolExecutor(os.cpu_count())
    rest = [(kernel, pool.submit(_compile_ahead, kernel, capability)) for kernel in kernels]
    pool.shutdown(wait=False)
    for kernel, compilation in rest:
        yield kernel.way(device)._replace(build=partial(_build_after, compilation, kernel, device))


def knobs_in(choice: OwnKernel, kernel: str, names: Sequence[str]) -> dict[str, int]:
    """The knobs of a choice, which must be for this kernel and give an int for each name."""
    if choice.kernel != kernel:
        raise not_supported(f"a convolution has no kernel named {choice.kernel!r}")
    try:
        knobs = dict(choice.knobs)
    except (TypeError, ValueError):
        knobs = {}
    if set(knobs) != set(names):
        raise not_supported(f"the {kernel} kernel's knobs are {', '.join(names)}")
    if not all(type(value) is int for value in knobs.values()):
        raise not_supported(f"each knob of the {kernel} kernel must be an int")
    return knobs


def _compile_ahead(kernel: DirectKernel[Any], capability: tuple[int, int] | None) -> None:
    if capability and compiler.cache_folder():
        compiler.compile_source(kernel.source, "run", capability)


def _build_after(compilation: Future[None], kernel: DirectKernel[Any], device: int) -> Runner:
    wait([compilation])
    return kernel.runner(device)

"""Our direct kernels for convolutions, by the name in their `OwnKernel`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from cydnn._calls.failures import not_supported
from cydnn.tuning import depthwise, narrow, small
from cydnn.tuning.choices import OwnKernel
from cydnn.tuning.epilogue import Epilogue
from cydnn.tuning.ways import Terms, Way

if TYPE_CHECKING:
    from cydnn import ConvolutionProblem, Handle


class Kernels(Protocol):
    """A package of kernels. With an epilogue, its runners take a fused convolution's operands."""

    def is_default(self, problem: ConvolutionProblem) -> bool: ...

    def ways(
        self,
        handle: Handle,
        problem: ConvolutionProblem,
        terms: Terms,
        epilogue: Epilogue | None = None,
    ) -> Iterator[Way]: ...

    def way(
        self,
        handle: Handle,
        problem: ConvolutionProblem,
        terms: Terms,
        choice: OwnKernel,
        epilogue: Epilogue | None = None,
    ) -> Way: ...


KERNELS: dict[str, Kernels] = {"depthwise": depthwise, "narrow": narrow, "small": small}


def kernels_named(name: str) -> Kernels:
    """The package of a choice, which may come from a file or a user."""
    if name not in KERNELS:
        raise not_supported(f"a convolution has no kernel called {name!r}")
    return KERNELS[name]

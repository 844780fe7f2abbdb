"""`OperationGraph`: the operations between some inputs and outputs, and their engines and plans."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np

from cydnn._backend.engines import Engine, EngineInfo
from cydnn._calls.generated import types as t
from cydnn._calls.manual.handle import as_handle
from cydnn._calls.options import Option
from cydnn.runtime.arrays import DeviceArray, allocate_layout
from cydnn.runtime.errors import NotSupportedError
from cydnn.tuning.graph import GraphProblem
from cydnn.tuning.plan import Plan
from cydnn.tuning.problems import PlanOptions, SearchOptions
from cydnn.tuning.results import SearchResults
from cydnn.tuning.ways import FULL_ALIGNMENT
from cydnn.typing import DeviceLike, MathType, StreamLike

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from cydnn._backend.engines import LoweredGraph
    from cydnn._backend.symbolic import Tensor
    from cydnn.descriptors.handle import Handle
    from cydnn.tuning.candidates import Candidate
    from cydnn.tuning.choices import Choice

_HEURISTICS = Option(
    "mode", A=t.CUDNN_HEUR_MODE_A, B=t.CUDNN_HEUR_MODE_B, fallback=t.CUDNN_HEUR_MODE_FALLBACK
)


class OperationGraph:
    """All that computes `outputs` from `inputs`. Its plans take their arrays in that order.

    It is a snapshot: later changes to the tensors do not reach it.

    Parameters
    ----------
    inputs
        The tensor or tensors whose arrays the caller supplies.
    outputs
        The tensor or tensors that are stored. Those in between never reach memory.
    math_type
        "default", "tensor_op", "allow_conversion" or "fma", as in `ConvolutionDescriptor`. "fma" keeps
        float32 off TF32. By default it is that of the graph's convolution.
    """

    def __init__(
        self,
        inputs: Tensor | Sequence[Tensor],
        outputs: Tensor | Sequence[Tensor],
        *,
        math_type: MathType | t.cudnnMathType_t | None = None,
    ) -> None:
        self.problem = GraphProblem.of(inputs, outputs, math_type=math_type)

    def __repr__(self) -> str:
        return f"<OperationGraph {self.problem}>"

    def plan(
        self,
        handle: Handle,
        choice: Choice | Candidate | None = None,
        **terms: Unpack[PlanOptions],
    ) -> Plan:
        """A `Plan` that runs the graph. If no engine takes it, the error gives each one's reason.

        Parameters
        ----------
        choice
            An `Engine`, or a row of a search. By default it is the winner of a search, or else the
            first of the heuristics' engines that builds.
        deterministic
            Whether to use only engines that give the same bits on every run.
        workspace_limit
            The most bytes of workspace that the plan may need. The handle's own limit holds too.
        """
        return self.problem.plan(handle, choice, **terms)

    def search(self, handle: Handle, **options: Unpack[SearchOptions]) -> SearchResults:
        """Time the engines that the heuristics list, and return their `SearchResults`.

        Parameters
        ----------
        workspace_limit, deterministic, time_budget, check, cold, refresh
            These are as in `cydnn.search`.
        """
        return self.problem.search(handle, **options)

    def heuristics(
        self, handle: Handle, mode: Literal["A", "B", "fallback"] | t.cudnnBackendHeurMode_t = "A"
    ) -> list[Engine]:
        """The engines with their knobs that cuDNN proposes, best first.

        Parameters
        ----------
        mode
            "A" for the quick heuristics, "B" for slower ones that may choose better, or "fallback" for
            engines that are general and not tuned for speed.
        """
        found = self._lowered(handle).suggestions([_HEURISTICS.member(mode)])
        return [configuration.engine for configuration in found]

    def engines(self, handle: Handle) -> list[EngineInfo]:
        """The engines for graphs of this kind, with their notes and the ranges of their knobs."""
        graph, found = self._lowered(handle), []
        for number in range(graph.engine_count):
            with suppress(NotSupportedError):  # some numbers are not in use
                found.append(graph.describe(number))
        return found

    def empty_outputs(
        self, *, device: DeviceLike | None = None, stream: StreamLike | None = None
    ) -> list[DeviceArray]:
        """An uninitialised array for each output.

        Parameters
        ----------
        device, stream
            Where the arrays are made, as in `cydnn.empty`.
        """
        layouts = self.problem.layouts[-self.problem.outputs :]
        return [allocate_layout(layout, device, stream) for layout in layouts]

    def evaluate(self, *inputs: ArrayLike) -> list[np.ndarray[Any, Any]]:
        """The outputs in float64, from NumPy arrays, by `cydnn.reference`.

        Parameters
        ----------
        *inputs
            A NumPy array for each of the graph's inputs, in their order.
        """
        return self.problem.evaluate(*inputs)

    def _lowered(self, handle: Handle) -> LoweredGraph:
        return self.problem.lowered(as_handle(handle, "OperationGraph"), FULL_ALIGNMENT)

"""`Handle`."""

from cydnn._calls.handles cimport HandleBase

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from cydnn._calls import failures
from cydnn.descriptors.arithmetic import ArithmeticOperations
from cydnn.descriptors.normalization import NormalizationOperations
from cydnn.descriptors.softmax import SoftmaxOperations
from cydnn.descriptors.transform import TransformOperations
from cydnn.runtime import graphs
from cydnn.runtime.arguments import as_flag
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.graphs import CudaGraph
from cydnn.runtime.layouts import as_int
from cydnn.runtime.scopes import contextmanager
from cydnn.runtime.workspace import Workspace
from cydnn.tuning import errata, planner
from cydnn.tuning.kept import kept_plans
from cydnn.typing import DeviceLike, StreamLike

if TYPE_CHECKING:
    from cydnn import Candidate, Problem


class Handle(HandleBase, ArithmeticOperations, NormalizationOperations, SoftmaxOperations,
             TransformOperations):
    """cuDNN on one device and one stream, with the plans and the workspace that its calls keep.

    Threads that share a handle take turns.

    Parameters
    ----------
    device
        A GPU's number, any library's device, or "cpu" for the NumPy reference device. By default it is
        the device of `stream`, or else the default device.
    stream
        Any library's stream. By default it is the legacy default stream, as in C.
    sync
        Whether calls are ordered against the other streams that use their arrays. Without that they
        cost less, and the order is the caller's task.
    workspace
        The `Workspace` that its calls borrow from. By default it has its own, with no limit.
    exclude
        The engines of cuDNN that it must never run: numbers, or words such as "forward:5".
    search
        Whether each problem is searched at its first call. By default it is if the environment variable
        `CYDNN_SEARCH` is 1.
    """

    _excluded: frozenset[tuple[str | None, int]] = frozenset()
    _searches: bool | None = None

    def __init__(self, device: DeviceLike | None = None, stream: StreamLike | None = None, *,
                 sync: bool = True, workspace: Workspace | None = None,
                 exclude: errata.Exclusions = (), search: bool | None = None) -> None:
        excluded = errata.as_exclusions(exclude, "exclude")
        self._searches = None if search is None else as_flag(search, "search")
        HandleBase.__init__(self, device, stream, sync=sync, workspace=workspace)
        self._excluded = excluded

    @property
    def exclude(self) -> list[str]:
        """The engines that its plans and searches leave out, beside those in `CYDNN_EXCLUDE`.

        Set it to numbers, or to words such as "forward:5" for the engine of one operation: forward,
        backward_data, backward_filter, or graph, which includes the fused convolution.
        """
        return errata.exclusion_words(self._excluded)

    @exclude.setter
    def exclude(self, engines: errata.Exclusions) -> None:
        with self._locked():
            self._excluded = errata.as_exclusions(engines, "exclude")
            self._plans.clear()

    @property
    def search(self) -> bool:
        """Whether it searches each problem at its first call, as PyTorch's benchmark mode does."""
        return planner.variable_asks_for_searches() if self._searches is None else self._searches

    @search.setter
    def search(self, searches: bool) -> None:
        with self._locked():
            self._searches = as_flag(searches, "search")
            self._plans.clear()

    @property
    def _shared_plans(self) -> WeakValueDictionary[Any, Any]:
        """By their graphs, the compiled plans that several of the kept ones run."""
        return vars(self).setdefault("_shared", WeakValueDictionary())

    def synchronize(self) -> None:
        """Wait until all work on the handle's stream is done."""
        self.stream.synchronize()

    @contextmanager
    def capture(self) -> Iterator[CudaGraph]:
        """Record the calls of a `with` block as a CUDA graph, instead of running them.

        Inside the block, `stream` is the one being captured: pass it to any copy or fill.
        """
        if self.device == "cpu":
            raise failures.not_supported("graph capture is not supported on the reference device")
        with self._on_private_stream() as (private, home), graphs.capture(private, home) as graph:
            yield graph

    @property
    def plans(self) -> list[tuple[Problem, Candidate]]:
        """Each problem that has a kept plan, with the `Candidate` that runs it; the latest last."""
        return kept_plans(self)

    @property
    def max_plans(self) -> int:
        """How many plans the handle keeps. Past that, the least recently used go."""
        return (<HandleBase> self).plan_limit

    @max_plans.setter
    def max_plans(self, count: int) -> None:
        if not 0 < as_int(count, "max_plans") < 1 << 31:
            raise ArgumentError(f"max_plans must be from 1 to 2^31 - 1, not {count}")
        (<HandleBase> self).plan_limit = count

    def clear_plans(self) -> None:
        """Drop the kept plans. Those in a captured graph stay valid."""
        with self._locked():
            self._plans.clear()

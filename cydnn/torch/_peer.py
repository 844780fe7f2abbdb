"""Times PyTorch's own call for a problem, by the method of a search."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch

from cydnn._calls.failures import not_supported
from cydnn.runtime.streams import Stream
from cydnn.torch._peer_calls import Call, call_for
from cydnn.tuning.problems import Problem
from cydnn.tuning.race import FINAL, FINAL_RUNS
from cydnn.tuning.saved import Options
from cydnn.tuning.scratch import Scratch
from cydnn.tuning.timing import Replay, Stopwatch, Work

VERSION = str(torch.__version__)
_WARM_UP, _HOST_RUNS = 3, 5


def peer_times(problem: Problem, device: int | str, options: Options) -> tuple[float, float]:
    """The seconds of one call on the device, and on the host.

    Raises `NotSupportedError` if PyTorch has no such call, or refuses it.
    """
    if device != "cpu" and not torch.cuda.is_available():
        raise not_supported("this PyTorch cannot use a GPU")
    allows_tf32 = problem._keywords().get("math_type") != "fma"
    try:
        with _settings(allows_tf32, options.deterministic), _current_stream(device) as stream:
            call = call_for(problem, tensors_of(problem, Scratch(problem, stream, check=False)))
            return _times(Stopwatch(stream, options.cold), call)
    except (RuntimeError, ValueError, BufferError) as error:
        raise not_supported(str(error).strip().partition("\n")[0]) from None


def tensors_of(problem: Problem, scratch: Scratch) -> dict[str, torch.Tensor]:
    """The problem's operands by name, on the memory of the scratch arrays."""
    arrays = *scratch.inputs, *scratch.outputs
    return dict(zip(problem.operands, map(torch.from_dlpack, arrays), strict=True))


@contextmanager
def _settings(allows_tf32: bool, deterministic: bool) -> Iterator[None]:
    """PyTorch may search too, and has the same terms as our ways."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    settings = [
        (cudnn, "benchmark", True),
        (cudnn, "deterministic", deterministic),
        (cudnn, "allow_tf32", allows_tf32),
        (matmul, "allow_tf32", allows_tf32),
    ]
    with ExitStack() as undo:
        for owner, name, value in settings:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@cache
def _side_stream(device: int | str) -> torch.cuda.Stream:
    """One serves all problems, since PyTorch keeps memory and a cuBLAS workspace for each stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _current_stream(device: int | str) -> Iterator[Stream]:
    """A stream that can be captured, and that both libraries put their work on."""
    if device == "cpu":
        yield Stream(device)
        return
    side = _side_stream(device)
    with torch.cuda.device(device), torch.cuda.stream(side):
        yield Stream.from_handle(side.cuda_stream, device)
        side.synchronize()
    torch.cuda.empty_cache()


def _times(watch: Stopwatch, call: Call) -> tuple[float, float]:
    def work() -> None:
        call()

    for _ in range(_WARM_UP):  # the first runs choose and load the kernels
        work()
    host_time = watch.host_time(work, _HOST_RUNS)
    replay = _recorded(watch, work, 1)
    if (batch := watch.batch_for(replay.seconds(), FINAL)) > 1:
        replay = _recorded(watch, work, batch)
    return statistics.median(replay.seconds() for _ in range(FINAL_RUNS)), host_time


def _recorded(watch: Stopwatch, work: Work, batch: int) -> Replay:
    """PyTorch must make the capture itself, since its calls allocate their results."""
    if watch.stream.device == "cpu":
        return watch.record(work, batch)
    graph = torch.cuda.CUDAGraph()
    # In the stricter modes, a free by cydnn's garbage collection would spoil the capture.
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="relaxed"):
        for _ in range(batch):
            work()
    return Replay(watch, graph.replay, batch, None)

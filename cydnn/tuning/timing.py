"""Times work on the device by replaying a CUDA graph, which keeps the host's time out."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

from cydnn.runtime import devices, graphs
from cydnn.runtime.arrays import empty
from cydnn.runtime.errors import CudaError
from cydnn.runtime.streams import Event, Stream
from cydnn.tuning.ways import REFUSALS

Work = Callable[[], None]
MAX_BATCH = 32


class Stopwatch:
    """Times work that goes to `stream`. With `cold`, each run begins with a flushed L2 cache."""

    def __init__(self, stream: Stream, cold: bool = False) -> None:
        self.stream = stream
        self.start, self.stop = Event(stream.device), Event(stream.device)
        cache = devices.properties(stream._ordinal).l2_cache
        self.ballast = empty(2 * cache, "uint8", stream=stream) if cold else None

    def host_time(self, work: Work, runs: int) -> float:
        """The median seconds that the host spends to enqueue the work."""
        times = []
        for _ in range(runs):
            began = time.perf_counter()
            work()
            times.append(time.perf_counter() - began)
        self.stream.synchronize()
        return statistics.median(times)

    def batch_for(self, seconds: float, length: float) -> int:
        """How many runs make a replay last `length`, so that the gap between replays fades."""
        if self.ballast is not None:
            return 1
        return max(1, min(round(length / max(seconds, 1e-9)), MAX_BATCH))

    def record(self, work: Work, batch: int = 1) -> Replay:
        """`batch` runs of the work as a graph; or as plain calls, if it cannot be captured."""

        def repeat() -> None:
            for _ in range(batch):
                work()

        if self.stream.ptr:  # the reference device has no graphs, and no streams
            try:
                with graphs.capture(self.stream, self.stream) as graph:
                    began = time.perf_counter()
                    repeat()
                    host_time = (time.perf_counter() - began) / batch
                return Replay(self, graph.launch, batch, host_time)
            except (*REFUSALS, CudaError):
                pass
        return Replay(self, repeat, batch, None)


class Replay:
    """Recorded work. `host_time` is what one run cost the host during the capture."""

    def __init__(self, watch: Stopwatch, launch: Work, batch: int, host_time: float | None) -> None:
        self.watch, self.launch, self.batch, self.host_time = watch, launch, batch, host_time

    def seconds(self, lead_in: bool = True) -> float:
        """The device's time for one run. A lead-in keeps the device busy while the host enqueues."""
        watch = self.watch
        if lead_in:
            self.launch()
        if watch.ballast is not None:
            watch.ballast.fill(0, stream=watch.stream)
        watch.start._record(watch.stream)
        self.launch()
        watch.stop._record(watch.stream)
        return watch.stop.seconds_since(watch.start) / self.batch


def spread(times: Sequence[float]) -> float:
    """The distance between the first and third quartiles."""
    if len(times) < 2:
        return 0.0
    low, _, high = statistics.quantiles(times, n=4, method="inclusive")
    return high - low

"""CUDA graphs: work recorded once and launched as a whole."""

cimport cython

from cydnn.runtime.driver cimport CPU, api, check, destroy
from cydnn.runtime.launch cimport Launch, launch_on
from cydnn.runtime.memory cimport View, dense_bytes, set_layout
from cydnn.runtime.streams cimport Stream, to_stream

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Self

import numpy as np

from cydnn.runtime import driver, dry_runs, memory
from cydnn.runtime.errors import ArgumentError, Error, StateError
from cydnn.runtime.layouts import Layout
from cydnn.runtime.scopes import contextmanager
from cydnn.runtime.streams import Event
from cydnn.typing import Array, StreamLike

# By the stream that it began on, each capture that `begin_capture` opened.
open_captures: dict[Stream, "CudaGraph"] = {}


@cython.final
cdef class _Use:
    """An array of a graph, and the memory that it had at the capture."""

    cdef object array
    cdef bint write
    cdef View captured

    cdef bint lies_in(self, View* now) noexcept:
        """Whether that memory is still the array's. A tensor can be given another storage."""
        cdef View* then = &self.captured
        cdef bint same = now.itemsize == then.itemsize and now.ndim == then.ndim
        cdef int axis
        for axis in range(then.ndim):
            same = same and now.shape[axis] == then.shape[axis] and (
                now.strides[axis] == then.strides[axis])
        return now.data == then.data and (same or dense_bytes(now) >= dense_bytes(then) >= 0)


@cython.final
cdef class CudaGraph:
    """The calls made inside `with handle.capture() as graph`, or what `cudaGraphInstantiate` gives.

    It keeps their arrays, plans and workspaces alive, and a launch is ordered against other
    streams as the calls would be. Descriptors and scalars are fixed at the capture. So are
    addresses: a launch raises `StateError` if an array has moved to other memory.

    Parameters
    ----------
    stream
        The stream that it launches on by default. A graph that is made directly is empty.
    """

    cdef void* executable
    cdef Stream stream
    cdef dict arrays, kept
    cdef list steps  # on the reference device, the functions that a launch calls
    # During a capture that `begin_capture` opened: its streams, and by id the events recorded on them.
    cdef list streams
    cdef dict events
    # On the reference device: whether the running call writes and has not been recorded yet, whether
    # an earlier one ended so, and what both were when the running call began.
    cdef bint is_pending, has_missed
    cdef tuple before

    def __init__(self, stream: StreamLike | None) -> None:
        self.stream = to_stream(stream, None)
        self.arrays, self.kept = {}, {}

    def __dealloc__(self):
        if self.executable != NULL:
            destroy(CPU, api.cuGraphExecDestroy, self.executable)

    def _uses(self, array: Array, write: bool, address: int, layout: Layout) -> None:
        """Note an array of a captured call, which each launch orders and checks."""
        cdef _Use use = self.arrays.setdefault((id(array), address, layout), _Use())
        use.array, use.write = array, use.write or write
        use.captured.data = <char*> <size_t> address
        set_layout(&use.captured, layout)
        self.is_pending = self.is_pending or write

    def _begins_work(self) -> None:
        """Note that a call begins on a captured stream of the reference device."""
        self.before = self.has_missed, self.is_pending
        self.has_missed, self.is_pending = self.has_missed or self.is_pending, False

    def _was_no_work(self) -> None:
        """Take `_begins_work` back, for a query or a setting. One may run inside another call."""
        self.has_missed, self.is_pending = self.before or (False, False)

    @property
    def _holds_its_handle(self) -> bool:
        """Whether `Handle.capture` is recording it, so that the handle must stay on the stream."""
        return self.streams is None

    cdef void take_over(self, CudaGraph other) noexcept:
        """Use and keep what another graph does."""
        self.arrays, self.kept, self.steps = other.arrays, other.kept, other.steps

    def _keeps(self, thing: object) -> None:
        """Keep `thing` alive for as long as the graph."""
        self.kept[id(thing)] = thing

    def launch(self, stream: StreamLike | None = None) -> None:
        """Enqueue all the recorded work.

        Parameters
        ----------
        stream
            The stream to run on. By default it is the one that the handle had before the capture.
        """
        cdef int status
        cdef _Use use
        if self.executable == NULL and self.steps is None:
            raise StateError("the graph is closed, or its capture has not ended well")
        cdef Launch launch = launch_on(
            self.stream if stream is None else to_stream(stream, self.stream.device))
        for use in self.arrays.values():
            if not use.lies_in(launch.take(use.array, use.write)):
                raise StateError(
                    f"a {type(use.array).__name__} of the graph no longer has the memory that it had "
                    f"at the capture: its storage was replaced or resized. Capture the calls again")
        if launch.dry:
            return
        launch.settle()
        if launch.device == CPU:
            for step in self.steps:
                with np.errstate(all="ignore"):
                    run_or_record(launch.stream, step)
        else:
            status = api.cuGraphLaunch(self.executable, launch.stream.raw)
            check(status, "cuGraphLaunch")
        launch.end()

    def close(self) -> None:
        """Free the graph, after the launches already enqueued."""
        cdef void* executable = self.executable
        self.executable = NULL
        destroy(CPU, api.cuGraphExecDestroy, executable)
        self.arrays, self.kept, self.steps = {}, {}, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@cython.final
cdef class GraphTemplate:
    """A `cudaGraph_t`: work that is not yet ready to launch. As an int, it is its address."""

    cdef size_t address
    cdef CudaGraph contents  # its arrays and what it keeps; None once it is closed

    def __dealloc__(self):
        if self.address and not driver.has_ended():
            driver.call(None, "cuGraphDestroy", self.address)

    cdef CudaGraph usable(self):
        if self.contents is None:
            raise StateError("the graph has been destroyed")
        return self.contents

    def __index__(self) -> int:
        self.usable()
        return self.address

    def instantiate(self, flags: int = 0) -> CudaGraph:
        """A graph that can be launched, made with `flags`. It outlives this one."""
        cdef CudaGraph graph = CudaGraph.__new__(CudaGraph)
        graph.take_over(self.usable())
        graph.stream = self.contents.stream
        if self.address:
            graph.executable = <void*> <size_t> int(
                driver.call(graph.stream._ordinal, "cuGraphInstantiate", self.address, flags))
        return graph

    def update(self, graph: CudaGraph) -> None:
        """Give `graph`, which has the same kernels in the same order, this one's arguments."""
        cdef CudaGraph target = <CudaGraph?> graph, contents = self.usable()
        if target.executable == NULL and target.steps is None:
            raise StateError("the instantiated graph has been destroyed")
        if target.stream._ordinal != contents.stream._ordinal:
            raise ArgumentError("the two graphs are of different devices")
        if self.address:
            driver.call(target.stream._ordinal, "cuGraphExecUpdate", <size_t> target.executable,
                        self.address)
        target.take_over(contents)

    def close(self) -> None:
        """Free it."""
        address, self.address, self.contents = self.address, 0, None
        if address:
            driver.call(None, "cuGraphDestroy", address)


cdef GraphTemplate template_of(CudaGraph contents, str maker, object argument):
    """The template for some contents. On a GPU, the driver's function `maker` gives its address."""
    cdef GraphTemplate made = GraphTemplate.__new__(GraphTemplate)
    if contents.stream._ordinal != CPU:
        made.address = int(driver.call(contents.stream._ordinal, maker, argument))
    made.contents = contents
    return made


cdef CudaGraph blank(Stream home):
    cdef CudaGraph graph = CudaGraph(home)
    if home._ordinal == CPU:
        graph.steps = []
    return graph


def empty_template(stream: Stream) -> GraphTemplate:
    """A graph with no work, on a stream's device."""
    return template_of(blank(<Stream?> stream), "cuGraphCreate", 0)


cdef int start(Stream stream, CudaGraph graph) except -1:
    if stream._ordinal != CPU:
        # In the stricter modes, a free by any library's garbage collection spoils the capture.
        relaxed = driver.start().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        driver.call(stream._ordinal, "cuStreamBeginCapture", stream.ptr, relaxed)
    stream._record_into(graph)
    return 0


def begin_capture(stream: Stream) -> None:
    """Record the work put on a stream, and on those that come to wait for it, until `end_capture`."""
    if stream is to_stream(None, stream.device):
        raise ArgumentError("the default stream cannot be captured; use one from cudaStreamCreate")
    if stream.is_capturing:
        raise StateError("a graph is being captured on the stream already")
    if memory.is_dry():
        raise dry_runs.refusal("a capture")
    cdef CudaGraph graph = blank(<Stream?> stream)
    graph.streams, graph.events = [stream], {}
    start(stream, graph)
    open_captures[stream] = graph


def end_capture(stream: Stream) -> GraphTemplate:
    """What was recorded since `begin_capture`."""
    cdef CudaGraph graph = open_captures.pop(stream, None)
    if graph is None:
        raise StateError("no capture began on this stream")
    for member in graph.streams:
        member._record_into(None)
    graph.streams, graph.events = [], None
    if graph.steps is not None and (graph.has_missed or graph.is_pending):
        raise StateError(
            "a call in the capture failed, or ran at once: the reference device records only the "
            "functions of cydnn.capi, and ops.Kernel")
    return template_of(graph, "cuStreamEndCapture", stream.ptr)


def note_record(stream: Stream, event: Event) -> None:
    """After an event is recorded: waiting for it now joins the stream's capture, and no other."""
    cdef CudaGraph graph
    for graph in list(open_captures.values()):
        graph.events.pop(id(event), None)
        if graph is stream._recording:
            graph.events[id(event)] = event


def note_wait(stream: Stream, event: Event) -> None:
    """After a stream is made to wait for an event: it joins the event's capture, if there is one."""
    cdef CudaGraph graph
    for graph in list(open_captures.values()):
        if id(event) in graph.events and stream._recording is None:
            if stream is to_stream(None, stream.device):
                raise StateError("the default stream cannot join a capture")
            graph.streams.append(stream)
            stream._record_into(graph)


def is_recorded(stream: Stream) -> bool:
    """Whether it is a stream of the reference device that is being captured."""
    return stream._ordinal == CPU and stream._recording is not None


def run_or_record(stream: Stream, work: Callable[[], object]) -> None:
    """Call `work`; or if the stream `is_recorded`, leave that to each launch of its graph."""
    cdef CudaGraph graph
    if is_recorded(stream):
        graph = stream._recording
        graph.steps.append(work)
        graph.is_pending = False
    else:
        work()


@contextmanager
def capture(private: Stream, home: Stream) -> Iterator[CudaGraph]:
    """Record the work put on `private` as a graph that launches on `home`."""
    cdef CudaGraph graph = CudaGraph(home)
    device = private._ordinal
    start(<Stream?> private, graph)
    try:
        yield graph
    except BaseException:
        with suppress(Error):
            recorded = driver.call(device, "cuStreamEndCapture", private.ptr)
            driver.call(device, "cuGraphDestroy", recorded)
        graph.close()
        raise
    finally:
        private._recording = None
    recorded = driver.call(device, "cuStreamEndCapture", private.ptr)
    try:
        graph.executable = <void*> <size_t> int(
            driver.call(device, "cuGraphInstantiate", recorded, 0))
    finally:
        driver.call(device, "cuGraphDestroy", recorded)

"""CUDA graphs: work recorded once and launched as a whole."""

cimport cython

from cydnn.runtime.driver cimport CPU, api, check, destroy
from cydnn.runtime.launch cimport Launch, launch_on
from cydnn.runtime.memory cimport View, dense_bytes, set_layout
from cydnn.runtime.streams cimport Stream, note_capture, to_stream

from collections.abc import Iterator
from contextlib import suppress
from typing import Self

from cydnn.runtime import driver
from cydnn.runtime.errors import Error, StateError
from cydnn.runtime.layouts import Layout
from cydnn.runtime.scopes import contextmanager
from cydnn.typing import Array, StreamLike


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
    """The calls made inside `with handle.capture() as graph`.

    It keeps their arrays, plans and workspaces alive, and a launch is ordered against other
    streams as the calls would be. Descriptors and scalars are fixed at the capture. So are
    addresses: a launch raises `StateError` if an array has moved to other memory.
    """

    cdef void* executable
    cdef Stream stream
    cdef dict arrays, kept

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

    def _keeps(self, thing: object) -> None:
        """Keep `thing` alive for as long as the graph."""
        self.kept[id(thing)] = thing

    def launch(self, stream: StreamLike | None = None) -> None:
        """Run the graph on `stream`; by default the one that the handle had before the capture."""
        cdef int status
        cdef _Use use
        if self.executable == NULL:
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
        status = api.cuGraphLaunch(self.executable, launch.stream.raw)
        check(status, "cuGraphLaunch")
        launch.end()

    def close(self) -> None:
        """Free the graph, after the launches already enqueued."""
        cdef void* executable = self.executable
        self.executable = NULL
        destroy(CPU, api.cuGraphExecDestroy, executable)
        self.arrays, self.kept = {}, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@contextmanager
def capture(private: Stream, home: Stream) -> Iterator[CudaGraph]:
    """Record the work put on `private` as a graph that launches on `home`."""
    cdef CudaGraph graph = CudaGraph(home)
    device = private._ordinal
    # In the stricter modes, a free by any library's garbage collection spoils the capture.
    relaxed = driver.start().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    driver.call(device, "cuStreamBeginCapture", private.ptr, relaxed)
    private._recording = graph
    note_capture(<Stream?> private)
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

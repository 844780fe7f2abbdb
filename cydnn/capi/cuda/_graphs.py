"""Graphs: capture, instantiation and launch."""

from __future__ import annotations

from cydnn._calls.generated.cudart import cudaStreamCaptureMode, cudaStreamCaptureStatus
from cydnn.capi.cuda._arguments import c_function, count_of, member_of, of_type, stream_for
from cydnn.runtime import devices, driver, graphs
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.graphs import CudaGraph, GraphTemplate
from cydnn.typing import StreamLike

cudaGraph_t, cudaGraphExec_t = GraphTemplate, CudaGraph
cudaGraphInstantiateFlagAutoFreeOnLaunch, cudaGraphInstantiateFlagUseNodePriority = 1, 8


@c_function
def cudaStreamBeginCapture(stream: StreamLike, mode: int) -> None:
    """Record the work that is put on `stream` from now on, instead of running it.

    Each `mode` acts as `cudaStreamCaptureModeRelaxed`, since Python may free memory at any moment.
    """
    member_of(mode, cudaStreamCaptureMode, "mode")
    graphs.begin_capture(stream_for(stream))


@c_function
def cudaStreamEndCapture(stream: StreamLike) -> GraphTemplate:
    """End the capture that began on `stream`, and give its graph."""
    return graphs.end_capture(stream_for(stream))


@c_function
def cudaStreamIsCapturing(stream: StreamLike | None) -> cudaStreamCaptureStatus:
    """Whether `stream` is being captured, and whether that capture has failed."""
    queue = stream_for(stream)
    if queue._ordinal == devices.CPU:
        return cudaStreamCaptureStatus(queue._recording is not None)
    return cudaStreamCaptureStatus(int(driver.call(queue._ordinal, "cuStreamIsCapturing", queue.ptr)))


@c_function
def cudaGraphCreate(flags: int) -> GraphTemplate:
    """An empty graph, as `cudnnBackendPopulateCudaGraph` takes one. `flags` is 0."""
    count_of(flags, "flags", most=0)
    return graphs.empty_template(stream_for(None))


@c_function
def cudaGraphInstantiate(
    graph: GraphTemplate, flags: int | None = 0, pLogBuffer: None = None, bufferSize: int = 0
) -> CudaGraph:
    """Make `graph` ready to launch, with a union of the `cudaGraphInstantiateFlag…` constants.

    The arguments of CUDA 11 pass too, as `cudaGraphInstantiate(graph, None, None, 0)`: `pLogBuffer`
    must be None and `bufferSize` is unused, since a failure raises.
    """
    if pLogBuffer is not None:
        raise ArgumentError("pLogBuffer must be None: a failure raises, with its cause")
    count_of(bufferSize, "bufferSize")
    flags = 0 if flags is None else count_of(flags, "flags", most=15)
    return of_type(graph, GraphTemplate, "graph").instantiate(flags)


@c_function
def cudaGraphInstantiateWithFlags(graph: GraphTemplate, flags: int = 0) -> CudaGraph:
    """`cudaGraphInstantiate(graph, flags)`."""
    return of_type(graph, GraphTemplate, "graph").instantiate(count_of(flags, "flags", most=15))


@c_function
def cudaGraphExecUpdate(hGraphExec: CudaGraph, hGraph: GraphTemplate) -> None:
    """Give `hGraphExec` the arguments of `hGraph`, a capture of the same kernels in the same order."""
    of_type(hGraph, GraphTemplate, "hGraph").update(of_type(hGraphExec, CudaGraph, "hGraphExec"))


@c_function
def cudaGraphLaunch(graphExec: CudaGraph, stream: StreamLike | None) -> None:
    """Run `graphExec` on `stream`, after other streams' work on its arrays."""
    of_type(graphExec, CudaGraph, "graphExec").launch(stream_for(stream))


@c_function
def cudaGraphDestroy(graph: GraphTemplate) -> None:
    """Free `graph`. What was instantiated from it stays."""
    of_type(graph, GraphTemplate, "graph").close()


@c_function
def cudaGraphExecDestroy(graphExec: CudaGraph) -> None:
    """Free `graphExec`, after the launches already enqueued."""
    of_type(graphExec, CudaGraph, "graphExec").close()

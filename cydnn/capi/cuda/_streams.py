"""Streams and events."""

from __future__ import annotations

import weakref
from typing import NamedTuple

from cydnn._calls.generated.cudart import cudaError_t
from cydnn.capi.cuda._arguments import c_function, count_of, of_type, stream_for
from cydnn.runtime import devices, driver, graphs
from cydnn.runtime.errors import CudaError, StateError
from cydnn.runtime.streams import Event, Stream
from cydnn.typing import StreamLike

cudaStreamDefault, cudaStreamNonBlocking = 0, 1
cudaEventDefault, cudaEventBlockingSync, cudaEventDisableTiming = 0, 1, 2
cudaEventRecordDefault = cudaEventWaitDefault = 0
cudaStreamLegacy, cudaStreamPerThread = 1, 2
cudaStream_t, cudaEvent_t = Stream, Event

# The reference device has no driver to ask for the flags of the streams that were made here.
_flags: weakref.WeakKeyDictionary[Stream, int] = weakref.WeakKeyDictionary()


class cudaDeviceGetStreamPriorityRangeResult(NamedTuple):
    leastPriority: int
    greatestPriority: int


def _new_stream(flags: int, priority: int) -> Stream:
    flags = count_of(flags, "flags", most=1)
    priority = count_of(priority, "priority", -(1 << 31), (1 << 31) - 1)
    stream = Stream(priority=priority, blocking=flags == cudaStreamDefault)
    _flags[stream] = flags
    return stream


def cudaStreamCreate() -> Stream:
    """A stream that takes turns with the default stream."""
    return cudaStreamCreateWithFlags(cudaStreamDefault)


@c_function
def cudaStreamCreateWithFlags(flags: int) -> Stream:
    """A stream; with `cudaStreamNonBlocking`, one that does not wait for the default stream."""
    return _new_stream(flags, 0)


@c_function
def cudaStreamCreateWithPriority(flags: int, priority: int) -> Stream:
    """`cudaStreamCreateWithFlags(flags)`. A lower `priority` runs first; it is clamped to the range."""
    return _new_stream(flags, priority)


@c_function
def cudaDeviceGetStreamPriorityRange() -> cudaDeviceGetStreamPriorityRangeResult:
    """The priorities of the default device. On the reference device both are 0."""
    ordinal = devices.resolve(None)
    ends = (0, 0) if ordinal == devices.CPU else driver.call(ordinal, "cuCtxGetStreamPriorityRange")
    return cudaDeviceGetStreamPriorityRangeResult(*ends)


@c_function
def cudaStreamGetPriority(hStream: StreamLike | None) -> int:
    """The priority of the stream `hStream`."""
    stream = stream_for(hStream)
    if stream._ordinal == devices.CPU:
        return 0
    return int(driver.call(stream._ordinal, "cuStreamGetPriority", stream.ptr))


@c_function
def cudaStreamGetFlags(hStream: StreamLike | None) -> int:
    """`cudaStreamDefault` if `hStream` takes turns with the default stream, else `…NonBlocking`."""
    stream = stream_for(hStream)
    if stream._ordinal == devices.CPU:
        return _flags.get(stream, cudaStreamDefault)
    return int(driver.call(stream._ordinal, "cuStreamGetFlags", stream.ptr))


@c_function
def cudaStreamQuery(stream: StreamLike | None) -> bool:
    """Whether all work on `stream` is done. True equals `cudaSuccess`."""
    queue = stream_for(stream)
    if queue.is_capturing:
        raise StateError("cannot query a stream while a graph is being captured on it")
    try:
        if queue._ordinal != devices.CPU:
            driver.call(queue._ordinal, "cuStreamQuery", queue.ptr)
    except CudaError as error:
        if error.status != int(cudaError_t.cudaErrorNotReady):
            raise
        return False
    return True


@c_function
def cudaStreamDestroy(stream: Stream) -> None:
    """Refuse new uses of a stream. Its work goes on."""
    of_type(stream, Stream, "stream").close()


@c_function
def cudaStreamSynchronize(stream: StreamLike | None) -> None:
    """Wait until all work on a stream is done."""
    stream_for(stream).synchronize()


@c_function
def cudaStreamWaitEvent(stream: StreamLike | None, event: Event, flags: int = 0) -> None:
    """Make later work on a stream wait for an event."""
    count_of(flags, "flags", most=0)
    queue = stream_for(stream)
    queue.wait(of_type(event, Event, "event"))
    graphs.note_wait(queue, event)


def cudaEventCreate() -> Event:
    """An event that can be timed."""
    return cudaEventCreateWithFlags(cudaEventDefault)


@c_function
def cudaEventCreateWithFlags(flags: int) -> Event:
    """An event; with `cudaEventDisableTiming`, one that can only be waited for."""
    return Event(timing=not count_of(flags, "flags", most=3) & cudaEventDisableTiming)


@c_function
def cudaEventDestroy(event: Event) -> None:
    """Refuse new uses of an event."""
    of_type(event, Event, "event").close()


@c_function
def cudaEventRecord(event: Event, stream: StreamLike | None = None) -> None:
    """Place an event after all that is now on a stream."""
    of_type(event, Event, "event").record(stream)
    if graphs.open_captures:
        graphs.note_record(Stream.from_handle(stream, event.device), event)


@c_function
def cudaEventRecordWithFlags(event: Event, stream: StreamLike | None = None, flags: int = 0) -> None:
    """`cudaEventRecord(event, stream)`. `flags` is `cudaEventRecordDefault`."""
    count_of(flags, "flags", most=0)
    cudaEventRecord(event, stream)


@c_function
def cudaEventQuery(event: Event) -> bool:
    """Whether the work before an event is done. True equals `cudaSuccess`."""
    return of_type(event, Event, "event").done


@c_function
def cudaEventSynchronize(event: Event) -> None:
    """Wait until the work before an event is done."""
    of_type(event, Event, "event").synchronize()


@c_function
def cudaEventElapsedTime(start: Event, end: Event) -> float:
    """The milliseconds between two events. It waits for both."""
    return 1000 * of_type(end, Event, "end").seconds_since(start)

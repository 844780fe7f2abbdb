"""Streams and events."""

from __future__ import annotations

from cydnn.capi.cuda._arguments import c_function, count_of, of_type, stream_for
from cydnn.runtime.streams import Event, Stream
from cydnn.typing import StreamLike

cudaStreamDefault, cudaStreamNonBlocking = 0, 1
cudaEventDefault, cudaEventBlockingSync, cudaEventDisableTiming = 0, 1, 2
cudaStream_t, cudaEvent_t = Stream, Event


def cudaStreamCreate() -> Stream:
    """A stream that takes turns with the default stream."""
    return cudaStreamCreateWithFlags(cudaStreamDefault)


@c_function
def cudaStreamCreateWithFlags(flags: int) -> Stream:
    """A stream; with `cudaStreamNonBlocking`, one that does not wait for the default stream."""
    return Stream(blocking=count_of(flags, "flags", most=1) == cudaStreamDefault)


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
    stream_for(stream).wait(of_type(event, Event, "event"))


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


@c_function
def cudaEventQuery(event: Event) -> bool:
    """Whether the work before an event is done. C tells that by its status."""
    return of_type(event, Event, "event").done


@c_function
def cudaEventSynchronize(event: Event) -> None:
    """Wait until the work before an event is done."""
    of_type(event, Event, "event").synchronize()


@c_function
def cudaEventElapsedTime(start: Event, end: Event) -> float:
    """The milliseconds between two events. It waits for both."""
    return 1000 * of_type(end, Event, "end").seconds_since(start)

"""Streams and events: ours, and other libraries' streams under the same type."""

cimport cython

from cydnn.runtime.driver cimport (
    CPU, Aside, api, begin_aside, check, destroy, end_aside, enter, leave)
from cydnn.runtime.stream_numbers cimport LEGACY, PER_THREAD

import threading
import time
import weakref
from collections import deque
from typing import TYPE_CHECKING, Self

from cydnn.runtime import devices, driver, faults
from cydnn.runtime.c_values import plain_address
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, RangeError, StateError
from cydnn.typing import DeviceLike, StreamLike

if TYPE_CHECKING:
    from cydnn import CudaGraph

cdef enum:
    NON_BLOCKING = 1
    NO_TIMING = 2
    NOT_READY = 600
    # A stream of the reference device has this address while it is captured, and else none. So a
    # launch finds out about its capture as it does on a GPU.
    PRETENDED = 3

# One object for each CUDA stream, so that "the same stream" is a pointer comparison.
cdef object known = weakref.WeakValueDictionary()
cdef dict defaults = {}
# For each stream, (event, objects) in order: the objects live until the event has passed.
cdef dict held = {}
# Weak references. A WeakSet runs Python code, in the middle of which another thread may add to it.
cdef set captured = set()


cdef bint in_capture(void* stream) noexcept:
    """Whether work put on a stream now would enter, or spoil, a graph capture."""
    cdef int status = 0
    return <size_t> stream == PRETENDED or api.cuStreamIsCapturing(stream, &status) != 0 or status != 0


cdef int note_capture(Stream stream) except -1:
    if stream._ordinal == CPU:
        stream._recording._begins_work()
    elif weakref.ref(stream) not in captured:
        any_capture()
        captured.add(weakref.ref(stream))
    return 0


cdef bint any_capture() except -1:
    """Whether a capture that we have met is still open. Waiting for the device would spoil it."""
    for reference in list(captured):
        stream = reference()
        if stream is None or not stream.is_capturing:
            captured.discard(reference)
    return bool(captured)


@cython.final
cdef class Stream:
    """A queue of work on one device.

    `Stream()` makes a new one, and `Stream.from_handle` wraps one from elsewhere. On the reference
    device all work is done at once.

    Parameters
    ----------
    priority
        CUDA's priority. A lower number is more urgent, so -1 goes before the default of 0.
    blocking
        Whether its work and that of the legacy default stream wait for each other.
    """

    _ordinal: int  # the GPU's number, or `devices.CPU`
    _recording: CudaGraph | None  # the graph of ours that is being captured on it

    def __init__(self, device: DeviceLike | None = None, *, priority: int = 0,
                 blocking: bool = False) -> None:
        if self._owned or self._owner is not None:
            raise StateError("this Stream is already made")
        self._ordinal = devices.resolve(device)
        if self._ordinal != CPU:
            self.raw = <void*> <size_t> int(driver.call(
                self._ordinal, "cuStreamCreateWithPriority", 0 if blocking else NON_BLOCKING, priority))
            known[self._ordinal, <size_t> self.raw] = self
        self._owned = True

    def __dealloc__(self):
        destroy(self._ordinal, api.cuEventDestroy_v2, self._event)
        if self._owned and self._ordinal != CPU:
            destroy(self._ordinal, api.cuStreamDestroy_v2, self.raw)

    @staticmethod
    def from_handle(stream: StreamLike | None, device: DeviceLike | None = None) -> "Stream":
        """Wrap a stream from elsewhere.

        Parameters
        ----------
        stream
            A stream of PyTorch, CuPy, Numba or cuda.core, which is kept alive; a `cudaStream_t` as an
            int, which must outlive the arrays used on it; or None for the default stream.
        device
            The device whose default stream is meant. For any other stream it is only checked.
        """
        return to_stream(stream, device)

    @property
    def ptr(self) -> int:
        """The `cudaStream_t`."""
        return 0 if self._ordinal == CPU else <size_t> self.raw

    @property
    def device(self) -> int | str:
        """A GPU's number, or "cpu"."""
        return devices.public(self._ordinal)

    @property
    def is_capturing(self) -> bool:
        """Whether work is now being recorded into a graph instead of run."""
        return self._recording is not None or bool(self.capturing())

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr

    def __repr__(self) -> str:
        return f"<Stream {self.ptr:#x} on {devices.describe(self._ordinal)}>"

    def synchronize(self) -> None:
        """Wait until all work on the stream is done."""
        if self.is_capturing:
            raise StateError("cannot wait for a stream while a graph is being captured on it")
        if self._ordinal == CPU:
            return
        driver.call(self._ordinal, "cuStreamSynchronize", self.ptr)
        release_finished()
        faults.check(self._ordinal)

    def wait(self, other: Event | StreamLike | None) -> None:
        """Make later work on this stream wait. The host does not wait.

        Parameters
        ----------
        other
            An `Event` to wait for, or a stream, for all the work that is now on it. None is the default
            stream.
        """
        cdef bint pushed
        if type(other) is not Event:
            other = to_stream(other, None if isinstance(other, Stream) else self.device).record()
        (<Event> other)._usable()
        if self._ordinal != CPU and (<Event> other).raw != NULL:
            pushed = enter(self._ordinal)
            status = api.cuStreamWaitEvent(self.raw, (<Event> other).raw, 0)
            leave(pushed)
            check(status, "cuStreamWaitEvent")

    def record(self) -> "Event":
        """An event, without timing, that passes when all now on the stream is done."""
        return Event(self.device, timing=False).record(self)

    def close(self) -> None:
        """Refuse new uses. The CUDA stream goes when no handle or array refers to it any more."""
        self._closed = self._owned

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _record_into(self, graph: CudaGraph | None) -> None:
        """Note the graph that is being captured on the stream, or that there is none any more."""
        self._recording = graph
        if self._ordinal == CPU:
            self.raw = NULL if graph is None else <void*> PRETENDED
        elif graph is not None:
            note_capture(self)

    cdef int capturing(self) except -1:
        """Whether the driver is capturing it."""
        cdef int status = 0
        if self.raw == NULL or self._ordinal == CPU:
            return 0
        cdef bint pushed = enter(self._ordinal)
        cdef int result = api.cuStreamIsCapturing(self.raw, &status)
        leave(pushed)
        check(result, "cuStreamIsCapturing")
        return status != 0

    cdef void* anchor(self) noexcept:
        """A stream that comes after this one's work, whichever thread asks."""
        return NULL if <size_t> self.raw == PER_THREAD else self.raw

    cdef int order(self, void* earlier, void* later) noexcept:
        """Make `later` wait for `earlier`, and return the status. The context must be current.

        The GIL is held throughout, so one event serves every wait.
        """
        cdef int status = 0
        if self._event == NULL:
            status = api.cuEventCreate(&self._event, NO_TIMING)
        return (status or api.cuEventRecord(self._event, earlier)
                or api.cuStreamWaitEvent(later, self._event, 0))

    cdef int follow(self, Stream earlier) except -1:
        """Wait for another stream's work, unless that has since begun a capture."""
        if earlier is not self and self._ordinal != CPU and not in_capture(earlier.anchor()):
            check(self.order(earlier.anchor(), self.raw), "ordering two streams")
        return 0

    cdef int hold(self, object things) except -1:
        """Keep `things` alive until the work now on the stream is done."""
        if self._ordinal != CPU:
            release_finished()
            entry = Event(self._ordinal, timing=False)._record(self), things
            held.setdefault(self, deque()).append(entry)
        return 0


def release_finished() -> None:
    """Let go of the objects that were kept alive for work that is now done."""
    finished = []  # dropped last, since their destructors may run any code
    for stream, queue in list(held.items()):
        while queue and (<Event> queue[0][0]).done:
            finished.append(queue.popleft())
        if not queue and held.get(stream) is queue:
            del held[stream]


cdef Stream default_stream(int device):
    stream = defaults.get(device)
    if stream is None:
        if device != CPU:
            driver.context(device)
        stream = defaults.setdefault(device, wrap(NULL, device, None))
    return stream


cdef Stream wrap(void* raw, int device, object owner):
    cdef Stream stream = Stream.__new__(Stream)
    stream.raw = NULL if device == CPU else raw
    stream._ordinal = device
    stream._owner = <size_t> raw if owner is None else owner
    return stream


cdef Stream stream_at(void* raw, int device, object owner):
    cdef Stream stream
    if <size_t> raw <= LEGACY:
        return default_stream(device)
    key = (device, <size_t> raw)
    if <size_t> raw == PER_THREAD:
        key += (threading.get_ident(),)
    stream = known.get(key)
    if stream is None:
        stream = known[key] = wrap(raw, device, owner)
    elif isinstance(stream._owner, int) and owner is not None:
        stream._owner = owner
    return stream


cdef object address_of(object stream):
    stream = plain_address(stream)
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        return (protocol() if callable(protocol) else protocol)[1]
    if type(stream).__name__.endswith("Stream"):
        for name in ("cuda_stream", "ptr", "handle"):
            if hasattr(stream, name):
                address = getattr(stream, name)
                return int(getattr(address, "value", address) or 0)
    if type(stream) is int or type(stream).__name__ in ("CUstream", "cudaStream_t"):
        return int(stream)
    raise ArgumentTypeError(
        f"expected a stream of cydnn, PyTorch, CuPy, Numba or cuda.core, or a cudaStream_t as an "
        f"int, not {type(stream).__name__}")


cdef Stream to_stream(object stream, object device):
    """The `Stream` for any library's stream. `device`, if not None, must be the stream's."""
    cdef Stream result
    if stream is None:
        return default_stream(devices.resolve(device))
    if type(stream) is Stream:
        result = stream
    else:
        address = address_of(stream)
        if not 0 <= address < 1 << 63 or PER_THREAD < address < 4096:
            raise RangeError(f"{address} is not the address of a stream")
        if address <= PER_THREAD:
            ordinal = devices.resolve(
                getattr(stream, "device_index", None) if device is None else device)
        else:
            ordinal = driver.device_of_stream(address)
        result = stream_at(<void*> <size_t> address, ordinal, stream)
    if result._closed:
        raise StateError("the stream is closed")
    if device is not None and devices.resolve(device) != result._ordinal:
        raise ArgumentError(f"the stream is on {devices.describe(result._ordinal)}, not on "
                            f"{devices.describe(devices.resolve(device))}")
    return result


@cython.final
cdef class Event:
    """A point in a stream, to wait for or to time.

    Parameters
    ----------
    timing
        Whether it records its time, as `seconds_since` needs. An event without that is cheaper.
    """

    def __init__(self, device: DeviceLike | None = None, *, timing: bool = True) -> None:
        cdef bint pushed
        if self.raw != NULL:
            raise StateError("this Event is already made")
        self._ordinal = devices.resolve(device)
        self._timing = timing
        if self._ordinal != CPU:
            pushed = enter(self._ordinal)
            status = api.cuEventCreate(&self.raw, 0 if timing else NO_TIMING)
            leave(pushed)
            check(status, "cuEventCreate")

    def __dealloc__(self):
        destroy(self._ordinal, api.cuEventDestroy_v2, self.raw)

    @property
    def ptr(self) -> int:
        """The `cudaEvent_t`."""
        return <size_t> self.raw

    @property
    def device(self) -> int | str:
        """A GPU's number, or "cpu"."""
        return devices.public(self._ordinal)

    @property
    def done(self) -> bool:
        """Whether the work before the event has finished."""
        self._usable()
        if self._ordinal == CPU:
            return True
        leave(enter(self._ordinal))
        cdef Aside aside = begin_aside(self._ordinal)
        cdef int status = api.cuEventQuery(self.raw)
        end_aside(aside)
        return status != NOT_READY and check(status, "cuEventQuery") == 0

    def record(self, stream: StreamLike | None = None) -> Self:
        """Place the event after all that is now on a stream, and return it.

        Parameters
        ----------
        stream
            Any library's stream. By default it is the device's default stream.
        """
        self._usable()
        return self._record(to_stream(stream, self.device))

    def _record(self, stream: Stream) -> Self:
        """`record`, also on a stream that is closed."""
        cdef bint pushed
        if self._ordinal == CPU:
            self._moment = time.perf_counter()
        else:
            pushed = enter(self._ordinal)
            status = api.cuEventRecord(self.raw, (<Stream?> stream).raw)
            leave(pushed)
            check(status, "cuEventRecord")
        self._recorded = True
        return self

    def synchronize(self) -> None:
        """Wait until the work before the event has finished."""
        self._usable()
        if self._ordinal != CPU:
            driver.call(self._ordinal, "cuEventSynchronize", self.ptr)
            release_finished()

    def seconds_since(self, start: Event) -> float:
        """The device's time from another event to this one. It waits for both.

        Parameters
        ----------
        start
            The earlier event, on the same device. Both must have timing, and must have been recorded.
        """
        if type(start) is not Event or (<Event> start)._ordinal != self._ordinal:
            raise ArgumentTypeError(f"start must be an Event on the same device, not {start!r}")
        for event in (start, self):
            if not ((<Event> event)._timing and (<Event> event)._recorded):
                raise StateError("both events must be made with timing, and recorded")
            event.synchronize()
        if self._ordinal == CPU:
            return self._moment - (<Event> start)._moment
        return driver.call(self._ordinal, "cuEventElapsedTime", start.ptr, self.ptr) / 1000

    def close(self) -> None:
        """Refuse new uses."""
        self._closed = True

    cdef int _usable(self) except -1:
        if self._closed:
            raise StateError("the event is closed")
        return 0

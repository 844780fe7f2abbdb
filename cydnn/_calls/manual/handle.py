"""The calls that make a handle or change its stream, which `HandleBase` must know about."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from cydnn._calls import failures
from cydnn._calls.functions import last_error_text
from cydnn._calls.generated import kinds
from cydnn._calls.handles import HandleBase
from cydnn.runtime.errors import ArgumentTypeError, Error
from cydnn.runtime.layouts import as_int
from cydnn.runtime.streams import Stream
from cydnn.typing import StreamLike

if TYPE_CHECKING:
    import cydnn


def as_handle(handle: object, function: str) -> cydnn.Handle:
    """`handle`, if it is one."""
    if not isinstance(handle, HandleBase) or handle._kind is kinds.BlasHandle:
        raise ArgumentTypeError(f"{function}: handle: expected a Handle, not {type(handle).__name__}")
    return cast("cydnn.Handle", handle)


def cudnnCreate() -> cydnn.Handle:
    """Make a handle on the default device and its default stream."""
    handle: cydnn.Handle = kinds.Handle.cls()
    return handle


def cudnnSetStream(handle: cydnn.Handle, streamId: StreamLike | None) -> None:
    """Send the handle's calls to a stream of any library, or with None to the default stream."""
    checked = as_handle(handle, "cudnnSetStream")
    try:
        checked.stream = streamId
    except Error as error:
        raise error._within("cudnnSetStream") from None


def cudnnGetStream(handle: cydnn.Handle) -> StreamLike:
    """The stream that was set: the same object, or a `Stream` for None and for a plain int."""
    stream: Stream = as_handle(handle, "cudnnGetStream").stream
    return stream if handle._given_stream is None else handle._given_stream


def cudnnGetLastErrorString(max_size: int = 4096) -> str:
    """cuDNN's text for this thread's last error, cut to fit `max_size`. Reading clears it."""
    room = max(as_int(max_size, "max_size") - 1, 0)
    kept = failures.take_kept_text()
    return (last_error_text() or kept)[:room]

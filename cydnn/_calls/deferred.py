"""The emulation of a C function, which a graph capture on the reference device records."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cydnn._calls.handles import HandleBase
from cydnn.runtime import graphs
from cydnn.runtime.streams import Stream


def deferred(place: Any, is_work: bool, emulation: Callable[[], Any]) -> Any:
    """`place` is the call's handle or stream. A query or a setting is no work, and runs at once."""
    if not graphs.open_captures:
        return emulation()
    stream = place.stream if isinstance(place, HandleBase) else Stream.from_handle(place)
    if is_work:
        graphs.run_or_record(stream, emulation)
        return None
    if stream._recording is not None:
        stream._recording._was_no_work()
    return emulation()

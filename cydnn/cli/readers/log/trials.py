"""The calls that cuDNN makes of itself while it searches."""

from __future__ import annotations

FINDS = [
    f"cudnnFindConvolution{direction}Algorithm{end}".encode()
    for direction in ("Forward", "BackwardData", "BackwardFilter")
    for end in ("", "Ex")
]
_MAX_THREADS = 1024


class Searches:
    """Tells the trials of cudnnFind*, some of which are logged just like the program's own calls.

    They come on the thread and the handle of the search, in pairs: one on a stream that it makes
    for them, and one on the handle's own.
    """

    def __init__(self) -> None:
        self._last: dict[bytes, tuple[bytes, bytes, bytes]] = {}

    def begin(self, thread: bytes, handle: bytes, stream: bytes) -> None:
        if len(self._last) > _MAX_THREADS:
            del self._last[next(iter(self._last))]
        self._last[thread] = handle, stream, stream

    def end(self, thread: bytes) -> None:
        self._last.pop(thread, None)

    def is_trial(self, thread: bytes, handle: bytes, stream: bytes) -> bool:
        searching, own, latest = self._last.get(thread, (None, b"", b""))
        if handle == searching and not stream == latest == own:
            self._last[thread] = handle, own, stream
            return True
        self.end(thread)
        return False

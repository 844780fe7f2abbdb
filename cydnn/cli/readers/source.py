"""A file's bytes, unpacked and within limits, and its lines. Nothing here seeks, so a pipe will do."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import zlib
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO, TYPE_CHECKING, BinaryIO

from cydnn.cli.values import InputError, Warn

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MiB, GiB = 1 << 20, 1 << 30
MAX_LINE = MiB
MAX_LINES = 1_000_000  # of the kinds that are read whole

_CUT_OFF = "the gzip data is cut off"


class _Chunks(io.RawIOBase):
    """Pieces of bytes, none of them empty, as a file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        room = memoryview(buffer)
        size = min(len(room), len(rest))
        room[:size], self._rest = rest[:size], rest[size:]
        return size


class Source:
    """The content of a file, out of gzip, and in UTF-8 if it was in UTF-16 or UTF-32."""

    def __init__(self, file: BinaryIO) -> None:
        self._cut_off = False
        self._seen: deque[bytes] = deque()
        first = file.read(MiB)
        chunks: Iterator[bytes] = chain([first], iter(partial(file.read, MiB), b""))
        if first.startswith(b"\x1f\x8b"):
            chunks = self._unpacked(chunks)
        self._chunks = filter(None, _in_utf8(chunks))

    def _unpacked(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        try:
            with gzip.GzipFile(fileobj=io.BufferedReader(_Chunks(chunks))) as file:
                yield from iter(partial(file.read1, MiB), b"")
        except EOFError:
            self._cut_off = True
        except (gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"the gzip data is damaged: {error}") from None

    def look(self, size: int) -> bytes:
        """About `size` bytes past those already looked at. The stream will have them too."""
        data = bytearray()
        while len(data) < size and (chunk := next(self._chunks, b"")):
            data += chunk
        if not data:
            return b""
        self._seen.append(bytes(data))
        return self._seen[-1]

    def check_whole(self) -> None:
        """Raise if the end was reached too soon."""
        if self._cut_off:
            raise InputError(f"{_CUT_OFF}; copy the file again")

    def stream(self, kind: str, limit: int, if_cut_off: Warn | None) -> BinaryIO:
        """All the content. A cut-off end is an error, unless there is someone to tell of it."""

        def chunks() -> Iterator[bytes]:
            size, unfinished = 0, b""
            seen = (self._seen.popleft() for _ in range(len(self._seen)))
            for chunk in chain(seen, self._chunks):
                size += len(chunk)
                if size > limit:
                    most = f"{limit // GiB} GiB" if limit >= GiB else f"{limit // MiB} MiB"
                    raise InputError(f"it is larger than {most} unpacked, the limit for {kind}")
                if end := chunk.rfind(b"\n") + 1:  # half a line could be misread, so it waits
                    yield from (unfinished, chunk[:end])
                    unfinished = chunk[end:]
                elif len(unfinished := unfinished + chunk) > MAX_LINE:
                    yield unfinished
                    unfinished = b""
            if self._cut_off and if_cut_off:
                if_cut_off(f"{_CUT_OFF}, so only its first {size:,} bytes were read")
            else:
                self.check_whole()
                yield unfinished

        return io.BufferedReader(_Chunks(filter(None, chunks())), MiB)


def _in_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(chunks, b"")
    encoding = json.detect_encoding(first)  # by a byte order mark, or else by where the NULs are
    # With no mark, only ASCII in UTF-16 is believed, since a log in UTF-8 may start with stray NULs.
    is_unmarked_utf16 = encoding.startswith("utf-16-") and first[:8].count(0) == 4
    if encoding not in ("utf-16", "utf-32") and not is_unmarked_utf16:
        return chain([first.removeprefix(codecs.BOM_UTF8)], chunks)
    return (text.encode() for text in codecs.iterdecode(chain([first], chunks), encoding, "replace"))


def decoded(data: bytes) -> str:
    """Text from UTF-8, or else from Windows' Western encoding."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def too_long(number: int) -> InputError:
    """The error for a line past the limit."""
    return InputError(f"line {number} is longer than the limit of {MAX_LINE // MiB} MiB")


def lines_of(stream: IO[bytes]) -> list[str]:
    """All the lines of a small file, without their ends, which may be LF, CRLF or CR."""
    data = stream.read().replace(b"\r\r\n", b"\n").rstrip(b"\x1a")
    if max(data.count(b"\n"), data.count(b"\r")) > MAX_LINES:
        raise InputError(f"it has more than {MAX_LINES:,} lines; split it")
    lines = data.splitlines()
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE:
            raise too_long(number)
    return [decoded(line).lstrip("\ufeff") for line in lines]

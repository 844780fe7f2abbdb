"""A file's bytes, unpacked and within limits, and its lines. Nothing here seeks, so a pipe will do."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import IO, TYPE_CHECKING, BinaryIO

from cydnn.cli.readers.encoding import encoding_of
from cydnn.cli.values import InputError, Warn

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MiB, GiB = 1 << 20, 1 << 30
MAX_LINE = MiB
MAX_LINES = 1_000_000  # of the kinds that are read whole

# Each compression by its first bytes, and what opens it.
_PACKINGS: dict[str, tuple[bytes, Callable[[BinaryIO], io.BufferedIOBase]]] = {
    "gzip": (rb"\x1f\x8b", lambda file: gzip.GzipFile(fileobj=file)),
    "bzip2": (rb"BZh[1-9]", bz2.BZ2File),
    "xz": (rb"\xfd7zXZ", lzma.LZMAFile),
}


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
    """The content of a file, unpacked, and in UTF-8 if it was in UTF-16 or UTF-32.

    Content whose start `is_binary` accepts is left as it is.
    """

    def __init__(self, file: BinaryIO, is_binary: Callable[[bytes], bool] | None = None) -> None:
        self._cut_off = ""  # what to say of it
        self._seen: deque[bytes] = deque()
        first = file.read(MiB)
        self._chunks: Iterator[bytes] = chain([first], iter(partial(file.read, MiB), b""))
        for packing, (magic, _) in _PACKINGS.items():
            if re.match(magic, first):
                self._chunks = self._unpacked(self._chunks, packing)
        first = self._next(MiB)
        if is_binary and is_binary(first):
            self._chunks = chain([first], self._chunks)
        else:
            self._chunks = filter(None, _in_utf8(first, self._chunks))

    def _unpacked(self, chunks: Iterator[bytes], packing: str) -> Iterator[bytes]:
        _, opened = _PACKINGS[packing]
        try:
            with opened(io.BufferedReader(_Chunks(chunks))) as file:
                yield from iter(partial(file.read1, MiB), b"")
        except EOFError:
            self._cut_off = f"the {packing} data is cut off"
        except (OSError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"the {packing} data is damaged: {error}") from None

    def _next(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size and (chunk := next(self._chunks, b"")):
            data += chunk
        return bytes(data)

    def look(self, size: int) -> bytes:
        """About `size` bytes past those already looked at. The stream will have them too."""
        if data := self._next(size):
            self._seen.append(data)
        return data

    def check_whole(self) -> None:
        """Raise if the end was reached too soon."""
        if self._cut_off:
            raise InputError(f"{self._cut_off}; copy the file again")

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
                if_cut_off(f"{self._cut_off}, so only its first {size:,} bytes were read")
            else:
                self.check_whole()
                yield unfinished

        return io.BufferedReader(_Chunks(filter(None, chunks())), MiB)


def _in_utf8(first: bytes, rest: Iterator[bytes]) -> Iterator[bytes]:
    """Encodings that extend ASCII are left for the reader, since their first accent may come late."""
    encoding = encoding_of(first)
    if not encoding.startswith(("utf-16", "utf-32")):
        return chain([first.removeprefix(codecs.BOM_UTF8)], rest)
    return (text.encode() for text in codecs.iterdecode(chain([first], rest), encoding, "replace"))


def too_long(number: int) -> InputError:
    """The error for a line past the limit."""
    return InputError(f"line {number} is longer than the limit of {MAX_LINE // MiB} MiB")


def lines_of(stream: IO[bytes]) -> list[str]:
    """All the lines of a small file, without their ends, which may be LF, CRLF or CR."""
    return lines_and_encoding(stream)[0]


def lines_and_encoding(stream: IO[bytes]) -> tuple[list[str], str]:
    """The same, and the encoding that they were read in."""
    data = stream.read().replace(b"\r\r\n", b"\n").rstrip(b"\x1a")
    if max(data.count(b"\n"), data.count(b"\r")) > MAX_LINES:
        raise InputError(f"it has more than {MAX_LINES:,} lines; split it")
    lines = data.splitlines()
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE:
            raise too_long(number)
    encoding = encoding_of(data.replace(b"\0", b""))
    return [line.decode(encoding, "replace").lstrip("\ufeff") for line in lines], encoding

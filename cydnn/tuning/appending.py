"""Adds an item in place to the list that ends a JSON document, so that a crash loses nothing.

A writer, who holds the file's lock, first puts a note of the list's old end after the document. The
note is white space, so the file is still JSON. It then writes the item, and cuts the note off. If it
dies with half an item written, the note tells readers where the earlier ones end.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

CLOSING = b"\n]}\n"
SLACK = 64  # more than the bytes that an append needs beside its item
_NOTE = re.compile(rb"\r([ \t]{40})\r\Z")  # an offset in binary
_TO_SPACE, _TO_DIGITS = bytes.maketrans(b"01", b" \t"), bytes.maketrans(b" \t", b"01")
_SAMPLE_BYTES = 4096


class End(NamedTuple):
    """Where a file's list ended, and enough of the file to know it again."""

    offset: int
    modified: int
    sample: bytes


def _sample(file: BinaryIO, offset: int) -> bytes:
    size = min(offset, _SAMPLE_BYTES)
    return os.pread(file.fileno(), size, 0) + os.pread(file.fileno(), size, offset - size)


def end_of(file: BinaryIO) -> End:
    """The end of a file whose last bytes are `CLOSING`."""
    status = os.fstat(file.fileno())
    offset = max(status.st_size - len(CLOSING), 0)
    return End(offset, status.st_mtime_ns, _sample(file, offset))


def items_since(file: BinaryIO, end: End) -> list[Any]:
    """What others have appended. Raises ValueError if the file has changed in any other way."""
    if end_of(file) == end:
        return []
    file.seek(end.offset)
    added = file.read()
    if _sample(file, end.offset) != end.sample or not (added[:1] == b"," and added.endswith(CLOSING)):
        raise ValueError("the file was changed")
    return json.loads(b"[" + added[1 : -len(CLOSING)] + b"]")


def append(file: BinaryIO, item: bytes) -> None:
    """Add an item to a list that is not empty, in an unbuffered file. A failure undoes it."""
    offset, added = end_of(file).offset, b",\n" + item + CLOSING
    note = b"\r" + f"{offset:040b}".encode().translate(_TO_SPACE) + b"\r"
    try:
        _write(file, offset + len(CLOSING), b" " * (len(added) - len(CLOSING)) + note)
        _write(file, offset, added)
    except BaseException:
        os.pwrite(file.fileno(), CLOSING, offset)
        file.truncate(offset + len(CLOSING))
        raise
    file.truncate(offset + len(added))


def _write(file: BinaryIO, offset: int, data: bytes) -> None:
    file.seek(offset)
    while data:
        data = data[file.write(data) :]
    os.fsync(file.fileno())


def load(data: bytes) -> Any:
    """A document, without the item of an append that was cut short."""
    try:
        return json.loads(data)
    except ValueError:
        note = _NOTE.search(data[-SLACK:])
        if note is None:
            raise
        return json.loads(data[: int(note[1].translate(_TO_DIGITS), 2)] + CLOSING)


@contextmanager
def paused(file: BinaryIO) -> Iterator[None]:
    """Keep writers out while a file is read. A file system that has no locks has no writers."""
    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_SH)
    try:
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough, if a fork has shared it

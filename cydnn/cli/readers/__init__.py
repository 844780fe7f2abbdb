"""Reads problems from a file, whose kind is told from its content.

Each kind has a module with `recognises(head)` and `requests(stream, warn)`. That of a whole model also
takes the `Sizes` that the flags ask for.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from types import ModuleType
from typing import NamedTuple

from cydnn.cli.readers import benchdnn, darknet, listing, log, miopen, onnx, table, trace, workbook
from cydnn.cli.readers.encoding import decoded
from cydnn.cli.readers.sizes import AS_SAVED, Sizes
from cydnn.cli.readers.source import GiB, MiB, Source
from cydnn.cli.values import InputError, Warn
from cydnn.cli.workload import Request

# How much of a program's other output may come before the first line of its log.
MAX_PREAMBLE = 64 * MiB


class Format(NamedTuple):
    """A kind of file, and its largest size when unpacked. A log may be cut off, or start late."""

    name: str
    reader: ModuleType
    limit: int
    is_log: bool = False
    is_model: bool = False
    is_binary: bool = False


# The first to recognise a file reads it.
FORMATS = [
    Format("an ONNX model", onnx, 2 * GiB, is_model=True, is_binary=True),
    Format("an Excel workbook", workbook, 32 * MiB, is_binary=True),
    Format("a PyTorch trace", trace, 64 * GiB, is_model=True),
    Format("a JSON listing", listing, 256 * MiB),
    Format("a Darknet .cfg", darknet, 16 * MiB),
    Format("a cuDNN API log", log, 256 * GiB, is_log=True),
    Format("a list of MIOpenDriver commands", miopen, 256 * GiB, is_log=True),
    Format("a list of benchdnn's problems", benchdnn, 16 * MiB),
    Format("a CSV or TSV table", table, 32 * MiB),  # last, since a log may have a table in it
]
_OTHERS = {
    b"PK\x03\x04": "a zip archive; save a workbook as .xlsx or CSV, and export a PyTorch model to ONNX",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel workbook; save it as .xlsx or CSV",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard; unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
}


def read(path: str, warn: Warn, sizes: Sizes = AS_SAVED) -> Iterator[Request]:
    """The requests in a file, compressed or not. "-" is standard input. Each warning comes once."""
    warn, found = cache(warn), False
    if path == "-" and sys.stdin is None:
        raise InputError("standard input is closed")
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            source = Source(file, _is_binary)
            format = _format_of(source)
            stream = source.stream(format.name, format.limit, warn if format.is_log else None)
            if sizes.axes and not format.is_model:
                warn(f"it is {format.name}, so --size changes nothing")
            more = [sizes] if format.is_model else []
            for request in format.reader.requests(stream, warn, *more):
                found = True
                yield request
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}") from None
    if not found:
        raise InputError(f"it is {format.name}, but has no convolution or other problem to run")


def _is_binary(head: bytes) -> bool:
    if head.startswith(tuple(_OTHERS)) or head[257:262] == b"ustar":
        return True
    return any(format.reader.recognises(head) for format in FORMATS if format.is_binary)


def _format_of(source: Source) -> Format:
    head = source.look(MiB)
    for magic, what in _OTHERS.items():
        if head.startswith(magic) and not workbook.recognises(head):
            raise InputError(f"it is {what}")
    if head[257:262] == b"ustar":
        raise InputError("it is a tar archive; unpack it")
    window, formats = head, FORMATS
    for _ in range(MAX_PREAMBLE // MiB):
        for format in formats:
            if format.reader.recognises(window):
                return format
        if not (more := source.look(MiB)) or b"\0" * 4096 in window:
            break
        window, formats = window[-4096:] + more, [format for format in FORMATS if format.is_log]
    source.check_whole()
    if not head.strip():
        raise InputError("it is empty")
    *names, last = (format.name for format in FORMATS)
    start = decoded(head.lstrip()[:200].splitlines()[0])
    raise InputError(
        f"it is not {', '.join(names)} or {last}. It starts with {start[:40]!r}; a table needs a "
        f"header such as batch,in_channels,height,width,out_channels,kernel,stride,pad"
    )

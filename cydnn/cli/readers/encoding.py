"""The one place where the encoding of a user's file is told."""

from __future__ import annotations

import codecs

import chardet

# Among more encodings, a short file would often be taken for the wrong one.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def encoding_of(data: bytes) -> str:
    """Python's name for the encoding of some text, or of its start. Binary data counts as UTF-8."""
    found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)
    return codecs.lookup(found["encoding"] or "utf-8").name


def decoded(data: bytes) -> str:
    """The text. Bytes that its encoding lacks become U+FFFD."""
    return data.decode(encoding_of(data), "replace")

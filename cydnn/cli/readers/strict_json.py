"""Parses JSON of problems or results, and refuses early what would only fill the memory."""

from __future__ import annotations

import json
from functools import partial
from typing import BinaryIO

from cydnn.cli.readers.encoding import decoded
from cydnn.cli.readers.source import MiB
from cydnn.cli.values import InputError, shown

# Parsed, the two bytes of {} take over 60. These are the fewest bytes that a large file may have for
# each object, list and value. Results have at least twice as many.
_BYTES_FOR_EACH = {b"{": 48, b"[": 12, b",": 5}
_ALWAYS_ALLOWED = 2_000_000


def json_in(stream: BinaryIO) -> object:
    """The parsed content."""
    try:
        return json.loads(decoded(_content(stream)), object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}, column {error.colno}: bad JSON: {error.msg}") from None
    except InputError:
        raise
    except (RecursionError, ValueError):
        raise InputError(
            "the JSON is nested too deeply, or has a number of thousands of digits"
        ) from None
    except MemoryError:
        raise InputError("the JSON does not fit in memory; split it") from None


def _content(stream: BinaryIO) -> bytes:
    chunks, size, counts = [], 0, dict.fromkeys(_BYTES_FOR_EACH, 0)
    for chunk in iter(partial(stream.read, MiB), b""):
        chunks.append(chunk)
        size += len(chunk)
        for mark, fewest in _BYTES_FOR_EACH.items():
            counts[mark] += chunk.count(mark)
            if counts[mark] > _ALWAYS_ALLOWED + size // fewest:
                raise InputError(
                    f"the JSON has too many small values to be problems or results: "
                    f"{counts[mark]:,} in its first {size // MiB} MiB"
                )
    return b"".join(chunks)


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    record = {}
    for name, value in pairs:
        if name in record:
            raise InputError(f"an object in the JSON has the key {shown(name)} twice")
        record[name] = value
    return record

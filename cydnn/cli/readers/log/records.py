"""A log's bytes, divided into records.

A record opens with a line `I! CuDNN (v91900) function cudnnX() called:`, and closes with a line
`i! Process=1; Thread=1; ...`. The lines between do not say whose they are, so records that are open
at the same time stay together, unless a launcher has put each process's label in front of its lines.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from cydnn.cli.values import InputError

if TYPE_CHECKING:
    from _typeshed import SupportsRead

MAX_LINE = 4 << 20
OPENING, CLOSING = b"! CuDNN (v", b"! Process="
FUNCTION = re.compile(rb"! CuDNN \(v[\d ]*+\) function (\w+)\(\) called")
# The thread, the handle and the stream.
CALLER = re.compile(rb"! Process=(\d+; Thread=\d+); GPU=\w+; Handle=(\w+); StreamId=([\w()]+)[ .]")

_BLOCK = 1 << 20
# A record that is still open after this many bytes was cut off.
_PATIENCE = 1 << 18
_LABELLED = re.compile(rb"^(([^!\n]*+(?:(?<![IWEiwe])![^!\n]*+)*+)! .*\n?)", re.M)
_CLOCK = re.compile(rb"\d[\d/T-]*[:.]\d[\d:.,]*")

# The number of its first line, and the text from a line that opens a record up to the next.
Piece = tuple[int, bytes]


def _blocks(stream: SupportsRead[bytes]) -> Iterator[bytes]:
    """Whole lines, many at a time."""
    rest, line = b"", 1
    while block := stream.read(_BLOCK):
        first, last = block.find(b"\n"), block.rfind(b"\n") + 1
        if line == 1 and not last and block.count(b"\ri! ") > 1:
            raise InputError("its lines end in CR alone; save it with LF or CRLF")
        if len(rest) + (first if last else len(block)) > MAX_LINE:
            raise InputError(f"line {line}: a log's line may have at most {MAX_LINE >> 20} MiB")
        if last:
            yield rest + block[:last]
            rest, line = b"", line + block.count(b"\n")
        rest += block[last:]
    yield rest


def _pieces(blocks: Iterable[bytes], line: int) -> Iterator[Piece]:
    text = b""
    for block in blocks:
        text += block
        start, found = 0, text.find(OPENING)
        while found >= 0:
            end = text.rfind(b"\n", start, found) + 1
            if end:
                piece = text[start:end]
                yield line, piece
                start, line = end, line + piece.count(b"\n")
            found = text.find(OPENING, found + 1)
        text = text[start:]
        if len(text) > MAX_LINE:
            yield line, text
            text, line = b"", line + text.count(b"\n")
    yield line, text


def _left_open(text: bytes) -> int:
    return text.count(OPENING) - text.count(CLOSING)


def _by_label(text: bytes) -> list[bytes]:
    """The lines of each process, if their labels tell them apart. A label may hold the time."""
    lines = _LABELLED.findall(text)
    if not lines:
        return []
    starts = {start: None for _, start in lines}
    # Dropping the severity's letter leaves the label.
    labels = _CLOCK.sub(b"", b"\n".join([start[:-1] for start in starts])).split(b"\n")
    # Other output that ends in no newline makes a label longer.
    owners, owner = {}, None
    for label in sorted(set(labels)):
        if owner is None or not label.startswith(owner):
            owner = label
        owners[label] = owner
    groups: dict[bytes, list[bytes]] = defaultdict(list)
    group_of = {start: groups[owners[label]] for start, label in zip(starts, labels, strict=True)}
    for line, start in lines:
        group_of[start].append(line)
    texts = [b"".join(group) for group in groups.values()]
    return texts if len(texts) > 1 and all(OPENING in text for text in texts) else []


def _spans(pieces: list[Piece], patient: bool) -> tuple[list[Piece], list[Piece]]:
    """The pieces, joined wherever a later one closes an earlier one's record; and those that wait."""
    spans: list[list[Piece]] = []
    unclosed: list[int] = []
    for piece in pieces:
        spans.append([piece])
        change = _left_open(piece[1])
        unclosed += [len(spans) - 1] * change
        if change < 0 and unclosed:
            first = unclosed[change:][0]
            del unclosed[change:]
            while len(spans) > first + 1:
                spans[first] += spans.pop(first + 1)
    joined = [(span[0][0], b"".join(text for _, text in span)) for span in spans]
    done, size = len(joined), 0
    for index in reversed(range(len(joined) if patient else 0)):
        size += len(joined[index][1])
        if size > _PATIENCE // 2:
            break
        if _left_open(joined[index][1]) > 0:
            done = index
    return joined[:done], [piece for span in spans[done:] for piece in span]


def _settle(held: list[Piece], patient: bool) -> tuple[list[Piece], list[Piece]]:
    """What can be read of overlapping records, and if `patient`, what more lines may yet complete."""
    sources = _by_label(b"".join(text for _, text in held))
    done, waiting = [], []
    for pieces in [[(held[0][0], t) for _, t in _pieces([text], 0)] for text in sources] or [held]:
        spans, rest = _spans(pieces, patient)
        done += spans
        waiting += rest
    if sum(len(text) for _, text in waiting) > _PATIENCE * 3 // 4:
        return _settle(held, False)
    return done, waiting


def spans(stream: SupportsRead[bytes]) -> Iterator[Piece]:
    """Each record, or each run of records that cannot be parted, with the number of its first line."""
    held: list[Piece] = []
    unclosed = size = 0
    for piece in _pieces(_blocks(stream), 1):
        change = _left_open(piece[1])
        if change <= 0 and not held:
            yield piece
            continue
        held.append(piece)
        unclosed, size = unclosed + change, size + len(piece[1])
        if unclosed <= 0 or size > _PATIENCE:
            done, held = _settle(held, unclosed > 0)
            yield from done
            unclosed, size = sum(_left_open(t) for _, t in held), sum(len(t) for _, t in held)
    if held:
        yield from _settle(held, False)[0]

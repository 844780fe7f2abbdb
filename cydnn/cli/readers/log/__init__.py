"""cuDNN's API log, as the problems that the program ran."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from cydnn.cli.readers.log import calls, overlaps
from cydnn.cli.readers.log.calls import Call
from cydnn.cli.readers.log.entries import DAMAGED
from cydnn.cli.readers.log.records import CALLER, CLOSING, FUNCTION, OPENING, spans
from cydnn.cli.readers.log.trials import FINDS, Searches
from cydnn.cli.values import InputError, Warn
from cydnn.cli.workload import Request

_SIGN = re.compile(rb"[IWE]! CuDNN \(v\d|i! +\w+: (?:type|location)=|i! Process=\d")
_EXECUTIONS = {name.encode(): name for name in calls.EXECUTIONS}
_LINE = re.compile(calls.LINE)
_WATCHED = {*_EXECUTIONS, *FINDS, b"cudnnSetStream"}
_DESCRIPTOR = re.compile(rb"Desc: type=(?:cudnnConvolution|cudnnRNN|CUDNN_BACKEND_CONV)")
_ADDRESS = re.compile(rb"=0x[0-9a-f]+")
_MEMORY = 8 << 20
# An execution is held back while this many follow, in case an error's record takes it back.
_HELD = 1024


def recognises(head: bytes) -> bool:
    """Whether a file that begins so is a log."""
    return bool(_SIGN.search(head))


class _Execution(NamedTuple):
    line: int
    caller: tuple[bytes, bytes] | None  # the function and the thread
    results: list[Call | str]  # a str is a warning


class _Memory:
    """Results by their text, which are all forgotten when the texts take too much room."""

    def __init__(self) -> None:
        self._known: dict[str | bytes, list[Call | str]] = {}
        self._size = 0

    def get(self, key: str | bytes, read: Callable[[], list[Call | str]]) -> list[Call | str]:
        if (results := self._known.get(key)) is None:
            results = read()
            if self._size > _MEMORY:
                self._known, self._size = {}, 0
            self._known[key] = results
            self._size += len(key) + 1024
        return results


class _Reader:
    """Reads records, and remembers the results: a program repeats its calls, at other addresses."""

    def __init__(self) -> None:
        # Apart, since labels that hold the time make each record's text a new one.
        self._texts, self._lines = _Memory(), _Memory()

    def lines(self, function: str, lines: tuple[str, ...]) -> list[Call | str]:
        return self._lines.get(function + "\n".join(lines), lambda: calls.read_record(function, lines))

    def record(self, function: str, text: bytes) -> list[Call | str]:
        before, time, after = text.rpartition(b"! Time: ")
        key = _ADDRESS.sub(b"=0x", before + time + after[after.find(b"\n") + 1 :])
        return self._texts.get(
            function.encode() + key,
            lambda: self.lines(function, tuple(_LINE.findall(text.decode("latin-1")))),
        )

    def overlapping(self, text: bytes) -> list[Call | str]:
        matches = overlaps.LINE.findall(overlaps.mended(text.decode("latin-1").replace("\r", "")))
        return self._lines.get(repr(matches), lambda: overlaps.untangle(matches, self.lines))


def _executions(stream: IO[bytes]) -> Iterator[_Execution]:
    """What each record ran. An error's record has a caller and no results."""
    reader, searches = _Reader(), Searches()
    for line, text in spans(stream):
        if text.count(OPENING) > 1:
            if any(name in _EXECUTIONS for name in FUNCTION.findall(text)):
                yield _Execution(line, None, reader.overlapping(text))
            continue
        header = FUNCTION.search(text)
        end = text.find(CLOSING, header.end()) if header else 0
        if header and header[1] in _WATCHED:
            name, severity = header[1], text[header.start() - 1 : header.start()]
            closing = CALLER.match(text, end) if end > 0 else None
            function, body = _EXECUTIONS.get(name), text[header.end() : end if end > 0 else None]
            caller = (name, closing[1]) if closing else None
            if severity == b"E" and function:
                yield _Execution(line, caller, [])
            elif severity in (b"E", b"W") or (len(body) < 1024 and b" status: " in body):
                pass
            elif function and not (closing and searches.is_trial(*closing.groups())):
                results = reader.record(function, body)
                if results or end < 0:
                    yield _Execution(line, caller, results or [DAMAGED])
            elif closing and name == b"cudnnSetStream":
                searches.end(closing[1])
            elif closing and not function:
                searches.begin(*closing.groups())
        # What follows a record's end, and has a descriptor, is a call that lost its start.
        if 0 <= end < len(text) - 256 and _DESCRIPTOR.search(text, end):
            yield _Execution(line + text.count(b"\n", 0, end), None, [DAMAGED])


def _batches(stream: IO[bytes]) -> Iterator[list[_Execution]]:
    """The executions, without those that cuDNN refused."""
    held: list[_Execution] = []
    for execution in _executions(stream):
        if execution.results:
            held.append(execution)
            if len(held) == 2 * _HELD:
                yield held[:_HELD]
                del held[:_HELD]
        elif execution.caller:
            for index in reversed(range(len(held))):
                if held[index].caller == execution.caller:
                    held[index] = held[index]._replace(results=["skipped a call that cuDNN refused"])
                    break
    yield held


def requests(stream: IO[bytes], warn: Warn) -> Iterator[Request]:
    """The log's executions. Each kind of warning comes once, at the end, with its count."""
    warnings: dict[str, tuple[int, int]] = {}
    found = False
    for batch in _batches(stream):
        lines = {result: line for line, _, results in reversed(batch) for result in results}
        for result, times in Counter(result for *_, results in batch for result in results).items():
            for note in (result,) if isinstance(result, str) else result.notes:
                line, before = warnings.get(note, (lines[result], 0))
                warnings[note] = line, before + times
            if isinstance(result, Call):
                found = True
                yield Request(result.kind, result.fields, place=f"line {lines[result]}", times=times)
    for note, (line, times) in warnings.items():
        warn(f"line {line}: {note}" + f" ({times:,} times in all)" * (times > 1))
    if not found:
        raise InputError(
            "the log has no convolution or RNN that can be read; record it with CUDNN_LOGLEVEL_DBG=3"
        )

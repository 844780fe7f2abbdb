"""cuDNN's API log, as the problems that the program ran."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from cydnn.cli.readers.log import calls, executed, norms, overlaps
from cydnn.cli.readers.log.calls import Call
from cydnn.cli.readers.log.entries import DAMAGED, record_lines
from cydnn.cli.readers.log.records import CALLER, CLOSING, FUNCTION, OPENING, spans
from cydnn.cli.readers.log.trials import FINDS, WARM_UP, Autotuning, Searches, Tally, is_warm_up
from cydnn.cli.values import InputError, Value, Warn
from cydnn.cli.workload import MAX_PROBLEMS, Request

if TYPE_CHECKING:
    from _typeshed import SupportsRead

_SIGN = re.compile(rb"[IWE]! CuDNN \(v\d|i! +\w+: (?:type|location)=|i! Process=\d")
_EXECUTIONS = {name.encode(): name for name in executed.FUNCTIONS}
_WATCHED = {*_EXECUTIONS, *FINDS, b"cudnnSetStream"}
_DESCRIPTOR = re.compile(rb"Desc: type=(?:cudnnConvolution|cudnnRNN|CUDNN_BACKEND_CONV)")
_ADDRESS = re.compile(rb"=0x[0-9a-f]+")
_VERSION = re.compile(rb"\(v(\d{1,9})")
# A call's record, and not that of its status.
_CALLED = re.compile(rb"I! CuDNN \(v[\d ]*+\) function (\w+)\(\) called:(?!\s*+[^\n!]*+! +status: )")
_MEMORY = 8 << 20
# An execution is held back while this many follow, in case an error's record takes it back.
_HELD = 1024


class NoProblem(InputError):
    """A log has no call that can be benchmarked."""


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
        self._math_types: dict[str, Value] = {}  # of the float32 plans, by their subjects

    def _filtered(self, function: str, lines: tuple[str, ...]) -> list[Call | str]:
        return self._lines.get(function + "\n".join(lines), lambda: calls.read_record(function, lines))

    def record(self, function: str, version: int, text: bytes) -> list[Call | str]:
        if function in executed.LEFT_OUT:
            return [executed.LEFT_OUT[function]]
        before, time, after = text.rpartition(b"! Time: ")
        text = _ADDRESS.sub(b"=0x1", before + time + after[after.find(b"\n") + 1 :])
        key = f"{function} {version}".encode() + text
        return self._texts.get(key, lambda: self._whole(function, version, record_lines(text)))

    def _whole(self, function: str, version: int, lines: tuple[str, ...]) -> list[Call | str]:
        key = "\n".join((f"{function} {version}", *lines))
        results = self._lines.get(key, lambda: executed.read(function, version, lines))
        for call in results:
            if function == calls.BACKEND and isinstance(call, Call):
                if len(self._math_types) > MAX_PROBLEMS:
                    self._math_types.clear()
                self._math_types[call.subject] = call.fields.get("math_type", "default")
        return results

    def overlapping(self, text: bytes) -> list[Call | str]:
        """The calls that can be told apart. Their choices cannot."""
        names = [name.decode() for name in _CALLED.findall(text)]
        results: list[Call | str] = [executed.LEFT_OUT[n] for n in names if n in executed.LEFT_OUT]
        results += [overlaps.MIXED for name in names if name in norms.LEGACY]
        if any(name in calls.EXECUTIONS for name in names):
            mended = overlaps.mended(text.decode("latin-1").replace("\r", ""))
            matches = overlaps.LINE.findall(mended)
            found = self._lines.get(repr(matches), lambda: overlaps.untangle(matches, self._filtered))
            results += map(self._with_math_type, found)
        return results

    def _with_math_type(self, call: Call | str) -> Call | str:
        """A float32 plan whose engine is not known is taken to be as the problem's last, or exact."""
        if isinstance(call, str) or "math_type" in call.fields or call.fields["dtype"] != "float32":
            return call
        math_type = self._math_types.get(call.subject, "fma")
        remarks = (executed.NO_TF32,) if math_type == "fma" else ()
        return replace(call, fields=call.fields | {"math_type": math_type}, remarks=remarks)


def _executions(stream: SupportsRead[bytes]) -> Iterator[_Execution]:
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
            elif function and end < 0:
                yield _Execution(line, None, [DAMAGED])
            elif function == calls.BACKEND and is_warm_up(body):
                yield _Execution(line, caller, [WARM_UP])
            elif function and not (closing and searches.is_trial(*closing.groups())):
                version = _VERSION.search(header[0])
                results = reader.record(function, int(version[1]) if version else 0, body)
                yield _Execution(line, caller, results)
            elif closing and name == b"cudnnSetStream":
                searches.end(closing[1])
            elif closing and not function:
                searches.begin(*closing.groups())
        # What follows a record's end, and has a descriptor, is a call that lost its start.
        if 0 <= end < len(text) - 256 and _DESCRIPTOR.search(text, end):
            yield _Execution(line + text.count(b"\n", 0, end), None, [DAMAGED])


def _batches(stream: SupportsRead[bytes]) -> Iterator[tuple[list[_Execution], bool]]:
    """The executions, without those that cuDNN refused; and whether each batch is the last."""
    held: list[_Execution] = []
    for execution in _executions(stream):
        if execution.results:
            held.append(execution)
            if len(held) == 2 * _HELD:
                yield held[:_HELD], False
                del held[:_HELD]
        elif execution.caller:
            for index in reversed(range(len(held))):
                if held[index].caller == execution.caller:
                    held[index] = held[index]._replace(results=["skipped a call that cuDNN refused"])
                    break
    yield held, True


def _tallies(stream: SupportsRead[bytes]) -> Iterator[Tally]:
    """The program's calls, and the warnings. Equal ones that are near each other are added up."""
    autotuning = Autotuning()
    for batch, is_last in _batches(stream):
        settled: list[Tally] = []
        for line, caller, results in batch:
            for result in results:
                if caller and isinstance(result, Call) and len(results) == 1:
                    settled += autotuning.take(caller[1], line, result)
                else:
                    settled.append(Tally(line, result))
        if is_last:
            settled += autotuning.rest()
        sums: dict[Call | str, Tally] = {}
        for tally in sorted(settled, key=lambda tally: tally.line):
            sums.setdefault(tally.result, replace(tally, times=0)).times += tally.times
        yield from sums.values()


def requests(stream: SupportsRead[bytes], warn: Warn) -> Iterator[Request]:
    """The log's executions. Each kind of warning comes once, at the end, with its count."""
    warnings: dict[str, Tally] = {}
    found = False
    for tally in _tallies(stream):
        call = tally.result
        for note in (call,) if isinstance(call, str) else (*call.notes, *call.remarks):
            warnings.setdefault(note, Tally(tally.line, note, 0)).times += tally.times
        if isinstance(call, Call):
            found, place = True, f"line {tally.line}"
            yield Request(call.kind, call.fields, place=place, times=tally.times, chosen=call.chosen)
    for note, tally in warnings.items():
        in_all = f" ({tally.times:,} times in all)" if tally.times > 1 else ""
        warn(f"line {tally.line}: {note}{in_all}")
    if not found:
        advice = "" if warnings else "; record it with CUDNN_LOGLEVEL_DBG=3"
        raise NoProblem(f"the log has no convolution or other call that can be benchmarked{advice}")

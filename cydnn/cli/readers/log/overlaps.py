"""The calls in records whose lines are mixed.

Each call's lines come in a known order. This tries every way to deal the lines out to the calls,
drops the ways in which a call's tensors do not fit, and keeps the calls that all the others share.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import and_
from typing import NamedTuple

from cydnn.cli.readers.log import calls
from cydnn.cli.readers.log.calls import BACKEND, FIELDS, LEGACY, RNN, Call
from cydnn.cli.readers.log.entries import INDENT, split_line

MIXED = "skipped a call whose lines are mixed with another thread's, and cannot be told apart"
# The lines that matter here: those of `calls.LINE`, and where records and plans begin and end.
LINE = re.compile(
    calls.LINE + r"|I! CuDNN \(v[\d ]*+\) function (\w+)\(|! (CuDNN \(v|Process=)|(\w+): type=\w+_PLAN_"
)

# A write that ended in the middle of a line, and the rest of that line after another's records.
_HEAD = re.compile(r"i! (?!Process=)[^!\n]*+(?:(?=\n[IWE]! CuDNN)|(?<=[IWE])(?=! CuDNN))")
_TAIL = re.compile(r"! Process=[^!\n]*+\n++([^!\n]*[;:][^!\n]*+)\n")
_MAX_WAYS = 2000
_OPERATIONS = {
    "CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR": "xDesc wDesc convDesc yDesc",
    "CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR": "dxDesc wDesc convDesc dyDesc",
    "CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR": "xDesc dwDesc convDesc dyDesc",
}
_OPERATION_DEPTH = 5 * INDENT + 1

Slot = tuple[int, str]  # a line's depth and name
Reader = Callable[[str, tuple[str, ...]], list[Call | str]]


class _Open(NamedTuple):
    """A call, the lines that it has been dealt, and those that it still needs."""

    function: str
    lines: tuple[str, ...]
    needs: tuple[Slot, ...]


class _Way(NamedTuple):
    open: tuple[_Open, ...]
    done: tuple[str, ...]


def mended(text: str) -> str:
    """The text with a line made whole again, if other records were written into just one."""
    heads, tails = list(_HEAD.finditer(text)), _TAIL.findall(text)
    if not len(heads) == len(tails) == 1:
        return text
    end = heads[0].end() - (text[heads[0].end()] == "!")
    return f"{text[:end]}{tails[0]}\n{text[end:]}"


def _section(depth: int, name: str, kind: str) -> list[Slot]:
    return [(depth, name), *((depth + INDENT, field) for field in FIELDS[kind].split())]


def _start(function: str, line: str, clips: bool) -> _Open | None:
    """The call that a record's first line begins, or in a graph, an operation's."""
    top, slots = INDENT + 1, []
    if function == RNN:
        slots = [
            *(slot for slot in _section(top, "rnnDesc", "rnn") if clips or slot[1] != "clipMode"),
            (top, "fwdMode"),
            *_section(top, "xDesc", "sequences"),
        ]
    for name in LEGACY.get(function, ()):
        kind = "convolution" if name == "convDesc" else "filter" if "w" in name else "tensor"
        slots += _section(top, name, kind)
    if line and (parts := split_line(line))[0] == _OPERATION_DEPTH:
        for name in _OPERATIONS.get(parts[2], "").split():
            kind = "backend convolution" if name == "convDesc" else "backend tensor"
            slots += _section(_OPERATION_DEPTH + INDENT, name, kind)
    return _Open(function or BACKEND, (line,) if line else (), tuple(slots)) if slots else None


def _strides_fit(lines: tuple[str, ...]) -> bool:
    """Whether a tensor's strides, if they are the last line, are packed ones for its shape."""
    if len(lines) < 2 or " strideA:" not in lines[-1] or " dimA:" not in lines[-2]:
        return True
    shape, strides = (tuple(map(int, re.findall(r"[0-9]{1,18}", line))) for line in lines[-2:])
    return bool(calls.formats_of(shape, strides))


def _deal(way: _Way, line: str, slot: Slot, name_call: Callable[[_Open], str | None]) -> Iterator[_Way]:
    """The ways in which an open call takes the line."""
    for index, call in enumerate(way.open):
        if call.needs[0] == slot and _strides_fit(lines := (*call.lines, line)):
            others = way.open[:index] + way.open[index + 1 :]
            call = _Open(call.function, lines, call.needs[1:])
            if call.needs:
                yield _Way(tuple(sorted((*others, call))), way.done)
            elif name := name_call(call):
                yield _Way(others, tuple(sorted((*way.done, name))))


def untangle(matches: Sequence[tuple[str, ...]], read: Reader) -> list[Call | str]:
    """The calls that are certain, from the matches of `LINE`, and `MIXED` for each that is not."""
    clips = any("clipMode" in line for line, *_ in matches)  # cuDNN 8 does not log it
    starts = [_start(function, line, clips) for line, function, _, _ in matches]
    wanted = [start for start in starts if start]
    unread = [MIXED for _, function, _, _ in matches if function in calls.RNNS[1:]]
    # Other functions print plans too, and their operations look the same.
    if any(plan not in ("", "executionPlan") for *_, plan in matches) and any(s.lines for s in wanted):
        executed = any(function == BACKEND for _, function, _, _ in matches)
        return [*[MIXED] * sum(executed or not start.lines for start in wanted), *unread]
    # Only a lone convolution has lines of a known order, and others' lines may be a part of its graph.
    kinds = {split_line(line)[2] for line, *_ in matches if calls.OPERATION in line}
    functions = [function for _, function, _, _ in matches]
    if calls.FUSED in functions or (BACKEND in functions and kinds - _OPERATIONS.keys()):
        plans = sum(plan == "executionPlan" for *_, plan in matches)
        other_calls = sum(not start.lines for start in wanted)
        return [*[MIXED] * (plans + other_calls), *unread]
    found: dict[str, Call] = {}

    def name_call(call: _Open) -> str | None:
        result = read(call.function, call.lines)[0]
        if isinstance(result, str) or not result.regular:
            return None
        found.setdefault(name := repr(result.fields), result)
        return name

    spare = Counter(split_line(line)[:2] for line, *_ in matches if line)
    spare.subtract(slot for start in wanted for slot in start.needs)
    ways, unclosed = {_Way((), ())}, 0
    for (line, function, mark, _), start in zip(matches, starts, strict=True):
        unclosed += -1 if mark == "Process=" else bool(function or mark)
        if start:
            ways = {_Way(tuple(sorted((*way.open, start))), way.done) for way in ways}
        elif line:
            slot = split_line(line)[:2]
            dealt = {new for way in ways for new in _deal(way, line, slot, name_call)}
            ways = dealt | ways if spare[slot] > 0 else dealt
        elif mark:
            ways = {way for way in ways if len(way.open) <= max(unclosed, 0)}
        if len(ways) > _MAX_WAYS:
            ways = set()
    complete = [Counter(way.done) for way in ways if not way.open]
    certain = [found[name] for name in reduce(and_, complete).elements()] if complete else []
    return [*certain, *[MIXED] * (len(wanted) - len(certain)), *unread]

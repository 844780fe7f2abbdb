"""A trace of PyTorch's profiler, as `export_chrome_trace` writes it. It is parsed as it streams by."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from cydnn.cli.readers import aten, left_out
from cydnn.cli.readers.left_out import LeftOut
from cydnn.cli.readers.sizes import Sizes
from cydnn.cli.values import InputError, Warn, shown
from cydnn.cli.workload import Request

MAX_CALLS = 5_000_000  # of heavy operators; no other event is kept
MAX_DIFFERENT_CALLS = 200_000
MAX_EVENT = 16 << 20
MAX_DEPTH = 2000
_RECORDED = "Input Dims", "Input type", "Input Strides", "Concrete Inputs"
# Operators that are worth a warning if nothing that is read runs inside them.
_HEAVY = re.compile(
    r"(?i)triton_tem_|triton_(per|red)_.*_norm|(?!autograd::)\w+::(\w*_)?("
    r"q?conv(olution|[123]d)?|(add|addb|b|badd|ge)?mm|matmul|(q|bi|tri)?linear(?![123]d)|attention|attn|"
    r"(layer|batch|group|rms|instance)_?norm|rnn|lstm|gru)(_|$)"
)


class _Span(NamedTuple):
    """When a call ran. Sorting puts a call before those inside it."""

    start: float
    minus_end: float
    order: int
    name: str
    arguments: str


@dataclass
class _Open:
    """A call that others may still be inside of."""

    span: _Span
    counts: bool


class _Metered:
    """A stream that refuses an event too large or too deep to hold. It is told where each one ends."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._size, self._depth = stream, 0, 0

    def end_event(self) -> None:
        self._size = self._depth = 0

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._size += len(data)
        self._depth += data.count(b"[") + data.count(b"{") - data.count(b"]") - data.count(b"}")
        if self._depth > MAX_DEPTH:
            raise InputError("the trace is nested too deeply")
        if self._size > MAX_EVENT:
            raise InputError(f"an event of the trace is larger than {MAX_EVENT >> 20} MiB")
        return data


def recognises(head: bytes) -> bool:
    """Whether it is a JSON object with Chrome's list of events."""
    return bool(re.match(rb"\s*\{", head) and re.search(rb'"traceEvents"\s*:\s*\[', head))


def requests(stream: BinaryIO, warn: Warn, sizes: Sizes) -> Iterator[Request]:
    """A request for each different call of a convolution, a product, attention or a norm."""
    if sizes.batches or sizes.axes:
        warn("a trace has the sizes that it was recorded with, so --batch and --size change nothing")
    threads = _heavy_calls(stream, warn)
    calls = Counter((span.name, span.arguments) for spans in threads for span in _counted(spans))
    every = {(span.name, span.arguments) for spans in threads for span in spans}
    has_tf32 = not any(aten.forbids_tf32(name, json.loads(text)) for name, text in every)
    omitted: Counter[tuple[str, str]] = Counter()
    for (name, arguments), times in calls.items():
        try:
            layers = aten.layers(name, json.loads(arguments), warn)
        except LeftOut as cause:
            omitted[shown(name), str(cause)] += times
            continue
        for kind, fields in layers:
            if "filter" in fields and fields["dtype"] == "float32" and not has_tf32:
                fields["math_type"] = "fma"
            yield Request(kind, fields, name.removeprefix("aten::"), times=times, keeps_batch=True)
    left_out.tell(omitted, "call", warn)


def _events(stream: BinaryIO) -> Iterator[dict[str, object]]:
    try:
        import ijson
    except ImportError:
        raise InputError("reading a trace needs the extra: pip install 'cydnn[trace]'") from None
    metered = _Metered(stream)
    try:
        for event in ijson.items(metered, "traceEvents.item", use_float=True, buf_size=8192):
            metered.end_event()
            if isinstance(event, dict):
                yield event
    except (ijson.JSONError, UnicodeError, RecursionError) as error:
        cause = str(error).strip().split("\n")[0][:100]
        raise InputError(f"the trace is damaged or cut off: {cause}") from None


def _heavy_calls(stream: BinaryIO, warn: Warn) -> list[list[_Span]]:
    """The calls of heavy operators on each thread. Equal texts are shared, to spare memory."""
    threads: defaultdict[str, list[_Span]] = defaultdict(list)
    texts: dict[str, str] = {}
    steps: set[str] = set()
    count, has_shapes = 0, False
    for event in _events(stream):
        name, start, length, recorded = map(event.get, ("name", "ts", "dur", "args"))
        if not isinstance(name, str):
            continue
        if name.startswith("ProfilerStep#") and len(steps) < MAX_DIFFERENT_CALLS:
            steps.add(name[:40])
        if event.get("cat") not in ("cpu_op", "Operator") or not (
            name in aten.OPERATORS or _HEAVY.match(name[:200])
        ):
            continue
        if not (isinstance(start, int | float) and isinstance(length, int | float)):
            raise InputError(f"a call of {shown(name)} lacks a number for its ts or its dur")
        recorded = recorded if isinstance(recorded, dict) else {}
        has_shapes |= _RECORDED[0] in recorded
        arguments = json.dumps(list(map(recorded.get, _RECORDED)) if name in aten.OPERATORS else [])
        count += 1
        if count > MAX_CALLS or len(texts) + len(threads) > MAX_DIFFERENT_CALLS:
            raise InputError(
                f"it has more than {MAX_CALLS:,} calls of heavy operators, or "
                f"{MAX_DIFFERENT_CALLS:,} different ones; record fewer steps"
            )
        shared = texts.setdefault(name, name), texts.setdefault(arguments, arguments)
        thread = repr((event.get("pid"), event.get("tid")))
        threads[thread].append(_Span(start, -(start + length), count, *shared))
    if count and not has_shapes:
        raise InputError("the trace has no shapes; record it with profile(record_shapes=True)")
    if len(steps) > 1:
        warn(f"the trace has {len(steps):,} steps, and the counts are of them all")
    return list(threads.values())


def _counted(spans: list[_Span]) -> list[_Span]:
    """Each piece of one thread's work once.

    An operator that is read stands for all that runs inside it, unless that is the same operator
    again, as it is after autocast has changed the types. Any other stands for itself only if no
    heavy operator runs inside it.
    """
    calls: list[_Open] = []
    stack: list[_Open] = []
    for span in sorted(spans):
        while stack and span.start >= -stack[-1].span.minus_end:
            stack.pop()
        if stack:
            outer = stack[-1]
            if outer.span.name in aten.OPERATORS and outer.span.name != span.name:
                continue
            outer.counts = False
        stack.append(_Open(span, counts=True))
        calls.append(stack[-1])
    return [call.span for call in calls if call.counts]

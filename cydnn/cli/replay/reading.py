"""A log, as the list of its calls and a count of its other records."""

from __future__ import annotations

import hashlib
import re
import sys
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count

from cydnn._calls.generated.parameters import PARAMETERS
from cydnn.cli import readers
from cydnn.cli.readers.log import recognises
from cydnn.cli.readers.log.entries import DAMAGED, Unreadable, parse_record
from cydnn.cli.readers.log.records import CALLER, CLOSING, FUNCTION, OPENING, spans
from cydnn.cli.readers.log.trials import FINDS, Searches, is_warm_up
from cydnn.cli.readers.source import GiB, MiB, Source
from cydnn.cli.replay import backend, legacy
from cydnn.cli.replay.terms import Form
from cydnn.cli.values import InputError, Warn

MAX_BYTES, MAX_CALLS, MAX_FORMS = 256 * GiB, 1_000_000, 20_000
MIXED = "skipped a call whose lines are mixed with another thread's"
RECORD_IT = "record one with CUDNN_LOGLEVEL_DBG=3 CUDNN_LOGDEST_DBG=calls.log"

# What a record is, if it is not a call.
SETUP = "records that make, set or read descriptors and handles"
OWN = "records that cuDNN writes of its own work, warnings and statuses"
TRIALS = "trials of cudnnFind*, which it makes again"
WARM_UPS = "warm-ups of plans, which have no arrays"

REFUSED, DOUBTED = "cuDNN refused it", "cuDNN may have refused it"
RESERVE = "reserve_space"
_FORWARD_INPUTS = {"x", "hx", "cx", "weight_space", "queries", "keys", "values", "weights"}
_SHORTEN = "record fewer steps, or use --call"
_MAX_TEXTS = 32 * MiB
# The error of a call may come this many calls later, when there are other threads.
_LOOKAHEAD = 1024
_ADDRESS = re.compile(rb"(?<=addr=)0x[0-9a-f]{1,16}(?=;)")
_STREAM = re.compile(rb"streamId=[^;\n]*+")
_LINES = re.compile(rb"i! {5}[^\n]*+\n")
_INTERNAL = re.compile("Internal$|Visualize$|ConfigInit$|_CUDNN_ATTR_")
_UNSHOWN = re.compile(rf"val=CUDNN_ATTR_(?:{'|'.join(backend.UNSHOWN.split())}) ".encode())
_SMALL_DESCRIPTOR = re.compile(
    rb"descriptor: type=CUDNN_BACKEND_(?:OPERATION_)?(?:TENSOR|POINTWISE|MATMUL|REDUCTION|RESHAPE)_DESC"
)
_FAILURE = re.compile(rb"status: type=cudnnStatus_t; val=CUDNN_STATUS_(?!SUCCESS)")
_STRAY = re.compile(rb"i! {5}\w+: (?:type|location)=")


@dataclass(slots=True)
class Call:
    """A call of the program. Its addresses are those of its form's buffers."""

    number: int
    line: int
    form: Form
    process: bytes = b""
    addresses: tuple[int, ...] = ()
    refusal: str = ""  # REFUSED, DOUBTED or nothing


@dataclass
class Log:
    """What a log holds."""

    calls: list[Call] = field(default_factory=list)
    others: Counter[str] = field(default_factory=Counter)
    handles: set[tuple[bytes, bytes]] = field(default_factory=set)


@cache
def _role(function: str) -> str | None:
    """What a function's records are, or None for calls. One that the tables lack may be a call."""
    if function in legacy.RENAMED:
        return None
    if _INTERNAL.search(function):
        return OWN
    if function in PARAMETERS:
        return None if legacy.is_call(function) else SETUP
    return SETUP if re.search("Descriptor|Plan$|Version", function) else None


@cache
def _skipped(function: str, reason: str) -> Form:
    return Form(function, None, notes=(reason,))


def _name(function: bytes) -> str:
    return function[:80].decode("ascii")


class _Reader:
    """Takes a log's records in turn. A program repeats itself, so each text is read only once."""

    def __init__(self, wanted: int | None) -> None:
        self._wanted = wanted
        self.log = Log()
        self._searches, self._unshown = Searches(), backend.Unshown()
        self._forms: dict[bytes, Form] = {}
        self._room = _MAX_TEXTS  # the bytes of text that `_forms` may still take
        self._distinct: dict[bytes, Form] = {}  # so that equal forms are one object, and fold
        self._latest: dict[tuple[bytes, bytes], Call | None] = {}  # by function and thread
        self._forward_inputs: dict[int, dict[str, int]] = {}  # by the address of the reserve space
        self._working: set[bytes] = set()  # the threads whose latest call has run an engine
        self._addresses: dict[tuple[int, ...], tuple[int, ...]] = {}

    def _add(self, line: int, form: Form) -> Call:
        if len(self.log.calls) == MAX_CALLS:
            raise InputError(f"it has more than {MAX_CALLS:,} calls; {_SHORTEN}")
        self.log.calls.append(Call(len(self.log.calls) + 1, line, form))
        return self.log.calls[-1]

    def span(self, line: int, text: bytes) -> None:
        """Take a record with what follows it, or a run of records that overlap."""
        if text.count(OPENING) > 1:
            self._overlapping(line, text)
            return
        header = FUNCTION.search(text)
        end = text.find(CLOSING, header.end()) if header else 0
        if header:
            severity = text[header.start() - 1 : header.start()]
            body = text[header.end() : end if end > 0 else None]
            self._record(line, severity, header[1], body, CALLER.match(text, end) if end > 0 else None)
        if end >= 0 and _STRAY.search(text, end):  # the rest of a record that lost its start
            self._add(line + text.count(b"\n", 0, end), _skipped("?", DAMAGED))

    def _overlapping(self, line: int, text: bytes) -> None:
        for header in FUNCTION.finditer(text):
            function, first = _name(header[1]), text[header.end() : header.end() + 80]
            is_own = text[header.start() - 1 : header.start()] != b"I" or b" status: " in first
            if role := OWN if is_own else _role(function):
                self.log.others[role] += 1
            else:
                self._add(line, _skipped(function, MIXED))

    def _record(
        self, line: int, severity: bytes, name: bytes, body: bytes, caller: re.Match[bytes] | None
    ) -> None:
        function, thread = _name(name), caller[1] if caller else b""
        if severity != b"I" or (len(body) < 1024 and b" status: " in body):
            self.log.others[OWN] += 1
            if call := self._latest.get((name, thread)):
                call.refusal = call.refusal or self._refusal(severity, function, thread, body)
        elif role := _role(function):
            self.log.others[role] += 1
            self._setup(function, thread, body)
        elif not caller:
            self._add(line, _skipped(function, DAMAGED))
        elif function.startswith("cudnnConvolution") and self._searches.is_trial(*caller.groups()):
            self.log.others[TRIALS] += 1
            self._latest[name, thread] = None
        elif function == backend.EXECUTE and is_warm_up(body):
            self.log.others[WARM_UPS] += 1
            self._latest[name, thread] = None
        else:
            if name in FINDS:
                self._searches.begin(*caller.groups())
            call = self._latest[name, thread] = self._call(line, function, body)
            self._working.discard(thread)
            call.process = thread.partition(b";")[0]
            self.log.handles.add((call.process, caller[2]))

    def _refusal(self, severity: bytes, function: str, thread: bytes, body: bytes) -> str:
        """cuDNN logs NOT_SUPPORTED as a warning, both when it fails and when it finds another way."""
        if severity == b"E" or _FAILURE.search(body):
            return REFUSED
        has_run = function == backend.EXECUTE or thread in self._working
        return DOUBTED if b"_NOT_SUPPORTED" in body and not has_run else ""

    def _setup(self, function: str, thread: bytes, body: bytes) -> None:
        if function == "cudnnBackendExecuteInternal":
            self._working.add(thread)
        with suppress(Unreadable):
            if function == "cudnnSetStream":
                self._searches.end(thread)
            elif function == "cudnnBackendSetAttribute" and _UNSHOWN.search(body):
                self._unshown.set(thread, parse_record(body))
            elif function == "cudnnBackendFinalize" and self._unshown:
                is_small = _SMALL_DESCRIPTOR.search(body, 0, 256)
                if is_small and self._unshown.finalize(thread, parse_record(body)):
                    self._forms = {
                        k: v for k, v in self._forms.items() if v.function != backend.EXECUTE
                    }

    def _call(self, line: int, function: str, body: bytes) -> Call:
        lines = b"".join(_LINES.findall(body))
        key = function.encode() + _STREAM.sub(b"", _ADDRESS.sub(b"0x", lines))
        if (form := self._forms.get(key)) is None:
            form = self._form(function, lines)
            form = self._distinct.setdefault(hashlib.sha256(repr(form).encode()).digest(), form)
            if len(self._distinct) > MAX_FORMS and not self._wanted:
                raise InputError(f"it has more than {MAX_FORMS:,} different calls; {_SHORTEN}")
            if self._room < 0:
                self._forms, self._room = {}, _MAX_TEXTS
            self._forms[key] = form
            self._room -= len(key)
        found = _ADDRESS.findall(lines)
        addresses = tuple(int(found[buffer.slot], 16) for buffer in form.buffers)
        if any(buffer.stem == RESERVE for buffer in form.buffers):
            addresses = self._as_forward(form, addresses)
        call = self._add(line, form)
        call.addresses = self._addresses.setdefault(addresses, addresses)
        call.refusal = REFUSED if form.is_invalid else ""
        return call

    def _as_forward(self, form: Form, addresses: tuple[int, ...]) -> tuple[int, ...]:
        """A backward pass needs its forward pass's inputs, and a program may give it copies of them."""
        by_stem = dict(zip((buffer.stem for buffer in form.buffers), addresses, strict=True))
        if "Backward" not in form.function:
            inputs = {stem: at for stem, at in by_stem.items() if stem in _FORWARD_INPUTS}
            self._forward_inputs[by_stem[RESERVE]] = inputs
            return addresses
        inputs = self._forward_inputs.get(by_stem[RESERVE], {})
        return tuple(inputs.get(stem, at) for stem, at in by_stem.items())

    def _form(self, function: str, lines: bytes) -> Form:
        function, slots = legacy.RENAMED.get(function, function), count()
        if function not in PARAMETERS:
            return _skipped(function, "skipped a call of a function that cuDNN 9 does not have")
        try:
            if re.search(rb"addr=(?!NULL_PTR;)", _ADDRESS.sub(b"", lines).replace(b"addr=;", b"")):
                raise Unreadable(DAMAGED)
            record = parse_record(_ADDRESS.sub(lambda _: b"%d" % next(slots), lines))
            if function == backend.EXECUTE:
                form = backend.form_of(record, self._unshown)
            else:
                form = legacy.form_of(function, record)
        except Unreadable as reason:
            return _skipped(function, str(reason))
        if any(not 0 <= buffer.slot < lines.count(b"addr=0x") for buffer in form.buffers):
            return _skipped(function, DAMAGED)
        handle = record.get("handle")
        return replace(form, is_invalid=bool(handle and handle.text == "NULL_PTR"))


def _check_is_log(source: Source) -> None:
    window = b""
    for _ in range(readers.MAX_PREAMBLE // MiB):
        more = source.look(MiB)
        if recognises(window := window[-4096:] + more):
            if b"\ri! " in window and b"\n" not in window:
                raise InputError("its lines end in CR alone; save it with LF or CRLF")
            return
        if not more:
            break
    source.check_whole()
    if not window.strip():
        raise InputError(f"it is empty; {RECORD_IT}")
    raise InputError(f"it is not a cuDNN log, plain or compressed; {RECORD_IT}")


def read(path: str, warn: Warn, wanted: int | None = None) -> Log:
    """The log in a file, or "-" for standard input. With `wanted`, only to a little past that call."""
    if path == "-" and sys.stdin is None:
        raise InputError("standard input is closed")
    reader = _Reader(wanted)
    enough = min(wanted + _LOOKAHEAD, MAX_CALLS) if wanted else MAX_CALLS + 1
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            source = Source(file)
            _check_is_log(source)
            for line, text in spans(source.stream("a cuDNN log", MAX_BYTES, warn)):
                reader.span(line, text)
                if len(reader.log.calls) >= enough:
                    break
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}") from None
    if not reader.log.calls:
        raise InputError(f"the log has no call that runs anything; {RECORD_IT}")
    return reader.log

"""A whole record, read as the problems that it ran and the program's choice for them."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from cydnn._backend.engines import Engine
from cydnn._calls.generated import types as t
from cydnn._calls.generated.parameters import PARAMETERS
from cydnn._calls.options import MATH_TYPE
from cydnn.cli.kinds import KINDS
from cydnn.cli.readers.log import attention, calls, fusions, graphs, norms
from cydnn.cli.readers.log.calls import Call
from cydnn.cli.readers.log.entries import DAMAGED, Entry, Unreadable, parse, split_line
from cydnn.cli.readers.log.patterns import Flow
from cydnn.cli.workload import Chosen, LoggedCall
from cydnn.tuning.choices import Algorithm, Choice, Rewritten

NO_TF32 = "a float32 plan used no tensor cores, so TF32 is kept off; --math-type default allows it"
UNSET_KNOB = -1

_READ = (*calls.EXECUTIONS, *norms.LEGACY)
# These take arrays and do none of the program's work. An RNN's gradients count with its forward call.
_NO_WORK = re.compile("cudnn(Get|Find|RNNBackward)|Descriptor")
_OTHER_WORK = [
    "cudnnBackendPopulateCudaGraph",
    "cudnnCTCLossInternal",
    *(name for name, each in PARAMETERS.items() if any(p.role == "buffer" for p in each)),
]
# The warning for each function that does work of which no kind of problem is made.
LEFT_OUT = {
    name: f"skipped a call of {name.removesuffix('Internal')}, which cannot be benchmarked"
    for name in _OTHER_WORK
    if name.startswith("cudnn") and name not in _READ and not _NO_WORK.search(name)
}
FUNCTIONS = (*_READ, *LEFT_OUT)

_LINE = re.compile(calls.LINE.removeprefix("i!"))


def read(function: str, version: int, lines: tuple[str, ...]) -> list[Call | str]:
    """The problems of a record, from its lines; and a warning for whatever gives none."""
    try:
        record = parse(lines)
        if function == calls.BACKEND:
            return _plan(record, version, lines)
        if function in norms.LEGACY:
            call, algorithm = norms.legacy(function, record)
            return [_with_choice(call, Chosen(algorithm, call=LoggedCall(function, lines)))]
        return [_legacy(function, record, call) for call in _convolutions_or_rnn(function, lines)]
    except Unreadable as error:
        return [str(error)]


def _convolutions_or_rnn(function: str, lines: tuple[str, ...]) -> list[Call | str]:
    return calls.read_record(function, [found[1] for found in map(_LINE.match, lines) if found])


def _with_choice(call: Call, chosen: Chosen) -> Call:
    if call.notes:
        chosen = replace(chosen, caveat=f"the problem only approximates the call: {call.notes[0]}")
    return replace(call, chosen=chosen)


def _legacy(function: str, record: Entry, call: Call | str) -> Call | str:
    if isinstance(call, str):
        return call
    if function == calls.FUSED:
        with suppress(Unreadable):  # it then stays the convolution alone, with a note
            call = fusions.legacy_convolution(call, record)
    entry = (record.get("rnnDesc") or record).get("algo")
    name = (entry.text or "").partition(" ")[0] if entry else ""
    if "_ALGO_" not in name or not isinstance(algo := getattr(t, name, None), t.CEnum):
        return call
    return _with_choice(call, Chosen(Algorithm(algo, MATH_TYPE.member(str(call.fields["math_type"])))))


def _plan(record: Entry, version: int, lines: tuple[str, ...]) -> list[Call | str]:
    execution = graphs.execution_of(record)
    if not execution.operations:
        raise Unreadable("skipped a plan whose graph is not in the log")
    flow = Flow(execution.operations)
    results = _graph(flow, lines)
    notes = record.at("executionPlan", "engcfg", "engine").get("numericalNotes")
    engine = _engine(execution)
    device = next((entry for entry in record.walk() if entry.name == "deviceName"), None)
    gpu = (device.text or "").strip('"')[:100] if device else ""
    for index, call in enumerate(results):
        if isinstance(call, Call):
            call = _with_math_type(call, notes)
            if engine is not None:
                choice, logged = _way_to_run(call, flow, engine, lines)
                if logged and notes and notes.get("CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC"):
                    logged = logged._replace(notes=("nondeterministic",))
                call = _with_choice(call, Chosen(choice, cudnn=version, gpu=gpu, call=logged))
            results[index] = call
    return results


def _graph(flow: Flow, lines: tuple[str, ...]) -> list[Call | str]:
    """The one problem that is all of the graph, or else one for each of its main operations."""
    if whole := attention.read(flow):
        return [whole]
    results = _convolutions_or_rnn(calls.BACKEND, lines)
    if len(results) == 1 and isinstance(results[0], Call) and len(flow.operations) > 1:
        results = [fusions.convolution(results[0], flow)]
    results += [_or_warning(partial(fusions.product, flow, op)) for op in flow.of_kind("MATMUL")]
    for operation in flow.of_kind("NORM_FORWARD", "NORM_BACKWARD"):
        results.append(_or_warning(partial(norms.backend, flow, operation)))
    if results or not flow.operations:
        return results or [DAMAGED]
    kinds = [operation.kind for operation in flow.operations]
    known = [kind for kind in kinds if hasattr(t, f"CUDNN_BACKEND_OPERATION_{kind}_DESCRIPTOR")]
    name = known[0].lower() if known else "pointwise"
    return [f"skipped a graph of {name} operations, which cannot be benchmarked"]


def _or_warning(read_one: Callable[[], Call]) -> Call | str:
    try:
        return read_one()
    except Unreadable as error:
        return str(error)


def _engine(execution: graphs.Execution) -> Engine | None:
    """The plan's engine, unless a knob's name is broken or newer than cydnn."""
    known = t.cudnnBackendKnobType_t.__members__
    if execution.knobs.keys() - known.keys():
        return None
    knobs = [
        (int(known[name]), value) for name, value in execution.knobs.items() if value != UNSET_KNOB
    ]
    if any(abs(number) >= 1 << 63 for number in (execution.engine, *dict(knobs).values())):
        return None
    return Engine(execution.engine, tuple(sorted(knobs)))


def _with_math_type(call: Call, notes: Entry | None) -> Call:
    """A plan has no math type. A program keeps TF32 off by its choice of engine, so that tells it."""
    if call.fields["dtype"] != "float32" or "math_type" not in KINDS[call.kind].fields or not notes:
        return call
    if notes.get("CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS"):
        return replace(call, fields=call.fields | {"math_type": "allow_conversion"})
    if notes.get("CUDNN_NUMERICAL_NOTE_TENSOR_CORE"):
        return call
    return replace(call, fields=call.fields | {"math_type": "fma"}, remarks=(NO_TF32,))


def _way_to_run(
    call: Call, flow: Flow, engine: Engine, lines: tuple[str, ...]
) -> tuple[Choice, LoggedCall | None]:
    """An engine's number holds for one form of graph. Where ours may differ, the call comes too."""
    if call.kind == "convolution":
        return engine, None
    if call.kind != "attention":
        return engine, LoggedCall(calls.BACKEND, lines)
    if flow.of_kind(*attention.SINGLE):
        return engine, LoggedCall(calls.BACKEND, _restrided(lines, call.fields["order"]))
    if call.fields["direction"] == "backward" and attention.sums_in_order(flow):
        return Rewritten("ordering sums", engine), None
    return engine, None


def _restrided(lines: tuple[str, ...], order: object) -> tuple[str, ...]:
    """The record of attention's single operation, on the strides that the problem has."""
    changed, tensor = [], ""
    shape: tuple[int, ...] = ()
    for line in lines:
        entry = Entry(*split_line(line), [])
        if entry.text is None:
            tensor, shape = entry.name, ()
        elif tensor in attention.SEQUENCES and entry.name == "dimA":
            shape = entry.ints
        elif entry.name == "strideA" and len(shape) == 4 and entry.ints[-1:] == (1,):
            line = line.replace(
                entry.text, f"[{','.join(map(str, attention.strides_in(order, shape)))}]"
            )
        changed.append(line)
    return tuple(changed)

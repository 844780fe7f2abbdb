"""A record of any function in the tables, as a call. The table says what each argument is."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from cydnn._calls.families.common import REFERENCE_WORKSPACE
from cydnn._calls.generated import types as t
from cydnn._calls.generated.parameters import PARAMETERS, Parameter
from cydnn.cli.readers.log.entries import DAMAGED, Entry, Unreadable
from cydnn.cli.replay import descriptors, terms
from cydnn.cli.replay.terms import (
    HANDLE,
    Buffer,
    Definition,
    Extent,
    Form,
    Invocation,
    Item,
    Term,
    Workspace,
)
from cydnn.runtime.dtypes import as_dtype

MISMATCH = "skipped a call whose record lacks arguments, or has others than cuDNN 9's"
_MAX_STEPS = 1 << 20

Arguments = dict[str, Entry]

# cuDNN logs these under another name, and both forms of the loss under one.
RENAMED = {"cudnnCTCLossInternal": "cudnnCTCLoss"}
_EXTRA_ENTRIES = {"handle", "maxLabelLength", "maxInputLength"}

# The arguments that cuDNN leaves out of its log: another's name, or the text of a value.
_UNLOGGED = {
    "cudnnLRNCrossChannelBackward": {"yDesc": "dyDesc", "y": "dy"},
    "cudnnMultiHeadAttnBackwardWeights": {"addGrad": "0"},
    "cudnnGetBatchNormalizationBackwardExWorkspaceSize": {"activationDesc": "NULL_PTR"},
}


def _steps(given: Arguments, name: str) -> int:
    return min(given[name].at("time").integer, _MAX_STEPS)


def _label_lengths(given: Arguments) -> tuple[int, ...]:
    """Those of the log, where it has them. A label of one symbol fits any input."""
    logged = given.get("hostLabelLengths")
    return logged.ints if logged else (1,) * _batch(given)


def _batch(given: Arguments) -> int:
    return min(_axis(given["probsDesc"], 1), _MAX_STEPS)


def _axis(descriptor: Entry, index: int, field: str = "dimA") -> int:
    shape = descriptor.at(field).ints
    if index >= len(shape):
        raise Unreadable(DAMAGED)
    return shape[index]


def _labels(given: Arguments) -> Term:
    count = terms.bounded(Extent("int32", sum(_label_lengths(given)))).size
    return Invocation("labels", [count, _axis(given["probsDesc"], 2)])


def _ints(stem: str, values: Term) -> Definition:
    return Definition(stem, Invocation("ints", [values]))


def _lengths(descriptor: str) -> Callable[[Arguments], Term]:
    return lambda given: _ints("lengths", [*given[descriptor].at("seqLengthArray").ints])


# Arguments that must agree with the descriptors, and so cannot be random.
_DERIVED: dict[str, Callable[[Arguments], Term]] = {
    "devSeqLengths": _lengths("xDesc"),
    "devSeqLengthsQO": _lengths("qDesc"),
    "devSeqLengthsKV": _lengths("kDesc"),
    "devSeqLengthsDQDO": _lengths("dqDesc"),
    "devSeqLengthsDKDV": _lengths("dkDesc"),
}
# Arguments of which the log has only the address, and what stands in for them.
_INVENTED: dict[str, Callable[[Arguments], Term]] = {
    "valuePtr": lambda given: 0.0,
    "loWinIdx": lambda given: [0] * _steps(given, "qDesc" if "qDesc" in given else "dqDesc"),
    "hiWinIdx": lambda given: (
        [_steps(given, "kDesc" if "kDesc" in given else "dkDesc")]
        * _steps(given, "qDesc" if "qDesc" in given else "dqDesc")
    ),
    "hostLabels": _labels,
    "labels": lambda given: _ints("labels", _labels(given)),
    "labelLengths": lambda given: _ints("label_lengths", [*_label_lengths(given)]),
    "inputLengths": lambda given: _ints(
        "input_lengths", [_axis(given["probsDesc"], 0)] * _batch(given)
    ),
}


def _packed(descriptor: Entry, *shape: int) -> Extent:
    return terms.extent_of(descriptor.at("dataType").integer, shape)


def _grid(given: Arguments) -> Extent:
    return _packed(given["stDesc"], *given["stDesc"].at("gridDimA").ints)


def _theta(given: Arguments) -> Extent:
    return _packed(given["stDesc"], *given["stDesc"].at("thetaDimA").ints[:3])


def _costs(given: Arguments) -> Extent:
    return _packed(given["probsDesc"], _batch(given))


def _columns(given: Arguments) -> Extent:
    x, w, conv = given["xDesc"], given["wDesc"], given["convDesc"]
    shape = [_axis(x, 0), *w.at("dimA").ints[1:]]
    for axis in range(2):
        pad, stride, dilation = (_axis(conv, axis, name) for name in ("padA", "strideA", "dilationA"))
        reach = dilation * (_axis(w, axis + 2) - 1) + 1
        shape.append((_axis(x, axis + 2) + 2 * pad - reach) // max(stride, 1) + 1)
    return _packed(x, *shape)


def _weights(descriptor: str, size: str) -> Callable[[Arguments], Extent]:
    def extent(given: Arguments) -> Extent:
        dtype, _ = terms.element_of(given[descriptor].at("dataType").integer)
        return Extent(dtype, -(-given[size].integer // as_dtype(dtype).itemsize))

    return extent


# The extents that the tables give by an expression, by its first word; and those of weights, which
# the tables give in bytes, though only numbers of their type will do.
_EXTENTS: dict[str, Callable[[Arguments], Extent]] = {
    "grid_layout": _grid,
    "theta_layout": _theta,
    "checked_costs": _costs,
    "per_sequence": _costs,
    "columns": _columns,
    "bias_layout": lambda given: Extent("float32", _axis(given["filterDesc"], 0)),
    "attnDesc.weights": _weights("attnDesc", "weightSizeInBytes"),
    "weightSpaceSize": _weights("rnnDesc", "weightSpaceSize"),
}
_POSITIVE = re.compile("Var|^probs$")


def is_call(function: str) -> bool:
    """Whether a function does work or asks about it, and does not just serve a descriptor or handle."""
    parameters = PARAMETERS[function]
    return (
        any(p.role in ("handle", "buffer") for p in parameters)
        and not any(p.mode in ("Set", "Get", "Destroy") for p in parameters)
        and not re.search("Stream$|StatesSize$|AttnBuffers$|RuntimeError$", function)
    )


def _arguments(function: str, record: Entry) -> Arguments:
    """The record's entries, by the table's names. The two often differ, but their order does not."""
    parameters, unlogged = PARAMETERS[function], _UNLOGGED.get(function, {})
    ignored = _EXTRA_ENTRIES | {p.name for p in parameters if not p.is_input}
    entries = [entry for entry in record.entries if entry.name not in ignored]
    names = [p.name for p in parameters if p.is_input and p.role != "handle"]
    if function == "cudnnCTCLoss_v8":  # it is logged in the older form's order
        names = [re.sub("^hostL", "l", re.sub("^hostI", "i", name)) for name in _CTC_ORDER]
    if len(entries) < len(names):
        names = [name for name in names if name not in unlogged]
    if len(entries) != len(names):
        raise Unreadable(MISMATCH)
    given = dict(zip(names, entries, strict=True))
    for name, other in unlogged.items():
        given.setdefault(name, given.get(other) or Entry(0, name, "", other, []))
    return given


_CTC_ORDER = [p.name for p in PARAMETERS["cudnnCTCLoss"][1:]]


def _buffer(parameter: Parameter, given: Arguments) -> Buffer | Workspace:
    name, slot, bound = parameter.name, given[parameter.name].integer, parameter.bound
    stem = terms.stem_of(name)
    if rule := _EXTENTS.get(bound.partition("(")[0]):
        extent = terms.bounded(rule(given))
    elif bound not in given:
        raise Unreadable("skipped a call with a buffer whose size the log does not tell")
    elif given[bound].entries:
        extent = descriptors.extent_of(given[bound])
    elif given[bound].value is None:  # cuDNN ignores the memory of a descriptor that is NULL
        extent = Extent("uint8", 0)
    else:
        extent = terms.bounded(Extent("uint8", given[bound].integer))
        if name.lower() == "workspace":
            return Workspace(extent.size)
        return Buffer(stem, slot, extent, "zeros", holds_state=True)
    return Buffer(stem, slot, extent, "positive" if _POSITIVE.search(name) else "random")


def _term(parameter: Parameter, given: Arguments, record: Entry, notes: list[str]) -> Term:
    if parameter.role == "handle":
        return HANDLE
    if parameter.role == "stream":
        return None
    name, entry = parameter.name, given[parameter.name]
    is_pointer = entry.type in ("dev", "host")
    if parameter.role == "descriptor":
        return descriptors.definition(parameter, entry, record)
    if parameter.role not in ("number", "enum") and entry.value is None:
        return None
    if name in _DERIVED:
        return _DERIVED[name](given)
    if name in _INVENTED and is_pointer:
        notes.append(f"the log does not show {name}, so its value is made up")
        return _INVENTED[name](given)
    if is_pointer != (parameter.role == "buffer"):
        raise Unreadable("skipped a call with an argument whose value is not in the log")
    if is_pointer:
        return _buffer(parameter, given)
    if parameter.role == "array":
        return [*entry.ints]
    return terms.number(parameter.c_type or "double", entry.value)


def _ask_for_spaces(arguments: dict[str, Term], given: Arguments) -> None:
    """An RNN's scratch memory differs between GPUs and versions, so the log's sizes may not do."""
    names = "workSpace", "reserveSpace"
    logged: list[Term] = [given[f"{name}Size"].integer for name in names]
    mode = arguments.get("fwdMode", t.CUDNN_FWD_MODE_TRAINING)
    asked = Invocation("rnn_spaces", [HANDLE, arguments["rnnDesc"], mode, arguments["xDesc"], logged])
    for index, name in enumerate(names):
        size, space = Item(Definition("spaces", asked), index), arguments[name]
        if space is not None:
            arguments[f"{name}Size"] = size
            arguments[name] = (
                replace(space, asked=size) if isinstance(space, Buffer) else Workspace(size)
            )


def form_of(function: str, record: Entry) -> Form:
    """The call that a record shows."""
    if function == "cudnnCTCLoss" and record.at("labels").type == "dev":
        function += "_v8"
    given = _arguments(function, record)
    notes = [
        f"the log does not show {name}, so its value is made up"
        for name in _UNLOGGED.get(function, ())
        if not record.get(name)
    ]
    inputs = [parameter for parameter in PARAMETERS[function] if parameter.is_input]
    by_name = {parameter.name: _term(parameter, given, record, notes) for parameter in inputs}
    if "rnnDesc" in given and "reserveSpace" in given:
        _ask_for_spaces(by_name, given)
    size = by_name.get("workSpaceSizeInBytes")
    if function.startswith("cudnnConvolution") and isinstance(size, int) and size < REFERENCE_WORKSPACE:
        by_name["workSpace"] = Workspace(REFERENCE_WORKSPACE)
        by_name["workSpaceSizeInBytes"] = Invocation("workspace_bytes", [HANDLE, size])
    arguments = list(by_name.values())
    words = [
        f"{terms.stem_of(name)} {shape}"
        for name, entry in given.items()
        if (shape := descriptors.summary_of(entry))
    ]
    types = [entry.integer for entry in record.walk() if entry.name == "dataType"]
    words += [terms.element_of(data_type)[0] for data_type in types[:1]]
    buffers = tuple(term for term in arguments if isinstance(term, Buffer))
    return Form(function, Invocation(function, arguments), ", ".join(words), tuple(notes), buffers)

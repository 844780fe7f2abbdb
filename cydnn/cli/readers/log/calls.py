"""The lines of one record, read as the problems that it ran."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cydnn._calls.families.convolution import MODE
from cydnn._calls.families.rnn import BIAS, CELL
from cydnn._calls.generated import types as t
from cydnn._calls.options import DATA_TYPE, FORMAT, MATH_TYPE, Option
from cydnn.cli.kinds import KINDS
from cydnn.cli.readers.log.entries import DAMAGED, INDENT, Entry, Unreadable, parse
from cydnn.cli.values import Fields, padded
from cydnn.cli.workload import Chosen
from cydnn.runtime.errors import Error
from cydnn.runtime.layouts import Ints, Layout, packed_strides

BACKEND, RNN = "cudnnBackendExecute", "cudnnRNNForward"
FUSED = "cudnnConvolutionBiasActivationForward"
# The convolutions, with their descriptors in the order of the log.
LEGACY = {
    "cudnnConvolutionForward": ("xDesc", "wDesc", "convDesc", "yDesc"),
    "cudnnConvolutionBackwardData": ("wDesc", "dyDesc", "convDesc", "dxDesc"),
    "cudnnConvolutionBackwardFilter": ("xDesc", "dyDesc", "convDesc", "dwDesc"),
    FUSED: ("xDesc", "wDesc", "convDesc", "yDesc"),
}
# cuDNN 9 has only the first.
RNNS = tuple(RNN + end for end in ("", "Inference", "Training", "InferenceEx", "TrainingEx"))
EXECUTIONS = (*LEGACY, BACKEND, *RNNS)
OPERATION = "CUDNN_BACKEND_OPERATION_"

MISFIT = "skipped a call whose tensors do not fit each other"
ALONE = "a convolution is fused with other operations, and is benchmarked alone"
OTHER_FORMAT = "x and y differ in format, and x's is used"
OTHER_TYPE = "the tensors differ in type, and x's is used"

# The fields that are read of each kind of descriptor, in the order of the log.
FIELDS = {
    "tensor": "dataType dimA strideA",
    "filter": "dataType dimA format",
    "convolution": "mode dataType mathType padA strideA dilationA groupCount",
    "backend tensor": "type dimA strideA isVirtual",
    "backend convolution": "computeType mode upperPadA lowerPadA strideA dilationA",
    "rnn": "cellMode biasMode inputSize hiddenSize projSize numLayers inputMode bidirectional dataType "
    "mathPrec mathMode clipMode",
    "sequences": "dataType dimA seqLengthArray",
}
_NAMES = "|".join(sorted({"fwdMode", "seqLength", *" ".join(FIELDS.values()).split()}))
# A line that matters, without its "i!". One that other output has broken does not match.
LINE = rf"i!( {{5,}}+(?:(?:{_NAMES}): type=\w++; val=[^;!\n]*+;|\w+Desc:|\w++: type={OPERATION}\w+))"


@dataclass(frozen=True, eq=False)
class Call:
    """A problem that was run, and the ways in which it only approximates the call.

    `remarks` are the warnings that leave the program's choice comparable with the others.
    """

    kind: str
    fields: Fields
    notes: tuple[str, ...]
    regular: bool = True  # its tensors are packed, and have one type and format
    remarks: tuple[str, ...] = ()
    chosen: Chosen | None = None

    @cached_property
    def subject(self) -> str:
        """What is computed, whatever the choice. The math type counts as a part of the choice."""
        return repr((self.kind, [item for item in self.fields.items() if item[0] != "math_type"]))


class Section(dict[str, "str | Section"]):
    """A descriptor: the text of each field, and the sections in it."""

    def line(self, name: str) -> str:
        if not isinstance(line := self.get(name), str):
            raise Unreadable(DAMAGED)
        return line

    def section(self, name: str) -> Section:
        if not isinstance(section := self.get(name), Section):
            raise Unreadable(DAMAGED)
        return section

    def text(self, name: str) -> str:
        if not (line := self.line(name)):
            raise Unreadable(DAMAGED)
        return line.partition(" ")[0]

    def ints(self, name: str) -> Ints:
        if not re.fullmatch(r"\[-?\d{1,18}(,-?\d{1,18})*\]|-?\d{1,18}", self.line(name), re.ASCII):
            raise Unreadable(DAMAGED)
        return tuple(map(int, self.line(name).strip("[]").split(",")))

    def word(self, name: str, option: Option) -> str:
        constant = self.text(name)
        for word, member in option.members.items():
            if getattr(t, constant, None) is member:
                return word
        raise Unreadable(f"skipped a call with a {option.name} that cannot be benchmarked")

    def either(self, name: str) -> Section:
        """A tensor or its gradient."""
        return self.section(f"d{name}" if f"d{name}" in self else name)


def _fill(section: Section, parent: Entry, operations: list[Section]) -> Section:
    """Put the entries in the section, and a graph's operations apart. A name that repeats is spoilt."""
    for entry in parent.entries:
        if entry.type.startswith(OPERATION):
            operations.append(Section(operation=entry.type))
            _fill(operations[-1], entry, operations)
        elif entry.name.endswith("Desc"):
            inner = _fill(Section(), entry, operations)
            section[entry.name] = Section() if entry.name in section else inner
        elif entry.depth <= parent.depth + INDENT:
            text = entry.text or ""
            section[entry.name] = text if section.get(entry.name, text) == text else ""
    return section


def formats_of(shape: Ints, strides: Ints) -> list[str]:
    """The packed formats that have these strides. The stride of an axis of size 1 says nothing."""
    if len(shape) != len(strides) or len(shape) < 3:
        return []
    layout = Layout(np.dtype("uint8"), shape, strides)
    return [format for format in ("NCHW", "NHWC") if layout.is_packed(format)]


class _Operand(NamedTuple):
    dtype: str
    shape: Ints
    formats: list[str]  # all that describe its memory, the likeliest first
    packed: bool
    virtual: bool

    @classmethod
    def of(cls, section: Section) -> _Operand:
        dtype = section.word("type" if "type" in section else "dataType", DATA_TYPE)
        shape, virtual = section.ints("dimA"), section.get("isVirtual") == "true"
        if not 3 <= len(shape) <= 5 or min(shape) < 1:
            raise Unreadable(MISFIT)
        if "x" in dtype:
            channels = shape[1] * int(dtype.partition("x")[2])  # the log counts vectors
            return cls(dtype, (shape[0], channels, *shape[2:]), ["NCHW_VECT_C"], True, virtual)
        if "format" in section:
            format = section.word("format", FORMAT)
            same = formats_of(shape, packed_strides(shape, format))
            return cls(dtype, shape, [format, *same], True, virtual)
        strides = section.ints("strideA")
        if len(strides) != len(shape):
            raise Unreadable(MISFIT)
        formats, likely = formats_of(shape, strides), "NHWC" if strides[1] < strides[-1] else "NCHW"
        return cls(dtype, shape, sorted(formats, key=likely.__ne__) or [likely], bool(formats), virtual)


def _formats(x: _Operand, w: _Operand, y: _Operand) -> tuple[str, str]:
    """The formats of the tensors and of the filter. Where x could have either, y and then w decide."""
    formats = x.formats
    for other in y, w:
        formats = [format for format in formats if format in other.formats] or formats
    return formats[0], formats[0] if formats[0] in w.formats else w.formats[0]


def _convolution(call: Section, fused: bool) -> Call:
    x, w, y = (_Operand.of(call.either(f"{role}Desc")) for role in "xwy")
    conv = call.section("convDesc")
    legacy = "padA" in conv
    before, after = map(conv.ints, ("padA", "padA") if legacy else ("lowerPadA", "upperPadA"))
    stride, dilation = conv.ints("strideA"), conv.ints("dilationA")
    axes = x.shape[2:], w.shape[2:], before, after, stride, dilation
    groups, left = divmod(x.shape[1], w.shape[1])
    if len(set(map(len, axes))) > 1 or min(stride) < 1 or left:
        raise Unreadable(MISFIT)
    output = [(n + p + q - d * (k - 1) - 1) // s + 1 for n, k, p, q, s, d in zip(*axes, strict=True)]
    if y.shape != (x.shape[0], w.shape[0], *output) or (
        legacy and conv.ints("groupCount") != (groups,)
    ):
        raise Unreadable(MISFIT)

    stored = [operand for operand in (x, w, y) if not operand.virtual] or [w]
    dtype, (format, filter_format) = stored[0].dtype, _formats(x, w, y)
    fields: Fields = {
        **padded(x.shape, before, after, lambda warning: None),  # `notes` has its own
        "filter": w.shape,
        "stride": stride,
        "dilation": dilation,
        "groups": groups,
        "dtype": dtype,
        "format": format,
        "direction": _direction(call),
        "mode": conv.word("mode", MODE),
        "compute_type": conv.word("dataType" if legacy else "computeType", DATA_TYPE),
    }
    if legacy:
        fields["math_type"] = conv.word("mathType", MATH_TYPE)
    if filter_format != format:
        fields["filter_format"] = filter_format
    irregular = {
        "a tensor's strides are neither packed NCHW nor NHWC, and the nearest of the two is used": (
            not all(operand.packed for operand in stored)
        ),
        OTHER_FORMAT: format not in y.formats and not y.virtual,
        OTHER_TYPE: any(other.dtype != dtype for other in stored),
    }
    notes = {
        **irregular,
        "the padding is asymmetric, and its excess is added to the input's size": before != after,
        ALONE: fused,
    }
    return checked("convolution", fields, notes, not any(irregular.values()))


def _direction(call: Section) -> str:
    return "backward_data" if "dxDesc" in call else "backward_filter" if "dwDesc" in call else "forward"


def _rnn(function: str, call: Section) -> Call:
    rnn, x = call.section("rnnDesc"), call.section("xDesc")
    shape, hidden, projection = x.ints("dimA"), rnn.ints("hiddenSize")[0], rnn.ints("projSize")[0]
    lengths = call.ints("seqLength") if "seqLength" in call else x.ints("seqLengthArray")
    if "seqLength" in call:  # x is the first step's tensor
        shape = (*lengths, *shape[:2])
    if len(shape) != 3 or ("inputSize" in rnn and rnn.ints("inputSize") != shape[2:]):
        raise Unreadable(MISFIT)
    steps, batch, size = shape
    training = call.text("fwdMode").endswith("TRAINING") if function == RNN else "Training" in function
    fields: Fields = {
        "cell": rnn.word("cellMode", CELL),
        "input_size": size,
        "hidden_size": hidden,
        "batch": batch,
        "steps": steps,
        "layers": rnn.ints("numLayers")[0],
        "bidirectional": rnn.text("bidirectional") == "CUDNN_BIDIRECTIONAL",
        "bias": rnn.word("biasMode", BIAS),
        "dtype": x.word("dataType", DATA_TYPE),
        "math_type": rnn.word("mathMode", MATH_TYPE),
        "direction": "training" if training else "forward",
    }
    if 0 < projection != hidden:
        fields["projection_size"] = projection
    notes = {
        "an RNN's sequences differ in length, and all get the full number of steps": (
            set(lengths) != {steps}
        ),
        "an RNN skips its input matrix, and is benchmarked with one": "SKIP" in rnn.line("inputMode"),
        "an RNN clips its cells, and is benchmarked without": "MINMAX" in rnn.get("clipMode", ""),
        "an RNN sums in float16, and is benchmarked with float32 sums": "HALF" in rnn.line("mathPrec"),
    }
    return checked("rnn", fields, notes)


def checked(kind: str, fields: Fields, notes: dict[str, bool], regular: bool = True) -> Call:
    """A program's log also holds the calls that cuDNN refused, and those must not end the reading."""
    try:
        KINDS[kind].make(**fields)
    except Error:
        raise Unreadable("skipped a call that is not a valid problem") from None
    return Call(kind, fields, tuple(note for note, holds in notes.items() if holds), regular)


def _calls(function: str, lines: Sequence[str]) -> Iterator[Call]:
    operations: list[Section] = []
    arguments = _fill(Section(), parse(lines), operations)
    if function in RNNS:
        yield _rnn(function, arguments)
    elif function in LEGACY:
        if not all(name in arguments for name in LEGACY[function]):
            raise Unreadable(DAMAGED)
        yield _convolution(arguments, function == FUSED)
    else:
        if "convDesc" in arguments and not operations:
            raise Unreadable(DAMAGED)
        for operation in operations:
            if "_CONVOLUTION_" in operation.line("operation") or "convDesc" in operation:
                yield _convolution(operation, len(operations) > 1)


def read_record(function: str, lines: Sequence[str]) -> list[Call | str]:
    """The problems of one of `EXECUTIONS`, from its matches of `LINE`; or the reason for none."""
    try:
        return list(_calls(function, lines))
    except Unreadable as error:
        return [str(error)]

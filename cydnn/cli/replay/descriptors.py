"""The legacy API's descriptors, made again from the contents that a call's record shows.

The records of their setters cannot serve, since most do not say which descriptor they set.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from cydnn._calls.generated import types as t
from cydnn._calls.generated.parameters import PARAMETERS, Parameter
from cydnn.cli.readers.log.entries import DAMAGED, Entry, Plain, Unreadable
from cydnn.cli.replay import terms
from cydnn.cli.replay.terms import HANDLE, ITSELF, UNSET, Definition, Extent, Invocation, Term

Values = dict[str, Plain]

# The log's names for the setters' parameters, where they differ.
_LOGGED_AS = {
    "filterDimA": "dimA",
    "filterStrideA": "strideA",
    "computeType": "dataType",
    "computePrec": "mathPrec",
    "dirMode": "bidirectional",
    "mathType": "mathMode",
    "opTensorOp": "op",
    "opTensorCompType": "compType",
    "opTensorNanOpt": "nanOpt",
    "reduceTensorOp": "op",
    "reduceTensorCompType": "compType",
    "reduceTensorNanOpt": "nanOpt",
    "reduceTensorIndices": "indices",
    "reduceTensorIndicesType": "indicesType",
}
# The further setters, each called if its field is there, and is not as in a new descriptor.
_UPDATES = {
    "cudnnSetConvolutionMathType": ("mathType", 0),
    "cudnnSetConvolutionGroupCount": ("groupCount", 1),
    "cudnnSetConvolutionReorderType": ("reorderType", 0),
    "cudnnSetActivationDescriptorSwishBeta": ("swish_beta", None),
    "cudnnRNNSetClip_v8": ("clipMode", 0),
}


def _in_channels(entry: Entry, call: Entry) -> Values:
    """The log counts vectors of channels, and the setters count channels."""
    shape, (_, lanes) = entry.at("dimA").ints, terms.element_of(entry.at("dataType").integer)
    if lanes == 1 or len(shape) < 2:
        return {}
    return {"dimA": (shape[0], shape[1] * lanes, *shape[2:]), "format": t.CUDNN_TENSOR_NCHW_VECT_C}


def _sequence_sizes(entry: Entry, call: Entry) -> Values:
    return dict(zip(("maxSeqLength", "batchSize", "vectorSize"), entry.at("dimA").ints, strict=False))


def _beam_sizes(entry: Entry, call: Entry) -> Values:
    return {"nbDims": 4, "dimA": _shape_of(entry)}


def _sampled_shape(entry: Entry, call: Entry) -> Values:
    """Only the sampler's own tensors tell the channels, and the grid's functions need none."""
    grid, output = entry.at("gridDimA").ints, call.get("yDesc") or call.get("dyDesc")
    shape = output.at("dimA").ints if output else (*grid[:1], 1, *grid[1:-1])
    return {"nbDims": len(shape), "dimA": shape}


def _transform_rank(entry: Entry, call: Entry) -> Values:
    """The log shows the arrays at their full length."""
    rank = next((field.integer for field in call.walk() if field.name == "nbDims"), 4)
    lengths = {"padBeforeA": rank, "padAfterA": rank, "foldA": rank - 2}
    return {"nbDims": rank, **{name: entry.at(name).ints[:size] for name, size in lengths.items()}}


def _longest_label(entry: Entry, call: Entry) -> Values:
    return {"maxLabelLength": max(call.at("maxLabelLength").integer, 1)}


class _Kind(NamedTuple):
    setter: str
    completed: Callable[[Entry, Entry], Values] | None = None  # what the fields alone do not give


_KINDS = {
    "cudnnTensorDescriptor_t": _Kind("cudnnSetTensorNdDescriptor", _in_channels),
    "cudnnFilterDescriptor_t": _Kind("cudnnSetFilterNdDescriptor", _in_channels),
    "cudnnConvolutionDescriptor_t": _Kind("cudnnSetConvolutionNdDescriptor"),
    "cudnnActivationDescriptor_t": _Kind("cudnnSetActivationDescriptor"),
    "cudnnPoolingDescriptor_t": _Kind("cudnnSetPoolingNdDescriptor"),
    "cudnnLRNDescriptor_t": _Kind("cudnnSetLRNDescriptor"),
    "cudnnOpTensorDescriptor_t": _Kind("cudnnSetOpTensorDescriptor"),
    "cudnnReduceTensorDescriptor_t": _Kind("cudnnSetReduceTensorDescriptor"),
    "cudnnDropoutDescriptor_t": _Kind("cudnnSetDropoutDescriptor"),
    "cudnnRNNDescriptor_t": _Kind("cudnnSetRNNDescriptor_v8"),
    "cudnnRNNDataDescriptor_t": _Kind("cudnnSetRNNDataDescriptor", _sequence_sizes),
    "cudnnAttnDescriptor_t": _Kind("cudnnSetAttnDescriptor"),
    "cudnnSeqDataDescriptor_t": _Kind("cudnnSetSeqDataDescriptor", _beam_sizes),
    "cudnnCTCLossDescriptor_t": _Kind("cudnnSetCTCLossDescriptor_v8", _longest_label),
    "cudnnSpatialTransformerDescriptor_t": _Kind(
        "cudnnSetSpatialTransformerNdDescriptor", _sampled_shape
    ),
    "cudnnTensorTransformDescriptor_t": _Kind("cudnnSetTensorTransformDescriptor", _transform_rank),
}
_CREATORS = {p.c_type: name for name, all_ in PARAMETERS.items() for p in all_ if p.role == "new"}


def definition(parameter: Parameter, entry: Entry, call: Entry) -> Definition | None:
    """The descriptor that a call's entry shows, or None for NULL."""
    if entry.text is not None and entry.value is None:
        return None
    if parameter.c_type not in _KINDS:
        raise Unreadable("skipped a call with a descriptor whose contents are not in the log")
    if entry.type != parameter.c_type:
        raise Unreadable(DAMAGED)
    setter, completed = _KINDS[parameter.c_type]
    values = {field.name: field.value for field in entry.entries if field.text is not None}
    if () in values.values() or values.get("seqLengthArray", ()) is None:
        raise Unreadable(UNSET)
    values |= completed(entry, call) if completed else {}
    if setter == "cudnnSetTensorNdDescriptor" and "format" in values:
        setter += "Ex"
    updates = [
        update
        for update, (name, default) in _UPDATES.items()
        if PARAMETERS[update][0].c_type == entry.type and values.get(name, default) != default
    ]
    setters = [
        Invocation(name, [ITSELF, *(_setting(p, entry, values, call) for p in PARAMETERS[name][1:])])
        for name in (setter, *updates)
    ]
    stem = f"{terms.stem_of(parameter.name)}_desc"
    return Definition(stem, Invocation(_CREATORS[parameter.c_type]), setters)


def _setting(parameter: Parameter, entry: Entry, values: Values, call: Entry) -> Term:
    """An argument of a setter."""
    name = parameter.name
    if parameter.role == "handle":
        return HANDLE
    if parameter.role == "descriptor":
        return definition(parameter, entry.at(name), call)
    if name in ("states", "stateSizeInBytes"):
        return _generator_states(name, entry, call)
    name = name if name in values else _LOGGED_AS.get(name, name)
    if name not in values:
        raise Unreadable(DAMAGED)
    if parameter.role != "array":
        return terms.number(parameter.c_type or "double", values[name])
    if not isinstance(items := values[name], tuple):
        raise Unreadable(DAMAGED)
    return [terms.number(parameter.c_type, item) for item in items]


def _generator_states(name: str, entry: Entry, call: Entry) -> Term:
    """Their size depends on the GPU. The dropout inside another descriptor may have none."""
    if not entry.at("nstates").integer and not call.get("dropoutDesc"):
        return None if name == "states" else 0
    size = Definition("states_size", Invocation("cudnnDropoutGetStatesSize", [HANDLE]))
    return Definition("states", Invocation("cudaMalloc", [size])) if name == "states" else size


def _shape_of(entry: Entry) -> tuple[int, ...]:
    if entry.type == "cudnnSeqDataDescriptor_t":
        return tuple(entry.at(axis).integer for axis in ("time", "batch", "beam", "vect"))
    return entry.at("dimA").ints


def extent_of(entry: Entry) -> Extent:
    """The memory that a descriptor of data describes."""
    shape, strides, layout = _shape_of(entry), entry.get("strideA"), entry.get("layout")
    if layout and layout.integer == t.CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED:
        shape = sum(entry.at("seqLengthArray").ints), *shape[2:]
    return terms.extent_of(entry.at("dataType").integer, shape, strides.ints if strides else None)


def summary_of(entry: Entry) -> str:
    """The shape of a descriptor of data, or nothing for any other."""
    return terms.shape_text(_shape_of(entry)) if entry.get("dimA") or entry.get("vect") else ""

"""Convolutions and matrix products, with the bias, residual and activation that follow them."""

from __future__ import annotations

import math
from collections.abc import Mapping

from cydnn._calls.families.activation import MODE
from cydnn._calls.generated import types as t
from cydnn.cli.readers.log import calls
from cydnn.cli.readers.log.calls import Call
from cydnn.cli.readers.log.entries import DAMAGED, Entry, Unreadable
from cydnn.cli.readers.log.graphs import Tensor
from cydnn.cli.readers.log.patterns import Flow, Operation, dtype_of, has_strides
from cydnn.cli.values import Fields
from cydnn.runtime.layouts import packed_strides

_CONVOLUTIONS_ACTIVATIONS = {
    "RELU_FWD": "relu",
    "ELU_FWD": "elu",
    "SIGMOID_FWD": "sigmoid",
    "TANH_FWD": "tanh",
    "SWISH_FWD": "swish",
}
_PRODUCTS_ACTIVATIONS = {
    "RELU_FWD": "relu",
    "GELU_FWD": "gelu",
    "GELU_APPROX_TANH_FWD": "gelu_tanh",
    "SWISH_FWD": "silu",
}
_NO_CEILING = 1e38  # cuDNN's is float32's largest number


def _epilogue(
    flow: Flow, first: Operation, bias_axis: int, activations: Mapping[str, str]
) -> tuple[Fields, Tensor] | None:
    """What follows an operation, and the graph's result; or None if a kind's fields cannot say it."""
    steps, result = flow.after(first), first.output
    if steps is None or result is None:
        return None
    bias_shape = [1] * len(result.shape)
    bias_shape[bias_axis] = result.shape[bias_axis]
    fields: Fields = {}
    for step, other in steps:
        is_sum = step.kind == "ADD" and "activation" not in fields
        if is_sum and other and other.shape == tuple(bias_shape) and "bias" not in fields:
            fields["bias"] = True
        elif is_sum and other and other.shape == result.shape and "alpha2" not in fields:
            fields["alpha2"] = step.number(
                "alpha2" if other == step.tensors.get("bDesc") else "alpha1", 1
            )
        elif step.kind in activations and "activation" not in fields:
            if step.number("ReluLowerClip", 0) or step.number("ReluLowerClipSlope", 0):
                return None
            fields["activation"] = activations[step.kind]
            if (
                ceiling := step.number("ReluUpperClip", math.inf)
            ) < _NO_CEILING and step.kind == "RELU_FWD":
                fields |= {"activation": "clipped_relu", "coef": ceiling}
        elif step.kind != "IDENTITY":
            return None
        result = step.tensor("yDesc")
    return fields, result


def _fused(plain: Call, epilogue: Fields, notes: dict[str, bool]) -> Call:
    """A convolution with its epilogue, or alone if that is no valid problem. A z times 0 is none."""
    fields = {"activation": "identity", **plain.fields, **epilogue}
    del fields["direction"]
    if fields.get("alpha2"):
        fields["residual"] = True
    else:
        fields.pop("alpha2", None)
    kept = {note: note != calls.ALONE for note in plain.notes}
    try:
        return calls.checked("fused_convolution", fields, kept | {n: x for n, x in notes.items() if x})
    except Unreadable:
        return plain


def convolution(plain: Call, flow: Flow) -> Call:
    """A graph's one convolution with all that follows it, or else as it was."""
    forward = flow.of_kind("CONVOLUTION_FORWARD")
    found = _epilogue(flow, forward[0], 1, _CONVOLUTIONS_ACTIVATIONS) if forward else None
    if found is None or not found[0].pop("bias", False):
        return plain
    epilogue, y = found
    if epilogue.get("activation") == "elu":
        epilogue["coef"] = 1.0  # a plan's record does not show it, and it changes no time
    notes = {
        calls.OTHER_TYPE: dtype_of(y) != plain.fields["dtype"],
        calls.OTHER_FORMAT: plain.fields["format"] not in calls.formats_of(y.shape, y.strides),
    }
    return _fused(plain, epilogue | {"alpha1": forward[0].number("alpha", 1)}, notes)


def legacy_convolution(plain: Call, record: Entry) -> Call:
    """That of a cudnnConvolutionBiasActivationForward."""
    activation = record.at("activationDesc")
    modes: dict[int, str] = {member: word for word, member in MODE.members.items()}
    epilogue: Fields = {"activation": modes.get(activation.at("mode").integer)}
    scalars = {"alpha1": record.at("alpha1"), "alpha2": record.at("alpha2")}
    if activation.at("mode").integer in (t.CUDNN_ACTIVATION_CLIPPED_RELU, t.CUDNN_ACTIVATION_ELU):
        scalars["coef"] = activation.at("coef")
    for name, entry in scalars.items():
        if not isinstance(value := entry.value, (int, float)):
            raise Unreadable(DAMAGED)
        epilogue[name] = value
    return _fused(plain, epilogue, {})


def _side(matrix: Tensor) -> tuple[str, bool]:
    """A T if it is stored transposed, or else an N; and whether it is then packed."""
    *batch, rows, columns = matrix.shape
    *outer, column_step, row_step = packed_strides((*batch, columns, rows))
    if has_strides(matrix, packed_strides(matrix.shape)):
        return "N", True
    is_transposed = matrix.strides[-2] < matrix.strides[-1]
    return "T" if is_transposed else "N", has_strides(matrix, (*outer, row_step, column_step))


def product(flow: Flow, operation: Operation) -> Call:
    """A MATMUL, with all that follows it if that is a bias and an activation, or else alone."""
    a, b, c = map(operation.tensor, ("aDesc", "bDesc", "cDesc"))
    if not len(a.shape) == len(b.shape) == len(c.shape) >= 2:
        raise Unreadable(calls.MISFIT)
    (m, k), n = a.shape[-2:], b.shape[-1]
    if b.shape[-2] != k or c.shape[-2:] != (m, n):
        raise Unreadable(calls.MISFIT)
    found = _epilogue(flow, operation, -1, _PRODUCTS_ACTIVATIONS)
    epilogue, result = found or ({}, c)
    if found is None or "alpha2" in epilogue or "coef" in epilogue:
        found, epilogue, result = None, {}, c
    (a_side, a_is_packed), (b_side, b_is_packed) = _side(a), _side(b)
    batch = math.prod(c.shape[:-2])
    is_broadcast = not a.shape[:-2] == b.shape[:-2] == c.shape[:-2]
    if a_side == "N" and math.prod(b.shape[:-2]) == 1:  # the matrices of a are one long one
        m, batch, is_broadcast = batch * m, 1, False
    stored = [x for x in (a, b) if not x.is_virtual] or [a]
    fields: Fields = {"m": m, "n": n, "k": k, "batch": batch, "transpose": a_side + b_side, **epilogue}
    fields |= {"dtype": dtype_of(stored[0]), "b_dtype": dtype_of(stored[-1])}
    if not result.is_virtual:
        fields["out_dtype"] = dtype_of(result)
    is_packed = a_is_packed and b_is_packed and _side(result) == ("N", True)
    notes = {
        "a product is fused with other operations, and is benchmarked alone": found is None,
        "a product's matrices are not packed or are broadcast, and packed ones are used": (
            is_broadcast or not is_packed
        ),
        "a product's sizes are given on the device, and the largest are used": (
            len(operation.tensors) > 3
        ),
    }
    return calls.checked("gemm", fields, notes)

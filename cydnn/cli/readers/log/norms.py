"""Normalisations: the backend's operations, and the legacy calls."""

from __future__ import annotations

import math

from cydnn._calls.generated import types as t
from cydnn.cli.readers.log import calls
from cydnn.cli.readers.log.calls import Call
from cydnn.cli.readers.log.entries import DAMAGED, Entry, Unreadable
from cydnn.cli.readers.log.graphs import Tensor
from cydnn.cli.readers.log.patterns import Flow, Operation, dtype_of, has_strides
from cydnn.cli.values import Fields
from cydnn.runtime.layouts import packed_strides
from cydnn.tuning.choices import Algorithm

LEGACY = (
    "cudnnBatchNormalizationForwardTraining",
    "cudnnBatchNormalizationForwardTrainingEx",
    "cudnnBatchNormalizationBackward",
    "cudnnBatchNormalizationBackwardEx",
    "cudnnNormalizationForwardTraining",
    "cudnnNormalizationBackward",
)
_ALONE = "a normalisation is fused with other operations, and is benchmarked alone"
_UNPACKED = "a normalisation's tensors are not packed alike, and packed ones are used"
_BY_ROWS: dict[float, str] = {t.CUDNN_LAYER_NORM: "layer", t.CUDNN_RMS_NORM: "rms"}


def _by_channels(x: Tensor, result: Tensor) -> tuple[Fields, bool]:
    """The input and the format of a norm over (N, C, ...), and whether both tensors are packed so."""
    formats = calls.formats_of(x.shape, x.strides)
    nearest = "NHWC" if len(x.shape) > 2 and x.strides[1] < x.strides[-1] else "NCHW"
    is_packed = bool(formats) and result.shape == x.shape and has_strides(result, x.strides)
    return {"input": x.shape, "format": formats[0] if formats else nearest}, is_packed


def _by_rows(x: Tensor, result: Tensor, scale: Tensor) -> tuple[Fields, bool]:
    """The same for a norm over the axes that its scale has."""
    features = math.prod(scale.shape)
    rows, left = divmod(math.prod(x.shape), features)
    if left or len(scale.shape) != len(x.shape):
        raise Unreadable(calls.MISFIT)
    axes = sorted(zip(x.strides, x.shape, scale.shape, strict=True), reverse=True)
    strides, sizes, scaled = zip(*[axis for axis in axes if axis[1] > 1] or [(1, 1, 1)], strict=True)
    are_features = [size > 1 for size in scaled]
    is_packed = strides == packed_strides(sizes) and are_features == sorted(are_features)
    is_alike = result.shape == x.shape and has_strides(result, x.strides)
    return {"input": (rows, features)}, is_packed and is_alike


def backend(flow: Flow, operation: Operation) -> Call:
    """A NORM_FORWARD or a NORM_BACKWARD."""
    is_forward, mode = operation.kind == "NORM_FORWARD", operation.number("mode", -1)
    is_training = not is_forward or operation.number("fmode", -1) == t.CUDNN_NORM_FWD_TRAINING
    x, result = operation.tensor("xDesc"), operation.tensor("yDesc" if is_forward else "dxDesc")
    if "scaleDesc" not in operation.tensors:
        raise Unreadable("skipped a normalisation that has no scale")
    scale = operation.tensor("scaleDesc")
    if mode in _BY_ROWS:
        fields, is_packed = _by_rows(x, result, scale)
        fields["norm"] = _BY_ROWS[mode]
    elif mode == t.CUDNN_BATCH_NORM and is_training:
        fields, is_packed = _by_channels(x, result)
        fields["norm"] = "batch"
    elif mode == t.CUDNN_INSTANCE_NORM and len(x.shape) > 2:
        fields, is_packed = _by_channels(x, result)
        fields |= {"norm": "group", "groups": x.shape[1]}
    else:
        raise Unreadable("skipped a normalisation of a mode that cannot be benchmarked")
    stored = next((tensor for tensor in (x, result) if not tensor.is_virtual), x)
    fields |= {
        "dtype": dtype_of(stored),
        "parameter_dtype": dtype_of(scale),
        "direction": "forward" if is_forward else "backward",
        "bias": ("biasDesc" if is_forward else "dBiasDesc") in operation.tensors,
        "statistics": is_training,
    }
    notes = {
        _ALONE: len(flow.operations) > 1,
        _UNPACKED: not is_packed,
        calls.OTHER_TYPE: x.data_type != result.data_type,
    }
    return calls.checked("normalization", fields, notes)


def _legacy_tensor(entry: Entry) -> Tensor:
    shape, strides = entry.at("dimA").ints, entry.at("strideA").ints
    if len(shape) != len(strides) or len(shape) < 3 or min(shape) < 1:
        raise Unreadable(calls.MISFIT)
    return Tensor(0, entry.at("dataType").integer, shape, strides, 0, False, False)


def legacy(function: str, record: Entry) -> tuple[Call, Algorithm]:
    """One of `LEGACY`, and its algorithm. The mode SPATIAL_PERSISTENT is the algorithm PERSIST."""
    is_forward, mode = "Forward" in function, record.at("mode").text or ""
    x = _legacy_tensor(record.at("xDesc"))
    fields, is_packed = _by_channels(x, _legacy_tensor(record.at("yDesc" if is_forward else "dxDesc")))
    if "PER_ACTIVATION" in mode:
        fields = {"input": (x.shape[0], math.prod(x.shape[1:]))}
    if not isinstance(epsilon := record.at("epsilon").value, (int, float)):
        raise Unreadable(DAMAGED)
    fields |= {
        "norm": "batch",
        "dtype": dtype_of(x),
        "direction": "forward" if is_forward else "backward",
        "epsilon": epsilon,
    }
    fusion, algo = record.get("bnOps") or record.get("normOps"), record.get("algo")
    notes = {_ALONE: bool(fusion and fusion.integer), _UNPACKED: not is_packed}
    is_persistent = "PERSIST" in mode or bool(algo and algo.integer == t.CUDNN_NORM_ALGO_PERSIST)
    chosen = t.CUDNN_NORM_ALGO_PERSIST if is_persistent else t.CUDNN_NORM_ALGO_STANDARD
    return calls.checked("normalization", fields, notes), Algorithm(chosen, t.CUDNN_DEFAULT_MATH)

"""The packs and plans of the fused operations, and what each of their labels stands for."""

from __future__ import annotations

import math
from typing import Any

from cydnn._calls.families.common import check_member
from cydnn._calls.generated import kinds
from cydnn._calls.generated import types as t
from cydnn._calls.resources import Resource
from cydnn.runtime.errors import ArgumentError

_DESCRIBED = {
    **{f"{name}DESC": [f"{name}DATA"] for name in ("X", "W", "Y", "Z", "DX", "DW", "DY", "DZ")},
    "BN_EQSCALEBIAS_DESC": ["BN_EQSCALE", "BN_EQBIAS"],
    "BN_Z_EQSCALEBIAS_DESC": ["BN_Z_EQSCALE", "BN_Z_EQBIAS"],
    "YSTATS_DESC": ["YSUM", "YSQSUM"],
    "ACTIVATION_BITMASK_DESC": ["ACTIVATION_BITMASK"],
    "BN_SCALEBIAS_MEANVAR_DESC": [
        *("BN_SCALE", "BN_BIAS", "BN_DSCALE", "BN_DBIAS"),
        *("BN_SAVED_MEAN", "BN_SAVED_INVSTD", "BN_RUNNING_MEAN", "BN_RUNNING_VAR"),
    ],
}

# For the label of each array, the labels of its placeholder and of its descriptor.
ARRAYS = {
    getattr(t, f"CUDNN_PTR_{array}"): (
        getattr(t, f"CUDNN_PARAM_{array}_PLACEHOLDER"),
        getattr(t, f"CUDNN_PARAM_{descriptor}"),
    )
    for descriptor, arrays in _DESCRIBED.items()
    for array in arrays
}

# The kind of descriptor, or the enum, that each constant label takes.
CONSTANTS: dict[int, Any] = {
    **{placeholder: t.cudnnFusedOpsPointerPlaceHolder_t for placeholder, _ in ARRAYS.values()},
    **{descriptor: kinds.Tensor for _, descriptor in ARRAYS.values()},
    t.CUDNN_PARAM_WDESC: kinds.Filter,
    t.CUDNN_PARAM_DWDESC: kinds.Filter,
    t.CUDNN_PARAM_CONV_DESC: kinds.Convolution,
    t.CUDNN_PARAM_ACTIVATION_DESC: kinds.Activation,
    t.CUDNN_PARAM_BN_MODE: t.cudnnBatchNormMode_t,
}

# The `struct` format of each variant label that takes a number.
NUMBERS: dict[int, str] = {
    t.CUDNN_SCALAR_SIZE_T_WORKSPACE_SIZE_IN_BYTES: "Q",
    t.CUDNN_SCALAR_INT64_T_BN_ACCUMULATION_COUNT: "q",
    t.CUDNN_SCALAR_DOUBLE_BN_EXP_AVG_FACTOR: "d",
    t.CUDNN_SCALAR_DOUBLE_BN_EPSILON: "d",
}

# The descriptors that each operation cannot do without.
_NEEDED = {
    t.CUDNN_FUSED_SCALE_BIAS_ACTIVATION_CONV_BNSTATS: "XDESC WDESC YDESC CONV_DESC",
    t.CUDNN_FUSED_SCALE_BIAS_ACTIVATION_WGRAD: "XDESC DWDESC DYDESC CONV_DESC",
    t.CUDNN_FUSED_BN_FINALIZE_STATISTICS_TRAINING: "YSTATS_DESC",
    t.CUDNN_FUSED_BN_FINALIZE_STATISTICS_INFERENCE: "BN_SCALEBIAS_MEANVAR_DESC BN_EQSCALEBIAS_DESC",
    t.CUDNN_FUSED_CONV_SCALE_BIAS_ADD_ACTIVATION: "XDESC WDESC YDESC CONV_DESC",
    t.CUDNN_FUSED_SCALE_BIAS_ADD_ACTIVATION_GEN_BITMASK: "XDESC YDESC",
    t.CUDNN_FUSED_DACTIVATION_FORK_DBATCHNORM: "XDESC DYDESC DXDESC BN_SCALEBIAS_MEANVAR_DESC",
}


class FusedObject(Resource):
    """A pack or a plan, with what cuDNN does not tell about it.

    `values` is by label: a descriptor's contents at the time when cuDNN copied it, a member or a
    number. A plan has those of the pack that it was made from.
    """

    ops: t.cudnnFusedOps_t
    values: dict[int, Any]
    workspace_size = 0


def check_ops(ops: int) -> None:
    check_member("ops", ops, t.cudnnFusedOps_t)


def explain_label(pack: FusedObject, label: int) -> None:
    if label in pack.values:
        raise ArgumentError(f"cuDNN has no getter for {label!r} of {pack.ops!r}")
    raise ArgumentError(f"{pack.ops!r} does not take {label!r}")


def check_pack(pack: FusedObject) -> None:
    """Raise for the packs on which cuDNN crashes, or makes a plan that overruns its arrays."""
    values = pack.values
    needed = [getattr(t, f"CUDNN_PARAM_{name}") for name in _NEEDED[pack.ops].split()]
    needed += [descriptor for placeholder, descriptor in ARRAYS.values() if values.get(placeholder)]
    if lacking := [repr(label) for label in dict.fromkeys(needed) if values.get(label) is None]:
        raise ArgumentError(f"the pack lacks {', '.join(lacking)}")
    for label in t.CUDNN_PARAM_YSTATS_DESC, t.CUDNN_PARAM_BN_SCALEBIAS_MEANVAR_DESC:
        if (statistics := values.get(label)) and statistics.dtype.itemsize < 4:
            raise ArgumentError(f"{label!r} is {statistics.dtype}, and statistics need float32")
    if mask := values.get(t.CUDNN_PARAM_ACTIVATION_BITMASK_DESC):
        images, channels, *space = values[t.CUDNN_PARAM_XDESC].shape
        shape = math.ceil(images * math.prod(space) / 32) * 32, math.ceil(channels / 64) * 2, 1
        if (mask.data_type, mask.shape) != (t.CUDNN_DATA_INT32, shape):
            raise ArgumentError(f"the bitmask must be int32 {shape}, not {mask.dtype} {mask.shape}")

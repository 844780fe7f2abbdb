"""The plans and packs of cuDNN's fused operations."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from cydnn import capi
from cydnn._calls.operands import address
from cydnn.compat.cupyx_cudnn._descriptors import Descriptor, value_of
from cydnn.compat.cupyx_cudnn._handles import get_handle
from cydnn.typing import Buffer


def create_fused_ops_plan(ops: int) -> Descriptor:
    """An empty plan for the fused operations `ops`."""
    return Descriptor(capi.cudnnCreateFusedOpsPlan(ops), None)


def create_fused_ops_const_param_pack(
    ops: int, list_attr_param: Iterable[tuple[int, Descriptor | int]]
) -> Descriptor:
    """What a plan for `ops` depends on: each label of `list_attr_param`, with its value."""
    pack = Descriptor(capi.cudnnCreateFusedOpsConstParamPack(ops), None)
    for label, value in list_attr_param:
        set_fused_ops_const_param_pack_attribute(pack, label, value)
    return pack


def create_fused_ops_variant_param_pack(
    ops: int, list_attr_param: Iterable[tuple[int, Buffer | float]]
) -> Descriptor:
    """The arrays and numbers of a run of `ops`: each label of `list_attr_param`, with its value."""
    pack = Descriptor(capi.cudnnCreateFusedOpsVariantParamPack(ops), None)
    for label, value in list_attr_param:
        set_fused_ops_variant_param_pack_attribute(pack, label, value)
    return pack


def set_fused_ops_const_param_pack_attribute(
    const_pack: Descriptor, param_label: int, desc_or_scalar: Descriptor | int
) -> None:
    """Set `param_label` in `const_pack` to `desc_or_scalar`: a descriptor, a placeholder or a mode."""
    value = desc_or_scalar.value if isinstance(desc_or_scalar, Descriptor) else desc_or_scalar
    capi.cudnnSetFusedOpsConstParamPackAttribute(value_of(const_pack, "const_pack"), param_label, value)


def get_fused_ops_const_param_pack_attribute(
    const_pack: Descriptor, param_label: int
) -> tuple[object, int]:
    """The constant or the descriptor for `param_label` in `const_pack`, and 1 if it is unset."""
    pack = value_of(const_pack, "const_pack")
    value, is_null = capi.cudnnGetFusedOpsConstParamPackAttribute(pack, param_label)
    return value, is_null


def set_fused_ops_variant_param_pack_attribute(
    var_pack: Descriptor, param_label: int, arr_or_scaler: Buffer | float
) -> None:
    """Set `param_label` in `var_pack` to `arr_or_scaler`: a number, or an array that it keeps alive."""
    pack = value_of(var_pack, "var_pack")
    capi.cudnnSetFusedOpsVariantParamPackAttribute(pack, param_label, arr_or_scaler)


def get_fused_ops_variant_param_pack_attribute(var_pack: object, param_label: int) -> float:
    """The number, or the array's address, for `param_label` in `var_pack`, a `Descriptor`'s value."""
    pack: Any = var_pack
    found = capi.cudnnGetFusedOpsVariantParamPackAttribute(pack, param_label)
    if found is None:
        return 0
    return found if isinstance(found, (int, float)) else address(found)


def make_fused_ops_plan(plan: Descriptor, const_pack: Descriptor) -> int:
    """Choose the kernel of `plan` for `const_pack`, and return the bytes of workspace that it needs."""
    values = value_of(plan, "plan"), value_of(const_pack, "const_pack")
    return capi.cudnnMakeFusedOpsPlan(get_handle(), *values)


def fused_ops_execute(plan: Descriptor, var_pack: Descriptor) -> None:
    """Run `plan` on the arrays of `var_pack`, on the current stream."""
    capi.cudnnFusedOpsExecute(get_handle(), value_of(plan, "plan"), value_of(var_pack, "var_pack"))

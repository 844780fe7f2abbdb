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
    """The settings that a plan for `ops` depends on.

    Parameters
    ----------
    list_attr_param
        Pairs of a label and its value, as `set_fused_ops_const_param_pack_attribute` takes them.
    """
    pack = Descriptor(capi.cudnnCreateFusedOpsConstParamPack(ops), None)
    for label, value in list_attr_param:
        set_fused_ops_const_param_pack_attribute(pack, label, value)
    return pack


def create_fused_ops_variant_param_pack(
    ops: int, list_attr_param: Iterable[tuple[int, Buffer | float]]
) -> Descriptor:
    """The arrays and numbers of a run of `ops`.

    Parameters
    ----------
    list_attr_param
        Pairs of a label and its value, as `set_fused_ops_variant_param_pack_attribute` takes them.
    """
    pack = Descriptor(capi.cudnnCreateFusedOpsVariantParamPack(ops), None)
    for label, value in list_attr_param:
        set_fused_ops_variant_param_pack_attribute(pack, label, value)
    return pack


def set_fused_ops_const_param_pack_attribute(
    const_pack: Descriptor, param_label: int, desc_or_scalar: Descriptor | int
) -> None:
    """Set an entry of `const_pack`.

    Parameters
    ----------
    desc_or_scalar
        A `Descriptor`, or the constant of a placeholder or of a mode, as the label requires.
    """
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
    """Set an entry of `var_pack`.

    Parameters
    ----------
    arr_or_scaler
        A number, or an array that the pack then keeps alive, as the label requires.
    """
    pack = value_of(var_pack, "var_pack")
    capi.cudnnSetFusedOpsVariantParamPackAttribute(pack, param_label, arr_or_scaler)


def get_fused_ops_variant_param_pack_attribute(var_pack: object, param_label: int) -> float:
    """The number, or the array's address, for `param_label`. It is 0 if that is unset.

    Parameters
    ----------
    var_pack
        The `value` of the pack's `Descriptor`, and not the `Descriptor` itself.
    """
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

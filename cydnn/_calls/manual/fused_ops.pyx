"""The calls on the packs and plans of fused operations, where a label decides an argument's type."""

from cydnn._calls.extents cimport check_alignment, check_block, check_tensor, snapshot_of
from cydnn.runtime.launch cimport look
from cydnn.runtime.memory cimport View

import ctypes
import numbers
import threading
from typing import TYPE_CHECKING, Any, NamedTuple

from cydnn._calls import marshal
from cydnn._calls.families.common import check_size
from cydnn._calls.families.fused_ops import ARRAYS, CONSTANTS, NUMBERS, FusedObject, check_pack
from cydnn._calls.generated import fused_ops as raw
from cydnn._calls.generated import kinds
from cydnn._calls.generated import types as t
from cydnn._calls.manual.handle import as_handle
from cydnn._calls.resources import Kind, Resource
from cydnn.runtime.c_values import plain_address
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, StateError, named
from cydnn.runtime.layouts import as_int
from cydnn.typing import Buffer

if TYPE_CHECKING:
    from cydnn import Handle

# A change to a pack and our record of it are one step. A handle's lock is taken before this one.
cdef object lock = threading.RLock()


class ConstParam(NamedTuple):
    """What cudnnGetFusedOpsConstParamPackAttribute returns."""

    param: Any
    isNULL: int


def cudnnCreateFusedOpsConstParamPack(ops: int) -> FusedObject:
    """Make an empty pack for what a plan depends on: descriptors, and placeholders for the arrays."""
    return begun(raw.cudnnCreateFusedOpsConstParamPack(ops), ops)


def cudnnCreateFusedOpsVariantParamPack(ops: int) -> FusedObject:
    """Make an empty pack for the arrays and numbers of a run."""
    return begun(raw.cudnnCreateFusedOpsVariantParamPack(ops), ops)


def cudnnCreateFusedOpsPlan(ops: int) -> FusedObject:
    """Make a plan, which is empty until cudnnMakeFusedOpsPlan."""
    return begun(raw.cudnnCreateFusedOpsPlan(ops), ops)


def cudnnSetFusedOpsConstParamPackAttribute(constPack: FusedObject, paramLabel: int,
                                            param: Resource | int | None) -> None:
    """Set a descriptor, which cuDNN copies; a placeholder; or the batch norm mode. None unsets it."""
    with lock:
        with named("cudnnSetFusedOpsConstParamPackAttribute"):
            label = as_label(paramLabel, t.cudnnFusedOpsConstParamLabel_t)
            wanted, value, address = CONSTANTS[label], None, 0
            if param is not None and isinstance(wanted, Kind):
                value, copy = copied(wanted, param)
                address = copy._address
            elif param is not None:
                value = as_label(param, wanted, "param")
                cell = ctypes.c_int(value)
                address = ctypes.addressof(cell)
        raw.cudnnSetFusedOpsConstParamPackAttribute(constPack, label, address)
        constPack.values[label] = value
        constPack._hold(label, param)


def cudnnGetFusedOpsConstParamPackAttribute(constPack: FusedObject, paramLabel: int,
                                            param: Resource | int | None = None) -> ConstParam:
    """A constant parameter, and whether it is NULL.

    A descriptor is the object that was set; or, as in C, a given `param`, set to the pack's copy.
    """
    with lock:
        with named("cudnnGetFusedOpsConstParamPackAttribute"):
            label = as_label(paramLabel, t.cudnnFusedOpsConstParamLabel_t)
        wanted = CONSTANTS[label]
        if not isinstance(wanted, Kind):
            cell = ctypes.c_int()
            null = raw.cudnnGetFusedOpsConstParamPackAttribute(constPack, label, ctypes.addressof(cell))
            return ConstParam(marshal.as_member(wanted, cell.value), null)
        copy = wanted.create()
        null = raw.cudnnGetFusedOpsConstParamPackAttribute(constPack, label, copy._address)
        if null or param is None:
            return ConstParam(None if null else constPack._kept[label], null)
        constPack.values[label].write(param)
        return ConstParam(param, null)


def cudnnSetFusedOpsVariantParamPackAttribute(varPack: FusedObject, paramLabel: int,
                                              ptr: Buffer | float | None) -> None:
    """Set a number, or an array on the device, which the pack keeps alive."""
    cdef View spare
    ptr = plain_address(ptr)
    with lock:
        with named("cudnnSetFusedOpsVariantParamPackAttribute"):
            label = as_label(paramLabel, t.cudnnFusedOpsVariantParamLabel_t)
            if label in NUMBERS:
                if not isinstance(ptr, numbers.Real):
                    raise ArgumentTypeError(f"{label!r} takes a number, not {type(ptr).__name__}")
                cell = ctypes.create_string_buffer(marshal.pack((ptr,), NUMBERS[label]))
                address = ctypes.addressof(cell)
            elif ptr is None or type(ptr) is int:
                address = ptr or 0
            else:
                address = <size_t> look(ptr, &spare).data
        raw.cudnnSetFusedOpsVariantParamPackAttribute(varPack, label, address)
        varPack.values[label] = ptr if label in NUMBERS else address
        if label not in NUMBERS:
            varPack._hold(label, ptr)


def cudnnGetFusedOpsVariantParamPackAttribute(varPack: FusedObject, paramLabel: int) -> Any:
    """A number, or the array that was set."""
    with lock:
        with named("cudnnGetFusedOpsVariantParamPackAttribute"):
            label = as_label(paramLabel, t.cudnnFusedOpsVariantParamLabel_t)
        cell = ctypes.create_string_buffer(8)
        raw.cudnnGetFusedOpsVariantParamPackAttribute(varPack, label, ctypes.addressof(cell))
        value = marshal.unpack(cell.raw, NUMBERS.get(label, "Q"))[0]
        if label in NUMBERS:
            return value
        return varPack._kept[label] if value and value == varPack.values.get(label) else value or None


def cudnnMakeFusedOpsPlan(handle: Handle, plan: FusedObject, constPack: FusedObject) -> int:
    """Choose the kernel for a pack. Returns workspaceSizeInBytes."""
    with as_handle(handle, "cudnnMakeFusedOpsPlan")._locked(), lock:
        with named("cudnnMakeFusedOpsPlan"):
            if check_pair(plan, constPack) and constPack._kind is kinds.ConstPack:
                check_pack(constPack)
        plan.workspace_size = raw.cudnnMakeFusedOpsPlan(handle, plan, constPack)
        plan.values = dict(constPack.values)
        return plan.workspace_size


def cudnnFusedOpsExecute(handle: Handle, plan: FusedObject, varPack: FusedObject) -> None:
    """Run a plan on a pack's arrays, each of which must be as the plan's constant pack said."""
    with as_handle(handle, "cudnnFusedOpsExecute")._locked(), lock:
        with named("cudnnFusedOpsExecute"):
            if check_pair(plan, varPack) and plan.is_set and (
                    plan._kind is kinds.FusedPlan and varPack._kind is kinds.VariantPack):
                check_arrays(plan, varPack)
        raw.cudnnFusedOpsExecute(handle, plan, varPack)


cdef object begun(made, ops):
    made.ops, made.values = t.cudnnFusedOps_t(ops), {}
    return made


cdef object as_label(given, enum, str name="paramLabel"):
    if isinstance(given, marshal.CEnum) and type(given) is not enum:
        raise ArgumentTypeError(f"{name}: expected a {enum.__name__}, not {given!r}")
    member = marshal.as_member(enum, as_int(given, name))
    if type(member) is not enum:
        raise ArgumentError(f"{name} is {member}, which is not a {enum.__name__}")
    return member


cdef tuple copied(kind, descriptor):
    """A descriptor's contents, and a copy that no other thread can change while cuDNN reads it."""
    contents = kind.contents_of(descriptor, "param")
    return contents, kind.create(contents)


cdef bint check_pair(plan, pack) except -1:
    """Whether both are packs or plans at all. If not, the call itself says what is wrong."""
    if not all([isinstance(thing, FusedObject) and thing._kind is not None for thing in (plan, pack)]):
        return False
    if plan.ops != pack.ops:
        raise ArgumentError(f"the plan is for {plan.ops!r}, and the pack for {pack.ops!r}")
    return True


cdef int check_arrays(plan, pack) except -1:
    cdef View spare
    for label, (placeholder, described_by) in ARRAYS.items():
        promise, tensor = plan.values.get(placeholder), plan.values.get(described_by)
        if tensor is None or not (promise or pack.values.get(label)):
            continue
        with named(repr(label)):
            if not pack.values.get(label):
                raise StateError(f"is not set, and {placeholder!r} was {promise!r}")
            if type(pack._kept[label]) is not int:
                check_tensor(look(pack._kept[label], &spare), snapshot_of(tensor), repr(described_by))
            check_alignment(<void*> <size_t> pack.values[label],
                            16 if promise == t.CUDNN_PTR_16B_ALIGNED else tensor.dtype.itemsize)
    if plan.workspace_size:
        workspace = pack.values.get(t.CUDNN_PTR_WORKSPACE) or 0
        size = pack.values.get(t.CUDNN_SCALAR_SIZE_T_WORKSPACE_SIZE_IN_BYTES, 0) if workspace else 0
        check_size("the workspace", size, plan.workspace_size)
        with named("CUDNN_PTR_WORKSPACE"):
            if type(pack._kept[t.CUDNN_PTR_WORKSPACE]) is not int:
                check_block(look(pack._kept[t.CUDNN_PTR_WORKSPACE], &spare), size, "its size")
            check_alignment(<void*> <size_t> workspace, 16)
    return 0

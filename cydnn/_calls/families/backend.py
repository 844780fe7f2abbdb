"""Backend descriptors: what cuDNN takes on trust about them, and what it leaves unsaid in a refusal.

It casts each descriptor to the type that it expects, and names no attribute in its errors.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np

from cydnn._calls.families import backend_engines as engines
from cydnn._calls.families.backend_operations import unsupported
from cydnn._calls.families.backend_records import Record, attribute_name
from cydnn._calls.families.common import REFERENCE_WORKSPACE, check_size
from cydnn._calls.generated import types as t
from cydnn._calls.marshal import as_member
from cydnn._calls.resources import Resource
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, StateError
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import Layout, layout_of_numpy

# By the end of an attribute's name, the type of the descriptors in it. The first match counts.
_HELD = {
    "OPERATION_GRAPH|SUBGRAPH": "OPERATIONGRAPH",
    "OPERATIONGRAPH_OPS": "OPERATION_*",
    "SDPA_FWD_SOFTMAX_DESC": "OPERATION_SOFTMAX",
    "ENGINEHEUR_RESULTS|ENGINE_CONFIG|IS_ENGINECFG_KERNEL_CACHED": "ENGINECFG",
    "ENGINECFG_ENGINE": "ENGINE",
    "INTERMEDIATE_INFO": "INTERMEDIATE_INFO",
    "KNOB_CHOICES": "KNOB_CHOICE",
    "KNOB_INFO": "KNOB_INFO",
    "LAYOUT_INFO": "LAYOUT_INFO",
    "KERNEL_CACHE": "KERNEL_CACHE",
    "DEVICEPROP": "DEVICEPROP",
    "CONV_DESC": "CONVOLUTION",
    "PW_DESCRIPTOR": "POINTWISE",
    "OPERATION_MATMUL_DESC": "MATMUL",
    "OPERATION_REDUCTION_DESC": "REDUCTION",
    "RESAMPLE_[FB]WD_DESC": "RESAMPLE",
    "RNG_DESC": "RNG",
    "DESCS?|_D?[WXY]|EQ_BIAS|BATCH_COUNT|RNG_SEED": "TENSOR",
}
_EMULATED = (
    "handle",
    "operation_graph",
    "engine",
    "knob_choices",
    "engine_config",
    "kernel_cache",
    "deviceprop",
)
_HOST_POINTERS = t.CUDNN_ATTR_VARIANT_PACK_OVERRIDE_SHAPES, t.CUDNN_ATTR_VARIANT_PACK_OVERRIDE_STRIDES


class BackendDescriptor(Resource):
    """A backend descriptor, with what cuDNN does not tell about it.

    `_record` has its type and what was set. `_is_blank` says that it may still be set: it is false
    once it has been finalised or filled. `_binding` is a pack's checked form, for one plan.
    """

    _is_blank = False
    _binding: object = None

    @cached_property
    def _record(self) -> Record:
        """For one that C made."""
        return Record(None)

    def _start(self, record: Record, *, is_blank: bool) -> None:
        """Forget what was set before."""
        self._record, self._is_blank, self._binding = record, is_blank, None

    def close(self) -> None:
        """Destroy the C object, once no running call and no other descriptor points to it."""
        self._binding = None
        super().close()

    @property
    def ptr(self) -> int:
        """The C pointer. C may set and finalise the descriptor from now on."""
        self._is_blank = False
        return super().ptr


@cache
def _held_by(attribute: int) -> str | None:
    name = getattr(as_member(t.cudnnBackendAttributeName_t, attribute), "name", "")
    return next((held for end, held in _HELD.items() if re.search(f"(?:{end})$", name)), None)


def _check_type(name: str, descriptor: Any, wanted: str | None) -> None:
    found = descriptor._record.kind
    if (
        found
        and wanted
        and found != wanted
        and not (wanted[-1] == "*" and found.startswith(wanted[:-1]))
    ):
        raise ArgumentTypeError(
            f"{name} takes a CUDNN_BACKEND_{wanted}_DESCRIPTOR, not a CUDNN_BACKEND_{found}_DESCRIPTOR"
        )


def _check_final(name: str, descriptor: Any) -> None:
    if descriptor._is_blank:
        raise StateError(f"{name} takes a finalised descriptor; call cudnnBackendFinalize on it first")


def check_elements(attribute: int, c_type: int, elements: Sequence[Any], *, is_read: bool) -> None:
    """Refuse what cuDNN would misread, or with `is_read` false overwrite, as an attribute's values."""
    name = repr(as_member(t.cudnnBackendAttributeName_t, attribute))
    if attribute in _HOST_POINTERS and not all(
        type(element) is int and element for element in elements
    ):
        raise ArgumentTypeError(f"{name} takes the address of a C++ object on the host, as an int")
    for element in elements if c_type == t.CUDNN_TYPE_BACKEND_DESCRIPTOR else ():
        _check_type(name, element, _held_by(attribute))
        if is_read and element._record.kind in ("ENGINE", "ENGINECFG", "OPERATIONGRAPH"):
            _check_final(name, element)


def check_settable(record: Record, attribute: int, c_type: int, count: int) -> None:
    """For a handle of the reference device, or a descriptor that leads to one: cuDNN sees neither."""
    key = engines.check_owner(record, attribute)
    wanted = t.CUDNN_TYPE_HANDLE if key == "handle" else t.CUDNN_TYPE_BACKEND_DESCRIPTOR
    if key not in _EMULATED:
        raise ArgumentError("it cannot be set to what was made for the reference device")
    if c_type != wanted or (count != 1 and key != "knob_choices"):
        raise ArgumentError(f"it takes 1 of {wanted!r}")


def check_complete(descriptor: Any) -> None:
    """cuDNN finalises a configuration by asking its engine, also when it has none."""
    record = descriptor._record
    if record.kind == "ENGINECFG" and descriptor._is_blank and not record.all("engine"):
        raise ArgumentError("the engine configuration has no CUDNN_ATTR_ENGINECFG_ENGINE; set it first")


def check_pair(plan: Any, pack: Any) -> None:
    _check_type("executionPlan", plan, "EXECUTION_PLAN")
    _check_type("variantPack", pack, "VARIANT_PACK")


def check_runnable(plan: Any, pack: Any) -> None:
    check_pair(plan, pack)
    _check_final("executionPlan", plan)
    _check_final("variantPack", pack)


def check_graph(graph: int) -> None:
    if not graph:
        raise ArgumentError("graph is NULL; make one with cudaGraphCreate")


def explain_attribute(descriptor: Any, attribute: int, c_type: int, count: int, is_set: bool) -> None:
    """Raise the likeliest cause of a refusal to set or to read an attribute."""
    record, name = descriptor._record, attribute_name(attribute)
    if record.kind:
        engines.check_owner(record, attribute)
    if descriptor._is_blank and not is_set:
        raise ArgumentError(f"{name} is read before cudnnBackendFinalize")
    if record.is_final and is_set and not record.is_filled:
        raise ArgumentError(f"{name} is set after cudnnBackendFinalize")
    given = f"{count} of {as_member(t.cudnnBackendAttributeType_t, c_type)!r}"
    raise ArgumentError(f"{name} cannot be {'set to these' if is_set else 'read as'} {given}")


def explain_finalizing(descriptor: Any) -> None:
    """Raise if it is plain why a descriptor was not finalised. C or JSON may have set what we lack."""
    record = descriptor._record
    if record.is_final and not record.is_filled:
        raise ArgumentError(f"the {record} is already finalised")
    if descriptor._is_blank and not record.all("json_representation"):
        engines.check_needed(record)


def _given_pointers(pack: Any, attribute: int) -> list[tuple[Any, int]]:
    """What was given for each pointer in one of a pack's attributes, and its address at that time."""
    key = pack._record.key_of(attribute)
    given = (pack._kept or {}).get(attribute, [])
    return list(zip(given, pack._record.all(key), strict=False))


def _is_array(given: object) -> bool:
    return given is not None and type(given) is not int


def _layout_of(given: object) -> Layout | None:
    if isinstance(given, np.ndarray):
        return layout_of_numpy(given)
    return locate(given)[1] if _is_array(given) else None


def device_arrays(plan: Any, pack: Any) -> Iterator[tuple[str, Any, int]]:
    """The name, the array and the address of each that the plan uses on the handle's device."""
    graph, uids = plan._record.graph(), pack._record.all("unique_ids")
    by_value = {x.one("unique_id") for x in (graph.tensors() if graph else []) if x.one("is_by_value")}
    data = _given_pointers(pack, t.CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS)
    for index, (array, address) in enumerate(data):
        uid = uids[index] if index < len(uids) else None
        if _is_array(array) and not (uid in by_value and isinstance(array, np.ndarray)):
            yield f"the tensor with uid {uid}", array, address
    for attribute in t.CUDNN_ATTR_VARIANT_PACK_WORKSPACE, t.CUDNN_ATTR_VARIANT_PACK_INTERMEDIATES:
        for array, address in _given_pointers(pack, attribute):
            if _is_array(array):
                yield f"its {attribute!r}", array, address


def workspace_size(plan: Any) -> int:
    """What a plan of the reference device needs."""
    engines.program_of(plan._record)
    return REFERENCE_WORKSPACE


def execute(plan: Any, pack: Any) -> None:
    """`cudnnBackendExecute` on the reference device, which knows the extents and so checks them."""
    program, uids = engines.program_of(plan._record), pack._record.all("unique_ids")
    if pack._record.all("override_unique_ids"):
        raise unsupported(pack._record, "override_unique_ids")
    data = _given_pointers(pack, t.CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS)
    by_uid = dict(zip(uids, data, strict=False))
    for tensor in program.in_memory:
        array, address = by_uid.get(tensor.uid, (None, None))
        tensor.check_memory(address, _layout_of(array))
    ((workspace, address),) = _given_pointers(pack, t.CUDNN_ATTR_VARIANT_PACK_WORKSPACE) or [(None, 0)]
    if _is_array(workspace) or not address:
        size = locate(workspace)[1].nbytes if address else 0
        check_size("CUDNN_ATTR_VARIANT_PACK_WORKSPACE", size, REFERENCE_WORKSPACE)
    program.run({uid: address for uid, (_, address) in by_uid.items()})

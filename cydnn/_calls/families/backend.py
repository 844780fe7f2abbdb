"""What cuDNN takes on trust about backend descriptors: it casts each to the type that it expects."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from cydnn._calls.generated import types as t
from cydnn._calls.marshal import as_member
from cydnn._calls.resources import Resource
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, StateError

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
_HOST_POINTERS = t.CUDNN_ATTR_VARIANT_PACK_OVERRIDE_SHAPES, t.CUDNN_ATTR_VARIANT_PACK_OVERRIDE_STRIDES


class BackendDescriptor(Resource):
    """A backend descriptor, with what cuDNN does not tell about it.

    `_type` is the middle of its type's name, or None if we do not know it. `_given` has the
    attributes that were set, or is None once cuDNN has finalised or filled it.
    """

    _type: str | None = None
    _given: set[int] | None = None

    @property
    def ptr(self) -> int:
        """The C pointer. C may set and finalise the descriptor from now on."""
        self._given = None
        return super().ptr


@cache
def type_name(descriptor_type: int) -> str | None:
    """Such as "TENSOR"; or None for a type of a newer library."""
    name = getattr(as_member(t.cudnnBackendDescriptorType_t, descriptor_type), "name", None)
    return name and name.removeprefix("CUDNN_BACKEND_").removesuffix("_DESCRIPTOR")


@cache
def _held_by(attribute: int) -> str | None:
    name = getattr(as_member(t.cudnnBackendAttributeName_t, attribute), "name", "")
    return next((held for end, held in _HELD.items() if re.search(f"(?:{end})$", name)), None)


def _check_type(name: str, descriptor: Any, wanted: str | None) -> None:
    found = descriptor._type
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
    if descriptor._given is not None:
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
        if is_read and element._type in ("ENGINE", "ENGINECFG", "OPERATIONGRAPH"):
            _check_final(name, element)


def check_complete(descriptor: Any) -> None:
    """cuDNN finalises a configuration by asking its engine, also when it has none."""
    given = descriptor._given
    if (
        descriptor._type == "ENGINECFG"
        and given is not None
        and t.CUDNN_ATTR_ENGINECFG_ENGINE not in given
    ):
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

"""Backend attributes, whose C type is chosen by an argument."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import islice
from typing import TYPE_CHECKING, Any, SupportsInt

import numpy as np

from cydnn._calls import marshal
from cydnn._calls.failures import not_supported
from cydnn._calls.families.backend import BackendDescriptor, check_complete, check_elements, type_name
from cydnn._calls.generated import backend as raw
from cydnn._calls.generated import kinds
from cydnn._calls.generated import types as t
from cydnn._calls.handles import HandleBase
from cydnn._calls.resources import Resource
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, Error, RangeError
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import as_int

if TYPE_CHECKING:
    from cydnn import Handle

# The item of each attribute type: a `struct` format, an enum or a struct. A newer type is an int.
ITEMS: dict[int, Any] = {
    t.CUDNN_TYPE_HANDLE: "Q",
    t.CUDNN_TYPE_BACKEND_DESCRIPTOR: "Q",
    t.CUDNN_TYPE_VOID_PTR: "Q",
    t.CUDNN_TYPE_BOOLEAN: "?",
    t.CUDNN_TYPE_CHAR: "B",
    t.CUDNN_TYPE_INT32: "i",
    t.CUDNN_TYPE_INT64: "q",
    t.CUDNN_TYPE_FLOAT: "f",
    t.CUDNN_TYPE_DOUBLE: "d",
    t.CUDNN_TYPE_DATA_TYPE: t.cudnnDataType_t,
    t.CUDNN_TYPE_CONVOLUTION_MODE: t.cudnnConvolutionMode_t,
    t.CUDNN_TYPE_HEUR_MODE: t.cudnnBackendHeurMode_t,
    t.CUDNN_TYPE_KNOB_TYPE: t.cudnnBackendKnobType_t,
    t.CUDNN_TYPE_NUMERICAL_NOTE: t.cudnnBackendNumericalNote_t,
    t.CUDNN_TYPE_BEHAVIOR_NOTE: t.cudnnBackendBehaviorNote_t,
    t.CUDNN_TYPE_NAN_PROPOGATION: t.cudnnNanPropagation_t,
    t.CUDNN_TYPE_LAYOUT_TYPE: t.cudnnBackendLayoutType_t,
    t.CUDNN_TYPE_ATTRIB_NAME: t.cudnnBackendAttributeName_t,
    t.CUDNN_TYPE_POINTWISE_MODE: t.cudnnPointwiseMode_t,
    t.CUDNN_TYPE_GENSTATS_MODE: t.cudnnGenStatsMode_t,
    t.CUDNN_TYPE_BN_FINALIZE_STATS_MODE: t.cudnnBnFinalizeStatsMode_t,
    t.CUDNN_TYPE_REDUCTION_OPERATOR_TYPE: t.cudnnReduceTensorOp_t,
    t.CUDNN_TYPE_TENSOR_REORDERING_MODE: t.cudnnBackendTensorReordering_t,
    t.CUDNN_TYPE_RESAMPLE_MODE: t.cudnnResampleMode_t,
    t.CUDNN_TYPE_PADDING_MODE: t.cudnnPaddingMode_t,
    t.CUDNN_TYPE_SIGNAL_MODE: t.cudnnSignalMode_t,
    t.CUDNN_TYPE_FRACTION: t.cudnnFraction_t,
    t.CUDNN_TYPE_NORM_MODE: t.cudnnBackendNormMode_t,
    t.CUDNN_TYPE_NORM_FWD_PHASE: t.cudnnBackendNormFwdPhase_t,
    t.CUDNN_TYPE_RNG_DISTRIBUTION: t.cudnnRngDistribution_t,
    t.CUDNN_TYPE_MOE_GROUPED_MATMUL_MODE: t.cudnnMoeGroupedMatmulMode_t,
    t.CUDNN_TYPE_RESHAPE_MODE: t.cudnnBackendReshapeMode_t,
    t.CUDNN_TYPE_OPERATIONGRAPH_MODE: t.cudnnBackendOperationGraphMode_t,
    t.CUDNN_TYPE_CUDA_GRAPH_RETENTION: t.cudnnCudaGraphRetention_t,
}
_MAX_ELEMENTS = 1 << 28


def _count(count: Any, name: str) -> int:
    number = as_int(count, name)
    if not 0 <= number <= _MAX_ELEMENTS:
        raise RangeError(f"{name} must be from 0 to {_MAX_ELEMENTS}, not {number}")
    return number


def _elements(given: Any, count: int) -> list[Any]:
    if isinstance(given, str):
        given = given.encode() + b"\0"
    many = isinstance(given, (Sequence, np.ndarray)) and getattr(given, "ndim", 1) > 0
    if many and not isinstance(given, t.cudnnFraction_t):
        elements = list(islice(given, count))
    else:
        elements = [given]
    if len(elements) < count:
        raise ArgumentError(f"arrayOfElements has {len(elements)} values, and the count is {count}")
    return elements[:count]


def _as_c(element: Any, attribute_type: int) -> Any:
    if attribute_type == t.CUDNN_TYPE_VOID_PTR:
        return element or 0 if element is None or type(element) is int else locate(element)[0]
    if attribute_type in (t.CUDNN_TYPE_FLOAT, t.CUDNN_TYPE_DOUBLE):
        if not isinstance(element, (int, float, np.number)):
            raise ArgumentTypeError(f"expected a number, not {type(element).__name__}")
        return element
    if attribute_type not in (t.CUDNN_TYPE_HANDLE, t.CUDNN_TYPE_BACKEND_DESCRIPTOR):
        return as_int(element, "each element")
    kind = kinds.Handle if attribute_type == t.CUDNN_TYPE_HANDLE else kinds.Backend
    if not isinstance(element, Resource) or element._kind is not kind:
        raise ArgumentTypeError(f"expected a {kind.title}, not {element!r:.80}")
    if not element._address:
        raise not_supported("the backend's engines are not supported on the reference device")
    return element._address


def _as_fraction(element: Any) -> tuple[int, ...]:
    """From a `cudnnFraction_t`, a `fractions.Fraction`, an int or a pair."""
    if hasattr(element, "denominator"):
        element = element.numerator, element.denominator
    return marshal.host_ints(element, 2, "the size of a fraction")


def _array(elements: list[Any], attribute_type: int, room: int) -> Any:
    item = ITEMS.get(attribute_type, "i")
    if attribute_type == t.CUDNN_TYPE_FRACTION:
        data = marshal.pack(tuple(part for e in elements for part in _as_fraction(e)), "q")
    else:
        data = marshal.pack(
            tuple(_as_c(e, attribute_type) for e in elements), marshal.item_format(item)
        )
    # With a wrong attribute type, cuDNN may take the items to be wider.
    return ctypes.create_string_buffer(data, 16 * room + 64)


def cudnnBackendCreateDescriptor(descriptorType: int) -> BackendDescriptor:
    """Make an empty backend descriptor of the given type."""
    descriptor = raw.cudnnBackendCreateDescriptor(descriptorType)
    descriptor._type, descriptor._given = type_name(int(descriptorType)), set()
    return descriptor


def cudnnBackendInitialize(descriptor: BackendDescriptor) -> None:
    """Make a backend descriptor empty again."""
    raw.cudnnBackendInitialize(descriptor)
    descriptor._given = set()


def cudnnBackendSetAttribute(
    descriptor: BackendDescriptor,
    attributeName: int,
    attributeType: int,
    elementCount: int,
    arrayOfElements: object,
) -> None:
    """Set an attribute to a sequence, or to one value. The descriptor keeps the objects alive."""
    try:
        kind = as_int(attributeType, "attributeType")
        elements = _elements(arrayOfElements, _count(elementCount, "elementCount"))
        data = _array(elements, kind, len(elements))
        check_elements(as_int(attributeName, "attributeName"), kind, elements, is_read=True)
    except Error as error:
        raise error._within("cudnnBackendSetAttribute") from None
    raw.cudnnBackendSetAttribute(
        descriptor, attributeName, attributeType, elementCount, ctypes.addressof(data)
    )
    if elements and descriptor._given is not None:
        descriptor._given.add(int(attributeName))
    if ITEMS.get(kind) == "Q":
        descriptor._hold(marshal.as_member(t.cudnnBackendAttributeName_t, attributeName), elements)


def cudnnBackendGetAttribute(
    descriptor: BackendDescriptor,
    attributeName: int,
    attributeType: int,
    requestedElementCount: int,
    arrayOfElements: object = None,
) -> Any:
    """A list of up to `requestedElementCount` values; if that is 0, how many there are.

    For descriptors, pass created ones in `arrayOfElements`, and those that were filled come back.
    """
    try:
        kind = as_int(attributeType, "attributeType")
        count = _count(requestedElementCount, "requestedElementCount")
        fills = kind == t.CUDNN_TYPE_BACKEND_DESCRIPTOR
        elements = _elements(arrayOfElements, count) if fills and count else []
        data = _array(elements, kind, count)
        check_elements(as_int(attributeName, "attributeName"), kind, elements, is_read=False)
    except Error as error:
        raise error._within("cudnnBackendGetAttribute") from None
    with _on_its_device(descriptor):
        found = raw.cudnnBackendGetAttribute(
            descriptor, attributeName, attributeType, count, ctypes.addressof(data) if count else 0
        )
    if not count:
        return found
    if fills:
        for element in elements[:found]:
            element._hold("source", descriptor)
            element._given = None
        return elements[:found]
    item = ITEMS.get(kind, "i")
    values = marshal.unpack(data.raw[: min(found, count) * marshal.item_size(item)], item)
    kept = (descriptor._kept or {}).get(attributeName) if item == "Q" else None
    return kept[: len(values)] if kept else values


def cudnnBackendFinalize(descriptor: BackendDescriptor) -> None:
    """Check a descriptor's attributes, and make it usable and read-only."""
    try:
        if isinstance(descriptor, BackendDescriptor):
            check_complete(descriptor)
    except Error as error:
        raise error._within("cudnnBackendFinalize") from None
    with _on_its_device(descriptor):
        raw.cudnnBackendFinalize(descriptor)
    descriptor._given = None


def cudnnBackendPopulateCudaGraph(
    handle: Handle, executionPlan: BackendDescriptor, variantPack: BackendDescriptor, graph: SupportsInt
) -> None:
    """Put a plan's kernels into an empty graph: one of cuda.bindings, or its address.

    The caller keeps the plan and the pack alive for as long as the graph.
    """
    raw.cudnnBackendPopulateCudaGraph(handle, executionPlan, variantPack, _graph_address(graph))


def cudnnBackendUpdateCudaGraph(
    handle: Handle, executionPlan: BackendDescriptor, variantPack: BackendDescriptor, graph: SupportsInt
) -> None:
    """Give a graph that was populated from the plan the pointers of another variant pack."""
    raw.cudnnBackendUpdateCudaGraph(handle, executionPlan, variantPack, _graph_address(graph))


def _graph_address(graph: Any) -> Any:
    return int(graph) if type(graph).__name__ in ("CUgraph", "cudaGraph_t") else graph


def _on_its_device(descriptor: object) -> Any:
    """These calls take no handle, and use the one that the descriptor leads to."""
    waiting, seen = [descriptor], set()
    for thing in waiting:
        if isinstance(thing, HandleBase):
            return thing._locked()
        if isinstance(thing, Resource) and id(thing) not in seen:
            seen.add(id(thing))
            for held in (thing._kept or {}).values():
                waiting += held if isinstance(held, list) else [held]
    return nullcontext()

"""Backend attributes, whose C type is chosen by an argument."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import TYPE_CHECKING, Any, SupportsInt

import numpy as np

from cydnn._calls import marshal
from cydnn._calls.failures import as_refusal, not_supported
from cydnn._calls.families import backend_engines as engines
from cydnn._calls.families.backend import (
    BackendDescriptor,
    check_complete,
    check_elements,
    check_settable,
)
from cydnn._calls.families.backend_records import Record, attribute_name, type_name
from cydnn._calls.families.backend_versions import SINCE
from cydnn._calls.generated import backend as raw
from cydnn._calls.generated import kinds
from cydnn._calls.generated import types as t
from cydnn._calls.handles import HandleBase
from cydnn._calls.resources import Resource
from cydnn._calls.variant_packs import cudnnBackendExecute as cudnnBackendExecute
from cydnn.runtime import libraries
from cydnn.runtime.c_values import plain_int
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, CudnnError, Error, RangeError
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
    many = isinstance(given, (Sequence, np.ndarray, ctypes.Array)) and getattr(given, "ndim", 1) > 0
    if many and not isinstance(given, t.cudnnFraction_t):
        elements = list(islice(given, count))
    else:
        elements = [given]
    if len(elements) < count:
        raise ArgumentError(f"arrayOfElements has {len(elements)} values, and the count is {count}")
    return [plain_int(element) for element in elements[:count]]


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
    return element._address


def _as_fraction(element: Any) -> tuple[int, ...]:
    """From a `cudnnFraction_t`, a `fractions.Fraction`, an int or a pair."""
    if hasattr(element, "denominator"):
        element = element.numerator, element.denominator
    return marshal.host_ints(element, 2, "the size of a fraction")


def _by_value(element: Any) -> Any:
    """A NumPy array's address. Only the plan tells whether its tensor is passed by value."""
    return element.ctypes.data if isinstance(element, np.ndarray) else element


def _c_values(elements: list[Any], attribute_type: int) -> list[Any]:
    if attribute_type == t.CUDNN_TYPE_FRACTION:
        return [_as_fraction(element) for element in elements]
    return [_as_c(element, attribute_type) for element in elements]


def _array(values: list[Any], attribute_type: int, room: int) -> Any:
    if attribute_type == t.CUDNN_TYPE_FRACTION:
        data = marshal.pack(tuple(part for fraction in values for part in fraction), "q")
    else:
        data = marshal.pack(tuple(values), marshal.item_format(ITEMS.get(attribute_type, "i")))
    # With a wrong attribute type, cuDNN may take the items to be wider.
    return ctypes.create_string_buffer(data, 16 * room + 64)


def _recorded(elements: list[Any], values: list[Any], attribute_type: int) -> list[Any]:
    """An attribute's values as a `Record` has them."""
    if attribute_type == t.CUDNN_TYPE_BACKEND_DESCRIPTOR:
        return [element._record for element in elements]
    if attribute_type == t.CUDNN_TYPE_CHAR:  # a plan's JSON is large
        return [bytes(values)]
    if attribute_type == t.CUDNN_TYPE_FLOAT:
        return [float(np.float32(value)) for value in values]
    item = ITEMS.get(attribute_type)
    is_enum = isinstance(item, type) and issubclass(item, marshal.CEnum)
    return [marshal.as_member(item, value) for value in values] if is_enum else values


def _is_emulated(thing: object) -> bool:
    """Whether it is a handle of the reference device, or an open descriptor that leads to one."""
    if isinstance(thing, HandleBase):
        return not thing._address
    return isinstance(thing, BackendDescriptor) and not thing.closed and thing._record.is_emulated


def _named(error: Error, attribute: Any) -> Error:
    """The error of a conversion, with the attribute's name in it."""
    name = attribute_name(attribute) if isinstance(attribute, int) else None
    return error._within(name) if name and name not in str(error) else error


@contextmanager
def _emulating(function: str, descriptor: BackendDescriptor, *, needs_blank: bool) -> Iterator[None]:
    """Stand in for the C function, and refuse as it would."""
    try:
        if descriptor._record.is_final == needs_blank:
            state = "is already" if needs_blank else "is not yet"
            raise ArgumentError(f"the {descriptor._record} {state} finalised")
        yield
    except Error as error:
        raise as_refusal(error)._within(function) from None


def cudnnBackendCreateDescriptor(descriptorType: int) -> BackendDescriptor:
    """Make an empty backend descriptor of the given type."""
    try:
        descriptor = raw.cudnnBackendCreateDescriptor(descriptorType)
    except CudnnError:  # for a type that it does not know, cuDNN says that the host has no memory
        number = int(descriptorType)
        if message := libraries.need_cudnn(SINCE.get(number, 0), str(type_name(number))):
            raise not_supported(message)._within("cudnnBackendCreateDescriptor") from None
        raise
    descriptor._start(Record(type_name(int(descriptorType))), is_blank=True)
    return descriptor


def cudnnBackendInitialize(descriptor: BackendDescriptor) -> None:
    """Make a backend descriptor empty again."""
    raw.cudnnBackendInitialize(descriptor)
    descriptor._start(Record(descriptor._record.kind), is_blank=True)


def cudnnBackendSetAttribute(
    descriptor: BackendDescriptor,
    attributeName: int,
    attributeType: int,
    elementCount: int,
    arrayOfElements: object,
) -> None:
    """Set an attribute to a sequence, or to one value. The descriptor keeps the objects alive."""
    try:
        attribute, kind = as_int(attributeName, "attributeName"), as_int(attributeType, "attributeType")
        elements = _elements(arrayOfElements, _count(elementCount, "elementCount"))
        is_data = (attribute, kind) == (t.CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, t.CUDNN_TYPE_VOID_PTR)
        values = _c_values([*map(_by_value, elements)] if is_data else elements, kind)
        data = _array(values, kind, len(values))
        check_elements(attribute, kind, elements, is_read=True)
    except Error as error:
        raise _named(error, attributeName)._within("cudnnBackendSetAttribute") from None
    holds_objects = ITEMS.get(kind) == "Q"
    is_emulated = holds_objects and any(map(_is_emulated, elements))
    is_open = isinstance(descriptor, BackendDescriptor) and not descriptor.closed
    if is_open and (is_emulated or (_is_emulated(descriptor) and descriptor._record.is_final)):
        with _emulating(
            f"cudnnBackendSetAttribute: {attribute_name(attribute)}", descriptor, needs_blank=True
        ):
            check_settable(descriptor._record, attribute, kind, len(elements))
        descriptor._record.is_emulated = True
    else:
        raw.cudnnBackendSetAttribute(
            descriptor, attributeName, attributeType, elementCount, ctypes.addressof(data)
        )
    if key := descriptor._record.key_of(attribute):
        descriptor._record.attributes[key] = _recorded(elements, values, kind)
    descriptor._binding = None
    if holds_objects:
        descriptor._hold(marshal.as_member(t.cudnnBackendAttributeName_t, attribute), elements)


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
        attribute, kind = as_int(attributeName, "attributeName"), as_int(attributeType, "attributeType")
        count = _count(requestedElementCount, "requestedElementCount")
        fills = kind == t.CUDNN_TYPE_BACKEND_DESCRIPTOR
        elements = _elements(arrayOfElements, count) if fills and count else []
        data = _array(_c_values(elements, kind), kind, count)
        check_elements(attribute, kind, elements, is_read=False)
    except Error as error:
        raise _named(error, attributeName)._within("cudnnBackendGetAttribute") from None
    item = ITEMS.get(kind, "i")
    is_emulated = isinstance(descriptor, BackendDescriptor) and _is_emulated(descriptor)
    if is_emulated:
        with _emulating("cudnnBackendGetAttribute", descriptor, needs_blank=False):
            c_type = marshal.as_member(t.cudnnBackendAttributeType_t, kind)
            values = engines.answer(descriptor._record, attribute, c_type)
        found = len(values)
    else:
        with _on_its_device(descriptor):
            found = raw.cudnnBackendGetAttribute(
                descriptor, attributeName, attributeType, count, ctypes.addressof(data) if count else 0
            )
    if not count:
        return found
    if fills:
        for index, element in enumerate(elements[:found]):
            element._hold("source", descriptor)
            record = values[index] if is_emulated else _filled(element, descriptor, attribute, index)
            element._start(record.as_filled(is_emulated), is_blank=False)
        return elements[:found]
    if not is_emulated:
        values = marshal.unpack(data.raw[: min(found, count) * marshal.item_size(item)], item)
    kept = (descriptor._kept or {}).get(attributeName) if item == "Q" else None
    return (kept or values)[: min(len(values), count)]


def _filled(
    element: BackendDescriptor, source: BackendDescriptor, attribute: int, index: int
) -> Record:
    """What we know of a descriptor that cuDNN has filled: what was set, or else only its graph."""
    known = source._record.all(source._record.key_of(attribute) or "")
    if index < len(known) and isinstance(known[index], Record):
        record: Record = known[index]
        return record
    graph = source._record.graph()
    return Record(element._record.kind, operation_graph=[graph] if graph else [])


def cudnnBackendFinalize(descriptor: BackendDescriptor) -> None:
    """Check a descriptor's attributes, and make it usable and read-only."""
    try:
        if isinstance(descriptor, BackendDescriptor):
            check_complete(descriptor)
    except Error as error:
        raise error._within("cudnnBackendFinalize") from None
    if isinstance(descriptor, BackendDescriptor) and _is_emulated(descriptor):
        if not descriptor._record.is_filled:
            with _emulating("cudnnBackendFinalize", descriptor, needs_blank=True):
                engines.finalize(descriptor._record)
    else:
        with _on_its_device(descriptor):
            raw.cudnnBackendFinalize(descriptor)
    descriptor._record.is_final, descriptor._is_blank = True, False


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

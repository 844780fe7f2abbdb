"""A record of cudnnBackendExecute, as the descriptors of its plan and the call that runs it.

The record shows the whole plan, but for a few attributes. Those come from the records of
cudnnBackendSetAttribute, which cannot serve alone since they do not say which descriptor they set.
"""

from __future__ import annotations

import re
from collections import Counter

from cydnn._calls.generated import types as t
from cydnn.cli.readers.log import graphs
from cydnn.cli.readers.log.entries import DAMAGED, Entry, Unreadable
from cydnn.cli.readers.log.graphs import Descriptor, Execution, Tensor
from cydnn.cli.replay import attributes, terms
from cydnn.cli.replay.attributes import Setting
from cydnn.cli.replay.terms import HANDLE, Buffer, Definition, Form, Invocation, Term, Workspace

EXECUTE = "cudnnBackendExecute"
# The attributes that a descriptor's entry does not show, or not always.
UNSHOWN = (
    "TENSOR_VECTOR_COUNT TENSOR_VECTORIZED_DIMENSION TENSOR_REORDERING_MODE TENSOR_CONSTANT_VALUE "
    "TENSOR_RAGGED_OFFSET_MULTIPLIER POINTWISE_AXIS POINTWISE_ELU_ALPHA POINTWISE_SOFTPLUS_BETA "
    "POINTWISE_SWISH_BETA MATMUL_PADDING_VALUE REDUCTION_IS_DETERMINISTIC OPERATION_RESHAPE_MODE"
)
_MAX_REMEMBERED = 65_536
_POSITIVE = re.compile("var|epsilon|inv_?std")
# Fields that hold these values were not set, and an older cuDNN may not have their attributes.
_DEFAULTS = {
    "subgraphInputUid": -1,
    "subgraphOutputUid": -1,
    "maxTotalSeqLenQ": -1,
    "maxTotalSeqLenKV": -1,
    "inplaceIndex": -1,
    "normalDistMean": -1,
    "normalDistStdDev": -1,
    "uniformMax": -1,
    "uniformMin": -1,
    "bernoulliProbability": -1,
    "dropoutProbability": 0,
    "unfuseFma": False,
    "statsLog2": False,
}


def _identity(thing: Tensor | Descriptor | Entry) -> str:
    """What the log shows of a descriptor both when it is finalised and when it is run."""
    if isinstance(thing, Tensor):
        return repr((thing.uid, thing.data_type, thing.shape))
    if isinstance(thing, Entry):
        return repr(thing.text)
    return " ".join([thing.kind, *(_identity(field) for _, field in thing.fields)])


class Unshown:
    """The settings of `UNSHOWN`, by the descriptor that a thread finalised next."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[bytes, str], list[Setting]] = {}
        self._settings: dict[str, list[Setting]] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting or self._settings)

    def set(self, thread: bytes, record: Entry) -> None:
        """Note a record of cudnnBackendSetAttribute."""
        name = terms.member("cudnnBackendAttributeName_t", record.at("attributeName").value)
        c_type = terms.member("cudnnBackendAttributeType_t", record.at("attributeType").value)
        elements = [entry for entry in record.entries if entry.name.startswith("[")]
        values = [value for entry in elements for value in attributes.values_of(c_type, entry)]
        if len(self._waiting) < _MAX_REMEMBERED and values:
            waiting = self._waiting.setdefault((thread, record.at("descriptor").type), [])
            waiting[:] = [
                *(setting for setting in waiting if setting[0] != name),
                (name, c_type, values),
            ]

    def finalize(self, thread: bytes, record: Entry) -> bool:
        """Note a record of cudnnBackendFinalize, and tell whether that changed anything."""
        entry = record.at("descriptor")
        settings = self._waiting.pop((thread, entry.type), [])
        is_tensor = graphs.kind_of(entry) == "TENSOR"
        finalised = graphs.tensor_of(entry) if is_tensor else graphs.descriptor_of(entry)
        identity = _identity(finalised)
        changes = [self._remember(identity, settings)]
        # Parts that differ only in these settings look alike, so each operation keeps its own.
        for _, part in finalised.fields if isinstance(finalised, Descriptor) else ():
            if isinstance(part, Descriptor):
                changes.append(self._remember(_identity(part) + identity, self.of(part)))
        return any(changes)

    def _remember(self, identity: str, settings: list[Setting]) -> bool:
        before = self._settings.pop(identity, [])
        if settings and len(self._settings) < _MAX_REMEMBERED:
            self._settings[identity] = settings
        return settings != before

    def of(self, thing: Tensor | Descriptor, within: Descriptor | None = None) -> list[Setting]:
        """The settings of a descriptor, or of a part of an operation."""
        return self._settings.get(_identity(thing) + (_identity(within) if within else ""), [])


def _constant(name: str) -> int:
    """A member of one of the tables' enums, by the log's name for it."""
    if not isinstance(found := getattr(t, name, None), t.CEnum):
        raise Unreadable("skipped a graph with an operation or a knob that is newer than cydnn")
    return found


def _is_blank(descriptor: Descriptor) -> bool:
    """Whether it is an optional operation or graph inside another, and was not given."""
    return descriptor.kind.startswith("OPERATION") and not descriptor.tensors()


class _Plan:
    """The definitions of one plan's descriptors."""

    def __init__(self, unshown: Unshown) -> None:
        self._unshown = unshown
        self.tensors: dict[int, tuple[str, Tensor]] = {}  # with their stems, by uid
        self.notes: set[str] = set()

    def tensor(self, stem: str, tensor: Tensor) -> Definition:
        stem = self.tensors.setdefault(tensor.uid, (stem, tensor))[0]
        more: list[Term] = [*self._unshown.of(tensor)]
        if tensor.ragged_offsets:
            offsets = self.tensor("offsets", tensor.ragged_offsets)
            more.append(
                (t.CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC, t.CUDNN_TYPE_BACKEND_DESCRIPTOR, [offsets])
            )
        data_type = terms.member("cudnnDataType_t", tensor.data_type)
        arguments: list[Term] = [tensor.uid, data_type, [*tensor.shape], [*tensor.strides]]
        flags = {"virtual": tensor.is_virtual, "by_value": tensor.is_by_value}
        keywords: dict[str, Term] = {name: True for name, is_set in flags.items() if is_set}
        return Definition(
            f"{stem}_tensor", Invocation("tensor", [*arguments, tensor.alignment, *more], keywords)
        )

    def descriptor(self, descriptor: Descriptor, within: Descriptor | None = None) -> Definition:
        kind = descriptor.kind
        c_kind = _constant(f"CUDNN_BACKEND_{kind}_DESCRIPTOR")
        settings: dict[Term, Setting] = {}
        for name, field in descriptor.fields:
            if isinstance(field, Descriptor) and _is_blank(field):
                continue
            if isinstance(field, Entry) and field.value in (None, _DEFAULTS.get(name)):
                continue
            attribute = attributes.attribute_of(kind, name)
            if isinstance(field, Entry):
                settings[attribute] = attributes.setting_of(attribute, field)
                continue
            if isinstance(field, Tensor):
                part = self.tensor(attributes.stem_of(attribute, kind), field)
            else:
                part = self.descriptor(field, descriptor)
            earlier = settings[attribute][2] if attribute in settings else []
            settings[attribute] = attribute, t.CUDNN_TYPE_BACKEND_DESCRIPTOR, [*earlier, part]
        if kind == "OPERATIONGRAPH":
            settings[HANDLE] = t.CUDNN_ATTR_OPERATIONGRAPH_HANDLE, t.CUDNN_TYPE_HANDLE, [HANDLE]
        settings |= {setting[0]: setting for setting in self._unshown.of(descriptor, within)}
        stem = kind.lower().removeprefix("operation_")
        stem += "_op" if kind.startswith("OPERATION_") else "_desc"
        return Definition(stem, Invocation("descriptor", [c_kind, *settings.values()]))

    def pointer(self, uid: int, slot: int | None) -> Term:
        """What the variant pack has for a tensor."""
        if uid not in self.tensors:
            raise Unreadable("skipped a graph with a tensor that the log does not describe")
        if slot is None:
            return None
        stem, tensor = self.tensors[uid]
        extent = terms.extent_of(tensor.data_type, tensor.shape, tensor.strides)
        if tensor.is_by_value:
            value = tensor.value
            if not isinstance(value, (int, float)):
                self.notes.add(
                    "the log does not show a number that is passed by value, so it is made up"
                )
                value = 1e-5 if "epsilon" in stem else 1
            return Definition(stem, Invocation("on_host", [value, extent.dtype]))
        for name, _, values in self._unshown.of(tensor):
            if name == t.CUDNN_ATTR_TENSOR_VECTOR_COUNT and isinstance(lanes := values[0], int):
                extent = terms.bounded(extent._replace(size=extent.size * lanes))
        if extent.dtype in ("int32", "int64"):
            self.notes.add("a graph's int32 and int64 tensors are zeros, since they may be indices")
            return Buffer(stem, slot, extent, "zeros")
        return Buffer(stem, slot, extent, "positive" if _POSITIVE.search(stem) else "random")


def _summary(execution: Execution, plan: _Plan) -> str:
    kinds = Counter(op.kind.removeprefix("OPERATION_").lower() for op in execution.operations)
    words = [" + ".join(kind if n == 1 else f"{n} {kind}" for kind, n in kinds.items())]
    stored = [pair for pair in plan.tensors.values() if not (pair[1].is_virtual or pair[1].is_by_value)]
    words += [f"{stem} {terms.shape_text(tensor.shape)}" for stem, tensor in stored[:3]]
    words += [terms.element_of(tensor.data_type)[0] for _, tensor in stored[:1]]
    return ", ".join([*words, f"engine {execution.engine}"])


def form_of(record: Entry, unshown: Unshown) -> Form:
    """The call that a record shows."""
    execution, plan = graphs.execution_of(record), _Plan(unshown)
    if not execution.operations:
        raise Unreadable("skipped a plan whose graph is not in the log")
    if not all(operation.tensors() for operation in execution.operations):
        raise Unreadable(DAMAGED)
    if graphs.complete_selections(execution):
        plan.notes.add("the log does not show a BINARY_SELECT's second input, so it is inferred")
    operations: list[Term] = [plan.descriptor(operation) for operation in execution.operations]
    knobs: dict[Term, Term] = {_constant(name): value for name, value in execution.knobs.items()}
    made = Invocation(
        "execution_plan", [HANDLE, operations], {"engine": execution.engine, "knobs": knobs}
    )
    pointers: dict[Term, Term] = {uid: plan.pointer(uid, at) for uid, at in execution.addresses.items()}
    planned = Definition("plan", made)
    pack = Invocation("variant_pack", [pointers, Workspace(Invocation("workspace_size", [planned]))])
    return Form(
        EXECUTE,
        Invocation(EXECUTE, [HANDLE, planned, pack]),
        _summary(execution, plan),
        tuple(sorted(plan.notes)),
        tuple(term for term in pointers.values() if isinstance(term, Buffer)),
    )

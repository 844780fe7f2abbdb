"""The reference device's one engine: the descriptors from the operation graph to the plan.

cuDNN cannot finalise these without a GPU, so their records answer for them.
"""

from __future__ import annotations

from typing import Any

from cydnn._calls.failures import not_supported
from cydnn._calls.families.backend_operations import unsupported
from cydnn._calls.families.backend_programs import Program
from cydnn._calls.families.backend_records import Record, attribute_name
from cydnn._calls.families.common import REFERENCE_WORKSPACE
from cydnn._calls.generated import types as t
from cydnn.runtime.errors import ArgumentError

_INT64, _DESCRIPTOR = t.CUDNN_TYPE_INT64, t.CUDNN_TYPE_BACKEND_DESCRIPTOR

# The attributes that each type cannot be finalised without.
NEEDED: dict[str | None, str] = {
    "TENSOR": "data_type dimensions strides unique_id byte_alignment",
    "CONVOLUTION": "comp_type spatial_dims dilations filter_strides pre_paddings post_paddings",
    "POINTWISE": "mode math_prec",
    "OPERATION_CONVOLUTION_FORWARD": "conv_desc x w y",
    "OPERATION_CONVOLUTION_BACKWARD_DATA": "conv_desc dx w dy",
    "OPERATION_CONVOLUTION_BACKWARD_FILTER": "conv_desc x dw dy",
    "OPERATION_MATMUL": "desc adesc bdesc cdesc",
    "OPERATION_POINTWISE": "pw_descriptor",
    "OPERATION_REDUCTION": "desc xdesc ydesc",
    "OPERATIONGRAPH": "ops",
    "ENGINEHEUR": "operation_graph mode",
    "ENGINE": "operation_graph global_index",
    "ENGINECFG": "engine",
    "EXECUTION_PLAN": "engine_config",
    "VARIANT_PACK": "unique_ids data_pointers",
}

# What may be read: its C type, and its values unless it was set.
_ANSWERS: dict[int, tuple[int, list[Any]]] = {
    t.CUDNN_ATTR_OPERATIONGRAPH_HANDLE: (t.CUDNN_TYPE_HANDLE, []),
    t.CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT: (_INT64, [1]),
    t.CUDNN_ATTR_ENGINEHEUR_MODE: (t.CUDNN_TYPE_HEUR_MODE, []),
    t.CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH: (_DESCRIPTOR, []),
    t.CUDNN_ATTR_ENGINEHEUR_RESULTS: (_DESCRIPTOR, []),
    t.CUDNN_ATTR_ENGINE_OPERATION_GRAPH: (_DESCRIPTOR, []),
    t.CUDNN_ATTR_ENGINE_GLOBAL_INDEX: (_INT64, []),
    t.CUDNN_ATTR_ENGINE_KNOB_INFO: (_DESCRIPTOR, []),
    t.CUDNN_ATTR_ENGINE_LAYOUT_INFO: (_DESCRIPTOR, []),
    t.CUDNN_ATTR_ENGINE_NUMERICAL_NOTE: (t.CUDNN_TYPE_NUMERICAL_NOTE, []),
    t.CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE: (t.CUDNN_TYPE_BEHAVIOR_NOTE, []),
    t.CUDNN_ATTR_ENGINECFG_ENGINE: (_DESCRIPTOR, []),
    t.CUDNN_ATTR_ENGINECFG_INTERMEDIATE_INFO: (_DESCRIPTOR, []),
    t.CUDNN_ATTR_ENGINECFG_KNOB_CHOICES: (_DESCRIPTOR, []),
    t.CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE: (_INT64, [REFERENCE_WORKSPACE]),
    t.CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED: (t.CUDNN_TYPE_INT32, [0]),
    t.CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE: (t.CUDNN_TYPE_KNOB_TYPE, []),
    t.CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE: (_INT64, []),
    t.CUDNN_ATTR_EXECUTION_PLAN_HANDLE: (t.CUDNN_TYPE_HANDLE, []),
    t.CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG: (_DESCRIPTOR, []),
    t.CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE: (_INT64, [REFERENCE_WORKSPACE]),
    t.CUDNN_ATTR_EXECUTION_PLAN_COMPUTED_INTERMEDIATE_UIDS: (_INT64, []),
    t.CUDNN_ATTR_EXECUTION_PLAN_RUN_ONLY_INTERMEDIATE_UIDS: (_INT64, []),
}


def check_owner(record: Record, attribute: int) -> str:
    """The end of an attribute's name, if it is one of this descriptor's."""
    key = record.key_of(attribute)
    if key is None:
        raise ArgumentError(f"{attribute_name(attribute)} is not an attribute of a {record}")
    return key


def check_needed(record: Record) -> None:
    """Refuse a descriptor that lacks an attribute."""
    missing = [
        record.name_of(key) for key in NEEDED.get(record.kind, "").split() if not record.all(key)
    ]
    if missing:
        raise ArgumentError(f"the {record} has no {' and no '.join(missing)}")


def finalize(record: Record) -> None:
    """Any engine's number and any knobs are taken, so that a choice made on a GPU runs here too."""
    check_needed(record)
    if record.kind == "OPERATIONGRAPH":
        record.program = Program(record)
    elif record.kind == "ENGINEHEUR":
        graph = record.all("operation_graph")
        engine = Record("ENGINE", is_emulated=True, operation_graph=graph, global_index=[0])
        record.attributes["results"] = [Record("ENGINECFG", is_emulated=True, engine=[engine])]
    elif record.kind == "ENGINE" and record.one("global_index") < 0:
        raise ArgumentError(f"{record.name_of('global_index')} is {record.one('global_index')}")
    elif record.kind == "EXECUTION_PLAN":
        program_of(record)


def program_of(plan: Record) -> Program:
    """What a plan runs."""
    graph = plan.graph()
    if graph is None or graph.program is None:
        raise not_supported(
            "the reference device runs only a plan whose graph has one of its handles as "
            "CUDNN_ATTR_OPERATIONGRAPH_HANDLE"
        )
    program: Program = graph.program
    return program


def answer(record: Record, attribute: int, c_type: int) -> list[Any]:
    """The values of a finalised descriptor's attribute."""
    key = check_owner(record, attribute)
    if attribute not in _ANSWERS:
        raise unsupported(record, key, ", to be read,")
    wanted, values = _ANSWERS[attribute]
    if c_type != wanted:
        raise ArgumentError(f"{attribute_name(attribute)} is read as {wanted!r}, not as {c_type!r}")
    return record.all(key) or values

"""Execution plans and variant packs of the backend API."""

import cydnn
from cydnn._backend import attributes
from cydnn.capi import *
from cydnn.tuning.ways import Terms


def variant_pack(plan, *arrays):
    (size,) = attributes.values(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)
    pack = cudnnBackendCreateDescriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
    for name, c_type, values in (
        (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, range(1, len(arrays) + 1)),
        (CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, arrays),
        (CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, [cydnn.empty(size + 1, "uint8")]),
    ):
        cudnnBackendSetAttribute(pack, name, c_type, len(values), values)
    cudnnBackendFinalize(pack)
    return pack


def native_plan(handle, case):
    """A plan that can fill a CUDA graph, for a convolution in float16 NHWC."""
    problem = cydnn.ConvolutionProblem.of(case.x_desc.shape, case.w_desc.shape, "float16", "NHWC")

    def is_native(configuration):
        (engine,) = attributes.children(configuration, CUDNN_ATTR_ENGINECFG_ENGINE, "ENGINE", 1)
        notes = attributes.values(engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE, 9)
        return CUDNN_BEHAVIOR_NOTE_SUPPORTS_CUDA_GRAPH_NATIVE_API in notes

    offered = (found.descriptor for found in problem._graph(handle, Terms()).suggestions())
    return attributes.make(
        "EXECUTION_PLAN", handle=handle, engine_config=next(filter(is_native, offered))
    )

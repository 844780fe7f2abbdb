"""Raw backend programs, from their operations to a plan and its variant pack."""

from unittest import mock

import numpy as np

import cydnn
from cydnn._backend import attributes, tensors
from cydnn._backend.attributes import make
from cydnn.capi import *
from cydnn.runtime.layouts import Layout
from support import graphs


def tensor(uid, shape, dtype="float32", format="NCHW", alignment=16, **flags):
    return tensors.tensor(Layout.packed(dtype, shape, format), uid - 1, alignment, **flags)


def plan_of(handle, *operations):
    """The first of the heuristics' plans that can be built."""
    graph = make("OPERATIONGRAPH", handle=handle, ops=operations)
    for mode in CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK:
        heuristics = make("ENGINEHEUR", operation_graph=graph, mode=mode)
        for configuration in attributes.children(
            heuristics, CUDNN_ATTR_ENGINEHEUR_RESULTS, "ENGINECFG"
        ):
            try:
                return make("EXECUTION_PLAN", handle=handle, engine_config=configuration)
            except cydnn.NotSupportedError:
                continue
    raise AssertionError("no engine takes the graph")


def fill_pack(pack, arrays, workspace):
    """`arrays` are by uid."""
    for name, c_type, values in (
        (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, list(arrays)),
        (CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, list(arrays.values())),
        (CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, [workspace]),
    ):
        cudnnBackendSetAttribute(pack, name, c_type, len(values), values)
    cudnnBackendFinalize(pack)
    return pack


def workspace_of(plan):
    (size,) = attributes.values(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)
    return cydnn.empty(size + 1, "uint8")


def pack_of(plan, arrays):
    return fill_pack(attributes.blank("VARIANT_PACK"), arrays, workspace_of(plan))


def convolution(direction, x, w, y, pre=(0, 0), post=(0, 0), stride=(1, 1), dilation=(1, 1), **scalars):
    """`direction` is FORWARD, BACKWARD_DATA or BACKWARD_FILTER."""
    conv = make(
        "CONVOLUTION",
        comp_type=CUDNN_DATA_FLOAT,
        conv_mode=CUDNN_CROSS_CORRELATION,
        spatial_dims=2,
        pre_paddings=pre,
        post_paddings=post,
        dilations=dilation,
        filter_strides=stride,
    )
    names = {"FORWARD": "x w y", "BACKWARD_DATA": "dx w dy", "BACKWARD_FILTER": "x dw dy"}[direction]
    kind = f"OPERATION_CONVOLUTION_{direction}"
    scalars = {name: np.float32(value) for name, value in ({"alpha": 1, "beta": 0} | scalars).items()}
    operands = dict(zip(names.split(), (x, w, y), strict=True))
    return make(kind, kind.replace("BACKWARD", "BWD"), conv_desc=conv, **scalars, **operands)


def raw_program(handle, operations, values):
    """A plan of the descriptors that a GPU gets for a graph; its arrays by uid; and its outputs."""
    with mock.patch("cydnn.tuning.graph.LoweredGraph", lambda *parts: parts):
        _, lowered, _, constants = operations.problem.lowered(handle, 16)
    if handle.device == "cpu":
        lowered.reverse()  # a graph's operations may come in any order
    inputs, outputs = graphs.on_device(operations, values)
    return plan_of(handle, *lowered), dict(enumerate([*inputs, *outputs, *constants], 1)), outputs


def sample_plans(handle):
    """A small graph and a large one, each as a plan and its arrays."""
    names = {"convolution": "convolution_bias_relu", "attention": "causal_attention_with_a_bias"}
    return {label: raw_program(handle, *graphs.build(name))[:2] for label, name in names.items()}

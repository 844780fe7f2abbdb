"""The helpers that a script may need. Each script has a copy of those that it uses."""
# ruff: noqa: F403, F405

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import ml_dtypes  # noqa: F401 (it gives NumPy bfloat16 and float8)
import numpy as np

import cydnn
from cydnn.capi import *

rng = np.random.default_rng(0)


def on_device(values: np.ndarray, dtype: str) -> cydnn.DeviceArray:
    values = values.astype(dtype)
    memory = cudaMalloc(values.nbytes, dtype)
    cudaMemcpy(memory, values, values.nbytes, cudaMemcpyHostToDevice)
    return memory


def random(count: int, dtype: str) -> cydnn.DeviceArray:
    if "float" not in dtype:
        return on_device(rng.integers(0, 2, count, "uint8"), dtype)
    return on_device(rng.random(count, "float32") - 0.5, dtype)


def positive(count: int, dtype: str) -> cydnn.DeviceArray:
    return on_device(1 - rng.random(count, "float32") / 2, dtype)


def zeros(count: int, dtype: str) -> cydnn.DeviceArray:
    return on_device(np.zeros(count, dtype), dtype)


def ints(values: list[int]) -> cydnn.DeviceArray:
    return on_device(np.array(values), "int32")


def labels(count: int, classes: int) -> list[int]:
    """Each class but the blank, in turn."""
    return [1 + index % max(classes - 1, 1) for index in range(count)]


def on_host(value: float, dtype: str) -> np.ndarray:
    """The number of a tensor that is passed by value."""
    return np.array([value]).astype(dtype)


def workspace_bytes(handle: cudnnHandle_t, logged: int) -> int:
    """The log's size, except on the reference device, which asks for some in each convolution."""
    return 256 if handle.device == "cpu" else logged


def rnn_spaces(
    handle: cudnnHandle_t,
    rnn: cudnnRNNDescriptor_t,
    mode: int,
    x: cudnnRNNDataDescriptor_t,
    logged: list[int],
) -> list[int]:
    """The log's sizes of the workspace and the reserve, or more where this device needs more."""
    return list(map(max, logged, cudnnGetRNNTempSpaceSizes(handle, rnn, mode, x)))


@contextlib.contextmanager
def refusal() -> Iterator[None]:
    """Go on after an error, as the program did."""
    try:
        yield
    except cydnn.Error as error:
        print("As in the log:", error, file=sys.stderr)


def descriptor(kind: int, *attributes: tuple[int, int, list[Any]]) -> cudnnBackendDescriptor_t:
    """A finalised backend descriptor. Each attribute is its name, its type and its values."""
    made = cudnnBackendCreateDescriptor(kind)
    for name, c_type, values in attributes:
        cudnnBackendSetAttribute(made, name, c_type, len(values), values)
    cudnnBackendFinalize(made)
    return made


def tensor(
    uid: int,
    data_type: int,
    shape: list[int],
    strides: list[int],
    alignment: int,
    *more: tuple[int, int, list[Any]],
    virtual: bool = False,
    by_value: bool = False,
) -> cudnnBackendDescriptor_t:
    return descriptor(
        CUDNN_BACKEND_TENSOR_DESCRIPTOR,
        (CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, [uid]),
        (CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, [data_type]),
        (CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, shape),
        (CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, strides),
        (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, [alignment]),
        (CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, [virtual]),
        (CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, [by_value]),
        *more,
    )


def configuration(
    graph: cudnnBackendDescriptor_t, engine: int, knobs: dict[int, int]
) -> cudnnBackendDescriptor_t:
    chosen = descriptor(
        CUDNN_BACKEND_ENGINE_DESCRIPTOR,
        (CUDNN_ATTR_ENGINE_OPERATION_GRAPH, CUDNN_TYPE_BACKEND_DESCRIPTOR, [graph]),
        (CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, [engine]),
    )
    choices = [
        descriptor(
            CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR,
            (CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE, [knob]),
            (CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, CUDNN_TYPE_INT64, [value]),
        )
        for knob, value in knobs.items()
    ]
    attributes = [(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, [chosen])]
    if choices:
        attributes.append((CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, CUDNN_TYPE_BACKEND_DESCRIPTOR, choices))
    return descriptor(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, *attributes)


def suggestions(graph: cudnnBackendDescriptor_t) -> Iterator[cudnnBackendDescriptor_t]:
    """The configurations of cuDNN's heuristics, best first."""
    for mode in CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK:
        heuristics = descriptor(
            CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
            (CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, CUDNN_TYPE_BACKEND_DESCRIPTOR, [graph]),
            (CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, [mode]),
        )
        results = heuristics, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR
        if count := cudnnBackendGetAttribute(*results, 0):
            kinds = [CUDNN_BACKEND_ENGINECFG_DESCRIPTOR] * count
            yield from cudnnBackendGetAttribute(
                *results, count, [*map(cudnnBackendCreateDescriptor, kinds)]
            )


def execution_plan(
    handle: cudnnHandle_t, operations: list[Any], engine: int, knobs: dict[int, int]
) -> cudnnBackendDescriptor_t:
    """A plan of the log's engine. Another GPU or cuDNN may lack that, and then gets its own choice."""
    graph = descriptor(
        CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
        (CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, [handle]),
        (CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, operations),
    )

    def planned(configured: cudnnBackendDescriptor_t) -> cudnnBackendDescriptor_t:
        return descriptor(
            CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
            (CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, [handle]),
            (CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_TYPE_BACKEND_DESCRIPTOR, [configured]),
        )

    try:
        return planned(configuration(graph, engine, knobs))
    except cydnn.Error as error:
        print(f"Engine {engine} of the log is refused, so another is used: {error}", file=sys.stderr)
        for suggested in suggestions(graph):
            with contextlib.suppress(cydnn.CudnnError):
                return planned(suggested)
        raise


def workspace_size(plan: cudnnBackendDescriptor_t) -> int:
    attribute = CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE
    return int(cudnnBackendGetAttribute(plan, attribute, CUDNN_TYPE_INT64, 1)[0])


def variant_pack(arrays: dict[int, Any], workspace: cydnn.DeviceArray) -> cudnnBackendDescriptor_t:
    """From each tensor's array, by its uid. A NumPy array is a number on the host."""
    return descriptor(
        CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
        (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, list(arrays)),
        (CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, list(arrays.values())),
        (CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, [workspace]),
    )

"""Execution plans that cuDNN compiled, kept on disk as the JSON that it gives for them."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from typing import Any

from cydnn._backend.attributes import blank, values
from cydnn._calls.generated import backend as raw
from cydnn._calls.generated import cudnn as c
from cydnn.runtime import compiler, devices, libraries
from cydnn.runtime.errors import CudnnError

_JSON, _CHAR = c.CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, c.CUDNN_TYPE_CHAR


def key_of(handle: Any, graph: Any, engine: object) -> object:
    """All that a compiled plan depends on."""
    gpu = devices.properties(handle.stream._ordinal)
    model = gpu.name, gpu.capability, gpu.multiprocessors
    build = libraries.cudnn_version(), c.cudnnGetCudartVersion()
    return "plan", model, build, graph._digest, engine


def load(handle: Any, key: object) -> Any:
    """The plan's descriptor; or None if there is none, or cuDNN does not take it."""
    text = compiler.stored(key)
    if text is None:
        return None
    plan, data = blank("EXECUTION_PLAN"), ctypes.create_string_buffer(text)
    with suppress(CudnnError), handle._locked():
        c.cudnnBackendSetAttribute(
            plan, c.CUDNN_ATTR_EXECUTION_PLAN_HANDLE, c.CUDNN_TYPE_HANDLE, 1, handle
        )
        # `capi` would convert each character on its own.
        raw.cudnnBackendSetAttribute(plan, _JSON, _CHAR, len(text), ctypes.addressof(data))
        c.cudnnBackendFinalize(plan)
        return plan
    return None


def save(handle: Any, key: object, plan: Any) -> None:
    """Keep a plan, if plans are kept and its engine can write it down."""
    if not compiler.cache_folder():
        return
    with suppress(CudnnError), handle._locked():
        data = ctypes.create_string_buffer(values(plan, _JSON, _CHAR, 0))
        length = raw.cudnnBackendGetAttribute(plan, _JSON, _CHAR, len(data), ctypes.addressof(data))
        compiler.store(key, data.raw[:length])

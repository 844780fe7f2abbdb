"""Statuses, their texts, and versions."""

from __future__ import annotations

import ctypes

from cydnn._calls.generated.cudart import *  # noqa: F403
from cydnn._calls.generated.cudart import cudaError_t
from cydnn._calls.generated.cudnn import cudnnGetCudartVersion
from cydnn.capi.cuda._arguments import c_function, count_of, last_error, on_reference
from cydnn.runtime import driver, libraries

# The release whose headers these names follow, as 1000 * major + 10 * minor.
CUDA_VERSION = CUDART_VERSION = 13050
cudaError = cudaError_t


def _text(function: str, error: cudaError_t | int | None) -> str:
    if error is None or isinstance(error, bool):  # the result of a call, or of a query
        error = cudaError_t.cudaErrorNotReady if error is False else cudaError_t.cudaSuccess
    number = count_of(error, "error", -(1 << 31), (1 << 31) - 1)
    prototype = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int)
    return str(prototype(libraries.load("cudart").address(function))(number).decode())


@c_function
def cudaGetErrorString(error: cudaError_t | int | None) -> str:
    """What the status `error` means, in the runtime's own words."""
    return _text("cudaGetErrorString", error)


@c_function
def cudaGetErrorName(error: cudaError_t | int | None) -> str:
    """The name of the status `error`."""
    return _text("cudaGetErrorName", error)


def cudaPeekAtLastError() -> cudaError_t:
    """The status of the last runtime call that raised on this thread, or `cudaSuccess`."""
    return last_error.status


def cudaGetLastError() -> cudaError_t:
    """`cudaPeekAtLastError`, after which the status is `cudaSuccess` again."""
    status, last_error.status = last_error.status, cudaError_t.cudaSuccess
    return status


@c_function
def cudaRuntimeGetVersion() -> int:
    """The version of the runtime that is linked into the loaded cuDNN, in the form of 13050."""
    return cudnnGetCudartVersion()


@c_function
def cudaDriverGetVersion() -> int:
    """The latest CUDA that the driver supports, or 0 with no GPU. The reference device has cuDNN's."""
    if on_reference():
        return cudaRuntimeGetVersion()
    return 0 if driver.unusable() else int(driver.call(None, "cuDriverGetVersion"))

"""Turns a failing status of one of NVIDIA's libraries into an exception that says why."""

from __future__ import annotations

import re
import threading

from cydnn._calls.generated import types
from cydnn._calls.marshal import as_member
from cydnn.runtime import errors, libraries

_CATEGORIES = {
    1: errors.NotInitializedError,
    2: errors.BadParamError,
    3: errors.NotSupportedError,
    4: errors.InternalError,
    5: errors.ExecutionFailedError,
}
_ALLOCATION = (
    types.CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED,
    types.CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED,
)
_last = threading.local()


def take_kept_text() -> str:
    """cuDNN's text for the last error that this thread raised. Reading clears it, as in C."""
    return str(vars(_last).pop("text", ""))


def library_error(function: str, status: int, cause: str | None) -> errors.Error:
    """The error for a status of a library that has one class of error."""
    words = f"{cause} ({status!r})" if cause else repr(status)
    return libraries.KNOWN[libraries.home_of(function)].error(words, status)._within(function)


def status_error(function: str, status: int, text: str, cause: str | None) -> errors.Error:
    """The error for a status, with the cause that we worked out and the text that cuDNN left."""
    if function.startswith("cublas"):
        return library_error(function, as_member(types.cublasStatus_t, status), cause)
    _last.text = text
    member = as_member(types.cudnnStatus_t, status)
    message = f"{function}: {cause} ({member!r})" if cause else f"{function}: {member!r}"
    if text.strip():
        message += ". cuDNN says: " + re.sub(r"\s*\n\s*", "; ", text.strip())
    category = _CATEGORIES.get(status // 1000, errors.CudnnError)
    return (errors.AllocationError if status in _ALLOCATION else category)(message, member)


def not_supported(message: str) -> errors.NotSupportedError:
    """The error for something that we, not cuDNN, know cannot run."""
    return errors.NotSupportedError(message, types.CUDNN_STATUS_NOT_SUPPORTED)


def as_refusal(error: errors.Error) -> errors.Error:
    """A broken rule as the status error that cuDNN would give for it."""
    if isinstance(error, errors.ArgumentError) and not isinstance(error, errors.CudnnError):
        return errors.BadParamError(str(error), types.CUDNN_STATUS_BAD_PARAM)
    return error

"""cuDNN's functions, enums, constants and structs, and each opaque type's name for its class."""

from collections.abc import Callable
from typing import Any

from cydnn._calls.generated.classes import *  # noqa: F403
from cydnn._calls.generated.cudnn import *  # noqa: F403
from cydnn.capi._plans import cudnnConvolutionBackwardData as cudnnConvolutionBackwardData
from cydnn.capi._plans import cudnnConvolutionBackwardFilter as cudnnConvolutionBackwardFilter
from cydnn.capi._plans import (
    cudnnConvolutionBiasActivationForward as cudnnConvolutionBiasActivationForward,
)
from cydnn.capi._plans import cudnnConvolutionForward as cudnnConvolutionForward
from cydnn.runtime.layouts import as_int

cudnnCallback_t = Callable[[int, Any, Any, str], None]
cudnnRuntimeTag_t = type(None)  # C callers pass NULL


def CUDNN_STATUS_CATEGORY(full_error_code: int) -> int:
    """A status's thousands: 3000 for every kind of NOT_SUPPORTED."""
    return full_error_code - CUDNN_STATUS_SPECIFIC_ERROR(full_error_code)


def CUDNN_STATUS_SPECIFIC_ERROR(full_error_code: int) -> int:
    """A status's number within its category."""
    return as_int(full_error_code, "full_error_code") % 1000


def CUDNN_STATUS_FULL_ERROR_CODE(category: int, specific_err: int) -> int:
    """The status with a category and a number."""
    return as_int(category, "category") + as_int(specific_err, "specific_err")

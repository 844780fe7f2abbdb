"""The checks that the runtime's calls share."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from functools import partial, wraps
from typing import ParamSpec, SupportsIndex, TypeVar

from cydnn._calls.families.common import check_member
from cydnn._calls.generated.cudart import cudaError_t
from cydnn._calls.marshal import CEnum
from cydnn.runtime import devices, driver, graphs
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.c_values import is_null, plain_int
from cydnn.runtime.errors import (
    ArgumentError,
    ArgumentTypeError,
    CudaError,
    Error,
    NoDeviceError,
    OutOfMemoryError,
    RangeError,
    StateError,
)
from cydnn.runtime.layouts import as_int
from cydnn.runtime.streams import Stream
from cydnn.typing import StreamLike

_P = ParamSpec("_P")
_R = TypeVar("_R")
_T = TypeVar("_T")
_E = TypeVar("_E", bound=CEnum)


class NoSuchDeviceError(ArgumentError):
    """A number that is no device's."""


_STATUSES = {
    NoSuchDeviceError: cudaError_t.cudaErrorInvalidDevice,
    NoDeviceError: cudaError_t.cudaErrorNoDevice,
    OutOfMemoryError: cudaError_t.cudaErrorMemoryAllocation,
    StateError: cudaError_t.cudaErrorIllegalState,
}


class _LastError(threading.local):
    status = cudaError_t.cudaSuccess


last_error = _LastError()


def _status_of(error: Error) -> cudaError_t:
    """The status that C would have given."""
    if isinstance(error, CudaError):  # the driver numbers its statuses as the runtime does
        found = (status for status in cudaError_t if status == error.status)
        return next(found, cudaError_t.cudaErrorUnknown)
    found = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
    return next(found, cudaError_t.cudaErrorInvalidValue)


def c_function(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Put the function's name in front of its errors. A runtime call's failure is the last error."""
    is_runtime_call = function.__name__.startswith("cuda")

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return function(*args, **kwargs)
        except Error as error:
            if is_runtime_call:
                last_error.status = _status_of(error)
            raise error._within(function.__name__) from None

    return call


def recorded_whole(function: Callable[_P, None]) -> Callable[_P, None]:
    """On a captured stream of the reference device, keep the call for the graph's launches."""
    signature = inspect.signature(function)

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> None:
        if graphs.open_captures:
            given = signature.bind(*args, **kwargs)
            stream = given.arguments.get("stream")
            if stream is not None and graphs.is_recorded(queue := stream_for(stream)):
                given.arguments["stream"] = Stream.from_handle(None, "cpu")
                work = partial(c_function(function), *given.args, **given.kwargs)
                queue._recording._begins_work()  # type: ignore[union-attr]
                graphs.run_or_record(queue, work)
                return
        function(*args, **kwargs)

    return call


def count_of(value: SupportsIndex, name: str, least: int = 0, most: int = (1 << 59) - 1) -> int:
    count = as_int(plain_int(value), name)
    if not least <= count <= most:
        raise RangeError(f"{name} must be from {least} to {most}, not {value}")
    return count


def member_of(value: int, enum: type[_E], name: str) -> _E:
    if isinstance(value, CEnum) and not isinstance(value, enum):
        raise ArgumentTypeError(f"{name}: expected a {enum.__name__}, not {value!r}")
    number = as_int(plain_int(value), name)
    check_member(name, number, enum)
    return enum(number)


def on_reference() -> bool:
    """Whether the reference device is the default one."""
    try:
        return devices.get_device() == "cpu"
    except Error:
        return False


def ordinal_of(device: int, name: str = "device") -> int:
    """The device that C calls by a number. While the reference device is the default, it is 0."""
    number = as_int(plain_int(device), name)
    count = 1 if on_reference() else int(driver.call(None, "cuDeviceGetCount"))
    if not 0 <= number < count:
        raise NoSuchDeviceError(f"there is no device {number}: the devices are 0 to {count - 1}")
    return devices.CPU if on_reference() else number


def _title(cls: type) -> str:
    return {"ndarray": "NumPy array", "GraphTemplate": "cudaGraph_t"}.get(
        cls.__name__, f"cydnn.{cls.__name__}"
    )


def of_type(value: object, cls: type[_T], name: str) -> _T:
    if not isinstance(value, cls):
        raise ArgumentTypeError(f"{name}: expected a {_title(cls)}, not {type(value).__name__}")
    return value


def stream_for(stream: StreamLike | None, *buffers: object) -> Stream:
    """The stream given; or for None and 0, the default stream of the buffers' device."""
    if not is_null(stream):
        return Stream.from_handle(stream)
    ours = (buffer.device for buffer in buffers if isinstance(buffer, DeviceArray))
    return Stream.from_handle(None, next(ours, None))

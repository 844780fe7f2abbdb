"""The checks that the runtime's calls share."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.errors import ArgumentTypeError, Error, RangeError
from cydnn.runtime.layouts import as_int
from cydnn.runtime.streams import Stream
from cydnn.typing import StreamLike

_P = ParamSpec("_P")
_R = TypeVar("_R")
_T = TypeVar("_T")


def c_function(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Put the function's name in front of its errors."""

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return function(*args, **kwargs)
        except Error as error:
            raise error._within(function.__name__) from None

    return call


def count_of(value: int, name: str, least: int = 0, most: int = (1 << 59) - 1) -> int:
    if not least <= as_int(value, name) <= most:
        raise RangeError(f"{name} must be from {least} to {most}, not {value}")
    return int(value)


def of_type(value: object, cls: type[_T], name: str) -> _T:
    if not isinstance(value, cls):
        raise ArgumentTypeError(f"{name}: expected a cydnn.{cls.__name__}, not {type(value).__name__}")
    return value


def stream_for(stream: StreamLike | None, *buffers: object) -> Stream:
    """The stream given; or for None and 0, the default stream of the buffers' device."""
    if stream is not None and not (isinstance(stream, int) and stream == 0):
        return Stream.from_handle(stream)
    ours = (buffer.device for buffer in buffers if isinstance(buffer, DeviceArray))
    return Stream.from_handle(None, next(ours, None))

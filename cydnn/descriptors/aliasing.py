"""For methods that take several steps, and must know whether two arguments are one buffer."""

from __future__ import annotations

from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.errors import Error
from cydnn.runtime.launch import locate
from cydnn.typing import Buffer


def same_memory(a: Buffer | None, b: Buffer | None) -> bool:
    """Whether two arrays on a device, or plain addresses, start at one place. None is nowhere."""
    try:
        return a is not None and b is not None and _address(a) == _address(b)
    except Error:
        return False  # the call that takes it names what is wrong


def _address(array: Buffer) -> int:
    if type(array) is DeviceArray:
        return array.ptr
    return array if type(array) is int else locate(array)[0]

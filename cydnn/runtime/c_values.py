"""Takes numbers and pointers in the forms that ctypes programs give them."""

from __future__ import annotations

import ctypes
import mmap
from typing import Any

import numpy as np

from cydnn.runtime.errors import ArgumentTypeError

POINTERS = ctypes.c_void_p, ctypes._Pointer
_REFERENCE = type(ctypes.byref(ctypes.c_int()))
_LOWEST_ADDRESS = 1 << 16


def plain_address(pointer: Any) -> Any:  # noqa: ANN401 (it passes on whatever it is given)
    """A pointer of ctypes as an int, which is 0 for NULL. Anything else comes back as it is."""
    if isinstance(pointer, POINTERS):
        return ctypes.cast(pointer, ctypes.c_void_p).value or 0
    return pointer


def is_null(pointer: object) -> bool:
    """Whether it is None, 0 or a NULL pointer of ctypes."""
    address = plain_address(pointer)
    return address is None or (type(address) is int and address == 0)


def plain_int(value: object) -> object:
    """The value of a `c_int`, a `c_void_p` or the like. Anything else comes back as it is."""
    value = plain_address(value)
    return value.value if isinstance(value, ctypes._SimpleCData) else value


def plain_number(given: object) -> object:
    """The number in a `c_float`, behind `byref` or `pointer`, or in a NumPy array of one element.

    A bare address is refused, since the type behind it is unknown. Anything else comes back as it is.
    """
    if isinstance(given, ctypes.c_void_p) or (
        isinstance(given, (int, np.integer)) and _is_address(int(given))
    ):
        raise ArgumentTypeError(
            f"{int(plain_address(given)):#x} is an address; pass the number itself, or the NumPy array "
            f"or c_float that holds it. If the number is meant, write it as a float"
        )
    if isinstance(given, _REFERENCE):
        given = given._obj  # type: ignore[attr-defined]
    elif isinstance(given, ctypes._Pointer) and given:
        given = given.contents
    if isinstance(given, ctypes._SimpleCData):
        return plain_number(given) if isinstance(given, ctypes.c_void_p) else given.value
    if isinstance(given, ctypes.Array) and len(given) == 1:
        return given[0]
    if isinstance(given, np.ndarray):
        if given.size != 1:
            raise ArgumentTypeError(f"expected a number, not an array of {given.size} elements")
        return given.flat[0]
    return given


def _is_address(number: int) -> bool:
    """Whether the process has memory there. A round number is taken as a scale, wherever it lies."""
    is_multiple = number % 4096 == 0 or number % 1000 == 0
    is_round = number.bit_count() == 1 or (is_multiple and number < 1 << 40)
    if not _LOWEST_ADDRESS <= number < 1 << 63 or number % 2 or is_round:
        return False
    page = ctypes.c_void_p(number - number % mmap.PAGESIZE)
    return not ctypes.CDLL(None).mincore(page, ctypes.c_size_t(1), ctypes.create_string_buffer(1))

"""The parameters of a caller's kernel, as signature.cuh describes them, and the values they take."""

from __future__ import annotations

import ctypes
import numbers
import re
import struct
from typing import Any, NamedTuple

import numpy as np

from cydnn.runtime.dtypes import as_dtype, as_element
from cydnn.runtime.errors import ArgumentTypeError
from cydnn.runtime.layouts import Layout

_TABLE = re.compile(rb"cydnn signature:\x00(.)", re.DOTALL)
_ROW = struct.Struct("??c?i")
_C_STRUCTS = ctypes.Structure, ctypes.Union
# What is no array.
PLAIN = type(None), numbers.Number, np.generic, bytes, ctypes._SimpleCData, *_C_STRUCTS


class Parameter(NamedTuple):
    """The kind is NumPy's, or "?" for any other type. A pointer has those of its elements."""

    is_pointer: bool
    is_const: bool
    kind: str
    size: int
    is_enum: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return as_dtype("bfloat16" if self.kind == "V" else f"{self.kind}{self.size}")

    def __str__(self) -> str:
        if self.kind == "?" and self.is_pointer:
            return "a pointer"
        name = self.dtype.name if self.kind != "?" else f"{self.size} bytes"
        return f"a pointer to {name}" if self.is_pointer else name

    def packed(self, value: object) -> bytes:
        """The bytes that the kernel gets for a value that is no array."""
        is_record = isinstance(value, np.flexible)
        if isinstance(value, ctypes._SimpleCData):
            if isinstance(value, ctypes.c_void_p) == self.is_pointer:
                return self.packed(value.value)
        elif self.is_pointer:
            if value is None or type(value) is int:
                return as_element(value or 0, np.dtype(np.uint64)).tobytes()
        elif self.kind != "?" and isinstance(value, (numbers.Number, np.generic)) and not is_record:
            return as_element(value, self.dtype).tobytes()
        is_struct = self.kind == "?" and not self.is_pointer
        if (is_struct or self.is_enum) and isinstance(value, (bytes, np.generic, *_C_STRUCTS)):
            data = value.tobytes() if isinstance(value, np.generic) else bytes(value)
            if len(data) == self.size:
                return data
        raise ArgumentTypeError(f"expected {self}, not {value!r:.60}")

    def on_host(self, layout: Layout, address: int, owner: object) -> np.ndarray[Any, Any]:
        """An array as the reference gets it: plain bytes become the elements that it points to."""
        array = layout.at(address, owner)
        if self.kind == "?" or array.dtype == self.dtype or not array.flags.c_contiguous:
            return array
        whole = array.size - array.size % self.size
        return array.reshape(-1)[:whole].view(self.dtype)


def parameters_in(cubin: bytes) -> list[Parameter]:
    """The parameters of the kernel that `CYDNN_DESCRIBE` named."""
    table = _TABLE.search(cubin)
    assert table
    start = table.end() + 2  # past the padding
    rows = _ROW.iter_unpack(cubin[start : start + _ROW.size * table[1][0]])
    return [
        Parameter(is_pointer, is_const, kind.decode(), size, is_enum)
        for is_pointer, is_const, kind, is_enum, size in rows
    ]

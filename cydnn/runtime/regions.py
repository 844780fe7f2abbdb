"""A run of bytes that a call uses, in an array on either side or at a plain address."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cydnn.runtime import blocks
from cydnn.runtime.c_values import plain_address
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, RangeError, named
from cydnn.runtime.launch import locate


class Region(NamedTuple):
    """`name` is the argument's. Nothing is known of a plain address, and its `dtype` is None."""

    name: str
    buffer: object
    is_written: bool
    address: int = 0
    dtype: np.dtype[Any] | None = None
    on_host: bool = False


def region(name: str, buffer: object, nbytes: int, write: bool) -> Region:
    """The first `nbytes` of an argument, which must have as many in one block."""
    buffer = plain_address(buffer)
    with named(name):
        if buffer is None or type(buffer) is int:
            if nbytes and not 0 < (buffer or 0) < 1 << 64:
                raise RangeError(f"{buffer} is not an address")
            return Region(name, buffer, write, (buffer or 0) if nbytes else 0)
        host = blocks.host_view(buffer)
        if host is None:
            address, layout, _ = locate(buffer)
            dtype, is_dense, available = layout.dtype, layout.dense, layout.nbytes
        elif host.dtype.hasobject:
            raise ArgumentTypeError("an array of Python objects has no bytes to use")
        elif write and not host.flags.writeable:
            raise ArgumentError("the array is read-only")
        else:
            address, dtype = host.ctypes.data, host.dtype
            is_dense, available = host.flags.forc, host.nbytes
        if not is_dense:
            raise ArgumentError("the array is not one dense block; pass the memory that it lies in")
        if available < nbytes:
            raise ArgumentError(f"the array has {available} bytes, and the call spans {nbytes}")
    return Region(name, buffer, write, address, dtype, host is not None)

"""The moving-inversions test of a device's memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cydnn import ops
from cydnn._calls.operands import address
from cydnn._kernels.arrays import calling
from cydnn._kernels.parts import Part, Role
from cydnn.runtime.arguments import as_int_in
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Layout
from cydnn.typing import Array

if TYPE_CHECKING:
    from cydnn.descriptors.handle import Handle

PASSES = "write", "invert", "verify"

_set = ops.Formula(lambda byte: byte, name="check_memory")
_wrong = ops.Formula(lambda block, byte: block != byte, name="check_memory")
_count_wrong = ops.Formula(lambda block, byte: ops.sum(block != byte), name="check_memory")


class MemoryReport(NamedTuple):
    """What `check_memory` found.

    Parameters
    ----------
    address, nbytes
        Where the tested memory begins, and its size.
    errors
        How many wrong bytes were read, over all passes.
    addresses
        The addresses of the first of those.
    """

    address: int
    nbytes: int
    errors: int
    addresses: list[int]


def check_memory(
    array: Array,
    passes: str | Iterable[str] = PASSES,
    *,
    pattern: int = 0x80,
    block_size: int = 16 << 20,
    max_addresses: int = 1024,
    handle: Handle | None = None,
) -> MemoryReport:
    """Test the memory of a dense array by moving inversions. **Its values are lost.**

    The pass "write" sets every byte to `pattern`. "invert" goes up a block at a time, reads it, and
    writes the complement before it reads the next. "verify" goes down and reads the complement. So
    they find a bit that is stuck either way, and a write that lands in another block.

    It returns a `MemoryReport`.

    Parameters
    ----------
    array
        Any library's array on the device, with no gaps.
    passes
        The name of a pass, or several, which run in the order given.
    pattern
        The byte to write, from 0 to 255.
    block_size
        The bytes in a block.
    max_addresses
        The most addresses of wrong bytes to report.
    handle
        The `Handle` on whose stream the work runs. By default it is the thread's own, which follows the
        arrays' stream.
    """
    with calling("check_memory", handle, array=array) as (handle, whole):
        names = list(passes) if isinstance(passes, Iterable) and type(passes) is not str else [passes]
        if not names or not all(isinstance(name, str) and name in PASSES for name in names):
            raise ArgumentError(f"passes must be one or more of {PASSES}, not {passes!r}")
        if not whole.layout.dense:
            raise ArgumentError(
                f"the array must be one dense block, and has strides {whole.layout.strides}"
            )
        pattern = as_int_in(pattern, "pattern", 0, 255)
        block_size = as_int_in(block_size, "block_size", 1)
        max_addresses = as_int_in(max_addresses, "max_addresses", 0)

        first, nbytes = address(array), whole.layout.nbytes
        errors, addresses = 0, list[int]()
        starts = range(0, nbytes, block_size)
        for name in names:
            held = 255 - pattern if name == "verify" else pattern
            for start in reversed(starts) if name == "verify" else starts:
                size = min(block_size, nbytes - start)
                block = Part(array, Role(Layout.packed("uint8", (size,))), start)
                if name != "write":
                    count = int(_count_wrong(block, held, handle=handle).to_host())
                    errors += count
                    if count and len(addresses) < max_addresses:
                        offsets = np.flatnonzero(_wrong(block, held, handle=handle).to_host())
                        offsets = offsets[: max_addresses - len(addresses)]
                        addresses += (first + start + offsets).tolist()
                if name != "verify":
                    _set(pattern if name == "write" else 255 - pattern, out=block, handle=handle)
        return MemoryReport(first, nbytes, errors, addresses)

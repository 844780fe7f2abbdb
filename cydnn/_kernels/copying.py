"""Copies between arrays of any layouts and types."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from cydnn._calls.operands import address, apart
from cydnn._kernels import packing
from cydnn._kernels.arrays import new
from cydnn._kernels.formula import COPY
from cydnn._kernels.launcher import Program
from cydnn._kernels.packing import VECTOR_BYTES, Axis, blocks
from cydnn._kernels.parts import Part
from cydnn.runtime.arguments import check_number, is_finite
from cydnn.runtime.dtypes import as_element
from cydnn.runtime.layouts import Layout
from cydnn.typing import Out

_TILE, _LEAST_SIDE = 64, 8
_ONLY_MOVED = "float8", "complex", "uint64"  # formulas do not compute with these


@lru_cache(512)
def transposition(source: Layout, to: Layout, aligned: bool) -> Program | None:
    """The kernel for a copy between two innermost axes, or None where a formula does as well."""
    if source[:2] != to[:2] or to.overlaps:
        return None
    axes = [
        Axis(size, (*steps,)) for size, *steps in zip(to.shape, source.strides, to.strides, strict=True)
    ]
    axes = packing.merged(sorted((a for a in axes if a.size != 1), key=lambda a: abs(a.strides[1])))
    across, down = (next((a for a in axes if a.strides[n] == 1), None) for n in (0, 1))
    if across is None or down is None or across is down or min(across.size, down.size) < _LEAST_SIDE:
        return None
    planes = [a for a in axes if a is not across and a is not down] or [Axis(1, (0, 0))]
    lines = across.size, down.size, down.strides[0], across.strides[1]
    vector = math.gcd(
        VECTOR_BYTES // to.dtype.itemsize, *lines, *(s for a in planes for s in a.strides)
    )
    settings = {
        "V": vector if aligned else 1,
        "RANK": len(planes),
        "Element": np.dtype(f"uint{8 * to.dtype.itemsize}"),
    }
    tiles = blocks(across.size, _TILE), blocks(down.size, _TILE)

    def reference(addresses: Sequence[int], numbers: Any) -> None:
        to.at(addresses[1])[...] = source.at(addresses[0])

    wide = packing.needs_wide_index(*source.reach, *to.reach)
    return Program(
        packing.source("transposition.cu", np.float32, wide, settings),
        packing.struct(lines, *map(packing.divider, tiles), packing.axes(planes)),
        [math.prod(tiles) * math.prod(a.size for a in planes)],
        reference,
    )


def is_aligned(*parts: Part) -> bool:
    """Whether each starts where a vector may."""
    return not any((address(part.array) + part.offset) % VECTOR_BYTES for part in parts)


def _bits(part: Part) -> Part:
    layout = part.layout._replace(dtype=np.dtype(f"int{8 * part.dtype.itemsize}"))
    return Part(part.array, part.key._replace(layout=layout), part.offset)


def assign(handle: Any, to: Part[Out], source: Part | float) -> Out:
    """Copy with any conversion and broadcast, and give the array that `to` is part of."""
    if isinstance(source, Part):
        program = transposition(source.layout, to.layout, is_aligned(source, to))
        if program is not None and apart(to.array, source.array):
            program.run(handle, [source], [to])
            return to.array
        if source.dtype == to.dtype and to.dtype.name.startswith(_ONLY_MOVED):
            source, to = _bits(source), _bits(to)
    return COPY(source, out=to, dtype=to.dtype, handle=handle)


def fill_value(value: Any, to: Part) -> Any:
    """A number to fill with. For ints it is made one here, where it is exact and its range is known."""
    if not isinstance(value, np.generic):
        check_number(value, "the value")
    if to.dtype.kind not in "iu":
        return value
    return as_element(int(value) if is_finite(value) else value, to.dtype).item()


def dense(handle: Any, part: Part, format: str, dtype: Any = None) -> Part:
    """The array, or a copy of it, with no gaps in `format`."""
    if part.layout.is_packed(format) and part.dtype == (dtype or part.dtype):
        return part
    assign(handle, copy := new(handle, dtype or part.dtype, part.shape, format), part)
    return copy


@contextmanager
def writing(handle: Any, to: Part, dtype: Any, format: str, *read: Part | None) -> Iterator[Part]:
    """`to`, if dense, of this type and apart from what is read; else a draft that it then gets."""
    fits = to.dtype == dtype and to.layout.is_packed(format)
    if fits and apart(to.array, *(part.array for part in read if part is not None)):
        yield to
    else:
        yield (draft := new(handle, dtype, to.shape, format))
        if to.dtype == dtype:
            assign(handle, to, draft)
        else:
            COPY(draft, out=to, handle=handle)

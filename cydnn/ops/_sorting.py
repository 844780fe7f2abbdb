"""Sorting, and what is read from a sorted axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from cydnn._kernels import packing
from cydnn._kernels.arrays import calling, new, sums_type, target
from cydnn._kernels.copying import assign, dense
from cydnn._kernels.formula import Formula
from cydnn._kernels.launcher import Program
from cydnn._kernels.parts import Part
from cydnn.ops._elementwise import isnan, lerp, where
from cydnn.runtime.arguments import as_axis, as_flag, as_real
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Layout, as_int
from cydnn.typing import Array, Out

if TYPE_CHECKING:
    from cydnn._kernels.symbols import Symbol
    from cydnn.descriptors.handle import Handle
    from cydnn.runtime.arrays import DeviceArray

_TILE_BITS = 10  # as in sort.cu
_MOST_STEPS = 512


@lru_cache(256)
def _program(dtype: np.dtype[Any], rows: int, length: int, descending: bool) -> Program:
    bits = (length - 1).bit_length()
    steps = [(min(bits, _TILE_BITS), 0)]
    for size in range(_TILE_BITS + 1, bits + 1):
        steps += [(size, distance) for distance in range(size - 1, _TILE_BITS - 2, -1)]
    count = rows << bits

    def in_numpy(addresses: Sequence[int], numbers: Sequence[float]) -> None:
        keys, places = (
            Layout.packed(t, (rows, 1 << bits)).at(address)[:, :length]
            for t, address in zip((dtype, np.dtype(np.int32)), addresses, strict=True)
        )
        order = np.argsort(keys[:, ::-1] if descending else keys, kind="stable")
        places[...] = length - 1 - order[:, ::-1] if descending else order
        keys[...] = np.take_along_axis(keys, places, 1)

    settings = {"V": 1, "Key": dtype, "DESCENDING": descending}
    return Program(
        packing.source("sort.cu", np.float32, packing.needs_wide_index(count), settings),
        packing.struct((count, 1 << bits, length))
        + np.array(steps, np.uint8).tobytes().ljust(2 * _MOST_STEPS, b"\0"),
        [packing.blocks(count, 1 << _TILE_BITS)] * len(steps),
        in_numpy,
    )


def _sorted(handle: Handle | None, x: Part, axis: int, descending: bool) -> tuple[Part, Part]:
    """The sorted values in the type of their sums, and their former places. The axis comes last."""
    source = x.view(np.moveaxis, axis, -1)
    *others, length = source.shape
    if length > 1 << 30:
        raise ArgumentError(f"an axis of at most 2^30 can be sorted, not one of {length}")
    room = 1 << max(length - 1, 0).bit_length()
    keys, places = (new(handle, dtype, (*others, room)) for dtype in (sums_type(x.dtype), np.int32))
    assign(handle, keys[..., :length], source)
    if length:
        program = _program(keys.dtype, math.prod(others), length, descending)
        program.run(handle, [], [keys, places])
    return keys[..., :length], places[..., :length]


def _first(
    name: str,
    x: Array,
    count: int | None,
    axis: int,
    descending: bool,
    out: Out | None,
    handle: Handle | None,
) -> tuple[Out, DeviceArray]:
    with calling(name, handle, x=x, out_=out) as (handle, given, _):
        axis = as_axis(axis, "axis", given.shape)
        if count is not None and not 0 <= as_int(count, "k") <= given.shape[axis]:
            raise ArgumentError(f"k must be from 0 to the axis's {given.shape[axis]}, not {count}")
        keys, places = (
            part[..., :count].view(np.moveaxis, -1, axis)
            for part in _sorted(handle, given, axis, descending)
        )
        values = assign(handle, target(handle, out, given.dtype, keys.shape), keys)
        return values, assign(handle, new(handle, np.int64, keys.shape), places)


def sort(
    x: Array,
    axis: int = -1,
    descending: bool = False,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray]:
    """The values in order along an axis, and their former indices. It is stable; NaN is greatest.

    Parameters
    ----------
    axis
        The one axis to sort along.
    descending
        Whether the greatest value comes first.
    """
    return _first("sort", x, None, axis, as_flag(descending, "sort: descending"), out, handle)


def topk(
    x: Array,
    k: int,
    axis: int = -1,
    largest: bool = True,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray]:
    """The first k of `sort`, from the largest or the smallest. It costs a whole sort.

    Parameters
    ----------
    k
        How many values to keep, from 0 to the size of the axis.
    axis
        The one axis to choose along.
    largest
        Whether to keep the largest values, or else the smallest.
    """
    return _first("topk", x, as_int(k, "topk: k"), axis, as_flag(largest, "topk: largest"), out, handle)


@Formula
def _percentile(below: Symbol, above: Symbol, last: Symbol, weight: Symbol) -> Symbol:
    return where(isnan(last), last, where(weight == 0, below, lerp(below * 1.0, above, weight)))


def percentile(
    x: Array, q: float, axis: int | None = None, *, out: Out | None = None, handle: Handle | None = None
) -> Out:
    """The value that q percent lie below, interpolated as in NumPy.

    Parameters
    ----------
    q
        One number from 0 to 100. 50 gives the median.
    axis
        The one axis to reduce over. By default all elements count together.
    """
    with calling("percentile", handle, x=x, out_=out) as (handle, given, _):
        share = as_real(q, "q", 0, 100) / 100
        if axis is None:
            given, axis = dense(handle, given, "NCHW").reshaped((given.layout.size,)), 0
        keys, _ = _sorted(handle, given, as_axis(axis, "axis", given.shape), False)
        if not keys.shape[-1]:
            raise ArgumentError("an empty axis has no percentile")
        place = share * (keys.shape[-1] - 1)
        values = (keys[..., n] for n in (math.floor(place), math.ceil(place), -1))
        to = target(handle, out, given.dtype if keys.dtype.kind == "f" else np.float32, keys.shape[:-1])
        return _percentile(*values, place % 1, out=to, handle=handle)

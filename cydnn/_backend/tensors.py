"""Backend tensors, and the strides that engines expect them to have."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cydnn._backend.attributes import make, values
from cydnn._calls.generated import types as t
from cydnn._calls.options import as_data_type
from cydnn.runtime.layouts import MAX_RANK, Layout, packed_strides


def tensor(layout: Layout, number: int, alignment: int, **flags: Any) -> Any:
    """The tensor that a plan takes as its `number`th, from 0, unless it `is_virtual`."""
    return make(
        "TENSOR",
        data_type=t.CUDNN_DATA_BOOLEAN if layout.dtype.kind == "b" else as_data_type(layout.dtype),
        dimensions=layout.shape,
        strides=layout.strides,
        unique_id=number + 1,  # some engines take a uid of 0 for a missing tensor
        byte_alignment=alignment,
        **flags,
    )


def rank_of(descriptor: Any) -> int:
    return len(values(descriptor, t.CUDNN_ATTR_TENSOR_DIMENSIONS, most=MAX_RANK))


def in_one_format(layouts: Sequence[Layout], preferred: str | None) -> list[Layout]:
    """The same memory. Engines judge the format by all strides, also those of axes of size 1."""
    shared = [f for f in ("NCHW", "NHWC") if all(part.is_packed(f) for part in layouts)]
    shared.sort(key=lambda name: name != preferred)
    formats = (shared[0] if shared else part.format for part in layouts)
    return [
        part._replace(strides=packed_strides(part.shape, format)) if format else part
        for part, format in zip(layouts, formats, strict=True)
    ]


def with_rank(layout: Layout, rank: int) -> Layout:
    """The same memory with leading axes of size 1. A graph's tensors must all have one rank."""
    extra = rank - len(layout.shape)
    span = max(layout.reach[1], 1)
    return layout._replace(shape=(1,) * extra + layout.shape, strides=(span,) * extra + layout.strides)


def folded(layouts: Sequence[Layout], stored: int) -> tuple[Layout, ...] | None:
    """Tensors that broadcast, with as few axes as hold the same memory; or None if none can go.

    Only the first `stored` have memory, so only their strides count.
    """
    rank = max(len(layout.shape) for layout in layouts)
    layouts = [with_rank(layout, rank) for layout in layouts]
    largest = max(layouts[:stored], key=lambda layout: layout.size)

    def continues(outer: int, inner: int) -> bool:
        alike = all((x.shape[outer] > 1) == (x.shape[inner] > 1) for x in layouts)
        spanning = (x for x in layouts[:stored] if x.shape[inner] > 1)
        return alike and all(x.strides[outer] == x.strides[inner] * x.shape[inner] for x in spanning)

    runs: list[list[int]] = []
    for axis in largest.order:
        if all(layout.shape[axis] == 1 for layout in layouts):
            continue
        if runs and continues(runs[-1][-1], axis):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    if len(runs) in (0, rank):
        return None

    def joined(layout: Layout, has_memory: bool) -> Layout:
        shape = tuple(math.prod(layout.shape[axis] for axis in run) for run in runs)
        packed = Layout.packed(layout.dtype, shape)
        kept = layout._replace(shape=shape, strides=tuple(layout.strides[run[-1]] for run in runs))
        return kept if has_memory and not kept.has_strides(packed.strides) else packed

    return tuple(joined(layout, n < stored) for n, layout in enumerate(layouts))

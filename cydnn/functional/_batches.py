"""Runs a layer whose arrays are too large for a descriptor on parts of its batch, in turn."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeAlias

from cydnn._calls.failures import not_supported
from cydnn._calls.families import tensor
from cydnn.descriptors.pieces import Held, with_views
from cydnn.functional._operation import ALIGNMENT
from cydnn.runtime.layouts import Layout
from cydnn.typing import Array

if TYPE_CHECKING:
    from cydnn import DeviceArray, Handle

MAX_ELEMENTS = tensor.MAX_ELEMENTS
Run: TypeAlias = Callable[..., object]


def in_batches(run_for: Callable[[int], Run], items: int, layouts: Mapping[str, Layout]) -> Run:
    """`run(handle, *arrays)` for dense arrays that each hold `items`, one after another in memory.

    `run_for(count)` gives the run for so many items. The last array is the one that it writes.
    """
    largest = max(layout.size for layout in layouts.values())
    if largest <= MAX_ELEMENTS:
        return run_for(items)
    item_size, item_bytes = largest // items, [layout.nbytes // items for layout in layouts.values()]
    aligning = ALIGNMENT // math.gcd(ALIGNMENT, *item_bytes)
    length = MAX_ELEMENTS // item_size // aligning * aligning
    if not length:
        raise not_supported(
            f"cuDNN takes at most {MAX_ELEMENTS} (2^31 - 1) elements at once, and the smallest "
            f"aligned part of this batch has {min(aligning, items) * item_size}; split the array "
            f"along another axis"
        )
    counts = {start: min(length, items - start) for start in range(0, items, length)}
    runs = {count: run_for(count) for count in set(counts.values())}
    *_, written = layouts

    def run(handle: Handle, *arrays: Array) -> None:
        def each_part(*views: DeviceArray) -> None:
            for start, count in counts.items():
                parts = (view.ptr + start * size for view, size in zip(views, item_bytes, strict=True))
                runs[count](handle, *parts)

        named = zip(layouts.items(), arrays, strict=True)
        held = {name: Held(array, layout, name == written) for (name, layout), array in named}
        with_views("a part of the batch", handle, each_part, held)

    return run

"""The NumPy arrays through which values go to a device and come back."""

from __future__ import annotations

import numpy as np

from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, Error, OutOfMemoryError, host_memory
from cydnn.runtime.layouts import Layout
from cydnn.typing import HostArray


def matches(host: HostArray, layout: Layout) -> bool:
    """Whether a NumPy array of the layout's shape has its type and strides too."""
    return host.dtype == layout.dtype and all(
        size <= 1 or theirs == ours * host.itemsize
        for size, ours, theirs in zip(layout.shape, layout.strides, host.strides, strict=True)
    )


def host_array(layout: Layout) -> HostArray:
    """An uninitialised NumPy array with the layout's order of axes."""
    order = layout.order
    try:
        block = np.empty([layout.shape[axis] for axis in order], layout.dtype)
    except MemoryError:
        raise OutOfMemoryError(f"could not allocate {layout.nbytes:,} bytes of host memory") from None
    return block.transpose([order.index(axis) for axis in range(len(order))])


def as_numpy(source: object) -> HostArray:
    """Values on the host as a NumPy array."""
    if isinstance(source, np.ma.MaskedArray):
        raise ArgumentTypeError("a masked array would lose its mask; call its filled() first")
    try:
        with host_memory():
            return np.asarray(source)
    except Error:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentTypeError(f"expected an array in host memory: {error}") from None


def staged(source: object, layout: Layout) -> HostArray:
    """Host values laid out as the dense `layout`."""
    source = as_numpy(source)
    if source.shape != layout.shape:
        raise ArgumentError(f"cannot copy shape {source.shape} into {layout.shape}")
    if matches(source, layout):
        return source
    as_dtype(source.dtype.newbyteorder("="))
    whole = layout.dtype.kind in "iub"
    drops_imaginary = source.dtype.kind == "c" and layout.dtype.kind != "c"
    if (whole and source.dtype.kind not in "iub") or drops_imaginary:
        raise ArgumentTypeError(
            f"copying {source.dtype} into {layout.dtype} would lose values; "
            f"convert it with astype() first"
        )
    host = host_array(layout)
    np.copyto(host, source, casting="unsafe")
    with host_memory():
        if whole and not np.array_equal(host, source):
            raise ArgumentError(f"the values do not fit {layout.dtype}")
    return host

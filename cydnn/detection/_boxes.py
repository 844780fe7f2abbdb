"""Arrays of boxes: their checks, their overlaps, and the kernels that take one image to a block."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cydnn._kernels import packing
from cydnn._kernels.copying import dense
from cydnn._kernels.launcher import Program
from cydnn._kernels.parts import Part
from cydnn._kernels.symbols import kind_of
from cydnn.runtime.arguments import real_type
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Ints, Layout
from cydnn.typing import HostArray

if TYPE_CHECKING:
    from cydnn.descriptors.handle import Handle

NO_OBJECT, LEFT_OUT = -1, -2
LEAST_OVERLAP = 1e-6  # as in boxes.cuh


def check_boxes(name: str, part: Part, count: str = "") -> None:
    """Refuse what is not (..., 4); or with the name of a `count`, (..., count, 4)."""
    if len(part.shape) < 1 + bool(count) or part.shape[-1] != 4:
        raise ArgumentError(f"{name} must be (..., {count and count + ', '}4), not {part.shape}")


def broadcast(what: str, **shapes: Ints) -> Ints:
    """The common shape of some axes of the named arrays."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ArgumentError(f"the {what} do not broadcast: {listed}") from None


def real_for(*parts: Part) -> np.dtype[Any]:
    """The type to compute in."""
    for part in parts:
        kind_of(part.dtype)
    return real_type(*(part.dtype for part in parts))


def packed(handle: Handle | None, boxes: Part, batch: Ints, real: np.dtype[Any]) -> tuple[Part, int]:
    """The boxes as a kernel reads them, and how many lie from one image's first to the next's."""
    if len(boxes.shape) == 2:
        return dense(handle, boxes, "NCHW", real), 0
    each = boxes.view(np.broadcast_to, batch + boxes.shape[-2:])
    return dense(handle, each, "NCHW", real), boxes.shape[-2]


def boxes_at(address: int, real: np.dtype[Any], images: int, count: int, step: int) -> HostArray:
    """What `packed` gave, on the reference device."""
    return Layout(real, (images, count, 4), (4 * step, 4, 1)).at(address)


def overlaps(a: HostArray, b: HostArray) -> HostArray:
    """The intersection over the union of boxes that broadcast, rounded as `overlap` in boxes.cuh."""
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.prod(-1)
    ratio = shared / ((a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - shared)
    result: HostArray = np.where((sides > 0).all(-1) & (ratio > LEAST_OVERLAP), ratio, 0)
    return result


@cache
def _source(file: str, real: np.dtype[Any]) -> str:
    texts = ((Path(__file__).with_name("kernels") / name).read_text() for name in ("boxes.cuh", file))
    return "\n".join([packing.source("", real, True, {"V": 1}), *texts])


def program(
    file: str, real: np.dtype[Any], images: int, geometry: Ints, in_numpy: Callable[..., None]
) -> Program:
    """A file of kernels/, with a block for each image.

    Priors on a grid have many overlaps that are equal but for rounding. With no fused multiply-adds,
    the kernel rounds as NumPy does, and so both choose the same.
    """
    return Program(
        _source(file, real), packing.struct(geometry), [images], in_numpy, options=(("fma", False),)
    )

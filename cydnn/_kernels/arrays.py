"""What the functions that are more than one formula share: their handle, and arrays for results."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from cydnn._calls.operands import operands, result, spec
from cydnn._kernels.parts import Part
from cydnn._kernels.symbols import REAL, WHOLE, kind_of
from cydnn.runtime.arguments import dense_like, real_type
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, named
from cydnn.runtime.layouts import Ints, Layout, as_shape
from cydnn.typing import Out

if TYPE_CHECKING:
    from cydnn.descriptors.handle import Handle
    from cydnn.runtime.arrays import DeviceArray


def begin(function: str, handle: Handle | None, /, **arrays: object) -> tuple[Any, ...]:
    """The handle to use, and each array as a `Part`. One whose name ends in _ may be None."""
    names = tuple(name.rstrip("_") for name in arrays)
    parts = [
        None if array is None and name[-1] == "_" else Part.of(array, f"{function}: {name.rstrip('_')}")
        for name, array in arrays.items()
    ]
    return operands(function, handle, names, *(part and part.array for part in parts))[0], *parts


class calling(named):
    """The body of a function, whose errors get its name. The block is given what `begin` gives."""

    def __init__(self, function: str, handle: Handle | None, /, **arrays: object) -> None:
        self.place, self.found = function, begin(function, handle, **arrays)

    def __enter__(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self.found


def new(handle: Any, dtype: Any, shape: Ints, format: str = "NCHW") -> Part:
    """A new array on the handle's stream."""
    return Part.of(result(handle, spec(Layout.packed(dtype, as_shape(shape), format))), "")


def vector(handle: Any, dtype: Any, size: int) -> DeviceArray:
    """A new array of one axis on the handle's stream."""
    return result(handle, _vector_spec(dtype, size))


@lru_cache(1024)
def _vector_spec(dtype: Any, size: int) -> Any:
    return spec(Layout.packed(dtype, (size,)))


def like(handle: Any, model: Part, dtype: Any = None) -> Part:
    """A new array with the shape and the order of axes of another."""
    layout = model.layout._replace(dtype=np.dtype(dtype or model.dtype))
    return Part.of(result(handle, spec(dense_like(layout))), "")


def target(
    handle: Any, out: Part[Out] | Out | None, dtype: Any, shape: Ints, format: str = "NCHW"
) -> Part[Out]:
    """`out`, if it has the shape and would not cut off fractions; or if it is None, a new array."""
    if out is None:
        return new(handle, dtype, shape, format)
    part = Part.of(out, "out")
    check_shape("out", part, shape)
    if dtype is not None and part.dtype.kind in "biu" and np.dtype(dtype).kind in "fV":
        check_kind("out", part, REAL)
    return part


def target_like(handle: Any, out: Part[Out] | Out | None, model: Part, dtype: Any = None) -> Part[Out]:
    """`target` for a result that has the shape of `model`, and if it is new, its order of axes too."""
    return like(handle, model) if out is None else target(handle, out, dtype, model.shape)


def real_target(handle: Any, out: Part[Out] | Out | None, x: Part, shape: Ints) -> Part[Out]:
    """`target` for a result in x's format and type, or for ints in float32."""
    return target(handle, out, x.dtype if kind_of(x.dtype) == REAL else np.float32, shape, x.format)


def check_shape(name: str, part: Part, shape: Ints) -> None:
    if part.shape != tuple(shape):
        raise ArgumentError(f"{name} must have the shape {tuple(shape)}, not {part.shape}")


def check_kind(name: str, part: Part, kind: str) -> None:
    """Refuse an array that is not of ints (WHOLE), or not of floats (REAL)."""
    if kind_of(part.dtype) != kind:
        wanted = {WHOLE: "ints", REAL: "floats"}[kind]
        raise ArgumentTypeError(f"{name} must be an array of {wanted}, not of {part.dtype}")


def sums_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type that an element type is accumulated in."""
    return real_type(dtype) if kind_of(dtype) == REAL else np.dtype(np.int64)

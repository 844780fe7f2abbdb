"""The caller's arrays: how each library makes and views them, and what one call does with them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

from numpy.typing import DTypeLike

from cydnn._calls.generated import types as t
from cydnn._calls.manual.handle import as_handle
from cydnn._calls.operands import address, operands, repacked, result, spec
from cydnn._calls.options import Option
from cydnn.runtime import copies
from cydnn.runtime.arguments import check_given
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, named
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import Ints, Layout
from cydnn.typing import Array

if TYPE_CHECKING:
    from cydnn import Handle

Theirs = TypeVar("Theirs", bound=Array)  # an array of the caller's library

ALIGNMENT = 16  # cuDNN's kernels load this many bytes at once
LAYOUT = Option("the layout", NCHW=t.CUDNN_TENSOR_NCHW, NHWC=t.CUDNN_TENSOR_NHWC)


def _is_of(array: object, library: str, class_name: str) -> bool:
    """A library that nobody has imported has made no array."""
    return library in sys.modules and isinstance(array, getattr(sys.modules[library], class_name))


def layout_of(array: Array | None, name: str) -> Layout:
    """The type, shape and strides of an argument."""
    check_given(array, name)
    with named(name):
        layout = locate(array)[1]
        if not (
            isinstance(array, DeviceArray)
            or _is_of(array, "cupy", "ndarray")
            or _is_of(array, "torch", "Tensor")
        ):
            raise ArgumentTypeError(
                f"expected an array of CuPy, PyTorch or cydnn, not {type(array).__name__}"
            )
    return layout


def channels_first(array: Array, name: str, layout: int) -> Array:
    """A view as (N, C, spatial) of an array whose axes are in the order that `layout` names."""
    rank = len(layout_of(array, name).shape)
    if LAYOUT.member(layout) == t.CUDNN_TENSOR_NCHW or rank < 3:
        return array
    native: Any = array
    permute = native.permute if _is_of(array, "torch", "Tensor") else native.transpose
    return cast(Array, permute((0, rank - 1, *range(1, rank - 1))))


def reshaped(array: Theirs, shape: Sequence[int]) -> Theirs:
    """A view of a row-major array under another shape."""
    native: Any = array
    return cast(Theirs, native.reshape(tuple(shape)))


def row_major(array: Array, name: str) -> Layout:
    """The layout of an array that is described or written as it lies."""
    layout = layout_of(array, name)
    if not layout.is_packed("NCHW"):
        raise ArgumentError(
            f"{name} must be C-contiguous, and has the shape {layout.shape} by {layout.strides}"
        )
    return Layout.packed(layout.dtype, layout.shape)


class Calling(named, Generic[Theirs]):
    """The body of a function, whose `first` array gives the library, the device and the stream.

    `layout` is that array's, as it would be in row-major order.
    """

    def __init__(self, function: str, name: str, first: Theirs, handle: Handle | None = None) -> None:
        super().__init__(function)
        with named(function):
            given = layout_of(first, name)
        self.first: Any = first
        self.layout = Layout.packed(given.dtype, given.shape)
        if handle is None:
            handle = operands(function, None, (name,), first)[0]
        self.handle = as_handle(handle, function)

    def __enter__(self) -> Self:  # type: ignore[override]
        return self

    def empty(self, shape: Ints, dtype: DTypeLike | None = None) -> Theirs:
        """A row-major result from the library's own pool, by default of the first array's type."""
        first = self.first
        layout = Layout.packed(self.layout.dtype if dtype is None else dtype, shape)
        if isinstance(first, DeviceArray):
            return cast(Theirs, result(self.handle, spec(layout)))
        if _is_of(first, "torch", "Tensor"):
            element = getattr(sys.modules["torch"], layout.dtype.name)
            return cast(Theirs, first.new_empty(shape, dtype=element))
        with first.device:
            return cast(Theirs, sys.modules["cupy"].empty(shape, layout.dtype))

    def deliver(self, computed: DeviceArray, shape: Ints) -> Theirs:
        """A result of ours, under `shape`, as an array of the library."""
        if isinstance(self.first, DeviceArray):
            return cast(Theirs, computed.reshape(shape))
        array = self.empty(shape, computed.dtype)
        copies.copy(array, computed.reshape(shape), self.handle.stream)
        return array

    def dense(self, array: Array, name: str, wanted: Layout | None = None) -> Array:
        """The array if it is row-major and aligned, or else such a copy.

        It must have the shape and the type of `wanted`.
        """
        given = layout_of(array, name)
        if wanted is not None and given.shape != wanted.shape:
            raise ArgumentError(f"{name} must have the shape {wanted.shape}, not {given.shape}")
        if wanted is not None and given.dtype != wanted.dtype:
            raise ArgumentTypeError(f"{name} must be {wanted.dtype}, not {given.dtype}")
        if given.is_packed("NCHW") and not address(array) % ALIGNMENT:
            return array
        with named(name):
            return repacked(self.handle, array, spec(Layout.packed(given.dtype, given.shape)))

"""The dense layout that stands for an array of any rank and strides, and its descriptor."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cydnn.descriptors.tensor import TensorDescriptor
from cydnn.runtime.arguments import format_of
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Ints, Layout, as_ints
from cydnn.typing import DTypeLike, Format, IntsLike


def tensor(shape: Ints, dtype: DTypeLike, format: Format = "NCHW") -> TensorDescriptor:
    """A descriptor. One of an empty shape is never used, but lets the settings be checked."""
    return TensorDescriptor([size or 1 for size in shape], dtype, format)


def flat(layout: Layout) -> TensorDescriptor:
    """The descriptor of a dense array's elements, in memory order."""
    return tensor((1, 1, 1, layout.size), layout.dtype)


def by_channel(layout: Layout, name: str = "input") -> Layout:
    """The dense layout of (N, C, anything), in its format."""
    if len(layout.shape) < 2 or layout.shape[1] == 0:
        raise ArgumentError(f"{name} must be (N, C, ...) with C of 1 or more, not {layout.shape}")
    return Layout.packed(layout.dtype, layout.shape, format_of(layout))


class Images(NamedTuple):
    """How the arrays of a convolution or of pooling look, to the caller and to cuDNN.

    Shapes here have a batch axis, which the caller's may lack. cuDNN gets 1-D images as one row.
    """

    dtype: np.dtype[Any]
    format: Format
    ndim: int
    batched: bool

    @classmethod
    def of(cls, name: str, layout: Layout, ndim: int) -> Images:
        """Those like `layout`, with `ndim` spatial axes."""
        if not 1 <= ndim <= 3:
            raise ArgumentError(
                f"there must be 1 to 3 spatial axes, not {ndim}; {name} is {layout.shape}"
            )
        images = cls(layout.dtype, "NCHW", ndim, len(layout.shape) != ndim + 1)
        shape = images.shape(name, layout.shape)
        strides = layout.strides if images.batched else (layout.size, *layout.strides)
        return images._replace(format=format_of(Layout(layout.dtype, shape, strides)))

    def shape(self, name: str, given: IntsLike) -> Ints:
        """A shape of the caller's, checked, as (N, C, spatial)."""
        given = as_ints(given, name)
        shape = given if self.batched else (1, *given)
        if len(shape) != self.ndim + 2 or min(shape[1:]) < 1 or shape[0] < 0:
            raise ArgumentError(
                f"{name} must be {'(N, C)' if self.batched else 'C'} and {self.ndim} spatial axes, "
                f"of which only N may be empty, not {given}"
            )
        return shape

    def for_cudnn(self, values: Ints, neutral: int = 1) -> Ints:
        """The values of the spatial axes, with that of the row for 1-D."""
        return (neutral, *values) if self.ndim == 1 else values

    def layout(self, shape: Ints) -> Layout:
        dtype, shape, strides = Layout.packed(self.dtype, shape, self.format)
        return Layout(dtype, shape, strides) if self.batched else Layout(dtype, shape[1:], strides[1:])

    def cudnn_shape(self, shape: Ints) -> Ints:
        """An empty batch is never run, but as one of 1 it lets the settings be checked."""
        return (shape[0] or 1, shape[1], *self.for_cudnn(shape[2:]))

    def tensor(self, shape: Ints) -> TensorDescriptor:
        return tensor(self.cudnn_shape(shape), self.dtype, self.format)

"""What a pass of batch normalisation computes, and on which elements."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cydnn._calls.families.activation import Activation
from cydnn.runtime.arguments import real_type
from cydnn.runtime.layouts import Layout
from cydnn.tuning.epilogue import IDENTITY


class Channels(NamedTuple):
    """A packed tensor as (outer, channels, inner), where the statistics are one for each channel.

    If they are one for each activation, and the tensor is NHWC, `interleaved` is its own C.
    """

    dtype: np.dtype[np.generic]
    outer: int
    channels: int
    inner: int
    interleaved: int = 1

    @classmethod
    def of(cls, x: Layout, per_activation: bool) -> Channels:
        """For a packed x of (N, C, ...)."""
        images, channels, pixels = *x.shape[:2], math.prod(x.shape[2:])
        if per_activation:
            return cls(x.dtype, images, channels * pixels, 1, channels if x.format == "NHWC" else 1)
        if x.format == "NHWC":
            return cls(x.dtype, images * pixels, channels, 1)
        return cls(x.dtype, images, channels, pixels)

    @property
    def size(self) -> int:
        return self.outer * self.channels * self.inner

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def parameter_type(self) -> np.dtype[np.generic]:
        return real_type(self.dtype)


class Pass(NamedTuple):
    """One call's work.

    `training` uses the batch's own statistics. `adds` adds a multiple of another tensor to the result.
    In training the activation is ReLU or none, and a mask takes ReLU's slope to the backward pass.
    """

    training: bool
    backward: bool
    adds: bool = False
    activation: Activation = IDENTITY

    @property
    def sums(self) -> bool:
        """Whether it must read a whole channel before it writes any of it."""
        return self.training or self.backward

    @property
    def masks(self) -> bool:
        return self.training and self.activation.mode != IDENTITY.mode


def describe(x: Layout, training: bool) -> str:
    """A problem in the log."""
    phase = "training" if training else "inference"
    return f"batch norm of {x.dtype} {x.shape} {x.format or x.strides} in {phase}"

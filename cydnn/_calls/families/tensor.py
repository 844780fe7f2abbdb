"""The contents of a tensor descriptor, and why cuDNN refuses one."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from cydnn._calls.failures import not_supported
from cydnn._calls.families.common import check_member
from cydnn._calls.generated import tensor as c
from cydnn._calls.generated import types as t
from cydnn._calls.options import DATA_TYPE, FORMAT, as_data_type, dtype_and_lanes
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import MAX_RANK, Ints, Layout, as_ints, packed_strides

MAX_ELEMENTS = (1 << 31) - 1


class Tensor(NamedTuple):
    """A tensor's type, shape and strides. For a vector type, the strides count vectors."""

    data_type: t.cudnnDataType_t
    shape: Ints
    strides: Ints

    @classmethod
    def of(cls, shape: Any, dtype: Any = "float32", format: Any = None, strides: Any = None) -> Tensor:
        """From the arguments of `TensorDescriptor`."""
        shape, data_type = as_ints(shape, "shape"), as_data_type(dtype)
        if strides is None:
            member = resolve_format(data_type, format, shape)
            return cls(data_type, shape, strides_for(data_type, member, shape))
        strides = as_ints(strides, "strides")
        if format is not None or dtype_and_lanes(data_type)[1] > 1:
            raise ArgumentError("strides cannot be given together with a format or a vector type")
        if len(strides) != len(shape):
            raise ArgumentError(f"shape {shape} and strides {strides} differ in length")
        return cls(data_type, shape, strides)

    @classmethod
    def read(cls, descriptor: Any) -> Tensor | None:
        data_type, rank, shape, strides = c.cudnnGetTensorNdDescriptor(descriptor, MAX_RANK)
        return cls(data_type, tuple(shape), tuple(strides)) if rank else None

    def write(self, descriptor: Any) -> None:
        rank = len(self.shape)
        if self.lanes > 1:
            format = t.CUDNN_TENSOR_NCHW_VECT_C
            c.cudnnSetTensorNdDescriptorEx(descriptor, format, self.data_type, rank, self.shape)
        else:
            c.cudnnSetTensorNdDescriptor(descriptor, self.data_type, rank, self.shape, self.strides)

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_and_lanes(self.data_type)[0]

    @property
    def lanes(self) -> int:
        return dtype_and_lanes(self.data_type)[1]

    @property
    def format_name(self) -> str | None:
        return "NCHW_VECT_C" if self.lanes > 1 else self.layout.format

    @property
    def nearest_format(self) -> str:
        """The format for an output: this one, or for free strides, the one with the same order."""
        return self.format_name or ("NHWC" if self.layout.order[-1] == 1 else "NCHW")

    @property
    def layout(self) -> Layout:
        """The memory. A vector type has one more axis: (N, C / lanes, spatial, lanes)."""
        dtype, lanes = dtype_and_lanes(self.data_type)
        if lanes == 1:
            return Layout(dtype, self.shape, self.strides)
        strides = (*(step * lanes for step in self.strides), 1)
        return Layout(dtype, (*_in_vectors(self.shape, lanes), lanes), strides)

    def packed(self, format: str) -> Tensor:
        """The same tensor with no gaps."""
        return self._replace(strides=packed_strides(self.shape, format))


def _in_vectors(shape: Ints, lanes: int) -> Ints:
    return tuple(size // lanes if axis == 1 else size for axis, size in enumerate(shape))


def resolve_format(data_type: int, format: Any, shape: Ints) -> t.cudnnTensorFormat_t:
    """The format's member. None is NCHW, or NCHW_VECT_C for a vector type."""
    if format is None:
        format = "NCHW_VECT_C" if dtype_and_lanes(data_type)[1] > 1 else "NCHW"
    member = t.cudnnTensorFormat_t(FORMAT.member(format))
    check_format(data_type, member, shape)
    return member


def strides_for(data_type: int, format: int, shape: Ints) -> Ints:
    """The strides that cuDNN gives a format."""
    return packed_strides(_in_vectors(shape, dtype_and_lanes(data_type)[1]), FORMAT.word(format))


def check_format(data_type: int, format: int, shape: Ints) -> None:
    check_member("format", format, t.cudnnTensorFormat_t)
    lanes, word = dtype_and_lanes(data_type)[1], DATA_TYPE.word(data_type)
    if (lanes > 1) != (format == t.CUDNN_TENSOR_NCHW_VECT_C):
        raise ArgumentError(
            f"NCHW_VECT_C and the vector types go only together, and this is {word} in "
            f"{FORMAT.word(format)}"
        )
    if len(shape) > 1 and shape[1] % lanes:
        raise ArgumentError(f"{word} needs a multiple of {lanes} channels, not {shape[1]}")


def check_shape(shape: Ints, least_rank: int) -> None:
    if not least_rank <= len(shape) <= MAX_RANK:
        fix = "; add axes of size 1" if len(shape) < least_rank else ""
        raise ArgumentError(
            f"shape {shape} has {len(shape)} axes, and cuDNN takes {least_rank} to {MAX_RANK}{fix}"
        )
    if min(shape) < 1:
        raise ArgumentError(f"shape {shape} has a size below 1; cuDNN has no empty tensors")


def check_count(shape: Ints, span: int) -> None:
    count = max(span, math.prod(shape))
    if count > MAX_ELEMENTS:
        raise not_supported(
            f"shape {shape} spans {count} elements, and a descriptor holds at most {MAX_ELEMENTS} "
            f"(2^31 - 1); split the batch, or for a convolution, pooling or softmax, use "
            f"cydnn.functional or a cydnn.ConvolutionProblem, which do"
        )


def check_type(data_type: int, *more: str) -> None:
    usable = "float64", "float32", "float16", "bfloat16", "int8", "uint8", *more
    if (name := dtype_and_lanes(data_type)[0].name) not in usable:
        raise ArgumentError(f"this descriptor takes {', '.join(usable)}, and not {name}")


def check_strided(data_type: int, shape: Ints, strides: Ints) -> None:
    check_shape(shape, 2)
    check_type(data_type, "int32")
    if any(step == 0 and size > 1 for size, step in zip(shape, strides, strict=True)):
        raise ArgumentError(f"strides {strides} have a 0; to broadcast, give that axis size 1")
    low, high = Layout(dtype_and_lanes(data_type)[0], shape, strides).reach
    check_count(shape, high - low)


def check_packed(data_type: int, format: int, shape: Ints) -> None:
    check_format(data_type, format, shape)
    check_strided(data_type, shape, strides_for(data_type, format, shape))


def check_channels_last(format: int, rank: int) -> None:
    """cuDNN accepts this, and makes up the strides."""
    if format == t.CUDNN_TENSOR_NHWC and rank == 2:
        raise ArgumentError("NHWC needs at least 3 axes, not 2; use CUDNN_TENSOR_NCHW")

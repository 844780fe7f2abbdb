"""The contents of a spatial transformer descriptor, its rules and its emulation."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cydnn._calls.failures import not_supported
from cydnn._calls.families.common import Array, blend, check_member
from cydnn._calls.families.layers import IEEE_FLOATS, check_ranks, check_same_shape, check_types
from cydnn._calls.families.tensor import Tensor, check_count, check_shape
from cydnn._calls.generated import spatial_transformer as c
from cydnn._calls.generated import types as t
from cydnn._calls.options import DATA_TYPE, as_data_type, dtype_and_lanes
from cydnn.reference import spatial_transformer as reference
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Ints, Layout, as_ints

MAX_GRADIENT_CHANNELS = 1024
MAX_IMAGES = 65535
Blended = tuple[Array, float, float]


class SpatialTransformer(NamedTuple):
    """The shape and type of a transformer's output. C has no getter, so there is no `read`."""

    shape: Ints
    data_type: t.cudnnDataType_t

    @classmethod
    def of(cls, shape: Any, dtype: Any) -> SpatialTransformer:
        return cls(as_ints(shape, "shape"), as_data_type(dtype))

    def write(self, descriptor: Any) -> None:
        c.cudnnSetSpatialTransformerNdDescriptor(
            descriptor, t.CUDNN_SAMPLER_BILINEAR, self.data_type, len(self.shape), self.shape
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_and_lanes(self.data_type)[0]

    def check(self, x: Tensor, y: Tensor) -> None:
        """Raise unless the sampler can take x to y. The grid's bounds rest on this."""
        check_ranks("the sampler", 4, 4, x=x, y=y)
        check_types("the sampler", IEEE_FLOATS, x=x, y=y, transformer=Tensor(self.data_type, (), ()))
        if y.shape != (*x.shape[:2], *self.shape[2:]) or y.shape[0] != self.shape[0]:
            raise ArgumentError(
                f"the output {y.shape} must have the N and C of the input {x.shape}, and the N, H and "
                f"W of the transformer's {self.shape}"
            )

    def check_backward(self, x: Tensor, dx: Tensor, dy: Tensor) -> None:
        self.check(x, dy)
        check_same_shape(x=x, dx=dx)
        check_types("the sampler", IEEE_FLOATS, x=x, dx=dx)


@lru_cache(256)
def theta_layout(transformer: SpatialTransformer | None) -> Layout:
    transformer = known(transformer)
    return Layout.packed(transformer.dtype, (transformer.shape[0], 2, 3))


@lru_cache(256)
def grid_layout(transformer: SpatialTransformer | None) -> Layout:
    transformer = known(transformer)
    count, _, height, width = transformer.shape
    return Layout.packed(transformer.dtype, (count, height, width, 2))


def known(transformer: SpatialTransformer | None) -> SpatialTransformer:
    if transformer is None:
        raise ArgumentError(
            "cuDNN cannot tell what a spatial transformer that C code made is set to, so its arrays "
            "cannot be checked; set it again through cydnn"
        )
    return transformer


def check_output(shape: Ints) -> None:
    """cuDNN accepts any shape here, and writes past its descriptor if there are over 8 axes."""
    if len(shape) != 4:
        raise not_supported(f"a spatial transformer's output is (N, C, H, W), not {shape}")
    check_shape(shape, 4)
    check_count(shape, 2 * shape[0] * shape[2] * shape[3])


def check_settings(sampler: int, data_type: int) -> None:
    check_member("samplerType", sampler, t.cudnnSamplerType_t)
    if (word := DATA_TYPE.word(data_type)) not in IEEE_FLOATS:
        raise ArgumentError(f"a spatial transformer takes {', '.join(IEEE_FLOATS)}, and not {word}")


def check_images(transformer: SpatialTransformer | None) -> None:
    if (count := known(transformer).shape[0]) > MAX_IMAGES:
        raise not_supported(
            f"cuDNN takes at most {MAX_IMAGES} images, not {count}; split the batch, or call the "
            f"method of the SpatialTransformerDescriptor, which does"
        )


def blame_images(handle: Any, transformer: SpatialTransformer | None) -> None:
    """After a GPU's sampler has failed. It does take more images if they are small."""
    if handle.device != "cpu":
        check_images(transformer)


def check_channels(x: Tensor) -> None:
    if x.shape[1] > MAX_GRADIENT_CHANNELS:
        raise not_supported(
            f"the sampler's gradient takes at most {MAX_GRADIENT_CHANNELS} channels, not {x.shape[1]}; "
            f"split them, and sum dgrid over the parts"
        )


def sampler_backward(dy: Array, x: Array, grid: Array, dx: Blended, dgrid: Blended) -> None:
    for (out, alpha, beta), gradient in zip((dx, dgrid), reference.backward(dy, x, grid), strict=True):
        blend(out, gradient, alpha, beta)

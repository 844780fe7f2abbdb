"""The types that the public signatures use, for annotating programs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, SupportsIndex, TypeAlias

import numpy.typing

__all__ = ["Array", "Buffer", "DTypeLike", "Format", "IntsLike"]


class SupportsDLPack(Protocol):
    """An array of cydnn, PyTorch, CuPy or JAX; or on the reference device, of NumPy."""

    def __dlpack_device__(self) -> tuple[Any, int]: ...


class SupportsCudaArrayInterface(Protocol):
    """An array of numba-cuda, or of any other library with CUDA's array interface."""

    @property
    def __cuda_array_interface__(self) -> Mapping[str, Any]: ...


Array: TypeAlias = SupportsDLPack | SupportsCudaArrayInterface
Buffer: TypeAlias = Array | int  # where a descriptor gives the layout, a bare address serves too
DTypeLike: TypeAlias = numpy.typing.DTypeLike
Format: TypeAlias = Literal["NCHW", "NHWC"]
IntsLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]  # one for each axis, or one for all

"""The attention calls that have an output which may be NULL, or give a view of the weights."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from cydnn._calls.families.attention import WEIGHT_NAMES, places
from cydnn._calls.families.tensor import Tensor
from cydnn._calls.generated import attention as c
from cydnn.runtime.arrays import array_at
from cydnn.runtime.c_values import plain_address
from cydnn.runtime.errors import CudnnError
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import Layout
from cydnn.typing import Buffer

if TYPE_CHECKING:
    import cydnn


class cudnnGetMultiHeadAttnBuffersResult(NamedTuple):
    weightSizeInBytes: int
    workSpaceSizeInBytes: int
    reserveSpaceSizeInBytes: int


def cudnnGetMultiHeadAttnBuffers(
    handle: cydnn.Handle, attnDesc: cydnn.AttnDescriptor, reserveSpaceSizeInBytes: object = ...
) -> cudnnGetMultiHeadAttnBuffersResult:
    """The bytes of each buffer for training, or with `reserveSpaceSizeInBytes=None` for inference.

    Returns weightSizeInBytes, workSpaceSizeInBytes and reserveSpaceSizeInBytes, which for inference
    is 0.
    """
    reserve = ctypes.c_size_t()
    address = 0 if reserveSpaceSizeInBytes is None else ctypes.addressof(reserve)
    weights, workspace = c.cudnnGetMultiHeadAttnBuffers(handle, attnDesc, address)
    return cudnnGetMultiHeadAttnBuffersResult(weights, workspace, reserve.value)


def cudnnGetMultiHeadAttnWeights(
    handle: cydnn.Handle,
    attnDesc: cydnn.AttnDescriptor,
    wKind: int,
    weightSizeInBytes: int,
    weights: Buffer,
    wDesc: cydnn.TensorDescriptor,
) -> cydnn.DeviceArray | Any:
    """Find one matrix or bias, and set `wDesc` to its shape (heads, out, in) and its strides.

    Returns wAddr: a flat view of `weights`, an int for an int, or None if there is no such weight.
    """
    address = c.cudnnGetMultiHeadAttnWeights(handle, attnDesc, wKind, weightSizeInBytes, weights, wDesc)
    attn = attnDesc.contents
    if handle.device == "cpu":  # an emulation cannot set a descriptor while its call holds it
        _, layout = places(attn).get(WEIGHT_NAMES[wKind], (0, Layout(attn.dtype, (), ())))
        with suppress(*() if address else (CudnnError,)):  # no axes are refused, which unsets it
            Tensor(attn.data_type, layout.shape, layout.strides).write(wDesc)
    if not address or type(plain_address(weights)) is int:
        return address or None
    return array_at(address, Layout.packed(attn.dtype, (wDesc.size,)), locate(weights)[2], weights)

"""The RNN calls that give views of the weight space, or leave kernels in the descriptor."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from cydnn._calls.families.rnn import dropout_of
from cydnn._calls.families.tensor import Tensor
from cydnn._calls.generated import kinds
from cydnn._calls.generated import rnn as c
from cydnn._calls.generated.types import CUDNN_RNN_ALGO_PERSIST_DYNAMIC
from cydnn.runtime.arrays import array_at
from cydnn.runtime.c_values import plain_address
from cydnn.runtime.errors import CudnnError
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import Layout
from cydnn.typing import Buffer

if TYPE_CHECKING:
    import cydnn


def cudnnBuildRNNDynamic(handle: cydnn.Handle, rnnDesc: cydnn.RNNDescriptor, miniBatch: int) -> None:
    """Compile the kernels of PERSIST_DYNAMIC for one batch size. Other algorithms need nothing."""
    rnn = kinds.RNN.contents_of(rnnDesc, "cudnnBuildRNNDynamic: rnnDesc")
    try:
        c.cudnnBuildRNNDynamic(handle, rnnDesc, miniBatch)
    except CudnnError:
        # A failed call leaves its descriptor unset, but programs fall back from this one.
        if rnn.built is not None:  # else C code owns it, and it is read anew anyway
            rnn.write(rnnDesc, dropout_of(rnnDesc))
        raise
    if rnn.algo == CUDNN_RNN_ALGO_PERSIST_DYNAMIC:
        rnnDesc._hold("built", [rnn.build_key, int(miniBatch), handle.stream._ordinal])


def cudnnGetRNNWeightParams(
    handle: cydnn.Handle,
    rnnDesc: cydnn.RNNDescriptor,
    pseudoLayer: int,
    weightSpaceSize: int,
    weightSpace: Buffer | None,
    linLayerID: int,
    mDesc: cydnn.TensorDescriptor | None,
    bDesc: cydnn.TensorDescriptor | None,
) -> Any:
    """The matrix and the bias of one linear map in one direction of one layer.

    `linLayerID` counts the gates' maps of the input, then those of the state, then the projection.
    The descriptors are set to (1, rows, columns) and (1, rows, 1).

    Returns mAddr and bAddr: flat views of `weightSpace`, or None for a weight that the network
    lacks. For an int they are ints, and for None the offsets in bytes.
    """
    # C may pass NULL, or one descriptor twice, of which the bias is the last to be written.
    described = [
        kinds.Tensor.create() if mDesc is None or mDesc is bDesc else mDesc,
        kinds.Tensor.create() if bDesc is None else bDesc,
    ]
    result = c.cudnnGetRNNWeightParams(
        handle, rnnDesc, pseudoLayer, weightSpaceSize, weightSpace, linLayerID, *described
    )
    rnn, views = rnnDesc.contents, list[Any]()
    blocks = rnn.linear_map(pseudoLayer, linLayerID)
    for address, block, descriptor in zip(result, blocks, described, strict=True):
        if handle.device == "cpu":
            _describe(descriptor, block, rnn.data_type)
        if block is None or weightSpace is None or type(plain_address(weightSpace)) is int:
            views.append(block and address)
        else:
            flat = Layout.packed(rnn.dtype, (math.prod(block.shape),))
            views.append(array_at(address, flat, locate(weightSpace)[2], weightSpace))
    return type(result)(*views)


def _describe(descriptor: Any, block: Any, data_type: int) -> None:
    """What cuDNN does to a descriptor, which an emulation cannot set while its call holds it."""
    if block is not None:
        Tensor.of((1, *block.shape, 1)[:3], data_type).write(descriptor)
    else:
        descriptor._blank()  # C code looks for a rank of 0

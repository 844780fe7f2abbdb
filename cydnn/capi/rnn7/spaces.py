"""cuDNN 7's sizes of an RNN's memory, and the place of each matrix and bias in its weights."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from cydnn._calls.families.filter import Filter
from cydnn._calls.families.rnn import RNN
from cydnn._calls.generated import cudnn as c
from cydnn._calls.generated import kinds
from cydnn._calls.generated import types as t
from cydnn.capi.rnn7.translation import (
    Network,
    batch_and_size,
    check_weights_type,
    data_descriptor,
    old_call,
    packed,
    twin_of,
    with_input,
)
from cydnn.runtime.errors import ArgumentError, NotSupportedError
from cydnn.runtime.layouts import as_int

if TYPE_CHECKING:
    from collections.abc import Sequence

    from cydnn import FilterDescriptor, Handle, RNNDataDescriptor, RNNDescriptor, TensorDescriptor
    from cydnn.typing import Buffer

_PADDED = c.CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_UNPACKED, c.CUDNN_RNN_DATA_LAYOUT_BATCH_MAJOR_UNPACKED
_MATRIX, _BIAS = 0, 1  # their order in the results of cudnnGetRNNWeightParams


def _padded_forms(rnn: RNN, x_desc: RNNDataDescriptor) -> list[RNNDataDescriptor]:
    """The other layouts in which the `Ex` calls may bring this batch, with some padding."""
    if rnn.flags != c.CUDNN_RNN_PADDED_IO_ENABLED:
        return []
    x = x_desc.contents
    if rnn.algo == c.CUDNN_RNN_ALGO_STANDARD:
        x = x._replace(lengths=(*x.lengths[:-1], max(x.lengths[-1] - 1, 1)))
    return [data_descriptor(x._replace(order=order)) for order in _PADDED]


def _temp_sizes(
    handle: Handle, rnnDesc: RNNDescriptor, x_desc: RNNDataDescriptor, modes: Sequence[int]
) -> list[t.cudnnGetRNNTempSpaceSizesResult]:
    """The sizes for each mode and layout that an old size has to serve. Only the first must run."""
    network = Network.of(rnnDesc, x_desc, "xDesc")
    twin = twin_of(handle, rnnDesc, network.rnn, network.batch)
    forms = x_desc, *_padded_forms(network.rnn, x_desc)
    first, *others = ((mode, form) for form in forms for mode in modes)
    sizes = [c.cudnnGetRNNTempSpaceSizes(handle, twin, *first)]
    for mode, form in others:
        with suppress(NotSupportedError):
            sizes.append(c.cudnnGetRNNTempSpaceSizes(handle, twin, mode, form))
    return sizes


@old_call()
def cudnnGetRNNWorkspaceSize(
    handle: Handle, rnnDesc: RNNDescriptor, seqLength: int, xDesc: Sequence[TensorDescriptor]
) -> int:
    """The bytes of workspace for any pass over `seqLength` steps, which `xDesc` describes."""
    modes = c.CUDNN_FWD_MODE_INFERENCE, c.CUDNN_FWD_MODE_TRAINING
    sizes = _temp_sizes(handle, rnnDesc, packed(xDesc, seqLength, "xDesc"), modes)
    return max(size.workSpaceSize for size in sizes)


@old_call()
def cudnnGetRNNTrainingReserveSize(
    handle: Handle, rnnDesc: RNNDescriptor, seqLength: int, xDesc: Sequence[TensorDescriptor]
) -> int:
    """The bytes that training carries between its passes over the steps of `xDesc`."""
    modes = (c.CUDNN_FWD_MODE_TRAINING,)
    sizes = _temp_sizes(handle, rnnDesc, packed(xDesc, seqLength, "xDesc"), modes)
    return max(size.reserveSpaceSize for size in sizes)


def _for_step(rnnDesc: RNNDescriptor, xDesc: TensorDescriptor) -> RNN:
    rnn, step = kinds.RNN.contents_of(rnnDesc, "rnnDesc"), kinds.Tensor.contents_of(xDesc, "xDesc")
    return with_input(rnn, step.data_type, batch_and_size(step, "xDesc")[1])


@old_call()
def cudnnGetRNNParamsSize(
    handle: Handle, rnnDesc: RNNDescriptor, xDesc: TensorDescriptor, dataType: int
) -> int:
    """The bytes of all matrices and biases. `xDesc` describes one step, and `dataType` is its type."""
    rnn = _for_step(rnnDesc, xDesc)
    if as_int(dataType, "dataType") != rnn.data_type:
        raise ArgumentError(f"dataType is {dataType!r}, and xDesc says {rnn.data_type!r}")
    return c.cudnnGetRNNWeightSpaceSize(handle, twin_of(handle, rnnDesc, rnn))


def _weight(
    which: int, handle: Handle, rnnDesc: RNNDescriptor, pseudoLayer: int, xDesc: TensorDescriptor,
    wDesc: FilterDescriptor, w: Buffer | None, linLayerID: int, resultDesc: FilterDescriptor,
) -> Any:  # noqa: ANN401 (an array or an int, as w is)  # fmt: skip
    rnn = _for_step(rnnDesc, xDesc)
    kinds.Filter.contents_of(wDesc, "wDesc")
    check_weights_type(w, rnn.dtype, "w")
    if not isinstance(resultDesc, kinds.Filter.cls) or resultDesc.closed:
        kinds.Filter.contents_of(resultDesc, "resultDesc")  # it says which of the two
    twin = twin_of(handle, rnnDesc, rnn)
    place = c.cudnnGetRNNWeightParams(
        handle, twin, pseudoLayer, rnn.weights.nbytes, w, linLayerID, None, None
    )[which]
    block = rnn.linear_map(as_int(pseudoLayer, "pseudoLayer"), as_int(linLayerID, "linLayerID"))[which]
    if block is None:
        resultDesc._blank()  # C code looks for a rank of 0
    else:
        Filter(rnn.data_type, c.CUDNN_TENSOR_NCHW, (1, *block.shape, 1)[:3]).write(resultDesc)
    return place


@old_call(weightSpace="w", resultDesc="linLayerMatDesc")
def cudnnGetRNNLinLayerMatrixParams(
    handle: Handle, rnnDesc: RNNDescriptor, pseudoLayer: int, xDesc: TensorDescriptor,
    wDesc: FilterDescriptor, w: Buffer | None, linLayerID: int, linLayerMatDesc: FilterDescriptor,
) -> Any:  # noqa: ANN401 (an array or an int, as w is)  # fmt: skip
    """The matrix of one linear map in one direction of one layer, as cudnnGetRNNWeightParams gives it.

    `linLayerMatDesc` is set to (1, rows, columns), or to no axes for a matrix that the network lacks.
    """
    return _weight(_MATRIX, handle, rnnDesc, pseudoLayer, xDesc, wDesc, w, linLayerID, linLayerMatDesc)


@old_call(weightSpace="w", resultDesc="linLayerBiasDesc")
def cudnnGetRNNLinLayerBiasParams(
    handle: Handle, rnnDesc: RNNDescriptor, pseudoLayer: int, xDesc: TensorDescriptor,
    wDesc: FilterDescriptor, w: Buffer | None, linLayerID: int, linLayerBiasDesc: FilterDescriptor,
) -> Any:  # noqa: ANN401 (an array or an int, as w is)  # fmt: skip
    """The bias of one linear map in one direction of one layer, as cudnnGetRNNWeightParams gives it.

    `linLayerBiasDesc` is set to (1, rows, 1), or to no axes for a bias that the network lacks.
    """
    return _weight(_BIAS, handle, rnnDesc, pseudoLayer, xDesc, wDesc, w, linLayerID, linLayerBiasDesc)

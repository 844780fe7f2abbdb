"""The getter of a sequence data descriptor, whose padding has the data's own type."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cydnn._calls.generated import seq_data as c
from cydnn._calls.generated import types as t
from cydnn._calls.options import dtype_and_lanes

if TYPE_CHECKING:
    import cydnn


class cudnnGetSeqDataDescriptorResult(NamedTuple):
    dataType: t.cudnnDataType_t
    nbDims: int
    dimA: list[int]
    axes: list[t.cudnnSeqDataAxis_t]
    seqLengthArraySize: int
    seqLengthArray: list[int]
    paddingFill: float | None


def cudnnGetSeqDataDescriptor(
    seqDataDesc: cydnn.SeqDataDescriptor, nbDimsRequested: int, seqLengthSizeRequested: int
) -> cudnnGetSeqDataDescriptorResult:
    """The settings, with up to `nbDimsRequested` axes and `seqLengthSizeRequested` lengths.

    Returns dataType, nbDims, dimA, axes, seqLengthArraySize, seqLengthArray and paddingFill. The last
    is 0 if it was not set, and None for bfloat16, where asking for it makes cuDNN fail.
    """
    result = c.cudnnGetSeqDataDescriptor(seqDataDesc, nbDimsRequested, seqLengthSizeRequested, 0)
    if result.dataType == t.CUDNN_DATA_BFLOAT16:
        return cudnnGetSeqDataDescriptorResult(*result, None)
    room = np.zeros(8, dtype_and_lanes(result.dataType)[0])
    c.cudnnGetSeqDataDescriptor(seqDataDesc, 0, 0, room.ctypes.data)
    return cudnnGetSeqDataDescriptorResult(*result, room[0].item())

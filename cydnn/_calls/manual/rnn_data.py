"""The getter of an RNN data descriptor, whose padding has the data's own type."""

from __future__ import annotations

from numbers import Integral
from typing import TYPE_CHECKING, Any

from cydnn._calls.generated import rnn_data as c
from cydnn._calls.generated import types as t

if TYPE_CHECKING:
    import cydnn


def cudnnGetRNNDataDescriptor(
    rnnDataDesc: cydnn.RNNDataDescriptor, arrayLengthRequested: int
) -> t.cudnnGetRNNDataDescriptorResult:
    """A batch's settings, with the lengths of up to `arrayLengthRequested` of its sequences.

    Returns dataType, layout, maxSeqLength, batchSize, vectorSize, seqLengthArray, and paddingFill,
    which is None if it was not set.
    """
    # cuDNN writes zeros up to the length requested, which can be gigabytes that we would drop.
    batch = c.cudnnGetRNNDataDescriptor(rnnDataDesc, 0).batchSize
    is_more = isinstance(arrayLengthRequested, Integral) and batch < arrayLengthRequested < 1 << 31
    result = c.cudnnGetRNNDataDescriptor(rnnDataDesc, batch if is_more else arrayLengthRequested)
    fill: Any = None
    if result.batchSize:
        rnnDataDesc.contents.check_steps()
        fill = rnnDataDesc.contents.fill
    return result._replace(paddingFill=fill)

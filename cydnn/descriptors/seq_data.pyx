"""`SeqDataDescriptor`: the padded sequences that multi-head attention takes and gives."""

from cydnn.descriptors.tensor cimport ArrayDescriptor

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

from cydnn._calls.families.seq_data import SeqData
from cydnn._calls.generated.types import cudnnSeqDataAxis_t
from cydnn._calls.manual.handle import as_handle
from cydnn._calls.options import DATA_TYPE, DataTypeLike
from cydnn.runtime.arrays import DeviceArray, to_device
from cydnn.runtime.errors import StateError
from cydnn.typing import IntsLike, SeqDataAxis

if TYPE_CHECKING:
    from cydnn import Handle

    _Axes: TypeAlias = Sequence[SeqDataAxis | cudnnSeqDataAxis_t]


cdef class SeqDataDescriptor(ArrayDescriptor):
    """The padded sequences that `AttnDescriptor` takes and gives.

    Parameters
    ----------
    shape
        The sizes (time, batch, beam, vector), whatever their order in memory. Without it, the
        descriptor is not set.
    lengths
        The steps that count: one int for all sequences, one for each entry of the batch, or one for
        each beam of each entry. By default no sequence is padded.
    axes
        The order in memory, outermost first. It has "time", "batch" and "beam" in any order, and then
        "vector".
    """

    cdef object uploaded_for, uploaded

    def __init__(self, shape: IntsLike | None = None, dtype: DataTypeLike = "float32",
                 lengths: IntsLike | None = None,
                 axes: _Axes = ("time", "batch", "beam", "vector")) -> None:
        self._create(None if shape is None else SeqData.of(shape, dtype, lengths, axes))

    def set(self, shape: IntsLike, dtype: DataTypeLike = "float32", lengths: IntsLike | None = None,
            axes: _Axes = ("time", "batch", "beam", "vector")) -> Self:
        """Describe other sequences."""
        SeqData.of(shape, dtype, lengths, axes).write(self)
        return self

    @property
    def lengths(self) -> tuple[int, ...]:
        """The length of each beam of the first entry of the batch, then of the second, and so on."""
        return self.contents.lengths

    @property
    def axes(self) -> tuple[SeqDataAxis, ...]:
        """The order in memory, outermost first."""
        return self.contents.axis_names

    def _settings(self) -> dict[str, Any]:
        data = self.contents
        return {"shape": data.shape, "dtype": DATA_TYPE.word(data.data_type), "lengths": data.lengths,
                "axes": data.axis_names}

    def device_lengths(self, handle: Handle) -> DeviceArray:
        """`lengths` as int32 on the handle's device. The descriptor keeps it: do not write it."""
        stream = as_handle(handle, "SeqDataDescriptor.device_lengths").stream
        key, array = (self.contents.lengths, stream.device), self.uploaded
        if key != self.uploaded_for or array.closed:
            if stream.is_capturing:
                raise StateError("the sequences' lengths cannot be copied to the GPU during a graph "
                                 "capture; call SeqDataDescriptor.device_lengths before it")
            array = to_device(np.array(key[0], np.int32), stream=stream)
            self.uploaded_for, self.uploaded = key, array
        handle._pin(array)
        return array

"""`RNNDataDescriptor`: a batch of sequences of unequal length."""

from cydnn._calls.extents cimport snapshot_of
from cydnn._calls.resources cimport Resource

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from cydnn._calls.families.rnn_data import ORDER, RNNData
from cydnn._calls.generated.types import cudnnRNNDataLayout_t
from cydnn._calls.options import DATA_TYPE, DataTypeLike, as_data_type
from cydnn.descriptors.contents import from_contents
from cydnn.runtime.arrays import DeviceArray, allocate_layout
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.runtime.layouts import as_int, as_ints
from cydnn.typing import DeviceLike, IntsLike, RNNDataLayout, StreamLike


cdef class RNNDataDescriptor(Resource):
    """A batch of sequences of unequal length. By `layout`, an array of it is:

        "seq_major"    (max_length, batch, vector_size), padded
        "batch_major"  (batch, max_length, vector_size), padded
        "packed"       (sum of lengths, vector_size)

    A packed array goes step by step, with the longest sequence first. It is the `data` of PyTorch's
    `PackedSequence`. A descriptor of over 65,535 steps serves the methods of `RNNDescriptor`, and not
    the C functions.

    Parameters
    ----------
    lengths
        The number of steps in each sequence. Without it, the descriptor is not set.
    vector_size
        The number of elements in a step.
    layout
        One of the words above.
    max_length
        The number of steps that the sequences are padded to. By default it is the longest length.
    padding_fill
        The number that an output's padding is set to. With None, the padding is undefined.
    """

    lengths = from_contents("lengths")  # type: tuple[int, ...]
    batch_size = from_contents("batch")  # type: int
    max_length = from_contents("steps")  # type: int
    vector_size = from_contents("vector_size")  # type: int
    dtype = from_contents("dtype")  # type: np.dtype[Any]
    layout = from_contents("order")  # type: cudnnRNNDataLayout_t
    padding_fill = from_contents("fill")  # type: float | None
    nbytes = from_contents("layout.nbytes")  # type: int

    def __init__(self, lengths: IntsLike | None = None, vector_size: int | None = None,
                 dtype: DataTypeLike = "float32",
                 layout: RNNDataLayout | cudnnRNNDataLayout_t = "seq_major", *,
                 max_length: int | None = None, padding_fill: float | None = 0.0) -> None:
        self._create()
        if lengths is not None:
            RNNDataDescriptor.set(self, lengths, vector_size, dtype, layout, max_length=max_length,
                                  padding_fill=padding_fill)

    def set(self, lengths: IntsLike, vector_size: int, dtype: DataTypeLike = "float32",
            layout: RNNDataLayout | cudnnRNNDataLayout_t = "seq_major", *,
            max_length: int | None = None, padding_fill: float | None = 0.0) -> Self:
        """Describe another batch."""
        lengths = as_ints(lengths, "lengths")
        steps = max(lengths, default=0) if max_length is None else as_int(max_length, "max_length")
        data = RNNData.of(as_data_type(dtype), ORDER.member(layout), steps,
                          as_int(vector_size, "vector_size"), lengths, padding_fill)
        data.check_sequences()
        if self.shared:  # C may read it
            data.check_steps()
        data.write(self)
        return self

    def _stand_for(self, contents: RNNData) -> None:
        self.snapshot = snapshot_of(contents)

    @property
    def ptr(self) -> int:
        """The C pointer. C may change what it points to, so from now on each call reads it anew."""
        if self.has_value and self.snapshot is not None:
            self.snapshot.value.check_steps()
        return Resource.ptr.__get__(self)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an array that this describes."""
        return self.contents.layout.shape

    def _settings(self) -> dict[str, Any]:
        data = self.contents
        return {
            "lengths": data.lengths, "vector_size": data.vector_size,
            "dtype": DATA_TYPE.word(data.data_type), "layout": ORDER.word(data.order),
            "max_length": data.steps, "padding_fill": data.fill,
        }

    def empty(self, *, device: DeviceLike | None = None,
              stream: StreamLike | None = None) -> DeviceArray:
        """An uninitialised array that this describes."""
        return allocate_layout(self.contents.layout, device, stream)

    def zeros(self, *, device: DeviceLike | None = None,
              stream: StreamLike | None = None) -> DeviceArray:
        """An array of zeros that this describes."""
        return self.empty(device=device, stream=stream).fill(0, stream=stream)

    def to_device(self, values: ArrayLike, *, device: DeviceLike | None = None,
                  stream: StreamLike | None = None) -> DeviceArray:
        """A new array on the device that this describes.

        Parameters
        ----------
        values
            A NumPy array of `shape`, which is converted to this type.
        """
        return self.empty(device=device, stream=stream).copy_from(values, stream=stream)

    def join(self, sequences: Sequence[ArrayLike], *,
             device: DeviceLike | None = None, stream: StreamLike | None = None) -> DeviceArray:
        """One array on the device that holds the sequences, with zeros as padding.

        Parameters
        ----------
        sequences
            A NumPy array (length, vector_size) for each of `lengths`.
        """
        data = self.contents
        wanted = [(length, data.vector_size) for length in data.lengths]
        if not isinstance(sequences, (Sequence, np.ndarray)):
            raise ArgumentTypeError(f"sequences must be a list, not {type(sequences).__name__}")
        try:
            given = [np.shape(sequence) for sequence in sequences]
        except ValueError:
            raise ArgumentError("the steps of a sequence must all be of one size") from None
        if given != wanted:
            raise ArgumentError(f"the sequences must be {wanted!r:.200}, and are {given!r:.200}")
        padded = np.zeros((data.steps, data.batch, data.vector_size))
        for index, sequence in enumerate(sequences):
            padded[:len(sequence), index] = sequence
        host = np.zeros(data.layout.shape)
        data.pack(padded, host)
        return self.to_device(host, device=device, stream=stream)

    def split(self, array: DeviceArray) -> list[np.ndarray[Any, Any]]:
        """The inverse of `join`: each sequence of an array, on the host and without its padding.

        Parameters
        ----------
        array
            A `DeviceArray` that this describes.
        """
        data = self.contents
        if type(array) is not DeviceArray or array.shape != data.layout.shape:
            raise ArgumentError(f"split takes a DeviceArray of {data.layout.shape}, not {array!r:.80}")
        padded = data.unpack(array.to_host())
        return [padded[:length, index] for index, length in enumerate(data.lengths)]

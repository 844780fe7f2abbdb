"""The contents of an RNN data descriptor: sequences of unequal length, padded or packed."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cydnn._calls.failures import not_supported
from cydnn._calls.families.common import Array, check_member
from cydnn._calls.generated import rnn_data as c
from cydnn._calls.generated import types as t
from cydnn._calls.options import DATA_TYPE, Option, dtype_and_lanes
from cydnn.runtime import libraries
from cydnn.runtime.dtypes import as_element
from cydnn.runtime.errors import ArgumentError, RangeError
from cydnn.runtime.layouts import Ints, Layout

MAX_STEPS = 65535
ORDER = Option(
    "layout",
    seq_major=t.CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_UNPACKED,
    batch_major=t.CUDNN_RNN_DATA_LAYOUT_BATCH_MAJOR_UNPACKED,
    packed=t.CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED,
)


def dtype_of(data_type: int) -> np.dtype[Any]:
    """The NumPy type, if it is one that RNNs take."""
    check_member("dataType", data_type, t.cudnnDataType_t)
    if (word := DATA_TYPE.word(data_type)) not in ("float16", "bfloat16", "float32", "float64"):
        raise not_supported(f"RNNs take float16, bfloat16, float32 or float64, not {word}")
    if word == "bfloat16" and (message := libraries.need_cudnn(91300, "an RNN in bfloat16")):
        raise not_supported(message)
    return dtype_and_lanes(data_type)[0]


class RNNData(NamedTuple):
    """A batch of sequences. The padding is kept as its bytes, since it may be a NaN."""

    data_type: t.cudnnDataType_t
    order: t.cudnnRNNDataLayout_t
    steps: int
    vector_size: int
    lengths: Ints
    fill_bytes: bytes | None = None

    @classmethod
    def of(cls, data_type: int, order: int, steps: int, size: int, lengths: Ints, fill: Any) -> RNNData:
        """From the C setter's arguments."""
        fill = None if fill is None else as_element(fill, dtype_of(data_type)).tobytes()
        return cls(
            t.cudnnDataType_t(data_type), t.cudnnRNNDataLayout_t(order), steps, size, lengths, fill
        )

    @classmethod
    def read(cls, descriptor: Any) -> RNNData | None:
        """For one that is shared with C, whose getter gives 0 for a padding that was not set."""
        batch = c.cudnnGetRNNDataDescriptor(descriptor, 0).batchSize
        if not batch:
            return None
        data_type, order, steps, _, size, lengths, bits = c.cudnnGetRNNDataDescriptor(descriptor, batch)
        fill = bits.to_bytes(8, "little")[: dtype_of(data_type).itemsize]
        return cls(data_type, order, steps, size, tuple(lengths), fill)

    def write(self, descriptor: Any) -> None:
        """For too many steps, the C object gets the first stretch, and the checks keep it from C."""
        if self.is_long:
            self.stretch(0).write(descriptor)
            descriptor._stand_for(self)
            return
        c.cudnnSetRNNDataDescriptor(
            descriptor, *self[:3], self.batch, self.vector_size, self.lengths, self.fill
        )

    def check(self) -> None:
        """Raise what cuDNN's setter has against it."""
        self.check_sequences()
        self.check_steps()

    def check_steps(self) -> None:
        if self.is_long:
            raise not_supported(
                f"cuDNN takes at most {MAX_STEPS} steps, not {self.steps}; pass the states from one "
                f"stretch to the next, or use RNNDescriptor's methods, which do, with an "
                f"RNNDataDescriptor that is not shared with C"
            )

    def check_sequences(self) -> None:
        dtype_of(self.data_type)
        check_member("layout", self.order, t.cudnnRNNDataLayout_t)
        if min(self.steps, self.batch, self.vector_size) < 1:
            raise ArgumentError(
                f"{self.steps} steps, {self.batch} sequences and a vector size of {self.vector_size} "
                f"must each be at least 1"
            )
        if self.steps >= 1 << 31:
            raise RangeError(f"a sequence has fewer than 2^31 steps, not {self.steps}")
        low, high = min(self.lengths), max(self.lengths)
        if low < 0 or high > self.steps:
            raise ArgumentError(f"the lengths go from {low} to {high}, outside 0 to {self.steps}")
        if low == 0 and (message := libraries.need_cudnn(90500, "a sequence of length 0")):
            raise not_supported(message)
        descending = list(self.lengths) == sorted(self.lengths, reverse=True)
        if self.packed and not (descending and low and high == self.steps):
            raise ArgumentError(
                f"packed sequences go from the longest, of all {self.steps} steps, to the shortest, of "
                f"at least 1, and the lengths are {self.lengths!r:.200}; sort them, or pad them"
            )

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_and_lanes(self.data_type)[0]

    @property
    def batch(self) -> int:
        return len(self.lengths)

    @property
    def is_long(self) -> bool:
        """Whether it has more steps than cuDNN takes."""
        return self.steps > MAX_STEPS

    @property
    def packed(self) -> bool:
        return self.order == t.CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED

    @property
    def batch_major(self) -> bool:
        return self.order == t.CUDNN_RNN_DATA_LAYOUT_BATCH_MAJOR_UNPACKED

    @property
    def fill(self) -> float | None:
        return None if self.fill_bytes is None else float(np.frombuffer(self.fill_bytes, self.dtype)[0])

    @property
    def layout(self) -> Layout:
        """The memory: (steps, batch, size), (batch, steps, size), or packed (all vectors, size)."""
        outer = (self.batch, self.steps) if self.batch_major else (self.steps, self.batch)
        rows = (sum(self.lengths),) if self.packed else outer
        return Layout.packed(self.dtype, (*rows, self.vector_size))

    @property
    def live(self) -> Array:
        """For each step and sequence, whether it has a vector."""
        return np.arange(self.steps)[:, None] < np.array(self.lengths)

    def stretch(self, start: int) -> RNNData:
        """As many steps from `start` on as cuDNN takes. A packed one drops ended sequences."""
        steps = min(self.steps - start, MAX_STEPS)
        lengths = tuple(min(max(length - start, 0), steps) for length in self.lengths)
        return self._replace(
            steps=steps, lengths=tuple(filter(None, lengths)) if self.packed else lengths
        )

    def place_of(self, start: int, end: int) -> tuple[slice, ...]:
        """Where an array has these steps."""
        if self.packed:
            start, end = (sum(min(length, step) for length in self.lengths) for step in (start, end))
        return (slice(None), slice(start, end)) if self.batch_major else (slice(start, end),)

    def unpack(self, array: Array) -> Array:
        """An array of this layout as (steps, batch, size), with zeros for padding."""
        padded, live = np.zeros((self.steps, self.batch, self.vector_size), array.dtype), self.live
        padded[live] = array if self.packed else self._by_step(array)[live]
        return padded

    def pack(self, padded: Array, out: Array) -> None:
        """The inverse of `unpack`. With no padding set, that part of `out` is left alone."""
        live = self.live
        if self.packed:
            out[...] = padded[live]
            return
        self._by_step(out)[live] = padded[live]
        if self.fill is not None:
            self._by_step(out)[~live] = self.fill

    def _by_step(self, array: Array) -> Array:
        return array.swapaxes(0, 1) if self.batch_major else array

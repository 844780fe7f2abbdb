"""`RNNSpace`: all the memory that an RNN's passes share, and the order that they must come in."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cydnn._calls.families.rnn import RNN, dropout_of
from cydnn._calls.families.rnn_data import RNNData
from cydnn._calls.generated import cudnn as c
from cydnn._calls.generated import kinds
from cydnn._calls.manual.handle import as_handle
from cydnn.descriptors.aliasing import same_memory
from cydnn.descriptors.long_sequences import LongPasses
from cydnn.descriptors.rnn_weights import RNNWeights
from cydnn.runtime.arrays import DeviceArray, empty, to_device
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, StateError
from cydnn.typing import Array, Buffer

if TYPE_CHECKING:
    from cydnn import Handle, RNNDataDescriptor, RNNDescriptor, TensorDescriptor


class RNNSpace:
    """The memory that a network needs to run on a batch. `RNNDescriptor.space` makes one.

    It owns `weights`, the `workspace`, the device's copy of the `lengths`, and for training the
    `reserve` and the weights' `gradients`. `x_desc`, `y_desc`, `h_desc` and `c_desc` describe the
    arrays of a pass. It holds the arrays of the last forward pass, for the backward passes.

    Parameters
    ----------
    rnn
        The network's `RNNDescriptor`.
    x_desc
        The `RNNDataDescriptor` of the batch.
    training
        Whether the space serves backward passes too, which need a reserve and the weights' gradients.
    weights
        An `RNNWeights` or a flat array to share. By default the weights are new, and zeros.
    """

    x_desc: RNNDataDescriptor
    y_desc: RNNDataDescriptor
    h_desc: TensorDescriptor
    c_desc: TensorDescriptor
    lengths: DeviceArray

    def __init__(
        self,
        handle: Handle,
        rnn: RNNDescriptor,
        x_desc: RNNDataDescriptor,
        *,
        training: bool = True,
        weights: RNNWeights | Array | None = None,
    ) -> None:
        stream = as_handle(handle, "RNNSpace").stream
        if not isinstance(weights, RNNWeights):
            weights = RNNWeights(rnn, weights, stream=stream)
        self._rnn, self._weights, self._training = rnn, weights, bool(training)
        self._gradients = RNNWeights(rnn, stream=stream) if training else None
        self.workspace, self.reserve = (empty(0, "uint8", stream=stream) for _ in range(2))
        self._fitted: tuple[Any, ...] = ()
        self._saved: tuple[Any, ...] = ()
        self._data_done = self._replayed = False
        self.resize(handle, x_desc)

    @property
    def training(self) -> bool:
        return self._training

    @property
    def weights(self) -> RNNWeights:
        return self._weights

    @property
    def gradients(self) -> RNNWeights:
        """Where `backward_weights` leaves its result."""
        if self._gradients is None:
            raise StateError("a space for inference has no gradients; make it with training=True")
        return self._gradients

    def __repr__(self) -> str:
        return (
            f"<RNNSpace for {'training' if self._training else 'inference'} on {self.x_desc.shape}: "
            f"weights {self._sizes[0]:,}, workspace {self.workspace.nbytes:,}, reserve "
            f"{self.reserve.nbytes:,} bytes>"
        )

    def resize(self, handle: Handle, x_desc: RNNDataDescriptor) -> Self:
        """Get ready for another batch. The weights and gradients stay, and the rest only grows.

        Parameters
        ----------
        x_desc
            The `RNNDataDescriptor` of the new batch.
        """
        stream = as_handle(handle, "RNNSpace.resize").stream
        rnn: RNN = kinds.RNN.contents_of(self._rnn, "rnn")
        x: RNNData = kinds.RNNData.contents_of(x_desc, "x_desc")
        theirs = self._weights._rnn
        if (theirs.data_type, theirs.blocks) != (rnn.data_type, rnn.blocks):
            raise ArgumentError("the weights are those of a network of other sizes or another type")
        x_desc = kinds.RNNData.create(x)  # the caller may set theirs to the next batch
        self._build(handle, x.batch)
        long = LongPasses(self._rnn, x) if x.is_long else None
        work = reserve = 0
        if long is None:
            work, reserve = c.cudnnGetRNNTempSpaceSizes(handle, self._rnn, self._mode(), x_desc)
        self._fitted = self._saved = ()
        self._long = long
        if work > self.workspace.nbytes:
            self.workspace = empty(work, "uint8", stream=stream)
        if reserve > self.reserve.nbytes:
            self.reserve = empty(reserve, "uint8", stream=stream)
        self.lengths = to_device(np.array(x.lengths, np.int32), stream=stream)
        self.x_desc, self.y_desc = x_desc, kinds.RNNData.create(rnn.output(x))
        self.h_desc, self.c_desc = map(kinds.Tensor.create, rnn.states(x.batch))
        self._sizes = rnn.weights.nbytes, work, reserve
        self._fitted, self._batch = self._settings(), x.batch
        return self

    def _mode(self, training: bool | None = None) -> int:
        wanted = self._training if training is None else training
        return c.CUDNN_FWD_MODE_TRAINING if wanted else c.CUDNN_FWD_MODE_INFERENCE

    def _settings(self) -> tuple[Any, ...]:
        """All that the sizes depend on, which is not what the network was last built for."""
        dropout = dropout_of(self._rnn)
        contents = None if dropout is None else dropout._last_contents
        return self._rnn.contents[:-1], contents and contents.probability, self.x_desc.contents

    def _build(self, handle: Handle, batch: int) -> None:
        if not self._rnn.contents.is_built(handle, batch):
            c.cudnnBuildRNNDynamic(handle, self._rnn, batch)

    def _memory(self, handle: Handle, weights: RNNWeights) -> tuple[Any, ...]:
        """The last six arguments of each pass."""
        self._build(handle, self._batch)
        handle._pin((self._rnn, self.x_desc, self.y_desc, self.lengths, self.workspace, self.reserve))
        size, work, reserve = self._sizes
        return size, weights.array, work, self.workspace, reserve, self.reserve

    def _forward(
        self, handle: Handle, training: bool | None, x: Buffer, y: Buffer, *states: Buffer | None
    ) -> None:
        hx, hy, cx, cy = states
        mode = self._mode(training)
        if mode and not self._training:
            raise StateError("a space for inference has no reserve; make it with training=True")
        if mode and any(same_memory(a, b) for a in (hx, cx) for b in (hy, cy)):
            raise ArgumentError("training needs hx and cx again, so hy and cy must be other arrays")
        if self._settings() != self._fitted:
            self.resize(handle, self.x_desc)
        arrays = self.x_desc, x, self.y_desc, y, self.h_desc, hx, hy, self.c_desc, cx, cy
        memory = self._memory(handle, self._weights)
        if not mode:  # the reserve may be waiting for a backward pass
            memory = (*memory[:4], 0, None)
        if self._long is None:
            c.cudnnRNNForward(handle, self._rnn, mode, self.lengths, *arrays, *memory)
        else:
            self._long.forward(handle, mode, self._weights.array, x, y, hx, cx, hy, cy)
        if mode:
            self._saved, self._data_done = (x, y, hx, cx), False
            # A graph may fill the reserve again at any time, unseen.
            self._replayed = self._replayed or handle.stream.is_capturing

    def _recall(self) -> tuple[Any, ...]:
        if not self._saved:
            raise StateError("a backward pass must follow a forward pass in training, on this space")
        if self._settings() != self._fitted:
            raise StateError("the network or the batch has changed since the forward pass")
        return self._saved

    def _backward_data(self, handle: Handle, dy: Buffer, dx: Buffer, *gradients: Buffer | None) -> None:
        (x, y, hx, cx), (dhy, dhx, dcy, dcx) = self._recall(), gradients
        if any(same_memory(a, b) for a in (x, hx, cx) for b in (dx, dhx, dcx)):
            raise ArgumentError("backward needs x, hx and cx, so dx, dhx and dcx must be other arrays")
        if self._data_done and not self._replayed:
            raise StateError("backward_data has used up the reserve; run forward again first")
        states = self.h_desc, hx, dhy, dhx, self.c_desc, cx, dcy, dcx
        arrays = self.y_desc, y, dy, self.x_desc, dx, *states
        memory = self._memory(handle, self._weights)
        if self._long is None:
            c.cudnnRNNBackwardData_v8(handle, self._rnn, self.lengths, *arrays, *memory)
        else:
            self._long.backward_data(handle, self._weights.array, dy, dx, dhy, dcy, dhx, dcx)
        self._data_done = True

    def _backward_weights(self, handle: Handle, accumulate: bool) -> None:
        x, y, hx, _ = self._recall()
        if not self._data_done:
            raise StateError("backward_weights needs what backward_data leaves in the reserve")
        if not accumulate:
            self.gradients.array.fill(0, stream=handle.stream)
        data = self.lengths, self.x_desc, x, self.h_desc, hx, self.y_desc, y
        memory = self._memory(handle, self.gradients)
        if self._long is None:
            c.cudnnRNNBackwardWeights_v8(handle, self._rnn, c.CUDNN_WGRAD_MODE_ADD, *data, *memory)
        else:
            self._long.backward_weights(handle, self.gradients.array)


def space_of(rnn: RNNDescriptor, handle: Handle, space: object, method: str) -> RNNSpace:
    """`space`, if it is one of this network's and `handle` is a handle."""
    as_handle(handle, f"RNNDescriptor.{method}")
    if not isinstance(space, RNNSpace):
        raise ArgumentTypeError(f"space must come from RNNDescriptor.space, not {type(space).__name__}")
    if space._rnn is not rnn:
        raise ArgumentError("the space is another RNNDescriptor's; make one with weights=space.weights")
    return space

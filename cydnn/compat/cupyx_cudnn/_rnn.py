"""Recurrent networks on packed or padded sequences, and the parts of their flat weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, cast

import numpy as np

from cydnn._calls.families.rnn import ALGO, CELL, INPUT_MODE, RNN
from cydnn._calls.generated import cudnn as c
from cydnn._calls.generated import kinds
from cydnn._calls.generated import types as t
from cydnn._calls.options import Option, as_data_type
from cydnn.compat.cupyx_cudnn._arrays import Calling, Theirs, layout_of, row_major
from cydnn.compat.cupyx_cudnn._descriptors import Descriptor, value_of
from cydnn.compat.cupyx_cudnn._dropout import DropoutStates
from cydnn.descriptors.rnn import RNNDescriptor
from cydnn.descriptors.rnn_data import RNNDataDescriptor
from cydnn.runtime import copies
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.runtime.layouts import Ints, Layout, as_int, as_ints
from cydnn.typing import Array, HostArray

if TYPE_CHECKING:
    from cydnn import Handle

Lengths: TypeAlias = Sequence[int] | HostArray
_Arguments: TypeAlias = tuple[Any, ...]  # a run of a C function's, which checks them
DIRECTION = Option("the direction", one=t.CUDNN_UNIDIRECTIONAL, both=t.CUDNN_BIDIRECTIONAL)


def _is_bidirectional(direction: int) -> bool:
    return bool(DIRECTION.member(direction) == t.CUDNN_BIDIRECTIONAL)


def _packed(x: Layout, batches: Ints) -> RNNDataDescriptor:
    """cuDNN 7 counted the sequences of each step, and cuDNN 9 counts the steps of each sequence."""
    if len(x.shape) != 2:
        raise ArgumentError(f"xs must be (the sum of lengths, size), not {x.shape}")
    grows = any(later > earlier for earlier, later in pairwise(batches))
    if not batches or grows or batches[-1] < 1 or sum(batches) != x.shape[0]:
        raise ArgumentError(
            f"lengths counts the sequences at each step, so it must be positive, never grow, and add "
            f"up to the {x.shape[0]} rows of xs, and it is {batches!r:.80}"
        )
    steps = len(batches) - np.searchsorted(batches[::-1], np.arange(batches[0]), side="right")
    return RNNDataDescriptor(steps.tolist(), x.shape[1], x.dtype, "packed")


def _padded(x: Layout, lengths: Ints) -> RNNDataDescriptor:
    if len(x.shape) != 3 or x.shape[1] != len(lengths):
        raise ArgumentError(
            f"for {len(lengths)} lengths, xs must be (steps, {len(lengths)}, size), not {x.shape}"
        )
    return RNNDataDescriptor(lengths, x.shape[2], x.dtype, max_length=x.shape[0])


class _Network(Generic[Theirs]):
    """The network that the shapes of xs and hx imply, and its passes on that batch."""

    def __init__(
        self,
        call: Calling[Theirs],
        states: DropoutStates,
        direction_mode: int,
        rnn_mode: int,
        hx: Array,
        w: Array,
        lengths: Lengths,
        padded: bool,
    ) -> None:
        if not isinstance(states, DropoutStates):
            raise ArgumentTypeError(f"states must be a DropoutStates, not {type(states).__name__}")
        self.call, self.handle, x = call, call.handle, call.layout
        self.x_desc = (_padded if padded else _packed)(x, as_ints(lengths, "lengths"))
        bidirectional, shape = _is_bidirectional(direction_mode), layout_of(hx, "hx").shape
        directions = 2 if bidirectional else 1
        if len(shape) != 3 or shape[0] % directions:
            raise ArgumentError(f"hx must be (layers * {directions}, batch, hidden size), not {shape}")
        self.rnn = RNNDescriptor(
            CELL.member(rnn_mode),
            x.shape[-1],
            shape[2],
            shape[0] // directions,
            bidirectional=bidirectional,
            dropout=states._desc.value,
            dtype=x.dtype,
            padded=padded,
        )
        self.y_desc = self.rnn.output_descriptor(self.x_desc)
        self.h_desc, self.c_desc = self.rnn.state_descriptors(self.x_desc)
        self.y = Layout.packed(x.dtype, self.y_desc.shape)
        self.h = Layout.packed(x.dtype, self.h_desc.shape)
        self.has_cell = self.rnn.cell == t.CUDNN_LSTM
        self.w_shape = _checked_weights(self.rnn.contents, w).shape
        self.hx = call.dense(hx, "hx", self.h)

    def _cell(self, array: Array | None, name: str) -> Array | None:
        return self.call.dense(array, name, self.h) if self.has_cell and array is not None else None

    def _new_states(self) -> tuple[Theirs, Theirs, Theirs | None]:
        """An array like h, one like c, and the second for cuDNN. Only an LSTM's c has elements."""
        cell = self.call.empty(self.h.shape if self.has_cell else (0,))
        return self.call.empty(self.h.shape), cell, cell if self.has_cell else None

    def _sizes(self, mode: int) -> tuple[int, int]:
        work, reserve = c.cudnnGetRNNTempSpaceSizes(self.handle, self.rnn, mode, self.x_desc)
        return work, reserve

    def _bytes(self, count: int) -> Theirs:
        return self.call.empty((count,), "uint8")

    def _backward_memory(self, weights: Array, reserve_space: Array) -> _Arguments:
        """The last six arguments of both backward passes."""
        work, reserve = self._sizes(t.CUDNN_FWD_MODE_TRAINING)
        given = layout_of(reserve_space, "reserve_space").nbytes
        if given < reserve:
            raise ArgumentError(
                f"reserve_space has {given:,} bytes, and this network and batch need {reserve:,}; pass "
                f"the one that their forward pass gave"
            )
        return self.rnn.weights_size, weights, work, self._bytes(work), reserve, reserve_space

    def forward(self, mode: int, cx: Array | None, w: Array) -> tuple[Theirs, Theirs, Theirs, Theirs]:
        call, (work, size) = self.call, self._sizes(mode)
        ys, reserve = call.empty(self.y.shape), self._bytes(size)
        hy, cy, written_cy = self._new_states()
        data = self.x_desc, call.dense(call.first, "xs"), self.y_desc, ys
        states = self.h_desc, self.hx, hy, self.c_desc, self._cell(cx, "cx"), written_cy
        weights = self.rnn.weights_size, call.dense(w, "w")
        memory = work, self._bytes(work), size, reserve if size else None
        arrays: _Arguments = *data, *states, *weights, *memory
        c.cudnnRNNForward(self.handle, self.rnn, mode, None, *arrays)
        return reserve, hy, cy, ys

    def backward_data(
        self,
        cx: Array | None,
        w: Array,
        ys: Array,
        reserve_space: Array,
        dhy: Array,
        dcy: Array | None,
        dys: Array,
    ) -> tuple[Theirs, Theirs, Theirs]:
        call = self.call
        dxs = call.empty(call.layout.shape)
        dhx, dcx, written_dcx = self._new_states()
        outputs = self.y_desc, call.dense(ys, "ys", self.y), call.dense(dys, "dys", self.y)
        hidden = self.h_desc, self.hx, call.dense(dhy, "dhy", self.h), dhx
        cell = self.c_desc, self._cell(cx, "cx"), self._cell(dcy, "dcy"), written_dcx
        memory = self._backward_memory(call.dense(w, "w"), reserve_space)
        arrays: _Arguments = *outputs, self.x_desc, dxs, *hidden, *cell, *memory
        c.cudnnRNNBackwardData_v8(self.handle, self.rnn, None, *arrays)
        return dhx, dcx, dxs

    def backward_weights(self, ys: Array, reserve_space: Array) -> Theirs:
        call = self.call
        dw = call.empty(self.w_shape)
        copies.fill(dw, 0, self.handle.stream)
        inputs = self.x_desc, call.dense(call.first, "xs"), self.h_desc, self.hx
        outputs = self.y_desc, call.dense(ys, "ys", self.y)
        memory = self._backward_memory(dw, reserve_space)
        c.cudnnRNNBackwardWeights_v8(
            self.handle, self.rnn, t.CUDNN_WGRAD_MODE_ADD, None, *inputs, *outputs, *memory
        )
        return dw


def _checked_weights(rnn: RNN, w: Array) -> Layout:
    given, wanted = layout_of(w, "w"), rnn.weights
    if given.dtype != wanted.dtype:
        raise ArgumentTypeError(f"w must be {wanted.dtype}, not {given.dtype}")
    if given.size < wanted.size:
        raise ArgumentError(f"the network has {wanted.size} weights, and w has the shape {given.shape}")
    return given


def rnn_forward_inference(
    states: DropoutStates,
    direction_mode: int,
    rnn_mode: int,
    hx: Array,
    cx: Array | None,
    w: Array,
    xs: Theirs,
    lengths: Lengths,
) -> tuple[Theirs, Theirs, Theirs]:
    """Run a network over packed sequences, and return its last states and its outputs: (hy, cy, ys).

    Parameters
    ----------
    states
        The `DropoutStates` of the dropout between layers, which acts in training only.
    direction_mode
        `CUDNN_UNIDIRECTIONAL`, or `CUDNN_BIDIRECTIONAL` if each layer also runs from the end.
    rnn_mode
        The cell: `CUDNN_RNN_RELU`, `CUDNN_RNN_TANH`, `CUDNN_LSTM` or `CUDNN_GRU`.
    hx, cx
        The first states, each (layers * directions, batch, hidden size). Only an LSTM has `cx`, and for
        other cells cy is empty.
    w
        All weights, in the places that `get_rnn_lin_layer_matrix_params` and its twin give.
    xs
        The input (the sum of `lengths`, size), step by step.
    lengths
        How many sequences each step has, which never grows.
    """
    with Calling("rnn_forward_inference", "xs", xs) as call:
        network = _Network(call, states, direction_mode, rnn_mode, hx, w, lengths, padded=False)
        return network.forward(t.CUDNN_FWD_MODE_INFERENCE, cx, w)[1:]


def rnn_forward_training(
    states: DropoutStates,
    direction_mode: int,
    rnn_mode: int,
    hx: Array,
    cx: Array | None,
    w: Array,
    xs: Theirs,
    lengths: Lengths,
) -> tuple[Theirs, Theirs, Theirs, Theirs]:
    """`rnn_forward_inference` with dropout. It returns (reserve_space, hy, cy, ys).

    Parameters
    ----------
    states, direction_mode, rnn_mode, hx, cx, w, xs, lengths
        These are as in `rnn_forward_inference`.
    """
    with Calling("rnn_forward_training", "xs", xs) as call:
        network = _Network(call, states, direction_mode, rnn_mode, hx, w, lengths, padded=False)
        return network.forward(t.CUDNN_FWD_MODE_TRAINING, cx, w)


def rnn_backward_data(
    states: DropoutStates,
    direction_mode: int,
    rnn_mode: int,
    hx: Array,
    cx: Array | None,
    w: Array,
    xs: Theirs,
    ys: Array,
    reserve_space: Array,
    dhy: Array,
    dcy: Array | None,
    dys: Array,
    lengths: Lengths,
) -> tuple[Theirs, Theirs, Theirs]:
    """The gradients (dhx, dcx, dxs) by the first states and by the input.

    Parameters
    ----------
    states, direction_mode, rnn_mode, hx, cx, w, xs, lengths
        These are as in `rnn_forward_inference`.
    ys, reserve_space
        What the forward pass in training gave for the same arguments.
    dhy, dcy, dys
        The gradients by hy, cy and ys. `dcy` may be None.
    """
    with Calling("rnn_backward_data", "xs", xs) as call:
        network = _Network(call, states, direction_mode, rnn_mode, hx, w, lengths, padded=False)
        return network.backward_data(cx, w, ys, reserve_space, dhy, dcy, dys)


def rnn_backward_weights(
    states: DropoutStates,
    direction_mode: int,
    rnn_mode: int,
    xs: Theirs,
    hx: Array,
    ys: Array,
    w: Array,
    reserve_space: Array,
    lengths: Lengths,
) -> Theirs:
    """The gradient by `w`. Call `rnn_backward_data` first.

    Parameters
    ----------
    states, direction_mode, rnn_mode, xs, hx, w, lengths
        These are as in `rnn_forward_inference`.
    ys, reserve_space
        What the forward pass in training gave for the same arguments.
    """
    with Calling("rnn_backward_weights", "xs", xs) as call:
        network = _Network(call, states, direction_mode, rnn_mode, hx, w, lengths, padded=False)
        return network.backward_weights(ys, reserve_space)


def rnn_forward_inference_ex(
    states: DropoutStates,
    direction_mode: int,
    rnn_mode: int,
    hx: Array,
    cx: Array | None,
    w: Array,
    xs: Theirs,
    lengths: Lengths,
) -> tuple[Theirs, Theirs, Theirs]:
    """`rnn_forward_inference` for padded sequences.

    Parameters
    ----------
    states, direction_mode, rnn_mode, hx, cx, w
        These are as in `rnn_forward_inference`.
    xs, lengths
        The padded input (steps, batch, size), and the steps of each sequence.
    """
    with Calling("rnn_forward_inference_ex", "xs", xs) as call:
        network = _Network(call, states, direction_mode, rnn_mode, hx, w, lengths, padded=True)
        return network.forward(t.CUDNN_FWD_MODE_INFERENCE, cx, w)[1:]


def rnn_forward_training_ex(
    states: DropoutStates,
    direction_mode: int,
    rnn_mode: int,
    hx: Array,
    cx: Array | None,
    w: Array,
    xs: Theirs,
    lengths: Lengths,
) -> tuple[Theirs, Theirs, Theirs, Theirs]:
    """`rnn_forward_training` for padded sequences.

    Parameters
    ----------
    states, direction_mode, rnn_mode, hx, cx, w
        These are as in `rnn_forward_inference`.
    xs, lengths
        The padded input (steps, batch, size), and the steps of each sequence.
    """
    with Calling("rnn_forward_training_ex", "xs", xs) as call:
        network = _Network(call, states, direction_mode, rnn_mode, hx, w, lengths, padded=True)
        return network.forward(t.CUDNN_FWD_MODE_TRAINING, cx, w)


def rnn_backward_data_ex(
    states: DropoutStates,
    direction_mode: int,
    rnn_mode: int,
    hx: Array,
    cx: Array | None,
    w: Array,
    xs: Theirs,
    ys: Array,
    reserve_space: Array,
    dhy: Array,
    dcy: Array | None,
    dys: Array,
    lengths: Lengths,
) -> tuple[Theirs, Theirs, Theirs]:
    """`rnn_backward_data` after `rnn_forward_training_ex`.

    Parameters
    ----------
    states, direction_mode, rnn_mode, hx, cx, w, ys, reserve_space, dhy, dcy, dys
        These are as in `rnn_backward_data`.
    xs, lengths
        The padded input (steps, batch, size), and the steps of each sequence.
    """
    with Calling("rnn_backward_data_ex", "xs", xs) as call:
        network = _Network(call, states, direction_mode, rnn_mode, hx, w, lengths, padded=True)
        return network.backward_data(cx, w, ys, reserve_space, dhy, dcy, dys)


def rnn_backward_weights_ex(
    states: DropoutStates,
    direction_mode: int,
    rnn_mode: int,
    xs: Theirs,
    hx: Array,
    ys: Array,
    w: Array,
    reserve_space: Array,
    lengths: Lengths,
) -> Theirs:
    """`rnn_backward_weights` after `rnn_backward_data_ex`.

    Parameters
    ----------
    states, direction_mode, rnn_mode, hx, ys, w, reserve_space
        These are as in `rnn_backward_weights`.
    xs, lengths
        The padded input (steps, batch, size), and the steps of each sequence.
    """
    with Calling("rnn_backward_weights_ex", "xs", xs) as call:
        network = _Network(call, states, direction_mode, rnn_mode, hx, w, lengths, padded=True)
        return network.backward_weights(ys, reserve_space)


def create_rnn_descriptor(
    hidden_size: int,
    num_layers: int,
    dropout_desc: Descriptor,
    input_mode: int,
    direction: int,
    mode: int,
    data_type: int,
    algo: int | None = None,
) -> Descriptor:
    """Describe a stack of recurrent layers.

    Parameters
    ----------
    hidden_size, num_layers
        The width of each layer's state, and the number of layers.
    dropout_desc
        The `Descriptor` of the dropout between layers.
    input_mode
        `CUDNN_LINEAR_INPUT`, or `CUDNN_SKIP_INPUT` if the first layer has no matrix for its input.
    direction, mode
        These are the `direction_mode` and the `rnn_mode` of `rnn_forward_inference`.
    data_type
        cuDNN's constant for the type, as `get_data_type` gives it.
    algo
        A `CUDNN_RNN_ALGO_` constant, by default the standard one.
    """
    rnn = RNNDescriptor(
        CELL.member(mode),
        hidden_size,  # the input's size comes with each call's x_desc
        hidden_size,
        num_layers,
        bidirectional=_is_bidirectional(direction),
        input_mode=INPUT_MODE.member(input_mode),
        dropout=value_of(dropout_desc, "dropout_desc"),
        dtype=as_data_type(data_type),
        algo=ALGO.member("standard" if algo is None else algo),
    )
    return Descriptor(rnn, None)


def _part(
    rnn_desc: Descriptor, layer: int, x_desc: Descriptor, w: Theirs, lin_layer_id: int, is_bias: bool
) -> Theirs:
    input_size = kinds.Tensor.contents_of(value_of(x_desc, "x_desc"), "x_desc").shape[1]
    rnn: RNN = kinds.RNN.contents_of(value_of(rnn_desc, "rnn_desc"), "rnn_desc")
    rnn = rnn._replace(input_size=input_size)
    given = _checked_weights(rnn, w)
    if row_major(w, "w").size != given.shape[0]:
        raise ArgumentError(f"w must be (weights,) or (weights, 1, 1), not {given.shape}")
    matrix, bias = rnn.linear_map(as_int(layer, "layer"), as_int(lin_layer_id, "lin_layer_id"))
    block = bias if is_bias else matrix
    native: Any = w
    if block is None:
        return cast(Theirs, native[:0])
    return cast(Theirs, native[block.offset : block.offset + math.prod(block.shape)])


def get_rnn_lin_layer_matrix_params(
    handle: Handle,
    rnn_desc: Descriptor,
    layer: int,
    x_desc: Descriptor,
    w_desc: Descriptor,
    w: Theirs,
    lin_layer_id: int,
) -> Theirs:
    """The slice of the flat weights that holds one gate's matrix, row by row.

    Parameters
    ----------
    handle, w_desc
        These are not read.
    rnn_desc
        The network, from `create_rnn_descriptor`.
    layer
        The layer's number, where each direction counts as a layer.
    x_desc
        The `Descriptor` of one step of the input, (batch, size, 1).
    w
        All weights, as (weights,) or (weights, 1, 1).
    lin_layer_id
        The matrix's number: first the gates for the input, and then those for the state.
    """
    return _part(rnn_desc, layer, x_desc, w, lin_layer_id, is_bias=False)


def get_rnn_lin_layer_bias_params(
    handle: Handle,
    rnn_desc: Descriptor,
    layer: int,
    x_desc: Descriptor,
    w_desc: Descriptor,
    w: Theirs,
    lin_layer_id: int,
) -> Theirs:
    """The slice of `w` that holds the bias which goes with `get_rnn_lin_layer_matrix_params`.

    Parameters
    ----------
    handle, rnn_desc, layer, x_desc, w_desc, w, lin_layer_id
        These are as in that function.
    """
    return _part(rnn_desc, layer, x_desc, w, lin_layer_id, is_bias=True)

"""The rules of an RNN's three passes, and their emulation."""

from __future__ import annotations

from typing import Any

import numpy as np

from cydnn._calls.failures import not_supported
from cydnn._calls.families import dropout
from cydnn._calls.families.common import REFERENCE_WORKSPACE, Array, check_member, check_size
from cydnn._calls.families.rnn import CELL, RNN, dropout_of
from cydnn._calls.families.rnn_data import ORDER, RNNData
from cydnn._calls.families.tensor import Tensor
from cydnn._calls.generated import rnn_passes as c
from cydnn._calls.generated import types as t
from cydnn.reference import rnn as reference
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Layout

States = tuple[Array | None, Array | None]


def lengths_of(x: RNNData) -> Layout:
    return Layout.packed(np.int32, (x.batch,))


def check_mode(mode: int) -> None:
    check_member("fwdMode", mode, t.cudnnForwardMode_t)


def check_accumulation(mode: int) -> None:
    check_member("addGrad", mode, t.cudnnWgradMode_t)
    if mode == t.CUDNN_WGRAD_MODE_SET:
        raise not_supported("cuDNN only adds: zero the gradients, and pass CUDNN_WGRAD_MODE_ADD")


def check_input(rnn: RNN, x: RNNData) -> None:
    rnn.check_skip()
    if (x.data_type, x.vector_size) != (rnn.data_type, rnn.input_size):
        raise ArgumentError(
            f"the network takes {rnn.dtype} vectors of {rnn.input_size}, and the input has {x.dtype} "
            f"vectors of {x.vector_size}"
        )
    if rnn.algo != t.CUDNN_RNN_ALGO_STANDARD and min(x.lengths) != x.steps:
        raise not_supported("sequences of unequal length need the standard algorithm")


def blame_algorithm(handle: Any, rnn: RNN) -> None:
    """After a GPU has refused a size query. The limits depend on its model."""
    if handle.device != "cpu" and rnn.algo != t.CUDNN_RNN_ALGO_STANDARD:
        raise not_supported(
            f"{rnn.algo!r} does not take a hidden size of {rnn.hidden_size} with these settings on "
            f"this GPU; use the standard algorithm"
        )


def check_tensors(handle: Any, rnn: RNN, x: RNNData, y: RNNData, weights_size: int) -> None:
    """cuDNN compares only a checksum of the lengths; and with no kernels, succeeds at doing nothing."""

    def words(data: RNNData) -> str:
        return (
            f"{data.dtype} {data.layout.shape} {ORDER.word(data.order)}, lengths {data.lengths!r:.80}"
        )

    x.check_steps()
    check_input(rnn, x)
    if y[:5] != rnn.output(x)[:5]:
        raise ArgumentError(f"the output is {words(rnn.output(x))}, and yDesc says {words(y)}")
    check_size("weightSpaceSize", weights_size, rnn.weights.nbytes)
    if not rnn.is_built(handle, x.batch):
        raise ArgumentError(
            f"PERSIST_DYNAMIC needs cudnnBuildRNNDynamic first, on this device, for batch {x.batch}"
        )


def check_states(
    rnn: RNN, x: RNNData, h: Tensor | None, hs: tuple[Any, ...], c: Tensor | None, cs: tuple[Any, ...]
) -> None:
    """cuDNN goes by its own sizes, whatever the batch size in the descriptors."""
    used = any(hs), any(cs) and rnn.is_lstm
    for name, given, wanted, is_used in zip("hc", (h, c), rnn.states(x.batch), used, strict=True):
        if not is_used or given is None:
            continue
        same = given.shape[:3] == wanted.shape and given.layout.size == wanted.layout.size
        if not (same and given.data_type == wanted.data_type and given.layout.is_packed("NCHW")):
            raise ArgumentError(
                f"{name}Desc must be packed {wanted.dtype} {wanted.shape}, which is (layers * "
                f"directions, batch, size), and is {given.dtype} {given.shape} by {given.strides}"
            )


def check_pass(handle: Any, rnn_desc: Any, mode: int, x_desc: Any, work: int, reserve: int) -> None:
    rnn, x, between = rnn_desc.contents, x_desc.contents, dropout_of(rnn_desc)
    as_if_packed = x.packed or (not x.batch_major and min(x.lengths) == x.steps)
    if not as_if_packed and rnn.flags != t.CUDNN_RNN_PADDED_IO_ENABLED:
        raise ArgumentError("a padded layout needs an RNN with CUDNN_RNN_PADDED_IO_ENABLED")
    known = None if between is None else between._last_contents
    if mode == t.CUDNN_FWD_MODE_TRAINING and rnn.layers > 1 and known and known.probability:
        dropout.check_states(between)
    needed = c.cudnnGetRNNTempSpaceSizes(handle, rnn_desc, mode, x_desc)
    check_size("the workspace", work, needed.workSpaceSize)
    check_size("the reserve space", reserve, needed.reserveSpaceSize)


# What a reserve on the reference device is ready for. Stray bytes are unlikely to match.
_BACKWARD_DATA, _BACKWARD_WEIGHTS = 0x5EC0_4D5A_7A11_0001, 0x5EC0_4D5A_7A11_0002


class _Reserve:
    """The reference device's reserve: enough to repeat the forward pass, then the weight gradient."""

    def __init__(self, rnn: RNN, x: RNNData, space: Array) -> None:
        ends = np.cumsum(self.sizes(rnn, x))
        head, *parts = np.split(space[: 8 * ends[-1]].view(np.float64), ends[:-1])
        self.head = head.view(np.int64)  # what it is ready for, and the seed of the masks
        self.inputs, self.dweights = dict(zip(("x", "hx", "cx"), parts, strict=False)), parts[-1]

    @staticmethod
    def sizes(rnn: RNN, x: RNNData) -> list[int]:
        states = [state.layout.size for state in rnn.states(x.batch)]
        return [2, x.steps * x.batch * x.vector_size, *states, rnn.weight_count]

    def check(self, ready_for: int, after: str, **inputs: Array | None) -> None:
        """On a GPU these mistakes give wrong gradients, and no error."""
        if self.head[0] != ready_for:
            raise ArgumentError(f"the reserve space must come straight from {after}")
        for name, given in inputs.items():
            if not np.allclose(self.inputs[name], _flat(given), rtol=0, atol=0, equal_nan=True):
                raise ArgumentError(f"{name} is not what the forward pass was given")


def _flat(array: Array | None) -> Array | float:
    return 0.0 if array is None else array.astype(np.float64).ravel()


def reference_sizes(rnn: RNN, mode: int, x: RNNData) -> tuple[int, int]:
    return REFERENCE_WORKSPACE, 8 * sum(_Reserve.sizes(rnn, x)) * (mode == t.CUDNN_FWD_MODE_TRAINING)


def _own(rnn: RNN, states: States) -> States:
    """Only an LSTM reads or writes c."""
    return states[0], states[1] if rnn.is_lstm else None


def _store(rnn: RNN, outputs: States, *values: Array) -> None:
    for out, value in zip(_own(rnn, outputs), values, strict=True):
        if out is not None:
            out[...] = value.reshape(out.shape)


def _typed(rnn: RNN, space: Array) -> Array:
    return rnn.weights.at(space.ctypes.data)


def expected(
    rnn: RNN, weights: Array, x: Array, lengths: Any, states: States = (None, None), masks: Any = None
) -> reference.Outputs:
    """The reference's results for a flat weight space, and an x of (steps, batch, size)."""
    named, states = rnn.named(weights), _own(rnn, states)
    return reference.forward(
        CELL.word(rnn.cell), named, x, lengths, *states, clip=rnn.clip, masks=masks
    )


def _masks(rnn_desc: Any, data: RNNData, seed: int) -> list[Array]:
    rnn, between, generator = rnn_desc.contents, dropout_of(rnn_desc), np.random.default_rng(seed)
    shape = data.steps, data.batch, rnn.output(data).vector_size
    count = rnn.layers - 1 if dropout.probability_of(between) else 0
    return [dropout.factors(between, generator, shape) for _ in range(count)]


def forward(
    rnn_desc: Any,
    mode: int,
    x_data: RNNData,
    x: Array,
    y_data: RNNData,
    y: Array,
    first: States,
    last: States,
    weights: Array,
    space: Array,
) -> None:
    rnn, x, masks = rnn_desc.contents, x_data.unpack(x), None
    if mode == t.CUDNN_FWD_MODE_TRAINING:
        reserve, between, seed = _Reserve(rnn, x_data, space), dropout_of(rnn_desc), 0
        if rnn.layers > 1 and dropout.probability_of(between):
            seed = int(dropout.next_generator(between).integers(1 << 63))
        reserve.head[:], masks = (_BACKWARD_DATA, seed), _masks(rnn_desc, x_data, seed)
        for kept, given in zip(reserve.inputs.values(), (x, *_own(rnn, first)), strict=True):
            kept[:] = _flat(given)
    outputs = expected(rnn, _typed(rnn, weights), x, x_data.lengths, first, masks)
    y_data.pack(outputs.y, y)
    _store(rnn, last, outputs.hy, outputs.cy)


def backward_data(
    rnn_desc: Any,
    y_data: RNNData,
    dy: Array,
    x_data: RNNData,
    dx: Array,
    first: States,
    dlast: States,
    dfirst: States,
    weights: Array,
    space: Array,
) -> None:
    rnn = rnn_desc.contents
    reserve, (hx, cx) = _Reserve(rnn, x_data, space), _own(rnn, first)
    reserve.check(_BACKWARD_DATA, "a cudnnRNNForward in training mode", hx=hx, cx=cx)
    x = reserve.inputs["x"].reshape(x_data.steps, x_data.batch, -1)
    masks = _masks(rnn_desc, x_data, int(reserve.head[1]))
    outputs = expected(rnn, _typed(rnn, weights), x, x_data.lengths, first, masks)
    gradients = outputs.backward(y_data.unpack(dy), *_own(rnn, dlast))
    x_data.pack(gradients.dx, dx)
    _store(rnn, dfirst, gradients.dhx, gradients.dcx)
    reserve.head[0], reserve.dweights[:] = _BACKWARD_WEIGHTS, rnn.flatten(gradients.dweights)


def backward_weights(
    rnn: RNN, x_data: RNNData, x: Array, hx: Array | None, dweights: Array, space: Array
) -> None:
    reserve, total = _Reserve(rnn, x_data, space), _typed(rnn, dweights)
    reserve.check(_BACKWARD_WEIGHTS, "cudnnRNNBackwardData_v8", x=x_data.unpack(x), hx=hx)
    total[:] = total.astype(np.float64) + reserve.dweights

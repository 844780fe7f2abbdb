"""LSTM, GRU and plain RNN stacks, and their gradients."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, overload

from cydnn._calls.families.rnn import ALGO, CELL, RNN
from cydnn._calls.families.rnn_data import ORDER, RNNData
from cydnn._calls.families.rnn_passes import check_input
from cydnn._calls.generated import cudnn as c
from cydnn._calls.generated import kinds
from cydnn._calls.keys import Fixed
from cydnn._calls.operands import apart, operands, repacked, result, spec
from cydnn._calls.options import MATH_TYPE, as_data_type
from cydnn._kernels.arrays import vector
from cydnn.descriptors.long_sequences import LongPasses
from cydnn.descriptors.rnn import RNNDescriptor
from cydnn.descriptors.rnn_weights import RNNWeights
from cydnn.functional._dropout import GENERATOR
from cydnn.functional._operation import Operation, Recipe, on_host
from cydnn.functional._rnn_weights import Weights, weight_space
from cydnn.runtime import copies
from cydnn.runtime.arguments import as_number, check_choice, check_given
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, StateError, named
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import Ints, Layout
from cydnn.typing import Array, Lengths, MathType, Out

if TYPE_CHECKING:
    from cydnn._calls.generated.types import cudnnMathType_t
    from cydnn.descriptors.dropout import DropoutDescriptor
    from cydnn.descriptors.handle import Handle
    from cydnn.runtime.arrays import DeviceArray


@lru_cache(64)
def _descriptor(
    rnn: RNN, math_type: cudnnMathType_t, dropout: DropoutDescriptor | None
) -> RNNDescriptor:
    descriptor = RNNDescriptor()
    standard = rnn._replace(
        algo=ALGO.member("standard"),
        math_type=math_type,
        flags=c.CUDNN_RNN_PADDED_IO_ENABLED,
    )
    standard.write(descriptor, dropout)
    return descriptor


class _Batch(Fixed):
    """The layouts and descriptors of a network's arrays, for one shape of input."""

    def __init__(self, rnn: RNN, x: Layout, lengths: Ints | None, batch_first: bool) -> None:
        if len(x.shape) not in (2, 3):
            raise ArgumentError(f"input must be (T, N, size), or (T, size) with no N, not {x.shape}")
        if len(x.shape) == 3:
            order = "batch_major" if batch_first else "seq_major"
            steps, count = x.shape[1::-1] if batch_first else x.shape[:2]
            batch: Ints = (count,)
        elif lengths is None:
            order, steps, count, batch = "seq_major", x.shape[0], 1, ()
        else:
            order, steps, count = "packed", max(lengths, default=1), len(lengths)
            batch = (count,)
            if sum(lengths) != x.shape[0]:
                raise ArgumentError(f"the lengths add up to {sum(lengths)}, and input is {x.shape}")
        if lengths is not None and len(lengths) != count:
            raise ArgumentError(f"input has {count} sequences, and lengths {len(lengths)}")
        lengths = lengths or (steps,) * (count or 1)  # an empty batch is checked as one of 1
        data = RNNData.of(as_data_type(x.dtype), ORDER.member(order), steps, x.shape[-1], lengths, 0.0)
        data.check_sequences()
        check_input(rnn._replace(algo=ALGO.member("standard")), data)
        self.long = data if data.is_long else None
        self.is_padded = not data.packed and min(lengths) < steps
        output, states = rnn.output(data), rnn.states(data.batch)
        self.x, self.x_desc = Layout.packed(x.dtype, x.shape), kinds.RNNData.create(data)
        self.y = Layout.packed(x.dtype, (*x.shape[:-1], output.vector_size))
        self.y_desc, self.weights = kinds.RNNData.create(output), rnn.weights
        self.h_desc, self.c_desc = map(kinds.Tensor.create, states)
        self.states = [Layout.packed(x.dtype, (s.shape[0], *batch, s.shape[2])) for s in states]
        self.states = self.states if rnn.is_lstm else self.states[:1]


_batch = lru_cache(256)(_Batch)


class RNNState:
    """What a forward pass leaves for its one backward pass.

    It refers to the input, the first states, the output and an `RNNWeights`, so leave their values
    alone until then.

    Parameters
    ----------
    descriptor, batch, space
        The network, the layouts of the batch and the flat weights. Only a forward pass makes a state.
    """

    def __init__(self, descriptor: RNNDescriptor, batch: _Batch, space: Array) -> None:
        self._descriptor, self._batch, self._space = descriptor, batch, space
        self._mode = c.CUDNN_FWD_MODE_INFERENCE
        self._arrays: tuple[Any, ...] = ()
        self._reserve: Any = None
        self._long = None if batch.long is None else LongPasses(descriptor, batch.long)
        self._is_spent = self._is_replayed = False

    def __repr__(self) -> str:
        return f"<RNNState of {CELL.word(self._descriptor.cell)} on {self._batch.x.shape}>"

    def _memory(self, handle: Handle) -> tuple[int, Any, int, DeviceArray | None]:
        """The last four arguments of each pass: the workspace and the reserve, each after its size."""
        x_desc = self._batch.x_desc
        work, reserve = c.cudnnGetRNNTempSpaceSizes(handle, self._descriptor, self._mode, x_desc)
        if self._mode == c.CUDNN_FWD_MODE_INFERENCE:
            reserve = 0
        elif self._reserve is None:
            self._reserve = vector(handle, "uint8", reserve)
        handle._pin((self._descriptor, self._batch, self._reserve))
        return work, handle._scratch(work), reserve, self._reserve

    def _forward(
        self,
        handle: Handle,
        x: Array,
        hx: Array | None,
        cx: Array | None,
        y: Array,
        hy: Array,
        cy: Array | None = None,
    ) -> None:
        batch = self._batch
        data = batch.x_desc, x, batch.y_desc, y, batch.h_desc, hx, hy, batch.c_desc, cx, cy
        weights = batch.weights.nbytes, self._space
        if self._long is not None:
            self._long.forward(handle, self._mode, self._space, x, y, hx, cx, hy, cy)
        else:
            with handle._locked():
                memory = self._memory(handle)
                c.cudnnRNNForward(handle, self._descriptor, self._mode, None, *data, *weights, *memory)
        # A graph may fill the reserve again at any time, unseen.
        self._arrays, self._is_replayed = (x, y, hx, cx), handle.stream.is_capturing

    def _backward(
        self,
        handle: Handle,
        dy: Array,
        dhy: Array | None,
        dcy: Array | None,
        dx: Array,
        dw: DeviceArray,
        dhx: Array,
        dcx: Array | None = None,
    ) -> None:
        if self._is_spent and not self._is_replayed:
            raise StateError("a backward pass has used up this state; run the forward pass again")
        if self._long is not None:
            self._long.backward_data(handle, self._space, dy, dx, dhy, dcy, dhx, dcx)
            self._is_spent = True
            self._long.backward_weights(handle, dw.fill(0, stream=handle.stream))
            return
        batch, (x, y, hx, cx) = self._batch, self._arrays
        head, size = (handle, self._descriptor), batch.weights.nbytes
        states = batch.h_desc, hx, dhy, dhx, batch.c_desc, cx, dcy, dcx
        target = dx
        if not apart(dx, *self._arrays):  # the second call reads them after the first has written dx
            dx = result(handle, spec(batch.x))
        dw.fill(0, stream=handle.stream)
        if batch.is_padded:  # cuDNN promises to fill only the padding of y
            copies.fill(dx, 0, handle.stream)
        with handle._locked():
            memory = self._memory(handle)
            data = batch.y_desc, y, dy, batch.x_desc, dx
            arguments: Any = *head, None, *data, *states, size, self._space, *memory
            c.cudnnRNNBackwardData_v8(*arguments)
            self._is_spent = True
            saved = batch.x_desc, x, batch.h_desc, hx, batch.y_desc, y
            c.cudnnRNNBackwardWeights_v8(*head, c.CUDNN_WGRAD_MODE_ADD, None, *saved, size, dw, *memory)
        if dx is not target:
            copies.copy(target, dx, handle.stream)


def _forward_recipe(x: Layout, hx: Layout | None, cx: Layout | None, batch: _Batch) -> Recipe:
    def run(handle: Handle, state: RNNState, *arrays: DeviceArray) -> None:
        state._forward(handle, *arrays)

    return Recipe(run, [batch.x, batch.states[0], batch.states[-1]], [batch.y, *batch.states])


def _backward_recipe(dy: Layout, dhy: Layout | None, dcy: Layout | None, batch: _Batch) -> Recipe:
    def run(handle: Handle, state: RNNState, *arrays: DeviceArray) -> None:
        state._backward(handle, *arrays)

    inputs = [batch.y, batch.states[0], batch.states[-1]]
    return Recipe(run, inputs, [batch.x, batch.weights, *batch.states])


_CELLS = {"lstm": ("lstm",), "gru": ("gru",), "rnn": ("tanh", "relu")}
_FORWARD = {name: Operation(name, _forward_recipe, "input", "hx cx") for name in _CELLS}
_BACKWARD = {
    name: Operation(f"{name}_backward", _backward_recipe, "grad_output", "grad_hy grad_cy")
    for name in _CELLS
}


def _clear_of(handle: Handle, out: Array, array: Array | None) -> Array | None:
    """An input that the backward pass will read: itself, or a copy if `out` is written over it."""
    if array is None or apart(out, array):
        return array
    dtype, shape, _ = locate(array)[1]
    return repacked(handle, array, spec(Layout.packed(dtype, shape)))


def _forward(
    name: str,
    cell: str,
    arrays: tuple[Any, ...],
    weights: Weights,
    lengths: Lengths | None,
    batch_first: bool,
    dropout: float,
    training: bool,
    math_type: MathType | cudnnMathType_t,
    return_state: bool,
    out: Array | None,
    handle: Handle | None,
) -> tuple[Any, ...]:
    handle, x, *_ = operands(name, handle, _FORWARD[name].names, *arrays, out)
    with named(name):
        if name == "rnn":
            check_choice(cell, "nonlinearity", _CELLS[name])
        check_given(x, "input")
        network, space = weight_space(handle, cell, weights)
        steps = None if lengths is None else tuple(on_host(handle, lengths, "lengths").ravel().tolist())
        batch = _batch(network, x.layout, steps, bool(batch_first))
        drops = as_number(dropout, "dropout", 0, 1) and training and network.layers > 1
        between = GENERATOR.descriptor(handle, float(dropout)) if drops else None
        descriptor = _descriptor(network, MATH_TYPE.member(math_type), between)
        state = RNNState(descriptor, batch, space)
        if return_state or drops:
            state._mode = c.CUDNN_FWD_MODE_TRAINING
        if return_state and out is not None:
            arrays = tuple(_clear_of(handle, out, array) for array in arrays)
    results: tuple[Any, ...] = _FORWARD[name](handle, out, arrays, (batch,), state)
    return (*results, state) if return_state else results


def _backward(
    name: str, state: RNNState, arrays: tuple[Any, ...], out: Array | None, handle: Handle | None
) -> tuple[Any, ...]:
    if not isinstance(state, RNNState) or CELL.word(state._descriptor.cell) not in _CELLS[name]:
        raise ArgumentTypeError(
            f"{name}_backward: state must come from {name}(..., return_state=True), not {state!r:.80}"
        )
    results: tuple[Any, ...] = _BACKWARD[name](handle, out, arrays, (state._batch,), state)
    dx, dw, *states = results
    return dx, RNNWeights(state._descriptor, dw), *states


@overload
def lstm(
    input: Array,
    weights: Weights,
    hx: Array | None = None,
    cx: Array | None = None,
    *,
    lengths: Lengths | None = None,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = True,
    math_type: MathType | cudnnMathType_t = "default",
    return_state: Literal[False] = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray, DeviceArray]: ...
@overload
def lstm(
    input: Array,
    weights: Weights,
    hx: Array | None = None,
    cx: Array | None = None,
    *,
    lengths: Lengths | None = None,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = True,
    math_type: MathType | cudnnMathType_t = "default",
    return_state: Literal[True],
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray, DeviceArray, RNNState]: ...
@overload
def lstm(
    input: Array,
    weights: Weights,
    hx: Array | None = None,
    cx: Array | None = None,
    *,
    lengths: Lengths | None = None,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = True,
    math_type: MathType | cudnnMathType_t = "default",
    return_state: bool,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray, DeviceArray] | tuple[Out, DeviceArray, DeviceArray, RNNState]: ...
def lstm(
    input: Array,
    weights: Weights,
    hx: Array | None = None,
    cx: Array | None = None,
    *,
    lengths: Lengths | None = None,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = True,
    math_type: MathType | cudnnMathType_t = "default",
    return_state: bool = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray, DeviceArray] | tuple[Out, DeviceArray, DeviceArray, RNNState]:
    """(output, hy, cy) of a stack of LSTM layers, as `torch.nn.LSTM` computes them.

    Parameters
    ----------
    input
        The sequences (T, N, size), or one sequence (T, size).
    weights
        An `RNNWeights`, or a mapping of arrays under PyTorch's names, which is copied at each call. It
        tells the sizes, layers, directions, biases and projection.
    hx, cx
        The first states, each (layers * directions, N, size). By default they are zeros.
    lengths
        The steps of each sequence, by default T. The output's padding is 0. With lengths, a 2-D input
        is the `data` of a `PackedSequence`.
    batch_first
        Whether the input and the output are (N, T, size).
    dropout, training
        The probability of dropout between layers, and whether it acts.
    return_state
        Whether to append the `RNNState` that the backward pass needs.
    """
    options = lengths, batch_first, dropout, training, math_type, return_state, out, handle
    return _forward("lstm", "lstm", (input, hx, cx), weights, *options)


@overload
def gru(
    input: Array,
    weights: Weights,
    hx: Array | None = None,
    *,
    lengths: Lengths | None = None,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = True,
    math_type: MathType | cudnnMathType_t = "default",
    return_state: Literal[False] = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray]: ...
@overload
def gru(
    input: Array,
    weights: Weights,
    hx: Array | None = None,
    *,
    lengths: Lengths | None = None,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = True,
    math_type: MathType | cudnnMathType_t = "default",
    return_state: Literal[True],
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray, RNNState]: ...
@overload
def gru(
    input: Array,
    weights: Weights,
    hx: Array | None = None,
    *,
    lengths: Lengths | None = None,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = True,
    math_type: MathType | cudnnMathType_t = "default",
    return_state: bool,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray] | tuple[Out, DeviceArray, RNNState]: ...
def gru(
    input: Array,
    weights: Weights,
    hx: Array | None = None,
    *,
    lengths: Lengths | None = None,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = True,
    math_type: MathType | cudnnMathType_t = "default",
    return_state: bool = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray] | tuple[Out, DeviceArray, RNNState]:
    """(output, hy) of a stack of GRU layers, as `torch.nn.GRU` computes them.

    Parameters
    ----------
    input, weights, hx, lengths, batch_first, dropout, training, return_state
        These are as in `lstm`.
    """
    options = lengths, batch_first, dropout, training, math_type, return_state, out, handle
    return _forward("gru", "gru", (input, hx, None), weights, *options)


@overload
def rnn(
    input: Array,
    weights: Weights,
    hx: Array | None = None,
    *,
    nonlinearity: Literal["tanh", "relu"] = "tanh",
    lengths: Lengths | None = None,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = True,
    math_type: MathType | cudnnMathType_t = "default",
    return_state: Literal[False] = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray]: ...
@overload
def rnn(
    input: Array,
    weights: Weights,
    hx: Array | None = None,
    *,
    nonlinearity: Literal["tanh", "relu"] = "tanh",
    lengths: Lengths | None = None,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = True,
    math_type: MathType | cudnnMathType_t = "default",
    return_state: Literal[True],
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray, RNNState]: ...
@overload
def rnn(
    input: Array,
    weights: Weights,
    hx: Array | None = None,
    *,
    nonlinearity: Literal["tanh", "relu"] = "tanh",
    lengths: Lengths | None = None,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = True,
    math_type: MathType | cudnnMathType_t = "default",
    return_state: bool,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray] | tuple[Out, DeviceArray, RNNState]: ...
def rnn(
    input: Array,
    weights: Weights,
    hx: Array | None = None,
    *,
    nonlinearity: Literal["tanh", "relu"] = "tanh",
    lengths: Lengths | None = None,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = True,
    math_type: MathType | cudnnMathType_t = "default",
    return_state: bool = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray] | tuple[Out, DeviceArray, RNNState]:
    """(output, hy) of a stack of layers h = f(W x + R h + biases), as `torch.nn.RNN` computes them.

    Parameters
    ----------
    input, weights, hx, lengths, batch_first, dropout, training, return_state
        These are as in `lstm`.
    nonlinearity
        The function f: "tanh" or "relu".
    """
    options = lengths, batch_first, dropout, training, math_type, return_state, out, handle
    return _forward("rnn", nonlinearity, (input, hx, None), weights, *options)


def lstm_backward(
    grad_output: Array,
    state: RNNState,
    grad_hy: Array | None = None,
    grad_cy: Array | None = None,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, RNNWeights, DeviceArray, DeviceArray]:
    """The gradients of `lstm` by its input, its weights (as an `RNNWeights`), hx and cx.

    Parameters
    ----------
    state
        What `return_state` gave. It serves one backward pass.
    grad_hy, grad_cy
        The gradients by the last states. By default they are zeros.
    """
    return _backward("lstm", state, (grad_output, grad_hy, grad_cy), out, handle)


def gru_backward(
    grad_output: Array,
    state: RNNState,
    grad_hy: Array | None = None,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, RNNWeights, DeviceArray]:
    """The gradients of `gru` by its input, its weights (as an `RNNWeights`) and hx.

    Parameters
    ----------
    state
        What `return_state` gave. It serves one backward pass.
    grad_hy
        The gradient by the last state. By default it is zeros.
    """
    return _backward("gru", state, (grad_output, grad_hy, None), out, handle)


def rnn_backward(
    grad_output: Array,
    state: RNNState,
    grad_hy: Array | None = None,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, RNNWeights, DeviceArray]:
    """The gradients of `rnn` by its input, its weights (as an `RNNWeights`) and hx.

    Parameters
    ----------
    state
        What `return_state` gave. It serves one backward pass.
    grad_hy
        The gradient by the last state. By default it is zeros.
    """
    return _backward("rnn", state, (grad_output, grad_hy, None), out, handle)

"""`RNNDescriptor`: stacked ReLU, tanh, LSTM and GRU layers."""

from cydnn._calls.resources cimport Resource

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypedDict, Unpack

import numpy as np

from cydnn._calls.families.rnn import ALGO, BIAS, CELL, INPUT_MODE, RNN, dropout_of
from cydnn._calls.families.rnn_passes import check_input
from cydnn._calls.generated import cudnn as c
from cydnn._calls.generated import kinds
from cydnn._calls.generated.types import (
    cudnnMathType_t,  # no-cython-lint
    cudnnRNNAlgo_t, cudnnRNNBiasMode_t, cudnnRNNInputMode_t, cudnnRNNMode_t)
from cydnn._calls.options import DATA_TYPE, MATH_TYPE, DataTypeLike, MathTypeLike
from cydnn.descriptors.contents import from_contents
from cydnn.descriptors.dropout import DropoutDescriptor
from cydnn.descriptors.rnn_data import RNNDataDescriptor
from cydnn.descriptors.rnn_space import RNNSpace, space_of
from cydnn.descriptors.tensor import TensorDescriptor
from cydnn.runtime.errors import ArgumentTypeError
from cydnn.tuning.choices import Algorithm
from cydnn.tuning.results import SearchResults
from cydnn.tuning.rnn import RNNProblem
from cydnn.typing import Array, Buffer, RNNAlgorithm, RNNBias, RNNCell, RNNInputMode

if TYPE_CHECKING:
    from cydnn import Candidate, Handle, Plan, RNNWeights
    from cydnn.tuning.choices import Choice
    from cydnn.tuning.problems import SearchOptions

    _Algo: TypeAlias = RNNAlgorithm | cudnnRNNAlgo_t

    class _Options(TypedDict, total=False):
        bidirectional: bool
        projection_size: int | None
        bias: RNNBias | cudnnRNNBiasMode_t
        input_mode: RNNInputMode | cudnnRNNInputMode_t
        dropout: float | DropoutDescriptor | None
        clip: tuple[float, float] | None
        dtype: DataTypeLike
        compute_type: DataTypeLike | None
        math_type: MathTypeLike
        algo: _Algo
        padded: bool


cdef class RNNDescriptor(Resource):
    """A stack of recurrent layers. With a = W x + bW and b = R h + bR for each gate, a step is:

        "relu", "tanh"   h = f(a + b)
        "lstm"           i, f, o = sigmoid(a + b);  g = tanh(a + b);  c = f c + i g;  h = o tanh(c)
        "gru"            r, z = sigmoid(a + b);  n = tanh(a + r b);  h = (1 - z) n + z h

    Parameters
    ----------
    cell
        "relu", "tanh", "lstm" or "gru". Without it, the descriptor is not set.
    input_size, hidden_size
        The width of a vector of x, and that of each layer's state.
    layers
        The number of layers, each of which reads the output of the one before.
    bidirectional
        Whether each layer also runs from the end. Its two outputs then lie side by side.
    projection_size
        If it is given, an LSTM's h goes through one more matrix, down to this size.
    bias
        "double" for both bW and bR, "input" for bW, "recurrent" for bR, or "none".
    input_mode
        "linear", or "skip" for a first layer with x in place of W x.
    dropout
        A probability or a `DropoutDescriptor`. It acts between layers, in training.
    clip
        The bounds (low, high) of an LSTM's c, wherever it is read. By default there are none.
    compute_type
        The type of the sums. By default it is float64 for float64, and else float32.
    algo
        "standard"; or for sequences of one length and a small hidden size, "persist_static",
        "persist_static_small_h" or "persist_dynamic". `search` finds the fastest.
    padded
        Whether it takes the padded layouts as well as the packed one.
    **options
        In the constructor, the settings from `bidirectional` on, with `dtype` and `math_type`.

    Notes
    -----
    The methods share these parameters:

    x_desc
        The `RNNDataDescriptor` of the batch.
    space
        The `RNNSpace` that the method `space` made. Its `x_desc`, `y_desc`, `h_desc` and `c_desc`
        describe the arrays of a pass.
    dhy, dcy
        The gradients by the last states. By default they are zeros.
    dhx, dcx
        Optional arrays that receive the gradients by the first states.
    accumulate
        Whether to add to `space.gradients`, and not overwrite them.
    """

    cell = from_contents("cell")  # type: cudnnRNNMode_t
    input_size = from_contents("input_size")  # type: int
    hidden_size = from_contents("hidden_size")  # type: int
    layers = from_contents("layers")  # type: int
    bias = from_contents("bias")  # type: cudnnRNNBiasMode_t
    input_mode = from_contents("input_mode")  # type: cudnnRNNInputMode_t
    dtype = from_contents("dtype")  # type: np.dtype[Any]
    math_type = from_contents("math_type")  # type: cudnnMathType_t
    algo = from_contents("algo")  # type: cudnnRNNAlgo_t

    def __init__(self, cell: RNNCell | cudnnRNNMode_t | None = None, input_size: int | None = None,
                 hidden_size: int | None = None, layers: int = 1, **options: Unpack[_Options]) -> None:
        self._create()
        if cell is not None:
            RNNDescriptor.set(self, cell, input_size, hidden_size, layers, **options)

    def set(self, cell: RNNCell | cudnnRNNMode_t, input_size: int, hidden_size: int, layers: int = 1, *,
            bidirectional: bool = False, projection_size: int | None = None,
            bias: RNNBias | cudnnRNNBiasMode_t = "double",
            input_mode: RNNInputMode | cudnnRNNInputMode_t = "linear",
            dropout: float | DropoutDescriptor | None = None, clip: tuple[float, float] | None = None,
            dtype: DataTypeLike = "float32", compute_type: DataTypeLike | None = None,
            math_type: MathTypeLike = "default", algo: RNNAlgorithm | cudnnRNNAlgo_t = "standard",
            padded: bool = True) -> Self:
        """Describe another network."""
        rnn = RNN.of(cell, input_size, hidden_size, layers, bidirectional=bidirectional,
                     projection_size=projection_size, bias=bias, input_mode=input_mode, clip=clip,
                     dtype=dtype, compute_type=compute_type, math_type=math_type, algo=algo,
                     padded=padded)
        if dropout is not None and not isinstance(dropout, DropoutDescriptor):
            dropout = None if dropout == 0 else DropoutDescriptor(dropout)
        rnn.write(self, dropout)
        return self

    def use(self, choice: Plan | Candidate | Choice) -> Self:
        """Take the algorithm and the math type that a search found, and return the descriptor.

        Parameters
        ----------
        choice
            A row of this network's search, or its `best`.
        """
        choice = getattr(choice, "choice", choice)
        if not isinstance(choice, Algorithm):
            raise ArgumentTypeError(f"use takes a row of an RNN's search, not {choice!r:.80}")
        rnn = self.contents._replace(algo=ALGO.member(choice.algo),
                                     math_type=MATH_TYPE.member(choice.math_type))
        rnn.check()
        rnn.write(self, dropout_of(self))
        return self

    @property
    def gates(self) -> tuple[str, ...]:
        """The names of the cell's gates, in the order of its weights."""
        return self.contents.gates

    @property
    def projection_size(self) -> int | None:
        return self.contents.projection_size if self.contents.projects else None

    @property
    def bidirectional(self) -> bool:
        return self.contents.directions == 2

    @property
    def compute_type(self) -> np.dtype[Any]:
        return np.dtype(DATA_TYPE.word(self.contents.compute_type))

    @property
    def dropout(self) -> DropoutDescriptor | None:
        return c.cudnnGetRNNDescriptor_v8(self).dropoutDesc

    @property
    def clip(self) -> tuple[float, float] | None:
        return self.contents.clip

    @clip.setter
    def clip(self, clip: tuple[float, float] | None) -> None:
        limits = self.contents.as_clip(clip)
        mode = c.CUDNN_RNN_CLIP_NONE if limits is None else c.CUDNN_RNN_CLIP_MINMAX
        c.cudnnRNNSetClip_v9(self, mode, *(limits or (0, 0)))

    @property
    def weights_size(self) -> int:
        """The bytes of all matrices and biases."""
        return self.contents.weights.nbytes

    def _settings(self) -> dict[str, Any]:
        rnn = self.contents
        return {
            "cell": CELL.word(rnn.cell), "input_size": rnn.input_size, "hidden_size": rnn.hidden_size,
            "layers": rnn.layers, "bidirectional": self.bidirectional,
            "projection_size": self.projection_size, "bias": BIAS.word(rnn.bias),
            "input_mode": INPUT_MODE.word(rnn.input_mode), "dropout": self.dropout, "clip": rnn.clip,
            "dtype": DATA_TYPE.word(rnn.data_type), "compute_type": DATA_TYPE.word(rnn.compute_type),
            "math_type": MATH_TYPE.word(rnn.math_type), "algo": ALGO.word(rnn.algo),
            "padded": bool(rnn.flags),
        }

    def __reduce__(self) -> tuple[Any, ...]:
        self.check_open()
        settings = (self.contents, self.dropout) if self.is_set else (None, None)
        return _rebuild, (type(self), *settings), getattr(self, "__dict__", None)

    def output_descriptor(self, x_desc: RNNDataDescriptor) -> RNNDataDescriptor:
        """The descriptor of y: the sequences of x, with vectors of directions * the size of h."""
        x = kinds.RNNData.contents_of(x_desc, "x_desc")
        check_input(self.contents, x)
        return kinds.RNNData.create(self.contents.output(x))

    def state_descriptors(self, x_desc: RNNDataDescriptor) -> tuple[TensorDescriptor, TensorDescriptor]:
        """The descriptors of h and c, each (layers * directions, batch, size)."""
        states = self.contents.states(kinds.RNNData.contents_of(x_desc, "x_desc").batch)
        return tuple([kinds.Tensor.create(state) for state in states])

    def space(self, handle: Handle, x_desc: RNNDataDescriptor, *, training: bool = True,
              weights: RNNWeights | Array | None = None) -> RNNSpace:
        """Size and allocate what the passes need for this batch, and compile any kernels.

        Parameters
        ----------
        training
            Whether the space serves backward passes too, which need a reserve and the weights'
            gradients.
        weights
            An `RNNWeights` or a flat array to share. By default the weights are new, and zeros.
        """
        return RNNSpace(handle, self, x_desc, training=training, weights=weights)

    def forward(self, handle: Handle, space: RNNSpace, x: Buffer, y: Buffer, *,
                hx: Buffer | None = None, cx: Buffer | None = None, hy: Buffer | None = None,
                cy: Buffer | None = None, training: bool | None = None) -> None:
        """Run the network over the sequences x, and write the last layer's outputs to y.

        Parameters
        ----------
        hx, cx
            The first states, each (layers * directions, batch, size). By default they are zeros. Only
            an LSTM has a c.
        hy, cy
            Optional arrays that receive the last states.
        training
            Whether dropout acts and a backward pass may follow. By default it is as in the space. In
            training, leave x, y, hx and cx as they are until the backward passes have run.
        """
        space_of(self, handle, space, "forward")._forward(handle, training, x, y, hx, hy, cx, cy)

    def backward_data(self, handle: Handle, space: RNNSpace, dy: Buffer, dx: Buffer, *,
                      dhy: Buffer | None = None, dcy: Buffer | None = None, dhx: Buffer | None = None,
                      dcx: Buffer | None = None) -> None:
        """The gradients of sum(y dy) + sum(hy dhy) + sum(cy dcy) by x, hx and cx.

        It runs once for each forward pass, whose arrays the space has kept.
        """
        space_of(self, handle, space, "backward_data")._backward_data(
            handle, dy, dx, dhy, dhx, dcy, dcx)

    def backward_weights(self, handle: Handle, space: RNNSpace, *, accumulate: bool = False) -> None:
        """After `backward_data`, set `space.gradients`; or with `accumulate`, add to them."""
        space_of(self, handle, space, "backward_weights")._backward_weights(handle, accumulate)

    def backward(self, handle: Handle, space: RNNSpace, dy: Buffer, dx: Buffer, *,
                 dhy: Buffer | None = None, dcy: Buffer | None = None, dhx: Buffer | None = None,
                 dcx: Buffer | None = None, accumulate: bool = False) -> None:
        """`backward_data`, and then `backward_weights`."""
        self.backward_data(handle, space, dy, dx, dhy=dhy, dcy=dcy, dhx=dhx, dcx=dcx)
        self.backward_weights(handle, space, accumulate=accumulate)

    def search(self, handle: Handle, x_desc: RNNDataDescriptor, *, training: bool = True,
               algos: _Algo | Sequence[_Algo] | None = None,
               **options: Unpack[SearchOptions]) -> SearchResults:
        """Time the algorithms under each math type that this one allows, and return `SearchResults`.

        Dropout is left out. The descriptor stays as it is until `use(results.best)`.

        Parameters
        ----------
        training
            Whether to time all three passes, or only inference.
        algos
            The word or words for the algorithms to try. By default it is all of them.
        **options
            These are the keywords of `cydnn.search`.
        """
        x = kinds.RNNData.contents_of(x_desc, "x_desc").stretch(0)
        problem = RNNProblem._on(self.contents, x, "training" if training else "forward", algos)
        return problem.search(handle, **options)


def _rebuild(cls: Any, contents: Any, dropout: Any) -> Any:
    descriptor = cls.__new__(cls)
    descriptor._create()
    if contents is not None:
        contents.write(descriptor, dropout)
    return descriptor

"""`RNNWeights`: an RNN's weight space, with a named view of each part."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from cydnn._calls.families.rnn import RNN, Block
from cydnn._calls.generated import kinds
from cydnn.runtime.arrays import DeviceArray, array_at, zeros
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, Error
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import Ints, as_int
from cydnn.typing import Array, DeviceLike, HostArray, StreamLike

if TYPE_CHECKING:
    from cydnn import RNNDescriptor

Initializer = str | float | Callable[[np.random.Generator, Ints], HostArray]
Seed: TypeAlias = int | Sequence[int] | np.random.SeedSequence | np.random.Generator


def _orthogonal(generator: np.random.Generator, shape: Ints) -> HostArray:
    q, r = np.linalg.qr(generator.standard_normal((max(shape), min(shape))))
    signed: HostArray = q * np.sign(np.diag(r))
    return signed if signed.shape == shape else signed.T


def _xavier(generator: np.random.Generator, shape: Ints) -> HostArray:
    return generator.uniform(-1, 1, shape) * float((6 / sum(shape)) ** 0.5)


_FOR_MATRICES = {"xavier": _xavier, "orthogonal": _orthogonal}


class RNNWeights:
    """The weights of a network, or their gradients, in one flat `array` as cuDNN lays them out.

    `weights["weight_hh_l0"]` is a view under PyTorch's name, with the gates stacked in its order:
    input, forget, cell and output for an LSTM; reset, update and new for a GRU.

    Parameters
    ----------
    rnn
        The network's `RNNDescriptor`.
    array
        Any library's dense array to use, of the network's type or of bytes. By default the weights are
        new zeros, on `device` or `stream`.

    Notes
    -----
    The methods share these parameters:

    gate
        The name of a gate, from `RNNDescriptor.gates`. ReLU and tanh cells need none.
    layer
        The layer's number, counted from 0.
    recurrent
        Whether it is the weight that acts on the state, and not that on the layer's input.
    reverse
        Whether it is the weight of a bidirectional network's pass from the end.
    """

    def __init__(
        self,
        rnn: RNNDescriptor,
        array: Array | None = None,
        *,
        device: DeviceLike | None = None,
        stream: StreamLike | None = None,
    ) -> None:
        self._rnn: RNN = kinds.RNN.contents_of(rnn, "rnn")
        layout = self._rnn.weights
        if array is None:
            array = zeros(layout.shape, layout.dtype, device=device, stream=stream)
        address, given, ordinal = locate(array)
        if (
            not given.dense
            or given.nbytes < layout.nbytes
            or given.dtype not in (layout.dtype, np.uint8)
        ):
            raise ArgumentError(
                f"the weights need a dense array of {layout.size} {layout.dtype}, or of its bytes, "
                f"not {given.dtype} {given.shape} by {given.strides}"
            )
        self.array: DeviceArray | Any = array  # as it was given
        self._flat = array_at(address, layout, ordinal, array)

    def __repr__(self) -> str:
        return f"<RNNWeights: {self._flat.size:,} {self._flat.dtype} in {len(self)} arrays>"

    def __len__(self) -> int:
        return len(self._rnn.blocks)

    def __iter__(self) -> Iterator[str]:
        return iter(self._rnn.blocks)

    def keys(self) -> list[str]:
        """The names, so that `dict(weights)` gives each view."""
        return list(self)

    def __getitem__(self, name: str) -> DeviceArray:
        if not isinstance(name, str) or name not in self._rnn.blocks:
            raise ArgumentError(f"there is no weight {name!r}, only {', '.join(self)}")
        return cast(DeviceArray, self._rnn.blocks[name].of(self._flat))

    def matrix(
        self, gate: str | None = None, layer: int = 0, *, recurrent: bool = False, reverse: bool = False
    ) -> DeviceArray | None:
        """A view of a gate's (hidden, inputs) matrix, or None if the network lacks it."""
        return self._view(self._map(self._index(gate, recurrent), layer, reverse)[0])

    def bias(
        self, gate: str | None = None, layer: int = 0, *, recurrent: bool = False, reverse: bool = False
    ) -> DeviceArray | None:
        """The bias that goes with `matrix`."""
        return self._view(self._map(self._index(gate, recurrent), layer, reverse)[1])

    def projection(self, layer: int = 0, *, reverse: bool = False) -> DeviceArray | None:
        """An LSTM's (projection, hidden) matrix, or None."""
        return self._view(self._map(2 * len(self._rnn.gates), layer, reverse)[0])

    def _index(self, gate: str | None, recurrent: bool) -> int:
        gates = self._rnn.gates
        name = gates[0] if gate is None and len(gates) == 1 else gate
        if not isinstance(name, str) or name not in gates:
            raise ArgumentError(f"gate must be one of {', '.join(map(repr, gates))}, not {gate!r}")
        return gates.index(name) + len(gates) * bool(recurrent)

    def _map(self, index: int, layer: int, reverse: bool) -> tuple[Block | None, Block | None]:
        rnn = self._rnn
        if not 0 <= as_int(layer, "layer") < rnn.layers:
            raise ArgumentError(f"layer must be from 0 to {rnn.layers - 1}, not {layer}")
        if reverse and rnn.directions == 1:
            raise ArgumentError("only a bidirectional network has reverse weights")
        return rnn.linear_map(layer * rnn.directions + bool(reverse), index)

    def _view(self, block: Block | None) -> DeviceArray | None:
        return None if block is None else block.of(self._flat)

    def initialize(
        self,
        matrices: Initializer = "uniform",
        biases: Initializer = "uniform",
        *,
        recurrent: Initializer | None = None,
        forget_bias: float | None = None,
        seed: Seed | None = None,
    ) -> Self:
        """Fill each gate's matrices and biases. An initialiser is one of

        - "uniform": within ±1 / sqrt(hidden size), as in PyTorch;
        - "xavier": within ±sqrt(6 / (rows + columns)), for matrices;
        - "orthogonal", for matrices;
        - a number, or a function of a NumPy `Generator` and a shape.

        Parameters
        ----------
        matrices, biases
            The initialisers of the matrices and of the biases.
        recurrent
            The initialiser of the state's matrices. By default it is `matrices`.
        forget_bias
            If it is given, the biases of an LSTM's forget gate are set to add up to it.
        seed
            Anything that `numpy.random.default_rng` takes. By default it is random.
        """
        rnn, host = self._rnn, np.zeros(self._flat.shape, self._flat.dtype)
        try:
            generator = np.random.default_rng(seed)
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"seed: {error}") from None
        rules = {"weight_hh": matrices if recurrent is None else recurrent}
        for name, block in rnn.blocks.items():
            rule = biases if name.startswith("bias") else rules.get(name[:9], matrices)
            count = 1 if name.startswith("weight_hr") else len(rnn.gates)
            for part in (block.part(index, count) for index in range(count)):
                part.of(host)[...] = self._draw(rule, generator, part.shape)
        if forget_bias is not None:
            forget = [block.part(1, 4) for name, block in rnn.blocks.items() if name.startswith("bias")]
            if not (rnn.is_lstm and forget and isinstance(forget_bias, numbers.Real)):
                raise ArgumentError("forget_bias must be a number, and needs an LSTM with biases")
            for part in forget:
                part.of(host)[...] = forget_bias * rnn.layers * rnn.directions / len(forget)
        self._flat.copy_from(host)
        return self

    def _draw(
        self, rule: Initializer, generator: np.random.Generator, shape: Ints
    ) -> HostArray | float:
        if isinstance(rule, numbers.Real):
            return rule
        if callable(rule):
            values = rule(generator, shape)
            if np.shape(values) != shape:
                raise ArgumentError(
                    f"an initialiser was asked for {shape}, and gave {np.shape(values)}"
                )
            return values
        words = ["uniform", *(_FOR_MATRICES if len(shape) == 2 else ())]
        if not isinstance(rule, str) or rule not in words:
            raise ArgumentError(
                f"an initialiser for {shape} is {', '.join(map(repr, words))}, a number or a function, "
                f"not {rule!r}"
            )
        if rule == "uniform":
            return generator.uniform(-1, 1, shape) / float(self._rnn.hidden_size**0.5)
        return _FOR_MATRICES[rule](generator, shape)

    def state_dict(self) -> dict[str, HostArray]:
        """NumPy copies, under the names of `torch.nn.RNN`, `LSTM` and `GRU`."""
        return self._rnn.named(self._flat.to_host())

    def load_state_dict(self, state: Mapping[str, ArrayLike | Array], prefix: str = "") -> Self:
        """Copy in weights under PyTorch's names, and return this object.

        Parameters
        ----------
        state
            A mapping from names to NumPy, PyTorch or cydnn arrays, of any float type.
        prefix
            Only the names that begin with it count. With it cut off, they must be exactly this
            network's.
        """
        if not isinstance(state, Mapping) or not isinstance(prefix, str):
            given_types = f"{type(state).__name__} and {type(prefix).__name__}"
            raise ArgumentTypeError(f"state and prefix must be a mapping and a str, not {given_types}")
        given = {str(k).removeprefix(prefix): v for k, v in state.items() if str(k).startswith(prefix)}
        if given.keys() != set(self):
            lacking, extra = sorted(set(self) - given.keys()), sorted(given.keys() - set(self))
            raise ArgumentError(f"the state lacks {lacking}, and has {extra} too many")
        host = np.empty(self._flat.shape, self._flat.dtype)
        for name, view in self._rnn.named(host).items():
            values = _on_host(given[name], name)
            if values.shape != view.shape:
                raise ArgumentError(f"{name} must have shape {view.shape}, not {values.shape}")
            view[...] = values
        self._flat.copy_from(host)
        return self


def _on_host(values: ArrayLike | Array, name: str) -> HostArray:
    if isinstance(values, DeviceArray):
        return values.to_host()
    if hasattr(values, "detach"):  # PyTorch gives NumPy no bfloat16
        return np.asarray(values.detach().cpu().double())
    try:
        return np.asarray(values, np.float64)
    except (Error, TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{name} is no array of numbers in host memory: {error}") from None

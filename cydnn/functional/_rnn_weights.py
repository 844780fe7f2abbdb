"""The network that an RNN function's weights stand for, and those weights in one flat array."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias

from cydnn._calls.families.rnn import CELL, RNN
from cydnn._calls.operands import address, operands, repacked, result, spec
from cydnn.descriptors.rnn_weights import RNNWeights
from cydnn.functional._operation import ALIGNMENT, check_float
from cydnn.runtime import copies
from cydnn.runtime.arrays import array_at
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import Layout
from cydnn.typing import Array

if TYPE_CHECKING:
    from cydnn.descriptors.handle import Handle

Weights: TypeAlias = RNNWeights | Mapping[str, Array]
_BIASES = {(True, True): "double", (True, False): "input", (False, True): "recurrent"}


@lru_cache(64)
def _network_of(cell: str, names: tuple[str, ...], snapshots: tuple[Any, ...]) -> RNN:
    """The network whose weights have these names and layouts."""
    given = {name: found.layout for name, found in zip(names, snapshots, strict=True) if found}
    for name in "weight_ih_l0", "weight_hh_l0":
        if name not in given or len(given[name].shape) != 2:
            raise ArgumentError(f"weights needs a matrix {name!r}, and has {', '.join(given)}")
        check_float(name, given[name])
    first, projection = given["weight_ih_l0"], given.get("weight_hr_l0")
    state_size = given["weight_hh_l0"].shape[1]
    layers = sum(f"weight_hh_l{layer}" in given for layer in range(len(given)))
    rnn = RNN.of(
        cell,
        first.shape[1],
        first.shape[0] // 4 if projection else state_size,
        layers,
        bidirectional="weight_hh_l0_reverse" in given,
        projection_size=state_size,
        bias=_BIASES.get(("bias_ih_l0" in given, "bias_hh_l0" in given), "none"),
        dtype=first.dtype,
    )
    if given.keys() != rnn.blocks.keys():
        lacking, extra = sorted(rnn.blocks.keys() - given), sorted(given.keys() - rnn.blocks)
        raise ArgumentError(f"weights lacks {lacking}, and has {extra} too many")
    for name, block in rnn.blocks.items():
        if given[name][:2] != (rnn.dtype, block.shape):
            raise ArgumentError(
                f"{name} must be {rnn.dtype} {block.shape} for {cell} cells of {rnn.hidden_size}, not "
                f"{given[name].dtype} {given[name].shape}"
            )
    return rnn


def weight_space(handle: Handle, cell: str, weights: Weights) -> tuple[RNN, Array]:
    """The network, and its weights in one flat array."""
    if isinstance(weights, RNNWeights):
        rnn, space = weights._rnn, weights.array
        if CELL.word(rnn.cell) != cell:
            raise ArgumentError(f"weights is of {CELL.word(rnn.cell)} cells, not of {cell}")
        if address(space) % ALIGNMENT:
            space = repacked(handle, space, spec(locate(space)[1]))
        return rnn, space
    if not isinstance(weights, Mapping):
        raise ArgumentTypeError(
            f"weights must be an RNNWeights, or a mapping like a PyTorch module's state_dict(), not "
            f"{type(weights).__name__}"
        )
    names = tuple(map(str, weights))
    rnn = _network_of(cell, names, operands("weights", handle, names, *weights.values())[1:])
    space, stream, dtype = result(handle, spec(rnn.weights)), handle.stream, rnn.dtype
    for name, block in rnn.blocks.items():
        start, layout = space.ptr + block.offset * dtype.itemsize, Layout.packed(dtype, block.shape)
        copies.copy(array_at(start, layout, stream._ordinal, space), weights[name], stream)
    return rnn, space

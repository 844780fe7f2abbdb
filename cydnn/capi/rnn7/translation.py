"""Turns the descriptors of cuDNN 7's RNN calls into today's, and today's errors into their words.

An old RNN descriptor knows neither its input size nor its data type, which come with each call. So it
is set with stand-ins, and a call runs on a *twin* of it that has the real ones.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from cydnn._calls.families.rnn import RNN, dropout_of
from cydnn._calls.families.rnn_data import RNNData, dtype_of
from cydnn._calls.families.tensor import Tensor
from cydnn._calls.generated import cudnn as c
from cydnn._calls.generated import kinds
from cydnn._calls.manual.rnn_steps import snapshot, step_snapshots
from cydnn.runtime.c_values import is_null
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, Error, named
from cydnn.runtime.launch import locate

if TYPE_CHECKING:
    from collections.abc import Sequence

    from cydnn import FilterDescriptor, Handle, RNNDataDescriptor, RNNDescriptor, TensorDescriptor
    from cydnn.typing import Buffer

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

MAX_TWINS = 64  # of one descriptor
_BYTES = np.dtype(np.uint8), np.dtype(np.int8)
_NEW_FUNCTION = re.compile(r"^cudnn\w+: ")


def old_call(
    **old_words: str,
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Make a function's errors name it, with its own word for each of the new call's."""

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @functools.wraps(function)
        def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            try:
                return function(*args, **kwargs)
            except Error as error:
                ours, says, theirs = _NEW_FUNCTION.sub("", error.args[0]).partition("cuDNN says:")
                ours = re.sub(r"\w+", lambda word: old_words.get(word[0], word[0]), ours)
                error.args = (f"{function.__name__}: {ours}{says}{theirs}", *error.args[1:])
                raise

        return call

    return decorate


def batch_and_size(step: Tensor, name: str) -> tuple[int, int]:
    """Of one step's descriptor."""
    if len(step.shape) < 2 or max(step.shape[2:], default=1) > 1 or not step.layout.is_packed("NCHW"):
        raise ArgumentError(
            f"{name} must be a packed (batch, size, 1), and is {step.shape} by {step.strides}"
        )
    return step.shape[0], step.shape[1]


def packed(descriptors: Sequence[TensorDescriptor], steps: int, name: str) -> RNNDataDescriptor:
    """The packed sequences that the argument `name` describes step by step."""
    return _packed(step_snapshots(descriptors, steps, name), name)


@functools.lru_cache(256)
def _packed(snapshots: tuple[Any, ...], name: str) -> RNNDataDescriptor:
    first = snapshots[0].value
    batch, size = batch_and_size(first, f"{name}[0]")
    lengths = [len(snapshots)] * batch
    for index in range(1, len(snapshots)):
        if snapshots[index] is snapshots[index - 1]:
            continue
        step = snapshots[index].value
        remaining, step_size = batch_and_size(step, f"{name}[{index}]")
        if (step.data_type, step_size) != (first.data_type, size):
            raise ArgumentError(
                f"{name}[{index}] has {step.dtype} vectors of {step_size}, and {name}[0] has "
                f"{first.dtype} vectors of {size}"
            )
        if remaining > batch:
            raise ArgumentError(
                f"the batch grows from {batch} to {remaining} at {name}[{index}], and it may only "
                f"shrink; put the longest sequences first"
            )
        lengths[remaining:batch] = [index] * (batch - remaining)
        batch = remaining
    layout = c.CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED
    sequences = RNNData(first.data_type, layout, len(snapshots), size, tuple(lengths))
    with named(name):
        sequences.check()
    return data_descriptor(sequences)


@functools.lru_cache(256)
def data_descriptor(sequences: RNNData) -> RNNDataDescriptor:
    """A descriptor that calls share, and so must never be set again."""
    descriptor: RNNDataDescriptor = kinds.RNNData.create(sequences)
    return descriptor


def with_input(rnn: RNN, data_type: c.cudnnDataType_t, size: int) -> RNN:
    """The settings with the real input in place of the stand-ins."""
    dtype_of(data_type)
    whole = rnn._replace(data_type=data_type, input_size=size, built=())
    whole.check_skip()
    return whole


_twins: WeakKeyDictionary[RNNDescriptor, dict[Any, RNNDescriptor]] = WeakKeyDictionary()


def twin_of(handle: Handle, rnn_desc: RNNDescriptor, rnn: RNN, batch: int = 0) -> RNNDescriptor:
    """A descriptor with the settings `rnn`, the other's dropout, and any kernels for `batch`."""
    compiles = batch > 0 and rnn.algo == c.CUDNN_RNN_ALGO_PERSIST_DYNAMIC
    key: object = rnn
    if compiles:
        kinds.Handle.contents_of(handle, "handle")
        key = rnn, batch, handle.device
    twins = _twins.setdefault(rnn_desc, {})
    twin = twins.get(key)
    if twin is None or dropout_of(twin) is not dropout_of(rnn_desc):
        twin = c.cudnnCreateRNNDescriptor()
        rnn.write(twin, rnn_desc.dropout)
        if compiles:
            c.cudnnBuildRNNDynamic(handle, twin, batch)
        if len(twins) >= MAX_TWINS:
            twins.clear()
        twins[key] = twin
    return twin


def check_weights_type(weights: Buffer | None, dtype: np.dtype[Any], name: str) -> None:
    """Today's calls take the weights as bytes, and the old ones know their type."""
    if weights is None or type(weights) is int:
        return
    try:
        given = locate(weights)[1].dtype
    except Error:
        return  # the call itself takes it as an address, or says what is wrong with it
    if given != dtype and given not in _BYTES:
        raise ArgumentTypeError(
            f"{name}: the array is {given}, and the network's weights are {dtype}; convert the array"
        )


class Network(NamedTuple):
    """What follows from an old descriptor and a batch of sequences."""

    rnn: RNN
    batch: int
    dtype: np.dtype[Any]
    weights_size: int
    h_desc: TensorDescriptor
    c_desc: TensorDescriptor

    @staticmethod
    def of(rnn_desc: RNNDescriptor, x_desc: RNNDataDescriptor, x_name: str) -> Network:
        return _network(
            snapshot(rnn_desc, kinds.RNN, "rnnDesc"), snapshot(x_desc, kinds.RNNData, x_name)
        )

    def runnable(self, handle: Handle, rnn_desc: RNNDescriptor) -> RNNDescriptor:
        """The descriptor for a pass."""
        if self.rnn.algo == c.CUDNN_RNN_ALGO_PERSIST_DYNAMIC and not (rnn_desc._kept or {}).get("plan"):
            raise ArgumentError("PERSIST_DYNAMIC needs cudnnSetPersistentRNNPlan first")
        return twin_of(handle, rnn_desc, self.rnn, self.batch)

    def h(self, descriptor: TensorDescriptor | None, array: Buffer | None, name: str) -> Buffer | None:
        """A hidden state or its gradient, checked. The descriptor of a NULL one is not read."""
        return _state(descriptor, array, name, self.h_desc)

    def c(self, descriptor: TensorDescriptor | None, array: Buffer | None, name: str) -> Buffer | None:
        """A cell state likewise, which only an LSTM reads."""
        return _state(descriptor, array, name, self.c_desc) if self.rnn.is_lstm else None

    def check_weights(self, descriptor: FilterDescriptor, weights: Buffer, name: str) -> None:
        """Programs describe the weights in any shape, and some count bytes for elements."""
        desc_name = f"{name}Desc"
        layout = snapshot(descriptor, kinds.Filter, desc_name).layout
        if layout.dtype != self.dtype or layout.size * self.dtype.itemsize < self.weights_size:
            raise ArgumentError(
                f"{desc_name} is {layout.dtype} {layout.shape}, and the network has "
                f"{self.rnn.weight_count} weights of {self.dtype} for this input"
            )
        check_weights_type(weights, self.dtype, name)


@functools.lru_cache(256)
def _network(*snapshots: Any) -> Network:  # noqa: ANN401 (Cython's class has no stub)
    settings, x = (each.value for each in snapshots)
    rnn = with_input(settings, x.data_type, x.vector_size)
    h_desc, c_desc = map(kinds.Tensor.create, rnn.states(x.batch))
    return Network(rnn, x.batch, rnn.dtype, rnn.weights.nbytes, h_desc, c_desc)


def _state(
    descriptor: TensorDescriptor | None, array: Buffer | None, name: str, wanted: TensorDescriptor
) -> Buffer | None:
    if is_null(array):
        return None
    given, needed = snapshot(descriptor, kinds.Tensor, name), snapshot(wanted, kinds.Tensor, name)
    if given is not needed:
        _check_state(given.value, needed.value, name)
    return array


@functools.lru_cache(256)
def _check_state(given: Tensor, needed: Tensor, name: str) -> None:
    same_shape = given.shape[:3] == needed.shape and given.layout.size == needed.layout.size
    if not (same_shape and given.data_type == needed.data_type and given.layout.is_packed("NCHW")):
        raise ArgumentError(
            f"{name} must be packed {needed.dtype} {needed.shape}, which is (layers * directions, "
            f"batch, size), and is {given.dtype} {given.shape} by {given.strides}"
        )

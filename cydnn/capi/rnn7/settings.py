"""cuDNN 7's setters and getters of an RNN descriptor, and its persistent plans."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

from cydnn._calls.failures import not_supported
from cydnn._calls.families.rnn import RNN, check_batch
from cydnn._calls.families.rnn_data import dtype_of
from cydnn._calls.generated import cudnn as c
from cydnn._calls.generated import kinds
from cydnn._calls.generated import types as t
from cydnn.capi.rnn7.translation import old_call
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, CudnnError, StateError
from cydnn.runtime.layouts import as_int

if TYPE_CHECKING:
    from collections.abc import Callable

    from cydnn import DropoutDescriptor, Handle, RNNDescriptor

cudnnRNNPaddingMode_t = int

_SETTER_WORDS = {
    "inputSize": "hiddenSize",
    "projSize": "hiddenSize",
    "dirMode": "direction",
    "dataType": "mathPrec",
}


class RNNSettings(NamedTuple):
    """The outputs of cudnnGetRNNDescriptor_v6."""

    hiddenSize: int
    numLayers: int
    dropoutDesc: DropoutDescriptor | None
    inputMode: c.cudnnRNNInputMode_t
    direction: c.cudnnDirectionMode_t
    cellMode: c.cudnnRNNMode_t
    algo: c.cudnnRNNAlgo_t
    mathPrec: c.cudnnDataType_t

    @property
    def mode(self) -> c.cudnnRNNMode_t:
        """cuDNN 7's name for `cellMode`."""
        return self.cellMode


class RNNProjections(NamedTuple):
    """The outputs of cudnnGetRNNProjectionLayers."""

    recProjSize: int
    outProjSize: int


def _check_handle(handle: Handle | None) -> None:
    """Today's setters and getters need none, so NULL passes."""
    if handle is not None:
        kinds.Handle.contents_of(handle, "handle")


def _contents(rnnDesc: RNNDescriptor) -> RNN:
    rnn: RNN = kinds.RNN.contents_of(rnnDesc, "rnnDesc")
    return rnn


def _change(rnnDesc: RNNDescriptor, **changes: Any) -> None:  # noqa: ANN401 (the setter checks them)
    """Change some settings. A refusal leaves the descriptor as it was."""
    former = _contents(rnnDesc)
    dropout = rnnDesc.dropout
    try:
        former._replace(**changes).write(rnnDesc, dropout)
    except CudnnError:
        former.write(rnnDesc, dropout)
        raise


def _is_new(rnnDesc: RNNDescriptor) -> bool:
    """Whether it still awaits its main setter. cuDNN took options then, which that setter forgot."""
    return isinstance(rnnDesc, kinds.RNN.cls) and not rnnDesc.closed and not rnnDesc.is_set


@old_call(**_SETTER_WORDS)
def cudnnSetRNNDescriptor_v6(
    handle: Handle | None, rnnDesc: RNNDescriptor, hiddenSize: int, numLayers: int,
    dropoutDesc: DropoutDescriptor | None, inputMode: int, direction: int, cellMode: int, algo: int,
    mathPrec: int,
) -> None:  # fmt: skip
    """Describe a stack of recurrent layers, and reset every option that has its own setter.

    The size and the type of the input come with each call. `mathPrec` is the type of the arithmetic.
    """
    _check_handle(handle)
    c.cudnnSetRNNDescriptor_v8(
        rnnDesc, algo, cellMode, c.CUDNN_RNN_DOUBLE_BIAS, direction, inputMode, mathPrec, mathPrec,
        c.CUDNN_DEFAULT_MATH, hiddenSize, hiddenSize, hiddenSize, numLayers, dropoutDesc,
        c.CUDNN_RNN_PADDED_IO_DISABLED,
    )  # fmt: skip
    rnnDesc._hold("plan", None)


@old_call(cellMode="mode")
def cudnnSetRNNDescriptor_v5(
    rnnDesc: RNNDescriptor, hiddenSize: int, numLayers: int, dropoutDesc: DropoutDescriptor | None,
    inputMode: int, direction: int, mode: int, mathPrec: int,
) -> None:  # fmt: skip
    """cudnnSetRNNDescriptor_v6 with no handle, for the standard algorithm."""
    cudnnSetRNNDescriptor_v6(
        None, rnnDesc, hiddenSize, numLayers, dropoutDesc, inputMode, direction, mode,
        c.CUDNN_RNN_ALGO_STANDARD, mathPrec,
    )  # fmt: skip


def _also_as_v5(setter: Callable[..., None]) -> Callable[..., None]:
    """Before cuDNN 7, the setter with no suffix had the eight parameters of `_v5`."""

    @functools.wraps(setter)
    def either(*args: Any, **kwargs: Any) -> None:  # noqa: ANN401 (those of either form)
        chosen = cudnnSetRNNDescriptor_v5 if len(args) + len(kwargs) == 8 else setter
        chosen(*args, **kwargs)

    return either


@old_call(cellMode="mode")
@_also_as_v5
def cudnnSetRNNDescriptor(
    handle: Handle | None, rnnDesc: RNNDescriptor, hiddenSize: int, numLayers: int,
    dropoutDesc: DropoutDescriptor | None, inputMode: int, direction: int, mode: int, algo: int,
    mathPrec: int,
) -> None:  # fmt: skip
    """cudnnSetRNNDescriptor_v6; or with eight arguments, as in cuDNN 5 and 6, `_v5`."""
    cudnnSetRNNDescriptor_v6(
        handle, rnnDesc, hiddenSize, numLayers, dropoutDesc, inputMode, direction, mode, algo, mathPrec
    )


@old_call()
def cudnnGetRNNDescriptor_v6(handle: Handle | None, rnnDesc: RNNDescriptor) -> RNNSettings:
    """What cudnnSetRNNDescriptor_v6 was given."""
    _check_handle(handle)
    rnn = _contents(rnnDesc)
    return RNNSettings(
        rnn.hidden_size, rnn.layers, rnnDesc.dropout, rnn.input_mode, rnn.direction, rnn.cell, rnn.algo,
        rnn.compute_type,
    )  # fmt: skip


@old_call()
def cudnnGetRNNDescriptor(handle: Handle | None, rnnDesc: RNNDescriptor) -> RNNSettings:
    """What cudnnSetRNNDescriptor was given."""
    return cudnnGetRNNDescriptor_v6(handle, rnnDesc)


@old_call(mathType="mType")
def cudnnSetRNNMatrixMathType(rnnDesc: RNNDescriptor, mType: int) -> None:
    """Say by a cudnnMathType_t whether the products may use tensor cores."""
    if not _is_new(rnnDesc):
        _change(rnnDesc, math_type=mType)


@old_call()
def cudnnGetRNNMatrixMathType(rnnDesc: RNNDescriptor) -> c.cudnnMathType_t:
    """Whether the products may use tensor cores."""
    return _contents(rnnDesc).math_type


@old_call()
def cudnnSetRNNBiasMode(rnnDesc: RNNDescriptor, biasMode: int) -> None:
    """Say by a cudnnRNNBiasMode_t which biases the gates have."""
    if not _is_new(rnnDesc):
        _change(rnnDesc, bias=biasMode)


@old_call()
def cudnnGetRNNBiasMode(rnnDesc: RNNDescriptor) -> c.cudnnRNNBiasMode_t:
    """Which biases the gates have."""
    return _contents(rnnDesc).bias


@old_call(auxFlags="paddingMode")
def cudnnSetRNNPaddingMode(rnnDesc: RNNDescriptor, paddingMode: int) -> None:
    """With CUDNN_RNN_PADDED_IO_ENABLED, let the `Ex` calls take the padded layouts."""
    if not _is_new(rnnDesc):
        _change(rnnDesc, flags=paddingMode)


@old_call()
def cudnnGetRNNPaddingMode(rnnDesc: RNNDescriptor) -> int:
    """CUDNN_RNN_PADDED_IO_ENABLED or CUDNN_RNN_PADDED_IO_DISABLED."""
    return _contents(rnnDesc).flags


@old_call(projSize="recProjSize")
def cudnnSetRNNProjectionLayers(
    handle: Handle | None, rnnDesc: RNNDescriptor, recProjSize: int, outProjSize: int
) -> None:
    """Project an LSTM's h down to `recProjSize`; the hidden size means none. `outProjSize` is 0."""
    _check_handle(handle)
    if as_int(outProjSize, "outProjSize"):
        raise not_supported(f"outProjSize must be 0, not {outProjSize}: cuDNN has no such projection")
    _change(rnnDesc, projection_size=recProjSize)


@old_call()
def cudnnGetRNNProjectionLayers(handle: Handle | None, rnnDesc: RNNDescriptor) -> RNNProjections:
    """The size of h, which with no projection is the hidden size, and 0."""
    _check_handle(handle)
    return RNNProjections(_contents(rnnDesc).projection_size, 0)


@old_call()
def cudnnRNNSetClip(
    handle: Handle | None, rnnDesc: RNNDescriptor, clipMode: int, clipNanOpt: int, lclip: float,
    rclip: float,
) -> None:  # fmt: skip
    """Clip an LSTM's cell state to [lclip, rclip] wherever it is read, and say what a NaN becomes."""
    _check_handle(handle)
    c.cudnnRNNSetClip_v8(rnnDesc, clipMode, clipNanOpt, lclip, rclip)


@old_call()
def cudnnRNNGetClip(handle: Handle | None, rnnDesc: RNNDescriptor) -> t.cudnnRNNGetClip_v8Result:
    """An LSTM's clipping, and what it does with a NaN."""
    _check_handle(handle)
    return c.cudnnRNNGetClip_v8(rnnDesc)


class cudnnPersistentRNNPlan_t:
    """Lets a descriptor run PERSIST_DYNAMIC.

    Today's kernels depend on the input size, which a plan is not told. So the first call that has the
    input compiles them, and they stay with the descriptor.
    """

    def __init__(self, minibatch: int) -> None:
        self._minibatch, self._is_destroyed = minibatch, False


def _check_plan(plan: cudnnPersistentRNNPlan_t) -> None:
    if not isinstance(plan, cudnnPersistentRNNPlan_t):
        raise ArgumentTypeError(f"plan: expected a cudnnPersistentRNNPlan_t, not {type(plan).__name__}")


@old_call(miniBatch="minibatch")
def cudnnCreatePersistentRNNPlan(
    rnnDesc: RNNDescriptor, minibatch: int, dataType: int
) -> cudnnPersistentRNNPlan_t:
    """A plan for batches of `minibatch` sequences of `dataType`."""
    _contents(rnnDesc)
    batch = as_int(minibatch, "minibatch")
    check_batch(batch)
    dtype_of(as_int(dataType, "dataType"))
    return cudnnPersistentRNNPlan_t(batch)


@old_call()
def cudnnSetPersistentRNNPlan(rnnDesc: RNNDescriptor, plan: cudnnPersistentRNNPlan_t) -> None:
    """Give a descriptor whose algorithm is PERSIST_DYNAMIC its plan."""
    algo = _contents(rnnDesc).algo
    _check_plan(plan)
    if plan._is_destroyed:
        raise StateError("plan: it has been destroyed")
    if algo != c.CUDNN_RNN_ALGO_PERSIST_DYNAMIC:
        raise ArgumentError(f"only CUDNN_RNN_ALGO_PERSIST_DYNAMIC takes a plan, not {algo!r}")
    rnnDesc._hold("plan", plan._minibatch)


@old_call()
def cudnnDestroyPersistentRNNPlan(plan: cudnnPersistentRNNPlan_t | None) -> None:
    """Destroy a plan. A descriptor that was given it keeps working."""
    if plan is not None:
        _check_plan(plan)
        plan._is_destroyed = True

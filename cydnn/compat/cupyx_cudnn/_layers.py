"""Activations, softmax, pooling and the CTC loss.

Activations and pooling are cuDNN's own, since `functional` follows PyTorch at NaN and at the edges.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from cydnn import functional as F
from cydnn import ops
from cydnn._calls.families import activation, ctc, pooling, softmax
from cydnn._calls.generated import types as t
from cydnn.compat.cupyx_cudnn._arrays import Calling, Theirs, layout_of, row_major
from cydnn.descriptors.activation import ActivationDescriptor
from cydnn.descriptors.pooling import PoolingDescriptor
from cydnn.descriptors.tensor import TensorDescriptor
from cydnn.runtime.arguments import as_number
from cydnn.runtime.layouts import Ints, Layout, as_ints
from cydnn.typing import Array, HostArray

MAX_DESCRIPTORS = 1024

# A probability of 0 has no finite logarithm, so the least normal float32 stands for it.
_LEAST = float(np.finfo(np.float32).tiny)
_logarithm = ops.Formula(lambda p: ops.log(ops.where(p == 0, _LEAST, p)), name="logarithm")


@lru_cache(MAX_DESCRIPTORS)
def _tensor(layout: Layout) -> TensorDescriptor:
    return TensorDescriptor(layout.shape, layout.dtype)


def flat(layout: Layout) -> TensorDescriptor:
    """The descriptor of a row-major array of any rank, for work on each element."""
    return _tensor(Layout.packed(layout.dtype, (1, 1, 1, layout.size)))


@lru_cache(MAX_DESCRIPTORS)
def _kept_activation(mode: t.cudnnActivationMode_t, coef: float) -> ActivationDescriptor:
    return ActivationDescriptor(mode, coef, propagate_nan=False)


def _activation(mode: int, coef: float) -> ActivationDescriptor:
    return _kept_activation(activation.MODE.member(mode), as_number(coef, "coef"))


@lru_cache(MAX_DESCRIPTORS)
def _kept_pooling(
    ksize: Ints, pad: Ints, stride: Ints, mode: t.cudnnPoolingMode_t
) -> PoolingDescriptor:
    return PoolingDescriptor(ksize, pad, stride, mode, propagate_nan=False)


def _pooling(
    ksize: Sequence[int], stride: Sequence[int], pad: Sequence[int], mode: int
) -> PoolingDescriptor:
    sizes = as_ints(ksize, "ksize"), as_ints(pad, "pad"), as_ints(stride, "stride")
    return _kept_pooling(*sizes, pooling.MODE.member(mode))


def _is_log(algorithm: int) -> bool:
    return bool(softmax.ALGORITHM.member(algorithm) == t.CUDNN_SOFTMAX_LOG)


def activation_forward(x: Theirs, mode: int, coef: float = 0.0) -> Theirs:
    """An activation of each element of `x`.

    Parameters
    ----------
    mode
        A `CUDNN_ACTIVATION_` constant, such as `CUDNN_ACTIVATION_RELU`.
    """
    with Calling("activation_forward", "x", x) as call:
        desc, y = flat(call.layout), call.empty(call.layout.shape)
        _activation(mode, coef).forward(call.handle, desc, call.dense(x, "x"), desc, y)
        return y


def activation_backward(x: Theirs, y: Array, gy: Array, mode: int, coef: float = 0.0) -> Theirs:
    """The gradient of `activation_forward` by `x`.

    Parameters
    ----------
    mode, coef
        Those of the forward pass.
    """
    with Calling("activation_backward", "x", x) as call:
        desc, gx = flat(call.layout), call.empty(call.layout.shape)
        y, gy = call.dense(y, "y", call.layout), call.dense(gy, "gy", call.layout)
        _activation(mode, coef).backward(
            call.handle, desc, y, desc, gy, desc, call.dense(x, "x"), desc, gx
        )
        return gx


def softmax_forward(x: Theirs, axis: int, algorithm: int) -> Theirs:
    """The softmax of `x`, or its logarithm.

    Parameters
    ----------
    axis
        The axis that the sum runs along.
    algorithm
        `CUDNN_SOFTMAX_ACCURATE`; `CUDNN_SOFTMAX_FAST`, which runs as that; or `CUDNN_SOFTMAX_LOG`.
    """
    with Calling("softmax_forward", "x", x) as call:
        function = F.log_softmax if _is_log(algorithm) else F.softmax
        return function(x, axis, out=call.empty(call.layout.shape), handle=call.handle)


def softmax_backward(y: Theirs, gy: Array, axis: int, algorithm: int) -> Theirs:
    """The gradient of `softmax_forward` by its input.

    Parameters
    ----------
    axis, algorithm
        Those of the forward pass.
    """
    with Calling("softmax_backward", "y", y) as call:
        function = F.log_softmax_backward if _is_log(algorithm) else F.softmax_backward
        return function(gy, y, axis, out=call.empty(call.layout.shape), handle=call.handle)


def pooling_forward(
    x: Array, y: Theirs, ksize: Sequence[int], stride: Sequence[int], pad: Sequence[int], mode: int
) -> Theirs:
    """Pool `x` (N, C, spatial) over 2 or 3 axes into `y`, and return `y`.

    Parameters
    ----------
    y
        A C-contiguous array. Its shape says how many windows there are, so the last may reach past the
        padding.
    mode
        A `CUDNN_POOLING_` constant, such as `CUDNN_POOLING_MAX`.
    """
    with Calling("pooling_forward", "x", x) as call:
        x_desc, y_desc = _tensor(call.layout), _tensor(row_major(y, "y"))
        _pooling(ksize, stride, pad, mode).forward(call.handle, x_desc, call.dense(x, "x"), y_desc, y)
        return y


def pooling_backward(
    x: Theirs,
    y: Array,
    gy: Array,
    ksize: Sequence[int],
    stride: Sequence[int],
    pad: Sequence[int],
    mode: int,
) -> Theirs:
    """The gradient of `pooling_forward` by `x`.

    Parameters
    ----------
    ksize, stride, pad, mode
        Those of the forward pass.
    """
    with Calling("pooling_backward", "x", x) as call:
        pooled = Layout.packed(call.layout.dtype, layout_of(y, "y").shape)
        y, gy = call.dense(y, "y", pooled), call.dense(gy, "gy", pooled)
        x_desc, y_desc, gx = _tensor(call.layout), _tensor(pooled), call.empty(call.layout.shape)
        _pooling(ksize, stride, pad, mode).backward(
            call.handle, y_desc, y, y_desc, gy, x_desc, call.dense(x, "x"), x_desc, gx
        )
        return gx


def ctc_loss(
    probs: Theirs, labels: HostArray, label_length: HostArray, input_length: HostArray, algo: int
) -> tuple[Theirs, Theirs]:
    """Each sequence's CTC loss, and the gradient of their sum by the scores before the softmax.

    Parameters
    ----------
    probs
        The probabilities (T, N, symbols). Symbol 0 is the blank.
    labels
        The symbols of one label after another, as ints on the host.
    label_length, input_length
        For each of the N sequences, the symbols in its label and the steps that count.
    algo
        Either `CUDNN_CTC_LOSS_ALGO_` constant. The result is deterministic wherever cuDNN can make it
        so.
    """
    with Calling("ctc_loss", "probs", probs) as call:
        ctc.ALGORITHM.member(algo)
        loss, gradient = F.ctc_loss(
            _logarithm(call.dense(probs, "probs"), handle=call.handle),
            labels,
            input_length,
            label_length,
            reduction="none",
            zero_infinity=True,
            return_grad=True,
            handle=call.handle,
        )
        return call.deliver(loss, loss.shape), call.deliver(gradient, gradient.shape)

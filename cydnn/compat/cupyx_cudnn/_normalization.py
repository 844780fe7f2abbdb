"""Batch normalisation in training and inference, and its gradients."""

from __future__ import annotations

import math
from typing import Generic, overload

from cydnn import functional as F
from cydnn import ops
from cydnn._calls.families.normalization import MODE
from cydnn._calls.generated.types import CUDNN_BATCHNORM_PER_ACTIVATION, CUDNN_TENSOR_NCHW
from cydnn.compat.cupyx_cudnn._arrays import Calling, Theirs, channels_first, layout_of, reshaped
from cydnn.runtime.arguments import as_number, real_type
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Layout
from cydnn.typing import Array


class _Normalizing(Generic[Theirs]):
    """The arrays of one call, as `functional` takes them. `result` is like x, and `out` its view."""

    def __init__(
        self, call: Calling[Theirs], is_for_conv2d: bool, cudnn_mode: int, d_layout: int
    ) -> None:
        if len(call.layout.shape) < (2 if is_for_conv2d else 1):
            raise ArgumentError(f"x of the shape {call.layout.shape} has no axis of channels")
        self.call, self.is_for_conv2d, self.d_layout = call, is_for_conv2d, d_layout
        self.per_activation = MODE.member(cudnn_mode) == CUDNN_BATCHNORM_PER_ACTIVATION
        self.result = call.empty(call.layout.shape)
        self.x, self.out = self.data(call.first, "x"), self.data(self.result, "the result")
        shape = layout_of(self.x, "x").shape
        self.shape = shape[1:] if self.per_activation else shape[1:2]
        self.dtype = real_type(call.layout.dtype)

    def data(self, array: Array, name: str) -> Array:
        """An array like x, in the axes of `functional`."""
        array, shape = self.call.dense(array, name, self.call.layout), self.call.layout.shape
        if self.is_for_conv2d and self.per_activation:  # the parameters lie as one image does
            return array
        if self.is_for_conv2d:
            return channels_first(array, name, self.d_layout)
        return reshaped(array, (math.prod(shape[:-1]), shape[-1]))

    def check(self, array: Array, name: str) -> Layout:
        """The layout of an array of any shape and type that has a value for each statistic."""
        given, count = layout_of(array, name), math.prod(self.shape)
        if given.size != count:
            raise ArgumentError(f"{name} must have {count} elements, and has the shape {given.shape}")
        return given

    def parameter(self, array: Array, name: str) -> Array:
        """Such an array in the shape and the type of the statistics: itself, or a copy."""
        given = self.check(array, name)
        if (given.shape, given.dtype) == (self.shape, self.dtype):
            return array
        converted = ops.copy(array, dtype=self.dtype, format="NCHW", handle=self.call.handle)
        return converted.reshape(self.shape)

    def store(self, computed: Array, array: Array, name: str) -> None:
        """Put statistics into the caller's array, unless they were computed there."""
        if computed is not array:
            values = reshaped(computed, layout_of(array, name).shape)
            ops.copy(values, out=array, handle=self.call.handle)


@overload
def batch_normalization_forward_training(
    x: Theirs,
    gamma: Array,
    beta: Array,
    running_mean: Array,
    running_var: Array,
    mean: None,
    inv_std: None,
    eps: float,
    decay: float,
    is_for_conv2d: bool,
    cudnn_mode: int,
    debug: bool,
    d_layout: int = CUDNN_TENSOR_NCHW,
) -> tuple[Theirs, Theirs, Theirs]: ...
@overload
def batch_normalization_forward_training(
    x: Theirs,
    gamma: Array,
    beta: Array,
    running_mean: Array,
    running_var: Array,
    mean: Array,
    inv_std: Array,
    eps: float,
    decay: float,
    is_for_conv2d: bool,
    cudnn_mode: int,
    debug: bool,
    d_layout: int = CUDNN_TENSOR_NCHW,
) -> Theirs: ...
def batch_normalization_forward_training(
    x: Theirs,
    gamma: Array,
    beta: Array,
    running_mean: Array,
    running_var: Array,
    mean: Array | None,
    inv_std: Array | None,
    eps: float,
    decay: float,
    is_for_conv2d: bool,
    cudnn_mode: int,
    debug: bool,
    d_layout: int = CUDNN_TENSOR_NCHW,
) -> Theirs | tuple[Theirs, ...]:
    """y = gamma * (x - mean) / sqrt(variance + eps) + beta, with the statistics of the batch.

    Parameters
    ----------
    gamma, beta
        The learnt factor and offset, with one element for each statistic, in any shape.
    running_mean, running_var
        Arrays of that size, which are updated in place.
    mean, inv_std
        With None for both, the result is (y, mean, 1 / sqrt(variance + eps)). Given arrays take those
        two, and the result is y alone.
    eps
        A small number that keeps the root away from 0.
    decay
        The share of a running statistic that stays. The rest comes from the batch's mean, or its
        unbiased variance.
    is_for_conv2d
        Whether x is images, whose axes `d_layout` orders. If not, the channels are last.
    cudnn_mode
        `CUDNN_BATCHNORM_PER_ACTIVATION` for statistics of each element of an image, or either spatial
        mode for those of each channel.
    debug
        It has no effect, since no mode can overflow.
    """
    with Calling("batch_normalization_forward_training", "x", x) as call:
        norm = _Normalizing(call, is_for_conv2d, cudnn_mode, d_layout)
        results = _train(norm, gamma, beta, running_mean, running_var, mean, inv_std, eps, decay)
        return results if mean is None else results[0]


def batch_normalization_forward_training_ex(
    x: Theirs,
    gamma: Array,
    beta: Array,
    running_mean: Array,
    running_var: Array,
    mean: Array | None,
    inv_std: Array | None,
    eps: float,
    decay: float,
    is_for_conv2d: bool,
    cudnn_mode: int,
    debug: bool,
    d_layout: int = CUDNN_TENSOR_NCHW,
) -> tuple[None, *tuple[Theirs, ...]]:
    """The results of `batch_normalization_forward_training` for the same arguments, after a None.

    That stands for the reserve space, which the backward pass does not need.

    Parameters
    ----------
    gamma, beta, running_mean, running_var, mean, inv_std, eps, decay, is_for_conv2d, cudnn_mode, debug
        These are as in `batch_normalization_forward_training`.
    """
    with Calling("batch_normalization_forward_training_ex", "x", x) as call:
        norm = _Normalizing(call, is_for_conv2d, cudnn_mode, d_layout)
        return None, *_train(norm, gamma, beta, running_mean, running_var, mean, inv_std, eps, decay)


def _train(
    norm: _Normalizing[Theirs],
    gamma: Array,
    beta: Array,
    running_mean: Array,
    running_var: Array,
    mean: Array | None,
    inv_std: Array | None,
    eps: float,
    decay: float,
) -> tuple[Theirs, ...]:
    if (mean is None) != (inv_std is None):
        raise ArgumentError("mean and inv_std must be both given, or both None")
    if mean is not None and inv_std is not None:  # checked before the running statistics move
        norm.check(mean, "mean")
        norm.check(inv_std, "inv_std")
    means = norm.parameter(running_mean, "running_mean")
    variances = norm.parameter(running_var, "running_var")
    _, batch_mean, batch_inv_std = F.batch_norm(
        norm.x,
        means,
        variances,
        norm.parameter(gamma, "gamma"),
        norm.parameter(beta, "beta"),
        training=True,
        momentum=1 - as_number(decay, "decay"),
        eps=eps,
        per_activation=norm.per_activation,
        return_stats=True,
        out=norm.out,
        handle=norm.call.handle,
    )
    norm.store(means, running_mean, "running_mean")
    norm.store(variances, running_var, "running_var")
    if mean is None or inv_std is None:
        shape = layout_of(gamma, "gamma").shape
        return (
            norm.result,
            norm.call.deliver(batch_mean, shape),
            norm.call.deliver(batch_inv_std, shape),
        )
    norm.store(batch_mean, mean, "mean")
    norm.store(batch_inv_std, inv_std, "inv_std")
    return (norm.result,)


def batch_normalization_forward_inference(
    x: Theirs,
    gamma: Array,
    beta: Array,
    mean: Array,
    var: Array,
    eps: float,
    is_for_conv2d: bool,
    cudnn_mode: int,
    d_layout: int = CUDNN_TENSOR_NCHW,
) -> Theirs:
    """gamma * (x - mean) / sqrt(var + eps) + beta.

    Parameters
    ----------
    mean, var
        The statistics to normalise by, which are usually the running ones from training.
    gamma, beta, eps, is_for_conv2d, cudnn_mode
        These are as in `batch_normalization_forward_training`.
    """
    with Calling("batch_normalization_forward_inference", "x", x) as call:
        norm = _Normalizing(call, is_for_conv2d, cudnn_mode, d_layout)
        F.batch_norm(
            norm.x,
            norm.parameter(mean, "mean"),
            norm.parameter(var, "var"),
            norm.parameter(gamma, "gamma"),
            norm.parameter(beta, "beta"),
            eps=eps,
            per_activation=norm.per_activation,
            out=norm.out,
            handle=call.handle,
        )
        return norm.result


def batch_normalization_backward(
    x: Theirs,
    gamma: Array,
    gy: Array,
    mean: Array,
    inv_std: Array,
    eps: float,
    is_for_conv2d: bool,
    cudnn_mode: int,
    debug: bool,
    d_layout: int = CUDNN_TENSOR_NCHW,
    *,
    reserve_space: None = None,
) -> tuple[Theirs, Theirs, Theirs]:
    """The gradients by `x`, `gamma` and beta, from that of the output, `gy`.

    Parameters
    ----------
    mean, inv_std
        The statistics that the pass in training gave.
    gamma, eps, is_for_conv2d, cudnn_mode, debug
        These are as in `batch_normalization_forward_training`.
    reserve_space
        It is ignored, since the pass in training gives None for it.
    """
    with Calling("batch_normalization_backward", "x", x) as call:
        norm = _Normalizing(call, is_for_conv2d, cudnn_mode, d_layout)
        _, *gradients = F.batch_norm_backward(
            norm.data(gy, "gy"),
            norm.x,
            norm.parameter(gamma, "gamma"),
            norm.parameter(mean, "mean"),
            norm.parameter(inv_std, "inv_std"),
            eps,
            per_activation=norm.per_activation,
            out=norm.out,
            handle=call.handle,
        )
        given = layout_of(gamma, "gamma")
        # As in CuPy, the gradients of a gamma that had to be converted have the type of x.
        dtype = norm.dtype if given.dtype == norm.dtype else call.layout.dtype
        ggamma, gbeta = call.empty(given.shape, dtype), call.empty(given.shape, dtype)
        for computed, array in zip(gradients, (ggamma, gbeta), strict=True):
            norm.store(computed, array, "gamma")
        return norm.result, ggamma, gbeta

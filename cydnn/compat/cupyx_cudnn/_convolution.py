"""Convolution and its two gradients, into arrays that the caller gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from cydnn import functional as F
from cydnn._calls.generated.types import CUDNN_TENSOR_NCHW
from cydnn.compat.cupyx_cudnn._arrays import Calling, channels_first, layout_of, reshaped
from cydnn.compat.cupyx_cudnn._handles import convolution_handle
from cydnn.runtime.arguments import check_choice
from cydnn.typing import Array

TensorCore: TypeAlias = Literal["auto", "always", "never"]


def _settings(
    call: Calling[Array],
    pad: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int] | None,
    groups: int,
    search: bool,
    tensor_core: TensorCore,
) -> dict[str, Any]:
    """The keywords that the three functions of `functional` share."""
    check_choice(tensor_core, "tensor_core", ("auto", "always", "never"))
    return {
        "padding": pad,
        "stride": stride,
        "dilation": 1 if dilation is None else dilation,
        "groups": groups,
        "math_type": "fma" if tensor_core == "never" else "default",
        "handle": convolution_handle(call.handle, bool(search)),
    }


def _bias(call: Calling[Array], b: Array | None) -> Array | None:
    if b is None or len(layout_of(b, "b").shape) == 1:
        return b
    return reshaped(call.dense(b, "b"), (-1,))


def convolution_forward(
    x: Array,
    W: Array,
    b: Array | None,
    y: Array,
    pad: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int] | None,
    groups: int,
    *,
    auto_tune: bool,
    tensor_core: TensorCore,
    d_layout: int = CUDNN_TENSOR_NCHW,
    w_layout: int = CUDNN_TENSOR_NCHW,
) -> None:
    """Write to `y` the cross-correlation of `x` with the filters, plus the bias.

    Parameters
    ----------
    x, y
        The images (N, C, spatial), and the array (N, K, spatial) that receives the result.
    W
        The filters (K, C / groups, window).
    b
        The bias, of K elements, or None.
    """
    with Calling("convolution_forward", "x", x) as call:
        F.conv(
            channels_first(x, "x", d_layout),
            channels_first(W, "W", w_layout),
            _bias(call, b),
            out=channels_first(y, "y", d_layout),
            **_settings(call, pad, stride, dilation, groups, auto_tune, tensor_core),
        )


def convolution_backward_filter(
    x: Array,
    gy: Array,
    gW: Array,
    pad: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int] | None,
    groups: int,
    *,
    deterministic: bool,
    auto_tune: bool,
    tensor_core: TensorCore,
    d_layout: int = CUDNN_TENSOR_NCHW,
    w_layout: int = CUDNN_TENSOR_NCHW,
) -> None:
    """Write the gradient by the filters.

    Parameters
    ----------
    gW
        The array (K, C / groups, window) that receives it.
    """
    with Calling("convolution_backward_filter", "x", x) as call:
        out, search = channels_first(gW, "gW", w_layout), auto_tune and not deterministic
        F.conv_backward_weight(
            channels_first(gy, "gy", d_layout),
            channels_first(x, "x", d_layout),
            layout_of(out, "gW").shape,
            deterministic=deterministic,
            out=out,
            **_settings(call, pad, stride, dilation, groups, search, tensor_core),
        )


def convolution_backward_data(
    W: Array,
    x: Array,
    b: Array | None,
    y: Array,
    pad: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int] | None,
    groups: int,
    *,
    deterministic: bool,
    auto_tune: bool,
    tensor_core: TensorCore,
    d_layout: int = CUDNN_TENSOR_NCHW,
    w_layout: int = CUDNN_TENSOR_NCHW,
) -> None:
    """Write to `y` the transposed convolution of `x` with the filters, plus the bias.

    Where `x` is the gradient of a convolution's output, that is the gradient of its input.

    Parameters
    ----------
    W
        The filters (K, C / groups, window).
    x, y
        The images (N, K, spatial), and the array (N, C, spatial) that receives the result.
    b
        The bias, of C elements, or None.
    """
    with Calling("convolution_backward_data", "x", x) as call:
        out, search = channels_first(y, "y", d_layout), auto_tune and not deterministic
        F.conv_transpose(
            channels_first(x, "x", d_layout),
            channels_first(W, "W", w_layout),
            _bias(call, b),
            output_size=layout_of(out, "y").shape,
            deterministic=deterministic,
            out=out,
            **_settings(call, pad, stride, dilation, groups, search, tensor_core),
        )

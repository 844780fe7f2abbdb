"""Convolution and its transpose on tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as nn

from cydnn._calls.generated.types import cudnnMathType_t
from cydnn._calls.keys import ByValue
from cydnn._calls.options import MATH_TYPE
from cydnn.functional._internal import Pass, convolution_pass
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Ints, Layout
from cydnn.torch._operators import (
    Differentiable,
    Gradients,
    Operator,
    autocast_type,
    cast,
    check_tensors,
    is_transformed,
    needs_gradient,
    refuse_gradient,
    whole_numbers,
)
from cydnn.torch._running import BEST, TORCH, Kernel, allows_tf32
from cydnn.typing import IntsLike, MathType

Padding = IntsLike | Sequence[IntsLike] | str
_ACTIVATIONS = "relu", "relu6", "elu", "sigmoid", "tanh", "silu"
_MAX_SETTINGS = 1024


class Settings(NamedTuple):
    """The first six are in the order of `torch.convolution`, and the last three are ways."""

    stride: Ints
    padding: Ints
    dilation: Ints
    transposed: bool
    output_padding: Ints
    groups: int
    channels_last: bool  # of the results, which thus do not depend on what a compiler does to inputs
    math_type: str = "default"
    activation: str = ""
    forward: str = BEST
    backward_input: str = BEST
    backward_weight: str = BEST


def _each_axis(value: Any, name: str, ndim: int, least: int) -> Ints:
    values = whole_numbers(value, name)
    if len(values) not in (1, ndim) or min(values) < least:
        raise ArgumentError(f"{name} must be 1 or {ndim} ints of at least {least}, not {values}")
    return values * ndim if len(values) == 1 else values


def _ends(padding: Padding, window: Ints, stride: Ints, dilation: Ints) -> list[Ints]:
    """The zeros before and after each axis."""
    if isinstance(padding, str):
        if padding not in ("valid", "same") or (padding == "same" and max(stride) > 1):
            raise ArgumentError(
                f"padding must be numbers, 'valid', or with a stride of 1 'same', not {padding!r:.80}"
            )
        reach = [step * (size - 1) for step, size in zip(dilation, window, strict=True)]
        return [(n // 2, n - n // 2) if padding == "same" else (0, 0) for n in reach]
    entries = padding if isinstance(padding, (tuple, list)) else [padding]
    if len(entries) not in (1, len(window)):
        raise ArgumentError(f"padding needs an int or a pair for each of {len(window)} axes")
    ends = [_each_axis(entry, "each axis's padding", 2, 0) for entry in entries]
    return ends * len(window) if len(ends) == 1 else ends


def settings_of(
    weight: Sequence[int],
    channels_last: bool,
    stride: IntsLike,
    padding: Padding,
    dilation: IntsLike,
    groups: int,
    output_padding: IntsLike | None = None,
    math_type: MathType | cudnnMathType_t = "default",
) -> tuple[Settings, Ints]:
    """Those of a convolution, or with `output_padding` of its transpose, and their border.

    The border is the padding that only one end has, in the form that `torch.nn.functional.pad` takes.
    """
    ndim = len(weight) - 2
    stride, dilation = _each_axis(stride, "stride", ndim, 1), _each_axis(dilation, "dilation", ndim, 1)
    ends = _ends(padding, whole_numbers(tuple(weight[2:]), "the window"), stride, dilation)
    border = tuple([end - min(pair) for pair in ends[::-1] for end in pair])
    extra = _each_axis(0 if output_padding is None else output_padding, "output_padding", ndim, 0)
    if any([more >= step for more, step in zip(extra, stride, strict=True)]):
        raise ArgumentError(f"output_padding {extra} must be below the stride {stride}")
    settings = Settings(
        stride,
        tuple([min(pair) for pair in ends]),
        dilation,
        output_padding is not None,
        extra,
        _each_axis(groups, "groups", 1, 1)[0],
        channels_last,
        math_type if isinstance(math_type, str) else MATH_TYPE.word(math_type),
    )
    return settings, border if any(border) else ()


_known_settings = ByValue(settings_of, _MAX_SETTINGS)


def _settings_for(function: str, x: Tensor, w: Tensor, *given: object) -> tuple[Settings, Ints]:
    rank = w.dim()
    if not 3 <= rank <= 5 or x.dim() not in (rank, rank - 1):
        raise ArgumentError(
            f"{function}: the weight must have 1 to 3 spatial axes, and the input as many, not the "
            f"shapes {tuple(w.shape)} and {tuple(x.shape)}"
        )
    channels_last = bool(0 < x.stride(1 - rank) < x.stride(2 - rank) or 0 < w.stride(1) < w.stride(2))
    find: Any = settings_of if torch.compiler.is_compiling() else _known_settings
    found: tuple[Settings, Ints] = find(tuple(w.shape), channels_last, *given)
    return found


def _output_shape(x: Sequence[int], w: Sequence[int], s: Settings) -> Ints:
    sizes = []
    for axis, size in enumerate(x[2:]):
        beyond = s.dilation[axis] * (w[axis + 2] - 1) - 2 * s.padding[axis]
        if s.transposed:
            sizes.append((size - 1) * s.stride[axis] + beyond + 1 + s.output_padding[axis])
        else:
            sizes.append((size - beyond - 1) // s.stride[axis] + 1)
    return x[0], w[1] * s.groups if s.transposed else w[0], *sizes


def _pass(direction: str, x: Layout, w: Ints, s: Settings, math_type: str, *epilogue: Any) -> Pass:
    settings = s.stride, s.padding, s.dilation, s.groups, math_type
    return convolution_pass(direction, x, w, "NHWC" if s.channels_last else "NCHW", settings, *epilogue)


def _convolving(
    x: Layout, w: Layout, b: Layout | None, z: Layout | None, s: Settings, math: str
) -> Pass:
    return _pass("forward", x, w.shape, s, math, b is not None, z is not None, s.activation or None)


def _spreading(w: Layout, dy: Layout, shape: Ints, s: Settings, math: str) -> Pass:
    return _pass("backward_data", dy._replace(shape=tuple(shape)), w.shape, s, math)


def _correlating(x: Layout, dy: Layout, shape: Ints, s: Settings, math: str) -> Pass:
    return _pass("backward_filter", x, tuple(shape), s, math)


# The transpose exchanges the first two, and the inputs of the third.
_convolve = Kernel("conv", "input weight bias residual", _convolving)
_spread = Kernel("conv_transpose", "weight input", _spreading)
_correlate = Kernel("conv_backward_weight", "input grad_output", _correlating)


def _math_type(x: Tensor, s: Settings) -> str:
    """PyTorch's switch counts when the kernel runs, as it does for PyTorch's own."""
    if x.dtype is torch.float32 and s.math_type == "default" and not allows_tf32():
        return "fma"
    return s.math_type


def _empty(like: Tensor, shape: Sequence[int], s: Settings) -> Tensor:
    axes = range(len(shape))
    order = (0, *axes[2:], 1) if s.channels_last else tuple(axes)
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def _by_torch(x: Tensor, w: Tensor, b: Tensor | None, s: Settings) -> Tensor:
    return torch.convolution(x, w, b, *s[:6])


def _forward(x: Tensor, w: Tensor, b: Tensor | None, s: Settings) -> list[Tensor]:
    if s.forward == TORCH:
        y = _by_torch(x, w, b, s)
        is_dense = y.movedim(1, -1).is_contiguous() if s.channels_last else y.is_contiguous()
        return [y if is_dense else _empty(y, y.shape, s).copy_(y)]
    if not s.transposed:
        return _convolve((x, w, b, None), s.forward, s, _math_type(x, s))
    shape = _output_shape(x.shape, w.shape, s)
    if b is not None and (b.shape, b.dtype) != (shape[1:2], x.dtype):
        raise ArgumentError(
            f"conv_transpose: bias must be {x.dtype} {shape[1:2]}, not {b.dtype} {tuple(b.shape)}"
        )
    results = _spread((w, x), s.forward, shape, s, _math_type(x, s))
    if b is not None:
        results[0].add_(b.view(-1, *[1] * len(s.stride)))
    return results


def _fused(x: Tensor, w: Tensor, b: Tensor | None, z: Tensor | None, s: Settings) -> list[Tensor]:
    bias = w.new_zeros(w.shape[0]) if b is None else b
    return _convolve((x, w, bias, z), s.forward, s, _math_type(x, s))


def _backward_input(dy: Tensor, x: Tensor, w: Tensor, s: Settings) -> list[Tensor]:
    if s.transposed:
        return _convolve((dy, w, None, None), s.backward_input, s, _math_type(x, s))
    return _spread((w, dy), s.backward_input, x.shape, s, _math_type(x, s))


def _backward_weight(dy: Tensor, x: Tensor, w: Tensor, s: Settings) -> list[Tensor]:
    return _correlate(
        (dy, x) if s.transposed else (x, dy), s.backward_weight, w.shape, s, _math_type(x, s)
    )


def _fake_forward(x: Tensor, w: Tensor, *others: Any) -> list[Tensor]:
    return [_empty(x, _output_shape(x.shape, w.shape, others[-1]), others[-1])]


_INPUTS, _SAVED = (
    "Tensor input, Tensor weight, Tensor? bias",
    "Tensor grad, Tensor input, Tensor weight",
)
_FUSED = Operator("fused_conv", f"{_INPUTS}, Tensor? residual", Settings, _fused, _fake_forward)
torch.library.register_autograd(_FUSED.op.name(), refuse_gradient)
_INPUT = Operator(
    "conv_backward_input",
    _SAVED,
    Settings,
    _backward_input,
    lambda dy, x, w, s: [_empty(x, x.shape, s)],
)
_WEIGHT = Operator(
    "conv_backward_weight",
    _SAVED,
    Settings,
    _backward_weight,
    lambda dy, x, w, s: [_empty(w, w.shape, s)],
)


def _gradients(dy: Tensor, saved: Sequence[Tensor], s: Settings, needs: Sequence[bool]) -> Gradients:
    x, w, _ = saved
    dx = dw = db = None
    theirs = [needs[0] and s.backward_input == TORCH, needs[1] and s.backward_weight == TORCH, False]
    if theirs[0] or theirs[1]:
        dx, dw, _ = torch.ops.aten.convolution_backward.default(dy, x, w, None, *s[:6], theirs)
    if needs[0] and not theirs[0]:
        (dx,) = _INPUT.results((dy, x, w), s)
    if needs[1] and not theirs[1]:
        (dw,) = _WEIGHT.results((dy, x, w), s)
    if needs[2]:
        db = dy.sum((0, *range(2, dy.dim())))
    return dx if needs[0] else None, dw if needs[1] else None, db


CONVOLUTION = Differentiable(
    Operator("conv", _INPUTS, Settings, _forward, _fake_forward), _gradients, _by_torch
)


def convolve(tensors: Sequence[Any], settings: Settings, border: Ints) -> Tensor:
    """Of an input, which may lack its batch, a weight and a bias."""
    x, w, b = tensors
    if x.dim() < w.dim():
        return convolve((x.unsqueeze(0), w, b), settings, border).squeeze(0)
    if not border:
        return CONVOLUTION(tensors, settings)
    if settings.transposed:
        return nn.pad(CONVOLUTION(tensors, settings), [-count for count in border])
    return CONVOLUTION((nn.pad(x, border), w, b), settings)


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntsLike = 1,
    padding: Padding = 0,
    dilation: IntsLike = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    math_type: MathType | cudnnMathType_t = "default",
) -> Tensor:
    """activation(input * weight + bias + residual), over 1 to 3 spatial axes.

    Parameters
    ----------
    input
        (N, C, spatial), which may lack N. The result is channels last if it or the weight is.
    weight
        (K, C / groups, window).
    bias
        (K,).
    stride, dilation
        An int, or one for each axis.
    padding
        The same, with a pair (before, after) where the ends differ; or "valid" or "same".
    groups
        The number of separate convolutions that share out the channels.
    activation
        "relu", "relu6", "elu", "sigmoid", "tanh" or "silu".
    residual
        Of the result's shape. It and the activation are fused if no gradient is needed.
    math_type
        "fma" forbids TF32, which by default follows PyTorch's switch for convolutions.
    """
    tensors = input, weight, bias, residual
    check_tensors("conv", "input weight bias residual", tensors, 2)
    settings, border = _settings_for(
        "conv", input, weight, stride, padding, dilation, groups, None, math_type
    )
    x, w, b, z = tensors = cast(tensors, autocast_type(input))  # type: ignore[assignment]
    if activation is None and z is None:
        return convolve((x, w, b), settings, border)
    if activation is not None and activation not in _ACTIVATIONS:
        raise ArgumentError(
            f"conv: activation must be one of {', '.join(_ACTIVATIONS)}, not {activation!r:.80}"
        )
    is_usual = x.dim() == w.dim() and x.numel() > 0 and not border
    if is_usual and not needs_gradient(tensors) and not is_transformed():
        return _FUSED.results(tensors, Settings(*settings[:8], activation or ""))[0]
    y = convolve((x, w, b), settings, border)
    if z is not None:
        if (z.shape, z.dtype) != (y.shape, y.dtype):
            raise ArgumentError(
                f"conv: residual must be {y.dtype} {tuple(y.shape)}, not {z.dtype} {tuple(z.shape)}"
            )
        y = y + z
    return y if activation is None else getattr(nn, activation)(y)


def conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntsLike = 1,
    padding: Padding = 0,
    output_padding: IntsLike = 0,
    groups: int = 1,
    dilation: IntsLike = 1,
    *,
    output_size: IntsLike | None = None,
    math_type: MathType | cudnnMathType_t = "default",
) -> Tensor:
    """The transposed convolution over 1 to 3 spatial axes.

    Parameters
    ----------
    input, bias, stride, padding, groups, dilation, math_type
        As for `conv`.
    weight
        (C, K / groups, window).
    output_padding
        What each axis of the result gains at its end, which is less than the stride.
    output_size
        The result's spatial sizes, in place of `output_padding`.
    """
    tensors = input, weight, bias
    check_tensors("conv_transpose", "input weight bias", tensors, 2)
    given = stride, padding, dilation, groups
    settings, border = _settings_for("conv_transpose", input, weight, *given, output_padding, math_type)
    if output_size is not None:
        if any(settings.output_padding):
            raise ArgumentError("conv_transpose: give output_size or output_padding, not both")
        extra = _padding_to(output_size, input, weight, settings, border)
        settings, border = _settings_for("conv_transpose", input, weight, *given, extra, math_type)
    return convolve(cast(tensors, autocast_type(input)), settings, border)


def _padding_to(size: IntsLike, x: Tensor, w: Tensor, s: Settings, border: Ints) -> Ints:
    """The `output_padding` that gives a transposed convolution this size."""
    ndim = w.dim() - 2
    sizes = _each_axis(whole_numbers(size, "output_size")[-ndim:], "output_size", ndim, 1)
    least = list(_output_shape((1, 1, *x.shape[-ndim:]), w.shape, s)[2:])
    for at, count in enumerate(border):
        least[-1 - at // 2] -= count
    extra = tuple([wanted - low for wanted, low in zip(sizes, least, strict=True)])
    if not all([0 <= more < step for more, step in zip(extra, s.stride, strict=True)]):
        raise ArgumentError(
            f"conv_transpose: output_size must be at least {tuple(least)}, and less than a stride "
            f"more, not {sizes}"
        )
    return extra

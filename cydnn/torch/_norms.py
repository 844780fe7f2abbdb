"""Layer and RMS norm on tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cydnn.functional._internal import Pass, norm_pass
from cydnn.runtime.errors import ArgumentTypeError
from cydnn.runtime.layouts import Ints, Layout
from cydnn.torch._operators import (
    Differentiable,
    Gradients,
    Operator,
    autocast_type,
    cast,
    check_tensors,
    whole_numbers,
)
from cydnn.torch._running import BEST, TORCH, Kernel
from cydnn.typing import IntsLike

# Whether autocast runs a norm in float32, on a GPU or not. That differs between PyTorch's versions.
_IS_WIDENED = {
    (norm, is_cuda): torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{norm}_norm", key)
    for norm in ("layer", "rms")
    for is_cuda, key in ((True, "AutocastCUDA"), (False, "AutocastCPU"))
}


class Settings(NamedTuple):
    """The last two are ways. PyTorch keeps an RMS norm's statistics to itself, so it runs neither."""

    norm: str
    shape: Ints
    eps: float | None
    forward: str = BEST
    backward: str = BEST


def settings_of(norm: str, shape: IntsLike, eps: float | None) -> Settings:
    if not isinstance(eps, (int, float)) and (eps is not None or norm != "rms"):
        raise ArgumentTypeError(f"{norm}_norm: eps must be a number, not {eps!r:.80}")
    return Settings(norm, whole_numbers(shape, "normalized_shape"), None if eps is None else float(eps))


def autocast_type_of(norm: str, x: Tensor) -> torch.dtype | None:
    return torch.float32 if _IS_WIDENED[norm, x.is_cuda] and autocast_type(x) is not None else None


def _normalizing(x: Layout, w: Layout | None, b: Layout | None, s: Settings) -> Pass:
    return norm_pass(s.norm, "forward", x, [each for each in (w, b) if each], s.shape, s.eps)


def _differentiating(dy: Layout, x: Layout, w: Layout | None, *others: Any) -> Pass:
    s = others[-1]
    return norm_pass(s.norm, "backward", x, [w] if w else [], s.shape, s.eps)


# Like the functions of `functional`, they take only ways that give the same bits on every run.
_normalize = {
    norm: Kernel(f"{norm}_norm", "input weight bias", _normalizing, deterministic=True)
    for norm in ("layer", "rms")
}
_differentiate = Kernel(
    "a norm's backward", "grad_output input weight mean invstd", _differentiating, deterministic=True
)


def _statistics_type(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _forward(x: Tensor, w: Tensor | None, b: Tensor | None, s: Settings) -> list[Tensor]:
    """The output, the mean unless it is an RMS norm, and the inverse deviation."""
    if s.forward != TORCH:
        return _normalize[s.norm]((x, w, b), s.forward, s)
    y, *statistics = torch.native_layer_norm(x, s.shape, w, b, s.eps)
    return [y, *cast(statistics, _statistics_type(x))]


def _fake_forward(x: Tensor, w: Tensor | None, b: Tensor | None, s: Settings) -> list[Tensor]:
    shape = *x.shape[: -len(s.shape)], *[1] * len(s.shape)
    count = 1 if s.norm == "rms" else 2
    return [
        x.new_empty(x.shape),
        *[x.new_empty(shape, dtype=_statistics_type(x)) for _ in range(count)],
    ]


def _backward(
    dy: Tensor, x: Tensor, w: Tensor | None, mean: Tensor | None, invstd: Tensor, s: Settings
) -> list[Tensor]:
    return _differentiate((dy, x, w, mean, invstd), s.backward, s)


def _fake_backward(dy: Tensor, x: Tensor, w: Tensor | None, *others: Any) -> list[Tensor]:
    parameters = [] if w is None else [w] if others[-1].norm == "rms" else [w, w]
    return [each.new_empty(each.shape) for each in (x, *parameters)]


_SAVED = "Tensor grad, Tensor input, Tensor? weight, Tensor? mean, Tensor invstd"
_BACKWARD = Operator("norm_backward", _SAVED, Settings, _backward, _fake_backward)


def _gradients(dy: Tensor, saved: Sequence[Any], s: Settings, needs: Sequence[bool]) -> Gradients:
    x, w, b, *statistics = saved
    if s.backward == TORCH:
        if x.is_cpu:  # where PyTorch wants them in the parameters' type
            statistics = list(cast(statistics, (x if w is None else w).dtype))
        backward = torch.ops.aten.native_layer_norm_backward.default
        found = backward(dy, x, s.shape, *statistics, w, b, needs)
    else:
        mean = None if s.norm == "rms" else statistics[0]
        found = _BACKWARD.results((dy, x, w, mean, statistics[-1]), s)
    return [found[at] if need else None for at, need in enumerate(needs)]


def _by_torch(x: Tensor, w: Tensor | None, b: Tensor | None, s: Settings) -> Tensor:
    """In one type, since only some of PyTorch's kernels take wider parameters."""
    wide, w, b = cast((x, w, b), _statistics_type(x))
    if s.norm == "rms":
        return torch.rms_norm(wide, s.shape, w, s.eps).to(x.dtype)
    return torch.layer_norm(wide, s.shape, w, b, s.eps).to(x.dtype)


_INPUTS = "Tensor input, Tensor? weight, Tensor? bias"
NORM = Differentiable(
    Operator("norm", _INPUTS, Settings, _forward, _fake_forward), _gradients, _by_torch
)


def normalize(tensors: Sequence[Any], settings: Settings) -> Tensor:
    x, w, b = tensors
    if w is None and b is not None:  # a bias's gradient comes only with a weight's
        tensors = x, torch.ones_like(b), b
    return NORM(tensors, settings)


def layer_norm(
    input: Tensor,
    normalized_shape: IntsLike,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """weight * (input - mean) / sqrt(variance + eps) + bias, by the statistics of the last axes.

    Parameters
    ----------
    input
        The tensor to normalise. The result is row-major.
    normalized_shape
        The sizes of its last axes, which the statistics cover.
    weight, bias
        Of that shape, in the input's type, or for a half type both in float32.
    eps
        What is added to the variance, which is the biased one.
    """
    tensors = input, weight, bias
    check_tensors("layer_norm", "input weight bias", tensors, 1)
    settings = settings_of("layer", normalized_shape, eps)
    return normalize(cast(tensors, autocast_type_of("layer", input)), settings)


def rms_norm(
    input: Tensor, normalized_shape: IntsLike, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """weight * input / sqrt(mean(input^2) + eps), by the mean over the last axes.

    Parameters
    ----------
    input, normalized_shape, weight
        As for `layer_norm`.
    eps
        By default the machine epsilon of float32, or for such an input, of float64.
    """
    tensors = input, weight, None
    check_tensors("rms_norm", "input weight", tensors, 1)
    settings = settings_of("rms", normalized_shape, eps)
    return normalize(cast(tensors, autocast_type_of("rms", input)), settings)

"""Scaled dot-product attention on tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from cydnn._calls.failures import not_supported
from cydnn.functional._internal import Pass, attention_pass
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
)
from cydnn.torch._running import BEST, Kernel
from cydnn.tuning.attention.staging import by_token

_NAME = "scaled_dot_product_attention"
_LARGEST_HEAD = 256  # of cuDNN's fused kernels


class Settings(NamedTuple):
    dropout: float
    causal: bool
    scale: float | None
    by_token: bool  # whether results have each token's heads side by side
    keeps_statistics: bool
    mask_gradient: bool


def _result(like: Layout, shape: Ints, s: Settings) -> Layout:
    return by_token(like.dtype, shape) if s.by_token else Layout.packed(like.dtype, shape)


def _attending(q: Layout, k: Layout, v: Layout, mask: Layout | None, seed: object, s: Settings) -> Pass:
    layouts = {"q": q, "k": k, "v": v, "o": _result(q, (*q.shape[:3], v.shape[3]), s)}
    if mask is not None:
        layouts["bias"] = mask
    return attention_pass(layouts, s[:3], statistics=s.keeps_statistics)


def _differentiating(*given: Any) -> Pass:
    q, k, v, o, do, _, mask, _, s = given
    layouts = {"q": q, "k": k, "v": v, "o": o, "do": do}
    layouts |= {f"d{name}": _result(q, layouts[name].shape, s) for name in "qkv"}
    if mask is not None:
        layouts["bias"] = mask
    if s.mask_gradient:
        layouts["dbias"] = Layout.packed(mask.dtype, mask.shape)
    return attention_pass(layouts, s[:3], direction="backward", bias_gradient=s.mask_gradient)


_attend = Kernel(_NAME, "query key value attn_mask seed", _attending)
_differentiate = Kernel(
    f"{_NAME}_backward",
    "query key value output grad_output statistics attn_mask seed",
    _differentiating,
)


def _empty(like: Tensor, shape: Sequence[int], s: Settings) -> Tensor:
    order = (0, 2, 1, 3) if s.by_token else (0, 1, 2, 3)
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> list[Tensor]:
    s = others[-1]
    results = [_empty(q, (*q.shape[:3], v.shape[3]), s)]
    if s.keeps_statistics:
        results.append(q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32)))
    return results


def _fake_backward(*given: Any) -> list[Tensor]:
    *_, mask, _, s = given
    results = [_empty(each, each.shape, s) for each in given[:3]]
    return [*results, mask.new_empty(mask.shape)] if s.mask_gradient else results


_INPUTS, _EXTRAS = "Tensor query, Tensor key, Tensor value", "Tensor? mask, Tensor? seed"
_FORWARD = Operator(
    "attention",
    f"{_INPUTS}, {_EXTRAS}",
    Settings,
    lambda *given: _attend(given[:-1], BEST, given[-1]),
    _fake_forward,
)
_BACKWARD = Operator(
    "attention_backward",
    f"{_INPUTS}, Tensor output, Tensor grad, Tensor statistics, {_EXTRAS}",
    Settings,
    lambda *given: _differentiate(given[:-1], BEST, given[-1]),
    _fake_backward,
)


def _gradients(do: Tensor, saved: Sequence[Any], s: Settings, needs: Sequence[bool]) -> Gradients:
    if not s.keeps_statistics or (needs[3] and not s.mask_gradient):
        refuse_gradient()
    q, k, v, mask, seed, o, statistics = saved
    found = _BACKWARD.results((q, k, v, o, do, statistics, mask, seed), s)
    return [found[at] if need else None for at, need in enumerate(needs)]


def _by_any_back_end(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, s: Settings) -> Tensor:
    """PyTorch's function. Not every version takes grouped queries, or a mask with `is_causal`."""
    if k.shape[1] != q.shape[1]:
        k, v = [each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v)]
    if s.causal and mask is not None:
        seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
        mask = mask & seen if mask.dtype == torch.bool else torch.where(seen, mask, -torch.inf)
    causal = s.causal and mask is None
    return nn.scaled_dot_product_attention(q, k, v, mask, s.dropout, causal, scale=s.scale)


def _by_torch(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seed: Tensor | None, s: Settings
) -> Tensor:
    if seed is not None:
        raise not_supported(
            f"{_NAME}: with dropout there is no second derivative or batched gradient, since PyTorch "
            f"cannot draw the same mask; use torch.nn.functional's"
        )
    with sdpa_kernel(SDPBackend.MATH):  # the others have no second derivative
        return _by_any_back_end(q, k, v, mask, s)


_ATTENTION = Differentiable(_FORWARD, _gradients, _by_torch, first_saved=0)


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() >= rank else tensor[(None,) * (rank - tensor.dim())]


def _of_rank_4(tensors: Sequence[Any], grouped: bool) -> tuple[Sequence[Any], Sequence[int]]:
    """q, k, v and the mask with one axis for the batch; and the output's leading axes."""
    q, k, v, mask = tensors
    rank = max(q.dim(), k.dim(), v.dim())
    if min(q.dim(), k.dim(), v.dim()) < 2 or (mask is not None and mask.dim() > rank):
        raise ArgumentError(
            f"{_NAME}: query, key and value must be (..., length, size), and attn_mask must have no "
            f"more axes than they"
        )
    q, k, v = [_with_rank(each, 4) for each in (q, k, v)]
    try:
        *batch, key_heads = torch.broadcast_shapes((*q.shape[:-3], 1), k.shape[:-2], v.shape[:-2])
        heads = q.shape[-3] if grouped else torch.broadcast_shapes(q.shape[-3:-2], (key_heads,))[0]
    except RuntimeError:
        raise ArgumentError(
            f"{_NAME}: the leading axes of {[tuple(each.shape) for each in tensors[:3]]} do not "
            f"broadcast; for fewer heads of keys than of queries, pass enable_gqa=True"
        ) from None
    pairs = (q, heads), (k, key_heads), (v, key_heads)
    q, k, v = [each.expand(*batch, count, -1, -1).flatten(0, -4) for each, count in pairs]
    if mask is not None:
        mask = _with_rank(mask, len(batch) + 3)
        if any([size != 1 for size in mask.shape[:-3]]):
            mask = mask.expand(*batch, -1, -1, -1)
        mask = mask.flatten(0, -4)
    return (q, k, v, mask), (*batch, heads)[len(batch) + 3 - rank :]


def _is_fused(q: Tensor, v: Tensor) -> bool:
    """Whether cuDNN has a kernel. Without one, PyTorch's is far faster than ours."""
    is_half = q.dtype in (torch.float16, torch.bfloat16)
    return is_half and bool(q.shape[3] <= _LARGEST_HEAD and v.shape[3] <= _LARGEST_HEAD)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(scale query keyᵀ + attn_mask) value. Changing lengths share compiled plans.

    Parameters
    ----------
    query, key, value
        (..., L, E), (..., S, E) and (..., S, V), with any strides.
    attn_mask
        Numbers to add, or booleans that are true where a query may see a key.
    dropout_p
        The share of the weights to drop. The seed comes from PyTorch's generator.
    is_causal
        Whether query i sees only the keys up to i.
    scale
        By default 1 / sqrt(E).
    enable_gqa
        Whether the heads, the third axis from the end, may be fewer for keys and values.
    """
    given = query, key, value, attn_mask
    check_tensors(_NAME, "query key value attn_mask", given, 3)
    if not 0 <= dropout_p <= 1:
        raise ArgumentError(f"{_NAME}: dropout_p must be from 0 to 1, not {dropout_p}")
    tensors, leading = cast(given, autocast_type(query)), None
    is_usual = query.dim() == 4 and query.shape[:-2] == key.shape[:-2] == value.shape[:-2]
    if not is_usual or (attn_mask is not None and attn_mask.dim() != 4):
        tensors, leading = _of_rank_4(tensors, enable_gqa)
    q, k, v, mask = tensors
    settings = Settings(
        float(dropout_p),
        bool(is_causal),
        None if scale is None else float(scale),
        bool(q.stride(1) < q.stride(2)),
        needs_gradient(tensors),
        needs_gradient((mask,)),
    )
    is_trivial = dropout_p == 1 or q.numel() == 0 or v.numel() == 0
    if is_trivial or (q.is_cuda and not _is_fused(q, v)) or (dropout_p and is_transformed()):
        output = _by_any_back_end(q, k, v, mask, settings)
    else:
        seed = torch.randint(1 << 62, (1,), device=q.device) if dropout_p else None
        output = _ATTENTION((q, k, v, mask, seed), settings)
    if leading is None or len(leading) == 2:
        return output
    return output.reshape(*leading, *output.shape[2:])

"""Layers that are formulas: layer normalisation, the LSTM cell, and binarisation."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING, Any, Unpack, overload

from cydnn._kernels.arrays import calling, check_kind, check_shape, like, target, target_like
from cydnn._kernels.copying import writing
from cydnn._kernels.formula import Formula, follows_first
from cydnn._kernels.parts import Part
from cydnn._kernels.symbols import REAL, count, wide
from cydnn._kernels.trace import as_axes
from cydnn.ops._activations import sigmoid
from cydnn.ops._elementwise import abs, rsqrt, tanh, where
from cydnn.ops._reductions import sum
from cydnn.runtime.arguments import check_numbers
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Ints
from cydnn.typing import Array, IntsLike, Options, Out

if TYPE_CHECKING:
    from cydnn._kernels.symbols import Symbol
    from cydnn.descriptors.handle import Handle
    from cydnn.runtime.arrays import DeviceArray


def _mean(x: Symbol) -> Symbol:
    return sum(x) * (1 / count())


def _statistics(x: Symbol, eps: Symbol) -> tuple[Symbol, Symbol]:
    mean = _mean(x)
    return mean, rsqrt(_mean((x - mean) ** 2) + eps)


@follows_first
def _layer_norm(x: Symbol, weight: Symbol | None, bias: Symbol | None, eps: Symbol) -> Symbol:
    mean, inverse = _statistics(x, eps)
    y = (x - mean) * inverse
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


@follows_first
def _layer_norm_backward(
    x: Symbol, dy: Symbol, weight: Symbol | None, eps: Symbol
) -> tuple[Symbol, ...]:
    mean, inverse = _statistics(x, eps)
    g, centred = dy if weight is None else dy * weight, x - mean
    dx = (g - _mean(g) - centred * (_mean(g * centred) * inverse * inverse)) * inverse
    return dx, wide(mean), wide(inverse)


@Formula
def _affine_backward(x: Symbol, dy: Symbol, mean: Symbol, inverse: Symbol) -> tuple[Symbol, Symbol]:
    return sum(dy * (x - mean) * inverse), sum(dy)


def _placed(name: str, parameter: Part | None, shape: Ints, axes: Ints) -> Part | None:
    """A weight or bias, with its axes where they are in x."""
    if parameter is None:
        return None
    check_shape(name, parameter, tuple(shape[axis] for axis in axes))
    return parameter[tuple(slice(None) if axis in axes else None for axis in range(len(shape)))]


def layer_norm(
    input: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: IntsLike | None = -1,
    eps: float = 1e-5,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """(x - mean) / sqrt(variance + eps) * weight + bias, by the statistics over one axis or several.

    Parameters
    ----------
    weight, bias
        Arrays with the sizes of the axes in `axis`, in x's order. Either may be left out.
    axis
        The axis or axes that the mean and the biased variance cover. None stands for all.
    eps
        A small number that keeps the root away from 0.
    """
    with calling("layer_norm", handle, input=input, weight_=weight, bias_=bias) as (handle, x, w, b):
        check_numbers(0, eps=eps)
        check_kind("input", x, REAL)
        axes = as_axes(axis, x.shape)
        affine = _placed("weight", w, x.shape, axes), _placed("bias", b, x.shape, axes)
        to = None if out is None else target(handle, out, None, x.shape)
        return _layer_norm(x, *affine, eps, axis=axes, out=to, handle=handle)


def layer_norm_backward(
    grad_output: Array,
    input: Array,
    weight: Array | None = None,
    *,
    axis: IntsLike | None = -1,
    eps: float = 1e-5,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray | None, DeviceArray | None]:
    """The gradients of `layer_norm` by its input, weight and bias. With no weight, two are None.

    Parameters
    ----------
    input, weight, axis, eps
        These are as in the forward pass.
    """
    arrays = {"input": input, "grad_output": grad_output, "weight_": weight}
    with calling("layer_norm_backward", handle, **arrays) as (handle, x, dy, w):
        check_numbers(0, eps=eps)
        check_kind("input", x, REAL)
        check_shape("grad_output", dy, x.shape)
        axes = as_axes(axis, x.shape)
        operands = x, dy, _placed("weight", w, x.shape, axes), eps
        options: dict[str, Any] = {"axis": axes, "keepdims": True, "handle": handle}
        to = target_like(handle, out, x)
        if w is None:
            _layer_norm_backward(*operands, out=(to, None, None), **options)
            return to.array, None, None
        with writing(handle, to, to.dtype, to.format, x, dy) as dx:
            _, mean, inverse = _layer_norm_backward(*operands, out=(dx, None, None), **options)
            others = tuple(axis for axis in range(len(x.shape)) if axis not in axes)
            sums = _affine_backward(x, dy, mean, inverse, axis=others, dtype=w.dtype, handle=handle)
        return to.array, sums[0], sums[1]


def _gates(i: Symbol, f: Symbol, g: Symbol, o: Symbol, cx: Symbol) -> tuple[Symbol, ...]:
    i, f, g, o = sigmoid(i), sigmoid(f), tanh(g), sigmoid(o)
    return i, f, g, o, f * cx + i * g


@follows_first
def _lstm_cell(i: Symbol, f: Symbol, g: Symbol, o: Symbol, cx: Symbol) -> tuple[Symbol, Symbol]:
    *_, o, cy = _gates(i, f, g, o, cx)
    return o * tanh(cy), cy


@follows_first
def _lstm_cell_backward(
    i: Symbol, f: Symbol, g: Symbol, o: Symbol, cx: Symbol, dhy: Symbol, dcy: Symbol
) -> tuple[Symbol, ...]:
    i, f, g, o, cy = _gates(i, f, g, o, cx)
    squashed = tanh(cy)
    dc = dcy + dhy * o * (1 - squashed**2)
    return (
        dc * g * i * (1 - i),
        dc * cx * f * (1 - f),
        dc * i * (1 - g * g),
        dhy * squashed * o * (1 - o),
        dc * f,
    )


def _quarters(gates: Part, cx: Part) -> list[Part]:
    check_kind("gates", gates, REAL)
    if not cx.shape or gates.shape != (*cx.shape[:-1], 4 * cx.shape[-1]):
        raise ArgumentError(
            f"gates and cx must be (..., 4 H) and (..., H), not {gates.shape} and {cx.shape}"
        )
    return [gates[..., n * cx.shape[-1] : (n + 1) * cx.shape[-1]] for n in range(4)]


def lstm_cell(
    gates: Array,
    cx: Array,
    *,
    out: tuple[Array | None, Array | None] | None = None,
    handle: Handle | None = None,
) -> tuple[DeviceArray, DeviceArray]:
    """(hy, cy) of one LSTM step: cy = f * cx + i * g, and hy = o * tanh(cy).

    Parameters
    ----------
    gates
        The sums (..., 4 H) for i, f, g and o in that order, before their sigmoid, or g's tanh.
    cx
        The cell state (..., H) of the step before.
    out
        A pair of arrays for hy and cy. A new array is made in place of a None.
    """
    with calling("lstm_cell", handle, gates=gates, cx=cx) as (handle, sums, state):
        return _lstm_cell(*_quarters(sums, state), state, out=out, handle=handle)


def lstm_cell_backward(
    grad_hy: Array | float,
    grad_cy: Array | float,
    gates: Array,
    cx: Array,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray]:
    """The gradients of `lstm_cell` by `gates`, which `out` takes, and by `cx`.

    Parameters
    ----------
    grad_hy, grad_cy
        The gradients by hy and cy, each (..., H). Pass 0.0 for a result that was not used.
    gates, cx
        The arrays that `lstm_cell` was given.
    """
    with calling("lstm_cell_backward", handle, gates=gates, cx=cx) as (handle, sums, state):
        given = _quarters(sums, state)
        for name, gradient in ("grad_hy", grad_hy), ("grad_cy", grad_cy):
            if not isinstance(gradient, numbers.Real):
                check_shape(name, Part.of(gradient, name), state.shape)
        outs = *_quarters(target(handle, out, sums.dtype, sums.shape), state), like(handle, state)
        results = _lstm_cell_backward(*given, state, grad_hy, grad_cy, out=outs, handle=handle)
        return results[0], results[-1]


@Formula
def _binarize(x: Symbol) -> Symbol:
    size = _mean(abs(x))
    return where(x > 0, size, -size)


@overload
def binarize(x: Symbol) -> Symbol: ...
@overload
def binarize(x: Array, axis: IntsLike | None = None, **options: Unpack[Options[Out]]) -> Out: ...
def binarize(x: Any, axis: IntsLike | None = None, **options: Any) -> Any:
    """The mean of abs(x) over `axis` where x > 0, and else minus that, as in XNOR networks.

    It takes `dtype`, `out` and `handle`.
    """
    return _binarize(x, axis=axis, **options)

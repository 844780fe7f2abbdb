"""Optimiser steps with PyTorch's formulas. Each is one kernel, which updates its arrays in place.

States start at zero, and may have a wider type than the parameter. `lr` and `step` may be arrays with
no axes, which lets them change between the launches of a CUDA graph.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from cydnn._kernels.arrays import calling, check_kind, check_shape
from cydnn._kernels.formula import Formula
from cydnn._kernels.symbols import REAL
from cydnn.ops._elementwise import expm1, rsqrt, sqrt, where
from cydnn.runtime.arguments import as_fraction, check_numbers
from cydnn.runtime.errors import ArgumentError
from cydnn.typing import Array

if TYPE_CHECKING:
    from cydnn._kernels.symbols import Symbol
    from cydnn.descriptors.handle import Handle


def _step(
    formula: Formula,
    handle: Handle | None,
    arrays: dict[str, Array],
    *own: Array | float,
    **settings: Array | float,
) -> None:
    """The formula takes the parameter, its gradient and the states; `settings`; and then its `own`."""
    with calling(formula.__name__, handle, **arrays) as (handle, *parts):
        check_numbers(0, **settings)
        for name, part in zip(arrays, parts, strict=True):
            check_kind(name, part, REAL)
            check_shape(name, part, parts[0].shape)
        param, _, *states = arrays.values()
        formula(*arrays.values(), *settings.values(), *own, out=(param, *states), handle=handle)


def _rest(decay: float, name: str) -> float:
    """1 - decay, before it is rounded to float32."""
    return 1 - as_fraction(decay, name)


def _decayed(g: Symbol, p: Symbol, decay: Symbol) -> Symbol:
    """With no decay, an infinite parameter must not make its gradient NaN."""
    return where(decay == 0, g, g + decay * p)


def _averaged(mean: Symbol, x: Symbol, rest: Symbol) -> Symbol:
    """The running mean of squares, in a form that keeps an infinite one from turning into NaN."""
    return (1 - rest) * mean + rest * x * x


_plain_sgd = Formula(lambda p, g, lr, decay: (p - lr * _decayed(g, p, decay),), name="sgd_step")


@Formula
def _sgd_step(
    p: Symbol, g: Symbol, buffer: Symbol, lr: Symbol, momentum: Symbol, decay: Symbol, nesterov: bool
) -> tuple[Symbol, ...]:
    g = _decayed(g, p, decay)
    buffer = momentum * buffer + g
    return p - lr * (g + momentum * buffer if nesterov else buffer), buffer


def sgd_step(
    param: Array,
    grad: Array,
    momentum_buffer: Array | None = None,
    *,
    lr: Array | float,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    handle: Handle | None = None,
) -> None:
    """With g = grad + weight_decay * param: buffer = momentum * buffer + g, and param -= lr * buffer.

    Parameters
    ----------
    param, grad
        The parameter, which is updated in place, and its gradient, of the same shape.
    momentum_buffer
        The buffer, in the shape of `param`. It starts at zero, and is updated in place. Without
        momentum it may be left out.
    lr
        The learning rate. As an array with no axes, it can change between launches of a CUDA graph.
    momentum
        The share of the buffer that each step keeps.
    weight_decay
        The factor of the L2 penalty.
    nesterov
        Whether the step is Nesterov's: param -= lr * (g + momentum * buffer).
    """
    arrays = {"param": param, "grad": grad}
    if momentum_buffer is not None:
        arrays["momentum_buffer"] = momentum_buffer
        settings = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        _step(_sgd_step, handle, arrays, bool(nesterov), **settings)
    elif momentum or nesterov:
        raise ArgumentError("sgd_step: momentum needs a momentum_buffer")
    else:
        _step(_plain_sgd, handle, arrays, lr=lr, weight_decay=weight_decay)


@Formula
def _adagrad_step(
    p: Symbol, g: Symbol, total: Symbol, lr: Symbol, eps: Symbol, decay: Symbol
) -> tuple[Symbol, ...]:
    g = _decayed(g, p, decay)
    total = total + g * g
    return p - lr * g / (sqrt(total) + eps), total


def adagrad_step(
    param: Array,
    grad: Array,
    state_sum: Array,
    *,
    lr: Array | float = 1e-2,
    eps: float = 1e-10,
    weight_decay: float = 0.0,
    handle: Handle | None = None,
) -> None:
    """state_sum += g ** 2, and then param -= lr * g / (sqrt(state_sum) + eps).

    Parameters
    ----------
    param, grad
        The parameter, which is updated in place, and its gradient, of the same shape.
    state_sum
        The sum of squares, in the shape of `param`. It starts at zero, and is updated in place.
    lr
        The learning rate. As an array with no axes, it can change between launches of a CUDA graph.
    eps
        A small number that keeps the divisor away from 0.
    weight_decay
        The factor of the L2 penalty: g = grad + weight_decay * param.
    """
    arrays = {"param": param, "grad": grad, "state_sum": state_sum}
    _step(_adagrad_step, handle, arrays, lr=lr, eps=eps, weight_decay=weight_decay)


@Formula
def _rmsprop_step(
    p: Symbol, g: Symbol, square: Symbol, lr: Symbol, eps: Symbol, decay: Symbol, rest: Symbol
) -> tuple[Symbol, ...]:
    g = _decayed(g, p, decay)
    square = _averaged(square, g, rest)
    return p - lr * g / (sqrt(square) + eps), square


def rmsprop_step(
    param: Array,
    grad: Array,
    square_avg: Array,
    *,
    lr: Array | float = 1e-2,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    handle: Handle | None = None,
) -> None:
    """`adagrad_step` with square_avg = alpha * square_avg + (1 - alpha) * g ** 2 as the sum.

    Parameters
    ----------
    param, grad
        The parameter, which is updated in place, and its gradient, of the same shape.
    square_avg
        The running mean of squares, in the shape of `param`. It starts at zero, and is updated in
        place.
    lr
        The learning rate. As an array with no axes, it can change between launches of a CUDA graph.
    alpha
        The share of the running mean that each step keeps, which is below 1.
    eps
        A small number that keeps the divisor away from 0.
    weight_decay
        The factor of the L2 penalty: g = grad + weight_decay * param.
    """
    arrays = {"param": param, "grad": grad, "square_avg": square_avg}
    rest = _rest(alpha, "rmsprop_step: alpha")
    _step(_rmsprop_step, handle, arrays, rest, lr=lr, eps=eps, weight_decay=weight_decay)


@Formula
def _adadelta_step(
    p: Symbol,
    g: Symbol,
    square: Symbol,
    moved: Symbol,
    lr: Symbol,
    eps: Symbol,
    decay: Symbol,
    rest: Symbol,
) -> tuple[Symbol, ...]:
    g = _decayed(g, p, decay)
    square = _averaged(square, g, rest)
    delta = g * sqrt(moved + eps) * rsqrt(square + eps)
    return p - lr * delta, square, _averaged(moved, delta, rest)


def adadelta_step(
    param: Array,
    grad: Array,
    square_avg: Array,
    acc_delta: Array,
    *,
    lr: Array | float = 1.0,
    rho: float = 0.9,
    eps: float = 1e-6,
    weight_decay: float = 0.0,
    handle: Handle | None = None,
) -> None:
    """param -= lr * d, where d = g * sqrt((acc_delta + eps) / (square_avg + eps)).

    Parameters
    ----------
    param, grad
        The parameter, which is updated in place, and its gradient, of the same shape.
    square_avg, acc_delta
        The running means of g ** 2 and of d ** 2, in the shape of `param`. They start at zero, and are
        updated in place.
    lr
        The learning rate. As an array with no axes, it can change between launches of a CUDA graph.
    rho
        The share of each running mean that a step keeps, which is below 1.
    eps
        A small number that keeps the divisor away from 0.
    weight_decay
        The factor of the L2 penalty: g = grad + weight_decay * param.
    """
    arrays = {"param": param, "grad": grad, "square_avg": square_avg, "acc_delta": acc_delta}
    rest = _rest(rho, "adadelta_step: rho")
    _step(_adadelta_step, handle, arrays, rest, lr=lr, eps=eps, weight_decay=weight_decay)


def _adam(name: str, decoupled: bool) -> Callable[..., None]:
    def update(
        p: Symbol,
        g: Symbol,
        m: Symbol,
        v: Symbol,
        lr: Symbol,
        eps: Symbol,
        decay: Symbol,
        step: Symbol,
        rest1: Symbol,
        rest2: Symbol,
        log1: Symbol,
        log2: Symbol,
    ) -> tuple[Symbol, ...]:
        p, g = (p * (1 - lr * decay), g) if decoupled else (p, _decayed(g, p, decay))
        m, v = m + rest1 * (g - m), _averaged(v, g, rest2)
        return p + m * (lr / expm1(step * log1)) / (sqrt(v) * rsqrt(-expm1(step * log2)) + eps), m, v

    formula = Formula(update, name=name)

    def run(
        handle: Handle | None,
        arrays: dict[str, Array],
        step: Array | float,
        betas: Sequence[float],
        **settings: Array | float,
    ) -> None:
        if isinstance(step, numbers.Real) and not float(step) >= 1:
            raise ArgumentError(f"{name}: step counts from 1, and is {step}")
        if not isinstance(betas, (tuple, list)) or len(betas) != 2:
            raise ArgumentError(f"{name}: betas must be two numbers, not {betas!r}")
        rests = [_rest(beta, f"{name}: each of betas") for beta in betas]
        logs = [math.log(beta) if beta else -math.inf for beta in betas]
        _step(formula, handle, arrays, step, *rests, *logs, **settings)

    return run


_ADAM, _ADAMW = _adam("adam_step", False), _adam("adamw_step", True)


def adam_step(
    param: Array,
    grad: Array,
    exp_avg: Array,
    exp_avg_sq: Array,
    step: Array | float,
    *,
    lr: Array | float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    handle: Handle | None = None,
) -> None:
    """param -= lr * m / (sqrt(v) + eps), where m and v are the two states, each over 1 - beta ** step.

    Parameters
    ----------
    param, grad
        The parameter, which is updated in place, and its gradient, of the same shape.
    exp_avg, exp_avg_sq
        The running means of g and of g ** 2, in the shape of `param`. They start at zero, and are
        updated in place.
    step
        The number of this step, counted from 1. Like `lr`, it may be an array with no axes.
    lr
        The learning rate. As an array with no axes, it can change between launches of a CUDA graph.
    betas
        The share of each of the two running means that a step keeps. Both are below 1.
    eps
        A small number that keeps the divisor away from 0.
    weight_decay
        The factor of the L2 penalty: g = grad + weight_decay * param.
    """
    arrays = {"param": param, "grad": grad, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    _ADAM(handle, arrays, step, betas, lr=lr, eps=eps, weight_decay=weight_decay)


def adamw_step(
    param: Array,
    grad: Array,
    exp_avg: Array,
    exp_avg_sq: Array,
    step: Array | float,
    *,
    lr: Array | float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    handle: Handle | None = None,
) -> None:
    """`adam_step`, with param *= 1 - lr * weight_decay first in place of decay in the gradient.

    Parameters
    ----------
    param, grad, exp_avg, exp_avg_sq, step, lr, betas, eps
        These are as in `adam_step`.
    weight_decay
        The share of the parameter that a step takes away, for each unit of `lr`.
    """
    arrays = {"param": param, "grad": grad, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    _ADAMW(handle, arrays, step, betas, lr=lr, eps=eps, weight_decay=weight_decay)

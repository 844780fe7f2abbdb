"""The connectionist temporal classification loss, and its gradient."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cydnn import ops
from cydnn._calls.families.ctc import ALGORITHM, LONGEST_LABEL, check_range
from cydnn._calls.operands import result, spec
from cydnn._kernels.parts import Part
from cydnn.descriptors.ctc import CTCLossDescriptor, is_on_device
from cydnn.functional import _empty_targets
from cydnn.functional._layouts import tensor
from cydnn.functional._operation import Operation, Recipe, Through, on_host
from cydnn.reference.ctc import least_steps
from cydnn.runtime import copies
from cydnn.runtime.arrays import to_device
from cydnn.runtime.errors import ArgumentError, StateError
from cydnn.runtime.layouts import Layout, as_int

_DETERMINISTIC, _ANY_ORDER = map(ALGORITHM.member, ("deterministic", "non_deterministic"))


class _Texts(NamedTuple):
    """The targets as cuDNN takes them, and what is known of each sequence on the host."""

    labels: tuple[Any, Any, Any]
    longest: int
    lengths: Any = None  # of the targets and the inputs, on the device, if a target may be empty
    shares: Any = None  # of the mean
    penalties: Any = None  # infinity where no path spells the target, for which cuDNN gives 0


class _Loss:
    """The loss of log-probabilities of one layout. cuDNN has none in half precision."""

    def __init__(self, x: Layout, blank: Any, reduction: Any, zero_infinity: Any, longest: Any) -> None:
        if len(x.shape) not in (2, 3) or 0 in (x.shape[0], x.shape[-1]):
            raise ArgumentError(f"log_probs must be (T, N, symbols) or (T, symbols), not {x.shape}")
        self.steps, *batch, self.symbols = x.shape
        self.count, self.blank = batch[0] if batch else 1, as_int(blank, "blank")
        if not 0 <= self.blank < self.symbols:
            raise ArgumentError(f"blank must be from 0 to {self.symbols - 1}, not {blank}")
        if reduction not in ("none", "mean", "sum"):
            raise ArgumentError(f"reduction must be 'none', 'mean' or 'sum', not {reduction!r}")
        if longest is not None and (blank or reduction == "mean" or not zero_infinity):
            raise ArgumentError(
                "with max_target_length the targets stay on the device, which needs blank=0, "
                "zero_infinity=True, and a reduction of 'none' or 'sum'"
            )
        self.reduction, self.zero_infinity, self.longest = reduction, zero_infinity, longest
        self.dtype = dtype = np.dtype(np.float64 if x.dtype == np.float64 else np.float32)
        self.x = Through(Layout.packed(x.dtype, x.shape), dtype)
        self.loss = Through(Layout.packed(x.dtype, batch if reduction == "none" else ()), dtype)
        self.scores = spec(Layout.packed(dtype, x.shape))
        self.costs = spec(Layout.packed(dtype, (self.count,)))
        self.x_desc = tensor((self.steps, self.count, self.symbols), dtype)
        self.losses = {
            algo: CTCLossDescriptor(max_label_length=most if longest is None else longest or 1)
            for algo, most in LONGEST_LABEL.items()
        }

    def read(self, handle: Any, targets: Any, input_lengths: Any, target_lengths: Any) -> _Texts:
        if self.longest is not None and is_on_device(targets):
            both = target_lengths, input_lengths
            labels = _empty_targets.with_stand_ins(
                handle, targets, *both, self.count, self.longest or 1
            )
            return _Texts((*labels, input_lengths), self.longest, both)
        if handle.stream.is_capturing:
            raise StateError(
                "a graph can only capture targets that stay on the device; pass them and the lengths "
                "as int32 arrays there, with max_target_length"
            )
        steps = self._lengths(handle, input_lengths, "input_lengths", 0, self.steps)
        sizes = self._lengths(handle, target_lengths, "target_lengths", 0, LONGEST_LABEL[_ANY_ORDER])
        given = on_host(handle, targets, "targets")
        if given.ndim == 2 and len(given) == self.count and given.shape[1] >= sizes.max():
            given = given[np.arange(given.shape[1]) < sizes[:, None]]
        if given.shape != (sizes.sum(),):
            raise ArgumentError(
                f"targets must be ({self.count}, at least {sizes.max()}), or ({sizes.sum()},) with one "
                f"after another, not {given.shape}"
            )
        check_range("the symbol of targets", given.tolist(), 0, self.symbols - 1)
        if self.blank in given:
            raise ArgumentError(f"targets holds the blank, which is {self.blank}")
        labels = (given - self.blank) % self.symbols
        needed = [least_steps(label.tolist()) for label in np.split(labels, sizes.cumsum()[:-1])]
        unreachable = (steps < needed) & (not self.zero_infinity)
        lengths, counted = None, np.maximum(sizes, 1)
        if not sizes.all():
            labels = np.insert(labels, sizes.cumsum()[sizes == 0], _empty_targets.STAND_IN)
            lengths = [to_device(values, np.int32, stream=handle.stream) for values in (sizes, steps)]
        return _Texts(
            (labels.tolist(), counted.tolist(), steps.tolist()),
            sizes.max(),
            lengths,
            1 / (counted * self.count) if self.reduction == "mean" else None,
            np.where(unreachable, np.inf, 0) if unreachable.any() else None,
        )

    def _lengths(self, handle: Any, values: Any, name: str, low: int, high: int) -> Any:
        lengths = on_host(handle, values, name).ravel()
        if len(lengths) != self.count:
            raise ArgumentError(f"log_probs has {self.count} sequences, and {name} {len(lengths)}")
        check_range(name, lengths.tolist(), low, high)
        return lengths

    def _rotate(self, handle: Any, to: Any, source: Any, first: int) -> Any:
        """Copy so that the symbol `first` comes first: cuDNN's blank is always 0."""
        copies.copy(to[..., :-first], source[..., first:], handle.stream)
        copies.copy(to[..., -first:], source[..., :first], handle.stream)
        return to

    def _scale(self, handle: Any, dx: Any, by: Any) -> None:
        """Multiply each sequence's gradient by its own factor, or all by one."""
        ops.multiply(dx, Part.of(by, "")[..., None], out=dx, handle=handle)

    def run(self, handle: Any, x: Any, loss: Any, dx: Any, given: Any) -> None:
        """Write the loss and its gradient. Either may be None."""
        texts = self.read(handle, *given)
        costs, gradient = result(handle, self.costs), dx
        if self.blank:
            x = self._rotate(handle, result(handle, self.scores), x, self.blank)
            gradient = None if dx is None else result(handle, self.scores)
        algo = _DETERMINISTIC if texts.longest <= LONGEST_LABEL[_DETERMINISTIC] else _ANY_ORDER
        outputs = costs, None if dx is None else self.x_desc, gradient
        if self.symbols > 1:  # the blank alone spells only empty targets
            self.losses[algo].loss(handle, self.x_desc, x, *texts.labels, *outputs, algo=algo)
        if texts.lengths is not None:
            _empty_targets.correct(handle, x, texts.lengths, costs, gradient, bool(self.zero_infinity))
        if gradient is not dx:
            self._rotate(handle, dx, gradient, self.symbols - self.blank)
        if texts.shares is not None:
            shares = to_device(texts.shares, self.dtype, stream=handle.stream)
            ops.multiply(costs, shares, out=costs, handle=handle)
            if dx is not None:
                self._scale(handle, dx, shares)
        if loss is None:
            return
        if texts.penalties is not None:
            penalties = to_device(texts.penalties, self.dtype, stream=handle.stream)
            ops.add(costs, penalties, out=costs, handle=handle)
        ops.sum(costs, () if self.loss.layout.shape else None, out=loss, handle=handle)

    def backward(self, handle: Any, x: Any, dloss: Any, dx: Any, given: Any) -> None:
        self.run(handle, x, None, dx, given)
        self._scale(handle, dx, dloss)


def _forward(x: Layout, return_grad: Any, *settings: Any) -> Recipe:
    ctc = _Loss(x, *settings)
    if return_grad:
        return Recipe(ctc.run, [ctc.x], [ctc.loss, ctc.x])
    return Recipe(lambda handle, x, y, given: ctc.run(handle, x, y, None, given), [ctc.x], [ctc.loss])


def _backward(x: Layout, dloss: Layout, *settings: Any) -> Recipe:
    ctc = _Loss(x, *settings)
    return Recipe(ctc.backward, [ctc.x, ctc.loss], [ctc.x])


_FORWARD = Operation("ctc_loss", _forward, "log_probs")
_BACKWARD = Operation("ctc_loss_backward", _backward, "log_probs grad_output")


def ctc_loss(
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    max_target_length: int | None = None,
    return_grad: bool = False,
    out: Any = None,
    handle: Any = None,
) -> Any:
    """Minus the log of the chance that each sequence of log_probs (T, N, symbols) spells its target.

    Scores serve as well, since the softmax is taken. `targets` is (N, longest), or one after another.
    It and the lengths are ints on the host or the device, and are checked on the host. "mean" divides
    each loss by its target's length, or by 1 if that is 0, and then averages. A target that its input
    is too short for has a loss of infinity, or with `zero_infinity` of 0, and a gradient of 0.

    With `max_target_length`, the three are int32 arrays that stay on the device unchecked, so a graph
    can capture the call. `return_grad` gives (loss, the gradient of its sum by log_probs), for the
    price of the gradient alone.
    """
    settings = return_grad, blank, reduction, zero_infinity, max_target_length
    results = _FORWARD(handle, out, (log_probs,), settings, (targets, input_lengths, target_lengths))
    return tuple(results) if return_grad else results[0]


def ctc_loss_backward(
    grad_output: Any,
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    max_target_length: int | None = None,
    out: Any = None,
    handle: Any = None,
) -> Any:
    """The gradient of `ctc_loss` by log_probs, through the softmax, as PyTorch gives it."""
    settings = blank, reduction, zero_infinity, max_target_length
    given = targets, input_lengths, target_lengths
    return _BACKWARD(handle, out, (log_probs, grad_output), settings, given)[0]

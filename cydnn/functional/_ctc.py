"""The connectionist temporal classification loss, and its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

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
from cydnn.runtime.arguments import as_int_in, check_choice, real_type
from cydnn.runtime.arrays import to_device
from cydnn.runtime.errors import ArgumentError, StateError
from cydnn.runtime.layouts import Layout
from cydnn.typing import Array, Lengths, Out, Reduction

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from cydnn.descriptors.handle import Handle
    from cydnn.runtime.arrays import DeviceArray

_DETERMINISTIC, _ANY_ORDER = map(ALGORITHM.member, ("deterministic", "non_deterministic"))


class _Texts(NamedTuple):
    """The targets as cuDNN takes them, and what is known of each sequence on the host."""

    labels: tuple[Any, Any, Any]
    longest: int
    lengths: Any = None  # of the targets and the inputs, on the device, if a target may be empty
    shares: Any = None  # of the mean
    penalties: Any = None  # infinity where no path spells the target, for which cuDNN gives 0


class _Settings(NamedTuple):
    blank: int
    reduction: Reduction
    zero_infinity: bool
    max_target_length: int | None
    return_grad: bool = False


class _Loss:
    """The loss of log-probabilities of one layout. cuDNN has none in half precision."""

    def __init__(self, x: Layout, settings: _Settings) -> None:
        reduction, longest = settings.reduction, settings.max_target_length
        if len(x.shape) not in (2, 3) or 0 in (x.shape[0], x.shape[-1]):
            raise ArgumentError(f"log_probs must be (T, N, symbols) or (T, symbols), not {x.shape}")
        self.steps, *batch, self.symbols = x.shape
        self.count = batch[0] if batch else 1
        self.blank = as_int_in(settings.blank, "blank", 0, self.symbols - 1)
        check_choice(reduction, "reduction", ("none", "mean", "sum"))
        if longest is not None and (self.blank or reduction == "mean" or not settings.zero_infinity):
            raise ArgumentError(
                "with max_target_length the targets stay on the device, which needs blank=0, "
                "zero_infinity=True, and a reduction of 'none' or 'sum'"
            )
        self.reduction, self.zero_infinity, self.longest = reduction, settings.zero_infinity, longest
        self.dtype = dtype = real_type(x.dtype)
        self.x = Through(Layout.packed(x.dtype, x.shape), dtype)
        self.loss = Through(Layout.packed(x.dtype, batch if reduction == "none" else ()), dtype)
        self.scores = spec(Layout.packed(dtype, x.shape))
        self.costs = spec(Layout.packed(dtype, (self.count,)))
        self.x_desc = tensor((self.steps, self.count, self.symbols), dtype)
        self.losses = {
            algo: CTCLossDescriptor(max_label_length=most if longest is None else longest or 1)
            for algo, most in LONGEST_LABEL.items()
        }

    def read(
        self,
        handle: Handle,
        targets: Lengths | Sequence[Lengths],
        input_lengths: Lengths,
        target_lengths: Lengths,
    ) -> _Texts:
        if self.longest is not None and is_on_device(targets):
            both = target_lengths, input_lengths
            padded = _empty_targets.with_stand_ins(
                handle, targets, *both, self.count, self.longest or 1
            )
            return _Texts((*padded, input_lengths), self.longest, both)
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
            int(sizes.max()),
            lengths,
            1 / (counted * self.count) if self.reduction == "mean" else None,
            np.where(unreachable, np.inf, 0) if unreachable.any() else None,
        )

    def _lengths(
        self, handle: Handle, values: Lengths, name: str, low: int, high: int
    ) -> NDArray[np.int64]:
        lengths = on_host(handle, values, name).ravel()
        if len(lengths) != self.count:
            raise ArgumentError(f"log_probs has {self.count} sequences, and {name} {len(lengths)}")
        check_range(name, lengths.tolist(), low, high)
        return lengths

    def _rotate(self, handle: Handle, to: Array, source: Array, first: int) -> Array:
        """Copy so that the symbol `first` comes first: cuDNN's blank is always 0."""
        into: Any = to  # both are dense, and any library's array can be sliced
        values: Any = source
        copies.copy(into[..., :-first], values[..., first:], handle.stream)
        copies.copy(into[..., -first:], values[..., :first], handle.stream)
        return to

    def _scale(self, handle: Handle, dx: Array, by: Array) -> None:
        """Multiply each sequence's gradient by its own factor, or all by one."""
        ops.multiply(dx, Part.of(by, "")[..., None], out=dx, handle=handle)

    def run(
        self,
        handle: Handle,
        given: tuple[Any, ...],
        x: Array,
        loss: Array | None,
        dx: Array | None = None,
    ) -> None:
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
        if self.blank and dx is not None and gradient is not None:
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

    def backward(
        self, handle: Handle, given: tuple[Any, ...], x: Array, dloss: Array, dx: Array
    ) -> None:
        self.run(handle, given, x, None, dx)
        self._scale(handle, dx, dloss)


def _forward(x: Layout, settings: _Settings) -> Recipe:
    ctc = _Loss(x, settings)
    return Recipe(ctc.run, [ctc.x], [ctc.loss, ctc.x] if settings.return_grad else [ctc.loss])


def _backward(x: Layout, dloss: Layout, settings: _Settings) -> Recipe:
    ctc = _Loss(x, settings)
    return Recipe(ctc.backward, [ctc.x, ctc.loss], [ctc.x])


_FORWARD = Operation("ctc_loss", _forward, "log_probs", fields=_Settings)
_BACKWARD = Operation("ctc_loss_backward", _backward, "log_probs grad_output", fields=_Settings)


@overload
def ctc_loss(
    log_probs: Array,
    targets: Lengths | Sequence[Lengths],
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: Reduction = "mean",
    zero_infinity: bool = False,
    *,
    max_target_length: int | None = None,
    return_grad: Literal[False] = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out: ...
@overload
def ctc_loss(
    log_probs: Array,
    targets: Lengths | Sequence[Lengths],
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: Reduction = "mean",
    zero_infinity: bool = False,
    *,
    max_target_length: int | None = None,
    return_grad: Literal[True],
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray]: ...
@overload
def ctc_loss(
    log_probs: Array,
    targets: Lengths | Sequence[Lengths],
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: Reduction = "mean",
    zero_infinity: bool = False,
    *,
    max_target_length: int | None = None,
    return_grad: bool,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out | tuple[Out, DeviceArray]: ...
def ctc_loss(
    log_probs: Array,
    targets: Lengths | Sequence[Lengths],
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: Reduction = "mean",
    zero_infinity: bool = False,
    *,
    max_target_length: int | None = None,
    return_grad: bool = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out | tuple[Out, DeviceArray]:
    """Minus the log of the chance that each sequence spells its target.

    Parameters
    ----------
    log_probs
        The log-probabilities (T, N, symbols), or (T, symbols) for one sequence. Scores serve as well,
        since the softmax is taken.
    targets
        The symbols as (N, longest), or one target after another. It and the lengths are ints on the
        host or the device, and are checked on the host.
    input_lengths, target_lengths
        For each sequence, the steps that count and the symbols in its target.
    blank
        The number of the blank symbol, which no target may hold.
    reduction
        "none", "sum", or "mean", which divides each loss by its target's length, or by 1 if that is 0,
        and then averages.
    zero_infinity
        Whether a target that its input is too short for has a loss of 0, and not of infinity. Its
        gradient is 0 either way.
    max_target_length
        A bound on the targets' lengths. With it, the targets and the lengths are int32 arrays that stay
        on the device unchecked, so a graph can capture the call. That needs `blank=0`,
        `zero_infinity=True`, and a reduction other than "mean".
    return_grad
        Whether to return (loss, the gradient of its sum by log_probs), for the price of the gradient
        alone.
    """
    settings = blank, reduction, zero_infinity, max_target_length, return_grad
    given = targets, input_lengths, target_lengths
    results: tuple[Any, ...] = _FORWARD(handle, out, (log_probs,), settings, given)
    loss: Out = results[0]
    return results if return_grad else loss


def ctc_loss_backward(
    grad_output: Array,
    log_probs: Array,
    targets: Lengths | Sequence[Lengths],
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: Reduction = "mean",
    zero_infinity: bool = False,
    *,
    max_target_length: int | None = None,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The gradient of `ctc_loss` by log_probs, through the softmax, as PyTorch gives it.

    Parameters
    ----------
    log_probs, targets, input_lengths, target_lengths
        These are as in `ctc_loss`.
    blank, reduction, zero_infinity, max_target_length
        These are as in `ctc_loss` too.
    """
    settings = blank, reduction, zero_infinity, max_target_length
    given = targets, input_lengths, target_lengths
    return _BACKWARD(handle, out, (log_probs, grad_output), settings, given)[0]

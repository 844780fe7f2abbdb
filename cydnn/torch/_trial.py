"""Times a call's directions against PyTorch's on scratch tensors, and chooses who runs each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cydnn._calls.operands import default_handle
from cydnn.runtime.errors import Error, LibraryError
from cydnn.runtime.layouts import Ints
from cydnn.torch import _convolution, _norms
from cydnn.torch._layers import Call, Case, Intercepting, Outcome, Switch
from cydnn.torch._operators import cast
from cydnn.torch._running import BEST, TORCH, context_of, is_deterministic
from cydnn.torch._timing import Work, times_of
from cydnn.tuning import winners
from cydnn.tuning.candidates import Candidate
from cydnn.tuning.fused import FusedConvolutionProblem
from cydnn.tuning.problems import Problem

# Our time over PyTorch's must be at most this: for a direction, and then for the whole layer.
CLEAR_WIN, CLEAR_GAIN = 0.9, 0.95
WHOLE = "whole layer"
_TOLERANCE = 0.05  # of the norm of a result, which must admit PyTorch's own rounding in bfloat16
_SMALL = 1 / 32  # the square root of float16's epsilon, so that a norm's result shows its eps


class Bench:
    """Random tensors for a call, and each piece of work on them."""

    def __init__(self, call: Call, needs: tuple[bool, ...]) -> None:
        self.call, self.needs = call, needs
        self.generator = torch.Generator(call.device).manual_seed(0)
        self.tensors: list[Any] = [described and self._random(*described) for described in call[3:]]
        if call.arguments[0] == "rms":  # whose default eps differs between PyTorch's versions
            shape, strides, dtype = call.input
            self.tensors[0] = self._random(shape, strides, dtype, _SMALL)
        for tensor, need in zip(self.tensors, needs, strict=True):
            if need:
                tensor.requires_grad_()
        with torch.no_grad(), self._autocast():
            y = self.by_torch()
            self.case = self._plain_case(y)
        self.dy = self._random(y.shape, y.stride(), y.dtype)

    def _random(
        self, shape: Ints, strides: Ints, dtype: torch.dtype, deviation: float = 0.25
    ) -> Tensor:
        span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        memory = torch.randn(span, generator=self.generator, dtype=dtype, device=self.call.device)
        return memory.mul_(deviation).as_strided(shape, strides).detach()

    def _autocast(self) -> Any:
        dtype = self.call.autocast
        return torch.autocast(self.call.device.type, dtype, dtype is not None, cache_enabled=False)

    def _plain_case(self, y: Tensor) -> Case:
        """One that PyTorch runs. Its results have the format of PyTorch's `y`."""
        (kind, *given), (x, w, _) = self.call.arguments, self.tensors
        if kind != "conv":
            norm = _norms.settings_of(kind, *given)._replace(forward=TORCH, backward=TORCH)
            return Case(self.call, self.needs, norm, (), _norms.autocast_type_of(kind, x))
        channels_last = y.stride(1 - w.dim()) < y.stride(2 - w.dim())
        settings, border = _convolution.settings_of(w.shape, channels_last, *given)
        settings = settings._replace(forward=TORCH, backward_input=TORCH, backward_weight=TORCH)
        return Case(self.call, self.needs, settings, border, self.call.autocast)

    def by_torch(self) -> Tensor:
        """The call as the module makes it."""
        (kind, *given), (x, w, b) = self.call.arguments, self.tensors
        if kind == "layer":
            return functional.layer_norm(x, given[0], w, b, given[1])
        if kind == "rms":
            return functional.rms_norm(x, given[0], w, given[1])
        stride, padding, dilation, groups, *extra = given
        if not extra:
            return getattr(torch, f"conv{w.dim() - 2}d")(x, w, b, *given)
        transpose = getattr(torch, f"conv_transpose{w.dim() - 2}d")
        return transpose(x, w, b, stride, padding, *extra, groups, dilation)

    @property
    def directions(self) -> list[str]:
        """Those that the call needs."""
        needed = [True, *self.needs[:2]] if self.case.is_convolution else [True, any(self.needs)]
        return [direction for direction, need in zip(self.case.ways, needed, strict=True) if need]

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def one(self, direction: str, way: str) -> Work:
        """One direction alone, on tensors as its kernel gets them."""
        case = self.case
        detached = [each if each is None else each.detach() for each in self.tensors]
        x, w, b = cast(detached, case.dtype)
        dy, settings = self.dy, case.settings._replace(**{direction: way})
        if case.is_convolution:
            x, dy = (x, dy) if x.dim() == w.dim() else (x[None], dy[None])
            x = functional.pad(x, case.border) if case.border else x
            function, saved = _convolution.CONVOLUTION, [x, w, b]
            needs = direction == "backward_input", direction == "backward_weight", False
        else:
            function, saved, needs = _norms.NORM, [x, w, b], self.needs  # type: ignore[assignment]
            w = saved[1] = torch.ones_like(b) if w is None and b is not None else w
            saved += function.forward.kernel(x, w, b, settings._replace(forward=BEST))[1:]
        if direction == "forward":
            return partial(function.forward.kernel, x, w, b, settings)
        return partial(function.gradients, dy, saved, settings, needs)

    def whole(self, forward: Callable[[], Tensor]) -> list[Tensor]:
        """The output and the gradients, through autocast and autograd."""
        with torch.set_grad_enabled(any(self.needs)), self._autocast():
            y = forward()
        leaves = [tensor for tensor, need in zip(self.tensors, self.needs, strict=True) if need]
        # A model wakes autograd's thread once for all its layers, so one layer must not pay for that.
        with torch.autograd.set_multithreading_enabled(False):
            return [y.detach(), *(torch.autograd.grad(y, leaves, self.dy) if leaves else ())]

    def plan_of(self, direction: str) -> tuple[Problem, Candidate]:
        """A direction's problem, and the way that it runs by now."""
        work, context = self.one(direction, BEST), context_of(self.dy)
        with context.lock:
            work()
            return context.handle.plans[-1]


def must_repeat(case: Case) -> bool:
    """Whether only deterministic ways may run it, as is always so for a norm."""
    return is_deterministic() or not case.is_convolution


def _search(problem: Problem, case: Case) -> None:
    """Unless this process or the saved searches have a winner."""
    if isinstance(problem, FusedConvolutionProblem):  # one of whose ways is the plain one's winner
        _search(problem.convolution, case)
    handle = default_handle(str(case.call.device))
    if not winners.lookup(handle, problem):
        problem.search(handle, deterministic=must_repeat(case))


def _difference(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> str:
    """What would make a model behave otherwise, if anything."""
    y, wanted = ours[0], theirs[0]
    steps = zip(y.shape, y.stride(), wanted.stride(), strict=True)
    if y.dtype != wanted.dtype or any(size > 1 and own != other for size, own, other in steps):
        return "PyTorch's result has another type or other strides"
    for found, wanted in zip(ours, theirs, strict=True):
        error = torch.dist(found.float(), wanted.float())
        if not error <= _TOLERANCE * wanted.float().norm():
            return "the results differ from PyTorch's"
    return ""


def compare(bench: Bench, what: str, theirs: Work, ours: Work) -> Outcome:
    """For `what`, which is a direction or the whole layer."""
    their, our = times_of((theirs, ours), bench.call.device)
    return Outcome(their.device, our.device, their.host, our.host)


def _wins(outcome: Outcome, most: float) -> bool:
    """Added host time counts in full, since nothing here tells whether the model waits for its host."""
    if outcome.ours is None or outcome.theirs is None:
        return True
    return outcome.ours + max(outcome.added_host, 0) <= most * outcome.theirs


def _chosen(bench: Bench, is_stock: bool, search: bool) -> Case:
    plain, ways = bench.case, {}
    for direction in bench.directions:
        if search:
            _search(bench.plan_of(direction)[0], plain)
        outcome = Outcome()
        if bench.call.arguments[0] != "rms":  # whose two directions go together
            outcome = compare(bench, direction, bench.one(direction, TORCH), bench.one(direction, BEST))
        plain.outcomes[direction] = outcome._replace(way=bench.plan_of(direction)[1].name)
        if _wins(outcome, CLEAR_WIN):
            ways[direction] = BEST
    if not ways:
        return plain
    if bench.call.arguments[0] == "rms":
        ways["backward"] = BEST
    case = replace(plain, settings=plain.settings._replace(**ways))
    switch = Switch([case])
    switch.switched[tuple(case.call)] = case

    def switched() -> Tensor:
        if is_stock:
            return switch.run(bench.tensors, case.call.arguments)
        with Intercepting(switch.run):
            return bench.by_torch()

    theirs, ours = partial(bench.whole, bench.by_torch), partial(bench.whole, switched)
    if refusal := _difference(ours(), theirs()):
        return replace(plain, refusal=refusal)
    case.outcomes[WHOLE] = compare(bench, WHOLE, theirs, ours)
    return case if _wins(case.outcomes[WHOLE], CLEAR_GAIN) else plain


def tried(call: Call, needs: tuple[bool, ...], is_stock: bool, search: bool) -> Case:
    """The call with the faster side for each direction. What cydnn cannot run stays PyTorch's."""
    case = Case(call, needs, None, (), None)
    try:
        with torch.inference_mode(False), torch.autocast(call.device.type, enabled=False):
            bench = Bench(call, needs)
            case = bench.case
            return _chosen(bench, is_stock, search)
    except LibraryError:  # which is no fault of this layer
        raise
    except (Error, torch.cuda.OutOfMemoryError) as error:
        return replace(case, refusal=str(error).partition("\n")[0])

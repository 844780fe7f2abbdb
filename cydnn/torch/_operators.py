"""Registers a function with `torch.library`, and lets eager calls go round the dispatcher.

Each function takes its tensors and then its settings as one named tuple, and gives a list of tensors.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cydnn._calls.failures import not_supported
from cydnn.runtime.errors import ArgumentTypeError
from cydnn.runtime.layouts import Ints

_LIBRARY = torch.library.Library("cydnn", "DEF")
_SCHEMA_TYPES = {
    int: "int",
    bool: "bool",
    str: "str",
    float: "float",
    float | None: "float?",
    Ints: "int[]",
}
PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})
# Every layer calls these, so they are looked up once.
_is_compiling = torch.compiler.is_compiling
_modes, _tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_is_batched = torch._C._functorch.is_legacy_batchedtensor  # as by `jacobian(vectorize=True)`

Gradients = Sequence[Tensor | None]


def is_eager(tensors: Sequence[Tensor | None]) -> bool:
    """Whether these are ordinary tensors, and nothing watches the operators that run on them."""
    if _is_compiling() or _modes() or _tracing():
        return False
    return PLAIN.issuperset(map(type, tensors)) and not tensors[0].is_meta  # type: ignore[union-attr]


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work, which only PyTorch follows."""
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def refuse_gradient(*_: object) -> NoReturn:
    raise not_supported(
        "cydnn's operator was traced or exported with inputs that needed no gradient, so it has none; "
        "trace it with inputs that need one"
    )


def autocast_type(tensor: Tensor) -> torch.dtype | None:
    """The type that autocast gives products on the tensor's device, if it is on."""
    device = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def cast(tensors: Sequence[Tensor | None], dtype: torch.dtype | None) -> Sequence[Any]:
    """As autocast does it, which leaves float64 and whole numbers alone."""
    if dtype is None:
        return tensors
    return [
        each
        if each is None or each.dtype in (dtype, torch.float64) or not each.is_floating_point()
        else each.to(dtype=dtype)
        for each in tensors
    ]


def check_tensors(function: str, names: str, tensors: Sequence[object], required: int) -> None:
    for at, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor) and (tensor is not None or at < required):
            raise ArgumentTypeError(
                f"{function}: {names.split()[at]} must be a tensor, not {type(tensor).__name__}"
            )


def whole_numbers(value: Any, name: str) -> Ints:
    """One or several, in a way that `torch.compile` can follow."""
    try:
        values = value if isinstance(value, (tuple, list)) else (value,)
        return tuple([operator.index(each) for each in values])
    except TypeError:
        raise ArgumentTypeError(
            f"{name} must be an int or a tuple of ints, not {value!r:.80}"
        ) from None


class Operator:
    """`kernel` as torch.ops.cydnn.`name`. `fake` gives its results with no values."""

    def __init__(
        self,
        name: str,
        tensors: str,
        settings: Any,
        kernel: Callable[..., list[Tensor]],
        fake: Callable[..., list[Tensor]],
    ) -> None:
        """`tensors` is that part of the schema, and `settings` the class of the named tuple."""
        self.kernel, self.settings, self.count = kernel, settings, tensors.count("Tensor")
        fields = [f"{_SCHEMA_TYPES[hint]} {field}" for field, hint in get_type_hints(settings).items()]
        tags = torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order
        _LIBRARY.define(f"{name}({tensors}, {', '.join(fields)}) -> Tensor[]", tags=tags)
        _LIBRARY.impl(name, self._flattened(self._dispatched), "CompositeExplicitAutograd")
        torch.library.register_fake(f"cydnn::{name}", self._flattened(fake), lib=_LIBRARY)
        self.op = getattr(torch.ops.cydnn, name).default

    def _settings_in(self, arguments: Sequence[Any]) -> Any:
        values = arguments[self.count :]
        return self.settings(*[tuple(each) if isinstance(each, list) else each for each in values])

    def _flattened(self, function: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
        return lambda *arguments: function(*arguments[: self.count], self._settings_in(arguments))

    def _dispatched(self, *arguments: Any) -> list[Tensor]:
        if forward_ad._current_level >= 0:  # PyTorch would take the derivative to be zero
            raise not_supported(
                f"{self.op.name()} has no forward-mode derivative once it is traced or exported"
            )
        return self.kernel(*arguments)

    def results(self, tensors: Sequence[Tensor | None], settings: tuple[Any, ...]) -> list[Tensor]:
        """With no gradient."""
        if is_eager(tensors):
            return self.kernel(*tensors, settings)
        return list(self.op(*tensors, *settings))


class Differentiable:
    """An operator whose first result has a gradient.

    `gradients(dy, saved, settings, needs)` gives one for each tensor. `saved` are those tensors and
    then the results from `first_saved` on. `by_torch` computes the first result from PyTorch's own
    operators, for what ours cannot do.
    """

    def __init__(
        self,
        forward: Operator,
        gradients: Callable[..., Gradients],
        by_torch: Callable[..., Tensor],
        first_saved: int = 1,
    ) -> None:
        self.forward, self.gradients, self.by_torch = forward, gradients, by_torch
        self.first_saved = first_saved
        torch.library.register_autograd(
            forward.op.name(), self._backward_of_op, setup_context=self._setup_op, lib=_LIBRARY
        )

    def __call__(self, tensors: Sequence[Any], settings: tuple[Any, ...]) -> Tensor:
        if is_transformed() or tensors[0].numel() == 0:
            return self.by_torch(*tensors, settings)
        if not is_eager(tensors):
            return self.forward.op(*tensors, *settings)[0]
        if needs_gradient(tensors):
            return _apply(*tensors, self, settings)
        return self.forward.kernel(*tensors, settings)[0]

    def _setup_op(self, ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        ctx.settings = self.forward._settings_in(inputs)
        ctx.save_for_backward(*inputs[: self.forward.count], *output[self.first_saved :])
        ctx.mark_non_differentiable(*output[1:])

    def _backward_of_op(self, ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
        return *self.backward(ctx, grads[0]), *[None] * len(ctx.settings)

    def backward(self, ctx: Any, dy: Tensor) -> Gradients:
        needs = ctx.needs_input_grad[: self.forward.count]
        if torch.is_grad_enabled() or is_transformed() or _is_batched(dy):
            return self._gradients_by_torch(dy, ctx.saved_tensors, ctx.settings, needs)
        return self.gradients(dy, ctx.saved_tensors, ctx.settings, needs)

    def _gradients_by_torch(
        self, dy: Tensor, saved: Sequence[Any], settings: tuple[Any, ...], needs: Sequence[bool]
    ) -> Gradients:
        """Those that can be differentiated again, at the cost of another forward pass."""
        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(dy.device.type, enabled=False):
            # Through views, a tensor that is given twice gets each of its gradients once.
            inputs = [x.view_as(x) if need else x for x, need in zip(saved, needs, strict=False)]
            wanted = [x for x, need in zip(inputs, needs, strict=True) if need]
            output = self.by_torch(*inputs, settings)
            found = iter(torch.autograd.grad(output, wanted, dy, create_graph=is_recorded))
        return [next(found) if need else None for need in needs]


class Cydnn(torch.autograd.Function):  # type: ignore[misc]
    """The eager form of every `Differentiable`. It takes the tensors, that, and the settings."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, function, settings = arguments
        results = function.forward.kernel(*tensors, settings)
        ctx.function, ctx.settings = function, settings
        ctx.save_for_backward(*tensors, *results[function.first_saved :])
        return results[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        return *ctx.function.backward(ctx, dy), None, None


# `Function.apply` adds only what `torch.func` needs, which never comes here.
_apply = super(torch.autograd.Function, Cydnn).apply

"""Sends a module's calls of PyTorch's convolutions and norms to the ways chosen for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from inspect import isfunction
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from cydnn.runtime.layouts import Ints
from cydnn.torch import _convolution, _norms
from cydnn.torch._operators import PLAIN, autocast_type, cast, is_transformed
from cydnn.torch._running import TORCH

# A call's input, weight and bias; and the name of its kind, followed by its other arguments.
Bound = tuple[tuple[Any, Any, Any], tuple[Any, ...]]
ATTRIBUTE = "_cydnn_switch"


def _frozen(value: object) -> object:
    return tuple(value) if isinstance(value, (tuple, list)) else value


def _conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: object = 1,
    padding: object = 0,
    dilation: object = 1,
    groups: int = 1,
) -> Bound:
    return (input, weight, bias), ("conv", _frozen(stride), _frozen(padding), _frozen(dilation), groups)


def _conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: object = 1,
    padding: object = 0,
    output_padding: object = 0,
    groups: int = 1,
    dilation: object = 1,
) -> Bound:
    tensors, arguments = _conv(input, weight, bias, stride, padding, dilation, groups)
    return tensors, (*arguments, _frozen(output_padding))


def _layer_norm(
    input: Tensor,
    normalized_shape: object,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Bound:
    return (input, weight, bias), ("layer", _frozen(normalized_shape), eps)


def _rms_norm(
    input: Tensor, normalized_shape: object, weight: Tensor | None = None, eps: float | None = None
) -> Bound:
    return (input, weight, None), ("rms", _frozen(normalized_shape), eps)


# For each function of PyTorch's that can be switched, one of the same parameters.
BINDERS: dict[Any, Callable[..., Bound]] = {
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), _conv),
    **dict.fromkeys(
        (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d), _conv_transpose
    ),
    **dict.fromkeys((functional.layer_norm, torch.layer_norm), _layer_norm),
    **dict.fromkeys((functional.rms_norm, torch.rms_norm), _rms_norm),
}


class Call(NamedTuple):
    """All that tells a call from another, but for its tensors' values."""

    arguments: tuple[Any, ...]
    device: torch.device
    autocast: torch.dtype | None
    input: tuple[Any, ...]  # its shape, strides and type
    weight: tuple[Any, ...] | None
    bias: tuple[Any, ...] | None


def are_ordinary(tensors: Sequence[Any]) -> bool:
    """Whether a call's tensors are of PyTorch's own classes, and its input has one shape."""
    x, w, b = tensors
    return type(x) in PLAIN and type(w) in PLAIN and type(b) in PLAIN and not x.is_nested


def call_of(tensors: Sequence[Any], arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A `Call` as a plain tuple, which is quicker to make."""
    x, w, b = tensors
    return (
        arguments,
        x.device,
        autocast_type(x),
        (x.shape, x.stride(), x.dtype),
        None if w is None else (w.shape, w.stride(), w.dtype),
        None if b is None else (b.shape, b.stride(), b.dtype),
    )


class Outcome(NamedTuple):
    """The seconds of PyTorch and of cydnn, on the device and on the host, and cydnn's way."""

    theirs: float | None = None
    ours: float | None = None
    their_host: float = 0.0
    our_host: float = 0.0
    way: str = ""

    @property
    def added_host(self) -> float:
        return self.our_host - self.their_host


@dataclass
class Case:
    """A call that a module was seen to make, and how each of its directions is to run."""

    call: Call
    needs: tuple[bool, ...]  # whether each tensor needed a gradient
    settings: Any  # those of the operator, with the ways; or None if it does not take the call
    border: Ints
    dtype: torch.dtype | None  # to which autocast converts the tensors
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    refusal: str = ""  # why it stays PyTorch's, if not for its speed
    is_pinned: bool = False

    @property
    def is_convolution(self) -> bool:
        return bool(self.call.arguments[0] == "conv")

    @property
    def ways(self) -> dict[str, str]:
        if self.settings is None:
            return {}
        count = 3 if self.is_convolution else 2
        return dict(zip(self.settings._fields[-count:], self.settings[-count:], strict=True))

    @property
    def is_switched(self) -> bool:
        return any(way != TORCH for way in self.ways.values())

    def run(self, tensors: Sequence[Any]) -> Tensor:
        tensors = cast(tensors, self.dtype)
        if self.is_convolution:
            return _convolution.convolve(tensors, self.settings, self.border)
        return _norms.normalize(tensors, self.settings)


class Intercepting(TorchFunctionMode):  # type: ignore[misc]
    """Shows `handler` each call of a function in `BINDERS`. If it gives None, PyTorch runs the call."""

    def __init__(self, handler: Callable[..., Tensor | None]) -> None:
        super().__init__()
        self.handler = handler

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in BINDERS:
            result = self.handler(*BINDERS[function](*args, **kwargs))
            if result is not None:
                return result
        return function(*args, **kwargs)


def _is_watched() -> bool:
    """Whether a tracer or another's mode, such as a counter of FLOPs, expects PyTorch's functions."""
    if torch._C._is_tracing() or torch._C._len_torch_dispatch_stack():
        return True
    if not torch._C._len_torch_function_stack():
        return False
    modes = _get_current_function_mode_stack()
    return not all(isinstance(mode, (Intercepting, DeviceContext)) for mode in modes)


_STOCK_CLASSES = {
    nn.Conv1d: "conv1d",
    nn.Conv2d: "conv2d",
    nn.Conv3d: "conv3d",
    nn.LayerNorm: "layer_norm",
    nn.RMSNorm: "rms_norm",
}
# The methods that PyTorch wrote for them. Some libraries put their own in these classes.
_STOCK_METHODS = {
    method: function
    for cls, function in _STOCK_CLASSES.items()
    for method in (cls.forward, getattr(cls, "_conv_forward", None))
    if isfunction(method) and method.__globals__["__name__"] == cls.__module__
}


def stock_function(module: nn.Module) -> str | None:
    """The name in `torch.nn.functional` that the class's `forward` calls, with nothing around it."""
    cls = type(module)
    function = _STOCK_METHODS.get(cls.forward)
    if function in (None, "layer_norm", "rms_norm"):
        return function
    is_stock = cls._conv_forward in _STOCK_METHODS and "_conv_forward" not in module.__dict__
    return function if is_stock and module.padding_mode == "zeros" else None


def own_forward(module: nn.Module) -> Any:
    """A `forward` that someone else has put on the instance."""
    forward = vars(module).get("forward")
    return forward.args[1] if _is_ours(forward) else forward


def _is_ours(forward: object) -> bool:
    return isinstance(forward, partial) and isinstance(getattr(forward.func, "__self__", None), Switch)


class Switch:
    """A module's cases. If cydnn runs a part of any, this stands in for the module's `forward`.

    The module keeps its class, and this holds only what can be copied and pickled with it.
    """

    def __init__(self, cases: list[Case]) -> None:
        self.cases = cases
        self.switched: dict[tuple[Any, ...], Case] = {}
        self.compiled: list[Case] = []

    def install(self, module: nn.Module) -> None:
        """Put it on the module, or bring it up to date with its cases."""
        self.remove(module)
        setattr(module, ATTRIBUTE, self)
        self.switched = {tuple(case.call): case for case in self.cases if case.is_switched}
        # A compiler fuses a norm with its neighbours, which the trial has not timed.
        self.compiled = [
            case for case in self.switched.values() if case.is_convolution or case.is_pinned
        ]
        if self.switched:
            self._stand_in(module)

    def _stand_in(self, module: nn.Module) -> None:
        module.forward = partial(self.forward, module, own_forward(module))
        module._replicate_for_data_parallel = partial(self._replicate, module)

    def _replicate(self, module: nn.Module) -> nn.Module:
        """`DataParallel` copies a module's attributes, and the copy must run on its own weights."""
        replica = type(module)._replicate_for_data_parallel(module)
        self._stand_in(replica)
        return replica

    def remove(self, module: nn.Module) -> None:
        attributes = vars(module)
        attributes.pop(ATTRIBUTE, None)
        self.switched, self.compiled = {}, []  # in case another's `forward` now wraps ours
        if _is_ours(attributes.get("_replicate_for_data_parallel")):
            del attributes["_replicate_for_data_parallel"]
        if _is_ours(attributes.get("forward")):
            attributes["forward"] = own_forward(module)
            if attributes["forward"] is None:
                del attributes["forward"]

    def run(self, tensors: Sequence[Any], arguments: tuple[Any, ...]) -> Tensor | None:
        """A call's result, or None if it is left to PyTorch."""
        if not are_ordinary(tensors):
            return None
        if torch.compiler.is_compiling():
            call = call_of(tensors, arguments)
            for each in self.compiled:
                if call == tuple(each.call):
                    return each.run(tensors)
            return None
        if is_transformed() or _is_watched():
            return None
        case = self.switched.get(call_of(tensors, arguments))
        return None if case is None else case.run(tensors)

    def forward(self, module: nn.Module, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`inner` is the module's `own_forward`. Its methods may change, so each call looks anew."""
        if inner is None:
            function = stock_function(module)
            if function is not None and len(args) == 1 and not kwargs:
                return self._stock_forward(module, function, args[0])
            inner, args = type(module).forward, (module, *args)
        if torch.compiler.is_compiling() and not self.compiled:
            return inner(*args, **kwargs)
        with Intercepting(self.run):
            return inner(*args, **kwargs)

    def _stock_forward(self, module: nn.Module, function: str, x: Tensor) -> Tensor:
        """It needs no interception. Each parameter is read once, since it may be computed."""
        given: tuple[Any, ...]
        if function == "layer_norm":
            given = x, module.normalized_shape, module.weight, module.bias, module.eps
            result = self.run(*_layer_norm(*given))
        elif function == "rms_norm":
            given = x, module.normalized_shape, module.weight, module.eps
            result = self.run(*_rms_norm(*given))
        else:
            settings = module.stride, module.padding, module.dilation, module.groups
            given = x, module.weight, module.bias, *settings
            result = self.run(*_conv(*given))
        return getattr(functional, function)(*given) if result is None else result

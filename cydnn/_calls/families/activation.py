"""The contents of an activation descriptor, its rules and its emulation."""

from __future__ import annotations

from typing import Any, NamedTuple

from cydnn._calls.families.common import Array, check_member
from cydnn._calls.families.common import blend as blend
from cydnn._calls.families.layers import FLOATS, check_alike, check_one_layout, nan_option
from cydnn._calls.families.tensor import Tensor
from cydnn._calls.generated import activation as c
from cydnn._calls.generated import types as t
from cydnn._calls.options import Option
from cydnn.reference import activation as reference
from cydnn.runtime.errors import ArgumentError

MODE = Option(
    "mode", **{word: getattr(t, f"CUDNN_ACTIVATION_{word.upper()}") for word in reference.FORMULAS}
)


class Activation(NamedTuple):
    """An activation's settings."""

    mode: t.cudnnActivationMode_t
    nan_option: t.cudnnNanPropagation_t
    coef: float
    swish_beta: float = 1.0

    @classmethod
    def of(cls, mode: Any, coef: float | None, swish_beta: float, propagate_nan: bool) -> Activation:
        """From the arguments of `ActivationDescriptor`."""
        member = MODE.member(mode)
        if coef is None:
            if member == t.CUDNN_ACTIVATION_CLIPPED_RELU:
                raise ArgumentError(
                    "the clipped ReLU needs its ceiling: pass coef, which is 6 for ReLU6"
                )
            coef = 1.0 if member == t.CUDNN_ACTIVATION_ELU else 0.0
        return cls(member, nan_option(propagate_nan), coef, swish_beta)

    @classmethod
    def read(cls, descriptor: Any) -> Activation:
        swish_beta = c.cudnnGetActivationDescriptorSwishBeta(descriptor)
        return cls(*c.cudnnGetActivationDescriptor(descriptor), swish_beta)

    def write(self, descriptor: Any) -> None:
        c.cudnnSetActivationDescriptorSwishBeta(descriptor, self.swish_beta)
        c.cudnnSetActivationDescriptor(descriptor, self.mode, self.nan_option, self.coef)

    @property
    def formula(self) -> tuple[str, float]:
        """The `mode` and `coef` of `cydnn.reference.activation`."""
        swish = self.mode == t.CUDNN_ACTIVATION_SWISH
        return MODE.word(self.mode), self.swish_beta if swish else self.coef

    def forward(self, x: Array) -> Array:
        """f(x) in float64."""
        return reference.forward(x, *self.formula, propagate_nan=bool(self.nan_option))

    def backward(self, y: Array, dy: Array, x: Array) -> Array:
        """f'(x) * dy in float64."""
        return reference.backward(y, dy, x, *self.formula)

    def check_forward(self, x: Tensor, y: Tensor) -> None:
        self._check_runs_alone()
        check_alike("an activation", (*FLOATS, "int8"), x=x, y=y)

    def check_backward(self, y: Tensor, dy: Tensor, x: Tensor, dx: Tensor) -> None:
        self._check_runs_alone()
        check_alike("an activation's gradient", FLOATS, y=y, dy=dy, x=x, dx=dx)
        check_one_layout(dy=dy, x=x, dx=dx)

    def _check_runs_alone(self) -> None:
        if self.mode == t.CUDNN_ACTIVATION_IDENTITY:
            raise ArgumentError("the identity serves only the fused calls; to copy, use a transform")


def check_settings(mode: int, nan_option: int) -> None:
    check_member("mode", mode, t.cudnnActivationMode_t)
    check_member("reluNanOpt", nan_option, t.cudnnNanPropagation_t)

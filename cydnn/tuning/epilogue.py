"""What follows the sums of a fused convolution, and how our kernels are told of it."""

from __future__ import annotations

from typing import NamedTuple

from cydnn._calls.families.activation import Activation
from cydnn._calls.generated import types as t

IDENTITY = Activation(t.CUDNN_ACTIVATION_IDENTITY, t.CUDNN_NOT_PROPAGATE_NAN, 0.0)
_IN_KERNELS = (
    "identity",
    "sigmoid",
    "relu",
    "tanh",
    "clipped_relu",
    "elu",
    "swish",
)  # as in the source


class Epilogue(NamedTuple):
    """What follows the sums. With no residual, `alpha2` is None."""

    activation: Activation
    alpha1: float
    alpha2: float | None


def kernel_settings(activation: Activation) -> dict[str, int | bool]:
    """The constants that epilogue.cuh needs."""
    mode, _ = activation.formula
    return {"ACTIVATION": _IN_KERNELS.index(mode), "KEEPS_NAN": bool(activation.nan_option)}

"""What follows the sums of a fused convolution, and our kernel for it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from cydnn._calls.families.activation import Activation
from cydnn._calls.generated import types as t
from cydnn._calls.runners import Runner
from cydnn._kernels import packing
from cydnn._kernels.launcher import KernelRunner, Program
from cydnn.runtime.layouts import Layout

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
_DENSE, _SAME, _STRIDED = range(3)  # how the biases of a vector lie, as in common.cuh


class Epilogue(NamedTuple):
    """What follows the sums. With no residual, `alpha2` is None."""

    activation: Activation
    alpha1: float
    alpha2: float | None


def kernel_settings(activation: Activation) -> dict[str, int | bool]:
    """The constants that epilogue.cuh needs."""
    mode, _ = activation.formula
    return {"ACTIVATION": _IN_KERNELS.index(mode), "KEEPS_NAN": bool(activation.nan_option)}


def epilogue_runner(epilogue: Epilogue, y: Layout, device: int) -> Runner:
    """One kernel for all that follows the sums, on (sums, bias, y) or (sums, bias, z, y).

    The arrays are aligned and dense, and the sums hold `alpha1` already.
    """
    activation, residual, channels = epilogue.activation, epilogue.alpha2 or 0.0, y.shape[1]
    adds, plane = bool(residual), y.strides[1] if channels > 1 else y.size
    vector = math.gcd(y.size, packing.VECTOR_BYTES // y.dtype.itemsize)
    if plane % vector == 0:
        biases = _SAME
    else:
        biases = _DENSE if plane == 1 and channels % vector == 0 else _STRIDED

    def in_numpy(addresses: Sequence[int], numbers: Sequence[float]) -> None:
        bias = Layout.packed(y.dtype, (channels, *[1] * len(y.shape[2:]))).at(addresses[1])
        total = y.at(addresses[0]).astype(float) + bias.astype(float)
        if adds:
            total += residual * y.at(addresses[2]).astype(float)
        y.at(addresses[-1])[...] = activation.forward(total)

    settings = {"V": vector, "Element": y.dtype, "BIASES": biases, "RESIDUAL": adds}
    settings |= {"ROUGH": y.dtype.itemsize == 2, **kernel_settings(activation)}
    wide = packing.needs_wide_index(y.size)
    program = Program(
        packing.source("functions.cuh epilogue.cuh epilogue.cu", y.dtype, wide, settings),
        packing.struct([y.size // vector], packing.divider(plane), packing.divider(channels)),
        [packing.blocks(y.size // vector, packing.THREADS)],
        in_numpy,
    )
    return KernelRunner(program, device, 4 if adds else 3, [residual, activation.formula[1]])

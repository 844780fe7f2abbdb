"""Local response normalisation across channels, and its gradient."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cydnn import ops
from cydnn.functional._layouts import by_channel
from cydnn.functional._operation import by_kernels
from cydnn.typing import Array, Out

if TYPE_CHECKING:
    from cydnn.descriptors.handle import Handle


_KERNELS = ops.local_response_norm, ops.local_response_norm_backward
_FORWARD, _BACKWARD = by_kernels("local_response_norm", *_KERNELS, "input", dense=by_channel)


def local_response_norm(
    input: Array,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """x / (k + alpha / size * the sum of x ** 2 over `size` channels) ** beta.

    Parameters
    ----------
    input
        The array (N, C, ...).
    size
        The number of channels in the window, from 1 to 63. It reaches size // 2 channels back, and
        (size - 1) // 2 ahead.
    alpha, beta, k
        The factor, the power and the offset in the formula.
    """
    return _FORWARD(handle, out, (input,), (size, alpha, beta, k))[0]


def local_response_norm_backward(
    grad_output: Array,
    input: Array,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The gradient of `local_response_norm`.

    Parameters
    ----------
    size, alpha, beta, k
        These are as in the forward pass.
    """
    return _BACKWARD(handle, out, (input, grad_output), (size, alpha, beta, k))[0]

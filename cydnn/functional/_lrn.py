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
    """x / (k + alpha / size * the sum of x^2 over `size` channels) ** beta, for input (N, C, ...).

    The window reaches size // 2 channels back, and (size - 1) // 2 ahead. `size` is at most 63.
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
    """The gradient of `local_response_norm`."""
    return _BACKWARD(handle, out, (input, grad_output), (size, alpha, beta, k))[0]

"""Local response normalisation across channels, and its gradient."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from cydnn._kernels import packing
from cydnn._kernels.arrays import calling, check_kind, check_shape, sums_type, target
from cydnn._kernels.copying import dense, is_aligned, writing
from cydnn._kernels.launcher import Program
from cydnn._kernels.symbols import REAL
from cydnn.reference import lrn as reference
from cydnn.runtime.arguments import check_numbers
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.runtime.layouts import Layout, as_int
from cydnn.typing import Array, Out

if TYPE_CHECKING:
    from cydnn.descriptors.handle import Handle

MAX_SIZE = 63  # the window is held in registers


@lru_cache(512)
def _program(x: Layout, size: int, backward: bool, aligned: bool) -> Program:
    images, channels, pixels = *x.shape[:2], math.prod(x.shape[2:])
    channels_last = x.is_packed("NHWC")
    run = 8 if channels_last or x.dtype.itemsize == 8 else 16
    runs = packing.blocks(channels, run)
    settings = {
        "V": run,
        "Element": x.dtype,
        "BEHIND": size // 2,
        "AHEAD": (size - 1) // 2,
        "CHANNELS_LAST": channels_last,
        "VECTORS": channels_last and aligned and channels % run == 0,
        "BACKWARD": backward,
    }

    def in_numpy(addresses: Sequence[int], given: Sequence[float]) -> None:
        # Mirrored, since the reference's even window reaches further ahead, as cuDNN's does.
        *arrays, result = (x.at(address)[:, ::-1] for address in addresses)
        function: Any = reference.backward if backward else reference.forward
        result[...] = function(*arrays[::-1], size, given[0] * size, *given[1:])

    threads = images * pixels * runs
    wide = packing.needs_wide_index(x.size + 2 * MAX_SIZE * pixels)
    return Program(
        packing.source("lrn.cu", sums_type(x.dtype), wide, settings),
        packing.struct((threads, channels), packing.divider(runs), packing.divider(pixels)),
        [packing.blocks(threads, packing.THREADS)],
        in_numpy,
    )


def _run(
    name: str,
    arrays: dict[str, Any],
    size: int,
    settings: tuple[Any, ...],
    out: Out | None,
    handle: Handle | None,
) -> Out:
    with calling(name, handle, **arrays) as (handle, x, *gradient):
        check_kind("input", x, REAL)
        if len(x.shape) < 2 or x.shape[1] >> 30 or not 1 <= as_int(size, "size") <= MAX_SIZE:
            raise ArgumentError(
                f"it takes (N, C, ...) and a size from 1 to {MAX_SIZE}, not {x.shape} and {size}"
            )
        if not all(isinstance(value, numbers.Real) for value in settings):
            raise ArgumentTypeError(f"alpha, beta and k must be numbers, not {settings}")
        check_numbers(alpha=settings[0], beta=settings[1], k=settings[2])
        for dy in gradient:
            check_shape("grad_output", dy, x.shape)
        format = x.format
        to = target(handle, out, x.dtype, x.shape, format)
        read = [dense(handle, part, format, x.dtype) for part in (x, *gradient)]
        with writing(handle, to, x.dtype, format, *read) as result:
            layout = Layout.packed(x.dtype, x.shape, format)
            program = _program(layout, int(size), bool(gradient), is_aligned(*read, result))
            program.run(handle, read, [result], (settings[0] / int(size), *settings[1:]))
        return to.array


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
    """x / (k + alpha / size * the sum of x ** 2 over `size` neighbouring channels) ** beta.

    Parameters
    ----------
    input
        The array (N, C, ...).
    size
        The number of channels in the window, from 1 to 63. As in PyTorch, an even window reaches one
        channel further back than ahead.
    alpha, beta, k
        The factor, the power and the offset in the formula.
    """
    return _run("local_response_norm", {"input": input}, size, (alpha, beta, k), out, handle)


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
    input, size, alpha, beta, k
        These are as in the forward pass.
    """
    arrays = {"input": input, "grad_output": grad_output}
    return _run("local_response_norm_backward", arrays, size, (alpha, beta, k), out, handle)

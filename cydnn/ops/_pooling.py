"""Max pooling with its indices, its gradient, and unpooling, over 1 to 3 spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from cydnn._kernels import packing
from cydnn._kernels.arrays import calling, check_kind, check_shape, new, sums_type, target
from cydnn._kernels.copying import assign, dense, is_aligned, writing
from cydnn._kernels.launcher import Program
from cydnn._kernels.parts import Part, Role
from cydnn._kernels.symbols import REAL, WHOLE
from cydnn.ops._indexing import Indexed
from cydnn.ops._windows import Windows
from cydnn.reference import max_pooling as reference
from cydnn.runtime import devices, faults
from cydnn.runtime.arguments import as_flag
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Ints, Layout, as_ints
from cydnn.typing import Array, IntsLike, Out

if TYPE_CHECKING:
    from cydnn.descriptors.handle import Handle
    from cydnn.runtime.arrays import DeviceArray


@lru_cache(512)
def _program(
    x: Layout, format: str, w: Windows, choice: np.dtype[Any] | None, backward: bool, aligned: bool
) -> Program:
    """A choice of int64 is a position in the image, and any other one in the window.

    The forward pass gives the maxima with positions; or with no type of choice, the maxima alone.
    """
    chooses = choice is not None
    choice = np.dtype(np.uint8) if choice is None else choice
    (images, channels), flat, positions = x.shape[:2], 3 - len(w.sizes), choice == np.int64
    y, chosen = (Layout.packed(t, (images, channels, *w.counts), format) for t in (x.dtype, choice))
    most = 4 if format == "NCHW" else min(packing.VECTOR_BYTES // x.dtype.itemsize, 8) if aligned else 1
    vector = math.gcd(channels, most)
    boxes = tuple(map(packing.blocks, w.sizes, w.stride))
    threads = images * channels // vector * math.prod(boxes if backward else w.counts)
    settings = {
        "V": vector,
        "RUN": math.gcd(w.stride[-1], w.sizes[-1], 2) if aligned else 1,
        "Element": x.dtype,
        "Choice": choice,
        "FLAT": flat,
        "CHANNELS_LAST": format == "NHWC",
        "POSITIONS": bool(positions),
        "CHOICES": chooses,
        "VALUES": bool(positions or not chooses),
        "BACKWARD": backward,
        "ROUGH": False,
        **{name: (1,) * flat + getattr(w, name) for name in ("window", "stride", "dilation")},
        "padding": (0,) * flat + w.padding,
    }
    sizes = channels // vector, *[1] * flat, *w.sizes, *[1] * flat, *w.counts, *[1] * flat, *boxes
    geometry = w.window, w.stride, w.padding, w.dilation

    def in_numpy(addresses: Sequence[int], numbers: Sequence[float]) -> None:
        if backward:
            choices = chosen.at(addresses[1])
            places = choices if positions else reference.positions(choices, w.sizes, *geometry)
            if (wrong := places[(places < 0) | (places >= math.prod(w.sizes))]).size:
                faults.record(devices.CPU, "max_pool_backward", wrong[0], math.prod(w.sizes))
            x.at(addresses[2])[...] = reference.backward(y.at(addresses[0]), places, w.sizes)
            return
        values, taps = reference.choose(x.at(addresses[0]), w.counts, *geometry)
        if chooses:
            places = reference.positions(taps, w.sizes, *geometry) if positions else taps
            chosen.at(addresses[1])[...] = places
        if positions or not chooses:
            y.at(addresses[-1])[...] = values

    wide = packing.needs_wide_index(x.size, y.size)
    counts = threads, channels, math.prod(w.sizes), math.prod(w.counts)
    return Program(
        packing.source("functions.cuh pooling.cu", sums_type(x.dtype), wide, settings),
        packing.struct(counts, *map(packing.divider, sizes)),
        [packing.blocks(threads, packing.THREADS)],
        in_numpy,
        reporter="max_pool_backward" if backward and positions else None,
    )


def _launch(
    handle: Handle | None, x: Part, format: str, w: Windows, read: list[Part], written: list[Part]
) -> None:
    choices, backward = (read + written)[1], len(read) == 2
    layout = Layout.packed(x.dtype, x.shape, format)
    program = _program(layout, format, w, choices.dtype, backward, is_aligned(*read, *written))
    program.run(handle, read, written)


def _all_meet(size: int, width: int, step: int, pad: int, gap: int, count: int) -> bool:
    """Whether each window along an axis has a cell in the image."""
    starts = range(-pad, count * step - pad, step)
    steps_over = gap > size and any(start % gap >= size for start in starts[: -(-pad // step)])
    return pad <= gap * (width - 1) and starts[-1] < size and not steps_over


def _windows(
    x: Part,
    window: IntsLike,
    stride: IntsLike | None,
    padding: IntsLike,
    dilation: IntsLike,
    ceil: bool,
) -> Windows:
    check_kind("input", x, REAL)
    if not 3 <= len(x.shape) <= 5:
        raise ArgumentError(f"input must be (N, C) and 1 to 3 spatial axes, not {x.shape}")
    stride = window if stride is None else stride
    w = Windows.of(x.shape[2:], window, stride, padding, dilation, as_flag(ceil, "ceil_mode"))
    axes = zip(w.sizes, w.window, w.stride, w.padding, w.dilation, w.counts, strict=True)
    if not all(_all_meet(*axis) for axis in axes):
        raise ArgumentError(
            f"with a padding of {w.padding} and a dilation of {w.dilation}, some windows of "
            f"{w.window} miss the image {w.sizes}"
        )
    spans = (width * gap for width, gap in zip(w.window, w.dilation, strict=True))
    if max(math.prod(w.window), *w.sizes, *spans) >= 1 << 30:
        raise ArgumentError("a window, and each spatial axis, must have fewer than 2^30 cells")
    return w


def maxima(x: Layout, format: str, window: Ints, stride: Ints, padding: Ints, ceil: bool) -> Program:
    """The program that writes each window's maximum, for dense and aligned arrays in `format`."""
    w = _windows(Part(None, Role(x)), window, stride, padding, 1, ceil)
    return _program(x, format, w, None, False, True)


def max_pool_with_indices(
    input: Array,
    kernel_size: IntsLike,
    stride: IntsLike | None = None,
    padding: IntsLike = 0,
    dilation: IntsLike = 1,
    ceil_mode: bool = False,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray]:
    """Each window's maximum, and its row-major position in the image, as int64.

    Of equal values the first is chosen; of NaNs, the last. Each setting of the window is one int, or
    one for each spatial axis.

    Parameters
    ----------
    input
        The images (N, C, spatial), with 1 to 3 spatial axes.
    kernel_size
        The window's size.
    stride
        The step from one window to the next. By default it is `kernel_size`.
    padding
        The cells added on both sides, which are never chosen.
    dilation
        The step between the cells of a window.
    ceil_mode
        Whether a last window that overhangs the padding counts too.
    """
    with calling("max_pool_with_indices", handle, input=input, out_=out) as (handle, x, _):
        w, format = _windows(x, kernel_size, stride, padding, dilation, ceil_mode), x.format
        to = target(handle, out, x.dtype, (*x.shape[:2], *w.counts), format)
        indices = new(handle, np.int64, to.shape, format)
        with writing(handle, to, x.dtype, format, x) as y:
            _launch(handle, x, format, w, [dense(handle, x, format)], [indices, y])
        return to.array, indices.array


def max_pool_backward(
    grad_output: Array,
    input: Array,
    kernel_size: IntsLike,
    stride: IntsLike | None = None,
    padding: IntsLike = 0,
    dilation: IntsLike = 1,
    ceil_mode: bool = False,
    *,
    indices: Array | None = None,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The gradient of max pooling by its input. It has the same bits on every run.

    Parameters
    ----------
    input, kernel_size, stride, padding, dilation, ceil_mode
        These are as in `max_pool_with_indices`.
    indices
        The positions that the forward pass gave. With them the input's values are not read, and without
        them the maxima are found again.
    """
    arrays = {"input": input, "grad_output": grad_output, "indices_": indices}
    with calling("max_pool_backward", handle, **arrays) as (handle, x, dy, chosen):
        w, format = _windows(x, kernel_size, stride, padding, dilation, ceil_mode), x.format
        check_shape("grad_output", dy, (*x.shape[:2], *w.counts))
        to = target(handle, out, x.dtype, x.shape, format)
        if chosen is None:
            chosen = new(handle, np.uint8 if math.prod(w.window) <= 256 else np.int32, dy.shape, format)
            _launch(handle, x, format, w, [dense(handle, x, format)], [chosen])
        else:
            check_kind("indices", chosen, WHOLE)
            check_shape("indices", chosen, dy.shape)
            chosen = dense(handle, chosen, format, np.int64)
        with writing(handle, to, x.dtype, format, dy, chosen) as dx:
            _launch(handle, x, format, w, [dense(handle, dy, format, x.dtype), chosen], [dx])
        return to.array


_UNPOOL = Indexed("max_unpool", wraps=False)
_UNPOOL_BACKWARD = Indexed("max_unpool_backward", wraps=False)


def _images(dense_images: Part, indices: Part) -> tuple[Part, Part, int, int]:
    """The operands that reach each image's pixels by their row-major position."""
    check_kind("indices", indices, WHOLE)
    _, shape, steps = dense_images.layout
    if len(shape) < 3 or indices.shape[:2] != shape[:2] or len(indices.shape) != len(shape):
        raise ArgumentError(f"indices {indices.shape} and images {shape} must be (N, C, spatial) alike")
    step = shape[1] if not dense_images.layout.is_packed("NCHW") else 1
    table = dense_images.table(shape[:2] + (1,) * len(shape[2:]), steps)
    return table, indices, math.prod(shape[2:]), step


def max_unpool(
    input: Array,
    indices: Array,
    output_size: IntsLike,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """Images of zeros, with each value of `input` at its position.

    Parameters
    ----------
    input, indices
        The maxima (N, C, spatial) and their positions, as `max_pool_with_indices` gives them.
    output_size
        The result's spatial sizes, or its whole shape.
    """
    with calling("max_unpool", handle, input=input, indices=indices) as (handle, x, index):
        check_shape("indices", index, x.shape)
        sizes = as_ints(output_size, "output_size", len(x.shape) - 2)
        shape: Ints = sizes if len(sizes) == len(x.shape) else (*x.shape[:2], *sizes)
        to = target(handle, out, x.dtype, shape, x.format)
        with writing(handle, to, to.dtype, to.format, x, index) as y:
            table, index, pixels, step = _images(y, index)
            assign(handle, y, 0)
            _UNPOOL.write(x, index, pixels, step, out=table, handle=handle)
        return to.array


def max_unpool_backward(
    grad_output: Array, indices: Array, *, out: Out | None = None, handle: Handle | None = None
) -> Out:
    """The gradient of `max_unpool` by its input.

    Parameters
    ----------
    indices
        The positions that `max_unpool` was given.
    """
    arrays = {"grad_output": grad_output, "indices": indices}
    with calling("max_unpool_backward", handle, **arrays) as (handle, dy, index):
        operands = _images(dense(handle, dy, dy.format), index)
        return _UNPOOL_BACKWARD.read(*operands, out=out, handle=handle)

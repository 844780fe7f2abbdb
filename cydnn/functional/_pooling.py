"""Max and average pooling over 1 to 3 axes, and their gradients."""

from __future__ import annotations

from typing import Any

from cydnn import ops
from cydnn._calls.families.pooling import Pooling, check_padding, check_settings
from cydnn._kernels.parts import Part, Role
from cydnn.descriptors.pooling import PoolingDescriptor
from cydnn.functional._layouts import Images
from cydnn.functional._operation import Operation, Recipe
from cydnn.ops._internal import maxima
from cydnn.runtime.layouts import Layout, as_ints


class _Geometry:
    """Pooling of x, which gives y: their layouts and descriptors."""

    def __init__(self, x: Layout, mode: str, window: Any, stride: Any, padding: Any, ceil: Any) -> None:
        given, spatial = len(as_ints(window, "kernel_size", 0)), len(x.shape) - 2
        ndim = given if given > 1 else max(given, spatial)
        images = Images.of("input", x, ndim)
        window, padding = images.each_axis("kernel_size", window), images.each_axis("padding", padding)
        stride = images.each_axis(
            "stride", as_ints(() if stride is None else stride, "stride") or window
        )
        self.batched, self.format = images.batched, images.format
        self.settings, self.ceil = (window, stride, padding), bool(ceil)
        pooling = Pooling.of(window, padding, stride, mode, True, ndim)
        check_settings(pooling.mode, pooling.nan_option, window, stride)
        check_padding(padding)
        x_shape = images.shape("input", x.shape)
        y_shape = pooling.output_shape(x_shape, bool(ceil))
        pooling.check_windows(x_shape, y_shape)
        row = images.for_cudnn
        self.pool = PoolingDescriptor(row(window), row(padding, 0), row(stride), pooling.mode)
        self.x, self.x_desc = images.layout(x_shape), images.tensor(x_shape)
        self.y, self.y_desc = images.layout(y_shape), images.tensor(y_shape)

    def forward(self, handle: Any, x: Any, y: Any) -> None:
        self.pool.forward(handle, self.x_desc, x, self.y_desc, y)


def _average_forward(x: Layout, *settings: Any) -> Recipe:
    g = _Geometry(x, *settings)
    return Recipe(g.forward, [g.x], [g.y])


def _max_forward(x: Layout, *settings: Any) -> Recipe:
    """By a kernel of ours, since cuDNN's maximum is never below the lowest finite number."""
    g = _Geometry(x, *settings)
    batch = Layout.packed(x.dtype, x.shape if g.batched else (1, *x.shape), g.format)
    program, x_role, y_role = maxima(batch, g.format, *g.settings, g.ceil), Role(g.x), Role(g.y)

    def run(handle: Any, x: Any, y: Any) -> None:
        program.run(handle, [Part(x, x_role)], [Part(y, y_role)])

    return Recipe(run, [g.x], [g.y])


def _max_backward(x: Layout, dy: Layout, *settings: Any) -> Recipe:
    g = _Geometry(x, *settings)

    def run(handle: Any, *arrays: Any) -> None:
        x, dy, dx = arrays if g.batched else (Part.of(array, "")[None, ...] for array in arrays)
        ops.max_pool_backward(dy, x, *g.settings, ceil_mode=g.ceil, out=dx, handle=handle)

    return Recipe(run, [g.x, g.y], [g.x])


def _average_backward(x: Layout, dy: Layout, *settings: Any) -> Recipe:
    g = _Geometry(x, *settings)

    def run(handle: Any, _: None, dy: Any, dx: Any) -> None:
        g.pool.backward(handle, None, None, g.y_desc, dy, None, None, g.x_desc, dx)

    return Recipe(run, [None, g.y], [g.x])


def _average(count_include_pad: bool) -> str:
    return "average" if count_include_pad else "average_exclude_padding"


_MAX = Operation("max_pool", _max_forward, "input")
_AVERAGE = Operation("avg_pool", _average_forward, "input")
_MAX_BACKWARD = Operation("max_pool_backward", _max_backward, "input grad_output")
_AVERAGE_BACKWARD = Operation("avg_pool_backward", _average_backward, "input grad_output")


def max_pool(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    *,
    ceil_mode: bool = False,
    out: Any = None,
    handle: Any = None,
) -> Any:
    """The largest value in each window of input (N, C, spatial). NaN is the largest.

    Each size is 1 + (in + 2 padding - kernel_size) / stride, rounded down, or up with `ceil_mode`.
    A stride of None or () is the window. If `kernel_size` names each axis, the input may lack N.
    """
    return _MAX(handle, out, (input,), ("max", kernel_size, stride, padding, ceil_mode))[0]


def max_pool_backward(
    grad_output: Any,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    *,
    ceil_mode: bool = False,
    out: Any = None,
    handle: Any = None,
) -> Any:
    """The gradient of `max_pool`. Of equal maxima, the first takes it, on every run."""
    settings = "max", kernel_size, stride, padding, ceil_mode
    return _MAX_BACKWARD(handle, out, (input, grad_output), settings)[0]


def avg_pool(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    out: Any = None,
    handle: Any = None,
) -> Any:
    """The mean of each window, with shapes as in `max_pool`. The padding counts as zeros, or not."""
    settings = _average(count_include_pad), kernel_size, stride, padding, ceil_mode
    return _AVERAGE(handle, out, (input,), settings)[0]


def avg_pool_backward(
    grad_output: Any,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    out: Any = None,
    handle: Any = None,
) -> Any:
    """The gradient of `avg_pool`. Only the shape and the format of `input` are read."""
    settings = _average(count_include_pad), kernel_size, stride, padding, ceil_mode
    return _AVERAGE_BACKWARD(handle, out, (input, grad_output), settings)[0]

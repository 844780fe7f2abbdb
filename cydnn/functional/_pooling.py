"""Max and average pooling over 1 to 3 axes, and their gradients."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from cydnn import ops
from cydnn._calls.families.pooling import Pooling, check_padding, check_settings
from cydnn._kernels.parts import Part, Role
from cydnn.descriptors.pooling import PoolingDescriptor
from cydnn.functional._batches import Run, in_batches
from cydnn.functional._layouts import Images
from cydnn.functional._operation import Operation, Recipe
from cydnn.ops._internal import maxima
from cydnn.runtime.arguments import each_axis
from cydnn.runtime.layouts import Layout, as_ints
from cydnn.typing import Array, IntsLike, Out

if TYPE_CHECKING:
    from cydnn.descriptors.handle import Handle
    from cydnn.descriptors.tensor import TensorDescriptor


class _Settings(NamedTuple):
    mode: Literal["max", "average", "average_exclude_padding"]
    kernel_size: IntsLike
    stride: IntsLike | None
    padding: IntsLike
    ceil_mode: bool


class _Geometry:
    """Pooling of x, which gives y: their layouts and descriptors."""

    def __init__(self, x: Layout, settings: _Settings) -> None:
        named_axes = len(as_ints(settings.kernel_size, "kernel_size", 0))
        ndim = named_axes if named_axes > 1 else max(named_axes, len(x.shape) - 2)
        images = Images.of("input", x, ndim)
        self.window = window = each_axis(settings.kernel_size, "kernel_size", ndim)
        self.padding = padding = each_axis(settings.padding, "padding", ndim)
        steps = () if settings.stride is None else as_ints(settings.stride, "stride")
        self.stride = stride = each_axis(steps or window, "stride", ndim)
        self.batched, self.format, self.ceil = images.batched, images.format, bool(settings.ceil_mode)
        pooling = Pooling.of(window, padding, stride, settings.mode, True, ndim)
        check_settings(pooling.mode, pooling.nan_option, window, stride)
        check_padding(padding)
        x_shape = images.shape("input", x.shape)
        y_shape = pooling.output_shape(x_shape, self.ceil)
        pooling.check_windows(x_shape, y_shape)
        row = images.for_cudnn
        self.pool = PoolingDescriptor(row(window), row(padding, 0), row(stride), settings.mode)
        self.images, self.shapes, self.count = images, (x_shape, y_shape), x_shape[0]
        self.x, self.y = map(images.layout, self.shapes)

    def descriptors(self, count: int) -> list[TensorDescriptor]:
        """Those of x and y, for so many images."""
        return [self.images.tensor((count, *shape[1:])) for shape in self.shapes]


def _average_forward(x: Layout, settings: _Settings) -> Recipe:
    g = _Geometry(x, settings)

    def run_for(count: int) -> Run:
        x_desc, y_desc = g.descriptors(count)
        return lambda handle, x, y: g.pool.forward(handle, x_desc, x, y_desc, y)

    return Recipe(in_batches(run_for, g.count, {"x": g.x, "y": g.y}), [g.x], [g.y])


def _max_forward(x: Layout, settings: _Settings) -> Recipe:
    """By a kernel of ours, since cuDNN's maximum is never below the lowest finite number."""
    g = _Geometry(x, settings)
    batch = Layout.packed(x.dtype, x.shape if g.batched else (1, *x.shape), g.format)
    program = maxima(batch, g.format, g.window, g.stride, g.padding, g.ceil)
    x_role, y_role = Role(g.x), Role(g.y)

    def run(handle: Handle, x: Array, y: Array) -> None:
        program.run(handle, [Part(x, x_role)], [Part(y, y_role)])

    return Recipe(run, [g.x], [g.y])


def _max_backward(x: Layout, dy: Layout, settings: _Settings) -> Recipe:
    g = _Geometry(x, settings)

    def run(handle: Handle, *arrays: Array) -> None:
        batches: Any = arrays if g.batched else [Part.of(array, "")[None, ...] for array in arrays]
        x, dy, dx = batches
        ops.max_pool_backward(
            dy, x, g.window, g.stride, g.padding, ceil_mode=g.ceil, out=dx, handle=handle
        )

    return Recipe(run, [g.x, g.y], [g.x])


def _average_backward(x: Layout, dy: Layout, settings: _Settings) -> Recipe:
    g = _Geometry(x, settings)

    def run_for(count: int) -> Run:
        x_desc, y_desc = g.descriptors(count)
        return lambda handle, dy, dx: g.pool.backward(
            handle, None, None, y_desc, dy, None, None, x_desc, dx
        )

    spread = in_batches(run_for, g.count, {"dy": g.y, "dx": g.x})

    def run(handle: Handle, _: None, dy: Array, dx: Array) -> None:
        spread(handle, dy, dx)

    return Recipe(run, [None, g.y], [g.x])


def _average(count_include_pad: bool) -> str:
    return "average" if count_include_pad else "average_exclude_padding"


_MAX = Operation("max_pool", _max_forward, "input", fields=_Settings)
_AVERAGE = Operation("avg_pool", _average_forward, "input", fields=_Settings)
_MAX_BACKWARD = Operation("max_pool_backward", _max_backward, "input grad_output", fields=_Settings)
_AVERAGE_BACKWARD = Operation(
    "avg_pool_backward", _average_backward, "input grad_output", fields=_Settings
)


def max_pool(
    input: Array,
    kernel_size: IntsLike,
    stride: IntsLike | None = None,
    padding: IntsLike = 0,
    *,
    ceil_mode: bool = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The largest value in each window of input (N, C, spatial). NaN is the largest.

    Each size is 1 + (in + 2 padding - kernel_size) / stride, rounded down. Each setting of the window
    is one int, or one for each of the 1 to 3 spatial axes.

    Parameters
    ----------
    kernel_size
        The window's size. If it names each axis, the input may lack N.
    stride
        The step from one window to the next. With None or (), it is `kernel_size`.
    padding
        The cells added on both sides, which are never chosen.
    ceil_mode
        Whether the sizes are rounded up instead.
    """
    return _MAX(handle, out, (input,), ("max", kernel_size, stride, padding, ceil_mode))[0]


def max_pool_backward(
    grad_output: Array,
    input: Array,
    kernel_size: IntsLike,
    stride: IntsLike | None = None,
    padding: IntsLike = 0,
    *,
    ceil_mode: bool = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The gradient of `max_pool`. Of equal maxima, the first takes it, on every run.

    Parameters
    ----------
    kernel_size, stride, padding, ceil_mode
        These are as in `max_pool`.
    """
    settings = "max", kernel_size, stride, padding, ceil_mode
    return _MAX_BACKWARD(handle, out, (input, grad_output), settings)[0]


def avg_pool(
    input: Array,
    kernel_size: IntsLike,
    stride: IntsLike | None = None,
    padding: IntsLike = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The mean of each window of input (N, C, spatial).

    Parameters
    ----------
    kernel_size, stride, padding, ceil_mode
        These are as in `max_pool`, and give the same shape.
    count_include_pad
        Whether the padding counts, as zeros. Otherwise the mean is of the cells inside the input.
    """
    settings = _average(count_include_pad), kernel_size, stride, padding, ceil_mode
    return _AVERAGE(handle, out, (input,), settings)[0]


def avg_pool_backward(
    grad_output: Array,
    input: Array,
    kernel_size: IntsLike,
    stride: IntsLike | None = None,
    padding: IntsLike = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The gradient of `avg_pool`. Only the shape and the format of `input` are read.

    Parameters
    ----------
    kernel_size, stride, padding, ceil_mode, count_include_pad
        These are as in `avg_pool`.
    """
    settings = _average(count_include_pad), kernel_size, stride, padding, ceil_mode
    return _AVERAGE_BACKWARD(handle, out, (input, grad_output), settings)[0]

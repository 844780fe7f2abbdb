"""Convolution over 1 to 3 axes, its transpose, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from cydnn import ops
from cydnn._calls.families.convolution import Convolution, check_settings
from cydnn._calls.families.filter import Filter
from cydnn._calls.families.tensor import MAX_ELEMENTS, Tensor
from cydnn._calls.generated import types as t
from cydnn._calls.keys import ByValue
from cydnn._calls.operands import spec
from cydnn._kernels.parts import Part, Role
from cydnn.descriptors.activation import ActivationDescriptor
from cydnn.functional import _planned
from cydnn.functional._activation import ActivationLike, as_activation
from cydnn.functional._layouts import Images, by_channel
from cydnn.functional._operation import MAX_RECIPES, Operation, Recipe, filled
from cydnn.functional._padding import Border, Ends, Padding, ends_of
from cydnn.functional._planned import Planned, Shortcut
from cydnn.runtime.arguments import each_axis, real_type
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Ints, Layout, as_int, as_ints
from cydnn.tuning.convolution import ConvolutionProblem
from cydnn.tuning.epilogue import Epilogue
from cydnn.tuning.fused import FusedConvolutionProblem
from cydnn.typing import Array, IntsLike, MathType, Out

if TYPE_CHECKING:
    from cydnn._calls.generated.types import cudnnMathType_t
    from cydnn.descriptors.handle import Handle
    from cydnn.tuning.problems import Problem


_MODE = t.CUDNN_CROSS_CORRELATION
_add = ops.Formula(lambda images, bias: images + bias, name="add")


class _Axis(NamedTuple):
    stride: int
    dilation: int
    reach: int  # the elements that a window covers
    padding: Ends


@dataclass
class _Settings:
    """What every function here takes, in the order in which each passes it on."""

    stride: IntsLike
    padding: Padding
    dilation: IntsLike
    groups: int
    math_type: MathType | cudnnMathType_t

    def axes(self, w: Ints) -> list[_Axis]:
        """The settings of each spatial axis of the weight."""
        ndim = len(w) - 2
        stride = each_axis(self.stride, "stride", ndim)
        dilation = each_axis(self.dilation, "dilation", ndim)
        check_settings((0,) * ndim, stride, dilation, _MODE, t.CUDNN_DATA_FLOAT)
        reach = tuple(step * (size - 1) + 1 for step, size in zip(dilation, w[2:], strict=True))
        return list(map(_Axis, stride, dilation, reach, ends_of(self.padding, reach, stride)))


@dataclass
class _Forward(_Settings):
    activation: ActivationLike = None


@dataclass
class _Backward(_Settings):
    """Those of a gradient or of the transpose. `size` is that of the result."""

    deterministic: bool
    size: IntsLike
    output_padding: IntsLike = 0


class _Geometry:
    """A convolution of x by w, which gives y: their layouts, and the problem of one direction.

    With a `border`, the problem's x is a copy that has the padding which cuDNN cannot give.
    """

    def __init__(self, images: Images, x: Ints, w: Ints, settings: _Settings, direction: str) -> None:
        axes, dtype, format, row = settings.axes(w), images.dtype, images.format, images.for_cudnn
        stride, dilation = tuple(a.stride for a in axes), tuple(a.dilation for a in axes)
        shares = [a.padding.shared(n, a.reach, a.stride) for a, n in zip(axes, x[2:], strict=True)]
        padding, rest = zip(*shares, strict=True)
        padded = (*x[:2], *(size + sum(ends) for size, ends in zip(x[2:], rest, strict=True)))
        others = settings.groups, _MODE, real_type(dtype), settings.math_type
        given = Convolution.of(padding, stride, dilation, *others, images.ndim)
        y = given.output_shape(padded, w)
        self.x, self.w, self.y = images.layout(x), Layout.packed(dtype, w, format), images.layout(y)
        self.problem = ConvolutionProblem(
            direction,
            given._replace(padding=row(padding, 0), stride=row(stride), dilation=row(dilation)),
            Tensor.of(images.cudnn_shape(padded), dtype, format),
            Filter.of(images.cudnn_shape(w), dtype, format),
            Tensor.of(images.cudnn_shape(y), dtype, format),
        )
        self.border = None
        if padded != x:
            start = (0, 0, *row(tuple(ends.before for ends in rest), 0))
            inner = Layout.packed(dtype, images.cudnn_shape(x), format)
            self.border = Border(inner, self.problem.x.layout, start)

    def padded(self, handle: Handle, x: Array) -> Array:
        return x if self.border is None else self.border.added(handle, x)


def _images(name: str, layout: Layout, w: Ints, w_format: str | None = None) -> Images:
    if not 3 <= len(w) <= 5 or min(w) < 1:
        raise ArgumentError(f"the weight must be (K, C / groups) and 1 to 3 spatial axes, not {w}")
    images = Images.of(name, layout, len(w) - 2)
    # With one channel or one pixel the input has both formats, and the weight decides.
    if w_format == "NHWC" and images.batched and layout.is_packed("NHWC"):
        return images._replace(format="NHWC")
    return images


class _Convolving:
    """The run of a forward convolution, with whatever follows its sums."""

    def __init__(
        self, name: str, g: _Geometry, has_bias: bool, adds: bool, activation: ActivationLike
    ) -> None:
        self.geometry, self.bias = g, Layout.packed(g.w.dtype, g.w.shape[:1])
        function, plain = as_activation(activation), g.problem
        self.zeros = None
        if not has_bias and not adds and function is None:
            self.problem: Problem = plain
            self.planned = Planned(name, plain)
            return
        if not has_bias:
            self.zeros = spec(self.bias)
        contents = (function or ActivationDescriptor("identity")).contents
        bias_shape = (1, *self.bias.shape, *[1] * len(plain.y.shape[2:]))
        bias = Tensor.of(bias_shape, plain.y.data_type, plain.w.format_name)
        epilogue = Epilogue(contents, 1.0, 1.0 if adds else None)
        self.problem = FusedConvolutionProblem(plain, bias, epilogue)
        self.planned = Planned(name, self.problem)

    def __call__(
        self, handle: Handle, x: Array, w: Array, b: Array | None, z: Array | None, y: Array
    ) -> None:
        if self.zeros is not None:
            b = filled(handle, self.zeros, 0)
        added = (array for array in (b, z) if array is not None)
        self.planned(handle, self.geometry.padded(handle, x), w, *added, y)


def _forward(
    name: str, x: Layout, w: Layout, bias: Layout | None, residual: Layout | None, settings: _Forward
) -> Recipe:
    images = _images("input", x, w.shape, w.format)
    g = _Geometry(images, images.shape("input", x.shape), w.shape, settings, "forward")
    run = _Convolving(name, g, bias is not None, residual is not None, settings.activation)
    return Recipe(run, [g.x, g.w, run.bias, g.y], [g.y], in_place=[3])


def _bias_adder(images: Images, shape: Ints) -> Callable[[Handle, Array, Array], object]:
    """cuDNN's call takes the host less time than our kernel, which has no limit of size."""
    each_channel = shape[1], *[1] * images.ndim
    if math.prod(shape) > MAX_ELEMENTS:
        role = Role(Layout.packed(images.dtype, each_channel))
        return lambda handle, bias, y: _add(y, Part(bias, role), out=y, handle=handle)
    bias_desc, y_desc = images.tensor((1, *each_channel)), images.tensor(shape)
    return lambda handle, bias, y: handle.add_tensor(bias_desc, bias, y_desc, y)


def _to_input(name: str, images: Images, x: Ints, w: Layout, settings: _Backward) -> Recipe:
    g = _Geometry(images, x, w.shape, settings, "backward_data")
    planned = Planned(name, g.problem, bool(settings.deterministic))
    add_bias = _bias_adder(images, x)

    def run(handle: Handle, dy: Array, w: Array, b: Array | None, dx: Array) -> None:
        if g.border is None:
            planned(handle, w, dy, dx)
        else:
            planned(handle, w, dy, padded := g.border.empty(handle))
            g.border.crop(handle, padded, dx)
        if b is not None:
            add_bias(handle, b, dx)

    return Recipe(run, [g.y, g.w, Layout.packed(images.dtype, x[1:2])], [g.x])


def _backward_input(name: str, dy: Layout, w: Layout, bias: None, settings: _Backward) -> Recipe:
    images = _images("grad_output", dy, w.shape, w.format)
    return _to_input(name, images, images.shape("input_size", settings.size), w, settings)


def _transpose(name: str, x: Layout, w: Layout, bias: Layout | None, settings: _Backward) -> Recipe:
    images = _images("input", x, w.shape, w.format)
    count, channels, *space = images.shape("input", x.shape)
    axes = settings.axes(w.shape)
    stride = tuple(axis.stride for axis in axes)
    if channels != w.shape[0]:
        raise ArgumentError(
            f"the input has {channels} channels, so the weight must be ({channels}, K / groups, "
            f"window), not {w.shape}"
        )
    least = tuple(
        (n - 1) * a.stride - sum(a.padding) + a.reach for n, a in zip(space, axes, strict=True)
    )
    output_padding = each_axis(settings.output_padding, "output_padding", images.ndim)
    if settings.size is None:
        sizes = tuple(n + more for n, more in zip(least, output_padding, strict=True))
    elif any(output_padding):
        raise ArgumentError("give output_size or output_padding, not both")
    else:
        spatial = as_ints(settings.size, "output_size")[-images.ndim :]
        sizes = each_axis(spatial, "output_size", images.ndim)
    most = tuple(n + step - 1 for n, step in zip(least, stride, strict=True))
    if not all(max(low, 1) <= n <= high for low, n, high in zip(least, sizes, most, strict=True)):
        raise ArgumentError(
            f"the output's size must be positive and from {least} to {most}, not {sizes}; keep "
            f"output_padding below the stride {stride}"
        )
    shape = count, w.shape[1] * as_int(settings.groups, "groups"), *sizes
    return _to_input(name, images, shape, w, settings)


def _backward_weight(
    name: str, x: Layout, dy: Layout, settings: _Backward, x_name: str = "input"
) -> Recipe:
    shape = as_ints(settings.size, "weight_size")
    images = _images(x_name, x, shape)
    g = _Geometry(images, images.shape(x_name, x.shape), shape, settings, "backward_filter")
    planned = Planned(name, g.problem, bool(settings.deterministic))

    def run(handle: Handle, x: Array, dy: Array, dw: Array) -> None:
        planned(handle, g.padded(handle, x), dy, dw)

    return Recipe(run, [g.x, g.y], [g.w])


def _backward_bias(dy: Layout) -> Recipe:
    dy, axes = by_channel(dy, "grad_output"), (0, *range(2, len(dy.shape)))

    def run(handle: Handle, dy: Array, db: Array) -> None:
        ops.sum(dy, axes, out=db, handle=handle)

    return Recipe(run, [dy], [Layout.packed(dy.dtype, dy.shape[1:2])])


def _named(
    name: str, describe: Callable[..., Recipe], required: str, optional: str, fields: type
) -> Operation:
    """An operation whose recipe is told its name, for the errors of its plans."""
    return Operation(name, partial(describe, name), required, optional, fields)


_CONV = _named("conv", _forward, "input weight", "bias residual", _Forward)
_INPUT = _named("conv_backward_input", _backward_input, "grad_output weight", "bias", _Backward)
_WEIGHT = _named("conv_backward_weight", _backward_weight, "input grad_output", "", _Backward)
_BIAS = Operation("conv_backward_bias", _backward_bias, "grad_output")
_TRANSPOSE = _named("conv_transpose", _transpose, "input weight", "bias", _Backward)
_TRANSPOSE_INPUT = _named(
    "conv_transpose_backward_input", _forward, "grad_output weight", "bias residual", _Forward
)
_TRANSPOSE_WEIGHT = _named(
    "conv_transpose_backward_weight",
    partial(_backward_weight, x_name="grad_output"),
    "grad_output input",
    "",
    _Backward,
)


@partial(ByValue, limit=MAX_RECIPES)
def _shortcuts(*key: object) -> Shortcut:
    """From the snapshots of `conv`'s five arrays, and its settings. Plans see to alignment."""
    recipe, inputs, outputs, is_empty = _CONV.prepared(key[:5], key[5:])
    fits = all(slot.fits for slot in (*inputs, *outputs) if slot is not None)
    if not fits or is_empty or recipe.run.geometry.border is not None:
        return Shortcut()
    return Shortcut(recipe.run.planned, outputs[0].dense, recipe.run.zeros)


def conv(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: IntsLike = 1,
    padding: Padding = 0,
    dilation: IntsLike = 1,
    groups: int = 1,
    *,
    activation: ActivationLike | None = None,
    residual: Array | None = None,
    math_type: MathType | cudnnMathType_t = "default",
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """activation(input * weight + bias + residual), where the product is a convolution:

        (x * w)[n, k, i] = sum over c, r of  x[n, c, i * stride + r * dilation - padding] * w[k, c, r]

    `stride`, `padding` and `dilation` each have one value for each spatial axis, or one for all.

    Parameters
    ----------
    input
        The images (N, C, spatial). N may be left out.
    weight
        The filters (K, C / groups, window). They tell whether there are 1, 2 or 3 spatial axes.
    bias
        An optional array (K,).
    stride
        The step from one window to the next.
    padding
        The zeros added on both sides. An axis may have a pair, as in ((top, bottom), (left, right)).
        "valid" adds none, and "same" keeps the size, for a stride of 1.
    dilation
        The step between the cells of a window.
    groups
        The number of equal parts that C and K are split into, each of which is convolved alone.
    activation
        "relu", "relu6", "elu", "sigmoid", "tanh", "silu" or an `ActivationDescriptor`. By default there
        is none.
    residual
        An optional array in the result's shape (N, K, spatial).
    """
    settings = stride, padding, dilation, groups, math_type, activation
    result: Out | None = _planned.conv(_shortcuts, handle, input, weight, bias, residual, out, settings)
    if result is None:
        return _CONV(handle, out, (input, weight, bias, residual), settings)[0]
    return result


def conv_backward_input(
    grad_output: Array,
    weight: Array,
    input_size: IntsLike,
    stride: IntsLike = 1,
    padding: Padding = 0,
    dilation: IntsLike = 1,
    groups: int = 1,
    *,
    deterministic: bool = False,
    math_type: MathType | cudnnMathType_t = "default",
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The gradient of `conv` by its input.

    Parameters
    ----------
    weight, stride, padding, dilation, groups
        These are as in `conv`.
    input_size
        The whole shape of the input, and so of the result.
    """
    settings = stride, padding, dilation, groups, math_type, deterministic, input_size
    return _INPUT(handle, out, (grad_output, weight, None), settings)[0]


def conv_backward_weight(
    grad_output: Array,
    input: Array,
    weight_size: IntsLike,
    stride: IntsLike = 1,
    padding: Padding = 0,
    dilation: IntsLike = 1,
    groups: int = 1,
    *,
    deterministic: bool = False,
    math_type: MathType | cudnnMathType_t = "default",
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The gradient of `conv` by its weight.

    Parameters
    ----------
    weight_size
        The shape (K, C / groups, window) of the weight, and so of the result.
    stride, padding, dilation, groups
        These are as in `conv`.
    """
    settings = stride, padding, dilation, groups, math_type, deterministic, weight_size
    return _WEIGHT(handle, out, (input, grad_output), settings)[0]


def conv_backward_bias(
    grad_output: Array, *, out: Out | None = None, handle: Handle | None = None
) -> Out:
    """The gradient of `conv` or `conv_transpose` by its bias: (N, K, ...) summed to (K,)."""
    return _BIAS(handle, out, (grad_output,))[0]


def conv_transpose(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: IntsLike = 1,
    padding: Padding = 0,
    output_padding: IntsLike = 0,
    groups: int = 1,
    dilation: IntsLike = 1,
    *,
    output_size: IntsLike | None = None,
    deterministic: bool = False,
    math_type: MathType | cudnnMathType_t = "default",
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The transposed convolution, which gives (N, K, spatial):

        y[n, k, i * stride + r * dilation - padding] += x[n, c, i] * w[c, k, r],  from y = bias

    Each size is (in - 1) stride - the padding of both ends + dilation (window - 1) + 1 +
    output_padding.

    Parameters
    ----------
    input
        The images (N, C, spatial). N may be left out.
    weight
        The filters (C, K / groups, window).
    bias
        An optional array (K,).
    stride, padding, groups, dilation
        Those of the `conv` that this is the transpose of. So the padding is cut off the result.
    output_padding
        What is added to each size of the result, at its far end. It must be below the stride.
    output_size
        The result's spatial sizes or its whole shape, in place of `output_padding`.
    """
    settings = stride, padding, dilation, groups, math_type, deterministic, output_size, output_padding
    return _TRANSPOSE(handle, out, (input, weight, bias), settings)[0]


def conv_transpose_backward_input(
    grad_output: Array,
    weight: Array,
    stride: IntsLike = 1,
    padding: Padding = 0,
    dilation: IntsLike = 1,
    groups: int = 1,
    *,
    math_type: MathType | cudnnMathType_t = "default",
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The gradient of `conv_transpose` by its input.

    Parameters
    ----------
    weight, stride, padding, dilation, groups
        These are as in `conv_transpose`.
    """
    settings = stride, padding, dilation, groups, math_type
    return _TRANSPOSE_INPUT(handle, out, (grad_output, weight, None, None), settings)[0]


def conv_transpose_backward_weight(
    grad_output: Array,
    input: Array,
    weight_size: IntsLike,
    stride: IntsLike = 1,
    padding: Padding = 0,
    dilation: IntsLike = 1,
    groups: int = 1,
    *,
    deterministic: bool = False,
    math_type: MathType | cudnnMathType_t = "default",
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The gradient of `conv_transpose` by its weight.

    Parameters
    ----------
    weight_size
        The shape (C, K / groups, window) of the weight, and so of the result.
    stride, padding, dilation, groups
        These are as in `conv_transpose`.
    """
    settings = stride, padding, dilation, groups, math_type, deterministic, weight_size
    return _TRANSPOSE_WEIGHT(handle, out, (grad_output, input), settings)[0]

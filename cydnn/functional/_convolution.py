"""Convolution over 1 to 3 axes, its transpose, and their gradients."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Final, Literal, TypeAlias

from cydnn import ops
from cydnn._calls.families.convolution import Convolution
from cydnn._calls.keys import ByValue
from cydnn._calls.operands import apart, operands, result, spec
from cydnn.descriptors.convolution import ConvolutionDescriptor
from cydnn.functional._activation import ActivationLike, as_activation
from cydnn.functional._layouts import Images, by_channel
from cydnn.functional._operation import MAX_RECIPES, Operation, Recipe, filled
from cydnn.runtime.arguments import each_axis, real_type
from cydnn.runtime.errors import ArgumentError, Error
from cydnn.runtime.layouts import Ints, Layout, as_int, as_ints
from cydnn.typing import Array, IntsLike, MathType, Out

if TYPE_CHECKING:
    from cydnn._calls.extents import Snapshot
    from cydnn._calls.generated.types import cudnnMathType_t
    from cydnn.descriptors.handle import Handle
    from cydnn.descriptors.tensor import TensorDescriptor


Padding: TypeAlias = IntsLike | Literal["valid", "same"]


@dataclass
class _Settings:
    """What every function here takes, in the order in which each passes it on."""

    stride: IntsLike
    padding: Padding
    dilation: IntsLike
    groups: int
    math_type: MathType | cudnnMathType_t

    def resolved(self, w: Ints) -> tuple[Ints, Ints, Ints]:
        """Stride, padding and dilation, with a value for each spatial axis of the weight."""
        ndim = len(w) - 2
        stride = each_axis(self.stride, "stride", ndim)
        dilation = each_axis(self.dilation, "dilation", ndim)
        padding = 0 if self.padding == "valid" else self.padding
        if padding == "same":
            reach = [step * (size - 1) for step, size in zip(dilation, w[2:], strict=True)]
            if max(stride) > 1 or any(total % 2 for total in reach):
                covered = tuple(n + 1 for n in reach)
                raise ArgumentError(
                    f"padding='same' needs a stride of 1 and an odd window, since cuDNN pads both ends "
                    f"alike; the stride is {stride}, and the window covers {covered}"
                )
            padding = [total // 2 for total in reach]
        return stride, each_axis(padding, "padding", ndim), dilation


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
    """A convolution of x by w, which gives y: their layouts and descriptors."""

    def __init__(self, images: Images, x: Ints, w: Ints, settings: _Settings) -> None:
        stride, padding, dilation = settings.resolved(w)
        groups, math_type, sums = settings.groups, settings.math_type, real_type(images.dtype)
        mode: Final = "cross_correlation"
        given = Convolution.of(padding, stride, dilation, groups, mode, sums, math_type, images.ndim)
        y, row = given.output_shape(x, w), images.for_cudnn
        self.conv = ConvolutionDescriptor(
            row(padding, 0), row(stride), row(dilation), groups, mode, sums, math_type
        )
        self.x, self.x_desc = images.layout(x), images.tensor(x)
        self.w, self.w_desc = Layout.packed(images.dtype, w, images.format), images.filter(w)
        self.y, self.y_desc = images.layout(y), images.tensor(y)


def _images(name: str, layout: Layout, w: Ints, w_format: str | None = None) -> Images:
    if not 3 <= len(w) <= 5 or min(w) < 1:
        raise ArgumentError(f"the weight must be (K, C / groups) and 1 to 3 spatial axes, not {w}")
    images = Images.of(name, layout, len(w) - 2)
    # With one channel or one pixel the input has both formats, and the weight decides.
    if w_format == "NHWC" and images.batched and layout.is_packed("NHWC"):
        return images._replace(format="NHWC")
    return images


def _bias(images: Images, channels: int) -> tuple[Layout, TensorDescriptor]:
    return Layout.packed(images.dtype, (channels,)), images.tensor((1, channels, *[1] * images.ndim))


def _forward(
    x: Layout, w: Layout, bias: Layout | None, residual: Layout | None, settings: _Forward
) -> Recipe:
    images = _images("input", x, w.shape, w.format)
    g = _Geometry(images, images.shape("input", x.shape), w.shape, settings)
    (b, b_desc), activation = _bias(images, w.shape[0]), as_activation(settings.activation)
    x_desc, w_desc, y_desc, zeros = g.x_desc, g.w_desc, g.y_desc, spec(b)
    forward, fused = g.conv.forward, g.conv.forward_bias_activation

    def run_plain(handle: Handle, x: Array, w: Array, b: None, z: None, y: Array) -> None:
        forward(handle, x_desc, x, w_desc, w, y_desc, y)

    def run_fused(
        handle: Handle, x: Array, w: Array, b: Array | None, z: Array | None, y: Array
    ) -> None:
        b = filled(handle, zeros, 0) if b is None else b
        fused(handle, x_desc, x, w_desc, w, b_desc, b, y_desc, y, activation=activation, z=z)

    plain = bias is None and residual is None and activation is None
    return Recipe(run_plain if plain else run_fused, [g.x, g.w, b, g.y], [g.y], in_place=[3])


def _to_input(images: Images, x: Ints, w: Layout, settings: _Backward) -> Recipe:
    g, deterministic = _Geometry(images, x, w.shape, settings), bool(settings.deterministic)
    b, b_desc = _bias(images, x[1])

    def run(handle: Handle, dy: Array, w: Array, b: Array | None, dx: Array) -> None:
        arrays = g.w_desc, w, g.y_desc, dy, g.x_desc, dx
        g.conv.backward_data(handle, *arrays, deterministic=deterministic)
        if b is not None:
            handle.add_tensor(b_desc, b, g.x_desc, dx)

    return Recipe(run, [g.y, g.w, b], [g.x])


def _backward_input(dy: Layout, w: Layout, bias: None, settings: _Backward) -> Recipe:
    images = _images("grad_output", dy, w.shape, w.format)
    return _to_input(images, images.shape("input_size", settings.size), w, settings)


def _transpose(x: Layout, w: Layout, bias: Layout | None, settings: _Backward) -> Recipe:
    images = _images("input", x, w.shape, w.format)
    count, channels, *space = images.shape("input", x.shape)
    stride, padding, dilation = settings.resolved(w.shape)
    if channels != w.shape[0]:
        raise ArgumentError(
            f"the input has {channels} channels, so the weight must be ({channels}, K / groups, "
            f"window), not {w.shape}"
        )
    axes = zip(space, w.shape[2:], padding, stride, dilation, strict=True)
    least = tuple((n - 1) * step - 2 * pad + d * (width - 1) + 1 for n, width, pad, step, d in axes)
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
    return _to_input(images, shape, w, settings)


def _backward_weight(x: Layout, dy: Layout, settings: _Backward, name: str = "input") -> Recipe:
    shape, deterministic = as_ints(settings.size, "weight_size"), bool(settings.deterministic)
    images = _images(name, x, shape)
    g = _Geometry(images, images.shape(name, x.shape), shape, settings)

    def run(handle: Handle, x: Array, dy: Array, dw: Array) -> None:
        arrays = g.x_desc, x, g.y_desc, dy, g.w_desc, dw
        g.conv.backward_filter(handle, *arrays, deterministic=deterministic)

    return Recipe(run, [g.x, g.y], [g.w])


def _backward_bias(dy: Layout) -> Recipe:
    dy, axes = by_channel(dy, "grad_output"), (0, *range(2, len(dy.shape)))

    def run(handle: Handle, dy: Array, db: Array) -> None:
        ops.sum(dy, axes, out=db, handle=handle)

    return Recipe(run, [dy], [Layout.packed(dy.dtype, dy.shape[1:2])])


_CONV = Operation("conv", _forward, "input weight", "bias residual", _Forward)
_INPUT = Operation("conv_backward_input", _backward_input, "grad_output weight", "bias", _Backward)
_WEIGHT = Operation("conv_backward_weight", _backward_weight, "input grad_output", fields=_Backward)
_BIAS = Operation("conv_backward_bias", _backward_bias, "grad_output")
_TRANSPOSE = Operation("conv_transpose", _transpose, "input weight", "bias", _Backward)
_TRANSPOSE_INPUT = Operation(
    "conv_transpose_backward_input", _forward, "grad_output weight", "bias residual", _Forward
)
_TRANSPOSE_WEIGHT = Operation(
    "conv_transpose_backward_weight",
    partial(_backward_weight, name="grad_output"),
    "grad_output input",
    fields=_Backward,
)
_NAMES = _CONV.names


@partial(ByValue, limit=MAX_RECIPES)
def _shortcut(*key: object) -> tuple[Callable[..., object] | None, Snapshot]:
    """`conv`'s run, if no array needs a copy, and its result's snapshot. Plans see to alignment."""
    recipe, inputs, outputs, is_empty = _CONV.prepared(key[:5], key[5:])
    fits = all(slot.fits for slot in (*inputs, *outputs) if slot is not None)
    return (recipe.run if fits and not is_empty else None), outputs[0].dense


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
    """activation(input (N, C, spatial) * weight (K, C / groups, window) + bias (K,) + residual).

        (x * w)[n, k, i] = sum over c, r of  x[n, c, i * stride + r * dilation - padding] * w[k, c, r]

    The weight tells whether there are 1, 2 or 3 spatial axes, and the input may lack N. `padding` may
    be "valid" or "same". `activation` is "relu", "relu6", "elu", "sigmoid", "tanh", "silu" or an
    `ActivationDescriptor`. float32 may run as TF32, unless `math_type` is "fma".
    """
    handle, x, w, b, z, y = operands("conv", handle, _NAMES, input, weight, bias, residual, out)
    try:
        run, snapshot = _shortcut(
            x, w, b, z, y, stride, padding, dilation, groups, math_type, activation
        )
    except Error:  # the long way names the mistake
        run = None
    if run is None or not (out is None or apart(out, input, weight, bias, residual)):
        settings = stride, padding, dilation, groups, math_type, activation
        return _CONV(handle, out, (input, weight, bias, residual), settings)[0]
    try:
        if out is None:
            out = result(handle, snapshot)  # type: ignore[assignment]
        run(handle, input, weight, bias, residual, out)
    except Error as error:
        raise error._within("conv") from None
    return out  # type: ignore[return-value]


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
    """The gradient of `conv` by its input, whose shape is `input_size`."""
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
    """The gradient of `conv` by its weight, whose shape is `weight_size`."""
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
    """The transposed convolution of input (N, C, spatial) with weight (C, K / groups, window).

        y[n, k, i * stride + r * dilation - padding] += x[n, c, i] * w[c, k, r],  from y = bias

    Each size is (in - 1) stride - 2 padding + dilation (window - 1) + 1 + output_padding, unless
    `output_size` gives it.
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
    """The gradient of `conv_transpose` by its input."""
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
    """The gradient of `conv_transpose` by its weight, whose shape is `weight_size`."""
    settings = stride, padding, dilation, groups, math_type, deterministic, weight_size
    return _TRANSPOSE_WEIGHT(handle, out, (grad_output, input), settings)[0]

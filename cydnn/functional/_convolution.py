"""Convolution over 1 to 3 axes, its transpose, and their gradients."""

from __future__ import annotations

from functools import partial
from typing import Any

from cydnn import ops
from cydnn._calls.families.convolution import Convolution
from cydnn._calls.keys import ByValue
from cydnn._calls.operands import apart, operands, result, spec
from cydnn.descriptors.convolution import ConvolutionDescriptor
from cydnn.functional._activation import as_activation
from cydnn.functional._layouts import Images, by_channel
from cydnn.functional._operation import MAX_RECIPES, Operation, Recipe, filled
from cydnn.runtime.errors import ArgumentError, Error
from cydnn.runtime.layouts import Ints, Layout, as_int, as_ints
from cydnn.typing import ConvolutionMode


class _Geometry:
    """A convolution of x by w, which gives y: their layouts and descriptors."""

    def __init__(self, images: Images, x: Ints, w: Ints, *settings: Any) -> None:
        padding, stride, dilation, groups, math_type = _resolved(images, w, *settings)
        compute_type = "float64" if images.dtype == "float64" else "float32"
        mode: ConvolutionMode = "cross_correlation"
        rest = groups, mode, compute_type, math_type
        y = Convolution.of(padding, stride, dilation, *rest, images.ndim).output_shape(x, w)
        row = images.for_cudnn
        self.conv = ConvolutionDescriptor(row(padding, 0), row(stride), row(dilation), *rest)
        self.x, self.x_desc = images.layout(x), images.tensor(x)
        self.w, self.w_desc = Layout.packed(images.dtype, w, images.format), images.filter(w)
        self.y, self.y_desc = images.layout(y), images.tensor(y)


def _resolved(images: Images, w: Ints, stride: Any, padding: Any, dilation: Any, *rest: Any) -> Any:
    """Padding, stride and dilation with a value for each axis."""
    stride, dilation = images.each_axis("stride", stride), images.each_axis("dilation", dilation)
    if padding == "same":
        reach = [step * (size - 1) for step, size in zip(dilation, w[2:], strict=True)]
        if max(stride) > 1 or any(total % 2 for total in reach):
            raise ArgumentError(
                f"padding='same' needs a stride of 1 and an odd window, since cuDNN pads both ends "
                f"alike; the stride is {stride}, and the window covers {tuple(n + 1 for n in reach)}"
            )
        padding = [total // 2 for total in reach]
    return images.each_axis("padding", 0 if padding == "valid" else padding), stride, dilation, *rest


def _images(name: str, layout: Layout, w: Ints, w_format: str | None = None) -> Images:
    if not 3 <= len(w) <= 5 or min(w) < 1:
        raise ArgumentError(f"the weight must be (K, C / groups) and 1 to 3 spatial axes, not {w}")
    images = Images.of(name, layout, len(w) - 2)
    # With one channel or one pixel the input has both formats, and the weight decides.
    if w_format == "NHWC" and images.batched and layout.is_packed("NHWC"):
        return images._replace(format="NHWC")
    return images


def _bias(images: Images, channels: int) -> tuple[Layout, Any]:
    return Layout.packed(images.dtype, (channels,)), images.tensor((1, channels, *[1] * images.ndim))


def _forward(x: Layout, w: Layout, bias: Any, residual: Any, activation: Any, *settings: Any) -> Recipe:
    images = _images("input", x, w.shape, w.format)
    g = _Geometry(images, images.shape("input", x.shape), w.shape, *settings)
    (b, b_desc), activation = _bias(images, w.shape[0]), as_activation(activation)
    x_desc, w_desc, y_desc, zeros = g.x_desc, g.w_desc, g.y_desc, spec(b)
    forward, fused = g.conv.forward, g.conv.forward_bias_activation

    def run_plain(handle: Any, x: Any, w: Any, b: Any, z: Any, y: Any) -> None:
        forward(handle, x_desc, x, w_desc, w, y_desc, y)

    def run_fused(handle: Any, x: Any, w: Any, b: Any, z: Any, y: Any) -> None:
        b = filled(handle, zeros, 0) if b is None else b
        fused(handle, x_desc, x, w_desc, w, b_desc, b, y_desc, y, activation=activation, z=z)

    plain = bias is None and residual is None and activation is None
    return Recipe(run_plain if plain else run_fused, [g.x, g.w, b, g.y], [g.y], in_place=[3])


def _to_input(images: Images, x: Ints, w: Layout, deterministic: Any, *settings: Any) -> Recipe:
    g = _Geometry(images, x, w.shape, *settings)
    b, b_desc = _bias(images, x[1])

    def run(handle: Any, dy: Any, w: Any, b: Any, dx: Any) -> None:
        arrays = g.w_desc, w, g.y_desc, dy, g.x_desc, dx
        g.conv.backward_data(handle, *arrays, deterministic=bool(deterministic))
        if b is not None:
            handle.add_tensor(b_desc, b, g.x_desc, dx)

    return Recipe(run, [g.y, g.w, b], [g.x])


def _backward_input(dy: Layout, w: Layout, _: None, size: Any, *settings: Any) -> Recipe:
    images = _images("grad_output", dy, w.shape, w.format)
    return _to_input(images, images.shape("input_size", size), w, *settings)


def _transpose(
    x: Layout, w: Layout, _: Any, extra: Any, size: Any, sure: Any, *settings: Any
) -> Recipe:
    images = _images("input", x, w.shape, w.format)
    count, channels, *space = images.shape("input", x.shape)
    padding, stride, dilation, groups, _ = _resolved(images, w.shape, *settings)
    if channels != w.shape[0]:
        raise ArgumentError(
            f"the input has {channels} channels, so the weight must be ({channels}, K / groups, "
            f"window), not {w.shape}"
        )
    axes = zip(space, w.shape[2:], padding, stride, dilation, strict=True)
    least = tuple((n - 1) * step - 2 * pad + d * (width - 1) + 1 for n, width, pad, step, d in axes)
    extra = images.each_axis("output_padding", extra)
    sizes = tuple(map(sum, zip(least, extra, strict=True)))
    if size is not None:
        if any(extra):
            raise ArgumentError("give output_size or output_padding, not both")
        sizes = images.each_axis("output_size", as_ints(size, "output_size")[-images.ndim :])
    most = tuple(n + step - 1 for n, step in zip(least, stride, strict=True))
    if not all(max(low, 1) <= n <= high for low, n, high in zip(least, sizes, most, strict=True)):
        raise ArgumentError(
            f"the output's size must be positive and from {least} to {most}, not {sizes}; keep "
            f"output_padding below the stride {stride}"
        )
    shape = count, w.shape[1] * as_int(groups, "groups"), *sizes
    return _to_input(images, shape, w, sure, *settings)


def _backward_weight(name: str, x: Layout, dy: Layout, size: Any, sure: Any, *settings: Any) -> Recipe:
    shape = as_ints(size, "weight_size")
    images = _images(name, x, shape)
    g = _Geometry(images, images.shape(name, x.shape), shape, *settings)

    def run(handle: Any, x: Any, dy: Any, dw: Any) -> None:
        arrays = g.x_desc, x, g.y_desc, dy, g.w_desc, dw
        g.conv.backward_filter(handle, *arrays, deterministic=bool(sure))

    return Recipe(run, [g.x, g.y], [g.w])


def _backward_bias(dy: Layout) -> Recipe:
    dy, axes = by_channel("grad_output", dy)[0], (0, *range(2, len(dy.shape)))

    def run(handle: Any, dy: Any, db: Any) -> None:
        ops.sum(dy, axes, out=db, handle=handle)

    return Recipe(run, [dy], [Layout.packed(dy.dtype, dy.shape[1:2])])


_CONV = Operation("conv", _forward, "input weight", "bias residual")
_INPUT = Operation("conv_backward_input", _backward_input, "grad_output weight", "bias")
_WEIGHT = Operation("conv_backward_weight", partial(_backward_weight, "input"), "input grad_output")
_BIAS = Operation("conv_backward_bias", _backward_bias, "grad_output")
_TRANSPOSE = Operation("conv_transpose", _transpose, "input weight", "bias")
_TRANSPOSE_INPUT = Operation("conv_transpose_backward_input", _forward, "grad_output weight", "bias z")
_TRANSPOSE_WEIGHT = Operation(
    "conv_transpose_backward_weight", partial(_backward_weight, "grad_output"), "grad_output input"
)
_NAMES = _CONV.names


@partial(ByValue, limit=MAX_RECIPES)
def _shortcut(*key: Any) -> Any:
    """`conv`'s run, if no array needs a copy, and its result's snapshot. Plans see to alignment."""
    recipe, inputs, outputs, is_empty = _CONV.prepared(key[:5], key[5:])
    fits = all(slot.fits for slot in (*inputs, *outputs) if slot is not None)
    return (recipe.run if fits and not is_empty else None), outputs[0].dense


def conv(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    activation: Any = None,
    residual: Any = None,
    math_type: Any = "default",
    out: Any = None,
    handle: Any = None,
) -> Any:
    """activation(input (N, C, spatial) * weight (K, C / groups, window) + bias (K,) + residual).

        (x * w)[n, k, i] = sum over c, r of  x[n, c, i * stride + r * dilation - padding] * w[k, c, r]

    The weight tells whether there are 1, 2 or 3 spatial axes, and the input may lack N. `padding` may
    be "valid" or "same". `activation` is "relu", "relu6", "elu", "sigmoid", "tanh", "silu" or an
    `ActivationDescriptor`. float32 may run as TF32, unless `math_type` is "fma".
    """
    handle, x, w, b, z, y = operands("conv", handle, _NAMES, input, weight, bias, residual, out)
    try:
        run, snapshot = _shortcut(
            x, w, b, z, y, activation, stride, padding, dilation, groups, math_type
        )
    except Error:  # the long way names the mistake
        run = None
    if run is None or not (out is None or apart(out, input, weight, bias, residual)):
        settings = activation, stride, padding, dilation, groups, math_type
        return _CONV(handle, out, (input, weight, bias, residual), settings)[0]
    try:
        if out is None:
            out = result(handle, snapshot)
        run(handle, input, weight, bias, residual, out)
    except Error as error:
        raise error._within("conv") from None
    return out


def conv_backward_input(
    grad_output: Any,
    weight: Any,
    input_size: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    deterministic: bool = False,
    math_type: Any = "default",
    out: Any = None,
    handle: Any = None,
) -> Any:
    """The gradient of `conv` by its input, whose shape is `input_size`."""
    settings = input_size, deterministic, stride, padding, dilation, groups, math_type
    return _INPUT(handle, out, (grad_output, weight, None), settings)[0]


def conv_backward_weight(
    grad_output: Any,
    input: Any,
    weight_size: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    deterministic: bool = False,
    math_type: Any = "default",
    out: Any = None,
    handle: Any = None,
) -> Any:
    """The gradient of `conv` by its weight, whose shape is `weight_size`."""
    settings = weight_size, deterministic, stride, padding, dilation, groups, math_type
    return _WEIGHT(handle, out, (input, grad_output), settings)[0]


def conv_backward_bias(grad_output: Any, *, out: Any = None, handle: Any = None) -> Any:
    """The gradient of `conv` or `conv_transpose` by its bias: (N, K, ...) summed to (K,)."""
    return _BIAS(handle, out, (grad_output,))[0]


def conv_transpose(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    *,
    output_size: Any = None,
    deterministic: bool = False,
    math_type: Any = "default",
    out: Any = None,
    handle: Any = None,
) -> Any:
    """The transposed convolution of input (N, C, spatial) with weight (C, K / groups, window).

        y[n, k, i * stride + r * dilation - padding] += x[n, c, i] * w[c, k, r],  from y = bias

    Each size is (in - 1) stride - 2 padding + dilation (window - 1) + 1 + output_padding, unless
    `output_size` gives it.
    """
    settings = output_padding, output_size, deterministic, stride, padding, dilation, groups, math_type
    return _TRANSPOSE(handle, out, (input, weight, bias), settings)[0]


def conv_transpose_backward_input(
    grad_output: Any,
    weight: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    math_type: Any = "default",
    out: Any = None,
    handle: Any = None,
) -> Any:
    """The gradient of `conv_transpose` by its input."""
    settings = None, stride, padding, dilation, groups, math_type
    return _TRANSPOSE_INPUT(handle, out, (grad_output, weight, None, None), settings)[0]


def conv_transpose_backward_weight(
    grad_output: Any,
    input: Any,
    weight_size: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    deterministic: bool = False,
    math_type: Any = "default",
    out: Any = None,
    handle: Any = None,
) -> Any:
    """The gradient of `conv_transpose` by its weight, whose shape is `weight_size`."""
    settings = weight_size, deterministic, stride, padding, dilation, groups, math_type
    return _TRANSPOSE_WEIGHT(handle, out, (grad_output, input), settings)[0]

"""The backend's operations in NumPy, from the records of their descriptors.

cuDNN has finalised each of them, so it has checked their attributes and most of their shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cydnn._calls.failures import not_supported
from cydnn._calls.families.arithmetic import REDUCTION
from cydnn._calls.families.backend_records import Record
from cydnn._calls.families.common import Array
from cydnn._calls.generated import types as t
from cydnn._calls.options import Option
from cydnn.reference import arithmetic, convolution, norms, pointwise, pooling, sdpa
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Ints, Layout


def _pointwise_mode(word: str) -> t.cudnnPointwiseMode_t:
    name = f"CUDNN_POINTWISE_{word.upper().replace('_BACKWARD', '_BWD')}"
    has_backward = f"{word}_backward" in pointwise.FORMULAS
    return t.cudnnPointwiseMode_t[f"{name}_FWD" if has_backward else name]


POINTWISE = Option("mode", **{word: _pointwise_mode(word) for word in pointwise.FORMULAS})
RESAMPLE = Option(
    "mode",
    max=t.CUDNN_RESAMPLE_MAXPOOL,
    average=t.CUDNN_RESAMPLE_AVGPOOL_INCLUDE_PADDING,
    average_exclude_padding=t.CUDNN_RESAMPLE_AVGPOOL_EXCLUDE_PADDING,
)
NORM = Option(
    "mode",
    layer=t.CUDNN_LAYER_NORM,
    rms=t.CUDNN_RMS_NORM,
    instance=t.CUDNN_INSTANCE_NORM,
    batch=t.CUDNN_BATCH_NORM,
)


class Computation(NamedTuple):
    """An operation's tensors by their attributes, and a function from its inputs to its outputs.

    The function gets float64 arrays, and None for an input that is not set. Each output becomes
    `result + beta * output`. `settings` are the other attributes that it takes account of.
    """

    inputs: str
    outputs: str
    compute: Callable[..., Sequence[Array]]
    settings: str = ""
    beta: float = 0


def unsupported(record: Record, key: str, detail: str = "") -> Exception:
    """The error for an attribute that the reference device has no arithmetic for."""
    return not_supported(f"{record.name_of(key)}{detail} is not supported on the reference device")


def shape_of(tensor: Record) -> Ints:
    return tuple(tensor.all("dimensions"))


def statistics_of(mode: str, x: Ints, scale: Ints) -> tuple[Ints, Ints]:
    """The axes that a normalisation averages over, and the shape of its statistics."""
    if mode in ("layer", "rms"):
        aligned = enumerate(scale, len(x) - len(scale))
        first = next((axis for axis, size in aligned if size > 1 and axis >= 0), len(x) - 1)
        axes, wanted = tuple(range(first, len(x))), (1,) * first + x[first:]
    else:
        space = tuple(range(2, len(x)))
        axes = (0, *space) if mode == "batch" else space
        wanted = (1, *x[1:2], *[1] * (len(x) - 2))
    if scale != wanted or not axes:
        raise ArgumentError(f"{mode} normalisation of {x} takes a scale such as {wanted}, not {scale}")
    return axes, tuple(1 if axis in axes else size for axis, size in enumerate(x))


def _word(record: Record, key: str, option: Option) -> str:
    word = option.word(record.one(key))
    if word not in option.members:
        raise unsupported(record, key, f" of {word}")
    return word


def _convolution(operation: Record) -> Computation:
    """The groups come from the channels. The padding may differ at the two ends of an axis."""
    conv, alpha = operation.one("conv_desc"), operation.one("alpha", 1)
    x_shape, w_shape = (shape_of(operation.one(name) or operation.one(f"d{name}")) for name in "xw")
    margins = [(0, 0), (0, 0), *zip(conv.all("pre_paddings"), conv.all("post_paddings"), strict=True)]
    geometry = {
        "stride": conv.all("filter_strides"),
        "dilation": conv.all("dilations"),
        "groups": x_shape[1] // w_shape[1],
        "flip": conv.one("conv_mode") == t.CUDNN_CONVOLUTION,
    }

    def forward(x: Array, w: Array) -> list[Array]:
        return [alpha * convolution.forward(np.pad(x, margins), w, **geometry)]

    def backward_data(w: Array, dy: Array) -> list[Array]:
        axes = list(zip(x_shape, margins, strict=True))
        padded = convolution.backward_data(w, dy, [size + sum(ends) for size, ends in axes], **geometry)
        return [alpha * padded[tuple(slice(before, before + size) for size, (before, _) in axes)]]

    def backward_filter(x: Array, dy: Array) -> list[Array]:
        return [alpha * convolution.backward_filter(np.pad(x, margins), dy, w_shape, **geometry)]

    settings, beta = "conv_desc alpha beta", operation.one("beta", 0)
    if operation.one("dx"):
        return Computation("w dy", "dx", backward_data, settings, beta)
    if operation.one("dw"):
        return Computation("x dy", "dw", backward_filter, settings, beta)
    return Computation("x w", "y", forward, settings, beta)


def _for_each_head(x: Array, heads: int) -> Array:
    """In attention, several heads of the queries may share one of the keys."""
    is_shared = x.ndim == 4 and 1 < x.shape[1] < heads
    return np.repeat(x, heads // x.shape[1], 1) if is_shared else x


def _matmul(operation: Record) -> Computation:
    heads = shape_of(operation.one("cdesc"))[1]

    def compute(a: Array, b: Array) -> list[Array]:
        return [_for_each_head(a, heads) @ _for_each_head(b, heads)]

    return Computation("adesc bdesc", "cdesc", compute, "desc")


def _pointwise(operation: Record) -> Computation:
    """alpha1 scales the first input, and alpha2 the second."""
    function, others = operation.one("pw_descriptor"), "pw_descriptor alpha1 alpha2"
    if function.one("mode") == t.CUDNN_POINTWISE_GEN_INDEX:
        axis = function.one("axis")
        return Computation("xdesc", "ydesc", lambda x: [np.indices(x.shape)[axis]], others)
    mode = _word(function, "mode", POINTWISE)
    family = mode.removesuffix("_backward")
    settings = {
        key.removeprefix(f"{family}_").replace("lower_clip_slope", "slope"): values[0]
        for key, values in function.attributes.items()
        if key.startswith(f"{family}_")
    }
    scales = operation.one("alpha1", 1), operation.one("alpha2", 1), 1

    def compute(*inputs: Array | None) -> list[Array]:
        scaled = [scale * x for scale, x in zip(scales, inputs, strict=False) if x is not None]
        return [pointwise.FORMULAS[mode](*scaled, **settings)]

    if family != mode:
        return Computation("dydesc xdesc", "dxdesc", compute, others)
    return Computation("xdesc bdesc tdesc", "ydesc", compute, others)


def _reduction(operation: Record) -> Computation:
    """An axis of the output may also be a divisor of the input's, as when heads share a key."""
    op, shape = _word(operation.one("desc"), "operator", REDUCTION), shape_of(operation.one("ydesc"))

    def compute(x: Array) -> list[Array]:
        sizes = zip(shape, x.shape, strict=True)
        runs = x.reshape([size for kept, whole in sizes for size in (kept, whole // kept)])
        one_of_each_run = [size for kept in shape for size in (kept, 1)]
        return [arithmetic.reduce(op, runs, one_of_each_run).reshape(shape)]

    return Computation("xdesc", "ydesc", compute, "desc")


def _reshape(operation: Record) -> Computation:
    """Unless it is logical, y is the memory of x under other strides, which may transpose it."""
    before, after = (
        Layout(np.dtype(np.float64), shape_of(tensor), tuple(tensor.all("strides")))
        for tensor in map(operation.one, ("xdesc", "ydesc"))
    )

    def compute(x: Array) -> list[Array]:
        if operation.one("mode") == t.CUDNN_RESHAPE_LOGICAL:
            return [x.reshape(after.shape)]
        memory = np.full(max(before.nbytes, after.nbytes) // 8, np.nan)
        before.at(memory.ctypes.data)[...] = x
        return [after.at(memory.ctypes.data, memory)]

    return Computation("xdesc", "ydesc", compute, "mode")


def _resample(operation: Record) -> Computation:
    resample, alpha = operation.one("desc"), operation.one("alpha", 1)
    mode, sizes = _word(resample, "mode", RESAMPLE), shape_of(operation.one("ydesc"))[2:]
    padding_mode = t.CUDNN_NEG_INF_PAD if mode == "max" else t.CUDNN_ZERO_PAD
    is_padded = any(pad for key in ("pre_paddings", "post_paddings") for pad, _ in resample.all(key))
    if is_padded and resample.one("padding_mode") != padding_mode:
        raise unsupported(
            resample, "padding_mode", f" other than {padding_mode!r}, for {mode} pooling,"
        )

    def whole_numbers(key: str) -> Ints:
        if any(numerator % denominator for numerator, denominator in resample.all(key)):
            raise unsupported(resample, key, " with a fraction")
        return tuple(numerator // denominator for numerator, denominator in resample.all(key))

    window, padding, stride = map(whole_numbers, ("window_dims", "pre_paddings", "strides"))
    if whole_numbers("post_paddings") != padding:
        raise unsupported(resample, "post_paddings", " other than the padding before")

    def compute(x: Array) -> list[Array]:
        return [alpha * pooling.forward(x, mode, window, padding, stride, sizes=sizes)]

    return Computation("xdesc", "ydesc", compute, "desc alpha beta", operation.one("beta", 0))


def _norm_axes(operation: Record) -> tuple[str, Ints]:
    mode = _word(operation, "mode", NORM)
    if not operation.one("scale_desc"):
        raise unsupported(operation, "scale_desc", ", if it is left out,")
    x, scale = (shape_of(operation.one(key)) for key in ("xdesc", "scale_desc"))
    return mode, statistics_of(mode, x, scale)[0]


def _norm_forward(operation: Record) -> Computation:
    mode, axes = _norm_axes(operation)
    if mode == "batch" and operation.one("phase") == t.CUDNN_NORM_FWD_INFERENCE:
        raise unsupported(operation, "phase", " of inference, for batch normalisation,")

    def compute(x: Array, scale: Array, bias: Array | None, epsilon: Array) -> Sequence[Array]:
        return norms.forward(x, scale, bias, axes, epsilon.item(), centred=mode != "rms")

    inputs, outputs = "xdesc scale_desc bias_desc epsilon_desc", "ydesc mean_desc inv_variance_desc"
    return Computation(inputs, outputs, compute, "mode phase")


def _norm_backward(operation: Record) -> Computation:
    mode, axes = _norm_axes(operation)
    for key in ["inv_variance_desc"] if mode == "rms" else ["inv_variance_desc", "mean_desc"]:
        if not operation.one(key):
            raise unsupported(operation, key, ", if it is left out,")
    inputs = "dydesc xdesc scale_desc mean_desc inv_variance_desc"

    def compute(
        dy: Array, x: Array, scale: Array, mean: Array | None, inverse: Array
    ) -> Sequence[Array]:
        return norms.backward(dy, x, scale, mean, inverse, axes)

    return Computation(inputs, "dxdesc dscale_desc dbias_desc", compute, "mode epsilon_desc")


def _attention(operation: Record) -> Computation:
    def compute(q: Array, k: Array, v: Array, scale: Array | None) -> list[Array]:
        k, v = (_for_each_head(x, q.shape[1]) for x in (k, v))
        o, statistics = sdpa.forward(q, k, v, 1 if scale is None else scale.item())
        return [o, statistics[..., None]]

    return Computation("qdesc kdesc vdesc scaledesc", "odesc statsdesc", compute, "comp_type")


_OPERATIONS: dict[str | None, Callable[[Record], Computation]] = {
    "OPERATION_CONVOLUTION_FORWARD": _convolution,
    "OPERATION_CONVOLUTION_BACKWARD_DATA": _convolution,
    "OPERATION_CONVOLUTION_BACKWARD_FILTER": _convolution,
    "OPERATION_MATMUL": _matmul,
    "OPERATION_POINTWISE": _pointwise,
    "OPERATION_REDUCTION": _reduction,
    "OPERATION_RESHAPE": _reshape,
    "OPERATION_RESAMPLE_FWD": _resample,
    "OPERATION_NORM_FORWARD": _norm_forward,
    "OPERATION_NORM_BACKWARD": _norm_backward,
    "OPERATION_SDPA_FWD": _attention,
}


def computation_of(operation: Record) -> Computation:
    """What a finalised operation computes. An attribute that would be ignored is refused."""
    if operation.kind not in _OPERATIONS:
        raise not_supported(f"a {operation} is not supported on the reference device")
    computation = _OPERATIONS[operation.kind](operation)
    known = f"{computation.inputs} {computation.outputs} {computation.settings}".split()
    for key, values in operation.attributes.items():
        if values and key not in known:
            raise unsupported(operation, key)
    return computation

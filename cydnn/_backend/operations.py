"""The operations of a graph, as immutable values.

Each checks its inputs' shapes and gives its outputs' (`shapes`), makes its backend descriptor
(`lower`), and computes in NumPy (`evaluate`). An absent input, or an unused output, is None.
"""

from __future__ import annotations

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cydnn._backend.attributes import make
from cydnn._backend.tensors import rank_of
from cydnn._calls.families.arithmetic import REDUCTION
from cydnn._calls.families.backend_operations import NORM as NORM
from cydnn._calls.families.backend_operations import POINTWISE as POINTWISE
from cydnn._calls.families.backend_operations import RESAMPLE as RESAMPLE
from cydnn._calls.families.backend_operations import statistics_of as statistics_of
from cydnn._calls.families.convolution import Convolution
from cydnn._calls.families.convolve import DIRECTIONS
from cydnn._calls.generated import types as t
from cydnn.reference import arithmetic, norms, pointwise, pooling
from cydnn.runtime.arguments import real_type
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Ints, Layout

Array = np.ndarray[Any, Any]


class Operation(ABC):
    """One step of a graph."""

    # The fields that a saved search tells it by, beside its class's name if it is `tagged`.
    stored_fields: ClassVar[str] = ""
    tagged: ClassVar[bool] = True
    # Whether a virtual input has the type of its values, as the tensor cores need, or float32.
    typed_inputs: ClassVar[bool] = False
    # The outputs that keep the type that `layouts` gives them even if they are virtual.
    typed_outputs: ClassVar[Ints] = ()

    shapes: Callable[..., Sequence[Ints | None]]
    evaluate: Callable[..., Sequence[Array | None]]

    @property
    def model(self) -> int | None:
        """The input whose type and format the outputs are likely to have, or None for the largest."""
        return 0 if self.typed_inputs else None

    def layouts(self, likely: Any, *inputs: Any) -> Sequence[Layout | None]:
        """Each output's type and strides, from the `likely` ones and the inputs' layouts."""
        return list(likely)

    def flops(self, *inputs: Any) -> int:
        """The multiplications and additions, for an operation that is made of products."""
        return 0

    @abstractmethod
    def lower(self, inputs: Sequence[Any], outputs: Sequence[Any], wide: bool) -> Any:
        """The backend's descriptor, from those of the tensors. If `wide`, it computes in float64."""


def _in_sums_type(layout: Layout) -> Layout:
    return layout._replace(dtype=real_type(layout.dtype))


def _compute_type(wide: bool) -> t.cudnnDataType_t:
    return t.CUDNN_DATA_DOUBLE if wide else t.CUDNN_DATA_FLOAT


def _scalar(value: float, wide: bool) -> Any:
    return float(value) if wide else np.float32(value)


def _broadcast(*shapes: Ints) -> Ints:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ArgumentError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast") from None


def _present(names: str, tensors: Sequence[Any]) -> dict[str, Any]:
    return {name: x for name, x in zip(names.split(), tensors, strict=False) if x is not None}


# For each direction, the descriptor's type and the prefix of its attributes.
_CONVOLUTIONS = {
    "forward": ("OPERATION_CONVOLUTION_FORWARD", "OPERATION_CONVOLUTION_FORWARD"),
    "backward_data": ("OPERATION_CONVOLUTION_BACKWARD_DATA", "OPERATION_CONVOLUTION_BWD_DATA"),
    "backward_filter": ("OPERATION_CONVOLUTION_BACKWARD_FILTER", "OPERATION_CONVOLUTION_BWD_FILTER"),
}


@dataclass(frozen=True)
class Convolve(Operation):
    """One direction of a convolution, whose result has `shape`."""

    direction: str
    conv: Convolution
    shape: Ints
    alpha: float = 1.0
    beta: float = 0.0
    stored_fields, tagged = "direction conv shape alpha beta", False
    typed_inputs = True

    def __str__(self) -> str:
        return "convolution" if self.direction == "forward" else f"convolution_{self.direction}"

    @property
    def model(self) -> int:
        return 1 if self.direction == "backward_data" else 0

    def shapes(self, a: Ints, b: Ints) -> list[Ints]:
        roles = dict(zip(DIRECTIONS[self.direction].roles, (a, b, self.shape), strict=True))
        if (y := self.conv.output_shape(roles["x"], roles["w"])) != roles["y"]:
            raise ArgumentError(
                f"input {roles['x']} and filter {roles['w']} give {y}, not {roles['y']}"
            )
        return [self.shape]

    def flops(self, a: Ints, b: Ints) -> int:
        roles = dict(zip(DIRECTIONS[self.direction].roles, (a, b, self.shape), strict=True))
        return 2 * math.prod(roles["y"]) * math.prod(roles["w"][1:])

    def lower(self, inputs: Sequence[Any], outputs: Sequence[Any], wide: bool) -> Any:
        """The backend takes the groups from the tensors' channels."""
        conv = self.conv
        settings = make(
            "CONVOLUTION",
            comp_type=conv.compute_type,
            conv_mode=conv.mode,
            spatial_dims=len(conv.padding),
            pre_paddings=conv.padding,
            post_paddings=conv.padding,
            dilations=conv.dilation,
            filter_strides=conv.stride,
        )
        return make(
            *_CONVOLUTIONS[self.direction],
            conv_desc=settings,
            alpha=_scalar(self.alpha, wide),
            beta=_scalar(self.beta, wide),
            **dict(zip(DIRECTIONS[self.direction].operands, (*inputs, *outputs), strict=True)),
        )

    def evaluate(self, a: Array, b: Array) -> list[Array]:
        return [self.alpha * DIRECTIONS[self.direction].expected(self.conv, a, b, self.shape)]


@dataclass(frozen=True)
class Matmul(Operation):
    """The products of matrices (..., M, K) and (..., K, N), whose leading axes broadcast."""

    tagged = False
    typed_inputs = True

    def __str__(self) -> str:
        return "matmul"

    def shapes(self, a: Ints, b: Ints) -> list[Ints]:
        if min(len(a), len(b)) < 2 or a[-1] != b[-2]:
            raise ArgumentError(f"the shapes must be (..., M, K) and (..., K, N), not {a} and {b}")
        return [(*_broadcast(a[:-2], b[:-2]), a[-2], b[-1])]

    def layouts(self, likely: list[Layout], *inputs: Layout) -> list[Layout]:
        return [Layout.packed(likely[0].dtype, likely[0].shape)]

    def flops(self, a: Ints, b: Ints) -> int:
        return 2 * math.prod(self.shapes(a, b)[0]) * a[-1]

    def lower(self, inputs: Sequence[Any], outputs: Sequence[Any], wide: bool) -> Any:
        tensors = _present("adesc bdesc cdesc", (*inputs, *outputs))
        return make("OPERATION_MATMUL", desc=make("MATMUL", comp_type=_compute_type(wide)), **tensors)

    def evaluate(self, a: Array, b: Array) -> list[Array]:
        return [a @ b]


_ATTRIBUTES = {"slope": "lower_clip_slope"}


@dataclass(frozen=True)
class Pointwise(Operation):
    """A formula of `cydnn.reference.pointwise`, with those of its settings that are given."""

    mode: str
    settings: tuple[tuple[str, float], ...] = ()
    stored_fields, tagged = "mode settings", False

    def __str__(self) -> str:
        return self.mode

    def layouts(self, likely: list[Layout], *inputs: Layout) -> list[Layout]:
        gives_bool = self.mode.startswith(("cmp_", "logical_"))
        return [likely[0]._replace(dtype=np.dtype(bool))] if gives_bool else likely

    def shapes(self, *inputs: Ints) -> list[Ints]:
        parameters = inspect.signature(pointwise.FORMULAS[self.mode]).parameters.values()
        needed = [p.name for p in parameters if p.default is p.empty]
        known = [p.name for p in parameters if p.default is not p.empty]
        if len(inputs) != len(needed):
            raise ArgumentError(f"it takes ({', '.join(needed)}), not {len(inputs)} tensors")
        if unknown := [name for name, _ in self.settings if name not in known]:
            raise ArgumentError(f"it has no setting {unknown[0]}; it has {', '.join(known) or 'none'}")
        return [_broadcast(*inputs)]

    def lower(self, inputs: Sequence[Any], outputs: Sequence[Any], wide: bool) -> Any:
        settings, family = dict(self.settings), self.mode.removesuffix("_backward")
        scale = {"alpha2": _scalar(settings.pop("scale"), wide)} if "scale" in settings else {}
        descriptor = make(
            "POINTWISE",
            mode=POINTWISE.member(self.mode),
            math_prec=t.CUDNN_DATA_BOOLEAN if family.startswith("logical") else _compute_type(wide),
            **{f"{family}_{_ATTRIBUTES.get(name, name)}": float(x) for name, x in settings.items()},
        )
        if family != self.mode:
            tensors = _present("dydesc xdesc dxdesc", (*inputs, *outputs))
        else:
            tensors = _present("ydesc xdesc bdesc tdesc", (*outputs, *inputs))
        return make("OPERATION_POINTWISE", pw_descriptor=descriptor, **scale, **tensors)

    def evaluate(self, *inputs: Array) -> list[Array]:
        return [pointwise.FORMULAS[self.mode](*inputs, **dict(self.settings))]


@dataclass(frozen=True)
class Reduce(Operation):
    """`op` over `axes`, which stay with a size of 1."""

    op: str
    axes: Ints
    stored_fields, tagged = "op axes", False
    typed_outputs = (0,)

    def __str__(self) -> str:
        return f"reduce {self.op}"

    @property
    def identity(self) -> float:
        """What the output must hold beforehand, since blocks combine their parts into it."""
        return {"mul": 1, "mul_no_zeros": 1, "min": math.inf, "max": -math.inf}.get(self.op, 0)

    def shapes(self, x: Ints) -> list[Ints]:
        return [tuple(1 if axis in self.axes else size for axis, size in enumerate(x))]

    def layouts(self, likely: list[Layout], x: Layout) -> list[Layout]:
        return [_in_sums_type(likely[0])]

    def lower(self, inputs: Sequence[Any], outputs: Sequence[Any], wide: bool) -> Any:
        settings = make("REDUCTION", operator=REDUCTION.member(self.op), comp_type=_compute_type(wide))
        return make("OPERATION_REDUCTION", desc=settings, xdesc=inputs[0], ydesc=outputs[0])

    def evaluate(self, x: Array) -> list[Array]:
        return [arithmetic.reduce(self.op, x, self.shapes(x.shape)[0])]


@dataclass(frozen=True)
class Reshape(Operation):
    """The same memory under another shape and strides. Axis n of the result is `axes[n]` of x, or
    with no `axes`, the elements keep their row-major order.
    """

    shape: Ints
    axes: Ints = ()
    stored_fields = "shape axes"

    def __str__(self) -> str:
        return "transpose" if self.axes else "reshape"

    def shapes(self, x: Ints) -> list[Ints]:
        if math.prod(x) != math.prod(self.shape):
            raise ArgumentError(f"{x} has {math.prod(x)} elements, so it cannot become {self.shape}")
        return [self.shape]

    def layouts(self, likely: list[Layout], x: Layout) -> list[Layout]:
        if self.axes:
            return [Layout(x.dtype, self.shape, tuple(x.strides[axis] for axis in self.axes))]
        if not x.is_packed("NCHW"):
            raise ArgumentError(f"the tensor must be row-major, and has the strides {x.strides}")
        return [Layout.packed(x.dtype, self.shape)]

    def lower(self, inputs: Sequence[Any], outputs: Sequence[Any], wide: bool) -> Any:
        return make("OPERATION_RESHAPE", xdesc=inputs[0], ydesc=outputs[0])

    def evaluate(self, x: Array) -> list[Array]:
        return [x.transpose(self.axes) if self.axes else x.reshape(self.shape)]


@dataclass(frozen=True)
class Index(Operation):
    """Each element's index along an `axis`, which counts back from the last, as int32."""

    axis: int
    stored_fields = "axis"
    typed_outputs = (0,)

    def __str__(self) -> str:
        return "index"

    def shapes(self, x: Ints) -> list[Ints]:
        return [x]

    def layouts(self, likely: list[Layout], x: Layout) -> list[Layout]:
        return [likely[0]._replace(dtype=np.dtype(np.int32))]

    def lower(self, inputs: Sequence[Any], outputs: Sequence[Any], wide: bool) -> Any:
        mode, axis = t.CUDNN_POINTWISE_GEN_INDEX, rank_of(inputs[0]) + self.axis
        settings = make("POINTWISE", mode=mode, math_prec=_compute_type(wide), axis=axis)
        return make("OPERATION_POINTWISE", pw_descriptor=settings, xdesc=inputs[0], ydesc=outputs[0])

    def evaluate(self, x: Array) -> list[Array]:
        return [np.indices(x.shape)[self.axis, ...]]


@dataclass(frozen=True)
class Resample(Operation):
    """Pooling over the spatial axes of (N, C, spatial)."""

    mode: str
    window: Ints
    padding: Ints
    stride: Ints
    stored_fields, tagged = "mode window padding stride", False
    typed_inputs = True

    def __str__(self) -> str:
        return f"resample {self.mode}"

    def shapes(self, x: Ints) -> list[Ints]:
        geometry = self.window, self.padding, self.stride
        if {len(values) for values in geometry} != {len(x) - 2} or len(x) < 3:
            raise ArgumentError(f"{x} needs a window, padding and stride for each spatial axis")
        if min(self.window + self.stride) < 1 or min(self.padding) < 0:
            raise ArgumentError("the window and the stride must be at least 1, and the padding 0")
        if min(sizes := pooling.output_sizes(x[2:], *geometry)) < 1:
            raise ArgumentError(f"the window {self.window} is larger than {x[2:]} with its padding")
        return [(*x[:2], *sizes)]

    def lower(self, inputs: Sequence[Any], outputs: Sequence[Any], wide: bool) -> Any:
        window, padding, stride = (
            [t.cudnnFraction_t(size, 1) for size in sizes]
            for sizes in (self.window, self.padding, self.stride)
        )
        settings = make(
            "RESAMPLE",
            mode=RESAMPLE.member(self.mode),
            comp_type=_compute_type(wide),
            spatial_dims=len(window),
            window_dims=window,
            pre_paddings=padding,
            post_paddings=padding,
            strides=stride,
            padding_mode=t.CUDNN_NEG_INF_PAD if self.mode == "max" else t.CUDNN_ZERO_PAD,
        )
        return make("OPERATION_RESAMPLE_FWD", desc=settings, xdesc=inputs[0], ydesc=outputs[0])

    def evaluate(self, x: Array) -> list[Array]:
        return [pooling.forward(x, self.mode, self.window, self.padding, self.stride)]


@dataclass(frozen=True)
class Normalize(Operation):
    """From x, the scale, the bias and epsilon: y, the mean and the inverse deviation."""

    norm: str
    stored_fields, tagged = "norm", False
    typed_inputs = True
    typed_outputs = 1, 2

    def __str__(self) -> str:
        return f"{self.norm} norm"

    def shapes(self, x: Ints, scale: Ints, bias: Ints | None, epsilon: Ints) -> list[Ints | None]:
        if bias != scale and not (bias is None and self.norm == "rms"):
            raise ArgumentError(f"the bias must have the scale's shape {scale}, not {bias}")
        small = statistics_of(self.norm, x, scale)[1]
        return [x, None if self.norm == "rms" else small, small]

    def layouts(self, likely: list[Layout | None], *inputs: Layout | None) -> list[Layout | None]:
        y, *statistics = likely
        return [y, *(layout and _in_sums_type(layout) for layout in statistics)]

    def lower(self, inputs: Sequence[Any], outputs: Sequence[Any], wide: bool) -> Any:
        names = "xdesc scale_desc bias_desc epsilon_desc ydesc mean_desc inv_variance_desc"
        training = outputs[2] is not None or self.norm == "batch"
        return make(
            "OPERATION_NORM_FORWARD",
            "OPERATION_NORM_FWD",
            mode=NORM.member(self.norm),
            phase=t.CUDNN_NORM_FWD_TRAINING if training else t.CUDNN_NORM_FWD_INFERENCE,
            **_present(names, (*inputs, *outputs)),
        )

    def evaluate(self, x: Array, scale: Array, bias: Any, epsilon: Array) -> Sequence[Array]:
        axes = statistics_of(self.norm, x.shape, scale.shape)[0]
        return norms.forward(x, scale, bias, axes, float(epsilon), centred=self.norm != "rms")


@dataclass(frozen=True)
class NormalizeBackward(Operation):
    """From dy, x, the scale, the mean and the inverse deviation: dx, dscale and dbias."""

    backward_norm: str
    stored_fields, tagged = "backward_norm", False
    typed_inputs = True
    typed_outputs = 1, 2
    model = 1

    def __str__(self) -> str:
        return f"{self.backward_norm} norm backward"

    def shapes(self, dy: Ints, x: Ints, scale: Ints, mean: Ints | None, inverse: Ints) -> list[Ints]:
        small = statistics_of(self.backward_norm, x, scale)[1]
        wanted = x, None if self.backward_norm == "rms" else small, small
        if (dy, mean, inverse) != wanted:
            raise ArgumentError(
                f"dy, the mean and the inverse deviation must be {wanted}, not {dy, mean, inverse}"
            )
        return [x, scale, scale]

    def layouts(
        self, likely: list[Layout], dy: Layout, x: Layout, scale: Layout, *rest: Any
    ) -> list[Layout]:
        dx, *parameters = likely
        return [dx, *(layout._replace(dtype=scale.dtype) for layout in parameters)]

    def lower(self, inputs: Sequence[Any], outputs: Sequence[Any], wide: bool) -> Any:
        names = "dydesc xdesc scale_desc mean_desc inv_variance_desc dxdesc dscale_desc dbias_desc"
        tensors = _present(names, (*inputs, *outputs))
        mode = NORM.member(self.backward_norm)
        return make("OPERATION_NORM_BACKWARD", "OPERATION_NORM_BWD", mode=mode, **tensors)

    def evaluate(self, dy: Array, x: Array, scale: Array, mean: Any, inverse: Array) -> Sequence[Array]:
        axes = statistics_of(self.backward_norm, x.shape, scale.shape)[0]
        return norms.backward(dy, x, scale, mean, inverse, axes)

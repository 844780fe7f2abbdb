"""The contents of a convolution descriptor, and the rules that its tensors must meet."""

from __future__ import annotations

from typing import Any, NamedTuple

from cydnn._calls.failures import as_refusal, not_supported
from cydnn._calls.families.common import check_member
from cydnn._calls.families.common import check_rank as check_rank
from cydnn._calls.families.filter import Filter
from cydnn._calls.families.tensor import Tensor
from cydnn._calls.generated import convolution as c
from cydnn._calls.generated import types as t
from cydnn._calls.options import DATA_TYPE, MATH_TYPE, Option, as_data_type
from cydnn.runtime.errors import ArgumentError, RangeError
from cydnn.runtime.layouts import Ints, as_int, as_ints

MAX_AXES = 6
MODE = Option("mode", cross_correlation=t.CUDNN_CROSS_CORRELATION, convolution=t.CUDNN_CONVOLUTION)

# The compute types that go with each float type.
_COMPUTE_TYPES = {
    t.CUDNN_DATA_HALF: (t.CUDNN_DATA_FLOAT, t.CUDNN_DATA_HALF),
    t.CUDNN_DATA_BFLOAT16: (t.CUDNN_DATA_FLOAT,),
    t.CUDNN_DATA_FLOAT: (t.CUDNN_DATA_FLOAT,),
    t.CUDNN_DATA_DOUBLE: (t.CUDNN_DATA_DOUBLE,),
}


class Convolution(NamedTuple):
    """A convolution's settings."""

    padding: Ints
    stride: Ints
    dilation: Ints
    groups: int
    mode: t.cudnnConvolutionMode_t
    compute_type: t.cudnnDataType_t
    math_type: t.cudnnMathType_t
    reorder_type: t.cudnnReorderType_t = t.CUDNN_DEFAULT_REORDER

    @classmethod
    def of(
        cls,
        padding: Any,
        stride: Any,
        dilation: Any,
        groups: Any,
        mode: Any,
        compute_type: Any,
        math_type: Any,
        ndim: int | None,
    ) -> Convolution:
        """From the arguments of `ConvolutionDescriptor`. A bare int serves every axis."""
        given = {"padding": padding, "stride": stride, "dilation": dilation}
        if ndim is None:
            ndim = max(len(as_ints(value, name, 0)) for name, value in given.items()) or 2
        check_axes(as_int(ndim, "ndim"))
        settings = {name: as_ints(value, name, ndim) for name, value in given.items()}
        for name, values in settings.items():
            if len(values) != ndim:
                raise ArgumentError(f"{name} {values} needs one value for each of {ndim} axes")
        result = cls(
            settings["padding"],
            settings["stride"],
            settings["dilation"],
            as_int(groups, "groups"),
            MODE.member(mode),
            as_data_type("float32" if compute_type is None else compute_type),
            MATH_TYPE.member(math_type),
        )
        check_settings(*result[:3], result.mode, result.compute_type)
        check_groups(result.groups)
        return result

    @classmethod
    def read(cls, descriptor: Any) -> Convolution | None:
        got = c.cudnnGetConvolutionNdDescriptor(descriptor, MAX_AXES)
        if not got.arrayLength:
            return None
        return cls(
            tuple(got.padA),
            tuple(got.strideA),
            tuple(got.dilationA),
            c.cudnnGetConvolutionGroupCount(descriptor),
            got.mode,
            got.computeType,
            c.cudnnGetConvolutionMathType(descriptor),
            c.cudnnGetConvolutionReorderType(descriptor),
        )

    def write(self, descriptor: Any) -> None:
        c.cudnnSetConvolutionGroupCount(descriptor, self.groups)
        c.cudnnSetConvolutionMathType(descriptor, self.math_type)
        c.cudnnSetConvolutionReorderType(descriptor, self.reorder_type)
        c.cudnnSetConvolutionNdDescriptor(
            descriptor, len(self.padding), *self[:3], self.mode, self.compute_type
        )

    def for_float64(self) -> Convolution:
        return self._replace(compute_type=t.CUDNN_DATA_DOUBLE)

    @property
    def geometry(self) -> dict[str, Any]:
        """The keywords of `cydnn.reference.convolution`."""
        return {
            "padding": self.padding,
            "stride": self.stride,
            "dilation": self.dilation,
            "groups": self.groups,
            "flip": self.mode == t.CUDNN_CONVOLUTION,
        }

    def output_shape(self, x: Ints, w: Ints) -> Ints:
        """The shape of conv(x, w), or an error that says why there is none."""
        axes, groups = len(self.padding), self.groups
        if not len(x) == len(w) == axes + 2:
            raise ArgumentError(
                f"a convolution over {axes} spatial axes needs {axes + 2} axes in its input and "
                f"filter, which are {x} and {w}; give padding and stride one value for each axis"
            )
        if x[1] % groups or w[0] % groups:
            raise ArgumentError(
                f"{groups} groups must divide both the input's {x[1]} channels and the {w[0]} filters"
            )
        if w[1] != x[1] // groups:
            split = f" in {groups} groups" if groups > 1 else ""
            raise ArgumentError(
                f"the input {x} has {x[1]} channels{split}, so the filter needs {x[1] // groups} "
                f"channels, and {w} has {w[1]}"
            )
        padded = tuple(size + 2 * pad for size, pad in zip(x[2:], self.padding, strict=True))
        window = tuple(d * (size - 1) + 1 for size, d in zip(w[2:], self.dilation, strict=True))
        sizes = [(p - f) // s + 1 for p, f, s in zip(padded, window, self.stride, strict=True)]
        if min(sizes) < 1:
            raise ArgumentError(
                f"the filter covers {window}, with its dilation, which is more than the padded "
                f"input's {padded}; add padding"
            )
        return (x[0], w[0], *sizes)

    def check_no_wrap(self, x: Tensor, w: Filter) -> None:
        """cuDNN works out sizes in 32 bits, and accepts those that wrap."""
        axes = zip(x.shape[2:], w.shape[2:], self.padding, self.dilation, strict=False)
        if any(max(size + 2 * pad, d * (window - 1) + 1) >= 1 << 31 for size, window, pad, d in axes):
            raise RangeError(f"padding {self.padding} or dilation {self.dilation} reaches past 2^31")

    def check_channels(self, x: Tensor, w: Filter) -> None:
        """cuDNN's own checks take the groups from the channels, and pass a count that differs."""
        if self.groups > 1 and x.shape[1] != self.groups * w.shape[1]:
            try:
                self.output_shape(x.shape, w.shape)
            except ArgumentError as error:
                raise as_refusal(error) from None

    def check(self, x: Tensor, w: Filter, y: Tensor) -> None:
        """Raise if the three do not fit together."""
        expected = self.output_shape(x.shape, w.shape)
        if y.shape != expected:
            raise ArgumentError(
                f"input {x.shape} and filter {w.shape} give an output of {expected}, and its "
                f"descriptor says {y.shape}"
            )
        if len(self.padding) not in (2, 3):
            raise not_supported(
                f"cuDNN convolves over 2 or 3 axes, not {len(self.padding)}; for 1, add an axis of "
                f"size 1"
            )
        allowed = _COMPUTE_TYPES.get(x.data_type)
        if allowed is None:
            if DATA_TYPE.word(x.data_type).startswith("float8"):
                raise not_supported(
                    f"a convolution descriptor has no compute type for {x.dtype} tensors; use float16 "
                    f"or bfloat16"
                )
            if self.compute_type != t.CUDNN_DATA_INT32:
                raise not_supported(f'{x.dtype} tensors need compute_type="int32"')
            return  # the integer types have mixed forms, which cuDNN judges
        names = [DATA_TYPE.word(part.data_type) for part in (x, w, y)]
        if len(set(names)) > 1:
            raise ArgumentError(
                "the input, filter and output must be of one type, and are {}, {} and {}".format(*names)
            )
        if self.compute_type not in allowed:
            raise not_supported(
                f"{names[0]} tensors need a compute type of "
                f"{' or '.join(map(DATA_TYPE.word, allowed))}, not {DATA_TYPE.word(self.compute_type)}"
            )


def check_axes(count: int) -> None:
    if not 0 < count <= MAX_AXES:
        raise ArgumentError(f"a convolution has 1 to {MAX_AXES} spatial axes, not {count}")


def check_groups(groups: int) -> None:
    if groups < 1:
        raise ArgumentError(f"groups must be at least 1, not {groups}")


def check_settings(padding: Ints, stride: Ints, dilation: Ints, mode: int, compute: int) -> None:
    check_axes(len(padding))
    limits = ("padding", padding, 0), ("stride", stride, 1), ("dilation", dilation, 1)
    for name, values, least in limits:
        if min(values) < least or max(values) >= 1 << 31:
            raise ArgumentError(f"{name} {values} must be from {least} to 2^31 - 1 on every axis")
    check_member("mode", mode, t.cudnnConvolutionMode_t)
    if DATA_TYPE.word(compute) not in ("float16", "float32", "float64", "int32"):
        raise ArgumentError(
            f"the compute type must be float16, float32, float64 or int32, not "
            f"{DATA_TYPE.word(compute)}; bfloat16 tensors compute in float32"
        )

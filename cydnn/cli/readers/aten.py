"""PyTorch's operators as problems, from what its profiler records of their arguments."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

from cydnn.cli import values
from cydnn.cli.readers.left_out import LeftOut
from cydnn.cli.values import Fields, Warn, shown
from cydnn.runtime.layouts import Ints

Layers: TypeAlias = list[tuple[str, Fields]]  # each problem's kind and fields
Recorded: TypeAlias = Sequence[Any]  # JSON: the lists of shapes, types, strides and values

_FLOATS = {"float": "float32", "double": "float64", "c10::Half": "float16", "c10::BFloat16": "bfloat16"}
_NARROW = {
    "signed char": "int8",
    "c10::Float8_e4m3fn": "float8_e4m3fn",
    "c10::Float8_e5m2": "float8_e5m2",
}


class _Argument(NamedTuple):
    shape: Any
    type: Any
    strides: Any
    text: Any


class _Call:
    """The arguments of one call, by name."""

    def __init__(self, names: str, recorded: Recorded, warn: Warn) -> None:
        columns = zip_longest(*(column or () for column in recorded))
        self._arguments = dict(zip(names.split(), map(_Argument._make, columns), strict=False))
        self.names, self.warn = names.split(), warn

    def has(self, name: str) -> bool:
        """Whether an optional tensor is given."""
        return name in self._arguments and bool(self._arguments[name].type)

    def shape(self, name: str) -> Ints:
        shape = tuple(map(int, self._arguments[name].shape))
        if 0 in shape:
            raise LeftOut("it has no elements")
        return shape

    def strides(self, name: str) -> Ints:
        """They are those of a packed tensor if the trace has none."""
        shape, strides = self.shape(name), self._arguments[name].strides
        if strides is None:
            self.warn("the trace has no strides, so its tensors are taken to be packed in order")
            return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return tuple(map(int, strides))

    def dtype(self, name: str, may_be_narrow: bool = False) -> str:
        known, type = _FLOATS | _NARROW if may_be_narrow else _FLOATS, self._arguments[name].type
        if type not in known:
            raise LeftOut(f"its type is {shown(type)}")
        return known[type]

    def setting(self, name: str, default: Any = None) -> Any:  # noqa: ANN401
        """A number, a truth or a list of them. `default` is for an operator or a call without it."""
        if name not in self.names:
            return default
        if (text := self._arguments[name].text) is None:
            raise LeftOut("the trace lacks its settings, which a newer PyTorch records")
        if not text:
            return default
        return json.loads(text.lower()) if text[0] in "[TF" else float(text)

    def sizes(self, name: str, axes: int, default: int) -> Ints:
        """A setting with a number for each axis, or one for all."""
        numbers = tuple(map(int, self.setting(name) or [default]))
        return numbers * axes if len(numbers) == 1 else numbers

    def is_channels_last(self, name: str) -> bool:
        """Whether the strides rise from the channels through the last axis to the batch."""
        shape, strides = self.shape(name), self.strides(name)
        if len(shape) not in (4, 5) or not strides[1]:
            return False
        reach = 0
        for axis in 1, *range(len(shape) - 1, 1, -1):
            if strides[axis] < reach:
                return False
            reach = strides[axis] * shape[axis]
        return strides[0] >= reach > strides[1]


def _convolution(call: _Call) -> Layers:
    """A transposed convolution is the data gradient of the one from its output to its input."""
    x, w = call.shape("input"), call.shape("weight")
    axes, groups = len(w) - 2, int(call.setting("groups"))
    stride, dilation = call.sizes("stride", axes, 1), call.sizes("dilation", axes, 1)
    padding, directions = call.sizes("padding", axes, 0), ["forward", "backward_data"]
    if call.setting("transposed", False):
        extra = call.sizes("output_padding", axes, 0)
        rows = zip(x[2:], stride, values.spans(w[2:], dilation), padding, extra, strict=True)
        sizes = [(size - 1) * step + span - 2 * pad + more for size, step, span, pad, more in rows]
        x, directions = (x[0], w[1] * groups, *sizes), directions[::-1]
    is_last = call.is_channels_last("input") or call.is_channels_last("weight")
    fields: Fields = {"input": x, "filter": w, "stride": stride, "padding": padding}
    fields |= {"dilation": dilation, "groups": groups, "dtype": call.dtype("input")}
    fields["format"] = "NHWC" if is_last else "NCHW"
    if "output_mask" not in call.names:
        return [("convolution", fields | {"direction": directions[0]})]
    gradients = zip((directions[1], "backward_filter"), call.setting("output_mask"), strict=False)
    return [("convolution", fields | {"direction": each}) for each, is_wanted in gradients if is_wanted]


def _convolution_and_relu(call: _Call) -> Layers:
    [(_, fields)] = _convolution(call)
    del fields["direction"]
    return [("fused_convolution", fields | {"activation": "relu", "residual": call.has("z")})]


def _product(call: _Call) -> Layers:
    a, b = call.shape("a"), call.shape("b")
    steps = [call.strides(name)[-2:] for name in "ab"]
    transpose = "".join("T" if each[0] == 1 and each[-1] > 1 else "N" for each in steps)
    n, dtype = b[-1] if b[1:] else 1, call.dtype("a", may_be_narrow=True)
    fields: Fields = {"m": a[-2], "n": n, "k": a[-1], "batch": math.prod(a[:-2]), "dtype": dtype}
    fields["transpose"] = transpose
    fields["bias"] = call.has("bias") and call.shape("bias") in ((n,), (1, n)) and len(b) > 1
    if "use_gelu" in call.names:
        fields["activation"] = "gelu_tanh" if call.setting("use_gelu") else "relu"
    if "scale_a" in call.names:
        for name, axis in ("scale_a", "row"), ("scale_b", "column"):
            fields[name] = "tensor" if math.prod(call.shape(name)) == 1 else axis
        fields["b_dtype"] = call.dtype("b", may_be_narrow=True)
        fields["fast_accumulation"] = bool(call.setting("use_fast_accum"))
    if dtype == "float32":
        call.warn("a trace does not tell whether products may use TF32; if not, give --math-type fma")
    return [("gemm", fields)]


def _attention(call: _Call) -> Layers:
    q, k, v = ((1, 1, *call.shape(name)) for name in ("query", "key", "value"))
    if call.has("mask"):
        call.warn("attention with a mask or a bias is timed without it")
    strides = call.strides("query")
    fields: Fields = {"batch": math.prod(q[:-3]), "heads": q[-3], "queries": q[-2], "head_size": q[-1]}
    fields |= {"keys": k[-2], "key_heads": k[-3], "value_size": v[-1], "dtype": call.dtype("query")}
    fields["order"] = "BSHD" if len(strides) > 2 and strides[-3] < strides[-2] else "BHSD"
    fields["causal"] = "top_left" if call.setting("is_causal") else "none"
    fields["dropout"] = float(call.setting("dropout_p", 0))
    if "grad_out" in call.names:
        return [("attention", fields | {"direction": "backward"})]
    has_statistics = call.setting("compute_log_sumexp", "dropout_mask" not in call.names)
    return [("attention", fields | {"statistics": bool(has_statistics)})]


def _norm(call: _Call, norm: str, fields: Fields) -> Layers:
    has_weight = call.has("weight")
    fields = fields | {"norm": norm, "dtype": call.dtype("input"), "weight": has_weight}
    usual = "float32" if norm == "batch" and fields["dtype"] != "float64" else fields["dtype"]
    if has_weight and call.dtype("weight") != usual:  # or else it follows --dtype
        fields["parameter_dtype"] = call.dtype("weight")
    if "grad_out" in call.names:
        fields["direction"] = "backward"
        wanted = call.setting("output_mask", [True] * 3)
        fields["bias"] = has_weight and (call.has("bias") if "bias" in call.names else any(wanted[2:]))
    else:
        fields |= {"bias": call.has("bias"), "statistics": True}
        if (epsilon := call.setting("eps")) is not None:
            fields["epsilon"] = float(epsilon)
    return [("normalization", fields)]


def _over_last_axes(norm: str) -> Callable[[_Call], Layers]:
    def read(call: _Call) -> Layers:
        x, axes = call.shape("input"), len(call.setting("normalized_shape"))
        return _norm(call, norm, {"input": (*(x[:-axes] or [1]), math.prod(x[-axes:]))})

    return read


def _with_channels(call: _Call) -> Fields:
    return {
        "input": call.shape("input"),
        "format": "NHWC" if call.is_channels_last("input") else "NCHW",
    }


def _group_norm(call: _Call) -> Layers:
    return _norm(call, "group", _with_channels(call) | {"groups": int(call.setting("group"))})


def _batch_norm(call: _Call) -> Layers:
    if not call.setting("training", True):
        raise LeftOut("in inference it only scales each channel")
    return _norm(call, "batch", _with_channels(call))


_GEOMETRY = "stride padding dilation transposed output_padding groups"
_QKV = "query key value"
_SAVED = f"grad_out {_QKV} _ _"
_SDPA = "_scaled_dot_product"
_BATCH_NORM = "input weight bias _ _ training _ eps"
_BATCH_NORM_BACKWARD = "grad_out input weight _ _ _ _ training _ output_mask"
# Each operator's reader, and the names that it gives to the first arguments. These are the lowest
# operators that all devices share, which come after autocast, and those of CUDA and of the CPU.
_TABLE: dict[str, tuple[Callable[[_Call], Layers], str]] = {
    "convolution": (_convolution, f"input weight _ {_GEOMETRY}"),
    "_convolution": (_convolution, f"input weight _ {_GEOMETRY} _ _ _ allow_tf32"),
    "convolution_backward": (_convolution, f"_ input weight _ {_GEOMETRY} output_mask"),
    "cudnn_convolution_relu": (_convolution_and_relu, "input weight _ stride padding dilation groups"),
    "cudnn_convolution_add_relu": (
        _convolution_and_relu,
        "input weight z _ _ stride padding dilation groups",
    ),
    **dict.fromkeys(("mm", "bmm", "mv", "_int_mm"), (_product, "a b")),
    **dict.fromkeys(("addmm", "addmm_", "addmv", "baddbmm", "baddbmm_"), (_product, "bias a b")),
    "_addmm_activation": (_product, "bias a b _ _ use_gelu"),
    "_scaled_mm": (_product, "a b scale_a scale_b bias _ _ use_fast_accum"),
    f"{_SDPA}_attention_math": (_attention, f"{_QKV} mask dropout_p is_causal dropout_mask"),
    f"{_SDPA}_flash_attention": (_attention, f"{_QKV} dropout_p is_causal"),
    f"{_SDPA}_flash_attention_backward": (_attention, f"{_SAVED} _ _ _ _ dropout_p is_causal"),
    f"{_SDPA}_flash_attention_for_cpu": (_attention, f"{_QKV} dropout_p is_causal mask"),
    f"{_SDPA}_flash_attention_for_cpu_backward": (_attention, f"{_SAVED} dropout_p is_causal mask"),
    **dict.fromkeys(
        (f"{_SDPA}_efficient_attention", f"{_SDPA}_cudnn_attention"),
        (_attention, f"{_QKV} mask compute_log_sumexp dropout_p is_causal"),
    ),
    f"{_SDPA}_efficient_attention_backward": (
        _attention,
        f"grad_out {_QKV} mask _ _ _ _ dropout_p _ is_causal",
    ),
    f"{_SDPA}_cudnn_attention_backward": (_attention, f"{_SAVED} _ _ mask _ _ _ _ dropout_p is_causal"),
    "native_layer_norm": (_over_last_axes("layer"), "input normalized_shape weight bias eps"),
    "native_layer_norm_backward": (
        _over_last_axes("layer"),
        "grad_out input normalized_shape _ _ weight bias",
    ),
    **dict.fromkeys(
        ("rms_norm", "_fused_rms_norm"), (_over_last_axes("rms"), "input normalized_shape weight eps")
    ),
    "_fused_rms_norm_backward": (_over_last_axes("rms"), "grad_out input normalized_shape _ weight"),
    "native_group_norm": (_group_norm, "input weight bias _ _ _ group eps"),
    "native_group_norm_backward": (_group_norm, "grad_out input _ _ weight _ _ _ group output_mask"),
    **dict.fromkeys(
        ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"), (_batch_norm, _BATCH_NORM)
    ),
    "_batch_norm_with_update": (_batch_norm, "input weight bias _ _ _ eps"),
    **dict.fromkeys(
        ("native_batch_norm_backward", "batch_norm_backward"), (_batch_norm, _BATCH_NORM_BACKWARD)
    ),
    **dict.fromkeys(
        ("cudnn_batch_norm_backward", "miopen_batch_norm_backward"),
        (_batch_norm, "input grad_out weight"),
    ),
}
OPERATORS = {f"aten::{name}": entry for name, entry in _TABLE.items()}


def layers(operator: str, recorded: Recorded, warn: Warn) -> Layers:
    """The problems of one call. It raises `LeftOut` if none stands for it."""
    if operator not in OPERATORS:
        raise LeftOut("")
    read, names = OPERATORS[operator]
    try:
        return read(_Call(names, recorded, warn))
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise LeftOut("its recorded arguments are not those of plain tensors") from None


def forbids_tf32(operator: str, recorded: Recorded) -> bool:
    """Whether a call shows that the program turned TF32 off for cuDNN."""
    if operator != "aten::_convolution":
        return False
    try:
        return _Call(OPERATORS[operator][1], recorded, lambda text: None).setting("allow_tf32") is False
    except (LeftOut, LookupError, TypeError, ValueError, AttributeError):
        return False

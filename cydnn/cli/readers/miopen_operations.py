"""The operations of MIOpenDriver that cydnn times: their flags, and the problems that those make."""

from __future__ import annotations

import re
from collections.abc import Callable
from math import prod
from typing import NamedTuple

from cydnn.cli import values
from cydnn.cli.values import Fields, InputError, Warn, at, shown

# Each flag's letter and the driver's default. The letters are for depth, height and width.
_AXES = {
    "in": ("!HW", "32"),
    "fil": ("@yx", "3"),
    "conv_stride": ("#uv", "1"),
    "pad": ("$pq", "0"),
    "dilation": ("^lj", "1"),
    "trans_output_pad": ("%YX", "0"),
}
_CONVOLUTION_FLAGS = {
    "batchsize": ("n", "100"),
    "in_channels": ("c", "3"),
    "out_channels": ("k", "32"),
    "group_count": ("g", "1"),
    "spatial_dim": ("_", "2"),
    "forw": ("F", "0"),
    "mode": ("m", "conv"),
    "pad_mode": ("z", "default"),
    "in_layout": ("I", "NCHW"),
    "fil_layout": ("f", "NCHW"),
    "out_layout": ("O", "NCHW"),
    "bias": ("b", "0"),
    "tensor_vect": ("Z", "0"),
    "vector_length": ("L", "1"),
    **{
        f"{stem}_{axis}": (letter, default)
        for stem, (letters, default) in _AXES.items()
        for axis, letter in zip("dhw", letters, strict=True)
    },
}
_GEMM_FLAGS = {
    "a_h": ("m", "256"),
    "b_w": ("n", "256"),
    "a_w": ("k", "256"),
    "batch_count": ("b", "1"),
    "transA": ("u", "0"),
    "transB": ("v", "0"),
    "isColMajor": ("C", "0"),
    "forw": ("F", "1"),
}
_BATCH_NORM_FLAGS = {
    "batchsize": ("n", "32"),
    "in_channels": ("c", "3"),
    "in_d": ("D", "0"),
    "in_h": ("H", "32"),
    "in_w": ("W", "32"),
    "mode": ("m", "0"),
    "forw": ("F", "0"),
    "back": ("b", "0"),
    "layout": ("L", "NCHW"),
}
# These say how the driver runs a problem, and not which.
_HARMLESS = re.compile(
    r"-[iVCtwsPodeaDSrG]|--(iter|verify|verification_cache|time|wall|search|printconv|dump_output|"
    r"in_data|weights|in_bias|dout_data|solution|pad_val|gpualloc|save|run)"
)
_DIRECTIONS = {1: "forward", 2: "backward_data", 4: "backward_filter"}


class _Flags(dict[str, str]):
    """A command's values by their long flags, with the driver's defaults."""

    def __init__(self, table: dict[str, tuple[str, str]], words: list[str], warn: Warn) -> None:
        super().__init__({name: default for name, (_, default) in table.items()})
        self._letters = {name: letter for name, (letter, _) in table.items()}
        names = {flag: name for name in table for flag in (f"-{self._letters[name]}", f"--{name}")}
        rest = iter(words)
        for flag in rest:
            if not flag.startswith("-"):
                raise InputError(f"{shown(flag)} stands where a flag should")
            if (value := next(rest, None)) is None:
                raise InputError(f"{shown(flag)} has no value")
            if flag in names:
                self[names[flag]] = value
            elif not _HARMLESS.fullmatch(flag):
                warn(f"MIOpenDriver's flag {shown(flag)} is ignored")

    def number(self, name: str, *allowed: int) -> int:
        with at(f"--{name} (-{self._letters[name]})"):
            value = values.integer(self[name], ".")
            if allowed and value not in allowed:
                raise InputError(f"{value} is not one of {', '.join(map(str, allowed))}")
        return value


def _convolutions(flags: _Flags, warn: Warn) -> list[Fields]:
    number = flags.number
    for name, words in ("mode", ("conv", "trans")), ("pad_mode", ("default", "same", "valid")):
        if flags[name] not in words:
            raise InputError(f"--{name}: {shown(flags[name])} is not one of {', '.join(words)}")
    axes = "dhw"[-number("spatial_dim", 2, 3) :]
    sizes, window, stride, padding, dilation, extra = (
        [number(f"{stem}_{axis}") for axis in axes] for stem in _AXES
    )
    channels, filters = number("in_channels"), number("out_channels")
    groups = number("group_count") or 1
    reach, directions = values.spans(window, dilation), _DIRECTIONS
    if flags["mode"] == "trans":  # the gradient of the convolution from its output to its input
        sizes = values.transposed_sizes(sizes, reach, stride, padding, extra)
        channels, filters = filters, channels
        directions = {**directions, 1: "backward_data", 2: "forward"}
    elif flags["pad_mode"] == "same" and reach == window:  # the driver leaves a dilated one alone
        padding, _ = values.halves(values.same_padding(sizes, reach, stride))
    elif flags["pad_mode"] == "valid" and reach == window:
        padding = [0] * len(axes)
    if number("bias"):
        warn("a convolution's bias is not timed")
    if number("tensor_vect") or number("vector_length") != 1:
        warn("MIOpen's vector types are timed as plain ones")
    fields = {
        "input": (number("batchsize"), channels, *sizes),
        "filter": (filters, channels // groups or 1, *window),
        "padding": tuple(padding),
        "stride": tuple(stride),
        "dilation": tuple(dilation),
        "groups": groups,
        **_formats(flags, warn),
    }
    mask = number("forw", *range(8)) or 7
    return [{**fields, "direction": direction} for bit, direction in directions.items() if mask & bit]


def _formats(flags: _Flags, warn: Warn) -> Fields:
    formats = []
    for name in "in_layout", "fil_layout", "out_layout":
        with at(f"--{name}"):
            formats.append(values.FORMATS(flags[name]))
    input, filter, output = formats
    if output != input:
        warn("an output is timed in its input's layout")
    return {"format": input} if filter == input else {"format": input, "filter_format": filter}


def _gemms(flags: _Flags, warn: Warn) -> list[Fields]:
    m, n, k, batch = map(flags.number, ("a_h", "b_w", "a_w", "batch_count"))
    a, b = ("T" if flags.number(name) else "N" for name in ("transA", "transB"))
    if flags.number("isColMajor"):  # the row-major product of the factors in the other order
        m, n, a, b = n, m, b, a
    return [{"m": m, "n": n, "k": k, "batch": batch, "transpose": a + b}]


def _batch_norms(flags: _Flags, warn: Warn) -> list[Fields]:
    batch, channels, depth, *image = map(
        flags.number, ("batchsize", "in_channels", "in_d", "in_h", "in_w")
    )
    if depth:
        image.insert(0, depth)
    forward, backward = flags.number("forw", 0, 1, 2), flags.number("back", 0, 1)
    if forward == 2:
        warn("batch norms for inference (--forw 2) are skipped")
        return []
    fields: Fields = {
        "norm": "batch",
        "direction": "backward" if backward and not forward else "forward",
    }
    if flags.number("mode", 0, 1) == 0:  # each activation has statistics of its own
        return [fields | {"input": (batch, channels * prod(image))}]
    with at("--layout"):
        return [
            fields | {"input": (batch, channels, *image), "format": values.FORMATS(flags["layout"])}
        ]


class Operation(NamedTuple):
    """One of the driver's operations, in one type."""

    kind: str
    dtype: str
    flags: dict[str, tuple[str, str]]
    read: Callable[[_Flags, Warn], list[Fields]]

    def problems(self, words: list[str], warn: Warn) -> list[Fields]:
        """The fields of each problem that a command with these flags and values runs."""
        found = self.read(_Flags(self.flags, words, warn), warn)
        return [fields | {"dtype": self.dtype} for fields in found]


_FLOATS = {"": "float32", "fp16": "float16", "bfp16": "bfloat16"}
OPERATIONS = {
    stem + suffix: Operation(kind, dtype, flags, read)
    for stem, kind, flags, read, more in (
        ("conv", "convolution", _CONVOLUTION_FLAGS, _convolutions, {"int8": "int8"}),
        ("gemm", "gemm", _GEMM_FLAGS, _gemms, {}),
        (
            "bnorm",
            "normalization",
            _BATCH_NORM_FLAGS,
            _batch_norms,
            {"fp16fp32": "float16", "bfp16fp32": "bfloat16"},
        ),
    )
    for suffix, dtype in (_FLOATS | more).items()
}

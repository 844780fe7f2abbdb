"""The shape files, batch files and commands of benchdnn, oneDNN's benchmark."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import product
from math import prod
from typing import BinaryIO, NamedTuple

from cydnn.cli import values
from cydnn.cli.kinds.convolution_columns import TRANSPOSED_DIRECTIONS
from cydnn.cli.readers import shell
from cydnn.cli.values import Fields, InputError, Warn, at, shown
from cydnn.cli.workload import Request

_SIZE = r"(g|mb|ic|oc|[iokspd][dhw])(-?[0-9]{1,18})_?"
_LAYER = re.compile(rf"(?P<sizes>(?:{_SIZE}){{2,30}})(?:n(?P<name>.*))?")
_DIMS = r"[0-9]{1,18}(?:x[0-9]{1,18}){1,11}"
_PRODUCT = re.compile(rf"(?P<a>{_DIMS}):(?P<b>{_DIMS})(?::{_DIMS})?(?:_?n(?P<name>.*))?")
_START = re.compile(
    rf"^[ \t]*(?:\S*benchdnn[ \t]+)?(?:--\S+[ \t]+)*+"
    rf"(?:(?=\w*ic\d)(?:{_SIZE}){{3,30}}(?:n\S*)?|{_DIMS}:{_DIMS}[^\s,;]*)[ \t]*(?:#.*)?\r?$".encode(),
    re.MULTILINE,
)
_DRIVERS = (
    "binary bnorm brgemm concat conv deconv eltwise gnorm graph ip lnorm lrn matmul pool prelu "
    "reduction reorder resampling rnn shuffle softmax sum zeropad"
)
_DIRECTIONS = {
    **dict.fromkeys(("FWD_B", "FWD_D", "FWD_I"), "forward"),
    "BWD_D": "backward_data",
    **dict.fromkeys(("BWD_W", "BWD_WB"), "backward_filter"),
}
_DTYPES = {
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "f64": "float64",
    "s8": "int8",
    "u8": "int8",
    "f8_e4m3": "float8_e4m3fn",
    "f8_e5m2": "float8_e5m2",
}
_CHANNELS_LAST = ("axb", "acb", "acdb", "acdeb", "nwc", "nhwc", "ndhwc")
_CHANNELS_FIRST = ("any", "abx", "ab", "abc", "abcd", "abcde", "ncw", "nchw", "ncdhw")
# These say how benchdnn runs a problem, and not which.
_HARMLESS = re.compile(r"-v\d*|--(mode|engine|verbose|skip-impl|impl|alg|perf-template|max-ms-per-prb)")


class _Axis(NamedTuple):
    """One spatial axis of a convolution."""

    size: int
    window: int
    stride: int
    dilation: int
    before: int
    after: int


def recognises(head: bytes) -> bool:
    """Whether a line is a problem, perhaps after options."""
    return bool(_START.search(shell.plain(head)))


def requests(stream: BinaryIO, warn: Warn) -> Iterator[Request]:
    """A request for each problem under each combination of the options before it."""
    driver, options = "", dict[str, list[str]]()
    for number, line in shell.lines(stream):
        with at(f"line {number}"):
            for word in shell.words(line.replace(",", "+") if "--" in line else line):
                option, _, value = word.partition("=")
                if word.endswith("benchdnn"):
                    driver, options = "", {}
                elif word == "--reset":
                    options = {}
                elif word.startswith("--") and word[2:] in _DRIVERS.split():
                    driver = word[2:]
                elif option in ("--dir", "--dt", "--cfg", "--mb", "--stag"):
                    chosen = list(dict.fromkeys(filter(None, value.split("+"))))
                    options["--dt" if option == "--cfg" else option] = chosen
                elif option == "--batch":
                    warn(f"the file {shown(value)} that --batch names is not read; give it to cydnn")
                elif word.startswith("-"):
                    if not _HARMLESS.fullmatch(option):
                        warn(f"benchdnn's option {shown(option)} is ignored")
                elif driver not in ("", "conv", "deconv", "ip", "matmul"):
                    warn(f"benchdnn's --{driver} is skipped; cydnn reads conv, deconv, ip and matmul")
                elif found := _LAYER.fullmatch(word) or _PRODUCT.fullmatch(word):
                    yield from _requests(found, driver, options, f"line {number}", warn)
                else:
                    warn(f"line {number} is not a problem of benchdnn's, and is skipped")
                    break


def _requests(
    found: re.Match[str], driver: str, options: dict[str, list[str]], place: str, warn: Warn
) -> Iterator[Request]:
    name, times = found["name"] or "", 1
    if repeated := re.fullmatch(r"(.*)\*([1-9][0-9]{0,17})", name):
        name, times = repeated[1], int(repeated[2])
    choices = [options.get(option) or [""] for option in ("--dir", "--dt", "--mb", "--stag")]
    if prod(map(len, choices)) > 1000:
        raise InputError("the options make more than 1,000 combinations")
    for direction, dtype, batch, layout in product(*choices):
        if found.re is _PRODUCT:
            kind, fields = "gemm", _matmul(found["a"], found["b"])
        else:
            sizes = {key: int(size) for key, size in re.findall(_SIZE, found["sizes"])}
            sizes["mb"] = values.whole(batch or "0") or sizes.get("mb", 2)
            kind, fields = _layer(sizes, driver, warn)
        if direction:
            if direction.upper() not in _DIRECTIONS:
                raise InputError(f"--dir: {shown(direction)} is not one of {', '.join(_DIRECTIONS)}")
            fields["direction"] = _DIRECTIONS[direction.upper()]
        if driver == "deconv":
            fields["direction"] = TRANSPOSED_DIRECTIONS[str(fields.get("direction", "forward"))]
        if dtype:
            fields["dtype"] = _dtype(dtype, warn)
        if layout in _CHANNELS_LAST and kind == "convolution":
            fields["format"] = "NHWC"
        elif layout and layout not in _CHANNELS_FIRST:
            warn(f"benchdnn's layout {shown(layout)} is timed as the plain one")
        yield Request(kind, fields, name, place, times)


def _dtype(text: str, warn: Warn) -> str:
    """The input's type, from f16, u8:s8:f32 or u8s8f32."""
    names = re.findall("|".join(_DTYPES), text)
    if not names or not text.startswith(names[0]):
        raise InputError(f"the type {shown(text)} is not one of {', '.join(_DTYPES)}")
    if len(set(names)) > 1 or names[0] == "u8":
        warn(f"benchdnn's types {shown(text)} are timed as {_DTYPES[names[0]]}")
    return _DTYPES[names[0]]


def _matmul(first: str, second: str) -> Fields:
    (*a_batch, m, k), (*b_batch, depth, n) = (map(int, text.split("x")) for text in (first, second))
    if k != depth or len(a_batch) != len(b_batch):
        raise InputError(f"{first} cannot be multiplied by {second}")
    if prod(b_batch) == 1:  # one matrix serves the whole batch
        return {"m": prod(a_batch) * m, "n": n, "k": k}
    return {"m": m, "n": n, "k": k, "batch": prod(map(max, a_batch, b_batch))}


def _layer(sizes: dict[str, int], driver: str, warn: Warn) -> tuple[str, Fields]:
    if not sizes.get("ic") or not sizes.get("oc"):
        raise InputError("a convolution or an inner product needs ic and oc")
    batch, channels, filters = sizes["mb"], sizes["ic"], sizes["oc"]
    given = "".join(axis for axis in "dhw" if f"i{axis}" in sizes or f"k{axis}" in sizes)
    # A lone depth stands for a cube, and a lone height for a square.
    names = {"d": "ddd", "h": "hh"}.get(given, given)
    has_window = any(f"k{axis}" in sizes for axis in given)
    if driver == "ip" or not (driver or has_window):
        k = channels * prod(sizes.get(f"i{axis}", 1) for axis in names)
        return "gemm", {"m": batch, "n": filters, "k": k, "transpose": "NT"}
    if not names or names in ("dh", "dw"):
        raise InputError("a convolution needs iw, ih, id, ih and iw, or all three")
    axes = [_axis(sizes, name, driver == "deconv") for name in names]
    if driver == "deconv":
        channels, filters = filters, channels
    if (groups := sizes.get("g", 1)) < 1:
        raise InputError(f"g is {groups}, and must be at least 1")
    image, window, stride, dilation, before, after = zip(*axes, strict=True)
    return "convolution", {
        **values.padded((batch, channels, *image), before, after, warn),
        "filter": (filters, channels // groups or 1, *window),
        "stride": stride,
        "dilation": dilation,
        "groups": groups,
    }


def _axis(sizes: dict[str, int], name: str, is_transposed: bool) -> _Axis:
    """The output's size follows from the padding, or the padding from it. Dilation counts from 0."""
    size, output, window = (sizes.get(letter + name, 0) for letter in "iok")
    stride, dilation = sizes.get(f"s{name}", 1), sizes.get(f"d{name}", 0) + 1
    if min(size, window, stride, dilation) < 1:
        raise InputError(f"i{name}, k{name} and s{name} must each be at least 1")
    span, before = (window - 1) * dilation + 1, sizes.get(f"p{name}", -1)
    if is_transposed:
        size, output = output or (size - 1) * stride + span - 2 * max(before, 0), size
    if not output:
        return _Axis(size, window, stride, dilation, max(before, 0), max(before, 0))
    total = (output - 1) * stride + span - size
    if before < 0:
        before = max(total // 2, 0)
    if (size + 2 * before - span) // stride + 1 == output:
        return _Axis(size, window, stride, dilation, before, before)
    after = total - before  # less than 0 where the input's end is not reached
    return _Axis(size + min(after, 0), window, stride, dilation, before, max(after, 0))

"""MIOpenDriver's command lines: in a script, or in the log that MIOPEN_ENABLE_LOGGING_CMD=1 writes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import BinaryIO

from cydnn.cli import values
from cydnn.cli.readers.source import MAX_LINE, decoded, too_long
from cydnn.cli.values import Fields, InputError, Warn, at, shown
from cydnn.cli.workload import Request

_DTYPES = {"conv": "float32", "convfp16": "float16", "convbfp16": "bfloat16", "convint8": "int8"}
# Each flag's letter and the driver's default. The letters are for depth, height and width.
_AXES = {
    "in": ("!HW", "32"),
    "fil": ("@yx", "3"),
    "conv_stride": ("#uv", "1"),
    "pad": ("$pq", "0"),
    "dilation": ("^lj", "1"),
    "trans_output_pad": ("%YX", "0"),
}
_FLAGS = {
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
_NAMES = {flag: name for name, (letter, _) in _FLAGS.items() for flag in (f"-{letter}", f"--{name}")}
# These say how the driver runs a problem, and not which.
_HARMLESS = re.compile(
    r"-[iVCtwsPodeaDSrG]|--(iter|verify|verification_cache|time|wall|search|printconv|dump_output|"
    r"in_data|weights|in_bias|dout_data|solution|pad_val|gpualloc)"
)
_DIRECTIONS = {1: "forward", 2: "backward_data", 4: "backward_filter"}

_NAMED = re.compile(rb"MIOpenDriver(?:\.exe)?[\"']?[ \t]+(\w+)[ \t]+(?=[-\\])")
_BARE = re.compile(rb"[ \t]*(?:\"?\$[\w{}/.\"]+[ \t]+)?(conv\w*)[ \t]+(?=-[-\w!@#$%^]+[ \t])")
_BROKEN = "a logged command that is cut off, broken by other output or not understood is skipped"


def _plain(text: bytes) -> bytes:
    """Without the no-break spaces of a web page, and the colours and NULs of a terminal."""
    return re.sub(rb"\x1b\[[\d;]*m", b"", text).replace(b"\xc2\xa0", b" ").replace(b"\0", b"")


def recognises(head: bytes) -> bool:
    """Whether it has a command, with the program's name or without."""
    head = _plain(head)
    return bool(_NAMED.search(head) or _BARE.match(head) or re.search(b"\n" + _BARE.pattern, head))


def requests(stream: BinaryIO, warn: Warn) -> Iterator[Request]:
    """A request for each direction of each convolution. A log's lines that search are not counted."""
    problems = lru_cache(4096)(partial(_problems, warn=warn))
    for number, line in _lines(stream):
        found = _NAMED.search(line) or _BARE.match(line)
        if not found:
            continue
        operation, prefix = found[1].decode(), line[: found.start()]
        if operation not in _DTYPES:
            warn(f"MIOpenDriver's {shown(operation)} is skipped; cydnn reads {', '.join(_DTYPES)}")
        elif b"LogCmdFindConvolution" in prefix:
            warn("the log's searches (LogCmdFindConvolution) are skipped, and only its runs counted")
        elif b"LogCmd" in prefix and not re.search(rb"(-F|--forw) \d", line):
            warn(_BROKEN)
        else:
            try:
                for fields in problems(operation, decoded(line[found.end() :])):
                    yield Request("convolution", fields, place=f"line {number}")
            except InputError as error:
                if b"LogCmd" not in prefix:  # a script can be mended, and a log cannot
                    raise InputError(f"line {number}: {error}") from None
                warn(_BROKEN)


def _lines(stream: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """The lines that may have a command, joined where they end in a backslash."""
    first, begun = 0, b""
    for number, line in enumerate(iter(partial(stream.readline, MAX_LINE + 1), b""), 1):
        if len(begun) + len(line) > MAX_LINE:
            raise too_long(number)
        if begun or b"conv" in line or b"MIOpenDriver" in line:
            first, line = first if begun else number, begun + _plain(line).rstrip()
            begun = line[:-1] + b" " if line.endswith(b"\\") else b""
            if not begun:
                yield from ((first, part) for part in _commands(line))
    yield from ((first, part) for part in _commands(begun))


def _commands(line: bytes) -> Iterator[bytes]:
    for part in line.split(b"\r"):
        if not part.lstrip().startswith(b"#"):
            yield from re.split(rb";|&&", part)


def _flags(text: str, warn: Warn) -> dict[str, str]:
    flags = {name: default for name, (_, default) in _FLAGS.items()}
    command = re.split(r"\s#|\s\d?>|[|&,`]", text)[0]
    words = (word.strip("\"'").replace("\\", "") for word in command.replace("=", " ").split())
    for flag in words:
        if not flag.startswith("-"):
            raise InputError(f"{shown(flag)} stands where a flag should")
        if (value := next(words, None)) is None:
            raise InputError(f"{shown(flag)} has no value")
        if flag in _NAMES:
            flags[_NAMES[flag]] = value
        elif not _HARMLESS.fullmatch(flag):
            warn(f"MIOpenDriver's flag {shown(flag)} is ignored")
    return flags


def _problems(operation: str, text: str, warn: Warn) -> list[Fields]:
    flags = _flags(text, warn)

    def number(name: str, *allowed: int) -> int:
        with at(f"--{name} (-{_FLAGS[name][0]})"):
            value = values.integer(flags[name], ".")
            if allowed and value not in allowed:
                raise InputError(f"{value} is not one of {', '.join(map(str, allowed))}")
        return value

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
        each = zip(sizes, stride, padding, reach, extra, strict=True)
        sizes = [(size - 1) * step - 2 * pad + span + more for size, step, pad, span, more in each]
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
        "dtype": _DTYPES[operation],
        **_formats(flags, warn),
    }
    mask = number("forw", *range(8)) or 7
    return [{**fields, "direction": direction} for bit, direction in directions.items() if mask & bit]


def _formats(flags: dict[str, str], warn: Warn) -> Fields:
    formats = []
    for name in "in_layout", "fil_layout", "out_layout":
        with at(f"--{name}"):
            formats.append(values.FORMATS(flags[name]))
    input, filter, output = formats
    if output != input:
        warn("an output is timed in its input's layout")
    return {"format": input} if filter == input else {"format": input, "filter_format": filter}

"""A Darknet .cfg. Shapes are followed from layer to layer as AlexeyAB's Darknet does."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from cydnn.cli import values
from cydnn.cli.readers.source import lines_of
from cydnn.cli.values import Fields, InputError, Warn, at, shown
from cydnn.cli.workload import Request


class Shape(NamedTuple):
    """One image of a layer's output."""

    channels: int
    height: int
    width: int


@dataclass
class Section:
    """A layer's options with their lines, and the outputs of the layers before it.

    An output that is not known is the reason why, which is an error only if a convolution needs it.
    """

    kind: str
    line: int
    earlier: list[Shape | str]
    options: dict[str, tuple[str, int]] = field(default_factory=dict)

    def numbers(self, name: str) -> list[int]:
        if name not in self.options:
            raise InputError(f"line {self.line}: [{self.kind}] has no {name}")
        text, line = self.options[name]
        with at(f"line {line}: {name}"):
            return [values.integer(part, ".") for part in text.rstrip(",").split(",")]

    def get(self, name: str, default: int | None = None, least: int = 1) -> int:
        if default is not None and name not in self.options:
            return default
        value, *more = self.numbers(name)
        if more or value < least:
            text, line = self.options[name]
            raise InputError(f"line {line}: {name} is {shown(text)}, not a number from {least} up")
        return value

    def strides(self) -> tuple[int, int]:
        stride = self.get("stride", 1)
        return self.get("stride_y", stride), self.get("stride_x", stride)

    def outputs(self, name: str) -> list[Shape | str]:
        """The outputs of the layers that an option lists. A negative index counts back from here."""
        count, indices = len(self.earlier), self.numbers(name)
        for index in indices:
            if not -count <= index < count:
                line = self.options[name][1]
                raise InputError(f"line {line}: {name} has {index}, and {count} layers come before it")
        return [self.earlier[index] for index in indices]

    def unknown(self, cause: str) -> str:
        return f"[{self.kind}] on line {self.line} {cause}"


def _slide(x: Shape, channels: int, size: int, padding: int, strides: tuple[int, int]) -> Shape:
    """The output of a window. `padding` is that of both ends together."""
    sides = ((side + padding - size) // step + 1 for side, step in zip(x[1:], strides, strict=True))
    return Shape(channels, *sides)


def _window(layer: Section) -> tuple[int, int]:
    size = layer.get("size", 3 if layer.kind in ("crnn", "conv_lstm") else 1)
    return size, size // 2 if layer.get("pad", 0, 0) else layer.get("padding", 0, 0)


def _convolutional(layer: Section, x: Shape) -> Shape:
    size, padding = _window(layer)
    channels = layer.get("output" if layer.kind in ("crnn", "conv_lstm") else "filters", 1)
    return _slide(x, channels, size, 2 * padding, layer.strides())


def _local(layer: Section, x: Shape) -> Shape:
    size = 1 if layer.get("pad", 0, 0) else layer.get("size", 1)
    return _slide(x, layer.get("filters", 1), size, 0, layer.strides())


def _pool(layer: Section, x: Shape) -> Shape:
    if layer.get("maxpool_depth", 0, 0):
        return x._replace(channels=layer.get("out_channels", 1))
    size = layer.get("size", layer.get("stride", 1))
    return _slide(x, x.channels, size, layer.get("padding", size - 1, 0), layer.strides())


def _scaled(x: Shape, channels: int, factor: int, up: bool) -> Shape:
    return Shape(channels, *(side * factor if up else side // factor for side in x[1:]))


def _reorg(layer: Section, x: Shape) -> Shape:
    stride, up = layer.get("stride", 1), bool(layer.get("reverse", 0, 0))
    return _scaled(x, x.channels // stride**2 if up else x.channels * stride**2, stride, up)


def _upsample(layer: Section, x: Shape) -> Shape:
    stride = layer.get("stride", 2, -(1 << 31))  # a negative one shrinks
    return _scaled(x, x.channels, abs(stride), stride >= 0)


def _route(layer: Section) -> Shape | str:
    parts = []
    for part in layer.outputs("layers"):
        if isinstance(part, str):
            return part
        parts.append(part)
    if len({part[1:] for part in parts}) > 1:
        return layer.unknown("joins images of different sizes")
    return parts[0]._replace(channels=sum(part.channels for part in parts) // layer.get("groups", 1))


_CONVOLUTIONS = ("convolutional", "conv")
_NOT_TIMED = ("local", "crnn", "conv_lstm", "deconvolutional", "deconv", "rnn", "gru", "lstm")
_UNCHANGED = (
    "shortcut sam dropout activation logistic batchnorm normalization lrn l2norm softmax soft cost "
    "yolo gaussian_yolo region detection iseg contrastive empty silence"
)
_RULES: dict[str, Callable[[Section, Shape], Shape]] = {
    **dict.fromkeys(_UNCHANGED.split(), lambda layer, x: x),
    **dict.fromkeys((*_CONVOLUTIONS, "crnn", "conv_lstm"), _convolutional),
    **dict.fromkeys(("maxpool", "max", "local_avgpool", "local_avg"), _pool),
    **dict.fromkeys(("avgpool", "avg"), lambda layer, x: Shape(x.channels, 1, 1)),
    **dict.fromkeys(("connected", "conn"), lambda layer, x: Shape(layer.get("output", 1), 1, 1)),
    **dict.fromkeys(("reorg", "reorg3d"), _reorg),
    "local": _local,
    "upsample": _upsample,
    "crop": lambda layer, x: Shape(x.channels, layer.get("crop_height", 1), layer.get("crop_width", 1)),
}


def _output(layer: Section, x: Shape | str) -> Shape | str:
    if layer.kind == "route":
        return _route(layer)
    if layer.kind == "scale_channels":
        return layer.outputs("from")[0]
    if layer.kind not in _RULES:
        return layer.unknown("is a layer whose output's shape cydnn does not know")
    return x if isinstance(x, str) else _RULES[layer.kind](layer, x)


def recognises(head: bytes) -> bool:
    """Whether the first section is [net]."""
    return bool(re.match(rb"(?:\s|[#;][^\r\n]*+)*+\[ *net(work)? *\]", head, re.IGNORECASE))


def requests(stream: BinaryIO, warn: Warn) -> Iterator[Request]:
    """A request for each convolutional layer, named by Darknet's index for it."""
    outputs: list[Shape | str] = []
    net, *layers = _sections(lines_of(stream), outputs)
    batch = max(net.get("batch", 1) // net.get("subdivisions", 1), 1) * net.get("time_steps", 1)
    x: Shape | str = net.unknown("lacks one of channels, height and width")
    if all(name in net.options for name in Shape._fields):
        x = Shape(*map(net.get, Shape._fields))
    for index, layer in enumerate(layers):
        if layer.kind in _CONVOLUTIONS:
            if isinstance(x, str):
                raise InputError(f"line {layer.line}: the convolution's input is not known, since {x}")
            fields = {"input": (batch, *x), **_settings(layer, x, warn)}
            yield Request("convolution", fields, f"conv{index}", f"line {layer.line}")
        elif layer.kind in _NOT_TIMED:
            warn(f"[{layer.kind}] layers are skipped")
        x = _output(layer, x)
        if not isinstance(x, str) and not 0 < min(x) <= max(x) < 1 << 40:
            x = layer.unknown(f"has an output of {'x'.join(map(str, x))}")
        outputs.append(x)


def _settings(layer: Section, x: Shape, warn: Warn) -> Fields:
    (size, padding), groups, stride = _window(layer), layer.get("groups", 1), layer.strides()
    dilation = layer.get("dilation", 1) if size > 1 else 1
    if "filters" not in layer.options:
        warn(f"line {layer.line}: [{layer.kind}] has no filters, so it has Darknet's default of 1")
    if layer.get("antialiasing", 0, 0):
        warn("a layer with antialiasing is timed at stride 1, without the blur that follows it")
        stride = (1, 1)
    return {
        "filter": (layer.get("filters", 1), x.channels // groups or 1, size, size),
        "padding": padding * dilation,
        "stride": stride,
        "dilation": dilation,
        "groups": groups,
    }


def _sections(lines: list[str], outputs: list[Shape | str]) -> list[Section]:
    sections: list[Section] = []
    for number, line in enumerate(lines, 1):
        text = "".join(re.split("[#;]", line)[0].split())
        name, equals, value = text.partition("=")
        if re.fullmatch(r"\[\w{1,40}\]", text):
            sections.append(Section(text[1:-1].lower(), number, outputs))
        elif equals and sections:
            sections[-1].options.setdefault(name.lower(), (value, number))  # Darknet finds the first
        elif text:
            raise InputError(
                f"line {number}: {shown(line)} is neither a [section] nor name=value in one"
            )
    if not sections:
        raise InputError("there is no [net] section")
    return sections

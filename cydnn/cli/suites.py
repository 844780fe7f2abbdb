"""The built-in lists of problems. The networks are at batch 32, on images of 224 x 224."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import resources
from typing import cast

from cydnn.cli.readers import table
from cydnn.cli.values import Fields
from cydnn.cli.workload import Request
from cydnn.runtime.layouts import Ints

BATCH = 32


def _layer(
    name: str, side: int, channels: int, filters: int, window: int, stride: int = 1, groups: int = 1
) -> Request:
    """A square convolution, padded so that only its stride shrinks the image."""
    fields: Fields = {
        "input": (BATCH, channels, side, side),
        "filter": (filters, channels // groups, window, window),
        "padding": window // 2,
        "stride": stride,
        "groups": groups,
    }
    return Request("convolution", fields, name)


def resnet50() -> Iterator[Request]:
    """ResNet-50 v1.5, as in torchvision and MLPerf: a block's stride is in its 3 x 3 layer."""
    yield _layer("conv1", 224, 3, 64, 7, 2)
    side, channels = 56, 64
    for stage, (width, blocks) in enumerate([(64, 3), (128, 4), (256, 6), (512, 3)], 1):
        for block in range(blocks):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            yield _layer(f"{name}.conv1", side, channels, width, 1)
            yield _layer(f"{name}.conv2", side, width, width, 3, stride)
            yield _layer(f"{name}.conv3", side // stride, width, 4 * width, 1)
            if block == 0:
                yield _layer(f"{name}.downsample", side, channels, 4 * width, 1, stride)
            side, channels = side // stride, 4 * width


def vgg16() -> Iterator[Request]:
    """VGG-16, configuration D."""
    channels = 3
    for stage, (width, layers) in enumerate([(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)]):
        for layer in range(layers):
            yield _layer(f"conv{stage + 1}_{layer + 1}", 224 >> stage, channels, width, 3)
            channels = width


def mobilenet() -> Iterator[Request]:
    """MobileNetV2 at width 1.0."""
    yield _layer("stem", 224, 3, 32, 3, 2)
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    blocks = [(width, 1 if n else stride) for width, repeats, stride in stages for n in range(repeats)]
    side, channels = 112, 32
    for block, (width, stride) in enumerate(blocks):
        expanded = 6 * channels if block else channels
        if block:
            yield _layer(f"block{block}.expand", side, channels, expanded, 1)
        yield _layer(f"block{block}.depthwise", side, expanded, expanded, 3, stride, expanded)
        yield _layer(f"block{block}.project", side // stride, expanded, width, 1)
        side, channels = side // stride, width
    yield _layer("head", side, channels, 1280, 1)


def _shipped(name: str) -> Iterable[Request]:
    data = (resources.files("cydnn.cli") / "data" / f"{name}.csv").read_bytes()
    return table.requests(io.BytesIO(data), lambda text: None)


def _deepbench(kind: str) -> Iterable[Request]:
    """The training shapes of Baidu Research's DeepBench (Apache-2.0)."""
    return _shipped(f"deepbench_{kind}_training")


def hard() -> Iterator[Request]:
    """Layers of today's models that cuDNN runs badly. A network's first has no data gradient."""
    for request in _shipped("hard"):
        is_first = cast("Ints", request.fields["input"])[1] <= 3
        direction = "forward+backward_filter" if is_first else "all"
        yield request._replace(fields={**request.fields, "dtype": "bfloat16", "direction": direction})


SUITES: dict[str, Callable[[], Iterable[Request]]] = {
    "resnet50": resnet50,
    "vgg16": vgg16,
    "mobilenet": mobilenet,
    "hard": hard,
    "deepbench": partial(_deepbench, "conv"),
    "deepbench-rnn": partial(_deepbench, "rnn"),
}

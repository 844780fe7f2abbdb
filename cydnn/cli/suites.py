"""The built-in lists of problems. The convolutional networks take 32 images of 224 x 224."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import resources
from typing import NamedTuple, cast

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


class _Transformer(NamedTuple):
    """A stack of equal blocks, and the batch that it is timed on."""

    blocks: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    batch: int
    tokens: int
    causal: bool = False
    gated: bool = False
    norm: str = "layer"
    affine: bool = True


_TRANSFORMERS = {
    "GPT-2": _Transformer(12, 768, 3072, 12, 12, batch=8, tokens=1024, causal=True),
    "Llama-3-8B": _Transformer(
        32, 4096, 14336, 32, 8, batch=1, tokens=8192, causal=True, gated=True, norm="rms"
    ),
    "ViT-B/16": _Transformer(12, 768, 3072, 12, 12, batch=64, tokens=197),
    "DiT-XL/2": _Transformer(28, 1152, 4608, 16, 16, batch=8, tokens=1024, affine=False),
}


def _block(model: _Transformer) -> Iterator[Request]:
    """Weights are (outputs, inputs), as PyTorch's. Projections of one input are one product."""

    def linear(name: str, inputs: int, outputs: int) -> Request:
        fields: Fields = {"m": model.batch * model.tokens, "n": outputs, "k": inputs, "transpose": "NT"}
        return Request("gemm", fields | {"bias": not model.gated}, name)

    size = model.width // model.heads
    norm: Fields = {"norm": model.norm, "input": (model.batch, model.tokens, model.width)}
    attention: Fields = {"batch": model.batch, "queries": model.tokens, "head_size": size}
    attention |= {"heads": model.heads, "key_heads": model.key_heads, "order": "BSHD"}
    yield Request("normalization", norm | {"weight": model.affine}, "norm", times=2)
    yield linear("qkv", model.width, (model.heads + 2 * model.key_heads) * size)
    yield Request(
        "attention", attention | {"causal": "top_left" if model.causal else "none"}, "attention"
    )
    yield linear("out", model.width, model.width)
    yield linear("up", model.width, 2 * model.hidden if model.gated else model.hidden)
    yield linear("down", model.hidden, model.width)


def transformers() -> Iterator[Request]:
    """The blocks of four models in bfloat16. The diffusion transformer's images are 512 x 512."""
    for name, model in _TRANSFORMERS.items():
        for request in _block(model):
            yield request._replace(
                fields={**request.fields, "dtype": "bfloat16"},
                name=f"{name} {request.name}",
                times=request.times * model.blocks,
            )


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
    "transformers": transformers,
    "deepbench": partial(_deepbench, "conv"),
    "deepbench-rnn": partial(_deepbench, "rnn"),
}

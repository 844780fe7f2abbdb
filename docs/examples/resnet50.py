"""ResNet-50 inference in float16 NHWC. Each layer, with its batch norm, residual and ReLU, is one plan.

    python resnet50.py WEIGHTS.safetensors IMAGE... [--search] [--graph]

The weights have torchvision's names. It needs the packages safetensors and pillow.
"""

import argparse
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import cydnn

Tensor = tuple[cydnn.TensorDescriptor, cydnn.DeviceArray]


class ResNet50:
    """Write `images` (N, 3, H, W), call the network or launch its graph, and read `logits`."""

    def __init__(
        self, handle: cydnn.Handle, weights: Mapping[str, Any], shape: tuple[int, ...], search: bool
    ) -> None:
        self.handle, self.weights, self.search = handle, weights, search
        self.steps: list[Callable[[], None]] = []
        self.searched: set[str] = set()
        self.buffers: dict[Any, Tensor] = {}
        images = self.buffer("images", shape)
        x = self.pool(self.convolve(images, *self.folded("conv1", "bn1"), "stem", stride=2))
        for stage, blocks in enumerate((3, 4, 6, 3), 1):
            x = self.first_block(x, f"layer{stage}.0.", stride=1 if stage == 1 else 2)
            for block in range(1, blocks):
                x = self.block(x, f"layer{stage}.{block}.")
        w, b = weights["fc.weight"][..., None, None], weights["fc.bias"]
        logits = self.convolve(self.average(x), w, b, "logits", activation=None)
        self.images, self.logits = images[1], logits[1][:, :, 0, 0]

    def __call__(self) -> None:
        for step in self.steps:
            step()

    def graph(self) -> cydnn.CudaGraph:
        """The whole network as one CUDA graph."""
        self()  # the first call builds the plans
        with self.handle.capture() as graph:
            self()
        return graph

    def buffer(self, role: str, shape: tuple[int, ...]) -> Tensor:
        """Blocks of one size share their arrays, which then stay in the L2 cache more often."""
        if (role, shape) not in self.buffers:
            descriptor = cydnn.TensorDescriptor(shape, "float16", "NHWC")
            self.buffers[role, shape] = descriptor, descriptor.zeros(stream=self.handle.stream)
        return self.buffers[role, shape]

    def block(self, x: Tensor, name: str) -> Tensor:
        w, b = self.folded(name + "conv3", name + "bn3")
        return self.convolve(self.bottleneck(x, name, 1), w, b, "block", residual=x)

    def first_block(self, x: Tensor, name: str, stride: int) -> Tensor:
        """It ends in a sum of two 1x1 convolutions, which is one convolution of both inputs joined."""
        inputs = self.bottleneck(x, name, stride)[1], x[1][:, :, ::stride, ::stride]
        w, b = self.folded(name + "conv3", name + "bn3")
        shortcut_w, shortcut_b = self.folded(name + "downsample.0", name + "downsample.1")
        w, b = np.concatenate([w, shortcut_w], 1), b + shortcut_b
        batch, _, *size = inputs[0].shape
        joined = self.buffer("joined", (batch, w.shape[1], *size))
        self.steps.append(partial(cydnn.ops.concatenate, inputs, 1, out=joined[1], handle=self.handle))
        return self.convolve(joined, w, b, "block")

    def bottleneck(self, x: Tensor, name: str, stride: int) -> Tensor:
        x = self.convolve(x, *self.folded(name + "conv1", name + "bn1"), "first")
        return self.convolve(x, *self.folded(name + "conv2", name + "bn2"), "second", stride)

    def folded(self, conv: str, norm: str) -> tuple[Any, Any]:
        """The filter and bias of a convolution with the batch norm after it."""
        scale, shift, mean, variance = (
            self.weights[f"{norm}.{part}"].astype(np.float32)
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = scale / np.sqrt(variance + 1e-5)
        return self.weights[f"{conv}.weight"] * scale[:, None, None, None], shift - mean * scale

    def convolve(
        self,
        x: Tensor,
        w: Any,
        b: Any,
        role: str,
        stride: int = 1,
        activation: Any = "relu",
        residual: Tensor | None = None,
    ) -> Tensor:
        """activation(conv(x, w) + residual + b), which is written over the residual."""
        conv, handle = cydnn.ConvolutionDescriptor(w.shape[2] // 2, stride), self.handle
        w_desc = cydnn.FilterDescriptor(w.shape, "float16", "NHWC")
        b_desc = cydnn.TensorDescriptor((1, len(b), 1, 1), "float16", "NHWC")
        w, b = (
            d.to_device(v.reshape(d.shape), stream=handle.stream) for d, v in [(w_desc, w), (b_desc, b)]
        )
        y = residual or self.buffer(role, conv.output_shape(x[0], w_desc))
        z_desc, z = residual or (None, None)
        options = {"activation": activation, "z_desc": z_desc}
        if self.search and (key := repr((conv, x[0], w_desc, options))) not in self.searched:
            conv.search_forward_bias_activation(handle, x[0], w_desc, b_desc, y[0], **options)
            self.searched.add(key)
        arrays = *x, w_desc, w, b_desc, b, *y
        self.steps.append(partial(conv.forward_bias_activation, handle, *arrays, z=z, **options))
        return y

    def pool(self, x: Tensor) -> Tensor:
        y = self.buffer("pooled", cydnn.PoolingDescriptor(3, 1, 2).output_descriptor(x[0]).shape)
        max_pool = partial(cydnn.functional.max_pool, kernel_size=3, stride=2, padding=1)
        self.steps.append(partial(max_pool, x[1], out=y[1], handle=self.handle))
        return y

    def average(self, x: Tensor) -> Tensor:
        y = self.buffer("means", (*x[0].shape[:2], 1, 1))
        mean = partial(cydnn.ops.mean, axis=(2, 3), keepdims=True)
        self.steps.append(partial(mean, x[1], out=y[1], handle=self.handle))
        return y


def read_image(path: str) -> np.ndarray[Any, Any]:
    """The middle of an image as (3, 224, 224), scaled as the network was trained."""
    pixels = np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), (256, 256)))[16:-16, 16:-16]
    return ((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify images with ResNet-50.")
    parser.add_argument("weights", help="a safetensors file")
    parser.add_argument("images", nargs="+")
    parser.add_argument("--search", action="store_true", help="time each layer's plans first")
    parser.add_argument("--graph", action="store_true", help="run it as one CUDA graph")
    arguments = parser.parse_args()
    batch = np.stack([read_image(path) for path in arguments.images])
    network = ResNet50(cydnn.Handle(), load_file(arguments.weights), batch.shape, arguments.search)
    run = network.graph().launch if arguments.graph else network
    network.images.copy_from(batch)
    run()
    for path, logits in zip(arguments.images, network.logits.to_host(), strict=True):
        print(f"{path}: ImageNet classes", *np.argsort(-logits)[:5])


if __name__ == "__main__":
    main()

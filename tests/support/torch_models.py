"""Networks in the shapes of well-known ones, with random weights. `depth` caps each stage's blocks."""

import torch
from torch import nn
from torch.nn import functional as F


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        y = F.layer_norm(x.permute(0, 2, 3, 1), self.normalized_shape, self.weight, self.bias, self.eps)
        return y.permute(0, 3, 1, 2)


def normed(inputs, outputs, window=1, stride=1, groups=1, activation=nn.ReLU, ndim=2):
    conv, norm = (nn.Conv2d, nn.BatchNorm2d) if ndim == 2 else (nn.Conv3d, nn.BatchNorm3d)
    layers = [
        conv(inputs, outputs, window, stride, window // 2, groups=groups, bias=False),
        norm(outputs),
    ]
    return nn.Sequential(*layers, *([activation(inplace=True)] if activation else []))


def classifier(layers, width, ndim=2):
    pool = nn.AdaptiveAvgPool2d(1) if ndim == 2 else nn.AdaptiveAvgPool3d(1)
    return nn.Sequential(*layers, pool, nn.Flatten(), nn.Linear(width, 1000))


def perceptron(width):
    return nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)


class ConvNeXtBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.perceptron = nn.Sequential(*perceptron(width))
        self.gain = nn.Parameter(torch.full((width,), 0.1))

    def forward(self, x):
        return x + (self.gain * self.perceptron(self.conv(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)


def convnext_t(depth=None):
    layers = [nn.Conv2d(3, 96, 4, 4), ChannelNorm(96)]
    for width, blocks in (96, 3), (192, 3), (384, 9), (768, 3):
        if width > 96:
            layers += [ChannelNorm(width // 2), nn.Conv2d(width // 2, width, 2, 2)]
        layers += [ConvNeXtBlock(width) for _ in range(blocks)[:depth]]
    return classifier(layers, 768)


def large_windows(depth=None):
    """After RepLKNet-31B, without its small parallel windows."""
    layers = [normed(3, 128, 3, 2), normed(128, 128, 3, 2, 128)]
    for width, window, blocks in (128, 31, 2), (256, 29, 2), (512, 27, 18), (1024, 13, 2):
        if width > 128:
            layers += [normed(width // 2, width), normed(width, width, 3, 2, width)]
        for _ in range(blocks)[:depth]:
            spatial = normed(width, width), normed(width, width, window, 1, width)
            layers.append(Residual(*spatial, normed(width, width, activation=None)))
            layers.append(Residual(normed(width, 4 * width), normed(4 * width, width, activation=None)))
    return classifier(layers, 1024)


def inverted(inputs, inner, outputs, stride, activation, ndim):
    layers = [normed(inputs, inner, activation=activation, ndim=ndim)] if inner != inputs else []
    layers.append(normed(inner, inner, 3, stride, inner, activation, ndim))
    layers.append(normed(inner, outputs, activation=None, ndim=ndim))
    return (Residual if stride == 1 and inputs == outputs else nn.Sequential)(*layers)


def video(depth=None):
    """After X3D-M, without its squeeze and excitation."""
    layers, inputs = [normed(3, 24, 3, (1, 2, 2), ndim=3)], 24
    for width, blocks in (24, 3), (48, 5), (96, 11), (192, 7):
        for at in range(blocks)[:depth]:
            layers.append(inverted(inputs, width * 9 // 4, width, 1 if at else (1, 2, 2), nn.SiLU, 3))
            inputs = width
    return classifier([*layers, normed(192, 432, ndim=3)], 432, 3)


def mobilenet_v2(depth=None):
    layers, inputs = [normed(3, 32, 3, 2, activation=nn.ReLU6)], 32
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for width, blocks, stride in stages:
        for at in range(blocks)[:depth]:
            inner = inputs if width == 16 else 6 * inputs
            layers.append(inverted(inputs, inner, width, 1 if at else stride, nn.ReLU6, 2))
            inputs = width
    return classifier([*layers, normed(320, 1280, activation=nn.ReLU6)], 1280)


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        last = normed(width, 4 * width, activation=None)
        self.body = nn.Sequential(normed(inputs, width), normed(width, width, 3, stride), last)
        self.shortcut = nn.Identity()
        if inputs != 4 * width:
            self.shortcut = normed(inputs, 4 * width, 1, stride, activation=None)

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu_()


def resnet50(depth=None):
    layers, inputs = [normed(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for at in range(blocks)[:depth]:
            layers.append(Bottleneck(inputs, width, 1 if at or width == 64 else 2))
            inputs = 4 * width
    return classifier(layers, 2048)


class Attention(nn.Module):
    def __init__(self, width, attend, causal):
        super().__init__()
        self.attend, self.causal = attend, causal
        self.inward, self.outward = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.inward(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        return self.outward(self.attend(q, k, v, is_causal=self.causal).transpose(1, 2).flatten(2))


def transformer_blocks(depth, attend=F.scaled_dot_product_attention, causal=False):
    layers = []
    for _ in range(12)[:depth]:
        layers += [
            Residual(nn.LayerNorm(768), Attention(768, attend, causal)),
            Residual(*perceptron(768)),
        ]
    return nn.Sequential(*layers, nn.LayerNorm(768))


class ViTB(nn.Module):
    def __init__(self, depth=None):
        super().__init__()
        self.patches, self.blocks = nn.Conv2d(3, 768, 16, 16), transformer_blocks(depth)
        self.places, self.head = nn.Parameter(0.02 * torch.randn(197, 768)), nn.Linear(768, 1000)

    def forward(self, x):
        tokens = F.pad(self.patches(x).flatten(2).mT, (0, 0, 1, 0))
        return self.head(self.blocks(tokens + self.places[: tokens.shape[1]])[:, 0])


def language_model(attend, depth=None):
    """GPT-2's blocks over 1,000 words."""
    layers = (
        nn.Embedding(1000, 768),
        transformer_blocks(depth, attend, causal=True),
        nn.Linear(768, 1000),
    )
    return nn.Sequential(*layers)


def training_step(model, device):
    """A function that trains on one batch in bfloat16 autocast, and gives the loss."""
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4, fused=device == "cuda")

    def step(x, labels):
        with torch.autocast(device, torch.bfloat16):
            loss = F.cross_entropy(model(x).flatten(0, -2), labels.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def losses(model, device, seed, steps=200, batch=64, size=64):
    """Of a training on fresh noisy images of ten patterns. `seed` chooses the batches."""
    patterns = torch.randn(10, 3, size, size, generator=torch.Generator().manual_seed(0)).to(device)
    step, generator, found = training_step(model, device), torch.Generator(device).manual_seed(seed), []
    for _ in range(steps):
        labels = torch.randint(10, (batch,), generator=generator, device=device)
        noise = torch.randn(batch, 3, size, size, generator=generator, device=device)
        x = (patterns[labels] / 4 + noise).contiguous(memory_format=torch.channels_last)
        found.append(step(x, labels))
    return torch.stack(found)

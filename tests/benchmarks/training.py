"""Training steps of PyTorch models with `cydnn.torch`, beside the plain models in benchmark mode.

A step is the forward and backward passes in bfloat16 autocast and channels last, and then AdamW. Times
are wall times. The transformer has a new length at each step, and each of its attentions starts with
nothing compiled. `--summaries` shows each layer's way, and `--tiny` only checks the script, on the CPU.
"""

import argparse
import copy
import os
import random
import statistics
import tempfile
import time
from contextlib import nullcontext
from functools import partial

import torch
from harness import heading
from printing import progress, row, table
from torch.nn.attention import SDPBackend, sdpa_kernel

import cydnn
import cydnn.torch
from support import torch_models as models

IMAGES = 64, 3, 224, 224
# The model, its input's shape, and whether both sides are compiled.
MODELS = {
    "ConvNeXt-T": (models.convnext_t, IMAGES, False),
    "ConvNeXt-T, compiled": (models.convnext_t, IMAGES, True),
    "large depthwise windows": (models.large_windows, (32, *IMAGES[1:]), False),
    "video, 3-D depthwise": (models.video, (8, 3, 16, 224, 224), False),
    "ResNet-50": (models.resnet50, IMAGES, False),
    "MobileNetV2": (models.mobilenet_v2, IMAGES, False),
    "ViT-B": (models.ViTB, IMAGES, False),
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("words", nargs="*", help="only the rows whose names have one of these")
parser.add_argument("--summaries", action="store_true")
parser.add_argument("--tiny", action="store_true")
OPTIONS = parser.parse_args()
TINY = OPTIONS.tiny
DEVICE, DEPTH, STEPS = ("cpu", 1, 2) if TINY else ("cuda", None, 200)


def is_wanted(name):
    return not OPTIONS.words or any(word in name for word in OPTIONS.words)


def begin(title, *columns):
    table(title, "a check on the CPU", columns) if TINY else heading(title, columns)


def seconds_of(work):
    torch.get_device_module(DEVICE).synchronize()
    began = time.perf_counter()
    work()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - began


def peak_memory(step):
    """The most bytes during a step, in PyTorch's pool beyond those before it, and in cydnn's."""
    if TINY:
        return 1, 0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    cydnn.devices.reset_peak_memory()
    step()
    return torch.cuda.max_memory_allocated() - before, cydnn.memory_usage().peak


def with_twin(make, shape):
    """A model, its accelerated copy, an input, and the seconds that accelerating took."""
    torch.manual_seed(0)
    format = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    plain = make(DEPTH).to(DEVICE, memory_format=format)
    x = torch.randn(shape, device=DEVICE).contiguous(memory_format=format)
    fast = copy.deepcopy(plain)
    with torch.autocast(DEVICE, torch.bfloat16):
        seconds = seconds_of(
            partial(cydnn.torch.accelerate, fast, x, search=not TINY, progress=not TINY)
        )
    if OPTIONS.summaries:
        progress(cydnn.torch.summary(fast))
    return plain, fast, x, seconds


def compare_steps(name, make, shape, is_compiled):
    shape = (2, 3, *[2] * (len(shape) - 4), 32, 32) if TINY else shape
    *pair, x, start = with_twin(make, shape)
    labels = torch.randint(1000, shape[:1], device=DEVICE)
    if is_compiled:
        pair = [torch.compile(model, backend="aot_eager" if TINY else "inductor") for model in pair]
    steps = [partial(models.training_step(model, DEVICE), x, labels) for model in pair]
    count, times = 1 if TINY else 10, [[], []]
    for turn in range(2 if TINY else 8):
        for side in (0, 1)[:: -1 if turn % 2 else 1]:
            times[side].append(
                seconds_of(lambda side=side: [steps[side]() for _ in range(count)]) / count
            )
    theirs, ours = (statistics.median(each[1:]) for each in times)
    memory = sum(peak_memory(steps[1])) / peak_memory(steps[0])[0]
    figures = f"{1e3 * ours:.1f}", f"{1e3 * theirs:.1f}", f"{ours / theirs:.2f}", f"{memory:.2f}"
    row(f"{name}, {'x'.join(map(str, shape))}", *figures, f"{start:.0f}")


def changing_lengths():
    def train(attend, back_end=nullcontext):
        torch.manual_seed(0)
        step = models.training_step(models.language_model(attend, DEPTH).to(DEVICE), DEVICE)
        lengths = random.Random(0).sample(range(4, 9) if TINY else range(256, 1025), STEPS)
        batches = [torch.randint(1000, (8, length + 1), device=DEVICE) for length in lengths]
        with back_end():
            return seconds_of(lambda: [step(words[:, :-1], words[:, 1:]) for words in batches])

    own = torch.nn.functional.scaled_dot_product_attention
    flash = partial(train, own, partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION))
    flash()  # so that no side pays for the first use of the other layers
    ours, theirs = train(cydnn.torch.scaled_dot_product_attention), train(own)
    begin(f"GPT-2's blocks, {STEPS} steps of 8 sequences, with compiling", "s", "cydnn over it")
    row("cydnn", f"{ours:.1f}", "")
    row("PyTorch", f"{theirs:.1f}", f"{ours / theirs:.2f}")
    row("PyTorch's flash back end", f"{(seconds := flash()):.1f}", f"{ours / seconds:.2f}")


def loss_curves():
    batch, size = (2, 32) if TINY else (64, 64)
    plain, fast, _, _ = with_twin(models.convnext_t, (batch, 3, size, size))
    runs = (copy.deepcopy(plain), 0), (plain, 1), (fast, 0)
    first, other, ours = (
        models.losses(model, DEVICE, seed, STEPS, batch, size) for model, seed in runs
    )
    gap, noise = ((curve - first).abs().mean().item() for curve in (ours, other))
    begin(f"ConvNeXt-T's losses over {STEPS} steps", "mean distance from the plain model's")
    row("the plain model with another seed", f"{noise:.4f}")
    row("the accelerated model", f"{gap:.4f}")


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(CYDNN_KERNEL_CACHE=f"{folder}/kernels", CUDA_CACHE_PATH=f"{folder}/nvrtc")
        cydnn.set_device("cpu" if TINY else 0)
        columns = "cydnn, ms", "PyTorch, ms", "ratio", "peak memory, ratio"
        begin("A training step", *columns, "accelerate, s")
        for name in filter(is_wanted, MODELS):
            compare_steps(name, *MODELS[name])
        if is_wanted("transformer"):
            changing_lengths()
        if is_wanted("losses"):
            loss_curves()

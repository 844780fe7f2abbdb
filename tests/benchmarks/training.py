"""Training steps of PyTorch models after `accelerate`, beside the plain models in benchmark mode.

A step is the forward and backward passes in bfloat16 autocast and channels last, and then AdamW. Times
are wall times. The GPU's work is a step's time when the host has a head start, and the host's time is
that of enqueueing a step. The networks are those of tests/support/torch_models.py, with random weights.
The losses are of a training on noisy images of ten patterns. `--summaries` shows each layer's way.
"""

import argparse
import copy
import re
import time
from functools import partial

import torch
from harness import heading, medians
from printing import progress, row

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
STEPS_A_TURN, TURNS, CURVE_STEPS = 5, 7, 200
HEAD_START = 100_000_000  # in the GPU's cycles, which is about 50 ms


def seconds_of(step):
    began = time.perf_counter()
    for _ in range(STEPS_A_TURN):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / STEPS_A_TURN


def host_seconds_of(step):
    """To enqueue one step. If that is most of a step's time, the GPU waits for the host."""
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


def gpu_seconds_of(step):
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(HEAD_START)
    start.record()
    step()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1000


def peak_memory(step):
    """The most bytes during a step, in PyTorch's pool beyond those before it, and in cydnn's."""
    step()  # the first one compiles, and makes the optimiser's state
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    cydnn.devices.reset_peak_memory()
    step()
    return torch.cuda.max_memory_allocated() - before, cydnn.memory_usage().peak


def with_twin(make, shape):
    """A model, its accelerated copy, and an input."""
    torch.manual_seed(0)
    format = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    plain = make().to("cuda", memory_format=format)
    x = torch.randn(shape, device="cuda").contiguous(memory_format=format)
    with torch.autocast("cuda", torch.bfloat16):
        return plain, cydnn.torch.accelerate(copy.deepcopy(plain), x), x


def switched_calls(model):
    return re.search(r"(\d+ of \d+) calls\.$", cydnn.torch.summary(model))[1]


def compare_steps(name, shows_summary):
    make, shape, is_compiled = MODELS[name]
    plain, fast, x = with_twin(make, shape)
    if shows_summary:
        progress(cydnn.torch.summary(fast))
    labels = torch.randint(1000, shape[:1], device="cuda")
    pair = map(torch.compile, (plain, fast)) if is_compiled else (plain, fast)
    steps = [partial(models.training_step(model, "cuda"), x, labels) for model in pair]
    (their_bytes, _), our_bytes = map(peak_memory, steps)
    figures = []
    for clock in seconds_of, gpu_seconds_of, host_seconds_of:
        theirs, ours = medians({step: partial(clock, step) for step in steps}, TURNS).values()
        figures += [f"{1e3 * ours:.1f}", f"{1e3 * theirs:.1f}"]
        if clock is seconds_of:
            figures.append(f"{ours / theirs:.2f}")
    memory = f"{sum(our_bytes) / their_bytes:.2f}"
    row(f"{name}, {'x'.join(map(str, shape))}", *figures, memory, switched_calls(fast))


def loss_curves():
    plain, fast, _ = with_twin(models.convnext_t, IMAGES)
    runs = (copy.deepcopy(plain), 0), (plain, 1), (fast, 0)
    first, other, ours = (
        models.losses(model, "cuda", seed, CURVE_STEPS, IMAGES[0], IMAGES[-1]) for model, seed in runs
    )
    columns = "first loss", "mean of the last 20", "mean distance from the plain model's"
    heading(f"ConvNeXt-T's losses over {CURVE_STEPS} steps", columns)
    curves = {"plain": first, "plain, with another seed": other, "accelerated": ours}
    for name, curve in curves.items():
        row(
            name,
            *(f"{each:.4f}" for each in (curve[0], curve[-20:].mean(), (curve - first).abs().mean())),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="only the rows with one, or 'losses'")
    parser.add_argument("--summaries", action="store_true")
    arguments = parser.parse_args()
    wanted = [name for name in (*MODELS, "losses") if any(word in name for word in arguments.words)]
    torch.backends.cudnn.benchmark = True
    parts = [f"{side}'s {part}" for part in ("GPU", "host") for side in ("cydnn", "PyTorch")]
    columns = "cydnn", "PyTorch", "ratio", *parts, "peak memory, ratio", "switched"
    heading("A training step, in ms", columns)
    for name in wanted:
        loss_curves() if name == "losses" else compare_steps(name, arguments.summaries)


if __name__ == "__main__":
    main()

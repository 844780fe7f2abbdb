"""`functional`'s layer, RMS and group norm in bfloat16 with no search, beside eager PyTorch.

GPU times are by graph replay, so the smaller arrays stay in the cache. Both passes are a forward that
keeps its statistics, and then all gradients.
"""

import time
from functools import partial

import torch
from harness import heading, medians, replayer
from printing import row

from cydnn import functional as F

# The norm, the input's shape, and whether it has parameters. Group norms have 32 groups.
LAYERS = {
    "GPT-2": ("layer", (8, 1024, 768), True),
    "ViT-B/16": ("layer", (64, 197, 768), True),
    "DiT-XL/2": ("layer", (8, 1024, 1152), False),
    "Llama-3-8B": ("rms", (1, 8192, 4096), True),
    "Llama-3-8B, decoding": ("rms", (16, 1, 4096), True),
    "U-Net, first level": ("group", (8, 320, 64, 64), True),
    "U-Net, third level": ("group", (8, 1280, 16, 16), True),
    "image decoder": ("group", (1, 128, 512, 512), True),
}
COLUMNS = "cydnn, µs", "PyTorch, µs", "ratio"


def inputs(norm, shape, affine, format=torch.contiguous_format):
    """x, the normalised shape or the groups, and the parameters."""
    random = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    size, count = shape[1 if norm == "group" else -1], 1 if norm == "rms" else 2
    parameters = [random(size) for _ in range(count)] if affine else []
    x = random(shape).contiguous(memory_format=format)
    return x, 32 if norm == "group" else (size,), *parameters


def our_step(norm, dy, x, extent, *parameters):
    forward = getattr(F, f"{norm}_norm")
    if dy is None:
        return forward(x, extent, *parameters)
    _, *statistics = forward(x, extent, *parameters, return_stats=True)
    weight = parameters[0] if parameters else None
    return getattr(F, f"{norm}_norm_backward")(dy, x, extent, weight, *statistics)


def their_step(norm, dy, x, extent, *parameters):
    forward = getattr(torch.nn.functional, f"{norm}_norm")
    if dy is None:
        return forward(x, extent, *parameters)
    leaves = [array.detach().requires_grad_() for array in (x, *parameters)]
    return torch.autograd.grad(forward(leaves[0], extent, *leaves[1:]), leaves, dy)


def compare(what, work, rounds):
    ours, theirs = medians(work, rounds).values()
    row(what, f"{1e6 * ours:,.1f}", f"{1e6 * theirs:,.1f}", f"{ours / theirs:.2f}")


def gpu_times(stream):
    heading("GPU time", COLUMNS)
    for name, (norm, shape, affine) in LAYERS.items():
        formats = {"": torch.contiguous_format}
        if norm == "group":
            formats[" NHWC"] = torch.channels_last
        for word, format in formats.items():
            given = inputs(norm, shape, affine, format)
            for passes, dy in ("forward", None), ("both passes", torch.randn_like(given[0])):
                torch.cuda.synchronize()
                steps = our_step, their_step
                work = {step: replayer(partial(step, norm, dy, *given), stream, 2) for step in steps}
                compare(f"{name}, {norm}, {'x'.join(map(str, shape))}{word}, {passes}", work, 5)


def host_times():
    def seconds(function, given):
        began = time.perf_counter()
        for _ in range(200):
            function(*given)
        return (time.perf_counter() - began) / 200

    heading("Host time of a small call, with its allocation", COLUMNS)
    for norm, shape in ("layer", (16, 768)), ("rms", (16, 4096)), ("group", (2, 64, 8, 8)):
        given, modules = inputs(norm, shape, True), (F, torch.nn.functional)
        work = {module: partial(seconds, getattr(module, f"{norm}_norm"), given) for module in modules}
        compare(f"{norm}_norm", work, 9)


if __name__ == "__main__":
    gpu_times(torch.cuda.Stream())
    host_times()

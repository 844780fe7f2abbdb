"""`functional.scaled_dot_product_attention` in bfloat16, beside PyTorch's default.

GPU times are by graph replay. A bucket's time is that of the whole call, with its copies. The wall
times of new lengths include all compiling, and each is from a process of its own that began with
empty caches, NVRTC's too, and has made one call already. Those processes run side by side.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch
from harness import geometric_mean, heading, medians, replayer
from printing import row

import cydnn
from cydnn import functional as F

# The batch, the heads of queries and of keys, the queries, the keys, the head size, and causality.
MODELS = {
    "GPT-2": (8, 12, 12, 1024, 1024, 64, True),
    "Llama-3-8B, 2k": (1, 32, 8, 2048, 2048, 128, True),
    "Llama-3-8B, 8k": (1, 32, 8, 8192, 8192, 128, True),
    "ViT-B/16": (64, 12, 12, 197, 197, 64, False),
    "diffusion transformer": (1, 24, 24, 4608, 4608, 128, False),
    "decoding": (16, 32, 8, 1, 4096, 128, False),
}
LENGTHS = random.Random(0).sample(range(100, 4097), 200)
theirs = torch.nn.functional.scaled_dot_product_attention


def inputs(batch, heads, key_heads, queries, keys, size, causal):
    """As a model's projections give them, with each token's heads side by side."""
    shapes = (queries, heads), (keys, key_heads), (keys, key_heads)
    made = (torch.randn(batch, *shape, size, dtype=torch.bfloat16, device="cuda") for shape in shapes)
    return [x.transpose(1, 2) for x in made], {"is_causal": causal, "enable_gqa": heads != key_heads}


def our_step(arrays, settings, trains):
    if not trains:
        return F.scaled_dot_product_attention(*arrays, **settings)
    _, state = F.scaled_dot_product_attention(*arrays, **settings, return_state=True)
    return F.scaled_dot_product_attention_backward(arrays[0], state)


def their_step(arrays, settings, trains):
    if not trains:
        return theirs(*arrays, **settings)
    leaves = [x.detach().requires_grad_() for x in arrays]
    return torch.autograd.grad(theirs(*leaves, **settings), leaves, arrays[0])


STEPS = {"cydnn": our_step, "PyTorch": their_step}


def gpu_times(stream):
    heading("GPU time", ("cydnn, µs", "PyTorch, µs", "ratio"))
    for name, sizes in MODELS.items():
        given = inputs(*sizes)
        for trains in (False, True) if name != "decoding" else (False,):
            work = {
                who: replayer(partial(step, *given, trains), stream, 2) for who, step in STEPS.items()
            }
            compare(
                f"{name}, {'both passes' if trains else 'forward'}", *medians(work, 5).values(), 1e6
            )


def compare(what, ours, other, unit):
    row(what, f"{unit * ours:,.1f}", f"{unit * other:,.1f}", f"{ours / other:.2f}")


def host_time():
    def seconds(call):
        began = time.perf_counter()
        for _ in range(200):
            call(*arrays, is_causal=True)
        return (time.perf_counter() - began) / 200

    arrays, _ = inputs(1, 4, 4, 64, 64, 64, True)
    calls = {"cydnn": F.scaled_dot_product_attention, "PyTorch": theirs}
    heading("Host time", ("cydnn, µs", "PyTorch, µs", "ratio"))
    times = medians({who: partial(seconds, call) for who, call in calls.items()}, 9)
    compare("a small call, with its allocation", *times.values(), 1e6)


def bucket_times(stream):
    heading("GPU time in a bucket", ("bucket, µs", "own plan, µs", "ratio"))
    handle, ratios = cydnn.Handle(stream=stream), []
    for model in "GPT-2", "Llama-3-8B, 2k":
        batch, heads, key_heads, _, _, size, _ = MODELS[model]
        for length, direction in (
            (600, "forward"),
            (1500, "forward"),
            (3300, "forward"),
            (1500, "backward"),
        ):
            problem = cydnn.AttentionProblem.of(
                batch,
                heads,
                length,
                size,
                key_heads=key_heads,
                causal=True,
                order="BSHD",
                direction=direction,
            )
            types = {"bfloat16": torch.bfloat16, "float32": torch.float32}
            arrays = [
                torch.empty_strided(
                    x.shape, x.strides, dtype=types[x.dtype.name], device="cuda"
                ).normal_()
                for x in problem.layouts
            ]
            own = problem.plan(handle)
            shared = problem.plan(handle, cydnn.Rewritten("joining a bucket", own.choice))
            work = {plan: replayer(partial(plan, *arrays), stream, 2) for plan in (shared, own)}
            times = medians(work, 5)
            compare(f"{model.partition(',')[0]}, {length}, {direction}", *times.values(), 1e6)
            ratios.append(times[shared] / times[own])
    row("geometric mean", "", "", f"{geometric_mean(ratios):.2f}")


def child(who, trains):
    """Print the seconds to the first result, and those for the new lengths."""

    def seconds(lengths):
        began = time.perf_counter()
        for length in lengths:
            STEPS[who](*inputs(1, 12, 12, length, length, 64, True), trains)
        torch.cuda.synchronize()
        return time.perf_counter() - began

    inputs(1, 1, 1, 1, 1, 8, True)
    print(json.dumps([seconds([64]), seconds(LENGTHS)]))


def started(folder, *arguments):
    environment = os.environ | {"CYDNN_KERNEL_CACHE": folder, "CUDA_CACHE_PATH": f"{folder}-nvrtc"}
    command = [sys.executable, __file__, json.dumps(arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)


def wall_times():
    with tempfile.TemporaryDirectory() as top:
        runs = {
            (who, trains): started(f"{top}/{who}{trains}", who, trains)
            for who in STEPS
            for trains in (False, True)
        }
        times = {key: json.loads(run.communicate()[0]) for key, run in runs.items() if not key[1]}
        again = json.loads(started(f"{top}/cydnnFalse", "cydnn", False).communicate()[0])
        times |= {key: json.loads(run.communicate()[0]) for key, run in runs.items() if key[1]}
    heading(
        f"Wall time of {len(LENGTHS)} new lengths from 100 to 4096", ("cydnn, s", "PyTorch, s", "ratio")
    )
    for trains, what in enumerate(("forward", "both passes")):
        compare(what, *(times[who, trains][1] for who in STEPS), 1)
    compare("forward, in a second process", again[1], times["PyTorch", False][1], 1)
    heading("A process's first result", ("seconds",))
    firsts = {
        "cydnn": times["cydnn", False],
        "cydnn, a second process": again,
        "PyTorch": times["PyTorch", False],
    }
    for what, (first, _) in firsts.items():
        row(what, f"{first:.2f}")


def main():
    stream = torch.cuda.Stream()
    host_time()
    gpu_times(stream)
    bucket_times(stream)
    wall_times()


if __name__ == "__main__":
    child(*json.loads(sys.argv[1])) if sys.argv[1:] else main()

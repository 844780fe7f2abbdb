"""The wall time to train GPT-2's blocks, with a new length from 256 to 1024 at each step.

A step is as in `training.py`, on 8 sequences. Only the attention differs between the rows. The process
starts with empty caches, NVRTC's too, so the times include all compiling.
"""

import os
import random
import tempfile
import time
from contextlib import nullcontext
from functools import partial

import torch
from harness import heading
from printing import row
from torch.nn.attention import SDPBackend, sdpa_kernel

import cydnn.torch
from support import torch_models as models

LENGTHS = random.Random(0).sample(range(256, 1025), 200)


def seconds_to_train(attend, back_end=nullcontext):
    torch.manual_seed(0)
    step = models.training_step(models.language_model(attend).cuda(), "cuda")
    batches = [torch.randint(1000, (8, length + 1), device="cuda") for length in LENGTHS]
    torch.cuda.synchronize()
    began = time.perf_counter()
    with back_end():
        for words in batches:
            step(words[:, :-1], words[:, 1:])
    torch.cuda.synchronize()
    return time.perf_counter() - began


def main():
    attend = torch.nn.functional.scaled_dot_product_attention
    flash = partial(seconds_to_train, attend, partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION))
    flash()  # so that no side pays for the first use of the other layers
    ours = seconds_to_train(cydnn.torch.scaled_dot_product_attention)
    others = {"PyTorch": seconds_to_train(attend), "PyTorch's flash back end": flash()}
    heading(f"{len(LENGTHS)} steps", ("seconds", "cydnn over it"))
    row("cydnn", f"{ours:.1f}", "")
    for name, seconds in others.items():
        row(name, f"{seconds:.1f}", f"{ours / seconds:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(CYDNN_KERNEL_CACHE=f"{folder}/kernels", CUDA_CACHE_PATH=f"{folder}/nvrtc")
        main()

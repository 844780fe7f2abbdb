"""Training steps for `cydnn profile` to run. They need a GPU, and import nothing of cydnn's.

python steps.py NAME STEPS [--autotune] [--no-tf32] [--profiler]

With --profiler, it prints the microseconds of the kernels that the framework's calls of cuDNN launched.
"""

import sys
import tempfile
from pathlib import Path

BATCH, SIDE, WIDTHS, BLOCKS = 32, 224, (96, 192, 384, 768), (3, 3, 9, 3)
LAYERS, HEADS, TOKENS, HEAD_SIZE = 4, 12, 1024, 64
JAX_CHANNELS, JAX_SIDE = (16, 32, 64), 56
CUDNN_OPERATORS = "aten::cudnn_convolution", "aten::convolution_backward", "cudnn_attention"


def convnext(torch):
    """ConvNeXt-T's layers. The convolutions have no bias, whose gradient is no work of cuDNN's."""
    nn, F = torch.nn, torch.nn.functional

    class Block(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.spatial = nn.Conv2d(width, width, 7, padding=3, groups=width, bias=False)
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

        def forward(self, x):
            y = self.spatial(x).permute(0, 2, 3, 1)
            return x + self.down(F.gelu(self.up(F.layer_norm(y, y.shape[-1:])))).permute(0, 3, 1, 2)

    layers = []
    for before, width, blocks in zip((3, *WIDTHS), WIDTHS, BLOCKS, strict=False):
        patch = 4 if before == 3 else 2
        layers.append(nn.Conv2d(before, width, patch, patch, bias=False))
        layers += [Block(width) for _ in range(blocks)]
    place = {"device": "cuda", "dtype": torch.float16, "memory_format": torch.channels_last}
    model, x = nn.Sequential(*layers).to(**place), torch.randn(BATCH, 3, SIDE, SIDE).to(**place)
    return lambda: model(x).float().mean().backward()


def transformer(torch):
    """A float32 patch convolution, and then layers of causal attention in bfloat16."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    width = HEADS * HEAD_SIZE
    patches = torch.nn.Conv2d(32, width, 4, 4, bias=False).cuda()
    linears = [torch.nn.Linear(width, width).cuda().bfloat16() for _ in range(3 * LAYERS)]
    images = torch.randn(8, 32, 128, 128, device="cuda")

    def step():
        x = patches(images).flatten(2).transpose(1, 2).contiguous().bfloat16()
        for first in range(0, len(linears), 3):
            projections = linears[first : first + 3]
            q, k, v = (f(x).unflatten(2, (HEADS, HEAD_SIZE)).transpose(1, 2) for f in projections)
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + y.transpose(1, 2).flatten(2)
        x.float().mean().backward()

    return step


def run_jax(steps, flags):
    """Two convolutions: both forward, both filters' gradients, and the second's data gradient."""
    import jax
    import jax.numpy as jnp

    def loss(filters, x):
        for w in filters:
            layouts = "NHWC", "HWIO", "NHWC"
            x = jnp.sin(jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layouts))
        return x.astype("float32").mean()

    pairs = zip(JAX_CHANNELS, JAX_CHANNELS[1:], strict=False)  # noqa: RUF007
    filters = [jnp.full((3, 3, *pair), 0.01, "float16") for pair in pairs]
    x, step = jnp.ones((8, JAX_SIDE, JAX_SIDE, JAX_CHANNELS[0]), "float16"), jax.jit(jax.grad(loss))
    if "--profiler" not in flags:
        for _ in range(steps):
            jax.block_until_ready(step(filters, x))
        return
    jax.block_until_ready(step(filters, x))  # which compiles it
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(steps):
                jax.block_until_ready(step(filters, x))
        (saved,) = Path(folder).rglob("*.xplane.pb")
        print(xla_cudnn_microseconds(jax.profiler.ProfileData.from_file(str(saved))))


def xla_cudnn_microseconds(profile):
    """The device time of those of XLA's operations that call cuDNN."""
    lines = [line for plane in profile.planes if "GPU" in plane.name for line in plane.lines]
    kernels = [event for line in lines if line.name.startswith("Stream") for event in line.events]
    of_cudnn = [event for event in kernels if "cudnn" in dict(event.stats).get("hlo_op", "")]
    return sum(event.duration_ns for event in of_cudnn) / 1000


def cudnn_microseconds(event):
    """The device time under the outermost of PyTorch's operators that call cuDNN."""
    if any(name in event.name for name in CUDNN_OPERATORS):
        return event.device_time_total
    return sum(map(cudnn_microseconds, event.cpu_children))


def run_torch(build, steps, flags):
    import torch

    torch.backends.cudnn.benchmark = "--autotune" in flags
    torch.backends.cudnn.allow_tf32 = "--no-tf32" not in flags
    step = build(torch)
    if "--profiler" not in flags:
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
        return
    step()  # which makes the plans
    with torch.profiler.profile() as profile:
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
    on_host = [event for event in profile.events() if event.device_type.name == "CPU"]
    print(sum(cudnn_microseconds(event) for event in on_host if event.cpu_parent is None))


if __name__ == "__main__":
    name, count, *given = sys.argv[1:]
    if name == "jax":
        run_jax(int(count), given)
    else:
        run_torch({"convnext": convnext, "transformer": transformer}[name], int(count), given)

"""The README's figures and their plot, from docs/performance.md. Run: python tests/regenerate.py"""

import re
from html import escape

from support import ROOT

README, PLOT = ROOT / "README.md", ROOT / "docs" / "speed.svg"
BEGIN, END = "<!-- figures from docs/performance.md -->\n", "<!-- end of the figures -->\n"
LAYERS = "**NHWC**"
WINNER, CUDNN = 0, 2  # columns of that table
RATIO = 2  # the column after cydnn's time and PyTorch's
OUR_GPU, THEIR_GPU = 3, 4  # columns of the table of training steps
TEXT = """\
- A ViT's patch embedding runs {gain[ViT patches]} as fast as by cuDNN's best engine, and ResNet's first
  layer {gain[ResNet stem]} as fast.
- Depthwise layers run {gain[MobileNet dw3]} as fast as by cuDNN's best with a 3x3 window,
  {gain[ConvNeXt dw7]} with 7x7, and {gain[RepLKNet dw31]} with 31x31.
- ResNet-50's inference as a CUDA graph is {batch_1} as fast as `torch.compile`'s at batch 1, and
  {batch_32} at batch 32.
- The call of a convolution is {host} as fast on the host as PyTorch's.
- Attention over 200 new sequence lengths, with all compiling, is {lengths} as fast as PyTorch's.
  Its kernels are the same.
- With [`accelerate`](docs/torch.md), a PyTorch network with large depthwise windows trains
  {large_windows} as fast, and a video network {video} as fast.

We gain little, or lose, in these cases:

- Ordinary dense layers stay with cuDNN's kernels. ResNet-50's convolutions are {dense_mean} as fast as
  PyTorch's on average, and the worst takes {dense_worst:.2f}x as long.
- LSTMs and GRUs train {rnn_mean} as fast as PyTorch's on average, but the worst shape takes
  {rnn_worst:.2f}x as long.
- Our checks make a `capi` call {least_added:.1f} to {most_added:.1f} µs slower on the host than the
  same call from C. A small ported network that waits for its host takes {port} as long as in C, and
  {planned_port} with `capi.use_plans()`.
- [`accelerate`](docs/torch.md#before-and-after) saves GPU time and adds host time, so a step that
  waits for its host can get slower. ConvNeXt-T's GPU work falls by {gpu_saving:.0%}. Its training step
  takes {eager_step:.2f}x as long as before, and {compiled_step:.2f}x under `torch.compile`.
- [Attention that cuDNN cannot fuse](docs/sdpa.md), as in float32, is many times slower than PyTorch's.
"""


def table(title):
    """The numbers of each row, by its name, of the first table whose title begins so."""
    page = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    lines = page[page.index(title) :].split("\n\n")[1].splitlines()[2:]
    rows = [line.strip("| ").split(" | ") for line in lines]
    return {name: [number(cell) for cell in cells] for name, *cells in rows}


def number(cell):
    digits = re.match(r"[\d,.]+", cell)
    return float(digits[0].replace(",", "")) if digits else None


def times(gain):
    return f"{gain:.0f}x" if gain >= 10 else f"{gain:.1f}x"


def gains_over_cudnn():
    return {name: row[CUDNN] / row[WINNER] for name, row in table(LAYERS).items()}


def ratio(title, row, column=0):
    """A number of the row whose name begins so."""
    return next(cells[column] for name, cells in table(title).items() if name.startswith(row))


def figures():
    gain = {name.removesuffix(", forward"): times(each) for name, each in gains_over_cudnn().items()}
    replay = "graph replay over compiled"
    host = "**A small convolution**"
    dense = "**resnet50, 3 directions, float16 NHWC**"
    rnn = "**DeepBench's LSTM and GRU training shapes, float16**"
    port = "**A step of a ported program**"
    training, convnext = "**A training step, in ms**", "ConvNeXt-T, 64"
    return TEXT.format(
        gain=gain,
        batch_1=times(1 / ratio("**float16 NHWC, batch 1**", replay)),
        batch_32=times(1 / ratio("**float16 NHWC, batch 32**", replay)),
        host=times(1 / ratio(host, "conv.forward over torch.conv2d")),
        lengths=times(1 / ratio("**Wall time of 200 new lengths", "both passes", RATIO)),
        port=times(ratio(port, "batch 64: the port,")),
        planned_port=times(ratio(port, "batch 64: the port with plans")),
        large_windows=times(1 / ratio(training, "large depthwise", RATIO)),
        video=times(1 / ratio(training, "video", RATIO)),
        gpu_saving=1 - ratio(training, convnext, OUR_GPU) / ratio(training, convnext, THEIR_GPU),
        eager_step=ratio(training, convnext, RATIO),
        compiled_step=ratio(training, "ConvNeXt-T, compiled", RATIO),
        dense_mean=times(1 / ratio(dense, "winner over PyTorch, geometric mean")),
        dense_worst=ratio(dense, "winner over PyTorch, worst"),
        rnn_mean=times(1 / ratio(rnn, "forward plus backward over PyTorch, geometric mean")),
        rnn_worst=ratio(rnn, "forward plus backward over PyTorch, worst"),
        least_added=ratio(host, "capi over C: bias gradient"),
        most_added=ratio(host, "capi over C: legacy forward"),
    )


def plot():
    """A bar for the forward pass of each layer."""
    gains = {
        name.removesuffix(", forward"): gain
        for name, gain in gains_over_cudnn().items()
        if name.endswith(", forward")
    }
    width, left, top, step = 720, 150, 44, 22
    scale, bottom = (width - left - 60) / max(gains.values()), top + step * len(gains)
    title = "How many times as fast as cuDNN's best: forward pass, bfloat16, NHWC"
    shapes = [
        f'<rect width="{width}" height="{bottom + 30}" fill="white"/>',
        f'<text x="12" y="24" font-size="15" font-weight="bold">{title}</text>',
    ]
    for place, name in enumerate(sorted(gains, key=gains.get, reverse=True)):
        y, length = top + step * place, scale * gains[name]
        shapes += [
            f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{left}" y="{y}" width="{length:.0f}" height="16" fill="#4a90c9"/>',
            f'<text x="{left + length + 6:.0f}" y="{y + 13}">{times(gains[name])}</text>',
        ]
    level = round(left + scale)
    shapes += [
        f'<path d="M{level} {top - 6}V{bottom + 4}" stroke="black" stroke-dasharray="3 3"/>',
        f'<text x="{level}" y="{bottom + 19}" text-anchor="middle">cuDNN</text>',
    ]
    size = f'width="{width}" height="{bottom + 30}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"])


def files():
    """The text of each, by its path."""
    before, rest = README.read_text(encoding="utf-8").split(BEGIN)
    return {README: before + BEGIN + figures() + END + rest.split(END)[1], PLOT: plot()}

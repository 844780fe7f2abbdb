"""The ResNet-50 example after its search, on 224x224 images, beside PyTorch on the same random weights.

PyTorch is in benchmark mode, and compiled with frozen weights. `--by-layer` times each of our calls.
The example folds each batch norm, and joins each projecting shortcut to its block's last convolution.
"""

import argparse
import copy
import time

import torch
import torch._inductor.config
from harness import heading, medians, replayer, report

import cydnn
from support import resnet


def in_half(network):
    return copy.deepcopy(network).to("cuda", torch.float16, memory_format=torch.channels_last)


def images_of(batch):
    return torch.randn(batch, 3, 224, 224, device="cuda").half().to(memory_format=torch.channels_last)


def compiled(network, images):
    """The network through torch.compile with frozen weights, after its first calls."""
    torch.backends.cudnn.benchmark = torch._inductor.config.freezing = True
    function = torch.compile(in_half(network), dynamic=False)
    for _ in range(3):
        function(images)
    return function


def wall_time(work, runs=10):
    def seconds():
        began = time.perf_counter()
        for _ in range(runs):
            work()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / runs

    return seconds


def compare(network, weights, batch, by_layer):
    heading(f"float16 NHWC, batch {batch}")
    images, stream, eager = images_of(batch), torch.cuda.Stream(), in_half(network)
    ours = resnet.example()["ResNet50"](cydnn.Handle(stream=stream), weights, images.shape, True)
    ours.images.copy_from(images)
    ours.graph().launch()
    torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.benchmark = False
    expected = copy.deepcopy(network).cuda()(images.float()).cpu().numpy()
    error = abs(ours.logits.to_host() - expected).max() / abs(expected).max()
    report("logits' largest error over the largest, against float32", 100 * error, unit="%")

    theirs = compiled(network, images)
    calls = medians({"cydnn": wall_time(ours), "eager PyTorch": wall_time(lambda: eager(images))}, 15)
    work = {"cydnn": ours, "eager PyTorch": lambda: eager(images), "compiled": lambda: theirs(images)}
    graphs = medians({name: replayer(call, stream, 4) for name, call in work.items()}, 25)
    for how, times in ("plain calls", calls), ("graph replay", graphs):
        for name, seconds in times.items():
            report(f"{how}, {name}", 1e3 * seconds, unit="ms")
    report("plain calls over eager PyTorch", calls["cydnn"] / calls["eager PyTorch"])
    report("graph replay over compiled PyTorch's", graphs["cydnn"] / graphs["compiled"])
    for step in ours.steps if by_layer else ():
        shapes = " ".join(str(a.shape) for a in step.args if isinstance(a, cydnn.DeviceArray))
        report(f"{step.func.__name__} {shapes}", 1e6 * replayer(step, stream, 8)(), unit="µs")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("batches", nargs="*", type=int, default=[1, 32])
    parser.add_argument("--by-layer", action="store_true", help="time each of our calls alone too")
    arguments = parser.parse_args()
    network, weights = resnet.random_network()
    for batch in arguments.batches:
        compare(network, weights, batch, arguments.by_layer)


if __name__ == "__main__":
    main()

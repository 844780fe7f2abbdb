"""What the benchmarks share: taking turns, graph replay through PyTorch, and the report."""

import math
import statistics
import sys
from pathlib import Path

import torch
from printing import row, table

import cydnn
from cydnn.runtime import libraries

sys.path.insert(0, str(Path(__file__).parents[1]))  # for `support`


def heading(title, columns=("measured",)):
    version = libraries.version_text(cydnn.cudnn_version())
    machine = f"{torch.cuda.get_device_name()}, cuDNN {version}, PyTorch {torch.__version__}"
    table(title, machine, columns)


def report(what, measured, *, unit="x"):
    figure = f"{measured:,.0f}" if abs(measured) >= 100 else f"{measured:#.3g}"
    row(what, f"{figure} {unit}")


def report_beside(what, ours, theirs):
    ratio = ours / theirs
    micros = (f"{1e6 * seconds:,.0f}" for seconds in (ours, theirs))
    row(what, *micros, f"{ratio:.2f}")


def take_turns(contenders, rounds):
    """Each contender's times. They take turns, so that a change in the machine hits all alike."""
    times = {name: [] for name in contenders}
    for turn in range(rounds + 1):
        order = list(contenders)[:: -1 if turn % 2 else 1]
        for name in order:
            times[name].append(contenders[name]())
            torch.cuda.synchronize()
    return {name: values[1:] for name, values in times.items()}


def medians(contenders, rounds):
    return {name: statistics.median(times) for name, times in take_turns(contenders, rounds).items()}


def replayer(work, stream, batch):
    """A function that gives the GPU's seconds for one run of `work`, which goes to `stream`."""
    graph = torch.cuda.CUDAGraph()
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.stream(stream):
        work()
        graph.capture_begin()
        for _ in range(batch):
            work()
        graph.capture_end()

    def seconds():
        graph.replay()
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 1000 / batch

    return seconds


def copy_seconds(source):
    """By plain calls, since a graph's copy of 1 GiB reaches only two thirds of an H200's rate."""
    target = torch.empty_like(source)
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def seconds():
        target.copy_(source)  # which keeps the host ahead
        start.record()
        target.copy_(source)
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 1000

    return medians({"copy": seconds}, 15)["copy"]


def geometric_mean(ratios):
    return math.exp(statistics.fmean(map(math.log, ratios)))

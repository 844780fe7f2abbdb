"""The layers of `cydnn bench hard` in bfloat16, beside PyTorch's benchmark mode, by graph replay.

"Default" is the way that runs with no search. cuDNN's best is the time that the search measured. A
depthwise layer's floor is the larger of its bytes at the measured copy rate, and its arithmetic at the
GPU's float32 peak.
"""

from functools import partial

import torch
from harness import copy_seconds, geometric_mean, heading, medians, replayer
from printing import progress, row
from search_quality import pytorch_call, tensors_of

import cydnn
from cydnn.cli import suites, workload

DIRECTIONS = {"forward": "forward", "backward_data": "data", "backward_filter": "filter"}


def floor_rates():
    """Bytes and float32 operations a second."""
    source = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    seconds, gpu = copy_seconds(source), torch.cuda.get_device_properties()
    return 2 * source.numel() / seconds, 2 * 128 * gpu.multi_processor_count * 1e3 * gpu.clock_rate


def measure(problem, handle, stream):
    """The search's results, and the seconds of its winner, the default and PyTorch."""
    default = problem.plan(handle)
    results = problem.search(handle)
    tensors = tensors_of(problem)
    *inputs, output = (tensors[name[-1]] for name in problem.operands)
    work = {
        "searched": partial(results.best, *inputs, torch.empty_like(output)),
        "default": partial(default, *inputs, torch.empty_like(output)),
        "torch": pytorch_call(problem, **tensors),
    }
    batch = max(1, min(round(300e-6 / results[0].gpu_time), 8))
    return results, medians({name: replayer(call, stream, batch) for name, call in work.items()}, 5)


def in_format(format, handle, stream, rates):
    columns = "winner, µs", "default, µs", "cuDNN's best, µs", "PyTorch, µs", "winner"
    heading(format, columns)
    over_pytorch, over_floor = {"searched": [], "default": []}, []
    for entry in workload.collect(suites.hard(), {"format": [format]}):
        problem = entry.problem
        results, times = measure(problem, handle, stream)
        cudnns = next(each for each in results if each.ok and not each.choice._is_ours())
        seconds = times["searched"], times["default"], cudnns.gpu_time, times["torch"]
        name = f"{entry.name}, {DIRECTIONS[problem.direction]}"
        row(name, *(f"{1e6 * each:,.0f}" for each in seconds), results[0].choice._brief())
        progress(f"{name}: searched in {results.seconds:.1f} s")
        for mode, ratios in over_pytorch.items():
            ratios.append(times[mode] / times["torch"])
        if problem.conv.groups == problem.x.shape[1] > 1:
            nbytes = sum(layout.nbytes for layout in problem.layouts)
            over_floor.append(times["searched"] / max(nbytes / rates[0], problem.flops / rates[1]))
    heading(f"{format}, in all", ("measured",))
    for mode, ratios in over_pytorch.items():
        row(f"{mode} over PyTorch, geometric mean of {len(ratios)}", f"{geometric_mean(ratios):.2f} x")
        row(f"{mode} over PyTorch, worst", f"{max(ratios):.2f} x")
    floor = f"the floor of {rates[0] / 1e12:.2f} TB/s and {rates[1] / 1e12:.0f} TFLOP/s"
    row(f"depthwise over {floor}, geometric mean", f"{geometric_mean(over_floor):.2f} x")


def main():
    torch.backends.cudnn.benchmark = True
    stream = torch.cuda.Stream()
    handle, rates = cydnn.Handle(stream=stream), floor_rates()
    for format in "NHWC", "NCHW":
        in_format(format, handle, stream, rates)


if __name__ == "__main__":
    main()

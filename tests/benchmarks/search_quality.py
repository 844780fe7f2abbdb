"""The GPU time of the search's winners, beside PyTorch's benchmark mode. Both replay CUDA graphs.

For DeepBench, `cydnn bench` first runs in another process: for its duration, for Find's choices, and to
see how well two runs agree. The last table times ResNet-50's plans by search and from a saved file.
"""

import argparse
import json
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from harness import geometric_mean, heading, medians, replayer, report
from printing import progress

import cydnn
from cydnn.cli import suites, workload
from support import python, run_script


def problems_of(suite, dtype, format):
    sweeps = {"dtype": [dtype], "format": [format], "direction": ["all"]}
    return [entry.problem for entry in workload.collect(suites.SUITES[suite](), sweeps)]


def pytorch_call(problem, x, w, y):
    conv = problem.conv
    settings = conv.stride, conv.padding, conv.dilation, False, [0] * len(conv.stride), conv.groups
    if problem.direction == "forward":
        return partial(torch.convolution, x, w, None, *settings)
    wanted = [problem.direction == "backward_data", problem.direction == "backward_filter", False]
    return partial(torch.ops.aten.convolution_backward, y, x, w, None, *settings, wanted)


def tensors_of(problem):
    tensors = {}
    for role in "xwy":
        layout = getattr(problem, role).layout
        dtype = getattr(torch, layout.dtype.name)
        tensor = torch.empty_strided(layout.shape, layout.strides, dtype=dtype, device="cuda")
        tensors[role] = tensor.uniform_(-1, 1)
    torch.cuda.synchronize()
    return tensors


def compare(problem, handle, stream):
    """The search's results, and its winner's GPU time over PyTorch's."""
    results, tensors = problem.search(handle, refresh=True), tensors_of(problem)
    *inputs, output = (tensors[name[-1]] for name in problem.operands)
    work = {
        "ours": partial(results.best, *inputs, torch.empty_like(output)),
        "torch": pytorch_call(problem, **tensors),
    }
    batch = max(1, min(round(500e-6 / results[0].gpu_time), 32))
    times = medians({name: replayer(call, stream, batch) for name, call in work.items()}, 7)
    ratio = times["ours"] / times["torch"]
    progress(
        f"{ratio:5.2f}x {1e6 * times['ours']:7.1f} µs, searched in {results.seconds:4.2f} s: {problem}"
    )
    return results, ratio


def beside_pytorch(suite, dtype, format):
    heading(f"{suite}, 3 directions, {dtype} {format}")
    stream = torch.cuda.Stream()
    handle = cydnn.Handle(stream=stream)
    rows = [compare(problem, handle, stream) for problem in problems_of(suite, dtype, format)]
    searches, ratios = zip(*rows, strict=True)
    first = [results.heuristic.gpu_time / results[0].gpu_time for results in searches]
    report(f"winner over PyTorch, geometric mean of {len(rows)}", geometric_mean(ratios))
    report("winner over PyTorch, worst", max(ratios))
    report("heuristics' first over the winner, geometric mean", geometric_mean(first))
    report("search time, median", statistics.median(results.seconds for results in searches), unit="s")
    return searches


def resnet50(folder):
    beside_pytorch("resnet50", "float32", "NCHW")
    beside_pytorch("resnet50", "float16", "NHWC")


def cache(folder):
    heading("resnet50, 3 directions, float16 NHWC, each time in a new process")
    code = """
        import time, cydnn
        from cydnn.cli import suites, workload
        sweeps = {"dtype": ["float16"], "format": ["NHWC"], "direction": ["all"]}
        entries, handle = workload.collect(suites.SUITES["resnet50"](), sweeps), cydnn.Handle()
        began = time.perf_counter()
        plans = [entry.problem.%s(handle)%s for entry in entries]
        print(time.perf_counter() - began, *(plan.choice for plan in plans), sep="\\n")
    """
    (searched, *winners), (loaded, *choices) = (
        run_script(code % how, CYDNN_CACHE=str(folder / "cache.json")).splitlines()
        for how in [("search", ".best"), ("plan", "")]
    )
    assert choices == winners
    report(f"{len(winners)} plans ready by search", float(searched), unit="s")
    report("the same from the cache", float(loaded), unit="s")
    report("the cache's time over the search's", float(loaded) / float(searched))


def deepbench(folder):
    began, path = time.perf_counter(), folder / "deepbench.json"
    flags = "--dtype", "float16", "--format", "NHWC", "--direction", "all", "--json", path
    command = python("-m", "cydnn", "bench", "deepbench", *flags, "--html", path.with_suffix(".html"))
    seconds = time.perf_counter() - began
    assert command.returncode == 0, command.stdout + command.stderr
    records = json.loads(path.read_text())["problems"]
    searches = beside_pytorch("deepbench", "float16", "NHWC")
    report("cydnn bench deepbench, with Find", seconds, unit="s")
    winners = [record["candidates"][0]["gpu_time"] for record in records]
    found = [
        record["candidates"][record["find"]]["gpu_time"] / winner
        for record, winner in zip(records, winners, strict=True)
        if record["find"] is not None and record["candidates"][record["find"]]["gpu_time"]
    ]
    pairs = [sorted((a, results[0].gpu_time)) for a, results in zip(winners, searches, strict=True)]
    report(f"Find's choice over the winner, geometric mean of {len(found)}", geometric_mean(found))
    apart = statistics.fmean(slow > 1.05 * fast for fast, slow in pairs)
    report("winners whose times in two runs differ by over 5%", 100 * apart, unit="%")


PARTS = {part.__name__: part for part in (resnet50, deepbench, cache)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS, help="by default, all")
    parser.add_argument("--keep", type=Path, help="a folder for the files that the run writes")
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    with tempfile.TemporaryDirectory() as folder:
        for part in [arguments.part] if arguments.part else PARTS:
            PARTS[part]((arguments.keep or Path(folder)).absolute())


if __name__ == "__main__":
    main()

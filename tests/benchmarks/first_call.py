"""ResNet-50's convolutions at batch 32, in float16 NHWC, each with a bias and a tanh, for which cuDNN
compiles an engine. Building is the wall time to make that engine's plan, and the trial is the wall time
of its check. The caches of compiled kernels are off. The kernel that makes the check is compiled once
on a machine, which is timed apart.
"""

import os
import statistics
import time

os.environ.update(CUDA_CACHE_DISABLE="1", CYDNN_KERNEL_CACHE="")

from harness import heading, report

import cydnn
from cydnn import graph
from cydnn.cli import suites, workload
from cydnn.tuning import trial
from cydnn.tuning.ways import REFUSALS, Terms


def timed(work):
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def fused(problem):
    x, w = (graph.Tensor(part.shape, "float16", "NHWC") for part in (problem.x, problem.w))
    bias = graph.Tensor((1, w.shape[0], 1, 1), "float16", "NHWC")
    sums = graph.convolution(x, w, padding=problem.conv.padding, stride=problem.conv.stride)
    return graph.OperationGraph([x, w, bias], graph.pointwise("tanh", sums + bias)).problem


def seconds(handle, problem):
    """To build the first engine that compiles, and to try it."""
    for way in problem._ways(handle, Terms()):
        if "runtime_compilation" in way.notes:
            try:
                runner, building = timed(lambda: way.runner(Terms()))  # noqa: B023
            except REFUSALS:
                continue
            fault, trying = timed(lambda: trial.first_fault(handle, problem, runner, Terms(), 0.01))  # noqa: B023
            assert fault is None, fault
            return building, trying
    return None


def main():
    handle, entries = cydnn.Handle(), workload.collect(suites.SUITES["resnet50"](), {})
    problems = [fused(entry.problem) for entry in entries]
    warm_up = fused(cydnn.ConvolutionProblem.of((1, 16, 8, 8), (16, 16, 1, 1)))
    first_trial = seconds(handle, warm_up)[1]
    times = list(filter(None, (seconds(handle, problem) for problem in problems)))
    shares = [trying / building for building, trying in times]
    heading(f"The check of {len(times)} layers' engines")
    report("building an engine, median", 1e3 * statistics.median(t[0] for t in times), unit="ms")
    report("its trial, median", 1e3 * statistics.median(t[1] for t in times), unit="ms")
    report("trial over building, median", statistics.median(shares))
    report("trial over building, worst layer", max(shares))
    report("the first trial on a machine, which compiles our kernel", first_trial, unit="s")


if __name__ == "__main__":
    main()

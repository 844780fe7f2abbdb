"""A grouped convolution as Caffe runs it: a stream for each group, and buffers cut by `p + n`.

Plain ints are neither checked nor ordered, so they give the time to match. Each group is too small to
fill the GPU, and streams that waited for each other would show.
"""

import time

from harness import heading, medians, report

import cydnn
from cydnn.capi import *

GROUPS, BATCH, CHANNELS, SIDE, STEPS = 4, 2, 256, 14, 50
ALGO = CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM


def stepper(move):
    """A function that gives the seconds of one step. `move(p, n)` stands for C's `p + n`."""
    handles = [cydnn.Handle(stream=cydnn.Stream()) for _ in range(GROUPS)]
    image, weights = CHANNELS * SIDE * SIDE, CHANNELS * CHANNELS * 25
    strides = GROUPS * image, SIDE * SIDE, SIDE, 1
    group = cydnn.TensorDescriptor((BATCH, CHANNELS, SIDE, SIDE), strides=strides)
    filters = cydnn.FilterDescriptor((CHANNELS, CHANNELS, 5, 5))
    conv = cydnn.ConvolutionDescriptor(padding=2)
    size = cudnnGetConvolutionForwardWorkspaceSize(handles[0], group, filters, conv, group, ALGO)
    x, y, w = (cydnn.zeros(GROUPS * n).as_pointer() for n in (BATCH * image, BATCH * image, weights))
    base = cudaMalloc(GROUPS * size, "uint8")

    def seconds():
        cydnn.synchronize()
        start = time.perf_counter()
        for _ in range(STEPS):
            for g, handle in enumerate(handles):
                inputs = group, move(x, g * image), filters, move(w, g * weights)
                rest = move(base, g * size), size, 0, group, move(y, g * image)
                cudnnConvolutionForward(handle, 1, *inputs, conv, ALGO, *rest)
        cydnn.synchronize()
        return (time.perf_counter() - start) / STEPS

    return seconds


def main():
    heading("Groups on their own streams")
    moves = {"ints": lambda p, n: p.ptr + n * p.dtype.itemsize, "pointers": lambda p, n: p + n}
    times = medians({name: stepper(move) for name, move in moves.items()}, 15)
    report("a step with plain ints", 1e6 * times["ints"], unit="µs")
    report("typed pointers, against plain ints", times["pointers"] / times["ints"])


if __name__ == "__main__":
    main()

"""Undoes the spread of NaN by a rewrite whose filter has zeros, since 0 times infinity is NaN."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from cydnn._calls.generated import types as t
from cydnn._calls.runners import Runner
from cydnn._kernels import packing
from cydnn._kernels.launcher import KernelRunner, Program
from cydnn.runtime.layouts import Ints

if TYPE_CHECKING:
    from cydnn import ConvolutionProblem

_LARGEST = {"float16": 65504.0, "bfloat16": 3.38e38, "float32": 3.4e38}


def mending(problem: ConvolutionProblem, spread: int, alpha: float, device: int) -> Runner:
    """The runner of (x, w, y) or (dy, w, dx) that computes anew what is not finite."""
    conv, backward = problem.conv, problem.direction == "backward_data"
    x, w, y = problem.x.layout, problem.w.layout, problem.y.layout
    input, output = (y, x) if backward else (x, y)

    def spatial(values: Sequence[int], missing: int = 1) -> Ints:
        return (missing,) * (3 - len(values)) + tuple(values)

    def strides(outer: Sequence[int], inner: Sequence[int]) -> Ints:
        return (*outer, *spatial(inner, 0))

    taps, first_tap = w.strides[2:], 0
    if conv.mode == t.CUDNN_CONVOLUTION:
        first_tap = sum((size - 1) * step for size, step in zip(w.shape[2:], taps, strict=True))
        taps = tuple(-step for step in taps)
    threads = output.size // spread
    geometry = packing.struct(
        (threads, spread),
        *map(packing.divider, (output.shape[1] // spread, *spatial(output.shape[2:]))),
        (output.shape[1] // conv.groups, input.shape[1] // conv.groups),
        *(spatial(input.shape[2:]), spatial(w.shape[2:]), spatial(conv.padding, 0)),
        *(spatial(conv.stride), spatial(conv.dilation)),
        strides(input.strides[:2], input.strides[2:]),
        strides(w.strides[1::-1] if backward else w.strides[:2], taps),
        strides(output.strides[:2], output.strides[2:]),
        (w.shape[0] // conv.groups * w.strides[0], first_tap),
    )

    def in_numpy(addresses: Sequence[int], numbers: Sequence[float]) -> None:
        given, filters, result = input.at(addresses[0]), w.at(addresses[1]), output.at(addresses[2])
        suspect = ~(abs(result[:, ::spread].astype(float)) < numbers[1]).repeat(spread, axis=1)
        if suspect.any():
            a, b = (filters, given) if backward else (given, filters)
            result[suspect] = numbers[0] * problem._calls.expected(conv, a, b, output.shape)[suspect]

    settings = {
        "V": 1,
        "Element": x.dtype,
        "BACKWARD": backward,
        "CHANNELS_LAST": output.order[-1] == 1,
    }
    wide = packing.needs_wide_index(math.prod(output.shape))
    source = packing.source("mending.cu", np.float32, wide, settings)
    program = Program(source, geometry, [packing.blocks(threads, packing.THREADS)], in_numpy)
    return KernelRunner(program, device, 3, [alpha, _LARGEST[x.dtype.name]])

"""Our own kernel for attention. It takes every type but fp8, and uses no tensor cores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from cydnn._kernels import packing
from cydnn._kernels.launcher import KernelRunner, Program
from cydnn.runtime.arguments import real_type
from cydnn.runtime.layouts import Ints
from cydnn.tuning.attention.definition import Definition
from cydnn.tuning.ways import Runner

if TYPE_CHECKING:
    from cydnn import AttentionProblem

_WARP = 32
_ARRAYS = "q k v o statistics bias page_table seed do dq dk dv dbias"


def plain_runner(problem: AttentionProblem, device: int, mends: bool = False) -> Runner:
    """The kernel on the problem's operands. If it `mends`, it only puts right what cuDNN left."""
    rows = [problem.batch * problem.heads * problem.queries]
    if problem.direction == "backward":
        rows.append(problem.batch * problem.key_heads * problem.keys)
    if problem.bias and problem.bias_gradient and not mends:
        rows.append(math.prod(problem.bias))
    widest = packing.blocks(max(problem.head_size, problem.value_size), _WARP)
    types = problem._arrays["q"].dtype, problem._arrays.get("bias", problem._arrays["q"]).dtype
    source = _source(*types, 1 << (widest - 1).bit_length(), problem.direction == "backward", mends)
    grids = [packing.blocks(count, packing.THREADS // _WARP) for count in rows]
    program = Program(source, _geometry(problem), grids, partial(in_numpy, problem))
    return KernelRunner(program, device, len(problem.operands), [problem.scale, problem.dropout])


def in_numpy(
    problem: AttentionProblem, addresses: Sequence[int], numbers: Sequence[float] = ()
) -> None:
    """What the kernel does, on the reference device."""
    arrays = [layout.at(address) for layout, address in zip(problem.layouts, addresses, strict=True)]
    Definition(problem, arrays).write()


@cache
def _source(dtype: np.dtype[Any], bias: np.dtype[Any], share: int, backward: bool, mends: bool) -> str:
    settings = {"V": 1, "Element": dtype, "Bias": bias, "SHARE": share}
    settings |= {"BACKWARD": backward, "MENDS": mends, "ROUGH": False}
    return packing.source("functions.cuh attention.cu", real_type(dtype), True, settings)


def _geometry(problem: AttentionProblem) -> bytes:
    def array(name: str) -> Ints:
        if name not in problem.operands:
            return -1, 0, 0, 0, 0
        _, shape, strides = problem._view(name)
        steps = (0 if size == 1 else step for size, step in zip(shape, strides, strict=True))
        return problem.operands.index(name), *steps

    query_tokens, key_tokens = problem.tokens or (0, 0)
    return packing.struct(
        (problem.batch, problem.heads, problem.key_heads, problem.head_size, problem.value_size),
        (problem.causal is not None, problem.causal == "bottom_right", problem.window or 0),
        problem.pages or (0, 0),
        problem.bias or (1, 1, 1, 1),
        (problem.queries, query_tokens, *array("query_lengths"), *array("query_offsets")),
        (problem.keys, key_tokens, *array("key_lengths"), *array("key_offsets")),
        *map(array, _ARRAYS.split()),
    )

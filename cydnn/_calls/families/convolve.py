"""Convolution's three directions: their C calls, their rules, and their emulation."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from cydnn._calls.failures import not_supported
from cydnn._calls.families import vectors
from cydnn._calls.families.algorithm_limits import Layer, broken_limit, warn_the_caller
from cydnn._calls.families.common import REFERENCE_WORKSPACE as REFERENCE_WORKSPACE
from cydnn._calls.families.common import Array, blend, check_member, check_size
from cydnn._calls.families.convolution import Convolution
from cydnn._calls.families.filter import Filter
from cydnn._calls.families.tensor import Tensor
from cydnn._calls.generated import convolve as c
from cydnn._calls.generated import types as t
from cydnn.reference import convolution as reference
from cydnn.runtime.errors import ArgumentError, CudnnError


@dataclass(frozen=True)
class Direction:
    """What differs between the directions. Operands are in C's order: two inputs, then the output."""

    name: str
    operands: tuple[str, str, str]
    algorithms: Any
    perf: Any
    nondeterministic: tuple[int, ...]
    run: Callable[..., None]
    workspace_size: Callable[..., int]
    heuristic: Callable[..., list[Any]]
    find: Callable[..., list[Any]]
    define: Callable[..., Array]

    @property
    def roles(self) -> tuple[str, ...]:
        """Which of x, w and y each operand is, or is the gradient of."""
        return tuple(name[-1] for name in self.operands)

    @property
    def algorithm_count(self) -> int:
        return int(max(self.algorithms))

    def expected(self, conv: Convolution, a: Array, b: Array, shape: tuple[int, ...]) -> Array:
        """The result in float64."""
        shapes = () if self.name == "forward" else (shape,)
        return self.define(a, b, *shapes, **conv.geometry)

    def check_algorithm(self, algo: int) -> None:
        check_member("algo", algo, self.algorithms)

    def check_limits(self, handle: Any, algo: int, conv: Convolution, x: Tensor, w: Filter) -> None:
        """Give the cause of a GPU's refusal. The reference device runs every algorithm, and warns.

        A convolution there asks for its workspace's size, so this serves it too.
        """
        name = self.algorithms(algo).name
        limit = broken_limit(name, Layer(conv, x.shape[2:], w.shape[2:], x.data_type))
        if limit and handle.device != "cpu":
            raise not_supported(f"{name} does not take this problem: {limit}")
        if limit:
            warn_the_caller(
                f"a GPU would refuse {name} for input {x.shape} and filter {w.shape}: {limit}"
            )

    def check_workspace(self, given: int, handle: Any, *query: Any) -> None:
        try:
            needed = self.least_workspace(handle, *query)
        except CudnnError:
            raise not_supported(
                f"{self.algorithms(query[-1])!r} does not take this problem; ask the _v7 or Find "
                f"call which algorithms do"
            ) from None
        check_size("the workspace", given, needed)

    def least_workspace(self, handle: Any, *query: Any) -> int:
        """The bytes that an algorithm must be given."""
        needed = self.workspace_size(handle, *query)
        # Programs run algorithm 0 without asking, since on a GPU it needs no workspace.
        return needed if query[-1] or handle.device != "cpu" else 0

    def trials(self, handle: Any, descriptors: tuple[Any, ...], room: int | None) -> list[Any]:
        """Each algorithm with each math type, the heuristics' favourites first."""
        if handle.device == "cpu":
            rows = self.one_row(
                descriptors[2].contents, 1, REFERENCE_WORKSPACE if room is None else room
            )
            return [(row.algo, row.mathType) for row in rows]
        rows = self.heuristic(handle, *descriptors, 4 * self.algorithm_count)
        everything = product(list(self.algorithms)[:-1], t.cudnnMathType_t)
        return list(dict.fromkeys([*((r.algo, r.mathType) for r in rows if not r.status), *everything]))

    def one_row(self, conv: Convolution, count: int, room: int = REFERENCE_WORKSPACE) -> list[Any]:
        """The reference device's ranking."""
        algo, memory = (1, REFERENCE_WORKSPACE) if room >= REFERENCE_WORKSPACE else (0, 0)
        status, sure = t.CUDNN_STATUS_SUCCESS, t.CUDNN_DETERMINISTIC
        return [self.perf(self.algorithms(algo), status, 0.0, memory, sure, conv.math_type)][:count]

    def emulate(
        self, conv: Convolution, a: Array, b: Array, out: Array, alpha: float, beta: float
    ) -> None:
        rank = len(conv.padding) + 2
        result = self.expected(conv, vectors.values(a, rank), vectors.values(b, rank), out.shape)
        vectors.store(out, result, alpha, beta)


FORWARD = Direction(
    "forward",
    ("x", "w", "y"),
    t.cudnnConvolutionFwdAlgo_t,
    t.cudnnConvolutionFwdAlgoPerf_t,
    (),
    c.cudnnConvolutionForward,
    c.cudnnGetConvolutionForwardWorkspaceSize,
    c.cudnnGetConvolutionForwardAlgorithm_v7,
    c.cudnnFindConvolutionForwardAlgorithm,
    reference.forward,
)
BACKWARD_DATA = Direction(
    "backward_data",
    ("w", "dy", "dx"),
    t.cudnnConvolutionBwdDataAlgo_t,
    t.cudnnConvolutionBwdDataAlgoPerf_t,
    (t.CUDNN_CONVOLUTION_BWD_DATA_ALGO_0,),
    c.cudnnConvolutionBackwardData,
    c.cudnnGetConvolutionBackwardDataWorkspaceSize,
    c.cudnnGetConvolutionBackwardDataAlgorithm_v7,
    c.cudnnFindConvolutionBackwardDataAlgorithm,
    reference.backward_data,
)
BACKWARD_FILTER = Direction(
    "backward_filter",
    ("x", "dy", "dw"),
    t.cudnnConvolutionBwdFilterAlgo_t,
    t.cudnnConvolutionBwdFilterAlgoPerf_t,
    (t.CUDNN_CONVOLUTION_BWD_FILTER_ALGO_0, t.CUDNN_CONVOLUTION_BWD_FILTER_ALGO_3),
    c.cudnnConvolutionBackwardFilter,
    c.cudnnGetConvolutionBackwardFilterWorkspaceSize,
    c.cudnnGetConvolutionBackwardFilterAlgorithm_v7,
    c.cudnnFindConvolutionBackwardFilterAlgorithm,
    reference.backward_filter,
)
DIRECTIONS = {direction.name: direction for direction in (FORWARD, BACKWARD_DATA, BACKWARD_FILTER)}


def check_count(count: int) -> None:
    if count < 1:
        raise ArgumentError(f"requestedAlgoCount must be at least 1, not {count}")


def check_bias_shape(dy: Tensor, db: Tensor) -> None:
    expected = (1, dy.shape[1], *(1,) * (len(dy.shape) - 2))
    if (db.shape, db.data_type) != (expected, dy.data_type):
        raise ArgumentError(
            f"the bias gradient of {dy.dtype} {dy.shape} is {dy.dtype} {expected}, and its "
            f"descriptor says {db.dtype} {db.shape}"
        )


def check_vectors(dy: Tensor, address: int, db_address: int) -> None:
    """The bias gradient moves vectors wherever the sizes allow, whatever the addresses and strides."""
    size, run = dy.dtype.itemsize, 1
    outer: list[int] = []
    for stride, length in sorted(zip(dy.strides, dy.shape, strict=True)):
        if stride == run and not outer:
            run *= length
        elif length > 1:
            outer.append(stride * size)
    by_channel = dy.strides[1] == 1 < dy.shape[1]
    inner = dy.shape[1] if by_channel else math.prod(dy.shape[2:])
    width = math.gcd(min(run, inner) * size, 16)
    if any(offset % width for offset in (address, *outer)):
        raise ArgumentError(
            f"dy {dy.shape} is read in vectors of {width} bytes, so its address {address:#x} and its "
            f"outer strides {dy.strides} must be multiples of that; pass a contiguous copy"
        )
    if by_channel and db_address % width:
        raise ArgumentError(f"db is written in vectors of {width} bytes, and starts at {db_address:#x}")


def check_bias(dy: Tensor, db: Tensor) -> None:
    check_bias_shape(dy, db)
    if dy.data_type == t.CUDNN_DATA_BFLOAT16:
        raise not_supported("this call has no bfloat16; ConvolutionDescriptor.backward_bias does")


def backward_bias(dy: Array, db: Array, alpha: float, beta: float) -> None:
    blend(db, reference.backward_bias(dy), alpha, beta)

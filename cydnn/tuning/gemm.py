"""A matrix product as a value, and the ways that cuBLAS has to run it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np

from cydnn._calls import gemm
from cydnn._calls.companion import start_blas, workspace_size
from cydnn._calls.families.blas import loaded_version
from cydnn._calls.generated import types as t
from cydnn._calls.options import MATH_TYPE, MathTypeLike
from cydnn._calls.product import ProductRunner
from cydnn.reference import blas as reference
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.runtime.layouts import Layout, as_int, as_shape
from cydnn.tuning.choices import Algorithm, Choice, Record
from cydnn.tuning.keys import picked, unusual
from cydnn.tuning.problems import Problem
from cydnn.tuning.scratch import Operand, Sample
from cydnn.tuning.ways import Runner, Terms, Way
from cydnn.typing import DTypeLike

if TYPE_CHECKING:
    from cydnn import Handle

TRANSPOSES = "NN", "NT", "TN", "TT"
_AUTOTUNE_SINCE = 130100
_CHECKED = 2, 48, 48  # about how many matrices, rows and columns


@dataclass(frozen=True)
class GemmProblem(Problem):
    """c = op(a) op(b) on packed, row-major arrays, where c is m by n. Make one with `of`.

    `transpose` has a T for each of a and b that is stored transposed: a as (k, m), b as (n, k). With
    a `batch` above 1, all three have it as their first axis. A plan takes (a, b, c).
    """

    m: int
    n: int
    k: int
    dtype: str
    transpose: str
    batch: int
    math_type: t.cudnnMathType_t
    _kind = "GemmProblem"

    def __post_init__(self) -> None:
        for name in "m", "n", "k", "batch":
            if not 0 < (size := getattr(self, name)) <= gemm.MAX_INT:
                raise ArgumentError(f"{name} must be from 1 to 2^31 - 1, not {size}")
        if self.dtype not in gemm.FLOATS:
            raise ArgumentTypeError(f"dtype must be one of {', '.join(gemm.FLOATS)}, not {self.dtype}")
        if self.transpose not in TRANSPOSES:
            raise ArgumentError(
                f"transpose must be one of {', '.join(TRANSPOSES)}, not {self.transpose}"
            )
        for layout in self.layouts:
            as_shape(layout.shape)

    @classmethod
    def of(
        cls,
        m: int,
        n: int,
        k: int,
        dtype: DTypeLike = "float32",
        *,
        transpose: str = "NN",
        batch: int = 1,
        math_type: MathTypeLike = "default",
    ) -> Self:
        """As for a convolution, float32 may be rounded to TF32 unless `math_type` is "fma"."""
        return cls(
            as_int(m, "m"),
            as_int(n, "n"),
            as_int(k, "k"),
            as_dtype(dtype).name,
            str(transpose).upper(),
            as_int(batch, "batch"),
            MATH_TYPE.member(math_type),
        )

    def __str__(self) -> str:
        batch = f" batch {self.batch}" if self.batch > 1 else ""
        math_type = f" {MATH_TYPE.word(self.math_type)}" if self.math_type else ""
        return f"gemm {self.transpose} m {self.m} n {self.n} k {self.k}{batch} {self.dtype}{math_type}"

    def _key(self) -> Record:
        return picked(self, "m n k dtype transpose batch math_type")

    def _keywords(self) -> Record:
        rare = {"math_type": (MATH_TYPE.word(self.math_type), "default")}
        return picked(self, "m n k transpose batch dtype") | unusual(rare)

    @property
    def _operands(self) -> tuple[Operand, ...]:
        shapes = (self.m, self.k), (self.k, self.n), (self.m, self.n)
        batch = (self.batch,) if self.batch > 1 else ()
        a, b, c = (
            Layout.packed(as_dtype(self.dtype), (*batch, *(shape[::-1] if op == "T" else shape)))
            for shape, op in zip(shapes, f"{self.transpose}N", strict=True)
        )
        return Operand("a", a), Operand("b", b), Operand("c", c, written=True)

    @property
    def flops(self) -> int:
        """The multiplications and additions."""
        return 2 * self.batch * self.m * self.n * self.k

    def _math_types(self) -> tuple[t.cudnnMathType_t, ...]:
        if self.dtype != "float32":
            return (t.CUDNN_DEFAULT_MATH,)
        if self.math_type == t.CUDNN_FMA_MATH:
            return (t.CUDNN_FMA_MATH,)
        return t.CUDNN_FMA_MATH, t.CUDNN_TENSOR_OP_MATH

    def _ways(self, handle: Handle, terms: Terms) -> Iterator[Way]:
        """cuBLAS's own choice, as in `blas.matmul`, then its autotuner; for float32, also with TF32."""
        on_gpu = handle.device != "cpu"
        algos = [t.CUBLAS_GEMM_DEFAULT]
        if on_gpu and loaded_version() >= _AUTOTUNE_SINCE:
            algos.append(t.CUBLAS_GEMM_AUTOTUNE)
        for algo in algos:
            for math_type in self._math_types()[: None if on_gpu else 1]:
                yield self._way(handle, terms, Algorithm(algo, math_type))

    def _way(self, handle: Handle, terms: Terms, choice: Choice | int) -> Way:
        """A way that was chosen before."""
        if not isinstance(choice, Algorithm) or type(choice.algo) is not t.cublasGemmAlgo_t:
            raise ArgumentTypeError(f"{choice!r} is no way to run a GEMM")
        allowed = choice.math_type in self._math_types()
        forbidden = None if allowed else "the problem does not allow that math type"
        # Each handle tunes anew, and may settle on another kernel.
        notes = ("nondeterministic",) if choice.algo == t.CUBLAS_GEMM_AUTOTUNE else ()
        layouts = zip(self.layouts, f"{self.transpose}N", strict=True)
        call = gemm.gemm_for(*(gemm.transposed(each) if op == "T" else each for each, op in layouts))
        assert call
        build = partial(product_runner, handle, call, choice, terms)
        return Way(choice, choice.math_type, notes, build, forbidden)

    def _samples(self, inputs: Sequence[DeviceArray]) -> list[Sample]:
        """The right output, on a grid of rows and columns that includes the last of each."""
        batch, rows, columns = (
            slice((size - 1) % step, None, step)
            for size, most in zip((self.batch, self.m, self.n), _CHECKED, strict=True)
            for step in [-(-size // most)]
        )
        first = (batch,) if self.batch > 1 else ()
        a, b = (
            array.transpose(*range(len(first)), -1, -2) if op == "T" else array
            for array, op in zip(inputs, self.transpose, strict=True)
        )
        factors = a[*first, rows].to_host(), b[*first, np.s_[:], columns].to_host()
        return [Sample((*first, rows, columns), reference.product(*factors))]


def product_runner(handle: Handle, call: gemm.Gemm, choice: Algorithm, terms: Terms) -> Runner:
    """One call of cuBLAS."""
    start_blas(handle)
    compute_type = call.compute_type(choice.math_type == t.CUDNN_TENSOR_OP_MATH)
    room = workspace_size(handle.stream._ordinal, terms.workspace_limit)
    return ProductRunner(call, room, terms.alpha, terms.beta, compute_type, choice.algo)

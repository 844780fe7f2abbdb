"""A matrix product by cuBLASLt, with copies of what its rules refuse, and our kernel for the rest."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from cydnn._calls import gemm
from cydnn._calls.blas import BlasLtHandle
from cydnn._calls.companion import workspace_size
from cydnn._calls.failures import not_supported
from cydnn._calls.families.blas import loaded_version
from cydnn._calls.families.lt import CUDA_TYPES, FP8
from cydnn._calls.generated import cublas as c
from cydnn._calls.generated.types import CUDNN_TENSOR_OP_MATH, cudnnMathType_t
from cydnn._calls.manual.lt import cublasLtMatmulAlgo_t, cublasLtMatmulHeuristicResult_t
from cydnn._calls.product import LtRunner
from cydnn._calls.runners import Place, Runner, Steps
from cydnn._kernels import symbols
from cydnn._kernels.copying import transposition
from cydnn._kernels.formula import Formula
from cydnn._kernels.launcher import KernelRunner
from cydnn._kernels.symbols import Symbol
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import ALLOCATION_ALIGNMENT, VECTOR_ALIGNMENT, Layout, round_up
from cydnn.tuning.choices import CublasLt, Unfused
from cydnn.tuning.ways import Terms, Way

if TYPE_CHECKING:
    from cydnn import GemmProblem, Handle

# Without a bias, and with one.
_EPILOGUES = {
    None: (c.CUBLASLT_EPILOGUE_DEFAULT, c.CUBLASLT_EPILOGUE_BIAS),
    "relu": (c.CUBLASLT_EPILOGUE_RELU, c.CUBLASLT_EPILOGUE_RELU_BIAS),
    "gelu_tanh": (c.CUBLASLT_EPILOGUE_GELU, c.CUBLASLT_EPILOGUE_GELU_BIAS),
}
# To cuBLASLt a row-major c is c' = b' a', so its A is our b.
_POINTERS = {
    "scale_a": c.CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
    "scale_b": c.CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
    "bias": c.CUBLASLT_MATMUL_DESC_BIAS_POINTER,
}
_KNOBS = {
    "tile": c.CUBLASLT_ALGO_CONFIG_TILE_ID,
    "stages": c.CUBLASLT_ALGO_CONFIG_STAGES_ID,
    "cluster": c.CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID,
    "inner": c.CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID,
    "splits": c.CUBLASLT_ALGO_CONFIG_SPLITK_NUM,
    "reduction": c.CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME,
    "swizzle": c.CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING,
    "option": c.CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION,
}
_SUGGESTIONS = 8
_SCALE_VECTORS_SINCE = 120900
_ROOT = math.sqrt(2 / math.pi)
_ACTIVATIONS: dict[str | None, Callable[[Symbol], Symbol]] = {
    None: lambda x: x,
    "relu": lambda x: symbols.apply("maximum", x, 0),
    "gelu": lambda x: x * symbols.apply("normal_cdf", x),
    "gelu_tanh": lambda x: x / (1 + symbols.apply("exp", -2 * _ROOT * x * (1 + 0.044715 * x * x))),
    "silu": lambda x: x / (1 + symbols.apply("exp", -x)),
}
_copy = Formula(lambda source: source, name="copy")


@Formula
def _epilogue(
    sums: Symbol,
    scale_a: Symbol | None,
    scale_b: Symbol | None,
    bias: Symbol | None,
    old: Symbol | None,
    alpha: Symbol | None,
    beta: Symbol | None,
    activation: str | None,
) -> Symbol:
    """What is None is left out, so that ints stay ints."""
    total = sums
    for factor in alpha, scale_a, scale_b:
        if factor is not None:
            total = total * factor
    if old is not None:
        total = total + (old if beta is None else beta * old)
    return _ACTIVATIONS[activation](total if bias is None else total + bias)


@cache
def _lt_handle(device: int | str) -> BlasLtHandle:
    return BlasLtHandle(device)


def _has_vector_rows(x: Layout) -> bool:
    """Whether each row is contiguous, and begins at a multiple of 16 bytes."""
    form = gemm.as_matrices(x)
    return bool(
        form
        and form.row_major
        and not math.gcd(form.ld, form.stride) * x.dtype.itemsize % VECTOR_ALIGNMENT
    )


def _room_for(x: Layout, rows: int, columns: int) -> Layout:
    """Row-major matrices of this size for a copy of `x`. One that the batch shares is there once."""
    return Layout(
        x.dtype, (x.shape[0], rows, columns), (rows * columns if x.strides[0] else 0, columns, 1)
    )


def _described(x: Layout, transposed: bool | None = None) -> tuple[Any, int]:
    """The matrix layout and the operation that give x'. A single row or column may be either."""
    if transposed is None:
        form = gemm.as_matrices(x)
        transposed = form is not None and not form.row_major
    stored = gemm.transposed(x) if transposed else x
    form, (batch, rows, columns) = gemm.as_matrices(stored), stored.shape
    assert form
    layout = c.cublasLtMatrixLayoutCreate(CUDA_TYPES[x.dtype.name], columns, rows, form.ld)
    c.cublasLtMatrixLayoutSetAttribute(layout, c.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch)
    c.cublasLtMatrixLayoutSetAttribute(
        layout, c.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, form.stride
    )
    return layout, c.CUBLAS_OP_T if transposed else c.CUBLAS_OP_N


def can_fuse(problem: GemmProblem) -> bool:
    """Whether one call may do all, and write c where it is. The library may still have no kernel."""
    out = problem._matrices[2]
    form, is_fp8 = gemm.as_matrices(out), problem.dtype in FP8
    if not (form and form.row_major) or problem.activation not in _EPILOGUES:
        return False
    if problem._is_narrow and (problem.n % VECTOR_ALIGNMENT or not _has_vector_rows(out)):
        return False
    if problem.dtype == "int8":
        return out.dtype == np.int32
    if problem.activation == "gelu_tanh" and problem.dtype in ("float32", "float64"):
        return False  # its tanh has fewer digits than these types
    if problem._has_scale_vectors:
        return is_fp8 and problem.batch == 1 and loaded_version() >= _SCALE_VECTORS_SINCE
    return is_fp8 or not (problem.scale_a or problem.scale_b)


class LtProduct:
    """One call of cuBLASLt for a problem on aligned arrays.

    If it is not `fused`, it leaves the bare sums in the workspace, and our kernel does the rest.
    `a`, `b` and `d` are what the call sees: the problem's matrices, or copies in the workspace.
    """

    def __init__(
        self,
        handle: Handle,
        problem: GemmProblem,
        terms: Terms,
        math_type: cudnnMathType_t,
        fused: bool,
    ) -> None:
        self.problem, self.terms, self.math_type, self.fused = problem, terms, math_type, fused
        self.device, self.lt = handle.stream._ordinal, _lt_handle(handle.device)
        self.sum_type = np.dtype({"int8": "int32", "float64": "float64"}.get(problem.dtype, "float32"))
        a, b, out = problem._matrices
        m, n, k = problem.m, problem.n, problem.k
        if problem._is_narrow:
            n, k = round_up(n, VECTOR_ALIGNMENT), round_up(k, VECTOR_ALIGNMENT)
            self.copies_a = k != problem.k or not _has_vector_rows(a)
            self.copies_b = (k, n) != b.shape[1:] or not _has_vector_rows(gemm.transposed(b))
        else:
            self.copies_a, self.copies_b = not gemm.as_matrices(a), not gemm.as_matrices(b)
        self.a = _room_for(a, m, k) if self.copies_a else a
        self.b = gemm.transposed(_room_for(b, n, k)) if self.copies_b else b
        self.d = out if fused else Layout.packed(self.sum_type, (problem.batch, m, n))
        self.pointers = [name for name in _POINTERS if fused and self._uses(name)]

    def _uses(self, name: str) -> bool:
        """cuBLASLt has vectors of scales for both factors or for neither."""
        return name in self.problem.operands or (name != "bias" and self.problem._has_scale_vectors)

    @property
    def _compute_type(self) -> c.cublasComputeType_t:
        if self.problem.dtype == "float32" and self.math_type == CUDNN_TENSOR_OP_MATH:
            return c.CUBLAS_COMPUTE_32F_FAST_TF32
        types = {"int32": c.CUBLAS_COMPUTE_32I, "float64": c.CUBLAS_COMPUTE_64F}
        return types.get(self.sum_type.name, c.CUBLAS_COMPUTE_32F)

    def _descriptors(self) -> tuple[Any, Any, Any, Any]:
        """New ones of the operation, of A, of B, and of C and D."""
        problem = self.problem
        first, transa = _described(self.b, True if problem._is_narrow else None)
        second, transb = _described(self.a)
        settings: dict[int, int] = {
            c.CUBLASLT_MATMUL_DESC_TRANSA: transa,
            c.CUBLASLT_MATMUL_DESC_TRANSB: transb,
            c.CUBLASLT_MATMUL_DESC_FAST_ACCUM: int(problem.fast_accumulation),
        }
        # The heuristics look at a pointer's alignment. Each run sets the real one.
        settings |= {_POINTERS[name]: ALLOCATION_ALIGNMENT + VECTOR_ALIGNMENT for name in self.pointers}
        if self.fused:
            settings[c.CUBLASLT_MATMUL_DESC_EPILOGUE] = _EPILOGUES[problem.activation][problem.bias]
            if problem.bias:
                settings[c.CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE] = CUDA_TYPES[self.d.dtype.name]
            if problem._has_scale_vectors:
                for mode in c.CUBLASLT_MATMUL_DESC_A_SCALE_MODE, c.CUBLASLT_MATMUL_DESC_B_SCALE_MODE:
                    settings[mode] = c.CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F
        operation = c.cublasLtMatmulDescCreate(self._compute_type, CUDA_TYPES[self.sum_type.name])
        for attribute, value in settings.items():
            c.cublasLtMatmulDescSetAttribute(operation, attribute, int(value))
        return operation, first, second, _described(self.d)[0]

    def ways(self) -> Iterator[Way]:
        """The heuristics' algorithms, the likeliest to be fast first."""
        limit = self.terms.workspace_limit
        room = workspace_size(self.device, limit and max(limit - ALLOCATION_ALIGNMENT, 0))
        preference = c.cublasLtMatmulPreferenceCreate()
        wishes = {
            c.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: room,
            # The other schemes add up the parts of a split sum in the output's type.
            c.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: c.CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
            c.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: VECTOR_ALIGNMENT,
            c.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: VECTOR_ALIGNMENT,
            c.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: VECTOR_ALIGNMENT,
            c.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: VECTOR_ALIGNMENT,
        }
        for attribute, value in wishes.items():
            c.cublasLtMatmulPreferenceSetAttribute(preference, attribute, value)
        operation, a, b, d = self._descriptors()
        found = c.cublasLtMatmulAlgoGetHeuristic(
            self.lt, operation, a, b, d, d, preference, _SUGGESTIONS
        )
        seen = set()
        for result in found:
            if (choice := self._choice_of(result.algo)) not in seen:
                seen.add(choice)
                yield self._way(choice, result)

    def way(self, choice: CublasLt) -> Way:
        """The way of an algorithm that was chosen before."""
        if self.fused and not can_fuse(self.problem):
            raise not_supported("cuBLASLt cannot do all of it in one call")
        if unknown := [name for name, _ in choice.knobs if name not in _KNOBS]:
            raise ArgumentError(f"cuBLASLt has no knob {unknown[0]}; it has {', '.join(_KNOBS)}")
        sums, a, b, d = (
            CUDA_TYPES[x.name] for x in (self.sum_type, self.b.dtype, self.a.dtype, self.d.dtype)
        )
        algo = c.cublasLtMatmulAlgoInit(self.lt, self._compute_type, sums, a, b, d, d, choice.number)
        knobs = dict(choice.knobs)
        for name, attribute in _KNOBS.items():
            c.cublasLtMatmulAlgoConfigSetAttribute(algo, attribute, knobs.get(name, 0))
        operation, first, second, out = self._descriptors()
        return self._way(
            choice, c.cublasLtMatmulAlgoCheck(self.lt, operation, first, second, out, out, algo)
        )

    def _choice_of(self, algo: cublasLtMatmulAlgo_t) -> CublasLt:
        read = partial(c.cublasLtMatmulAlgoConfigGetAttribute, algo)
        knobs = tuple((name, int(value)) for name, key in _KNOBS.items() if (value := read(key)))
        return CublasLt(read(c.CUBLASLT_ALGO_CONFIG_ID), knobs, self.math_type)

    def _way(self, choice: CublasLt, result: cublasLtMatmulHeuristicResult_t) -> Way:
        notes = ("on_copies",) if self.copies_a or self.copies_b else ()
        build = partial(self._runner, result)
        return Way(choice if self.fused else Unfused(choice), self.math_type, notes, build)

    def _runner(self, algorithm: cublasLtMatmulHeuristicResult_t) -> Runner:
        problem, steps = self.problem, Steps()
        places = {name: Place(number, 0) for number, name in enumerate(problem.operands)}
        a, b, _ = problem._matrices
        if self.copies_a:
            places["a"] = self._stage(steps, a, places["a"], self.a)
        if self.copies_b:
            places["b"] = self._stage(steps, gemm.transposed(b), places["b"], gemm.transposed(self.b))
        if self.fused and problem._has_scale_vectors:
            for name, count in ("scale_a", problem.m), ("scale_b", problem.n):
                if getattr(problem, name) in (None, "tensor"):
                    places[name] = self._spread(steps, places.get(name), count)
        scalars = (self.terms.alpha, self.terms.beta) if self.fused else (1.0, 0.0)
        pointers = [_POINTERS[name] for name in self.pointers]
        product = LtRunner(self.lt, self._descriptors(), pointers, algorithm, scalars, self.sum_type)
        result = places["c"] if self.fused else steps.temporary(self.d.nbytes)
        steps.add(product, places["b"], places["a"], *(places[name] for name in self.pointers), result)
        if not self.fused:
            self._finish(steps, result, places)
        return steps

    def _stage(self, steps: Steps, source: Layout, place: Place, room: Layout) -> Place:
        """Copy a factor whose rows are summed over. Longer rows end in zeros. Extra rows are unset."""
        bits = np.dtype(f"int{8 * source.dtype.itemsize}")
        batch, (rows, k) = source.shape[0] if room.strides[0] else 1, source.shape[1:]
        source, to = (Layout(bits, (batch, rows, k), x.strides) for x in (source, room))
        copy = steps.temporary(room.nbytes)
        if program := transposition(source, to, True):
            steps.add(KernelRunner(program, self.device, 2), place, copy)
        else:
            steps.add(_copy._runner([source], to, self.device, True), place, copy)
        if k < room.shape[2]:
            ends = to._replace(shape=(batch, rows, room.shape[2] - k))
            zeros = _copy._runner([0.0], ends, self.device, False)
            steps.add(zeros, copy._replace(offset=copy.offset + k * bits.itemsize))
        return copy

    def _spread(self, steps: Steps, scale: Place | None, count: int) -> Place:
        """A vector that repeats one scale, or 1."""
        layout = Layout.packed(np.float32, (count,))
        vector = steps.temporary(layout.nbytes)
        if scale is None:
            steps.add(_copy._runner([1.0], layout, self.device, True), vector)
        else:
            one = Layout.packed(np.float32, (1,))
            steps.add(_copy._runner([one], layout, self.device, True), scale, vector)
        return vector

    def _finish(self, steps: Steps, sums: Place, places: dict[str, Place]) -> None:
        problem, alpha, beta = self.problem, self.terms.alpha, self.terms.beta
        out, vectors = problem._matrices[2], problem._vectors
        arguments = [
            self.d._replace(shape=out.shape),
            *map(vectors.get, ("scale_a", "scale_b", "bias")),
            out if beta else None,
            None if alpha == 1 else float(alpha),
            None if beta in (0, 1) else float(beta),
            problem.activation,
        ]
        read = [places[name] for name in vectors] + ([places["c"]] if beta else [])
        steps.add(_epilogue._runner(arguments, out, self.device, True), sums, *read, places["c"])

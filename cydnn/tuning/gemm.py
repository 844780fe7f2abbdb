"""A matrix product as a value, and the ways that cuBLAS, cuBLASLt and cuDNN have to run it."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cydnn._backend import symbolic
from cydnn._backend.engines import Engine
from cydnn._calls import gemm
from cydnn._calls.companion import start_blas, workspace_size
from cydnn._calls.families.blas import loaded_version
from cydnn._calls.families.lt import FP8
from cydnn._calls.generated import types as t
from cydnn._calls.options import MATH_TYPE, MathTypeLike
from cydnn._calls.product import ProductRunner
from cydnn._calls.runners import Steps
from cydnn.reference import blas as reference
from cydnn.reference.pointwise import FORMULAS
from cydnn.runtime.arguments import as_flag, check_choice
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.runtime.layouts import Ints, Layout, as_int, as_shape
from cydnn.tuning import engines
from cydnn.tuning.choices import Algorithm, Choice, CublasLt, Record, Unfused
from cydnn.tuning.decisions import passing_over
from cydnn.tuning.graph import GraphProblem
from cydnn.tuning.keys import picked, unusual
from cydnn.tuning.lt_products import LtProduct, can_fuse
from cydnn.tuning.problems import Problem
from cydnn.tuning.scratch import Operand, Sample
from cydnn.tuning.ways import REFUSALS, TOLERANCES, Runner, Terms, Way
from cydnn.typing import DTypeLike

if TYPE_CHECKING:
    from cydnn import Handle

TRANSPOSES = "NN", "NT", "TN", "TT"
NARROW = *FP8, "int8"
# Each activation's pointwise mode.
ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_tanh": "gelu_approx_tanh", "silu": "swish"}
_REALS = "bfloat16", "float16", "float32"
# For each type of a, those that c may have, with the usual one first.
_RESULTS = {
    "float16": ("float16", "float32"),
    "bfloat16": ("bfloat16", "float32"),
    "float32": ("float32",),
    "float64": ("float64",),
    **dict.fromkeys(FP8, _REALS),
    "int8": ("int32", *_REALS),
}
_AUTOTUNE_SINCE = 130100
_CHECKED = 2, 48, 48  # about how many matrices, rows and columns
_ENGINES = 3  # each may cost a compilation and a trial
_UNFUSED = 3
# The notes of engines that may add up a split sum in a half type.
_UNWANTED = frozenset({"reduced_precision_reduction", "cublaslt_dependency"})


def usual_result_type(dtype: str, has_epilogue: bool) -> np.dtype[Any]:
    """The type of c, where nobody names one."""
    if dtype not in _RESULTS:
        raise ArgumentTypeError(f"dtype must be one of {', '.join(_RESULTS)}, not {dtype}")
    return as_dtype("float32" if dtype == "int8" and has_epilogue else _RESULTS[dtype][0])


@dataclass(frozen=True)
class GemmProblem(Problem):
    """c = op(a) op(b) on packed, row-major arrays, where c is m by n. Make one with `of`.

    A plan takes (a, b, c).

    In full, c = activation(scale_a * scale_b * op(a) op(b) + bias), and a plan takes those of
    scale_a, scale_b and bias that the problem has, in that order, before c.

    Parameters
    ----------
    m, n, k
        The sizes: op(a) is (m, k), and op(b) is (k, n).
    dtype
        The type of a: float16, bfloat16, float32, float64, an fp8 type or int8.
    transpose
        "NN", "NT", "TN" or "TT". It has a T for each of a and b that is stored transposed: a as (k, m),
        and b as (n, k).
    batch
        The number of products. If it is above 1, it is the first axis of a, b and c.
    math_type
        As for a convolution, float32 may be rounded to TF32 unless it is "fma".
    b_dtype, out_dtype
        The types of b and of c, or None for that of a. Only in fp8 may b's differ from a's.
    scale_a
        "tensor" for one float32 factor, "row" for one for each row of c, or None.
    scale_b
        "tensor" for one float32 factor, "column" for one for each column of c, or None.
    bias
        Whether n elements of c's type are added to each row.
    activation
        "relu", "gelu", "gelu_tanh", "silu" or None.
    fast_accumulation
        Whether a whole sum of fp8 is left to the tensor cores, which keep fewer bits of it.
    strides
        Those of op(a), op(b) and c, each with an axis for the batch, or None if they are packed.
    """

    m: int
    n: int
    k: int
    dtype: str
    transpose: str
    batch: int
    math_type: t.cudnnMathType_t
    b_dtype: str | None = None  # these two are None where they are `dtype`
    out_dtype: str | None = None
    scale_a: str | None = None
    scale_b: str | None = None
    bias: bool = False
    activation: str | None = None
    fast_accumulation: bool = False
    strides: tuple[Ints, ...] | None = None  # of `_matrices`, for a call on arrays that are not packed
    _kind = "GemmProblem"

    def __post_init__(self) -> None:
        for name in "m", "n", "k", "batch":
            if not 0 < (size := getattr(self, name)) <= gemm.MAX_INT:
                raise ArgumentError(f"{name} must be from 1 to 2^31 - 1, not {size}")
        if self.transpose not in TRANSPOSES:
            raise ArgumentError(
                f"transpose must be one of {', '.join(TRANSPOSES)}, not {self.transpose}"
            )
        words = {
            "scale_a": ("tensor", "row"),
            "scale_b": ("tensor", "column"),
            "activation": ACTIVATIONS,
        }
        for name, allowed in words.items():
            if getattr(self, name) is not None:
                check_choice(getattr(self, name), name, allowed)
        self._check_types()
        for layout in self.layouts:
            as_shape(layout.shape)

    def _check_types(self) -> None:
        a, b, c = self._types
        usual_result_type(a, False)
        if a != b and not (a in FP8 and b in FP8):
            raise ArgumentTypeError(f"a is {a} and b is {b}; convert one of them")
        if a == b == "float8_e5m2":
            raise ArgumentTypeError(f"no kernel multiplies {a} by itself; one factor must be {FP8[0]}")
        if c not in _RESULTS[a]:
            raise ArgumentTypeError(f"a product of {a} may be {' or '.join(_RESULTS[a])}, not {c}")
        if c == "int32" and self._has_epilogue:
            raise ArgumentTypeError(
                "a result of int32 has no scale, bias or activation; use a float type"
            )
        if self.fast_accumulation and a not in FP8:
            raise ArgumentError(f"fast_accumulation is only for fp8, and a is {a}")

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
        b_dtype: DTypeLike | None = None,
        out_dtype: DTypeLike | None = None,
        scale_a: str | None = None,
        scale_b: str | None = None,
        bias: bool = False,
        activation: str | None = None,
        fast_accumulation: bool = False,
    ) -> Self:
        """Check the sizes and settings, which the class describes, and fill in their defaults.

        Parameters
        ----------
        out_dtype
            The type of c. By default it is that of a; but fp8 gives bfloat16, and int8 gives int32, or
            float32 with a scale, a bias or an activation.
        """
        name, has_bias = as_dtype(dtype).name, as_flag(bias, "bias")
        if out_dtype is None:
            has_more = any(word is not None for word in (scale_a, scale_b, activation))
            out_dtype = usual_result_type(name, has_bias or has_more)
        second, result = as_dtype(name if b_dtype is None else b_dtype).name, as_dtype(out_dtype).name
        return cls(
            as_int(m, "m"),
            as_int(n, "n"),
            as_int(k, "k"),
            name,
            str(transpose).upper(),
            as_int(batch, "batch"),
            MATH_TYPE.member(math_type),
            b_dtype=None if second == name else second,
            out_dtype=None if result == name else result,
            scale_a=scale_a,
            scale_b=scale_b,
            bias=has_bias,
            activation=activation,
            fast_accumulation=as_flag(fast_accumulation, "fast_accumulation"),
        )

    def __str__(self) -> str:
        words = [f"gemm {self.transpose} m {self.m} n {self.n} k {self.k}"]
        if self.batch > 1:
            words.append(f"batch {self.batch}")
        words.append(self.dtype)
        if self.math_type:
            words.append(MATH_TYPE.word(self.math_type))
        forms = {"b_dtype": "by {}", "out_dtype": "to {}", "activation": "{}"}
        for name, value in self._additions.items():
            words.append(name if value is True else forms.get(name, name + " {}").format(value))
        return " ".join(words)

    @property
    def _additions(self) -> Record:
        """What it has beyond a plain product of one type."""
        names = "b_dtype out_dtype scale_a scale_b bias activation fast_accumulation strides"
        return {name: value for name, value in picked(self, names).items() if value}

    def _key(self) -> Record:
        return picked(self, "m n k dtype transpose batch math_type") | self._additions

    def _keywords(self) -> Record:
        usual = usual_result_type(self.dtype, self._has_epilogue).name
        rare = {
            "math_type": (MATH_TYPE.word(self.math_type), "default"),
            "out_dtype": (self._types[2], usual),
        }
        more = {k: value for k, value in self._additions.items() if k not in ("out_dtype", "strides")}
        return picked(self, "m n k transpose batch dtype") | unusual(rare) | more

    @property
    def _types(self) -> tuple[str, str, str]:
        return self.dtype, self.b_dtype or self.dtype, self.out_dtype or self.dtype

    @property
    def _is_narrow(self) -> bool:
        return self.dtype in NARROW

    @property
    def _has_epilogue(self) -> bool:
        return bool(self.scale_a or self.scale_b or self.bias or self.activation)

    @property
    def _has_scale_vectors(self) -> bool:
        return self.scale_a == "row" or self.scale_b == "column"

    @cached_property
    def _matrices(self) -> tuple[Layout, ...]:
        """op(a), op(b) and c, each with an axis for the batch."""
        shapes, layouts = ((self.m, self.k), (self.k, self.n), (self.m, self.n)), []
        for dtype, shape, op in zip(self._types, shapes, f"{self.transpose}N", strict=True):
            stored = Layout.packed(
                as_dtype(dtype), (self.batch, *(shape[::-1] if op == "T" else shape))
            )
            layouts.append(gemm.transposed(stored) if op == "T" else stored)
        if self.strides:
            return tuple(x._replace(strides=s) for x, s in zip(layouts, self.strides, strict=True))
        return tuple(layouts)

    @property
    def _vectors(self) -> dict[str, Layout]:
        """The scales and the bias that it has, with the three axes of c."""
        shapes = {
            "tensor": (1, 1, 1),
            "row": (self.batch, self.m, 1),
            "column": (self.batch, 1, self.n),
        }
        scales = {"scale_a": self.scale_a, "scale_b": self.scale_b}
        vectors = {
            name: Layout.packed(np.float32, shapes[each]) for name, each in scales.items() if each
        }
        if self.bias:
            vectors["bias"] = Layout.packed(self._matrices[2].dtype, (1, 1, self.n))
        return vectors

    @property
    def _operands(self) -> tuple[Operand, ...]:
        def stored(x: Layout, op: str = "N") -> Layout:
            x, first = gemm.transposed(x) if op == "T" else x, 0 if self.batch > 1 else 1
            return Layout(x.dtype, x.shape[first:], x.strides[first:])

        fill = (-8, 8) if self.dtype == "int8" else (-1, 1)
        factors = zip("ab", self._matrices, self.transpose, strict=False)
        operands = [Operand(name, stored(x, op), fill=fill) for name, x, op in factors]
        for name, x in self._vectors.items():
            if name == "bias":
                operands.append(Operand(name, Layout.packed(x.dtype, (self.n,))))
            else:
                is_one = getattr(self, name) == "tensor"
                layout = Layout.packed(x.dtype, (1,)) if is_one else stored(x)
                operands.append(Operand(name, layout, fill=(0.25, 0.75)))
        return *operands, Operand("c", stored(self._matrices[2]), written=True)

    @property
    def flops(self) -> int:
        """The multiplications and additions."""
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def tolerance(self) -> float:
        """The relative error past which a result is wrong, and not merely rounded."""
        dtype, _, result = self._types
        # The tensor cores keep fewer bits of a sum of fp8 than float32 has.
        least = TOLERANCES["float16" if dtype in FP8 else "float64" if dtype == "int8" else dtype]
        return max(least, TOLERANCES.get(result, 0))

    def _math_types(self) -> tuple[t.cudnnMathType_t, ...]:
        if self.dtype != "float32":
            return (t.CUDNN_DEFAULT_MATH,)
        if self.math_type == t.CUDNN_FMA_MATH:
            return (t.CUDNN_FMA_MATH,)
        return t.CUDNN_FMA_MATH, t.CUDNN_TENSOR_OP_MATH

    def _ways(self, handle: Handle, terms: Terms) -> Iterator[Way]:
        """cuBLAS, if the product is plain; cuBLASLt, whole and then unfused; and cuDNN's engines."""
        self._check_scalars(terms)
        on_gpu = handle.device != "cpu"
        if not self._additions:
            yield from self._cublas_ways(handle, terms)
            if not on_gpu:
                return
        for math_type in self._math_types()[::-1] if on_gpu else self._math_types()[:1]:
            if can_fuse(self):
                with passing_over("one call of cuBLASLt", self, logging.INFO):
                    for way in LtProduct(handle, self, terms, math_type, True).ways():
                        yield self._aligned(way, terms)
            if self._additions:
                yield from self._unfused_ways(handle, terms, math_type)
        if on_gpu and (terms.alpha, terms.beta) == (1, 0) and not self.strides:
            listed = self._graph._ways(handle, terms)
            suitable = (way for way in listed if way.suits(terms) and _UNWANTED.isdisjoint(way.notes))
            yield from islice(suitable, _ENGINES)

    def _cublas_ways(self, handle: Handle, terms: Terms) -> Iterator[Way]:
        """cuBLAS's own choice, as in `blas.matmul`, then its autotuner; for float32, also with TF32."""
        on_gpu = handle.device != "cpu"
        algos = [t.CUBLAS_GEMM_DEFAULT]
        if on_gpu and loaded_version() >= _AUTOTUNE_SINCE:
            algos.append(t.CUBLAS_GEMM_AUTOTUNE)
        for algo in algos:
            for math_type in self._math_types()[: None if on_gpu else 1]:
                yield self._way(handle, terms, Algorithm(algo, math_type))

    def _unfused_ways(
        self, handle: Handle, terms: Terms, math_type: t.cudnnMathType_t
    ) -> Iterator[Way]:
        product = LtProduct(handle, self, terms, math_type, False)
        try:
            ways = [self._aligned(way, terms) for way in islice(product.ways(), _UNFUSED)]
        except REFUSALS as error:  # as a refused way, it tells why nothing runs
            ways = [Way(Unfused(CublasLt(0, (), math_type)), math_type, (), Steps, str(error))]
        yield from ways

    def _aligned(self, way: Way, terms: Terms) -> Way:
        if terms.alignment < engines.SAFE_ALIGNMENT:
            return engines.on_copies(way, terms, self.layouts, self.layouts)
        return way

    def _check_scalars(self, terms: Terms) -> None:
        if self.out_dtype == "int32" and (terms.alpha != 1 or terms.beta not in (0, 1)):
            raise ArgumentError(
                f"a result of int32 takes an alpha of 1 and a beta of 0 or 1, not {terms.alpha} and "
                f"{terms.beta}; use a float type"
            )

    def _way(self, handle: Handle, terms: Terms, choice: Choice | int) -> Way:
        """A way that was chosen before."""
        self._check_scalars(terms)
        if isinstance(choice, Engine):
            return self._graph._way(handle, terms, choice)
        inner = choice.choice if isinstance(choice, Unfused) else choice
        if isinstance(inner, CublasLt):
            product = LtProduct(handle, self, terms, inner.math_type, inner is choice)
            way = self._aligned(product.way(inner), terms)
        elif (
            isinstance(choice, Algorithm)
            and type(choice.algo) is t.cublasGemmAlgo_t
            and not self._additions
        ):
            # Each handle tunes anew, and may settle on another kernel.
            notes = ("nondeterministic",) if choice.algo == t.CUBLAS_GEMM_AUTOTUNE else ()
            call = gemm.gemm_for(*self._matrices)
            assert call
            way = Way(
                choice, choice.math_type, notes, partial(product_runner, handle, call, choice, terms)
            )
        else:
            raise ArgumentTypeError(f"{choice!r} is no way to run a GEMM such as {self}")
        if way.math_type not in self._math_types():
            return way._replace(forbidden="the problem does not allow that math type")
        return way

    @property
    def _graph(self) -> GraphProblem:
        *factors, out = self._matrices
        layouts = dict(zip("ab", factors, strict=True)) | self._vectors
        a, b, *vectors = inputs = [symbolic.Tensor._of(x).set(name=name) for name, x in layouts.items()]
        total = a @ b
        if self._has_epilogue:
            total.set("float64" if self.dtype == "float64" else "float32")
        for vector in vectors:
            total = total + vector if vector.name == "bias" else total * vector
        if self.activation:
            total = symbolic.pointwise(ACTIVATIONS[self.activation], total)
        total.layout, total.name = out, "c"
        is_exact = self._math_types() == (t.CUDNN_FMA_MATH,)
        return GraphProblem.of(inputs, total, math_type="fma" if is_exact else "default")

    def _definition(self, terms: Terms) -> GraphProblem:
        return self._graph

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
            for array, op in zip(inputs, self.transpose, strict=False)
        )
        total = reference.product(a[*first, rows].to_host(), b[*first, np.s_[:], columns].to_host())
        for (name, layout), array in zip(self._vectors.items(), inputs[2:], strict=True):
            whole = np.broadcast_to(array.to_host().reshape(layout.shape), self._matrices[2].shape)
            values = reference.wide(whole[batch, rows, columns]).reshape(total.shape)
            total = total + values if name == "bias" else total * values
        if self.activation:
            total = FORMULAS[ACTIVATIONS[self.activation]](total)
        return [Sample((*first, rows, columns), total)]


def product_runner(handle: Handle, call: gemm.Gemm, choice: Algorithm, terms: Terms) -> Runner:
    """One call of cuBLAS."""
    start_blas(handle)
    compute_type = call.compute_type(choice.math_type == t.CUDNN_TENSOR_OP_MATH)
    room = workspace_size(handle.stream._ordinal, terms.workspace_limit)
    return ProductRunner(call, room, terms.alpha, terms.beta, compute_type, choice.algo)

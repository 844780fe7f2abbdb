"""Fused attention as backend descriptors.

cuDNN's engines match a pattern, so the order of the operations, of their operands, and the types
between them all matter. It needs what a `GraphProblem` cannot say: products with lengths and grouped
heads, ragged tensors, paged loads, random masks, and tensors that are both written and read.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from cydnn._backend import tensors
from cydnn._backend.attributes import make
from cydnn._backend.engines import LoweredGraph
from cydnn._calls.generated import types as t
from cydnn.runtime.layouts import VECTOR_ALIGNMENT, Ints, Layout

# In fp8 the probabilities are multiplied by this before they are rounded.
PROBABILITY_SCALE = 256.0
SCALES = "q_scale", "k_scale", "v_scale", "o_scale"
_FLOAT, _INT, _BOOL = t.CUDNN_DATA_FLOAT, t.CUDNN_DATA_INT32, t.CUDNN_DATA_BOOLEAN
_TYPES = {_FLOAT: np.float32, _INT: np.int32, _BOOL: np.bool_}


class AttentionGraph(NamedTuple):
    """The tensors that a plan takes, all of rank 4, and the settings.

    Their names tell what is computed: "do" the gradients, "bias" a bias, "k_pages" a paged cache,
    and so on. A ragged tensor has its starts, in elements, in the one with "_starts" after its name.
    """

    tensors: tuple[tuple[str, Layout], ...]
    scale: float
    causal: str | None
    window: int | None
    dropout: float

    def lowered(self, handle: Any) -> LoweredGraph:
        """The backend's descriptors."""
        builder = self.built()
        return LoweredGraph(handle, builder.operations, len(self.tensors), builder.constants)

    def built(self) -> _Pattern:
        """The operations and their constants."""
        pattern = _Pattern(self)
        if "do" in pattern.layouts:
            pattern.backward()
        else:
            pattern.forward()
        return pattern


class _Tensor(NamedTuple):
    layout: Layout
    descriptor: Any


def _turned(layout: Layout) -> Layout:
    """The same memory with the last two axes exchanged."""
    order = 0, 1, 3, 2
    shape, strides = (tuple(values[axis] for axis in order) for values in layout[1:])
    return Layout(layout.dtype, shape, strides)


class _Builder:
    """Makes tensors and single operations."""

    def __init__(self, named: tuple[tuple[str, Layout], ...]) -> None:
        self.layouts = dict(named)
        self.numbers = {name: number for number, name in enumerate(self.layouts)}
        self.made: dict[str, _Tensor] = {}
        self.operations: list[Any] = []
        self.constants: list[np.ndarray[Any, Any]] = []
        self.next_virtual = 100  # past the numbers of all that a plan takes

    def real(self, name: str, turned: bool = False) -> _Tensor:
        if name not in self.made:
            layout = _turned(self.layouts[name]) if turned else self.layouts[name]
            alignment = layout.dtype.itemsize if name in (*SCALES, "amax") else VECTOR_ALIGNMENT
            descriptor = tensors.tensor(layout, self.numbers[name], alignment, **self.starts_of(name))
            self.made[name] = _Tensor(layout, descriptor)
        return self.made[name]

    def optional(self, name: str) -> _Tensor | None:
        return self.real(name) if name in self.layouts else None

    def starts_of(self, name: str) -> dict[str, Any]:
        """A gradient with no starts of its own has those of its tensor."""
        starts = self.optional(f"{name}_starts") or self.optional(f"{name.removeprefix('d')}_starts")
        return {"ragged_offset_desc": starts.descriptor} if starts else {}

    def virtual(self, layout: Layout, **more: Any) -> _Tensor:
        self.next_virtual += 1
        made = tensors.tensor(layout, self.next_virtual, VECTOR_ALIGNMENT, is_virtual=True, **more)
        return _Tensor(layout, made)

    def result(self, shape: Ints, into: _Tensor | DTypeLike) -> _Tensor:
        """`into` is the tensor itself, or the type of a virtual one."""
        return into if isinstance(into, _Tensor) else self.virtual(Layout.packed(into, shape))

    def number(self, value: float, dtype: DTypeLike = np.float32) -> _Tensor:
        layout, number = Layout.packed(dtype, (1, 1, 1, 1)), len(self.layouts) + len(self.constants)
        self.constants.append(np.full(4, value, dtype))
        return _Tensor(layout, tensors.tensor(layout, number, VECTOR_ALIGNMENT, is_by_value=True))

    def add(self, kind: str, **attributes: Any) -> None:
        given = {
            name: x.descriptor if isinstance(x, _Tensor) else x
            for name, x in attributes.items()
            if x is not None
        }
        self.operations.append(make(f"OPERATION_{kind}", **given))

    def each(
        self,
        mode: str,
        *inputs: _Tensor,
        into: _Tensor | DTypeLike | None = None,
        precision: t.cudnnDataType_t = _FLOAT,
        **settings: int,
    ) -> _Tensor:
        """A pointwise operation, whose result has the type of its `precision` unless told."""
        shape = np.broadcast_shapes(*(x.layout.shape for x in inputs))
        y = self.result(shape, _TYPES[precision] if into is None else into)
        member = t.cudnnPointwiseMode_t[f"CUDNN_POINTWISE_{mode}"]
        descriptor = make("POINTWISE", mode=member, math_prec=precision, **settings)
        operands = dict(zip(("xdesc", "bdesc", "tdesc"), inputs, strict=False))
        self.add("POINTWISE", pw_descriptor=descriptor, ydesc=y, **operands)
        return y

    def times(self, x: _Tensor, *factors: _Tensor, into: _Tensor | DTypeLike | None = None) -> _Tensor:
        for factor in factors[:-1]:
            x = self.each("MUL", x, factor)
        return self.each("MUL", x, factors[-1], into=into)

    def product(
        self, a: _Tensor, b: _Tensor, into: _Tensor | DTypeLike = np.float32, **lengths: _Tensor | None
    ) -> _Tensor:
        """`lengths` has those of the axes m, n and k that are sequences."""
        c = self.result((*a.layout.shape[:3], b.layout.shape[3]), into)
        overrides = {f"gemm_{axis}_override_desc": x for axis, x in lengths.items()}
        self.add(
            "MATMUL", desc=make("MATMUL", comp_type=_FLOAT), adesc=a, bdesc=b, cdesc=c, **overrides
        )
        return c

    def reduce(self, op: str, x: _Tensor, into: _Tensor | DTypeLike = np.float32) -> _Tensor:
        """Over the last axis, or into a tensor over all that it lacks."""
        y = self.result((*x.layout.shape[:3], 1), into)
        operator = t.cudnnReduceTensorOp_t[f"CUDNN_REDUCE_TENSOR_{op}"]
        self.add(
            "REDUCTION", desc=make("REDUCTION", operator=operator, comp_type=_FLOAT), xdesc=x, ydesc=y
        )
        return y

    def turn(self, x: _Tensor, dtype: DTypeLike, **more: Any) -> _Tensor:
        y = self.virtual(_turned(x.layout)._replace(dtype=np.dtype(dtype)), **more)
        self.add("RESHAPE", xdesc=x, ydesc=y)
        return y


class _Pattern(_Builder):
    """The two passes."""

    def __init__(self, graph: AttentionGraph) -> None:
        super().__init__(graph.tensors)
        self.graph, self.dtype = graph, self.layouts["q"].dtype
        self.queries, self.keys = self.optional("query_lengths"), self.optional("key_lengths")

    def forward(self) -> None:
        is_fp8, dropout = "amax" in self.layouts, self.graph.dropout
        scores = self.banded(self.scores(self.cached("k", turned=True)))
        largest = self.reduce("MAX", scores)
        powers = self.each("EXP", self.each("SUB", scores, largest))
        total = self.reduce("ADD", powers)
        # No engine matches without the statistics, even if they are not wanted.
        self.each("ADD", largest, self.each("LOG", total), into=self.optional("statistics"))
        p = self.each("DIV", powers, total, into=np.float32 if is_fp8 or dropout else self.dtype)
        if dropout:
            p = self.times(p, self.mask(p.layout.shape), self.boost(), into=self.dtype)
        if is_fp8:
            self.reduce("AMAX", p, self.real("p_amax"))
            p = self.times(p, self.number(PROBABILITY_SCALE), into=self.dtype)
        into = np.float32 if is_fp8 else self.real("o")
        o = self.product(p, self.cached("v"), into, m=self.queries, k=self.keys)
        if is_fp8:
            o = self.times(o, self.number(1 / PROBABILITY_SCALE), self.real("v_scale"))
            self.times(o, self.real("o_scale"), into=self.real("o"))
            self.reduce("AMAX", o, self.real("amax"))

    def backward(self) -> None:
        q, do, dropout = self.real("q"), self.real("do"), self.graph.dropout
        k, v = self.real("k", turned=True), self.real("v", turned=True)
        mask = self.mask((*q.layout.shape[:3], k.layout.shape[3])) if dropout else None
        delta = self.reduce("ADD", self.times(do, self.real("o")))
        delta = self.times(delta, self.number(1 - dropout), into=self.real("delta"))
        p = self.each("EXP", self.banded(self.each("SUB", self.scores(k), self.real("statistics"))))
        boost = self.boost() if mask else None
        self.by_key("dv", self.times(p, mask, boost) if mask and boost else p, do)
        dp = self.product(do, v, m=self.queries, n=self.keys)
        dscores = self.times(self.each("SUB", self.times(dp, mask) if mask else dp, delta), p)
        if boost:
            dscores = self.times(dscores, boost)
        if dbias := self.optional("dbias"):
            self.reduce("ADD", dscores, dbias)
        dscores = self.times(dscores, self.scale)
        self.by_key("dk", dscores, q)
        k = self.turn(k, np.float32, **self.starts_of("k"))
        sums = self.optional("dq_sums")  # which blocks add to in any order
        self.product(dscores, k, sums or self.real("dq"), m=self.queries, k=self.keys)
        if sums:
            self.each("IDENTITY", sums, into=self.real("dq"))

    def cached(self, name: str, turned: bool = False) -> _Tensor:
        """k or v, from its pages if it has any."""
        table = self.optional(f"{name}_pages")
        if table is None:
            return self.real(name, turned)
        (batch, _, blocks, _), (_, heads, page, size) = table.layout.shape, self.layouts[name].shape
        whole = Layout.packed(self.dtype, (batch, heads, blocks * page, size))
        y = self.virtual(_turned(whole) if turned else whole)
        self.add(
            "PAGED_CACHE_LOAD",
            container_desc=self.real(name),
            sequence_desc=self.keys,
            page_table_desc=table,
            ydesc=y,
        )
        return y

    def scores(self, k: _Tensor) -> _Tensor:
        """With the bias, and the mask of the lengths."""
        self.scale = self.number(self.graph.scale)
        scores = self.times(self.product(self.real("q"), k, m=self.queries, n=self.keys), self.scale)
        if "q_scale" in self.layouts:
            scores = self.times(scores, self.real("q_scale"), self.real("k_scale"))
        if bias := self.optional("bias"):
            scores = self.each("ADD", scores, bias)
        if self.queries and self.keys:
            row, column = self.indices(scores, _INT)
            inside = self.test("CMP_LT", row, self.queries), self.test("CMP_LT", column, self.keys)
            scores = self.keep(scores, self.test("LOGICAL_AND", *inside))
        return scores

    def banded(self, scores: _Tensor) -> _Tensor:
        """With the causal mask and the window."""
        causal, window = self.graph.causal, self.graph.window
        queries, keys = scores.layout.shape[2:]
        if causal:
            row, column = self.indices(scores)
            if causal == "bottom_right":
                row = self.each("ADD", row, self.keys or self.number(keys, np.int32), precision=_INT)
                row = self.each(
                    "SUB", row, self.queries or self.number(queries, np.int32), precision=_INT
                )
            scores = self.keep(scores, self.test("CMP_GE", row, column))
        if window:
            row, column = self.indices(scores)
            if causal == "bottom_right" and self.queries and self.keys:
                end = self.each("ADD", column, self.number(window, np.int32), precision=_INT)
                end = self.each("SUB", end, self.keys, precision=_INT)
                end = self.each("ADD", end, self.queries, precision=_INT)
            else:
                shift = queries - keys if causal == "bottom_right" else 0
                end = self.each("ADD", column, self.number(window + shift))
            scores = self.keep(scores, self.test("CMP_GT", end, row))
        return scores

    def by_key(self, name: str, scores: _Tensor, other: _Tensor) -> None:
        """dk or dv, summed over the heads that share it."""
        gradient = self.real(name)
        is_grouped = gradient.layout.shape[1] != other.layout.shape[1]
        into = self.dtype if is_grouped else gradient
        each = self.product(self.turn(scores, self.dtype), other, into, m=self.keys, k=self.queries)
        if is_grouped:
            self.reduce("ADD", each, gradient)

    def mask(self, shape: Ints) -> _Tensor:
        """1 for the probabilities that dropout keeps."""
        y = self.result(shape, np.float32)
        bernoulli = make(
            "RNG",
            distribution=t.CUDNN_RNG_DISTRIBUTION_BERNOULLI,
            bernoulli_dist_probability=1 - self.graph.dropout,
        )
        self.add(
            "RNG", desc=bernoulli, seed=self.real("seed"), offset_desc=self.real("offset"), ydesc=y
        )
        return y

    def boost(self) -> _Tensor:
        return self.number(1 / (1 - self.graph.dropout))

    def indices(self, scores: _Tensor, precision: t.cudnnDataType_t = _FLOAT) -> list[_Tensor]:
        return [
            self.each("GEN_INDEX", scores, into=np.int32, precision=precision, axis=axis)
            for axis in (2, 3)
        ]

    def test(self, mode: str, a: _Tensor, b: _Tensor) -> _Tensor:
        return self.each(mode, a, b, precision=_BOOL)

    def keep(self, scores: _Tensor, condition: _Tensor) -> _Tensor:
        return self.each("BINARY_SELECT", scores, self.number(-math.inf), condition)

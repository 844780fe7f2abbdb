"""Fits a problem to a graph that cuDNN runs rightly, with the copies before it and after it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from cydnn._backend.attention import SCALES, AttentionGraph
from cydnn._calls.runners import Place, Runner, Steps
from cydnn.runtime import libraries
from cydnn.runtime.layouts import VECTOR_ALIGNMENT, Ints, Layout, round_up
from cydnn.tuning.attention import versions
from cydnn.tuning.attention.buckets import bucket_of
from cydnn.tuning.attention.moves import Kind, Located, Move, add_moves
from cydnn.tuning.attention.plain import plain_runner

if TYPE_CHECKING:
    from cydnn import AttentionProblem

# A bucket holds padded copies, or is a ragged batch whose sequences are the caller's own arrays.
Bucket: TypeAlias = Literal["padded", "ragged"] | None

SEQUENCES = "q", "k", "v", "o", "do", "dq", "dk", "dv"
_BY_KEY = "k", "v", "dk", "dv"
_KEY_TILE = 128
_MAX_HEAD_SIZE = 256
_UNEQUAL_SIZES = 192, 128  # the one pair that cuDNN promises


def obstacle(problem: AttentionProblem) -> str | None:
    """Why cuDNN is not asked for either pass. The two then agree on what dropout keeps."""
    if problem.dtype in ("float32", "float64"):
        return f"cuDNN has no fused attention in {problem.dtype}"
    if max(problem.head_size, problem.value_size) > _MAX_HEAD_SIZE:
        return f"cuDNN takes a head size of at most {_MAX_HEAD_SIZE}"
    if problem.keys == 1 or (problem.queries == 1 and problem.causal == "top_left"):
        return "cuDNN mishandles a query that sees only one key"
    if problem.pages and problem.pages[1].bit_count() != 1:
        return "cuDNN needs pages whose size is a power of 2"
    return None


def by_token(dtype: DTypeLike, shape: Ints) -> Layout:
    """(batch, heads, rows, channels) with no gaps, and with each row's heads side by side."""
    _, heads, rows, size = shape
    return Layout(np.dtype(dtype), shape, (rows * heads * size, size, heads * size, 1))


class Staging:
    """The graph for a problem, and where each of its tensors is: in an operand or in the workspace.

    If `ordered`, the graph adds up dq in a fixed order.
    """

    def __init__(
        self, problem: AttentionProblem, is_aligned: bool, bucket: Bucket, ordered: bool
    ) -> None:
        self.problem, self.is_aligned, self.bucket = problem, is_aligned, bucket
        self.steps, self.is_backward = Steps(), problem.direction == "backward"
        self.tensors: dict[str, Located] = {}
        self.before: list[Move] = []
        self.after: list[Move] = []
        self.queries, self.keys = problem.queries, problem.keys
        if bucket:
            self.queries, self.keys = bucket_of(self.queries), bucket_of(self.keys)
        for name in SEQUENCES:
            if name in problem.operands:
                self._add_sequences(name)
        if self._needs_lengths:
            self._add_lengths("query", problem.queries, 0)
            self._add_lengths("key", problem.keys, 1)
        if problem.statistics:
            self._add_statistics()
        if problem.bias:
            self._add_bias()
        self._add_small_tensors()
        if self.is_backward:
            rows = problem.batch, problem.heads, self.queries
            self._temporary("delta", Layout.packed(np.float32, (*rows, 1)))
            if not ordered and not problem.bias_gradient:
                self._temporary("dq_sums", Layout.packed(np.float32, (*rows, self._size("q"))))
        named = tuple((name, located.layout) for name, located in self.tensors.items())
        self.graph = AttentionGraph(named, problem.scale, self._causal, problem.window, problem.dropout)

    def runner(self, plan: Runner, device: int) -> Runner:
        """The steps around the graph's plan. It may be asked for once."""
        count = len(self.problem.operands)
        add_moves(self.steps, self.before, count, device)
        self.steps.add(plan, *(located.place for located in self.tensors.values()))
        add_moves(self.steps, self.after, count, device)
        if self._needs_mending:
            mending = plain_runner(self.problem, device, mends=True)
            self.steps.add(mending, *(Place(operand, 0) for operand in range(count)))
        return self.steps

    @property
    def _causal(self) -> str | None:
        """One query sees every key, and with the mask cuDNN picks a far slower kernel."""
        problem = self.problem
        if problem.causal == "bottom_right" and problem.queries == 1 and not problem.window:
            return None
        return problem.causal

    @property
    def _has_blind_rows(self) -> bool:
        """Whether the lengths or the band may leave a query with no key."""
        problem = self.problem
        excess = problem.queries - problem.keys
        is_cut = excess > 0 and (
            problem.causal == "bottom_right" or excess >= (problem.window or np.inf)
        )
        return bool(problem.lengths or problem.tokens or is_cut)

    @property
    def _needs_mending(self) -> bool:
        return self._has_blind_rows or (self.problem.bias is not None and not self.is_backward)

    @property
    def _needs_lengths(self) -> bool:
        """Without them, backward takes the scores past the end of a tile for 0. If the real ones are
        very low, the exponential of the difference is infinite, and the gradients are NaN.
        """
        problem = self.problem
        is_longer = problem.window is not None and problem.queries > problem.keys
        if self.bucket or self._has_blind_rows or is_longer:
            return True
        rest = problem.keys % _KEY_TILE
        is_masked = problem.causal is not None and problem.queries <= problem.keys
        is_exposed = rest != 0 if problem.bias else rest == _KEY_TILE // 2 and not is_masked
        if libraries.cudnn_version() <= versions.LAST_TO_NEED_LENGTHS:
            is_exposed = rest != 0
        return self.is_backward and (is_exposed or problem.queries == 1)

    def _size(self, name: str) -> int:
        """The head size that cuDNN gets."""
        sizes = self.problem.head_size, self.problem.value_size
        if sizes == _UNEQUAL_SIZES:
            return sizes[name.removeprefix("d") in "vo"]
        return round_up(max(sizes), VECTOR_ALIGNMENT // self.problem._arrays["q"].dtype.itemsize)

    def _operand(self, name: str) -> Located:
        place = Place(self.problem.operands.index(name), 0)
        return Located(place, self.problem._view(name), self.is_aligned)

    def _temporary(self, name: str, layout: Layout) -> Located:
        self.tensors[name] = Located(self.steps.temporary(layout.nbytes), layout)
        return self.tensors[name]

    def _copied(self, name: str, layout: Layout) -> None:
        given, copy = self._operand(name), self._temporary(name, layout)
        if self.problem._operands[given.place.operand].written:
            self.after.append(Move(Kind.COPY, given, copy))
        else:
            self.before.append(Move(Kind.COPY, copy, given))

    def _add_sequences(self, name: str) -> None:
        """cuDNN accepts strides and addresses that are no multiple of 16 bytes, and misreads them."""
        problem, given = self.problem, self._operand(name)
        dtype, (batch, heads, rows, size), strides = given.layout
        longest = self.keys if name in _BY_KEY else self.queries
        fits = given.has_vectors and size == self._size(name) and min(strides) > 0
        if self.bucket == "ragged":  # its strides must not tell the length
            fits = fits and (heads == 1 or rows == 1 or strides[1] != rows * strides[2])
        elif self.bucket:
            fits, rows = fits and rows == longest, longest
        if fits:
            self.tensors[name] = given
        else:
            self._copied(name, by_token(dtype, (batch, heads, rows, self._size(name))))
        if problem.tokens or self.bucket == "ragged":
            self._make_ragged(name, longest)

    def _make_ragged(self, name: str, longest: int) -> None:
        problem, (place, layout, _) = self.problem, self.tensors[name]
        (_, heads, rows, size), (batch_step, head_step, row_step, _) = layout.shape, layout.strides
        head_step = size if heads == 1 else head_step
        row_step = heads * size if rows == 1 else row_step
        shape = problem.batch, heads, longest, size
        strides = max(longest * row_step, heads * head_step), head_step, row_step, 1
        self.tensors[name] = Located(place, Layout(layout.dtype, shape, strides))
        if problem.tokens:
            offsets = self._operand("key_offsets" if name in _BY_KEY else "query_offsets")
            kind, source, step = Kind.START, offsets, row_step
        else:
            kind, source, step = Kind.RAMP, None, batch_step
        starts = self._temporary(
            f"{name}_starts", Layout.packed(np.int64, (problem.batch + 1, 1, 1, 1))
        )
        self.before.append(Move(kind, starts, source, step, rows))

    def _add_lengths(self, side: str, longest: int, position: int) -> None:
        """cuDNN would follow a length out of its array, so it gets clamped ones."""
        problem, name = self.problem, f"{side}_lengths"
        lengths = self._temporary(name, Layout.packed(np.int32, (problem.batch, 1, 1, 1)))
        if problem.tokens:
            offsets = self._operand(f"{side}_offsets")
            self.before.append(Move(Kind.LENGTH, lengths, offsets, longest, problem.tokens[position]))
        elif name in problem.operands:
            self.before.append(Move(Kind.CLAMP, lengths, self._operand(name), limit=longest))
        else:
            self.before.append(Move(Kind.COPY, lengths, value=longest))

    def _add_statistics(self) -> None:
        """Backward reads them as packed, whatever their strides."""
        problem, given = self.problem, self._operand("statistics")
        packed = Layout.packed(np.float32, (problem.batch, problem.heads, self.queries, 1))
        fits = self.is_aligned and given.layout.shape == packed.shape
        fits = fits and given.layout.has_strides(packed.strides)
        if self.is_backward and (problem.bias or self._has_blind_rows or not fits):
            self.before.append(Move(Kind.STATISTIC, self._temporary("statistics", packed), given))
        elif fits:
            self.tensors["statistics"] = given._replace(layout=packed)
        else:
            self._copied("statistics", packed)

    def _add_bias(self) -> None:
        """cuDNN takes numbers, for every query and key."""
        problem, given = self.problem, self._operand("bias")
        dtype, shape, strides = given.layout
        strides = tuple(0 if size == 1 else step for size, step in zip(shape, strides, strict=True))
        spread = given._replace(
            layout=Layout(dtype, (*shape[:2], problem.queries, problem.keys), strides)
        )
        is_mask = dtype.kind == "b"
        dtype = problem._arrays["q"].dtype if is_mask else dtype
        wanted = *shape[:2], self.queries, self.keys
        padded = Layout.packed(dtype, (*wanted[:3], round_up(self.keys, VECTOR_ALIGNMENT // 2)))
        layout = padded._replace(shape=wanted)
        if shape == wanted and given.has_vectors and min(given.layout.strides) > 0 and not is_mask:
            self.tensors["bias"] = given
        else:
            copy = self._temporary("bias", padded)
            hidden = int(np.array(-np.inf, dtype).view(np.int16)) if is_mask else 0
            self.before.append(Move(Kind.MASK if is_mask else Kind.COPY, copy, spread, hidden))
            self.tensors["bias"] = copy._replace(layout=layout)
        if problem.bias_gradient:
            self._copied("dbias", Layout.packed(dtype, wanted))
            self.before.append(Move(Kind.COPY, self.tensors["dbias"]))  # cuDNN skips what is masked

    def _add_small_tensors(self) -> None:
        problem = self.problem
        if problem.dropout:
            one = Layout.packed(np.int64, (1, 1, 1, 1))
            self._copied("seed", one)
            self.before.append(Move(Kind.COPY, self._temporary("offset", one)))
        if problem.pages:
            given = self._operand("page_table")
            table = self._temporary("k_pages", Layout.packed(np.int32, given.layout.shape))
            self.before.append(Move(Kind.CLAMP, table, given, limit=problem.pages[0] - 1))
            layout = Layout.packed(np.int32, (problem.batch, 1, given.layout.shape[1], 1))
            self.tensors["k_pages"] = self.tensors["v_pages"] = table._replace(layout=layout)
        if "scales" in problem.operands:
            one, scales = Layout.packed(np.float32, (1, 1, 1, 1)), self._operand("scales")
            step = scales.layout.strides[0] * one.nbytes
            for number, name in enumerate(SCALES):
                self.tensors[name] = Located(scales.place._replace(offset=number * step), one)
            self.tensors["amax"] = self._operand("amax")._replace(layout=one)
            self.before.append(Move(Kind.COPY, self.tensors["amax"]))
            self._temporary("p_amax", one)

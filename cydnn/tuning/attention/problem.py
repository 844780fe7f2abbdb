"""Scaled dot-product attention as a value."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Self, TypeAlias, Unpack

import numpy as np

from cydnn.runtime.arguments import as_flag, as_fraction, as_int_in, check_choice, is_finite, real_type
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.runtime.layouts import Ints, Layout, as_ints, as_shape, packed_strides
from cydnn.tuning.attention import buckets, trial, ways
from cydnn.tuning.attention.definition import Definition
from cydnn.tuning.attention.staging import SEQUENCES, by_token
from cydnn.tuning.choices import Choice, Record
from cydnn.tuning.keys import picked, unusual
from cydnn.tuning.plan import Plan
from cydnn.tuning.problems import ChoiceLike, PlanOptions, Problem
from cydnn.tuning.scratch import Operand, Sample
from cydnn.tuning.ways import TOLERANCES, Runner, Terms, Way
from cydnn.typing import DTypeLike, IntsLike

if TYPE_CHECKING:
    from cydnn import Handle

Causal: TypeAlias = bool | Literal["top_left", "bottom_right"] | None

FP8 = "float8_e4m3fn"
DTYPES = "float16", "bfloat16", "float32", "float64", FP8
_FP8_TOLERANCE = 0.1
_MOST = (1 << 31) - 1
_LENGTHS = {"queries": ("query",), "keys": ("key",), "both": ("query", "key")}
_STORED = (
    "batch heads key_heads queries keys head_size value_size dtype direction statistics causal window "
    "scale dropout bias bias_dtype bias_gradient lengths tokens pages strides"
)


def as_causal(causal: object) -> str | None:
    """The corner that a causal mask's diagonal runs through, or None."""
    if not isinstance(causal, str):
        return "top_left" if as_flag(causal, "causal") else None
    check_choice(causal, "causal", ("top_left", "bottom_right"))
    return causal


def as_scale(scale: object) -> float:
    """A number that float32 can hold."""
    if not is_finite(scale) or abs(float(scale)) > float(np.finfo(np.float32).max):
        raise ArgumentError(f"scale must be a finite number or None, not {scale!r:.60}")
    return float(scale)


def _counts(given: IntsLike, name: str, count: int) -> Ints:
    values = as_ints(given, name)
    if len(values) != count:
        raise ArgumentError(f"{name} must be {count} ints, not {values}")
    return tuple(as_int_in(value, name, 1, _MOST) for value in values)


@dataclass(frozen=True)
class AttentionProblem(Problem):
    """o = softmax(scale q kᵀ + bias) v, or its gradients. Make one with `of`.

    A plan takes the arrays that `operands` names, which are those of `SDPADescriptor`.

    Parameters
    ----------
    batch, heads
        The number of sequences, and of the heads of q.
    key_heads
        The number of the heads of k and v, which divides `heads`. In `of` it is `heads` by default.
    queries, keys
        The lengths of q and of k. In `of`, `keys` is `queries` by default.
    head_size, value_size
        The size of a head in q and k, and in v. In `of` they are equal by default.
    dtype
        "float16", "bfloat16", "float32", "float64" or "float8_e4m3fn".
    direction
        "forward" or "backward".
    statistics
        Whether the forward pass writes what the backward pass needs.
    causal, window, scale, dropout
        These are as in `SDPADescriptor`.
    bias
        The shape of a bias or mask, with four sizes that broadcast to (batch, heads, queries, keys).
        None means that there is none.
    bias_dtype
        Its type: "bool", "float32", or that of q, which is the default in `of`.
    bias_gradient
        Whether the backward pass writes the bias's gradient too.
    lengths
        The side whose lengths are given on the device: "queries", "keys", "both" or None.
    tokens
        For a ragged batch, the rows of q and of k. `queries` and `keys` are then the longest lengths.
    pages
        For a paged cache, the number of pages and their size.
    strides
        Pairs of a name and its strides, for the arrays that are not row-major.
    """

    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    head_size: int
    value_size: int
    dtype: str
    direction: str
    statistics: bool
    causal: str | None
    window: int | None
    scale: float
    dropout: float
    bias: Ints | None
    bias_dtype: str | None
    bias_gradient: bool
    lengths: str | None
    tokens: Ints | None
    pages: Ints | None
    strides: tuple[tuple[str, Ints], ...] = ()  # of the arrays that are not row-major
    _kind = "AttentionProblem"

    @classmethod
    def of(
        cls,
        batch: int,
        heads: int,
        queries: int,
        head_size: int,
        dtype: DTypeLike = "bfloat16",
        *,
        keys: int | None = None,
        key_heads: int | None = None,
        value_size: int | None = None,
        direction: Literal["forward", "backward"] = "forward",
        statistics: bool = False,
        causal: Causal = False,
        window: int | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
        bias: IntsLike | None = None,
        bias_dtype: DTypeLike | None = None,
        bias_gradient: bool = False,
        lengths: Literal["queries", "keys", "both"] | None = None,
        tokens: IntsLike | None = None,
        pages: IntsLike | None = None,
        order: Literal["BHSD", "BSHD"] = "BHSD",
        strides: Mapping[str, IntsLike] | None = None,
    ) -> Self:
        """Check the sizes and settings, which the class describes, and fill in their defaults.

        Parameters
        ----------
        order
            The order in memory of the axes of q, k, v, o and their gradients: "BHSD", or "BSHD" to have
            the heads of each position together.
        strides
            A mapping from the name of any array to its strides, which take the place of `order`.
        """
        check_choice(direction, "direction", ("forward", "backward"))
        check_choice(order, "order", ("BHSD", "BSHD"))
        if lengths is not None:
            check_choice(lengths, "lengths", _LENGTHS)
        if bias is None and bias_dtype is not None:
            raise ArgumentError("bias_dtype needs a bias")
        sizes = {
            "batch": batch,
            "heads": heads,
            "key_heads": heads if key_heads is None else key_heads,
            "queries": queries,
            "keys": queries if keys is None else keys,
            "head_size": head_size,
            "value_size": head_size if value_size is None else value_size,
        }
        counts: Record = {name: as_int_in(size, name, 1, _MOST) for name, size in sizes.items()}
        problem = cls(
            **counts,
            dtype=as_dtype(dtype).name,
            direction=direction,
            statistics=as_flag(statistics, "statistics") or direction == "backward",
            causal=as_causal(causal),
            window=None if window is None else as_int_in(window, "window", 1, _MOST),
            scale=1 / math.sqrt(head_size) if scale is None else as_scale(scale),
            dropout=as_fraction(dropout, "dropout"),
            bias=None if bias is None else _counts(bias, "the bias's shape", 4),
            bias_dtype=None
            if bias is None
            else as_dtype(dtype if bias_dtype is None else bias_dtype).name,
            bias_gradient=as_flag(bias_gradient, "bias_gradient"),
            lengths=lengths,
            tokens=None if tokens is None else _counts(tokens, "tokens", 2),
            pages=None if pages is None else _counts(pages, "pages", 2),
        )
        problem._check()
        return problem._simplified()._with_strides(order, strides or {})

    def _check(self) -> None:
        if self.dtype not in DTYPES:
            raise ArgumentTypeError(f"attention takes {', '.join(DTYPES)}, not {self.dtype}")
        if self.bias_dtype not in (None, "bool", "float32", self.dtype):
            raise ArgumentTypeError(
                f"the bias or mask must be bool, float32 or of the queries' type, {self.dtype}, "
                f"not {self.bias_dtype}"
            )
        scores = self.batch, self.heads, self.queries, self.keys
        is_backward, is_blind = self.direction == "backward", self.queries > self.keys
        faults = {
            f"the {self.key_heads} heads of k and v must divide the {self.heads} of q": (
                self.heads % self.key_heads
            ),
            "a window needs a causal mask": self.window and not self.causal,
            f"the bias or mask {self.bias} does not broadcast to {scores}": any(
                size not in (1, whole) for size, whole in zip(self.bias or (), scores, strict=False)
            ),
            "a bias's gradient needs the backward pass and a bias of numbers": self.bias_gradient
            and (not is_backward or self.bias_dtype in (None, "bool")),
            "a ragged batch takes no lengths, bias or page table": self.tokens
            and (self.lengths or self.bias or self.pages),
            "a paged cache needs the keys' lengths, and has no backward pass": self.pages
            and (is_backward or self.lengths not in ("keys", "both")),
            "with a paged cache, keys must be a multiple of the page size": self.pages
            and self.keys % self.pages[1],
            "fp8 has only a forward pass, with no bias, dropout, lengths or ragged batch": (
                self.dtype == FP8
                and (is_backward or self.bias or self.dropout or self.lengths or self.tokens)
            ),
            "in fp8, a window or a bottom-right mask needs at least as many keys as queries": (
                self.dtype == FP8 and is_blind and (self.window or self.causal == "bottom_right")
            ),
        }
        for words, is_faulty in faults.items():
            if is_faulty:
                raise ArgumentError(words)
        for shape in self._shapes.values():
            as_shape(shape)

    def _simplified(self) -> Self:
        """Without a corner or a window that makes no difference."""
        is_square = self.queries == self.keys and not (self.lengths or self.tokens)
        causal = "top_left" if self.causal and is_square else self.causal
        is_narrow = self.window and self.window < max(self.queries, self.keys)
        return replace(self, causal=causal, window=self.window if is_narrow else None)

    def _with_strides(self, order: str, given: Mapping[str, IntsLike]) -> Self:
        if unknown := given.keys() - self._shapes.keys():
            raise ArgumentError(f"strides: there is no {min(unknown)} among {', '.join(self._shapes)}")
        unpacked = []
        for name, shape in self._shapes.items():
            strides = packed = packed_strides(shape)
            if name in given:
                strides = as_ints(given[name], f"the strides of {name}")
                if len(strides) != len(shape):
                    raise ArgumentError(f"{name} is {shape}, so it cannot have the strides {strides}")
            elif order == "BSHD" and name in SEQUENCES and len(shape) == 4:
                strides = by_token(np.uint8, shape).strides
            axes = zip(shape, strides, packed, strict=True)
            strides = tuple(usual if size == 1 else step for size, step, usual in axes)
            if strides != packed:
                unpacked.append((name, strides))
        problem = replace(self, strides=tuple(unpacked))
        for name in problem._outputs:
            if (layout := problem._arrays[name]).overlaps:
                raise ArgumentError(
                    f"the elements of {name} overlap: {layout.shape} by {layout.strides}"
                )
        return problem

    @property
    def _outputs(self) -> list[str]:
        if self.direction == "backward":
            return ["dq", "dk", "dv", "dbias"] if self.bias_gradient else ["dq", "dk", "dv"]
        wanted = {"o": True, "statistics": self.statistics, "amax": self.dtype == FP8}
        return [name for name, is_wanted in wanted.items() if is_wanted]

    @cached_property
    def _shapes(self) -> dict[str, Ints]:
        """Of the inputs, and then of the outputs."""
        queries: Ints = self.batch, self.heads, self.queries
        keys: Ints = self.batch, self.key_heads, self.keys
        every = {"statistics": queries, "amax": (1,), "dbias": self.bias or ()}
        settings: dict[str, Ints] = {"bias": self.bias} if self.bias else {}
        for side in _LENGTHS.get(self.lengths or "", ()):
            settings[f"{side}_lengths"] = (self.batch,)
        if self.tokens:
            queries, keys = (self.tokens[0], self.heads), (self.tokens[1], self.key_heads)
            settings |= dict.fromkeys(("query_offsets", "key_offsets"), (self.batch + 1,))
        if self.pages:
            keys = self.pages[0], self.key_heads, self.pages[1]
            settings["page_table"] = self.batch, self.keys // self.pages[1]
        if self.dropout:
            settings["seed"] = (1,)
        if self.dtype == FP8:
            settings["scales"] = (4,)
        every |= dict.fromkeys(("q", "dq"), (*queries, self.head_size))
        every |= dict.fromkeys(("k", "dk"), (*keys, self.head_size))
        every |= dict.fromkeys(("v", "dv"), (*keys, self.value_size))
        every |= dict.fromkeys(("o", "do"), (*queries, self.value_size))
        inputs = "q k v o do statistics" if self.direction == "backward" else "q k v"
        return {name: (every | settings)[name] for name in (*inputs.split(), *settings, *self._outputs)}

    @cached_property
    def _arrays(self) -> dict[str, Layout]:
        """Each operand's layout."""
        types = dict.fromkeys(SEQUENCES, self.dtype)
        types |= dict.fromkeys(("bias", "dbias"), self.bias_dtype or self.dtype)
        types |= {"statistics": real_type(self.dtype).name, "seed": "int64"}
        types |= dict.fromkeys(("scales", "amax"), "float32")
        strides = dict(self.strides)
        return {
            name: Layout(
                as_dtype(types.get(name, "int32")), shape, strides.get(name, packed_strides(shape))
            )
            for name, shape in self._shapes.items()
        }

    def _view(self, name: str) -> Layout:
        """An operand with four axes. A ragged batch is one long sequence."""
        dtype, shape, strides = layout = self._arrays[name]
        if self.tokens and name in SEQUENCES:
            span = shape[0] * strides[0]
            return Layout(
                dtype, (1, shape[1], shape[0], shape[2]), (span, strides[1], strides[0], strides[2])
            )
        ones = (1,) * (4 - len(shape))
        return layout._replace(shape=shape + ones, strides=strides + ones)

    @cached_property
    def _operands(self) -> tuple[Operand, ...]:
        """A search's scores have a deviation near 1, and its lengths run from full to half."""
        spread = min(math.sqrt(4 / (abs(self.scale or 1) * math.sqrt(self.head_size))), 16)
        statistic = math.log(min(self.keys, self.window or self.keys)) + 1
        fills = {
            "q": (-spread, spread),
            "k": (-spread, spread),
            "seed": (0, 1 << 40),
            "scales": (0.8, 1.2),
        }
        fills |= {"statistics": (statistic - 0.3, statistic + 0.3)}
        if self.pages:
            fills["page_table"] = 0, self.pages[0] - 1
        values: Record = {}
        for position, (side, longest) in enumerate((("query", self.queries), ("key", self.keys))):
            if self.lengths:
                values[f"{side}_lengths"] = np.linspace(longest, (longest + 1) // 2, self.batch)
            if self.tokens:
                total = min(self.tokens[position], self.batch * longest)
                values[f"{side}_offsets"] = np.arange(self.batch + 1) * total // self.batch
        outputs = self._outputs
        return tuple(
            Operand(
                name, layout, name in outputs, fill=fills.get(name, (-1, 1)), values=values.get(name)
            )
            for name, layout in self._arrays.items()
        )

    def __str__(self) -> str:
        def pair(first: int, second: int) -> str:
            return str(first) if first == second else f"{first}/{second}"

        words = [
            f"attention {self.direction} batch {self.batch} heads {pair(self.heads, self.key_heads)}"
        ]
        words.append(
            f"length {pair(self.queries, self.keys)} size {pair(self.head_size, self.value_size)}"
        )
        words.append(self.dtype)
        for name in "causal", "window", "dropout", "bias", "lengths", "tokens", "pages":
            if value := getattr(self, name):
                words.append(f"{name} {value}")
        return " ".join(words)

    def _key(self) -> Record:
        return picked(self, _STORED)

    def _keywords(self) -> Record:
        usual: Record = {field.name: None for field in fields(self)}
        usual |= {
            "keys": self.queries,
            "key_heads": self.heads,
            "value_size": self.head_size,
            "dropout": 0,
        }
        usual |= {"statistics": self.direction == "backward", "bias_gradient": False, "strides": ()}
        usual |= {"scale": 1 / math.sqrt(self.head_size), "bias_dtype": self.bias and self.dtype}
        keywords = unusual({name: (getattr(self, name), value) for name, value in usual.items()})
        if keywords.pop("strides", None):
            is_by_token = self == self._with_strides("BSHD", {})
            keywords |= {"order": "BSHD"} if is_by_token else {"strides": dict(self.strides)}
        return keywords

    @property
    def flops(self) -> int:
        """Of the scores that the causal mask and the window leave, at the longest lengths."""
        ends = np.full(self.queries, self.keys)
        if self.causal:
            diagonal = self.keys - self.queries if self.causal == "bottom_right" else 0
            ends = np.arange(self.queries) + diagonal + 1
        starts = ends - self.window if self.window else 0 * ends
        scores = int(np.sum(ends.clip(0, self.keys) - starts.clip(0, self.keys)))
        by_query, by_value = (3, 2) if self.direction == "backward" else (1, 1)
        terms = by_query * self.head_size + by_value * self.value_size
        return 2 * self.batch * self.heads * scores * terms

    @property
    def tolerance(self) -> float:
        """The relative error past which a result is wrong, and not merely rounded."""
        return TOLERANCES.get(self.dtype, _FP8_TOLERANCE)

    def plan(
        self, handle: Handle, choice: ChoiceLike | None = None, **terms: Unpack[PlanOptions]
    ) -> Plan:
        """A `Plan` for these very lengths, which runs the problem when it is called with its arrays.

        Parameters
        ----------
        choice
            A row of a search, a `Plan`, or a choice such as an `Engine`. By default it is the winner of
            a search, or else the first way that runs.
        """
        buckets.give_own_plan(self)
        return super().plan(handle, choice, **terms)

    def _ways(self, handle: Handle, terms: Terms) -> Iterator[Way]:
        return ways.ways(handle, self, _unscaled(terms))

    def _last_resorts(self, handle: Handle, terms: Terms) -> Iterator[Way]:
        return ways.last_resorts(handle, self)

    def _way(self, handle: Handle, terms: Terms, choice: Choice | int) -> Way:
        return ways.way_of(handle, self, _unscaled(terms), choice)

    def _samples(self, inputs: Sequence[DeviceArray]) -> list[Sample]:
        if self.dropout:
            raise ArgumentError(
                "cuDNN does not tell what dropout keeps, so check=True cannot compare it"
            )
        return Definition(self, inputs).samples()

    def _fault(self, handle: Handle, runner: Runner, terms: Terms) -> str | None:
        return trial.first_fault(handle, self, runner, terms)


def _unscaled(terms: Terms) -> Terms:
    if (terms.alpha, terms.beta) != (1, 0):
        raise ArgumentError("attention takes no alpha or beta")
    return terms

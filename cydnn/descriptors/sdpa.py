"""`SDPADescriptor`: fused scaled dot-product attention."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, Unpack

from cydnn._calls.manual.handle import as_handle
from cydnn._calls.operands import operands
from cydnn.descriptors.tensor import TensorDescriptor
from cydnn.runtime.arguments import as_flag, as_fraction, as_int_in, check_given
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, named
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import Ints, Layout, as_ints
from cydnn.runtime.workspace import Workspace
from cydnn.tuning.attention.problem import AttentionProblem, Causal, as_causal, as_scale
from cydnn.tuning.attention.staging import SEQUENCES
from cydnn.tuning.choices import as_choice
from cydnn.tuning.plan import Routine
from cydnn.tuning.problems import ChoiceLike
from cydnn.typing import Array, IntsLike

if TYPE_CHECKING:
    from cydnn import Handle

Described: TypeAlias = Array | TensorDescriptor


class Extras(TypedDict, total=False):
    """The arrays that only some problems have. `SDPADescriptor` describes them."""

    statistics: Described | None
    bias: Described | None
    dbias: Described | None
    query_lengths: Described | None
    key_lengths: Described | None
    query_offsets: Described | None
    key_offsets: Described | None
    page_table: Described | None
    seed: Described | None
    scales: Described | None
    amax: Described | None


@dataclass(frozen=True)
class SDPADescriptor:
    """o = softmax(scale q kᵀ + bias) v, with no matrix of scores in memory. It cannot be changed.

    Parameters
    ----------
    causal
        True or "top_left" lets query i see the keys up to i. "bottom_right" lets the last query see the
        last key. By default every query sees all keys.
    window
        If it is given, a causal query sees only its last so many keys.
    scale
        The factor of the scores, by default 1 / sqrt(D).
    dropout
        The share of the probabilities to drop.
    deterministic
        Whether the backward pass must give the same bits on every run.
    longest
        For a ragged batch, the most queries and the most keys of a sequence, or one int for both.

    Notes
    -----
    The methods share these parameters:

    q
        The queries (batch, heads, queries, D). Like k, v and o, they may have any strides.
    k
        The keys (batch, key heads, keys, D). The key heads divide the heads.
    v
        The values (batch, key heads, keys, V).
    o
        The result (batch, heads, queries, V).
    *arrays
        The four arrays of `forward` or the eight of `backward`, or a `TensorDescriptor` for each.
    statistics
        A float32 array (batch, heads, queries), which the forward pass writes for the backward pass.
        For float64 inputs it is float64. This array and those below are optional keywords.
    bias, dbias
        Numbers or a boolean mask of rank 4, which broadcasts to the scores, and the array that receives
        its gradient.
    query_lengths, key_lengths
        The rows of each sequence that count, as int32 (batch,).
    query_offsets, key_offsets
        The first row of each sequence and the end of the last, as int32 (batch + 1,). q, k, v and o are
        then ragged, with the axes (rows, heads, size).
    page_table
        The pages of each sequence, as int32 (batch, blocks). k and v are then (pages, key heads, page
        size, size).
    seed
        The seed of dropout, as int64 (1,). The backward pass needs that of the forward pass.
    scales, amax
        For fp8, float32 (4,) that multiply q, k, v and the result, and float32 (1,) that gets the
        result's largest magnitude before its scale.
    """

    causal: Causal = False
    window: int | None = None
    _: KW_ONLY
    scale: float | None = None
    dropout: float = 0.0
    deterministic: bool = False
    longest: IntsLike | None = None

    def __post_init__(self) -> None:
        with named("SDPADescriptor"):
            settings = {
                "causal": as_causal(self.causal),
                "window": None if self.window is None else as_int_in(self.window, "window", 1),
                "scale": None if self.scale is None else as_scale(self.scale),
                "dropout": as_fraction(self.dropout, "dropout"),
                "deterministic": as_flag(self.deterministic, "deterministic"),
                "longest": None if self.longest is None else as_ints(self.longest, "longest", 2),
            }
            if self.window and not self.causal:
                raise ArgumentError("a window needs a causal mask")
        for name, value in settings.items():
            object.__setattr__(self, name, value)

    def forward(
        self,
        handle: Handle,
        q: Array,
        k: Array,
        v: Array,
        o: Array,
        *,
        algo: ChoiceLike | None = None,
        workspace: Workspace | Array | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        """Write o, and the `statistics` if they are given."""
        arrays = {"q": q, "k": k, "v": v, "o": o, **extras}
        self._run("SDPADescriptor.forward", handle, arrays, algo, workspace)

    def backward(
        self,
        handle: Handle,
        q: Array,
        k: Array,
        v: Array,
        o: Array,
        do: Array,
        dq: Array,
        dk: Array,
        dv: Array,
        *,
        algo: ChoiceLike | None = None,
        workspace: Workspace | Array | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        """Write the gradients of sum(o * do). It needs forward's `statistics`, and its other extras.

        Parameters
        ----------
        do
            The gradient by o.
        dq, dk, dv
            The arrays that receive the gradients by q, k and v.
        """
        arrays = {"q": q, "k": k, "v": v, "o": o, "do": do, "dq": dq, "dk": dk, "dv": dv, **extras}
        self._run("SDPADescriptor.backward", handle, arrays, algo, workspace)

    def problem(self, *arrays: Described, **extras: Unpack[Extras]) -> AttentionProblem:
        """What `forward` computes for four arrays or their descriptors, or `backward` for eight."""
        with named("SDPADescriptor"):
            if len(arrays) not in (4, 8):
                raise ArgumentTypeError(
                    f"expected the 4 arrays of forward or the 8 of backward, not {len(arrays)}"
                )
            given: dict[str, Any] = {**dict(zip(SEQUENCES, arrays, strict=False)), **extras}
            return _problem(self, {name: _layout(x) for name, x in given.items()})

    def workspace_size(
        self,
        handle: Handle,
        *arrays: Described,
        algo: ChoiceLike | None = None,
        **extras: Unpack[Extras],
    ) -> int:
        """The bytes of workspace that `forward` or `backward` needs for aligned arrays."""
        plan = self.problem(*arrays, **extras).plan(handle, algo, deterministic=self.deterministic)
        return plan.workspace_size

    def _run(
        self,
        function: str,
        handle: Handle,
        arrays: dict[str, Any],
        algo: ChoiceLike | None,
        workspace: Workspace | Array | None,
    ) -> None:
        names = tuple(arrays)
        snapshots = operands(function, as_handle(handle, function), names, *arrays.values())[1:]
        routine = _routine(function, self, names, snapshots)
        routine(
            handle,
            *[arrays[name] for name in routine.problem.operands],
            workspace=workspace,
            choice=None if algo is None else as_choice(algo),
            deterministic=self.deterministic,
        )


def _layout(described: Described | None) -> Layout | None:
    if isinstance(described, TensorDescriptor):
        return Layout(described.dtype, described.shape, described.strides)
    return None if described is None else locate(described)[1]


@lru_cache(1024)
def _routine(
    function: str, settings: SDPADescriptor, names: tuple[str, ...], snapshots: tuple[Any, ...]
) -> Routine:
    layouts = {name: x and x.layout for name, x in zip(names, snapshots, strict=True)}
    with named(function):
        return Routine(function, _problem(settings, layouts))


def _problem(settings: SDPADescriptor, named_layouts: dict[str, Layout | None]) -> AttentionProblem:
    for name in named_layouts.keys() - Extras.__optional_keys__:
        check_given(named_layouts[name], name)
    given = {name: layout for name, layout in named_layouts.items() if layout is not None}
    bias, lengths = given.get("bias"), ("query_lengths" in given, "key_lengths" in given)
    sides: dict[tuple[bool, bool], Any] = {
        (True, False): "queries",
        (False, True): "keys",
        (True, True): "both",
    }
    problem = AttentionProblem.of(
        **_sizes(settings, given),
        dtype=given["q"].dtype,
        direction="backward" if "do" in given else "forward",
        statistics="statistics" in given,
        causal=settings.causal,
        window=settings.window,
        scale=settings.scale,
        dropout=settings.dropout,
        bias=bias and bias.shape,
        bias_dtype=bias and bias.dtype,
        bias_gradient="dbias" in given,
        lengths=sides.get(lengths),
    )
    for name in given.keys() ^ set(problem.operands):
        wish = "was given, and has no part in" if name in given else "is needed for"
        raise ArgumentError(f"{name} {wish} {problem}")
    for name, wanted in problem._arrays.items():
        if given[name].shape != wanted.shape:
            raise ArgumentError(f"{name} must have the shape {wanted.shape}, not {given[name].shape}")
        if given[name].dtype != wanted.dtype:
            raise ArgumentTypeError(f"{name} must be {wanted.dtype}, not {given[name].dtype}")
    return problem._with_strides("BHSD", {name: layout.strides for name, layout in given.items()})


def _sizes(settings: SDPADescriptor, given: dict[str, Layout]) -> dict[str, Any]:
    def shape(name: str, axes: str) -> Ints:
        if name not in given or len(given[name].shape) != axes.count(",") + 1:
            found = given[name].shape if name in given else None
            raise ArgumentError(f"{name} must have the shape ({axes}), not {found}")
        return given[name].shape

    if ("query_offsets" in given or "key_offsets" in given) != (settings.longest is not None):
        raise ArgumentError("a ragged batch needs both the offsets and the descriptor's longest")
    more: dict[str, Any] = {}
    if settings.longest is not None:
        query_rows, heads, head_size = shape("q", "rows, heads, size")
        key_rows, key_heads, value_size = shape("v", "rows, heads, size")
        if len(longest := as_ints(settings.longest, "longest")) != 2:
            raise ArgumentError(f"longest must be one int or two, not {longest}")
        batch, (queries, keys) = shape("query_offsets", "batch + 1")[0] - 1, longest
        more["tokens"] = query_rows, key_rows
    else:
        batch, heads, queries, head_size = shape("q", "batch, heads, queries, size")
        pages, key_heads, keys, value_size = shape("v", "batch, heads, keys, size")
        if "page_table" in given:
            more["pages"] = pages, keys
            keys *= shape("page_table", "batch, blocks")[1]
    more |= {"batch": batch, "heads": heads, "queries": queries, "head_size": head_size}
    return more | {"keys": keys, "key_heads": key_heads, "value_size": value_size}

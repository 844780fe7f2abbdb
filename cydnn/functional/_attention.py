"""Scaled dot-product attention and its gradients."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

import numpy as np

from cydnn import ops
from cydnn._calls.gemm import one_stride
from cydnn._calls.keys import ByValue
from cydnn._calls.operands import apart, operands, result, spec
from cydnn._kernels.copying import assign
from cydnn._kernels.parts import Part
from cydnn.functional._dropout import dropout
from cydnn.functional._operation import MAX_RECIPES, check_float, filled
from cydnn.runtime import copies
from cydnn.runtime.arguments import as_flag, as_number, check_given
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, Error, named
from cydnn.runtime.layouts import Ints, Layout
from cydnn.tuning.attention.problem import AttentionProblem
from cydnn.tuning.attention.staging import by_token
from cydnn.tuning.plan import Routine
from cydnn.typing import Array, Out

if TYPE_CHECKING:
    from cydnn._calls.extents import Snapshot
    from cydnn.descriptors.handle import Handle

_FORWARD, _BACKWARD = "scaled_dot_product_attention", "scaled_dot_product_attention_backward"
_INPUTS = "query", "key", "value", "attn_mask"
_FORWARD_ARRAYS, _BACKWARD_ARRAYS = (*_INPUTS, "out"), (*_INPUTS, "the output", "grad_output")
_COINS = Layout.packed(np.float32, (1024,))


@dataclass(frozen=True, eq=False)
class AttentionState:
    """What `scaled_dot_product_attention` leaves for its backward: its arrays and statistics."""

    _arrays: tuple[Any, ...] = field(repr=False)  # the inputs and the output
    _settings: tuple[Any, ...] = field(repr=False)
    _statistics: DeviceArray | None = field(repr=False)
    _seed: DeviceArray | None = field(repr=False)


class _Call:
    """A call's arrays as a problem's, whose batch stands for all the axes before the heads."""

    def __init__(
        self, given: list[Any], p: float, causal: bool, scale: float | None, gqa: bool
    ) -> None:
        q, k, v, mask = given
        for name, layout in zip(_INPUTS[:3], given, strict=False):
            check_given(layout, name)
            check_float(name, layout)
            if layout.dtype != q.dtype:
                raise ArgumentTypeError(f"{name} must be {q.dtype} as the query is, not {layout.dtype}")
            if len(layout.shape) < 2:
                raise ArgumentError(f"{name} must be (..., length, size), not {layout.shape}")
        if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2] or not q.shape[-1]:
            raise ArgumentError(
                f"query, key and value must be (..., L, E), (..., S, E) and (..., S, V) with E of 1 or "
                f"more, not {q.shape}, {k.shape} and {v.shape}"
            )
        self.dtype, self.mask, self.dropout = q.dtype, mask, as_number(p, "dropout_p", 0, 1)
        self.settings: dict[str, Any] = {"causal": as_flag(causal, "is_causal"), "scale": scale}
        rank = max(len(x.shape) for x in (q, k, v))
        q_shape, k_shape, v_shape = (_with_rank(x.shape, max(rank, 4)) for x in (q, k, v))
        grouped = as_flag(gqa, "enable_gqa")
        try:
            self.batch = np.broadcast_shapes(q_shape[:-3], k_shape[:-3], v_shape[:-3])
            (key_heads,) = np.broadcast_shapes(k_shape[-3], v_shape[-3])
            (heads,) = q_shape[-3:-2] if grouped else np.broadcast_shapes(q_shape[-3], key_heads)
        except ValueError:
            raise ArgumentError(
                f"the leading axes of {q.shape}, {k.shape} and {v.shape} do not broadcast; for fewer "
                f"heads of keys than of queries, pass enable_gqa=True"
            ) from None
        # Each array's shape, once it is broadcast.
        self.shapes: dict[str, Ints] = {
            "q": (*self.batch, heads, *q.shape[-2:]),
            "k": (*self.batch, key_heads, *k.shape[-2:]),
            "v": (*self.batch, key_heads, *v.shape[-2:]),
            "o": (*self.batch, heads, q.shape[-2], v.shape[-1]),
        }
        if mask is not None:
            self.shapes["bias"] = self._mask_shape(mask.shape, rank)
        self.output_shape = self.shapes["o"][-rank:]
        self.is_zero = self.dropout == 1 or any(0 in self.shapes[name] for name in "qkvo")
        self.layouts: dict[str, Layout] = {}  # as the routine gets them
        self.strides: dict[str, Ints] = {}  # as the problem sees them

    def _mask_shape(self, given: Ints, rank: int) -> Ints:
        scores = *self.shapes["q"][:-1], self.shapes["k"][-2]
        shape = _with_rank(given, len(scores))
        if len(given) > rank or any(
            n not in (1, whole) for n, whole in zip(shape, scores, strict=True)
        ):
            raise ArgumentError(f"attn_mask {given} does not broadcast to {scores[-rank:]}")
        return shape if math.prod(shape[:-3]) == 1 else (*self.batch, *shape[-3:])

    def _merged(self, name: str, layout: Layout) -> Ints | None:
        """The strides with one axis for the batch, if the array's allow that."""
        shape = self.shapes[name if name in self.shapes else name[1:]]
        sizes, steps = (_with_rank(values, len(shape)) for values in layout[1:])
        strides = tuple(0 if size == 1 else step for size, step in zip(sizes, steps, strict=True))
        step = one_stride(shape[:-3], strides[:-3])
        return None if step is None else (step, *strides[-3:])

    def take(self, name: str, layout: Layout) -> Snapshot | None:
        """Add an input. If it must be copied, this gives the copy's layout."""
        if (strides := self._merged(name, layout)) is None:
            return self.make(name, layout.dtype)
        self.layouts[name], self.strides[name] = layout, strides
        return None

    def make(self, name: str, dtype: np.dtype[Any], like: Layout | None = None) -> Snapshot:
        """Add a new array, whose heads are side by side if those of `like` are."""
        shape = self.shapes[name if name in self.shapes else name[1:]]
        shape = self.output_shape if name == "o" else shape
        if like is not None and _with_rank(like.shape, len(shape)) == shape:
            shape = like.shape
        layout = Layout.packed(dtype, shape)
        if like is not None and len(shape) == len(like.shape) == 4 and like.strides[3] == 1:
            _, head_step, row_step, _ = like.strides
            layout = by_token(dtype, shape) if 0 < head_step < row_step else layout
        self.take(name, layout)
        snapshot: Snapshot = spec(layout)
        return snapshot

    def routine(self, function: str, more: dict[str, Any]) -> Routine:
        """For the arrays that were added."""
        (*_, heads, queries, size), (*_, key_heads, keys, value_size) = (
            self.shapes["q"],
            self.shapes["v"],
        )
        if self.mask is not None:
            shape = self.shapes["bias"]
            more |= {"bias": (math.prod(shape[:-3]), *shape[-3:]), "bias_dtype": self.mask.dtype}
        problem = AttentionProblem.of(
            math.prod(self.batch),
            heads,
            queries,
            size,
            self.dtype,
            keys=keys,
            key_heads=key_heads,
            value_size=value_size,
            dropout=self.dropout,
            strides=self.strides,
            **self.settings,
            **more,
        )
        return Routine(function, problem, list((problem._arrays | self.layouts).values()))


def _with_rank(shape: Ints, rank: int) -> Ints:
    return (1,) * (rank - len(shape)) + shape


class _Recipe(NamedTuple):
    """With no `routine`, the results are zeros. `copies` has a layout for each input that needs one."""

    routine: Routine | None
    copies: tuple[Snapshot | None, ...] | None
    results: tuple[Snapshot, ...]
    takes_out: bool = False
    bare: Routine | None = None  # the routine, if it needs only the three inputs and a new result


def _copies(call: _Call, names: str, layouts: list[Any]) -> tuple[Snapshot | None, ...] | None:
    pairs = zip(names.split(), layouts, strict=True)
    wanted = tuple(None if layout is None else call.take(name, layout) for name, layout in pairs)
    return wanted if any(wanted) else None


def _prepare_forward(snapshots: tuple[Any, ...], settings: tuple[Any, ...], trains: bool) -> _Recipe:
    *given, out = (snapshot and snapshot.layout for snapshot in snapshots)
    call = _Call(given, *settings)
    if out is not None and (out.shape, out.dtype) != (call.output_shape, call.dtype):
        raise ArgumentError(
            f"out must be {call.dtype} {call.output_shape}, not {out.dtype} {out.shape}"
        )
    if call.is_zero:
        return _Recipe(None, None, (spec(Layout.packed(call.dtype, call.output_shape)),))
    wanted = _copies(call, "q k v bias", given)
    takes_out = out is not None and min(out.strides) >= 0 and call._merged("o", out) is not None
    if takes_out:
        call.take("o", out)
    output = spec(out) if takes_out else call.make("o", call.dtype, given[0])
    routine = call.routine(_FORWARD, {"statistics": as_flag(trains, "return_state")})
    results = (output, spec(routine.problem.layouts[-1])) if trains else (output,)
    is_bare = wanted is None and out is None and routine.problem.operands == ("q", "k", "v", "o")
    return _Recipe(routine, wanted, results, takes_out, routine if is_bare else None)


def _prepare_backward(snapshots: tuple[Any, ...], settings: tuple[Any, ...], of_mask: bool) -> _Recipe:
    *given, o, do = (snapshot and snapshot.layout for snapshot in snapshots)
    call = _Call(given, *settings)
    check_given(do, "grad_output")
    if do[:2] != o[:2]:
        raise ArgumentError(f"grad_output must be {o.dtype} {o.shape}, not {do.dtype} {do.shape}")
    if as_flag(of_mask, "mask_gradient") and (call.mask is None or call.mask.dtype.kind == "b"):
        raise ArgumentError("mask_gradient needs an attn_mask of numbers")
    sources = dict(zip(("dq", "dk", "dv", "dbias"), given if of_mask else given[:3], strict=False))
    if call.is_zero:
        return _Recipe(None, None, tuple(spec(Layout.packed(*x[:2])) for x in sources.values()))
    wanted = _copies(call, "q k v bias o do", [*given, o, do])
    results = tuple(call.make(name, source.dtype, source) for name, source in sources.items())
    return _Recipe(
        call.routine(_BACKWARD, {"direction": "backward", "bias_gradient": of_mask}), wanted, results
    )


_forward_recipe = ByValue(_prepare_forward, MAX_RECIPES)
_backward_recipe = ByValue(_prepare_backward, MAX_RECIPES)


def _brought(handle: Handle, arrays: tuple[Any, ...], wanted: tuple[Snapshot | None, ...]) -> list[Any]:
    """The arrays, or broadcast copies of those whose batch is not one axis."""
    return [
        assign(handle, Part.of(result(handle, layout), "a copy"), Part.of(array, "an input"))
        if layout
        else array
        for array, layout in zip(arrays, wanted, strict=True)
    ]


def _new_seed(handle: Handle) -> DeviceArray:
    """Coins from dropout's generator, which is on the device, so a graph draws anew at each launch."""
    _, mask = dropout(filled(handle, spec(_COINS), 1), 0.5, return_mask=True, handle=handle)
    return mask._bits[:8].view(np.int64)


def _forward(
    handle: Handle, recipe: _Recipe, arrays: tuple[Any, ...], out: Array | None
) -> tuple[Any, DeviceArray | None, DeviceArray | None]:
    """The output, the statistics and the seed."""
    routine, wanted, results, takes_out, _ = recipe
    output: Any
    statistics = seed = None
    if routine is None:
        output = filled(handle, results[0], 0)
    else:
        inputs = list(arrays) if wanted is None else _brought(handle, arrays, wanted)
        if inputs[3] is None:
            del inputs[3]
        if routine.problem.dropout:
            inputs.append(seed := _new_seed(handle))
        output = out if takes_out and apart(out, *arrays) else result(handle, results[0])
        if len(results) == 1:
            routine(handle, *inputs, output)
        else:
            routine(handle, *inputs, output, statistics := result(handle, results[1]))
    if out is not None and out is not output:
        copies.copy(out, output, handle.stream)
    return output if out is None else out, statistics, seed


@overload
def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    return_state: Literal[False] = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out: ...
@overload
def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    return_state: Literal[True],
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, AttentionState]: ...
def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    return_state: bool = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out | tuple[Out, AttentionState]:
    """softmax(scale query keyᵀ + attn_mask) value, which is (..., L, V).

    Parameters
    ----------
    query, key, value
        Arrays (..., L, E), (..., S, E) and (..., S, V) of one type, whose leading axes broadcast.
    attn_mask
        An array that broadcasts to the scores (..., L, S). Numbers are added to them. A boolean mask is
        true where a query may see a key, and a query that sees none gives 0.
    dropout_p
        The share of the probabilities to drop.
    is_causal
        Whether query i sees only the keys up to i.
    scale
        The factor of the scores, by default 1 / sqrt(E).
    enable_gqa
        Whether the heads, the third axis from the end, may be fewer for the keys and values than for
        the queries. Their number must divide that of the queries.
    return_state
        Whether to return (output, state), for `scaled_dot_product_attention_backward`.
    """
    found = operands(_FORWARD, handle, _FORWARD_ARRAYS, query, key, value, attn_mask, out)
    settings = dropout_p, is_causal, scale, enable_gqa
    written: Out
    try:
        recipe = _forward_recipe(found[1:], settings, return_state)
        if (routine := recipe.bare) is not None:
            written = result(found[0], recipe.results[0])  # type: ignore[assignment]
            routine(found[0], query, key, value, written)
            return written
        arrays = query, key, value, attn_mask
        if return_state and out is not None and not apart(out, *arrays):
            raise ArgumentError("out would overwrite an input that the state needs")
        written, statistics, seed = _forward(found[0], recipe, arrays, out)
    except Error as error:
        raise _in(_FORWARD, error) from None
    if return_state:
        return written, AttentionState((*arrays, written), settings, statistics, seed)
    return written


def scaled_dot_product_attention_backward(
    grad_output: Array,
    state: AttentionState,
    *,
    mask_gradient: bool = False,
    deterministic: bool = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, *tuple[DeviceArray, ...]]:
    """The gradients by the query, the key and the value.

    Parameters
    ----------
    state
        What `return_state` gave. The inputs and the output of that call must not have changed.
    mask_gradient
        Whether to return the gradient by `attn_mask` too, as a fourth result.
    """
    if not isinstance(state, AttentionState):
        raise ArgumentTypeError(
            f"{_BACKWARD}: state must come from {_FORWARD}(..., return_state=True), and is "
            f"{type(state).__name__}"
        )
    arrays = *state._arrays, grad_output
    found = operands(_BACKWARD, handle, _BACKWARD_ARRAYS, *arrays)
    try:
        recipe = _backward_recipe(found[1:], state._settings, mask_gradient)
        gradients = _backward(found[0], recipe, arrays, state, as_flag(deterministic, "deterministic"))
        pairs = zip(gradients, found[1:], strict=False)
        dq, *others = (_summed(found[0], x, source.layout.shape) for x, source in pairs)
        if out is not None:
            with named("out"):
                copies.copy(out, dq, found[0].stream)
    except Error as error:
        raise _in(_BACKWARD, error) from None
    first: Any = dq if out is None else out
    return first, *others


def _backward(
    handle: Handle, recipe: _Recipe, arrays: tuple[Any, ...], state: AttentionState, deterministic: bool
) -> list[DeviceArray]:
    """The gradients of the broadcast inputs."""
    routine, wanted, results, *_ = recipe
    if routine is None:
        return [filled(handle, layout, 0) for layout in results]
    q, k, v, mask, o, do = arrays if wanted is None else _brought(handle, arrays, wanted)
    extras = [x for x in (state._statistics, mask, state._seed) if x is not None]
    gradients = [result(handle, layout) for layout in results]
    routine(handle, q, k, v, o, do, *extras, *gradients, deterministic=deterministic)
    return gradients


def _in(function: str, error: Error) -> Error:
    """A routine names its function itself."""
    return error if str(error).startswith(function) else error._within(function)


def _summed(handle: Handle, gradient: DeviceArray, shape: Ints) -> DeviceArray:
    """Over the axes along which its input was broadcast."""
    if gradient.shape == shape:
        return gradient
    sizes = zip(_with_rank(shape, gradient.ndim), gradient.shape, strict=True)
    axes = tuple(axis for axis, (given, whole) in enumerate(sizes) if given != whole)
    total: DeviceArray = ops.sum(gradient, axis=axes, keepdims=True, handle=handle)
    return total[(0,) * (gradient.ndim - len(shape))]

"""The three passes of multi-head attention: their rules, and their emulation."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from cydnn._calls.failures import not_supported
from cydnn._calls.families import dropout
from cydnn._calls.families.attention import Attn, dropouts_of, weights_in
from cydnn._calls.families.common import Array, blend, check_member, check_size
from cydnn._calls.families.seq_data import SeqData
from cydnn._calls.families.tensor import MAX_ELEMENTS
from cydnn._calls.generated import types as t
from cydnn._calls.manual.attention import cudnnGetMultiHeadAttnBuffers
from cydnn.reference import attention as reference
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Ints

ROLES = "queries", "keys", "values", "output"
LIMITS = "steps of queries", "steps of keys", "entries in the batch", "beams"

# The reference device's reserve is int64: the last pass, the seed of each dropout, and then a `View`.
AFTER_FORWARD, AFTER_BACKWARD_DATA = 0x5EED_A77E_0001, 0x5EED_A77E_0002
SEEDS, VIEW = slice(1, 3), slice(3, None)


def steps_read(q: SeqData, step: int) -> int:
    """How many entries of the windows a forward pass reads."""
    return q.shape[0] if step < 0 else min(step + 1, q.shape[0])


def extents(q: SeqData, k: SeqData) -> Ints:
    """A problem's sizes, in the order of `Attn.limits`."""
    return q.shape[0], k.shape[0], q.shape[1], q.shape[2]


def check_types(attn: Attn, *sequences: SeqData) -> None:
    """cuDNN ignores the sequences' types, and reads them all as the attention's."""
    for role, data in zip(ROLES, sequences, strict=True):
        if data.data_type != attn.data_type:
            raise ArgumentError(
                f"the attention is {attn.dtype}, and the descriptor of its {role} says {data.dtype}"
            )


def check_scores(attn: Attn, q: SeqData, k: SeqData, step: int) -> None:
    count = attn.heads * math.prod(extents(q, k)[int(step >= 0) :])
    if count > MAX_ELEMENTS:
        raise not_supported(
            f"the softmax would have {count} scores, and cuDNN counts them in an int; split the batch"
        )


def check_full(attn: Attn, q: SeqData) -> None:
    """cuDNN accepts fewer steps of queries than the limit, and often gets the gradients wrong."""
    if q.shape[0] < attn.max_q_length:
        raise not_supported(
            f"cuDNN's gradients are wrong when the queries have fewer steps than qoMaxSeqLength, "
            f"{attn.max_q_length}; set the limit to {q.shape[0]} for the forward and backward passes"
        )


def check_dropouts(descriptor: Any) -> None:
    """The dropouts that cuDNN's backward passes accept, and apply wrongly."""
    contents = (getattr(used, "_last_contents", None) for used in dropouts_of(descriptor))
    inner, outer = (settings is not None and settings.probability for settings in contents)
    if inner:
        raise not_supported(
            "with a dropout on the softmax, cuDNN's gradients of the queries and keys are wrong; "
            "train without it"
        )
    if outer and descriptor.contents.o_proj:
        raise not_supported(
            "with a dropout after the output projection, cuDNN's gradients are wrong; leave it out "
            "of the AttnDescriptor, and apply it to the output as a step of its own"
        )


def check_workspace(handle: Any, descriptor: Any, size: int, training: Any) -> None:
    needed = cudnnGetMultiHeadAttnBuffers(handle, descriptor, ... if training else None)
    check_size("the workspace", size, needed.workSpaceSizeInBytes)


def check_sizes(
    handle: Any, descriptor: Any, weights: int, reserve: int, backward: bool = False
) -> None:
    descriptor.contents.check_weight_size(weights)
    if reserve or backward:
        needed = cudnnGetMultiHeadAttnBuffers(handle, descriptor).reserveSpaceSizeInBytes
        check_size("the reserve space", reserve, needed)


def check_mode(mode: int) -> None:
    check_member("addGrad", mode, t.cudnnWgradMode_t)


def check_sequences(attn: Attn, q: SeqData, k: SeqData, v: SeqData, out: SeqData) -> None:
    q_steps, k_steps, batch, beams = extents(q, k)
    shapes = (
        (q_steps, batch, beams, attn.q_size),
        (k_steps, batch, 1, attn.k_size),
        (k_steps, batch, 1, attn.v_size),
        (q_steps, batch, beams, attn.output_size),
    )
    for role, data, shape in zip(ROLES, (q, k, v, out), shapes, strict=True):
        if data.shape != shape:
            raise ArgumentError(f"the {role} must have the shape {shape}, not {data.shape}")
        if data.axes != q.axes:
            raise ArgumentError(
                f"the {role} must have the queries' axes {q.axis_names}, not {data.axis_names}"
            )
    for roles, first, second in (("queries and output", q, out), ("keys and values", k, v)):
        if first.lengths != second.lengths:
            raise ArgumentError(
                f"the {roles} must have the same lengths, and have {first.lengths!r:.100} and "
                f"{second.lengths!r:.100}"
            )
    for what, size, limit in zip(LIMITS, extents(q, k), attn.limits, strict=True):
        if size > limit:
            raise ArgumentError(f"there are {size} {what}, and the AttnDescriptor's limit is {limit}")


def check_forward(
    descriptor: Any, q: SeqData, step: int, residuals: int | None, reserve: int | None, size: int
) -> None:
    attn = descriptor.contents
    if step >= q.shape[0]:
        raise ArgumentError(f"currIdx is {step}, and the queries have {q.shape[0]} steps")
    if residuals and attn.q_size != attn.output_size:
        raise ArgumentError(
            f"residuals need an output as wide as the queries, {attn.q_size}, not {attn.output_size}"
        )
    if reserve and not size:
        raise ArgumentError("a reserveSpace is given with a size of 0; for inference, pass None")
    if reserve and step >= 0:
        raise ArgumentError("training computes all steps at once, so currIdx must be negative")
    for used in dropouts_of(descriptor) if reserve else ():
        if used is not None:
            dropout.check_states(used)


class View(NamedTuple):
    """Which keys each query sees."""

    low: Any
    high: Any
    q_lengths: Any
    kv_lengths: Any


def _evaluate(
    descriptor: Any, view: View, inputs: tuple[Array, ...], weights: Array, seeds: Any
) -> tuple[reference.Attention, Any]:
    """The forward pass, and the factors of its output's dropout. With no seeds, it is inference."""
    attn, (q, k, v) = descriptor.contents, inputs
    mask = reference.visible(view.q_lengths, view.kv_lengths, view.low, view.high, len(k))
    inner = outer = np.ones(())
    if seeds is not None:
        shapes = (*mask.shape, attn.heads), (*q.shape[:3], attn.output_size)
        generators = map(np.random.default_rng, seeds)
        inner, outer = map(dropout.factors, dropouts_of(descriptor), generators, shapes)
    named = weights_in(attn, weights)
    return reference.Attention(q, k, v, named, attn.heads, attn.scale, mask, inner), outer


def _notes(reserve: Array, *after: int) -> Array:
    """The reserve as ints. With `after`, one of those passes must have been the last to write it."""
    notes = reserve[: reserve.size // 8 * 8].view(np.int64)
    if after and notes[0] not in after:
        name = "Forward" if AFTER_FORWARD in after else "BackwardData"
        raise ArgumentError(f"cudnnMultiHeadAttn{name} must write this reserve space first")
    return notes


def forward(
    descriptor: Any,
    step: int,
    view: View,
    inputs: tuple[Array, ...],
    residuals: Array | None,
    out: Array,
    weights: Array,
    reserve: Array | None,
) -> None:
    seeds = None
    if reserve is not None:
        notes = _notes(reserve)
        notes[0] = AFTER_FORWARD
        seeds = notes[SEEDS] = [
            0 if used is None else dropout.next_generator(used).integers(1 << 62)
            for used in dropouts_of(descriptor)
        ]
    steps = slice(None) if step < 0 else slice(step, step + 1)
    if step >= 0:
        view = View(view.low[steps], view.high[steps], view.q_lengths - step, view.kv_lengths)
    result, factors = _evaluate(descriptor, view, (inputs[0][steps], *inputs[1:]), weights, seeds)
    added = 0 if residuals is None else residuals[steps].astype(np.float64)
    blend(out[steps], result.out * factors + added)


def _gradients(
    descriptor: Any, view: View, inputs: tuple[Array, ...], dout: Array, weights: Array, notes: Array
) -> dict[str, Array]:
    result, factors = _evaluate(descriptor, view, inputs, weights, notes[SEEDS])
    return result.gradients(dout.astype(np.float64) * factors)


def backward_data(
    descriptor: Any,
    view: View,
    inputs: tuple[Array, ...],
    dout: Array,
    outputs: tuple[Array, ...],
    weights: Array,
    reserve: Array,
) -> None:
    notes = _notes(reserve, AFTER_FORWARD, AFTER_BACKWARD_DATA)
    gradients = _gradients(descriptor, view, inputs, dout, weights, notes)
    for name, out in zip("qkv", outputs, strict=True):
        blend(out, gradients[name])
    flat = np.concatenate([np.ravel(part) for part in view])
    notes[0], notes[VIEW][: flat.size] = AFTER_BACKWARD_DATA, flat


def backward_weights(
    descriptor: Any,
    mode: int,
    inputs: tuple[Array, ...],
    dout: Array,
    weights: Array,
    dweights: Array,
    reserve: Array,
) -> None:
    notes, (steps, batch, beams, _) = _notes(reserve, AFTER_BACKWARD_DATA), dout.shape
    low, high, q, kv, _ = np.split(notes[VIEW], np.cumsum([steps, steps, batch * beams, batch]))
    view = View(low, high, q.reshape(batch, beams), kv.reshape(batch, 1))
    gradients = _gradients(descriptor, view, inputs, dout, weights, notes)
    for name, out in weights_in(descriptor.contents, dweights).items():
        blend(out, gradients[name], beta=mode == t.CUDNN_WGRAD_MODE_ADD)

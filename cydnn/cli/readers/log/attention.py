"""Attention: the backend's single operation, and the pattern of products and a softmax."""

from __future__ import annotations

from dataclasses import replace

from cydnn.cli.readers.log import calls
from cydnn.cli.readers.log.calls import Call
from cydnn.cli.readers.log.entries import Unreadable
from cydnn.cli.readers.log.graphs import Tensor
from cydnn.cli.readers.log.patterns import Flow, Operation, dtype_of, has_strides
from cydnn.cli.values import Fields
from cydnn.runtime.layouts import Ints, packed_strides

SINGLE = {"SDPA_FWD": "forward", "SDPA_BWD": "backward"}
RESTRIDED = "attention's tensors are neither packed BHSD nor BSHD, and all its ways run on the nearer"

_DIRECTIONS = {2: "forward", 5: "backward"}  # by the number of products
_SOFTMAX = "SUB", "EXP", "LOG", "DIV", "REDUCTION", "SOFTMAX"
_BAND = "GEN_INDEX", "CMP_GE", "CMP_GT", "BINARY_SELECT", "DIAGONAL_BAND_MASK"
# The operations that a problem's fields account for.
_PLAIN = {*SINGLE, *_SOFTMAX, *_BAND, "MATMUL", "MUL", "ADD", "RESHAPE", "IDENTITY", "RNG"}
SEQUENCES = "qDesc", "kDesc", "vDesc", "oDesc", "dODesc", "dQDesc", "dKDesc", "dVDesc"
_DROPOUTS = "dropoutSeedDesc", "dropoutOffsetDesc", "seedDesc", "offsetDesc"
_PLAIN_TENSORS = {*SEQUENCES, *_DROPOUTS, "statsDesc", "scaleDesc"}


def strides_in(order: object, shape: Ints) -> Ints:
    """Those of a packed tensor of the axes (batch, heads, length, size)."""
    _, heads, length, size = shape
    return (length * heads * size, size, heads * size, 1) if order == "BSHD" else packed_strides(shape)


def _turned(tensor: Tensor) -> Tensor:
    """With the last two axes exchanged."""
    shape, strides = ((*x[:-2], *x[:-3:-1]) for x in (tensor.shape, tensor.strides))
    return tensor._replace(shape=shape, strides=strides)


def _index_steps(flow: Flow, tensor: Tensor) -> list[Operation] | None:
    """What makes a tensor from an index, the last step first; or None if it comes from none."""
    steps: list[Operation] = []
    for step in flow.before(tensor):
        if step.kind == "GEN_INDEX":
            return steps
        steps.append(step)
    return None


def _band(flow: Flow, queries: int, keys: int) -> Fields | None:
    """The causal mask and the window, or None for a mask of another form."""
    fields: Fields = {}
    bounds, shift = [], 0
    for test in flow.of_kind("CMP_GE"):
        rows, columns = (_index_steps(flow, test.tensor(name)) for name in ("xDesc", "bDesc"))
        if rows is None or columns != [] or [step.kind for step in rows] not in ([], ["SUB", "ADD"]):
            return None
        fields["causal"], shift = ("bottom_right", queries - keys) if rows else ("top_left", 0)
    for test in flow.of_kind("CMP_GT"):
        columns = _index_steps(flow, test.tensor("xDesc"))
        if not columns or [step.kind for step in columns] != ["ADD"]:
            return None
        bounds.append(columns[0].tensor("bDesc").value)
    for mask in flow.of_kind("DIAGONAL_BAND_MASK"):
        if mask.tensors.keys() - {"xDesc", "bDesc", "yDesc", "leftBoundDesc"}:
            return None
        if "leftBoundDesc" in mask.tensors:
            bounds.append(mask.tensor("leftBoundDesc").value)
        else:
            fields["causal"] = "top_left"
    for bound in bounds:
        if not isinstance(bound, (int, float)) or not 0 < bound - shift < 1 << 31 or not fields:
            return None
        fields["window"] = int(bound - shift)
    return fields


def _dropout(flow: Flow) -> float:
    kept = [draw.number("bernoulliProbability", 1) for draw in flow.of_kind("RNG")]
    shares = [single.number("dropoutProbability", 0) for single in flow.of_kind(*SINGLE)]
    return round(max([0, *shares, *(1 - share for share in kept if share > 0)]), 6)


def _has_more(flow: Flow) -> bool:
    """Whether it has a bias, lengths, pages, offsets or an operation beyond the plain ones."""
    tensors = [tensor for operation in flow.operations for tensor in operation.tensors.values()]
    addends = [tensor for addition in flow.of_kind("ADD") for tensor in addition.inputs]
    conditions = [selection.tensor("tDesc") for selection in flow.of_kind("BINARY_SELECT")]
    return (
        any(operation.kind not in _PLAIN for operation in flow.operations)
        or any(single.tensors.keys() - _PLAIN_TENSORS for single in flow.of_kind(*SINGLE))
        or any(len(product.tensors) > 3 for product in flow.of_kind("MATMUL"))
        or any(tensor.ragged_offsets for tensor in tensors)
        or any(not (tensor.is_virtual or tensor.is_by_value) for tensor in addends + conditions)
    )


def _call(flow: Flow, q: Tensor, k: Tensor, v: Tensor, direction: str, statistics: bool) -> Call:
    if any(len(tensor.shape) != 4 for tensor in (q, k, v)):
        raise Unreadable(calls.MISFIT)
    batch, heads, queries, size = q.shape
    if k.shape[3] != size and k.shape[2] == size:  # the single operation takes it either way
        k = _turned(k)
    if k.shape[3] != size or k.shape[2] != v.shape[2]:
        raise Unreadable(calls.MISFIT)
    band = _band(flow, queries, k.shape[2])
    stored = [tensor for tensor in (q, k, v) if not tensor.is_virtual] or [q]
    orders = ["BSHD", "BHSD"] if q.strides[1] < q.strides[2] else ["BHSD", "BSHD"]
    exact = [o for o in orders if all(has_strides(x, strides_in(o, x.shape)) for x in stored)]
    fields: Fields = {
        "batch": batch,
        "heads": heads,
        "queries": queries,
        "head_size": size,
        "keys": k.shape[2],
        "key_heads": k.shape[1],
        "value_size": v.shape[3],
        "dtype": dtype_of(stored[0]),
        "direction": direction,
        "statistics": statistics,
        "dropout": _dropout(flow),
        "order": (exact or orders)[0],
        **(band or {}),
    }
    notes = {
        "attention has a bias, lengths or a mask that is not causal, and is benchmarked without": (
            band is None or _has_more(flow)
        ),
    }
    return replace(calls.checked("attention", fields, notes), remarks=() if exact else (RESTRIDED,))


def _scores(flow: Flow) -> Operation | None:
    """The product that a softmax takes."""
    for softmax in flow.of_kind("EXP", "SOFTMAX"):
        for step in flow.before(softmax.tensor("xDesc")):
            if step.kind == "MATMUL":
                return step
    return None


def read(flow: Flow) -> Call | None:
    """The graph's problem, if it is attention."""
    statistics = any("statsDesc" in operation.tensors for operation in flow.operations)
    for single in flow.of_kind(*SINGLE):
        q, k, v = map(single.tensor, ("qDesc", "kDesc", "vDesc"))
        return _call(flow, q, k, v, SINGLE[single.kind], statistics)
    products, scores = flow.of_kind("MATMUL"), _scores(flow)
    if scores is None or len(products) not in _DIRECTIONS:
        return None
    direction, others = _DIRECTIONS[len(products)], [op for op in products if op is not scores]
    if direction == "forward":
        if not flow.of_kind("REDUCTION", "SOFTMAX"):
            return None
        values = [op.tensor("bDesc") for op in others if flow.maker(op.tensor("aDesc"))]
        statistics |= any(not add.tensor("yDesc").is_virtual for add in flow.of_kind("ADD"))
    else:  # of the other products, only dO times vᵀ begins with a stored tensor
        values = [_turned(op.tensor("bDesc")) for op in others if not op.tensor("aDesc").is_virtual]
    if not values:
        return None
    q, k = scores.tensor("aDesc"), _turned(scores.tensor("bDesc"))
    return _call(flow, q, k, values[0], direction, statistics)


def sums_in_order(flow: Flow) -> bool:
    """Whether a backward pattern writes dq itself, and no sums that blocks add to in any order."""
    copied = [copy.tensor("xDesc") for copy in flow.of_kind("IDENTITY")]
    return all(tensor.is_virtual for tensor in copied)

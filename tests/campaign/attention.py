"""`SDPADescriptor`, and `functional.scaled_dot_product_attention`."""

import numpy as np
import torch

import cydnn
from campaign.calls import gradients
from campaign.problems import ALIGNED_OR_NOT, FLOATS, FREEDOMS, HALVES, STRIDED
from cydnn import functional as F
from support.sdpa import by_pytorch

EXTRAS = [None, None, "bias", "mask", "lengths", "ragged", "pages"]


def _keywords(problem):
    """Those of `AttentionProblem.of`."""
    extra, (batch, key_heads, queries, keys) = problem.in_turn(EXTRAS), problem.shape(3, 3, 200, 300)
    size, causal = problem.channels(136, problem.chance(0.7)), problem.pick(None, True, "bottom_right")
    keywords = {"batch": batch, "heads": key_heads * problem.pick(1, 1, 2, 3), "key_heads": key_heads}
    keywords |= {"queries": queries, "keys": problem.pick(queries, keys), "head_size": size}
    keywords |= {"value_size": problem.pick(size, size, problem.size(72)), "causal": causal}
    keywords["dtype"] = problem.pick(*FLOATS, *HALVES, *HALVES, *HALVES)
    if causal and problem.chance(0.3):
        keywords["window"] = problem.size(100)
    if extra in ("bias", "mask"):
        scores = batch, keywords["heads"], queries, keywords["keys"]
        keywords["bias"] = tuple(problem.pick(1, size, size) for size in scores)
        keywords["bias_dtype"] = "bool" if extra == "mask" else None
    elif extra == "lengths":
        keywords["lengths"] = problem.pick("queries", "keys", "both")
    elif extra == "ragged":
        keywords["tokens"] = batch * queries, batch * keywords["keys"]
    elif extra == "pages":
        page = problem.pick(1, 16, 24, 64)
        keywords |= {"pages": (7, page), "keys": page * problem.between(1, 4), "lengths": "both"}
    return keywords


def _whole_numbers(problem, wanted):
    """The values of the lengths, offsets and page table."""
    values = {}
    for side, longest in ("query", wanted.queries), ("key", wanted.keys):
        lengths = [problem.pick(longest, problem.between(1, longest)) for _ in range(wanted.batch)]
        values |= {f"{side}_lengths": lengths, f"{side}_offsets": np.cumsum([0, *lengths])}
    if wanted.pages:
        values["page_table"] = problem.rng.integers(
            7, size=(wanted.batch, wanted.keys // wanted.pages[1])
        )
    return values


def draw(problem):
    keywords = _keywords(problem)
    values = _whole_numbers(problem, cydnn.AttentionProblem.of(**keywords))
    if "tokens" in keywords:
        keywords["tokens"] = int(values["query_offsets"][-1]), int(values["key_offsets"][-1])
    forward = last = cydnn.AttentionProblem.of(**keywords, statistics=True)
    if not forward.pages and problem.chance(0.6):
        of_bias = forward.bias_dtype not in (None, "bool") and problem.chance(0.5)
        last = cydnn.AttentionProblem.of(**keywords, direction="backward", bias_gradient=of_bias)
    problem.describe(str(last))
    operands = {}
    for name, (dtype, shape, _) in last._arrays.items():
        if name in ("o", *last._outputs) and name != "statistics":
            operands[name] = problem.output(name, shape, dtype, freedoms=STRIDED)
        elif name in values:
            operands[name] = problem.input(name, values[name], dtype, freedoms=ALIGNED_OR_NOT)
        elif name != "statistics":
            normal = problem.normal(shape)
            operands[name] = problem.input(
                name, normal > -1 if dtype.kind == "b" else normal, dtype, freedoms=FREEDOMS
            )
    given = {name: x.within(x.block).copy() for name, x in operands.items()}
    for name, want in by_pytorch(forward, given, given.get("do")).items():
        if name in operands:
            rows = forward.batch * forward.heads * forward.queries  # that a bias may be shared by
            least = (rows / np.prod(want.shape[:3])) ** 0.5 if name == "dbias" else 1
            problem.expect(name, want, forward.dtype, max(np.abs(want).max(), least))
    longest = (forward.queries, forward.keys) if forward.tokens else None
    sdpa = cydnn.SDPADescriptor(forward.causal, forward.window, longest=longest)

    def arrays_of(wanted, handle):
        statistics = forward._arrays["statistics"]
        arrays = {name: x.array for name, x in operands.items() if name in wanted.operands}
        return arrays | {
            "statistics": cydnn.empty(statistics.shape, statistics.dtype, device=handle.device)
        }

    def run(handle, way):
        arrays = arrays_of(last, handle)
        sdpa.forward(
            handle, **{x: arrays[x] for x in forward.operands}, algo=way if last is forward else None
        )
        if last is not forward:
            sdpa.backward(handle, **arrays, algo=way)

    def search(handle, time_budget):
        arrays = arrays_of(last, handle)
        positional = [
            arrays.pop(x) for x in ("q", "k", "v", "o", "do", "dq", "dk", "dv") if x in arrays
        ]
        return sdpa.problem(*positional, **arrays).search(handle, time_budget=time_budget)

    problem.run, problem.search = run, search


def function(problem, call):
    """An entry of `campaign.functions`."""
    (*leading, queries, keys, size), members = (
        problem.shape(*problem.pick([3], [2, 3]), 90, 130, 72),
        problem.pick(1, 2),
    )
    heads = *leading[:-1], leading[-1] * members
    q = call.input("query", problem.normal((*heads, queries, size)))
    k, v = (call.input(name, problem.normal((*leading, keys, size))) for name in ("key", "value"))
    options = {"is_causal": problem.chance(0.5), "enable_gqa": True}

    def formula(*arrays):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(*arrays, **options)

    if not call.is_backward:
        call.gives(formula(q.values, k.values, v.values), over=q)
        call.takes(q, k, v, **options)
        return
    dy = call.input("grad_output", problem.normal(q.shape))
    wanted = gradients(formula, dy, q, k, v)
    call.also_gives(
        max(1, *(x.abs().max() for x in wanted)), **dict(zip(("dq", "dk", "dv"), wanted, strict=True))
    )
    problem.describe(**options)

    def run(handle, way):
        arrays = q.array, k.array, v.array
        _, state = F.scaled_dot_product_attention(*arrays, **options, return_state=True, handle=handle)
        return call.named(F.scaled_dot_product_attention_backward(dy.array, state, handle=handle))

    problem.run = run

"""Cases of attention, PyTorch's float64 answer to them, and a stand-in for cuDNN's plan."""

import numpy as np
import pytest

import cydnn
from cydnn._backend.attention import SCALES
from cydnn.reference import sdpa
from cydnn.tuning.scratch import Scratch

TOLERANCE = {
    "float64": 1e-10,
    "float32": 2e-5,
    "float16": 4e-3,
    "bfloat16": 2.5e-2,
    "float8_e4m3fn": 0.1,
}

# The keywords of `AttentionProblem.of`, beside those of `problem_of`. cuDNN runs each of them.
CASES = {
    "plain": {},
    "causal with grouped heads": {"causal": True, "key_heads": 2, "order": "BSHD", "dtype": "float16"},
    "bottom right": {"causal": "bottom_right", "keys": 150, "key_heads": 2},
    "more queries than keys": {"causal": "bottom_right", "keys": 33},
    "window": {"causal": True, "window": 20, "keys": 70},
    "window with lengths": {"causal": "bottom_right", "window": 20, "lengths": "both"},
    "lengths": {"lengths": "both", "key_heads": 1},
    "one query": {"queries": 1, "causal": "bottom_right", "key_heads": 2},
    "odd head sizes": {"head_size": 20, "value_size": 27, "scale": 0.3},
    "bias": {"bias": (1, 4, 70, 90), "causal": True},
    "mask of keys": {"bias": (2, 1, 1, 90), "bias_dtype": "bool"},
    "float32 bias": {"bias": (2, 4, 70, 128), "keys": 128, "bias_dtype": "float32"},
    "ragged": {"tokens": (101, 133), "causal": True, "key_heads": 2},
}
FORWARD_CASES = {
    "paged": {"queries": 1, "keys": 96, "pages": (9, 16), "lengths": "keys", "key_heads": 2},
    "paged prefill": {"keys": 96, "pages": (9, 16), "lengths": "both", "causal": "bottom_right"},
    "fp8": {"dtype": "float8_e4m3fn", "causal": True, "head_size": 128},
}


def problem_of(**keywords):
    usual = {"batch": 2, "heads": 4, "queries": 70, "keys": 90, "head_size": 32, "statistics": True}
    return cydnn.AttentionProblem.of(**usual | keywords)


def arrays_for(problem, handle):
    """Random inputs and poisoned outputs, by name."""
    scratch = Scratch(problem, handle.stream, check=False)
    scratch.poison()
    return dict(zip(problem.operands, scratch.inputs + scratch.outputs, strict=True))


def on_host(array):
    return array.to_host() if isinstance(array, cydnn.DeviceArray) else array


def by_pytorch(problem, arrays, do=None):
    """o, and with `do` the gradients, by name. Rows that no sequence has are 0."""
    torch = pytest.importorskip("torch")
    given = {name: on_host(x) for name, x in arrays.items()}
    leaves = {
        name: torch.tensor(given[name].astype(np.float64), requires_grad=True)
        for name in ("q", "k", "v", "bias")
        if name in given and given[name].dtype != bool
    }
    scales = given.get("scales", np.ones(4)).tolist()
    o = torch.zeros(*given["q"].shape[:-1], problem.value_size, dtype=torch.float64)

    def rows_of(x, side, batch, longest):
        if problem.tokens:
            return x[slice(*given[f"{side}_offsets"][batch : batch + 2])].transpose(0, 1)
        length = given[f"{side}_lengths"][batch] if f"{side}_lengths" in given else longest
        if problem.pages and side == "key":
            return x[given["page_table"][batch]].transpose(0, 1).flatten(1, 2)[:, :length]
        return x[batch, :, :length]

    for batch in range(problem.batch):
        q = rows_of(leaves["q"], "query", batch, problem.queries) * scales[0]
        k, v = (
            rows_of(leaves[x], "key", batch, problem.keys) * scales[n] for n, x in enumerate("kv", 1)
        )
        seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool)
        if problem.causal:
            diagonal = k.shape[1] - q.shape[1] if problem.causal == "bottom_right" else 0
            seen = seen.tril(diagonal).triu(diagonal - (problem.window or 10**6) + 1)
        mask = torch.where(seen, 0, -np.inf).double()
        if problem.bias:
            bias = (
                leaves["bias"]
                if "bias" in leaves
                else torch.tensor(np.where(given["bias"], 0, -np.inf))
            )
            mask = mask + bias[batch % len(bias), :, : q.shape[1], : k.shape[1]]
        rows_of(o, "query", batch, problem.queries)[...] = (
            torch.nn.functional.scaled_dot_product_attention(
                q, k, v, mask, scale=problem.scale, enable_gqa=True
            )
        )
    results = {"o": o.detach().numpy() * scales[3], "amax": o.detach().abs().max().numpy()[None]}
    if do is not None:
        o.backward(torch.tensor(on_host(do).astype(np.float64)))
        results |= {f"d{name}": x.grad.numpy() for name, x in leaves.items()}
    return results


class StandIn:
    """Computes what an `AttentionGraph` says from its own tensors, as cuDNN's plan would.

    It refuses the strides that cuDNN misreads, and leaves NaN in rows that see no key.
    """

    workspace_size = 0

    def __init__(self, graph):
        self.graph, self.layouts = graph, dict(graph.tensors)

    def run(self, handle, addresses, workspace):
        self.addresses = dict(zip(self.layouts, addresses, strict=True))
        graph, (batches, heads, *_) = self.graph, self.layouts["q"].shape
        members = heads // self.layouts["k"].shape[1]
        scales = [self.whole(name).item() if name in self.layouts else 1 for name in SCALES]
        for batch in range(batches):
            q = self.rows("q", batch).astype(float) * scales[0]
            k, v = (self.rows(x, batch).astype(float).repeat(members, 0) for x in "kv")
            k, v, queries, keys = k * scales[1], v * scales[2], q.shape[1], k.shape[1]
            bias = 0
            if graph.causal:
                diagonal = keys - queries if graph.causal == "bottom_right" else 0
                bias = sdpa.band(np.arange(queries), np.arange(keys), diagonal, graph.window)
            if "bias" in self.layouts:
                given = self.whole("bias")
                bias = bias + given[batch % len(given), :, :queries, :keys].astype(float)
            if "do" not in self.layouts:
                o, statistics = sdpa.forward(q, k, v, graph.scale, bias)
                self.rows("o", batch)[...] = np.where(
                    statistics[..., None] == -np.inf, np.nan, o * scales[3]
                )
                if "statistics" in self.layouts:
                    self.whole("statistics")[batch, :, :queries, 0] = statistics
                if "amax" in self.layouts:
                    self.whole("amax")[...] = max(self.whole("amax").item(), np.abs(o).max())
                continue
            o, do = (self.rows(name, batch).astype(float) for name in ("o", "do"))
            statistics = self.whole("statistics")[batch, :, :queries, 0].astype(float)
            assert np.isfinite(statistics).all()
            dq, dk, dv, dbias = sdpa.backward(q, k, v, o, do, statistics, graph.scale, bias)
            self.rows("dq", batch)[...] = dq
            for name, each in ("dk", dk), ("dv", dv):
                self.rows(name, batch)[...] = each.reshape(-1, members, *each.shape[1:]).sum(1)
            if "dbias" in self.layouts:
                total = self.whole("dbias")
                total[batch % len(total), :, :queries, :keys] += dbias.astype(total.dtype)

    def whole(self, name):
        return self.layouts[name].at(self.addresses[name])

    def rows(self, name, batch):
        layout, address = self.layouts[name], self.addresses[name]
        steps = [layout.dtype.itemsize * step for step in (*layout.strides[:3], layout.shape[3])]
        assert (layout.strides[3], [x % 16 for x in (address, *steps)]) == (1, [0] * 5)
        lengths = "key_lengths" if name[-1] in "kv" else "query_lengths"
        length = self.whole(lengths)[batch].item() if lengths in self.layouts else None
        if f"{name}_pages" in self.layouts:
            pages = self.whole(name)[self.whole(f"{name}_pages")[batch].ravel()]
            return np.concatenate(pages, 1)[:, :length]
        if f"{name}_starts" in self.layouts:
            address += self.whole(f"{name}_starts")[batch].item() * layout.dtype.itemsize
            batch = 0
        return layout.at(address)[batch, :, :length]

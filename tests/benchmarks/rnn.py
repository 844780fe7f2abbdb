"""The wall time of forward plus backward, on the 41 LSTM and GRU shapes of Baidu Research's DeepBench.

The gain comes from the search, which finds the persistent algorithms, and from less host time in short
calls.
"""

import argparse
import csv
import time
from pathlib import Path

import torch
from harness import geometric_mean, heading, medians, report
from printing import progress

import cydnn

# PyTorch picks among these by rules of its own, and we by a short search.
ALGOS = "standard", "persist_static", "persist_static_small_h"
LARGEST_PERSISTENT, SEARCHED_STEPS = 1536, 50


def shapes():
    text = (Path(cydnn.__file__).parent / "cli" / "data" / "deepbench_rnn_training.csv").read_text()
    rows = csv.DictReader(text.splitlines())
    return [
        (row["cell"], int(row["hidden"]), int(row["batch"]), int(row["timesteps"]))
        for row in rows
        if row["cell"] != "vanilla"
    ]


def timed(work):
    """Wall time, since neither library's RNN keeps the host out."""

    def seconds():
        began = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return time.perf_counter() - began

    return seconds


def compare(handle, dtype, cell, hidden, batch, steps):
    """The algorithm that ran, and the seconds of each library."""
    where = {"device": "cuda", "dtype": getattr(torch, dtype)}
    module = getattr(torch.nn, cell.upper())(hidden, hidden, **where)
    x, dy, y, dx = (torch.randn(steps, batch, hidden, **where) for _ in range(4))
    x.requires_grad_()

    math_type = "tensor_op" if dtype == "float16" else "default"  # as PyTorch sets it
    rnn = cydnn.RNNDescriptor(cell, hidden, hidden, dtype=dtype, math_type=math_type)
    if hidden <= LARGEST_PERSISTENT:
        short = cydnn.RNNDataDescriptor([min(steps, SEARCHED_STEPS)] * batch, hidden, dtype)
        rnn.use(rnn.search(handle, short, algos=ALGOS).best)
    space = rnn.space(handle, cydnn.RNNDataDescriptor([steps] * batch, hidden, dtype))
    for name, weight in module.named_parameters():
        space.weights[name].copy_from(weight)

    def ours():
        rnn.forward(handle, space, x, y)
        rnn.backward(handle, space, dy, dx)

    def theirs():
        return torch.autograd.grad(module(x)[0], [x, *module.parameters()], dy)

    times = medians({"ours": timed(ours), "torch": timed(theirs)}, 7 if steps <= 150 else 2)
    wanted = theirs()[0].float()
    assert (dx - wanted).norm() < 1e-2 * wanted.norm()
    return rnn.algo, times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtypes", nargs="*", default=["float16", "float32"])
    handle = cydnn.Handle()
    for dtype in parser.parse_args().dtypes:
        heading(f"DeepBench's LSTM and GRU training shapes, {dtype}")
        ratios = []
        for shape in shapes():
            algo, times = compare(handle, dtype, *shape)
            ratios.append(times["ours"] / times["torch"])
            words = "{} {} batch {} steps {}".format(*shape)
            progress(f"{ratios[-1]:5.2f}x {1e3 * times['ours']:7.2f} ms: {words}, {algo.name[15:]}")
        report("forward plus backward over PyTorch, geometric mean", geometric_mean(ratios))
        report("forward plus backward over PyTorch, worst", max(ratios))


if __name__ == "__main__":
    main()

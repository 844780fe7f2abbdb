"""A Python script that runs a benchmark's winners."""

from __future__ import annotations

import re
from collections.abc import Sequence

from cydnn.cli.results import AS_LOGGED, Result, Run
from cydnn.cli.text import printable
from cydnn.cli.workload import Entry
from cydnn.runtime.layouts import Layout
from cydnn.tuning.candidates import microseconds
from cydnn.tuning.problems import Problem


def python(run: Run, entries: Sequence[Entry]) -> str:
    """For each problem that has a winner: its plan, its arrays, and the call."""
    assert run.environment
    origin = printable(f"{run.environment.gpu}, cuDNN {run.environment.cudnn}")
    lines = ['"""Runs the winners of `cydnn bench`."""', "", "import cydnn", ""]
    lines.append(f"# An engine holds for one GPU model and version: {origin}.")
    if run.environment.reference_device:
        lines.append('cydnn.set_device("cpu")')
    lines.append("handle = cydnn.Handle()")
    for result, entry in zip(run.results, entries, strict=True):
        if result.winner:
            lines += ["", *_block(entry.problem, result)]
    return "\n".join([*lines, "", "handle.synchronize()", ""])


def _block(problem: Problem, result: Result) -> list[str]:
    layer = f"Layer {printable(result.name)!r}: " if result.name else ""
    winner = next(row for row in result.timed if AS_LOGGED not in row.notes)
    names = [re.sub(r"\W", "_", name) for name in problem.operands]  # a graph's have spaces
    return [
        f"# {layer}{microseconds(winner.gpu_time)} microseconds",
        f"problem = cydnn.{type(problem).__name__}.of(",
        *(f"    {name}={value!r}," for name, value in problem._keywords().items()),
        ")",
        f"plan = problem.plan(handle, {winner.choice._python()})",
        *(f"{name} = {_zeros(layout)}" for name, layout in zip(names, problem.layouts, strict=True)),
        f"plan({', '.join(names)})",
        "print(plan)",
    ]


def _zeros(layout: Layout) -> str:
    if layout.format:
        return f"cydnn.zeros({layout.shape}, '{layout.dtype}', format={layout.format!r})"
    stored = tuple(layout.shape[axis] for axis in layout.order)
    axes = tuple(layout.order.index(axis) for axis in range(len(stored)))
    return f"cydnn.zeros({stored}, '{layout.dtype}').transpose{axes}"

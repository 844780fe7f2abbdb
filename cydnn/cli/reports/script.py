"""A Python script that runs a benchmark's winners."""

from __future__ import annotations

from collections.abc import Sequence

from cydnn.cli.text import printable
from cydnn.cli.workload import KINDS, Entry, Record
from cydnn.tuning.candidates import microseconds
from cydnn.tuning.choices import choice_from


def python(document: Record, entries: Sequence[Entry]) -> str:
    """For each problem that has a winner: its plan, its arrays, and the call."""
    environment = document["environment"]
    lines = [
        '"""Runs the winners of `cydnn bench`."""',
        "",
        "import cydnn",
        "",
        f"# An engine holds for one GPU model and version: {printable(environment['gpu'])}, "
        f"cuDNN {environment['cudnn']}.",
        *['cydnn.set_device("cpu")'] * environment["reference_device"],
        "handle = cydnn.Handle()",
    ]
    for record, entry in zip(document["problems"], entries, strict=True):
        if record.get("candidates"):
            lines += ["", *_block(entry, record["candidates"][0])]
    return "\n".join([*lines, "", "handle.synchronize()", ""])


def _block(entry: Entry, winner: Record) -> list[str]:
    problem = entry.problem
    fields = {name: tuple(v) if isinstance(v, list) else v for name, v in entry.fields.items()}
    return [
        f"# Layer {printable(entry.name)!r}: " * bool(entry.name)
        + "# " * (not entry.name)
        + f"{microseconds(winner['gpu_time'])} microseconds",
        f"problem = cydnn.{KINDS[entry.kind].cls.__name__}.of(",
        *(f"    {name}={value!r}," for name, value in fields.items()),
        ")",
        f"plan = problem.plan(handle, {choice_from(winner['choice'])._python()})",
        *(
            f"{name} = cydnn.zeros({layout.shape}, '{layout.dtype}', format={layout.format!r})"
            for name, layout in zip(problem.operands, problem.layouts, strict=True)
        ),
        f"plan({', '.join(problem.operands)})",
        "print(plan)",
    ]

"""The pages on migrating, from operations.tsv. `python tests/regenerate.py` writes them."""

from pathlib import Path

from migration import names
from migration.table import CHECKED, FORMS, ROWS

DOCS = Path(__file__).resolve().parents[2] / "docs"
SYSTEMS = {
    "cumo": ("Cumo", "its cuDNN module"),
    "mycaffe": ("MyCaffe", "`CudaDnn`"),
    "tmva": ("ROOT TMVA", "its CUDA kernels"),
    "systemml": ("SystemML", "its GPU library"),
    "darknet": ("Darknet", "its convolution kernels"),
}

INTRODUCTION = """\
# Migrating from other GPU layers

These pages give the cydnn code for each operation of five systems. The tests run each piece of
code on the reference device and on a GPU if there is one, and compare it with a definition in NumPy.
**The definitions were not run against the projects themselves.** They are model-written, from those
projects' docs and sources. Where a source has an evident bug, the definition is the mathematically
right one. They are in [the table](../tests/migration/operations.tsv) from which these pages are made.

| system | part | operations | run | of those, on a GPU only | in part | need two GPUs | plumbing |
|---|---|---|---|---|---|---|---|
{counts}

**The rows that need two GPUs have not been run:** their tests skip with fewer. An operation that is
marked as plumbing is not needed in cydnn, and its row says why. A row that covers only a part of its
operation says "Not yet". One that says "Outside cydnn"
leaves the work to NVIDIA's own Python packages, so its test shows only that the advice is right.

## How to read a row

The code follows `import numpy as np`, `from cydnn import *` and
`import cuda.core`, with cydnn's subpackages under their names and `functional` as `F`.
Each line of a row is one form of the operation.
What follows → is the result that is checked. Slices, `reshape` and `transpose` share memory, so an
offset or a count is a slice, and `out=` writes in place. Make an `ops.Formula` once and keep it, since
each new one is traced again. The names stand for:

- **Settings**, unless a row gives others: {settings}.
- **Arrays** on the device, in float64 unless they are ints: {arrays}.
- **Host values:** {values}. `params` is random weights under PyTorch's names.
- **Objects:** {objects}.
"""
SYSTEM = """\
# Migrating from {title}

The operations of {part}. [How to read a row](../migrating.md#how-to-read-a-row) explains the names.

| operation | family | in cydnn |
|---|---|---|
"""


def _line(*cells):
    return "| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |"


def _counts(rows, *names):
    run = [row for row in rows if row.forms and row.gpus < 2]
    return _line(
        *names,
        len(rows),
        len(run),
        sum(row.gpus for row in run),
        sum("Not yet:" in row.note for row in run),
        sum(row.gpus == 2 for row in rows),
        sum(not row.forms for row in rows),
    )


def _row(row):
    lines = [f"`{code.replace(CHECKED, '` → `')}`" for code, _ in row.forms] or ["Plumbing."]
    cases = row.cases.replace(FORMS, "`, and of `")
    note = row.note.replace("Needs two GPUs.", "Needs two GPUs, and **has not been run**.")
    remarks = " ".join(filter(None, [cases and f"For each of `{cases}`.", note]))
    return _line(f"`{row.operation}`", row.family, "<br>".join(filter(None, [*lines, remarks])))


def _assignments(values):
    return ", ".join(f"`{name} = {value}`" for name, value in values)


def pages():
    """The text of each page, by its path."""
    found, counts = {}, []
    for system, (title, part) in SYSTEMS.items():
        rows, path = [row for row in ROWS if row.system == system], f"migrating/{system}.md"
        lines = "".join(_row(row) + "\n" for row in rows)
        found[DOCS / path] = SYSTEM.format(title=title, part=part) + lines
        counts.append(_counts(rows, f"[{title}]({path})", part))
    found[DOCS / "migrating.md"] = INTRODUCTION.format(
        counts="\n".join([*counts, _counts(ROWS, "All", "")]),
        settings=_assignments((name, repr(value)) for name, value in names.SETTINGS.items()),
        arrays="".join(
            f"\n  - `{'`, `'.join(each.split())}`: {what}" for each, what, _ in names.ARRAYS
        ),
        values=_assignments(names.VALUES.items()),
        objects=_assignments(names.OBJECTS.items()),
    ).replace(": \n", ":\n")
    return found

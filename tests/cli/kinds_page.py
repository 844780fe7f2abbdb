"""The table of kinds in docs/bench.md. To rewrite it, run: python tests/regenerate.py"""

import re

from cydnn.cli import flags
from cydnn.cli.kinds import KINDS
from cydnn.cli.kinds.fields import GENERAL
from support import ROOT

PAGE = ROOT / "docs" / "bench.md"
_HEAD = "| kind | needs | may have | directions |\n|---|---|---|---|\n"


def _names(fields):
    return ", ".join(f"`{flags.option(f.name) if f.has_flag else f.name}`" for f in fields)


def _row(kind):
    needed = [field for field in kind.table if field.required]
    optional = [field for field in kind.table if not field.required]
    optional.sort(key=lambda field: field.name in GENERAL)
    directions = ", ".join(f"`{direction}`" for direction in kind.directions)
    return f"| `{kind.name}` | {_names(needed)} | {_names(optional)} | {directions} |\n"


def current():
    """The page with the table of today's kinds."""
    table = _HEAD + "".join(map(_row, KINDS.values()))
    text, count = re.subn(re.escape(_HEAD) + r"(\|.*\n)*", table, PAGE.read_text(encoding="utf-8"))
    assert count == 1
    return text

"""The text of docs/functions.md, which `python tests/regenerate.py` writes."""

from __future__ import annotations

from generator.model import PUBLIC, Api, Function

TESTED_VERSION = 91900

_HEAD = """\
# The C functions

Each function of `cydnn.capi`, beside what does the same in the classes. `help()` on a function gives
its arguments and its formula. `python tests/regenerate.py` writes this page from the tables.

"GPU only" marks a call that the reference device refuses. A function that needs a cuDNN after 9.19
has not been run on a GPU. A cuBLAS function whose symbol ends in `_v2` has both names.
"""


def _note(function: Function) -> str:
    if function.since > TESTED_VERSION:
        return f"cuDNN 9.{function.since // 100 % 100}; not run on a GPU"
    launches = any(p.role == "handle" for p in function.parameters)
    by_hand = function.manual and function.family not in ("backend", "fused_ops")
    return "GPU only" if launches and "emulate" not in function.hooks and not by_hand else ""


def page(api: Api) -> str:
    """The page's text."""
    lines = [_HEAD]
    for family, functions in api.only(*PUBLIC).families().items():
        title = family.replace("_", " ")
        lines += [f"## `{title}`", "", "| C | classes | note |", "|---|---|---|"]
        for function in functions:
            methods = ", ".join(f"`{method}`" for method in function.methods)
            lines.append(f"| `{function.name}` | {methods} | {_note(function)} |")
        lines.append("")
    return "\n".join(lines)

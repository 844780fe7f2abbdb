"""Writes the parameters of cuDNN's functions as plain data, from which `cydnn replay` writes calls."""

from __future__ import annotations

import ast

from generator.model import Api

_HEAD = '''\
from typing import NamedTuple


class Parameter(NamedTuple):
    """A parameter, as its table declares it. `bound` is the source of what gives its extent."""

    name: str
    role: str
    mode: str
    c_type: str
    bound: str
    is_input: bool


PARAMETERS: dict[str, tuple[Parameter, ...]] = {'''


def module(api: Api) -> str:
    """The module's text."""
    lines = [_HEAD]
    for function in api.only("cudnn").functions:
        lines.append(f"    {function.name!r}: (")
        for p in function.parameters:
            c_type, bound = p.type.c_name if p.type else "", ast.unparse(p.bound) if p.bound else ""
            lines.append(f"        Parameter{(p.name, p.role, p.mode, c_type, bound, p.is_input)},")
        lines.append("    ),")
    return "\n".join([*lines, "}\n"])

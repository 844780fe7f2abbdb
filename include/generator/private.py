"""Writes the module of a library whose functions are not public: plain Python, over ctypes."""

from __future__ import annotations

import ast
from struct import calcsize

from generator.calls import docstring
from generator.model import LIBRARIES, Api, Function, Parameter, Type
from generator.modules import enums

_HEAD = """\
import ctypes
from collections.abc import Sequence
from typing import Any

from cydnn._calls.companion import Opaque
from cydnn._calls.marshal import CEnum, host_ints, pack, unpack
from cydnn._calls.private import CFunction
from cydnn._calls.statuses import RuntimeStatus
"""


def module(library: str, api: Api) -> str:
    """One library's enums and functions."""
    constants = [*(enum.c_name for enum in api.of_sort("enum")), *api.members()]
    lines = [_HEAD, f"__all__ = {constants}", *enums(api)]
    for function in api.functions:
        lines += ["", *_function(api, function, LIBRARIES[library])]
    return "\n".join(lines) + "\n"


def _format(declared: Type) -> str:
    """The `struct` format of a value of a type, with "P" for a pointer. A struct is its bytes."""
    if declared.sort == "struct":
        fields = "".join(f"{count or ''}{item.format}" for item, count in declared.fields.values())
        return f"{calcsize(fields)}s"
    return "P" if declared.sort == "opaque" or declared.name == "pointer" else declared.format


def _passed(p: Parameter) -> str:
    return _format(p.type) if p.type and p.role in ("number", "enum", "struct") else "P"


def _annotation(declared: Type | None) -> str:
    form = _format(declared)[-1] if declared else "P"
    return {"P": "Any", "s": "bytes", "f": "float", "d": "float"}.get(form, "int")


def _argument(p: Parameter) -> str:
    if p.role == "array" and p.type and p.bound:
        count = ast.unparse(p.bound)
        return f"pack(host_ints({p.name}, {count}, {count!r}), {_format(p.type)!r})"
    return p.name


def _output(api: Api, p: Parameter) -> tuple[str, str, str]:
    """The line that makes room for an output, the expression that reads it, and its annotation."""
    assert p.type
    form, annotation = _format(p.type), _annotation(p.type)
    count = f" * {ast.unparse(p.bound)}" if p.bound else ""
    room = f"{p.name} = (ctypes.c_char * ({calcsize(form)}{count}))()"
    values = f"unpack({p.name}.raw, {form!r})"
    if p.role == "new":
        destroy = api.acting_on(p.type, "descriptor", "Destroy")
        return room, f"Opaque({values}[0], {destroy!r})", "Opaque"
    return (room, values, f"list[{annotation}]") if p.bound else (room, f"{values}[0]", annotation)


def _function(api: Api, f: Function, status: str) -> list[str]:
    for p in f.parameters:
        if p.fields or p.role in ("buffer", "scalar", "value", "moded", "kept", "count"):
            raise SystemExit(f"{f.name}: {p.name} has a form that only cuDNN and cuBLAS may use")
    inputs = ", ".join(
        f"{p.name}: {'Sequence[int]' if p.role == 'array' else _annotation(p.type)}" for p in f.inputs
    )
    outputs = [_output(api, p) for p in f.outputs]
    call = f"_{f.name}({', '.join(map(_argument, f.parameters))})"
    returns = ", ".join(annotation for _, _, annotation in outputs) or "None"
    if f.returns == "str":
        body, returns = [f"return str({call}.decode())"], "str"
    elif destroyed := [p.name for p in f.inputs if p.mode == "Destroy"]:
        body = [f"{destroyed[0]}.close()"]
    else:
        body = [*(room for room, _, _ in outputs), call]
        body.append(f"return {', '.join(value for _, value, _ in outputs)}")
    formats = {p.name: _passed(p) for p in f.parameters}
    return [
        f"_{f.name} = CFunction({f.name!r}, {formats}, {None if f.returns == 'str' else status})",
        f"def {f.name}({inputs}) -> {f'tuple[{returns}]' if len(outputs) > 1 else returns}:",
        *(f"    {line}" for line in (docstring(f), *body)),
    ]

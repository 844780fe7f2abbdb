"""Writes the generated modules that are plain Python: types, kinds, hooks, stubs and the index."""

from __future__ import annotations

import ast
import builtins
import copy

from generator.calls import docstring
from generator.model import Api, Function, Parameter

_TYPES_HEAD = """\
from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from cydnn._calls.marshal import CEnum

if TYPE_CHECKING:
    import cydnn
    from cydnn.typing import Buffer
"""
_STUB_HEAD = """\
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import cydnn._calls.families.backend
import cydnn._calls.families.fused_ops
import cydnn._calls.families.lt
from cydnn._calls.generated.types import *
from cydnn.typing import Buffer, ScalarLike, StreamLike
"""
_ACCEPTED = {
    "enum": "int",
    "array": "Sequence[int] | NDArray[np.integer[Any]]",
    "scalar": "ScalarLike",
    "value": "ScalarLike",
    "stream": "StreamLike | None",
    "moded": "float | Sequence[float] | Buffer",
}


def _returned(p: Parameter) -> str:
    """`| Any` marks what depends on an earlier call, so that callers need not test for it."""
    if p.role == "moded":
        return "float | Any"
    assert p.type
    if p.role == "kept":
        return f"{p.type.python} | None" if p.type.sort == "opaque" else "cydnn.DeviceArray | Any"
    return f"list[{p.type.python}]" if p.bound else p.type.python


def _accepted(f: Function, p: Parameter) -> str:
    if p.mode == "Answer":
        return "Buffer | None = None" if f.may_leave_out(p) else "Buffer | None"
    if p.role == "buffer":
        if p.count:
            return "Sequence[Buffer] | Buffer"
        may_be_unused = f.library == "cudnn" and not f.named(p.bound)  # if its expression says so
        return "Buffer | None" if p.optional or may_be_unused else "Buffer"
    annotation = _ACCEPTED[p.role] if p.role in _ACCEPTED or not p.type else p.type.python
    return f"{annotation} | None" if p.optional else annotation


def enums(api: Api) -> list[str]:
    """Each enum's class, and its members under their own names."""
    lines = []
    for enum in api.of_sort("enum"):
        lines.append(f"class {enum.c_name}({enum.base}):")
        lines += [f"    {name} = {value}" for name, value in enum.members.items()]
    return lines + [f"{name} = {enum.c_name}.{name}" for name, enum in api.members().items()]


def types(api: Api) -> str:
    """Enums, constants, structs, and the named tuples of functions with several outputs."""
    lines = [_TYPES_HEAD, *enums(api)]
    lines += [f"{name} = {value!r}" for name, value in api.constants.items()]
    passed = {p.type.name for f in api.functions for p in f.inputs if p.fields and p.type}
    for struct in api.of_sort("struct"):
        lines.append(f"class {struct.c_name}(NamedTuple):")
        layout = []
        for name, (item, count) in struct.fields.items():
            if struct.name in passed:  # fields that are left out are zero, as in C
                buffer = "Buffer | None = None"
                number = f"{item.python if item.sort == 'number' else 'int'} = 0"
                lines.append(f"    {name}: {buffer if name in struct.buffers else number}")
            elif name != "reserved":
                lines.append(f"    {name}: {item.python}")
            enum_name = item.c_name if item.sort == "enum" else None
            layout.append(f"({name!r}, '{count or ''}{item.format}', {enum_name}),")
        lines.append(f"{struct.c_name}._c_fields = ({''.join(layout)})  # type: ignore[attr-defined]")
    for function in api.functions:
        if function.result_type:
            lines.append(f"class {function.result_type}(NamedTuple):")
            lines += [f"    {p.name}: {_returned(p)}" for p in function.outputs + function.answers]
    return "\n".join(lines) + "\n"


def kinds(api: Api) -> str:
    """One `Kind` for each opaque type."""
    lines = ["from cydnn._calls.resources import Kind", ""]
    for t in api.of_sort("opaque"):
        create, destroy = api.acting_on(t, "new"), api.acting_on(t, "descriptor", "Destroy")
        arguments = (t.name, t.cls or t.c_name, t.family, t.contents, t.born_set, create, destroy)
        lines.append(f"{t.name} = Kind{(*arguments, t.class_path)}")
    return "\n".join(lines) + "\n"


def classes(api: Api) -> str:
    """Each opaque type's class, under its name in C."""
    lines = [f"__all__ = {[t.c_name for t in api.of_sort('opaque')]}"]
    for t in api.of_sort("opaque"):
        module, _, name = t.class_path.rpartition(".")
        lines.append(f"from {module} import {name} as {t.c_name}")
    return "\n".join(lines) + "\n"


def everything(api: Api) -> str:
    """The module with each of a library's public C names."""
    declared = [t.c_name for t in api.of_sort("enum") + api.of_sort("struct")]
    sources = {"generated.types": [*declared, *api.members(), *api.constants]}
    for f in api.functions:
        sources.setdefault(f"{'manual' if f.manual else 'generated'}.{f.family}", []).append(f.name)
    lines = [f"from cydnn._calls.{s} import {', '.join(names)}" for s, names in sources.items()]
    symbols = {f.name + f.suffix: f.name for f in api.functions if f.suffix}
    lines += [f"{symbol} = {name}" for symbol, name in symbols.items()]
    lines.append(f"__all__ = {[name for names in (*sources.values(), symbols) for name in names]}")
    return "\n".join(lines) + "\n"


def stub(functions: list[Function]) -> str:
    """The `.pyi` of one family."""
    lines = [_STUB_HEAD]
    for f in functions:
        returns = f.result_type or "".join(map(_returned, f.outputs + f.answers)) or "None"
        if f.answers and f.result_type:
            returns += " | Any"  # None in device pointer mode
        returns = {"size_t": "int", "str": "str"}.get(f.returns, returns)
        arguments = ", ".join(f"{p.name}: {_accepted(f, p)}" for p in f.inputs)
        lines += [f"def {f.name}({arguments}) -> {returns}:", f"    {docstring(f)}"]
    return "\n".join(lines) + "\n"


class _Arguments(ast.NodeTransformer):
    """Finds the parameters that a hook mentions. `obj(x)` is the argument as it was given."""

    def __init__(self, function: Function) -> None:
        self.positions = {p.name: p.position for p in function.slots}
        self.structs = {p.name: p for p in function.inputs if p.fields}
        self.taken: dict[str, int] = {}
        self.free: set[str] = set()

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if ast.unparse(node.func) != "obj":
            return self.generic_visit(node)
        name = ast.unparse(node.args[0])
        self.taken[f"{name}_object"] = ~self.positions[name]
        return ast.Name(f"{name}_object")

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if (struct := self.structs.get(node.id)) and struct.type:
            fields = ", ".join(item.name for item in struct.fields)
            return self.generic_visit(ast.parse(f"{struct.type.c_name}({fields})", mode="eval").body)
        if node.id in self.positions:
            self.taken[node.id] = self.positions[node.id]
        elif not hasattr(builtins, node.id):
            self.free.add(node.id)
        return node


def _deferred(f: Function, body: str, taken: dict[str, int]) -> str:
    """An emulation, which a capture of its stream records. This adds the stream's source to `taken`."""
    place = next((p for p in f.inputs if p.role in ("handle", "stream")), None)
    if place is None:
        return body
    taken[f"{place.name}_object"] = ~place.position
    uses_memory = "Execute" in f.name or any(p.role in ("buffer", "moded") for p in f.slots)
    changes_the_host = f.outputs or any(p.mode in ("Set", "Update") for p in f.inputs)
    return f"deferred({place.name}_object, {uses_memory and not changes_the_host}, lambda: ({body}))"


def hooks(api: Api, family: str, functions: list[Function]) -> str:
    """A family's expressions, each as a function and the positions of the arguments it takes."""
    free: set[str] = set()
    lines = ["HOOKS: dict[tuple[str, str], Any] = {"]
    for function in functions:
        for name, expressions in function.hooks.items():
            finder = _Arguments(function)
            body = ", ".join(ast.unparse(finder.visit(copy.deepcopy(e))) for e in expressions)
            if name == "emulate":
                body = _deferred(function, body, finder.taken)
            hook = f"lambda {', '.join(finder.taken)}: ({body})"
            lines.append(f"    {function.name, name}: ({hook}, {tuple(finder.taken.values())}),")
            free |= finder.free
    constants = free & {*api.members(), *api.constants, *(t.c_name for t in api.of_sort("struct"))}
    rules = "blas" if family.startswith("blas_") else family
    sources = {
        "deferred": {"deferred"},
        "generated.types": constants,
        f"families.{rules}": free - constants,
    }
    imports = [
        f"from cydnn._calls.{source} import {', '.join(sorted(names))}"
        for source, names in sources.items()
        if names
    ]
    return "\n".join(["# mypy: ignore-errors", "from typing import Any", *imports, *lines, "}\n"])

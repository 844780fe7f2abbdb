"""Terms as Python source, with a name for each descriptor and buffer."""

from __future__ import annotations

import ast
import math
import re
from collections import Counter
from dataclasses import dataclass, field
from importlib.resources import files
from typing import NamedTuple

from cydnn._calls.marshal import CEnum
from cydnn.cli.replay.reading import Call
from cydnn.cli.replay.terms import ITSELF, Buffer, Definition, Invocation, Item, Name, Term, Workspace
from cydnn.runtime.dtypes import as_dtype

WIDTH, INDENT = 104, "    "
# An address keeps its remainder by this many bytes, since cuDNN chooses its kernels by that.
_ALIGNMENT = 16


class _Group(NamedTuple):
    """Source with brackets, which may take several lines."""

    opening: str
    items: list[_Group | str]
    closing: str

    def __str__(self) -> str:
        return self.opening + ", ".join(map(str, self.items)) + self.closing


def _lines(source: _Group | str, indent: str, before: str = "", after: str = "") -> list[str]:
    """One line if that fits; or else the items, as many on each line as fit."""
    whole = f"{indent}{before}{source}{after}"
    if len(whole) <= WIDTH or isinstance(source, str):
        return [whole]
    inner: list[str] = []
    can_join = False
    for item in source.items:
        is_row = isinstance(item, _Group) and item.opening == "("
        if can_join and not is_row and len(joined := f"{inner[-1]} {item},") <= WIDTH:
            inner[-1] = joined
        else:
            lines = _lines(item, indent + INDENT, after=",")
            inner += lines
            can_join = len(lines) == 1
    return [indent + before + source.opening, *inner, indent + source.closing + after]


def _literal(value: float | str | None) -> str:
    if isinstance(value, CEnum):
        return value.name
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value).replace("'", '"')  # a str is the name of a dtype


@dataclass
class _Allocation:
    name: str
    helper: str
    size: int = 1
    asked: dict[str, None] = field(default_factory=dict)  # the sources of sizes that may be larger

    def count(self, extra: int = 0) -> _Group | str:
        known = str(self.size + extra)
        return _Group("max(", [known, *self.asked], ")") if self.asked else known


class Writer:
    """Writes calls, and gathers the definitions that they need. Equal ones share a name.

    With `goes_on`, the error of a call that cuDNN refused does not end the script.
    """

    def __init__(self, goes_on: bool) -> None:
        self._goes_on = goes_on
        self.definitions: list[str] = []
        self._counts: Counter[str] = Counter()
        self._by_object: dict[Definition, str] = {}
        self._by_source: dict[str, str] = {}
        self._allocations: dict[tuple[bytes, int, str], _Allocation] = {}
        self._workspace: _Allocation | None = None
        self._places: dict[Buffer, tuple[bytes, int]] = {}

    def _new_name(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}_{self._counts[stem]}"

    def _defined(self, definition: Definition) -> str:
        if definition not in self._by_object:
            value = self._source(definition.value)
            setters = [self._source(setter) for setter in definition.setters]
            key = "\n".join(map(str, [value, *setters]))
            if key not in self._by_source:
                name = self._by_source[key] = self._new_name(definition.stem)
                lines = _lines(value, "", f"{name} = ")
                for setter in setters:
                    assert isinstance(setter, _Group) and setter.items[0] == ITSELF
                    lines += _lines(setter._replace(items=[name, *setter.items[1:]]), "")
                self.definitions += lines
                if definition.stem == "plan":
                    self.definitions.append("")
            self._by_object[definition] = self._by_source[key]
        return self._by_object[definition]

    def _allocated(self, buffer: Buffer) -> str:
        key = *self._places[buffer], buffer.extent.dtype
        if key not in self._allocations:
            self._allocations[key] = _Allocation(self._new_name(buffer.stem), buffer.helper)
        allocation = self._allocations[key]
        allocation.size = max(allocation.size, buffer.extent.size)
        if buffer.asked:
            allocation.asked[str(self._source(buffer.asked))] = None
        return allocation.name

    def _shared(self, size: Term) -> str:
        workspace = self._workspace = self._workspace or _Allocation("workspace", "cudaMalloc")
        if isinstance(size, int):
            workspace.size = max(workspace.size, size)
        else:
            workspace.asked[str(self._source(size))] = None
        return workspace.name

    def _source(self, term: Term) -> _Group | str:
        if isinstance(term, Name):
            return term
        if isinstance(term, Definition):
            return self._defined(term)
        if isinstance(term, Buffer):
            return self._allocated(term)
        if isinstance(term, Workspace):
            return self._shared(term.size)
        if isinstance(term, Item):
            return f"{self._defined(term.of)}[{term.index}]"
        if isinstance(term, Invocation):
            items = [self._source(argument) for argument in term.arguments]
            items += [self._labelled(f"{name}=", value) for name, value in term.keywords.items()]
            return _Group(f"{term.function}(", items, ")")
        if isinstance(term, dict):
            return _Group(
                "{", [self._labelled(f"{self._source(k)}: ", v) for k, v in term.items()], "}"
            )
        if isinstance(term, (list, tuple)):
            opening, closing = "[]" if isinstance(term, list) else ("(", ")")
            return _Group(opening, [self._source(item) for item in term], closing)
        return _literal(term)

    def _labelled(self, label: str, term: Term) -> _Group | str:
        source = self._source(term)
        return (
            label + source
            if isinstance(source, str)
            else source._replace(opening=label + source.opening)
        )

    def call(self, call: Call, indent: str) -> list[str]:
        """The lines of a call that can be replayed."""
        pairs = zip(call.form.buffers, call.addresses, strict=True)
        self._places = {buffer: (call.process, address) for buffer, address in pairs}
        source = self._source(call.form.invocation)
        if call.refusal and self._goes_on:
            return [f"{indent}with refusal():", *_lines(source, indent + INDENT)]
        return _lines(source, indent)

    def buffers(self) -> list[str]:
        """The lines that allocate what the calls so far have used."""
        lines = []
        for (_, address, dtype), allocation in self._allocations.items():
            offset = 0 if allocation.asked else address % _ALIGNMENT // as_dtype(dtype).itemsize
            made = _Group(f"{allocation.helper}(", [allocation.count(offset), _literal(dtype)], ")")
            lines += _lines(made, "", f"{allocation.name} = ", f" + {offset}" if offset else "")
        if self._workspace:
            lines += _lines(_Group("cudaMalloc(", [self._workspace.count()], ")"), "", "workspace = ")
        return lines


def prelude_for(body: str) -> str:
    """The imports and the helpers of `prelude` that a script's body needs."""
    text = files(__package__).joinpath("prelude.py").read_text("utf-8")
    statements = ast.parse(text).body[2:]  # without the docstring and `from __future__`
    lines, kept = text.splitlines(), []
    needed = set(re.findall(r"(\w+)\(", body))
    if re.search('"(bfloat16|float8_\\w+)"', body):
        needed.add("ml_dtypes")
    for statement in reversed(statements):  # a helper uses only what is above it
        if isinstance(statement, ast.FunctionDef):
            names, first = {statement.name}, statement.lineno - len(statement.decorator_list)
        elif isinstance(statement, (ast.Import, ast.ImportFrom)):
            names, first = {alias.asname or alias.name for alias in statement.names}, statement.lineno
        else:
            names, first = {"rng"}, statement.lineno
        if names & {*needed, "*"}:
            needed |= {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
            while not lines[first - 2]:
                first -= 1
            kept.append("\n".join(lines[first - 1 : statement.end_lineno]))
    return "\n".join(reversed(kept)).strip()

"""Reads the types of parameters from the sources, or for a Cython module from its stub.

They cannot be had at run time: compiled constructors have no signature, and many of the names in
annotations exist only for type checkers.
"""

import ast
import copy
import importlib.util
import inspect
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cydnn.ops import Formula

# These have an entry of their own in the reference. Every other alias is written out.
NAMED_ALIASES = {
    *("Array", "Buffer", "DTypeLike", "DeviceLike", "HostArray", "IntsLike", "ScalarLike"),
    "StreamLike",
}


class Found(NamedTuple):
    """A definition, and the module whose names it uses."""

    node: ast.stmt
    module: str


@cache
def _statements(module: str) -> list[ast.stmt]:
    spec = importlib.util.find_spec(module) if module.startswith("cydnn") else None
    if spec is None:
        return []
    path = Path(spec.origin)
    if path.suffix != ".py":
        path = path.with_name(path.name.partition(".")[0] + ".pyi")
    statements = []
    for statement in ast.parse(path.read_bytes()).body:
        statements += statement.body if isinstance(statement, ast.If) else [statement]
    return statements


def _is_behind_overloads(node: ast.stmt, statements: list[ast.stmt]) -> bool:
    """Whether a function gives `Any`, and leaves its types to the overloads before it."""
    returned = getattr(node, "returns", None)
    has_overloads = sum(getattr(other, "name", None) == node.name for other in statements) > 1
    return has_overloads and returned is not None and ast.unparse(returned) == "Any"


def _named(statements: list[ast.stmt], name: str) -> ast.stmt | None:
    for node in reversed(statements):
        is_defined = isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name
        if is_defined and not _is_behind_overloads(node, statements):
            return node
        if isinstance(node, ast.AnnAssign) and ast.unparse(node.target) == name:
            return node
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return node
    return None


def _look_up(name: str, module: str) -> Found | None:
    """What `name` stands for in `module`, which may have imported it."""
    if node := _named(_statements(module), name):
        return Found(node, module)
    for statement in _statements(module):
        if isinstance(statement, ast.ImportFrom) and statement.module != module:
            for imported in statement.names:
                if name == (imported.asname or imported.name):
                    return _look_up(imported.name, statement.module)
    return None


def _definition(thing: object) -> Found | None:
    first, *inner = getattr(thing, "__qualname__", "").split(".")
    found = _look_up(first, getattr(thing, "__module__", None) or "")
    for name in inner:
        node = found and _named(getattr(found.node, "body", []), name)
        found = node and Found(node, found.module)
    return found


def function_of(thing: object) -> Found | None:
    """The definition of a function, or of a class's constructor."""
    if not inspect.isclass(thing):
        found = _definition(thing)
        return found if found and isinstance(found.node, ast.FunctionDef) else None
    for found in filter(None, map(_definition, thing.__mro__)):
        body = getattr(found.node, "body", [])
        if node := _named(body, "__init__") or _named(body, "__new__"):
            return Found(node, found.module)
    return None


class _WrittenOut(ast.NodeTransformer):
    """Replaces aliases by what they stand for, and drops the modules in front of names."""

    def __init__(self, module: str) -> None:
        self.module = module

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id == "Out":
            return ast.Name("Array")
        found = None if node.id in NAMED_ALIASES else _look_up(node.id, self.module)
        value = found and getattr(found.node, "value", None)
        if value and not isinstance(value, ast.Call):  # a call makes a type variable
            return _WrittenOut(found.module).visit(copy.deepcopy(value))
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        is_ours = ast.unparse(node.value) in ("c", "t", "cydnn")
        return ast.Name(node.attr) if is_ours else node

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        if isinstance(node.value, str):  # a type in quotes
            return self.visit(ast.parse(node.value, mode="eval").body)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        if ast.unparse(node.value) != "Literal":
            return self.generic_visit(node)
        values = getattr(node.slice, "elts", [node.slice])
        return ast.Name(" | ".join(ast.unparse(value).replace("'", '"') for value in values))

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        sides = (ast.unparse(self.visit(side)) for side in (node.left, node.right))
        return ast.Name(" | ".join(sides))


def _text(annotation: ast.expr, module: str) -> str:
    return ast.unparse(_WrittenOut(module).visit(copy.deepcopy(annotation)))


def _fields(found: Found | None) -> dict[str, str]:
    """The types of a class's fields, with those of its bases."""
    if found is None or not isinstance(found.node, ast.ClassDef):
        return {}
    types = {}
    for base in found.node.bases:
        types |= _fields(_look_up(ast.unparse(base).partition("[")[0], found.module))
    for node in found.node.body:
        if isinstance(node, ast.AnnAssign):
            types[ast.unparse(node.target)] = _text(node.annotation, found.module)
    return types


def _is_traced(function: Found) -> bool:
    """Whether it works on symbols, so that its annotations are not those of the public call."""
    return function.node.returns is not None and ast.unparse(function.node.returns) == "Symbol"


def parameter_types(thing: object) -> dict[str, str]:
    """The type of each parameter, in order. A `**options` gives way to the keywords that it takes."""
    if isinstance(thing, Formula):
        return dict.fromkeys([*inspect.signature(thing).parameters, "out", "dtype", "handle"], "")
    function = function_of(thing)
    if function and _is_traced(function):  # a reduction
        return dict.fromkeys(["x", "axis", "**options"], "")
    if function is None:
        fields = _fields(_definition(thing))
        taken = inspect.signature(thing).parameters if fields else ()
        return {name: fields[name] for name in taken if name in fields}
    a, types = function.node.args, {}
    for argument in (*a.posonlyargs, *a.args, a.vararg, *a.kwonlyargs, a.kwarg):
        if argument is None or argument.annotation is None or argument.arg == "self":
            continue
        text = _text(argument.annotation, function.module)
        if argument is a.kwarg and text.startswith("Unpack["):
            keywords = text.split("[")[1].rstrip("]")
            types |= _fields(_look_up(keywords, function.module))
        else:
            stars = "*" if argument is a.vararg else "**" if argument is a.kwarg else ""
            types[stars + argument.arg] = text
    return types


def return_type(thing: object) -> str | None:
    function = function_of(thing) if inspect.isroutine(thing) else None
    if function is None or function.node.returns is None or _is_traced(function):
        return None
    return _text(function.node.returns, function.module)


def alias_value(name: str, module: str) -> str:
    found = _look_up(name, module)
    return _text(found.node.value, found.module)


def _is_compiled(cls: type) -> bool:
    return not sys.modules[cls.__module__].__file__.endswith(".py")


def is_constructed(cls: type) -> bool:
    """Whether users call the class. Those with private fields, or compiled with a `*`, are cydnn's."""
    if not _is_compiled(cls):
        return not any(name.startswith("_") for name in parameter_types(cls))
    constructor = function_of(cls)
    return constructor is not None and not constructor.node.args.vararg


def class_signature(cls: type) -> str:
    """A class's parameters in brackets, without their types; or nothing, if autodoc can find them."""
    if not _is_compiled(cls):
        return "" if is_constructed(cls) else "(...)"
    if not is_constructed(cls):
        return ""
    arguments = copy.deepcopy(function_of(cls).node.args)
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    _, _, after_self = ast.unparse(arguments).partition(", ")
    return f"({after_self})"

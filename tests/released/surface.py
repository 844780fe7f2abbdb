"""The public names. `python tests/regenerate.py` writes their listings.

A name is public if it is in the `__all__` of one of `MODULES`, or is a member of such a class and has
no underscore in front. The flags of the command are public too.
"""

import argparse
import ast
import enum
import importlib
import inspect
import sys
import typing
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

import cydnn
from cydnn import cli

MODULES = ["cydnn", *(f"cydnn.{name}" for name in cydnn._SUBPACKAGES if name != "reference")]
MODULES.append("cydnn.compat.cupyx_cudnn")
MODULES.append("cydnn.torch")
LISTINGS = Path(__file__).with_name("signatures")
FOREIGN = {*dir(tuple), *dir(list), *dir(OSError), *dir(enum.IntEnum), *dir(int)}


class Entry(NamedTuple):
    """`parameters` is Python's text for them, in brackets, and empty for what is not called."""

    name: str
    parameters: str = ""


class _Text(str):
    __repr__ = str.__str__


def _literal(value):
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return _Text(getattr(value, "name", None) or repr(value))
    return value


def _parameters(function):
    signature = inspect.signature(function)
    kept = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else _literal(p.default))
        for p in signature.parameters.values()
        if p.name != "self"
    ]
    return str(inspect.Signature(kept))


@cache
def _stub_constructors(module):
    """A Cython class's `__init__` has no signature at run time."""
    stub = ast.parse(Path(sys.modules[module].__file__.split(".cpython")[0] + ".pyi").read_text())
    return {
        cls.name: method.args
        for cls in stub.body
        if isinstance(cls, ast.ClassDef)
        for method in cls.body
        if getattr(method, "name", "") == "__init__"
    }


def _constructor(cls):
    owner = next(base for base in cls.__mro__ if {"__init__", "__new__"} & vars(base).keys())
    if inspect.isabstract(cls) or typing.is_typeddict(cls):
        return ""
    if not sys.modules[owner.__module__].__file__.endswith(".so"):
        return _parameters(cls)
    found = (
        _stub_constructors(base.__module__).get(base.__name__)
        for base in cls.__mro__
        if base.__module__.startswith("cydnn.")
        and sys.modules[base.__module__].__file__.endswith(".so")
    )
    arguments = next(filter(None, found), None)
    if arguments is None or arguments.vararg:  # only cydnn makes these
        return ""
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"({ast.unparse(arguments).removeprefix('self').removeprefix(', ')})"


def _entries(name, thing):
    if not isinstance(thing, type):
        is_called = callable(thing) and not typing.get_origin(thing)
        yield Entry(name, _parameters(thing)) if is_called else Entry(name)
    elif issubclass(thing, enum.Enum) or thing.__name__ != name:  # or a C name for one of our classes
        yield Entry(name)
    else:
        yield Entry(name, "" if issubclass(thing, Exception) else _constructor(thing))
        for member in dir(thing):
            value = getattr(thing, member)
            if not member.startswith("_") and (member not in FOREIGN or member in vars(thing)):
                shown = _parameters(value) if callable(value) else ""
                yield Entry(f"{name}.{member}", shown)


def entries(module):
    """A module's public names; or for "command", each command's arguments."""
    if module == "cydnn.torch":
        pytest.importorskip("torch")
    if module != "command":
        loaded = importlib.import_module(module)
        return [e for name in sorted(loaded.__all__) for e in _entries(name, getattr(loaded, name))]
    found = []
    for name, command in cli.COMMANDS.items():
        command.add_arguments(parser := argparse.ArgumentParser())
        for action in parser._actions:
            found += [Entry(f"{name}:{flag}") for flag in action.option_strings or [action.dest]]
    return found


def listing(module):
    """A line for each thing that is called. Plain names share lines."""
    found, lines = entries(module), []
    for entry in (entry for entry in found if not entry.parameters):
        if not lines or len(lines[-1]) > 1000:
            lines.append("")
        lines[-1] = f"{lines[-1]} {entry.name}".strip()
    return "".join(
        f"{line}\n" for line in [e.name + e.parameters for e in found if e.parameters] + lines
    )


def listed(module):
    """The parameters of each name in the committed listing."""
    found = {}
    for line in (LISTINGS / f"{module}.txt").read_text().splitlines():
        name, bracket, rest = line.partition("(")
        found |= {name: bracket + rest} if bracket else dict.fromkeys(line.split(), "")
    return found


def files():
    """The text of each listing, by its path."""
    return {LISTINGS / f"{module}.txt": listing(module) for module in (*MODULES, "command")}

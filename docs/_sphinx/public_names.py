"""The directive `public`, which has autodoc describe the public names of a module.

    .. public:: cydnn.ops

Names in its body, or a `:prefix:`, choose a part of the module's `__all__`.
"""

import importlib
import inspect
from typing import ClassVar

import declarations
from docstrings import linked
from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

import cydnn

# What a class inherits from these is Python's, and is left out.
FOREIGN_BASES = "object, tuple, list, dict, Sequence, Mapping"
SHARED = "close, closed, contents, from_handle, is_set, ptr"  # reference.md explains them once


def entry(module: str, name: str) -> str:
    """The reStructuredText that describes one name."""
    thing = getattr(importlib.import_module(module), name)
    if module == "cydnn.typing":
        return f".. py:type:: {name}\n\n   {linked(declarations.alias_value(name, module))}"
    if isinstance(thing, tuple):
        words = ", ".join(f'``"{word}"``' for word in thing)
        return f".. py:data:: {name}\n\n   {words}"
    if not inspect.isclass(thing):
        return f".. autofunction:: {name}"
    if module != "cydnn" and name in cydnn.__all__ and getattr(cydnn, name) is thing:
        return f".. py:class:: {name}\n   :no-index:\n\n   The same as :py:class:`cydnn.{name}`."
    if issubclass(thing, Exception):
        bases = " and ".join(linked(base.__name__) for base in thing.__bases__)
        return f".. autoexception:: {name}\n\n   It derives from {bases}."
    options = [":members:", ":undoc-members:", f":inherited-members: {FOREIGN_BASES}"]
    if "__call__" in dir(thing):
        options.append(":special-members: __call__")
    if name.endswith("Descriptor"):
        options.append(f":exclude-members: {SHARED}")
    signature = declarations.class_signature(thing)
    return "\n   ".join([f".. autoclass:: {name}{signature}", *options])


def names_of(module: str, prefixes: tuple[str, ...]) -> list[str]:
    loaded = importlib.import_module(module)
    names = sorted((name for name in loaded.__all__ if name.startswith(prefixes)), key=str.lower)
    if module == "cydnn.capi":  # its constants and types are those of the headers
        return [name for name in names if inspect.isroutine(getattr(loaded, name))]
    return [name for name in names if not name.startswith("CUDNN_")]


class Public(SphinxDirective):
    required_arguments = 1
    has_content = True
    option_spec: ClassVar = {"prefix": str.split}

    def run(self) -> list[nodes.Node]:
        module, prefixes = self.arguments[0], tuple(self.options.get("prefix", [""]))
        names = " ".join(self.content).split() or names_of(module, prefixes)
        entries = [entry(module, name) for name in names]
        is_whole = not self.content and "prefix" not in self.options
        heading = f".. automodule:: {module}" if is_whole else f".. currentmodule:: {module}"
        return self.parse_text_to_nodes("\n\n".join([heading, *entries]))


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_directive("public", Public)
    return {"parallel_read_safe": True}

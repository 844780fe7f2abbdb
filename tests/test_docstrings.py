"""The public docstrings describe each parameter, and only real ones.

A parameter is described in the `Parameters` of its callable. Or it is described once for many, in the
docstring of its class or public module, after the words "share these parameters:". A descriptor
`x_desc` goes with its array `x`. The keywords that an annotation unpacks from a `TypedDict` count as
parameters, unless the `**` itself is described.
"""

import ast
import importlib
import inspect
import re
import sys
from functools import reduce

import pytest
from released import surface

MODULES = [module for module in surface.MODULES if module not in ("cydnn.capi", "cydnn.typing")]
OWN, SHARED = r"^Parameters\n-+\n", r"share these parameters:\n\n"
LIKE_CONSTRUCTORS = ".set", ".of", ".like"  # these take the parameters of their class


def described(thing, heading=f"{OWN}|{SHARED}"):
    """The names that have a text under them, in the lists of a docstring that follow `heading`."""
    section = re.compile(rf"(?:{heading})(.*?)(?=\n\n\S|\Z)", re.MULTILINE | re.DOTALL)
    entries = "\n".join(section.findall(inspect.getdoc(thing) or ""))
    lines = re.findall(r"^(\S.*)\n    \S", entries, re.MULTILINE)
    return {name for line in lines for name in line.split(", ")}


def known_to(name, path):
    """The described names that hold for the last thing of a path."""
    if len(path) < 3 or name.endswith(LIKE_CONSTRUCTORS):
        return set().union(*map(described, path))
    # Where a method has a name in common with its constructor, it must say what that means there.
    module, cls, method = path
    return (described(module) - described(cls, OWN)) | described(cls, SHARED) | described(method)


def unpacked(function, name):
    """The keys of the `TypedDict` that annotates `**name`, if one does."""
    annotation = getattr(function, "__annotations__", {}).get(name, "")
    if not (found := re.match(r"Unpack\[(\w+)", str(annotation))):
        return set()
    keywords = getattr(sys.modules[function.__module__], found[1], None)
    return set(getattr(keywords, "__annotations__", ()))


def parameters(entry, thing):
    """Each public parameter's name, with the keywords that it stands for if it is a `**`."""
    given = ast.parse(f"def f{entry.parameters or '()'}: ...").body[0].args
    plain = given.posonlyargs + given.args + given.kwonlyargs
    found = {each.arg: set() for each in plain if not each.arg.startswith("_")}
    if given.vararg:
        found[f"*{given.vararg.arg}"] = set()
    if given.kwarg:
        function = thing.__init__ if isinstance(thing, type) else thing
        found[f"**{given.kwarg.arg}"] = unpacked(function, given.kwarg.arg)
    return found


def load(module):
    if module == "cydnn.torch":
        pytest.importorskip("torch")
    return importlib.import_module(module)


def callables(module):
    """For each public name: the things along its path from the module, and its parameters."""
    loaded = load(module)
    for entry in surface.entries(module):
        words = entry.name.split(".")
        path = [reduce(getattr, words[:count], loaded) for count in range(len(words) + 1)]
        if callable(path[-1]):
            yield entry.name, path, parameters(entry, path[-1])


@pytest.mark.parametrize("module", MODULES)
def test_every_parameter_is_described(module):
    lacking = []
    for name, path, taken in callables(module):
        known = known_to(name, path)
        for parameter, keywords in taken.items():
            if not known & {parameter, parameter.removesuffix("_desc")}:
                lacking += [f"{name}: {each}" for each in (keywords or {parameter}) - known]
    assert lacking == []


@pytest.mark.parametrize("module", MODULES)
def test_every_described_name_is_a_parameter(module):
    # A class or a module may describe what any of its members takes.
    documented, real = {module: load(module)}, {module: set()}
    for name, path, taken in callables(module):
        documented[name] = path[-1]
        for place in module, name.split(".")[0], name:
            real.setdefault(place, set()).update(taken, *taken.values())
    unreal = [
        f"{name}: {x}" for name, thing in documented.items() for x in described(thing) - real[name]
    ]
    assert unreal == []

"""Imports point down the layers that docs/architecture.md lists, in Cython's files too."""

import graphlib
import re

from support import ROOT

PACKAGE = ROOT / "cydnn"
_IMPORT = re.compile(r"^ *(?:from (cydnn[\w.]*) c?import (\([^)]*\)|.*)|import (cydnn[\w.]*))", re.M)
_FOR_TYPES_ONLY = re.compile(r"^if TYPE_CHECKING:\n(?:(?: .*)?\n)*", re.M)


def layers():
    """Each package's row in the table, from the top."""
    table = (
        (ROOT / "docs" / "architecture.md").read_text().partition("## Layers")[2].partition("\n## ")[0]
    )
    rows = [
        re.findall(r"`(?:cydnn/)?(\w+)(?:/|\.py)`", row.split("|")[1])
        for row in re.findall(r"^\|.*", table, re.M)
    ]
    return {name: depth for depth, row in enumerate(rows) for name in row}


def imports():
    """For each hand-written module, the modules that it imports when it runs."""
    paths = [
        x
        for x in PACKAGE.rglob("*")
        if x.suffix in (".py", ".pyx", ".pxd") and "generated" not in x.parts
    ]
    names = {
        x: ".".join(x.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for x in paths
    }
    found = {name: set() for name in names.values()}
    for path, name in names.items():
        for source, members, plain in _IMPORT.findall(_FOR_TYPES_ONLY.sub("", path.read_text())):
            for member in re.findall(r"\w+", re.sub(r"#.*| as \w+", "", members)) or [""]:
                module = f"{source}.{member}"
                found[name].add(module if module in found else source or plain)
    return {name: modules - {name} for name, modules in found.items()}


def package_of(module):
    return f"{module}._public".split(".")[1]


def test_every_package_has_a_layer():
    assert {package_of(name) for name in imports()} - {"__main__"} <= layers().keys()


def test_imports_point_down():
    depth = layers() | {"__main__": -1}
    assert [
        (name, module)
        for name, modules in imports().items()
        for module in modules
        if package_of(module) != package_of(name)
        and depth[package_of(module)] <= depth[package_of(name)]
    ] == []


def test_no_package_reaches_into_the_private_modules_of_another():
    assert [
        (name, module)
        for name, modules in imports().items()
        for module in modules
        if package_of(module) != package_of(name)
        and "._" in module.removeprefix("cydnn.").removesuffix("._internal")
    ] == []


def test_modules_import_each_other_in_no_cycle():
    graph = imports()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(graph)

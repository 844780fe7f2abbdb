"""Turns the tables in `include/` into Cython calls, enums and stubs. The build runs `generate`."""

from __future__ import annotations

from pathlib import Path

from generator import calls, modules, parameters, private, stubs
from generator.model import LIBRARIES, PUBLIC
from generator.tables import read_tables


def generate(root: Path) -> None:
    """Write `cydnn/_calls/generated/`, and a stub beside every hand-written Cython module."""
    whole = read_tables(root / "include")
    api = whole.only(*PUBLIC)
    folder = root / "cydnn" / "_calls" / "generated"
    files = {
        folder / "__init__.py": "",
        folder / "types.py": modules.types(api),
        folder / "kinds.py": modules.kinds(api),
        folder / "classes.py": modules.classes(api),
        folder / "parameters.py": parameters.module(api),
    }
    for name in LIBRARIES:
        part = whole.only(name)
        text = modules.everything(part) if name in PUBLIC else private.module(name, part)
        files[folder / f"{name}.py"] = text
    for family, functions in api.families().items():
        files[folder / f"{family}.pyx"] = calls.module(functions)
        files[folder / f"{family}.pyi"] = modules.stub(functions)
        files[folder / f"{family}_hooks.py"] = modules.hooks(api, family, functions)
    for source in (root / "cydnn").rglob("*.pyx"):
        if source.parent != folder:
            files[source.with_suffix(".pyi")] = stubs.stub(source)

    folder.mkdir(exist_ok=True)
    for stale in {*folder.glob("*.py"), *folder.glob("*.py[xi]")} - set(files):
        stale.unlink()
    for path, body in files.items():
        text = f"# Written by include/generator. Do not edit.\n{body}"
        if not path.exists() or path.read_text() != text:  # an untouched file is not rebuilt
            path.write_text(text)

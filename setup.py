"""Builds cydnn: generates the checked calls from the tables in `include/`, then compiles."""

import os
import shutil
import sys
from copy import copy
from pathlib import Path

from Cython.Build import cythonize
from Cython.Utils import file_generated_by_this_cython
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
C_FOLDER = "build/c"
DIRECTIVES = {"language_level": 3, "annotation_typing": False, "auto_pickle": False}
JOBS = min(len(os.sched_getaffinity(0)), 16)

# The modules that every call runs through. The rest only pass arguments on, and compile in half
# the time with less optimisation.
HOT = {
    *("call", "extents", "launch", "foreign", "tensors", "memory", "driver", "keys"),
    *("kept", "execution", "convolve", "operands", "launcher", "dispatch", "companion", "product"),
    *("runners", "uses"),
}


def extensions() -> list[Extension]:
    """One for each Cython module, the generated ones included."""
    sys.path.insert(0, str(ROOT / "include"))
    from generator import generate

    generate(ROOT)
    sources = sorted(path.relative_to(ROOT) for path in (ROOT / "cydnn").rglob("*.pyx"))
    return [
        Extension(
            ".".join(source.with_suffix("").parts),
            [str(source)],
            extra_compile_args=[
                "-O2" if source.stem in HOT else "-O1",
                "-g0",
                "-fno-plt",
                "-fvisibility=hidden",
            ],
        )
        for source in sources
    ]


def translate(modules: list[Extension]) -> None:
    """Give each module its C as its source, and have Cython write the C that may be out of date.

    Left to itself, Cython would write all of it for each `pip install`: it also looks at the dates of
    its own .pxd files, which pip has just installed.
    """
    declarations_changed = max(path.stat().st_mtime for path in (ROOT / "cydnn").rglob("*.pxd"))
    doubtful = []
    for module in modules:
        source = Path(module.sources[0])
        c_file = C_FOLDER / source.with_suffix(".c")
        changed = max(source.stat().st_mtime, declarations_changed)
        if not file_generated_by_this_cython(str(c_file)) or c_file.stat().st_mtime <= changed:
            doubtful.append(copy(module))
        module.sources = [str(c_file)]
    cythonize(doubtful, compiler_directives=DIRECTIVES, build_dir=C_FOLDER, nthreads=JOBS, quiet=True)


class BuildExtensions(build_ext):  # type: ignore[misc]
    """Runs Cython only when modules are built, and builds only those that are out of date."""

    def build_extensions(self) -> None:
        translate(self.extensions)
        super().build_extensions()

    def build_extension(self, module: Extension) -> None:
        in_place = ROOT / self.get_ext_filename(module.name)
        if self.editable_mode and in_place.exists():  # pip builds in a new folder each time
            target = Path(self.get_ext_fullpath(module.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(in_place, target)  # with its date, by which setuptools judges it
        super().build_extension(module)


if __name__ == "__main__":  # Cython's workers import this file
    setup(
        ext_modules=extensions(),
        cmdclass={"build_ext": BuildExtensions},
        options={"build_ext": {"parallel": JOBS}},
    )

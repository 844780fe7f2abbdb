"""Builds cydnn: generates the checked calls from the tables in `include/`, then compiles."""

import os
import sys
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

ROOT = Path(__file__).resolve().parent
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


if __name__ == "__main__":  # Cython's workers import this file
    directives = {"language_level": 3, "annotation_typing": False, "auto_pickle": False}
    modules = cythonize(
        extensions(), compiler_directives=directives, build_dir="build/c", nthreads=JOBS, quiet=True
    )
    setup(ext_modules=modules, options={"build_ext": {"parallel": JOBS}})

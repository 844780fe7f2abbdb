"""Runs the CUDA kernels of cydnn on the CPU, in place of their NumPy references.

So their indexing, vectors and barriers can be tested with no GPU. Each source is compiled by g++, which
traps on a misaligned access, and by NVRTC. A block's threads take turns from one barrier to the next.
"""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

import pytest

from cydnn._kernels import entries, launcher, packing
from cydnn.runtime import compiler

HERE = Path(__file__).parent
FLAGS = ["-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-U_FORTIFY_SOURCE"]
FLAGS += ["-fno-strict-aliasing", "-fno-gnu-unique"]
CHECKS = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
TURN = threading.Lock()  # the blocks' state is global, and ranks may be threads


def pytest_addoption(parser):
    parser.addoption(
        "--emulate-kernels", action="store_true", help="run CUDA kernels on the reference device"
    )


@pytest.fixture
def emulated(monkeypatch):
    monkeypatch.setattr(launcher, "on_reference", run)


@pytest.fixture
def emulated_own(monkeypatch):
    """An `ops.Kernel` runs its own source, along x alone. This gives the names of those that ran."""
    names = set()

    def run_and_note(kernel, shape, values, on_host):
        names.add(kernel.name)
        run_own(kernel, shape, values)

    monkeypatch.setattr(entries, "on_reference", run_and_note)
    return names


@pytest.fixture(autouse=True)
def _emulated_if_asked(request):
    if request.config.getoption("--emulate-kernels"):
        request.getfixturevalue("emulated")


@cache
def library(text, *flags):
    folder = Path(tempfile.gettempdir()) / f"cydnn-emulator-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / f"{hashlib.sha256(repr((text, flags)).encode()).hexdigest()}.so"
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")
        subprocess.run(
            ["g++", *FLAGS, *flags, "-xc++", "-", "-o", draft], input=text, text=True, check=True
        )
        draft.replace(path)
    return ctypes.CDLL(path, os.RTLD_LOCAL if flags else os.RTLD_GLOBAL)


@cache
def kernel(source, options):
    compiler.compile_source(source, "run", (9, 0), options)
    text = (HERE / "cuda.h").read_text() + source.replace(packing.text_of("ptx.cuh"), "")
    entry = 'extern "C" void entry(Arguments* a, Geometry* g) { run(*a, *g); }'
    return library(text + entry, *CHECKS).entry


def run(program, arguments, addresses, numbers):
    with TURN:
        launch = library((HERE / "blocks.cpp").read_text()).launch
        geometry = ctypes.create_string_buffer(program.geometry)
        for stage, grid in enumerate(program.grids):
            staged = ctypes.create_string_buffer(arguments[:-8] + stage.to_bytes(8, "little"))
            entry = kernel(program.source, program.options)
            launch(entry, grid, program.threads, program.shared_memory, staged, geometry)


def whole_source(kernel):
    """A kernel's source with its own headers in place, and the host's C library for NVRTC's."""
    headers = dict(kernel._unit.headers) if kernel._unit else {}

    def with_headers(text):
        def header(found):
            return with_headers(headers.pop(found[1], ""))

        return re.sub(r'#include ["<](.*)[">]', header, text)

    text = with_headers(kernel.source.replace(packing.text_of("libc.cuh"), ""))
    return "".join(f"#include <{name}.h>\n" for name in ("float", "limits", "stdint")) + text


def run_own(kernel, shape, values):
    """Run it on the bytes that `cuLaunchKernel` would have got."""
    (grid, *other_blocks), (threads, *other_threads) = shape["grid"], shape["block"]
    assert other_blocks == other_threads == [1, 1]
    text = (HERE / "cuda.h").read_text() + whole_source(kernel) + (HERE / "entry.h").read_text()
    text += f'extern "C" void entry(void** values, void*) {{ call_with({kernel.name}, values); }}'
    buffers = [ctypes.create_string_buffer(value) for value in values]
    table = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, buffers))
    with TURN:
        launch = library((HERE / "blocks.cpp").read_text()).launch
        macros = [option for option in kernel._options if option.startswith("-D")]
        launch(library(text, *CHECKS, *macros).entry, grid, threads, shape["shared"], table, None)

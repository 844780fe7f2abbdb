"""What many tests share."""

import os
import subprocess
import sys
import tempfile
import textwrap
from functools import cache
from pathlib import Path

import numpy as np

import cydnn

ROOT = Path(__file__).resolve().parents[2]
REGENERATE = "a generated file is out of date; run: python tests/regenerate.py"
FLOATS = ["float64", "float32", "float16", "bfloat16"]

# The largest error allowed, relative to the largest expected value. float32 may run as TF32.
TOLERANCE = {"float64": 1e-11, "float32": 3e-3, "float16": 5e-3, "bfloat16": 3e-2}


@cache
def tables(library="cudnn"):
    """What one library's tables declare, or with None all tables."""
    from generator.tables import read_tables  # pytest has it on its path, and scripts do not

    return tables(None).only(library) if library else read_tables(ROOT / "include")


def relative_error(got, expected):
    """The largest error over the largest expected value. It is NaN if a NaN is left."""
    got = got.to_host() if isinstance(got, cydnn.DeviceArray) else got
    got, expected = np.asarray(got).astype(np.float64), np.asarray(expected).astype(np.float64)
    assert got.shape == expected.shape
    return np.abs(got - expected).max() / (np.abs(expected).max() or 1)


def assert_close(got, expected, tolerance=None):
    assert relative_error(got, expected) <= (tolerance or TOLERANCE[str(got.dtype)])


def random_for(descriptor, rng, **where):
    """Random values in a descriptor's type and layout: on the device, and as float64 on the host."""
    array = descriptor.to_device(rng.standard_normal(descriptor.shape), **where)
    return array, array.to_host().astype(np.float64)


def poisoned(descriptor, **where):
    """An output that is all NaN."""
    return descriptor.empty(**where).fill(np.nan)


def environment_for(**variables):
    """The environment of a process that imports the cydnn under test."""
    paths = [str(Path(cydnn.__file__).parents[1]), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **variables}


def python(*arguments, cwd=None, input=None, **variables):
    """Run Python in a new process."""
    environment = environment_for(**variables)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(
            command, cwd=cwd or folder, env=environment, input=input, capture_output=True, text=True
        )


def run_script(code, **environment):
    """The output of a script, which must end well and write nothing to standard error."""
    result = python("-W", "ignore", "-c", textwrap.dedent(code), **environment)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def stall(stream):
    """Keep a stream busy for some milliseconds, so that work that fails to wait for it shows."""
    ballast = cydnn.empty(1 << 28, "uint8", stream=stream)
    for _ in range(200):
        ballast.fill(1, stream=stream)

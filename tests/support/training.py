"""Builds and runs docs/examples/train.cu and its port."""

import os
import re
import subprocess
from pathlib import Path

from support import ROOT, headers, python

EXAMPLES = ROOT / "docs" / "examples"
LIBRARIES = "cudnn", "cublas", "curand"


def build(folder, architecture="native"):
    """The C program, linked to the very libraries that cydnn loads."""
    paths = [Path(headers.installed(name).path) for name in LIBRARIES]
    # nvcc's own runtime headers must come first, so the libraries' folders are searched last.
    folders = [headers.folder(), *(path.parents[1] / "include" for path in paths)]
    flags = [f"-Xcompiler=-idirafter{folder}" for folder in folders]
    flags += [f"-Xlinker={path},-rpath={path.parent}" for path in paths]
    program = Path(folder) / "train"
    command = ["nvcc", "-O2", f"-arch={architecture}", EXAMPLES / "train.cu", *flags, "-o", program]
    subprocess.run(command, check=True)
    return program


def run_c(program, *arguments):
    folders = [str(Path(headers.installed(name).path).parent) for name in LIBRARIES]
    paths = os.pathsep.join([*folders, *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])
    command, environment = [program, *map(str, arguments)], {**os.environ, "LD_LIBRARY_PATH": paths}
    return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout


def run_port(device, *arguments):
    result = python(EXAMPLES / "train.py", *arguments, CYDNN_DEVICE=str(device))
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def losses_in(output):
    """Nine digits tell any two float32 numbers apart."""
    return [float(loss) for loss in re.findall(r"^loss (\S+)$", output, re.M)]


def seconds_in(output):
    return float(re.search(r"(\S+) ms a step", output)[1]) / 1000

"""The time of a program's own choices by `cydnn profile`, beside that of its framework's profiler.

The programs are those of tests/support/steps.py. JAX runs without command buffers, whose replays do not
call cuDNN.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from printing import row, table

from cydnn.cli import documents

STEPS_PY = Path(__file__).resolve().parents[1] / "support" / "steps.py"
STEPS = 3
PROGRAMS = {"convnext": "PyTorch, ConvNeXt-T", "transformer": "PyTorch, a transformer", "jax": "JAX"}


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def measure(name, saved):
    """The run of `cydnn profile`, and the cells of its row."""
    program = sys.executable, "-P", str(STEPS_PY), name, str(STEPS)
    theirs = float(output_of(*program, "--profiler").split()[-1])
    output_of(sys.executable, "-m", "cydnn", "profile", "--no-find", "--json", saved, "--", *program)
    run = documents.load(saved)
    uses = [(result.candidates[index], n) for result in run.results for index, n in result.used]
    ours = 1e6 * sum(n * candidate.gpu_time for candidate, n in uses if candidate.gpu_time)
    timed, calls = sum(n for each, n in uses if each.gpu_time), sum(x.count for x in run.results)
    winners = 1e6 * sum(result.count * result.winner.seconds for result in run.results)
    times = (f"{microseconds / STEPS:,.0f}" for microseconds in (theirs, ours, winners))
    return run, (f"{timed} of {calls}", *times, f"{ours / theirs:.2f}")


def main():
    os.environ.update(XLA_FLAGS="--xla_gpu_enable_command_buffer=", XLA_PYTHON_CLIENT_PREALLOCATE="0")
    with tempfile.TemporaryDirectory() as folder:
        found = {name: measure(name, f"{folder}/{name}.json") for name in PROGRAMS}
    environment = found["convnext"][0].environment
    columns = "calls timed", "profiler µs", "own choices µs", "winners µs", "own / profiler"
    table("One training step", f"{environment.gpu}, cuDNN {environment.cudnn}", columns)
    for name, (_, cells) in found.items():
        row(PROGRAMS[name], *cells)


if __name__ == "__main__":
    main()

"""The time and memory that `cydnn bench --list` takes for a 1 GB cuDNN log. It needs no GPU.

The logs are repeats of those in tests/cli/logs, or of the files named on the command line.
"""

import gzip
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from printing import row, table

ROOT = Path(__file__).resolve().parents[2]
LOGS = ROOT / "tests" / "cli" / "logs"
SIZE = 10**9


def unpacked(path):
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def samples():
    if sys.argv[1:]:
        return {"the files given": b"".join(unpacked(Path(name)) for name in sys.argv[1:])}
    legacy, backend, threads = (
        unpacked(LOGS / f"{n}.log.gz") for n in ("legacy", "pytorch", "threads")
    )
    lines = backend.splitlines(keepends=True)
    return {
        "legacy calls": legacy,
        "PyTorch's backend calls": backend,
        "4 threads": threads,
        "8 labelled processes": b"".join(b"[rank%d]: " % n + line for line in lines for n in range(8)),
    }


def listed(path):
    """The calls that a new process counts in a log, its seconds, and its peak memory in MB."""
    began, command = time.perf_counter(), [sys.executable, "-m", "cydnn", "bench", "--list", path]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("cydnn bench failed")
    return (
        int(output.split()[-2].replace(",", "")),
        time.perf_counter() - began,
        usage.ru_maxrss * 1024e-6,
    )


def measure(name, sample, log):
    log.write_bytes(sample)
    once, repeats = listed(log)[0], -(-SIZE // len(sample))
    with log.open("wb") as file:
        file.writelines([sample] * repeats)
    calls, seconds, megabytes = listed(log)
    if calls != once * repeats:
        sys.exit(f"{name}: {calls:,} calls were counted, of {once * repeats:,}")
    row(name, f"{calls:,}", f"{seconds:.1f}", f"{megabytes:.0f}")


def main():
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{found[1] if found else platform.machine()}, Python {platform.python_version()}"
    table("1 GB, on one core", machine, ("calls", "seconds", "peak MB"))
    with tempfile.TemporaryDirectory() as folder:
        for name, sample in samples().items():
            measure(name, sample, Path(folder, "calls.log"))


if __name__ == "__main__":
    main()

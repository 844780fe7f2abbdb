"""`cydnn profile`: runs a program with cuDNN's log on, and benchmarks what it ran."""

from __future__ import annotations

import argparse
import gzip
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import cydnn
from cydnn.cli import bench, documents, flags, outputs
from cydnn.cli.program import Ending, Program
from cydnn.cli.readers import log
from cydnn.cli.values import InputError
from cydnn.cli.workload import Request
from cydnn.runtime import devices
from cydnn.tuning.candidates import byte_size
from cydnn.tuning.errata import as_exclusions

SUMMARY = "Run a program, and show what each of its cuDNN calls would gain by the fastest way."
FAILED, INTERRUPTED = 1, 130
LOG_LIMIT = 4 << 30
MAX_PATH = 200  # past about 250 bytes, cuDNN writes no log and says nothing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command, the log's flags, and those of `cydnn bench`."""
    parser.usage = "cydnn profile [options] -- COMMAND [ARGUMENT]..."
    parser.epilog = "Ctrl-C ends the program, and what it ran until then is benchmarked."
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="COMMAND", help="no shell is used to run it"
    )
    add = parser.add_argument_group("the log").add_argument
    add("--keep-log", metavar="FILE", help="save it, gzipped if the name ends in .gz")
    add(
        "--log-limit",
        type=flags.byte_count,
        default=LOG_LIMIT,
        metavar="SIZE",
        help=f"end the program when its log is this large ({byte_size(LOG_LIMIT)})",
    )
    bench.add_options(parser)
    parser.set_defaults(sources=[])


def run(arguments: argparse.Namespace) -> int:
    """Run the program once all the flags are known to be sound, and then benchmark its log."""
    command = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not command:
        raise InputError("give the program to run, as in: cydnn profile -- python train.py")
    if arguments.keep_log is not None and not outputs.is_file(arguments.keep_log):
        raise InputError(f"--keep-log needs the name of a file, not {arguments.keep_log!r}")
    written = outputs.paths(arguments, "cache")
    if arguments.keep_log is not None:
        written["--keep-log"] = arguments.keep_log
    outputs.check_files(written, [word for word in command if os.path.isfile(word)])
    if not arguments.list:  # or their faults would show only after the program's whole run
        if arguments.resume:
            documents.load(arguments.resume)
        if arguments.device is not None:
            devices.resolve(arguments.device)
        as_exclusions(arguments.exclude, "--exclude")
    recording = _Recording(command, arguments.log_limit, arguments.keep_log)
    return bench.run(arguments, recording.requests) or recording.status


class _Logs:
    """The logs of all the program's processes, read as one file."""

    def __init__(self, folder: Path) -> None:
        self._blocks = self._all(sorted(folder.iterdir(), key=lambda path: (len(path.name), path.name)))

    @staticmethod
    def _all(paths: list[Path]) -> Iterator[bytes]:
        for path in paths:
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    yield block
            yield b"\n"  # a process may have ended in the middle of a line

    def read(self, size: int = -1) -> bytes:
        """The next block, whatever the size."""
        return next(self._blocks, b"")


class _Recording:
    """One run of the program. `status` is the exit status that its end calls for."""

    def __init__(self, command: list[str], limit: int, keep: str | None) -> None:
        self.command, self.limit, self.keep = command, limit, keep
        self.status = 0

    def requests(self, screen: TextIO) -> Iterator[Request]:
        """Run it, with its output on `screen`, and give its problems."""
        with tempfile.TemporaryDirectory(prefix="cydnn-profile-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            self._record(folder, screen)
            if not _size(folder):
                name = self.command[0]
                if self.status:
                    raise cydnn.Error(f"{name} did not call cuDNN before it ended")
                raise InputError(
                    f"{name} did not call cuDNN, or ran it where CUDNN_LOGDEST_DBG and the folder "
                    f"{folder.parent} do not reach, as in a container"
                )
            if self.keep is not None:
                self._save(folder, self.keep)
            try:
                yield from log.requests(_Logs(folder), outputs.say)
            except log.NoProblem:
                failure = cydnn.Error if self.status else InputError
                message = f"{self.command[0]} used cuDNN, but ran nothing that can be benchmarked"
                raise failure(message) from None

    def _record(self, folder: Path, screen: TextIO) -> None:
        destination = str(folder / "%i.log")  # cuDNN puts each process's id there
        if "%" in str(folder) or len(os.fsencode(destination)) > MAX_PATH:
            raise InputError(f"cuDNN cannot write to {folder}; set TMPDIR to a short name with no %")
        limit = min(self.limit, shutil.disk_usage(folder).free // 2)
        variables = {
            "CUDNN_LOGLEVEL_DBG": "3",
            "CUDNN_LOGINFO_DBG": "1",  # for cuDNN 8
            "CUDNN_LOGDEST_DBG": destination,
        }
        program = Program(self.command, variables, to_stderr=screen is sys.stderr)
        ending, code = program.wait(lambda: _size(folder) > limit)
        name, rest = self.command[0], "; its calls until then are counted" if _size(folder) else ""
        if ending is Ending.INTERRUPTED:
            self.status = INTERRUPTED
            outputs.say(f"{name} was interrupted{rest}")
        elif ending is Ending.STOPPED:
            cause = "--log-limit" if limit == self.limit else f"half the free space in {folder.parent}"
            outputs.say(f"{name} was ended when its log passed {byte_size(limit)} ({cause}){rest}")
        elif code:
            self.status = FAILED
            how = f"exit status {code}" if code > 0 else f"signal {-code} ({signal.strsignal(-code)})"
            outputs.say(f"{name} failed with {how}{rest}")

    def _save(self, folder: Path, path: str) -> None:
        try:
            with gzip.open(path, "wb", 1) if path.endswith(".gz") else open(path, "wb") as file:
                file.writelines(iter(_Logs(folder).read, b""))
        except OSError as error:
            self.status = self.status or FAILED
            outputs.say(f"{path} was not written: {error.strerror}")


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())

"""The `cydnn` command."""

from __future__ import annotations

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence

import cydnn
from cydnn.cli import bench, compare, info, port, profile, replay, report
from cydnn.cli.text import printable

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

# Each has SUMMARY, `add_arguments(parser)`, and `run(arguments)`, which gives the exit status.
COMMANDS = {
    "info": info,
    "bench": bench,
    "profile": profile,
    "report": report,
    "compare": compare,
    "port": port,
    "replay": replay,
}


def _show_warning(message: object, *details: object, **more: object) -> None:
    print(f"cydnn: {printable(message)}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="cydnn", description="Benchmark cuDNN, and port its programs."
    )
    parser.add_argument("--version", action="version", version=f"cydnn {cydnn.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY))
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a locale that lacks a name's letters
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status: int = COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except cydnn.Error as error:
        print("cydnn:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return BAD_INPUT if isinstance(error, (ValueError, TypeError)) else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            print(f"cydnn: {printable(error)}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the exit's flush fails too
        return FAILED
    return status

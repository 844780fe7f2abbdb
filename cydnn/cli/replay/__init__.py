"""`cydnn replay`: a program's cuDNN log, as a script that makes its calls again."""

from __future__ import annotations

import argparse
import sys

from cydnn.cli.text import printable
from cydnn.cli.values import InputError, at

SUMMARY = "Print a capi script that makes the calls of a cuDNN log again, on random data."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "log",
        metavar="LOG",
        help="a log recorded with CUDNN_LOGLEVEL_DBG=3, compressed or not; - is standard input",
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--list", action="store_true", help="list the calls with their numbers")
    choice.add_argument("--call", type=int, metavar="N", help="make only call N of the list")


def run(arguments: argparse.Namespace) -> int:
    """Print the script, or the list."""
    from cydnn.cli.replay import reading, script  # the other commands need not load the tables

    def warn(message: str) -> None:
        print(printable(f"cydnn: {arguments.log}: {message}"), file=sys.stderr)

    if arguments.call is not None and arguments.call < 1:
        raise InputError(f"--call {arguments.call}: the calls are numbered from 1")
    with at(arguments.log):
        log = reading.read(arguments.log, warn, arguments.call)
        if arguments.list:
            sys.stdout.writelines(script.listing(log))
        else:
            sys.stdout.write(script.written(log, arguments.call))
    if arguments.call is None:
        for message in script.losses(log.calls):
            warn(message)
    return 0

"""`cydnn report`: the tables, CSV or HTML of an earlier run. It needs no GPU."""

from __future__ import annotations

import argparse
import sys

from cydnn.cli import documents, outputs
from cydnn.cli.text import printable
from cydnn.cli.values import InputError

SUMMARY = "Show the results that --json saved, or turn them into CSV or HTML."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The file, and the outputs."""
    parser.add_argument("results", metavar="RESULTS.json", help="from any machine, compressed or not")
    outputs.add_arguments(parser.add_argument_group("the output"))


def run(arguments: argparse.Namespace) -> int:
    """Write the outputs, and print the tables."""
    paths = outputs.paths(arguments)
    to_screen = [flag for flag, path in paths.items() if path == "-"]
    outputs.check_screen(to_screen)
    outputs.check_files(paths, [arguments.results])
    saved = documents.load(arguments.results)
    if not saved.finished():
        raise InputError(printable(f"{arguments.results}: it has no results; `cydnn bench` runs it"))
    status = outputs.write(arguments, saved)
    print(outputs.tables(arguments, saved), file=sys.stderr if to_screen else sys.stdout)
    return status

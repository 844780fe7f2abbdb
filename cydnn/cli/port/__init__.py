"""`cydnn port`: what becomes of a C, C++ or CUDA program's names and kernels in Python."""

from __future__ import annotations

import argparse
import json

from cydnn.cli.port import files
from cydnn.cli.text import printable
from cydnn.cli.values import InputError

SUMMARY = "Tell what a port of C, C++ or CUDA sources to cydnn.capi has to change."
_MOST_COMPLAINTS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("paths", nargs="+", metavar="FILE", help="a source, or a folder of them")
    parser.add_argument("--all", action="store_true", help="show every place, and not the first three")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")


def run(arguments: argparse.Namespace) -> int:
    """Report on the files that can be read, and then raise if any could not."""
    from cydnn.cli.port import report, survey  # the other commands need neither Pygments nor capi

    found = survey.Survey()
    for path in files.sources(arguments.paths, lambda path, why: found.unread.append((path, why))):
        try:
            found.add(path, files.text_of(path))
        except InputError as error:
            found.unread.append((path, str(error)))
    if found.files and arguments.json:
        print(json.dumps(report.document(found), indent=2))
    elif found.files:
        report.show(found, arguments.all)
    if found.unread:
        lines = [printable(f"{path}: {why}") for path, why in found.unread[:_MOST_COMPLAINTS]]
        if len(found.unread) > len(lines):
            lines.append(f"and {len(found.unread) - len(lines):,} more were not read")
        raise InputError("\n".join(lines))
    return 0

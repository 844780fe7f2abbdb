"""The files that a command writes its results to."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from cydnn.cli import documents, values
from cydnn.cli.reports import html, spreadsheet, terminal
from cydnn.cli.results import Run
from cydnn.cli.text import printable
from cydnn.cli.values import InputError
from cydnn.runtime import files

MOST_DETAILED = 8
FORMATS = {"json": documents.json_text, "csv": spreadsheet.csv_text, "html": html.page}


def add_arguments(group: argparse._ArgumentGroup) -> None:
    """The flags that `tables` and `write` read."""
    add = group.add_argument
    add("--details", action="store_true", help="each problem's candidates, and its winner's kernels")
    add("--top", type=values.whole, default=10, metavar="N", help="candidates shown; 0 for all (10)")
    for name in FORMATS:
        add(f"--{name}", metavar="FILE", help=f"write {name.upper()}; - is standard output")


def say(text: object) -> None:
    """One line on standard error."""
    print(f"cydnn: {printable(text)}", file=sys.stderr)


def paths(arguments: argparse.Namespace, *more: str) -> dict[str, str]:
    """By its flag, each output that was asked for, among the formats and `more`."""
    named = {f"--{name}": getattr(arguments, name) for name in (*FORMATS, *more)}
    return {flag: path for flag, path in named.items() if path is not None}


def check_screen(flags: list[str]) -> None:
    """Refuse these flags if they cannot all write to standard output."""
    if len(flags) > 1 or "--cache" in flags:
        raise InputError(f"{' and '.join(flags)} cannot use standard output; name a file")


def check_files(outputs: Mapping[str, str], inputs: Iterable[str]) -> None:
    """Refuse, before any work, outputs that would fail or do harm."""
    taken = {os.path.realpath(path): "an input" for path in inputs}
    for flag, path in outputs.items():
        real = Path(os.path.realpath(path))
        if not (is_file(path) or real.is_dir()):
            continue
        if str(real) in taken:
            raise InputError(f"{flag} {path} would overwrite {taken[str(real)]}")
        taken[str(real)] = f"the file of {flag}"
        if flag != "--cache" and (real.is_dir() or not os.access(real.parent, os.W_OK | os.X_OK)):
            raise InputError(f"{flag} {path} is not a file in a folder that can be written")


def is_file(path: str | None) -> bool:
    """Whether it is, or would become, a plain file."""
    return path not in (None, "-") and (os.path.isfile(str(path)) or not os.path.exists(str(path)))


def save(path: str, text: str) -> bool:
    """Replace a file, or say why not. Returns whether it was written."""
    try:
        files.replace_text(Path(path), text)
    except OSError as error:
        say(f"{path} was not written: {error.strerror}")
        return False
    return True


def write(arguments: argparse.Namespace, run: Run) -> int:
    """Write each output that was asked for, and give the exit status. A failure stops no other."""
    wanted = [(getattr(arguments, name), render) for name, render in FORMATS.items()]
    written = [save(path, render(run)) for path, render in wanted if path not in (None, "-")]
    for path, render in wanted:
        if path == "-":
            sys.stdout.write(render(run))
    return 0 if all(written) else 1


def tables(arguments: argparse.Namespace, run: Run) -> str:
    """The report for a terminal."""
    detailed = arguments.details or len(run.results) <= MOST_DETAILED
    return terminal.report(run, detailed, arguments.top or None)

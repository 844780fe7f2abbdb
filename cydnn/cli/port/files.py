"""Finds the sources that a command line names, and reads them within limits."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator, Sequence

from cydnn.cli.readers.encoding import decoded
from cydnn.cli.values import InputError

MAX_MIB = 4
MAX_FILES = 50_000
SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hh", ".hpp", ".hxx", ".inc", ".inl")

Complain = Callable[[str, str], None]  # takes a path, and why it was not read


def sources(paths: Sequence[str], complain: Complain) -> list[str]:
    """The files among `paths` and the sources in its folders. One with several names comes once."""
    by_real_path: dict[str, str] = {}
    for given in paths:
        for path in _sources_in(given, complain) if os.path.isdir(given) else [given]:
            by_real_path.setdefault(os.path.realpath(path), path)
            if len(by_real_path) > MAX_FILES:
                raise InputError(f"{given}: there are more than {MAX_FILES:,} sources; name fewer")
    return list(by_real_path.values())


def _sources_in(top: str, complain: Complain) -> Iterator[str]:
    waiting, is_empty = [top], True
    while waiting:
        folder = waiting.pop()
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            complain(folder, str(error.strerror))
            continue
        visible = [entry for entry in entries if not entry.name.startswith(".")]
        waiting += [entry.path for entry in reversed(visible) if entry.is_dir(follow_symlinks=False)]
        for entry in visible:
            if entry.name.lower().endswith(SUFFIXES) and not os.path.isdir(entry.path):
                is_empty = False
                yield entry.path
    if is_empty:
        complain(top, f"no file in this folder ends in {' '.join(SUFFIXES)}")


def text_of(path: str) -> str:
    """A file's text. Only its ASCII matters, so letters of other encodings may be lost."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a FIFO would wait for a writer
            raise InputError("it is a pipe, a socket or a device, and not a file")
        with open(path, "rb") as file:
            data = file.read((MAX_MIB << 20) + 1)
    except OSError as error:
        raise InputError(str(error.strerror)) from None
    if len(data) > MAX_MIB << 20:
        raise InputError(f"it is larger than {MAX_MIB} MiB, the limit for a source")
    text = decoded(data)
    if "\0" in text:
        raise InputError("it is binary, and not C, C++ or CUDA source")
    return text

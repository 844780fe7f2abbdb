"""Searches saved in a file, so that a later process starts on their winners.

docs/search.md gives the format. A file that cannot be read is never written.
"""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from cydnn.runtime import files, libraries
from cydnn.runtime.errors import ArgumentTypeError, CacheError
from cydnn.tuning import appending
from cydnn.tuning.candidates import Candidate
from cydnn.tuning.choices import Record

if TYPE_CHECKING:
    from cydnn import Problem

FORMAT, FORMAT_VERSION = "cydnn searches", 1
MAX_BYTES = 1 << 28
# A smaller file is written whole at each save. A larger one is added to, which takes constant time.
APPEND_FROM = 1 << 16
_HEAD = json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION})[:-1] + ', "searches": [\n'
_DAMAGE = ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError


class Options(NamedTuple):
    """The options that change what a search finds."""

    workspace_limit: int | None
    deterministic: bool
    cold: bool
    check: bool


class _Entry(NamedTuple):
    options: Options
    rows: tuple[Candidate, ...]
    record: Record


# For each GPU, cuDNN version and problem, its searches; the latest is last.
_Entries = dict[str, list[_Entry]]


def _key(record: Record) -> str:
    return json.dumps([record[name] for name in ("gpu", "cudnn", "kind", "problem")], sort_keys=True)


def _heading(gpu: str, problem: Problem) -> Record:
    version = libraries.cudnn_version()
    return {"gpu": gpu, "cudnn": version, "kind": problem._kind, "problem": problem._key()}


def _add(entries: _Entries, record: Record) -> bool:
    """Add a search. Returns whether it took the place of another."""
    options = Options(**record["options"])
    rows = tuple(map(Candidate._from_record, record["candidates"]))
    if not rows or not all(row.ok and row.gpu_time for row in rows):
        raise ValueError("a search without a timed winner")
    key = _key(record)
    earlier = entries.get(key, [])
    others = [entry for entry in earlier if entry.options[:3] != options[:3]]
    entries[key] = [*others, _Entry(options, rows, record)]
    return len(others) < len(earlier)


def _check_size(size: int) -> None:
    if size + appending.SLACK > MAX_BYTES:
        raise OSError(f"the file would have more than {MAX_BYTES >> 20} MiB")


class SearchFile:
    """The searches in a file, as they were when it was opened or last written by us."""

    def __init__(self, path: str | bytes | os.PathLike[str]) -> None:
        if not isinstance(path, (str, os.PathLike)) or not isinstance(os.fspath(path), str):
            raise ArgumentTypeError(f"the cache must be a path or None, not {type(path).__name__}")
        try:
            self.path = Path(path).expanduser().absolute()
            if b"\0" in os.fsencode(self.path):
                raise ValueError("it holds a null character")
        except (OSError, RuntimeError, ValueError) as error:
            raise CacheError(f"the cache {os.fspath(path)!r} is not a usable path: {error}") from None
        self.entries: _Entries = {}
        self._end: appending.End | None = None  # if the file can be added to
        self._room = 0  # the file's live searches less its superseded ones
        self._read(is_locked=False)

    def rows(self, gpu: str, problem: Problem, options: Options | None = None) -> tuple[Candidate, ...]:
        """The rows of the latest search that meets `options`; or with None, of the latest of all."""
        for entry in reversed(self.entries.get(_key(_heading(gpu, problem)), ())):
            if options is None or options in (entry.options, entry.options._replace(check=False)):
                return entry.rows
        return ()

    def save(self, gpu: str, problem: Problem, options: Options, rows: Sequence[Candidate]) -> None:
        """Add a search to what is in the file now. A failure is a warning: the search is not lost."""
        candidates = [row._record() for row in rows]
        record = {**_heading(gpu, problem), "options": options._asdict(), "candidates": candidates}
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with files.locked(self.path):
                if not (self._end and self._may_append() and self._catch_up(self._end)):
                    self._read(is_locked=True)
                if self._may_append():
                    self._append(record)
                else:
                    self._rewrite(record)
        except (OSError, CacheError) as error:
            warnings.warn(f"the search was not saved in {self.path}: {error}", stacklevel=4)

    def _may_append(self) -> bool:
        return self._end is not None and self._end.offset >= APPEND_FROM and self._room > 0

    def _catch_up(self, end: appending.End) -> bool:
        """Take what other processes have appended. Returns False if the file must be read anew."""
        self._end = None
        with self.path.open("rb") as file, suppress(*_DAMAGE):
            for record in appending.items_since(file, end):
                self._take(record)
            self._end = appending.end_of(file)
        return self._may_append()

    def _take(self, record: Record) -> None:
        self._room += -1 if _add(self.entries, record) else 1

    def _append(self, record: Record) -> None:
        _add({}, record)  # refuses one that could not be read again
        text = json.dumps(record).encode()
        with self.path.open("r+b", buffering=0) as file:
            _check_size(appending.end_of(file).offset + len(text))
            appending.append(file, text)
            self._take(record)
            self._end = appending.end_of(file)

    def _rewrite(self, record: Record) -> None:
        entries = dict(self.entries)
        _add(entries, record)
        lines = [json.dumps(entry.record) for found in entries.values() for entry in found]
        text = _HEAD + ",\n".join(lines) + appending.CLOSING.decode()
        _check_size(len(text))
        files.replace_text(self.path, text)
        with self.path.open("rb") as file:
            self.entries, self._end, self._room = entries, appending.end_of(file), len(lines)

    def _read(self, is_locked: bool) -> None:
        entries: _Entries = {}
        self._end, room = None, 0
        try:
            if self.path.exists() and not self.path.is_file():
                raise OSError("it is not a file")
            with self.path.open("rb") as file, nullcontext() if is_locked else appending.paused(file):
                data = file.read(MAX_BYTES + 1)
                end = appending.end_of(file)
            if len(data) > MAX_BYTES:
                raise OSError(f"it has more than {MAX_BYTES >> 20} MiB")
            if data:
                document = appending.load(data)
                for record in self._searches(document):
                    room += -1 if _add(entries, record) else 1
                if list(document)[-1] == "searches" and data.endswith(b"}" + appending.CLOSING):
                    self._end = end
        except FileNotFoundError:
            pass
        except CacheError:
            raise
        except OSError as error:
            raise self._error(f"cannot be read ({error.strerror or error})") from None
        except _DAMAGE as error:
            cause = f"no {error}" if isinstance(error, KeyError) else error
            raise self._error(f"is corrupt ({cause!s:.200})", "Delete it, or name another") from None
        self.entries, self._room = entries, room

    def _searches(self, document: Any) -> Any:
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise self._error("is not a file of saved searches", "Name another")
        version = document["format_version"]
        if type(version) is int and version > FORMAT_VERSION:
            raise self._error(
                f"has the newer format version {version}", "Upgrade cydnn, or name another"
            )
        if version != FORMAT_VERSION or not isinstance(document["searches"], list):
            raise ValueError("no list of searches of a known version")
        return document["searches"]

    def _error(self, what: str, fix: str = "") -> CacheError:
        return CacheError(f"the cache {self.path} {what}, and was left as it is. {fix}".rstrip(". "))

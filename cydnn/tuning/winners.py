"""What searches have found, as plain data that every handle can build plans from."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cydnn.runtime import devices
from cydnn.runtime.errors import CacheError
from cydnn.tuning.candidates import Candidate
from cydnn.tuning.saved import Options, SearchFile

if TYPE_CHECKING:
    from cydnn import Handle, Problem

MAX_PROBLEMS = 1 << 16

_found: dict[tuple[str, Problem], tuple[Candidate, ...]] = {}
_lock = threading.RLock()
_file: SearchFile | None = None
_file_chosen = False

# The one item counts changes, so that a kept plan can tell in nanoseconds that it is still current.
changes = [0]


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # the thread that held it does not exist in this process


os.register_at_fork(after_in_child=_after_fork)


def use_cache(path: str | bytes | os.PathLike[str] | None) -> None:
    """Start on the winners saved in a file, and save later searches there.

    It takes the place of the file that `CYDNN_CACHE` names. A path that cannot be read, or a file
    that is corrupt or of a newer format, raises `CacheError` and is left as it is.

    Parameters
    ----------
    path
        The JSON file, which need not exist yet. None stops the use of any file.
    """
    global _file, _file_chosen
    with _lock:
        _file, _file_chosen = None if path is None else SearchFile(path), True
        changes[0] += 1


def _cache() -> SearchFile | None:
    global _file_chosen
    with _lock:
        if not _file_chosen:
            _file_chosen = True
            try:
                use_cache(os.environ.get("CYDNN_CACHE") or None)
            except CacheError as error:
                warnings.warn(f"CYDNN_CACHE is not used: {error}", stacklevel=2)
        return _file


def _gpu(handle: Handle) -> str:
    return devices.properties(handle.stream._ordinal).name


def frontier(ranked: Sequence[Candidate]) -> tuple[Candidate, ...]:
    """The winner, each that wins under a lower limit or with determinism, and cuDNN's own best."""
    kept: list[Candidate] = []
    for row in ranked:
        rivals = [each for each in kept if row.choice._is_ours() or not each.choice._is_ours()]
        if row.ok and not any(
            faster.workspace_size <= row.workspace_size and faster.deterministic >= row.deterministic
            for faster in rivals
        ):
            kept.append(row)
    return tuple(kept)


def lookup(handle: Handle, problem: Problem) -> tuple[Candidate, ...]:
    """The frontier of the last search for this problem on this model of GPU."""
    return _found.get((_gpu(handle), problem)) or saved(handle, problem, None)


def saved(handle: Handle, problem: Problem, options: Options | None) -> tuple[Candidate, ...]:
    """The frontier of a saved search with these options."""
    file = _cache()
    return () if file is None else file.rows(_gpu(handle), problem, options)


def record(
    handle: Handle, problem: Problem, ranked: Sequence[Candidate], options: Options | None = None
) -> None:
    """Let a search's result take the place of any before it. With its `options`, it is saved too."""
    key, rows, file = (_gpu(handle), problem), frontier(ranked), _cache()
    with _lock:
        _found.pop(key, None)
        if len(_found) >= MAX_PROBLEMS:
            del _found[next(iter(_found))]
        _found[key] = rows
        changes[0] += 1
    if file is not None and options is not None:
        file.save(*key, options, rows)


def forget_searches() -> None:
    """Forget what this process has searched. A cache that is in use still serves."""
    with _lock:
        _found.clear()
        changes[0] += 1

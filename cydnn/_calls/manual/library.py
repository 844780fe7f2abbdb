"""The log's callback, which is a Python function, and the query for kernels' errors."""

from __future__ import annotations

import atexit
import ctypes
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from cydnn._calls import marshal
from cydnn._calls.generated import library as raw
from cydnn._calls.generated import types as t
from cydnn.runtime.errors import ArgumentTypeError

if TYPE_CHECKING:
    from cydnn import Handle

Callback = Callable[[t.cudnnSeverity_t, Any, t.cudnnDebug_t, str], object]

_LEVELS = {
    t.CUDNN_SEV_FATAL: logging.CRITICAL,
    t.CUDNN_SEV_ERROR: logging.ERROR,
    t.CUDNN_SEV_WARNING: logging.WARNING,
    t.CUDNN_SEV_INFO: logging.INFO,
}
_given: tuple[Any, Callback | None] = None, None
_inside = threading.local()
_collecting = threading.RLock()


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)  # type: ignore[untyped-decorator]
def _deliver(severity: int, unused: int, debug: int, message: int) -> None:
    """The one C callback. It is never freed, since another thread may be inside it."""
    udata, function = _given
    if (records := getattr(_inside, "records", None)) is not None:
        udata, function = records, lambda severity, records, debug, text: records.append(text)
    if function is None or getattr(_inside, "now", False):
        return  # what the function's own calls log would never end
    lines = []
    while line := ctypes.string_at(message):  # lines end with a NUL, and the last with two
        lines.append(line.decode(errors="replace"))
        message += len(line) + 1
    details = ctypes.string_at(debug, marshal.item_size(t.cudnnDebug_t))
    _inside.now = True
    try:
        function(
            marshal.as_member(t.cudnnSeverity_t, severity),
            udata,
            marshal.unpack(details, t.cudnnDebug_t)[0],
            "\n".join(lines),
        )
    finally:
        _inside.now = False


_DELIVER = ctypes.cast(_deliver, ctypes.c_void_p).value or 0
# A callback that does nothing, and needs no interpreter.
_IGNORE = ctypes.cast(ctypes.CDLL(None).getpid, ctypes.c_void_p).value or 0


def cudnnSetCallback(mask: int, udata: object, fptr: Callback | None) -> None:
    """Call `fptr(severity, udata, debug, message)` for each record whose severity is in `mask`.

    `udata` is any object. With None for `fptr`, cuDNN writes to its own destination again.
    """
    global _given
    if fptr is not None and not callable(fptr):
        raise ArgumentTypeError(
            f"cudnnSetCallback: fptr: expected a function, not {type(fptr).__name__}"
        )
    raw.cudnnSetCallback(mask, 0, 0 if fptr is None else _DELIVER)
    _given = udata, fptr


def cudnnGetCallback() -> t.cudnnGetCallbackResult:
    """The mask, and the objects that were set. If C code set the callback, its two addresses."""
    found = raw.cudnnGetCallback()
    if found.fptr == _IGNORE:
        return t.cudnnGetCallbackResult(0, None, None)  # type: ignore[arg-type]
    if found.fptr == _DELIVER:
        return t.cudnnGetCallbackResult(found.mask, *_given)  # type: ignore[arg-type]
    return t.cudnnGetCallbackResult(found.mask, found.udata or None, found.fptr or None)  # type: ignore[arg-type]


@contextmanager
def collected() -> Iterator[list[str]]:
    """The warnings and errors that this thread's calls log in the block. The callback is put back."""
    with _collecting:
        before, _inside.records = raw.cudnnGetCallback(), []
        wanted = t.CUDNN_SEV_ERROR_EN | t.CUDNN_SEV_WARNING_EN
        raw.cudnnSetCallback(before.mask | wanted, 0, _DELIVER)
        try:
            yield _inside.records
        finally:
            # Once it has had a callback, cuDNN prints its errors unless it has another.
            raw.cudnnSetCallback(*before[:2], before.fptr or (0 if before.mask else _IGNORE))
            _inside.records = None


@atexit.register
def _stop_delivering() -> None:
    """Other libraries' destructors call cuDNN after the interpreter has gone."""
    if _given[1] is not None and raw.cudnnGetCallback().fptr == _DELIVER:
        cudnnSetCallback(0, None, None)


def enable_logging(level: int | None = logging.WARNING, logger: logging.Logger | None = None) -> None:
    """Send cuDNN's log to Python's `logging`.

    Parameters
    ----------
    level
        The lowest level of the records to send. `logging.INFO` gives every call with its arguments,
        those of other libraries too, and is slow. None stops the log.
    logger
        The logger that gets them, by default the one named "cydnn".
    """
    if level is None:
        return cudnnSetCallback(0, None, None)
    if not isinstance(level, int):
        raise ArgumentTypeError(f"level must be None or one of logging's levels, not {level!r}")
    target = logger or logging.getLogger("cydnn")
    if not target.isEnabledFor(level):
        target.setLevel(level)
    mask = sum(1 << severity for severity, ours in _LEVELS.items() if severity and ours >= level)
    cudnnSetCallback(mask, target, _log)


def _log(severity: t.cudnnSeverity_t, logger: logging.Logger, debug: t.cudnnDebug_t, text: str) -> None:
    logger.log(_LEVELS.get(severity, logging.INFO), "%s", text, extra={"cudnn": debug})


def cudnnQueryRuntimeError(handle: Handle, mode: int, tag: None = None) -> t.cudnnStatus_t:
    """The status that the handle's kernels have left. cuDNN does not use `tag`."""
    if tag is not None:
        raise ArgumentTypeError("cudnnQueryRuntimeError: tag: must be None")
    return raw.cudnnQueryRuntimeError(handle, mode, 0)

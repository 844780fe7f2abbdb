"""Runs a user's program, with all the processes that it starts, and ends it when that is wanted."""

from __future__ import annotations

import enum
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cydnn.cli import outputs
from cydnn.cli.values import InputError

GRACE_SECONDS = 5  # for a program to heed one signal, before it gets a harder one
_POLL_SECONDS = 0.05
_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGKILL


class Ending(enum.Enum):
    """Why a program is no longer running."""

    BY_ITSELF = enum.auto()
    INTERRUPTED = enum.auto()
    STOPPED = enum.auto()


@contextmanager
def _exiting_on(*numbers: signal.Signals) -> Iterator[None]:
    """Turn these signals into SystemExit, so that the program and its log do not outlive us."""
    heeded = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in heeded:
        signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in heeded:
            signal.signal(number, signal.SIG_DFL)


class Program:
    """A command that is running. It has a session of its own, so one signal reaches all of it."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str], to_stderr: bool) -> None:
        self._name = command[0]
        sys.stdout.flush()
        try:
            self._process = subprocess.Popen(
                command,
                env={**os.environ, **variables},
                stdout=2 if to_stderr else None,
                start_new_session=True,
            )
        except OSError as error:
            is_line = len(command) == 1 and " " in self._name
            hint = "; give each word as an argument, since no shell is used" if is_line else ""
            raise InputError(f"{self._name!r} cannot be run: {error.strerror}{hint}") from None

    def wait(self, must_stop: Callable[[], bool]) -> tuple[Ending, int]:
        """Wait until all its processes are gone, and give the cause and the first one's exit status."""
        has_told = False
        try:
            with _exiting_on(signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
                while self._is_running():
                    if must_stop():
                        return Ending.STOPPED, self._end()
                    if self._process.returncode is not None and not has_told:
                        time.sleep(1)  # a helper often ends just after its parent
                        if has_told := self._is_running():
                            outputs.say(f"waiting for what {self._name} left running; Ctrl-C ends it")
                    time.sleep(_POLL_SECONDS)
        except KeyboardInterrupt:
            return Ending.INTERRUPTED, self._end()
        except BaseException:
            self._end()
            raise
        return Ending.BY_ITSELF, self._process.wait()

    def _is_running(self) -> bool:
        """A process that has ended and that nobody has waited for does not count."""
        if self._process.poll() is None:
            return True
        for path in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                state, _, group = path.read_bytes().rpartition(b")")[2].split()[:3]
                if int(group) == self._process.pid and state != b"Z":
                    return True
        return False

    def _end(self) -> int:
        """Send ever harder signals. Another Ctrl-C goes on to the next at once."""
        for number in _SIGNALS:
            with suppress(KeyboardInterrupt, ProcessLookupError):
                if self._is_running():
                    os.killpg(self._process.pid, number)
                deadline = time.monotonic() + GRACE_SECONDS
                while self._is_running() and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
        return self._process.wait()

"""Indices that a kernel found out of range. It notes one in host memory, and the next wait raises.

Each thread has a record of its own, so the error reaches the thread that launched the kernel. Captured
kernels share one. That one, and those of threads that have ended, are raised by any thread that waits.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from contextlib import suppress
from typing import TypeAlias

from cydnn.runtime import devices, driver
from cydnn.runtime.errors import ArrayIndexError

# The reporter's number, or 0; the index; and the size that it had to be below.
_Record = ctypes.c_int64 * 3
_Words: TypeAlias = "ctypes.Array[ctypes.c_int64]"  # a `_Record`
_PORTABLE_AND_MAPPED = 3
# Records are allocated in bulk, since an allocation would spoil another thread's capture.
_RECORDS_AT_ONCE = 1024

_numbers: dict[str, int] = {}
_wordings: dict[str, str] = {}
_OUT_OF_RANGE = (
    "the index {index} is out of range for a size of {size}; it was left out, and what it would have "
    "read counts as 0"
)


def number(name: str) -> int:
    """What a kernel calls itself in a record."""
    return _numbers.setdefault(name, len(_numbers) + 1)


def worded(name: str, wording: str) -> str:
    """The name of a reporter that has its own message, which may use {index} and {size}."""
    _wordings[name] = wording
    return name


class _Pool:
    """A device's records. They are never freed, since a kernel may write to one at any time."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.unused: list[_Words] = []
        self.abandoned: list[_Words] = []  # by threads that have ended
        self.of_graphs = self.take()

    def take(self) -> _Words:
        """A blank record."""
        for source in self.abandoned, self.unused:
            with suppress(IndexError):
                found = source.pop()
                if not found[0]:
                    return found
                source.insert(0, found)
        first, *others = self._allocate()
        self.unused += others
        return first

    def _allocate(self) -> ctypes.Array[_Words]:
        block = _Record * _RECORDS_AT_ONCE
        if self.device == devices.CPU:
            return block()
        size = ctypes.sizeof(block)
        start = int(driver.call(self.device, "cuMemHostAlloc", size, _PORTABLE_AND_MAPPED))
        ctypes.memset(start, 0, size)
        return block.from_address(start)


class _Lease:
    """A thread's record, which goes back to the pool when the thread ends."""

    def __init__(self, pool: _Pool) -> None:
        self.record = pool.take()
        self.address = ctypes.addressof(self.record)
        weakref.finalize(self, pool.abandoned.append, self.record)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.leases: dict[int, _Lease] = {}


_pools: dict[int, _Pool] = {}
_thread = _Thread()


def address(device: int, captured: bool = False) -> int:
    """Where a kernel that this thread launches, or captures, writes its record."""
    lease = _thread.leases.get(device)
    if lease is None:
        pool = _pools.get(device) or _pools.setdefault(device, _Pool(device))
        lease = _thread.leases[device] = _Lease(pool)
    return ctypes.addressof(_pools[device].of_graphs) if captured else lease.address


def record(device: int, name: str, index: int, size: int) -> None:
    """Write a record as a kernel does."""
    _Record.from_address(address(device))[:] = [number(name), int(index), int(size)]


def check(device: int) -> None:
    """Raise, once, if there is a record of this thread's, or one of no thread's."""
    pool = _pools.get(device)
    if pool is None:
        return
    lease = _thread.leases.get(device)
    own = () if lease is None else (lease.record,)
    for found in *own, pool.of_graphs, *pool.abandoned:
        if reporter := found[0]:
            (_, index, size), found[0] = found, 0
            name = next(name for name, n in list(_numbers.items()) if n == reporter)
            place = "" if device == devices.CPU else f"an earlier call of {name} on GPU {device}: "
            wording = _wordings.get(name, _OUT_OF_RANGE)
            raise ArrayIndexError(place + wording.format(index=index, size=size))

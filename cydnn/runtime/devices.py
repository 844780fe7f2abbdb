"""Names devices. Inside cydnn a device is an ordinal, and the reference device is `CPU`."""

from __future__ import annotations

import os
import re
import threading
from functools import cache
from typing import NamedTuple

from cydnn.runtime import driver
from cydnn.runtime.errors import ArgumentError
from cydnn.typing import DeviceLike

CPU = -1
Device = int | str


class _Default(threading.local):
    ordinal: int | None = None  # the class attribute serves threads that never chose


_default = _Default()


class Properties(NamedTuple):
    """What a device is."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    memory: int
    l2_cache: int


class MemoryUsage(NamedTuple):
    """Bytes on a device: in use now, held by the pool, and in use at most since the last reset."""

    used: int
    reserved: int
    peak: int


def _reference_only() -> bool:
    return os.environ.get("CYDNN_DEVICE", "").strip().lower() == "cpu"


def resolve(device: DeviceLike | None) -> int:
    """The ordinal for an int, "cpu", "cuda:1", another library's device, or None (the default)."""
    if device is None:
        if _default.ordinal is not None:
            return _default.ordinal
        try:
            return resolve(os.environ.get("CYDNN_DEVICE", "").strip() or 0)
        except ArgumentError as error:
            raise error._within("CYDNN_DEVICE") from None
    text = str(getattr(device, "device_id", getattr(device, "id", device))).lower()
    if text == "cpu":
        return CPU
    match = re.fullmatch(r"cuda|(?:cuda:)?([0-9]{1,9})", text)
    if not match:
        raise ArgumentError(f"a device is a GPU's number or 'cpu', not {device!r}")
    ordinal = int(match[1] or 0)
    # A whole program on the reference device sees it as its only GPU.
    count = 1 if _reference_only() else _gpus()
    if ordinal >= count:
        raise ArgumentError(f"there is no device {ordinal}: the devices are 0 to {count - 1}")
    return CPU if _reference_only() else ordinal


def public(ordinal: int) -> Device:
    """An ordinal as users write it."""
    return "cpu" if ordinal == CPU else ordinal


def describe(ordinal: int) -> str:
    """An ordinal in a message."""
    return "the reference device (host memory)" if ordinal == CPU else f"GPU {ordinal}"


@cache
def _gpus() -> int:
    return int(driver.call(None, "cuDeviceGetCount"))


def device_count() -> int:
    """The number of GPUs: 0 if there is none or no driver."""
    return 0 if driver.unusable() else _gpus()


def set_device(device: DeviceLike | None) -> None:
    """Set the default device of this thread; on the main thread, of all that have not set one.

    No other library's current device changes.

    Parameters
    ----------
    device
        A GPU's number, any library's device, or "cpu" for the reference device. None goes back to
        `CYDNN_DEVICE`, or GPU 0.
    """
    ordinal = None if device is None else resolve(device)
    if threading.current_thread() is threading.main_thread():
        _Default.ordinal = ordinal
    elif ordinal is None:
        vars(_default).clear()
    else:
        _default.ordinal = ordinal


def get_device() -> Device:
    """The default device: a GPU's number, or "cpu"."""
    return public(resolve(None))


@cache
def attribute(ordinal: int, name: str) -> int:
    """A GPU's CU_DEVICE_ATTRIBUTE_<name>."""
    key = getattr(driver.start().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(driver.call(None, "cuDeviceGetAttribute", key, ordinal))


@cache
def properties(ordinal: int) -> Properties:
    """The name and sizes of a device."""
    if ordinal == CPU:
        return Properties("reference device (NumPy)", (0, 0), 0, 0, 0)
    return Properties(
        driver.call(None, "cuDeviceGetName", 256, ordinal).split(b"\0")[0].decode(),
        (
            attribute(ordinal, "COMPUTE_CAPABILITY_MAJOR"),
            attribute(ordinal, "COMPUTE_CAPABILITY_MINOR"),
        ),
        attribute(ordinal, "MULTIPROCESSOR_COUNT"),
        driver.call(None, "cuDeviceTotalMem", ordinal),
        attribute(ordinal, "L2_CACHE_SIZE"),
    )


def host_memory() -> tuple[int, int]:
    """The free and the total bytes of the host, which are the reference device's."""
    page = os.sysconf("SC_PAGE_SIZE")
    return page * os.sysconf("SC_AVPHYS_PAGES"), page * os.sysconf("SC_PHYS_PAGES")

"""The devices, and the choice among them."""

from __future__ import annotations

import os
from typing import NamedTuple

from cydnn.capi.cuda._arguments import c_function
from cydnn.runtime import devices, driver, memory
from cydnn.runtime.errors import ArgumentError, Error
from cydnn.runtime.layouts import as_int


class cudaMemGetInfoResult(NamedTuple):
    free: int
    total: int


def _on_reference() -> bool:
    try:
        return devices.get_device() == "cpu"
    except Error:
        return False


def cudaGetDeviceCount() -> int:
    """The number of GPUs. While the reference device is the default, it is the only one: device 0."""
    return 1 if _on_reference() else devices.device_count()


@c_function
def cudaGetDevice() -> int:
    """The default device."""
    return max(devices.resolve(None), 0)


@c_function
def cudaSetDevice(device: int) -> None:
    """Choose the device of later handles, arrays, streams and events."""
    if not _on_reference():
        devices.set_device(as_int(device, "device"))
    elif as_int(device, "device"):
        raise ArgumentError(f"there is no device {device}: the reference device is device 0")


@c_function
def cudaDeviceSynchronize() -> None:
    """Wait until all work on the default device is done."""
    memory.synchronize()


@c_function
def cudaMemGetInfo() -> cudaMemGetInfoResult:
    """The free and the total bytes of the default device."""
    if not _on_reference():
        return cudaMemGetInfoResult(*driver.call(devices.resolve(None), "cuMemGetInfo"))
    page = os.sysconf("SC_PAGE_SIZE")
    return cudaMemGetInfoResult(
        page * os.sysconf("SC_AVPHYS_PAGES"), page * os.sysconf("SC_PHYS_PAGES")
    )

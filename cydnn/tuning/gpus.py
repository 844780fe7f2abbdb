"""What the choice of a tiling needs to know of a GPU."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from cydnn.runtime import devices, driver

REGISTERS, SCHEDULERS = 65536, 4  # of a multiprocessor, on every GPU that we support


class Gpu(NamedTuple):
    """`threads` is the most on one multiprocessor, and `shared_memory` the most for one block."""

    capability: tuple[int, int] | None
    multiprocessors: int
    threads: int
    shared_memory: int


SMALLEST = Gpu((7, 5), 40, 1024, 64 << 10)
_REFERENCE = Gpu(None, 4, 2048, 227 << 10)  # it takes any knobs that some GPU does


@cache
def gpu_of(device: int) -> Gpu:
    if device == devices.CPU:
        return _REFERENCE

    def attribute(name: str) -> int:
        key = getattr(driver.start().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(driver.call(None, "cuDeviceGetAttribute", key, device))

    properties = devices.properties(device)
    return Gpu(
        properties.capability,
        properties.multiprocessors,
        attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
    )

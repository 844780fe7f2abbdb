"""Device memory on a GPU that has no memory pools, as many virtual GPUs have none.

Such memory cannot be freed in a stream's order, so `memory` frees it after a wait for the device.
"""

from __future__ import annotations

from collections import defaultdict

from cydnn.runtime import driver
from cydnn.runtime.errors import CudaError, OutOfMemoryError

_PEER_ACCESS_AS_ASKED = 704, 705  # the driver's statuses for "already enabled" and "not enabled"

# For each GPU, the bytes of each block by its address.
_blocks: defaultdict[int, dict[int, int]] = defaultdict(dict)


def allocate(device: int, nbytes: int) -> int:
    """The address of a new block, or 0 if there is no room."""
    try:
        address = int(driver.call(device, "cuMemAlloc", nbytes))
    except OutOfMemoryError:
        return 0
    _blocks[device][address] = nbytes
    return address


def free(device: int, address: int) -> None:
    """Free a block that no work uses any more."""
    del _blocks[device][address]
    driver.call(device, "cuMemFree", address)


def held_bytes(device: int) -> int:
    """The bytes that are allocated and not yet freed."""
    return sum(_blocks[device].values())


def set_access(device: int, peer: int, enabled: bool) -> None:
    """Let `device` address the memory of `peer`, other libraries' too, or stop that."""
    try:
        if enabled:
            driver.call(device, "cuCtxEnablePeerAccess", driver.context(peer), 0)
        else:
            driver.call(device, "cuCtxDisablePeerAccess", driver.context(peer))
    except CudaError as error:
        if error.status not in _PEER_ACCESS_AS_ASKED:
            raise

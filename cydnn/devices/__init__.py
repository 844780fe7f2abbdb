"""Utilities for devices and their memory. `cuda.core.Device` has a GPU's properties.

Where their own text does not say otherwise, the names here share these parameters:

device
    A GPU's number, any library's device, or "cpu". By default it is the default device.
"""

from cydnn.devices._memory_test import MemoryReport, check_memory
from cydnn.devices._peers import copy, set_peer_access
from cydnn.runtime.dry_runs import DryRun
from cydnn.runtime.memory import dry_run, reset_peak_memory

__all__ = [
    "DryRun",
    "MemoryReport",
    "check_memory",
    "copy",
    "dry_run",
    "reset_peak_memory",
    "set_peer_access",
]

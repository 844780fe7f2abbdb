"""`cuda.bindings.driver` on a driver that is older than the bindings.

The bindings for CUDA 13 call only the newest form of each function, and raise if the driver lacks
it. Every driver exports the first form under the plain name, so that is called here instead.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_float, c_int, c_uint64, c_void_p
from types import ModuleType
from typing import NoReturn

from cydnn.runtime.errors import LibraryError

# From this CUDA version on, the driver has every form that the bindings call for us.
COMPLETE = 12080
_NAMES_KERNELS = 12030


class OldBindings:
    """The bindings, with other functions in place of those that the driver is too old for."""

    def __init__(self, bindings: ModuleType, address_of: Callable[[str], int], version: int) -> None:
        self._bindings = bindings
        elapsed_time = ctypes.CFUNCTYPE(c_int, POINTER(c_float), c_void_p, c_void_p)
        capture_info = ctypes.CFUNCTYPE(c_int, c_void_p, POINTER(c_int), POINTER(c_uint64))
        self._elapsed_time = elapsed_time(address_of("cuEventElapsedTime"))
        self._capture_info = capture_info(address_of("cuStreamGetCaptureInfo"))
        if version < _NAMES_KERNELS:
            self.cuFuncGetName = self.cuKernelGetName = _no_name

    def __getattr__(self, name: str) -> object:
        return getattr(self._bindings, name)

    def cuEventElapsedTime(self, start: int, end: int) -> tuple[int, float]:
        """The status and the milliseconds. The second form came with CUDA 12.8."""
        milliseconds = c_float()
        return self._elapsed_time(milliseconds, start, end), milliseconds.value

    def cuStreamGetCaptureInfo(self, stream: int) -> tuple[int, int, int]:
        """The status, the capture's state and its number. The third form came with CUDA 12.3."""
        state, number = c_int(), c_uint64()
        return self._capture_info(stream, state, number), state.value, number.value


def _no_name(kernel: object) -> NoReturn:
    raise LibraryError("the names of kernels need driver 545 or later, which is for CUDA 12.3")

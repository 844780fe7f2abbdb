"""The devices, and the choice among them."""

from __future__ import annotations

from typing import NamedTuple

from cydnn._calls.generated.cudart import cudaError_t, cudaLimit
from cydnn.capi.cuda._arguments import (
    c_function,
    count_of,
    last_error,
    member_of,
    on_reference,
    ordinal_of,
)
from cydnn.runtime import devices, driver, graphs, memory
from cydnn.runtime.errors import ArgumentError, StateError

cudaDeviceScheduleAuto, cudaDeviceScheduleSpin, cudaDeviceScheduleYield = 0, 1, 2
cudaDeviceScheduleBlockingSync = cudaDeviceBlockingSync = 4
cudaDeviceScheduleMask, cudaDeviceMapHost, cudaDeviceLmemResizeToMax = 7, 8, 16

# The reference device only remembers these.
_reference_settings: dict[object, int] = {
    "flags": cudaDeviceScheduleAuto,
    cudaLimit.cudaLimitStackSize: 1 << 10,
    cudaLimit.cudaLimitPrintfFifoSize: 1 << 20,
    cudaLimit.cudaLimitMallocHeapSize: 8 << 20,
}


class cudaMemGetInfoResult(NamedTuple):
    free: int
    total: int


def cudaGetDeviceCount() -> int:
    """The number of GPUs. While the reference device is the default, it is the only one: device 0."""
    return 1 if on_reference() else devices.device_count()


@c_function
def cudaGetDevice() -> int:
    """The default device."""
    return max(devices.resolve(None), 0)


@c_function
def cudaSetDevice(device: int) -> None:
    """Choose the device of later handles, arrays, streams and events."""
    ordinal = ordinal_of(device)
    if ordinal != devices.CPU:
        devices.set_device(ordinal)


@c_function
def cudaDeviceSynchronize() -> None:
    """Wait until all work on the default device is done."""
    memory.synchronize()


@c_function
def cudaMemGetInfo() -> cudaMemGetInfoResult:
    """The free and the total bytes of the default device."""
    if not on_reference():
        return cudaMemGetInfoResult(*driver.call(devices.resolve(None), "cuMemGetInfo"))
    return cudaMemGetInfoResult(*devices.host_memory())


cudaThreadSynchronize = cudaDeviceSynchronize


@c_function
def cudaDeviceReset() -> None:
    """Wait for the default device, hand back the memory that no array uses, and clear the last error.

    Every library of the process shares the context, so it stays, with all arrays, streams and handles.
    """
    if graphs.open_captures:
        raise StateError("a graph is being captured; end the capture first")
    memory.release_memory()
    last_error.status = cudaError_t.cudaSuccess


@c_function
def cudaSetDeviceFlags(flags: int) -> None:
    """Choose by `flags` how threads wait for the default device. It holds for other libraries too."""
    ordinal, flags = devices.resolve(None), count_of(flags, "flags", most=0xFF) & ~cudaDeviceMapHost
    if flags & cudaDeviceScheduleMask not in (0, 1, 2, 4):
        raise ArgumentError(f"flags is {flags}, which has more than one cudaDeviceSchedule… constant")
    if ordinal == devices.CPU:
        _reference_settings["flags"] = flags
    else:
        driver.call(None, "cuDevicePrimaryCtxSetFlags", ordinal, flags)


@c_function
def cudaGetDeviceFlags() -> int:
    """The flags of the default device. As in C, `cudaDeviceMapHost` is always among them."""
    ordinal = devices.resolve(None)
    if ordinal == devices.CPU:
        return _reference_settings["flags"] | cudaDeviceMapHost
    return int(driver.call(None, "cuDevicePrimaryCtxGetState", ordinal)[0]) | cudaDeviceMapHost


@c_function
def cudaDeviceSetLimit(limit: int, value: int) -> None:
    """Set `limit`, a `cudaLimit` of the default device, to `value` bytes, for other libraries too."""
    ordinal, limit = devices.resolve(None), member_of(limit, cudaLimit, "limit")
    value = count_of(value, "value")
    if ordinal == devices.CPU:
        _reference_settings[limit] = value
    else:
        driver.call(ordinal, "cuCtxSetLimit", driver.start().CUlimit(int(limit)), value)


@c_function
def cudaDeviceGetLimit(limit: int) -> int:
    """The bytes of `limit`, a `cudaLimit` of the default device."""
    ordinal, limit = devices.resolve(None), member_of(limit, cudaLimit, "limit")
    if ordinal == devices.CPU:
        return _reference_settings[limit]
    return int(driver.call(ordinal, "cuCtxGetLimit", driver.start().CUlimit(int(limit))))


def _on_gpu(function: str) -> None:
    if not on_reference():
        driver.call(devices.resolve(None), function)


@c_function
def cudaProfilerStart() -> None:
    """Let a profiler that waits for this call begin to collect."""
    _on_gpu("cuProfilerStart")


@c_function
def cudaProfilerStop() -> None:
    """Let a profiler stop collecting."""
    _on_gpu("cuProfilerStop")

"""The other allocations: in a stream's order, with a pitch, and page-locked on the host."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cydnn._calls.generated.cudart import cudaError_t
from cydnn.capi.cuda._arguments import c_function, count_of, of_type, stream_for
from cydnn.capi.cuda._memory import _elements, cudaFree, cudaMalloc
from cydnn.runtime import arrays, devices, driver
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.enqueue import enqueue
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, CudaError
from cydnn.runtime.layouts import Layout
from cydnn.runtime.regions import region
from cydnn.typing import DTypeLike, StreamLike

cudaHostAllocDefault, cudaHostAllocPortable, cudaHostAllocMapped = 0, 1, 2
cudaHostAllocWriteCombined = 4
cudaHostRegisterDefault, cudaHostRegisterPortable, cudaHostRegisterMapped = 0, 1, 2
cudaHostRegisterReadOnly = 8

_PITCH_ALIGNMENT = 512
# By address, each array that `cudaHostRegister` locked, with its device. It must outlive the lock.
_registered: dict[int, tuple[np.ndarray[Any, Any], int]] = {}


class cudaMallocPitchResult(NamedTuple):
    devPtr: DeviceArray
    pitch: int


@c_function
def cudaMallocAsync(
    size: int, hStream: StreamLike | None, dtype: DTypeLike | None = None
) -> DeviceArray:
    """`cudaMalloc(size, dtype)`, in the order of the stream `hStream`."""
    memory = arrays.empty(*_elements(size, dtype), stream=stream_for(hStream))
    return memory if dtype is None else memory.as_pointer()


@c_function
def cudaFreeAsync(devPtr: DeviceArray | int | None, hStream: StreamLike | None) -> None:
    """Free `devPtr` after the work that is now on `hStream`, and after its other uses."""
    stream = stream_for(hStream, devPtr)
    if stream.is_capturing:
        return  # the graph keeps the memory for its launches, and lets go of it when it is destroyed
    if isinstance(devPtr, DeviceArray):
        enqueue(stream, [region("devPtr", devPtr, 0, True)], lambda: None)
    cudaFree(devPtr)


@c_function
def cudaMallocPitch(width: int, height: int, dtype: DTypeLike | None = None) -> cudaMallocPitchResult:
    """`height` rows of `width` bytes, which begin `pitch` apart. `dtype` is as for `cudaMalloc`."""
    pitch = -(-count_of(width, "width") // _PITCH_ALIGNMENT) * _PITCH_ALIGNMENT
    return cudaMallocPitchResult(cudaMalloc(pitch * count_of(height, "height"), dtype), pitch)


@c_function
def cudaHostAlloc(size: int, flags: int, dtype: DTypeLike | None = None) -> np.ndarray[Any, Any]:
    """`size` page-locked bytes, as a NumPy array of `dtype`, or else of uint8.

    The memory is portable and mapped whatever `flags` says, and never write-combined.
    """
    count_of(flags, "flags", most=7)
    return arrays.empty_pinned(*_elements(size, dtype))


def _host_block(array: object, name: str) -> np.ndarray[Any, Any]:
    block = of_type(array, np.ndarray, name)
    if block.dtype.hasobject:
        raise ArgumentTypeError(f"{name}: an array of Python objects has no bytes for a device")
    if not block.flags.forc:
        raise ArgumentError(f"{name}: the array is not one dense block")
    return block


@c_function
def cudaHostRegister(ptr: np.ndarray[Any, Any], size: int, flags: int) -> None:
    """Page-lock the first `size` bytes of the NumPy array `ptr`, and keep it until that ends.

    `flags` is a union of the `cudaHostRegister…` constants.
    """
    address, device = _host_block(ptr, "ptr").ctypes.data, devices.resolve(None)
    size, flags = count_of(size, "size", 1, ptr.nbytes), count_of(flags, "flags", most=15)
    if address in _registered:
        status = int(cudaError_t.cudaErrorHostMemoryAlreadyRegistered)
        raise CudaError("ptr: the memory is registered already", status)
    if device != devices.CPU:
        driver.call(device, "cuMemHostRegister", address, size, flags)
    _registered[address] = ptr, device


@c_function
def cudaHostUnregister(ptr: np.ndarray[Any, Any]) -> None:
    """Unlock the array `ptr` that `cudaHostRegister` locked."""
    address = _host_block(ptr, "ptr").ctypes.data
    if address not in _registered:
        status = int(cudaError_t.cudaErrorHostMemoryNotRegistered)
        raise CudaError("ptr: the memory is not registered", status)
    _, device = _registered[address]
    if device != devices.CPU:
        driver.call(device, "cuMemHostUnregister", address)
    del _registered[address]


@c_function
def cudaHostGetDevicePointer(pHost: np.ndarray[Any, Any], flags: int = 0) -> DeviceArray:
    """The page-locked array `pHost` as a flat array on the device, of the same type. `flags` is 0.

    As in C, wait for the device before the host touches the memory, or drops it.
    """
    count_of(flags, "flags", most=0)
    address, device = _host_block(pHost, "pHost").ctypes.data, devices.resolve(None)
    if not pHost.flags.writeable:
        raise ArgumentError("pHost: the array is read-only")
    if device != devices.CPU:
        address = int(driver.call(device, "cuMemHostGetDevicePointer", address, 0))
    layout = Layout.packed(as_dtype(pHost.dtype), (pHost.size,))
    return arrays.array_at(address, layout, device, pHost)

"""Access and copies between devices."""

from __future__ import annotations

from cydnn._calls.generated.cudart import cudaError_t
from cydnn.capi.cuda._arguments import c_function, count_of, of_type, ordinal_of, stream_for
from cydnn.capi.cuda._memory import cudaMemcpyAsync, cudaMemcpyDeviceToDevice
from cydnn.runtime import arrays, blocks, copies, devices, driver, memory
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.errors import ArgumentError, CudaError
from cydnn.runtime.layouts import Layout
from cydnn.runtime.regions import region
from cydnn.typing import StreamLike

_enabled: set[tuple[int, int]] = set()  # each device with a peer that it was given access to


@c_function
def cudaDeviceCanAccessPeer(device: int, peerDevice: int) -> int:
    """1 if `device` can address the memory of `peerDevice`, another device, and else 0."""
    ours, theirs = ordinal_of(device), ordinal_of(peerDevice, "peerDevice")
    return 0 if ours == theirs else int(driver.call(None, "cuDeviceCanAccessPeer", ours, theirs))


@c_function
def cudaDeviceEnablePeerAccess(peerDevice: int, flags: int) -> None:
    """Let the default device address cydnn's memory on `peerDevice`. `flags` is 0."""
    count_of(flags, "flags", most=0)
    pair = devices.resolve(None), ordinal_of(peerDevice, "peerDevice")
    if pair[0] == pair[1] or not driver.call(None, "cuDeviceCanAccessPeer", *pair):
        status = int(cudaError_t.cudaErrorInvalidDevice)
        raise CudaError(f"device {peerDevice} is no peer of the default device", status)
    if pair in _enabled:
        status = int(cudaError_t.cudaErrorPeerAccessAlreadyEnabled)
        raise CudaError(f"access to device {peerDevice} is enabled already", status)
    memory.set_pool_access(*pair, True)
    _enabled.add(pair)


@c_function
def cudaDeviceDisablePeerAccess(peerDevice: int) -> None:
    """Undo `cudaDeviceEnablePeerAccess` for `peerDevice`."""
    pair = devices.resolve(None), ordinal_of(peerDevice, "peerDevice")
    if pair not in _enabled:
        status = int(cudaError_t.cudaErrorPeerAccessNotEnabled)
        raise CudaError(f"access to device {peerDevice} is not enabled", status)
    memory.set_pool_access(*pair, False)
    _enabled.remove(pair)


def _bytes_on(device: int, name: str, array: DeviceArray, count: int) -> DeviceArray:
    """The first `count` bytes of an array that must be on the device with this number."""
    ordinal = ordinal_of(device, f"{name}Device")
    if of_type(array, DeviceArray, name).device != devices.public(ordinal):
        raise ArgumentError(f"{name} is on device {array.device}, and {name}Device is {device}")
    address = region(name, array, count, name == "dst").address
    return arrays.array_at(address, Layout.packed("uint8", (count,)), ordinal, array)


def _copy(
    dst: DeviceArray,
    dstDevice: int,
    src: DeviceArray,
    srcDevice: int,
    count: int,
    stream: StreamLike | None,
) -> None:
    """Enqueue the copy. The stream may be of either device."""
    count = count_of(count, "count")
    target, source = _bytes_on(dstDevice, "dst", dst, count), _bytes_on(srcDevice, "src", src, count)
    blocks.check_types(dst, src)
    queue = stream_for(stream, target)
    if target.device == source.device:
        cudaMemcpyAsync(target, source, target.nbytes, cudaMemcpyDeviceToDevice, queue)
    elif queue.device == source.device:
        copies.between(target, source, stream_for(None, target), queue)
    else:
        copies.between(target, source, queue, stream_for(None, source))


@c_function
def cudaMemcpyPeerAsync(
    dst: DeviceArray,
    dstDevice: int,
    src: DeviceArray,
    srcDevice: int,
    count: int,
    stream: StreamLike | None = None,
) -> None:
    """Enqueue on `stream` a copy of `count` bytes from `src` on `srcDevice` to `dst` on `dstDevice`."""
    _copy(dst, dstDevice, src, srcDevice, count, stream)


@c_function
def cudaMemcpyPeer(
    dst: DeviceArray, dstDevice: int, src: DeviceArray, srcDevice: int, count: int
) -> None:
    """`cudaMemcpyPeerAsync` on the default stream of `dstDevice`."""
    _copy(dst, dstDevice, src, srcDevice, count, None)

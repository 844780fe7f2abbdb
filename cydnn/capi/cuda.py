"""The CUDA runtime calls that cuDNN programs use. They work on the reference device too.

A pointer on the device is an array, and one on the host is a NumPy array or any other buffer.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

import numpy as np

from cydnn._calls.families.common import check_member
from cydnn._calls.marshal import CEnum
from cydnn.runtime import arrays, blocks, devices, driver, memory
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, Error, RangeError, StateError
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import Layout, as_int
from cydnn.runtime.streams import Event, Stream
from cydnn.typing import Buffer, StreamLike

_P = ParamSpec("_P")
_R = TypeVar("_R")
_T = TypeVar("_T")
_Pointer: TypeAlias = Buffer | bytes | bytearray | memoryview  # on the device, or on the host


class cudaMemcpyKind(CEnum):
    cudaMemcpyHostToHost = 0
    cudaMemcpyHostToDevice = 1
    cudaMemcpyDeviceToHost = 2
    cudaMemcpyDeviceToDevice = 3
    cudaMemcpyDefault = 4


(
    cudaMemcpyHostToHost,
    cudaMemcpyHostToDevice,
    cudaMemcpyDeviceToHost,
    cudaMemcpyDeviceToDevice,
    cudaMemcpyDefault,
) = cudaMemcpyKind
cudaStreamDefault, cudaStreamNonBlocking = 0, 1
cudaEventDefault, cudaEventBlockingSync, cudaEventDisableTiming = 0, 1, 2
cudaStream_t, cudaEvent_t = Stream, Event


class cudaMemGetInfoResult(NamedTuple):
    free: int
    total: int


def _named(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Put the function's name in front of its errors."""

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return function(*args, **kwargs)
        except Error as error:
            raise error._within(function.__name__) from None

    return call


def _count(value: int, name: str, least: int = 0, most: int = (1 << 59) - 1) -> int:
    if not least <= as_int(value, name) <= most:
        raise RangeError(f"{name} must be from {least} to {most}, not {value}")
    return int(value)


def _of_type(value: object, cls: type[_T], name: str) -> _T:
    if not isinstance(value, cls):
        raise ArgumentTypeError(f"{name}: expected a cydnn.{cls.__name__}, not {type(value).__name__}")
    return value


def _stream_for(stream: StreamLike | None, *buffers: object) -> Stream:
    """The stream given; or for None and 0, the default stream of the buffers' device."""
    if stream is not None and not (isinstance(stream, int) and stream == 0):
        return Stream.from_handle(stream)
    ours = (buffer.device for buffer in buffers if isinstance(buffer, DeviceArray))
    return Stream.from_handle(None, next(ours, None))


@_named
def cudaMalloc(size: int) -> DeviceArray:
    """`size` bytes, as an array of uint8. `ptr[n:]` is C's `(char*) ptr + n`."""
    return arrays.empty(_count(size, "size"), "uint8")


@_named
def cudaFree(devPtr: DeviceArray | int | None) -> None:
    """Free the memory after the work already enqueued. Dropping the array does the same."""
    if devPtr is not None and not (type(devPtr) is int and devPtr == 0):
        devPtr = _of_type(devPtr, DeviceArray, "devPtr")
        if devPtr.closed:
            raise StateError("devPtr: the memory has been freed already")
        if not devPtr._begins_its_memory:
            raise ArgumentError("devPtr: it points into an allocation, and not to its start")
        devPtr.close()


@_named
def cudaMallocHost(size: int) -> np.ndarray[Any, Any]:
    """`size` page-locked bytes, as a NumPy array of uint8."""
    return arrays.empty_pinned(_count(size, "size"), "uint8")


def cudaFreeHost(ptr: np.ndarray[Any, Any] | None) -> None:
    """Nothing: page-locked memory goes with the last array that refers to it."""


def _copy(
    dst: _Pointer, src: _Pointer, count: int, kind: int, stream: StreamLike | None, blocking: bool
) -> None:
    check_member("kind", as_int(kind, "kind"), cudaMemcpyKind)
    for name, buffer, on_device in ("dst", dst, kind & 1), ("src", src, kind & 2):
        on_host = blocks.host_view(buffer) is not None
        if kind != cudaMemcpyDefault and type(buffer) is not int and on_host == bool(on_device):
            where = "on the device" if on_device else "on the host: a NumPy array, or another buffer"
            raise ArgumentError(
                f"{name} is a {type(buffer).__name__}, and {cudaMemcpyKind(kind)!r} needs memory "
                f"{where}"
            )
    blocks.copy_bytes(
        dst, src, _count(count, "count"), _stream_for(stream, dst, src), blocking=blocking
    )


@_named
def cudaMemcpy(dst: _Pointer, src: _Pointer, count: int, kind: int) -> None:
    """Copy `count` bytes, and wait until that is done."""
    _copy(dst, src, count, kind, None, True)


@_named
def cudaMemcpyAsync(
    dst: _Pointer, src: _Pointer, count: int, kind: int, stream: StreamLike | None = None
) -> None:
    """Enqueue a copy of `count` bytes. The arrays are kept alive until it is done."""
    _copy(dst, src, count, kind, stream, False)


def _set(devPtr: Buffer, value: int, count: int, stream: StreamLike | None) -> None:
    if blocks.host_view(devPtr) is not None:
        raise ArgumentTypeError("devPtr: expected an array on the device, not one on the host")
    byte = _count(value, "value", -(1 << 31), (1 << 32) - 1) & 0xFF
    blocks.set_bytes(devPtr, byte, _count(count, "count"), _stream_for(stream, devPtr))


@_named
def cudaMemset(devPtr: Buffer, value: int, count: int) -> None:
    """Set each of `count` bytes to the low byte of `value`, on the default stream."""
    _set(devPtr, value, count, None)


@_named
def cudaMemsetAsync(devPtr: Buffer, value: int, count: int, stream: StreamLike | None = None) -> None:
    """Set each of `count` bytes to the low byte of `value`."""
    _set(devPtr, value, count, stream)


def _on_reference() -> bool:
    try:
        return devices.get_device() == "cpu"
    except Error:
        return False


def cudaGetDeviceCount() -> int:
    """The number of GPUs. While the reference device is the default, it is the only one: device 0."""
    return 1 if _on_reference() else devices.device_count()


@_named
def cudaGetDevice() -> int:
    """The default device."""
    return max(devices.resolve(None), 0)


@_named
def cudaSetDevice(device: int) -> None:
    """Choose the device of later handles, arrays, streams and events."""
    if not _on_reference():
        devices.set_device(as_int(device, "device"))
    elif as_int(device, "device"):
        raise ArgumentError(f"there is no device {device}: the reference device is device 0")


@_named
def cudaDeviceSynchronize() -> None:
    """Wait until all work on the default device is done."""
    memory.synchronize()


@_named
def cudaMemGetInfo() -> cudaMemGetInfoResult:
    """The free and the total bytes of the default device."""
    if not _on_reference():
        return cudaMemGetInfoResult(*driver.call(devices.resolve(None), "cuMemGetInfo"))
    page = os.sysconf("SC_PAGE_SIZE")
    return cudaMemGetInfoResult(
        page * os.sysconf("SC_AVPHYS_PAGES"), page * os.sysconf("SC_PHYS_PAGES")
    )


def cudaStreamCreate() -> Stream:
    """A stream that takes turns with the default stream."""
    return cudaStreamCreateWithFlags(cudaStreamDefault)


@_named
def cudaStreamCreateWithFlags(flags: int) -> Stream:
    """A stream; with `cudaStreamNonBlocking`, one that does not wait for the default stream."""
    return Stream(blocking=_count(flags, "flags", most=1) == cudaStreamDefault)


@_named
def cudaStreamDestroy(stream: Stream) -> None:
    """Refuse new uses of a stream. Its work goes on."""
    _of_type(stream, Stream, "stream").close()


@_named
def cudaStreamSynchronize(stream: StreamLike | None) -> None:
    """Wait until all work on a stream is done."""
    _stream_for(stream).synchronize()


@_named
def cudaStreamWaitEvent(stream: StreamLike | None, event: Event, flags: int = 0) -> None:
    """Make later work on a stream wait for an event."""
    _count(flags, "flags", most=0)
    _stream_for(stream).wait(_of_type(event, Event, "event"))


def cudaEventCreate() -> Event:
    """An event that can be timed."""
    return cudaEventCreateWithFlags(cudaEventDefault)


@_named
def cudaEventCreateWithFlags(flags: int) -> Event:
    """An event; with `cudaEventDisableTiming`, one that can only be waited for."""
    return Event(timing=not _count(flags, "flags", most=3) & cudaEventDisableTiming)


@_named
def cudaEventDestroy(event: Event) -> None:
    """Refuse new uses of an event."""
    _of_type(event, Event, "event").close()


@_named
def cudaEventRecord(event: Event, stream: StreamLike | None = None) -> None:
    """Place an event after all that is now on a stream."""
    _of_type(event, Event, "event").record(stream)


@_named
def cudaEventQuery(event: Event) -> bool:
    """Whether the work before an event is done. C tells that by its status."""
    return _of_type(event, Event, "event").done


@_named
def cudaEventSynchronize(event: Event) -> None:
    """Wait until the work before an event is done."""
    _of_type(event, Event, "event").synchronize()


@_named
def cudaEventElapsedTime(start: Event, end: Event) -> float:
    """The milliseconds between two events. It waits for both."""
    return 1000 * _of_type(end, Event, "end").seconds_since(start)


def _check_span(name: str, buffer: _Pointer, nbytes: int) -> None:
    """Refuse a short array before the host is asked for that much. A plain int is unchecked."""
    if type(buffer) is not int:
        host = blocks.host_view(buffer)
        available = (locate(buffer)[1] if host is None else host).nbytes
        if available < nbytes:
            raise ArgumentError(f"the {name} has {available} bytes, and the copy spans {nbytes}")


def _copy_columns(
    rows: int, cols: int, elemSize: int, src: _Pointer, lds: int, dst: _Pointer, ldd: int, kind: int
) -> None:
    """Copy a column-major matrix between the host and the device, and leave the gaps as they are."""
    rows, cols = _count(rows, "the number of rows"), _count(cols, "the number of columns")
    elemSize = _count(elemSize, "elemSize", 1)
    height = rows * elemSize
    if not height * cols:
        return
    steps = [_count(ld, "a leading dimension or increment", rows) * elemSize for ld in (lds, ldd)]
    source, target = (Layout(np.dtype("uint8"), (cols, height), (step, 1)) for step in steps)
    if source.dense and target.dense:
        return _copy(dst, src, source.nbytes, kind, None, True)
    # Whole spans go through the host, which costs two more copies and needs no kernel.
    _copy(dst, src, 0, kind, None, True)
    for name, buffer, layout in ("source", src, source), ("destination", dst, target):
        _check_span(name, buffer, layout.nbytes)
    spans = [np.empty(layout.nbytes, np.uint8) for layout in (source, target)]
    for span, buffer in zip(spans, (src, dst), strict=True):
        _copy(span, buffer, span.nbytes, cudaMemcpyDefault, None, True)
    target.at(spans[1].ctypes.data)[...] = source.at(spans[0].ctypes.data)
    _copy(dst, spans[1], target.nbytes, cudaMemcpyDefault, None, True)


@_named
def cublasSetVector(
    n: int, elemSize: int, x: _Pointer, incx: int, devicePtr: Buffer, incy: int
) -> None:
    """Copy `n` elements to the device, from every `incx`-th to every `incy`-th."""
    _copy_columns(1, n, elemSize, x, incx, devicePtr, incy, cudaMemcpyHostToDevice)


@_named
def cublasGetVector(n: int, elemSize: int, x: _Pointer, incx: int, y: _Pointer, incy: int) -> None:
    """Copy `n` elements to the host, from every `incx`-th to every `incy`-th."""
    _copy_columns(1, n, elemSize, x, incx, y, incy, cudaMemcpyDeviceToHost)


@_named
def cublasSetMatrix(
    rows: int, cols: int, elemSize: int, A: _Pointer, lda: int, B: _Pointer, ldb: int
) -> None:
    """Copy the column-major matrix `A` on the host to `B` on the device."""
    _copy_columns(rows, cols, elemSize, A, lda, B, ldb, cudaMemcpyHostToDevice)


@_named
def cublasGetMatrix(
    rows: int, cols: int, elemSize: int, A: _Pointer, lda: int, B: _Pointer, ldb: int
) -> None:
    """Copy the column-major matrix `A` on the device to `B` on the host."""
    _copy_columns(rows, cols, elemSize, A, lda, B, ldb, cudaMemcpyDeviceToHost)

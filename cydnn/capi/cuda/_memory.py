"""Allocations and copies.

A pointer on the device is an array, and one on the host is a NumPy array or any other buffer.
"""

from __future__ import annotations

from ctypes import c_void_p
from typing import Any, TypeAlias

import numpy as np

from cydnn._calls.families.common import check_member
from cydnn._calls.marshal import CEnum
from cydnn.capi.cuda._arguments import c_function, count_of, of_type, recorded_whole, stream_for
from cydnn.runtime import arrays, blocks
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.c_values import is_null, plain_int
from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, StateError
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import Layout, as_int
from cydnn.typing import Buffer, DTypeLike, StreamLike

_Pointer: TypeAlias = Buffer | bytes | bytearray | memoryview | None  # on the device, or on the host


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


def _elements(size: int, dtype: DTypeLike | None) -> tuple[int, np.dtype[Any]]:
    """The count and the type of the elements that cover `size` bytes."""
    element = as_dtype("uint8" if dtype is None else dtype)
    return -(-count_of(size, "size") // element.itemsize), element


@c_function
def cudaMalloc(size: int, dtype: DTypeLike | None = None) -> DeviceArray:
    """Allocate memory on the device.

    `size` counts bytes. With `dtype`, the result is a typed pointer: `p + n` counts elements, as in
    C, and calls and copies check its type. Without it, the result is an array of uint8.
    """
    memory = arrays.empty(*_elements(size, dtype))
    return memory if dtype is None else memory.as_pointer()


@c_function
def cudaFree(devPtr: DeviceArray | int | c_void_p | None) -> None:
    """Free the memory after the work already enqueued. Dropping the array does the same."""
    if not is_null(devPtr):
        devPtr = of_type(devPtr, DeviceArray, "devPtr")
        if devPtr.closed:
            raise StateError("devPtr: the memory has been freed already")
        if not devPtr._begins_its_memory:
            raise ArgumentError("devPtr: it points into an allocation, and not to its start")
        devPtr.close()


@c_function
def cudaMallocHost(size: int, dtype: DTypeLike | None = None) -> np.ndarray[Any, Any]:
    """`size` page-locked bytes, as a NumPy array of `dtype`, or else of uint8."""
    return arrays.empty_pinned(*_elements(size, dtype))


def cudaFreeHost(ptr: np.ndarray[Any, Any] | None) -> None:
    """Nothing: page-locked memory goes with the last array that refers to it."""


def _copy(
    dst: _Pointer, src: _Pointer, count: int, kind: int, stream: StreamLike | None, blocking: bool
) -> None:
    kind = as_int(plain_int(kind), "kind")
    check_member("kind", kind, cudaMemcpyKind)
    for name, buffer, on_device in ("dst", dst, kind & 1), ("src", src, kind & 2):
        on_host = blocks.host_view(buffer) is not None
        if kind != cudaMemcpyDefault and not blocks.is_address(buffer) and on_host == bool(on_device):
            where = "on the device" if on_device else "on the host: a NumPy array, or another buffer"
            raise ArgumentError(
                f"{name} is a {type(buffer).__name__}, and {cudaMemcpyKind(kind)!r} needs memory "
                f"{where}"
            )
    blocks.copy_bytes(
        dst, src, count_of(count, "count"), stream_for(stream, dst, src), blocking=blocking
    )


@c_function
def cudaMemcpy(dst: _Pointer, src: _Pointer, count: int, kind: int) -> None:
    """Copy `count` bytes, and wait until that is done."""
    _copy(dst, src, count, kind, None, True)


@c_function
@recorded_whole
def cudaMemcpyAsync(
    dst: _Pointer, src: _Pointer, count: int, kind: int, stream: StreamLike | None = None
) -> None:
    """Enqueue a copy of `count` bytes. The arrays are kept alive until it is done."""
    _copy(dst, src, count, kind, stream, False)


def _set(devPtr: Buffer | None, value: int, count: int, stream: StreamLike | None) -> None:
    if blocks.host_view(devPtr) is not None:
        raise ArgumentTypeError("devPtr: expected an array on the device, not one on the host")
    byte = count_of(value, "value", -(1 << 31), (1 << 32) - 1) & 0xFF
    blocks.set_bytes(devPtr, byte, count_of(count, "count"), stream_for(stream, devPtr))


@c_function
def cudaMemset(devPtr: Buffer | None, value: int, count: int) -> None:
    """Set each of `count` bytes to the low byte of `value`, on the default stream."""
    _set(devPtr, value, count, None)


@c_function
@recorded_whole
def cudaMemsetAsync(
    devPtr: Buffer | None, value: int, count: int, stream: StreamLike | None = None
) -> None:
    """Set each of `count` bytes to the low byte of `value`."""
    _set(devPtr, value, count, stream)


def _check_span(name: str, buffer: _Pointer, nbytes: int) -> None:
    """Refuse a short array before the host is asked for that much. An address is unchecked."""
    if not blocks.is_address(buffer):
        host = blocks.host_view(buffer)
        available = (locate(buffer)[1] if host is None else host).nbytes
        if available < nbytes:
            raise ArgumentError(f"the {name} has {available} bytes, and the copy spans {nbytes}")


def _copy_columns(
    rows: int, cols: int, elemSize: int, src: _Pointer, lds: int, dst: _Pointer, ldd: int, kind: int
) -> None:
    """Copy a column-major matrix between the host and the device, and leave the gaps as they are."""
    rows, cols = count_of(rows, "the number of rows"), count_of(cols, "the number of columns")
    elemSize = count_of(elemSize, "elemSize", 1)
    height = rows * elemSize
    if not height * cols:
        return
    steps = [count_of(ld, "a leading dimension or increment", rows) * elemSize for ld in (lds, ldd)]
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


@c_function
def cublasSetVector(
    n: int, elemSize: int, x: _Pointer, incx: int, devicePtr: Buffer, incy: int
) -> None:
    """Copy `n` elements to the device, from every `incx`-th to every `incy`-th."""
    _copy_columns(1, n, elemSize, x, incx, devicePtr, incy, cudaMemcpyHostToDevice)


@c_function
def cublasGetVector(n: int, elemSize: int, x: _Pointer, incx: int, y: _Pointer, incy: int) -> None:
    """Copy `n` elements to the host, from every `incx`-th to every `incy`-th."""
    _copy_columns(1, n, elemSize, x, incx, y, incy, cudaMemcpyDeviceToHost)


@c_function
def cublasSetMatrix(
    rows: int, cols: int, elemSize: int, A: _Pointer, lda: int, B: _Pointer, ldb: int
) -> None:
    """Copy the column-major matrix `A` on the host to `B` on the device."""
    _copy_columns(rows, cols, elemSize, A, lda, B, ldb, cudaMemcpyHostToDevice)


@c_function
def cublasGetMatrix(
    rows: int, cols: int, elemSize: int, A: _Pointer, lda: int, B: _Pointer, ldb: int
) -> None:
    """Copy the column-major matrix `A` on the device to `B` on the host."""
    _copy_columns(rows, cols, elemSize, A, lda, B, ldb, cudaMemcpyDeviceToHost)

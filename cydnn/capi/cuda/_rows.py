"""Copies and sets of rows that lie a pitch apart."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cydnn.capi.cuda._arguments import c_function, count_of, member_of, stream_for
from cydnn.capi.cuda._memory import _Pointer, cudaMemcpyDefault, cudaMemcpyKind
from cydnn.runtime import blocks, devices, driver
from cydnn.runtime.enqueue import enqueue
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.runtime.layouts import Layout
from cydnn.runtime.regions import Region, region
from cydnn.runtime.streams import Stream
from cydnn.typing import Buffer, StreamLike

_MAX_PITCH = (1 << 31) - 1


class _Rows(NamedTuple):
    """Checked rows of bytes."""

    region: Region
    layout: Layout
    pitch: int

    def on_host(self) -> np.ndarray[tuple[int, ...], np.dtype[np.uint8]]:
        return self.layout.at(self.region.address)


def _rows(name: str, buffer: _Pointer, pitch: int, width: int, height: int, write: bool) -> _Rows:
    pitch = count_of(pitch, f"the pitch of {name}", width, _MAX_PITCH)
    layout = Layout(np.dtype("uint8"), (height, width), (pitch, 1))
    return _Rows(region(name, buffer, layout.nbytes if layout.size else 0, write), layout, pitch)


def _check_direction(kind: cudaMemcpyKind, target: Region, source: Region) -> None:
    for side, on_device in (target, kind & 1), (source, kind & 2):
        if kind != cudaMemcpyDefault and side.dtype is not None and side.on_host == bool(on_device):
            where = "device" if on_device else "host"
            raise ArgumentError(f"{side.name}: {kind!r} needs memory on the {where}")


def _copy_rows(target: _Rows, source: _Rows, stream: Stream) -> None:
    if stream._ordinal == devices.CPU:
        target.on_host()[...] = source.on_host()
        return
    cuda = driver.start()
    job = cuda.CUDA_MEMCPY2D()
    job.srcMemoryType = job.dstMemoryType = cuda.CUmemorytype.CU_MEMORYTYPE_UNIFIED
    job.dstDevice, job.dstPitch = target.region.address, target.pitch
    job.srcDevice, job.srcPitch = source.region.address, source.pitch
    job.Height, job.WidthInBytes = target.layout.shape
    driver.call(stream._ordinal, "cuMemcpy2DAsync", job, stream.ptr)


def _copy(
    dst: _Pointer,
    dpitch: int,
    src: _Pointer,
    spitch: int,
    width: int,
    height: int,
    kind: int,
    stream: StreamLike | None,
) -> Stream:
    shape = count_of(width, "width"), count_of(height, "height")
    target, source = _rows("dst", dst, dpitch, *shape, True), _rows("src", src, spitch, *shape, False)
    _check_direction(member_of(kind, cudaMemcpyKind, "kind"), target.region, source.region)
    blocks.check_types(dst, src)
    queue = stream_for(stream, dst, src)
    if all(shape):
        enqueue(queue, [target.region, source.region], lambda: _copy_rows(target, source, queue))
    return queue


@c_function
def cudaMemcpy2DAsync(
    dst: _Pointer,
    dpitch: int,
    src: _Pointer,
    spitch: int,
    width: int,
    height: int,
    kind: int,
    stream: StreamLike | None = None,
) -> None:
    """Enqueue on `stream` a copy of `height` rows of `width` bytes, in the direction `kind`.

    The rows are `spitch` bytes apart in `src`, and `dpitch` in `dst`, whose gaps are left alone.
    """
    _copy(dst, dpitch, src, spitch, width, height, kind, stream)


@c_function
def cudaMemcpy2D(
    dst: _Pointer, dpitch: int, src: _Pointer, spitch: int, width: int, height: int, kind: int
) -> None:
    """`cudaMemcpy2DAsync` on the default stream, and a wait until it is done."""
    _copy(dst, dpitch, src, spitch, width, height, kind, None).synchronize()


def _set_rows(
    devPtr: Buffer, pitch: int, value: int, width: int, height: int, stream: StreamLike | None
) -> None:
    width, height = count_of(width, "width"), count_of(height, "height")
    byte = count_of(value, "value", -(1 << 31), (1 << 32) - 1) & 0xFF
    rows, queue = _rows("devPtr", devPtr, pitch, width, height, True), stream_for(stream, devPtr)
    if rows.region.on_host:
        raise ArgumentTypeError("devPtr: expected an array on the device, not one on the host")

    def work() -> None:
        if queue._ordinal == devices.CPU:
            rows.on_host()[...] = byte
        else:
            job = rows.region.address, rows.pitch, byte, width, height
            driver.call(queue._ordinal, "cuMemsetD2D8Async", *job, queue.ptr)

    if width and height:
        enqueue(queue, [rows.region], work)


@c_function
def cudaMemset2D(devPtr: Buffer, pitch: int, value: int, width: int, height: int) -> None:
    """Set `height` rows of `width` bytes, `pitch` apart in `devPtr`, to the low byte of `value`."""
    _set_rows(devPtr, pitch, value, width, height, None)


@c_function
def cudaMemset2DAsync(
    devPtr: Buffer, pitch: int, value: int, width: int, height: int, stream: StreamLike | None = None
) -> None:
    """`cudaMemset2D` on `stream`."""
    _set_rows(devPtr, pitch, value, width, height, stream)

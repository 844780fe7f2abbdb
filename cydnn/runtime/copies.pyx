"""Copies and fills: within a device, and between dense blocks of device and host memory."""

from cydnn.runtime.driver cimport CPU, api, check
from cydnn.runtime.launch cimport Launch, launch_on
from cydnn.runtime.memory cimport MAX_RANK, View, get_layout
from cydnn.runtime.streams cimport Stream

import struct
from pathlib import Path
from typing import Any

import numpy as np

from cydnn.runtime import compiler, devices, driver, dry_runs, dtypes
from cydnn.runtime.errors import ArgumentError, CudaError, StateError
from cydnn.runtime.layouts import Layout

cdef enum:
    BLOCK = 256
    MAX_GRID = 1 << 16

STRIDED_SOURCE: Path = Path(__file__).with_name("strided.cu")


cdef tuple taken(Launch launch, object array, bint write):
    cdef View* view = launch.take(array, write)
    layout = get_layout(view)
    if write and layout.overlaps:
        raise ArgumentError(f"cannot write an array whose elements overlap: {layout}")
    return <size_t> view.data, layout


cdef int strided(Launch launch, to, layout, source, source_strides, bytes value) except -1:
    axes = [axis for axis in reversed(layout.order) if layout.shape[axis] > 1]
    padding = [0] * (MAX_RANK - len(axes))
    cdef bytes job = struct.pack(
        "QQ8s27q", to, source, value, layout.dtype.itemsize, layout.size, len(axes),
        *[n for row in (layout.shape, layout.strides, source_strides)
          for n in [row[axis] for axis in axes] + padding])
    cdef void* argument = <char*> job
    cdef void* kernel = <void*> <size_t> compiler.kernel(STRIDED_SOURCE, "strided", launch.device)
    cdef void* stream = launch.stream.raw
    cdef unsigned grid = min((layout.size + BLOCK - 1) // BLOCK, MAX_GRID)
    cdef int status
    with nogil:
        status = api.cuLaunchKernel(kernel, grid, 1, 1, BLOCK, 1, 1, 0, stream, &argument, NULL)
    return check(status, "the strided copy")


def fill(array: Any, value: Any, stream: Stream) -> None:
    """Set every element of any library's array to a number."""
    cdef Launch launch = launch_on(<Stream?> stream)
    address, layout = taken(launch, array, True)
    element = dtypes.as_element(value, layout.dtype)
    bits = element.tobytes()
    if launch.dry:
        return
    launch.settle()
    if launch.device == CPU or not layout.size:
        layout.at(address)[...] = element
    elif layout.dense and (len(bits) <= 4 or not any(bits)):
        width = min(len(bits), 4)
        driver.call(launch.device, f"cuMemsetD{8 * width}Async", address,
                    int.from_bytes(bits, "little"), layout.nbytes // width, stream.ptr)
    else:
        strided(launch, address, layout, 0, layout.strides, bits)
    launch.end()


def check_alike(to: Layout, source: Layout) -> None:
    """Refuse a copy that would change the type or the shape."""
    if to[:2] != source[:2]:
        raise ArgumentError(f"cannot copy {source.dtype} {source.shape} into {to.dtype} {to.shape}")


def copy(to: Any, source: Any, stream: Stream) -> None:
    """Copy between arrays of one device, dtype and shape that do not overlap."""
    cdef Launch launch = launch_on(<Stream?> stream)
    address, layout = taken(launch, to, True)
    source_address, source_layout = taken(launch, source, False)
    check_alike(layout, source_layout)
    if launch.dry:
        return
    launch.settle()
    if launch.device == CPU or not layout.size:
        layout.at(address)[...] = source_layout.at(source_address)
    elif layout.dense and layout.has_strides(source_layout.strides):
        driver.call(launch.device, "cuMemcpyDtoDAsync", address, source_address, layout.nbytes,
                    stream.ptr)
    else:
        strided(launch, address, layout, source_address, source_layout.strides, b"")
    launch.end()


def between(to: Any, source: Any, stream: Stream, source_stream: Stream) -> None:
    """Copy the bytes of a dense array into one of the same layout. Each is on its stream's GPU.

    The copy runs on `stream`. `source_stream` waits for it, and so stands for it as a reader.
    """
    cdef Launch reading = launch_on(<Stream?> source_stream)
    source_address, _ = taken(reading, source, False)
    if not reading.dry:
        reading.settle()
    cdef Launch writing = launch_on(<Stream?> stream)
    address, layout = taken(writing, to, True)
    if reading.capturing or writing.capturing:
        raise StateError("a graph cannot capture a copy between devices")
    if writing.dry or not layout.size:
        return
    writing.settle()
    stream.wait(source_stream)
    driver.call(writing.device, "cuMemcpyPeerAsync", address, driver.context(writing.device),
                source_address, driver.context(reading.device), layout.nbytes, stream.ptr)
    writing.end()
    writing = None  # which makes the source's context current again
    source_stream.wait(stream)
    reading.end()


def transfer(array: Any, host: np.ndarray[Any, Any], stream: Stream, *, upload: bool,
             blocking: bool) -> None:
    """Copy the bytes of a dense device array from or to a dense NumPy array of as many.

    With `blocking` the NumPy array is free for any use on return.
    """
    cdef Launch launch = launch_on(<Stream?> stream)
    address, layout = taken(launch, array, upload)
    if launch.dry:
        if upload:
            return
        raise dry_runs.refusal("reading an array")
    pinned = launch.device != CPU and host.size and is_pinned(host, launch.device)
    if launch.capturing and (blocking or not pinned):
        raise StateError("a graph can only capture copies of pinned memory, with blocking=False")
    launch.settle()
    if launch.device == CPU or not layout.size:
        ours, theirs = layout.at(address), layout.at(host.ctypes.data)
        np.copyto(*((ours, theirs) if upload else (theirs, ours)))
    elif upload:
        driver.call(launch.device, "cuMemcpyHtoDAsync", address, host.ctypes.data, layout.nbytes,
                    stream.ptr)
    else:
        driver.call(launch.device, "cuMemcpyDtoHAsync", host.ctypes.data, address, layout.nbytes,
                    stream.ptr)
    if pinned and not blocking:
        launch.keep(host)
    launch.end()
    if (pinned and blocking) or not (pinned or (upload and stages_uploads(launch.device))):
        stream.synchronize()


cdef bint stages_uploads(int device) except -1:
    """Whether the driver copies pageable memory aside before an asynchronous upload returns.

    CUDA does not promise that, and a GPU that shares the host's page tables has no need to.
    """
    return device == CPU or not devices.attribute(
        device, "PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES")


cdef bint is_pinned(object host, int device) except -1:
    key = driver.start().CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    try:
        driver.call(device, "cuPointerGetAttribute", key, host.ctypes.data)
    except CudaError:
        return False
    return True

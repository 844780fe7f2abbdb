"""Copies and sets runs of bytes, whatever the arrays' shapes and types: C's `memcpy` and `memset`."""

from libc.string cimport memmove, memset

from cydnn.runtime.driver cimport CPU
from cydnn.runtime.launch cimport Launch, is_shared, launch_on
from cydnn.runtime.memory cimport Memory, View, dense_bytes
from cydnn.runtime.streams cimport Stream

from typing import Any

import numpy as np

from cydnn.runtime import driver
from cydnn.runtime.c_values import plain_address
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, Error, RangeError, StateError
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import layout_of_numpy


def host_view(buffer: Any) -> np.ndarray[Any, Any] | None:
    """A NumPy array, or any object with the buffer protocol, as a NumPy array. Else None."""
    if isinstance(buffer, np.ndarray):
        return buffer
    if plain_address(buffer) is not buffer:
        return None  # a pointer's own bytes are not the ones that it points to
    try:
        return np.asarray(memoryview(buffer))
    except (TypeError, ValueError, BufferError):
        return None


def is_address(buffer: object) -> bool:
    """Whether it is None, a plain int or a pointer of ctypes, of whose memory nothing is known."""
    return buffer is None or type(plain_address(buffer)) is int


cdef size_t place(Launch launch, str name, object buffer, object count, bint write) except? 1:
    """The address of `count` bytes on the host or the device. A bare address is unchecked."""
    cdef View* view
    try:
        if is_address(buffer):
            address = plain_address(buffer) or 0
            if buffer is None and count:
                raise ArgumentTypeError(f"is NULL, and count is {count}")
            if not 0 <= address < 1 << 64 or (count and not address):
                raise RangeError(f"{address} is not an address")
            return address
        host = host_view(buffer)
        if host is None:
            view = launch.take(buffer, write)
            address, nbytes = <size_t> view.data, dense_bytes(view)
        elif host.dtype.hasobject:
            raise ArgumentTypeError("an array of Python objects has no bytes to copy")
        elif write and not host.flags.writeable:
            raise ArgumentError("the array is read-only")
        else:
            dense = host.flags.forc or (host.flags.aligned and layout_of_numpy(host).dense)
            address, nbytes = host.ctypes.data, host.nbytes if dense else -1
        if nbytes < 0:
            raise ArgumentError("the array is not one dense block; pass a contiguous copy")
        if nbytes < count:
            raise ArgumentError(f"the array has {nbytes} bytes, and count is {count}")
        if is_shared(launch, buffer):
            launch.narrow_to_run(<char*> <size_t> address, count)
    except Error as error:
        raise error._within(name) from None
    return address


cdef object layout_of(str name, object buffer):
    host = host_view(buffer)
    try:
        return locate(buffer)[1] if host is None else layout_of_numpy(host)
    except Error as error:
        raise error._within(name) from None


cdef bint is_pointer(object buffer) noexcept:
    return isinstance(buffer, Memory) and (<Memory> buffer).is_pointer


cdef bint hold_the_same(object a, object b) except -1:
    """Whether C would copy one type into the other: bytes, records, or ints of one width."""
    is_raw = [dtype.name in ("uint8", "int8") or dtype.kind == "S" or dtype.name.startswith("void")
              for dtype in (a, b)]
    return any(is_raw) or (a.kind in "iu" and b.kind in "iu" and a.itemsize == b.itemsize)


def check_types(dst: object, src: object) -> None:
    """Refuse a copy between two types of float, or between a typed pointer and another type."""
    if not (is_address(dst) or is_address(src)):
        check_element(dst, layout_of("dst", dst), src, layout_of("src", src))


cdef int check_element(object dst, object a, object src, object b) except -1:
    """`check_types` for arrays with the layouts `a` and `b`."""
    if a.dtype != b.dtype:
        is_typed = is_pointer(dst) or is_pointer(src)
        if ("float" in a.dtype.name and "float" in b.dtype.name) or (
                is_typed and not hold_the_same(a.dtype, b.dtype)):
            fix = (f"convert src with astype('{a.dtype}')" if host_view(src) is not None else
                   f"make dst an array of {b.dtype}")
            raise ArgumentTypeError(f"dst is {a.dtype} and src is {b.dtype}; {fix}. To copy the bytes "
                                    f"as they are, view one as uint8")
    return 0


cdef int check_alike(object dst, object src) except -1:
    """Refuse two arrays whose bytes plainly mean different things."""
    if is_address(dst) or is_address(src):
        return 0
    a, b = layout_of("dst", dst), layout_of("src", src)
    check_element(dst, a, src, b)
    if a[:2] == b[:2] and not a.has_strides(b.strides):
        raise ArgumentError(f"dst and src are both {a.shape}, with the strides {a.strides} and "
                            f"{b.strides}; copy_from reorders the elements")
    return 0


def copy_bytes(dst: Any, src: Any, count: int, stream: Stream, *, blocking: bool) -> None:
    """Copy the first `count` bytes. With `blocking`, an array on the host is free on return."""
    cdef Launch launch = launch_on(<Stream?> stream)
    # A pointer's type comes first, since the wrong one also makes the count wrong.
    cdef bint is_typed = is_pointer(dst) or is_pointer(src)
    if is_typed:
        check_alike(dst, src)
    cdef size_t to = place(launch, "dst", dst, count, True)
    cdef size_t source = place(launch, "src", src, count, False)
    if not is_typed:
        check_alike(dst, src)
    on_host = [buffer for buffer in (dst, src) if host_view(buffer) is not None]
    if launch.dry and host_view(dst) is None:
        return
    if launch.capturing and blocking:
        raise StateError("a graph can only capture asynchronous copies")
    launch.settle()
    if launch.device == CPU:
        memmove(<void*> to, <void*> source, count)
    elif count:
        driver.call(launch.device, "cuMemcpyAsync", to, source, count, stream.ptr)
    if on_host and not blocking:
        launch.keep(on_host)
    launch.end()
    if blocking:
        stream.synchronize()


def set_bytes(devPtr: Any, value: int, count: int, stream: Stream) -> None:
    """Set each of the first `count` bytes to `value`."""
    cdef Launch launch = launch_on(<Stream?> stream)
    cdef size_t to = place(launch, "devPtr", devPtr, count, True)
    if launch.dry:
        return
    launch.settle()
    if launch.device == CPU:
        memset(<void*> to, value, count)
    elif count:
        driver.call(launch.device, "cuMemsetD8Async", to, value, count, stream.ptr)
    launch.end()

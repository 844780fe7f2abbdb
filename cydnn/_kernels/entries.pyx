# cython: boundscheck=False, wraparound=False
"""Launches a caller's own kernel. Ints, floats and arrays are checked and packed without Python."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.float cimport FLT_MAX
from libc.string cimport memcpy

from cydnn._calls.handles cimport HandleBase
from cydnn._calls.operands cimport read_operands
from cydnn.runtime.driver cimport CPU, api, check
from cydnn.runtime.launch cimport Launch, take_quickly
from cydnn.runtime.memory cimport Memory, View, get_layout
from cydnn.runtime.streams cimport Stream, to_stream

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from cydnn._calls.failures import not_supported
from cydnn._kernels.parameters import PLAIN, Parameter
from cydnn.runtime import graphs
from cydnn.runtime.arguments import as_int_in
from cydnn.runtime.dtypes import code_of, dtype_of
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, Error, host_memory
from cydnn.runtime.layouts import as_ints

cdef enum:
    MAX_PARAMETERS = 255  # signature.cuh counts them in a byte
    MAX_SIZE = 0x7FFFFFFF
    ALIGNMENT = 16
    ANY_TYPE = -1

cdef enum Form:
    OTHER, POINTER, WHOLE, FLOAT, DOUBLE

cdef struct Slot:
    Form form
    int offset, size
    int dtype  # of a pointer's elements
    bint is_written
    long long least, most  # of a whole number or an address

cdef struct Shape:
    unsigned grid[3]
    unsigned block[3]
    unsigned shared

cdef int BYTES = code_of(np.dtype(np.uint8))
cdef tuple NAMES = tuple([f"argument {at}" for at in range(MAX_PARAMETERS)])
cdef tuple NUMPY_NUMBERS = (np.integer, np.float32, np.float64)


def on_reference(kernel: Any, shape: dict[str, Any], values: list[bytes], on_host: list[Any]) -> None:
    """What a launch is on the reference device. `values` are what a GPU would have got."""
    with host_memory():
        kernel.reference(*on_host)


@cython.final
cdef class Entry:
    """A kernel on one device, with the bytes of shared memory that it declares and that a block has."""

    cdef void* function
    cdef readonly tuple parameters
    cdef long long static_shared, most_shared
    cdef Slot slots[MAX_PARAMETERS]
    cdef int nbytes

    def __init__(self, function: int, parameters: Sequence[Parameter], static_shared: int = 0,
                 most_shared: int = 0x7FFFFFFF) -> None:
        cdef Slot* slot = self.slots
        self.function, self.parameters = <void*> <size_t> function, tuple(parameters)
        self.static_shared, self.most_shared = static_shared, most_shared
        for parameter in self.parameters:
            slot.offset, slot.size = self.nbytes, parameter.size
            if parameter.is_pointer:
                slot.form, slot.size, slot.is_written = POINTER, sizeof(void*), not parameter.is_const
                slot.most = (1 << 63) - 1
                slot.dtype = ANY_TYPE if parameter.kind == "?" else code_of(parameter.dtype)
            elif parameter.kind in "iu":
                limits = np.iinfo(parameter.dtype)
                slot.form, slot.least, slot.most = WHOLE, limits.min, min(limits.max, (1 << 63) - 1)
            elif parameter.kind == "f" and parameter.size >= 4:
                slot.form = FLOAT if parameter.size == 4 else DOUBLE
            self.nbytes += (slot.size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
            slot += 1

    cdef int read_shape(self, Shape* shape, object grid, object block, object shared) except -1:
        read_sizes(shape.grid, grid, "grid", 0)
        read_sizes(shape.block, block, "block", 1)
        if <double> shape.block[0] * shape.block[1] * shape.block[2] > 1024 or shape.block[2] > 64:
            raise ArgumentError(f"a block has at most 1024 threads, and 64 along z: {block}")
        if max(shape.grid[1], shape.grid[2]) > 65535:
            raise ArgumentError(f"a grid has at most 65535 blocks along y and along z: {grid}")
        if type(shared) is not int or shared < 0:
            shared = as_int_in(shared, "shared_memory", 0)
        if shared > self.most_shared - self.static_shared:
            raise ArgumentError(
                f"a block has at most {self.most_shared:,} bytes of shared memory; the kernel "
                f"declares {self.static_shared:,}, and shared_memory adds {shared:,}")
        shape.shared = shared
        return 0

    cdef View* pack(self, Launch work, int at, object value, char* place) except? NULL:
        """Write an argument to its place. Returns its view if it is an array."""
        cdef Slot* slot = &self.slots[at]
        cdef View* view
        if slot.form != POINTER:
            if pack_number(slot, value, place):
                return NULL
            if isinstance(value, NUMPY_NUMBERS) and pack_number(slot, value.item(), place):
                return NULL
        elif isinstance(value, Memory) or not is_plain(value):
            if isinstance(value, Memory) and take_quickly(work, <Memory> value, slot.is_written):
                view = &(<Memory> value).geometry
            else:
                view = work.take(value, slot.is_written)
            if slot.dtype != ANY_TYPE and view.dtype != slot.dtype and view.dtype != BYTES:
                raise ArgumentTypeError(
                    f"expected {self.parameters[at]}, and the array is {dtype_of(view.dtype)}")
            memcpy(place, &view.data, sizeof(void*))
            return view
        elif pack_number(slot, 0 if value is None else value, place):
            return NULL
        cdef bytes data = self.parameters[at].packed(value)
        memcpy(place, <char*> data, slot.size)
        return NULL

    cdef int run(self, object kernel, Stream stream, bint ordered, Shape* shape,
                 tuple arguments) except -1:
        cdef bytes values = PyBytes_FromStringAndSize(NULL, self.nbytes)
        cdef char* places[MAX_PARAMETERS]
        cdef Launch work = Launch.__new__(Launch)
        cdef list on_host = list(arguments) if stream._ordinal == CPU else None
        cdef bint is_empty = not (shape.grid[0] and shape.grid[1] and shape.grid[2])
        cdef View* view
        cdef int at, status
        work.begin(stream, ordered)
        for at in range(len(arguments)):
            places[at] = <char*> values + self.slots[at].offset
            try:
                view = self.pack(work, at, arguments[at], places[at])
            except Error as error:
                raise error._within(NAMES[at]) from error.__cause__
            if on_host is not None and view != NULL and not is_empty:
                on_host[at] = self.parameters[at].on_host(
                    get_layout(view), <size_t> view.data, arguments[at])
        if is_empty:
            return work.end()
        if on_host is not None and kernel.reference is None:
            raise not_supported("CUDA is not supported on the reference device; give a reference")
        if work.dry:
            return 0
        work.settle()
        if on_host is not None:
            packed = [places[at][:self.slots[at].size] for at in range(len(arguments))]
            graphs.run_or_record(stream, partial(on_reference, kernel, shape[0], packed, on_host))
            return work.end()
        with nogil:
            status = api.cuLaunchKernel(
                self.function, shape.grid[0], shape.grid[1], shape.grid[2], shape.block[0],
                shape.block[1], shape.block[2], shape.shared, stream.raw, <void**> places, NULL)
        check(status, "cuLaunchKernel")
        return work.end()


cdef bint is_plain(object value) except -1:
    return value is None or type(value) is int or type(value) is float or isinstance(value, PLAIN)


cdef bint pack_number(Slot* slot, object value, char* place) except -1:
    """Write an int or a float that plainly fits. If it is false, `Parameter.packed` decides."""
    cdef long long whole
    cdef double real
    cdef float narrow
    cdef int overflow = 0
    if type(value) is int:
        whole = PyLong_AsLongLongAndOverflow(value, &overflow)
        if slot.form in (WHOLE, POINTER) and not overflow and slot.least <= whole <= slot.most:
            memcpy(place, &whole, slot.size)  # the low bytes come first
            return True
        if overflow or not -MAX_SIZE <= whole <= MAX_SIZE:
            return False
        real = whole
    elif type(value) is float:
        real = value
    else:
        return False
    if slot.form == DOUBLE:
        memcpy(place, &real, sizeof(real))
        return True
    if slot.form == FLOAT and -FLT_MAX <= real <= FLT_MAX:
        narrow = <float> real
        memcpy(place, &narrow, sizeof(narrow))
        return True
    return False


cdef int read_sizes(unsigned* sizes, object given, str name, int least) except -1:
    cdef tuple each = given if type(given) is tuple else (given,)
    if not are_sizes(each, least):
        each = tuple(as_ints(given, name))
        if not are_sizes(each, least):
            raise ArgumentError(
                f"{name} must be one to three sizes from {least} up to 2^31, not {given}")
    for axis in range(3):
        sizes[axis] = each[axis] if axis < len(each) else 1
    return 0


cdef bint are_sizes(tuple sizes, int least) except -1:
    cdef int overflow = 0
    for size in sizes:
        if type(size) is not int:
            return False
        if not least <= PyLong_AsLongLongAndOverflow(size, &overflow) <= MAX_SIZE:
            return False
    return 1 <= len(sizes) <= 3


cdef HandleBase handle_for(str name, object handle, tuple arguments):
    """The handle that was given, or the default one on the arrays' stream."""
    cdef tuple arrays = tuple([
        value if isinstance(value, Memory) or not is_plain(value) else None
        for value in arguments[:MAX_PARAMETERS]])
    return read_operands(name, handle, NAMES, arrays)[0]


cdef int launch_on(object kernel, Stream stream, bint ordered, object grid, object block,
                   object shared, tuple arguments) except -1:
    cdef Shape shape
    cdef dict loaded = kernel._loaded
    key = stream._ordinal, kernel.source, kernel.name
    cdef Entry entry = loaded.get(key)
    if entry is None:
        entry = loaded[key] = kernel._load(stream._ordinal)
    if len(arguments) != len(entry.parameters):
        raise ArgumentTypeError(f"it takes {len(entry.parameters)} arguments, not {len(arguments)}")
    entry.read_shape(&shape, grid, block, shared)
    return entry.run(kernel, stream, ordered, &shape, arguments)


def launch(kernel: Any, grid: Any, block: Any, arguments: tuple[Any, ...], shared: Any, handle: Any,
           stream: Any) -> None:
    """The call of an `ops.Kernel`."""
    cdef HandleBase owner
    try:
        if stream is not None:
            if handle is not None:
                raise ArgumentError("give a stream or a handle, and not both")
            launch_on(kernel, to_stream(stream, None), True, grid, block, shared, arguments)
            return
        owner = handle_for(kernel.name, handle, arguments)
        owner.lock()
        try:
            owner.check_open()
            owner.refresh()
            launch_on(kernel, owner.queue, owner.ordered, grid, block, shared, arguments)
        finally:
            owner.unlock()
    except Error as error:
        raise error._within(kernel.name) from error.__cause__

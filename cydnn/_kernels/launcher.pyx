# cython: boundscheck=False, wraparound=False
"""Launches our kernels, or on the reference device runs what stands for them. This is the hot path."""

cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport int64_t

from cydnn._calls.call cimport Call
from cydnn._calls.handles cimport HandleBase
from cydnn._calls.keys cimport key_of
from cydnn._calls.operands cimport new_result, read_operands
from cydnn._calls.runners cimport CompiledRunner
from cydnn.runtime.arrays cimport DeviceArray
from cydnn.runtime.driver cimport CPU, api, check
from cydnn.runtime.launch cimport Launch, look, take_quickly
from cydnn.runtime.memory cimport View

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cydnn._calls import marshal
from cydnn._kernels.parts import Part
from cydnn._kernels.symbols import Symbol, is_tracing
from cydnn.runtime import compiler, faults
from cydnn.runtime.errors import ArgumentTypeError, Error, RangeError, host_memory
from cydnn.runtime.layouts import as_ints

cdef enum:
    MAX_ARRAYS = 16
    MAX_NUMBERS = 12
    MAX_PLANS = 1024
    MAX_TYPES = 256
    VECTOR_BYTES = 16

cdef union Number:
    double real
    long long whole

# As in common.cuh.
cdef struct Arguments:
    char* arrays[MAX_ARRAYS]
    Number numbers[MAX_NUMBERS]
    char* scratch
    void* faults
    long long reporter, stage

cdef object PART = Part, SYMBOL = Symbol


@cython.final
@cython.no_gc
cdef class Work(Launch):
    """A launch on a handle's stream. It holds the handle until it is dropped."""

    cdef HandleBase handle
    cdef Arguments arguments

    def __dealloc__(self):
        if self.handle is not None:
            self.handle.unlock()


cdef Work work_on(HandleBase handle):
    cdef Work work = Work.__new__(Work)
    handle.lock()
    work.handle = handle
    handle.check_open()
    handle.refresh()
    work.begin(handle.queue, handle.ordered)
    return work


def on_reference(program: "Program", arguments: bytes, addresses: list[int], given: list[Any]) -> None:
    """What a launch is on the reference device."""
    with np.errstate(all="ignore"), host_memory():
        program.reference(addresses, given)


@cython.final
cdef class Program:
    """The kernel `run` of a source, for arrays of fixed layouts. It is launched once for each grid.

    `geometry` is its second argument. `reference(addresses, numbers)` does the same in NumPy. If it may
    find an index out of range, `reporter` is its name in the error. A block has `threads` threads, and
    `shared_memory` bytes for `dynamic_shared`.
    """

    cdef readonly object source, options, geometry, grids, reference, scratch
    cdef readonly unsigned threads, shared_memory
    cdef long long reporter
    cdef int device
    cdef void* function

    def __init__(self, source: str, geometry: bytes, grids: Sequence[int],
                 reference: Callable[..., object], *, options: Any = (), scratch: Any = None,
                 reporter: str | None = None, threads: int = 256, shared_memory: int = 0) -> None:
        if max(grids, default=0) >= 1 << 31:
            raise RangeError(f"the arrays need {max(grids):,} blocks, which is more than a grid has")
        self.source, self.options, self.geometry = source, options, bytes(geometry)
        self.grids, self.reference, self.scratch = tuple(filter(None, grids)), reference, scratch
        self.threads, self.shared_memory = threads, shared_memory
        self.reporter, self.device = 0 if reporter is None else faults.number(reporter), CPU - 1

    def run(self, handle: Any, read: Sequence[Part], written: Sequence[Part],
            given: Sequence[float] = ()) -> None:
        """Launch it on arrays that the caller has checked."""
        cdef Work work = work_on(<HandleBase?> handle)
        cdef int at
        for at, array in enumerate((*read, *written)):
            work.arguments.arrays[at] = (
                work.take(array.array, at >= len(read)).data + <Py_ssize_t> array.offset)
        for at, number in enumerate(given):
            work.arguments.numbers[at].real = number
        self.enqueue(work, len(read) + len(written), tuple([float(number) for number in given]))

    cdef int enqueue(self, Work work, int count, object given) except -1:
        cdef Arguments* arguments = &work.arguments
        if not self.grids:
            return work.end()
        if self.device != work.device:
            self.load(work.device)
        arguments.reporter = self.reporter
        if self.scratch is not None:
            arguments.scratch = work.take(new_result(work.handle, self.scratch), True).data
        if work.dry:
            return 0
        work.settle()
        if self.reporter:
            arguments.faults = <void*> <size_t> faults.address(work.device, work.capturing)
        self.launch(work.stream.raw, arguments, count, given)
        work.end()
        if self.reporter and not work.capturing and (<long long*> arguments.faults)[0]:
            faults.check(work.device)
        return 0

    cdef int launch(self, void* stream, Arguments* arguments, int count, object given) except -1:
        cdef void* parameters[2]
        cdef void* function = self.function
        cdef unsigned grid
        cdef int status, at
        if self.device == CPU:
            on_reference(self, (<char*> arguments)[:sizeof(Arguments)],
                         [<size_t> arguments.arrays[at] for at in range(count)],
                         [x for x in given if type(x) is int or type(x) is float])
            return 0
        parameters[0], parameters[1] = arguments, <char*> <bytes> self.geometry
        for grid in <tuple> self.grids:
            with nogil:
                status = api.cuLaunchKernel(function, grid, 1, 1, self.threads, 1, 1,
                                            self.shared_memory, stream, parameters, NULL)
            check(status, "cuLaunchKernel")
            arguments.stage += 1
        return 0

    cdef int load(self, int device) except -1:
        cdef size_t function = 0
        if self.reporter:
            faults.address(device)  # the first one allocates, which a capture would not allow
        if device != CPU:
            function = compiler.kernel(self.source, "run", device, self.options)
            if self.shared_memory:
                compiler.allow_all_shared_memory(function, device)
        self.function, self.device = <void*> function, device
        return 0


@cython.final
cdef class KernelRunner(CompiledRunner):
    """A program as a runner of `count` arrays, with fixed numbers. Its scratch is the workspace.

    With `varying`, each run brings that many numbers instead: doubles on the host, at the address that
    follows the arrays'.
    """

    cdef Program program
    cdef Arguments arguments
    cdef int count, varying
    cdef tuple numbers

    def __init__(self, program: Program, device: int, count: int, given: Sequence[float] = (),
                 workspace_size: int = 0, varying: int = 0) -> None:
        self.program = Program(program.source, program.geometry, program.grids, program.reference,
                               options=program.options, threads=program.threads,
                               shared_memory=program.shared_memory)  # since it is for one device
        self.program.load(device)
        self.count, self.workspace_size, self.varying = count, workspace_size, varying
        self.numbers = tuple([float(number) for number in given])
        for at, number in enumerate(self.numbers):
            self.arguments.numbers[at].real = number

    cdef int execute(self, Call call, void** tensors, char* workspace) except -1:
        cdef Arguments arguments = self.arguments
        cdef int at
        for at in range(self.count):
            arguments.arrays[at] = <char*> tensors[at]
        for at in range(self.varying):
            arguments.numbers[at].real = (<double*> tensors[self.count])[at]
        given = self.numbers
        if self.varying and call.device == CPU:
            given = [arguments.numbers[at].real for at in range(self.varying)]
        arguments.scratch = workspace
        return self.program.launch(call.stream.raw, &arguments, self.count, given)


@cython.final
cdef class FormulaPlan:
    """A formula's results and programs, for one set of layouts.

    Its slots are the arrays among the arguments, and then the outputs. `reaches` gives each slot's
    bytes from its address, and `twins` for each output the slots whose very memory it may be.
    """

    cdef tuple results
    cdef object build
    cdef Program aligned, unaligned
    cdef int64_t low[MAX_ARRAYS]
    cdef int64_t high[MAX_ARRAYS]
    cdef int twins[MAX_ARRAYS]
    cdef bint several

    def __init__(self, results: Sequence[Any], several: bool, reaches: Sequence[tuple[int, int]],
                 twins: Sequence[Sequence[int]], build: Callable[[bool], Program]) -> None:
        cdef int at
        self.results, self.several, self.build = tuple(results), several, build
        for at, (low, high) in enumerate(reaches):
            self.low[at], self.high[at] = low, high
        for at, slots in enumerate(twins, len(reaches) - len(twins)):
            self.twins[at] = sum([1 << slot for slot in slots])

    cdef Program program(self, bint aligned):
        if aligned:
            if self.aligned is None:
                self.aligned = self.build(True)
            return self.aligned
        if self.unaligned is None:
            self.unaligned = self.build(False)
        return self.unaligned

    cdef bint may_collide(self, char** at, int count) noexcept:
        cdef int out, other
        for out in range(count - len(self.results), count):
            for other in range(out):
                if (at[out] + self.low[out] < at[other] + self.high[other]
                        and at[other] + self.low[other] < at[out] + self.high[out]
                        and not (at[out] == at[other] and self.twins[out] >> other & 1)):
                    return True
        return False


cdef class FormulaCall:
    """Finds a formula's plan for its arguments, and launches it. `Formula` adds the slow paths."""

    cdef readonly str _name
    cdef readonly tuple _names
    cdef public object _check  # of the arguments' values, at each call
    cdef dict plans
    cdef tuple defaults

    def __init__(self, name: str, names: tuple[str, ...], defaults: tuple[Any, ...]) -> None:
        self._name, self._names, self.defaults, self.plans = name, names, defaults, {}

    def __call__(self, *args: Any, out: Any = None, handle: Any = None, axis: Any = None,
                 keepdims: bool = False, dtype: Any = None, **keywords: Any) -> Any:
        cdef Py_ssize_t missing = len(self._names) - len(args)
        if keywords or not 0 <= missing <= len(self.defaults):
            args = self._bind(args, keywords)
        elif missing:
            args += self.defaults[len(self.defaults) - missing:]
        if self._check is not None:
            self._check(args)
        if axis is None and keepdims is False and dtype is None:
            return self.run(args, out, handle, None, True)
        if not is_plain_axis(axis):
            axis = as_ints(axis, f"{self._name}: axis")
        return self.run(args, out, handle, (axis, bool(keepdims), dtype), True)

    cdef object run(self, tuple args, object out, object handle, tuple options, bint suspicious):
        """A plan's key has a mark for each argument and output, and then the options if any."""
        cdef tuple outs = () if out is None else out if type(out) is tuple else (out,)
        cdef tuple given = args + outs, arrays = PyTuple_New(len(given))
        cdef Py_ssize_t at
        cdef bint constant = True
        for at in range(len(given)):
            arg = given[at]
            if type(arg) is SYMBOL:
                return self._inline(args, outs, options)
            if not is_slot(arg):
                put(arrays, at, None)
            elif type(arg) is not DeviceArray and at < len(args) and is_number(arg):
                return self.run(tuple([plain(x) for x in args]), out, handle, options, suspicious)
            else:
                put(arrays, at, arg.array if type(arg) is PART else arg)
                constant = False
        if constant and is_tracing():
            return self._inline(args, outs, options)
        names = self._names + ("out",) * len(outs) if outs else self._names
        cdef tuple found = read_operands(self._name, handle, names, arrays)
        cdef tuple key = PyTuple_New(len(given) + 1)
        for at in range(len(given)):
            arg = given[at]
            if type(arg) is float or type(arg) is int:
                put(key, at, type(arg))
            elif type(arg) is PART:
                put(key, at, arg.key)
            elif type(arg) is tuple:
                put(key, at, (key_of(arg),))
            else:
                put(key, at, found[at + 1] if is_slot(arg) else (arg,))
        put(key, len(given), options)
        try:
            plan = self.plans.get(key)
        except TypeError as error:
            raise ArgumentTypeError(f"an argument is of an {error}")._within(self._name) from None
        try:
            if plan is None:
                if len(self.plans) >= MAX_PLANS:
                    self.plans.clear()
                plan = self.plans[key] = self._plan(key, given, found[0].stream._ordinal)
            if not (outs and suspicious and collides(plan, args, outs)):
                return self.launch(plan, found[0], args, outs)
            args = self._separated(args, outs, found[0])
        except Error as error:
            raise error._within(self._name) from None
        return self.run(args, out, found[0], options, False)

    cdef object launch(self, FormulaPlan plan, HandleBase handle, tuple args, tuple outs):
        cdef Work work = work_on(handle)
        cdef tuple results = PyTuple_New(len(plan.results))
        cdef Number* number = work.arguments.numbers
        cdef size_t bits = 0
        cdef int at, count = 0, overflow = 0
        for at in range(len(args)):
            arg = args[at]
            if type(arg) is float:
                number.real, number = arg, number + 1
            elif type(arg) is int:
                number.whole, number = PyLong_AsLongLongAndOverflow(arg, &overflow), number + 1
                if overflow:
                    raise RangeError(f"{arg} does not fit 64 bits")
            elif is_slot(arg):
                bits |= add_slot(work, count, arg, self._names[at], False)
                count += 1
        for at in range(len(plan.results)):
            out = outs[at] if outs else None
            if out is None:
                out = new_result(handle, plan.results[at])
            bits |= add_slot(work, count + at, out, "out", True)
            put(results, at, out.array if type(out) is PART else out)
        plan.program(bits % VECTOR_BYTES == 0).enqueue(work, count + len(results), args)
        return results if plan.several else results[0]


cdef inline void put(tuple new, Py_ssize_t at, object value) noexcept:
    Py_INCREF(value)
    PyTuple_SET_ITEM(new, at, value)


cdef inline bint is_slot(object arg) noexcept:
    """Whether an argument stands for an array, and is no number or setting."""
    kind = type(arg)
    return not (
        arg is None or kind is float or kind is int or kind is str or kind is bool or kind is tuple)


cdef bint is_plain_axis(object axis) noexcept:
    if type(axis) is not tuple:
        return axis is None or type(axis) is int
    for item in <tuple> axis:
        if type(item) is not int:
            return False
    return True


cdef size_t add_slot(Work work, int at, object array, str name, bint write) except? 1:
    """Make an array the kernel's with this number. Returns its address."""
    cdef size_t address = 0
    if type(array) is PART:
        array, address = array.array, <Py_ssize_t> array.offset
    if type(array) is DeviceArray and take_quickly(work, <DeviceArray> array, write):
        address += <size_t> (<DeviceArray> array).geometry.data
    elif array is not None:
        try:
            address += <size_t> work.take(array, write).data
        except Error as error:
            raise error._within(name) from error.__cause__
    work.arguments.arrays[at] = <char*> address
    return address


cdef bint collides(FormulaPlan plan, tuple args, tuple outs) except -1:
    """Whether an output that was given may share memory with another array, other than in place."""
    cdef char* addresses[MAX_ARRAYS]
    cdef View spare
    cdef int at = 0
    for array in [arg for arg in args if is_slot(arg)] + list(outs):
        # What has no memory yet gets an address of its own, past any real one.
        addresses[at] = <char*> ((<size_t> at + 1) << 58)
        if type(array) is PART:
            if array.array is not None:
                addresses[at] = look(array.array, &spare).data + <Py_ssize_t> array.offset
        elif array is not None:
            addresses[at] = look(array, &spare).data
        at += 1
    return plan.may_collide(addresses, at)


cdef dict number_types = {}


cdef bint is_number(object value) except -1:
    known = number_types.get(type(value))
    if known is None:
        if len(number_types) >= MAX_TYPES:
            number_types.clear()
        known = number_types[type(value)] = isinstance(value, np.bool_) or marshal.is_number(value)
    return known


cdef object plain(object value):
    """Any kind of number as Python's own."""
    if not is_number(value):
        return value
    if isinstance(value, (bool, np.bool_)):
        return bool(value)
    return int(value) if isinstance(value, numbers.Integral) else float(value)

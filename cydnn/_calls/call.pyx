# cython: boundscheck=False, wraparound=False
"""One checked call of a C function: converts each argument, then reports the outcome.

The generated functions name arguments by position. A `Call` holds the handle's lock and marks its
descriptors as busy until it is dropped, so it must stay in a C variable, as a `Launch` must.

The methods that every call runs begin with the common case, on borrowed references and outside any
`try`, which halves their cost. What that does not accept goes on to the full checks.
"""

cimport cython
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject, PyObject_TypeCheck, PyTypeObject
from cpython.tuple cimport PyTuple_GET_ITEM
from libc.float cimport FLT_MAX
from libc.limits cimport INT_MAX, INT_MIN
from libc.math cimport fabs, isfinite

from cydnn._calls.extents cimport (
    Snapshot, check_alignment, check_block, check_tensor, covers, is_flat_with, snapshot_of)
from cydnn._calls.functions cimport Function, clear_error_text, take_error_text
from cydnn._calls.handles cimport HandleBase
from cydnn._calls.resources cimport Kind, Resource
from cydnn.runtime.arrays cimport DeviceArray
from cydnn.runtime.driver cimport CPU
from cydnn.runtime.launch cimport Launch, is_shared, take_part_quickly
from cydnn.runtime.memory cimport View
from cydnn.runtime.streams cimport to_stream

import operator

import numpy as np

from cydnn._calls import dry_calls, failures, marshal
from cydnn._calls.generated import kinds
from cydnn.runtime import c_values, dtypes
from cydnn.runtime.errors import (
    ArgumentError, ArgumentTypeError, Error, OutOfMemoryError, RangeError, StateError)
from cydnn.runtime.layouts import Layout

cdef enum:
    MAX_PASSED = 4096
    # cuDNN reads some arrays up to its own limit on rank, whatever the count.
    PADDING = 64

cdef Kind HANDLE = kinds.Handle
cdef object VOID_POINTER, TYPED_POINTER
VOID_POINTER, TYPED_POINTER = c_values.POINTERS
# The tables whose workspace may carry values from one call to the next.
cdef tuple LASTING_WORKSPACES = ("attend", "rnn_passes")


cdef Call begin(Function function, tuple arguments):
    cdef Call call = Call.__new__(Call)
    call.function, call.arguments = function, arguments
    return call


@cython.final
@cython.no_gc
cdef class Call(Launch):
    def __dealloc__(self):
        cdef int at
        for at in range(len(self.arguments) if self.arguments is not None else 0):
            if self.slots[at].mode != ABSENT:
                release(<Resource> self.slots[at].address)
        if self.nested is not None:
            for resource in self.nested:
                release(resource)
        if self.handle is not None:
            self.handle.unlock()

    cdef object blame(self, int at, object error):
        return error._within(f"{self.function.name}: {self.function.parameters[at]}")

    cdef void* on_handle(self, int at) except? NULL:
        """Lock the handle, and begin on its stream."""
        given = self.arguments[at]
        if not isinstance(given, HandleBase):
            raise self.blame(at, wrong_kind(given, "Handle"))
        (<HandleBase> given).lock()
        self.handle = given
        if self.handle.is_closed or self.handle.kind is not HANDLE:
            raise self.blame(at, StateError("the Handle is closed") if self.handle.is_closed else
                             wrong_kind(given, "Handle"))
        if self.handle.shared:
            self.handle.refresh()
        self.begin(self.handle.queue, self.handle.ordered)
        return self.handle.raw

    cdef void* on_stream(self, int at) except? NULL:
        """Begin on a stream, for a function with no handle."""
        try:
            self.begin(to_stream(self.arguments[at], None), True)
        except Error as error:
            raise self.blame(at, error) from None
        return self.stream.raw

    cdef unsigned long long integer(self, int at, long long low,
                                    unsigned long long high) except? 99:
        cdef int overflow = 0
        cdef long long value
        given = self.arguments[at]
        if not isinstance(given, int) or type(given) is bool:
            try:
                given = operator.index(c_values.plain_int(given))
            except TypeError:
                raise self.blame(at, ArgumentTypeError(
                    f"expected an int, not {type(given).__name__}")) from None
            self._note(at, given)
        value = PyLong_AsLongLongAndOverflow(given, &overflow)
        if not overflow and value >= low and (value < 0 or <unsigned long long> value <= high):
            return value
        if overflow > 0 and given <= high:
            return given
        raise self.blame(at, RangeError(f"{given} does not fit C's range of {low} to {high}"))

    cdef int member(self, int at, object enum) except? -1:
        given = self.arguments[at]
        if type(given) is not enum and type(given) is not int and isinstance(given, marshal.CEnum):
            raise self.blame(at, ArgumentTypeError(
                f"expected a {enum.__name__}, and {given!r} is a {type(given).__name__}"))
        return <int> self.integer(at, INT_MIN, INT_MAX)

    cdef double real(self, int at, bint single) except? -1:
        cdef double value
        if type(<object> PyTuple_GET_ITEM(self.arguments, at)) is float:
            value = PyFloat_AS_DOUBLE(<object> PyTuple_GET_ITEM(self.arguments, at))
            if fabs(value) <= FLT_MAX:
                return value
        given = self.number(at)
        if type(given) not in (float, int) and not marshal.is_number(given):
            raise self.blame(at, ArgumentTypeError(f"expected a number, not {type(given).__name__}"))
        try:
            value = given
        except OverflowError:
            raise self.blame(at, RangeError("the number does not fit a C double")) from None
        if single and fabs(value) > FLT_MAX and isfinite(value):
            raise self.blame(at, RangeError(f"{given} does not fit a C float"))
        return value

    cdef object number(self, int at):
        """The argument; or if it holds one number as C would, such as a `c_float`, that number."""
        cdef int overflow = 0
        given = self.arguments[at]
        if type(given) is float or (
                type(given) is int and -2 <= PyLong_AsLongLongAndOverflow(given, &overflow) < 1 << 16):
            return given
        try:
            number = c_values.plain_number(given)
        except Error as error:
            raise self.blame(at, error) from None
        if number is not given:
            replace_argument(self, at, number)
        return number

    cdef void* descriptor(self, int at, Kind kind, Mode mode, bint optional) except? NULL:
        cdef PyObject* given = PyTuple_GET_ITEM(self.arguments, at)
        if mode == USE and isinstance(<object> given, Resource) and is_ready(<Resource> given, kind):
            (<Resource> given).users += 1
            self.slots[at].address, self.slots[at].mode = given, mode
            return (<Resource> given).raw
        return self._descriptor(at, kind, mode, optional)

    cdef void* _descriptor(self, int at, Kind kind, Mode mode, bint optional) except? NULL:
        cdef Resource resource
        given = self.arguments[at]
        if given is None and (optional or mode == DESTROY):
            return NULL
        if not isinstance(given, Resource) or (<Resource> given).kind is not kind:
            raise self.blame(at, wrong_kind(given, kind.title))
        resource = <Resource> given
        try:
            claim(resource, mode)
        except Error as error:
            raise self.blame(at, error) from None
        self.writes_descriptors |= mode == SET or mode == UPDATE
        if mode != DESTROY:
            self.slots[at].address, self.slots[at].mode = <void*> resource, mode
        if resource._kept is not None and mode == USE and self.stream is not None:
            try:
                self._use_kept(resource)
            except Error as error:
                raise self.blame(at, error) from None
        return resource.raw

    cdef int _use_kept(self, Resource holder) except -1:
        """The work also uses the descriptors and arrays that `holder` points to."""
        if self.nested is None:
            self.nested = []
        for key, things in holder._kept.items():
            for thing in things if type(things) is list else (things,):
                if (isinstance(thing, HandleBase) or thing is None or type(thing) is int
                        or is_c_pointer(thing)):
                    continue
                if not isinstance(thing, Resource):
                    try:
                        self.take(thing, not marshal.is_readonly(thing))
                    except Error as error:
                        raise error._within(f"its {key}") from None
                elif not any([thing is other for other in self.nested]):
                    if (<Resource> thing).users < 0 or not (<Resource> thing).has_value:
                        raise StateError(f"its {key} is not set, or is being set by another thread")
                    (<Resource> thing).users += 1
                    self.nested.append(thing)
                    if (<Resource> thing)._kept is not None:
                        self._use_kept(thing)
        return 0

    cdef void* follow(self, int at, int tensor) except NULL:
        """Swap a descriptor that has no compute type for its twin, if the tensor is float64."""
        if not ((<Resource> self.slots[at].address)._follows and self.is_wide(tensor)):
            return (<Resource> self.slots[at].address).raw
        cdef Resource resource = <Resource> self.slots[at].address
        cdef Resource twin = resource.for_float64()
        claim(twin, USE)
        self.nested = (self.nested or []) + [resource]
        self.temporaries = (self.temporaries or []) + [twin]
        self.slots[at].address = <void*> twin
        return twin.raw

    cdef bint is_wide(self, int at) noexcept:
        """Whether the descriptor at `at` describes float64."""
        if self.slots[at].mode == ABSENT or (<Resource> self.slots[at].address).snapshot is None:
            return False
        return (<Resource> self.slots[at].address).snapshot.wanted.dtype == FLOAT64

    cdef Snapshot snapshot(self, int at):
        if self.slots[at].mode == ABSENT:
            return None
        return (<Resource> self.slots[at].address).snapshot

    cdef void* array(self, int at, int count, str format, bint optional) except? NULL:
        """A host array of ints, as long as the argument `count`, or the table's expression."""
        given = self.arguments[at]
        if given is None and optional:
            return NULL
        name = self.function.parameters[at]
        length = self._value(count, False) if count >= 0 else self._run(
            self.function.hook(name), False)
        try:
            values = marshal.host_ints(
                given, length, self.function.parameters[count] if count >= 0 else "the count needed")
            data = marshal.pack(values, format) + bytes(PADDING)
        except Error as error:
            raise self.blame(at, error) from None
        self._note(at, values)
        self.temporaries = (self.temporaries or []) + [data]
        return <char*> <bytes> data

    cdef void* scalar(self, int at, int typed_by) except NULL:
        """`alpha` or `beta`: a double for float64 tensors, and a float for all others."""
        cdef Scalar* scalar = <Scalar*> &self.slots[at].address
        cdef bint wide
        if typed_by >= 0:
            wide = self.is_wide(typed_by)
        else:
            wide = self._run(self.function.hook(self.function.parameters[at]), False) == np.float64
        if wide:
            scalar.wide = self.real(at, False)
        else:
            scalar.single = self.real(at, True)
        return scalar

    cdef void* element(self, int at, int typed_by, bint optional) except? NULL:
        """A number in the tensor's own type."""
        given = self.arguments[at]
        if given is None and optional:
            return NULL
        dtype = self.snapshot(typed_by).layout.dtype if typed_by >= 0 else self._run(
            self.function.hook(self.function.parameters[at]), False)
        if dtype.kind not in "iu" or not isinstance(given, (int, np.integer)):
            given = self.number(at)
        try:
            data = dtypes.as_element(given, dtype).tobytes() + bytes(PADDING)
        except Error as error:
            raise self.blame(at, error) from None
        self.temporaries = (self.temporaries or []) + [data]
        return <char*> <bytes> data

    cdef View* _buffer(self, int at, bint write, bint optional) except? NULL:
        """Fill the slot's address. The result is NULL for None and for a plain int."""
        cdef View* view = NULL
        cdef Slot* slot = &self.slots[at]
        given = self.arguments[at]
        slot.is_buffer, slot.bound = 1, -1
        if is_c_pointer(given):
            given = c_values.plain_address(given)
            replace_argument(self, at, given)
        if type(given) is int:
            slot.address = <void*> <size_t> self.integer(at, 0, <size_t> -1)
        elif given is not None:
            try:
                view = self.take(given, write)
            except Error as error:
                raise self.blame(at, error) from error.__cause__
            slot.address = view.data
        if view == NULL and slot.address == NULL and not optional:
            raise self.blame(at, ArgumentTypeError("expected an array on the device, not NULL"))
        return view

    cdef void* tensor(self, int at, int bound, bint write, bint optional, int align) except? NULL:
        """A buffer that the descriptor at `bound` describes."""
        if self.slots[bound].mode == ABSENT or not self._take_exact(
                at, <PyObject*> (<Resource> self.slots[bound].address).snapshot, write, align):
            self.shaped(at, self.snapshot(bound), <str> self.function.parameters[bound], write,
                        optional, align)
        self.slots[at].bound = bound
        return self.slots[at].address

    cdef inline bint _take_exact(self, int at, PyObject* snapshot, bint write, int align) noexcept:
        """Take a `DeviceArray` of the snapshot's type that has just its strides, or is flat."""
        cdef PyObject* given = PyTuple_GET_ITEM(self.arguments, at)
        if type(<object> given) is not DeviceArray or <object> snapshot is None:
            return False
        cdef View* view = &(<DeviceArray> given).geometry
        cdef View* wanted = &(<Snapshot> snapshot).wanted
        if view.dtype != wanted.dtype or (write and (<Snapshot> snapshot).overlaps):
            return False
        if not covers(view, wanted) and (wanted.ndim == 1 or (<Snapshot> snapshot).backwards
                                         or not is_flat_with(view, (<Snapshot> snapshot).nbytes)):
            return False
        return self._take_aligned(at, write, max(align, view.itemsize), wanted)

    cdef inline bint _take_aligned(self, int at, bint write, int align, View* extent) noexcept:
        cdef PyObject* given = PyTuple_GET_ITEM(self.arguments, at)
        cdef char* address = (<DeviceArray> given).geometry.data
        if <size_t> address & (align - 1) or not take_part_quickly(
                self, <DeviceArray> given, write, extent):
            return False
        self.slots[at].address, self.slots[at].is_buffer, self.slots[at].bound = address, 1, -1
        return True

    cdef void* shaped(self, int at, Snapshot snapshot, str described_by, bint write, bint optional,
                      int align) except? NULL:
        if self._take_exact(at, <PyObject*> snapshot, write, align):
            return self.slots[at].address
        cdef View* view = self._buffer(at, write, optional)
        cdef void* address = self.slots[at].address
        if view == NULL and address == NULL:
            return NULL
        try:
            if snapshot is None or snapshot.layout is None:
                raise ArgumentError(f"an array is given, and {described_by} does not describe one")
            if write and snapshot.overlaps:
                raise ArgumentError(f"is written, and {described_by} makes its elements overlap: shape "
                                    f"{snapshot.layout.shape}, strides {snapshot.layout.strides}")
            if view != NULL:
                check_tensor(view, snapshot, described_by)
            check_alignment(address, max(align, snapshot.wanted.itemsize))
        except Error as error:
            raise self.blame(at, error) from None
        if is_shared(self, <object> PyTuple_GET_ITEM(self.arguments, at)):
            self.narrow(&snapshot.wanted, <char*> address)
        return address

    cdef void* block(self, int at, int bound, size_t nbytes, bint write, bint optional,
                     int align) except? NULL:
        """A buffer of at least `nbytes`, which is the argument at `bound`."""
        cdef PyObject* given = PyTuple_GET_ITEM(self.arguments, at)
        cdef View* view
        if type(<object> given) is DeviceArray:
            view = &(<DeviceArray> given).geometry
            if is_flat_with(view, nbytes) and self._take_aligned(
                    at, write, align, NULL if bound >= 0 or (<DeviceArray> given).is_pointer else view):
                if bound >= 0 and is_shared(self, <object> given):
                    self.narrow_to_run(view.data, nbytes)
                self.slots[at].bound = bound
                return view.data
        view = self._buffer(at, write, optional)
        cdef void* address = self.slots[at].address
        described_by = <str> self.function.parameters[bound] if bound >= 0 else "the call"
        self.slots[at].bound = bound
        # Only a size that the library is told bounds what it touches. One of ours is a minimum.
        if bound >= 0 and is_shared(self, <object> PyTuple_GET_ITEM(self.arguments, at)):
            self.narrow_to_run(<char*> address, nbytes)
        if nbytes == 0:
            return address
        try:
            if view != NULL:
                check_block(view, nbytes, described_by)
            elif address == NULL and bound >= 0:
                raise ArgumentError(f"is NULL, and {described_by} is {nbytes}")
            if <size_t> address & (align - 1):
                return self._aligned_stand_in(at, nbytes, align)
        except Error as error:
            raise self.blame(at, error) from None
        return address

    cdef void* _aligned_stand_in(self, int at, size_t nbytes, int align) except NULL:
        """The handle's own workspace, for one that is not aligned. Any other buffer is refused.

        C programs cut workspaces at any byte. Some of cuDNN's kernels take that, and others fault.
        """
        if (self.handle is None or self.handle.kind is not HANDLE
                or self.function.parameters[at].lower() != "workspace"
                or self.function.family in LASTING_WORKSPACES):
            check_alignment(self.slots[at].address, align)
        buffer = self.handle.scratch.lend(self, nbytes, self.handle.token)
        if self.capturing:
            self.handle._pin(buffer)
        cdef void* address = self.take(buffer, True).data
        check_alignment(address, align)
        return address

    cdef void* computed(self, int at, bint write, bint optional, int align) except? NULL:
        """A buffer whose extent the table computes: a `Layout`, bytes, or None if it is unused."""
        extent = self._run(self.function.hook(self.function.parameters[at]), False)
        self._note(at, extent)
        if type(extent) is Layout:
            return self.shaped(at, snapshot_of(extent), "the call", write, optional, align)
        nbytes = min(max(extent or 0, 0), <size_t> -1)
        return self.block(at, -1, nbytes, write, optional or not nbytes, align)

    cdef int apart(self, int written, int read) except -1:
        cdef size_t a = <size_t> self.slots[written].address, b = <size_t> self.slots[read].address
        if a and b and (b - a < self._filled(written) if a <= b else a - b < self._filled(read)) and (
                self._filled(written) and self._filled(read)):
            raise self.blame(written, ArgumentError(
                f"is the same memory as {self.function.parameters[read]}, or part of it, and this "
                f"call cannot work in place"))
        return 0

    cdef size_t _filled(self, int at) except? 1:
        """The bytes from a buffer's address on that are known to be all its own."""
        cdef int bound = self.slots[at].bound
        if bound < 0:
            return 1
        if self.slots[bound].mode == ABSENT:
            return <object> PyTuple_GET_ITEM(self.arguments, bound)
        cdef PyObject* snapshot = <PyObject*> (<Resource> self.slots[bound].address).snapshot
        return (<Snapshot> snapshot).nbytes if (<Snapshot> snapshot).dense else 1

    cdef void* room(self, int at, long long count, object item) except NULL:
        """Host memory for an output array, whose length is the argument at `at`."""
        if count < 0:
            raise self.blame(at, RangeError("a count cannot be negative, or 2^63 and more"))
        try:
            data = np.zeros(marshal.item_size(item) * <object> count + PADDING, np.uint8)
        except (MemoryError, ValueError):
            raise self.blame(at, OutOfMemoryError(f"no room for {count} results")) from None
        self.temporaries = (self.temporaries or []) + [data]
        return <void*> <size_t> data.__array_interface__["data"][0]

    cdef list listed(self, void* data, long long count, object item):
        return marshal.unpack((<char*> data)[:max(count, 0) * marshal.item_size(item)], item)

    cdef object created(self, void* raw, Kind kind):
        return kind.wrap(raw, True)

    cdef object kept(self, int holder, str name, void* raw, Kind kind):
        """The object that was set. If C code set the pointer, an int or a wrapper owning nothing."""
        kept = (<Resource> self.slots[holder].address)._kept
        thing = None if kept is None else kept.get(name)
        if raw == NULL or (thing is not None and (kind is None or (<Resource> thing).raw == raw)):
            return thing if raw != NULL else None
        return <size_t> raw if kind is None else kind.wrap(raw, False)

    cdef int destroy(self, int at) except -1:
        if self.arguments[at] is not None:
            self.arguments[at].close()
        return 0

    cdef int _note(self, int at, object value) except -1:
        if self.values is None:
            self.values = {}
        self.values[at] = value
        return 0

    cdef object _value(self, int at, bint as_numpy):
        """An argument as the table's expressions see it."""
        cdef Slot* slot = &self.slots[at]
        cdef Snapshot snapshot
        noted = self.values is not None and at in self.values
        if slot.mode != ABSENT:
            snapshot = self.snapshot(at)
            return None if snapshot is None else snapshot.value
        if not slot.is_buffer:
            return self.values[at] if noted else self.arguments[at]
        if slot.address == NULL or not as_numpy:
            return <size_t> slot.address or None
        if slot.bound < 0:
            extent = self.values[at]
        elif self.slots[slot.bound].mode != ABSENT:
            extent = self.snapshot(slot.bound).layout
        else:
            extent = self._value(slot.bound, False)
        if type(extent) is not Layout:
            extent = Layout.packed(np.uint8, (extent or 0,))
        return extent.at(<size_t> slot.address)

    cdef object _run(self, tuple hook, bint as_numpy):
        function, positions = hook
        values = [self.arguments[~at] if at < 0 else self._value(at, as_numpy) for at in positions]
        try:
            return function(*values)
        except Error as error:
            raise error._within(self.function.name) from None

    cdef int _check(self) except -1:
        """Run the table's check, unless it has passed for the same values before."""
        cdef int at
        if self.function.last_passed and self.nested is None:
            for at, gist in self.function.last_passed:
                if self._gist(at) is not gist:
                    break
            else:
                return 0
        hook = self.function.hook("check")
        key = [self.device]
        for resource in self.nested or ():
            key.append((<Resource> resource).snapshot or object())
        for position in hook[1]:
            at = ~position if position < 0 else position
            if self.slots[at].mode != ABSENT:
                key.append(self.snapshot(at) or object())
            elif self.slots[at].is_buffer:
                # Whether it is NULL, and its alignment up to 16 bytes.
                key.append(<size_t> self.slots[at].address % 16 if self.slots[at].address else -1)
            elif self.arguments[at] is not self.handle:
                key.append(self._value(at, False))
        if tuple(key) not in self.function.passed:
            self._run(hook, False)
            if len(self.function.passed) >= MAX_PASSED:
                self.function.passed.clear()
            self.function.passed.add(tuple(key))
        if self.nested is None and all([at >= 0 and self._gist(at) is not None for at in hook[1]]):
            self.function.last_passed = [(at, self._gist(at)) for at in hook[1]]
        return 0

    cdef inline object _gist(self, int at):
        """All that a check can learn of a descriptor or of an aligned buffer. For others, None."""
        cdef size_t address = <size_t> self.slots[at].address if self.slots[at].is_buffer else 0
        return True if address and not address % 16 else self.snapshot(at)

    cdef bint ready(self, bint has_results) except -1:
        """Whether to call `address` now. If not, `emulate`: on the reference device or in a dry run."""
        if self.dry:
            buffers = [self.slots[at].is_buffer and self.slots[at].address != NULL
                       for at in range(len(self.arguments))]
            self.dry = dry_calls.is_left_out(
                self.function.name, any(buffers), has_results or self.writes_descriptors)
            if self.dry:
                return False
        if self.function.has_check:
            self._check()
        if self.stream is not None:
            self.settle()
            if self.device == CPU:
                return False
        self.address = self.function.address
        if self.address == NULL:
            self.address = self.function.resolve()
        clear_error_text()
        return True

    cdef int done(self, int status) except -1:
        if status == 0:
            if self.n_foreign or self.alive is not None:
                self.end()
            return self._record(True) if self.writes_descriptors else 0
        text, cause = take_error_text(), None
        self.end()  # it may have enqueued part of its work
        self._record(False)
        hook = self.function.hook("rule")
        if hook is not None:
            try:
                self._run(hook, False)
            except Error as error:
                cause = str(error).removeprefix(f"{self.function.name}: ")
        raise failures.status_error(self.function.name, status, text, cause)

    cdef object emulate(self):
        if self.dry:
            return None
        rule, emulation = self.function.hook("rule"), self.function.hook("emulate")
        if emulation is None:
            raise failures.not_supported(
                f"{self.function.name} is not supported on the reference device")
        try:
            if rule is not None:
                self._run(rule, False)
            with np.errstate(all="ignore"):
                result = self._run(emulation, True)
        except Error as error:
            self._record(False)
            raise failures.as_refusal(error) from None
        except MemoryError as error:
            raise OutOfMemoryError(f"{self.function.name}: the host has no room: {error}") from None
        self._record(True)
        return result

    cdef int _record(self, bint succeeded) except -1:
        """Update the descriptors that the call wrote. A failure may have left them half set."""
        cdef Resource resource, written = None
        cdef int at
        cdef Mode mode
        for at in range(len(self.arguments)):
            mode = self.slots[at].mode
            if mode == SET or mode == UPDATE:
                resource = <Resource> self.slots[at].address
                resource.changed(succeeded and (mode == SET or resource.has_value))
                resource._follows = resource._follows and mode == UPDATE
                written = written or resource
        if succeeded:
            for holder, kept in self.function.keeps:
                (<Resource> self.arguments[holder]).hold(
                    self.function.parameters[kept], self.arguments[kept])
            if self.function.has_contents:
                written.snapshot = snapshot_of(self._run(self.function.hook("contents"), False))
        return 0


cdef inline bint is_c_pointer(object given) noexcept:
    return (PyObject_TypeCheck(given, <PyTypeObject*> VOID_POINTER)
            or PyObject_TypeCheck(given, <PyTypeObject*> TYPED_POINTER))


cdef int replace_argument(Call call, int at, object plain) except -1:
    """Let the table's expressions, and whatever keeps the argument, see its plain form."""
    call.arguments = (*call.arguments[:at], plain, *call.arguments[at + 1:])
    return 0


cdef inline bint is_ready(Resource resource, Kind kind) noexcept:
    return (resource.kind is kind and resource.snapshot is not None and resource.users >= 0
            and resource._kept is None and not (resource.is_closed or resource.shared))


cdef int claim(Resource resource, Mode mode) except -1:
    """Mark a descriptor as being read, or as being written."""
    resource.check_open()
    if mode == USE:
        resource.current()
        resource.check_open()  # reading the contents lets other threads run
    if mode == GET and not (resource.has_value or resource.shared):
        raise StateError(f"the {resource.kind.title} is not set, or its last setter failed")
    if mode == DESTROY:
        return 0
    if resource.users < 0 or (resource.users and (mode == SET or mode == UPDATE)):
        raise StateError(f"the {resource.kind.title} is in use, by another thread's call or as "
                         f"another argument of this one")
    resource.users = -1 if mode == SET or mode == UPDATE else resource.users + 1
    return 0


cdef inline void release(Resource resource) noexcept:
    resource.users = max(resource.users - 1, 0)
    if resource.is_closed and not resource.users:
        resource.let_go()


cdef object wrong_kind(object given, str wanted):
    cdef Kind kind = (<Resource> given).kind if isinstance(given, Resource) else None
    found = "None" if given is None else type(given).__name__ if kind is None else kind.title
    hint = f"; wrap a C pointer with {wanted}.from_handle()" if type(given) is int else ""
    if found == wanted:
        return StateError(f"the {wanted} was never initialised")
    return ArgumentTypeError(f"expected a {wanted}, not {found}{hint}")

"""One piece of work on a stream: its context, its arrays, and their order against other streams.

A `Launch` is used as begin, take each array, settle, enqueue the work, end. Whatever goes wrong
in between, dropping it puts everything back, so it must stay in a C variable: a traceback would
keep a Python one alive.
"""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF

from cydnn.runtime.driver cimport CPU, check, enter, leave
from cydnn.runtime.foreign cimport Origin, read
from cydnn.runtime.memory cimport (
    ESCAPED, LENT, OURS, Allocation, Memory, View, get_layout, in_dry_run)
from cydnn.runtime.stream_numbers cimport LEGACY
from cydnn.runtime.streams cimport Stream, in_capture, note_capture
from cydnn.runtime.uses cimport Region, region_of, run_of

from typing import Any

from cydnn.runtime import c_values, devices, dry_runs
from cydnn.runtime.errors import ArgumentError, StateError
from cydnn.runtime.layouts import Layout
from cydnn.runtime.memory import borrowers

cdef enum:
    UNORDERED = -1


cdef Launch launch_on(Stream stream):
    cdef Launch launch = Launch.__new__(Launch)
    launch.begin(stream, True)
    return launch


cdef View* look(object array, View* view) except NULL:
    """Describe an array without using it."""
    cdef Origin origin
    if isinstance(array, Memory):
        return &(<Memory> array).geometry
    origin.reader = NULL
    read(array, view, &origin, None)
    return view


def locate(array: Any) -> tuple[int, Layout, int]:
    """The address, layout and device ordinal of any library's array.

    A pointer of ctypes has an address and no elements.
    """
    cdef View spare
    if not isinstance(array, Memory) and isinstance(array, c_values.POINTERS):
        return c_values.plain_address(array), Layout.packed("uint8", (0,)), devices.resolve(None)
    cdef View* view = look(array, &spare)
    return <size_t> view.data, get_layout(view), view.device


@cython.no_gc
cdef class Launch:
    def __dealloc__(self):
        cdef Allocation allocation
        self._drop_uses()
        if self.spilled is not None:
            for allocation in self.spilled:
                allocation.busy -= 1
        leave(self.pushed)

    cdef int begin(self, Stream stream, bint sync) except -1:
        self.device = stream._ordinal
        self.pushed = enter(self.device)
        self.stream = stream
        self.sync = sync
        self.dry = in_dry_run()
        self.capturing = stream.raw != NULL and in_capture(stream.raw)
        if self.capturing:
            note_capture(stream)
        return 0

    cdef View* take(self, object array, bint write) except NULL:
        """Note that the work uses `array`. The view is good until the next `take`."""
        cdef View* view
        cdef Allocation allocation = None
        if isinstance(array, Memory):
            view = &(<Memory> array).geometry
            allocation = (<Memory> array).allocation
        else:
            view = self._take_foreign(array)
        if view.device != self.device and view.data != NULL:
            raise wrong_device(view.device, self.device)
        if write and view.readonly:
            raise ArgumentError(f"this {type(array).__name__} is read-only or lends only a copy, and "
                                f"the call writes it")
        if allocation is not None:
            if allocation.freed:
                raise StateError("the array's memory has been freed")
            if allocation.dry_run is not None and not self.dry:
                raise StateError("the array was made in a dry run, and has no memory")
            if self.n_uses == MAX_USES:
                self._spill()
            Py_INCREF(allocation)
            allocation.busy += 1
            self.uses[self.n_uses] = <PyObject*> allocation
            self.writes[self.n_uses] = write
            self.n_uses += 1
            if has_other_users(<PyObject*> allocation, self) and not (<Memory> array).is_pointer:
                self.narrow(view, view.data)
        if self.capturing and self.stream._recording is not None:
            self.stream._recording._uses(array, write, <size_t> view.data, get_layout(view))
        return view

    cdef void narrow(self, View* extent, char* address) noexcept:
        """Say that the work touches only these elements of the `DeviceArray` that it took last."""
        self._set_region(region_of(address, extent.itemsize, extent.ndim, extent.shape, extent.strides))

    cdef void narrow_to_run(self, char* address, size_t nbytes) noexcept:
        """`narrow`, for a run of bytes."""
        self._set_region(run_of(address, nbytes))

    cdef void _set_region(self, Region region) noexcept:
        if self.regions == NULL:
            self.regions = <Region*> PyMem_Calloc(MAX_USES, sizeof(Region))
        if self.regions != NULL:  # or else the whole allocation is ordered
            self.regions[self.n_uses - 1] = region

    cdef View* _take_foreign(self, object array) except NULL:
        cdef Origin* origin = &self.origin
        cdef object number = UNORDERED
        if self.sync and not self.capturing:
            number = <size_t> self.stream.raw or LEGACY
        lease = read(array, &self.spare, origin, number)
        if self.spare.device != self.device:
            return &self.spare
        if <size_t> origin.stream == LEGACY:
            origin.stream = NULL
        if self.device != CPU and origin.known and origin.stream != self.stream.raw:
            if self.sync:
                self._join(origin.stream)
            elif lease is None:
                lease = array
        if lease is not None:
            self.keep(lease)
        return &self.spare

    cdef int _join(self, void* other) except -1:
        """Wait for another library's stream now, and have it wait for ours at the end."""
        cdef int index
        for index in range(self.n_foreign):
            if self.foreign[index] == other:
                return 0
        if other != NULL and in_capture(other):
            if self.stream.raw == NULL:
                raise StateError(
                    "the array's library is capturing a graph, which the default stream cannot "
                    "join; set the handle's stream to the capturing one")
            self.capturing = True
        elif self.capturing:
            return 0  # a capture cannot wait for work outside it
        if self.n_foreign == MAX_FOREIGN:
            raise ArgumentError(f"the arrays are on more than {MAX_FOREIGN} other streams")
        check(self.stream.order(other, self.stream.raw), "waiting for the array's stream")
        self.foreign[self.n_foreign] = other
        self.n_foreign += 1
        return 0

    cdef int keep(self, object thing) except -1:
        """Keep `thing` alive until the work is done. A `Stream` is made to wait for it instead."""
        if self.alive is None:
            self.alive = []
        self.alive.append(thing)
        return 0

    cdef int settle(self) except -1:
        """Order the stream after other streams' uses of the arrays taken so far."""
        cdef Allocation allocation
        cdef Region* region
        cdef int index
        if self.dry:
            raise dry_runs.refusal("this call")
        while self.settled < self.n_uses:
            index = self.settled
            self.settled += 1
            if (<Allocation> self.uses[index]).borrowed and self.stream.raw != NULL and self.sync:
                self._join(NULL)
            if (<Allocation> self.uses[index]).reach == ESCAPED and self.sync and not self.capturing:
                join_borrowers(self, <Allocation> self.uses[index])
            if not (self.capturing or has_other_users(self.uses[index], self)):
                continue
            allocation = <Allocation> self.uses[index]
            if self.capturing:
                # Our graphs order their arrays at each launch. Others run where we cannot see.
                if self.stream._recording is None:
                    allocation.reach = ESCAPED
                elif allocation.reach == OURS:
                    allocation.reach = LENT
            else:
                region = NULL
                if self.regions != NULL and self.regions[index].low:
                    region = &self.regions[index]
                allocation.use(self.stream, region, self.writes[index] and self.sync)
        return 0

    cdef int end(self) except -1:
        """After the work is enqueued."""
        while self.n_foreign:
            self.n_foreign -= 1
            check(self.stream.order(self.stream.raw, self.foreign[self.n_foreign]),
                  "making the array's stream wait")
        if self.alive is not None:
            if not self.capturing:
                hand_over(self.stream, self.alive)
            elif self.stream._recording is not None:
                self.stream._recording._keeps(self.alive)
            self.alive = None
        return 0

    cdef int _spill(self) except -1:
        """Make room in `uses`. Its allocations stay busy until the launch is dropped."""
        cdef int index
        if not self.dry:
            self.settle()
        if self.spilled is None:
            self.spilled = []
        for index in range(self.n_uses):
            self.spilled.append(<Allocation> self.uses[index])
            (<Allocation> self.uses[index]).busy += 1
        self._drop_uses()
        return 0

    cdef void _drop_uses(self) noexcept:
        while self.n_uses:
            self.n_uses -= 1
            (<Allocation> self.uses[self.n_uses]).busy -= 1
            Py_DECREF(<object> self.uses[self.n_uses])
        self.settled = 0
        if self.regions != NULL:
            PyMem_Free(self.regions)
            self.regions = NULL


cdef int join_borrowers(Launch launch, Allocation allocation) except -1:
    """Wait for the side streams that an allocation was lent on, and have them wait at the end."""
    cdef Stream borrower
    for borrower in borrowers.get(<size_t> allocation.data, ()):
        if borrower is not launch.stream:
            launch.stream.follow(borrower)
            launch.keep(borrower)
    return 0


cdef int hand_over(Stream stream, list kept) except -1:
    """Let what a launch kept outlast the work that is now on `stream`."""
    cdef list things = []
    for thing in kept:
        if type(thing) is not Stream:
            things.append(thing)
        elif not in_capture((<Stream> thing).raw):  # a capture cannot wait for work outside it
            (<Stream> thing).follow(stream)
    return stream.hold(things) if things else 0


cdef object wrong_device(int found, int wanted):
    if found == CPU:
        return ArgumentError(f"the array is in host memory, and the call runs on GPU {wanted}; "
                             f"copy it there first")
    return ArgumentError(f"the array is on GPU {found}, and the call runs on "
                         f"{devices.describe(wanted)}")

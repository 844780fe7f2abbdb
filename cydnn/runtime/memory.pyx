"""Device memory from a stream-ordered pool. An allocation knows the streams that used it."""

cimport cython
from libc.stdint cimport int64_t
from libc.stdlib cimport free
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_NORESERVE, MAP_PRIVATE, PROT_READ, mmap, munmap
from posix.stdlib cimport posix_memalign

from cydnn.runtime.driver cimport CPU, MAX_DEVICES, Aside, api, begin_aside, check, end_aside, ended
from cydnn.runtime.streams cimport Stream, any_capture, in_capture
from cydnn.runtime.uses cimport (
    Region, Use, contains, may_overlap, new_use, run_of, wait_for_conflicts, with_use)

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from cydnn.runtime import devices, driver, dry_runs, dtypes, faults, unpooled
from cydnn.runtime.devices import MemoryUsage
from cydnn.runtime.dry_runs import DryRun
from cydnn.runtime.errors import ArgumentError, OutOfMemoryError, StateError
from cydnn.runtime.layouts import ALLOCATION_ALIGNMENT, Layout
from cydnn.runtime.streams import release_finished
from cydnn.typing import DeviceLike

cdef enum:
    OUT_OF_MEMORY = 2
    MAX_RECORDED_USES = 128
    PARKED_LIMIT = 256 << 20
    LEAST_PARKED = 64 << 10  # what a smaller block counts as, so that their number has a limit too
    SPARES = 61
    LARGEST_SPARE = 256 << 10

# For each GPU, (address, bytes) of memory that was dropped when it could not safely be freed: a
# stream unknown to us may use it, or a capture was under way. It goes after a wait for the device.
cdef dict parked = {}
cdef size_t parked_bytes = 0

# Small blocks that only the default stream used, kept for its next array of the same size. The
# driver's allocation and free together cost the host as much as a launch.
cdef struct Spare:
    char* data
    size_t nbytes
    int device

cdef Spare spares[SPARES]

# The bytes of a device's live allocations. The GIL guards them. A `bound` of 0 is not yet known.
cdef struct Ledger:
    size_t used, peak, bound

cdef Ledger ledgers[MAX_DEVICES + 1]
cdef bint lacks_pools[MAX_DEVICES]  # `_pool` finds out, before a GPU's first allocation
cdef int open_dry_runs = 0

# Each drops what a cache holds on the device with a given ordinal, when memory has run out.
on_shortage: list[Callable[[int], None]] = []

# By its address, the streams other than the default one that an `ESCAPED` allocation was lent on.
borrowers: dict[int, list[Stream]] = {}


cdef inline Ledger* ledger_of(int device) noexcept:
    return &ledgers[device - CPU]


@cache
def _pool(device: int) -> int:
    """A GPU's pool, or 0 if it cannot have one."""
    if not devices.attribute(device, "MEMORY_POOLS_SUPPORTED"):
        lacks_pools[<int> device] = True
        return 0
    cuda = driver.start()
    wanted = cuda.CUmemPoolProps()
    wanted.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    wanted.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    wanted.location.id = device
    pool = driver.call(device, "cuMemPoolCreate", wanted)
    # By default a pool is emptied at every synchronisation, and refilling it costs milliseconds.
    driver.call(device, "cuMemPoolSetAttribute", pool,
                cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                cuda.cuuint64_t(0xFFFFFFFFFFFFFFFF))
    return int(pool)


@cache
def _side_stream(device: int) -> Stream:
    return Stream(device)


def synchronize(device: DeviceLike | None = None) -> None:
    """Wait until all work on a device is done, that of other libraries too."""
    global parked_bytes
    ordinal = devices.resolve(device)
    if ordinal == CPU:
        return
    waiting = parked.pop(ordinal, [])
    try:
        driver.call(ordinal, "cuCtxSynchronize")
    except BaseException:
        parked.setdefault(ordinal, []).extend(waiting)
        raise
    for address, nbytes in waiting:
        parked_bytes -= <size_t> nbytes
        if lacks_pools[<int> ordinal]:
            unpooled.free(ordinal, address)
        else:
            driver.call(ordinal, "cuMemFreeAsync", address, _side_stream(ordinal).ptr)
    release_finished()
    faults.check(ordinal)


def release_memory(device: DeviceLike | None = None) -> None:
    """Wait for a device, and hand the memory that no array uses back to the driver."""
    ordinal = devices.resolve(device)
    cdef int at
    if ordinal != CPU:
        for at in range(SPARES):
            if spares[at].data != NULL and spares[at].device == ordinal:
                park(ordinal, spares[at].data, spares[at].nbytes)
                spares[at].data = NULL
        synchronize(ordinal)
        synchronize(ordinal)  # the first may free memory, which the pool sees only after a wait
        trim_pool(ordinal)


def trim_pool(device: int) -> None:
    """Hand back the memory whose freeing a wait has already seen. This waits for nothing."""
    if device != CPU and _pool(device):
        driver.call(device, "cuMemPoolTrimTo", _pool(device), 0)


def memory_usage(device: DeviceLike | None = None) -> MemoryUsage:
    """The bytes that cydnn's arrays and workspaces use on a device, and that its pool holds."""
    cdef int ordinal = devices.resolve(device)
    cdef Ledger* ledger = ledger_of(ordinal)
    reserved = ledger.used if ordinal == CPU else pool_bytes(ordinal, "RESERVED")
    return MemoryUsage(ledger.used, reserved, ledger.peak)


def reset_peak_memory(device: DeviceLike | None = None) -> None:
    """Let the `peak` of `cydnn.memory_usage` begin again from what is in use now."""
    cdef Ledger* ledger = ledger_of(devices.resolve(device))
    ledger.peak = ledger.used


def pool_bytes(device: int, kind: str) -> int:
    """The driver's own count of a GPU's pool: "USED" or "RESERVED"."""
    if not _pool(device):
        return unpooled.held_bytes(device)
    key = getattr(driver.start().CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{kind}_MEM_CURRENT")
    return int(driver.call(device, "cuMemPoolGetAttribute", _pool(device), key))


def set_bound(device: int, nbytes: int | None) -> None:
    """Let memory run out at `nbytes` in use, as on a smaller device. None is its real size."""
    ledger_of(device).bound = nbytes or 0


def set_pool_access(device: int, peer: int, enabled: bool) -> None:
    """Let `device` address the memory of the pool of `peer`, or stop that."""
    if not _pool(peer):
        unpooled.set_access(device, peer, enabled)
        return
    cuda = driver.start()
    access, flags = cuda.CUmemAccessDesc(), cuda.CUmemAccess_flags
    access.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = device
    access.flags = (flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE if enabled else
                    flags.CU_MEM_ACCESS_FLAGS_PROT_NONE)
    driver.call(peer, "cuMemPoolSetAccess", _pool(peer), [access], 1)


@contextmanager
def dry_run() -> Iterator[DryRun]:
    """Count the bytes that a `with` block would allocate on this thread, without taking them.

    New arrays have no memory, and no array is written, not even an older one: a call makes its
    results and its workspace, and leaves its work out. What needs values raises `StateError`, and so
    does work on the new arrays outside a dry run.
    """
    global open_dry_runs
    if in_dry_run():
        raise StateError("this thread is already in a dry run")
    run = dry_runs.this_thread.run = DryRun()
    open_dry_runs += 1
    try:
        yield run
    finally:
        open_dry_runs -= 1
        dry_runs.this_thread.run = None
        run._end()


cdef bint in_dry_run() except -1:
    return open_dry_runs and dry_runs.this_thread.run is not None


def is_dry() -> bool:
    """Whether this thread is in a dry run."""
    return in_dry_run()


cdef void park(int device, char* data, size_t nbytes) noexcept:
    global parked_bytes
    nbytes = max(nbytes, <size_t> LEAST_PARKED)
    parked_bytes += nbytes
    parked.setdefault(device, []).append((<size_t> data, nbytes))


cdef int take_from_pool(Allocation allocation) except -1:
    cdef int status, device = allocation.writer._ordinal
    cdef void* pool = <void*> <size_t> _pool(device)
    cdef void* stream = allocation.writer.raw
    cdef void* data = NULL
    cdef Aside aside
    if pool == NULL:
        allocation.data = <char*> <size_t> unpooled.allocate(device, allocation.nbytes)
        return allocation.data != NULL
    with nogil:
        aside = begin_aside(device)
        status = api.cuMemAllocFromPoolAsync(&data, allocation.nbytes, pool, stream)
        end_aside(aside)
    if status == OUT_OF_MEMORY:
        return 0
    check(status, "cuMemAllocFromPoolAsync")
    allocation.data = <char*> data
    return 1


cdef int take(Allocation allocation, bint capturing) except -1:
    """Give an allocation its memory, if there is enough."""
    cdef int device = allocation.writer._ordinal
    cdef Ledger* ledger = ledger_of(device)
    cdef void* data = NULL
    if not ledger.bound:
        ledger.bound = devices.properties(device).memory or <size_t> -1
    # Asked for more than there is, a pool may take all that is free before it fails.
    if allocation.nbytes > ledger.bound - min(ledger.used, ledger.bound):
        return 0
    if device == CPU:
        # As on the GPU, so that alignment checks agree.
        if posix_memalign(&data, ALLOCATION_ALIGNMENT, allocation.nbytes):
            return 0
        allocation.data = <char*> data
    elif not take_from_pool(allocation):
        return 0
    count_in(ledger, allocation.nbytes)
    if capturing:
        allocation.writer.synchronize()
    return 1


cdef inline void count_in(Ledger* ledger, size_t nbytes) noexcept:
    ledger.used += nbytes
    ledger.peak = max(ledger.peak, ledger.used)


cdef int pretend(Allocation allocation) except -1:
    """Give it addresses that nothing else has. Pages that cannot be written take no memory."""
    cdef void* data = mmap(NULL, allocation.nbytes, PROT_READ,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
    if data == MAP_FAILED:
        raise OutOfMemoryError(f"a dry run has no addresses left for {allocation.nbytes:,} bytes")
    allocation.data, allocation.dry_run = <char*> data, dry_runs.this_thread.run
    allocation.dry_run._count(allocation.nbytes)
    return 0


cdef bint is_default_stream_barred(int device) except -1:
    """Whether a blocking stream is being captured. Any work on the default one would spoil that."""
    if device == CPU or not any_capture():
        return False
    cdef Aside aside = begin_aside(device)
    cdef bint is_barred = in_capture(NULL)
    end_aside(aside)
    return is_barred


cdef Allocation allocate(size_t nbytes, Stream stream):
    cdef Allocation allocation = Allocation.__new__(Allocation)
    cdef int device = stream._ordinal
    allocation.nbytes = nbytes
    allocation.writer = stream
    if nbytes == 0:
        return allocation
    if in_dry_run():
        pretend(allocation)
        return allocation
    cdef Spare* spare = &spares[nbytes % SPARES]
    if (spare.data != NULL and spare.nbytes == nbytes and spare.device == device
            and stream.raw == NULL and not ended()):
        allocation.data, spare.data = spare.data, NULL
        count_in(ledger_of(device), nbytes)
        return allocation
    if device != CPU:
        driver.start()
    cdef bint capturing = stream.capturing() if stream.raw != NULL else is_default_stream_barred(device)
    if capturing:
        # Memory allocated on a capturing stream would belong to the graph, not to the array.
        allocation.writer = _side_stream(device)
    elif parked_bytes > PARKED_LIMIT and device in parked and not any_capture():
        synchronize(device)
    if take(allocation, capturing):
        return allocation
    if device == CPU or not (capturing or any_capture()):  # a capture forbids the wait
        for drop in on_shortage:
            drop(device)
        release_memory(devices.public(device))
    if take(allocation, capturing):
        return allocation
    free_text = "" if device == CPU else "{:,} of {:,} are free, and ".format(
        *driver.call(device, "cuMemGetInfo"))
    raise OutOfMemoryError(
        f"could not allocate {nbytes:,} bytes on {devices.describe(device)}: {free_text}"
        f"cydnn's arrays use {ledger_of(device).used:,}")


@cython.final
@cython.no_gc
cdef class Allocation:
    """A block of memory, the stream that last wrote it, and which streams have used which parts."""

    def __dealloc__(self):
        self.give_back()

    cdef int use(self, Stream stream, Region* region, bint write) except -1:
        """Order `stream` after the uses that it could race with. The context must be current.

        A `region` of NULL is the whole allocation.
        """
        cdef Region whole = run_of(self.data, self.nbytes)
        cdef list uses = self.uses
        if region == NULL:
            region = &whole
        elif region.low == region.high and self.nbytes:
            return 0
        if uses is not None and len(uses) >= MAX_RECORDED_USES:
            region, write = &whole, True  # after all of them, this one can stand for them
        if write and contains(region, &whole):
            if uses is None:
                stream.follow(self.writer)
            else:
                wait_for_conflicts(uses, stream, &whole, True)
            self.writer, self.uses = stream, None
            return 0
        if uses is None:
            uses = self.uses = [new_use(self.writer, &whole, True)]
        wait_for_conflicts(uses, stream, region, write)
        self.uses = with_use(uses, stream, region, write)
        if write:
            self.writer = stream
        return 0

    cdef int follow_readers(self, Stream stream, Region* region) except -1:
        """Order `stream` after the reads of a region. A write with `sync=False` counts as one."""
        cdef Use use
        for use in self.uses or ():
            if not use.write and may_overlap(&use.region, region):
                stream.follow(use.stream)
        return 0

    cdef void give_back(self) noexcept:
        cdef char* data = self.data
        cdef size_t nbytes = self.nbytes
        cdef Spare* spare = &spares[nbytes % SPARES]
        cdef Stream user, writer = self.writer
        self.data = NULL
        if data == NULL or ended():
            return
        if self.dry_run is not None:
            munmap(data, nbytes)
            self.dry_run._count(-<Py_ssize_t> nbytes)
            return
        ledger_of(writer._ordinal).used -= nbytes
        if self.reach == ESCAPED:
            borrowers.pop(<size_t> data, None)
        if writer._ordinal == CPU:
            free(data)
            return
        if (nbytes <= LARGEST_SPARE and writer.raw == NULL and self.reach == OURS and not self.uses
                and (spare.data == NULL or spare.device == writer._ordinal)):
            data, nbytes, spare.data, spare.nbytes = spare.data, spare.nbytes, data, nbytes
            spare.device = writer._ordinal
            if data == NULL:
                return
        cdef Aside aside = begin_aside(writer._ordinal)
        cdef bint waits = (self.reach == ESCAPED or lacks_pools[writer._ordinal]
                           or in_capture(writer.anchor()))
        if self.uses is not None:
            for user in {(<Use> use).stream for use in self.uses} - {writer}:
                waits = (waits or in_capture(user.anchor())
                         or writer.order(user.anchor(), writer.anchor()) != 0)
        if self.borrowed and writer.anchor() != NULL and not waits:
            waits = writer.order(NULL, writer.anchor()) != 0
        if not waits:
            api.cuMemFreeAsync(data, writer.anchor())
        end_aside(aside)
        if waits:
            park(writer._ordinal, data, nbytes)


cdef class Memory:
    """A view of an allocation: what a launch needs to know of a `DeviceArray`."""


cdef int set_layout(View* view, object layout) except -1:
    dtype, shape, strides = layout
    view.dtype = dtypes.code_of(dtype)
    view.itemsize = dtype.itemsize
    view.ndim = len(shape)
    if view.ndim > MAX_RANK:
        raise ArgumentError(f"an array of {len(shape)} axes; the limit is {MAX_RANK}")
    for axis in range(view.ndim):
        view.shape[axis] = shape[axis]
        view.strides[axis] = strides[axis]
    return 0


cdef object get_layout(View* view):
    return Layout(dtypes.dtype_of(view.dtype),
                  tuple([view.shape[axis] for axis in range(view.ndim)]),
                  tuple([view.strides[axis] for axis in range(view.ndim)]))


cdef int64_t dense_bytes(View* view) noexcept:
    """The bytes of an array whose elements fill one block, in any order; else -1."""
    cdef int64_t step = 1, size = 1
    cdef int axis
    for axis in range(view.ndim):
        size *= view.shape[axis]
    while step < size:
        for axis in range(view.ndim):
            if view.strides[axis] == step and view.shape[axis] > 1:
                step *= view.shape[axis]
                break
        else:
            return -1
    return size * view.itemsize

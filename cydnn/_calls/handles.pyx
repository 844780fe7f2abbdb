"""The state of a cuDNN handle: its device, its stream, its lock, and what its calls keep."""

from cydnn._calls.functions cimport symbol
from cydnn._calls.resources cimport Owner, Resource
from cydnn.runtime.driver cimport CPU
from cydnn.runtime.launch cimport Launch, launch_on
from cydnn.runtime.streams cimport Stream, default_stream, stream_at, to_stream
from cydnn.runtime.workspace cimport Workspace

import os
from collections.abc import Iterator
from typing import Any, Self

from cydnn._calls.generated import kinds
from cydnn.runtime import devices, driver, dry_runs, libraries, memory, remedies
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, CudnnError, LibraryError, StateError
from cydnn.runtime.scopes import contextmanager
from cydnn.typing import Buffer, DeviceLike, StreamLike

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutexattr_t:
        pass
    int PTHREAD_MUTEX_RECURSIVE
    int pthread_mutexattr_init(pthread_mutexattr_t*)
    int pthread_mutexattr_settype(pthread_mutexattr_t*, int)
    int pthread_mutex_init(pthread_mutex_t*, pthread_mutexattr_t*)
    int pthread_mutex_trylock(pthread_mutex_t*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)

cdef void* get_stream = NULL
cdef int forks = 0
cdef object generated = None
# By id, the handles that hold what another library's graph points to. We cannot see that graph end,
# so each lives until it is closed, even if it is dropped or its thread ends.
cdef dict in_foreign_graphs = {}


def _after_fork() -> None:
    global forks
    forks += 1


os.register_at_fork(after_in_child=_after_fork)


cdef object raw_calls():
    global generated
    if generated is None:  # an import runs Python code, where Ctrl-C could cut a cleanup short
        from cydnn._calls.generated import handle as generated  # which imports this module
    return generated


cdef class HandleBase(Resource):
    """What every call needs of a handle. `cydnn.Handle` adds the operations."""

    _given_stream: StreamLike | None  # the object that `stream` was last set to, unless it was an int
    _plans: dict[Any, Any]  # the kept plans, which `tuning.kept` fills

    def __cinit__(self):
        self.new_lock()
        self._plans, self._captured, self.plan_limit = {}, {}, 1024
        self.scratch, self.token, self.ordered = Workspace(), object(), True

    def __init__(self, device: DeviceLike | None = None, stream: StreamLike | None = None, *,
                 sync: bool = True, workspace: Workspace | None = None) -> None:
        cdef Stream queue = to_stream(stream, device)
        cdef Owner owner = Owner.__new__(Owner)
        if self.kind is not None:
            raise StateError("this Handle is already made")
        if workspace is not None:
            self.workspace = workspace
        owner.device = queue._ordinal
        if owner.device != CPU:
            owner.destructor = symbol("cudnnDestroy")
            owner.raw = <void*> <size_t> create(owner.device)
        self.raw, self.kind, self.owner, self.has_value = owner.raw, kinds.Handle, owner, True
        self.queue, self.ordered = default_stream(owner.device), sync
        self.stream = stream

    @classmethod
    def from_handle(cls, ptr: int, device: DeviceLike | None = None) -> Self:
        """Wrap a `cudnnHandle_t` that C code made, and still owns.

        Parameters
        ----------
        device
            The GPU that it was made on. By default it is the default device.
        """
        ordinal = devices.resolve(device)
        if ordinal == CPU:
            raise ArgumentError("a cudnnHandle_t belongs to a GPU, not to the reference device")
        cdef HandleBase handle = super(HandleBase, cls).from_handle(ptr)
        handle.owner.device, handle.queue = ordinal, default_stream(ordinal)
        return handle

    @property
    def device(self) -> int | str:
        """A GPU's number, or "cpu"."""
        self.check_open()
        return self.queue.device

    @property
    def stream(self) -> Stream:
        """The stream that calls go to. It can be set to any library's stream, or to None."""
        self.lock()  # another thread's search or capture has the handle on a stream of its own
        try:
            self.check_open()
            self.refresh()
            return self.queue
        finally:
            self.unlock()

    @stream.setter
    def stream(self, stream: StreamLike | None) -> None:
        cdef Stream queue = to_stream(stream, self.device)
        with self._locked():
            graph = self.queue._recording
            if graph is not None and graph._holds_its_handle and queue is not self.queue:
                raise StateError("the handle's stream cannot change inside its capture()")
            self._move(queue)
            self._given_stream = None if isinstance(stream, int) else stream

    def _move(self, stream: Stream) -> None:
        """Send later calls to `stream`, with no checks. The caller holds the lock."""
        if self.raw != NULL and (stream is not self.queue or self.shared):
            raw_calls().cudnnSetStream(self, stream.ptr)
        self.queue = stream
        self.owner.held = {"stream": stream}

    @property
    def sync(self) -> bool:
        """Whether calls are ordered against the other streams that use their arrays."""
        return self.ordered

    @sync.setter
    def sync(self, value: bool) -> None:
        self.ordered = value

    @property
    def workspace(self) -> Workspace:
        """The scratch memory of calls that are given none."""
        return self.scratch

    @workspace.setter
    def workspace(self, workspace: Workspace) -> None:
        if type(workspace) is not Workspace:
            raise ArgumentTypeError(
                f"workspace must be a cydnn.Workspace, not {type(workspace).__name__}")
        self.scratch = workspace

    def _settings(self) -> dict[str, Any]:
        return {"device": self.device, "stream": self.stream, "sync": self.sync}

    def _scratch(self, nbytes: int, workspace: Workspace | Buffer | None = None) -> Buffer | None:
        """The workspace for one call, from a `workspace=` argument: None, a `Workspace` or an array.

        An array comes back as it is, for the call to check. Lend, and call, with no other between.
        """
        self.check_open()
        if workspace is not None and type(workspace) is not Workspace:
            return workspace
        if not nbytes:
            return None
        cdef Workspace pool = self.scratch if workspace is None else workspace
        cdef Launch launch = launch_on(self.stream)
        buffer = pool.lend(launch, nbytes, self.token)
        if launch.capturing:
            self._pin(buffer)
        return buffer

    def _pin(self, thing: object) -> None:
        """During a capture, keep what the graph points to: with it if it is ours, else with us."""
        if self.queue._recording is not None:
            self.queue._recording._keeps(thing)
        elif self.queue.capturing():
            self._captured[id(thing)] = thing
            in_foreign_graphs[id(self)] = self

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep other threads off the handle, and make its context current."""
        self.lock()
        try:
            self.check_open()
            with driver.current(self.queue._ordinal):
                yield
        finally:
            self.unlock()

    @contextmanager
    def _on_private_stream(self) -> Iterator[tuple[Stream, Stream]]:
        """Lock the handle and move it to a new stream. Gives that stream, and the one it had."""
        if memory.is_dry():
            raise dry_runs.refusal("a search or a capture")
        with self._locked():
            home, given = self.stream, self._given_stream
            if home.is_capturing:
                raise StateError("a graph is being captured on the handle's stream; search and "
                                 "capture before that begins")
            private = Stream(self.device)
            try:
                self.stream = private
                yield private, home
            finally:
                if not self.is_closed:
                    self._move(home)
                    self._given_stream = given

    def close(self) -> None:
        """Destroy the handle with its plans and workspaces, after another thread's running call."""
        if self.is_closed or self.kind is None:
            return
        self.lock()
        try:
            Resource.close(self)
            self.blas = None
            self.scratch.forget(self.token)
            self._plans, self._captured, self.scratch = {}, {}, Workspace()
            in_foreign_graphs.pop(id(self), None)
        finally:
            self.unlock()

    cdef void new_lock(self) noexcept:
        cdef pthread_mutexattr_t recursive
        pthread_mutexattr_init(&recursive)
        pthread_mutexattr_settype(&recursive, PTHREAD_MUTEX_RECURSIVE)
        pthread_mutex_init(&self.mutex, &recursive)
        self.forks = forks

    cdef int lock(self) except -1:
        if self.forks != forks:  # the thread that held it does not exist in this process
            self.new_lock()
        if pthread_mutex_trylock(&self.mutex):
            with nogil:
                pthread_mutex_lock(&self.mutex)
        return 0

    cdef void unlock(self) noexcept:
        pthread_mutex_unlock(&self.mutex)

    cdef int refresh(self) except -1:
        """Notice a stream that C code has set."""
        global get_stream
        cdef void* stream = NULL
        if not self.shared:
            return 0
        if get_stream == NULL:
            get_stream = symbol("cudnnGetStream")
        with nogil:  # the log's callback may be waiting for the GIL on another thread
            (<int (*)(void*, void**) noexcept nogil> get_stream)(self.raw, &stream)
        if stream != self.queue.raw:
            self.queue, self._given_stream = stream_at(stream, self.queue._ordinal, None), None
        return 0


cdef object create(int device):
    libraries.load_cudnn_engines()
    capability = devices.properties(device).capability
    fault = remedies.cudnn_fault(libraries.cudnn_version(), libraries.cudnn_cuda(),
                                 libraries.driver_version() // 1000, capability)
    if fault and capability < remedies.TURING:  # cuDNN may start, and then fail at each kernel
        raise LibraryError(fault)
    try:
        with driver.current(device):
            return raw_calls().cudnnCreate()
    except CudnnError as error:
        if fault:
            error.args = (f"{error.args[0]}; {fault}", *error.args[1:])
        raise

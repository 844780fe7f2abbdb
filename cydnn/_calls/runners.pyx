# cython: boundscheck=False, wraparound=False
"""Work that is ready to run on bare addresses, and sequences of it. This is the hot path."""

cimport cython

from cydnn._calls.call cimport Call, begin
from cydnn._calls.functions cimport Function

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from cydnn import Handle

cdef enum:
    ALIGNMENT = 256  # of each array in a workspace

cdef Function RUN = Function("run", "", ("handle",))
WORKSPACE: int = -1


class Runner(Protocol):
    """A problem made ready to run."""

    @property
    def workspace_size(self) -> int:
        """The bytes that `run` needs."""

    def run(self, handle: Handle, addresses: Sequence[int], workspace: int) -> None:
        """Enqueue the work. The caller has checked the memory, and holds the handle."""


cdef class CompiledRunner:
    """A runner that a kept plan calls with no Python in between."""

    def run(self, handle: Handle, addresses: Sequence[int], workspace: int) -> None:
        """Enqueue the work. The caller has checked the memory, and holds the handle."""
        cdef void* tensors[MAX_TENSORS]
        cdef Call call = begin(RUN, (handle,))
        call.on_handle(0)
        for index, address in enumerate(addresses[:MAX_TENSORS]):
            tensors[index] = <void*> <size_t> address
        self.execute(call, tensors, <char*> <size_t> workspace)

    cdef int execute(self, Call call, void** tensors, char* workspace) except -1:
        raise NotImplementedError


cdef int execute_any(object runner, Call call, void** tensors, int count, char* workspace) except -1:
    cdef int index
    if isinstance(runner, CompiledRunner):
        return (<CompiledRunner> runner).execute(call, tensors, workspace)
    runner.run(call.handle, [<size_t> tensors[index] for index in range(count)], <size_t> workspace)
    return 0


class Place(NamedTuple):
    """An address: some bytes into the operand with this number, or into the WORKSPACE."""

    operand: int
    offset: int


@cython.final
cdef class Step:
    cdef object runner
    cdef int count
    cdef int operands[MAX_TENSORS]
    cdef Py_ssize_t offsets[MAX_TENSORS]


@cython.final
cdef class Steps(CompiledRunner):
    """Runners in turn. Its workspace holds the temporaries, and then the runners' own workspace."""

    cdef list steps
    cdef size_t temporaries, shared

    def __init__(self) -> None:
        self.steps = []

    def temporary(self, nbytes: int) -> Place:
        """Room for an array that lives from one step to another."""
        place = Place(WORKSPACE, self.temporaries)
        self.temporaries += (nbytes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
        self.measure()
        return place

    def add(self, runner: Runner, *places: Place) -> None:
        """Have the runner run next, on the operands at these places."""
        cdef Step step = Step.__new__(Step)
        step.runner, step.count = runner, len(places)
        for index, (operand, offset) in enumerate(places[:MAX_TENSORS]):
            step.operands[index], step.offsets[index] = operand, offset
        self.steps.append(step)
        self.shared = max(self.shared, runner.workspace_size)
        self.measure()

    cdef void measure(self) noexcept:
        self.workspace_size = self.temporaries + self.shared
        if self.workspace_size:
            self.workspace_size += ALIGNMENT

    cdef int execute(self, Call call, void** tensors, char* workspace) except -1:
        cdef void* addresses[MAX_TENSORS]
        cdef char* start = workspace + -<size_t> workspace % ALIGNMENT
        cdef char* base
        cdef Step step
        cdef int index
        for step in self.steps:
            for index in range(step.count):
                base = start if step.operands[index] < 0 else <char*> tensors[step.operands[index]]
                addresses[index] = base + step.offsets[index]
            execute_any(step.runner, call, addresses, step.count, start + self.temporaries)
        return 0

"""The plans that a handle keeps, and the hot path that finds one and runs it."""

cimport cython
from libc.stdint cimport int64_t, uint64_t

from cydnn._calls.call cimport Call
from cydnn._calls.extents cimport Snapshot, check_alignment, check_block
from cydnn._calls.handles cimport HandleBase
from cydnn._calls.runners cimport execute_any
from cydnn.runtime.memory cimport View, dense_bytes
from cydnn.runtime.workspace cimport Workspace

from typing import TYPE_CHECKING

from cydnn.runtime.errors import ArgumentTypeError, Error, StateError
from cydnn.tuning import planner, ways, winners

if TYPE_CHECKING:
    from cydnn import Candidate, Problem
    from cydnn._calls.runners import Runner

cdef enum:
    WORKSPACE_ALIGNMENT = 16

cdef object NAN = float("nan")  # as a key, it equals only itself
cdef size_t FULL_ALIGNMENT = ways.FULL_ALIGNMENT
cdef uint64_t clock = 0
cdef list changes = winners.changes


@cython.final
cdef class Kept:
    """A problem, and the way that it runs."""

    cdef readonly object problem, candidate
    cdef object runner, winners, changes
    cdef size_t workspace_size
    cdef uint64_t used


@cython.final
cdef class Attempt:
    """Lets the planner run a call. It holds no reference, since a traceback may outlive the call."""

    cdef void* call
    cdef void** tensors
    cdef int count

    def __call__(self, runner: Runner) -> None:
        if self.call == NULL:
            raise StateError("the call has ended")
        execute(<Call> self.call, runner, runner.workspace_size, self.tensors, self.count)


cdef int run(Call call, tuple what, object choice, bint deterministic, void** tensors, int count,
             bint wide) except -1:
    """Run a problem on checked addresses, by `choice`, or if that is None, by the best known way.

    `what` is a function that gives the problem, and then the snapshots of its arguments.
    """
    global clock
    cdef HandleBase handle = call.handle
    cdef size_t bits = FULL_ALIGNMENT
    cdef int index
    for index in range(count):
        bits |= <size_t> tensors[index]
    cdef double alpha = call.real(AT_ALPHA, not wide), beta = call.real(AT_BETA, not wide)
    key = (what, choice, bits & -bits, as_key(alpha), as_key(beta),
           deterministic, bytes_given(call, AT_WORKSPACE))
    cdef Kept kept = handle._plans.get(key)
    if kept is not None and kept.changes is not changes[0]:
        kept.changes = changes[0]
        if choice is None and kept.winners is not winners.lookup(handle, kept.problem):
            kept = None
    try:
        if kept is None:
            kept = first_run(call, key, tensors, count)
        else:
            execute(call, kept.runner, kept.workspace_size, tensors, count)
    except Error as error:
        raise error._within(call.function.name) from None
    finally:
        call.end()
    clock += 1
    kept.used = clock
    return 0


cdef inline object as_key(double scalar):
    if scalar != scalar:
        return NAN
    return scalar


cdef Kept first_run(Call call, tuple key, void** tensors, int count):
    cdef Attempt attempt = Attempt.__new__(Attempt)
    cdef Kept kept = Kept.__new__(Kept)
    cdef HandleBase handle = call.handle
    what, choice, *terms = key
    kept.problem = what[0](*[(<Snapshot> snapshot).value for snapshot in what[1:]])
    if choice is None:
        planner.search_if_asked(handle, kept.problem)
    kept.changes, kept.winners = changes[0], winners.lookup(handle, kept.problem)
    attempt.call, attempt.tensors, attempt.count = <void*> call, tensors, count
    try:
        kept.candidate, kept.runner = planner.first_that_runs(
            handle, kept.problem, choice, ways.Terms(*terms), attempt)
    finally:
        attempt.call = NULL
    kept.workspace_size = kept.runner.workspace_size
    if call.dry:  # cuDNN may yet refuse to run it
        return kept
    handle._plans.pop(key, None)
    if <size_t> len(handle._plans) >= handle.plan_limit:
        for old in by_age(handle._plans)[:len(handle._plans) - handle.plan_limit + 1]:
            del handle._plans[old]
    handle._plans[key] = kept
    return kept


cdef list by_age(dict plans):
    """The keys, the least recently used first."""
    ages = {key: (<Kept> kept).used for key, kept in plans.items()}
    return sorted(ages, key=ages.get)


cdef int execute(Call call, object runner, size_t nbytes, void** tensors, int count) except -1:
    cdef void* workspace = workspace_for(call, AT_WORKSPACE, nbytes)
    if call.dry:
        return 0
    call.settle()
    if call.capturing:
        call.handle._pin(runner)
    return execute_any(runner, call, tensors, count, <char*> workspace)


cdef inline Workspace pool_of(Call call, int at):
    given = call.arguments[at]
    if given is None:
        return call.handle.scratch
    return given if type(given) is Workspace else None


cdef object bytes_given(Call call, int at):
    """The most bytes that a workspace argument can give: None, a `Workspace` or an array."""
    cdef Workspace pool = pool_of(call, at)
    if pool is not None:
        return pool._limit
    cdef View* view = call._buffer(at, True, True)
    cdef int64_t nbytes
    try:
        if view == NULL:
            raise ArgumentTypeError("a plain int has no size; pass an array or a Workspace")
        nbytes = dense_bytes(view)
        if nbytes:
            check_block(view, 0, "the call")
            check_alignment(view.data, WORKSPACE_ALIGNMENT)
    except Error as error:
        raise call.blame(at, error) from None
    return nbytes


cdef void* workspace_for(Call call, int at, size_t nbytes) except? NULL:
    """The address of `nbytes` from a workspace argument, after `bytes_given` has checked it."""
    cdef Workspace pool = pool_of(call, at)
    cdef int other
    if pool is None and nbytes:
        for other in range(len(call.arguments)):
            if other != at and call.slots[other].is_buffer:
                call.apart(at, other)
    if pool is None or not nbytes:
        return call.slots[at].address
    buffer = pool.lend(call, nbytes, call.handle.token)
    if call.capturing:
        call.handle._pin(buffer)
    cdef void* address = call.take(buffer, True).data
    check_alignment(address, WORKSPACE_ALIGNMENT)
    return address


def kept_plans(handle: HandleBase) -> list[tuple[Problem, Candidate]]:
    """Each kept problem with its `Candidate`, the most recently used last."""
    plans = dict(handle._plans)
    return [(plans[key].problem, plans[key].candidate) for key in by_age(plans)]

"""`Plan`: a problem and one way to run it, as a function of its arrays."""

cimport cython

from cydnn._calls.call cimport FLOAT64, Call, begin
from cydnn._calls.extents cimport Snapshot, snapshot_of
from cydnn._calls.functions cimport Function
from cydnn._calls.runners cimport MAX_TENSORS
from cydnn.tuning.kept cimport AT_HANDLE, AT_REST, run

from typing import TYPE_CHECKING

from cydnn.runtime.errors import ArgumentError, ArgumentTypeError

if TYPE_CHECKING:
    from collections.abc import Sequence
    from enum import IntEnum

    from cydnn import Candidate, Handle, Problem, Workspace
    from cydnn.capi import cudnnMathType_t
    from cydnn.runtime.layouts import Layout
    from cydnn.tuning.choices import Choice
    from cydnn.typing import Array, Buffer


@cython.final
cdef class Routine:
    """A problem as a function of its arrays, which runs by the handle's kept plan.

    `layouts` are those that the arrays have, if they are other views of the problem's memory.
    """

    cdef readonly object problem
    cdef Function function
    cdef tuple what, layouts
    cdef int inputs
    cdef unsigned long may_be_output  # a bit for each operand

    def __init__(self, name: str, problem: Problem, layouts: Sequence[Layout] = ()) -> None:
        self.problem, self.what = problem, (itself, snapshot_of(problem))
        self.function = Function(name, "", ("handle", "workspace", "alpha", "beta", *problem.operands))
        self.layouts = tuple([snapshot_of(layout) for layout in layouts or problem.layouts])
        operands = problem._operands
        self.inputs = sum([not operand.written for operand in operands])
        for at, operand in enumerate(operands):
            self.may_be_output |= operand.may_be_output << at

    def __call__(self, handle: Handle, *arrays: Buffer, workspace: Workspace | Array | None = None,
                 choice: Choice | int | None = None, deterministic: bool = False) -> None:
        self.on((handle, workspace, 1.0, 0.0) + arrays, choice, deterministic)

    cdef int on(self, tuple arguments, object choice, bint deterministic) except -1:
        cdef void* tensors[MAX_TENSORS]
        cdef bint in_place
        cdef int index, written, last = len(self.layouts) - 1
        if len(arguments) != AT_REST + last + 1:
            raise ArgumentTypeError(f"the plan takes ({', '.join(self.problem.operands)}), not "
                                    f"{len(arguments) - AT_REST} arrays")
        cdef Call call = begin(self.function, arguments)
        call.on_handle(AT_HANDLE)
        for index in range(last + 1):
            tensors[index] = call.shaped(
                AT_REST + index, <Snapshot> self.layouts[index], "the plan", index >= self.inputs,
                False, 1)
        for written in range(self.inputs, last + 1):
            for index in range(written):
                in_place = written == last and self.may_be_output >> index & 1
                if not in_place or tensors[index] != tensors[written]:
                    call.apart(AT_REST + written, AT_REST + index)
        return run(call, self.what, choice, deterministic, tensors, last + 1,
                   (<Snapshot> self.layouts[last]).wanted.dtype == FLOAT64)


@cython.final
cdef class Plan:
    """An algorithm or engine, its math type and its workspace, fixed for one problem.

    Call it with the problem's operands: (x, w, y), (w, dy, dx) or (x, dy, dw) for a convolution,
    and a graph's inputs and then its outputs. Plans come from a search's results, or from a
    problem's `plan`.

    Parameters
    ----------
    problem
        What it computes. Its `operands` name the arrays of a call.
    candidate
        The row of the way that it runs, which must not be a refused one.
    """

    cdef readonly object handle, problem, candidate
    cdef Routine routine
    cdef object key

    def __init__(self, handle: Handle, problem: Problem, candidate: Candidate) -> None:
        if not candidate.ok:
            raise ArgumentError(f"{candidate.choice} was refused: {candidate.refusal}")
        self.handle, self.problem, self.candidate = handle, problem, candidate
        self.routine, self.key = Routine("Plan", problem), candidate.choice

    def __call__(self, *arrays: Buffer, alpha: float = 1.0, beta: float = 0.0,
                 workspace: Workspace | Array | None = None, handle: Handle | None = None) -> None:
        """Compute output = alpha * result + beta * output.

        Parameters
        ----------
        *arrays
            The arrays that the problem's `operands` name, laid out as its `layouts` say.
        handle
            The handle to run on. By default it is the plan's own.
        """
        self.routine.on((self.handle if handle is None else handle, workspace, alpha, beta) + arrays,
                        self.key, False)

    @property
    def choice(self) -> Choice:
        """The way that it runs, such as an `Engine`."""
        return self.key

    @property
    def algo(self) -> IntEnum | None:
        """The legacy algorithm, or None for an engine."""
        return self.candidate.algo

    @property
    def math_type(self) -> cudnnMathType_t:
        return self.candidate.math_type

    @property
    def workspace_size(self) -> int:
        return self.candidate.workspace_size

    @property
    def deterministic(self) -> bool:
        return self.candidate.deterministic

    def __repr__(self) -> str:
        return f"<Plan: {self.problem} by {self.key}, workspace {self.workspace_size:,} bytes>"


cdef object itself(object problem):
    return problem

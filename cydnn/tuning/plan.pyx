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
    from enum import IntEnum

    from cydnn import Candidate, Handle, Problem, Workspace
    from cydnn.capi import cudnnMathType_t
    from cydnn.tuning.choices import Choice
    from cydnn.typing import Array, Buffer


@cython.final
cdef class Plan:
    """An algorithm or engine, its math type and its workspace, fixed for one problem.

    Call it with the problem's operands: (x, w, y), (w, dy, dx) or (x, dy, dw) for a convolution,
    and a graph's inputs and then its outputs. Plans come from a search's results, or from a
    problem's `plan`.
    """

    cdef readonly object handle, problem, candidate
    cdef Function function
    cdef tuple what, layouts
    cdef object key
    cdef int inputs
    cdef unsigned long may_be_output  # a bit for each operand

    def __init__(self, handle: Handle, problem: Problem, candidate: Candidate) -> None:
        if not candidate.ok:
            raise ArgumentError(f"{candidate.choice} was refused: {candidate.refusal}")
        self.handle, self.problem, self.candidate = handle, problem, candidate
        names = ("handle", "workspace", "alpha", "beta", *problem.operands)
        self.function = Function("Plan", "", names)
        self.layouts = tuple([snapshot_of(layout) for layout in problem.layouts])
        operands = problem._operands
        self.inputs = sum([not operand.written for operand in operands])
        for at, operand in enumerate(operands):
            self.may_be_output |= operand.may_be_output << at
        self.what, self.key = (itself, snapshot_of(problem)), candidate.choice

    def __call__(self, *arrays: Buffer, alpha: float = 1.0, beta: float = 0.0,
                 workspace: Workspace | Array | None = None, handle: Handle | None = None) -> None:
        """Compute output = alpha * result + beta * output, on `handle` if given."""
        cdef void* tensors[MAX_TENSORS]
        cdef bint in_place
        cdef int index, written, last = len(self.layouts) - 1
        if len(arrays) != last + 1:
            raise ArgumentTypeError(
                f"the plan takes ({', '.join(self.problem.operands)}), not {len(arrays)} arrays")
        cdef Call call = begin(
            self.function, (self.handle if handle is None else handle, workspace, alpha, beta) + arrays)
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
        run(call, self.what, self.key, False, tensors, last + 1,
            (<Snapshot> self.layouts[last]).wanted.dtype == FLOAT64)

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

# cython: boundscheck=False, wraparound=False
"""Runs a problem's kept plan on a function's arrays, with no descriptors. This is the hot path."""

cimport cython

from cydnn._calls.call cimport Call, begin
from cydnn._calls.extents cimport Snapshot, snapshot_of
from cydnn._calls.functions cimport Function
from cydnn._calls.operands cimport new_result, read_operands, snapshot_for
from cydnn.runtime.memory cimport View
from cydnn.tuning.kept cimport AT_HANDLE, AT_REST, run

from typing import TYPE_CHECKING, Any

from cydnn.runtime.errors import Error

if TYPE_CHECKING:
    from cydnn import Handle, Problem
    from cydnn.typing import Array

# The arrays of `conv`.
cdef enum:
    INPUT, WEIGHT, BIAS, RESIDUAL, OUT, ARRAYS

cdef tuple FIRST_NAMES = ("handle", "workspace", "alpha", "beta")  # as `kept.run` reads them
cdef tuple ARRAY_NAMES = ("input", "weight", "bias", "residual", "out")
cdef Function CONV = Function("conv", "", FIRST_NAMES + ARRAY_NAMES)


@cython.final
cdef class Planned:
    """A problem of the function `name`. Call it on arrays that are known to be its operands' memory."""

    cdef Function function
    cdef tuple what
    cdef bint deterministic

    def __init__(self, name: str, problem: Problem, deterministic: bool = False) -> None:
        self.function = Function(name, "", FIRST_NAMES + problem.operands)
        self.what, self.deterministic = (itself, snapshot_of(problem)), deterministic

    def __call__(self, handle: Handle, *arrays: Array) -> None:
        cdef void* tensors[ARRAYS]
        cdef int at, count = min(len(arrays), ARRAYS)
        cdef Call call = begin(self.function, (handle, None, 1.0, 0.0) + arrays)
        call.on_handle(AT_HANDLE)
        for at in range(count):
            tensors[at] = call._buffer(AT_REST + at, at == count - 1, False).data
        run(call, self.what, None, self.deterministic, tensors, count, False)


cdef object itself(object problem):
    return problem


@cython.final
cdef class Shortcut:
    """All that `conv` needs for arrays that need no copy. With no plan, some do need one.

    `zeros` is the snapshot of a bias that the problem takes and the caller does not give.
    """

    cdef Planned planned
    cdef Snapshot result, zeros

    def __init__(self, planned: Planned | None = None, result: Any = None, zeros: Any = None) -> None:
        self.planned, self.result, self.zeros = planned, result, zeros


def conv(shortcuts: Any, handle: Any, input: Any, weight: Any, bias: Any, residual: Any, out: Any,
         settings: tuple[Any, ...]) -> Any:
    """`functional.conv`'s result, or None if it must go the long way, which also names any mistake.

    `shortcuts(*snapshots, *settings)` gives a `Shortcut`.
    """
    cdef char* addresses[ARRAYS]
    cdef Shortcut shortcut
    cdef tuple snapshots
    if handle is None:
        handle = read_operands("conv", None, ARRAY_NAMES, (input, weight, bias, residual, out))[0]
    cdef Call call = begin(CONV, (handle, None, 1.0, 0.0, input, weight, bias, residual, out))
    try:
        call.on_handle(AT_HANDLE)
        snapshots = (take(call, INPUT, addresses), take(call, WEIGHT, addresses),
                     take(call, BIAS, addresses), take(call, RESIDUAL, addresses),
                     take(call, OUT, addresses))
        shortcut = shortcuts(*(snapshots + settings))
    except Error:
        shortcut = None
    if shortcut is None or shortcut.planned is None or not are_usable(snapshots, addresses):
        call.end()
        return None
    try:
        if out is None:
            out = new_result(call.handle, shortcut.result)
            addresses[OUT] = call.take(out, True).data
        if shortcut.zeros is not None:
            bias = new_result(call.handle, shortcut.zeros).fill(0, stream=call.stream)
            addresses[BIAS] = call.take(bias, False).data
    except Error as error:
        call.end()
        raise error._within("conv") from None
    cdef void* tensors[ARRAYS]
    cdef int at, count = 0
    for at in range(ARRAYS):
        if addresses[at] != NULL:
            tensors[count] = addresses[at]
            count += 1
    run(call, shortcut.planned.what, None, False, tensors, count, False)
    return out


cdef object take(Call call, int at, char** addresses):
    """Note an array's use and its address, and give its snapshot. None stays None."""
    array = call.arguments[AT_REST + at]
    if array is None:
        addresses[at] = NULL
        return None
    cdef View* view = call.take(array, at == OUT)
    addresses[at] = view.data
    return snapshot_for(view)


cdef bint are_usable(tuple snapshots, char** addresses) noexcept:
    """Whether dense arrays are aligned to their elements, and apart from `out` or its residual."""
    cdef char* out = addresses[OUT]
    cdef size_t itemsize = (<Snapshot> snapshots[INPUT]).wanted.itemsize
    cdef int at
    for at in range(ARRAYS):
        if <size_t> addresses[at] & (itemsize - 1):
            return False
    for at in range(OUT if out != NULL else 0):
        if addresses[at] == NULL or (at == RESIDUAL and addresses[at] == out):
            continue
        if (addresses[at] < out + (<Snapshot> snapshots[OUT]).nbytes
                and out < addresses[at] + (<Snapshot> snapshots[at]).nbytes):
            return False
    return True

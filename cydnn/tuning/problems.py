"""What planning and search need to know of a problem, and of the ways to run it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from cydnn._backend.engines import Engine
from cydnn._calls.failures import not_supported
from cydnn._calls.generated.types import cudnnMathType_t
from cydnn._calls.options import MATH_TYPE
from cydnn.runtime import errors
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.layouts import Layout

# No engine gains from more, and `kept.pyx` has the same figure.
FULL_ALIGNMENT = 32

# The failures of one way to run a problem, after which another may still work.
REFUSALS = (
    errors.NotSupportedError,
    errors.BadParamError,
    errors.InternalError,
    errors.ExecutionFailedError,
    errors.OutOfMemoryError,
    errors.CublasError,
)

# For each type, the relative error past which a result is wrong.
TOLERANCES = {"float64": 1e-9, "float32": 2e-3, "float16": 1e-2, "bfloat16": 4e-2}

# Part of an output, and the float64 values that belong there.
Sample = tuple[tuple[slice, ...], np.ndarray[Any, Any]]


class Algorithm(NamedTuple):
    """A legacy algorithm with its math type. One means little without the other."""

    algo: Any
    math_type: cudnnMathType_t

    @property
    def name(self) -> str:
        """The algorithm's own part of its C name."""
        name = repr(self.algo).rpartition("ALGO_")[2]
        return f"ALGO_{name}" if name.isdigit() else name

    def __str__(self) -> str:
        return f"{self.name} ({MATH_TYPE.word(self.math_type)})"


class Repacked(NamedTuple):
    """A choice that runs on packed copies, for strides that nothing in cuDNN takes."""

    format: str
    choice: Any

    def __str__(self) -> str:
        return f"{self.choice} on {self.format} copies"


class Unfused(NamedTuple):
    """A convolution's choice, with separate kernels for what follows it."""

    choice: Any

    def __str__(self) -> str:
        return f"{self.choice} unfused"


class Rewritten(NamedTuple):
    """A choice for an equal problem, which the rewrite of this name gives."""

    rewrite: str
    choice: Any

    def __str__(self) -> str:
        return f"{self.choice} after {self.rewrite}"


class OwnKernel(NamedTuple):
    """One of cydnn's kernels, and its knobs as (name, value)."""

    kernel: str
    knobs: tuple[tuple[str, int], ...] = ()

    def __str__(self) -> str:
        return " ".join([f"{self.kernel} kernel", *(f"{name}={value}" for name, value in self.knobs)])


Choice = Engine | Algorithm | Repacked | Unfused | Rewritten | OwnKernel


def as_choice(algo: Any) -> Choice | int:
    """The choice in an `algo` argument. A bare legacy algorithm, with no math type, stays an int."""
    if cause := getattr(algo, "refusal", None) or getattr(algo, "status", None):
        raise errors.ArgumentError(f"algo is a row that was refused: {cause!r}")
    choice = getattr(algo, "choice", algo) if not isinstance(algo, Choice) else algo
    if isinstance(choice, int | Choice):
        return choice
    if hasattr(choice, "mathType"):
        return Algorithm(choice.algo, choice.mathType)
    if isinstance(choice, np.integer):
        return int(choice)
    raise errors.ArgumentTypeError(
        f"algo must be None, an algorithm's constant, or a row of a search or of cudnnFind*, not "
        f"{algo!r:.80}"
    )


class Terms(NamedTuple):
    """All that decides, beside the problem and the device, which ways are valid."""

    alignment: int = FULL_ALIGNMENT
    alpha: float = 1.0
    beta: float = 0.0
    deterministic: bool = False
    workspace_limit: int | None = None

    @property
    def aligned(self) -> Terms:
        """The same terms for arrays of our own."""
        return self._replace(alignment=FULL_ALIGNMENT)


class Runner(Protocol):
    """A problem made ready to run."""

    @property
    def workspace_size(self) -> int: ...

    def run(self, handle: Any, addresses: Sequence[int], workspace: int) -> None:
        """Enqueue the work. The caller has checked the memory, and holds the handle."""


class Way(NamedTuple):
    """One way to run a problem. `build` raises one of `REFUSALS` if it turns out to be none.

    Ways that differ only in their knobs have one `family`.
    """

    choice: Choice
    math_type: cudnnMathType_t
    notes: tuple[str, ...]
    build: Callable[[], Runner]
    forbidden: str | None = None
    family: Hashable = None

    @property
    def deterministic(self) -> bool:
        return "nondeterministic" not in self.notes

    def runner(self, terms: Terms) -> Runner:
        """`build`, if the terms allow it. Its results are not yet trusted."""
        if self.forbidden:
            raise not_supported(self.forbidden)
        if terms.deterministic and not self.deterministic:
            raise not_supported("it is not deterministic")
        runner, limit = self.build(), terms.workspace_limit
        if limit is not None and runner.workspace_size > limit:
            raise errors.OutOfMemoryError(
                f"it needs a workspace of {runner.workspace_size} bytes, and may have {limit}"
            )
        return runner


class Problem(Protocol):
    """An operation with all its shapes and settings. It is immutable, and equal by value.

    One with several outputs, which come last, has their count as `outputs`, and one sample for each.
    One whose output may be an input has that operand's index as `in_place`.
    """

    @property
    def operands(self) -> tuple[str, ...]:
        """The names of the arrays. The last is the output."""

    @property
    def layouts(self) -> tuple[Layout, ...]:
        """The memory of each operand."""

    @property
    def flops(self) -> int:
        """The multiplications and additions of the plain method."""

    @property
    def tolerance(self) -> float:
        """The relative error past which a result is wrong, and not merely rounded."""

    def _ways(self, handle: Any, terms: Terms) -> Iterator[Way]:
        """Every way, in the order that cuDNN's heuristics prefer."""

    def _last_resorts(self, handle: Any, terms: Terms) -> Iterator[Way]:
        """The ways to try when none of `_ways` works."""

    def _way(self, handle: Any, terms: Terms, choice: Any) -> Way:
        """A way that was chosen before."""

    def _samples(self, inputs: Sequence[DeviceArray]) -> list[Sample]:
        """Enough of the right output to tell a wrong one."""

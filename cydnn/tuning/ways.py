"""A way to run a problem, and the terms that it must meet."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

from cydnn._calls.failures import not_supported
from cydnn._calls.generated.types import cudnnMathType_t
from cydnn._calls.runners import Runner
from cydnn.runtime import errors
from cydnn.tuning.choices import Choice

FULL_ALIGNMENT = 32  # no engine gains from more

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


def without_frames(error: errors.Error) -> errors.Error:
    """Drop a refusal's frames, which would hold their callers' arrays until the next collection."""
    error.__traceback__ = error.__context__ = error.__cause__ = None  # its causes have frames too
    return error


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


class Way(NamedTuple):
    """One way to run a problem. `build` raises one of `REFUSALS` if it turns out to be none.

    Ways that differ only in their knobs have one `family`. Problems that share a compiled plan name it
    as their way's `subject`, and one trial then serves them all.
    """

    choice: Choice
    math_type: cudnnMathType_t
    notes: tuple[str, ...]
    build: Callable[[], Runner]
    forbidden: str | None = None
    family: Hashable = None
    subject: Hashable = None

    @property
    def deterministic(self) -> bool:
        return "nondeterministic" not in self.notes

    def suits(self, terms: Terms) -> bool:
        """Whether it may serve, as far as that is known before it is built."""
        return not self.forbidden and (self.deterministic or not terms.deterministic)

    def runner(self, terms: Terms) -> Runner:
        """`build`, if the terms allow it. Its results are not yet trusted."""
        if self.forbidden:
            raise not_supported(self.forbidden)
        if terms.deterministic and not self.deterministic:
            raise not_supported("it is not deterministic")
        try:
            runner, limit = self.build(), terms.workspace_limit
        except (errors.CompileError, errors.LibraryError) as error:  # cuDNN may do without these
            raise not_supported(str(error)) from None
        if limit is not None and runner.workspace_size > limit:
            raise errors.OutOfMemoryError(
                f"it needs a workspace of {runner.workspace_size} bytes, and may have {limit}"
            )
        return runner

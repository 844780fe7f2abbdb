"""`contextmanager`, for blocks that hold a lock, a context or a capture.

The standard one runs Python code between the generator and the block. Ctrl-C can strike there, and
the cleanup then waits for as long as the traceback lives, which in a notebook is for ever.
"""

cimport cython

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

if TYPE_CHECKING:
    _P = ParamSpec("_P")
    _T = TypeVar("_T")


@cython.final
cdef class _Scope:
    cdef object steps

    def __enter__(self) -> Any:
        return next(self.steps)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if kind is None:
            next(self.steps, None)
        else:
            self.steps.close()


def contextmanager(
    function: Callable[_P, Iterator[_T]]
) -> Callable[_P, AbstractContextManager[_T, None]]:
    """For a generator in Cython. An exception in the block reaches it as `GeneratorExit`."""
    def scope(*args: Any, **kwargs: Any) -> Any:
        cdef _Scope made = _Scope.__new__(_Scope)
        made.steps = function(*args, **kwargs)
        return made

    return wraps(function)(scope)

"""Every exception that cydnn raises. Each is an `Error` and, where one fits, a built-in too."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self


class Error(Exception):
    """The base of all cydnn errors."""

    _outermost: str | None = None  # the name that `_within` last put in front

    def _within(self, place: str) -> Self:
        """Put the function, the argument, or "function: argument" that was at fault in front.

        A function that calls a kernel or another function of its own name is named once.
        """
        if place != self._outermost:
            self.args = (f"{place}: {self.args[0]}", *self.args[1:])
            self._outermost = place.partition(": ")[0]
        return self


class named:
    """A block whose errors are `_within` a place. A hot path uses `try`, which costs nothing."""

    def __init__(self, place: str) -> None:
        self.place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Error):
            error._within(self.place)


class ArgumentError(Error, ValueError):
    """An argument has the right type and a wrong value."""


class ArgumentTypeError(Error, TypeError):
    """An argument, or the elements of an array, have the wrong type."""


class RangeError(ArgumentError, OverflowError):
    """A number does not fit the C type that it is passed as."""


class ArrayIndexError(Error, IndexError):
    """An index lies outside its array."""


class ExportError(Error, BufferError):
    """An array cannot be lent to another library in the form that it asks for."""


class StateError(Error, ValueError, RuntimeError):
    """An object is closed, unset or busy, or the call is not allowed at this moment."""


class OutOfMemoryError(Error, MemoryError):
    """Memory ran out, or a workspace reached its limit."""


@contextmanager
def host_memory() -> Iterator[None]:
    """Around work in NumPy, whose `MemoryError` becomes an `OutOfMemoryError`."""
    try:
        yield
    except Error:
        raise
    except MemoryError as error:
        raise OutOfMemoryError(f"the host has no room: {error}") from None


class LibraryError(Error, OSError):
    """One of NVIDIA's libraries is missing, mismatched or too old."""


class CacheError(Error, ValueError):
    """A file of saved searches is unreadable, corrupt, or of a newer format."""


class CompileError(Error, ValueError):
    """CUDA source does not compile. The message has the compiler's."""


class NoDeviceError(Error, RuntimeError):
    """There is no usable GPU."""


class _StatusError(Error, RuntimeError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, status)
        self.status = status

    def __str__(self) -> str:
        return str(self.args[0])


class CudaError(_StatusError):
    """The CUDA driver failed. `status` is its `CUresult`."""


class CublasError(_StatusError):
    """cuBLAS returned a failing status. `status` is its `cublasStatus_t`."""


class CurandError(_StatusError):
    """cuRAND returned a failing status. `status` is its `curandStatus_t`."""


class CusparseError(_StatusError):
    """cuSPARSE returned a failing status. `status` is its `cusparseStatus_t`."""


class CusolverError(_StatusError):
    """cuSOLVER returned a failing status. `status` is its `cusolverStatus_t`."""


class NcclError(_StatusError):
    """NCCL returned a failing status. `status` is its `ncclResult_t`."""


class CudnnError(_StatusError):
    """cuDNN returned a failing status. `status` is its `cudnnStatus_t`."""


class NotInitializedError(CudnnError):
    """A 1000 status: the library could not start."""


class BadParamError(CudnnError, ArgumentError):
    """A 2000 status: the arguments are wrong, or do not agree with each other."""


class NotSupportedError(CudnnError, NotImplementedError):
    """A 3000 status: the arguments make sense, but nothing implements them."""


class InternalError(CudnnError):
    """A 4000 status: cuDNN failed inside."""


class AllocationError(InternalError, OutOfMemoryError):
    """cuDNN could not allocate memory of its own."""


class ExecutionFailedError(CudnnError):
    """A 5000 status: a kernel or another CUDA library failed."""

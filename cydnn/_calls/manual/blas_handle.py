"""The cuBLAS calls that make a handle or change its state, which `BlasHandle` must know about."""

from __future__ import annotations

from cydnn._calls.blas import BlasHandle
from cydnn._calls.generated import blas_handle as c
from cydnn.runtime.errors import ArgumentTypeError, Error
from cydnn.typing import Buffer, StreamLike


def _checked(handle: object, function: str) -> BlasHandle:
    if not isinstance(handle, BlasHandle):
        raise ArgumentTypeError(
            f"{function}: handle: expected a BlasHandle, not {type(handle).__name__}"
        )
    return handle


def cublasCreate() -> BlasHandle:
    """Make a handle on the default device and its default stream."""
    return BlasHandle()


def cublasSetStream(handle: BlasHandle, streamId: StreamLike | None) -> None:
    """Send the handle's calls to a stream of any library. As in C, it forgets its workspace."""
    checked = _checked(handle, "cublasSetStream")
    try:
        checked.stream = streamId
    except Error as error:
        raise error._within("cublasSetStream") from None


def cublasGetStream(handle: BlasHandle) -> StreamLike:
    """The stream that was set: the same object, or a `Stream` for None and for a plain int."""
    stream = _checked(handle, "cublasGetStream").stream
    return stream if handle._given_stream is None else handle._given_stream


def cublasSetWorkspace(handle: BlasHandle, workspace: Buffer | None, workspaceSizeInBytes: int) -> None:
    """Give the handle its scratch memory, which it keeps alive until its stream is next set."""
    with _checked(handle, "cublasSetWorkspace")._locked():
        old, handle._space = handle._space, None  # it may have been freed
        try:
            c.cublasSetWorkspace(handle, workspace, workspaceSizeInBytes)
        except Error:
            handle._space = old
            raise
        handle._space = None if type(workspace) is int else workspace


def cublasSetPointerMode(handle: BlasHandle, mode: int) -> None:
    """Choose whether scalars and results are numbers, or arrays on the device."""
    with _checked(handle, "cublasSetPointerMode")._locked():
        c.cublasSetPointerMode(handle, mode)
        handle._on_device = bool(mode)

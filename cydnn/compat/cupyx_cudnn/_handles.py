"""The handles, and the limit of the convolutions' workspace."""

from __future__ import annotations

import sys
import threading
from dataclasses import dataclass

from cydnn._calls.operands import default_handle
from cydnn.descriptors.handle import Handle
from cydnn.runtime import devices
from cydnn.runtime.arguments import as_int_in
from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.workspace import Workspace
from cydnn.typing import DTypeLike

FIRST_WITH_TENSOR_CORES = (7, 0)


@dataclass
class _Limit:
    nbytes: int = 8 << 20


class _ConvolutionHandles(threading.local):
    """By device, and by whether they search. The default handle keeps its own limit and plans."""

    def __init__(self) -> None:
        self.kept: dict[tuple[int | str, bool], Handle] = {}


_LIMIT, _HANDLES = _Limit(), _ConvolutionHandles()


def _current_device() -> int | str:
    device, cupy = devices.get_device(), sys.modules.get("cupy")
    return device if cupy is None or device == "cpu" else int(cupy.cuda.Device().id)


def on_current_stream(handle: Handle) -> Handle:
    """A call on bare addresses has no array to tell its stream, so the default handle asks CuPy."""
    cupy, device = sys.modules.get("cupy"), handle.device
    if cupy is not None and device != "cpu" and handle is default_handle(device):
        handle.stream = cupy.cuda.get_current_stream(device)
    return handle


def convolution_handle(leader: Handle, search: bool) -> Handle:
    """One with the workspace's limit, on the device and the stream of `leader`."""
    key = leader.device, search
    handle = _HANDLES.kept.get(key)
    if handle is None:
        handle = _HANDLES.kept[key] = Handle(leader.device, search=search or None)
    if handle.workspace.limit != _LIMIT.nbytes:
        handle.workspace = Workspace(_LIMIT.nbytes)
    if handle.stream is not leader.stream:
        handle.stream = leader.stream
    return handle


def get_handle() -> Handle:
    """This thread's default handle, on CuPy's current device and stream if CuPy is imported."""
    return on_current_stream(default_handle(_current_device()))


def reset_handles() -> None:
    """Close the handles of this thread's convolutions, with their plans and workspaces."""
    while _HANDLES.kept:
        _HANDLES.kept.popitem()[1].close()


def get_max_workspace_size() -> int:
    """The most bytes of workspace that a convolution may use. At first it is 8 MiB."""
    return _LIMIT.nbytes


def set_max_workspace_size(size: int) -> None:
    """Limit the workspace of this module's convolutions, in all threads.

    Parameters
    ----------
    size
        The most bytes that a convolution may use.
    """
    _LIMIT.nbytes = as_int_in(size, "size", 0)


def is_tensor_core_available(dtype: DTypeLike) -> bool:
    """Whether `dtype` is float16, and the current device has tensor cores."""
    device = _current_device()
    if as_dtype(dtype).name != "float16" or device == "cpu":
        return False
    return devices.properties(devices.resolve(device)).capability >= FIRST_WITH_TENSOR_CORES

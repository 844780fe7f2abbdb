"""Copies between devices, and one GPU's access to another's memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from cydnn._calls.operands import apart, operands
from cydnn._kernels.parts import Part
from cydnn.runtime import copies, devices, driver, memory
from cydnn.runtime.arguments import dense_like
from cydnn.runtime.arrays import allocate_layout
from cydnn.runtime.errors import ArgumentError, named
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import Layout
from cydnn.runtime.streams import Stream
from cydnn.typing import Array, DeviceLike, Out

if TYPE_CHECKING:
    from cydnn.descriptors.handle import Handle
    from cydnn.runtime.arrays import DeviceArray


def set_peer_access(device: DeviceLike, peer: DeviceLike, enabled: bool = True) -> None:
    """Let one GPU address cydnn's arrays on another, old and new.

    Copies then need not go through the host, and a kernel may be given such an array's `ptr`.

    Parameters
    ----------
    device, peer
        The GPU that gets the access, and the one that holds the arrays.
    enabled
        With False, the access is taken away.
    """
    with named("set_peer_access"):
        ours, theirs = devices.resolve(device), devices.resolve(peer)
        if ours == theirs or devices.CPU in (ours, theirs):
            raise ArgumentError(
                f"device and peer must be two GPUs, not {devices.describe(ours)} and "
                f"{devices.describe(theirs)}"
            )
        if driver.call(None, "cuDeviceCanAccessPeer", ours, theirs):
            memory.set_pool_access(ours, theirs, bool(enabled))
        elif enabled:
            raise ArgumentError(
                f"GPU {ours} cannot address GPU {theirs}; copy works without that, through the host"
            )


def copy(
    source: Array,
    device: DeviceLike | None = None,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """A copy of an array, on the same device or on another.

    It comes after the source's earlier uses. Between GPUs, the host does not wait.

    Parameters
    ----------
    source
        Any library's array on a device.
    device
        Where the copy goes. By default it is the device of `out` or of `handle`, or else the default
        device.
    out
        An array of the same type and shape to fill and return. By default it is a new `DeviceArray`.
    handle
        A handle of the destination, on whose stream the copy runs. By default it runs on that device's
        default stream.
    """
    with named("copy"):
        layout = Part.of(source, "source").layout
        if out is not None:
            copies.check_alike(Part.of(out, "out").layout, layout)
        stream = _destination(device, out, handle)
        to: Any = allocate_layout(dense_like(layout), stream=stream) if out is None else out
        if (home := locate(source)[2]) != stream._ordinal:
            across(to, source, stream, Stream.from_handle(None, devices.public(home)))
        else:
            clear = source if apart(to, source) else _packed(source, dense_like(layout), stream)
            copies.copy(to, clear, stream)
        return cast(Out, to)


def across(out: Array, source: Array, stream: Stream, source_stream: Stream) -> None:
    """Copy between arrays of one shape and type, each on the device of its stream."""
    given, wanted = locate(source)[1], locate(out)[1]
    layout = dense_like(wanted)
    on_gpus = devices.CPU not in (stream._ordinal, source_stream._ordinal)
    if not (on_gpus and given.has_strides(layout.strides)):
        source = _packed(source, layout, source_stream)
    target = out if wanted.has_strides(layout.strides) else allocate_layout(layout, stream=stream)
    if on_gpus:
        copies.between(target, source, stream, source_stream)
    elif not memory.is_dry():
        copies.transfer(
            target, cast("DeviceArray", source).to_host(), stream, upload=True, blocking=True
        )
    if target is not out:
        copies.copy(out, target, stream)


def _destination(device: DeviceLike | None, out: Array | None, handle: Handle | None) -> Stream:
    """The stream of the copy. All arguments that name a device must agree."""
    places = {} if device is None else {"device": devices.resolve(device)}
    if out is not None:
        places["out"] = locate(out)[2]
    if handle is not None:
        places["handle"] = operands("copy", handle, ())[0].stream._ordinal
    if len(set(places.values())) > 1:
        found = ", ".join(f"{name} is {devices.describe(at)}" for name, at in places.items())
        raise ArgumentError(f"the arguments name different devices: {found}")
    if handle is not None:
        return handle.stream
    return Stream.from_handle(None, next(map(devices.public, places.values()), None))


def _packed(array: Array, layout: Layout, stream: Stream) -> DeviceArray:
    packed = allocate_layout(layout, stream=stream)
    copies.copy(packed, array, stream)
    return packed

"""`Communicator`: one rank of a group, and the checks of its calls."""

from __future__ import annotations

import numbers
import os
import threading
from typing import TYPE_CHECKING, Literal, Self

from cydnn import ops
from cydnn._calls.companion import Work
from cydnn._calls.generated import nccl
from cydnn._calls.operands import apart, operands
from cydnn.collective._transports import OPS, TYPES, Nccl, Reference
from cydnn.runtime import devices
from cydnn.runtime.arguments import as_int_in, check_choice, check_given, check_number
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, StateError, named
from cydnn.runtime.layouts import Layout, as_int
from cydnn.typing import Array, DeviceLike

if TYPE_CHECKING:
    from cydnn.descriptors.handle import Handle

TIMEOUT = 300.0
_ID_BYTES = 128
_REFERENCE_ID = b"cydnn's reference device"
_MOST_SECONDS = 1e8  # sockets and locks refuse much more


def unique_id(device: DeviceLike | None = None) -> bytes:
    """128 bytes that name a new group. One rank makes them, and passes them to the others by any means.

    They serve once, while this process lives.

    Parameters
    ----------
    device
        Any GPU for a group of GPUs, or "cpu" for one on the reference device. By default it is the
        default device.
    """
    with named("unique_id"):
        if devices.resolve(device) == devices.CPU:
            return _REFERENCE_ID + os.urandom(_ID_BYTES - len(_REFERENCE_ID))
        return nccl.ncclGetUniqueId()


def as_seconds(timeout: float) -> float:
    """A checked `timeout`."""
    if not (isinstance(timeout, numbers.Real) and float(timeout) > 0):
        raise ArgumentError(f"timeout must be a number of seconds above 0, not {timeout!r:.60}")
    return min(float(timeout), _MOST_SECONDS)


class Communicator:
    """One rank of a group. Making it waits for the other ranks.

    Every rank must make the same calls in the same order, each from a thread or process of its own.

    Parameters
    ----------
    id
        The bytes from `unique_id`, which all ranks of the group share.
    rank, size
        This rank's number, counted from 0, and the number of ranks.
    device
        This rank's GPU, or "cpu". By default it is the default device.

    Notes
    -----
    The methods share these parameters:

    x
        This rank's array, which has no gaps. Its type, shape and strides are the same on every rank.
    """

    def __init__(
        self,
        id: bytes,
        rank: int,
        size: int,
        *,
        device: DeviceLike | None = None,
        timeout: float = TIMEOUT,
    ) -> None:
        with named("Communicator"):
            self._rank, self._size = rank, size = as_int(rank, "rank"), as_int(size, "size")
            if not 0 <= rank < size < 1 << 31:
                raise ArgumentError(
                    f"rank is {rank} and size {size}; 0 <= rank < size < 2^31 must hold"
                )
            if not isinstance(id, (bytes, bytearray)):
                raise ArgumentTypeError(f"id must be bytes from unique_id, not {type(id).__name__}")
            if len(id) != _ID_BYTES:
                raise ArgumentError(f"id has {len(id)} bytes, and one from unique_id has {_ID_BYTES}")
            self._ordinal, seconds = devices.resolve(device), as_seconds(timeout)
            if id.startswith(_REFERENCE_ID) != (self._ordinal == devices.CPU):
                raise ArgumentError(
                    f"id was not made for {devices.describe(self._ordinal)}; give unique_id the device"
                )
            self._lock, self._process = threading.Lock(), os.getpid()
            self._transport: Nccl | Reference | None = (
                Reference(bytes(id), rank, size, seconds)
                if self._ordinal == devices.CPU
                else Nccl(bytes(id), rank, size, self._ordinal, seconds)
            )

    @property
    def rank(self) -> int:
        """This rank's number, from 0."""
        return self._rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._size

    @property
    def device(self) -> int | str:
        """A GPU's number, or "cpu"."""
        return devices.public(self._ordinal)

    @property
    def closed(self) -> bool:
        return self._transport is None

    def __repr__(self) -> str:
        place = "closed" if self.closed else f"on {devices.describe(self._ordinal)}"
        return f"<Communicator, rank {self._rank} of {self._size}, {place}>"

    def broadcast(
        self, x: Array, root: int = 0, *, out: Array | None = None, handle: Handle | None = None
    ) -> Array:
        """Give every rank the x of one of them, in `out` or else in place, and return that.

        Parameters
        ----------
        root
            The rank whose values are sent.
        """
        with named("broadcast"):
            root = as_int_in(root, "root", 0, self._size - 1)
            handle, layout = self._read("broadcast", handle, x, out)
        return self._enqueue("broadcast", handle, x, out, layout, root)

    def all_reduce(
        self,
        x: Array,
        op: Literal["sum", "product", "max", "min", "average"] = "sum",
        *,
        scale: float = 1.0,
        out: Array | None = None,
        handle: Handle | None = None,
    ) -> Array:
        """Give every rank scale * op(x over all ranks), in `out` or else in place, and return that.

        Parameters
        ----------
        op
            "sum", "product", "max", "min" or "average". The last needs floats.
        scale
            A factor for the result. One that is not 1 needs floats.
        """
        with named("all_reduce"):
            check_choice(op, "op", OPS)
            check_number(scale, "scale")
            handle, layout = self._read("all_reduce", handle, x, out)
            if layout.dtype.name not in TYPES:
                raise ArgumentTypeError(f"x is {layout.dtype}; convert it to one of {', '.join(TYPES)}")
            if layout.dtype.kind in "iu" and (op == "average" or scale != 1):
                raise ArgumentTypeError(f"an average or a scale needs floats, and x is {layout.dtype}")
        out = self._enqueue("all_reduce", handle, x, out, layout, op)
        return out if scale == 1 else ops.multiply(out, float(scale), out=out, handle=handle)

    def close(self, *, abort: bool = False) -> None:
        """Leave the group.

        Parameters
        ----------
        abort
            Whether to leave at once, and not only when this rank's calls are done.
        """
        if os.getpid() != self._process:
            return
        with self._lock:
            transport, self._transport = self._transport, None
            if transport is not None:
                transport.close(abort)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        self.close(abort=kind is not None)

    def _read(
        self, function: str, handle: Handle | None, x: Array, out: Array | None
    ) -> tuple[Handle, Layout]:
        """The handle, and the layout that x and out share."""
        if os.getpid() != self._process:
            raise StateError("the Communicator was made before a fork; make one in each process")
        check_given(x, "x")
        handle, source, to = operands(function, handle, ("x", "out"), x, out)
        layout = source.layout
        if handle.device != self.device:
            raise ArgumentError(
                f"the arrays or the handle are on {devices.describe(handle.stream._ordinal)}, and rank "
                f"{self._rank} is on {devices.describe(self._ordinal)}"
            )
        if not layout.dense:
            raise ArgumentError(
                f"x must fill one block of memory, and has the shape {layout.shape} with the strides "
                f"{layout.strides}; pass a contiguous copy"
            )
        if to and not (to.layout[:2] == layout[:2] and to.layout.has_strides(layout.strides)):
            ours, theirs = ("{} {} by {}".format(*each) for each in (layout, to.layout))
            raise ArgumentError(f"out must have the type, shape and strides of x, {ours}, not {theirs}")
        return handle, layout

    def _enqueue(
        self, function: str, handle: Handle, x: Array, out: Array | None, layout: Layout, how: int | str
    ) -> Array:
        with self._lock, Work(function, handle) as work:
            if self._transport is None:
                raise StateError("the Communicator is closed")
            source = work.address(x, "x", out is None)
            to = source if out is None else work.address(out, "out", True)
            if layout.size and source != to and not apart(out, x):
                raise ArgumentError("out must be the same memory as x, or apart from it")
            if (source | to) % layout.dtype.itemsize:
                raise ArgumentError(f"the address of x or of out is not aligned for {layout.dtype}")
            getattr(self._transport, function)(source, to, layout, work.stream, how)
        return x if out is None else out

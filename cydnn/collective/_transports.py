"""The two things that move a communicator's data. Each is given addresses that are checked."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from cydnn._calls.generated import nccl
from cydnn.collective._links import GroupError, Links, on_this_machine
from cydnn.collective._threads import in_threads
from cydnn.reference import collective as reference
from cydnn.runtime import driver
from cydnn.runtime.layouts import Layout

OPS = {
    "sum": nccl.ncclSum,
    "product": nccl.ncclProd,
    "max": nccl.ncclMax,
    "min": nccl.ncclMin,
    "average": nccl.ncclAvg,
}
TYPES = {member.name.removeprefix("nccl").lower(): member for member in nccl.ncclDataType_t}


class Nccl:
    """An `ncclComm_t`. Ending one may wait for other ranks, so no destructor does it."""

    def __init__(self, id: bytes, rank: int, size: int, device: int, timeout: float) -> None:
        def join() -> object:
            with driver.current(device):
                return nccl.ncclCommInitRank(size, id, rank)

        self._device = device
        try:
            # NCCL would wait for a missing rank for ever, and not heed Ctrl-C.
            (self._comm,) = in_threads([join], timeout)
        except TimeoutError:
            raise GroupError(
                f"NCCL did not join rank {rank} to all {size} ranks within {timeout:g} s. If all have "
                f"come, run with NCCL_DEBUG=INFO, and check NCCL_SOCKET_IFNAME"
            ) from None

    def broadcast(self, source: int, to: int, layout: Layout, stream: int, root: int) -> None:
        if layout.size:
            nccl.ncclBroadcast(source, to, layout.nbytes, nccl.ncclUint8, root, self._comm, stream)

    def all_reduce(self, source: int, to: int, layout: Layout, stream: int, op: str) -> None:
        if layout.size:
            datatype = TYPES[layout.dtype.name]
            nccl.ncclAllReduce(source, to, layout.size, datatype, OPS[op], self._comm, stream)

    def close(self, abort: bool) -> None:
        with driver.current(self._device):
            (nccl.ncclCommAbort if abort else nccl.ncclCommDestroy)(self._comm)


class Reference:
    """Rank 0 does the work, in NumPy. It also sees that all ranks made the same call."""

    def __init__(self, id: bytes, rank: int, size: int, timeout: float) -> None:
        self._rank, self._links = rank, Links(on_this_machine(id), rank, size, timeout)

    def broadcast(self, source: int, to: int, layout: Layout, stream: int, root: int) -> None:
        sent = source if self._rank == root else None
        self._call(f"broadcast from rank {root}", sent, to, layout, lambda arrays: arrays[root])

    def all_reduce(self, source: int, to: int, layout: Layout, stream: int, op: str) -> None:
        self._call(f"all_reduce by {op}", source, to, layout, lambda each: reference.reduce(op, each))

    def close(self, abort: bool) -> None:
        self._links.close()

    def _call(
        self, what: str, source: int | None, to: int, layout: Layout, compute: Callable[..., Any]
    ) -> None:
        flat = Layout.packed(layout.dtype, (layout.size,))
        call = f"{what} of {layout.size} {layout.dtype}".encode()

        def combine(messages: list[bytes]) -> bytes:
            calls, data = zip(*(message.split(b"\n", 1) for message in messages), strict=True)
            for rank, theirs in enumerate(calls):
                if theirs != call:
                    raise GroupError(f"rank 0 calls {call.decode()}, and rank {rank} {theirs.decode()}")
            return bytes(compute([np.frombuffer(each, flat.dtype) for each in data]).tobytes())

        data = b"" if source is None else flat.at(source).tobytes()
        flat.at(to)[...] = np.frombuffer(self._links.exchange(call + b"\n" + data, combine), flat.dtype)

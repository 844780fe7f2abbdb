"""The ways to make a whole group: of this process's threads, or of a launcher's processes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from typing import NamedTuple, TypeVar

from cydnn.collective._communicator import TIMEOUT, Communicator, as_seconds, unique_id
from cydnn.collective._links import Address, GroupError, Links, on_this_machine
from cydnn.collective._threads import in_threads
from cydnn.runtime import devices as known
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, named
from cydnn.typing import DeviceLike

Result = TypeVar("Result")


class _Launcher(NamedTuple):
    """The names of its variables. The local ones count only the ranks of one machine."""

    rank: str
    size: str
    local_rank: str
    local_size: str


# Those that may run inside another come before it.
LAUNCHERS = (
    _Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    _Launcher(*(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
)
# What tells one job on a machine from the next. With none of them, it is the ranks' parent.
JOB_NAMES = "MASTER_PORT", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID"
_SEVERAL_MACHINES = "For several machines, set CYDNN_RENDEZVOUS to rank 0's host:port"


def for_devices(
    devices: Iterable[DeviceLike] | None = None, *, timeout: float = TIMEOUT
) -> list[Communicator]:
    """A group in this process, as a `Communicator` for each rank.

    Each rank needs a thread of its own, which `run` provides.

    Parameters
    ----------
    devices
        The device of each rank: different GPUs, or "cpu" any number of times. By default it is every
        GPU, or one rank if the default device is "cpu".
    """
    with named("for_devices"):
        if devices is None:
            devices = ["cpu"] if known.resolve(None) == known.CPU else range(known.device_count())
        if isinstance(devices, str) or not isinstance(devices, Iterable):
            raise ArgumentTypeError(f"devices must be a list, such as [0, 1], not {devices!r:.60}")
        chosen = [known.public(known.resolve(device)) for device in devices]
        if set(chosen) != {"cpu"} and (not chosen or "cpu" in chosen or len(set(chosen)) < len(chosen)):
            raise ArgumentError(f"devices must be different GPUs, or all 'cpu', not {chosen}")
        seconds = as_seconds(timeout)
        join = partial(Communicator, unique_id(chosen[0]), size=len(chosen), timeout=seconds)
        return in_threads([partial(join, rank, device=device) for rank, device in enumerate(chosen)])


def run(
    function: Callable[[Communicator], Result],
    devices: Iterable[DeviceLike] | None = None,
    *,
    timeout: float = TIMEOUT,
) -> list[Result]:
    """Call `function(communicator)` for each rank of `for_devices`, and give the results in order.

    Each call has a thread whose default device is its rank's. The first error is raised at once.

    Parameters
    ----------
    function
        It takes a rank's `Communicator`, which is closed when it returns.
    devices
        The device of each rank: different GPUs, or "cpu" any number of times. By default it is every
        GPU, or one rank if the default device is "cpu".
    """
    if not callable(function):
        raise ArgumentTypeError(f"run: function must be callable, not {type(function).__name__}")
    failures: list[BaseException] = []

    def one(communicator: Communicator) -> Result:
        with communicator:
            try:
                known.set_device(communicator.device)
                return function(communicator)
            except BaseException as error:
                failures.append(error)  # before leaving the group makes the others fail
                raise failures[0] from failures[0].__cause__

    return in_threads([partial(one, each) for each in for_devices(devices, timeout=timeout)])


def from_environment(
    *, device: DeviceLike | None = None, address: str | None = None, timeout: float = TIMEOUT
) -> Communicator:
    """This process's rank of the group that torchrun, mpirun or srun started; else a group of one.

    Parameters
    ----------
    device
        This rank's device. By default it is the GPU with the local rank's number.
    address
        A "host:port" at which rank 0 listens until all have its id. Ranks on several machines need it.
        By default it is the value of the environment variable `CYDNN_RENDEZVOUS`.
    """
    with named("from_environment"):
        rank, size, local_rank, local_size = _place()
        seconds = as_seconds(timeout)
        if device is None and known.resolve(None) != known.CPU and size > 1:
            # A launcher may show each rank only its own GPU.
            device = local_rank if known.device_count() > 1 else 0
        device = known.public(known.resolve(device))
        address = os.environ.get("CYDNN_RENDEZVOUS") if address is None else address
        if not address and local_size < size:
            raise ArgumentError(
                f"{local_size} of {size} ranks are on this machine. {_SEVERAL_MACHINES}"
            )
        try:
            with closing(Links(_meeting_place(address), rank, size, seconds)) as links:
                id = links.exchange(b"" if rank else unique_id(device), lambda each: each[0])
        except GroupError as error:
            raise error if address else GroupError(f"{error}. {_SEVERAL_MACHINES}") from None
        return Communicator(id, rank, size, device=device, timeout=seconds)


def _place() -> tuple[int, int, int, int]:
    """The values of the first launcher's variables that has set its size."""

    def number(name: str, default: int | None = None) -> int:
        text = os.environ.get(name, "").strip()
        if text.isascii() and text.isdigit() and len(text) < 10:
            return int(text)
        if text or default is None:
            raise ArgumentError(f"{name} must be set to a number, and is {os.environ.get(name)!r}")
        return default

    for names in LAUNCHERS:
        if os.environ.get(names.size):
            rank, size = number(names.rank), number(names.size)
            if rank >= size:
                raise ArgumentError(f"{names.rank} is {rank}, and must be below {names.size}, {size}")
            return rank, size, number(names.local_rank, rank), number(names.local_size, size)
    if os.environ.get("RANK"):
        raise ArgumentError("RANK is set, and WORLD_SIZE is not")
    return 0, 1, 0, 1


def _meeting_place(address: object) -> Address:
    """MASTER_PORT itself will not do, since torchrun listens there."""
    if not address:
        job = [os.environ.get(name) for name in JOB_NAMES]
        return on_this_machine(repr(job if any(job) else os.getppid()).encode())
    host, _, port = address.rpartition(":") if isinstance(address, str) else ("", "", "")
    if not (host and port.isascii() and port.isdigit() and 0 < int(port) < 1 << 16):
        raise ArgumentError(f"address, or CYDNN_RENDEZVOUS, must be 'host:port', not {address!r:.80}")
    return host.strip("[]"), int(port)

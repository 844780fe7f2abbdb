"""Times work in PyTorch, on the GPU and on the host apart."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple

import torch

_WARM_UP, _FEWEST_TURNS, _MOST_TURNS, _SECONDS = 2, 5, 11, 0.02
_CYCLES_A_SECOND = 2e9
_LONGEST_LEAD = 5e-3

Work = Callable[[], object]


class Times(NamedTuple):
    """The seconds that the device works, and that the host takes to enqueue that work."""

    device: float
    host: float


def _once(work: Work, device: torch.device, lead: float) -> Times:
    """The GPU is kept busy for `lead` seconds first, so that it never waits for the host."""
    if device.type != "cuda":  # the host is the device
        began = perf_counter()
        work()
        return Times(perf_counter() - began, 0.0)
    with torch.cuda.device(device):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(round(min(lead, _LONGEST_LEAD) * _CYCLES_A_SECOND))
        start.record()
        began = perf_counter()
        work()
        host = perf_counter() - began
        stop.record()
        stop.synchronize()
    return Times(start.elapsed_time(stop) / 1000, host)


def times_of(contenders: Sequence[Work], device: torch.device) -> list[Times]:
    """The medians of each contender. They take turns, so that a change of speed hits all alike."""
    for _ in range(_WARM_UP):
        slowest_host = max(_once(work, device, 0).host for work in contenders)
    runs: list[list[Times]] = [[] for _ in contenders]
    deadline = perf_counter() + _SECONDS
    for turn in range(_MOST_TURNS):
        if turn >= _FEWEST_TURNS and perf_counter() > deadline:
            break
        for work, own in list(zip(contenders, runs, strict=True))[:: -1 if turn % 2 else 1]:
            own.append(_once(work, device, 2 * slowest_host))
    return [Times(*map(statistics.median, zip(*own, strict=True))) for own in runs]

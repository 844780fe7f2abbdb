"""What a run adds to its winners when asked: their kernels' names, and PyTorch's times."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import replace

import cydnn
from cydnn.cli import kernel_names, outputs
from cydnn.cli.results import AS_LOGGED, Peer, Result
from cydnn.cli.runner import DeviceLost, Runner
from cydnn.cli.values import InputError
from cydnn.tuning import planner

# It gives a problem's result with something added.
Extra = Callable[[Runner, cydnn.Problem, Result], Result]


def check_peer(peer: str | None) -> None:
    """Call it before cuDNN is loaded, so that PyTorch loads the version that it needs."""
    if peer:
        try:
            importlib.import_module("cydnn.torch._internal")
        except (ImportError, OSError) as error:
            raise InputError(f"--peer torch needs PyTorch, which cannot be imported: {error}") from None


def asked_for(details: bool, peer: str | None) -> list[Extra]:
    """The extras of --details and --peer."""
    return [extra for extra, is_wanted in ((_with_kernels, details), (_with_torch, peer)) if is_wanted]


def add(runner: Runner, index: int, extras: list[Extra]) -> None:
    """Add to a problem that has a winner. Only a lost device raises."""
    problem = runner.entries[index].problem
    for extra in extras:
        runner.results[index] = extra(runner, problem, runner.results[index])
        try:
            cydnn.synchronize(runner.handle.device)
        except cydnn.CudaError as error:
            raise DeviceLost(f"CUDA failed after the search of {problem}: {error}") from None


def _with_kernels(runner: Runner, problem: cydnn.Problem, result: Result) -> Result:
    if result.kernels or runner.environment.reference_device or AS_LOGGED in result.timed[0].notes:
        return result
    terms = planner.terms_for(
        runner.handle, runner.options.deterministic, runner.options.workspace_limit
    )
    try:
        names = kernel_names.kernels_of(runner.handle, problem, result.timed[0].choice, terms)
    except cydnn.Error as error:
        outputs.say(f"the kernels of {problem} have no names: {error}")
        return result
    return replace(result, kernels=tuple(names))


def _with_torch(runner: Runner, problem: cydnn.Problem, result: Result) -> Result:
    from cydnn.torch._internal import VERSION, peer_times

    if result.peer:
        return result
    try:
        peer = Peer("torch", VERSION, *peer_times(problem, runner.handle.device, runner.options))
    except (cydnn.Error, MemoryError) as error:
        peer = Peer("torch", VERSION, refusal=str(error) or "out of host memory")
    return replace(result, peer=peer)

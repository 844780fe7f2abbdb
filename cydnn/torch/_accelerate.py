"""`accelerate`, and what shows, changes and undoes its choices."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from itertools import chain
from typing import Any, Literal, TypeVar, Unpack

import torch
from torch import nn

from cydnn._calls.operands import default_handle
from cydnn.runtime import memory
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.torch import _trial
from cydnn.torch._layers import (
    ATTRIBUTE,
    Call,
    Case,
    Intercepting,
    Outcome,
    Switch,
    are_ordinary,
    call_of,
    own_forward,
    stock_function,
)
from cydnn.torch._running import BEST, TORCH, context_of, way_of
from cydnn.torch._state import buffers_kept, generators_kept
from cydnn.tuning.candidates import Candidate, microseconds
from cydnn.tuning.problems import Problem, SearchOptions
from cydnn.tuning.results import SearchResults
from cydnn.tuning.tables import text_table

Model = TypeVar("Model", bound=nn.Module)
Direction = Literal["forward", "backward_input", "backward_weight", "backward"]
# For each module, its calls, and which of their tensors needed gradients.
_Seen = dict[nn.Module, dict[Call, tuple[bool, ...]]]
_Trial = tuple[Call, tuple[bool, ...], bool]  # and whether the layer needs no interception
_LAYERS = nn.modules.conv._ConvNd, nn.LayerNorm, nn.RMSNorm


def _check_module(model: object, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"{function} takes a torch.nn.Module, not {type(model).__name__}")


def _switch_of(module: nn.Module) -> Switch | None:
    switch: Switch | None = vars(module).get(ATTRIBUTE)
    return switch


def _is_layer(module: nn.Module) -> bool:
    """Whether it does so little else that all its calls can be intercepted."""
    children = dict(module.named_children())
    return isinstance(module, _LAYERS) or not children.keys() - {"parametrizations"}


def _calls_of(model: nn.Module, inputs: Sequence[object], keywords: Mapping[str, object]) -> _Seen:
    """Run the model as it would run with no switches, and see what each layer calls."""
    seen: _Seen = {}
    running: list[nn.Module] = []

    def enter(module: nn.Module, _: object) -> None:
        running.append(module)

    def leave(*_: object) -> None:
        running.pop()

    def note(tensors: Sequence[Any], arguments: tuple[Any, ...]) -> None:
        x = tensors[0]
        is_plain = are_ordinary(tensors) and x.is_floating_point() and x.numel() > 0
        if is_plain and running and _is_layer(running[-1]):
            context_of(x)  # which refuses a device that cydnn does not run on
            calls, call = seen.setdefault(running[-1], {}), Call(*call_of(tensors, arguments))
            needs = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in tensors]
            calls[call] = tuple(map(max, needs, calls.get(call, needs)))

    with ExitStack() as stack:
        stack.enter_context(buffers_kept(model))
        stack.enter_context(generators_kept(model))
        stack.callback(torch.clear_autocast_cache)  # or the caller's keeps the weights of this run
        for module in model.modules():
            if isinstance(module, torch.jit.ScriptModule):  # it takes no hooks, and calls no function
                continue
            if switch := _switch_of(module):
                switch.remove(module)
                stack.callback(switch.install, module)
            stack.enter_context(module.register_forward_pre_hook(enter))
            stack.enter_context(module.register_forward_hook(leave, prepend=True, always_call=True))
        with Intercepting(note):
            model(*inputs, **keywords)
    return seen


def _trials_of(module: nn.Module, calls: Mapping[Call, tuple[bool, ...]]) -> list[_Trial]:
    """A call that was accelerated before keeps the directions that it needed then."""
    known = {case.call: case for case in getattr(_switch_of(module), "cases", ())}
    is_stock = stock_function(module) is not None and own_forward(module) is None
    trials = []
    for call, needs in calls.items():
        if call in known:
            if known[call].is_pinned:
                continue
            needs = tuple(map(max, needs, known[call].needs))
        trials.append((call, needs, is_stock))
    return trials


def _with_progress(names: Mapping[_Trial, str], is_shown: bool) -> Iterator[_Trial]:
    """The keys. The bar is drawn only between them, since a thread would disturb the timing."""
    from rich import progress
    from rich.console import Console

    title = progress.TextColumn("Timing {task.description}", markup=False)
    columns = progress.BarColumn(20), progress.MofNCompleteColumn(), title
    console = Console(stderr=True)
    if not is_shown or not names:
        yield from names
    elif not console.is_interactive:
        for done, (key, name) in enumerate(names.items(), 1):
            print(f"cydnn: timing {name} ({done} of {len(names)})", file=sys.stderr)
            yield key
    else:
        with progress.Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
            task = bar.add_task("", total=len(names))
            for done, (key, name) in enumerate(names.items()):
                bar.update(task, completed=done, description=name, refresh=True)
                yield key


def _name(path: str, module: nn.Module) -> str:
    return path or type(module).__name__


def accelerate(
    model: Model,
    *example_inputs: object,
    keywords: Mapping[str, object] | None = None,
    search: bool = True,
    progress: bool = True,
    verbose: bool = False,
) -> Model:
    """Switch each direction of the model's convolutions and norms to cydnn, where that clearly wins.

    It runs the model once, so call it in the mode and under the autocast in which the model will run,
    and under `torch.no_grad()` for inference. Calls of other shapes stay PyTorch's, until it is called
    for those too. It changes the model in place, and returns it.

    Parameters
    ----------
    model
        A module that is not yet compiled.
    *example_inputs, keywords
        The arguments of one call of the model.
    search
        Whether to search each problem that has no winner yet, in memory or saved.
    progress
        Whether to show on standard error which layer is being timed.
    verbose
        Whether to print the `summary`.
    """
    _check_module(model, "accelerate")
    if any(hasattr(m, "_orig_mod") or m._compiled_call_impl is not None for m in model.modules()):
        raise ArgumentError(
            "accelerate: the model is compiled; accelerate it first, and then compile it"
        )
    if any(map(nn.parameter.is_lazy, chain(model.parameters(), model.buffers()))):
        raise ArgumentError("accelerate: the model has lazy parameters; run it once first")
    seen = _calls_of(model, example_inputs, keywords or {})
    torch.cuda.empty_cache()  # the run's memory, which the searches need
    layers = {module: _name(path, module) for path, module in model.named_modules() if module in seen}
    # Layers that make the same call share one trial.
    trials = {module: _trials_of(module, seen[module]) for module in layers}
    names: dict[_Trial, str] = {}
    for module, keys in trials.items():
        for key in keys:
            names.setdefault(key, layers[module])
    found = {key: _trial.tried(*key, search) for key in _with_progress(names, progress)}
    for module, keys in trials.items():
        switch = _switch_of(module) or Switch([])
        cases = {case.call: case for case in switch.cases}
        cases |= {found[key].call: copy(found[key]) for key in keys}
        switch.cases = list(cases.values())
        switch.install(module)
    for device in {case.call.device for case in found.values()}:
        memory.release_memory(str(device))  # that of the searches, which PyTorch cannot reach
    if verbose:
        print(summary(model))
    return model


def undo(model: Model) -> Model:
    """Give every layer back to PyTorch, and return the model.

    Parameters
    ----------
    model
        A model that `accelerate` has changed, or a part of one.
    """
    _check_module(model, "undo")
    for module in model.modules():
        if switch := _switch_of(module):
            switch.remove(module)
    return model


def _rows(case: Case) -> Iterator[list[str]]:
    ways = case.ways | {_trial.WHOLE: BEST if case.is_switched else TORCH}
    for what, outcome in case.outcomes.items():
        theirs, ours, gain, host = outcome.theirs, outcome.ours, "-", "-"
        if theirs and ours:
            gain, host = f"{theirs / ours:.2f}x", f"{1e6 * outcome.added_host:+.0f}"
        way = "PyTorch" if ways[what] == TORCH else outcome.way or "cydnn"
        yield [what, microseconds(theirs), microseconds(ours), gain, host, way]
    if case.refusal:
        yield [_trial.WHOLE, "-", "-", "-", "-", f"PyTorch: {case.refusal}"]


def summary(model: nn.Module) -> str:
    """A table of each layer of a model: its GPU times, the host time that cydnn adds, and its way.

    Parameters
    ----------
    model
        A model that `accelerate` has seen.
    """
    _check_module(model, "summary")
    lines = [["layer", "input", "direction", "PyTorch µs", "cydnn µs", "gain", "host µs", "way"]]
    switched = count = 0
    for path, module in model.named_modules():
        for case in getattr(_switch_of(module), "cases", ()):
            switched, count = switched + case.is_switched, count + 1
            head = [_name(path, module), "x".join(map(str, case.call.input[0]))]
            for row in _rows(case):
                lines.append(head + row)
                head = ["", ""]
    table = text_table(lines, sys.maxsize, left=(0, 1, 2)) if count else []
    return "\n".join([*table, f"cydnn runs all or part of {switched} of {count} calls."])


def _case_of(function: str, layer: nn.Module, direction: str, call: int) -> tuple[Switch, Case]:
    _check_module(layer, function)
    switch = _switch_of(layer)
    if switch is None:
        raise ArgumentError(
            f"{function}: accelerate has not seen this {type(layer).__name__} call a convolution or a "
            f"norm itself"
        )
    if call not in range(len(switch.cases)):
        raise ArgumentError(f"{function}: call must be from 0 to {len(switch.cases) - 1}, not {call!r}")
    case = switch.cases[call]
    if not case.ways:
        raise ArgumentError(f"{function}: cydnn cannot run this layer: {case.refusal}")
    if direction not in case.ways:
        raise ArgumentError(
            f"{function}: direction must be one of {', '.join(case.ways)}, not {direction!r:.80}"
        )
    return switch, case


def _problem_of(case: Case, direction: str) -> Problem:
    with torch.autocast(case.call.device.type, enabled=False):
        return _trial.Bench(case.call, case.needs).plan_of(direction)[0]


def search(
    layer: nn.Module,
    direction: Direction = "forward",
    *,
    call: int = 0,
    **options: Unpack[SearchOptions],
) -> SearchResults:
    """Rank the ways to run one direction of a layer that `accelerate` has seen.

    Parameters
    ----------
    layer
        The module that calls the convolution or the norm.
    direction
        "forward"; a convolution's "backward_input" or "backward_weight"; or a norm's "backward".
    call
        Which of the layer's calls, in the order of the `summary`, if it has several.
    workspace_limit, deterministic, time_budget, check, cold, refresh
        These are as in `cydnn.search`.
    """
    _, case = _case_of("search", layer, direction, call)
    options.setdefault("deterministic", _trial.must_repeat(case))
    return _problem_of(case, direction).search(default_handle(str(case.call.device)), **options)


def pin(
    layer: nn.Module,
    row: Candidate | Literal["torch", "cydnn"],
    direction: Direction = "forward",
    *,
    call: int = 0,
) -> None:
    """Run one direction of a layer by a row of its `search`, whatever the times say.

    Parameters
    ----------
    layer, direction, call
        As for `search`.
    row
        The row; or "torch" for PyTorch's own way, or "cydnn" for cydnn's best known.
    """
    switch, case = _case_of("pin", layer, direction, call)
    if isinstance(row, Candidate):
        handle = default_handle(str(case.call.device))
        way, name = way_of(_problem_of(case, direction).plan(handle, row).choice), row.name
    elif row in (TORCH, BEST):
        way, name = row, "cydnn"
    else:
        raise ArgumentTypeError(
            f"pin: row must be a row of a search, 'torch' or 'cydnn', not {row!r:.80}"
        )
    ways = case.ways
    if case.call.arguments[0] == "rms" and TORCH in (way, ways[direction]):
        ways = dict.fromkeys(ways, TORCH if way == TORCH else BEST)  # its directions go together
    ways[direction] = way
    outcomes = {what: found for what, found in case.outcomes.items() if what != _trial.WHOLE}
    outcomes[direction] = Outcome(way=f"{name} (pinned)")
    settings = case.settings._replace(**ways)
    switch.cases[call] = replace(case, settings=settings, outcomes=outcomes, refusal="", is_pinned=True)
    switch.install(layer)

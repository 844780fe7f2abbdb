"""The ways to run attention: cuDNN's engines on a staged graph, and our plain kernel."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cydnn._backend.engines import Configuration, Engine, LoweredGraph
from cydnn._calls.failures import not_supported
from cydnn._calls.generated import types as t
from cydnn.runtime import devices, libraries
from cydnn.runtime.errors import ArgumentTypeError, host_memory
from cydnn.runtime.layouts import VECTOR_ALIGNMENT
from cydnn.tuning import engines, errata
from cydnn.tuning.attention import buckets, versions
from cydnn.tuning.attention.plain import in_numpy, plain_runner
from cydnn.tuning.attention.staging import SEQUENCES, Bucket, Staging, obstacle
from cydnn.tuning.choices import Choice, OwnKernel, Rewritten
from cydnn.tuning.decisions import LOGGER, passing_over
from cydnn.tuning.ways import Runner, Terms, Way

if TYPE_CHECKING:
    from cydnn import AttentionProblem, Handle

PLAIN = OwnKernel("attention")
_FIRST_FUSING_GPU = 8, 0


class Form(NamedTuple):
    """How a problem becomes a graph."""

    bucket: Bucket = None
    ordered: bool = False


# By the names of their rewrites. An engine with no rewrite has the default form.
FORMS = {
    "ordering sums": Form(ordered=True),
    "padding to a bucket": Form("padded"),
    "joining a bucket": Form("ragged"),
}
_NAMES = {form: name for name, form in FORMS.items()}


def ways(handle: Handle, problem: AttentionProblem, terms: Terms) -> Iterator[Way]:
    """A bucket's engines if the length is new, and then the problem's own."""
    if reason := _obstacle(handle, problem):
        LOGGER.info("cuDNN's engines cannot serve %s: %s", problem, reason)
        yield _plain(handle, problem)
        return
    ordered = terms.deterministic and problem.direction == "backward" and not problem.bias_gradient
    forms = [Form(ordered=ordered)]
    if _may_share(problem) and not ordered and buckets.should_share(handle, problem):
        forms.insert(0, Form("padded" if problem.bias else "ragged"))
    for form in forms:
        yield from _engines(handle, problem, terms, form)


def last_resorts(handle: Handle, problem: AttentionProblem) -> Iterator[Way]:
    """The plain kernel, where cuDNN was asked first."""
    if not _obstacle(handle, problem):
        yield _plain(handle, problem)


def way_of(handle: Handle, problem: AttentionProblem, terms: Terms, choice: Choice | int) -> Way:
    """A way that was chosen before."""
    if choice == PLAIN:
        return _plain(handle, problem)
    form, engine = Form(), choice
    if isinstance(choice, Rewritten) and choice.rewrite in FORMS:
        form, engine = FORMS[choice.rewrite], choice.choice
    if not isinstance(engine, Engine):
        raise ArgumentTypeError(f"{choice!r} is no way to run attention")
    if reason := _obstacle(handle, problem):
        raise not_supported(reason)
    if form.bucket and (not _may_share(problem) or (problem.bias and form.bucket == "ragged")):
        raise not_supported("the problem has no such bucket")
    graph = _staging(problem, terms, form).graph.lowered(handle)
    return _staged(handle, problem, terms, form, _engine(problem, form, graph, graph.configure(engine)))


def _obstacle(handle: Handle, problem: AttentionProblem) -> str | None:
    capability = devices.properties(handle.stream._ordinal).capability
    if capability < _FIRST_FUSING_GPU:
        return "cuDNN has no fused attention on this device"
    return obstacle(problem) or versions.lack(problem, capability)


def _may_share(problem: AttentionProblem) -> bool:
    """What dropout keeps depends on the plan's lengths, and both passes must agree on it."""
    if libraries.cudnn_version() < versions.RAGGED_ANYWHERE:
        return False
    is_special = problem.dropout or problem.tokens or problem.pages or "scales" in problem.operands
    return not is_special and not problem.bias_gradient


def _staging(problem: AttentionProblem, terms: Terms, form: Form) -> Staging:
    inner = _groups_as_batch(problem) if form.bucket == "ragged" else problem
    return Staging(inner, terms.alignment >= VECTOR_ALIGNMENT, *form)


def _groups_as_batch(problem: AttentionProblem) -> AttentionProblem:
    """Where each head of keys is a block of its own, the same memory as sequences with one such head.

    A ragged batch hides the step between sequences from the plan, but not that between heads.
    """
    layouts = {name: x for name, x in problem._arrays.items() if name in (*SEQUENCES, "statistics")}
    _, head_step, row_step, _ = layouts["k"].strides
    is_even = all(
        x.shape[0] == 1 or x.strides[0] == x.shape[1] * x.strides[1] for x in layouts.values()
    )
    if problem.lengths or not is_even or head_step != problem.keys * row_step:
        return problem
    strides = tuple(
        (name, (x.shape[1] // problem.key_heads * x.strides[1], *x.strides[1:]))
        for name, x in layouts.items()
    )
    batch, heads = problem.batch * problem.key_heads, problem.heads // problem.key_heads
    return replace(problem, batch=batch, heads=heads, key_heads=1, strides=strides)


def _engines(handle: Handle, problem: AttentionProblem, terms: Terms, form: Form) -> Iterator[Way]:
    """The engine whose plan the bucket has already, which needs no lowering; then the heuristics'."""
    wanted = _staging(problem, terms, form).graph

    def staged(inner: Way) -> Way:
        if not form.bucket:
            return _staged(handle, problem, terms, form, inner)
        return _staged(handle, problem, terms, form, inner._replace(build=partial(shared, inner)))

    def shared(inner: Way) -> Runner:
        plan = handle._shared_plans.get(wanted)
        if plan is None or plan.engine != inner.choice:
            plan = handle._shared_plans[wanted] = buckets.SharedPlan(
                inner.build(), inner.choice, inner.notes
            )
        return buckets.Counting(plan, problem)

    if form.bucket and (known := handle._shared_plans.get(wanted)):
        way = Way(known.engine, t.CUDNN_TENSOR_OP_MATH, known.notes, lambda: known.runner)
        yield staged(errata.applied(way, handle, "graph", known.engine.number))
    with passing_over("cuDNN's engines", problem, logging.INFO):
        graph = wanted.lowered(handle)
        for configuration in graph.suggestions():
            yield staged(_engine(problem, form, graph, configuration))


def _engine(
    problem: AttentionProblem, form: Form, graph: LoweredGraph, configuration: Configuration
) -> Way:
    """The way of the graph alone. The graph, and not the engine, decides the order of the sums."""
    way = engines.engine_way(graph, configuration, t.CUDNN_DEFAULT_MATH, "graph")
    notes = {*way.notes} - {"nondeterministic"}
    if "runtime_compilation" not in notes:
        notes.add("doubted")
    if problem.bias and problem.bias_gradient:
        is_ordered = problem.bias[:2] == (problem.batch, problem.heads)
        if problem.bias[2:] != (problem.queries, problem.keys):
            way = way._replace(forbidden="it does not sum a bias's gradient over queries or keys")
    else:
        is_ordered = problem.direction == "forward" or form.ordered
    if not is_ordered:
        notes.add("nondeterministic")
    return way._replace(notes=tuple(sorted(notes)), math_type=t.CUDNN_TENSOR_OP_MATH)


def _staged(handle: Handle, problem: AttentionProblem, terms: Terms, form: Form, inner: Way) -> Way:
    """The way of a form's graph, as one of the problem."""

    def build() -> Runner:
        return _staging(problem, terms, form).runner(inner.build(), handle.stream._ordinal)

    choice = Rewritten(_NAMES[form], inner.choice) if form in _NAMES else inner.choice
    subject = _staging(problem, terms, form).graph if form.bucket else None
    return inner._replace(choice=choice, build=build, subject=subject)


def _plain(handle: Handle, problem: AttentionProblem) -> Way:
    device, forbidden = handle.stream._ordinal, None
    build = partial(plain_runner, problem, device)
    if "scales" in problem.operands:
        if device == devices.CPU:
            return Way(PLAIN, t.CUDNN_FMA_MATH, (), partial(_ReferenceRunner, problem))
        forbidden = "it does not take fp8"
        if reason := _obstacle(handle, problem):
            forbidden += f", and {reason}"
    elif problem.dropout and not _obstacle(handle, problem):
        forbidden = "its dropout would not be that of cuDNN, which the other pass may run on"
    return Way(PLAIN, t.CUDNN_FMA_MATH, (), build, forbidden)


class _ReferenceRunner:
    workspace_size = 0

    def __init__(self, problem: AttentionProblem) -> None:
        self.problem = problem

    def run(self, handle: Handle, addresses: Sequence[int], workspace: int) -> None:
        with np.errstate(all="ignore"), host_memory():
            in_numpy(self.problem, addresses)

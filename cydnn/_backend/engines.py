"""An operation graph, and the engines that can run it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cydnn._backend import stored
from cydnn._backend.attributes import blank, children, make, values
from cydnn._backend.execution import ExecutionPlan
from cydnn._calls.failures import not_supported
from cydnn._calls.generated import cudnn as c
from cydnn.runtime import compiler
from cydnn.runtime.errors import NotSupportedError

MODES = c.CUDNN_HEUR_MODE_A, c.CUDNN_HEUR_MODE_FALLBACK
_MAX_NOTES = 32
_MAX_KNOBS = 64


class Engine(NamedTuple):
    """One of cuDNN's engines with its settings. It holds for one GPU model and cuDNN version.

    Parameters
    ----------
    number
        The engine's global index in cuDNN.
    knobs
        Its settings, as pairs of a knob's type and its value.
    """

    number: int
    knobs: tuple[tuple[int, int], ...] = ()

    def __str__(self) -> str:
        return " ".join([f"engine {self.number}", *(f"k{k}={value}" for k, value in self.knobs)])

    # These are the methods of every choice in cydnn/tuning/choices.py.

    def _brief(self) -> str:
        return (
            f"e{self.number}:{','.join(str(value) for _, value in self.knobs)}"
            if self.knobs
            else str(self)
        )

    def _record(self) -> dict[str, Any]:
        return {"engine": self.number, "knobs": [[int(knob), value] for knob, value in self.knobs]}

    def _python(self) -> str:
        return f"cydnn.{self!r}"

    def _is_kept_plan(self) -> bool:
        return True

    def _is_ours(self) -> bool:
        return False


class Knob(NamedTuple):
    """A setting of an engine, and the values that it may be given.

    Parameters
    ----------
    type
        Which setting it is, as a `CUDNN_KNOB_TYPE_` constant.
    values
        The range of ints that cuDNN lists for it.
    """

    type: c.cudnnBackendKnobType_t
    values: range


class EngineInfo(NamedTuple):
    """What an engine says of itself.

    Parameters
    ----------
    number
        The engine's global index in cuDNN, which `Engine` takes.
    notes
        Its numerical and behaviour notes, as words such as "tensor_core".
    knobs
        A `Knob` for each of its settings.
    """

    number: int
    notes: tuple[str, ...]
    knobs: tuple[Knob, ...]


class Configuration(NamedTuple):
    """An engine as cuDNN has configured it for one graph."""

    engine: Engine
    notes: tuple[str, ...]
    descriptor: Any


class LoweredGraph:
    """Operations whose tensors are numbered in the order that a plan takes them.

    The numbers of `constants`, which are passed by value, follow.
    """

    def __init__(
        self, handle: Any, operations: list[Any], tensor_count: int, constants: Sequence[Any] = ()
    ) -> None:
        if handle is not None and handle.device == "cpu":  # our plans call cuDNN directly
            raise not_supported("the backend's engines are not supported on the reference device")
        self.handle, self.tensor_count, self.constants = handle, tensor_count, constants
        self.descriptor = make("OPERATIONGRAPH", handle=handle, ops=operations)

    @property
    def engine_count(self) -> int:
        return values(self.descriptor, c.CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT)[0]

    def describe(self, number: int) -> EngineInfo:
        """What an engine says of itself, whether or not it takes this graph."""
        engine = make("ENGINE", operation_graph=self.descriptor, global_index=number)
        found = children(engine, c.CUDNN_ATTR_ENGINE_KNOB_INFO, "KNOB_INFO", _MAX_KNOBS)
        return EngineInfo(number, _notes(engine), tuple(map(_knob_info, found)))

    def suggestions(self, modes: Sequence[int] = MODES) -> Iterator[Configuration]:
        """The heuristics' configurations, best first, and then their fallbacks. None repeats."""
        seen = set()
        for mode in modes:
            try:
                heuristics = make("ENGINEHEUR", operation_graph=self.descriptor, mode=mode)
                found = children(heuristics, c.CUDNN_ATTR_ENGINEHEUR_RESULTS, "ENGINECFG")
            except NotSupportedError:
                continue
            for configuration in map(_describe, found):
                if configuration.engine not in seen:
                    seen.add(configuration.engine)
                    yield configuration

    def configure(self, engine: Engine) -> Configuration:
        """The configuration of an engine that was chosen before."""
        descriptor = make("ENGINE", operation_graph=self.descriptor, global_index=engine.number)
        knobs = [_knob(*knob) for knob in engine.knobs]
        configured = make("ENGINECFG", engine=descriptor, knob_choices=knobs)
        return Configuration(engine, _notes(descriptor), configured)

    def plan(self, configuration: Configuration) -> ExecutionPlan:
        """Build the kernels' launch. Some engines compile here, so their plans are kept on disk."""
        is_kept = "runtime_compilation" in configuration.notes
        key = stored.key_of(self.handle, self.descriptor, configuration.engine)
        plan = stored.load(self.handle, key) if is_kept else None
        if plan is None:
            with compiler.keeping_locale():
                plan = make(
                    "EXECUTION_PLAN", handle=self.handle, engine_config=configuration.descriptor
                )
            if is_kept:
                stored.save(self.handle, key, plan)
        (workspace_size,) = values(plan, c.CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)
        plan._hide_kept()  # the handle keeps its plans, so they must not keep the handle
        return ExecutionPlan(plan, self.tensor_count, workspace_size, self.constants)


def _knob(knob_type: int, value: int) -> Any:
    knob = blank("KNOB_CHOICE")
    name, c_type = c.CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, c.CUDNN_TYPE_KNOB_TYPE
    c.cudnnBackendSetAttribute(knob, name, c_type, 1, knob_type)
    c.cudnnBackendSetAttribute(knob, c.CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, c.CUDNN_TYPE_INT64, 1, value)
    c.cudnnBackendFinalize(knob)
    return knob


def _knob_info(knob: Any) -> Knob:
    (kind,) = values(knob, c.CUDNN_ATTR_KNOB_INFO_TYPE, c.CUDNN_TYPE_KNOB_TYPE)
    (least,) = values(knob, c.CUDNN_ATTR_KNOB_INFO_MINIMUM_VALUE)
    (most,) = values(knob, c.CUDNN_ATTR_KNOB_INFO_MAXIMUM_VALUE)
    (step,) = values(knob, c.CUDNN_ATTR_KNOB_INFO_STRIDE)
    return Knob(kind, range(least, most + 1, step or 1))


def _describe(configuration: Any) -> Configuration:
    (engine,) = children(configuration, c.CUDNN_ATTR_ENGINECFG_ENGINE, "ENGINE", 1)
    (number,) = values(engine, c.CUDNN_ATTR_ENGINE_GLOBAL_INDEX)
    knobs = sorted(
        (
            int(values(knob, c.CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, c.CUDNN_TYPE_KNOB_TYPE)[0]),
            values(knob, c.CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE)[0],
        )
        for knob in children(
            configuration, c.CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, "KNOB_CHOICE", _MAX_KNOBS
        )
    )
    return Configuration(Engine(number, tuple(knobs)), _notes(engine), configuration)


def _notes(engine: Any) -> tuple[str, ...]:
    """The numerical and behaviour notes, as in "tensor_core"."""
    kinds = (
        (c.CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, c.CUDNN_TYPE_NUMERICAL_NOTE),
        (c.CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, c.CUDNN_TYPE_BEHAVIOR_NOTE),
    )
    names = (repr(note) for kind in kinds for note in values(engine, *kind, _MAX_NOTES))
    words = (name.rpartition("_NOTE_")[2].lower() for name in names)
    return tuple(word for word in words if word != "supports_cuda_graph_native_api")

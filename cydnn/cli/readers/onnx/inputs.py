"""The sizes of an ONNX model's inputs: which axis is the batch, and what the open axes are."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

from cydnn.cli.readers.onnx.shapes import RNNS, Axis, Graph, Model
from cydnn.cli.readers.sizes import EVERY_AXIS, Sizes
from cydnn.cli.values import Warn, shown

_BATCH = re.compile(r"(?i)[^+*]*batch[^+*]*|[nb]|bs")
_STEPS = re.compile("(?i)seq|time|len|step|^[tl]$")
_OPEN_BATCH = "the model leaves its batch open, so it is 1 unless --batch is given"


class Sized(NamedTuple):
    """A model at one size. `growth` is how many times its fixed batch was asked for."""

    graph: Graph
    still_open: list[Axis]
    growth: Fraction
    name: str

    def advice(self) -> str:
        """What to give for the axes that are still open."""
        first = self.still_open[0]
        called = f" ({first.name[:40]})" if first.name else ""
        names = dict.fromkeys(name for axis in self.still_open for name in _names_in(axis))
        flags = " ".join(f"--size {shlex.quote(f'{name[:60]}=N')}" for name in list(names)[:8])
        return f"the model leaves axis {first.index}{called} of {shown(first.input)} open; give {flags}"


def sized(model: Model, sizes: Sizes, warn: Warn) -> Iterator[Sized]:
    """The model at each size that is asked for."""
    open_axes = [axis for axis in model.axes if axis.size is None]
    names = dict.fromkeys(name for axis in open_axes for name in _names_in(axis))
    known = {*names, *(axis.name or axis.place for axis in open_axes), *(a.place for a in open_axes)}
    for name in sizes.axes:
        if not open_axes:
            warn("the model has no open axis, so --size changes nothing")
        elif name != EVERY_AXIS and name not in known:
            warn(f"the model has no open axis {shown(name)}; it has {', '.join(map(shown, names))}")
    batch_axes = _batch_axes(model)
    for batch, given in sizes.combinations():
        chosen, growth = {}, Fraction(1)
        for axis in batch_axes:
            if axis.size is not None:
                growth = _growth(axis, batch, warn)
            elif (size := _given(axis, given)) is not None:
                chosen[axis] = size
                if batch not in (None, size):
                    warn(f"--size sets the model's batch to {size}, so --batch changes nothing")
            else:
                chosen[axis] = batch or 1
                if batch is None:
                    warn(_OPEN_BATCH)
                if axis.name and not _BATCH.fullmatch(axis.name):
                    warn(f"the open axis {shown(axis.name)} is taken as the batch; --size can set it")
        if batch and not batch_axes:
            warn("no axis of the model's inputs is a batch, so --batch changes nothing")
        by_name = {axis.name: size for axis, size in chosen.items() if axis.name} | given
        if EVERY_AXIS in given:
            by_name = dict.fromkeys(names, given[EVERY_AXIS]) | by_name
        for axis in open_axes:
            if axis not in chosen and (size := _given(axis, by_name)) is not None:
                chosen[axis] = size
        still_open = [axis for axis in open_axes if axis not in chosen]
        yield Sized(model.graph(chosen), still_open, growth, sizes.name_of(batch, given))


def _names_in(axis: Axis) -> list[str]:
    """What --size calls an axis. Exporters also name one by a formula, as in "past + tokens"."""
    words = [word.strip() for word in re.split("[+*]", axis.name)]
    if len(words) > 1 and all(re.fullmatch(r"\w+", word) for word in words):
        return [word for word in words if not word.isdecimal()] or [axis.name]
    return [axis.name or axis.place]


def _given(axis: Axis, sizes: Mapping[str, int]) -> int | None:
    for name in axis.place, axis.name:
        if name and name in sizes:
            return sizes[name]
    terms = [[word.strip() for word in term.split("*")] for term in axis.name.split("+")]
    numbers = {word: int(word) for word in re.findall(r"\b[0-9]{1,9}\b", axis.name)} | dict(sizes)
    if axis.name and all(word and word in numbers for term in terms for word in term):
        return sum(math.prod(numbers[word] for word in term) for term in terms)
    return None


def _growth(axis: Axis, batch: int | None, warn: Warn) -> Fraction:
    """A fixed batch is also written into the model's own reshapes, so its input cannot just change."""
    if batch is None or batch == axis.size:
        return Fraction(1)
    warn(
        f"the model's batch, taken to be axis {axis.index} of {shown(axis.input)}, is fixed at "
        f"{axis.size}, so the layers that its input reaches are scaled"
    )
    return Fraction(batch, axis.size)


def _batch_axes(model: Model) -> list[Axis]:
    """The open axes that are named as a batch or lead an input, or else one fixed axis."""
    open_axes = [axis for axis in model.axes if axis.size is None]
    found = [axis for axis in open_axes if _BATCH.fullmatch(axis.name)]
    named_inputs = {axis.input for axis in found}
    fixed: list[tuple[bool, int, Axis]] = []
    for first, second in zip(model.axes, [*model.axes[1:], None], strict=False):
        if (
            first.index
            or first.input in named_inputs
            or (found and first.name not in ("", *_names(found)))
        ):
            continue
        is_steps = _STEPS.search(first.name) or _sets_steps(model, first)
        axis = second if is_steps else first
        if axis is None or axis.input != first.input:
            continue
        if axis.size is not None:
            fixed.append((first.rank < 2, len(fixed), axis))
        elif not _STEPS.search(axis.name) and len(_names_in(axis)) == 1:
            found.append(axis)
    return found or [axis for *_, axis in sorted(fixed)[:1]]


def _names(axes: list[Axis]) -> list[str]:
    return [axis.name for axis in axes]


def _sets_steps(model: Model, axis: Axis) -> bool:
    """Whether an RNN's steps change with this axis."""
    if not any(node.op_type in RNNS for node in model.nodes):
        return False
    steps = []
    for size in 64, 128:
        graph = model.graph({each: 64 for each in model.axes if each.size is None} | {axis: size})
        graph.compute_shapes()
        steps.append([graph.steps(node) for node in graph.nodes if node.op_type in RNNS])
    return steps[0] != steps[1]

"""What every function does around its cuDNN call: check, copy what does not fit, allocate, deliver.

A family only says, once for each set of layouts and settings, which dense layouts it needs and what to
run on them. That is a `Recipe`. An `Operation` keeps its recipes, and brings the arrays into line.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cydnn._calls.families.layers import FLOATS
from cydnn._calls.keys import ByValue
from cydnn._calls.operands import address, apart, operands, repacked, result, spec
from cydnn.functional._layouts import flat
from cydnn.runtime import copies
from cydnn.runtime.arguments import as_number, check_given, dense_like
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, Error
from cydnn.runtime.layouts import Layout
from cydnn.typing import Array, Out

if TYPE_CHECKING:
    from cydnn._calls.extents import Snapshot
    from cydnn.descriptors.handle import Handle

MAX_RECIPES = 512
# cuDNN's kernels load this many bytes at once, and not all of them look at the address first.
ALIGNMENT = 16


class Through(NamedTuple):
    """An array that cuDNN needs in another type than the caller's."""

    layout: Layout
    dtype: np.dtype[Any]


class Recipe(NamedTuple):
    """`run(handle, *extras, *inputs, *outputs)`, on arrays of these layouts.

    An input whose layout is None is passed as None. The first output may be the very memory of the
    inputs at the positions `in_place`, and the call writes those at `updates`.
    """

    run: Callable[..., object]
    inputs: Sequence[Layout | Through | None]
    outputs: Sequence[Layout | Through]
    in_place: Sequence[int] = ()
    updates: Sequence[int] = ()


class Slot:
    """The way of one array to cuDNN, and back."""

    def __init__(self, name: str, given: Layout | None, wanted: Layout | Through) -> None:
        layout, dtype = wanted if isinstance(wanted, Through) else (wanted, wanted.dtype)
        if given is not None and given.shape != layout.shape:
            raise ArgumentError(f"{name} must have the shape {layout.shape}, not {given.shape}")
        if given is not None and given.dtype != layout.dtype:
            raise ArgumentTypeError(f"{name} must be {layout.dtype}, not {given.dtype}; convert it")
        converted = layout._replace(dtype=dtype)
        self.dense, self.working = spec(layout), spec(converted)
        self.descriptors = None if converted == layout else (flat(layout), flat(converted))
        self.has_strides = given is None or given.has_strides(layout.strides)
        self.fits = self.has_strides and self.descriptors is None

    def bring(self, handle: Handle, array: Array) -> Array:
        """The array as cuDNN needs it: itself, or a copy."""
        if not self.has_strides or address(array) % ALIGNMENT:
            array = repacked(handle, array, self.dense)
        if self.descriptors is None:
            return array
        converted = result(handle, self.working)
        handle.transform_tensor(self.descriptors[0], array, self.descriptors[1], converted)
        return converted

    def deliver(self, handle: Handle, computed: Array, out: Array | None) -> Array:
        """What cuDNN wrote, in the caller's type, and in `out` if there is one."""
        if self.descriptors is not None:
            wide, computed = computed, result(handle, self.dense)
            handle.transform_tensor(self.descriptors[1], wide, self.descriptors[0], computed)
        if out is None or out is computed:
            return computed
        copies.copy(out, computed, handle.stream)
        return out


class Prepared(NamedTuple):
    """A recipe, for arrays of known layouts."""

    recipe: Recipe
    inputs: list[Slot | None]
    outputs: list[Slot]
    is_empty: bool


class Operation:
    """One public function. `describe(*layouts, *settings)` gives its recipe.

    `required` and `optional` name its input arrays. The first result is the one that `out` takes.
    A call's settings are a plain tuple, which is the cheapest key. With a class of `fields` in the same
    order, `describe` gets them as one object of that class.
    """

    def __init__(
        self,
        name: str,
        describe: Callable[..., Recipe],
        required: str,
        optional: str = "",
        fields: type | None = None,
    ) -> None:
        self.name, self.describe, self.fields = name, describe, fields
        self.required = len(required.split())
        self.names = (*required.split(), *optional.split(), "out")
        self.prepared = ByValue(self._prepare, MAX_RECIPES)

    def _prepare(self, snapshots: tuple[Any, ...], settings: tuple[Any, ...]) -> Prepared:
        *given, out = (snapshot and snapshot.layout for snapshot in snapshots)
        for at, (name, layout) in enumerate(zip(self.names, given, strict=False)):
            if at < self.required:
                check_given(layout, name)
            if layout is not None:
                check_float(name, layout)
        if self.fields is not None:
            settings = (self.fields(*settings),)
        recipe = self.describe(*given, *settings)
        if out is not None and out.overlaps:
            raise ArgumentError(f"the elements of out overlap: shape {out.shape} by {out.strides}")
        inputs = [
            None if layout is None or wanted is None else Slot(name, layout, wanted)
            for name, layout, wanted in zip(self.names, given, recipe.inputs, strict=False)
        ]
        outputs = [Slot("out", None if at else out, wanted) for at, wanted in enumerate(recipe.outputs)]
        return Prepared(recipe, inputs, outputs, not given[0].size)

    def __call__(
        self,
        handle: Handle | None,
        out: Out | None,
        arrays: Sequence[Array | None],
        settings: tuple[object, ...] = (),
        *extras: object,
    ) -> tuple[Out, *tuple[DeviceArray, ...]]:
        """The results. `settings` choose the recipe, and `extras` go to its `run`."""
        found = operands(self.name, handle, self.names, *arrays, out)
        try:
            return _run(self.prepared(found[1:], settings), found[0], out, arrays, extras)
        except Error as error:
            raise error._within(self.name) from None


def _run(
    prepared: Prepared,
    handle: Handle,
    out: Array | None,
    arrays: Sequence[Any],
    extras: tuple[object, ...],
) -> tuple[Any, ...]:
    recipe, inputs, outputs, is_empty = prepared
    if is_empty:  # cuDNN has no empty tensors, and a sum over nothing is 0
        first, *zeros = (filled(handle, slot.dense, 0) for slot in outputs)
        if out is not None:
            copies.copy(out, first, handle.stream)
        return first if out is None else out, *zeros
    pairs = zip(inputs, arrays, strict=True)
    taken: list[Any] = [slot and slot.bring(handle, array) for slot, array in pairs]
    if out is not None and outputs[0].fits and _may_write(out, taken, recipe.in_place):
        written = out
    else:
        written = result(handle, outputs[0].working)
    others: list[Array] = [result(handle, slot.working) for slot in outputs[1:]]
    recipe.run(handle, *extras, *taken, written, *others)
    for at in recipe.updates:
        if (slot := inputs[at]) is not None:
            slot.deliver(handle, taken[at], arrays[at])
    if others:
        others = [outputs[at].deliver(handle, array, None) for at, array in enumerate(others, 1)]
    return outputs[0].deliver(handle, written, out), *others


def by_kernels(
    name: str,
    kernel: Callable[..., object],
    gradient: Callable[..., object],
    reads: str,
    coefficient: str = "",
    dense: Callable[[Layout], Layout] = dense_like,
) -> tuple[Operation, Operation]:
    """A function of `ops` that keeps the shape, and its gradient, which `reads` its input or output.

    Both get the call's settings. If that is one `coefficient`, it must not be negative.
    """

    def checked(settings: Sequence[float]) -> Sequence[float]:
        return [as_number(settings[0], coefficient, 0)] if coefficient else settings

    def forward(x: Layout, *given: float) -> Recipe:
        x, settings = dense(x), checked(given)

        def run(handle: Handle, x: Array, y: Array) -> None:
            kernel(x, *settings, out=y, handle=handle)

        return Recipe(run, [x], [x], in_place=[0])

    def backward(kept: Layout, dy: Layout, *given: float) -> Recipe:
        kept, settings = dense(kept), checked(given)

        def run(handle: Handle, kept: Array, dy: Array, dx: Array) -> None:
            gradient(dy, kept, *settings, out=dx, handle=handle)

        return Recipe(run, [kept, kept], [kept], in_place=[1])

    arrays = f"{reads} grad_output"
    return Operation(name, forward, "input"), Operation(f"{name}_backward", backward, arrays)


def _may_write(out: Array, taken: list[Any], in_place: Sequence[int]) -> bool:
    start = address(out)
    others = [
        array
        for at, array in enumerate(taken)
        if array is not None and not (at in in_place and address(array) == start)
    ]
    return not start % ALIGNMENT and apart(out, *others)


def check_float(name: str, layout: Layout) -> None:
    if layout.dtype.name not in FLOATS:
        raise ArgumentTypeError(f"{name} must be one of {', '.join(FLOATS)}, not {layout.dtype}")


def filled(handle: Handle, snapshot: Snapshot, value: float) -> DeviceArray:
    """A new array of one value."""
    return result(handle, snapshot).fill(value, stream=handle.stream)


def on_host(handle: Handle, values: object, name: str) -> np.ndarray[Any, Any]:
    """Ints from either side as a NumPy array. For those on the device, this waits."""
    if isinstance(values, DeviceArray) or hasattr(values, "__cuda_array_interface__"):
        layout = operands(name, handle, ("the array",), values)[1].layout
        dense = repacked(handle, values, spec(Layout.packed(layout.dtype, layout.shape)))
        values = dense.to_host(stream=handle.stream)
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentTypeError(f"{name} must be an array of ints: {error}") from None
    if array.size and array.dtype.kind not in "iu":
        raise ArgumentTypeError(f"{name} must hold ints, not {array.dtype}")
    return array.astype(np.int64)

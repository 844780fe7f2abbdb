"""Dropout and its gradient, and the generator that RNNs draw from too."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from cydnn._calls.generated import cudnn as c
from cydnn._calls.operands import address
from cydnn._kernels.arrays import vector
from cydnn.descriptors.dropout import DropoutDescriptor
from cydnn.functional._layouts import flat
from cydnn.functional._operation import Operation, Recipe, Through
from cydnn.ops._internal import DEFAULT
from cydnn.runtime import copies, dry_runs, memory
from cydnn.runtime.arguments import as_number, dense_like
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.errors import ArgumentTypeError, StateError
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import Layout
from cydnn.typing import Array, Out

if TYPE_CHECKING:
    from cydnn.descriptors.handle import Handle
    from cydnn.descriptors.tensor import TensorDescriptor


class _Generator:
    """One set of states for each device. They stay where they are, since graphs point to them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.states: dict[int | str, DeviceArray] = {}
        self.seeded: dict[int | str, object] = {}  # the run of `DEFAULT` that each began with

    def descriptor(self, handle: Handle, probability: float) -> DropoutDescriptor:
        """One that draws from the states of the handle's device."""
        device = handle.device
        with handle._locked(), self.lock:  # in the order of a thread that holds the handle already
            if memory.is_dry():
                if device not in self.states:
                    return self._stand_in(handle, probability)
            elif self.seeded.get(device) is not DEFAULT._calls:
                self._seed(handle)
            descriptor = _unset(device, probability)
            if not descriptor.is_set:
                states = self.states[device]
                c.cudnnRestoreDropoutDescriptor(descriptor, handle, probability, states, len(states), 0)
        return descriptor

    def _stand_in(self, handle: Handle, probability: float) -> DropoutDescriptor:
        """A dry run's own, since states that have no memory must not outlast it."""
        states = dry_runs.kept().get((self, handle.device))
        if states is None:
            states = dry_runs.kept()[self, handle.device] = _new_states(handle)
        descriptor = DropoutDescriptor()
        c.cudnnRestoreDropoutDescriptor(descriptor, handle, probability, states, len(states), 0)
        return descriptor

    def _seed(self, handle: Handle) -> None:
        if handle.stream.is_capturing:
            raise StateError(
                "a graph that seeds the generator would draw the same mask at every launch; make the "
                "call once before the capture, and after any manual_seed"
            )
        if handle.device not in self.states:
            self.states[handle.device] = _new_states(handle)
        states = self.states[handle.device]
        c.cudnnSetDropoutDescriptor(DropoutDescriptor(), handle, 0.5, states, len(states), DEFAULT.seed)
        self.seeded[handle.device] = DEFAULT._calls


def _new_states(handle: Handle) -> DeviceArray:
    return vector(handle, "uint8", c.cudnnDropoutGetStatesSize(handle))


@lru_cache(64)
def _unset(device: int | str, probability: float) -> DropoutDescriptor:
    return DropoutDescriptor()


GENERATOR = _Generator()
os.register_at_fork(after_in_child=lambda: setattr(GENERATOR, "lock", threading.Lock()))


@dataclass(frozen=True, eq=False)
class DropoutMask:
    """What `dropout` leaves for `dropout_backward`: a bit for each element, in cuDNN's own order.

    Parameters
    ----------
    p
        The probability that was in effect, which is 0 outside training.
    """

    p: float
    _layout: Layout = field(repr=False)
    _bits: DeviceArray = field(repr=False)


def _described(layout: Layout) -> tuple[Through, TensorDescriptor]:
    """cuDNN has no dropout in bfloat16."""
    dtype = np.dtype(np.float32) if layout.dtype.name == "bfloat16" else layout.dtype
    return Through(layout, dtype), flat(layout._replace(dtype=dtype))


def _without_mask(handle: Handle, x: Array, y: Array, p: float) -> None:
    if p:
        copies.fill(y, 0, handle.stream)
    elif address(x) != address(y):
        copies.copy(y, x, handle.stream)


def _forward(x: Layout, p: float, training: bool) -> Recipe:
    p = as_number(p, "p", 0, 1)
    p = p if training else 0.0
    through, desc = _described(dense_like(x))
    bits = Layout.packed("uint8", (DropoutDescriptor.reserve_size(desc) if 0 < p < 1 else 0,))

    def run(handle: Handle, x: Array, y: Array, bits: Array) -> None:
        if 0 < p < 1:
            GENERATOR.descriptor(handle, p).forward(handle, desc, x, desc, y, reserve=bits)
        else:
            _without_mask(handle, x, y, p)

    return Recipe(run, [through], [through, bits], in_place=[0])


def _backward(dy: Layout, layout: Layout, p: float) -> Recipe:
    through, desc = _described(layout)

    def run(handle: Handle, bits: Array, dy: Array, dx: Array) -> None:
        if 0 < p < 1:
            GENERATOR.descriptor(handle, p).backward(handle, desc, dy, desc, dx, bits)
        else:
            _without_mask(handle, dy, dx, p)

    return Recipe(run, [through], [through], in_place=[0])


_FORWARD = Operation("dropout", _forward, "input")
_BACKWARD = Operation("dropout_backward", _backward, "grad_output")


@overload
def dropout(
    input: Array,
    p: float = 0.5,
    training: bool = True,
    *,
    return_mask: Literal[False] = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out: ...
@overload
def dropout(
    input: Array,
    p: float = 0.5,
    training: bool = True,
    *,
    return_mask: Literal[True],
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DropoutMask]: ...
@overload
def dropout(
    input: Array,
    p: float = 0.5,
    training: bool = True,
    *,
    return_mask: bool,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out | tuple[Out, DropoutMask]: ...
def dropout(
    input: Array,
    p: float = 0.5,
    training: bool = True,
    *,
    return_mask: bool = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out | tuple[Out, DropoutMask]:
    """Each element as 0 with probability `p`, and else divided by 1 - p.

    Parameters
    ----------
    p
        A number from 0 to 1.
    training
        Whether to drop anything. Without it, the result is a copy.
    return_mask
        Whether to return (output, mask), for `dropout_backward`.
    """
    results: tuple[Any, ...] = _FORWARD(handle, out, (input,), (p, training))
    output: Out = results[0]
    if not return_mask:
        return output
    return output, DropoutMask(float(p) if training else 0.0, dense_like(locate(input)[1]), results[1])


def dropout_backward(
    grad_output: Array, mask: DropoutMask, *, out: Out | None = None, handle: Handle | None = None
) -> Out:
    """The gradient of `dropout`.

    Parameters
    ----------
    mask
        The `DropoutMask` that `return_mask` gave.
    """
    if not isinstance(mask, DropoutMask):
        raise ArgumentTypeError(
            f"dropout_backward: mask must come from dropout(..., return_mask=True), and is "
            f"{type(mask).__name__}"
        )
    return _BACKWARD(handle, out, (grad_output,), (mask._layout, mask.p), mask._bits)[0]

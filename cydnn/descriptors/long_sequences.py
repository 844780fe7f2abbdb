"""An RNN's passes over more steps than cuDNN takes, as passes over stretches of them.

The states go from each stretch to its neighbour. A bidirectional layer needs them from both sides, and
its input is right only once both directions of the layer below are. So the whole network sweeps to and
fro: each sweep settles one more layer, and the last has all its states right. The gradients flow the
other way, and settle likewise from the top layer down.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from cydnn._calls.failures import not_supported
from cydnn._calls.families import dropout, rnn_data
from cydnn._calls.families.rnn import RNN, dropout_of
from cydnn._calls.families.rnn_data import RNNData
from cydnn._calls.families.rnn_passes import check_input
from cydnn._calls.generated import cudnn as c
from cydnn._calls.generated import kinds
from cydnn._calls.operands import result, spec
from cydnn.descriptors.pieces import Held, with_views
from cydnn.runtime import copies
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.layouts import Layout
from cydnn.typing import Buffer

if TYPE_CHECKING:
    from cydnn import Handle, RNNDescriptor

States = Sequence[DeviceArray | None]  # h and c
_TRAINING, _INFERENCE = c.CUDNN_FWD_MODE_TRAINING, c.CUDNN_FWD_MODE_INFERENCE


def _new(handle: Handle, layout: Layout) -> DeviceArray:
    return result(handle, spec(layout))


def _runs(flags: Sequence[bool]) -> list[slice]:
    """The runs of indices whose flag is set."""
    groups = groupby(range(len(flags)), flags.__getitem__)
    return [slice(run[0], run[-1] + 1) for flag, group in groups if flag and (run := list(group))]


class _Stretch:
    """Some steps of all sequences, with the descriptors of cuDNN's call on them."""

    def __init__(self, rnn: RNN, whole: RNNData, start: int) -> None:
        self.x = x = whole.stretch(start)
        self.y, self.states = rnn.output(x), rnn.states(x.batch)
        self.x_desc, self.y_desc = map(kinds.RNNData.create, (self.x, self.y))
        self.h_desc, self.c_desc = map(kinds.Tensor.create, self.states)
        self.index = whole.place_of(start, start + x.steps)
        self.everyone = [slice(0, x.batch)]
        # An empty sequence counts as one that ends in the first stretch.
        last_steps = [max(length - 1, 0) - start for length in whole.lengths]
        self.ending = _runs([0 <= step < x.steps for step in last_steps])
        self.empty = _runs([length == 0 for length in whole.lengths])
        self.continuing = _runs([step >= x.steps for step in last_steps])

    def new_states(self, handle: Handle) -> list[DeviceArray]:
        return [_new(handle, state.layout).fill(0, stream=handle.stream) for state in self.states]


class _Flow(NamedTuple):
    """The states, or their gradients, that enter and leave each stretch.

    Along a state's first axis, the layers of `onward` flow to later steps, and those of `back` to
    earlier ones. A network of one direction has only one of the two.
    """

    handle: Handle
    stretches: Sequence[_Stretch]
    entering: Sequence[States]
    leaving: Sequence[States]
    onward: slice | None
    back: slice | None

    def copy(self, to: States, source: States, layers: slice | None, sequences: list[slice]) -> None:
        for target, given in zip(to, source, strict=True):
            if target is not None and given is not None and layers is not None:
                for run in sequences:
                    copies.copy(target[layers, run], given[layers, run], self.handle.stream)

    def start(self, given: States) -> None:
        for state in (state for states in self.entering for state in states if state is not None):
            state.fill(0, stream=self.handle.stream)
        self.copy(self.entering[0], given, self.onward, self.stretches[0].everyone)
        for stretch, entering in zip(self.stretches, self.entering, strict=True):
            self.copy(entering, given, self.back, stretch.ending)

    def visits(self, layers: int) -> Iterator[tuple[int, bool]]:
        """The number of each stretch to run, and whether this is the last sweep."""
        numbers = range(len(self.stretches))
        sweeps = layers + 1 if self.onward and self.back else 1
        is_onward = self.onward is not None
        for sweep in range(1, sweeps + 1):
            for at in numbers if is_onward else reversed(numbers):
                if is_onward and at > 0:
                    crossing = self.stretches[at - 1].continuing
                    self.copy(self.entering[at], self.leaving[at - 1], self.onward, crossing)
                elif not is_onward and at < numbers[-1]:
                    crossing = self.stretches[at].continuing
                    self.copy(self.entering[at], self.leaving[at + 1], self.back, crossing)
                yield at, sweep == sweeps
            is_onward = not is_onward

    def finish(self, wanted: States) -> None:
        self.copy(wanted, self.leaving[0], self.back, self.stretches[0].everyone)
        for stretch, leaving in zip(self.stretches, self.leaving, strict=True):
            self.copy(wanted, leaving, self.onward, stretch.ending)
        # cuDNN gives an empty sequence the padding's fill as its states.
        for state in (state for state in wanted if state is not None):
            for run in self.stretches[0].empty:
                copies.fill(state[:, run], 0, self.handle.stream)


class _Arrays(NamedTuple):
    """What one stretch's forward pass reads and writes. cuDNN needs x and y dense."""

    x: DeviceArray
    y: DeviceArray
    first: States
    last: States
    reserve: DeviceArray | None


class LongPasses:
    """The passes of a network over a batch of too many steps. It keeps what training needs."""

    def __init__(self, descriptor: RNNDescriptor, x: RNNData) -> None:
        self.descriptor, self.x = descriptor, x
        self.rnn: RNN = descriptor.contents
        check_input(self.rnn, x)
        self.y, self.states = self.rnn.output(x), self.rnn.states(x.batch)
        starts = range(0, max(*x.lengths, 1), rnn_data.MAX_STEPS)
        self.stretches = [_Stretch(self.rnn, x, start) for start in starts]
        # The steps after the last stretch are padding.
        self.tail = x.place_of(starts[-1] + self.stretches[-1].x.steps, x.steps)
        self.directions = (
            (slice(0, None, 2), slice(1, None, 2)) if self.is_two_way else (slice(None), None)
        )
        self.kept: list[_Arrays] = []

    @property
    def is_two_way(self) -> bool:
        return self.rnn.directions == 2

    def forward(
        self, handle: Handle, mode: int, weights: Buffer, x: Buffer, y: Buffer, *states: Buffer | None
    ) -> None:
        """The states are hx, cx, hy and cy."""
        drops = self.rnn.layers > 1 and dropout.probability_of(dropout_of(self.descriptor))
        if mode == _TRAINING and drops and self.is_two_way:
            raise not_supported(
                f"over {rnn_data.MAX_STEPS} steps, bidirectional layers cannot have dropout between "
                f"them; run each layer as a network of its own, with functional.dropout between them"
            )
        held = {"x": Held(x, self.x.layout), "y": Held(y, self.y.layout, written=True)}
        held |= self._held_states(("hx", "cx", "hy", "cy"), states)
        with_views("the forward pass", handle, partial(self._forward, handle, mode, weights), held)

    def backward_data(
        self, handle: Handle, weights: Buffer, dy: Buffer, dx: Buffer, *gradients: Buffer | None
    ) -> None:
        """The gradients are dhy, dcy, dhx and dcx."""
        held = {"dy": Held(dy, self.y.layout), "dx": Held(dx, self.x.layout, written=True)}
        held |= self._held_states(("dhy", "dcy", "dhx", "dcx"), gradients)
        with_views("the backward pass", handle, partial(self._backward_data, handle, weights), held)

    def backward_weights(self, handle: Handle, dweights: Buffer) -> None:
        """Add to the gradients."""
        head = handle, self.descriptor, c.CUDNN_WGRAD_MODE_ADD, None
        with handle._locked():
            for stretch, arrays in zip(self.stretches, self.kept, strict=True):
                x, y, (hx, _), _, reserve = arrays
                data = stretch.x_desc, x, stretch.h_desc, hx, stretch.y_desc, y
                arguments: Any = *head, *data, *self._memory(handle, stretch, dweights, reserve)
                c.cudnnRNNBackwardWeights_v8(*arguments)

    def _held_states(self, names: Sequence[str], arrays: Sequence[Buffer | None]) -> dict[str, Held]:
        """h and c as they are given, and then as they are written. Only an LSTM touches c."""
        held = {}
        for at, (name, array) in enumerate(zip(names, arrays, strict=True)):
            is_used = at % 2 == 0 or self.rnn.is_lstm
            layout = self.states[at % 2].layout
            held[name] = Held(array if is_used else None, layout, written=at >= 2, optional=True)
        return held

    def _allocated(self, handle: Handle, mode: int, stretch: _Stretch) -> _Arrays:
        x, y, reserve = _new(handle, stretch.x.layout), _new(handle, stretch.y.layout), None
        if mode == _TRAINING:
            sizes = c.cudnnGetRNNTempSpaceSizes(handle, self.descriptor, mode, stretch.x_desc)
            reserve = _new(handle, Layout.packed("uint8", (sizes.reserveSpaceSize,)))
        return _Arrays(x, y, stretch.new_states(handle), stretch.new_states(handle), reserve)

    def _memory(
        self, handle: Handle, stretch: _Stretch, weights: Buffer, reserve: DeviceArray | None
    ) -> tuple[int, Buffer, int, Buffer | None, int, DeviceArray | None]:
        """The last six arguments of each pass."""
        mode, reserved = (_INFERENCE, 0) if reserve is None else (_TRAINING, reserve.nbytes)
        work, _ = c.cudnnGetRNNTempSpaceSizes(handle, self.descriptor, mode, stretch.x_desc)
        handle._pin(self)
        return self.rnn.weights.nbytes, weights, work, handle._scratch(work), reserved, reserve

    def _run(self, handle: Handle, stretch: _Stretch, arrays: _Arrays, weights: Buffer) -> None:
        x, y, (hx, cx), (hy, cy), reserve = arrays
        data = stretch.x_desc, x, stretch.y_desc, y, stretch.h_desc, hx, hy, stretch.c_desc, cx, cy
        mode = _INFERENCE if reserve is None else _TRAINING
        memory = self._memory(handle, stretch, weights, reserve)
        c.cudnnRNNForward(handle, self.descriptor, mode, None, *data, *memory)

    def _forward(
        self,
        handle: Handle,
        mode: int,
        weights: Buffer,
        x: DeviceArray,
        y: DeviceArray,
        *states: DeviceArray,
    ) -> None:
        every = self.kept if mode == _TRAINING else []
        if not every:  # training's stay where they are, since a graph may point to them
            every += [self._allocated(handle, mode, stretch) for stretch in self.stretches]
        for stretch, arrays in zip(self.stretches, every, strict=True):
            copies.copy(arrays.x, x[stretch.index], handle.stream)
        entering, leaving = [arrays.first for arrays in every], [arrays.last for arrays in every]
        flow = _Flow(handle, self.stretches, entering, leaving, *self.directions)
        flow.start(states[:2])
        for at, is_last in flow.visits(self.rnn.layers):
            self._run(handle, self.stretches[at], every[at], weights)
            if is_last:
                copies.copy(y[self.stretches[at].index], every[at].y, handle.stream)
        flow.finish(states[2:])
        self._pad(handle, y)

    def _backward_data(
        self, handle: Handle, weights: Buffer, dy: DeviceArray, dx: DeviceArray, *gradients: DeviceArray
    ) -> None:
        entering, leaving = ([each.new_states(handle) for each in self.stretches] for _ in range(2))
        flow = _Flow(handle, self.stretches, entering, leaving, *reversed(self.directions))
        flow.start(gradients[:2])
        spent = set()
        for at, is_last in flow.visits(self.rnn.layers):
            stretch, arrays = self.stretches[at], self.kept[at]
            if at in spent:  # an earlier sweep has rewritten its reserve
                self._run(handle, stretch, arrays, weights)
            spent.add(at)
            own_dy, own_dx = _new(handle, stretch.y.layout), _new(handle, stretch.x.layout)
            copies.copy(own_dy, dy[stretch.index], handle.stream)
            own_dx.fill(0, stream=handle.stream)  # cuDNN promises to fill only the padding of y
            (hx, cx), (dhy, dcy), (dhx, dcx) = arrays.first, entering[at], leaving[at]
            data = stretch.y_desc, arrays.y, own_dy, stretch.x_desc, own_dx
            states = stretch.h_desc, hx, dhy, dhx, stretch.c_desc, cx, dcy, dcx
            memory = self._memory(handle, stretch, weights, arrays.reserve)
            arguments: Any = handle, self.descriptor, None, *data, *states, *memory
            c.cudnnRNNBackwardData_v8(*arguments)
            if is_last:
                copies.copy(dx[stretch.index], own_dx, handle.stream)
        flow.finish(gradients[2:])
        self._pad(handle, dx)

    def _pad(self, handle: Handle, output: DeviceArray) -> None:
        if self.x.fill is not None:
            copies.fill(output[self.tail], self.x.fill, handle.stream)

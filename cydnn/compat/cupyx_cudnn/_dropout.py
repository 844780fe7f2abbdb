"""Dropout, and the states of its generator, which RNNs take too."""

from __future__ import annotations

import sys
import warnings
from typing import TYPE_CHECKING, cast

from cydnn._calls.generated import cudnn as c
from cydnn._calls.manual.handle import as_handle
from cydnn._calls.operands import default_handle
from cydnn.compat.cupyx_cudnn._arrays import Calling, Theirs
from cydnn.compat.cupyx_cudnn._descriptors import Descriptor, value_of
from cydnn.compat.cupyx_cudnn._handles import get_handle, on_current_stream
from cydnn.compat.cupyx_cudnn._layers import flat
from cydnn.descriptors.dropout import DropoutDescriptor
from cydnn.runtime.arrays import empty
from cydnn.runtime.layouts import Layout
from cydnn.typing import Array, Buffer

if TYPE_CHECKING:
    from cydnn import Handle


class DropoutStates:
    """A generator of dropout masks.

    Parameters
    ----------
    handle
        A handle of the device that its states are to lie on, or None for the current device.
    seed
        The int that it begins from.

    Notes
    -----
    The methods share these parameters:

    handle
        The handle to run on, or None for the current stream.
    dropout_ratio
        The chance that an element becomes 0.
    """

    def __init__(self, handle: Handle | None, seed: int) -> None:
        handle = get_handle() if handle is None else as_handle(handle, "DropoutStates")
        # Chainer reads `_desc`.
        self._desc = Descriptor(DropoutDescriptor(0.0, seed, handle=on_current_stream(handle)), None)
        self._states = self._desc.value.states

    def set_dropout_ratio(self, dropout_ratio: float) -> None:
        """Make `dropout_ratio` the chance of a zero between the layers of an RNN."""
        set_dropout_descriptor(self._desc, default_handle(self._states.device), dropout_ratio)

    def forward(self, handle: Handle | None, x: Theirs, dropout_ratio: float) -> tuple[Theirs, Theirs]:
        """The mask, and `x` with each element 0 by the chance `dropout_ratio`, and else scaled up."""
        with Calling("DropoutStates.forward", "x", x, handle) as call:
            set_dropout_descriptor(self._desc, call.handle, dropout_ratio)
            desc = flat(call.layout)
            mask = call.empty((DropoutDescriptor.reserve_size(desc),), "int8")
            y = call.empty(call.layout.shape)
            self._desc.value.forward(call.handle, desc, call.dense(x, "x"), desc, y, reserve=mask)
            return mask, y

    def backward(
        self, handle: Handle | None, dy: Theirs, dropout_ratio: float, reserve_space: Array
    ) -> Theirs:
        """The gradient by the input of `forward`, for the same `dropout_ratio`.

        Parameters
        ----------
        dy
            The gradient by the output.
        reserve_space
            The mask that `forward` returned.
        """
        with Calling("DropoutStates.backward", "dy", dy, handle) as call:
            set_dropout_descriptor(self._desc, call.handle, dropout_ratio)
            desc, dx = flat(call.layout), call.empty(call.layout.shape)
            bits = Layout.packed("int8", (DropoutDescriptor.reserve_size(desc),))
            mask = call.dense(reserve_space, "reserve_space", bits)
            self._desc.value.backward(call.handle, desc, call.dense(dy, "dy"), desc, dx, mask)
            return dx


def create_dropout_states(handle: Handle) -> Array:
    """Memory for a generator's states on the device of `handle`. `DropoutStates` replaces this.

    It is a CuPy array if CuPy is imported and the device is a GPU.
    """
    warnings.warn(
        "use DropoutStates in place of create_dropout_states", DeprecationWarning, stacklevel=2
    )
    size, cupy = c.cudnnDropoutGetStatesSize(handle), sys.modules.get("cupy")
    if cupy is None or handle.device == "cpu":
        return empty(size, "int8", stream=handle.stream)
    with cupy.cuda.Device(handle.device):
        return cast(Array, cupy.empty(size, "int8"))


def create_dropout_descriptor(
    handle: Handle, dropout: float, states: Buffer | None, state_size_in_bytes: int, seed: int
) -> Descriptor:
    """Describe dropout, and seed its generator.

    Parameters
    ----------
    dropout
        The chance that an element becomes 0.
    states, state_size_in_bytes
        The generator's memory on the device of `handle`, as an array or an address, and its size.
    seed
        The int that the generator begins from.
    """
    handle = on_current_stream(as_handle(handle, "create_dropout_descriptor"))
    descriptor = DropoutDescriptor()
    c.cudnnSetDropoutDescriptor(descriptor, handle, dropout, states, state_size_in_bytes, seed)
    return Descriptor(descriptor, None)


def set_dropout_descriptor(desc: Descriptor, handle: Handle, dropout: float) -> None:
    """Change the chance of dropout, and leave the generator's states alone.

    Parameters
    ----------
    desc
        The `Descriptor` of the dropout, whose states are on the device of `handle`.
    dropout
        The chance that an element becomes 0.
    """
    c.cudnnSetDropoutDescriptor(value_of(desc, "desc"), handle, dropout, None, 0, 0)

"""`DropoutDescriptor`: dropout, with the states of its random generator."""

from cydnn._calls.resources cimport Resource

import numbers
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cydnn._calls.families.dropout import DropoutState, check_probability, states_of
from cydnn._calls.generated import cudnn as c
from cydnn._calls.generated import kinds
from cydnn._calls.manual.handle import as_handle
from cydnn.runtime import devices, memory
from cydnn.runtime.arrays import DeviceArray, empty, to_device
from cydnn.runtime.errors import ArgumentTypeError, StateError
from cydnn.runtime.launch import locate
from cydnn.typing import Buffer

if TYPE_CHECKING:
    from cydnn import Handle, TensorDescriptor


cdef class DropoutDescriptor(Resource):
    """y = x * keep / (1 - probability), where each `keep` is 0 with `probability`, and else 1.

    It owns the states of its generator, which move on with every mask. A copy goes on from the same
    point, with states of its own.

    Parameters
    ----------
    probability
        The chance that an element becomes 0. Without it, the descriptor is not set.
    seed
        The int that the states begin from. Equal seeds give equal masks.
    handle
        A handle of the device that the states are to lie on. By default they stay on their device, and
        the first ones lie on the default device.
    """

    def __init__(self, probability: float | None = None, seed: int = 0, *,
                 handle: Handle | None = None) -> None:
        self._create()
        if probability is not None:
            DropoutDescriptor.set(self, probability, seed, handle=handle)

    def set(self, probability: float, seed: int = 0, *, handle: Handle | None = None) -> Self:
        """Begin again from `seed`, with new states."""
        check_number(probability)
        handle = handle_for(self, handle)
        states = empty(c.cudnnDropoutGetStatesSize(handle), "uint8", stream=handle.stream)
        # Seeding is work on the device, which a dry run leaves out.
        setter = c.cudnnRestoreDropoutDescriptor if memory.is_dry() else c.cudnnSetDropoutDescriptor
        setter(self, handle, probability, states, states.nbytes, seed)
        return self

    def save(self) -> DropoutState:
        """The settings and a host copy of the states, for `restore`."""
        probability, seed = known(self)
        states = self.states
        if type(states) is int:
            raise StateError("the states were given as a plain address; copy them yourself")
        if states is not None and type(states) is not DeviceArray:
            layout = locate(states)[1]
            states = empty(layout.shape, layout.dtype, device=device_of(self)).copy_from(states)
        host = None if states is None else states.to_host().ravel("K").view(np.uint8)
        return DropoutState(probability, seed, host)

    def restore(self, saved: DropoutState, *, handle: Handle | None = None) -> Self:
        """Go on from where `save` was called, so that the same masks come again.

        The states are good only on the model of GPU that they came from.

        Parameters
        ----------
        saved
            What `save` returned.
        handle
            A handle of the device that the states are to lie on. By default they stay on their device.
        """
        if not isinstance(saved, DropoutState):
            raise ArgumentTypeError(f"restore takes what save() gave, not {type(saved).__name__}")
        handle = handle_for(self, handle)
        states = None if saved.states is None else to_device(saved.states, stream=handle.stream)
        size = 0 if states is None else states.nbytes
        c.cudnnRestoreDropoutDescriptor(self, handle, saved.probability, states, size, saved.seed)
        return self

    @property
    def probability(self) -> float:
        """The chance of a zero. Setting it leaves the states as they are."""
        return known(self).probability

    @probability.setter
    def probability(self, probability: float) -> None:
        check_number(probability)
        c.cudnnSetDropoutDescriptor(self, handle_for(self, None), probability, None, 0, self.seed)

    @property
    def seed(self) -> int:
        return known(self).seed

    @property
    def states(self) -> DeviceArray | Any:
        """The generator's states on the device, or None if it was set without any."""
        self.check_open()
        return states_of(self)

    def _settings(self) -> dict[str, Any]:
        return {} if self.contents is None else self.contents._asdict()

    def __reduce__(self) -> tuple[Any, ...]:
        self.check_open()
        saved = self.save() if self.is_set else None
        return _rebuild, (type(self), saved, device_of(self)), getattr(self, "__dict__", None)

    @staticmethod
    def states_size(handle: Handle) -> int:
        """The bytes of a generator's states on the handle's device.

        Parameters
        ----------
        handle
            A handle of that device.
        """
        return c.cudnnDropoutGetStatesSize(handle)

    @staticmethod
    def reserve_size(x_desc: TensorDescriptor) -> int:
        """The bytes of a mask: one bit for each element."""
        return c.cudnnDropoutGetReserveSpaceSize(x_desc)

    def forward(self, handle: Handle, x_desc: TensorDescriptor, x: Buffer, y_desc: TensorDescriptor,
                y: Buffer, *, reserve: Buffer | None = None) -> DeviceArray | Any:
        """y = x * keep / (1 - probability), with a new mask. `y` may be `x`.

        It returns the reserve space that holds the mask, for `backward`.

        Parameters
        ----------
        reserve
            An array of `reserve_size` bytes for the mask. By default a new one is made.
        handle
            The `Handle` whose stream does the work. It must be on the device of the states.
        """
        size = c.cudnnDropoutGetReserveSpaceSize(x_desc)
        if reserve is None:
            stream = as_handle(handle, "DropoutDescriptor.forward").stream
            reserve = empty(size, "uint8", stream=stream)
            handle._pin(reserve)
        c.cudnnDropoutForward(handle, self, x_desc, x, y_desc, y, reserve, size)
        return reserve

    def backward(self, handle: Handle, dy_desc: TensorDescriptor, dy: Buffer, dx_desc: TensorDescriptor,
                 dx: Buffer, reserve: Buffer) -> None:
        """dx = dy * keep / (1 - probability), with the mask of the forward pass.

        Parameters
        ----------
        reserve
            What `forward` returned.
        handle
            The `Handle` whose stream does the work. It must be on the device of the states.
        """
        size = c.cudnnDropoutGetReserveSpaceSize(dy_desc)
        c.cudnnDropoutBackward(handle, self, dy_desc, dy, dx_desc, dx, reserve, size)


cdef int check_number(probability) except -1:
    if not isinstance(probability, numbers.Real):
        raise ArgumentTypeError(f"probability must be a number, not {type(probability).__name__}")
    check_probability(probability)
    return 0


cdef object known(descriptor):
    contents = descriptor.contents
    if contents is None:
        raise StateError("C code set this DropoutDescriptor; read it with cudnnGetDropoutDescriptor")
    return contents


cdef object device_of(descriptor):
    """Where the states are, or None if that is not known."""
    states = states_of(descriptor)
    if states is None or type(states) is int:
        return None
    return devices.public(locate(states)[2])


cdef object handle_for(descriptor, handle):
    """C's setters need a handle, though the descriptor does not keep it."""
    if handle is None:
        return kinds.Handle.cls(device_of(descriptor))
    return as_handle(handle, "DropoutDescriptor")


def _rebuild(cls: Any, saved: Any, device: Any) -> Any:
    descriptor = cls.__new__(cls)
    descriptor._create()
    return descriptor if saved is None else descriptor.restore(saved, handle=kinds.Handle.cls(device))

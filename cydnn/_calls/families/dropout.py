"""The contents of a dropout descriptor, its rules, and the reference device's generator."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cydnn._calls.failures import not_supported
from cydnn._calls.families.common import REFERENCE_WORKSPACE as REFERENCE_WORKSPACE
from cydnn._calls.families.common import Array, check_size
from cydnn._calls.families.tensor import Tensor
from cydnn._calls.generated import dropout as c
from cydnn._calls.resources import Resource
from cydnn.reference import dropout as reference
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import Ints, Layout

# On the reference device, the states begin with the seed and the count of draws so far.
_COUNTERS = Layout.packed(np.uint64, (2,))


class Dropout(NamedTuple):
    """What the last setter was given. C's getter needs a handle, so there is no `read`."""

    probability: float
    seed: int

    @classmethod
    def of(cls, probability: float, seed: int) -> Dropout:
        return cls(float(str(np.float32(probability))), int(seed))


class DropoutState(NamedTuple):
    """A `DropoutDescriptor` at one moment, in host memory. It pickles.

    Parameters
    ----------
    probability, seed
        The descriptor's settings.
    states
        The bytes of the generator's states, or None if it had none.
    """

    probability: float
    seed: int
    states: Array | None


def states_of(descriptor: Any) -> Any:
    """The states that a descriptor was given: an array, an address or None."""
    return (descriptor._kept or {}).get("states") if isinstance(descriptor, Resource) else None


def _known(descriptor: Any) -> Dropout:
    contents: Dropout | None = descriptor._last_contents
    if contents is None:
        raise not_supported("a DropoutDescriptor that C code has set needs a GPU")
    return contents


def probability_of(descriptor: Any) -> float:
    """The probability of a descriptor that another holds, for an emulation. None has 0."""
    return 0.0 if descriptor is None else _known(descriptor).probability


def settings_of(descriptor: Any) -> tuple[float, Any, int]:
    probability, seed = _known(descriptor)
    return float(np.float32(probability)), states_of(descriptor), seed


def check_probability(probability: float) -> None:
    if not 0 <= probability <= 1:
        raise ArgumentError(f"the probability of dropout must be from 0 to 1, not {probability}")


def check_settings(handle: Any, probability: float, states: int | None, size: int) -> None:
    check_probability(probability)
    if states is not None:
        check_size("stateSizeInBytes", size, c.cudnnDropoutGetStatesSize(handle))


def check_states(descriptor: Any) -> None:
    """Refuse a descriptor that has nothing to draw a mask from."""
    if descriptor._last_contents is not None and states_of(descriptor) is None:
        raise ArgumentError(
            "the DropoutDescriptor has no states; set it with a buffer of the size that "
            "cudnnDropoutGetStatesSize gives"
        )


def check_in_place(given: Tensor, out: Tensor, in_place: bool) -> None:
    if in_place and given.strides != out.strides:
        raise ArgumentError(
            f"to work in place the strides must be equal, and are {given.strides} and {out.strides}"
        )


def check_output(out: Tensor) -> None:
    if out.layout.overlaps:
        raise ArgumentError(f"the elements of the output overlap: {out.shape} by {out.strides}")


def check_tensors(given: Tensor, out: Tensor, reserve_size: int) -> None:
    if (given.data_type, given.layout.size) != (out.data_type, out.layout.size):
        raise ArgumentError(
            f"the input and the output need one type and as many elements, and are {given.dtype} "
            f"{given.shape} and {out.dtype} {out.shape}"
        )
    check_size("the reserve space", reserve_size, (given.layout.size + 31) // 32 * 4)
    if given.dtype.name not in ("float16", "float32", "float64"):
        raise not_supported(f"dropout takes float16, float32 or float64, not {given.dtype}")


def seed_states(states: Array | None, seed: int) -> None:
    if states is not None:
        states[:] = 0
        _COUNTERS.at(states.ctypes.data)[0] = seed


def next_generator(descriptor: Any) -> np.random.Generator:
    """On the reference device, a generator from a descriptor's states, which move on."""
    check_states(descriptor)
    states = states_of(descriptor)
    counters = _COUNTERS.at(states if type(states) is int else locate(states)[0])
    counters[1] += 1
    return np.random.default_rng(counters.tolist())


def factors(descriptor: Any, generator: np.random.Generator, shape: Ints) -> Array:
    """What a dropout that another descriptor holds multiplies by."""
    probability = probability_of(descriptor)
    return reference.apply(np.ones(()), reference.draw(generator, shape, probability), probability)


def forward(descriptor: Any, x: Array, y: Array, reserve: Array) -> None:
    probability = probability_of(descriptor)
    bits = np.packbits(reference.draw(next_generator(descriptor), (x.size,), probability))
    reserve[: bits.size] = bits
    backward(descriptor, x, y, reserve)


def backward(descriptor: Any, dy: Array, dx: Array, reserve: Array) -> None:
    keep = np.unpackbits(reserve, count=dy.size).reshape(dy.shape)
    dx[...] = reference.apply(dy, keep, probability_of(descriptor)).reshape(dx.shape)

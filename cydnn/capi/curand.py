"""cuRAND's calls on the host. On the reference device, the library's host generators serve."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from cydnn._calls.generated import curand as table
from cydnn._calls.generated.curand import *  # noqa: F403 (the enums)
from cydnn._calls.generated.curand import curandOrdering_t, curandRngType_t, curandStatus_t
from cydnn._calls.generated.types import libraryPropertyType
from cydnn.capi.cuda._arguments import c_function, count_of, member_of
from cydnn.runtime import devices, driver, dry_runs, memory
from cydnn.runtime.arguments import is_number
from cydnn.runtime.c_values import plain_int
from cydnn.runtime.enqueue import enqueue
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, CurandError, RangeError, StateError
from cydnn.runtime.regions import Region, region
from cydnn.runtime.streams import Event, Stream
from cydnn.typing import Buffer, StreamLike

_Output: TypeAlias = Buffer | np.ndarray[Any, Any]

CURAND_VER_MAJOR, CURAND_VER_MINOR, CURAND_VER_PATCH = 10, 4, 5
CURAND_VERSION = 1000 * CURAND_VER_MAJOR + 100 * CURAND_VER_MINOR + CURAND_VER_PATCH
curandStatus, curandRngType, curandOrdering = curandStatus_t, curandRngType_t, curandOrdering_t

_CAUSES = {
    table.CURAND_STATUS_LENGTH_NOT_MULTIPLE: (
        "the count must be even for pseudorandom normal values, and a multiple of the dimensions "
        "for quasirandom ones"
    ),
    table.CURAND_STATUS_TYPE_ERROR: "the call is not for this type of generator",
    table.CURAND_STATUS_OUT_OF_RANGE: "a value is outside the range that this generator takes",
}


class curandGenerator_t:
    """A generator, which `curandCreateGenerator` makes. Threads that share one take turns."""

    def __init__(self, rng_type: int, on_host: bool) -> None:
        kind = member_of(rng_type, curandRngType_t, "rng_type")
        self._on_host = on_host
        self._stream = Stream.from_handle(None, "cpu" if on_host else None)
        self._device = self._stream._ordinal
        self._lock = threading.RLock()
        is_computed_here = self._device == devices.CPU
        create = table.curandCreateGeneratorHost if is_computed_here else table.curandCreateGenerator
        with driver.current(self._device):
            self._made: table.Opaque | None = create(kind)

    def __del__(self) -> None:
        if getattr(self, "_made", None) is not None and not driver.has_ended():
            self._close()

    def _close(self) -> None:
        with self._lock, driver.current(self._device):
            self._made = None

    def _opaque(self) -> table.Opaque:
        if self._made is None:
            raise StateError("generator: it has been destroyed")
        return self._made

    def _call(self, function: Callable[..., None], *arguments: float) -> None:
        """Call a function of the table on the generator, in its device's context."""
        with self._lock, driver.current(self._device):
            try:
                function(self._opaque(), *arguments)
            except CurandError as error:
                if error.status not in _CAUSES:
                    raise
                cause = _CAUSES[curandStatus_t(error.status)]
                raise CurandError(f"{cause} ({error.status!r})", error.status) from None

    def _enqueue(self, regions: list[Region], function: Callable[..., None], *arguments: float) -> None:
        """`_call`, for a function that puts work on the generator's stream."""
        with self._lock:
            self._opaque()
            # A graph points to the state, so it keeps the generator.
            kept = [self] if self._stream.is_capturing else []
            enqueue(self._stream, regions, lambda: self._call(function, *arguments), kept)


def _checked(generator: object) -> curandGenerator_t:
    if not isinstance(generator, curandGenerator_t):
        raise ArgumentTypeError(
            f"generator: expected one that curandCreateGenerator made, not {type(generator).__name__}"
        )
    return generator


def _set(generator: object, function: Callable[..., None], value: int) -> None:
    if memory.is_dry():
        raise dry_runs.refusal("changing a generator")
    _checked(generator)._call(function, value)


def _real(given: float, name: str) -> float:
    value: Any = plain_int(given)
    if not is_number(value):
        raise ArgumentTypeError(f"{name}: expected a number, not {type(value).__name__}")
    try:
        return float(value)
    except OverflowError:
        raise RangeError(f"{name}: the number does not fit a C double") from None


def _generate(
    function: Callable[..., None],
    generator: object,
    outputPtr: _Output,
    count: int,
    dtype: str,
    **settings: float,
) -> None:
    """Check that `outputPtr` holds `count` elements of `dtype`, and have `function` write them."""
    checked, count, wanted = _checked(generator), count_of(count, "the count"), np.dtype(dtype)
    output = region("outputPtr", outputPtr, count * wanted.itemsize, True)
    if output.dtype is not None:
        if output.on_host != checked._on_host:
            where = "a NumPy array" if checked._on_host else "an array on the device"
            raise ArgumentError(f"outputPtr: this generator writes to {where}")
        signed = dtype.removeprefix("u")  # random bits have no sign
        if output.dtype.name not in (dtype, signed, "uint8", "int8") or not output.dtype.isnative:
            raise ArgumentTypeError(f"outputPtr: the array is {output.dtype}, and it writes {dtype}")
    if output.address % wanted.itemsize:
        raise ArgumentError(f"outputPtr: the address is not a multiple of {wanted.itemsize} bytes")
    numbers = [_real(value, name) for name, value in settings.items()]
    checked._enqueue([output], function, output.address, count, *numbers)


def curandGetVersion() -> int:
    """The loaded library's version, as 1000 * major + 100 * minor + patch."""
    return table.curandGetVersion()


@c_function
def curandGetProperty(type: int) -> int:
    """The part `type` of the loaded library's version, such as `MAJOR_VERSION`."""
    return table.curandGetProperty(member_of(type, libraryPropertyType, "type"))


@c_function
def curandCreateGenerator(rng_type: int) -> curandGenerator_t:
    """A generator of the kind `rng_type`, on the default device and its default stream."""
    return curandGenerator_t(rng_type, on_host=False)


@c_function
def curandCreateGeneratorHost(rng_type: int) -> curandGenerator_t:
    """A generator of the kind `rng_type` that writes NumPy arrays, and needs no GPU."""
    return curandGenerator_t(rng_type, on_host=True)


@c_function
def curandDestroyGenerator(generator: curandGenerator_t) -> None:
    """Refuse new uses of `generator`. Dropping it does the same."""
    _checked(generator)._opaque()
    generator._close()


@c_function
def curandSetStream(generator: curandGenerator_t, stream: StreamLike | None) -> None:
    """Send the work of `generator` to `stream`. One that runs on the host ignores it."""
    with _checked(generator)._lock:
        generator._opaque()
        if generator._on_host:
            return
        old, new = generator._stream, Stream.from_handle(stream, generator._stream.device)
        if new is not old and not (old.is_capturing or new.is_capturing):
            new.wait(Event(old.device, timing=False)._record(old))  # its kernels share the state
        if generator._device != devices.CPU:
            generator._call(table.curandSetStream, new.ptr)
        generator._stream = new


@c_function
def curandSetPseudoRandomGeneratorSeed(generator: curandGenerator_t, seed: int) -> None:
    """Set the `seed` of `generator`. As in C, a negative one wraps to 64 bits."""
    seed = count_of(seed, "seed", -(1 << 63), (1 << 64) - 1) % (1 << 64)
    _set(generator, table.curandSetPseudoRandomGeneratorSeed, seed)


@c_function
def curandSetGeneratorOffset(generator: curandGenerator_t, offset: int) -> None:
    """Move `generator` to the place `offset` from the start of its sequence."""
    _set(generator, table.curandSetGeneratorOffset, count_of(offset, "offset", most=(1 << 64) - 1))


@c_function
def curandSetGeneratorOrdering(generator: curandGenerator_t, order: int) -> None:
    """Lay the results of `generator` out in memory by `order`, a `curandOrdering_t`."""
    _set(generator, table.curandSetGeneratorOrdering, member_of(order, curandOrdering_t, "order"))


@c_function
def curandSetQuasiRandomGeneratorDimensions(generator: curandGenerator_t, num_dimensions: int) -> None:
    """Give the points of a Sobol `generator` `num_dimensions` coordinates, from 1 to 20,000."""
    count = count_of(num_dimensions, "num_dimensions", 1, 20000)
    _set(generator, table.curandSetQuasiRandomGeneratorDimensions, count)


@c_function
def curandGenerateSeeds(generator: curandGenerator_t) -> None:
    """Compute the starting state of `generator` now, instead of in its first use."""
    _checked(generator)._enqueue([], table.curandGenerateSeeds)


@c_function
def curandGenerate(generator: curandGenerator_t, outputPtr: _Output, num: int) -> None:
    """Write `num` uint32 of random bits from `generator` to `outputPtr`."""
    _generate(table.curandGenerate, generator, outputPtr, num, "uint32")


@c_function
def curandGenerateLongLong(generator: curandGenerator_t, outputPtr: _Output, num: int) -> None:
    """Write `num` uint64 from a 64-bit Sobol `generator` to `outputPtr`."""
    _generate(table.curandGenerateLongLong, generator, outputPtr, num, "uint64")


@c_function
def curandGenerateUniform(generator: curandGenerator_t, outputPtr: _Output, num: int) -> None:
    """Write `num` float32 from `generator` to `outputPtr`, uniform in (0, 1]."""
    _generate(table.curandGenerateUniform, generator, outputPtr, num, "float32")


@c_function
def curandGenerateUniformDouble(generator: curandGenerator_t, outputPtr: _Output, num: int) -> None:
    """`curandGenerateUniform` in float64."""
    _generate(table.curandGenerateUniformDouble, generator, outputPtr, num, "float64")


@c_function
def curandGenerateNormal(
    generator: curandGenerator_t, outputPtr: _Output, n: int, mean: float, stddev: float
) -> None:
    """Write `n` float32 from `generator` to `outputPtr`, normal with this `mean` and `stddev`."""
    _generate(table.curandGenerateNormal, generator, outputPtr, n, "float32", mean=mean, stddev=stddev)


@c_function
def curandGenerateNormalDouble(
    generator: curandGenerator_t, outputPtr: _Output, n: int, mean: float, stddev: float
) -> None:
    """`curandGenerateNormal` in float64."""
    function = table.curandGenerateNormalDouble
    _generate(function, generator, outputPtr, n, "float64", mean=mean, stddev=stddev)


@c_function
def curandGenerateLogNormal(
    generator: curandGenerator_t, outputPtr: _Output, n: int, mean: float, stddev: float
) -> None:
    """The exponentials of what `curandGenerateNormal` writes."""
    _generate(
        table.curandGenerateLogNormal, generator, outputPtr, n, "float32", mean=mean, stddev=stddev
    )


@c_function
def curandGenerateLogNormalDouble(
    generator: curandGenerator_t, outputPtr: _Output, n: int, mean: float, stddev: float
) -> None:
    """`curandGenerateLogNormal` in float64."""
    function = table.curandGenerateLogNormalDouble
    _generate(function, generator, outputPtr, n, "float64", mean=mean, stddev=stddev)


@c_function
def curandGeneratePoisson(
    generator: curandGenerator_t, outputPtr: _Output, n: int, lambda_: float
) -> None:
    """Write `n` uint32 from `generator` to `outputPtr`, Poisson with the mean `lambda_`."""
    if not 0 < _real(lambda_, "lambda_") <= 400_000:
        raise RangeError(f"lambda_ must be above 0 and at most 400000, not {lambda_}")
    _generate(table.curandGeneratePoisson, generator, outputPtr, n, "uint32", lambda_=lambda_)

"""The text that goes before a kernel's source, and the bytes of its `Geometry`. See common.cuh."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cydnn.runtime.layouts import Ints

THREADS, VECTOR_BYTES = 256, 16
C_TYPES = {
    "float16": "Half",
    "bfloat16": "BFloat",
    "float32": "float",
    "float64": "double",
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
}
_MACROS = '#define INLINE __device__ __forceinline__\n#define UNROLLED _Pragma("unroll")\n'


class Axis(NamedTuple):
    """A size, and each array's stride."""

    size: int
    strides: Ints


def blocks(count: int, size: int) -> int:
    """How many blocks of `size` hold `count`."""
    return -(-count // size)


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """Axes from the innermost out, with each that continues the one before joined to it."""
    result: list[Axis] = []
    for axis in axes:
        if result and all(
            a * result[-1].size == b for a, b in zip(result[-1].strides, axis.strides, strict=True)
        ):
            result[-1] = result[-1]._replace(size=result[-1].size * axis.size)
        else:
            result.append(axis)
    return result


def needs_wide_index(*extents: int) -> bool:
    """Whether counts and offsets, with what the last block adds to them, pass 31 bits."""
    return max(map(abs, extents)) >= (1 << 31) - (1 << 16)


def divider(size: int) -> Ints:
    """A `Divider`."""
    size = max(size, 1)
    shift = (size - 1).bit_length()
    return size, (((1 << shift) - size) << 32) // size + 1, shift


def axes(given: list[Axis]) -> Ints:
    """An `Axes`."""
    return (*chain(*(divider(a.size) for a in given)), *chain(*(a.strides for a in given)))


def struct(*fields: Iterable[int]) -> bytes:
    """A struct whose fields are all `Whole`s."""
    return np.array([*chain(*fields)], np.int64).tobytes()


@cache
def text_of(name: str) -> str:
    """A file of sources/."""
    return (Path(__file__).with_name("sources") / name).read_text()


def source(files: str, real: Any, wide_index: bool, settings: Mapping[str, Any]) -> str:
    """The named files, after what they need. A setting is a type, a constant, or one for each axis."""
    lines = [
        _MACROS,
        f"using Real = {'double' if real == np.float64 else 'float'};",
        f"using Offset = {'long long' if wide_index else 'int'};",
        f"using Index = unsigned {'long long' if wide_index else 'int'};",
    ]
    for name, value in settings.items():
        if isinstance(value, np.dtype):
            lines.append(f"using {name} = {C_TYPES[value.name]};")
        elif isinstance(value, tuple):
            cases = [f"axis == {axis} ? {number}" for axis, number in enumerate(value[:-1])]
            chosen = " : ".join([*cases, str(value[-1])])
            lines.append(f"INLINE constexpr int {name}(int axis) {{ return {chosen}; }}")
        else:
            lines.append(f"constexpr {type(value).__name__} {name} = {str(value).lower()};")
    first = ["struct Half;\nstruct BFloat;"]
    return "\n".join([*first, *lines, *map(text_of, ["ptx.cuh", "common.cuh", *files.split()])])

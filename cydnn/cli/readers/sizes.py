"""What `--batch` and `--size` ask of a whole model."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from types import MappingProxyType
from typing import NamedTuple

from cydnn.cli import values
from cydnn.cli.values import InputError, shown

# The name under which a size alone is kept. It serves each open axis that has no size of its own.
EVERY_AXIS = ""
MAX_COMBINATIONS = 256


class Sizes(NamedTuple):
    """The batches of a model's input, and the sizes of its open axes by name. Each list is swept."""

    batches: Sequence[int] = ()
    axes: Mapping[str, Sequence[int]] = MappingProxyType({})

    @property
    def number(self) -> int:
        """How many combinations there are."""
        return math.prod(map(len, self.axes.values())) * max(len(self.batches), 1)

    def name_of(self, batch: int | None, axes: Mapping[str, int]) -> str:
        """What tells one of the combinations from the others, as in "batch=8 tokens=128"."""
        words = [f"batch={batch}"] if len(self.batches) > 1 else []
        words += [f"{name or 'size'}={size}" for name, size in axes.items() if len(self.axes[name]) > 1]
        return " ".join(words)

    def combinations(self) -> Iterator[tuple[int | None, dict[str, int]]]:
        """Each batch, or None if none is asked for, with each choice of the axes' sizes."""
        if self.number > MAX_COMBINATIONS:
            raise InputError(f"--batch and --size make more than {MAX_COMBINATIONS} sizes of one model")
        batches: Sequence[int | None] = self.batches or [None]
        for batch, sizes in product(batches, product(*self.axes.values())):
            if batch == 0:
                raise InputError("--batch must be at least 1")
            yield batch, dict(zip(self.axes, sizes, strict=True))


AS_SAVED = Sizes()


def named(texts: Iterable[str]) -> dict[str, list[int]]:
    """The sizes in texts such as "64", "height=64,width=48" and "tokens=128,256"."""
    axes: dict[str, list[int]] = {}
    for text in texts:
        name = EVERY_AXIS
        for part in text.split(","):
            before, equals, number = map(str.strip, part.rpartition("="))
            if equals and not before:
                raise InputError(f"{shown(part)} lacks a name; write NAME=N")
            name = before or name
            sizes = axes.setdefault(name, [])
            if (size := values.whole(number, ".")) not in sizes:
                sizes.append(size)
    return axes

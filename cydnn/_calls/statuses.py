"""The base of `cudaError_t`, which ported code compares with what the runtime's calls return."""

from __future__ import annotations

from enum import Enum

_SUCCESS, _NOT_READY = 0, 600


class RuntimeStatus(Enum):
    """A number that also equals the Python result which stands for it.

    A call that succeeds returns None, and a query returns whether the work is done. This is no
    `IntEnum`, because `True == 0` would then be decided by int, as the opposite of what C means.
    """

    def __eq__(self, other: object) -> bool:
        if other is None or other is True:
            other = _SUCCESS
        elif other is False:
            other = _NOT_READY
        return bool(self.value == (other.value if isinstance(other, RuntimeStatus) else other))

    def __hash__(self) -> int:
        return hash(self._value_)

    def __index__(self) -> int:
        return int(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __repr__(self) -> str:
        return self.name

    def __str__(self) -> str:
        return str(self.value)

    def __format__(self, specification: str) -> str:
        return format(self.value, specification)

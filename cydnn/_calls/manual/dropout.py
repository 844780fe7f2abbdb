"""The dropout setter, which leaves the old states in place when it is given none."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cydnn._calls.families.dropout import states_of
from cydnn._calls.generated import dropout as c
from cydnn.runtime.c_values import is_null
from cydnn.typing import Buffer

if TYPE_CHECKING:
    import cydnn


def cudnnSetDropoutDescriptor(
    dropoutDesc: cydnn.DropoutDescriptor,
    handle: cydnn.Handle,
    dropout: float,
    states: Buffer | None,
    stateSizeInBytes: int,
    seed: int,
) -> None:
    """Set the probability of a zero, and seed `states`. With None, the states stay as they were."""
    before = states_of(dropoutDesc)
    c.cudnnSetDropoutDescriptor(dropoutDesc, handle, dropout, states, stateSizeInBytes, seed)
    if is_null(states):
        dropoutDesc._hold("states", before)

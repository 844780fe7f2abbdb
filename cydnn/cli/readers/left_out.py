"""The heavy operators of a model that become no problem, counted for a warning."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from cydnn.cli.values import Warn

_MOST_TOLD = 20


class LeftOut(Exception):
    """An operator that no problem stands for. The message is the cause, to follow "since"."""


def tell(counts: Mapping[tuple[str, str], int], noun: str, warn: Warn) -> None:
    """Warn of how many were left out, for each operator and cause. `noun` is as in "node"."""
    told = Counter(counts).most_common(_MOST_TOLD)
    for (operator, cause), count in told:
        subject = f"1 {noun} of {operator} is" if count == 1 else f"{count:,} {noun}s of {operator} are"
        warn(f"{subject} left out, since {cause}" if cause else f"{subject} left out")
    if others := sum(counts.values()) - sum(count for _, count in told):
        warn(f"other heavy operators are left out too, {others:,} in all")

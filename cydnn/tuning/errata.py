"""Engines that are known to be bad, and those that a user has excluded."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from cydnn._calls.families.blas import loaded_version as cublas_version
from cydnn.runtime import devices, libraries
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Layout
from cydnn.tuning.ways import Way

if TYPE_CHECKING:
    from cydnn import Handle

Exclusions = int | str | Iterable[int | str]

_CONVOLUTIONS = "forward", "backward_data", "backward_filter"
_OPERATIONS = (*_CONVOLUTIONS, "graph")
_EVERY_VERSION = range(1 << 30)


class Erratum(NamedTuple):
    """Some engines of some operations, on a kind of GPU and in ranges of the libraries' versions.

    They are refused for the `fault`, or if there is none, given the `note`.
    """

    engines: tuple[int, ...]
    operations: tuple[str, ...]
    capability: tuple[int, int]
    cudnn: range = _EVERY_VERSION
    cublas: range = _EVERY_VERSION
    fault: str | None = None
    note: str = ""


ERRATA = (
    # pytorch/pytorch#190112 and #191701
    Erratum(
        (58, 63),
        _CONVOLUTIONS,
        (12, 0),
        cublas=range(130601),
        fault="it may access illegal memory on this GPU with cuBLAS before 13.6.1",
    ),
    # pytorch/pytorch#188318, #189207 and #189483
    Erratum((5,), ("forward",), (8, 6), cudnn=range(92301, 92400), note="nondeterministic"),
)
# These give wrong values for some 3-D convolutions, and the reports name no engine
# (pytorch/pytorch#163539, #166480 and #167024).
_WRONG_IN_3D = range(90800, 91500)


def applied(way: Way, handle: Handle, operation: str, engine: int) -> Way:
    """The way of an engine, with what the errata and the user's exclusions say of it."""
    variable = as_exclusions(os.environ.get("CYDNN_EXCLUDE", ""), "CYDNN_EXCLUDE")
    for source, excluded in ("the handle", handle._excluded), ("CYDNN_EXCLUDE", variable):
        if excluded & {(None, engine), (operation, engine)}:
            return way._replace(forbidden=f"{source} excludes it")
    for erratum in ERRATA:
        if engine in erratum.engines and operation in erratum.operations and _holds(erratum, handle):
            if erratum.fault:
                return way._replace(forbidden=erratum.fault)
            way = way._replace(notes=(*way.notes, erratum.note))
    return way


def _holds(erratum: Erratum, handle: Handle) -> bool:
    return (
        devices.properties(handle.stream._ordinal).capability == erratum.capability
        and libraries.cudnn_version() in erratum.cudnn
        and (erratum.cublas == _EVERY_VERSION or cublas_version() in erratum.cublas)
    )


def doubted(way: Way, handle: Handle, output: Layout) -> Way:
    """A convolution's way, with the note "doubted" if it must earn trust although it is precompiled."""
    is_3d = len(output.shape) == 5 and output.dtype.kind in "fV"
    if is_3d and handle.device != "cpu" and libraries.cudnn_version() in _WRONG_IN_3D:
        return way._replace(notes=(*way.notes, "doubted"))
    return way


def as_exclusions(given: Exclusions, name: str) -> frozenset[tuple[str | None, int]]:
    """Pairs of an operation, or None for all, and an engine's number."""
    parts = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    found = set()
    for word in ",".join(map(str, parts)).replace(",", " ").split():
        match = re.fullmatch(rf"(?:({'|'.join(_OPERATIONS)}):)?([0-9]{{1,9}})", word)
        if match is None:
            raise ArgumentError(
                f"{name} takes engines such as 58 or forward:5, and not {word!r:.60}; the operations "
                f"are {', '.join(_OPERATIONS)}"
            )
        found.add((match[1], int(match[2])))
    return frozenset(found)


def exclusion_words(excluded: Iterable[tuple[str | None, int]]) -> list[str]:
    """The inverse of `as_exclusions`."""
    return sorted(
        f"{operation}:{engine}" if operation else str(engine) for operation, engine in excluded
    )

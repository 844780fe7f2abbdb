"""The kinds of problem that the command knows. A kind is one module here, and one entry in `KINDS`."""

from __future__ import annotations

from collections.abc import Mapping

from cydnn.cli import values
from cydnn.cli.kinds import attention, convolution, fused_convolution, gemm, normalization, rnn
from cydnn.cli.kinds.kind import Kind

# A kind that refines another, as a fused convolution would a plain one, stands after it.
KINDS = {
    kind.name: kind
    for kind in (
        convolution.KIND,
        fused_convolution.KIND,
        rnn.KIND,
        gemm.KIND,
        attention.KIND,
        normalization.KIND,
    )
}


def kind_names() -> values.Words:
    """Reads the name of a kind."""
    return values.Words(**{kind.name: kind.synonyms for kind in KINDS.values()})


def kind_of(given: Mapping[str, object]) -> Kind:
    """The kind that a row or an object names, or else the last that it has a mark of.

    A kind whose needs it meets comes before one whose needs it does not.
    """
    if "kind" in given:
        with values.at("kind"):
            return KINDS[kind_names()(str(given["kind"]))]
    marked = [kind for kind in KINDS.values() if any(mark in given for mark in kind.marks)]
    complete = [kind for kind in marked if all(name in given for name in kind.required)]
    return (complete or marked or [convolution.KIND])[-1]

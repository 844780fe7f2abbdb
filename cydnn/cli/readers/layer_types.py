"""A table's column of layer types, such as ConvTranspose2d, and headings that name a cell."""

from __future__ import annotations

import re
from collections.abc import Iterable

from cydnn.cli.kinds import KINDS
from cydnn.cli.kinds.row import Row
from cydnn.cli.values import Words, key

# What a type says, as cells of the row. The first pattern that its `key` matches counts.
_CELLS_OF = {
    r"conv.*transpose|transposed?conv|deconv|^convt(\dd)?$|^tconv": {"transposed": "yes"},
    r"depthwise(?!sep)|^dw(conv(\dd)?)?$|^convdw$": {"depthwise": "yes"},
    r"^(torch)?(nn)?(pointwise|pw)?conv(olution(al)?)?(\dd)?$": {},
}
_NO_PROBLEM = re.compile(
    r"pool|norm|^bn|(re|ge|si)lu|^(tanh|sigmoid|softmax|dropout|flatten|concat|add|upsample|input)"
)
_TELLING = ("dtype", "direction", "cell", "norm")  # fields whose values a column "type" may hold


def is_untimed(row: Row) -> bool:
    """Whether the layer is of a type such as pooling, whose columns may look like a convolution's."""
    word = key(row.cells.get("type", ""))
    is_of_convolutions = not row.titles.keys().isdisjoint(("channels", "filters", "filter"))
    return is_of_convolutions and "conv" not in word and bool(_NO_PROBLEM.search(word))


def apply(row: Row) -> bool:
    """Add the cells that the row's type implies. False if the type is unknown."""
    text = row.cells.get("type")
    if text is None:
        return True
    implied = _implied(text)
    for meaning, value in (implied or {}).items():
        row.cells.setdefault(meaning, value)
        row.titles.setdefault(meaning, row.titles["type"])
    return implied is not None


def _implied(text: str) -> dict[str, str] | None:
    for pattern, cells in _CELLS_OF.items():
        if re.search(pattern, key(text)):
            return cells
    for kind in KINDS.values():
        for name in _TELLING:
            read = kind.fields[name].read if name in kind.fields else None
            if isinstance(read, Words) and read.meaning(text):
                return {name: text}
    return None


def cell_named_in(texts: Iterable[str]) -> str | None:
    """The one RNN cell that a heading such as "Recurrent layers - LSTM" names."""
    cells = set(re.findall(r"\b(lstm|gru|vanilla)s?\b", " ".join(texts).lower()))
    return cells.pop() if len(cells) == 1 else None

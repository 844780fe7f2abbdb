"""Builds HTML in which all that is not an element is escaped, so users' text stays text."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import TypeAlias

from cydnn.cli.text import printable


class Markup(str):
    """HTML that is ready, and is not escaped again."""


Content: TypeAlias = "str | Iterable[Content] | None"
_VOID = "meta", "input"


def join(content: Content) -> Markup:
    """Text, elements, and nests of both, as HTML. None gives nothing."""
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return Markup(escape(content if content.isprintable() else printable(content)))
    return Markup("".join(map(join, content or ())))


def tag(element: str, *content: Content, **attributes: str | None) -> Markup:
    """An element. `class_` and `aria_label` are class and aria-label, and None leaves one out."""
    start = element + "".join(
        f' {name.rstrip("_").replace("_", "-")}="{join(value)}"'
        for name, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{start}>" if element in _VOID else f"<{start}>{join(content)}</{element}>")


def facts(items: Mapping[str, Content], style: str = "facts") -> Markup:
    """Terms with their values. One whose value is None is left out."""
    pairs = (tag("div", tag("dt", k), tag("dd", v)) for k, v in items.items() if v is not None)
    return tag("dl", pairs, class_=style)


class Table:
    """A table of numbers. A heading that starts with "<" makes a column of text, set to the left."""

    def __init__(self, headings: Sequence[str]) -> None:
        self._styles = ["text" if heading.startswith("<") else None for heading in headings]
        self._head = self.row([heading.removeprefix("<") for heading in headings], cell="th")

    def row(self, cells: Sequence[Content], style: str | None = None, cell: str = "td") -> Markup:
        """One row. If it is short of cells, its last one is text that fills the rest."""
        spare = len(self._styles) - len(cells)
        parts = [tag(cell, c, class_=s) for c, s in zip(cells, self._styles, strict=False)]
        if spare:
            parts[-1] = tag(cell, cells[-1], class_="text", colspan=str(spare + 1))
        return tag("tr", parts, class_=style)

    def around(self, rows: Content, foot: Content = None) -> Markup:
        """The whole table, which scrolls sideways where it does not fit."""
        parts = tag("thead", self._head), tag("tbody", rows), foot and tag("tfoot", foot)
        return tag("div", tag("table", parts), class_="scroll")

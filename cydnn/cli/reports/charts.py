"""Charts as inline SVG.

Every position is a percentage, so that a chart fills any width while its text and marks keep their
size. A `style` is a class of page.css.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from cydnn.cli.reports.markup import Content, Markup, tag
from cydnn.tuning.candidates import byte_size

Point = tuple[float, float]
_MOST_TICKS = 7


class Axis(NamedTuple):
    """A logarithmic axis from the first tick to the last. A tick at 0 is one step before the next."""

    title: str
    ticks: Sequence[float]
    label: Callable[[float], str]

    @classmethod
    def decimal(cls, title: str, values: Sequence[float]) -> Axis:
        """An axis around positive values, with the finest round ticks that are few enough."""
        low, high = min(values) / 1.05, max(values) * 1.05
        decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        for steps in (1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,):
            ticks = _covering([step * 10.0**power for power in decades for step in steps], low, high)
            if len(ticks) <= _MOST_TICKS:
                break
        return cls(title, ticks, _short)

    @classmethod
    def of_bytes(cls, title: str, values: Sequence[int]) -> Axis:
        """An axis from 0 past the largest size."""
        sizes = [value for value in values if value] or [1 << 10, 1 << 20]
        low, high = min(sizes).bit_length() - 1, (max(sizes) - 1).bit_length()
        step = 2 if high - low <= 5 else 5 if high - low <= 22 else 10
        ticks = [1 << power for power in range(low - low % step, high + step, step)]
        return cls(title, [0, *ticks], lambda size: byte_size(int(size)).replace(".0", ""))

    def share(self, value: float) -> float:
        """How far along the axis a value lies, from 0 to 1."""
        gap = 0 if self.ticks[0] else 1 / (len(self.ticks) - 1)
        low, high = self.ticks[0] or self.ticks[1], self.ticks[-1]
        if not value:
            return 0
        return gap + (1 - gap) * math.log(value / low) / math.log(high / low) if high > low else 1


def _covering(ticks: list[float], low: float, high: float) -> list[float]:
    first = max((tick for tick in ticks if tick <= low), default=ticks[0])
    last = min((tick for tick in ticks if tick >= high), default=ticks[-1])
    return [tick for tick in ticks if first <= tick <= last]


def _short(value: float) -> str:
    for unit, suffix in (1e6, "M"), (1e3, "k"):
        if value >= unit:
            return f"{value / unit:g}{suffix}"
    return f"{value:g}"


def _percent(share: float) -> str:
    return f"{round(share * 100, 2):g}%"


class Plot:
    """Dots and lines on two axes. Later marks cover earlier ones."""

    def __init__(self, x: Axis, y: Axis) -> None:
        self.x, self.y = x, y
        self._marks: list[Markup] = []
        self._legend: dict[str, Markup] = {}

    def _place(self, point: Point) -> tuple[str, str]:
        return _percent(self.x.share(point[0])), _percent(1 - self.y.share(point[1]))

    def dot(self, point: Point, style: str, key: str, tip: str, link: str | None = None) -> None:
        """Mark a point. `key` names its kind in the legend, and `tip` shows under the pointer."""
        cx, cy = self._place(point)
        dot = tag("circle", tag("title", tip), cx=cx, cy=cy, r=_radius(style), class_=style)
        self._marks.append(tag("a", dot, href=link, tabindex="-1") if link else dot)
        if key not in self._legend:
            self._legend[key] = swatch(style)

    def line(self, points: Iterable[Point], style: str, key: str) -> None:
        """Join points. SVG's polyline takes no percentages, so each stretch is a line of its own."""
        for (x1, y1), (x2, y2) in pairwise(map(self._place, points)):
            self._marks.append(tag("line", x1=x1, y1=y1, x2=x2, y2=y2, class_=style))
        self._legend[key] = tag("svg", tag("line", x2="100%", y1="50%", y2="50%", class_=style))

    def _grid(self) -> Iterator[Markup]:
        for tick in self.x.ticks:
            x = _percent(self.x.share(tick))
            yield tag("line", x1=x, x2=x, y2="100%")
            yield tag("text", self.x.label(tick), x=x, y="100%", dy="22")
        for tick in self.y.ticks:
            y = _percent(1 - self.y.share(tick))
            yield tag("line", x2="100%", y1=y, y2=y)
            yield tag("text", self.y.label(tick), y=y, dx="-14", dy="4", class_="end")
        yield tag("text", self.x.title, x="50%", y="100%", dy="42", class_="axis")
        yield tag("text", self.y.title, x="-40", y="-18", class_="axis start")

    def figure(self, description: str) -> Markup:
        """The chart with its legend. `description` is for those who cannot see it."""
        grid = tag("g", self._grid(), class_="grid")
        svg = tag("svg", grid, self._marks, class_="plot", role="img", aria_label=description)
        return tag("figure", svg, legend(self._legend))


def _radius(style: str) -> str:
    """Rings differ in size, so that all of them show around one point."""
    rings = {"heuristic": "7.5", "find": "10.5", "cudnn": "13.5", "program": "16.5"}
    return rings.get(style.removeprefix("ring "), "4")


def swatch(style: str) -> Markup:
    """A dot for a legend."""
    return tag("svg", tag("circle", cx="50%", cy="50%", r="5", class_=style))


def legend(keys: dict[str, Markup]) -> Markup:
    """Each sample with its meaning."""
    return tag("ul", (tag("li", sample, text) for text, sample in keys.items()), class_="legend")


def bar(parts: Iterable[tuple[float, str, str, str]]) -> Markup:
    """A stacked bar. A part has its share of the full width, its style, its tip and its link."""
    start, rectangles = 0.0, list[Content]()
    for share, style, tip, link in parts:
        extent = {"x": _percent(start), "width": _percent(share), "height": "100%"}
        rectangle = tag("rect", tag("title", tip), class_=style, **extent)
        rectangles.append(tag("a", rectangle, href=link, aria_label=tip))
        start += share
    return tag("svg", rectangles, class_="bar")

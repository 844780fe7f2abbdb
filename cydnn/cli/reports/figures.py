"""The page's three charts: time by layer, the roofline, and time against workspace."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from cydnn.cli.reports.charts import Axis, Plot, Point, bar, legend, swatch
from cydnn.cli.reports.markup import Content, Markup, tag
from cydnn.cli.results import Ceilings, Result, Total, shared_fields
from cydnn.tuning.candidates import byte_size, duration
from cydnn.tuning.choices import spelled_out
from cydnn.tuning.tables import Row, speed

_COLOURS = 6
_LEADING_LAYERS = 20
# The fields in which the forward and the backward pass of one layer differ.
_OF_A_PASS = "direction", "statistics"


def rate(per_second: float, unit: str) -> str:
    """As in "1.50 GFLOP/s"."""
    power = 4
    while power and per_second < 1000**power:
        power -= 1
    return f"{speed(per_second / 1000**power, 1)} {' kMGT'[power].strip()}{unit}/s"


def anchor(index: int) -> str:
    """The id of a problem's section."""
    return f"problem-{index + 1}"


def _setting(result: Result, key: str) -> str:
    return str(result.fields.get(key, result.kind))


def _colours(results: Sequence[Result], key: str) -> dict[str, str]:
    """A style for each value that a field has."""
    values = dict.fromkeys(_setting(result, key) for result in results)
    return {value: f"colour{index % _COLOURS}" for index, value in enumerate(values)}


def _layer_names(layers: Sequence[Result], shared: Collection[str]) -> list[str]:
    """Each layer's name, with what tells it from its namesakes. One with no name goes by its label."""
    alike = {layer.name: set(layer.fields.items()) for layer in layers}
    for layer in layers:
        alike[layer.name] &= layer.fields.items()
    names = []
    for layer in layers:
        without = dict(alike[layer.name]) if layer.name else shared
        names.append(f"{layer.name} {layer.label([*_OF_A_PASS, *without])}".strip())
    return names


def time_by_layer(results: Sequence[Result], total: Total, address: Callable[[Result], str]) -> Content:
    """A bar for each layer in a total, longest first, with its directions stacked. None if none ran."""
    groups: dict[Hashable, list[Result]] = {}
    for result in total.results:
        if result.seconds:
            groups.setdefault(result.identity(without=_OF_A_PASS), []).append(result)
    if not groups:
        return None

    def time_of(layer: list[Result]) -> float:
        return sum(result.seconds for result in layer)

    layers = sorted(groups.values(), key=time_of, reverse=True)
    times = list(map(time_of, layers))
    colours, rows = _colours(results, "direction"), []
    names = _layer_names([layer[0] for layer in layers], shared_fields(total.results))
    for name, layer, time in zip(names, layers, times, strict=True):
        stack = []
        for result in layer:
            tip = f"{result.title}: {duration(result.seconds)}, count {result.count:,}"
            colour = colours[_setting(result, "direction")]
            stack.append((result.seconds / times[0], colour, tip, address(result)))
        label = tag("a", name, href=address(layer[0]))
        share = tag("i", f"{time / total.seconds:.1%}")
        rows.append(tag("li", label, bar(stack), tag("b", duration(time)), share))
    leading, rest = rows[:_LEADING_LAYERS], rows[_LEADING_LAYERS:]
    more = f"{len(rest):,} more, {sum(times[_LEADING_LAYERS:]) / total.seconds:.1%} of the time"
    return (
        legend({direction: swatch(colour) for direction, colour in colours.items()}),
        tag("ol", leading, class_="bars"),
        tag("details", tag("summary", more), tag("ol", rest, class_="bars")) if rest else None,
    )


def roofline(results: Sequence[Result], ceilings: Ceilings) -> Markup | None:
    """Each winner's speed against its FLOP per byte, under each type's roof. None if there are none."""
    points: dict[int, Point] = {}
    for index, result in enumerate(results):
        if result.winner and result.winner.seconds and result.flops and result.bytes:
            points[index] = result.flops / result.bytes, result.flops / result.winner.seconds
    bandwidth, dtypes = ceilings.bytes_per_second, _colours(results, "dtype")
    peaks = {name: peak for name, peak in ceilings.flops_per_second.items() if name in dtypes and peak}
    if not (points and bandwidth):
        return None

    corners = [(peak / bandwidth, peak) for peak in peaks.values()]
    intensities, speeds = zip(*points.values(), *corners, strict=True)
    x = Axis.decimal("FLOP per byte", [*intensities, *(c[0] * k for c in corners for k in (0.3, 2))])
    left, right = x.ticks[0], x.ticks[-1]
    unit, name = (1e12, "TFLOP/s") if max(speeds) >= 1e12 else (1e9, "GFLOP/s")
    y = Axis.decimal(name, [flops / unit for flops in (*speeds, left * bandwidth)])
    plot = Plot(x, y)

    end = min(right, max(peaks.values(), default=y.ticks[-1] * unit) / bandwidth)
    slope = [(intensity, intensity * bandwidth / unit) for intensity in (left, end)]
    plot.line(slope, "roof memory", f"memory, {rate(bandwidth, 'B')}")
    by = "dtype" if len(dtypes) > 1 else "direction"
    for dtype, peak in peaks.items():
        flat = (peak / bandwidth, peak / unit), (right, peak / unit)
        style = f"roof {dtypes[dtype]}" if by == "dtype" else "roof"
        plot.line(flat, style, f"{dtype}, {rate(peak, 'FLOP')}")
    colours = _colours(results, by)
    for index, (intensity, flops) in points.items():
        result, key = results[index], _setting(results[index], by)
        tip = f"{result.name} {result.title}: {rate(flops, 'FLOP')}".strip()
        plot.dot((intensity, flops / unit), colours[key], key, tip, f"#{anchor(index)}")
    return plot.figure("Each winner's speed against its FLOP per byte, under the measured ceilings")


def pareto_front(rows: Sequence[Row]) -> list[Row]:
    """The candidates that no other beats without more workspace, from the least workspace up."""
    front: list[Row] = []
    for row in sorted(rows, key=lambda row: (row.workspace_size, row.score)):
        if not front or row.score < front[-1].score:
            front.append(row)
    return front


def time_against_workspace(rows: Sequence[Row], rivals: Iterable[tuple[str, Row]]) -> Markup | None:
    """Candidates that ran, with the Pareto front and the winner's rivals. None if none took time."""
    rows = [row for row in rows if row.seconds]
    if not rows:
        return None

    def mark(row: Row, style: str, key: str) -> None:
        tip = f"{spelled_out(row.choice)}: {duration(row.score)}, {byte_size(row.workspace_size)}"
        plot.dot((row.workspace_size, row.score * 1e6), style, key, tip)

    x = Axis.of_bytes("Workspace", [row.workspace_size for row in rows])
    plot = Plot(x, Axis.decimal("Time, µs", [row.score * 1e6 for row in rows]))
    front, steps = pareto_front(rows), list[Point]()
    edges = [*(row.workspace_size for row in front[1:]), x.ticks[-1]]
    for row, edge in zip(front, edges, strict=True):
        steps += [(row.workspace_size, row.score * 1e6), (edge, row.score * 1e6)]
    plot.line(steps, "front", "Pareto front")
    for row in rows:
        if row not in front:
            mark(row, "beaten", "others")
    for row in front:
        mark(row, "front", "fastest for its workspace")
    for rival, row in rivals:
        if row in rows:
            mark(row, f"ring {rival.lower()}", rival)
    return plot.figure("Each candidate's time against its workspace")

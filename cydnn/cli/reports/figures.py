"""The page's three charts: time by layer, the roofline, and time against workspace."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

from cydnn.cli import documents
from cydnn.cli.reports.charts import Axis, Plot, Point, bar, legend, swatch
from cydnn.cli.reports.markup import Content, Markup, tag
from cydnn.cli.workload import Record
from cydnn.tuning.candidates import byte_size, microseconds

_COLOURS = 6
_LEADING_LAYERS = 20


def duration(seconds: float) -> str:
    """A time with its unit."""
    if seconds < 1e-3:
        return f"{microseconds(seconds)} µs"
    value, unit = (seconds * 1e3, "ms") if seconds < 1 else (seconds, "s")
    return f"{value:,.{2 if value < 10 else 1}f} {unit}"


def rate(per_second: float, unit: str = "") -> str:
    """A rate to three digits. With no unit it is a bare number, in units of 10¹² a second."""
    power = 4
    while unit and power and per_second < 1000**power:
        power -= 1
    value = per_second / 1000**power
    number = f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 0.1 else f"{value:.2g}"
    return f"{number} {' kMGT'[power].strip()}{unit}/s" if unit else number


def anchor(index: int) -> str:
    """The id of a problem's section."""
    return f"problem-{index + 1}"


def _setting(problem: Record, key: str) -> str:
    return documents.field_text(problem.get(key, ""))


def _colours(problems: Sequence[Record], key: str) -> dict[str, str]:
    """A style for each value that a field has."""
    values = dict.fromkeys(_setting(problem, key) for problem in problems)
    return {value: f"colour{index % _COLOURS}" for index, value in enumerate(values)}


def shared_words(problems: Sequence[Record]) -> list[str]:
    """The type and the format, where every problem's title has the same."""
    words = [_setting(problems[0], key) for key in ("dtype", "format")] if problems else []
    return [word for word in words if all(word in documents.title(p).split() for p in problems)]


def short_title(problem: Record, without: Sequence[str]) -> str:
    """A problem's title, less some words."""
    return " ".join(word for word in documents.title(problem).split() if word not in without)


def _layer_names(layers: Sequence[Record], alike: Sequence[str]) -> list[str]:
    """Each layer's name, with what tells it from its namesakes. One with no name goes by its title."""
    shared = Counter(layer["name"] for layer in layers)
    settings: dict[tuple[str, str], set[str]] = {}
    keys = "dtype", "format", "math_type", "input", "filter", "batch"
    for layer in layers:
        for key in keys:
            settings.setdefault((layer["name"], key), set()).add(_setting(layer, key))
    names = []
    for layer in layers:
        name = layer["name"]
        marks = [_setting(layer, key) for key in keys if shared[name] > 1 < len(settings[name, key])]
        shape = short_title(layer, [_setting(layer, "direction"), *alike])
        names.append(" ".join(filter(None, (name, *marks))) if name else shape)
    return names


def time_by_layer(problems: Sequence[Record]) -> Content:
    """A bar for each layer, longest first, with its directions stacked. None if nothing took time."""
    groups: dict[Hashable, list[tuple[int, Record, float]]] = {}
    for index, problem in enumerate(problems):
        if seconds := documents.total_time([problem]):
            key = documents.identity({**problem, "direction": None})
            groups.setdefault(key, []).append((index, problem, seconds))
    if not groups:
        return None
    layers = sorted(groups.values(), key=lambda parts: -sum(part[2] for part in parts))
    times = [sum(part[2] for part in parts) for parts in layers]
    colours, total, rows = _colours(problems, "direction"), sum(times), []
    names = _layer_names([parts[0][1] for parts in layers], shared_words(problems))
    for name, parts, time in zip(names, layers, times, strict=True):
        stack = []
        for index, problem, seconds in parts:
            tip = f"{problem['title']}: {duration(seconds)}, count {problem['count']:,}"
            colour = colours[_setting(problem, "direction")]
            stack.append((seconds / times[0], colour, tip, f"#{anchor(index)}"))
        label = tag("a", name, href=f"#{anchor(parts[0][0])}")
        rows.append(
            tag("li", label, bar(stack), tag("b", duration(time)), tag("i", f"{time / total:.1%}"))
        )
    leading, rest = rows[:_LEADING_LAYERS], rows[_LEADING_LAYERS:]
    more = f"{len(rest):,} more, {sum(times[_LEADING_LAYERS:]) / total:.1%} of the time"
    return (
        legend({direction: swatch(colour) for direction, colour in colours.items()}),
        tag("ol", leading, class_="bars"),
        tag("details", tag("summary", more), tag("ol", rest, class_="bars")) if rest else None,
    )


def roofline(problems: Sequence[Record], ceilings: Record) -> Markup | None:
    """Each winner's speed against its FLOP per byte, under each type's roof. None if there are none."""
    points: dict[int, Point] = {}
    for index, problem in enumerate(problems):
        best = documents.winner(problem)
        if best and best["gpu_time"] and problem["flops"] and problem["bytes"]:
            points[index] = problem["flops"] / problem["bytes"], problem["flops"] / best["gpu_time"]
    bandwidth, dtypes = ceilings["bytes_per_second"], _colours(problems, "dtype")
    peaks = {
        name: peak for name, peak in ceilings["flops_per_second"].items() if name in dtypes and peak
    }
    if not (points and bandwidth):
        return None

    corners = [(peak / bandwidth, peak) for peak in peaks.values()]
    intensities, speeds = zip(*points.values(), *corners, strict=True)
    x = Axis.decimal("FLOP per byte", [*intensities, *(c[0] * k for c in corners for k in (0.3, 2))])
    left, right = x.ticks[0], x.ticks[-1]
    unit, name = (1e12, "TFLOP/s") if max(speeds) >= 1e12 else (1e9, "GFLOP/s")
    y = Axis.decimal(name, [speed / unit for speed in (*speeds, left * bandwidth)])
    plot = Plot(x, y)

    end = min(right, max(peaks.values(), default=y.ticks[-1] * unit) / bandwidth)
    slope = [(intensity, intensity * bandwidth / unit) for intensity in (left, end)]
    plot.line(slope, "roof memory", f"memory, {rate(bandwidth, 'B')}")
    by = "dtype" if len(dtypes) > 1 else "direction"
    for dtype, peak in peaks.items():
        flat = (peak / bandwidth, peak / unit), (right, peak / unit)
        plot.line(
            flat, f"roof {dtypes[dtype]}" if by == "dtype" else "roof", f"{dtype}, {rate(peak, 'FLOP')}"
        )
    colours = _colours(problems, by)
    for index, (intensity, speed) in points.items():
        problem, key = problems[index], _setting(problems[index], by)
        tip = f"{problem['name']} {problem['title']}: {rate(speed, 'FLOP')}".strip()
        plot.dot((intensity, speed / unit), colours[key], key, tip, f"#{anchor(index)}")
    return plot.figure("Each winner's speed against its FLOP per byte, under the measured ceilings")


def ranked_time(row: Record) -> float:
    """What the search ranks by, as in `Candidate.score`."""
    kept = "engine" in row["choice"] and "repacked" not in row["choice"]
    return row["gpu_time"] if kept else max(row["gpu_time"], row["host_time"] or 0)


def pareto_front(rows: Sequence[Record]) -> list[Record]:
    """The candidates that no other beats without more workspace, from the least workspace up."""
    front: list[Record] = []
    for row in sorted(rows, key=lambda row: (row["workspace"], ranked_time(row))):
        if not front or ranked_time(row) < ranked_time(front[-1]):
            front.append(row)
    return front


def time_against_workspace(problem: Record, rows: Sequence[Record]) -> Markup | None:
    """Candidates that ran, with the Pareto front and cuDNN's choices. None if none took time."""
    rows = [row for row in rows if row["gpu_time"]]
    if not rows:
        return None

    def point(row: Record) -> Point:
        return row["workspace"], ranked_time(row) * 1e6

    def mark(row: Record, style: str, key: str) -> None:
        tip = f"{documents.way(row)}: {duration(ranked_time(row))}, {byte_size(row['workspace'])}"
        plot.dot(point(row), style, key, tip)

    x = Axis.of_bytes("Workspace", [row["workspace"] for row in rows])
    plot = Plot(x, Axis.decimal("Time, µs", [point(row)[1] for row in rows]))
    front = pareto_front(rows)
    edges = [*(row["workspace"] for row in front[1:]), x.ticks[-1]]
    steps = [
        p for row, edge in zip(front, edges, strict=True) for p in (point(row), (edge, point(row)[1]))
    ]
    plot.line(steps, "front", "Pareto front")
    for row in rows:
        if row not in front:
            mark(row, "beaten", "others")
    for row in front:
        mark(row, "front", "fastest for its workspace")
    for row in rows:
        if row is documents.heuristic(problem):
            mark(row, "ring heuristic", "Heuristic")
        if row is documents.found(problem):
            mark(row, "ring find", "Find")
    return plot.figure("Each candidate's time against its workspace")

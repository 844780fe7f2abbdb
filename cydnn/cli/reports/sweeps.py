"""The results that are the same layers in several sizes, types, formats or math types.

Those are alternatives, so each has its own total. A run knows those that its flags asked for. A file
may list them too: every problem then occurs equally often in each variant. A model of mixed types
does not.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from itertools import product

from cydnn.cli.kinds import KINDS
from cydnn.cli.results import MOST_VARIANTS, Result, Run, Total, Variants, shared_fields
from cydnn.cli.values import Value
from cydnn.runtime.errors import Error
from cydnn.tuning.candidates import microseconds

# The fields that may be swept, each with those that may change along with it.
_FOLLOWERS = {
    "dtype": ("compute_type", "b_dtype", "out_dtype", "parameter_dtype", "epsilon"),
    "format": ("filter_format",),
    "math_type": (),
}


class Sweep:
    """`rows` has each layer's result in each variant. `results` and `totals` are by the variant's name.

    A problem that a variant's setting does not touch, as a format does not a GEMM, is in each total.
    """

    def __init__(self, columns: dict[str, list[Result]]) -> None:
        self.rows = list(zip(*columns.values(), strict=True))
        self.results = {name: _merged(column) for name, column in columns.items()}
        self.totals = {name: Total(results) for name, results in self.results.items()}
        shared = shared_fields([result for row in self.rows for result in row])
        swept = [name for name in _FOLLOWERS if _is_swept(name, self.rows)]
        self.unsaid = {*swept, *shared}  # in a row's label, which is that of its first variant

    def footing(self) -> dict[str, list[str]]:
        """The last rows of its table, by their titles."""
        totals = self.totals.values()
        rows = {"total, weighted by count": [microseconds(total.seconds) for total in totals]}
        common = [row for row in self.rows if all(result.winner for result in row)]
        title = "over the first"
        if len(common) < len(self.rows):
            columns = zip(*self.rows, strict=True)
            rows["problems not in it"] = [f"{sum(not x.winner for x in each):,}" for each in columns]
            title += f", in the {len(common):,} that all ran"
        times = [Total(column).seconds for column in zip(*common, strict=True)]
        if times and times[0]:
            rows[title] = [f"{time / times[0]:.2f}" for time in times]
        return rows


def of(run: Run) -> Sweep | None:
    """The sweep that a run is, if it is one."""
    return _asked_for(run.results, run.variants) if run.variants else among(run.results)


def _asked_for(results: Sequence[Result], variants: Variants) -> Sweep:
    columns: dict[str, list[Result]] = {name: [] for name in variants.names}
    for calls, problems in variants.layers:
        first = next(results[index] for index in problems if index is not None)
        absent = Result(first.kind, first.fields, first.name, calls)
        for column, index in zip(columns.values(), problems, strict=True):
            column.append(absent if index is None else replace(results[index], count=calls))
    return Sweep(columns)


def _merged(column: Sequence[Result]) -> list[Result]:
    """The problems that were run, each once. Layers that differ in one variant may not in another."""
    merged: dict[Hashable, Result] = {}
    for result in column:
        if result.was_run:
            earlier = merged.get(result.identity())
            count = result.count + (earlier.count if earlier else 0)
            merged[result.identity()] = replace(result, count=count)
    return list(merged.values())


def among(results: Sequence[Result]) -> Sweep | None:
    """The sweep that the results themselves show. What a program ran is no alternative."""
    if all(result.used for result in results):
        return None
    everything = _alike(results, _FOLLOWERS)
    swept = [name for name in _FOLLOWERS if _is_swept(name, everything)]
    groups, columns = _alike(results, swept), {}
    settings = [_settings(results, name) for name in swept]
    if not swept or any(len(values) ** len(swept) > MOST_VARIANTS for values in settings):
        return None
    for variant in product(*settings):
        wanted = dict(zip(swept, variant, strict=True))
        columns[" ".join(map(str, variant))] = [_matches(group, wanted) for group in groups]
    # Each variant that occurs must have a match, as often, for each of the first's problems.
    columns = {name: column for name, column in columns.items() if all(column)}
    counts = {tuple(tuple(x.count for x in found) for found in column) for column in columns.values()}
    flat = {name: [x for found in column for x in found] for name, column in columns.items()}
    covered = {result.identity() for column in flat.values() for result in column}
    if len(flat) < 2 or len(counts) > 1 or len(covered) < len(results):
        return None
    return Sweep(flat)


def _alike(results: Sequence[Result], names: Collection[str]) -> list[list[Result]]:
    """The groups of results that differ only in these fields and their followers."""
    without = {*names, *(follower for name in names for follower in _FOLLOWERS[name])}
    groups: dict[Hashable, list[Result]] = {}
    for result in results:
        groups.setdefault(result.identity(without), []).append(result)
    return list(groups.values())


def _setting(result: Result, name: str) -> Value:
    """None if its kind has no such field. Only the math type is left out when it is the default."""
    has_field = result.kind in KINDS and name in KINDS[result.kind].fields
    return result.fields.get(name, "default" if has_field and name == "math_type" else None)


def _settings(results: Sequence[Result], name: str) -> list[Value]:
    return list(dict.fromkeys(filter(None, (_setting(result, name) for result in results))))


def _is_swept(name: str, groups: Sequence[Sequence[Result]]) -> bool:
    return any(len(_settings(group, name)) > 1 for group in groups)


def _matches(group: Sequence[Result], wanted: dict[str, Value]) -> list[Result]:
    fixed = {name for name in wanted if len(_settings(group, name)) < 2}
    if not all(_stays_itself(group[0], name, wanted[name]) for name in fixed):
        return []
    return [
        x for x in group if all(_setting(x, name) == wanted[name] for name in wanted.keys() - fixed)
    ]


def _stays_itself(result: Result, name: str, value: Value) -> bool:
    """Whether a problem is the same with this setting, as a layer norm is in any format."""
    if _setting(result, name) in (None, value):
        return True
    try:
        make = KINDS[result.kind].make
        return make(**result.fields) == make(**result.fields | {name: value})
    except (Error, LookupError, TypeError, ValueError):  # a file may have kinds and fields that we lack
        return False

"""A run as the JSON of `cydnn bench --json`: writing it, and reading it with every value checked."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from cydnn.cli.readers.listing import FORMAT_VERSION
from cydnn.cli.readers.source import GiB, Source
from cydnn.cli.readers.strict_json import json_in
from cydnn.cli.results import (
    MOST_VARIANTS,
    OUTCOME,
    Ceilings,
    Environment,
    Layer,
    Peer,
    Result,
    Run,
    Use,
    Variants,
)
from cydnn.cli.text import printable
from cydnn.cli.values import InputError, Value, shown
from cydnn.cli.workload import MAX_PROBLEMS
from cydnn.tuning.candidates import Candidate
from cydnn.tuning.saved import Options

MAX_BYTES = GiB
_NOT_OURS = "it is not the JSON that `cydnn bench --json` writes"

T = TypeVar("T")


def json_text(run: Run) -> str:
    """One problem a line: small, and easy to edit and to compare."""
    parts = [f'"format_version": {FORMAT_VERSION}']
    if run.environment:
        record = vars(run.environment) | {"options": run.environment.options._asdict()}
        del record["ceilings"]
        if run.environment.ceilings:
            record["ceilings"] = run.environment.ceilings._asdict()
        parts.append(f'"environment": {json.dumps(record)}')
    if run.variants:
        layers = [layer._asdict() for layer in run.variants.layers]
        parts.append(f'"variants": {json.dumps({"names": run.variants.names, "layers": layers})}')
    lines = ",\n".join(json.dumps(_record(result), allow_nan=False) for result in run.results)
    return f'{{{", ".join(parts)}, "problems": [\n{lines}\n]}}\n'


def _record(result: Result) -> dict[str, object]:
    record: dict[str, object] = {"kind": result.kind, "name": result.name, **result.fields}
    record["count"] = result.count
    if result.was_run:
        record |= {key: getattr(result, key) for key in OUTCOME}
        record["candidates"] = _candidate_records(result)
    return record


def _candidate_records(result: Result) -> list[dict[str, object]]:
    """0.1.0 takes any new key of a problem for one of its fields, and ignores a candidate's."""
    records = [candidate._record() for candidate in result.candidates]
    for index, calls in result.used:
        records[index]["used"] = records[index].get("used", 0) + calls
    if result.kernels:
        records[0]["kernels"] = list(result.kernels)
    if result.peer:
        records[0]["peer"] = result.peer._asdict()
    return records


class _Form(NamedTuple, Generic[T]):
    """What a value must be."""

    meaning: str
    accepts: Callable[[Any], bool]


def _is_field(value: object) -> bool:
    parts = value if isinstance(value, list) else [value]
    return not any(isinstance(part, (list, dict)) for part in parts)


# The bounds keep every sum, product and ratio of a document's numbers finite.
_TEXT = _Form[str]("text", lambda v: type(v) is str)
_FLAG = _Form[bool]("true or false", lambda v: type(v) is bool)
_WHOLE = _Form[int]("a whole number from 0 to 1e30", lambda v: type(v) is int and 0 <= v <= 1e30)
_MEASURE = _Form[float](
    "0, or a number from 1e-60 to 1e60",
    lambda v: type(v) in (int, float) and (v == 0 or 1e-60 <= v <= 1e60),
)
_ERROR = _Form[float]("a number", lambda v: type(v) in (int, float) and 0 <= v <= 1.7e308)
_LIST = _Form[list[object]]("a list", lambda v: type(v) is list)
_TEXTS = _Form[list[str]]("a list of texts", lambda v: type(v) is list and all(map(_TEXT.accepts, v)))
_OBJECT = _Form[object]("an object", lambda v: type(v) is dict)
_FIELD = _Form[Value | list[int]]("a plain value, or a list of them", _is_field)


class _Object:
    """An object of the JSON, whose values are checked as they are taken."""

    def __init__(self, raw: object, place: str) -> None:
        if not isinstance(raw, dict):
            raise InputError(f"{place} must be an object, not {shown(raw)}")
        self.raw, self.place = raw, place

    def _place_of(self, key: str) -> str:
        return f"{self.place}.{key:.40}".removeprefix(".")

    def get(self, key: str, form: _Form[T]) -> T:
        if key not in self.raw:
            raise InputError(f"{self.place} has no {key!r}")
        value: T = self.raw[key]
        if not form.accepts(value):
            raise InputError(f"{self._place_of(key)} must be {form.meaning}, not {shown(value)}")
        return value

    def nullable(self, key: str, form: _Form[T]) -> T | None:
        return None if key in self.raw and self.raw[key] is None else self.get(key, form)

    def child(self, key: str) -> _Object:
        return _Object(self.get(key, _OBJECT), self._place_of(key))

    def children(self, key: str) -> list[_Object]:
        items = enumerate(self.get(key, _LIST))
        return [_Object(item, f"{self._place_of(key)}[{index}]") for index, item in items]


def load(path: str) -> Run:
    """Read a run, and check all that the reports rely on. Anything else is an InputError."""
    try:
        with open(path, "rb") as file:
            source = Source(file)
            if (
                b"{" not in source.look(4096)[:4096]
            ):  # which spares reading a large file of another kind
                source.check_whole()
                raise InputError(_NOT_OURS)
            return run_from(json_in(source.stream("results", MAX_BYTES, None)))
    except InputError as error:
        cause = str(error)
    except OSError as error:
        cause = f"it cannot be read ({error.strerror or error})"
    raise InputError(printable(f"{path}: {cause}"))


def run_from(raw: object) -> Run:
    """The run in parsed JSON."""
    if not isinstance(raw, dict) or not {"format_version", "problems"} <= raw.keys():
        raise InputError(_NOT_OURS)
    document, version = _Object(raw, ""), raw["format_version"]
    if type(version) is not int or version < 1:
        raise InputError(f"format_version is {shown(version)}, and must be {FORMAT_VERSION}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"its format, {shown(version)}, is newer than this cydnn's, {FORMAT_VERSION}; upgrade cydnn"
        )
    if len(document.get("problems", _LIST)) > MAX_PROBLEMS:
        raise InputError(f"it has more than {MAX_PROBLEMS:,} problems")
    results = [_result(problem) for problem in document.children("problems")]
    seen: dict[Hashable, int] = {}
    for index, result in enumerate(results):
        if (first := seen.setdefault(result.identity(), index)) != index:
            raise InputError(f"problems[{index}] repeats problems[{first}]")
    if "environment" in raw:
        variants = _variants(document.child("variants"), len(results)) if "variants" in raw else None
        return Run(results, _environment(document.child("environment")), raw, variants)
    if any(result.was_run for result in results):
        raise InputError("it has results, and no environment")
    return Run(results, loaded=raw)


def _result(problem: _Object) -> Result:
    fields = {}
    for key in problem.raw:
        if key not in ("kind", "name", "count", *OUTCOME):
            value = problem.get(key, _FIELD)
            fields[key] = tuple(value) if isinstance(value, list) else value
    kind, name = problem.get("kind", _TEXT), problem.get("name", _TEXT)
    result = Result(kind, fields, name, problem.get("count", _WHOLE))
    if problem.raw.keys().isdisjoint(OUTCOME):
        return result
    rows = problem.children("candidates")
    result = replace(
        result,
        was_run=True,
        title=problem.get("title", _TEXT),
        command=problem.get("command", _TEXT),
        flops=problem.get("flops", _WHOLE),
        bytes=problem.get("bytes", _WHOLE),
        candidates=[_candidate(row) for row in rows],
        find=problem.nullable("find", _WHOLE),
        search_seconds=problem.get("search_seconds", _MEASURE),
        saved=problem.get("saved", _FLAG),
        failure=problem.nullable("failure", _TEXT),
        used=tuple(Use(i, row.get("used", _WHOLE)) for i, row in enumerate(rows) if "used" in row.raw),
    )
    if result.find is not None and result.find >= len(result.candidates):
        raise InputError(f"{problem.place}.find is past the last candidate")
    if rows and "kernels" in rows[0].raw:
        result = replace(result, kernels=tuple(rows[0].get("kernels", _TEXTS)))
    if rows and "peer" in rows[0].raw:
        result = replace(result, peer=_peer(rows[0].child("peer")))
    return result


def _variants(variants: _Object, problems: int) -> Variants:
    names = variants.get("names", _TEXTS)
    if len(set(names)) < len(names) or not 2 <= len(names) <= MOST_VARIANTS:
        raise InputError(f"variants.names must be 2 to {MOST_VARIANTS} different texts")

    def is_row(value: object) -> bool:
        if not isinstance(value, list) or len(value) != len(names):
            return False
        given = [index for index in value if index is not None]
        return bool(given) and all(type(index) is int and 0 <= index < problems for index in given)

    row = _Form[list[int | None]]("the index of a problem, or null, for each variant", is_row)
    layers = variants.children("layers")
    return Variants(
        names, [Layer(x.get("calls", _WHOLE), tuple(x.get("problems", row))) for x in layers]
    )


def _peer(peer: _Object) -> Peer:
    return Peer(
        library=peer.get("library", _TEXT),
        version=peer.get("version", _TEXT),
        gpu_time=peer.nullable("gpu_time", _MEASURE),
        host_time=peer.nullable("host_time", _MEASURE),
        refusal=peer.nullable("refusal", _TEXT),
    )


def _candidate(row: _Object) -> Candidate:
    for key in "gpu_time", "spread", "host_time":
        row.nullable(key, _MEASURE)
    row.nullable("error", _ERROR)
    row.get("workspace", _WHOLE)
    try:
        return Candidate._from_record(row.raw)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{row.place} is not a candidate that this cydnn knows: {error!r:.200}"
        ) from None


def _environment(environment: _Object) -> Environment:
    options, ceilings = environment.child("options"), None
    if "ceilings" in environment.raw:
        rates = environment.child("ceilings")
        peaks = rates.child("flops_per_second")
        by_type = {dtype: peaks.get(dtype, _MEASURE) for dtype in peaks.raw}
        ceilings = Ceilings(rates.get("bytes_per_second", _MEASURE), by_type)
    limit = options.nullable("workspace_limit", _WHOLE)
    return Environment(
        **{key: environment.get(key, _TEXT) for key in ("gpu", "cudnn", "cydnn", "python", "date")},
        cuda_driver=environment.nullable("cuda_driver", _TEXT),
        reference_device=environment.get("reference_device", _FLAG),
        options=Options(
            limit, *(options.get(key, _FLAG) for key in ("deterministic", "cold", "check"))
        ),
        ceilings=ceilings,
    )

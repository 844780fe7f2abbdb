"""The JSON that `cydnn bench --json` writes, with or without results, and perhaps edited."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import BinaryIO

from cydnn.cli import values
from cydnn.cli.kinds import KINDS, kind_of
from cydnn.cli.readers.strict_json import json_in
from cydnn.cli.results import OUTCOME
from cydnn.cli.values import InputError, Warn, at, shown
from cydnn.cli.workload import Request

FORMAT_VERSION = 1


def recognises(head: bytes) -> bool:
    """Whether it starts as a listing does. A program's log may start with other JSON."""
    start = re.match(rb'(?:\s|(?://|#|```)[^\n]*+)*+(\[\s*)?\{\s*"', head)
    # Many programs print their model's settings, as an object with a hidden_size.
    keys = ["format_version", "problems", "filter"]
    if start and start[1]:
        keys = [mark for kind in KINDS.values() for mark in kind.marks]
    return bool(start and re.search(rb'"(%b)"\s*:' % "|".join(keys).encode(), head))


def requests(stream: BinaryIO, warn: Warn) -> Iterator[Request]:
    """A request for each problem. A bare list of problems will do."""
    document = json_in(stream)
    if isinstance(document, dict):
        if (version := document.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise InputError(f"its format_version is {shown(version)}, and this cydnn reads version 1")
        document = document.get("problems")
    if not isinstance(document, list):
        raise InputError('the JSON has no list of "problems"')
    for number, record in enumerate(document, 1):
        with at(f"problem {number}"):
            yield _request(record, f"problem {number}", warn)


def _request(record: object, place: str, warn: Warn) -> Request:
    if not isinstance(record, dict):
        raise InputError(f"{shown(record)} is not an object")
    given = {key: value for key, value in record.items() if value is not None and key not in OUTCOME}
    kind, fields = kind_of(given), {}
    with at("count"):
        if (count := values.integer(str(given.get("count", 1)), ".")) < 1:
            raise InputError(f"the count is {count}, and must be at least 1")
    if missing := [name for name in kind.required if name not in given]:
        raise InputError(f"it has no {' and no '.join(missing)}")
    for key, value in given.items():
        if key in kind.fields:
            text = "x".join(map(str, value)) if isinstance(value, list) else str(value)
            with at(key):
                fields[key] = kind.fields[key].read(text, ".")
        elif key not in ("kind", "name", "count"):
            known = ", ".join(kind.fields)
            warn(f"the key {shown(key)} is ignored; the keys of {kind.title} are {known}")
    return Request(kind.name, fields, str(given.get("name", "")), place, count)

"""The flags that give or change a problem, in both directions: read, and written as a command."""

from __future__ import annotations

import argparse
import math
import re
import shlex
from collections.abc import Iterable, Iterator
from itertools import product
from typing import cast

from cydnn.cli import values
from cydnn.cli.kinds import KINDS
from cydnn.cli.kinds.fields import GENERAL, Field
from cydnn.cli.kinds.kind import Kind
from cydnn.cli.readers import sizes
from cydnn.cli.suites import SUITES
from cydnn.cli.values import Fields, InputError, Value, at
from cydnn.cli.workload import MAX_PROBLEMS, Request
from cydnn.tuning.saved import Options


def byte_count(text: str) -> int:
    """As in 4096, 64MiB or 1.5G. KB, MB and GB are powers of 1000."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) *(?:([kmgt])(i?))?(b?)", text.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096 or 64MiB")
    number, prefix, binary, byte = match.groups()
    base = 1000 if byte and not binary else 1024
    return int(float(number) * base ** " kmgt".index(prefix or " "))


def option(name: str) -> str:
    """The flag for a field or an option."""
    return f"--{name.replace('_', '-')}"


def own_flags(kind: Kind) -> list[Field]:
    """The fields whose flags describe a problem of this kind. Other kinds may have the same flags."""
    return [field for field in kind.table if field.has_flag and field.name not in GENERAL]


def _is_switch(name: str) -> bool:
    """Whether a flag takes no value, which all the kinds that it serves must agree on."""
    fields = [kind.fields[name] for kind in KINDS.values() if name in kind.fields]
    return all(field.read is values.switch and field.usual is False for field in fields)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each field, under the first kind that has it. Each takes a list."""
    groups = {}
    for kind in KINDS.values():
        directions = f" ({', '.join(kind.directions)})" if kind.directions else ""
        groups[kind.title + directions] = own_flags(kind)
    groups["any problem, also a suite's or a file's"] = list(GENERAL.values())
    added: set[str] = set()
    for title, fields in groups.items():
        shared = ", ".join(option(field.name) for field in fields if field.name in added)
        add = parser.add_argument_group(title, f"also {shared}" if shared else None).add_argument
        for field in fields:
            if field.name in added:
                continue
            added.add(field.name)
            if _is_switch(field.name):
                add(option(field.name), action="append_const", const="yes", help=field.help)
            else:
                add(option(field.name), action="append", metavar="LIST", help=field.help)
    parser.add_argument_group("an ONNX model", "--batch sets the batch of its input").add_argument(
        "--size", action="append", metavar="NAME=LIST", help="of an open axis; with no name, of each"
    )


def _read(field: Field, text: str) -> Value:
    if isinstance(field.read, values.Words) and field.read.meaning(text) is None:
        return text.lower().replace("-", "_")  # some kind may know it, and the problem will judge
    with at(option(field.name)):
        return field.read(text, ".")


def _given(arguments: argparse.Namespace, fields: Iterable[Field]) -> dict[str, list[Value]]:
    given = {}
    for field in fields:
        if lists := getattr(arguments, field.name):
            parts = ",".join(lists).split(",")
            given[field.name] = list(dict.fromkeys(_read(field, part.strip()) for part in parts))
    if math.prod(map(len, given.values())) > MAX_PROBLEMS:
        raise InputError(f"the lists make more than {MAX_PROBLEMS:,} problems")
    return given


def sweeps(arguments: argparse.Namespace) -> dict[str, list[Value]]:
    """The flags that apply to every problem."""
    return _given(arguments, GENERAL.values())


def model_sizes(arguments: argparse.Namespace) -> sizes.Sizes:
    """The flags that set the inputs of a whole model."""
    if arguments.size and all(source in SUITES for source in arguments.sources):
        raise InputError("--size sets an open axis of an ONNX model, and no model is given")
    batches = cast("list[int]", sweeps(arguments).get("batch", []))
    with at("--size"):
        return sizes.Sizes(batches, sizes.named(arguments.size or ()))


def _described(arguments: argparse.Namespace) -> list[Kind]:
    """The kinds that have all the flags that they need, but for one whose flags another has too."""
    used, missing = {}, {}
    for name, kind in KINDS.items():
        used[name] = {field.name for field in own_flags(kind) if getattr(arguments, field.name)}
        missing[name] = [option(field) for field in kind.required if not getattr(arguments, field)]
    complete = [name for name in KINDS if used[name] and not missing[name]]
    taken = set().union(*(used[name] for name in complete))
    for name in sorted(KINDS, key=lambda name: (-len(used[name] - taken), len(missing[name]))):
        if left := used[name] - taken:
            _given(arguments, own_flags(KINDS[name]))  # a bad value is the first thing to mend
            needs = " and ".join(missing[name])
            raise InputError(
                f"{option(min(left))} describes {KINDS[name].title}, which also needs {needs}"
            )
    return [KINDS[name] for name in complete if not any(used[name] < used[other] for other in complete)]


def requests(arguments: argparse.Namespace) -> Iterator[Request]:
    """The problems that the flags themselves give."""
    for kind in _described(arguments):
        given = _given(arguments, own_flags(kind))
        for combination in product(*given.values()):
            yield Request(kind.name, dict(zip(given, combination, strict=True)), from_flags=True)


def command(kind: Kind, fields: Fields, options: Options) -> str:
    """The command that runs one problem with a search's options."""
    words = ["cydnn", "bench"]
    for name, value in fields.items():
        if text := kind.fields[name].text(value):
            if _is_switch(name):
                words.append(option(name))
            elif text.startswith("-"):  # which argparse may take for a flag
                words.append(f"{option(name)}={text}")
            else:
                words += [option(name), text]
    if options.workspace_limit is not None:
        words += ["--workspace-limit", str(options.workspace_limit)]
    words += [option(name) for name, value in options._asdict().items() if value is True]
    return shlex.join(words)

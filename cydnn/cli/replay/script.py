"""A log's calls, as a script or as a list."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice

from cydnn.cli.replay.folding import Folder, Loop, length
from cydnn.cli.replay.reading import REFUSED, RESERVE, Call, Log
from cydnn.cli.replay.source import INDENT, WIDTH, Writer, prelude_for
from cydnn.cli.values import InputError

MAX_WRITTEN = 20_000
# A script of more calls than this also folds those that differ only in their addresses.
READABLE = 200


def _described(call: Call) -> str:
    if not call.form.invocation:
        return call.form.notes[0]
    return f"{call.form.summary}; {call.refusal}" if call.refusal else call.form.summary


def listing(log: Log) -> Iterator[str]:
    """A line for each call."""
    numbers, lines = (max(len(str(last)), 4) for last in (len(log.calls), log.calls[-1].line))
    functions = max(len(call.form.function) for call in log.calls)
    yield f"{'call':>{numbers}}  {'line':>{lines}}  {'function':{functions}}  arguments\n"
    for call in log.calls:
        start = f"{call.number:{numbers}}  {call.line:{lines}}  {call.form.function:{functions}}"
        yield f"{start}  {_described(call)}".rstrip() + "\n"


def losses(calls: Sequence[Call]) -> list[str]:
    """What was skipped or made up: each kind once, with its first call and its count."""
    counts: Counter[tuple[str, str]] = Counter()
    firsts: dict[tuple[str, str], Call] = {}
    for call in calls:
        for note in call.form.notes:
            counts[call.form.function, note] += 1
            firsts.setdefault((call.form.function, note), call)
    messages = []
    for (function, note), call in firsts.items():
        times = counts[function, note]
        message = f"call {call.number} ({function}, line {call.line}): {note}"
        messages.append(f"{message} ({times:,} times in all)" if times > 1 else message)
    return messages


def _exactly(call: Call) -> Hashable:
    return call.form, call.refusal, call.process, call.addresses


def _loosely(call: Call) -> Hashable:
    """A reserve space ties a backward pass to its forward pass, so its address still counts."""
    pairs = zip(call.form.buffers, call.addresses, strict=True)
    return (
        call.form,
        call.refusal,
        tuple(address for buffer, address in pairs if buffer.holds_state),
    )


def _folded(calls: Sequence[Call]) -> list[int | Loop]:
    for identity, most in (_exactly, READABLE), (_loosely, MAX_WRITTEN):
        nodes = list(islice(Folder([identity(call) for call in calls]).folded(), most + 1))
        if length(nodes) <= most:
            return nodes
    raise InputError(
        f"more than {MAX_WRITTEN:,} of its calls do not repeat; record fewer steps, or use --call"
    )


def _comment(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, WIDTH, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}#   ")


def _loop(calls: Sequence[Call], loop: Loop, writer: Writer, indent: str) -> list[str]:
    covered = calls[loop.start : loop.start + loop.period * loop.times]
    remark = f"calls {covered[0].number} to {covered[-1].number}"
    if any(_exactly(a) != _exactly(b) for a, b in zip(covered, covered[loop.period :], strict=False)):
        remark += ", all on the buffers of the first pass"
    body = _statements(calls, loop.body, writer, indent + INDENT)
    if not any(call.form.invocation for call in covered[: loop.period]):
        body.append(f"{indent}{INDENT}pass")
    return [f"{indent}for _ in range({loop.times}):  # {remark}", *body]


def _statements(
    calls: Sequence[Call], nodes: Sequence[int | Loop], writer: Writer, indent: str = ""
) -> list[str]:
    lines = []
    for node in nodes:
        if isinstance(node, Loop):
            lines += _loop(calls, node, writer, indent)
            continue
        call = calls[node]
        if not call.form.invocation:
            lines += _comment(f"Call {call.number}, {call.form.function!r}: {_described(call)}", indent)
            continue
        lines += _comment(f"Call {call.number}: {_described(call)}", indent)
        lines += writer.call(call, indent)
    return lines


def _heading(log: Log, calls: Sequence[Call], number: int | None) -> list[str]:
    made = sum(1 for call in calls if call.form.invocation)
    if number:
        lines = [f"Call {number} of a cuDNN log, from its line {calls[-1].line}, on random data."]
        if len(calls) > 1:
            lines.append("The calls before it fill its reserve space.")
    else:
        lines = [f"Makes {made:,} of the {len(calls):,} calls of a cuDNN log again, on random data."]
        lines += [f"The log also has {count:,} {what}." for what, count in log.others.items()]
        if len(log.handles) > 1:
            lines.append(f"The program used {len(log.handles):,} handles, and this script uses one.")
    lines += [f"Note on {loss}." for loss in losses(calls)]
    return [line for text in ["Written by `cydnn replay`.", *lines] for line in _comment(text)]


def _with_forward_pass(calls: Sequence[Call], number: int) -> list[Call]:
    """A call, after those that filled its reserve space if it is a backward pass."""

    def reserves(call: Call) -> set[tuple[bytes, int]]:
        pairs = zip(call.form.buffers, call.addresses, strict=True)
        return {(call.process, at) for buffer, at in pairs if buffer.stem == RESERVE}

    chain = [calls[number - 1]]
    wanted = reserves(chain[0])
    for earlier in reversed(calls[: number - 1]) if wanted else ():
        if "Backward" not in chain[0].form.function:
            break
        if reserves(earlier) & wanted and earlier.refusal != REFUSED:
            chain.insert(0, earlier)
    return chain


def written(log: Log, number: int | None = None) -> str:
    """The script of all calls, or of the one with this number."""
    if number and number > len(log.calls):
        raise InputError(f"--call {number}: the last call is {len(log.calls)}; --list shows them")
    calls = _with_forward_pass(log.calls, number) if number else log.calls
    if not any(call.form.invocation for call in calls):
        raise InputError("\n".join(["there is nothing to replay", *losses(calls)[:20]]))
    writer = Writer(goes_on=number is None)
    statements = _statements(calls, _folded(calls), writer)
    parts = [
        ["handle = cudnnCreate()"],
        ["# Descriptors", *writer.definitions],
        ["# Buffers", *writer.buffers()],
        [*statements, "cudaDeviceSynchronize()"],
    ]
    body = "\n\n".join("\n".join(part).rstrip() for part in parts if part != ["# Buffers"])
    return "\n".join([*_heading(log, calls, number), "", prelude_for(body), "", "", body, ""])

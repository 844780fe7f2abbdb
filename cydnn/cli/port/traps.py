"""The places where a line-for-line port is wrong: tests of a status, and scalars by address."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cydnn.cli.port import nvidia
from cydnn.cli.port.catalog import STATUS_TYPE, Entry, entry
from cydnn.cli.port.functions import Function
from cydnn.cli.port.tokens import Clock, Code

STATUS, SCALAR = "status", "scalar"

_A_STATUS = re.compile(r"CU[A-Z]+_(STATUS_\w+|SUCCESS)|(cuda|nccl)Success|cudaError[A-Z]\w+")
_COMPARING_MACRO = re.compile(r"[A-Z_]+_(EQ|NE)")
_COMPARES = {"==", "!="}
_TESTS = {"if", "while", "switch", "assert"}
_NULL = {"NULL", "nullptr", "0"}
_MEMBER = {".", "->"}


class Trap(NamedTuple):
    """One such place. `about` is the call or the variable that has the status, or the parameter."""

    kind: str
    line: int
    about: str
    code: str


def _called(code: Code, at: int) -> Entry | None:
    """The entry of the function that is called at `at`."""
    is_call = code[at].is_name and code[at + 1].text == "(" and code[at - 1].text not in _MEMBER
    if not is_call or not nvidia.library_of(code[at].text):
        return None
    return None if STATUS_TYPE.fullmatch(code[at - 1].text) else entry(code[at].text)


def scalars_by_address(code: Code, clock: Clock) -> Iterator[Trap]:
    """Each argument that is an address in C and a number in Python."""
    for at, token in enumerate(code.tokens):
        if (called := _called(code, at)) and called.scalars:
            clock.check(token.line)
            arguments = code.items(at + 1)
            for position, parameter in called.scalars:
                if position < len(arguments) and code.text(arguments[position]) not in _NULL:
                    argument = arguments[position]
                    yield Trap(SCALAR, code[argument.start].line, parameter, code.text(argument))


def takers(code: Code) -> Iterator[str]:
    """The macros and functions whose first argument is a call's status, as in `CHECK(call(…))`."""
    for at in range(2, len(code.tokens)):
        called = _called(code, at) if code[at - 1].text == "(" else None
        if called and called.drops_status:
            yield code[at - 2].text


def if_given_a_status(code: Code, clock: Clock) -> list[Trap]:
    """The further traps that a macro has if its first argument is a status, as in `(call) != 0`."""
    if not (parameters := code.macro_parameters):
        return []
    known = {(trap.line, trap.code) for trap in tested_statuses(code, [], clock)}
    found = tested_statuses(code, [], clock, given=parameters[0])
    return [trap for trap in found if (trap.line, trap.code) not in known]


def tested_statuses(
    code: Code, functions: Sequence[Function], clock: Clock, given: str = ""
) -> Iterator[Trap]:
    """Each test of a status that Python will not have, be it of a call or of a variable.

    `given` is a macro's parameter that holds such a status.
    """
    ends = {function.body.stop for function in functions}
    # For each variable with a status that Python lacks, its source.
    origins = {given: given} if given else {}
    start = code.end_of(1) if given else 0
    kept: set[str] = set()  # the variables with a status that Python has too
    for at, token in enumerate(code.tokens):
        if at in ends:
            origins, kept = {}, set()
        if not token.is_name or at < start:
            continue
        span, about, is_lost = range(at, at + 1), token.text, False
        if called := _called(code, at):
            span = range(at, code.end_of(at + 1) + 1)
            if called.gives_status and not called.drops_status:
                continue
            is_lost = called.drops_status
        elif code[at + 1].text == "=" or STATUS_TYPE.fullmatch(code[at - 1].text):
            _assign(code, at, origins, kept)
            continue
        elif code[at + 1].text == "(" or token.text in kept or _A_STATUS.fullmatch(token.text):
            continue
        elif _variable(code, at) in origins:
            about, is_lost = origins[_variable(code, at)], True
        elif code[at - 1].text in _MEMBER:  # such as the status of an algorithm's result
            continue
        if test := _test_around(code, span, is_lost, is_call=called is not None):
            clock.check(token.line)
            yield Trap(STATUS, token.line, about, _brief(code, test, span))


def _variable(code: Code, at: int) -> str:
    """A variable's name, with a dot before it if it is a member."""
    return f".{code[at].text}" if code[at - 1].text in _MEMBER else code[at].text


def _whole_value(code: Code, at: int) -> str:
    """The one word that the variable at `at` is set to, as in `e = (call);`."""
    match [code[index].text for index in range(at + 1, at + 6)]:
        case ["=", word, ";", *_] | ["=", "(", word, ")", ";"]:
            return word
    return ""


def _assign(code: Code, at: int, origins: dict[str, str], kept: set[str]) -> None:
    """Note what the variable at `at` holds from here on."""
    name = _variable(code, at)
    source = _called(code, at + 2) if code[at + 1].text == "=" else None
    copied = origins.get(_whole_value(code, at))
    origins.pop(name, None)
    kept.discard(name)
    if copied:
        origins[name] = copied
    elif source and source.drops_status:
        origins[name] = code[at + 2].text
    elif source and source.gives_status:
        kept.add(name)
    elif STATUS_TYPE.fullmatch(code[at - 1].text):
        origins[name] = name


def _test_around(code: Code, span: range, is_lost: bool, is_call: bool) -> range | None:
    """The test of the value in `span`. Unless it `is_lost`, only a status beside it marks one."""
    first, last = span.start, span.stop - 1
    while True:
        before, after = code[first - 1].text, code[last + 1].text
        is_free = not code[first - 2].is_name or code[first - 2].text == "return"
        if before == "::" and is_free:
            first -= 1
        elif before in _MEMBER and code[first - 2].is_name:
            first -= 2
        elif before == "=" and after == ")" and 0 < first - code[first].parent <= 5:  # (s = call())
            first = code[first].parent + 1
        elif (before, after) == ("(", ")") and is_free:
            first, last = first - 1, last + 1
        else:
            break
    if after in _COMPARES and (is_lost or _A_STATUS.fullmatch(code[last + 2].text)):
        return range(first, last + 3)
    if before in _COMPARES and after not in ("[", *_MEMBER):
        return (
            range(first - 2, last + 1) if is_lost or _A_STATUS.fullmatch(code[first - 2].text) else None
        )
    opener = code[first].parent
    whole = range(opener - 1, code.end_of(opener) + 1)
    if (
        before in ("(", ",")
        and after in (",", ")")
        and _COMPARING_MACRO.fullmatch(code[opener - 1].text)
    ):
        other = code[last + 2] if before == "(" else code[first - 2]
        return whole if is_lost or _A_STATUS.fullmatch(other.text) else None
    if not is_lost:
        return None
    if (before, after) == ("(", ")") and code[first - 2].text in _TESTS:
        return whole
    if before in ("!", "&&", "||") or (before == "return" and is_call):
        return range(first - 1, last + 1)
    return range(first, last + 2) if after in ("&&", "||", "?") else None


def _brief(code: Code, test: range, span: range) -> str:
    """A test's text, without the arguments of its call."""
    if len(span) <= 3:
        return code.text(test)
    rest = range(span.stop - 1, test.stop)
    return f"{code.text(range(test.start, span.start + 2))}...{code.text(rest)}"

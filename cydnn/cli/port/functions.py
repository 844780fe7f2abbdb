"""The functions that a piece of code defines, and the kernels among them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from cydnn.cli.port.tokens import NOWHERE, Clock, Code

_AFTER_PARAMETERS = {"const", "noexcept", "override", "final"}


@dataclass(frozen=True)
class Function:
    """A definition. `head` is what comes before its body."""

    head: range
    body: range
    is_kernel: bool
    is_device_code: bool


@dataclass(frozen=True)
class Kernel:
    """A `__global__` function. Its name has its namespaces, and `template` has bare names.

    `signature` is its parameters without their defaults. It exists only if all `macros` are defined.
    """

    name: str
    template: tuple[str, ...]
    parameters: str
    file: str
    line: int
    signature: str
    macros: tuple[str, ...]


def functions_in(code: Code) -> Iterator[Function]:
    """The outermost blocks that follow a list of parameters."""
    start = at = 0
    while at < len(code.tokens):
        if code[at].text == "{" and _follows_parameters(code, at):
            head, body = range(start, at), range(at, code.end_of(at))
            words = {code[index].text for index in head}
            is_kernel = "__global__" in words
            yield Function(head, body, is_kernel, is_kernel or "__device__" in words)
            at = body.stop
            start = at + 1
        elif code[at].text in (";", "{", "}"):
            start = at + 1
        at += 1


def _follows_parameters(code: Code, at: int) -> bool:
    while code[at - 1].text in _AFTER_PARAMETERS:
        at -= 1
    return code[at - 1].text == ")"


def name_before(code: Code, at: int) -> int:
    """The index of the name in front of `at`, past any template arguments, or NOWHERE."""
    depth = 0
    for index in range(at - 1, max(at - 200, -1), -1):
        depth += (code[index].text == ">") - (code[index].text == "<")
        if depth <= 0 and code[index].text != "<":
            return index if code[index].is_name else NOWHERE
    return NOWHERE


def kernels_among(functions: list[Function], code: Code, file: str, clock: Clock) -> Iterator[Kernel]:
    """The kernels, except those whose names a macro is given or pastes together."""
    for function in functions:
        opener = code.partners.get(function.head.stop - 1, NOWHERE)
        at = name_before(code, opener) if function.is_kernel else NOWHERE
        if at == NOWHERE or code[at - 1].text == "##" or code[at].text in code.macro_parameters:
            continue
        clock.check(code[at].line)
        name = "::".join([*_namespaces(code, at), code.text(range(at, opener))])
        template = _template(code, range(function.head.start, at))
        parameters = code.text(range(opener + 1, function.head.stop - 1))
        signature = ", ".join(code.text(item).partition("=")[0].strip() for item in code.items(opener))
        line = code[at].line
        yield Kernel(name, template, parameters, file, line, signature, code.needs.get(line, ()))


def _namespaces(code: Code, at: int) -> list[str]:
    names: list[str] = []
    while (at := code[at].parent) != NOWHERE:
        first = at - 1
        while code[first - 1].text == "::" and at - first < 32:
            first -= 2
        if code[first - 1].text == "namespace":
            names.insert(0, code.text(range(first, at)))
    return names


def _template(code: Code, head: range) -> tuple[str, ...]:
    """The names of a template's parameters that have no default."""
    start = next((at for at in head if code[at].text == "template"), head.stop)
    names, depth, has_default = [], 0, False
    for at in range(start + 1, head.stop):
        text = code[at].text
        if depth == 1 and text in (",", ">") and not has_default and code[at - 1].is_name:
            names.append(code[at - 1].text)
        has_default = has_default or text == "="
        depth += (text == "<") - (text == ">")
        if depth == 0:
            break
    return tuple(names)

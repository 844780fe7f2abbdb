"""A shell script's lines and variables, and the words of a command."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from functools import partial
from string import Template
from typing import BinaryIO

from cydnn.cli.readers.encoding import decoded
from cydnn.cli.readers.source import MAX_LINE, too_long
from cydnn.cli.values import InputError

MAX_COMMAND = 1 << 16  # shlex takes quadratic time over a long word
_MAX_VALUE, _MAX_VARIABLES, _MAX_USES = 4096, 1000, 200
_ASSIGNMENT = re.compile(r"(?:export +|readonly +)?([A-Za-z_]\w*)=(.*)")
_CHANGE = re.compile(r"\b(\w+)\+?=|\b(?:for|read|unset) +(\w+)")
_OPERATORS = ";<>|&,`"  # with the marks that end a command quoted in a table or in Markdown


def plain(text: bytes) -> bytes:
    """Without the no-break spaces of a web page, and the colours and NULs of a terminal."""
    if b"\x1b" in text:
        text = re.sub(rb"\x1b\[[\d;]*m", b"", text)
    return text.replace(b"\0", b"").replace(b"\xc2\xa0", b" ")


def lines(stream: BinaryIO, marks: bytes = b"") -> Iterator[tuple[int, str]]:
    """Each line and its number, joined where it ends in a backslash, and with variables filled in.

    With `marks`, a pattern, most lines that lack it are passed over, which is quicker in a long log.
    """
    variables: dict[str, str] = {}
    is_wanted, is_assignment = re.compile(marks).search, re.compile(_ASSIGNMENT.pattern.encode()).match
    for number, joined in _joined(stream):
        if not (variables or is_wanted(joined) or is_assignment(joined)):
            continue
        for line in decoded(joined).replace("\xa0", " ").split("\r"):
            if line.lstrip().startswith("#"):
                continue
            if variables and 0 < line.count("$") <= _MAX_USES:
                line = Template(line).safe_substitute(variables)
            if not _assigns(line, variables):
                yield number, line


def _joined(stream: BinaryIO) -> Iterator[tuple[int, bytes]]:
    first, begun = 0, b""
    for number, line in enumerate(iter(partial(stream.readline, MAX_LINE + 1), b""), 1):
        if len(begun) + len(line) > MAX_LINE:
            raise too_long(number)
        first, line = first if begun else number, begun + plain(line).rstrip()
        begun = line[:-1] + b" " if line.endswith(b"\\") else b""
        if not begun:
            yield first, line
    yield first, begun


def _assigns(line: str, variables: dict[str, str]) -> bool:
    """Whether the line only sets a variable. One that is set in a branch or a loop becomes unknown."""
    if variables:
        for names in _CHANGE.findall(line):
            variables.pop("".join(names), None)
    found = _ASSIGNMENT.fullmatch(line)
    if not found or len(line) > _MAX_VALUE or len(variables) >= _MAX_VARIABLES:
        return False
    try:
        value = shlex.split(found[2], comments=True)
    except ValueError:
        return False
    if len(value) > 1:  # a command follows
        return False
    variables[found[1]] = "".join(value)
    return True


def words(text: str, separators: str = "") -> list[str]:
    """The words of the command that the text starts with, which `separators` also part."""
    if len(text) > MAX_COMMAND:
        raise InputError(f"a command is longer than the limit of {MAX_COMMAND:,} characters")
    try:
        return _words(text, separators)
    except ValueError:  # a quote that opened before the text closes in it, or the line is cut off
        return _words(text.replace("\\", ""), separators + "\"'")


def _words(text: str, separators: str) -> list[str]:
    lexer = shlex.shlex(text, posix=True, punctuation_chars=_OPERATORS)
    lexer.whitespace += separators
    lexer.whitespace_split = True
    lexer.commenters = ""  # shlex would start a comment within a word, and -# is a flag
    found: list[str] = []
    for word in lexer:
        if word.startswith("#"):
            break
        if word and word[0] in _OPERATORS:
            if word[0] == ">" and found and re.search(rf"\s{re.escape(found[-1])}>", text):
                found.pop()  # the number of a stream, as in 2>&1
            break
        found.append(word)
    return found

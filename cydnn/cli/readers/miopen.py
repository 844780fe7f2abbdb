"""MIOpenDriver's command lines: in a script, or in the log that MIOPEN_ENABLE_LOGGING_CMD=1 writes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import BinaryIO

from cydnn.cli.kinds import KINDS
from cydnn.cli.readers import shell
from cydnn.cli.readers.miopen_operations import OPERATIONS
from cydnn.cli.values import Fields, InputError, Warn, shown
from cydnn.cli.workload import Request
from cydnn.runtime.errors import Error

_NAMED = r"""MIOpenDriver(?:\.exe)?["']?[ \t]+["']?([\w${}]+)["']?[ \t]+(?=[-\\$]|"\$)"""
# Without the program's name, or with a variable for it. `uniq -c` may have put a count in front.
_BARE = r"""[ \t]*(?:\d+[ \t]+)?(?:"?[$./][\w{}/."-]+[ \t]+)?(%s)[ \t]+(?=-[-\w!@#$%%^]+[ \t=])"""
_TIMED = r"(?:conv|gemm|bnorm)\w*"
_UNTIMED = (
    r"(?:pool|activ|softmax|lrn|rnn|reduce|dropout|ctc|tensorop|CBAInfer)\w*|\w+(?:norm|fp\d+)|\$\w+"
)
_ANY = re.compile(rf"{_NAMED}|(?:^|;|&&){_BARE % f'{_TIMED}|{_UNTIMED}'}")
_FIRST = [re.compile(pattern.encode()) for pattern in (_NAMED, "\n" + _BARE % _TIMED)]
_NUMBERED = re.compile(r"( *[0-9]{1,18})( |\s+)(?:MIOpen[(:]|\S*MIOpenDriver|\$|[a-z]\w* -)")
_BROKEN = "a logged command that is cut off, broken by other output or not understood is skipped"


def recognises(head: bytes) -> bool:
    """Whether it has a command, with the program's name or without."""
    head = b"\n" + shell.plain(head)
    return any(pattern.search(head) for pattern in _FIRST)


def requests(stream: BinaryIO, warn: Warn) -> Iterator[Request]:
    """A request for each direction of each command. A log's lines that search are not counted."""
    problems = lru_cache(4096)(partial(_problems, warn=warn))
    for number, line in shell.lines(stream, rb"MIOpenDriver|[ \t]-[-\w!@#$%^]+[ \t=]"):
        for prefix, name, text in _commands(line):
            is_logged = "LogCmd" in prefix
            if "$" in name or text.startswith(("$", '"$')):
                warn(f"line {number} is skipped, since the value of its variable is not known")
            elif name not in OPERATIONS:
                warn(f"MIOpenDriver's {shown(name)} is skipped; cydnn reads {', '.join(OPERATIONS)}")
            elif "LogCmdFindConvolution" in prefix:
                warn(
                    "the log's searches (LogCmdFindConvolution) are skipped, and only its runs counted"
                )
            elif is_logged and not re.search(r"(-F|--forw) \d", text):
                warn(_BROKEN)
            else:
                kind = OPERATIONS[name].kind
                try:
                    for fields in problems(name, text):
                        yield Request(kind, fields, place=f"line {number}", times=_count(line, warn))
                except Error as error:
                    if is_logged:  # a script can be mended, and a log cannot
                        warn(_BROKEN)
                    elif kind == "convolution":
                        raise InputError(f"line {number}: {error}") from None
                    else:
                        warn(f"line {number} is skipped: {error}")


def _commands(line: str) -> Iterator[tuple[str, str, str]]:
    """For each command in a line: the text before it, its operation, and the text up to the next."""
    starts = list(_ANY.finditer(line))
    ends = [found.start() for found in starts[1:]] + [len(line)]
    last = 0
    for found, end in zip(starts, ends, strict=False):
        prefix, last = line[last : found.start()], found.end()
        if re.search(r"[;&]\s*#", prefix):
            return
        text = line[found.end() : end]
        for quote in "'", '"':  # the command itself may be quoted, as after bash -c
            if (prefix + found[0]).count(quote) % 2 and quote in prefix.rpartition(" ")[2]:
                text = text.partition(quote)[0]
        yield prefix, found[1] or found[2], text


def _count(line: str, warn: Warn) -> int:
    """The count that `uniq -c` writes before a line. `nl` and `history` leave more than one space."""
    found = _NUMBERED.match(line)
    if not found:
        return 1
    if found[2] != " " or not int(found[1]):
        warn("the numbers before the commands are taken for line numbers, and not for counts")
        return 1
    if len(found[1]) != 7:
        warn("the numbers before the commands are taken for counts")
    return int(found[1])


def _problems(name: str, text: str, warn: Warn) -> list[Fields]:
    operation = OPERATIONS[name]
    problems = operation.problems(shell.words(text, "="), warn)
    if operation.kind != "convolution":  # one that cannot be made is skipped, and the rest still run
        for fields in problems:
            KINDS[operation.kind].make(**fields)
    return problems

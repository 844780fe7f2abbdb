"""Writes the `.pyi` of a hand-written Cython module, by keeping the lines that Python can see."""

from __future__ import annotations

import io
import re
import tokenize
from collections.abc import Iterator
from pathlib import Path

_ATTRIBUTE_TYPES = {"int": "int", "size_t": "int", "bint": "bool", "double": "float", "str": "str"}


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Each logical line with its indentation."""
    lines, start = text.splitlines(), None
    skipped = (tokenize.NL, tokenize.COMMENT, tokenize.INDENT, tokenize.DEDENT)
    # `<Type?>` is the one piece of Cython that Python's tokenizer refuses.
    for token in tokenize.generate_tokens(io.StringIO(text.replace("?", " ")).readline):
        if token.type == tokenize.NEWLINE and start:
            yield start[1], "\n".join(lines[start[0] - 1 : token.end[0]]).strip()
            start = None
        elif token.type not in skipped and not start:
            start = token.start


def _attributes(path: Path, annotated: set[str]) -> dict[str, list[str]]:
    """For each cdef class of a file, the stub lines of its readonly and public attributes.

    Those that are `annotated` in the body of their class get their lines from there.
    """
    found: dict[str, list[str]] = {}
    current: list[str] = []
    for _, line in _statements(path.read_text()) if path.exists() else ():
        if match := re.match(r"cdef class (\w+)", line):
            current = found.setdefault(match[1], [])
        elif match := re.match(r"cdef (?:readonly|public) (\w+) ([\w, ]+)", line):
            annotation = _ATTRIBUTE_TYPES.get(match[1], "Any")
            names = re.findall(r"\w+", match[2])
            current += [f"    {name}: {annotation}" for name in names if name not in annotated]
    return found


def _imports(line: str) -> str | None:
    """A cimport brings classes to Python too; they are the names in CamelCase."""
    match = re.match(r"from (cydnn\S+) cimport \(?([^)]*)", line)
    classes = re.findall(r"\b[A-Z][a-z]\w*", match[2]) if match else []
    return f"from {match[1]} import {', '.join(classes)}" if match and classes else None


def stub(source: Path) -> str:
    """The stub's text."""
    statements = list(_statements(source.read_text()))
    annotated = {match[1] for _, line in statements if (match := re.match(r"(\w+): ", line))}
    attributes = _attributes(source.with_suffix(".pxd"), annotated) | {
        name: lines for name, lines in _attributes(source, annotated).items() if lines
    }
    lines = ["from typing import Any, final"]
    cimports: list[str] = []
    decorators: list[str] = []
    skip_below: int | None = None  # the indentation of the block being left out
    is_for_types = False  # inside `if TYPE_CHECKING`, which is plain Python, and is kept whole
    for index, (indent, line) in enumerate(statements):
        if skip_below is not None and indent > skip_below:
            continue
        skip_below, pad = indent, " " * indent
        is_for_types = line == "if TYPE_CHECKING:" or (is_for_types and indent > 0)
        if is_for_types:
            lines.append(pad + line)
            skip_below = None
            continue
        following = statements[index + 1][1] if index + 1 < len(statements) else ""
        doc = [f"{pad}    {following}"] if following.startswith('"""') else []
        if line.startswith("@"):
            if line == "@cython.final" or not line.startswith(("@cython.", "@cache", "@lru_cache")):
                decorators.append(pad + line.replace("@cython.", "@"))
            continue
        if match := re.match(r"(?:cdef )?(class (\w+).*)", line, re.S):
            lines += [*decorators, pad + match[1], *doc, *attributes.get(match[2], ())]
            lines.append(f"{pad}    ...")
            skip_below = None
        elif line.startswith("def ") and not re.match(r"def __(cinit|dealloc)__", line):
            lines += [*decorators, pad + line, *(doc or [f"{pad}    ..."])]
        elif match := re.match(r"(\w+) = from_contents\(.*\)  # type: (.*)", line, re.S):
            lines += [f"{pad}@property", f"{pad}def {match[1]}(self) -> {match[2]}: ..."]
        elif match := re.match(r"(\w+: [^=#]+?)( =|  #|$)", line):
            lines.append(pad + match[1])
        elif re.match(r"(from \S+ )?import ", line):
            lines.append(pad + line)
        elif imported := _imports(line):
            cimports.append(imported)
        decorators = []
    text = "\n".join(lines)
    for line in cimports:  # only the names in use, since the others may be C structs
        module, names = line.split(" import ")
        code = re.sub(r'""".*?"""', "", text, flags=re.S)
        used = [name for name in names.split(", ") if re.search(rf"\b{name}\b", code)]
        text = f"{module} import {', '.join(used)}\n{text}" if used else text
    return text + "\n"

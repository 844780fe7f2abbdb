"""Cuts C++ into declarations, without preprocessing it, and tells what each declares and mentions.

NVRTC compiles only device code, so the rest of a file has to be found and left out. This is no parser:
it knows brackets, and how a declaration ends. Whatever stays is judged by NVRTC.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

_STRING = r""" "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*' """
_COMMENT = r" //(?:\\\n|[^\n])* | /\*.*?\*/ "
_TOKEN = re.compile(
    rf"""(?P<skipped> {_COMMENT} | \\\n )
    | (?P<directive> (?<![^\n]) [ \t]* \# (?: {_COMMENT} | {_STRING} | \\\n | [^\n] )* )
    | (?:u8|[uUL])? R"(?P<fence>[^(\s]*)\( .*? \)(?P=fence)" | {_STRING}
    | \d(?:[\w.]|'\w)* | \w+ | :: | -> | \#\# | \S""",
    re.VERBOSE | re.DOTALL,
)
_OPENERS = {")": "(", "]": "[", "}": "{"}
_CLASS_KEYS = {"struct", "class", "union", "enum"}
# Words before a parenthesis that opens no list of parameters.
_ATTRIBUTES = {
    *("alignas", "__align__", "__attribute__", "__declspec", "decltype", "sizeof", "static_assert"),
    *("__launch_bounds__", "__cluster_dims__", "__maxnreg__"),
}
_NUMBERS = {"bool", "char", "short", "int", "long", "unsigned", "float", "double", "size_t", "auto"}
_AFTER_PARAMETERS = {
    *("const", "volatile", "noexcept", "throw", "override", "final", "try", "requires"),
    "__attribute__",
}
_AFTER_A_NAME = {";", ",", "=", "[", "{", ":", "("}


class Token(NamedTuple):
    """A word, literal or mark. If it opens a bracket, `partner` is the number of its closing one."""

    text: str
    start: int
    end: int
    partner: int = 0


class Macro(NamedTuple):
    """One definition of a macro. `parameters` is None if it takes none."""

    parameters: tuple[str, ...] | None
    body: tuple[Token, ...]


Macros = Mapping[str, Sequence[Macro]]


@dataclass
class Declaration:
    """A span of a text. Its kind is "function", "type", "variable", "using namespace" or "macro".

    `specifiers` are its words outside any bracket, and `words` all but those of its `members`.
    `numbers` are the words that it declares within itself as numbers, or as pointers to them.
    """

    start: int
    end: int
    kind: str
    names: set[str]
    specifiers: set[str]
    words: set[str]
    namespaces: tuple[str, ...]
    has_value: bool = False
    members: list[Declaration] = field(default_factory=list)
    numbers: set[str] = field(default_factory=set)


@lru_cache(1024)
def tokens_of(text: str, start: int = 0, end: int | None = None) -> tuple[tuple[Token, ...], ...]:
    """The code and the directives of a text. Each branch of an `#if` may open or close a bracket."""
    code: list[Token] = []
    directives: list[Token] = []
    opened: list[int] = []
    at_each_if: list[list[int]] = []
    for found in _TOKEN.finditer(text, start, len(text) if end is None else end):
        token = Token(found[0], *found.span())
        if found["directive"]:
            directives.append(token)
            keyword = token.text.lstrip(" \t#")
            if keyword.startswith("if"):
                at_each_if.append(opened[:])
            elif keyword.startswith("el") and at_each_if:
                opened = at_each_if[-1][:]
            elif keyword.startswith("endif") and at_each_if:
                at_each_if.pop()
        elif not found["skipped"]:
            if token.text in _OPENERS.values():
                opened.append(len(code))
            elif opened and code[opened[-1]].text == _OPENERS.get(token.text):
                opener = opened.pop()
                code[opener] = code[opener]._replace(partner=len(code))
            code.append(token)
    return tuple(code), tuple(directives)


def words_of(tokens: Sequence[Token]) -> set[str]:
    """The identifiers, except those that name a member after a dot or an arrow."""
    texts = ["", "", *(token.text for token in tokens)]
    return {
        word
        for earlier, before, word in zip(texts, texts[1:], texts[2:], strict=False)
        if word.isidentifier() and (before not in (".", "->") or earlier in (".", ")"))
    }


class Reader:
    """Finds the declarations among some tokens. `namespaces` gathers the names of those it enters."""

    def __init__(self, tokens: Sequence[Token], macros: Macros) -> None:
        self.tokens, self.macros = tokens, macros
        self.texts = [token.text for token in tokens] + ["", ""]
        self.namespaces: set[str] = set()

    def declarations(
        self, first: int = 0, last: int | None = None, within: tuple[str, ...] = ()
    ) -> Iterator[Declaration]:
        """Those from token `first` up to `last`, and those in the namespaces among them."""
        last = len(self.tokens) if last is None else last
        while first < last:
            if self.texts[first] in ("public", "private", "protected"):
                first += 2
            elif brace := self._scope_at(first):
                names = [x for x in self.texts[first:brace] if x.isidentifier()]
                names = [x for x in names if x not in ("inline", "namespace", "extern")]
                self.namespaces.update(names)
                closing = self.tokens[brace].partner or last
                yield from self.declarations(brace + 1, closing, (*within, *names))
                first = closing + 1
            elif self.texts[first] in (";", "}"):
                first += 1
            else:
                stop, declaration = self._macro_at(first, within) or self._read(first, last, within)
                if declaration:
                    yield declaration
                first = stop

    def _scope_at(self, at: int) -> int:
        """The brace of the namespace or the `extern "C"` block that starts here, or 0."""
        if self.texts[at] == "extern" and self.texts[at + 1].startswith('"'):
            at += 2
        elif self.texts[at + (self.texts[at] == "inline")] == "namespace":
            while self.texts[at].isidentifier() or self.texts[at] == "::":
                at += 1
        else:
            return 0
        return at if self.texts[at] == "{" else 0

    def _macro_at(self, at: int, within: tuple[str, ...]) -> tuple[int, Declaration | None] | None:
        """The use of a macro that stands for whole declarations, or opens or closes a namespace."""
        definitions = [x for x in self.macros.get(self.texts[at], ()) if x.body]
        if not any(self.texts[at] and _is_whole(macro) for macro in definitions):
            return None
        takes_arguments = self.texts[at + 1] == "(" and self.tokens[at + 1].partner
        stop = self.tokens[at + 1].partner + 1 if takes_arguments else at + 1
        if any(_is_lopsided(macro) for macro in definitions):
            return stop, None
        commas = [n for n in self._outside_brackets(at + 2, stop - 1) if self.texts[n] == ","]
        bounds = zip([at + 1, *commas], [*commas, stop - 1], strict=True)
        arguments = [" ".join(self.texts[left + 1 : right]) for left, right in bounds]
        others = {name: x for name, x in self.macros.items() if name != self.texts[at]}
        names, specifiers, words = set(), set(), words_of(self.tokens[at:stop])
        for macro in definitions:
            expansion = tokens_of(_expanded(macro, arguments))[0]
            for made in Reader(expansion, others).declarations():
                marks = (x for x in made.specifiers if x in others or x.startswith(("__", "constexpr")))
                if made.kind == "function" and not any(marks):
                    continue  # the host's
                names |= made.names
                specifiers |= made.specifiers
                words |= made.words
        span = self.tokens[at].start, self.tokens[stop - 1].end
        return stop, Declaration(*span, "macro", names, specifiers, words, within)

    def _outside_brackets(self, at: int, last: int) -> Iterator[int]:
        """The tokens up to `last`, with only the opening one of each bracket."""
        while at < last:
            yield at
            at = max(at, self.tokens[at].partner) + 1

    def _read(self, first: int, last: int, within: tuple[str, ...]) -> tuple[int, Declaration]:
        """The declaration that starts at `first`, and the number of the token after it."""
        outline: list[int] = []  # without what is in brackets, angled ones too, and initialisers
        angles, stop = 0, last
        in_value = has_value = is_function = is_operator = False
        for at in self._outside_brackets(first, last):
            text, closing = self.texts[at], self.tokens[at].partner
            if text == ";":
                outline.append(at)
                stop = at + 1
                break
            if is_operator and text != "(":
                continue
            if in_value and text not in (",", "default", "delete"):
                continue
            if text == "<" or (angles and text == ">"):
                angles += 1 if text == "<" else -1
            elif not angles or (text == "{" and self.texts[at - 1] in (")", "const")):
                in_value, is_operator = text == "=", text == "operator"
                has_value |= in_value
                is_function |= text == "(" and not has_value and self._are_parameters(outline, at)
                outline.append(at)
                is_body = text == "{" and closing and self.texts[closing + 1] not in (",", "{")
                if is_function and is_body:
                    stop = closing + 1
                    break
        return stop, self._described(first, stop, outline, is_function, has_value, within)

    def _are_parameters(self, outline: list[int], at: int) -> bool:
        """Whether a parenthesis holds a function's parameters, and no attribute, value or pointer."""
        words = [self.texts[n] for n in outline]
        inside, after = self.texts[at + 1], self.texts[self.tokens[at].partner + 1]
        if "operator" in words:
            return True
        if not words or not words[-1].isidentifier() or words[-1] in _ATTRIBUTES or "typedef" in words:
            return False
        if words[-1] in self.macros and after not in ("{", "const"):
            return after == ";" and len(words) > 1
        if after.isidentifier() and after not in _AFTER_PARAMETERS and after not in self.macros:
            return False  # an attribute from a header that is not ours
        follows_class_key = len(words) > 1 and words[-2] in _CLASS_KEYS
        return not (follows_class_key or inside in ("*", "&") or inside[:1].isdigit())

    def _described(
        self,
        first: int,
        stop: int,
        outline: list[int],
        is_function: bool,
        has_value: bool,
        within: tuple[str, ...],
    ) -> Declaration:
        texts = [self.texts[at] for at in outline]
        pairs = [(a, b) for a, b in zip(texts, [*texts[1:], ";"], strict=False) if a.isidentifier()]
        specifiers = {word for word, _ in pairs}
        own = list(self.tokens[first:stop])
        members: list[Declaration] = []
        if is_function:
            kind = "function"
            head = pairs[: next((n for n, pair in enumerate(pairs) if pair[0] == "operator"), None)]
            names = {word for word, after in head if after == "("} - _ATTRIBUTES
            names |= specifiers & {"operator"}
        elif texts[:2] == ["using", "namespace"]:
            kind, names = "using namespace", {pairs[-1][0]}
        else:
            is_type = specifiers & {*_CLASS_KEYS, "typedef", "using", "namespace", "concept"}
            kind = "type" if is_type else "variable"
            bases = texts.index(":") if ":" in texts and "{" in texts else len(texts)
            inherited = set(texts[bases : texts.index("{")]) if "{" in texts else set()
            names = {word for word, after in pairs if after in _AFTER_A_NAME} - inherited
            names |= {after for word, after in pairs if word in _CLASS_KEYS and "{" in texts}
            for at in outline:
                closing = self.tokens[at].partner
                if self.texts[at] == "(" and self.texts[at + 1] == "*":
                    names |= words_of(self.tokens[at:closing])
                elif self.texts[at] == "{" and "enum" in specifiers:
                    starts = (n for n in range(at, closing) if self.texts[n] in ("{", ","))
                    names |= {self.texts[n + 1] for n in starts}
                elif self.texts[at] == "{" and specifiers & _CLASS_KEYS and closing and not members:
                    members = list(self.declarations(at + 1, closing, within))
                    del own[at - first : closing - first]
            names = set(filter(str.isidentifier, names)) - _CLASS_KEYS - _ATTRIBUTES
        span = self.tokens[first].start, self.tokens[stop - 1].end
        has_value |= "{" in texts
        words, numbers = words_of(own), _numbers_in(own)
        return Declaration(*span, kind, names, specifiers, words, within, has_value, members, numbers)


def _numbers_in(tokens: Sequence[Token]) -> set[str]:
    texts = [x.text for x in tokens if x.text not in ("*", "&", "const", "__restrict__")]
    return {word for before, word in pairwise(texts) if before in _NUMBERS}


def _is_whole(macro: Macro) -> bool:
    texts = [token.text for token in macro.body]
    return texts[-1] in (";", "{", "}") or ";" in texts


def _is_lopsided(macro: Macro) -> bool:
    texts = [token.text for token in macro.body]
    return texts.count("{") != texts.count("}")


def _expanded(macro: Macro, arguments: Sequence[str]) -> str:
    """A macro's body for some arguments, good enough to learn the names in it."""
    values = dict(zip(macro.parameters or (), arguments, strict=False))
    pieces = [values.get(token.text, token.text) for token in macro.body]
    return re.sub(r" ?## ?", "", " ".join(pieces))

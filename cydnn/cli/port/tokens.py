"""A source as tokens with matched brackets, without its comments and what `#if 0` hides."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from pygments.lexer import include
from pygments.lexers.c_cpp import CppLexer
from pygments.token import Comment, Name, Operator, String, Text

from cydnn.cli.values import InputError

MAX_SECONDS = 20
MAX_DEPTH = 256
NOWHERE = -1

_OPENERS = {")": "(", "]": "[", "}": "{"}


class _FlatLexer(CppLexer):  # type: ignore[misc]
    """Pygments' rules for C++'s comments, strings, numbers and names.

    Its own root takes a macro's body for a comment, and guesses at functions in quadratic time.
    """

    tokens: ClassVar[dict[str, list[object]]] = {
        "keywords": [],
        "types": [],
        "root": [
            (r"\n", Text),
            (r"[^\S\n]+", Text),
            (r"<<<|##|::|->|&&|\|\||[=!]=|[-#;{}\[\]]", Operator),
            include("whitespace"),
            include("statements"),
        ],
    }


class Token(NamedTuple):
    """A name, a number, a whole string, or a sign."""

    text: str
    line: int = 0
    is_name: bool = False
    parent: int = NOWHERE  # the index of the innermost open bracket
    is_spaced: bool = False  # whether it has space before it


@dataclass
class Code:
    """A run of tokens: all that is outside the directives, or one directive after its word."""

    directive: str = ""
    tokens: list[Token] = field(default_factory=list)
    partners: dict[int, int] = field(default_factory=dict)  # for each bracket, the other one
    open: int = NOWHERE
    needs: dict[int, tuple[str, ...]] = field(default_factory=dict)  # by line, its `#ifdef`s' macros
    _depths: dict[int, int] = field(default_factory=dict)

    def __getitem__(self, index: int) -> Token:
        return self.tokens[index] if 0 <= index < len(self.tokens) else Token("")

    def append(self, token: Token) -> None:
        """Add a token, and match it if it is a bracket."""
        index = len(self.tokens)
        if _OPENERS.get(token.text) == self[self.open].text:
            self.partners[index], self.partners[self.open] = self.open, index
            self.open = self[self.open].parent
        self.tokens.append(token._replace(parent=self.open))
        if token.text in _OPENERS.values():
            self._depths[index] = self._depths.get(self.open, 0) + 1
            if self._depths[index] > MAX_DEPTH:
                raise InputError(f"line {token.line}: brackets are nested more than {MAX_DEPTH} deep")
            self.open = index

    def go_back_to(self, opener: int) -> None:
        """Begin another branch of an `#if`. What the last one left open ends with it."""
        while self.open > opener:
            self.partners[self.open] = len(self.tokens) - 1
            self.open = self[self.open].parent
        self.open = opener

    def end_of(self, opener: int) -> int:
        """The index of the bracket that closes one, or the end of the code if none does."""
        return self.partners.get(opener, len(self.tokens))

    @property
    def macro_parameters(self) -> list[str]:
        """The parameters of the macro that this defines, if it does."""
        if self.directive != "define" or self[1].text != "(" or self[1].is_spaced:
            return []
        return [self.text(item) for item in self.items(1)]

    def items(self, opener: int) -> list[range]:
        """The parts between the commas in a pair of brackets."""
        end = self.end_of(opener)
        cuts = [at for at in range(opener, end) if self[at].text == "," and self[at].parent == opener]
        return [
            range(a + 1, b) for a, b in zip([opener, *cuts], [*cuts, end], strict=True) if b > a + 1
        ]

    def text(self, span: range) -> str:
        """Some tokens on one line. More than a declaration could need are cut."""
        words = (" " * self[at].is_spaced + self[at].text[:200] for at in span[:400])
        return "".join(words).strip() + " ..." * (len(span) > 400)


class Clock:
    """The limit on the processor's time for one file."""

    def __init__(self) -> None:
        self._end = time.process_time() + MAX_SECONDS

    def check(self, line: int) -> None:
        """Raise once the time is over."""
        if time.process_time() > self._end:
            raise InputError(f"line {line}: reading it took more than the limit of {MAX_SECONDS} s")


def _lines(text: str, clock: Clock) -> Iterator[list[Token]]:
    """The tokens of each line, which a backslash or a comment may carry on."""
    tokens: list[Token] = []
    line, is_spaced = 1, False
    for kind, value in _FlatLexer(stripnl=False).get_tokens(text):
        clock.check(line)
        if kind in Comment or value.isspace() or value == "\\\n":
            is_spaced = True
            if value == "\n" or kind in Comment.Single:
                yield tokens
                tokens = []
        elif value:
            # A string comes in pieces, none of which may be taken for a sign.
            word = f'"{value}"' if kind in String else value
            if value != '"':
                tokens.append(Token(word, line, kind in Name, is_spaced=is_spaced))
                is_spaced = False
        line += value.count("\n")
    yield tokens


class _Branch(NamedTuple):
    open: int  # the open bracket at the `#if`, from which each of its branches starts
    was_hidden: bool
    outer_needs: tuple[str, ...]  # the macros that the `#ifdef`s around it ask for


def _needed_macro(directive: list[Token]) -> tuple[str, ...]:
    """The macro of `#ifdef X` or `#if defined(X)`, unless it is the compiler's."""
    match [token.text for token in directive[1:]]:
        case ["ifdef", macro] | ["if", "defined", macro] | ["if", "defined", "(", macro, ")"]:
            return () if macro.startswith("_") else (macro,)
    return ()


def read(text: str, clock: Clock) -> list[Code]:
    """A source's code, and then its macros and conditions. Every branch counts, except `#if 0`."""
    body, directives, is_hidden = Code(), [], False
    branches: list[_Branch] = []
    needs: tuple[str, ...] = ()
    for tokens in _lines(text, clock):
        if not tokens or tokens[0].text != "#":
            for token in () if is_hidden else tokens:
                body.append(token)
                body.needs[token.line] = needs
            continue
        word = tokens[1].text if len(tokens) > 1 else "#"
        is_never = [token.text for token in tokens[2:]] == ["0"]
        if word in ("if", "ifdef", "ifndef"):
            branches.append(_Branch(body.open, is_hidden, needs))
            needs = (*needs, *_needed_macro(tokens))[:MAX_DEPTH]
            is_hidden = is_hidden or (word == "if" and is_never)
        elif word in ("elif", "else") and branches:
            body.go_back_to(branches[-1].open)
            is_hidden, needs = branches[-1].was_hidden or is_never, branches[-1].outer_needs
        elif word == "endif" and branches:
            _, is_hidden, needs = branches.pop()
        if not is_hidden and word in ("define", "if", "ifdef", "ifndef", "elif"):
            directives.append(Code(word))
            for token in tokens[2:]:
                directives[-1].append(token)
    return [body, *directives]

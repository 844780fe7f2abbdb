"""Prepares docstrings for the API reference: their formulas, and the types of their parameters."""

import inspect
import re

import declarations
from sphinx.application import Sphinx

FORMULA = r"(?<=\n\n)(?:    .*\n)+"  # an indented block after an empty line
PIECES = re.compile(
    r"(?P<kept>^ *>>> .*(?:\n.+)*|^\*{1,2}\w+(?= :|,|$)|``[^`]+``)"  # examples and literals
    r"|(?P<code>`[^`]+`)"
    r"|(?P<sign>[*|]|(?<=[^\W_])_(?!\w))",
    re.MULTILINE,
)


def _as_written(piece: re.Match[str]) -> str:
    if piece["code"]:
        is_in_a_word = piece.string[piece.end() : piece.end() + 1].isalnum()
        return rf"{piece[0]}\ " if is_in_a_word else piece[0]
    return piece["kept"] or rf"\{piece[0]}"


def protect_formulas(
    app: Sphinx, what: str, name: str, thing: object, options: object, lines: list[str]
) -> None:
    """A docstring is plain text with code in backticks, so |x| and a *= b are no mark-up."""
    text = "".join(f"{line}\n" for line in lines)
    if text.startswith("Alias for field number"):  # what a named tuple says of each field
        text = ""
    heading = re.search(r"^\w[\w ]*\n---", text, re.MULTILINE)
    end = heading.start() if heading else len(text)
    prose, *rest = re.split(f"({FORMULA})", text[:end])
    marked = PIECES.sub(_as_written, prose)
    for formula, prose in zip(rest[::2], rest[1::2], strict=True):
        continues = marked.rstrip("\n").rpartition("\n")[2].startswith("    ")
        marked += ("" if continues else "::\n\n") + formula + PIECES.sub(_as_written, prose)
    lines[:] = (marked + PIECES.sub(_as_written, text[end:])).split("\n")


def linked(type_text: str) -> str:
    """A type as reStructuredText, in which the names that the reference has are links."""

    def mark(word: re.Match[str]) -> str:
        if word[0].startswith('"'):
            return rf"\ ``{word[0]}``\ "
        if word[0][0].isupper() and word[0] != "None":
            return rf"\ :py:obj:`{word[0]} <.{word[0]}>`\ "
        return word[0]

    return re.sub(r'"[^"]*"|[\w.]+', mark, type_text.replace("*", r"\*"))


def _split_off_parameters(lines: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """The lines that describe each parameter, and all other lines."""
    described, others, description = {}, [], None
    for line in lines:
        if field := re.match(r":(?:param|keyword) ([^:]+):(.*)", line):
            description = described[field[1].replace("\\", "")] = [field[2]]
        elif description is not None and (not line or line.startswith(" ")):
            description.append(line)
        else:
            description = None
            others.append(line)
    return described, others


def add_types(
    app: Sphinx, what: str, name: str, thing: object, options: object, lines: list[str]
) -> None:
    """Give each parameter the type of its annotation, and an entry even if it has no description."""
    is_called = inspect.isroutine(thing) or (what == "class" and declarations.is_constructed(thing))
    if not is_called:
        return
    described, others = _split_off_parameters(lines)
    types = declarations.parameter_types(thing)
    fields = []
    for parameter in types | described:
        first, *more = described.get(parameter, [""])
        escaped = parameter.replace("*", r"\*")
        fields += [f":param {escaped}:{first}", *more]
        if parameter in types:
            fields.append(f":type {escaped}: {linked(types[parameter])}")
    returned = declarations.return_type(thing)
    if returned not in (None, "None"):
        fields.append(f":rtype: {linked(returned)}")
    is_typed_here = tuple(f":type {parameter}:" for parameter in types)
    others = [line for line in others if not line.startswith(is_typed_here)]
    later = (n for n, line in enumerate(others) if line.startswith((":returns", ":raises", ".. ")))
    at = next(later, len(others))
    lines[:] = [*others[:at], "", *fields, "", *others[at:]]


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("autodoc-process-docstring", protect_formulas, priority=400)  # napoleon's is 500
    app.connect("autodoc-process-docstring", add_types, priority=600)
    return {"parallel_read_safe": True}

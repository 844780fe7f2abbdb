"""Prepares docstrings for the API reference: their formulas, and their parameters."""

import inspect
import pkgutil
import re

import declarations
from sphinx.application import Sphinx
from sphinx.ext.napoleon import Config, NumpyDocstring

FORMULA = r"(?<=\n\n)(?:    .*\n)+"  # an indented block after an empty line
PIECES = re.compile(
    r"(?P<kept>^ *>>> .*(?:\n.+)*|``[^`]+``)"  # examples and literals
    r"|(?P<code>`[^`]+`)"
    r"|(?P<sign>[*|]|(?<=[^\W_])_(?!\w))",
    re.MULTILINE,
)


PARAMETER_LIST = re.compile(
    r"(?:^Parameters\n-+\n|share these parameters:\n\n)(.*?)(?=\n\n\S|\Z)", re.MULTILINE | re.DOTALL
)


def _as_written(piece: re.Match[str]) -> str:
    if piece["code"]:
        is_in_a_word = piece.string[piece.end() : piece.end() + 1].isalnum()
        return rf"{piece[0]}\ " if is_in_a_word else piece[0]
    return piece["kept"] or rf"\{piece[0]}"


def _with_formulas(lines: list[str]) -> list[str]:
    """A docstring is plain text with code in backticks, so |x| and a *= b are no mark-up."""
    text = "".join(f"{line}\n" for line in lines)
    if text.startswith(("Alias for field number", "Call self as a function")):  # Python wrote these
        text = ""
    heading = re.search(r"^\w[\w ]*\n---", text, re.MULTILINE)
    end = heading.start() if heading else len(text)
    prose, *rest = re.split(f"({FORMULA})", text[:end])
    marked = PIECES.sub(_as_written, prose)
    for formula, prose in zip(rest[::2], rest[1::2], strict=True):
        continues = marked.rstrip("\n").rpartition("\n")[2].startswith("    ")
        marked += ("" if continues else "::\n\n") + formula + PIECES.sub(_as_written, prose)
    return (marked + PIECES.sub(_as_written, text[end:])).split("\n")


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


def _shared_descriptions(name: str) -> dict[str, str]:
    """What the module and the class around `name` say of the parameters that their members share."""
    words, shared = name.split("."), {}
    for count in range(1, len(words)):
        owner = pkgutil.resolve_name(".".join(words[:count]))
        if inspect.ismodule(owner):
            shared = {}  # a package does not speak for its subpackages
        entries = "\n".join(PARAMETER_LIST.findall(inspect.getdoc(owner) or ""))
        for parameters, text in re.findall(r"^(\S.*)((?:\n    .+)+)", entries, re.MULTILINE):
            sentence = PIECES.sub(_as_written, " ".join(text.split()))
            shared |= dict.fromkeys(parameters.split(", "), sentence)
    return shared


def _description(parameter: str, shared: dict[str, str], parameters: dict[str, str]) -> str:
    array = parameter.removesuffix("_desc")
    if parameter not in shared and array != parameter and array in parameters:
        return f"The descriptor of `{array}`."
    return shared.get(parameter) or shared.get(array, "")


def _parameter_fields(name: str, thing: object, described: dict[str, list[str]]) -> list[str]:
    """Each parameter with the type of its annotation, and its own or its shared description."""
    types, shared = declarations.parameter_types(thing), _shared_descriptions(name)
    fields, first_with = [], {}
    keywords = next((f"See `{each}`." for each in described if each.startswith("**")), "")
    for parameter in types | described:
        own = described.get(parameter)
        text = "\n".join(own).strip() if own else _description(parameter, shared, types)
        if text and first_with.setdefault(text, parameter) != parameter:  # one text for several
            text = f"Described with `{first_with[text]}`."
        text = text or keywords or shared.get("**options", "")
        escaped = parameter.replace("*", r"\*")
        fields += f":param {escaped}: {text}".split("\n")
        if types.get(parameter):
            fields.append(f":type {escaped}: {linked(types[parameter])}")
    return fields


def _with_types(name: str, thing: object, lines: list[str]) -> list[str]:
    described, others = _split_off_parameters(lines)
    fields = _parameter_fields(name, thing, described)
    returned = declarations.return_type(thing)
    if returned not in (None, "None"):
        fields.append(f":rtype: {linked(returned)}")
    later = (n for n, line in enumerate(others) if line.startswith((":returns", ":raises", ".. ")))
    at = next(later, len(others))
    return [*others[:at], "", *fields, "", *others[at:]]


def prepare(
    app: Sphinx, what: str, name: str, thing: object, options: object, lines: list[str]
) -> None:
    lines[:] = _with_formulas(lines)
    if what in ("class", "function", "method"):
        lines[:] = NumpyDocstring(
            lines, Config(napoleon_use_ivar=True, napoleon_use_rtype=False)
        ).lines()
        if what != "class" or declarations.is_constructed(thing):
            lines[:] = _with_types(name, thing, lines)


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("autodoc-process-docstring", prepare)
    return {"parallel_read_safe": True}

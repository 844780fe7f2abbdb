"""Makes of a `.cu` file and its headers what NVRTC can compile: a kernel, and all that it refers to.

The rest becomes blanks, so each line keeps its number. Directives stay for NVRTC's own preprocessor.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cydnn._kernels import packing
from cydnn.ops._declarations import Declaration, Macro, Reader, Token, tokens_of, words_of
from cydnn.runtime import compiler
from cydnn.runtime.errors import ArgumentError

_INCLUDE = re.compile(r'\s*#\s*include\s*(?:"(?P<quoted>[^"\n]+)"|<(?P<angled>[^>\n]+)>)')
_DEFINE = re.compile(r"\s*#\s*define\s+(?P<name>\w+)(?:\((?P<parameters>[^)]*)\))?")
_ERROR = re.compile(r"\s*#\s*error\b")
_LINE = re.compile(r"[^\n]+")
_LINE_OF_MACRO = re.compile(r"[^\n]+(?=\\\n)|[^\n]+$")
_ON_DEVICE = {"__global__", "__device__", "__constant__", "__shared__", "__managed__"}
_NVIDIAS_NAMESPACES = {"cuda", "nvcuda", "wmma", "cooperative_groups", "cub"}
# They are empty here. libc.cuh and NVRTC have what a kernel can use of them.
_C_HEADERS = [
    f"{name}.h"
    for name in (
        *("assert", "ctype", "errno", "float", "inttypes", "limits", "math", "memory", "stdarg"),
        *("stdbool", "stddef", "stdint", "stdio", "stdlib", "string", "time", "unistd"),
    )
]
_FOR_THE_HOST = re.compile(
    r"cudnn|cublasXt|cusparse|cusolver|cufft|cufile|curand\.h|nccl|npp|nv(tx|Tools|ml|rtc|jpeg)"
    r"|cuda_?[pP]rofiler|cuda_\w+_interop|cuda_occupancy"
)
# The C++ headers that `std::` always has, since on the host they come with almost any other.
_STD_HEADERS = {"cmath", "limits", "type_traits", "utility"}
# Headers that hold host code, and the parts of them that kernels use.
_DEVICE_PARTS = {
    **{f"cublas{x}.h": ["cuda_fp16.h", "cuda_bf16.h", "cuComplex.h"] for x in ("", "_v2", "Lt")},
    "cub/cub.cuh": [
        *(f"cub/block/block_{x}.cuh" for x in ("load", "store", "reduce", "scan", "radix_sort")),
        *(f"cub/warp/warp_{x}.cuh" for x in ("reduce", "scan")),
    ],
}


class Unit(NamedTuple):
    """What to compile for the kernel `name`.

    `lacking` has the place and the name of each header in quotes that was not found; one that the
    preprocessor reaches leaves `lacking_mark` in the cubin. `skipped` are those in angle brackets.
    `unset` are the variables in constant memory that only the host's code would fill.
    """

    name: str
    source: str
    headers: tuple[tuple[str, str], ...]
    folders: tuple[str, ...]
    lacking: tuple[str, ...]
    skipped: tuple[str, ...]
    unset: tuple[str, ...]


def lacking_mark(number: int) -> str:
    """The symbol that stands for one of a unit's lacking headers."""
    return f"cydnn_lacks_{number}_"


class _File:
    def __init__(self, path: Path, number: int) -> None:
        self.path, self.alias = path, f"cydnn-header-{number}"
        try:
            if path.exists() and not path.is_file():
                raise ArgumentError(f"{path} is not a regular file")
            self.text = path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
        if "\0" in self.text:
            raise ArgumentError(f"{path} holds NUL bytes, so it is not source code in UTF-8")
        self.code, self.directives = tokens_of(self.text)
        self.declarations: list[Declaration] = []
        self.in_macros: list[Declaration] = []


class _Project:
    """A file and the headers of its own that it may include, in whichever branch of an `#if`."""

    def __init__(self, path: Path, include: Sequence[Path]) -> None:
        given = [x for x in include if (x / "vector_types.h").exists() or (x / "cuda/std").exists()]
        self.nvidias = [*map(str, given), *compiler.header_folders()]
        self.include = [folder for folder in include if folder not in given]
        self.files = [_File(path, 0)]
        self.by_path = {path.resolve(): self.files[0]}
        self.macros: dict[str, list[Macro]] = defaultdict(list)
        self.namespaces = set(_NVIDIAS_NAMESPACES)
        for file in self.files:  # which grows
            for directive in file.directives:
                self._learn(file, directive)
        self.macros = dict(self.macros)
        for file in self.files:
            self._read(file)
        self.on_device = self._with_macros_for(_ON_DEVICE)
        self.constant = self._with_macros_for({"const", "constexpr"})
        # A kernel's `int image` does not refer to the host's `struct image`.
        self.not_numbers = set[str]().union(*(x.names for x in self.declarations()))
        for declaration in self.declarations():
            is_class = declaration.kind == "type" and "enum" not in declaration.specifiers
            is_object = declaration.kind == "variable" and "string" in declaration.words
            if not (is_class or is_object):
                self.not_numbers -= declaration.names

    def _learn(self, file: _File, directive: Token) -> None:
        if include := _INCLUDE.match(directive.text):
            path = self.find(file, include)
            if path and path.resolve() not in self.by_path:
                self.files.append(_File(path, len(self.files)))
                self.by_path[path.resolve()] = self.files[-1]
        elif define := _DEFINE.match(directive.text):
            listed = define["parameters"]
            parameters = None if listed is None else tuple(re.findall(r"\w+", listed))
            body = tokens_of(file.text, directive.start + define.end(), directive.end)[0]
            self.macros[define["name"]].append(Macro(parameters, body))
            if "__global__" in directive.text:  # it may define a kernel's launcher too
                file.in_macros += Reader(body, {}).declarations()

    def _read(self, file: _File) -> None:
        reader = Reader(file.code, self.macros)
        file.declarations = list(reader.declarations())
        self.namespaces |= reader.namespaces

    def find(self, file: _File, include: re.Match[str]) -> Path | None:
        """The header of the project's own that an `#include` names."""
        folders = [file.path.parent, *self.include] if include["quoted"] else self.include
        paths = (folder / (include["quoted"] or include["angled"]) for folder in folders)
        return next((path for path in paths if path.is_file()), None)

    def _with_macros_for(self, words: set[str]) -> set[str]:
        """The words, and the macros that stand for one."""
        found = set(words)
        while more := {
            name
            for name, definitions in self.macros.items()
            if name not in found and any(x.text in found for each in definitions for x in each.body)
        }:
            found |= more
        return found

    def is_for_host(self, declaration: Declaration, is_member: bool = False) -> bool:
        """Whether no kernel could use it. What gives a class its layout is never the host's."""
        specifiers = declaration.specifiers
        if specifiers & self.on_device or "constexpr" in specifiers:
            return False
        if declaration.kind == "function":
            return not (is_member and specifiers & {"virtual", "default", "delete"})
        return declaration.kind == "variable" and not is_member and not specifiers & self.constant

    def declarations(self) -> Iterator[Declaration]:
        return (x for file in self.files for x in file.declarations if not self.is_for_host(x))

    def kernels(self) -> set[str]:
        """Each kernel's name, with its namespaces."""
        is_global = self._with_macros_for({"__global__"})
        return {
            "::".join([*declaration.namespaces, name])
            for declaration in self.declarations()
            if declaration.specifiers & is_global
            for name in declaration.names - self.macros.keys()
        }

    def _mentions(self, declaration: Declaration) -> set[str]:
        members = (x for x in declaration.members if not self.is_for_host(x, is_member=True))
        words = declaration.words - (declaration.numbers & self.not_numbers)
        return words.union(*map(self._mentions, members))

    def reached_from(self, roots: Iterable[str]) -> set[str]:
        """Every word that the roots lead to, through declarations and macros."""
        declaring = defaultdict(list)
        for declaration in self.declarations():
            for name in declaration.names:
                declaring[name].append(declaration)
        reached, pending = set(), set(roots)
        while pending:
            reached.add(word := pending.pop())
            for declaration in declaring[word]:
                pending |= self._mentions(declaration) - reached
            for macro in self.macros.get(word, ()):
                pending |= words_of(macro.body) - set(macro.parameters or ()) - reached
        return reached

    def unwanted(self, file: _File, reached: set[str]) -> Iterator[Declaration]:
        """The declarations of a file to leave out."""
        for declaration in file.declarations:
            if declaration.kind == "using namespace":
                # libcu++ has an `exp` of its own, so `using namespace std` would make it ambiguous.
                if declaration.names == {"std"} or not declaration.names <= self.namespaces | reached:
                    yield declaration
            elif self.is_for_host(declaration) or not declaration.names & reached:
                yield declaration
            else:
                yield from self._host_members(declaration)

    def _host_members(self, declaration: Declaration) -> Iterator[Declaration]:
        for member in declaration.members:
            if self.is_for_host(member, is_member=True):
                yield member
            else:
                yield from self._host_members(member)


class _Writer:
    """Writes a project's files for NVRTC, and notes the headers that it could not supply."""

    def __init__(self, project: _Project, reached: set[str]) -> None:
        self.project, self.reached = project, reached
        self.lacking: list[str] = []
        self.skipped: set[str] = set()
        self.std_headers = set(_STD_HEADERS)

    def text_of(self, file: _File) -> str:
        characters = list(file.text)
        unwanted = list(self.project.unwanted(file, self.reached))
        for declaration in unwanted:
            _blank(characters, file.text, declaration, _LINE)
        # A header that gives the kernel nothing has no say, whatever it thinks of the compiler.
        has_a_say = file is self.project.files[0] or self._contributes(file, unwanted)
        for directive in file.directives:
            if has_a_say or not _ERROR.match(directive.text):
                characters[directive.start : directive.end] = directive.text
            else:
                _blank(characters, file.text, directive, _LINE)
        for declaration in file.in_macros:
            if declaration.kind == "function" and self.project.is_for_host(declaration):
                _blank(characters, file.text, declaration, _LINE_OF_MACRO)
        for directive in reversed(file.directives):
            if include := _INCLUDE.match(directive.text):
                line = self._included(file, directive, include)
                characters[directive.start : directive.start + include.end()] = line
        quoted = re.sub(r'["\\]', r"\\\g<0>", re.sub(r"[^\S ]", " ", str(file.path)))
        return f'#line 1 "{quoted}"\n' + re.sub(r"(?m)^ +$", "", "".join(characters)) + "\n\n"

    def _contributes(self, file: _File, unwanted: list[Declaration]) -> bool:
        left_out = set(map(id, unwanted))
        defines = (_DEFINE.match(directive.text) for directive in file.directives)
        return any(x and x["name"] in self.reached for x in defines) or any(
            id(x) not in left_out and x.kind != "using namespace" for x in file.declarations
        )

    def _included(self, file: _File, directive: Token, include: re.Match[str]) -> str:
        """What stands in place of an `#include`."""
        name = include["quoted"] or include["angled"]
        if path := self.project.find(file, include):
            return f'#include "{self.project.by_path[path.resolve()].alias}"'
        library = name.partition("/")[0]
        is_unused = library in ("cub", "thrust") and library not in self.reached
        if is_unused or name in _C_HEADERS or _FOR_THE_HOST.match(name):
            return ""
        if name in _DEVICE_PARTS:
            return f"#include <cydnn/{name}>"
        if self._is_nvidias(name):
            return f"#include <{name}>"
        if self._is_nvidias(f"cuda/std/{name}"):
            self.std_headers.add(name)
        elif include["quoted"]:
            line = file.text.count("\n", 0, directive.start) + 1
            self.lacking.append(f'"{name}" of {file.path}({line})')
            return f"#define {lacking_mark(len(self.lacking) - 1).upper()}"
        else:
            self.skipped.add(f"<{name}>")
        return ""

    def _is_nvidias(self, name: str) -> bool:
        return any(Path(folder, name).is_file() for folder in self.project.nvidias)

    def prelude(self) -> str:
        lines = [packing.text_of("libc.cuh")]
        if self.reached & {"std", "numeric_limits"}:
            if self._is_nvidias("cuda/std/algorithm"):
                self.std_headers.add("algorithm")
            else:  # an older libcu++
                lines.append("namespace std { using ::max; using ::min; }")
            lines += [f"#include <cuda/std/{name}>" for name in sorted(self.std_headers)]
            lines.append("namespace std { using namespace ::cuda::std; }")
        if any(x.kind == "using namespace" and "std" in x.names for x in self.project.declarations()):
            lines += [f"using std::{name};" for name in self.reached & {"numeric_limits"}]
        return "\n".join([*lines, ""])

    def marks(self) -> str:
        marks = map(lacking_mark, range(len(self.lacking)))
        return "".join(f"#ifdef {x.upper()}\n__device__ char {x};\n#endif\n" for x in marks)


def _blank(characters: list[str], text: str, span: Declaration | Token, lines: re.Pattern[str]) -> None:
    for line in lines.finditer(text, span.start, span.end):
        characters[line.start() : line.end()] = " " * len(line[0])


def _qualified(name: str, project: _Project) -> str:
    """The name with its namespaces, which a caller may leave out if no other kernel has that name."""
    plain = re.fullmatch(r"([\w:]+)\s*(<.*>)?", name, re.DOTALL)
    kernels = project.kernels()
    if not plain or plain[1].lstrip(":") in kernels or plain[1] in project.macros:
        return name
    matches = sorted(kernel for kernel in kernels if kernel.endswith(f"::{plain[1]}"))
    if len(matches) > 1:
        raise ArgumentError(f"{name} may be {' or '.join(matches)}")
    if not matches and not any(plain[1].split("::")[-1] in x.names for x in project.declarations()):
        listed = ", ".join(sorted(kernels)) or "none"
        raise ArgumentError(f"{project.files[0].path} has no kernel {plain[1]}; it has {listed}")
    return matches[0] + (plain[2] or "") if matches else name


def unit_of(path: Path, name: str, include: Sequence[Path], options: Sequence[str]) -> Unit:
    """Read a file and its headers, and keep what the kernel `name` needs."""
    project = _Project(path, include)
    name = _qualified(name, project)
    defined = [option.partition("=")[2] for option in options if option.startswith("-D")]
    reached = project.reached_from(["operator", *re.findall(r"\w+", " ".join([name, *defined]))])
    writer = _Writer(project, reached)
    headers = {file.alias: writer.text_of(file) for file in project.files}
    headers |= dict.fromkeys(_C_HEADERS, "")
    for whole, parts in _DEVICE_PARTS.items():
        headers[f"cydnn/{whole}"] = "".join(f"#include <{part}>\n" for part in parts)
    unset = {
        variable
        for declaration in project.declarations()
        if "__constant__" in declaration.specifiers and not declaration.has_value
        for variable in declaration.names & reached
    }
    return Unit(
        name,
        writer.prelude() + headers[project.files[0].alias] + writer.marks(),
        tuple(headers.items()),
        tuple(project.nvidias),
        tuple(writer.lacking),
        tuple(sorted(writer.skipped)),
        tuple(sorted(unset)),
    )

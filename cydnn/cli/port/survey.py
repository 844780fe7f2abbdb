"""Gathers a program's names, kernels and traps from its files, and leaves out its own names."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from cydnn.cli.port import nvidia, tokens
from cydnn.cli.port.catalog import Entry, Verdict, entry
from cydnn.cli.port.functions import Kernel, functions_in, kernels_among, name_before
from cydnn.cli.port.includes import Includes
from cydnn.cli.port.tokens import Code
from cydnn.cli.port.traps import Trap, if_given_a_status, scalars_by_address, takers, tested_statuses

# A name after any other word is being declared.
_BEFORE_A_USE = re.compile(
    r"return|case|else|do|sizeof|new|delete|throw|typedef|const|constexpr|static|extern|inline|volatile"
    r"|mutable|virtual|friend|typename|struct|enum|union|class|namespace|using|defined|and|or|not"
)
_AFTER_A_VARIABLE = {"=", ";", ",", ")", "[", "{"}
IN_DEVICE_CODE = Entry(Verdict.WORKS, "of device code, which stays CUDA")


class Place(NamedTuple):
    """A line of a file."""

    file: str
    line: int


class Use(NamedTuple):
    """A name of NVIDIA's, what becomes of it, and each line that has it."""

    name: str
    library: str
    entry: Entry
    places: list[Place]


@dataclass
class Survey:
    """What is known of a program so far."""

    files: list[str] = field(default_factory=list)
    includes: Includes = field(default_factory=Includes)
    unread: list[tuple[str, str]] = field(default_factory=list)  # each path, and why
    kernels: list[Kernel] = field(default_factory=list)
    _traps: dict[str, list[Trap]] = field(default_factory=dict)  # by file
    # A macro may be defined in one file, and given a call's status in another.
    _macro_traps: list[tuple[str, str, Trap]] = field(default_factory=list)  # with its name and file
    _takers: set[str] = field(default_factory=set)
    _signatures: dict[tuple[str, str], set[str]] = field(default_factory=lambda: defaultdict(set))
    _launches: dict[str, list[Place]] = field(default_factory=lambda: defaultdict(list))
    _places: dict[str, set[Place]] = field(default_factory=lambda: defaultdict(set))
    _on_host: set[str] = field(default_factory=set)
    _in_code: set[str] = field(default_factory=set)  # and not only in the conditions of directives
    _own: set[str] = field(default_factory=set)

    def add(self, file: str, text: str) -> None:
        """Take in one file. If it is past a limit, this raises and nothing of it is kept."""
        clock = tokens.Clock()
        matters = nvidia.may_be_used_in(text) or "__global__" in text or "<<<" in text
        pieces = tokens.read(text, clock) if matters else []
        functions = [list(functions_in(code)) for code in pieces]
        found: list[Trap] = []
        in_macros: list[tuple[str, str, Trap]] = []
        kernels: list[Kernel] = []
        for code, defined in zip(pieces, functions, strict=True):
            found += tested_statuses(code, defined, clock)
            found += scalars_by_address(code, clock)
            in_macros += [(code[0].text, file, trap) for trap in if_given_a_status(code, clock)]
            kernels += kernels_among(defined, code, file, clock)

        self.files.append(file)
        self.kernels += kernels
        self.includes.add(file, text)
        for kernel in kernels:
            self._signatures[file, kernel.name].add(kernel.signature)
        self._traps[file] = found
        self._macro_traps += in_macros
        self._takers.update(name for code in pieces for name in takers(code))
        variables = {name for code in pieces for name in _variables(code)}
        for code, defined in zip(pieces, functions, strict=True):
            on_device = {at for x in defined if x.is_device_code for at in (*x.head, *x.body)}
            self._add_names(file, code, on_device, variables)

    def _add_names(self, file: str, code: Code, on_device: set[int], variables: set[str]) -> None:
        for at, token in enumerate(code.tokens):
            name, place = token.text, Place(file, token.line)
            if name == "<<<":
                self._launches[code[name_before(code, at)].text].append(place)
            if not token.is_name or not nvidia.library_of(name):
                continue
            before, after = code[at - 1].text, code[at + 1].text
            if name in variables or _is_declared(code, at):
                self._own.add(name)
            elif before not in (".", "->", "##"):
                spelling = f"{name}##" if after == "##" else name
                self._places[spelling].add(place)
                if at not in on_device:
                    self._on_host.add(name)
                if code.directive in ("", "define"):
                    self._in_code.add(name)
            if before == "::" and code[at - 2].is_name and not nvidia.library_of(code[at - 2].text):
                self._own.add(name)

    def traps(self) -> list[tuple[str, Trap]]:
        """Each trap with its file, in the order of the files and their lines."""
        by_file = {file: list(found) for file, found in self._traps.items()}
        for macro, file, trap in self._macro_traps:
            if macro in self._takers:
                by_file[file].append(trap)
        return [
            (file, trap)
            for file, found in by_file.items()
            for trap in sorted(found, key=lambda trap: trap.line)
        ]

    def is_overloaded(self, kernel: Kernel) -> bool:
        """Whether its file has a kernel of the same name with other parameters."""
        return len(self._signatures[kernel.file, kernel.name]) > 1

    def launches(self) -> dict[Kernel, list[Place]]:
        """Each launch, under the first kernel of its name in its own file, or else in any file."""
        first: dict[tuple[str, str | None], Kernel] = {}
        for kernel in self.kernels:
            name = kernel.name.partition("<")[0].rpartition("::")[2]
            first.setdefault((name, kernel.file), kernel)
            first.setdefault((name, None), kernel)
        launches = defaultdict(list)
        for name, places in self._launches.items():
            for place in places:
                if launched := first.get((name, place.file)) or first.get((name, None)):
                    launches[launched].append(place)
        return launches

    def uses(self) -> list[Use]:
        """Each name that is not the program's own, by verdict and then by name."""
        uses = []
        for name, places in self._places.items():
            found = entry(name)
            is_own = name in self._own or name.removesuffix("##") not in self._in_code
            if found.verdict == Verdict.UNKNOWN and is_own:
                continue
            is_device_api = name.startswith("curandState") or (
                name.partition("_")[0] == "curand" and nvidia.declares(name)
            )
            is_lacking = found.verdict == Verdict.MISSING
            if is_device_api or (is_lacking and name not in self._on_host):
                found = IN_DEVICE_CODE
            uses.append(Use(name, str(nvidia.library_of(name)), found, sorted(places)))
        return sorted(uses, key=lambda use: (list(Verdict).index(use.entry.verdict), use.name))


def _follows_a_type(code: Code, at: int) -> bool:
    follows_macro_name = code.directive == "define" and at == 1
    return (
        code[at - 1].is_name
        and not _BEFORE_A_USE.fullmatch(code[at - 1].text)
        and not follows_macro_name
    )


def _variables(code: Code) -> set[str]:
    """The variables that are surely declared. They hide names of NVIDIA's, such as `cudaError`."""
    return {
        token.text
        for at, token in enumerate(code.tokens)
        if nvidia.library_of(token.text)
        and code.directive == ""
        and _follows_a_type(code, at)
        and code[at + 1].text in _AFTER_A_VARIABLE
    }


def _is_declared(code: Code, at: int) -> bool:
    """Whether the name at `at` is being given to a macro, function, variable, type or enumerator."""
    if at == 0 and code.directive == "define":
        return True
    if entry(code[at].text).verdict != Verdict.UNKNOWN:
        return False  # `a * CUDNN_DIM_MAX;` looks like a declaration, and is a use
    before, after = code[at - 1].text, code[at + 1].text
    if before in ("struct", "class", "enum", "union", "namespace", "using"):
        return after in ("{", ":", ";", "=")
    if before in ("*", "&", ">", "}") and (
        code[at - 2].is_name or code[at - 2].text in ("*", ">", ";")
    ):
        return after in _AFTER_A_VARIABLE or (after == "(" and before != "}")
    opener = code[at].parent
    is_in_enum = code[opener].text == "{" and any(code[opener - n].text == "enum" for n in range(1, 6))
    is_parameter = code.directive == "define" and opener == 1
    return (
        _follows_a_type(code, at)
        or after == "="
        or is_parameter
        or (is_in_enum and before in ("{", ","))
    )

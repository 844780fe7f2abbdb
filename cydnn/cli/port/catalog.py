"""What `cydnn.capi` does with a C name. All of it is read from `capi`, and none is listed here."""

from __future__ import annotations

import ast
import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import cache, lru_cache
from pathlib import Path

from cydnn import capi
from cydnn.cli.port import nvidia

STATUS_TYPE = re.compile(r"cu[a-z]+Status(_t)?|cudaError(_t)?")
_SCALAR = re.compile(r"(alpha|beta)(?!Type)(\d|[A-Z]\w*)?|valuePtr|paddingFill")


class Verdict(StrEnum):
    """What a porter has to do about a name, the most work first."""

    MISSING = "missing"
    REPLACED = "replaced"
    CHANGES = "changes"
    WORKS = "works"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Entry:
    """A name's verdict, with its form in Python or what takes its place."""

    verdict: Verdict
    python: str = ""
    drops_status: bool = False  # C returns a status, and Python does not
    gives_status: bool = False  # Python returns a status
    returns: str = "None"
    scalars: tuple[tuple[int, str], ...] = ()  # the position and name of each that C takes by address


@lru_cache(maxsize=4096)
def entry(name: str) -> Entry:
    """The entry of a name that looks like one of NVIDIA's."""
    try:
        value = getattr(capi, name)
    except AttributeError as error:
        return _absent(name, str(error))
    if inspect.ismodule(value):  # a program's namespace `cudnn` is not our module
        return Entry(Verdict.UNKNOWN)
    if not inspect.isroutine(value):
        return Entry(Verdict.WORKS)
    signature = _signature(value)
    if _type(signature.return_annotation) == "NoReturn":
        advice = (value.__doc__ or "").removeprefix(f"{name} was ").removesuffix(".")
        return Entry(Verdict.REPLACED, advice, drops_status=True)
    return _function(name, value, signature)


def _absent(name: str, message: str) -> Entry:
    if name == "cudnn_frontend":  # the namespace of NVIDIA's C++ library for graphs
        return Entry(Verdict.REPLACED, "cydnn.graph")
    advice = message.partition(f"has no attribute {name!r}. ")[2]
    if advice and nvidia.is_of_another_library(name):
        return Entry(Verdict.REPLACED, advice)
    if nvidia.declares(name):
        return Entry(Verdict.MISSING, nvidia.binding_of(name))
    return Entry(Verdict.UNKNOWN)


def _function(name: str, function: Callable[..., object], signature: inspect.Signature) -> Entry:
    types = {key: _type(parameter.annotation) for key, parameter in signature.parameters.items()}
    returns = _type(signature.return_annotation)
    scalars = tuple(
        (position, key)
        for position, key in enumerate(types)
        if _SCALAR.fullmatch(key) or "Sequence[float]" in types[key]
    )
    outputs = re.search(r"\n\nReturns (\w+(?:, \w+)*)[.;]", function.__doc__ or "")
    gives_status = bool(STATUS_TYPE.fullmatch(returns))
    if ".generated." in function.__module__ or name.isupper():
        returns_as_in_c = returns != "None" and not outputs
    else:  # of those written by hand, the calls that put a status into words or fetch the last one
        takes_status = list(types) in (["error"], ["status"])
        returns_as_in_c = (returns == "str" and takes_status) or (gives_status and not types)

    bare = [
        parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()
    ]
    python = f"{name}{inspect.Signature(bare)}"
    if outputs:
        python = f"{outputs[1]} = {python}"
    elif returns != "None":
        python += f" -> {returns}"
    takes_any_value = "object" in types.values()  # a setter, to which C gives the value's address
    changes = bool(scalars) or takes_any_value or (returns != "None" and not returns_as_in_c)
    verdict = Verdict.CHANGES if changes else Verdict.WORKS
    return Entry(verdict, python, not returns_as_in_c, gives_status, returns, scalars)


def _type(annotation: object) -> str:
    """A type's text, without the names of modules."""
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"\b(\w+\.)+", "", text)


def _signature(function: Callable[..., object]) -> inspect.Signature:
    """A function's signature with its types, which for a compiled one are in its module's stub."""
    signature = inspect.signature(function)
    if inspect.isfunction(function):
        return signature
    stub = _stubs(function.__module__)[function.__name__]
    types = {x.arg: ast.unparse(x.annotation) for x in stub.args.args if x.annotation}
    typed = [x.replace(annotation=types.get(x.name, "")) for x in signature.parameters.values()]
    return inspect.Signature(typed, return_annotation=stub.returns and ast.unparse(stub.returns))


@cache
def _stubs(module: str) -> dict[str, ast.FunctionDef]:
    path = Path(str(sys.modules[module].__file__)).with_name(f"{module.rpartition('.')[2]}.pyi")
    body = ast.parse(path.read_bytes()).body
    return {node.name: node for node in body if isinstance(node, ast.FunctionDef)}

"""Reads the declarations of the installed headers of NVIDIA's libraries."""

import operator
import re
from functools import cache
from pathlib import Path

import pytest

from cydnn import LibraryError
from cydnn.runtime import libraries

# Each library's headers. The first must be there; library_types.h comes with the CUDA runtime.
FILES = {
    "cudnn": ["cudnn_graph*.h"],
    "cublas": ["cublas_api.h", "cublas_v2.h", "cublasLt.h", "library_types.h"],
    "cusparse": ["cusparse.h"],
    "cusolver": ["cusolverDn.h", "cusolver_common.h"],
    "nccl": ["nccl.h"],
    "curand": ["curand.h"],
    "cudart": ["driver_types.h", "cuda_runtime_api.h"],
}


def installed(name):
    """A library. The test skips without one that is an extra."""
    try:
        return libraries.load(name)
    except LibraryError as error:
        if name in ("cudnn", "cublas"):
            raise
        pytest.skip(str(error))


def folder(name="cudnn"):
    library = Path(installed(name).path)
    for place in (library.parents[1] / "include", Path("/usr/include/x86_64-linux-gnu")):
        if list(place.glob(FILES[name][0])):
            return place
    pytest.skip(f"no headers beside {library}")


@cache
def text(library="cudnn"):
    paths = [
        path for path in sorted(folder().glob("cudnn*.h")) if not re.search(r"_v\d+\.h", path.name)
    ]
    if library != "cudnn":
        paths = [path for name in FILES[library] for path in folder(library).glob(name)]
    joined = "\n".join(path.read_text() for path in paths or folder().glob("cudnn*.h"))
    bare = re.sub(r"/\*.*?\*/|//[^\n]*", " ", joined, flags=re.S)
    return re.sub(r"\bCU[A-Z]+_DEPRECATED\w*(\([^)]*\))?", " ", bare)


def declarator(declaration):
    """`const int dimA[]` as ("int*", "dimA")."""
    words = re.sub(r"\bconst\b", " ", declaration)
    c_type, name, brackets = re.fullmatch(r"\s*(.*?)(\w+)\s*(\[.*\])?\s*", words, re.S).groups()
    c_type = " ".join(re.sub(r"(unsigned|long) int", r"\1", c_type).split()).replace(" *", "*")
    return c_type + "*" * bool(brackets), name


@cache
def functions(library="cudnn"):
    """For each name, the return type and the (type, name) of each parameter."""
    found = {}
    marker = rf"(?:\b{library.upper()}(?:WIN)?API\s+)?"
    pattern = rf"\b(?!return)(\w+(?:\s*\*)?)\s*{marker}\b({library}\w+)\s*\(([^)]*)\)\s*;"
    for returns, name, inside in re.findall(pattern, text(library)):
        parameters = [] if inside.strip() in ("", "void") else inside.split(",")
        found[name] = returns.replace(" ", ""), [declarator(p) for p in parameters]
    return found


@cache
def enums(library="cudnn"):
    """For each enum, the value of each member."""
    found, known = {}, {}
    declared = re.findall(r"typedef\s+enum\s*\w*\s*\{(.*?)\}\s*(\w+)", text(library), re.S)
    tagged = re.findall(r"^enum\s+(?:__\w+\s+)?(\w+)\s*\{(.*?)\}", text(library), re.S | re.M)
    declared += [(body, tag + end) for tag, body in tagged for end in ("", "_t") if library != "cudnn"]
    for body, name in declared:
        members, value = found.setdefault(name, {}), -1
        for item in filter(str.strip, re.sub(r"#.*", "", body).split(",")):
            member, _, given = map(str.strip, item.partition("="))
            if union := re.fullmatch(r"\(?(\w+) \| (\w+)\)?", given):
                given = str(operator.or_(*(known.get(part) or int(part) for part in union.groups())))
            if given not in known and not re.fullmatch(r"(-?\d\w*)?", given):  # a formula or a macro
                continue
            value = known.get(given) if given else value + 1
            members[member] = known[member] = value = (
                int(given.rstrip("U"), 0) if value is None else value
            )
    return found


@cache
def structs(library="cudnn"):
    """For each struct, the type, name and array length of each field."""
    found = {}
    for body, name in re.findall(r"typedef\s+struct\s*\w*\s*\{(.*?)\}\s*(\w+)", text(library), re.S):
        fields = found[name] = []
        for field in filter(str.strip, body.split(";")):
            length = re.search(r"\[(\d+)\]", field)
            fields.append((*declarator(re.sub(r"\[.*\]", "", field)), length and int(length[1])))
    return found


@cache
def constants():
    """The macros that are plain numbers, or shifts of them."""
    found = {}
    for name, value in re.findall(r"#\s*define\s+(CUDNN_\w+)[ \t]+(\S.*)", text()):
        if shift := re.fullmatch(r"\((\d+)U? << (\w+)\)", value.strip()):
            members = {member: value for enum in enums().values() for member, value in enum.items()}
            found[name] = int(shift[1]) << int(members.get(shift[2], shift[2]))
        elif re.fullmatch(r"[\d.e-]+", value.strip()):
            found[name] = float(value)
    return found

"""Holds the tables against the installed headers. What they lack is a warning, not a failure."""

import importlib
import re
import warnings

import pytest

import cydnn
from cydnn import capi
from cydnn._calls.manual import lt
from cydnn.runtime import libraries
from generator.model import LIBRARIES, PUBLIC
from support import headers, tables

API = tables()
VERSION_MACROS = "_MAJOR", "_MINOR", "_PATCH", "_PATCHLEVEL", "_NUMBER", "_VERSION"
RETURNS = {"size_t": "size_t", "str": "char*", "None": "void"}


def agrees(ours, theirs):
    """A buffer on the device may point to any type, and a descriptor may be a constant one."""
    theirs = theirs.replace("cusparseConst", "cusparse").replace("cudaDataType_t", "cudaDataType")
    ours = ours.replace("cudaDataType_t", "cudaDataType")
    return ours == theirs or (ours == "*" and theirs.endswith("*"))


@pytest.mark.parametrize("function", tables(None).functions, ids=lambda function: function.name)
def test_prototype_is_the_headers(function):
    if function.since > cydnn.cudnn_version():
        assert function.name not in headers.functions()
        return
    returns, parameters = headers.functions(function.library)[function.name + function.suffix]
    assert RETURNS.get(function.returns, LIBRARIES[function.library]) == returns
    assert [p.name.rstrip("_") for p in function.parameters] == [name for _, name in parameters]
    pairs = zip(function.parameters, parameters, strict=True)
    assert [(p.c_type, c_type) for p, (c_type, _) in pairs if not agrees(p.c_type, c_type)] == []


@pytest.mark.parametrize(("library", "least"), [("cudnn", 690), ("cublas", 160)])
def test_enum_values_are_the_headers(library, least):
    compared = 0
    for name, members in headers.enums(library).items():
        ours = getattr(capi, name).__members__ if hasattr(capi, name) else {}
        for member in members.keys() & ours.keys():
            if not (
                member.endswith(("_COUNT", "_COUNTS")) and members[member] == max(members.values())
            ):
                assert ours[member] == members[member], member
                assert getattr(capi, member) is ours[member]
                compared += 1
    assert compared > least


@pytest.mark.parametrize("library", sorted(LIBRARIES.keys() - PUBLIC))
def test_a_private_librarys_enums_and_symbols_are_the_installed_ones(library):
    module = importlib.import_module(f"cydnn._calls.generated.{library}")
    assert tables(library).members()
    theirs = {
        member: headers.enums(library).get(enum.c_name, {}).get(member)
        for member, enum in tables(library).members().items()
    }
    # The tables follow the newest CUDA, and each release adds to the runtime's errors.
    if libraries.cudnn_cuda() < 13 or library == "cudart":
        known = {member: value for member, value in theirs.items() if value is not None}
        assert len(known) > 0.8 * len(theirs)
        theirs = known
    assert {member: getattr(module, member) for member in theirs} == theirs
    for function in tables(library).functions:
        assert hasattr(headers.installed(library).dll, function.name), function.name


@pytest.mark.parametrize("struct", API.of_sort("struct"), ids=lambda struct: struct.c_name)
def test_struct_layout_is_the_headers(struct):
    ours = [(item.c_name, name, length) for name, (item, length) in struct.fields.items()]
    if struct.c_name not in headers.structs() and cydnn.cudnn_version() < capi.CUDNN_VERSION:
        pytest.skip("the struct is newer than the installed cuDNN")
    pointers = {"cudaStream_t", *(opaque.c_name for opaque in API.of_sort("opaque"))}
    assert ours == [
        ("void*" if c_type in pointers and mine[0] == "void*" else c_type, name, length)
        for mine, (c_type, name, length) in zip(ours, headers.structs()[struct.c_name], strict=True)
    ]


def test_cublas_lt_has_each_member_of_our_enums_and_the_structs_that_we_unpack():
    for member, enum in tables("cublas").members().items():
        if enum.family == "lt" and capi.cublasLtGetVersion() >= 130000:
            assert member in headers.enums("cublas")[enum.c_name]
    structs = headers.structs("cublas")
    assert structs["cublasLtMatmulAlgo_t"] == [("uint64_t", "data", lt.ALGO_BYTES // 8)]
    formats = {
        "cublasLtMatmulAlgo_t": f"{lt.ALGO_BYTES}s",
        "size_t": "Q",
        "float": "f",
        "cublasStatus_t": "i",
    }
    *fields, reserved = structs["cublasLtMatmulHeuristicResult_t"]
    assert reserved == ("int", "reserved", 4)
    assert lt.RESULT.format == "".join(formats[c_type] for c_type, _, _ in fields) + "16x"
    assert capi.cublasLtMatmulHeuristicResult_t._fields == tuple(name for _, name, _ in fields)


def test_a_cublas_name_stands_for_the_symbol_that_its_macro_names():
    macros = dict(re.findall(r"#define (cublas\w+) (cublas\w+)", headers.text("cublas")))
    for function in tables("cublas").functions:
        symbol = macros.get(function.name, function.name)
        assert symbol == function.name + function.suffix
        assert getattr(capi, symbol) is getattr(capi, function.name)
        assert hasattr(libraries.load("cublas").dll, symbol)


def test_constants_are_the_headers():
    shared = API.constants.keys() & headers.constants().keys()
    if cydnn.cudnn_version() != capi.CUDNN_VERSION:
        shared = {name for name in shared if not name.endswith(VERSION_MACROS)}
    assert "CUDNN_DIM_MAX" in shared
    assert {name: API.constants[name] for name in shared} == {n: headers.constants()[n] for n in shared}


def test_what_the_tables_lack_is_listed():
    members = [member for enum in headers.enums().values() for member in enum]
    names = [*headers.functions(), *headers.enums(), *members, *headers.structs()]
    names += [name for name in headers.constants() if not name.endswith(VERSION_MACROS)]
    assert len(headers.functions()) >= 218
    lacking = [name for name in names if not hasattr(capi, name)]
    if lacking:
        warnings.warn(f"cuDNN {cydnn.cudnn_version()} also has: {' '.join(lacking)}", stacklevel=1)

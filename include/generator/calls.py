"""Writes the checked Cython function for each table entry. `cydnn._calls.call` does the work."""

from __future__ import annotations

import ast

from generator.model import NUMBERS, Function, Parameter, Type

_HEAD = """\
from libc.limits cimport INT_MAX, INT_MIN, LLONG_MAX, LLONG_MIN, UINT_MAX, ULLONG_MAX
from libc.stdint cimport int32_t, int64_t, uint32_t

from cydnn._calls.call cimport ANY, DESTROY, GET, SET, UPDATE, USE, Call, begin
from cydnn._calls.functions cimport Function
from cydnn._calls.resources cimport Kind

from cydnn._calls.generated import kinds, types
from cydnn._calls.marshal import as_member
"""

_BLAS_HEAD = "from libc.stdint cimport uint64_t\n\nfrom cydnn._calls cimport blas\n"

# Arguments are converted in this order, so that each can depend on those before it.
_ORDER = (
    "handle",
    "stream",
    "number",
    "enum",
    "descriptor",
    "array",
    "scalar",
    "value",
    "moded",
    "buffer",
)
_RETURNS = {"status": "int", "size_t": "size_t", "str": "const char*", "None": "void"}


def module(functions: list[Function]) -> str:
    """The source of one family's module."""
    used = {p.type.name: p.type for f in functions for p in f.parameters + f.slots if p.type}
    passed = {p.type.name: p.type for f in functions for p in f.inputs if p.fields and p.type}
    lines = [_HEAD + "from cydnn._calls.structs import fields_of\n" * bool(passed)]
    lines += [_BLAS_HEAD] * (functions[0].library == "cublas")
    for name, struct in passed.items():
        lines.append(f"cdef struct struct_{name}:")
        lines += [f"    {_scalar_type(item)} {key}" for key, (item, _) in struct.fields.items()]
    for name, declared in used.items():
        if declared.sort == "opaque":
            lines.append(f"cdef Kind kind_{name} = kinds.{name}")
        elif declared.sort != "number":
            lines.append(f"cdef object type_{name} = types.{declared.c_name}")
    first = {f.entry: f for f in reversed(functions)}
    for function in functions:
        lines += ["", *_function(function, first[function.entry] is function)]
    return "\n".join(lines) + "\n"


def docstring(function: Function) -> str:
    """The table's words, then what comes back."""
    text = function.doc
    if function.outputs:
        text += f"\n\nReturns {', '.join(p.name for p in function.outputs)}."
    if names := ", ".join(p.name for p in function.answers):
        text += f"\n\nReturns {names}; or in device pointer mode None, and they are arrays to write."
    if function.since > 90000:
        text += f"\n\nNeeds cuDNN {function.since // 10000}.{function.since // 100 % 100}."
    return repr(text)


def _function(f: Function, is_first: bool) -> list[str]:
    """The variants of an entry share one body, which comes with the first."""
    names = "".join(f"{p.name}{'=None' * f.may_leave_out(p)}, " for p in f.inputs)
    slots = "".join(f"{_unpacked(f, p)}, " for p in f.inputs)
    signature = ", ".join(_c_type(p) for p in f.parameters)
    keeps = tuple((f[p.holder].position, p.position) for p in f.inputs if p.holder)
    lines = [
        f"ctypedef {_RETURNS[f.returns]} (*{f.name}_t)({signature}) noexcept nogil",
        f"cdef Function _{f.name} = Function({f.name!r}, {f.family!r}, "
        f"{tuple(p.label for p in f.slots)}, {f.since}, {f.part!r}, {'check' in f.hooks}, "
        f"{'contents' in f.hooks}, {keeps}, {f.suffix!r})",
    ]
    if f.entry and is_first:
        lines.append(f"cdef object {f.entry}(Function function, tuple arguments):")
        lines += [f"    {line}" for line in _body(f, "function, arguments")]
    arguments = f"_{f.name}, ({slots})"
    body = [f"return {f.entry}({arguments})"] if f.entry else _body(f, arguments)
    return [*lines, f"def {f.name}({names}):", *(f"    {line}" for line in (docstring(f), *body))]


def _body(f: Function, arguments: str) -> list[str]:
    body = [f"cdef Call _c = begin({arguments})"]
    for p in sorted(f.slots, key=lambda p: _ORDER.index(p.role)):
        body.append(f"cdef {_c_type(p)} c_{p.name} = {_convert(f, p)}")
    for p in f.inputs:
        body += _packed(p)
        if p.follows:
            body.append(f"c_{p.name} = _c.follow({p.position}, {f[p.follows].position})")
        body += [f"_c.apart({p.position}, {f[other].position})" for other in p.apart]
    body += [_reserve(f, p) for p in f.parameters if not p.is_input]

    destroyed = [p for p in f.inputs if p.mode == "Destroy"]
    return body + ([f"_c.destroy({destroyed[0].position})"] if destroyed else _invoke(f))


def _unpacked(f: Function, p: Parameter) -> str:
    """An argument, or a struct's fields."""
    if not (p.fields and p.type):
        return p.name
    return f"*fields_of({p.name}, type_{p.type.name}, '{f.name}: {p.name}')"


def _packed(p: Parameter) -> list[str]:
    """For a struct, the lines that build it from its converted fields."""
    if not (p.fields and p.type):
        return []
    struct, values = f"struct_{p.type.name}", ", ".join(f"c_{item.name}" for item in p.fields)
    return [f"cdef {struct} s_{p.name} = {struct}({values})", f"cdef void* c_{p.name} = &s_{p.name}"]


def _invoke(f: Function) -> list[str]:
    arguments = ", ".join(
        f"c_{p.name}" if p.is_input or p.bound else f"&c_{p.name}" for p in f.parameters
    )
    call = f"(<{f.name}_t> _c.address)({arguments})"
    results = [_result(f, p) for p in f.outputs]
    emulated, result = "_c.emulate()", "".join(results) or "None"
    if f.answers:
        result = f"blas.answers(_c, {tuple(p.position for p in f.answers)})"
        emulated = f"(_c.emulate(), {result})[1]"
    elif f.result_type:
        emulated = f"types.{f.result_type}(*{emulated})"
        result = f"types.{f.result_type}({', '.join(results)})"
    result = {"size_t": "_value", "str": "_value.decode()"}.get(f.returns, result)
    return [
        *([f"cdef {_RETURNS[f.returns]} _value"] if f.returns != "None" else []),
        f"if not _c.ready({result != 'None'}):",
        f"    return {emulated}",
        "with nogil:",
        f"    {call}" if f.returns == "None" else f"    _value = {call}",
        f"_c.done({'_value' if f.returns == 'status' else 0})",
        f"return {result}",
    ]


def _scalar_type(declared: Type | None) -> str:
    assert declared
    return {"number": declared.c_name, "enum": "int"}.get(declared.sort, "void*")


def _c_type(p: Parameter) -> str:
    return _scalar_type(p.type) if p.role in ("number", "enum") else "void*"


def _convert(f: Function, p: Parameter) -> str:
    at, bound = p.position, f.named(p.bound)
    if p.role == "handle" and f.library == "cublas":
        return f"blas.on_handle(_c, {at})"
    if p.role == "moded":
        return f"blas.moded(_c, {at}, {p.mode != 'Answer'}, {p.mode != 'Factor'})"
    if p.role in ("handle", "stream"):
        return f"_c.on_{p.role}({at})"
    if p.role == "scalar":
        return f"_c.scalar({at}, {bound.position if bound else -1})"
    if p.role == "value":
        return f"_c.element({at}, {bound.position if bound else -1}, {p.optional})"
    if p.role == "buffer":
        options = f"{p.mode == 'Out'}, {p.optional}, {p.align}"
        if bound and bound.role == "descriptor":
            return f"_c.tensor({at}, {bound.position}, {options})"
        if bound:
            return f"_c.block({at}, {bound.position}, c_{bound.name}, {options})"
        if p.count:
            return f"blas.batch(_c, {at}, {p.mode == 'Out'}, c_{p.count})"
        if f.library == "cublas":
            return f"blas.strided(_c, {at}, {p.mode == 'Out'})"
        return f"_c.computed({at}, {options})"
    assert p.type
    if p.role == "descriptor":
        return f"_c.descriptor({at}, kind_{p.type.name}, {p.mode.upper()}, {p.optional})"
    if p.role == "enum" and p.type.usable:
        return f"blas.among(_c, {at}, type_{p.type.name}, {p.type.usable})"
    if p.role == "enum":
        return f"_c.member({at}, type_{p.type.name})"
    if p.role == "array":
        return f"_c.array({at}, {bound.position if bound else -1}, {p.type.format!r}, {p.optional})"
    limits = NUMBERS[p.type.name][1]
    if not limits:
        return f"_c.real({at}, {p.type.format == 'f'})"
    cast = "<void*> <size_t>" if p.type.name == "pointer" else f"<{p.type.c_name}>"
    return f"{cast} _c.integer({at}, {limits})"


def _item(declared: Type) -> str:
    """What `marshal.unpack` needs to read an array of this type."""
    return repr(declared.format) if declared.sort == "number" else f"type_{declared.name}"


def _size(f: Function, p: Parameter) -> str:
    assert p.bound
    bound = f.named(p.bound)
    return f"c_{bound.name}" if bound else ast.unparse(p.bound)


def _reserve(f: Function, p: Parameter) -> str:
    assert p.type
    if p.bound:
        bound = f.named(p.bound)
        arguments = f"{bound.position if bound else -1}, {_size(f, p)}, {_item(p.type)}"
        return f"cdef void* c_{p.name} = _c.room({arguments})"
    c_type = _scalar_type(p.type)
    return f"cdef {c_type} c_{p.name} = {'NULL' if c_type == 'void*' else 0}"


def _result(f: Function, p: Parameter) -> str:
    assert p.type
    value = f"c_{p.name}"
    if p.role == "new":
        return f"_c.created({value}, kind_{p.type.name})"
    if p.role == "kept":
        assert p.holder
        kind = f"kind_{p.type.name}" if p.type.sort == "opaque" else None
        return f"_c.kept({f[p.holder].position}, {p.name!r}, {value}, {kind})"
    if p.bound:
        count = f"min({_size(f, p)}, c_{p.length})" if p.length else _size(f, p)
        return f"_c.listed({value}, {count}, {_item(p.type)})"
    if p.type.sort == "enum":
        return f"as_member(type_{p.type.name}, {value})"
    return f"<size_t> {value}" if p.type.name == "pointer" else value

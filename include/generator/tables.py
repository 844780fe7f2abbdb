"""Reads the tables. They are in Python's syntax, and are parsed, never run."""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from generator.model import LIBRARIES, NUMBERS, Api, Function, Parameter, Type

HOOKS = ("rule", "check", "emulate", "contents")
MAX_PARAMETERS = 36  # MAX_ARGUMENTS of call.pxd
VARIANTS = {"H": "float16", "S": "float32", "D": "float64"}


def read_tables(folder: Path) -> Api:
    """Everything that the `.api` files in each library's subfolder declare."""
    api = Api({name: Type("number", name, row[0]) for name, row in NUMBERS.items()})
    statements = [
        (path, node)
        for library in LIBRARIES
        for path in sorted((folder / library).glob("*.api"))
        for node in ast.parse(path.read_text(), path.name).body
    ]

    def turn(statement: tuple[Path, ast.stmt]) -> int:
        """Structs name enums, and functions name both."""
        node = statement[1]
        return 2 if isinstance(node, ast.FunctionDef) else int("= struct(" in ast.unparse(node))

    for path, node in sorted(statements, key=turn):
        try:
            if isinstance(node, ast.FunctionDef):
                for entry, variant in _variants(node):
                    api.functions.append(_function(api, path, variant, entry))
            elif isinstance(node, ast.Assign):
                _declare(api, path, ast.unparse(node.targets[0]), node.value)
        except (ValueError, KeyError, IndexError, TypeError) as error:
            raise SystemExit(f"{path}:{node.lineno}: {error!r}") from error
    return api


def _variants(node: ast.FunctionDef) -> Iterator[tuple[str, ast.FunctionDef]]:
    """An entry once for each of its `@variants`, with the letter for X and the type's name for T."""
    letters = [
        ast.unparse(a) for n, args in map(_call, node.decorator_list) for a in args if n == "variants"
    ]
    if not letters:
        yield "", node
    for letter in letters:
        text = re.sub(r"\bT\b(?=[,)])", repr(VARIANTS[letter]), ast.unparse(node))
        variant = ast.parse(text).body[0]
        assert isinstance(variant, ast.FunctionDef)
        variant.name = node.name.replace("X", letter, 1).replace("Ix", f"I{letter.lower()}", 1)
        yield node.name, variant


def _declare(api: Api, path: Path, name: str, value: ast.expr) -> None:
    if name in api.types or name in api.constants:
        raise ValueError(f"{name} is declared twice")
    if not isinstance(value, ast.Call):
        api.constants[name] = ast.literal_eval(value)
        return
    sort = ast.unparse(value.func)
    args = [ast.literal_eval(arg) for arg in value.args]
    declared = api.types[name] = Type(sort, name, args[0], library=path.parent.name, family=path.stem)
    if sort == "enum":
        number = 0
        for word in args[2].split():
            member, _, given = word.partition("=")
            number = int(given or number)
            declared.members[args[1] + member] = number
            number += 1
        options = {str(item.arg): ast.literal_eval(item.value) for item in value.keywords}
        usable = tuple(declared.members[args[1] + word] for word in options.pop("usable", "").split())
        api.types[name] = replace(declared, usable=usable, **options)
    elif sort == "struct":
        for item in value.keywords:
            node, count = item.value, None
            if isinstance(node, ast.Call | ast.BinOp):
                declared.buffers[str(item.arg)], node = node, ast.Name("pointer")
            elif isinstance(node, ast.Subscript):
                count = ast.literal_eval(node.slice)
                node = node.value
            declared.fields[str(item.arg)] = api.types[ast.unparse(node)], count
    elif sort == "opaque":
        options = {str(item.arg): ast.literal_eval(item.value) for item in value.keywords}
        api.types[name] = replace(declared, **options)
    else:
        raise ValueError(f"unknown declaration {sort}")


def _function(api: Api, path: Path, node: ast.FunctionDef, entry: str) -> Function:
    doc = ast.get_docstring(node)
    parameters = [_parameter(api, arg.arg, arg.annotation) for arg in node.args.args]
    function = Function(
        node.name, path.stem, doc or "", parameters, library=path.parent.name, entry=entry
    )
    if function.library == "cublas" and node.name.endswith("_v2"):
        function.name, function.suffix = node.name.removesuffix("_v2"), "_v2"
    if not doc or len(function.slots) > MAX_PARAMETERS:
        raise ValueError(f"{node.name} needs a docstring, and at most {MAX_PARAMETERS} parameters")
    for position, parameter in enumerate(function.slots):
        parameter.position = position
    if node.returns:
        function.returns = ast.unparse(node.returns)
    for decorator in node.decorator_list:
        name, args = _call(decorator)
        if name in HOOKS:
            function.hooks.setdefault(name, []).extend(args)
        elif name == "manual":
            function.manual = True
        elif name == "method":
            function.methods = tuple(map(ast.literal_eval, args))
        elif name in ("since", "part"):
            setattr(function, name, ast.literal_eval(args[0]))
        elif name != "variants":
            raise ValueError(f"unknown decorator {name}")
    for parameter in function.slots:
        if parameter.bound is not None and not function.named(parameter.bound):
            function.hooks[parameter.label] = [parameter.bound]
    return function


def _call(node: ast.expr) -> tuple[str, list[ast.expr]]:
    if isinstance(node, ast.Call):
        return ast.unparse(node.func), node.args
    return ast.unparse(node), []


def _fields(api: Api, name: str, struct: Type) -> list[Parameter]:
    """The fields of the struct parameter `name`, as parameters called `name_field`."""
    fields = []
    for key, (item, count) in struct.fields.items():
        if count is not None:
            raise ValueError(f"{struct.c_name} has an array, so it cannot be passed")
        form = copy.deepcopy(struct.buffers.get(key, ast.Name(item.name)))
        for node in ast.walk(form):
            if isinstance(node, ast.Name) and node.id in struct.fields:
                node.id = f"{name}_{node.id}"
        fields.append(replace(_parameter(api, f"{name}_{key}", form), label=f"{name}.{key}"))
    return fields


def _parameter(api: Api, name: str, node: ast.expr | None) -> Parameter:
    if node is None:
        raise ValueError(f"{name} has no annotation")
    if isinstance(node, ast.BinOp) and ast.unparse(node.right) == "None":
        return replace(_parameter(api, name, node.left), optional=True)
    form, args = _call(node)
    words = [ast.unparse(arg) for arg in args]
    if form == "Keep":
        return replace(_parameter(api, name, args[0]), holder=words[1])
    if form == "Each":
        return replace(_parameter(api, name, args[0]), count=words[1])
    if form in ("Factor", "Answer", "Revised"):
        layout = ast.Call(ast.Name("numbers"), args, [])
        return Parameter(name, "moded", mode=form, bound=layout, c_type="*")
    if form == "Stream":
        return Parameter(name, "stream", c_type="cudaStream_t")
    if form == "Address":
        c_type = ast.literal_eval(args[0]) if args else "*"
        return Parameter(name, "number", api.types["pointer"], c_type=c_type)
    if form in ("Scalar", "Value"):
        return Parameter(name, form.lower(), bound=args[0], c_type="void*")
    options = {item.arg: item.value for item in getattr(node, "keywords", ())}
    if form in ("In", "Out"):
        apart = options.get("apart")
        return Parameter(
            name,
            "buffer",
            mode=form,
            bound=args[0],
            align=ast.literal_eval(options.get("align", "1")),
            apart=tuple(ast.unparse(apart).strip("()").replace(",", " ").split()) if apart else (),
            c_type="*",
        )
    if not args:
        declared = api.types[form]
        role = "handle" if form.endswith("Handle") else declared.sort.replace("opaque", "descriptor")
        return Parameter(name, role, declared, mode="Use", c_type=declared.c_name)

    declared = api.types[words[0]]
    if form in ("Any", "Get", "Set", "Update", "Destroy"):
        return Parameter(name, "descriptor", declared, mode=form, c_type=declared.c_name)
    if form == "Pointer":
        fields = _fields(api, name, declared)
        return Parameter(name, "struct", declared, c_type=f"{declared.c_name}*", fields=fields)
    if form == "Follow":
        return replace(_parameter(api, name, args[0]), follows=words[1])
    role = {"Array": "array", "Ret": "result", "Count": "count", "New": "new", "Kept": "kept"}[form]
    parameter = Parameter(name, role, declared, c_type=f"{declared.c_name}*")
    if form == "Kept":
        parameter.holder = words[1]
    elif len(args) > 1:
        parameter.bound, parameter.length = args[1], words[2] if len(args) > 2 else None
    if "c_type" in options:
        parameter.c_type = ast.literal_eval(options["c_type"])
    return parameter

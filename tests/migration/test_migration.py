"""Each row of the migration table, against its definition in NumPy."""

import ast
import builtins
import inspect

import cuda.core
import numpy as np
import pytest
from migration import definitions, names, page
from migration.table import CHECKED, ROWS

import cydnn
from cydnn import functional, ops
from support import REGENERATE

ARRAYS = {name: code for each, _, code in names.ARRAYS for name in each.split()}
ON_HOST = ARRAYS | names.VALUES
IMPORTS = {name: getattr(cydnn, name) for name in (*cydnn.__all__, *cydnn._SUBPACKAGES)}
IMPORTS |= {"np": np, "cuda": cuda, "F": functional}


def evaluate(code, scope, provide):
    """The value of the last statement. `provide` adds a name to the scope, if it knows it."""
    *statements, last = ast.parse(code).body
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Name) and node.id not in scope:
            provide(node.id)
    exec(compile(ast.Module(statements, []), code, "exec"), scope)
    return eval(compile(ast.Expression(last.value), code, "eval"), scope)


def in_numpy(code, settings, **more):
    scope = vars(definitions) | names.SETTINGS | settings | more

    def provide(name):
        if name in ON_HOST:
            rng = np.random.default_rng(list(name.encode()))
            draws = {
                "rng": rng,
                "normal": lambda *shape: rng.standard_normal(shape),
                "positive": lambda *shape: rng.uniform(0.05, 0.95, shape),
            }
            scope[name] = in_numpy(ON_HOST[name], settings, **vars(names), **draws)

    with np.errstate(all="ignore"):
        return evaluate(code, scope, provide)


def in_cydnn(code, settings):
    scope = IMPORTS | names.SETTINGS | settings

    def provide(name):
        if name in names.OBJECTS:
            scope[name] = evaluate(names.OBJECTS[name], scope, provide)
        elif name in ON_HOST:
            value = in_numpy(name, settings)
            scope[name] = cydnn.to_device(value) if name in ARRAYS and value is not None else value

    return to_host(evaluate(code.replace(CHECKED, "\n"), scope, provide))


def to_host(value):
    if isinstance(value, (tuple, list)):
        return [to_host(each) for each in value]
    return value.to_host() if isinstance(value, cydnn.DeviceArray) else value


def assert_same(got, expected, tolerance, what):
    if isinstance(expected, dict):
        assert got.keys() == expected.keys(), what
        got, expected = [got[name] for name in expected], list(expected.values())
    if isinstance(expected, (tuple, list)):
        assert len(got) == len(expected), what
        for n, pair in enumerate(zip(got, expected, strict=True)):
            assert_same(*pair, tolerance, f"result {n} of {what}")
    elif isinstance(got, np.ndarray):
        expected = np.asarray(expected)
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype), what
        largest = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
        tolerance = 1e-5 if got.dtype == np.float32 else tolerance
        np.testing.assert_allclose(got, expected, 0, tolerance * largest, err_msg=what)
    else:
        assert got == expected, what


def runs():
    for row in ROWS:
        name = f"{row.system}.{row.operation}"
        if row.forms and not row.gpus:
            yield pytest.param("cpu", row, id=f"cpu-{name}")
        if row.forms:
            yield pytest.param(0, row, id=f"gpu-{name}", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("device", "row"), list(runs()), indirect=["device"])
def test_a_rows_code_gives_what_its_definition_does(device, row):
    if row.gpus == 2 and cydnn.device_count() < 2:
        pytest.skip("needs two GPUs")
    for settings in row.settings:
        for code, definition in row.forms:
            ops.manual_seed(0)
            got = in_cydnn(code, settings)
            # cuDNN has the factors of averages and of dropout in float32.
            tolerance = 1e-6 if row.family == "cudnn" or "F." in code else 1e-10
            expected = in_numpy(definition, settings, got=got)
            assert_same(got, expected, tolerance, f"{code} with {settings}")


def test_every_operation_has_one_row_on_some_page():
    assert len({row[:2] for row in ROWS}) == len(ROWS)
    assert {row.system for row in ROWS} == page.SYSTEMS.keys()


def test_a_row_with_no_code_says_why():
    assert [row.operation for row in ROWS if not row.forms and (row.numpy or not row.note)] == []


def nodes_of(code, kind):
    return [node for node in ast.walk(ast.parse(code.replace(CHECKED, "\n"))) if isinstance(node, kind)]


def free_names(code):
    """Those that the code reads, and does not assign itself."""
    assigned = {node.id for node in nodes_of(code, ast.Name) if isinstance(node.ctx, ast.Store)}
    assigned |= {node.arg for node in nodes_of(code, ast.arg)}
    return {node.id for node in nodes_of(code, ast.Name)} - assigned


def test_a_row_that_uses_nothing_of_cydnn_says_so():
    ours = (IMPORTS | ARRAYS | names.OBJECTS).keys() - {"np", "cuda"}
    outside = [row for row in ROWS if any(not free_names(code) & ours for code, _ in row.forms)]
    assert outside == [row for row in ROWS if "Outside cydnn." in row.note]


def imported(node):
    """What a name such as `devices.copy` stands for, or None if it begins with no import."""
    if isinstance(node, ast.Attribute):
        owner = imported(node.value)
        return getattr(owner, node.attr) if inspect.ismodule(owner) else None
    return IMPORTS.get(node.id) if isinstance(node, ast.Name) else None


@pytest.mark.parametrize("row", [row for row in ROWS if row.gpus], ids=lambda row: row.operation)
def test_a_row_that_needs_a_gpu_uses_known_names_and_arguments(row):
    known = {*vars(builtins), *names.SETTINGS, *ON_HOST, *row.settings[0]}
    for code, definition in row.forms:
        assert free_names(code) - {*known, *IMPORTS, *names.OBJECTS} == set()
        assert free_names(definition) - {*known, *vars(definitions), "got"} == set()
        for call in nodes_of(code, ast.Call):
            function = imported(call.func)
            if inspect.isroutine(function) and function.__module__.startswith("cydnn"):
                keywords = dict.fromkeys(keyword.arg for keyword in call.keywords)
                inspect.signature(function).bind(*call.args, **keywords)


def test_the_pages_are_current():
    for path, text in page.pages().items():
        assert path.read_text(encoding="utf-8") == text, REGENERATE

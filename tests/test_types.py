"""What a user's type checker sees of cydnn."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import get_args

import pytest

import cydnn
from support import ROOT

PROGRAMS = Path(__file__).with_name("typed")
WORDS = {
    "ActivationMode": "families.activation.MODE",
    "BatchNormMode": "families.normalization.MODE",
    "CTCAlgorithm": "families.ctc.ALGORITHM",
    "CTCGradientMode": "families.ctc.GRADIENT_MODE",
    "CTCNormalization": "families.ctc.NORMALIZATION",
    "ConvolutionMode": "families.convolution.MODE",
    "FoldingDirection": "families.transform.DIRECTION",
    "MathType": "options.MATH_TYPE",
    "PoolingMode": "families.pooling.MODE",
    "RNNAlgorithm": "families.rnn.ALGO",
    "RNNBias": "families.rnn.BIAS",
    "RNNCell": "families.rnn.CELL",
    "RNNDataLayout": "families.rnn_data.ORDER",
    "RNNInputMode": "families.rnn.INPUT_MODE",
    "ReduceOp": "families.arithmetic.REDUCTION",
    "SeqDataAxis": "families.seq_data.AXIS",
    "SoftmaxAlgorithm": "families.softmax.ALGORITHM",
    "SoftmaxMode": "families.softmax.MODE",
    "TensorFormat": "options.FORMAT",
    "TensorOp": "families.arithmetic.OPERATION",
}
# Their types depend on the class, or on the value of another argument.
MAY_GIVE_ANYTHING = {
    "contents",
    "cudnnBackendGetAttribute",
    "cudnnGetFusedOpsVariantParamPackAttribute",
    "cudnnGetRNNWeightParams",
}


@pytest.fixture(scope="module")
def mypy_errors():
    """(file, line, code, message) of each error, from one run over all the programs."""
    pytest.importorskip("mypy", reason="mypy is not installed; the dev extra has it")
    pytest.importorskip("torch", reason="the typed programs use PyTorch, which is not installed")
    options = ["--config-file=", "--strict", "--follow-imports=silent", "--cache-dir=.mypy_cache/typed"]
    command = [sys.executable, "-m", "mypy", *options, *PROGRAMS.glob("*.py")]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 1, run.stdout + run.stderr
    found = re.findall(r"^(.*?):(\d+): error: (.*)  \[([\w-]+)\]$", run.stdout, re.M)
    return [(Path(file).name, int(line), code, message) for file, line, message, code in found]


def test_mypy_finds_each_marked_mistake_and_nothing_else(mypy_errors):
    marked = {
        (program.name, number, mark[1])
        for program in PROGRAMS.glob("*.py")
        for number, line in enumerate(program.read_text().splitlines(), 1)
        if (mark := re.search(r"# error: ([\w-]+)", line))
    }
    assert [error for error in mypy_errors if error[:3] not in marked] == []
    assert marked - {error[:3] for error in mypy_errors} == set()


@pytest.mark.parametrize("program", ["right.py", "right_calls.py"])
def test_the_program_that_mypy_accepts_runs(monkeypatch, program):
    pytest.importorskip("torch", reason="the typed programs use PyTorch, which is not installed")
    monkeypatch.setenv("CYDNN_DEVICE", "cpu")
    subprocess.run([sys.executable, PROGRAMS / program], check=True)


@pytest.mark.parametrize("alias", WORDS)
def test_a_literal_has_the_words_that_are_taken(alias):
    module, _, option = f"cydnn._calls.{WORDS[alias]}".rpartition(".")
    taken = getattr(importlib.import_module(module), option).members
    assert set(get_args(getattr(cydnn.typing, alias))) == set(taken)


@cache
def definitions(module):
    """A module's functions and classes, from its stub if it is compiled."""
    path = Path(re.sub(r"\.cpython.*", ".pyi", sys.modules[module].__file__))
    return {getattr(node, "name", None): node for node in ast.parse(path.read_text()).body}


def public_functions(thing):
    """The definition of a function, or those of a class's public methods, inherited ones too."""
    for owner in thing.__mro__ if inspect.isclass(thing) else [thing]:
        module = getattr(owner, "__module__", "")
        # ruff checks the others, but it reads no Cython, and lets the private modules off.
        if module.startswith(("cydnn._calls", "cydnn.descriptors", "cydnn.runtime")):
            for node in ast.walk(definitions(module).get(getattr(owner, "__name__", ""), ast.Pass())):
                if isinstance(node, ast.FunctionDef) and not re.match("_[a-z]", node.name):
                    yield node


@pytest.mark.parametrize("module", [cydnn, cydnn.capi], ids=lambda module: module.__name__)
def test_no_public_function_takes_or_gives_a_bare_any(module):
    untyped = set()
    functions = [f for name in module.__all__ for f in public_functions(getattr(module, name))]
    for function in functions:
        parameters = [node for node in ast.walk(function.args) if isinstance(node, ast.arg)]
        types = {p.arg: p.annotation for p in parameters if p.arg not in ("self", "cls")}
        if function.name not in MAY_GIVE_ANYTHING:
            types["return"] = function.returns
        for name, annotation in types.items():
            if annotation is None or ast.unparse(annotation) in ("Any", "Any | None"):
                untyped.add(f"{function.name}: {name}")
    assert len(functions) > 200
    assert untyped == set()

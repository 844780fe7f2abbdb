"""Whatever Python passes to a function of cydnn.capi, the outcome is a result or a `cydnn.Error`.

`support.spoiling` makes the calls. It leaves out what cannot be checked: plain-int pointers, the
extents of a raw variant pack, and the contents of lengths, labels and pointer arrays on the device.

Here they run on the reference device. On a GPU they are a command, in docs/testing.md,
since a kernel that a spoiled call leaves running would hold up every other test.
"""

import inspect
import os
import re

import pytest

from cydnn import capi
from support import headers, tables
from support.spoiling.calls import TABLE_OF
from support.spoiling.scenes import SCENES
from support.spoiling.watch import Campaign


@pytest.fixture(scope="module")
def campaign():
    """One child serves all tables, for as long as it lives."""
    campaign = Campaign("cpu")
    yield campaign
    assert campaign.close() == 0


def test_every_function_has_a_scene():
    covered = {getattr(capi, name) for name, table in TABLE_OF.items() if table in SCENES}
    values = {name: getattr(capi, name) for name in capi.__all__}
    assert [
        name for name, value in values.items() if inspect.isroutine(value) and value not in covered
    ] == []
    assert {
        function.name for function in tables().functions + tables("cublas").functions
    } <= TABLE_OF.keys()


@pytest.mark.parametrize("table", SCENES)
def test_spoiled_arguments_give_a_result_or_an_error(campaign, table):
    if table == "curand":
        headers.installed(table)
    faults, untried = [], []
    for name in (name for name in TABLE_OF if TABLE_OF[name] == table):
        campaign.counts.clear()
        faults += campaign.faults(name)
        untried += [name] * (not campaign.counts)
    if faults or untried:
        how = "To repeat one: python -m support.spoiling ..."
        pytest.fail("\n".join([*faults, *(f"{name} was never called" for name in untried), how]), False)


SABOTAGE = """
import ctypes
from cydnn import capi
real = capi.cudnnSetLRNDescriptor
def broken(normDesc, lrnN, lrnAlpha, lrnBeta, lrnK):
    if lrnN is None:
        ctypes.string_at(0)
    if lrnAlpha is None:
        raise KeyError("not ours")
    return real(normDesc, lrnN, lrnAlpha, lrnBeta, lrnK)
capi.cudnnSetLRNDescriptor = broken
def overrunning(handle, yDesc, y, valuePtr):
    ctypes.memset(y.ptr, 0, y.nbytes + 1)
capi.cudnnSetTensor = overrunning
"""


def test_one_run_tells_of_each_kind_of_fault(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    campaign = Campaign("cpu", seed=5)
    try:
        found = "\n".join(
            [*campaign.faults("cudnnSetTensor", 0, 0), *campaign.faults("cudnnSetLRNDescriptor", 0)]
        )
    finally:
        campaign.close()
    for line in (
        "cudnnSetTensor --seed 5 .*: writes past the end of y",
        "cudnnSetLRNDescriptor --seed 5 .*: lrnN None: CRASH by SIGSEGV",
        "cudnnSetLRNDescriptor --seed 5 .*: lrnAlpha None: KeyError",
    ):
        assert re.search(line, found)

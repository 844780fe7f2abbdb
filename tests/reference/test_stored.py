"""The stored values cover every family, and cannot go stale unnoticed."""

import pkgutil
import re

import numpy as np
import pytest
from reference import stored

import cydnn.reference


def test_every_family_is_held_against_stored_values():
    tests = [stored.FOLDER.with_name(f"{path.stem}.py") for path in stored.FOLDER.glob("*.npz")]
    imports = re.findall(r"from cydnn.reference import (.*)", "".join(x.read_text() for x in tests))
    families = {module.name for module in pkgutil.iter_modules(cydnn.reference.__path__)}
    assert families - set(re.findall(r"\w+", " ".join(imports))) == set()


@pytest.fixture
def squares(monkeypatch, tmp_path):
    """A test for which the squares of 2 and 3 are stored."""
    monkeypatch.setattr(stored, "FOLDER", tmp_path)
    np.savez(tmp_path / tmp_path.name, **{"test 0": np.array(([4, 9],), [("result", float, (2,))])})
    return stored.PyTorch(tmp_path.name, "test")


def test_without_pytorch_a_call_gives_what_is_stored_or_fails(squares, monkeypatch):
    monkeypatch.setattr(stored, "torch", None)
    assert squares(pytest.fail).tolist() == [4, 9]
    with pytest.raises(AssertionError, match="nothing is stored.*store.py"):
        squares(pytest.fail)


@pytest.mark.parametrize("x", [[2, 3 + 1e-8], [2, np.nan], [[2.0, 3.0]]])
def test_with_pytorch_a_stored_value_that_is_not_its_own_fails(squares, torch, x):
    with pytest.raises(AssertionError, match="not PyTorch's.*store.py"):
        squares(torch.square, np.array(x))

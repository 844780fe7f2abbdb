"""What PyTorch gave for the tests of this folder, so that they run without it too.

`stored/` has one .npz for each file of tests, with one record of named arrays for each call.
"""

import importlib
import importlib.util
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).with_name("stored")
ADVICE = "with PyTorch installed, run: python tests/reference/store.py"

# Without PyTorch these are None, and the functions that use them are not called.
torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
F = torch and torch.nn.functional

made = None  # while store.py runs, the new records of each file


@cache
def records_of(file):
    with np.load(FOLDER / f"{file}.npz") as records:
        return dict(records)


class PyTorch:
    """The `pytorch` fixture of one test."""

    def __init__(self, file, test):
        self.file, self.test, self.calls = file, test, count()

    def __call__(self, function, *inputs):
        """What `function` gave for tensors of the inputs: an array, or a list or a dict of them.

        With PyTorch, it runs again and must give the same. Without, it does not run, so it must change
        nothing that the test uses afterwards, such as `rng`.
        """
        key = f"{self.test} {next(self.calls)}"
        fresh = torch and _as_record(function(*map(torch.tensor, inputs)))
        if made is not None:
            made.setdefault(self.file, {})[key] = fresh
            return _from_record(fresh)
        is_stored = (FOLDER / f"{self.file}.npz").exists() and key in records_of(self.file)
        assert is_stored, f"nothing is stored for this call; {ADVICE}"
        record = records_of(self.file)[key]
        if torch:
            _assert_same(fresh, record)
        return _from_record(record)

    def with_gradients(self, function, *inputs):
        """y, a random dy, and the gradient by each input."""

        def run(*leaves):
            y = function(*(leaf.requires_grad_() for leaf in leaves))
            dy = torch.tensor(np.random.default_rng(1).standard_normal(y.shape))
            return y, dy, *torch.autograd.grad(y, leaves, dy)

        return self(run, *inputs)


def _as_record(results):
    if isinstance(results, (tuple, list)):
        results = {str(place): result for place, result in enumerate(results)}
    elif not isinstance(results, dict):
        results = {"result": results}
    arrays = {name: torch.as_tensor(result).detach().numpy() for name, result in results.items()}
    return np.array(tuple(arrays.values()), [(name, x.dtype, x.shape) for name, x in arrays.items()])


def _from_record(record):
    arrays = {name: record[name].copy() for name in record.dtype.names}
    if "0" in arrays:
        return list(arrays.values())
    return arrays.get("result", arrays)


def _assert_same(fresh, record):
    """Other processors and versions may round otherwise."""
    message = f"the stored values are not PyTorch's; {ADVICE}"
    assert fresh.dtype == record.dtype, message
    for name in record.dtype.names:
        np.testing.assert_allclose(fresh[name], record[name], 1e-10, 1e-11, err_msg=message)

"""The libraries whose arrays `cydnn.compat` takes and gives."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import cydnn
from support import assert_close


class Library(NamedTuple):
    """`put` copies a NumPy array to the device, and `to_host` copies one of the type `array` back."""

    array: type
    put: Callable
    to_host: Callable

    def get(self, array):
        assert type(array) is self.array
        return self.to_host(array)

    def poisoned(self, shape, dtype="float64"):
        return self.put(np.full(shape, np.nan, dtype))

    def assert_equals(self, array, expected, tolerance=None):
        """`expected` is a NumPy array or a tensor on the host."""
        expected = expected if isinstance(expected, np.ndarray) else expected.detach().numpy()
        assert_close(self.get(array), expected, tolerance)


def library_on(name, device):
    if name == "cydnn":
        return Library(cydnn.DeviceArray, cydnn.to_device, cydnn.DeviceArray.to_host)
    module = pytest.importorskip(name)
    if name == "cupy":
        return Library(module.ndarray, lambda host: module.array(host, order="C"), module.asnumpy)
    if device != "cpu" and not module.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return Library(
        module.Tensor,
        lambda host: module.tensor(np.array(host, order="C"), device=device),
        lambda tensor: tensor.cpu().numpy(),
    )

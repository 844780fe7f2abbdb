"""`dtype=` converts the input first where PyTorch's does."""

import numpy as np
import pytest

import cydnn
from cydnn import ops
from support.functional import torch


@pytest.mark.parametrize(
    ("name", "values", "given", "dtype"),
    [
        ("sum", [0.6, 0.6, -1.9], "float32", "int32"),
        ("sum", [1, -1], "int32", "bool"),
        ("sum", [100, 100, 300], "int64", "int8"),
        ("sum", [2049, -2048], "float32", "float16"),
        ("sum", [257, -256], "float32", "bfloat16"),
        ("sum", [1 + 2**-30, -1], "float64", "float32"),
        ("sum", [2**62, 2**62], "int64", "float64"),
        ("prod", [1.9, 2.9], "float32", "int64"),
        ("prod", [2**40, 2**40], "int64", "float32"),
        ("prod", [1e-30, 1e-30], "float32", "bool"),
        ("mean", [1 + 2**-30, -1], "float64", "float32"),
        ("mean", [2**62, 2**62], "int64", "float32"),
        ("softmax", [2049, 2048], "float32", "float16"),
        ("log_softmax", [2049, 2048], "float32", "float16"),
        ("norm", [2**40, 0], "int64", "float32"),
    ],
)
def test_the_input_is_converted_before_the_reduction(device, name, values, given, dtype):
    converted = torch.tensor(values, dtype=getattr(torch, given)).to(getattr(torch, dtype))
    expected = getattr(torch, name)(converted, dim=0, dtype=converted.dtype)
    got = getattr(ops, name)(cydnn.to_device(values, given), dtype=dtype)
    assert got.dtype.name == dtype
    np.testing.assert_allclose(got.to_host().astype(float), expected.double(), rtol=1e-3)


def test_other_functions_convert_only_their_result(device):
    x = cydnn.to_device([0.6], "float32")
    assert ops.add(x, x, dtype="int32").to_host() == 1

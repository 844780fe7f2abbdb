import numpy as np
import pytest
from reference.stored import F, torch

from cydnn.reference import arithmetic as reference


@pytest.mark.parametrize("op", reference.OPERATIONS)
def test_operations_are_pytorchs(pytorch, rng, op):
    a, b = rng.random((2, 3, 4)), rng.random((1, 3, 1))
    others = {
        "min": lambda a, b: a.minimum(b),
        "max": lambda a, b: a.maximum(b),
        "sqrt": lambda a, b: a.sqrt(),
        "not": lambda a, b: torch.rsub(a, 1),
    }
    expected = pytorch(others.get(op, lambda a, b: getattr(torch, op)(a, b)), a, b)
    np.testing.assert_allclose(reference.operate(op, a, b), expected)


@pytest.mark.parametrize("op", reference.REDUCTIONS)
def test_reductions_are_pytorchs(pytorch, rng, op):
    a, axes = rng.standard_normal((2, 3, 4, 5)), (0, 2)
    a[0, 0, 0, 0] = 0
    functions = {
        "add": lambda x: x.sum(axes),
        "mul": lambda x: x.prod(2).prod(0),
        "min": lambda x: x.amin(axes),
        "max": lambda x: x.amax(axes),
        "amax": lambda x: torch.linalg.vector_norm(x, np.inf, axes),
        "avg": lambda x: x.mean(axes),
        "norm1": lambda x: torch.linalg.vector_norm(x, 1, axes),
        "norm2": lambda x: torch.linalg.vector_norm(x, 2, axes),
        "mul_no_zeros": lambda x: x.masked_fill(x == 0, 1).prod(2).prod(0),
    }
    expected = pytorch(functions[op], a)
    np.testing.assert_allclose(reference.reduce(op, a, (1, 3, 1, 5)), expected.reshape(1, 3, 1, 5))


def test_indices_over_a_plane_are_those_of_pytorchs_pooling(pytorch, rng):
    a = rng.standard_normal((2, 3, 4, 5))
    for op, values in ("max", a), ("min", -a), ("amax", abs(a)):
        expected = pytorch(lambda x: F.max_pool2d(x, (4, 5), return_indices=True)[1], values)
        np.testing.assert_array_equal(reference.indices(op, a, (2, 3, 1, 1)), expected)

"""Dense and sparse matrices, and least squares, against PyTorch.

It has no bands, packed triangles or rotations. tests/capi/test_cublas_routines.py has those from SciPy.
"""

import numpy as np
import pytest
from reference.stored import torch

from cydnn.reference import blas, solver, sparse
from support import assert_close


def assert_all_close(ours, theirs):
    for got, expected in zip(ours, theirs, strict=True):
        assert_close(got, expected, 1e-11)


def test_products_are_pytorchs(pytorch, rng):
    def theirs(a, b):
        return a @ b, b[0] @ a[0], a[0].T @ a[1], torch.outer(a[0, 0], b[0, 0])

    a, b = rng.standard_normal((2, 3, 5)), rng.standard_normal((2, 5, 3))
    ours = [
        blas.product(a, b),
        blas.from_side(1, a[0], b[0]),
        blas.crossed(1, a[0], a[1]),
        blas.outer(a[0, 0], b[0, 0]),
    ]
    assert_all_close(ours, pytorch(theirs, a, b))


def test_the_measures_of_a_vector_are_pytorchs(pytorch, rng):
    x = rng.standard_normal(9)
    theirs = pytorch(lambda x: (x.norm(1), x.norm(), x.abs().argmax() + 1, x.abs().argmin() + 1), x)
    assert_all_close([blas.asum(x), blas.norm(x), blas.iamax(x), blas.iamin(x)], theirs)


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("unit", [False, True])
@pytest.mark.parametrize("right", [False, True])
def test_a_triangular_system_has_pytorchs_solution(pytorch, rng, upper, unit, right):
    def theirs(a, b):
        return torch.linalg.solve_triangular(
            a.T, b, upper=not upper, left=not right, unitriangular=unit
        )

    a, b = rng.uniform(0.5, 2, (2, 4, 4))
    assert_close(blas.solve(blas.triangular(upper, 1, unit, a), b, right), pytorch(theirs, a, b))


def test_a_triangularized_block_has_pytorchs_least_squares(pytorch, rng):
    block = rng.standard_normal((7, 5))
    expected = pytorch(lambda block: torch.linalg.lstsq(block[:, :3], block[:, 3:]).solution, block)
    solver.triangularize(block, 3)
    assert_close(blas.solve(np.triu(block[:3, :3]), block[:3, 3:]), expected)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
def test_sparse_sums_and_products_are_pytorchs_dense_ones(pytorch, rng):
    def theirs(a, b, x):
        matrices = [matrix.to_sparse_csr() for matrix in (a + 2 * b, a @ b.T)]
        return *(
            part for m in matrices for part in (m.crow_indices(), m.col_indices(), m.values())
        ), a @ x

    a, b = rng.standard_normal((2, 4, 6)) * (rng.random((2, 4, 6)) < 0.4)
    x = rng.standard_normal((6, 3))
    left, right = sparse.Entries.of_dense(a), sparse.Entries.of_dense(b)
    turned = sparse.Entries.of_csr(*right.transposed().to_csr((6, 4)))
    ours = [
        *sparse.add(left, right.scaled(2)).to_csr((4, 6)),
        *sparse.product(left, turned).to_csr((4, 4)),
        sparse.dense_product(left, 4, x),
    ]
    assert_all_close(ours, pytorch(theirs, a, b, x))

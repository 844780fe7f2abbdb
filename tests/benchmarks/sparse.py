"""The products of `cydnn.sparse` beside CuPy's: the time of whole calls, with their allocations."""

import time
from functools import cache, partial

import cupy
import cupyx.scipy.sparse
import numpy as np
import torch
from harness import heading, medians, report_beside

import cydnn
from cydnn.sparse import CSR

RNG = np.random.default_rng(0)


@cache
def matrices(size, per_row, dtype):
    """Ours and CuPy's. Each row has one value in each of `per_row` bands of columns."""
    band = size // per_row
    indices = RNG.integers(band, size=(size, per_row), dtype="int32")
    indices += band * np.arange(per_row, dtype="int32")
    indptr = per_row * np.arange(size + 1, dtype="int32")
    arrays = RNG.random(indices.size, dtype), indices.ravel(), indptr
    theirs = cupyx.scipy.sparse.csr_matrix(tuple(map(cupy.asarray, arrays)), (size, size))
    theirs.has_canonical_format = True
    return CSR(*arrays, (size, size)), theirs


def with_dense(size, per_row, dtype, others=(), on_left=False, by_columns=False):
    a, theirs = matrices(size, per_row, dtype)
    values = RNG.random((*others, size) if on_left != by_columns else (size, *others), dtype)
    x, y = cydnn.to_device(values), cupy.asarray(values)
    x, y = (x.transpose(), y.T) if by_columns else (x, y)
    if on_left:
        return lambda: x @ a, lambda: (theirs.T @ y.T).T
    return lambda: a @ x, lambda: theirs @ y


def with_sparse(size, per_row, dtype):
    a, theirs = matrices(size, per_row, dtype)
    return lambda: a @ a, lambda: theirs @ theirs


LARGE, MIDDLE = (1 << 18, 32, "float32"), (1 << 16, 32, "float32")
CASES = {
    "a @ vector": (with_dense, LARGE),
    "a @ vector, small": (with_dense, (1 << 10, 8, "float64")),
    "vector @ a": (partial(with_dense, on_left=True), LARGE),
    "a @ 4 columns": (partial(with_dense, others=(4,)), LARGE),
    "a @ 8 columns": (partial(with_dense, others=(8,)), LARGE),
    "a @ 64 columns": (partial(with_dense, others=(64,)), MIDDLE),
    "a @ 64 columns, column-major": (partial(with_dense, others=(64,), by_columns=True), MIDDLE),
    "64 rows @ a": (partial(with_dense, others=(64,), on_left=True), MIDDLE),
    "a @ a": (with_sparse, (1 << 16, 16, "float32")),
    "a @ a, small": (with_sparse, (1 << 10, 8, "float64")),
}


def seconds(call, count=4):
    start = time.perf_counter()
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def compare(name, make, problem):
    ours, theirs = make(*problem)
    got, expected = ours(), theirs()
    got, expected = (got.data, expected.data) if isinstance(got, CSR) else (got, expected)
    np.testing.assert_allclose(got.to_host().ravel()[::97], expected.get().ravel()[::97], 1e-3)
    times = medians({"cydnn": partial(seconds, ours), "CuPy": partial(seconds, theirs)}, 9)
    report_beside("{}: {:,} rows of {}, {}".format(name, *problem), *times.values())


if __name__ == "__main__":
    heading(f"Beside CuPy {cupy.__version__}", ("cydnn, µs", "CuPy, µs", "ratio"))
    for name, case in CASES.items():
        compare(name, *case)

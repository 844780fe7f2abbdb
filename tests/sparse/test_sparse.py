"""`cydnn.sparse` against SciPy."""

import numpy as np
import pytest
import scipy.sparse

import cydnn
from cydnn import sparse
from cydnn.sparse import CSR, _cusparse, _dense, _devices
from support import run_script

DTYPES = ["float32", "float64"]
TOLERANCE = {"float32": 1e-5, "float64": 1e-13}
# Each is a shape and a density. All but the first two have no values.
KINDS = [((37, 53), 0.2), ((1, 9), 0.9), ((6, 5), 0), ((0, 5), 0), ((4, 0), 0), ((0, 0), 0)]
kinds = pytest.mark.parametrize(("shape", "density"), KINDS, ids=str)
dtypes = pytest.mark.parametrize("dtype", DTYPES)


def random(rng, shape, density=0.2, dtype="float64"):
    """SciPy's matrix and ours. A tall one has empty rows at both ends and inside."""
    values = rng.standard_normal(shape) * (rng.random(shape) < density)
    if shape[0] > 8:
        values[[0, 3, 4, -1]] = 0
    matrix = scipy.sparse.csr_array(values.astype(dtype))
    return matrix, CSR.from_scipy(matrix)


def laid_out(values, layout):
    """The values on the device: "rows", "columns", with "gaps", or "shifted" off 16 bytes."""
    if layout == "columns":
        return cydnn.to_device(values.T).transpose()
    if layout == "gaps":
        return cydnn.empty((*values.shape, 2), values.dtype)[..., 0].copy_from(values)
    if layout == "shifted":
        return cydnn.empty(values.size + 1, values.dtype)[1:].reshape(values.shape).copy_from(values)
    return cydnn.to_device(values)


def assert_dense(got, expected):
    got = got if isinstance(got, np.ndarray) else got.to_host()
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(
        got, expected, 0, TOLERANCE[got.dtype.name] * abs(expected).max(initial=1)
    )


def assert_sparse(got, expected):
    """The same structure, with each row's columns in order."""
    expected = expected.tocsr().sorted_indices()
    assert (got.shape, got.nnz) == (expected.shape, expected.nnz)
    assert got.indices.dtype == got.indptr.dtype == np.int32
    np.testing.assert_array_equal(got.indptr.to_host(), expected.indptr)
    np.testing.assert_array_equal(got.indices.to_host(), expected.indices)
    assert_dense(got.data, expected.data)


@dtypes
@kinds
def test_a_matrix_goes_to_and_from_dense_and_scipy(device, rng, shape, density, dtype):
    matrix, a = random(rng, shape, density, dtype)
    assert a.device == device
    assert_sparse(a, matrix)
    assert_dense(a.to_scipy().toarray(), matrix.toarray())
    assert_dense(a.to_dense(), matrix.toarray())
    assert_sparse(CSR.from_dense(cydnn.to_device(matrix.toarray())), matrix)


@pytest.mark.parametrize("layout", ["rows", "columns", "gaps", "shifted"])
def test_conversions_take_any_layout(device, rng, layout):
    matrix, a = random(rng, (11, 7))
    assert_sparse(CSR.from_dense(laid_out(matrix.toarray(), layout)), matrix)
    out = laid_out(np.full(a.shape, np.nan), layout)
    assert a.to_dense(out=out) is out
    assert_dense(out, matrix.toarray())


def test_scipys_columns_are_sorted_and_its_repeats_added_in_a_copy(device):
    matrix = scipy.sparse.csr_matrix(([1, 2, 3, 4], [2, 0, 2, 1], [0, 3, 4]), (2, 3))
    expected = scipy.sparse.csr_array(np.array([[2, 0, 4], [0, 4, 0]], "float32"))
    for given in matrix, matrix.tocoo(), matrix.tocsc():
        assert_sparse(CSR.from_scipy(given, "float32"), expected)
    assert matrix.indices.tolist() == [2, 0, 2, 1]


def test_a_matrix_copies_device_arrays_of_any_ints(device, rng):
    matrix, _ = random(rng, (9, 6))
    arrays = matrix.data, matrix.indices.astype("int64"), matrix.indptr.astype("uint8")
    given = [laid_out(array, "gaps") for array in arrays]
    a = CSR(*given, matrix.shape)
    for array in given:
        array.fill(99)
    assert_sparse(a, matrix)


GOOD = {"data": [1.0, 2.0, 3.0], "indices": [0, 2, 1], "indptr": [0, 2, 2, 3]}
FAULTS = [
    ({"indptr": [0, 2, 3]}, "indptr has 3 entries, and 3 rows need 4"),
    ({"indptr": [1, 2, 2, 3]}, "must start at 0, and starts at 1"),
    ({"indptr": [0, 9, 2, 3]}, "must not decrease, and row 1 runs from 9 to 2"),
    ({"indptr": [0, 2, 2, 4]}, "ends at 4, and there are 3 values"),
    ({"indptr": [0, 2, 2, 2]}, "ends at 2, and there are 3 values"),
    ({"indices": [0, 2]}, "indices has 2 entries, and data 3"),
    ({"indices": [0, 2, 4]}, r"indices\[2\], in row 2, is 4, which is outside the 4 columns"),
    ({"indices": [-1, 2, 1]}, r"indices\[0\], in row 0, is -1"),
    ({"indices": [0, 2, 1 + (1 << 32)]}, "is 4294967297, which is outside"),
    ({"indices": [2, 0, 1]}, "row 0 has column 0 after column 2"),
    ({"indices": [0, 2, 2], "indptr": [0, 0, 1, 3]}, "row 2 has column 2 twice"),
    ({"indices": [0.0, 2.0, 1.0]}, "indices must be of ints, not of float64"),
    ({"data": [[1.0, 2.0, 3.0]]}, r"data must have one axis, and has the shape \(1, 3\)"),
    ({"data": [1, 2, 3]}, "data is int64; convert it"),
]


@pytest.mark.parametrize("place", [list, cydnn.to_device], ids=["host", "device"])
@pytest.mark.parametrize(("change", "message"), FAULTS)
def test_a_malformed_structure_is_refused_with_its_fault(device, place, change, message):
    with pytest.raises(cydnn.Error, match=f"^CSR: .*{message}"):
        CSR(**{name: place(values) for name, values in (GOOD | change).items()}, shape=(3, 4))


def test_a_malformed_scipy_matrix_is_refused_before_scipy_walks_it(device):
    matrix = scipy.sparse.csr_array(tuple(GOOD.values()), (3, 4))
    matrix.indptr[1] = 1 << 30
    with pytest.raises(cydnn.ArgumentError, match="from_scipy: indptr must not decrease"):
        CSR.from_scipy(matrix)


@dtypes
@kinds
def test_transpose_is_scipys(device, rng, shape, density, dtype):
    matrix, a = random(rng, shape, density, dtype)
    assert_sparse(a.transpose(), matrix.T)


@pytest.mark.parametrize(
    "index",
    [
        np.s_[:],
        np.s_[2:20],
        np.s_[:, 5:-7],
        np.s_[-9:99, 1:2],
        np.s_[3:5, 2:9],
        np.s_[9:2],
        np.s_[:, 4:4],
    ],
    ids=str,
)
def test_a_slice_is_scipys_and_a_copy(device, rng, index):
    matrix, a = random(rng, (37, 53))
    part = a[index]
    a.data.fill(0)
    assert_sparse(part, matrix[index])


def test_an_int_keeps_its_axis(device, rng):
    matrix, a = random(rng, (7, 9), 0.6)
    assert_sparse(a[-2], matrix[5:6])
    assert_sparse(a[:, np.int64(3)], matrix[:, 3:4])


@dtypes
@kinds
def test_a_sum_is_scipys(device, rng, shape, density, dtype):
    (left, a), (right, b) = random(rng, shape, density, dtype), random(rng, shape, 0.3, dtype)
    assert_sparse(sparse.add(a, b, alpha=0.5, beta=-3), 0.5 * left - 3 * right)
    assert_sparse(b - a, right - left)
    assert_sparse(a + a, 2 * left)


def test_values_that_cancel_stay_stored_and_are_not_counted(device, rng):
    matrix, a = random(rng, (12, 9))
    assert ((a - a).nnz, (a - a).count_nonzero()) == (matrix.nnz, 0)
    assert (a.count_nonzero(), a[:0].count_nonzero()) == (matrix.nnz, 0)


@dtypes
@kinds
@pytest.mark.parametrize("others", [(), (1,), (5,), (64,), (0,)], ids=str)
def test_products_with_dense_are_scipys(device, rng, shape, density, others, dtype):
    matrix, a = random(rng, shape, density, dtype)
    right = rng.standard_normal((shape[1], *others)).astype(dtype)
    left = rng.standard_normal((*others, shape[0])).astype(dtype)
    assert_dense(a @ cydnn.to_device(right), matrix.toarray() @ right)
    assert_dense(cydnn.to_device(left) @ a, left @ matrix.toarray())


@pytest.mark.parametrize("others", [(), (5,)], ids=str)
@pytest.mark.parametrize("on_left", [False, True])
@pytest.mark.parametrize("density", [0.3, 0])
def test_a_product_takes_any_layouts_and_adds_to_out(device, rng, others, on_left, density):
    matrix, a = random(rng, (13, 10), density)
    layouts = "rows", "columns", "gaps", "shifted"
    for given, wanted, beta in [(p, q, beta) for p in layouts for q in layouts for beta in (0, 2)]:
        x = rng.standard_normal((*others, 13) if on_left else (10, *others))
        expected = x @ matrix if on_left else matrix @ x
        start = rng.standard_normal(expected.shape)
        out = laid_out(start if beta else start * np.nan, wanted)
        operands = (laid_out(x, given), a)[:: 1 if on_left else -1]
        assert sparse.matmul(*operands, alpha=0.5, beta=beta, out=out) is out
        assert_dense(out, 0.5 * expected + beta * start)


def test_a_product_may_overwrite_its_operand_and_sees_new_values(device, rng):
    matrix, a = random(rng, (20, 20))
    x = rng.standard_normal(20)
    y = cydnn.to_device(x)
    sparse.matmul(a, y, out=y)
    a.data.copy_from(3 * matrix.data)
    sparse.matmul(a, y, beta=1, out=y)
    assert_dense(y, 3 * matrix @ (matrix @ x) + matrix @ x)


def test_a_product_with_very_many_columns_runs_in_parts(device, rng, monkeypatch):
    monkeypatch.setattr(_dense, "_MOST_COLUMNS", 4)
    monkeypatch.setattr(_dense, "_arrange", _dense._arrange.__wrapped__)
    matrix, a = random(rng, (13, 7), 0.4)
    x = rng.standard_normal((9, 13))
    assert_dense(cydnn.to_device(x) @ a, x @ matrix)


@dtypes
@kinds
def test_a_product_of_sparse_matrices_is_scipys(device, rng, shape, density, dtype):
    (left, a), (right, b) = random(rng, shape, density, dtype), random(rng, (shape[1], 21), 0.3, dtype)
    assert_sparse(sparse.matmul(a, b, alpha=2), 2 * left @ right)
    assert_sparse(b.transpose() @ a.transpose(), right.T @ left.T)


def test_a_product_in_which_no_values_meet_is_empty(device):
    a = CSR([1.0], [1], [0, 1, 1], (2, 2))
    assert_sparse(a @ a, scipy.sparse.csr_array((2, 2)))


def test_a_product_that_runs_out_of_memory_is_done_in_chunks(device, rng, monkeypatch):
    kind = _devices.Reference if device == "cpu" else _cusparse.Cusparse
    real = kind.sparse_product

    def only_frugal(self, a, b, alpha, frugal):
        if not frugal:
            raise cydnn.OutOfMemoryError("out of memory")
        return real(self, a, b, alpha, frugal)

    monkeypatch.setattr(kind, "sparse_product", only_frugal)
    matrix, a = random(rng, (300, 300), 0.03)
    assert_sparse(a @ a, matrix @ matrix)


MISTAKES = {
    "a @ x[:3]": r"matmul: a \(3, 4\) has rows of 4, and b \(3,\) columns of 3",
    "x @ a": r"matmul: a \(4,\) has rows of 4, and b \(3, 4\) columns of 3",
    "a @ a": r"matmul: a \(3, 4\) has rows of 4, and b \(3, 4\) columns of 3",
    "a @ x.view('float32')[:4]": "b is float32, and the sparse matrix float64",
    "a @ x.reshape(1, 4, 1)": "b must be a vector or a matrix",
    "a @ None": "b: expected a CSR or an array",
    "sparse.matmul(x, x)": "use blas.matmul",
    "sparse.matmul(a, x, beta=1)": "no out to add to",
    "sparse.matmul(a, x, alpha='2')": "alpha must be a number",
    "sparse.matmul(a, x, out=x)": r"out has the shape \(4,\), and the result \(3,\)",
    "sparse.matmul(a, a, out=x)": "there can be no out",
    "a.to_dense(out=cydnn.empty((3, 4)))": "to_dense: out is float32",
    "a + a[:2]": r"add: a has the shape \(3, 4\), and b \(2, 4\)",
    "a + x": "add: b: expected a CSR, not DeviceArray",
    "a + CSR.from_scipy(a.to_scipy(), 'float32')": "a is float64 and b is float32",
    "a[3]": "the index 3 is outside the 3 rows",
    "a[:, ::2]": "columns must have a step of 1, not 2",
    "a[[0, 1]]": "rows must be an int or a slice",
    "a[0, 0, 0]": "one or two indices, not 3",
    "CSR.from_dense(x)": r"two axes, and the shape is \(4,\)",
    "CSR.from_dense(cydnn.empty((2, 2), 'float16'))": "x is float16; convert it",
    "CSR.from_scipy(np.eye(2))": "expected a SciPy sparse matrix, not ndarray",
    "CSR([], [], [0], (0, 1 << 31))": r"below 2\^31",
}


@pytest.mark.parametrize("code", MISTAKES)
def test_a_mistake_is_named(device, code):
    names = {"a": CSR(**GOOD, shape=(3, 4)), "x": cydnn.zeros(4, "float64")}
    with pytest.raises(cydnn.Error, match=MISTAKES[code]):
        eval(code, globals(), names)


def test_the_reference_device_needs_neither_cusparse_nor_scipy():
    code = """
        import sys, cydnn
        a = cydnn.sparse.CSR([2.0], [0], [0, 1], (1, 1))
        print((a @ a + a).data.to_host(), cydnn.runtime.libraries.mapped("libcusparse"))
        print("scipy" in sys.modules)
    """
    assert run_script(code, CYDNN_DEVICE="cpu") == "[6.] []\nFalse"


@pytest.mark.gpu
def test_products_take_and_give_other_libraries_arrays(rng, torch, cupy):
    cydnn.set_device(0)
    matrix, a = random(rng, (37, 53))
    x = rng.standard_normal((53, 8))
    assert_dense(a @ cupy.asarray(x), matrix @ x)
    out = torch.empty(37, 8, dtype=torch.float64, device="cuda")
    sparse.matmul(a, torch.from_numpy(x).cuda(), out=out)
    assert_dense(out.cpu().numpy(), matrix @ x)


@pytest.mark.gpu
def test_a_product_is_captured_and_keeps_its_plan(gpu_handle, rng):
    cydnn.set_device(0)
    matrix, a = random(rng, (37, 53))
    x, y = cydnn.zeros(53, "float64"), cydnn.zeros(37, "float64")
    sparse.matmul(a, x, out=y, handle=gpu_handle)
    (plan,) = a._plans.values()
    with gpu_handle.capture() as graph:
        sparse.matmul(a, x, out=y, handle=gpu_handle)
    assert [kept is plan for kept in a._plans.values()] == [True]
    values = rng.standard_normal(53)
    x.copy_from(values)
    graph.launch()
    assert_dense(y, matrix @ values)

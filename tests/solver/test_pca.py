import numpy as np
import pytest

import cydnn
from cydnn import solver
from support import assert_close


@pytest.fixture
def data(rng):
    """Its first feature is constant, which would stall an iteration that began with that column."""
    turn = np.linalg.qr(rng.standard_normal((7, 7)))[0]
    return np.c_[np.ones(64), rng.standard_normal((64, 7)) * 0.6 ** np.arange(7) @ turn] + 5


def rebuilt(pca):
    parts = [each.to_host() for each in (pca.mean, pca.scores, pca.loadings, pca.residuals)]
    return parts[0] + parts[1] @ parts[2].T + parts[3]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-8), ("float32", 1e-3)])
def test_the_components_are_scikit_learns_and_x_stays(device, data, dtype, tolerance):
    theirs = pytest.importorskip("sklearn.decomposition").PCA(4, svd_solver="full")
    scores = theirs.fit_transform(data)
    pca = solver.PCA(x := cydnn.to_device(data, dtype), 4)
    assert pca.run() == (4, 0, True) and pca.converged.all()
    assert_close(pca.loadings, theirs.components_.T, tolerance)
    assert_close(pca.scores, scores, tolerance)
    assert_close(pca.singular_values, theirs.singular_values_, tolerance)
    assert_close(pca.mean, theirs.mean_, tolerance)
    assert_close(pca.residuals, data - theirs.inverse_transform(scores), 10 * tolerance)
    assert np.array_equal(x.to_host(), data.astype(dtype))


def test_a_run_in_steps_resumes_and_ends_as_one_run_does(handle, data):
    handle.stream = cydnn.Stream()
    whole, stepped = (solver.PCA(cydnn.to_device(data), 2, handle=handle) for _ in range(2))
    whole.run()
    assert [stepped.run(0), stepped.run(2), stepped.run(3)] == [(0, n, False) for n in (0, 2, 5)]
    while not stepped.run(1).component:
        assert not stepped.singular_values.any()
    assert not stepped.scores.to_host()[:, 1].any()
    assert_close(rebuilt(stepped), data)
    assert stepped.run(10_000) == stepped.run(1) == (2, 0, True)
    assert_close(stepped.scores, whole.scores.to_host(), 1e-9)


def test_components_cut_short_say_so_and_are_still_orthogonal(device, data):
    pca = solver.PCA(cydnn.to_device(data), 4, max_iterations=2)
    assert pca.run(7) == (3, 1, False) and pca.run(1).done and not pca.converged.any()
    loadings, scores = pca.loadings.to_host(), pca.scores.to_host()
    assert_close(loadings.T @ loadings, np.eye(4))
    assert_close(scores.T @ scores, np.diag(pca.singular_values**2))
    assert_close(rebuilt(pca), data)


@pytest.mark.parametrize("rank", [0, 2])
def test_components_past_the_datas_rank_are_zero_with_orthonormal_loadings(device, rng, rank):
    x = rng.standard_normal((64, rank)) @ rng.standard_normal((rank, 8))
    pca = solver.PCA(cydnn.to_device(x), 4)
    assert pca.run().done
    assert_close(pca.singular_values, np.linalg.svd(x - x.mean(0))[1][:4], 1e-9)
    assert_close(pca.loadings.to_host().T @ pca.loadings.to_host(), np.eye(4), 1e-9)
    assert_close(rebuilt(pca), x)


@pytest.mark.parametrize("factor", [1e-30, 1e30])
def test_data_whose_squares_leave_float32_has_the_same_components(cpu_handle, data, factor):
    pca = solver.PCA(cydnn.to_device(data * factor, "float32"), 2)
    pca.run()
    assert_close(pca.singular_values, factor * np.linalg.svd(data - data.mean(0))[1][:2], 1e-4)


def test_more_features_than_samples_work(cpu_handle, rng):
    x = rng.standard_normal((5, 30))
    pca = solver.PCA(cydnn.to_device(x.T).transpose(), 5)
    pca.run()
    assert_close(pca.singular_values, np.linalg.svd(x - x.mean(0))[1], 1e-9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"x": cydnn.zeros(4)}, r"the shape \(samples, features\), not \(4,\)"),
        (lambda: {"x": cydnn.zeros((4, 3), "int32")}, "x is int32"),
        (lambda: {"x": cydnn.zeros((4, 3)).fill(np.nan)}, "x holds NaN"),
        (lambda: {"components": 4}, r"components is 4, .* \(4, 3\)"),
        (lambda: {"components": 0.5}, "components must be an int"),
        (lambda: {"max_iterations": 0}, "max_iterations must be 1 or more"),
        (lambda: {"tolerance": np.nan}, "tolerance must be a number"),
    ],
)
def test_a_wrong_argument_is_explained(cpu_handle, change, message):
    with pytest.raises(cydnn.Error, match=f"^PCA: .*{message}"):
        solver.PCA(**{"x": cydnn.zeros((4, 3)), "components": 2} | change())


def test_steps_cannot_be_negative(cpu_handle):
    with pytest.raises(cydnn.ArgumentError, match="^PCA.run: steps must be 0 or more"):
        solver.PCA(cydnn.zeros((4, 3)), 2).run(-1)

import jax
import numpy as np
import pytest
import references
from helpers import close, normal, planted, random_mask, slow, unit
from sklearn.linear_model import orthogonal_mp

import jaxdict as jd

I3 = np.eye(3, dtype=np.float32)

HARD = {
    "atom norms": (jd.OMP(1), [[10, 0], [0.6, 0.8]], [0.6, 0.8], [0, 1]),
    "extreme atom norms": (jd.OMP(3), np.diag([1e-25, 1, 1e25]), [1e-5, 2e-5, 3e-5], [1e20, 2e-5, 3e-30]),
    "small scale": (jd.OMP(2), I3, [3e-4, 2e-4, 0], [3e-4, 2e-4, 0]),
    "stops before the first atom": (jd.OMP(3, 1.0), I3, [0.1, 0, 0], [0, 0, 0]),
    "residual lost to cancellation": (jd.OMP(3, 0.3), I3, [1e4, 1, 0.5], [1e4, 1, 0.5]),
    "stops despite cancellation": (jd.OMP(3, 0.6), I3, [1e4, 1, 0.5], [1e4, 1, 0]),
    "ties": (jd.OMP(2), I3, [2, 2, 2], [2, 2, 0]),
    "zero atom": (jd.OMP(3), [[1, 0, 0], [1, 0, 0], [0, 0, 0], [0, 1, 0]], [2, 1, 1], [2, 0, 0, 1]),
    "too many atoms asked": (jd.OMP(5), I3, [3, 2, 1], [3, 2, 1]),
    "non-negative": (jd.OMP(2, positive=True), [[1, 0], [0.6, 0.8]], [-1, 2], [0, 1]),
    "integers": (jd.OMP(3, 10), I3, np.array([200, 100, 50], np.uint8), [200, 100, 50]),
    "wide integers": (jd.OMP(3), I3, [2**40, 2**39, 0], [2**40, 2**39, 0]),
}


@pytest.mark.parametrize("case", HARD)
def test_hard_inputs(path, case):
    coder, D, x, expected = HARD[case]
    codes = jd.encode(coder, np.float32(D), x if "integers" in case else np.float32(x))
    np.testing.assert_allclose(codes.dense(), expected, rtol=1e-5)
    assert codes.status == jd.Status.OK


@pytest.mark.parametrize("count", [255, slow(2048)])
def test_close_correlations(path, count):
    X = np.zeros((count, 256), np.float32)
    winners = 1 + np.arange(count) % 255
    X[:, 0], X[np.arange(count), winners] = 1, 1 + 2.0**-12
    assert np.array_equal(jd.encode(jd.OMP(1), np.eye(256), X).indices[:, 0], winners)


def test_masked_atoms_are_compared_by_their_observed_norms(path):
    codes = jd.encode(jd.OMP(1), [[0.5] * 4, [1, 0, 0, 0]], [2, 2, np.nan, 2], mask=[True, True, False, True])
    close(codes.dense(), [4, 0])


@pytest.mark.slow_in_jax
@pytest.mark.parametrize(("count", "sparsity"), [(50, 20), slow(2048, 5)])
def test_matches_scikit_learn(path, x64, count, sparsity):
    D, X = unit(normal(0, 100, 37, dtype=float)), normal(1, count, 37, dtype=float)
    close(jd.encode(jd.OMP(sparsity), D, X).dense(), orthogonal_mp(D.T, X.T, n_nonzero_coefs=sparsity).T, 1e-10)
    close(
        jd.encode(jd.OMP(37, 4.0), D, X[:50]).dense(),
        orthogonal_mp(D.T, X[:50].T, tol=16.0).T * (np.linalg.norm(X[:50], axis=1) > 4)[:, None],
        1e-10,
    )


def test_signals_that_stop_at_different_sizes_keep_their_own_codes(path, x64):
    """Pure JAX takes those that need many atoms aside, in groups."""
    D, X = unit(normal(0, 60, 24, dtype=float)), normal(1, 700, 24, dtype=float)
    X *= (np.geomspace(1.1, 30, 700)[np.arange(700) * 3 % 700] / np.linalg.norm(X, axis=1))[:, None]
    codes = jax.jit(jd.encode)(jd.OMP(24, 1.0), D, X)
    close(codes.dense(), orthogonal_mp(D.T, X.T, tol=1.0).T, 1e-9)
    assert np.sum(codes.nonzeros() <= 8) > 128 and np.sum(codes.nonzeros() > 8) > 256


@pytest.mark.parametrize("order_recursive", [False, True])
@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.slow_in_jax
def test_matches_the_reference_on_coherent_masked_atoms(path, x64, positive, order_recursive):
    D = (normal(0, 45, 26, dtype=float) + 0.7) * np.linspace(0.1, 9, 45)[:, None]
    X, mask = normal(1, 20, 26, dtype=float) + 1, random_mask(2, (20, 26), 0.9)
    settings = {"sparsity": 17, "max_residual": 0.5, "positive": positive, "order_recursive": order_recursive}
    expected = [references.omp(D[:, seen], x[seen], **settings) for x, seen in zip(X, mask, strict=True)]
    close(jd.encode(jd.OMP(**settings), D, X, mask).dense(), expected, 1e-8)


@pytest.mark.parametrize("order_recursive", [False, True])
@pytest.mark.parametrize("count", [12, slow(2048)])
def test_complex_matches_the_reference(count, order_recursive):
    D, _, X = planted(0, n=count, dtype=np.complex64)
    expected = [references.omp(D, x, 4, order_recursive=order_recursive) for x in X[:12]]
    close(jd.encode(jd.OMP(4, order_recursive=order_recursive), D, X).dense()[:12], expected)


@pytest.mark.parametrize("seed", range(5))
def test_residuals_are_orthogonal_to_the_support_and_within_the_limit(path, seed):
    D, X, limit = normal(seed, 70, 20), normal(seed + 10, 200, 20), 0.5 + seed / 2
    codes = jd.encode(jd.OMP(10, limit), D, X)
    residuals = X - np.asarray(codes.decode(D))
    assert np.abs(residuals @ unit(D).T)[np.asarray(codes.dense()) != 0].max() < 1e-4
    assert np.array_equal(codes.status == jd.Status.OK, np.linalg.norm(residuals, axis=1) <= limit)
    assert np.all(codes.nonzeros()[codes.status == jd.Status.NOT_CONVERGED] == 10)


@pytest.mark.slow_in_jax
def test_exact_signals_take_no_spare_atoms(path):
    D, Z, X = planted(0, atoms=80, features=64, noise=0)
    assert np.array_equal(jd.encode(jd.OMP(10), D, X).dense() != 0, Z != 0)


def test_a_code_that_overflows_is_reported(path):
    codes = jd.encode(jd.OMP(3), 1e-30 * I3, [1e30, 0, 0])
    assert codes.status == jd.Status.NON_FINITE and not np.any(codes.values)


@pytest.mark.parametrize("order_recursive", [False, True])
@pytest.mark.slow_in_jax
def test_stays_accurate_up_to_a_full_support(path, order_recursive):
    D, X = jd.dct_dictionary((8, 8), 256), normal(0, 500, 64)
    X -= X.mean(1, keepdims=True)
    close(jd.encode(jd.OMP(64, order_recursive=order_recursive), D, X).decode(D), X, 2e-3)

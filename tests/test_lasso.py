import numpy as np
import pytest
from helpers import KEY, close, normal, planted, random_mask, unit
from references import lasso, relative_gaps
from sklearn.linear_model import ElasticNet, MultiTaskLasso

import jaxdict as jd

HARD = {
    "atom norms": (jd.Lasso(100), 100 * np.eye(3), [300, 0, 0], [2.99, 0, 0]),
    "small scale": (jd.Lasso(1e-8), np.eye(3), [3e-8, -2e-8, 0.5e-8], [2e-8, -1e-8, 0]),
    "ties": (jd.Lasso(1), np.eye(3), [2, 2, 2], [1, 1, 1]),
    "no penalty": (jd.Lasso(0), np.eye(3), [3, -2, 1], [3, -2, 1]),
    "ridge alone": (jd.Lasso(0, 1), np.eye(3), [3, -2, 1], [1.5, -1, 0.5]),
    "huge penalty": (jd.Lasso(1e30), np.eye(3), [1e-20, 0, 0], [0, 0, 0]),
    "non-negative": (jd.Lasso(0, positive=True), [[1, 0], [0.6, 0.8]], [-1, 2], [0, 1]),
}


@pytest.mark.parametrize("case", HARD)
def test_hard_inputs(path, case):
    coder, D, x, expected = HARD[case]
    codes = jd.encode(coder, np.float32(D), np.float32(x))
    np.testing.assert_allclose(codes.dense(), expected, rtol=1e-5)
    assert codes.status == jd.Status.OK


def test_duplicate_atoms_share_one_coefficient(path):
    z = np.asarray(jd.encode(jd.Lasso(1), np.float32([[1, 0, 0], [1, 0, 0], [0, 1, 0]]), np.float32([3, 2, 0])).dense())
    assert z.min() >= 0
    close([z[0] + z[1], z[2]], [2, 1], 1e-5)


def dictionaries(seed):
    base = normal(seed, 60, 20, dtype=float)
    return {
        "uneven norms": base * np.geomspace(0.1, 10, 60)[:, None],
        "coherent": unit(base + 2),
        "ties": np.sign(base),
        "near duplicates": unit(np.vstack([base[:20], base[:20], base[:20] + 1e-4 * base[20:40]])),
        "low rank": base[:, :5] @ base[:5],
    }


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.slow_in_jax
@pytest.mark.optimised
def test_the_optimum_is_reached_at_any_support_size(path, x64, positive):
    X = np.round(2 * normal(5, 300, 20, dtype=float))
    for name, D in dictionaries(0).items():
        for l1, l2 in [(2, 0), (0.3, 0), (0.02, 0), (0.05, 0.5)]:
            exact, rough = (jd.encode(jd.Lasso(l1, l2, positive), D.astype(t), X.astype(t)) for t in "df")
            assert np.all(exact.status == jd.Status.OK) and np.all(rough.status == jd.Status.OK), (name, l1)
            assert relative_gaps(D, X, exact.values, l1, l2, positive).max() < 1.01e-6, (name, l1)
            assert not positive or min(float(exact.values.min()), float(rough.values.min())) >= 0

            # At a small l1, rounding a code to float32 spoils its dual point, but its objective is as stated.
            best, found = (
                np.sum((X - Z @ D) ** 2 / 2, 1) + np.sum(l1 * abs(Z) + l2 / 2 * Z**2, 1)
                for Z in (np.asarray(codes.values, float) for codes in (exact, rough))
            )
            lengths = np.abs(exact.values) @ np.linalg.norm(D, axis=1)
            rounding = 2 * np.finfo("f").eps * lengths * (lengths + np.linalg.norm(X, axis=1))
            assert np.all(found - best <= 1e-6 * best + rounding), (name, l1)


@pytest.mark.parametrize("name", ["coherent", "near duplicates"])
@pytest.mark.slow_in_jax
@pytest.mark.optimised
def test_rounding_does_not_build_up_over_long_searches(path, name):
    D, X = dictionaries(1)[name].astype("f"), np.round(2 * normal(6, 9000, 20))
    codes = jd.encode(jd.Lasso(0.02), D, X[3600:4800])
    assert np.all(codes.status == jd.Status.OK)


@pytest.mark.slow_in_jax
def test_float32_reaches_its_stated_gap_on_ordinary_data(path):
    D, X = unit(normal(0, 128, 32)), unit(normal(1, 600, 32))
    assert relative_gaps(D, X, jd.encode(jd.Lasso(0.1), D, X).values, 0.1).max() < 1e-5


def test_matches_scikit_learn(path, x64):
    D, _, X = planted(0, dtype=float)
    peer = ElasticNet(0.3 / 16, l1_ratio=2 / 3, fit_intercept=False, tol=1e-12, max_iter=10**5).fit(D.T, X.T)
    close(jd.encode(jd.Lasso(0.2, 0.1, tolerance=1e-12), D, X).dense(), peer.coef_, 1e-8)


@pytest.mark.slow_in_jax
def test_running_out_of_steps_is_reported(path):
    D, X = unit(normal(0, 60, 20)), normal(1, 5, 20)
    codes = jd.encode(jd.Lasso(0.01, max_steps=3), D, X)
    assert np.all(codes.status == jd.Status.NOT_CONVERGED) and np.all(codes.nonzeros() > 0)


def test_complex_masked(x64):
    (D, _, X), mask = planted(0, dtype=complex), random_mask(1, (40, 16))
    codes = jd.encode(jd.Lasso(0.2), D, X, mask)
    for x, z, seen in zip(X, codes.values, mask, strict=True):
        assert relative_gaps(D[:, seen], x[None, seen], z[None], 0.2) < 1.01e-6


@pytest.mark.parametrize(("dtype", "positive"), [(float, False), (float, True), (complex, False)])
def test_group_lasso_closes_the_gap(x64, dtype, positive):
    D, X = normal(0, 20, 12, dtype=dtype) * np.linspace(0.3, 2, 20)[:, None], normal(1, 30, 12, dtype=dtype)
    groups = list("abcabcabcddeeeeeeffg")
    codes = jd.encode(jd.GroupLasso(4.0, groups, 0.1, positive), D, X)
    assert np.all(codes.status == jd.Status.OK) and 0 < codes.nonzeros().mean() < 18
    assert relative_gaps(D, X, codes.values, 4.0, 0.1, positive, groups).max() < 1.01e-6


def test_joint_lasso_matches_scikit_learn_for_each_set_and_skips_bad_signals(x64):
    D, X = normal(0, 20, 12, dtype=float), normal(1, 2, 6, 12, dtype=float) * np.geomspace(0.1, 3, 6)[None, :, None]
    X[:, 0] = np.nan
    codes = jd.encode(jd.JointLasso(5.0, tolerance=1e-12), D, X)
    assert codes.status.tolist() == [[jd.Status.NON_FINITE] + [jd.Status.OK] * 5] * 2
    for signals, values in zip(X[:, 1:], codes.values[:, 1:], strict=True):
        close(values, MultiTaskLasso(5.0 / 12, fit_intercept=False, tol=1e-13).fit(D.T, signals.T).coef_, 1e-6)


@pytest.mark.parametrize(
    ("coder", "size"),
    [
        (jd.Lasso(0.1, 0.2), lambda Z: np.abs(Z).sum()),
        (jd.GroupLasso(0.1, np.arange(24) // 3, 0.2), lambda Z: np.linalg.norm(Z.reshape(-1, 3), axis=1).sum()),
        (jd.JointLasso(0.1, 0.2), lambda Z: np.linalg.norm(Z, axis=0).sum()),
    ],
)
@pytest.mark.slow
def test_the_learning_loss_is_the_coders_objective(coder, size):
    D, _, X = planted(0)
    learner, Z = jd.Alternating(coder, jd.BlockDescent()), np.asarray(jd.encode(coder, D, X).dense())
    _, history = jd.fit(learner, learner.init(D), X, key=KEY, steps=4)
    close(history.loss[0], (0.5 * np.sum((X - Z @ D) ** 2) + 0.1 * size(Z) + 0.1 * np.sum(Z**2)) / len(X))
    assert history.loss[-1] < history.loss[0]


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("n_atoms", [1, 2, 3, 4])
def test_a_few_atoms(kernels, n_atoms, positive):
    """The kernel tries every pattern of signs, unless the atoms are nearly dependent."""
    spread = normal(n_atoms, n_atoms, 5) * np.float32([[1], [30], [0.1], [2]])[:n_atoms]
    X = normal(0, 150, 5)
    X[7], X[9], X[11] = 0, spread[0], np.nan
    weights = abs(normal(1, len(X), n_atoms))
    for D in (spread, 1 + spread / 300, np.vstack([spread[:1], spread[:-1]])):
        for l1, l2 in [(weights / 3, 0.0), (weights * 0, 0.0), (weights, 0.5)]:
            codes = jd.encode(jd.Lasso(l1, l2, positive), D, X)
            assert np.flatnonzero(codes.status).tolist() == [11] and not np.any(codes[11].values)
            for x, z, weight in zip(
                *(np.delete(np.asarray(a, float), 11, 0)[::3] for a in (X, codes, l1)), strict=True
            ):
                found, least = (
                    np.sum((x - c @ D) ** 2) / 2 + weight @ abs(c) + l2 / 2 * c @ c
                    for c in (z, lasso(D, x, weight, l2, positive))
                )
                assert found <= least * (1 + 1e-5) + 1e-10 and (z.min() >= 0 or not positive)

"""Simplex coding, basis pursuit, weighted lassos and warm starts, against float64 references."""

import jax
import numpy as np
import pytest
import references
from helpers import KEY, close, normal, planted, random_mask, slow, unit
from test_optimality import MASK, WHOLE, misfits, problems, rounding, solved

import jaxdict as jd

D, Z, X = planted(0)
WEIGHTS = np.where(normal(1, *Z.shape) > 1.3, 0, 0.1 * np.exp(normal(2, *Z.shape))).astype("f")


def each_signal(solve, D, X, mask, *more):
    return [solve(D * seen, x * seen, *rest) for x, seen, *rest in zip(X, mask, *more, strict=True)]


@pytest.mark.slow_in_jax
@pytest.mark.optimised
def test_simplex_is_at_the_optimum(path):
    for name, (D, X) in problems(40).items():
        for mask in (WHOLE, MASK):
            Z, ok = solved(jd.Simplex(), D, X, mask)
            best = np.array(each_signal(references.simplex, D, X, mask))
            seen = mask.any(1)
            assert Z.min() >= 0 and np.abs(Z.sum(1) - seen).max() < 1e-6, name
            assert np.array_equal(ok, seen) or name.endswith("?"), name
            found, least = np.sqrt(misfits(D, X, Z, mask)), np.sqrt(misfits(D, X, best, mask))
            assert np.all((found <= least * (1 + 1e-5) + np.sqrt(rounding(D, X, best, mask)))[ok]), name


@pytest.mark.slow_in_jax
def test_simplex_on_odd_hulls(path):
    corners = np.float32([[0, 0], [4, 0], [0, 4], [4, 0]])
    signals = np.float32([[1, 2], [0, 0], [-1, -1], [3, 3], [1e30, 0], [1e-30, 0], [2 + 1e4, 2 + 1e4]])
    expected = [[1, 2], [0, 0], [0, 0], [2, 2], [4, 0], [0, 0], [2, 2]]
    codes = jd.encode(jd.Simplex(), corners, signals)
    assert np.allclose(codes.decode(corners), expected, atol=1e-2) and not np.any(codes.status)
    for atoms in (0 * corners, 0 * corners + 3):
        codes = jd.encode(jd.Simplex(), atoms, signals)
        assert np.allclose(codes.values.sum(1), 1) and not np.any(codes.status)


def test_simplex_takes_complex_data_as_pairs_of_features():
    D, _, X = planted(0, dtype=np.complex64)
    expected = [references.simplex(np.hstack([D.real, D.imag]), np.r_[x.real, x.imag]) for x in X]
    close(jd.encode(jd.Simplex(), D, X).dense(), expected, 1e-3)


@pytest.mark.slow_in_jax
@pytest.mark.optimised
@pytest.mark.parametrize("positive", [False, True])
def test_basis_pursuit_is_at_the_optimum(path, positive):
    for name in ("gaussian", "exact", "large", "coherent", "spectra", "far offset", "near duplicates?"):
        D, X = problems(50)[name]
        for mask, share in [(WHOLE, 0), (MASK, 0), (WHOLE, 0.003), (MASK, 0.1)]:
            norms = np.linalg.norm(X * mask, axis=1).astype(float)
            bound = share * np.median(norms)
            Z, ok = solved(jd.BasisPursuit(bound, positive), D, X, mask)
            residuals = np.sqrt(2 * misfits(D, X, Z, mask))
            assert np.all((residuals <= (bound * (1 + 1e-6) or 1e-4 * norms))[ok]), (name, share)
            for i in range(0, len(X), 6):
                best = references.basis_pursuit(D * mask[i], X[i] * mask[i], bound, positive)
                assert ok[i] or best is None or name.endswith("?"), (name, share)
                assert not ok[i] or best is None or abs(Z[i]).sum() <= abs(best).sum() * 1.001, (name, share)


@pytest.mark.slow_in_jax
@pytest.mark.optimised
def test_rounding_never_takes_basis_pursuit_over_its_bound(path):
    D, _, X = planted(0, n=20000, atoms=96, features=32, sparsity=5, noise=0)
    for bound in np.float32([3e-4, 0.1]):
        codes = jd.encode(jd.BasisPursuit(bound), D, X)
        residuals = np.linalg.norm(X - np.asarray(codes.values, float) @ D, axis=1)
        assert not np.any(codes.status) and residuals.max() <= bound


@pytest.mark.parametrize("dtype", [np.float32, slow(np.float64), slow(np.complex64)])
@pytest.mark.slow_in_jax
@pytest.mark.optimised
def test_exact_basis_pursuit_recovers_sparse_codes_and_nothing_more(path, x64, dtype):
    D, Z, X = planted(0, atoms=96, features=48, sparsity=4, noise=0, dtype=dtype)
    codes = jd.encode(jd.BasisPursuit(), D, X)
    assert not np.any(codes.status) and np.array_equal(np.asarray(codes) != 0, Z != 0)
    close(codes.dense(), Z, 1e-10 if dtype == np.float64 else 1e-4)


@pytest.mark.optimised
def test_exact_complex_basis_pursuit_converges_on_signals_that_are_not_sparse():
    D, _, X = planted(0, atoms=48, features=20, sparsity=16, n=8, dtype=np.complex64)
    inverse = np.linalg.pinv(D.astype(complex))
    shrunk = duals = np.zeros((8, 48), complex)
    for _ in range(5000):  # Douglas-Rachford splitting.
        best = shrunk - duals - ((shrunk - duals) @ D - X) @ inverse
        shrunk = (best + duals) * np.maximum(1 - 0.1 / abs(best + duals), 0)
        duals = duals + best - shrunk
    codes = jd.encode(jd.BasisPursuit(), D, X)
    assert not np.any(codes.status)
    close(codes.decode(D), X, 1e-5)
    close(abs(codes.values).sum(1), abs(best).sum(1), 1e-5)


@pytest.mark.slow_in_jax
def test_a_bound_that_no_code_meets_is_reported_with_the_closest_fit(path):
    codes = jd.encode(jd.BasisPursuit(0.5), np.eye(3)[:2], [[3, 4, 1], [3, 4, 0.4], [0.1, 0.2, 0.3], [0, 0, 2]])
    assert codes.status.tolist() == [1, 0, 0, 1]
    assert np.allclose(codes.dense(), [[3, 4], np.array([3, 4]) - 0.3 / 2**0.5, [0, 0], [0, 0]], atol=1e-4)


@pytest.mark.slow_in_jax
@pytest.mark.optimised
@pytest.mark.parametrize("positive", [False, True])
def test_weighted_lassos_are_at_the_optimum(path, positive):
    for name, (D, X) in problems(60).items():
        rng = np.random.default_rng(0)
        weights = np.float32(10 ** rng.uniform(-3, 0, (len(X), len(D))) * (rng.random((len(X), len(D))) > 0.05))
        if name == "rank 5?":  # In float64, unpenalised atoms would fit the signals by their rounding errors.
            weights = np.maximum(weights, 1e-3)
        for mask in (WHOLE, MASK):
            Z, ok = solved(jd.Lasso(weights, positive=positive), D, X, mask)
            best = each_signal(lambda D, x, l1: references.lasso(D, x, l1, 0, positive), D, X, mask, weights)
            found, least = (misfits(D, X, C, mask) + np.sum(weights * np.abs(C), 1) for C in (Z, np.array(best)))
            assert np.all((found <= least * (1 + 1e-4) + rounding(D, X, Z, mask))[ok]), name
            assert ok.all() or name.endswith("?"), name


def test_weights_broadcast_as_the_signals_do():
    def code(l1, X):
        return np.asarray(jd.encode(jd.Lasso(l1), D, X))

    expected = code(WEIGHTS, X)
    close(code(WEIGHTS.reshape(4, 10, -1), X.reshape(4, 10, -1)), expected.reshape(4, 10, -1))
    close(jax.vmap(lambda l1, x: jd.encode(jd.Lasso(l1), D, x).values)(WEIGHTS, X), expected)
    close(code(WEIGHTS[0], X)[0], expected[0])
    close(code(np.linspace(0.1, 0.5, 40)[:, None], X)[-1], code(0.5, X)[-1])


def test_a_bad_traced_weight_spoils_only_its_signal():
    codes = jax.jit(lambda l1: jd.encode(jd.Lasso(l1), D, X))(np.where(np.arange(40)[:, None] == 3, -1, WEIGHTS))
    assert np.flatnonzero(codes.status).tolist() == [3] and codes.status[3] == jd.Status.INVALID_SETTING


@pytest.mark.parametrize("kind", ["group", slow("joint")])
def test_grouped_lassos_take_a_penalty_for_each_atom(x64, kind):
    D, _, X = planted(0, dtype=float)
    l1 = np.repeat([0, 0.1, 0.5, 0.2, 9, 0.3], 4)
    coder = jd.JointLasso(l1) if kind == "joint" else jd.GroupLasso(l1, np.arange(24) // 4)
    codes = jd.encode(coder, D, X)

    def norms(rows):
        squares = rows**2
        return np.sqrt(squares.sum(0) + 0 * rows if kind == "joint" else squares.reshape(-1, 6, 4).sum(2).repeat(4, 1))

    Z, correlations = np.asarray(codes), (X - np.asarray(codes) @ D) @ D.T
    assert not np.any(codes.status) and Z[:, :4].all() and not Z[:, 16:20].any()
    assert np.all(norms(correlations) <= l1 + 1e-6) and np.allclose(correlations * norms(Z), l1 * Z, atol=1e-6)


def test_weights_follow_their_signals_into_minibatches():
    l1 = np.where(np.arange(40)[:, None] % 2, 0.1, 1e9).astype("f")  # Only the odd signals get codes.
    damaged = np.where(np.arange(40)[:, None] % 2, X, X[::-1])

    def learn(X):
        learner = jd.Alternating(jd.Lasso(l1), jd.BlockDescent(), upkeep=None)
        return jd.fit(learner, learner.init(D), X, key=KEY, steps=2, batch_size=20)[1]

    assert np.array_equal(learn(X).nonzeros[0], learn(damaged).nonzeros[0]) and learn(X).nonzeros[0] > 0


ITERATIVE = {
    "lasso": lambda **options: jd.Lasso(0.05, **options),
    "weighted": lambda **options: jd.Lasso(WEIGHTS, positive=True, **options),
    "group": lambda **options: jd.GroupLasso(0.05, np.arange(24) // 2, **options),
    "joint": lambda **options: jd.JointLasso(0.5, **options),
    "simplex": jd.Simplex,
    "basis-pursuit": lambda **options: jd.BasisPursuit(0.2, **options),
}


@pytest.mark.parametrize("name", ITERATIVE)
@pytest.mark.slow_in_jax
def test_no_start_changes_the_optimum(path, name):
    atoms, mask = D * np.linspace(0.5, 2, 24, dtype="f")[:, None], random_mask(0, X.shape, 0.9)
    expected = jd.encode(ITERATIVE[name](), atoms, X, mask, start=0 * Z)
    for start in (expected.values, Z, -30 * normal(0, *Z.shape), np.full_like(Z, np.nan), 1e30 * Z):
        codes = jd.encode(ITERATIVE[name](), atoms, X, mask, start=start)
        assert not np.any(codes.status)
        close(codes.decode(atoms), expected.decode(atoms), 5e-3)


@pytest.mark.slow_in_jax
@pytest.mark.parametrize("count", [40, 400])
def test_a_good_start_saves_the_steps(path, count):
    D, X = unit(normal(0, 90, 40)), normal(1, count, 40)
    best = jd.encode(jd.Lasso(0.4), D, X)
    assert best.nonzeros().max() > 24 and np.all(jd.encode(jd.Lasso(0.4, max_steps=3), D, X).status)
    again = jd.encode(jd.Lasso(0.4, max_steps=3), D, X, start=best)
    assert not np.any(again.status)
    close(again.values, best.values, 1e-3)


@pytest.mark.parametrize(("dtype", "positive"), [(float, False), (float, True), (complex, False)])
def test_matching_pursuit_matches_the_reference(x64, dtype, positive):
    D, _, X = planted(0, dtype=dtype)
    D, mask = D * np.linspace(0.5, 2, 24)[:, None], random_mask(0, X.shape)
    for steps, observed in ((4, None), (40, mask)):
        codes = jd.encode(jd.MatchingPursuit(steps, positive), D, X, observed)
        seen = np.ones_like(mask) if observed is None else observed
        expected = each_signal(lambda D, x, steps=steps: references.matching_pursuit(D, x, steps, positive), D, X, seen)
        close(codes.dense(), expected, 1e-9)
        assert np.array_equal(codes.nonzeros(), np.count_nonzero(expected, axis=1))

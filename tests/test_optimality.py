"""`OK` means that the answer is right, by checks in float64 that share nothing with the solvers."""

import numpy as np
import pytest
import references
from helpers import normal, planted, random_mask, slow, unit
from scipy.optimize import nnls

import jaxdict as jd

COUNT, ATOMS, FEATURES = 48, 65, 33  # One shape, so that each coder compiles once.
GAUSSIAN, NOISE = unit(normal(0, ATOMS, FEATURES)), normal(1, COUNT, FEATURES)
MASK = random_mask(2, NOISE.shape, np.linspace(0, 1, COUNT)[:, None])
WHOLE = np.ones_like(MASK)
GROUPS = np.arange(ATOMS) // 3


def mixtures(seed, D, noise):
    rng = np.random.default_rng(seed)
    clean = [rng.dirichlet(np.ones(4)) @ D[rng.choice(len(D), 4, replace=False)] for _ in range(COUNT)]
    return clean + noise * rng.normal(size=NOISE.shape)


def spectra(seed):
    """Smooth, positive and nearly parallel, as in a spectral library."""
    bumps = np.exp(-(((np.arange(FEATURES)[None] - np.linspace(0, FEATURES, 12)[:, None]) / 4) ** 2))
    return 0.5 + 0.1 * normal(seed, ATOMS, 12) @ bumps + 0.005 * normal(seed + 1, ATOMS, FEATURES)


def problems(seed):
    """Dictionaries and signals by name. Those whose name ends in "?" may not determine their codes in float32."""
    G, X, S = unit(normal(seed, ATOMS, FEATURES)), normal(seed + 1, COUNT, FEATURES), spectra(seed)
    column = np.r_[1000, np.zeros(FEATURES - 1)]
    found = {
        "gaussian": (G, X),
        "exact": (G, mixtures(seed, G, 0)),
        "large": (G, 2e4 * X),
        "atom norms": (G * np.geomspace(1e-6, 1e6, ATOMS)[:, None], X),
        "coherent": (unit(G + 0.5), X + 1),
        "spectra": (S, mixtures(seed, S, 0.003)),
        "spectra and a column": (S + column, mixtures(seed, S, 0.003) + column),
        "offset": (G + 1000, X / 3 + 1000),
        "far offset": (unit(G + 3.5), X + 1000),
        "near duplicates?": (np.vstack([G[:33], G[:32] + 1e-4 * G[33:]]), X),
        "rank 5?": (G[:, :5] @ G[:5], X),
        "feature scales?": (G * np.geomspace(1e-3, 1e4, FEATURES), X),
    }
    return {name: (D.astype(np.float32), X.astype(np.float32)) for name, (D, X) in found.items()}


def solved(coder, D, X, mask):
    """The codes in double precision, and which are `OK`."""
    codes = jd.encode(coder, D, X, mask)
    assert np.all(codes.status <= jd.Status.NOT_CONVERGED)
    return *references.widen(np.asarray(codes.dense())), np.asarray(codes.status == jd.Status.OK)


def misfits(D, X, Z, mask):
    return np.sum(np.abs((X - Z @ D) * mask) ** 2, 1) / 2


def rounding(D, X, Z, mask):
    """What rounding these codes to float32 may add to their misfit, up to that of an error of 1.2e-4 of the signal."""
    norms = np.linalg.norm(X * mask, axis=1).astype(float)
    lengths = np.sum(np.abs(Z) * np.sqrt(mask @ np.abs(D.T).astype(float) ** 2), 1)
    return np.minimum(1e-6 * (norms + lengths), 1.3e-4 * norms) ** 2 / 2


@pytest.mark.slow_in_jax
@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.optimised
def test_the_lasso_is_at_the_optimum(path, positive):
    for name, (D, X) in problems(10).items():
        for mask, l1, l2 in [(WHOLE, 0, 0), (MASK, 0, 0), (MASK, 1e-3, 0), (WHOLE, 1e-3, 0), (MASK, 0.3, 1e-3)]:
            Z, ok = solved(jd.Lasso(l1, l2, positive), D, X, mask)
            best = np.array(
                [references.lasso(D * seen, x * seen, l1, l2, positive) for x, seen in zip(X, mask, strict=True)]
            )
            found, least = (misfits(D, X, C, mask) + np.sum(l1 * abs(C) + l2 / 2 * C**2, 1) for C in (Z, best))
            assert np.all((found <= least * (1 + 1e-4) + rounding(D, X, Z, mask))[ok]), (name, l1)
            assert np.all(found <= misfits(D, X, 0 * Z, mask) * (1 + 1e-6)), (name, l1)
            assert not positive or Z.min() >= 0
            assert ok.all() or name.endswith("?"), (name, l1)


@pytest.mark.parametrize(
    "options",
    [{}, {"positive": True}, {"order_recursive": True}],
    ids=["plain", "positive", "order-recursive"],
)
def test_omp_has_the_fit_of_float64(path, options):
    rows = slice(None, None, 4 if options.get("order_recursive") else 1)  # That reference is slow.
    for name, (D, X) in problems(20).items():
        for mask in (MASK, WHOLE):
            Z, ok = solved(jd.OMP(8, **options), D, X, mask)
            assert ok.all() or name.endswith("?"), name
            assert np.all(misfits(D, X, Z, mask) <= misfits(D, X, 0 * Z, mask) * (1 + 1e-6)), name
            Z, ok, X_rows, mask = Z[rows], ok[rows], X[rows], mask[rows]
            found, slack = misfits(D, X_rows, Z, mask), 1.2e-4**2 * misfits(D, X_rows, 0 * Z, mask)
            refitted, greedy = np.zeros_like(Z), np.zeros_like(Z)
            for i, (x, seen) in enumerate(zip(X_rows.astype(float), mask, strict=True)):
                atoms = (D * seen).astype(float)
                refitted[i, Z[i] != 0] = np.linalg.lstsq(atoms[Z[i] != 0].T, x * seen)[0]
                greedy[i] = references.omp(atoms, x * seen, 8, **options)
            assert np.all((found <= misfits(D, X_rows, refitted, mask) * (1 + 1e-5) + slack)[ok]), name
            # Rounding can tip a near tie between atoms, and so the rest of a greedy search.
            ratios = (found / (misfits(D, X_rows, greedy, mask) + slack + 1e-300))[ok]
            assert np.all(ratios < 2) and np.count_nonzero(ratios > 1.01) <= len(Z) / 6, name


@pytest.mark.parametrize("kind", ["group", slow("positive group"), slow("joint"), slow("complex")])
def test_penalised_codes_meet_their_optimality_conditions(kind):
    make = {
        "group": lambda l1: jd.GroupLasso(l1, GROUPS, max_steps=2000),
        "positive group": lambda l1: jd.GroupLasso(l1, GROUPS, positive=True, max_steps=2000),
        "joint": lambda l1: jd.JointLasso(l1, max_steps=2000),
        "complex": lambda l1: jd.Lasso(l1, max_steps=2000),
    }[kind]

    def sizes(entries):
        squares = np.abs(entries) ** 2
        if kind == "joint":
            return np.sqrt(squares.sum(0, keepdims=True)) + 0 * squares
        return np.sqrt(squares if kind == "complex" else squares @ (GROUPS[:, None] == GROUPS))

    def total(entries):
        return entries.sum() + 0 * entries[:, 0] if kind == "joint" else entries.sum(1)

    certified = 0
    for name, (D, X) in problems(30).items():
        D, X = (
            (D * np.exp(1j * np.arange(FEATURES)).astype(np.complex64), X + 1j * X[::-1])
            if kind == "complex"
            else (D, X)
        )
        for mask, l1 in [(MASK, 0), (WHOLE, 1e-3), (MASK, 1)]:
            Z, ok = solved(make(l1), D, X, mask)
            assert ok.all() or not (name == "gaussian" and l1 == 1)
            residuals = (X - Z @ D) * mask
            cost = total(l1 * np.abs(Z) ** 2 / np.maximum(sizes(Z), 1e-300))
            objective, slack = total(np.abs(residuals) ** 2) / 2 + cost, total(rounding(D, X, Z, mask)[:, None])
            assert np.all(objective <= total(np.abs(X * mask) ** 2) / 2 * (1 + 1e-5)), (name, l1)

            # No atom pulls harder than its penalty, and each that is used pulls just that hard, along its value.
            pulls = residuals @ D.conj().T
            free = Z > 0 if kind == "positive group" else sizes(Z) > 0
            errors = np.where(
                free,
                np.abs(pulls - l1 * Z / np.maximum(sizes(Z), 1e-300)),
                np.maximum(sizes(np.maximum(pulls, 0) if kind == "positive group" else pulls) - l1, 0),
            )
            reach = sizes(np.sqrt(mask @ np.abs(D.T).astype(float) ** 2)) + 1e-300
            assert np.all(((errors / reach).max(1) ** 2 / 2 <= 1e-5 * objective + 2 * slack)[ok]), (name, l1)
            certified += ok.sum()
    assert certified > 10 * COUNT


def evidence_gains(D, x, priors, noise):
    """How far the log evidence would rise if one prior variance took its best value, and the posterior mean."""
    root = np.linalg.qr(np.vstack([D * priors[:, None] ** 0.5, noise * np.eye(len(x))]), mode="r")
    atoms, signal = np.linalg.solve(root.T, D.T), np.linalg.solve(root.T, x)
    s, q = np.sum(atoms**2, 0), signal @ atoms

    def rise(changes):
        return (q**2 * changes / (1 + changes * s) - np.log1p(changes * s)) / 2

    return rise(np.maximum((q**2 - s) / s**2, -priors)), priors * q


@pytest.mark.parametrize("learned", [False, True], ids=["given noise", "learned noise"])
def test_bayes_is_at_a_maximum_of_the_evidence(path, learned):
    for name, (D, X) in problems(40).items():
        for mask, noise in [(MASK, 0.01), (WHOLE, 0.3)]:
            belief = jd.posterior(jd.SparseBayes(None if learned else noise), D, X, mask)
            status, means, priors, noises = map(
                np.asarray, (belief.status, belief.mean, belief.prior_variances, belief.noise_std)
            )
            assert np.all(status <= jd.Status.NOT_CONVERGED), name
            assert np.mean(status == jd.Status.OK) > 0.8 or name not in (
                "gaussian",
                "coherent",
                "spectra",
                "atom norms",
            )
            norms = np.linalg.norm(X * mask, axis=1)
            # Under a millionth of the signal, the noise is the data's own rounding.
            for i in np.flatnonzero((status == jd.Status.OK) & (noises > 2e-6 * norms) & (norms > 0)):
                atoms, x = references.widen(D[:, mask[i]], X[i, mask[i]])
                gains, mean = evidence_gains(atoms, x, priors[i].astype(float), float(noises[i]))
                assert gains.max() < 1e-3 * len(x) + 0.05, (name, i)
                assert np.linalg.norm((mean - means[i]) @ atoms) < noises[i] * len(x) ** 0.5 / 2, (name, i)


def test_bayes_gives_error_bars_to_large_coefficients(path):
    for name in ("gaussian", "spectra"):
        D, X = problems(40)[name]
        X = X + np.geomspace(0.1, 3000, len(X), dtype=np.float32)[:, None] * D[0]
        belief = jd.posterior(jd.SparseBayes(0.01), D, X, MASK)
        solved_rows = np.flatnonzero((belief.status == jd.Status.OK) & MASK.any(1))
        assert len(solved_rows) > len(X) / 2
        for i in solved_rows:
            priors = np.asarray(belief.prior_variances, float)[i]
            scaled = D[:, MASK[i]].T * priors**0.5 / 0.01
            root = np.linalg.qr(np.vstack([scaled, np.eye(len(D))]), mode="r")
            expected = priors * np.sum(np.linalg.inv(root) ** 2, 1)
            np.testing.assert_allclose(np.asarray(belief.variance)[i], expected, rtol=0.03, err_msg=f"{name} {i}")


def test_complex_bayes_meets_its_tolerance():
    D, X = unit(normal(0, 24, 12, dtype=np.complex64)), normal(1, 20, 12, dtype=np.complex64)
    belief = jd.posterior(jd.SparseBayes(0.5), D, X)
    assert np.all(belief.status == jd.Status.OK)
    for x, priors in zip(X, np.asarray(belief.prior_variances, float), strict=True):
        whitened = D @ np.linalg.inv((D.conj().T * priors) @ D + 0.25 * np.eye(12))
        s, q = np.sum(whitened * D.conj(), 1).real, np.abs(whitened @ x.conj())
        changes = np.maximum((q**2 - s) / s**2, -priors)
        assert np.max(q**2 * changes / (1 + changes * s) - np.log1p(changes * s)) < 1.01e-3 * len(x)


@pytest.mark.slow_in_jax
@pytest.mark.optimised
def test_non_negative_least_squares(path):
    X = normal(3, 480, FEATURES)
    Z, ok = solved(jd.Lasso(0, positive=True), GAUSSIAN, X, None)
    expected = [nnls(GAUSSIAN.T.astype(float), x, maxiter=10**4)[1] for x in X]
    assert ok.all() and Z.min() >= 0
    np.testing.assert_allclose(np.linalg.norm(X - Z @ GAUSSIAN, axis=1), expected, rtol=1e-5, atol=1e-3)


@pytest.mark.slow_in_jax
@pytest.mark.parametrize(
    "make", [lambda l1: jd.Lasso(l1), slow(lambda l1: jd.GroupLasso(l1, GROUPS))], ids=["lasso", "group"]
)
@pytest.mark.optimised
def test_a_small_penalty_leaves_no_residual(path, make):
    X = 2e4 * normal(3, 480, FEATURES)
    Z, _ = solved(make(0.001), GAUSSIAN, X, None)
    assert np.all(np.linalg.norm(X - Z @ GAUSSIAN, axis=1) < 1e-5 * np.linalg.norm(X, axis=1))


def test_a_tiny_penalty_still_gives_sparse_complex_codes():
    D = (np.fft.fft(np.eye(256))[:, np.random.default_rng(0).choice(256, 80, replace=False)] / 16).astype(np.complex64)
    Z, ok = solved(jd.Lasso(1e-7), D, D[9].real, None)
    assert ok and np.flatnonzero(Z).tolist() == [9, 247]
    np.testing.assert_allclose(Z[[9, 247]], 0.5, atol=1e-5)


def test_omp_tells_nearly_parallel_atoms_apart(path):
    signals = planted(0, n=ATOMS + COUNT, atoms=50, features=FEATURES, noise=0.02)[2] + 1000
    D, X = signals[:ATOMS], np.vstack([signals[:8], signals[ATOMS + 8 :]])
    Z, ok = solved(jd.OMP(8), D, X, WHOLE)
    expected = misfits(D, X, np.array([references.omp(D, x, 8) for x in X]), WHOLE)
    assert ok.all() and np.all(np.count_nonzero(Z, axis=1) == [1] * 8 + [8] * (COUNT - 8))
    np.testing.assert_allclose(misfits(D, X, Z, WHOLE), expected, rtol=1e-2, atol=1e-5)


def test_duplicate_atoms_leave_no_doubt(path):
    D = np.vstack([GAUSSIAN[:5], -GAUSSIAN[:5], np.tile(3 * GAUSSIAN[0], (55, 1))])
    for coder in (jd.OMP(8), jd.Lasso(0, positive=True)):
        Z, ok = solved(coder, D, NOISE, WHOLE)
        assert ok.all()
        np.testing.assert_allclose(Z @ D, NOISE @ np.linalg.pinv(GAUSSIAN[:5]) @ GAUSSIAN[:5], atol=1e-5)


@pytest.mark.parametrize(("noise_std", "offset"), [(0.01, 100), (0.01, 1000), (None, 100)])
def test_one_large_coefficient_hides_no_others(path, noise_std, offset):
    D = np.vstack([np.full(FEATURES, FEATURES**-0.5, np.float32), GAUSSIAN[1:]])
    Z = planted(0, n=COUNT, atoms=ATOMS - 1)[1]
    X = (Z @ D[1:].astype(float) + offset + 0.01 * NOISE).astype(np.float32)
    belief = jd.posterior(jd.SparseBayes(noise_std), D, X, WHOLE)
    errors = np.linalg.norm(np.asarray(belief.mean)[:, 1:] - Z, axis=1) / np.linalg.norm(Z, axis=1)
    assert np.all(belief.status == jd.Status.OK) and np.median(errors) < 0.03 and errors.max() < 0.1


def test_a_noise_that_float32_cannot_resolve_is_not_ok(path):
    belief = jd.posterior(jd.SparseBayes(0.01), GAUSSIAN, 5e4 * GAUSSIAN[:COUNT] + 0.01 * NOISE, WHOLE)
    assert np.all(belief.status == jd.Status.NOT_CONVERGED)


@pytest.mark.slow
@pytest.mark.parametrize(("l1", "l2"), [(0, 0), (0.01, 1)])
def test_supports_that_outgrow_each_stage_of_pure_jax(path, l1, l2):
    D, X = unit(normal(0, 200, 90) + 0.3), normal(1, 3, 90)
    Z, ok = solved(jd.Lasso(l1, l2), D, X, None)
    best = np.array([references.lasso(D, x, l1, l2) for x in X])
    found, least = (misfits(D, X, C, 1) + np.sum(l1 * abs(C) + l2 / 2 * C**2, 1) for C in (Z, best))
    assert ok.all() and np.count_nonzero(Z, axis=1).min() > 72 and np.all(found <= least * (1 + 1e-5) + 1e-8)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("kind", ["lasso", "simplex", "basis pursuit"])
def test_many_signals_in_pure_jax_have_the_kernels_answers(kernels, kind):
    """Only this many go through all the stages of the active set. The tests above check the kernels."""
    for name in ("gaussian", "exact", "atom norms", "spectra", "far offset"):
        D, X = problems(10)[name]
        X, seen = np.tile(X, (2, 1)), np.tile(MASK if kind == "simplex" else WHOLE, (2, 1))
        mask = seen if kind == "simplex" else None
        for size in np.linalg.norm(X, axis=1).min() * np.array([0.01] if kind == "simplex" else [0, 0.01]):
            coder = {"simplex": jd.Simplex(), "basis pursuit": jd.BasisPursuit(size)}.get(kind, jd.Lasso(size / 9))
            best, known = solved(coder, D, X, mask)
            with jd.native.disabled():
                Z, ok = solved(coder, D, X, mask)
            assert ok[known].all(), (name, size)
            found, least = (misfits(D, X, C, seen) + abs(C).sum(1) * getattr(coder, "l1", 0) for C in (Z, best))
            if kind == "basis pursuit":
                assert np.all((abs(Z).sum(1) <= abs(best).sum(1) * 1.01)[known]), (name, size)
                least = size**2 / 2
            assert np.all((found <= least * (1 + 1e-3) + rounding(D, X, Z, seen))[known]), (name, size)

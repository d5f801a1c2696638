import numpy as np
import pytest
import references
from helpers import KEY, close, normal, planted, random_mask, slow, unit
from scipy.stats import multivariate_normal

import jaxdict as jd

RULES = pytest.mark.parametrize("rule", [jd.EM(), jd.FixedPoint()], ids=["em", "fixed-point"])


@RULES
@pytest.mark.parametrize(("dtype", "noise_std"), [(float, 0.2), (float, None), slow(complex, None)])
def test_matches_the_reference(path, x64, rule, dtype, noise_std):
    D, X = normal(0, 50, 41, dtype=dtype) * np.linspace(0.2, 3, 50)[:, None], normal(1, 7, 41, dtype=dtype)
    mask, start = random_mask(2, X.shape, np.linspace(0.2, 1, 7)[:, None]), np.linspace(0.01, 0.1, 50)
    coder = jd.SparseBayes(noise_std, steps=3, rule=rule, prior_variances=start, tolerance=0, prune=0, min_noise=0)
    belief = jd.posterior(coder, D, np.where(mask, X, np.nan), mask)
    for i, (x, seen) in enumerate(zip(X, mask, strict=True)):
        noise = np.mean(np.abs(x[seen]) ** 2) / 10 if noise_std is None else noise_std**2
        mean, variances, priors, noise, covariance = references.sparse_bayes(
            D[:, seen], x[seen], start, noise, 3, isinstance(rule, jd.FixedPoint), noise_std is None
        )
        for found, expected in [(belief.mean, mean), (belief.variance, variances), (belief.prior_variances, priors)]:
            close(found[i], expected, 1e-6)
        close(belief.noise_std[i], noise**0.5, 1e-6)
        if dtype is float:
            close(belief.log_evidence[i], multivariate_normal(cov=covariance).logpdf(x[seen]), 1e-6)


@pytest.mark.slow_in_jax
@pytest.mark.parametrize("noise_std", [0.05, None])
def test_em_never_lowers_the_evidence(path, x64, noise_std):
    D, _, X = planted(0, dtype=float)
    coders = (jd.SparseBayes(noise_std, steps=steps, rule=jd.EM()) for steps in (0, 1, 2, 30, 31, 200))
    evidence = np.array([jd.posterior(coder, D, X).log_evidence for coder in coders])
    assert np.diff(evidence, axis=0).min() > -1e-9 and np.all(evidence[-1] > evidence[0] + 1)


def test_the_noiseless_limit_is_the_pseudo_inverse(path, x64):
    D, _, X = planted(0, dtype=float)
    priors = np.linspace(0.1, 2, 24)
    belief = jd.posterior(jd.SparseBayes(0.0, steps=0, prior_variances=priors), D, X)
    inverse = priors[:, None] ** 0.5 * np.linalg.pinv(D.T * priors**0.5)
    close(belief.mean, X @ inverse.T, 1e-9)
    close(belief.variance[0], np.diag(np.eye(24) - inverse @ D.T) * priors, 1e-9)


@RULES
def test_recovers_exactly_in_float32_where_omp_fails(path, rule):
    _, Z, _ = planted(0, n=60, atoms=50, sparsity=5)
    D = unit(normal(1, 50, 24) + 1.2)

    def exact(coder):
        return np.mean(np.abs(jd.encode(coder, D, Z @ D).dense() - Z).max(1) < 0.02)

    assert exact(jd.SparseBayes(0.0, steps=300, rule=rule, tolerance=1e-5)) == 1 and exact(jd.OMP(5)) < 0.7


def test_learns_the_noise_and_does_not_let_it_collapse(path):
    D, _, X = planted(0, n=100, atoms=12, features=64, noise=0.005)
    belief = jd.posterior(jd.SparseBayes(), D, X)
    assert np.mean(belief.status == jd.Status.OK) > 0.9 and abs(np.median(belief.noise_std) / 0.005 - 1) < 0.1
    D, _, X = planted(0)
    assert np.all(jd.posterior(jd.SparseBayes(), D, X).noise_std >= 0.0199 * np.sqrt(np.mean(X**2, 1)))


def test_the_default_coder_scales_with_the_signal(path):
    D, _, X = planted(0)
    large, small = (np.asarray(jd.encode(jd.SparseBayes(), D, scale * X).dense()) for scale in np.float32([1, 1e-3]))
    assert np.mean((large != 0) == (small != 0)) > 0.995
    close(1e3 * small, large, 5e-3)


@pytest.mark.slow_in_jax
def test_signals_with_no_information(path):
    X, mask = np.array([[np.nan] * 16, [0] * 16]), np.array([[False] * 16, [True] * 16])
    belief = jd.posterior(jd.SparseBayes(), planted(0)[0], X, mask)
    assert not np.any(belief.mean) and np.all(belief.status == jd.Status.OK)
    assert belief.log_evidence[0] == 0 and np.isfinite(belief.log_evidence[1])


def test_long_codes_are_cut_by_omp_over_the_survivors(path):
    D, _, X = planted(0, noise=0.1)
    whole, cut = (np.asarray(jd.encode(jd.SparseBayes(0.25, sparsity), D, X).dense()) for sparsity in (None, 4))
    assert 0 < np.mean(np.count_nonzero(whole, axis=1) > 4) < 1
    for x, z, found in zip(X, whole, cut, strict=True):
        z = z.copy()
        if np.count_nonzero(z) > 4:
            z[z != 0] = references.omp(D[z != 0], x, 4)
        close(found, z)


@pytest.mark.parametrize(
    "coder", [jd.SparseBayes(0.25, steps=10), jd.SparseBayes(0.1, 2, 10, jd.EM())], ids=["sbdl", "gbdl"]
)
@pytest.mark.slow
def test_bayesian_ksvd_finds_planted_atoms(coder):
    truth, _, X = planted(0, n=300, atoms=12, features=10, sparsity=2, noise=0.02)
    learner = jd.Alternating(coder, jd.KSVD())
    state, _ = jd.fit(learner, learner.init(truth + 0.15), X, key=KEY, steps=60)
    assert jd.metrics.atoms_recovered(truth, state.dictionary) == 12

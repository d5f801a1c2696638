"""The speed of simplex coding, basis pursuit and the weighted lasso, on patches and on a spectral library.

SPAMS gets float64 where float32 fails it: its simplex solver does not return, and on the library its answers are wrong.
"""

import functools

import jax
import numpy as np

import jaxdict as jd

from . import data
from .harness import CORES, Contender, ours, print_table, race, timed


def _problems(options, share=1):
    """By name: a dictionary, signals, a penalty, a bound on the residual, and the dtype that SPAMS needs."""
    yield "patches", data.patch_dictionary(options), data.patches(options, options.size(20480 * share)), 0.15, 0.4, "f"
    library, X = data.spectra(options, options.size(4096 * share))
    for name, signals in {"usgs_library": X, "usgs_library, 16 signals": X[:16]}.items():
        yield name, library, signals, 0.01, 1.1 * data.SPECTRAL_NOISE * X.shape[1] ** 0.5, "d"


def _race(options, title, run_spams, coder, D, X, objective, score_name):
    """Codes that break a constraint have an infinite objective."""
    print(f"{title}\n")
    contenders = [
        Contender("SPAMS", run_spams, lambda Z: objective(Z.T.toarray().astype(float))),
        *ours(lambda: jd.encode(coder, D, X), lambda codes: objective(np.asarray(codes, float))),
    ]
    race(options, contenders, score_name, lambda score, peer: score <= peer * (1 + 1e-4) < np.inf, len(X))
    print()


def _residual_norms(D, X, Z):
    return np.linalg.norm(X - Z @ D, axis=1)


def simplex(options):
    """Simplex coding of 20,480 patches over 256 atoms, and of 4,096 mixtures over 498 spectra."""
    import spams

    for name, D, X, *_ in _problems(options):

        def objective(Z, D=D, X=X):
            feasible = Z.min() > -1e-9 and np.abs(Z.sum(1) - 1).max() < 1e-5
            return np.mean(_residual_norms(D, X, Z) ** 2) if feasible else np.inf

        run = functools.partial(
            spams.decompSimplex, X.astype("d").T, D.astype("d").T, computeXtX=True, numThreads=CORES
        )
        _race(options, name, run, jd.Simplex(), D, X, objective, "squared residual")


def _race_basis_pursuit(options, name, D, X, bound, dtype):
    import spams

    arguments = X.astype(dtype).T, D.astype(dtype).T
    run = functools.partial(spams.lasso, *arguments, lambda1=bound**2, mode=1, numThreads=CORES)

    def within_bound(Z):
        return _residual_norms(D, X, Z) <= bound + 1e-4

    compared = within_bound(run().T.toarray().astype(float))
    ours_within = within_bound(np.asarray(jd.encode(jd.BasisPursuit(bound), D, X), float))
    name += f": SPAMS breaks the bound for {np.sum(~compared)} signals, and jaxdict for {np.sum(~ours_within)}"

    def objective(Z):
        return np.abs(Z[compared]).sum(1).mean() if within_bound(Z)[compared].all() else np.inf

    _race(options, name, run, jd.BasisPursuit(bound), D, X, objective, "l1 norm")


def basis_pursuit(options):
    """Basis pursuit on the same, to a residual of 0.4 and of 1.1 times the noise; and exactly, on 1,024 patches."""
    for name, D, X, _, bound, dtype in _problems(options):
        _race_basis_pursuit(options, name, D, X, bound, dtype)
    _, D, X, *_ = next(_problems(options, 1 / 20))
    _race_basis_pursuit(options, "patches, exact", D, X, 0.0, "d")


def weighted_lasso(options):
    """The lasso on the same, with a weight from 0.5 to 1.5 for each signal and atom."""
    import spams

    for name, D, X, l1, _, dtype in _problems(options):
        weights = np.random.default_rng(1).uniform(0.5, 1.5, (len(X), len(D))).astype(np.float32)

        def objective(Z, D=D, X=X, penalties=l1 * weights):
            return np.mean(_residual_norms(D, X, Z) ** 2 / 2 + np.sum(penalties * np.abs(Z), 1))

        arguments = (array.astype(dtype).T for array in (X, D, weights))
        run = functools.partial(spams.lassoWeighted, *arguments, lambda1=l1, numThreads=CORES)
        _race(options, name, run, jd.Lasso(l1 * weights), D, X, objective, "objective")


def reweighting(options):
    """A round of reweighted l1 on 20,480 patches, and warm starts, as multiples of one lasso."""
    _, D, X, l1, *_ = next(_problems(options))
    first = jd.encode(jd.Lasso(l1), D, X)
    weights = l1 * 0.2 / (abs(first.values) + 0.2)
    by_signal = jax.jit(jax.vmap(lambda weights, x: jd.encode(jd.Lasso(weights), D, x)))
    grouped = jd.GroupLasso(l1, np.arange(len(D)) // 4)
    nearby = jd.encode(jd.GroupLasso(1.01 * l1, grouped.groups), D, X[:1024])
    rounds = {
        "the lasso": lambda: jd.encode(jd.Lasso(l1), D, X),
        "weights for each signal": lambda: jd.encode(jd.Lasso(weights), D, X),
        "the same, from the last codes": lambda: jd.encode(jd.Lasso(weights), D, X, start=first),
        "weights for each atom, under vmap": lambda: by_signal(weights, X),
        "the group lasso, on 1,024 patches": lambda: jd.encode(grouped, D, X[:1024]),
        "the same, from the codes of an l1 1% higher": lambda: jd.encode(grouped, D, X[:1024], start=nearby),
    }
    times = np.median([[timed(run)[0] for run in rounds.values()] for _ in range(options.repeats + 1)][1:], axis=0)
    rows = [[name, f"{seconds:.3g}", f"{seconds / times[0]:.2f}"] for name, seconds in zip(rounds, times, strict=True)]
    print_table(["", "seconds", "× the lasso"], rows)


BENCHMARKS = [simplex, basis_pursuit, weighted_lasso, reweighting]

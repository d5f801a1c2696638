"""The speed of the coders."""

import functools
import importlib.util

import jax
import numpy as np
import references
from scipy.linalg import lapack
from skimage import color
from skimage import data as photographs

import jaxdict as jd

from . import data
from .harness import CORES, Contender, ours, race, threaded

CHECKED = 2048  # Answers are scored on this many signals.


def _head(codes):
    return np.asarray(jax.tree.map(lambda leaf: leaf[:CHECKED], codes).dense())


def gpu_omp(D, X, sparsity):
    """It has the same device as JAX, and like us it starts and ends on the host."""
    import torch
    from orthogonal_matching_pursuit_gpu import run_omp

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    atoms, signals = (torch.as_tensor(array, device=device) for array in (D.T, X))
    return run_omp(atoms, signals, sparsity, normalize=False, fit_intercept=False).cpu().numpy()


def _race_omp(options, D, X, sparsity, order_recursive=False, slow_peers=True):
    import dictlearn
    import spams
    from sklearn.decomposition import sparse_encode

    few = X[:CHECKED]

    def score(Z):
        assert np.count_nonzero(Z, axis=1).max() <= sparsity
        return np.mean(np.sum((few - Z @ D) ** 2, axis=1))

    def run_spams():  # Without eps and lambda1 it sometimes returns zeros.
        return spams.omp(X.T, D.T, L=sparsity, eps=0.0, lambda1=0.0, numThreads=CORES)

    contenders = [
        Contender("SPAMS", run_spams, lambda Z: score(Z[:, :CHECKED].T.toarray())),
        *ours(lambda: jd.encode(jd.OMP(sparsity, order_recursive=order_recursive), D, X), lambda c: score(_head(c))),
    ]
    if importlib.util.find_spec("orthogonal_matching_pursuit_gpu") and not order_recursive:
        run = threaded(lambda: gpu_omp(D, X, sparsity))
        contenders.append(Contender("orthogonal-matching-pursuit-gpu", run, lambda Z: score(Z[:CHECKED])))
    peers = {"scikit-learn": functools.partial(sparse_encode, n_jobs=CORES), "dictlearn": dictlearn.sparse_encode}
    for name, encode in peers.items() if slow_peers else ():
        run = threaded(lambda encode=encode: encode(X, D, algorithm="omp", n_nonzero_coefs=sparsity))
        contenders.append(Contender(name, run, lambda Z: score(Z[:CHECKED])))
    # SPAMS's OMP is the order-recursive form, which fits a few per cent better than the plain one.
    slack = 1.0001 if order_recursive else 1.05
    race(options, contenders, "squared residual", lambda score, peer: score <= slack * peer, len(X), len(X) * D.size)


def omp(options):
    """Plain OMP on 102,400 patches, 256 atoms, 8 non-zeros. SPAMS has only the order-recursive form."""
    _race_omp(options, data.patch_dictionary(options), data.patches(options, options.size(102400)), 8)


def omp_recursive(options):
    """The same with order-recursive OMP, which is what SPAMS computes."""
    _race_omp(options, data.patch_dictionary(options), data.patches(options, options.size(102400)), 8, True, False)


def omp_gaussian(options):
    """Order-recursive OMP on 5,120 Gaussian signals of 256 features, 1,024 atoms, 32 non-zeros."""
    D, X = data.unit(data.gaussian(0, 1024, 256)), data.gaussian(1, options.size(5120), 256)
    _race_omp(options, D, X, 32, order_recursive=True, slow_peers=False)


def omp_large(options):
    """Order-recursive OMP on 4,096 Gaussian signals of 768 features, 4,096 atoms, 32 non-zeros."""
    D, X = data.unit(data.gaussian(0, 4096, 768)), data.gaussian(1, options.size(4096), 768)
    _race_omp(options, D, X, 32, order_recursive=True, slow_peers=False)


def omp_early_stop(options):
    """OMP to a residual that takes about 4 atoms, under ever higher caps."""
    D, X = data.patch_dictionary(options), data.patches(options, options.size(20480))
    contenders = []
    for cap in (16, 32, 64):
        for contender in ours(
            lambda cap=cap: jd.encode(jd.OMP(cap, 0.55), D, X), lambda codes: codes.nonzeros().mean()
        ):
            contender.name += f", cap {cap}"
            contenders.append(contender)
    race(options, contenders, "non-zeros", lambda score, peer: abs(score - peer) < 0.1, len(X))


def _race_lasso(options, D, X, l1, positive=False, spams_dtype="f", slow_peers=False):
    import spams
    from sklearn.decomposition import sparse_encode

    few = X[:CHECKED].astype(float)

    def score(Z):
        assert not positive or Z.min() >= 0
        residuals = few - Z.astype(float) @ D
        return np.mean(0.5 * np.sum(residuals**2, 1) + l1 * np.abs(Z).sum(1, dtype=float))

    arguments = X.astype(spams_dtype).T, D.astype(spams_dtype).T
    run_spams = functools.partial(spams.lasso, *arguments, lambda1=l1, pos=positive, numThreads=CORES)
    contenders = [
        Contender("SPAMS", run_spams, lambda Z: score(Z[:, :CHECKED].T.toarray())),
        *ours(lambda: jd.encode(jd.Lasso(l1, positive=positive), D, X), lambda codes: score(_head(codes))),
    ]
    if slow_peers:
        run = functools.partial(sparse_encode, X, D, algorithm="lasso_lars", alpha=l1, n_jobs=CORES)
        contenders.append(Contender("scikit-learn", run, lambda Z: score(Z[:CHECKED])))
    race(options, contenders, "objective", lambda score, peer: score <= peer * (1 + 1e-5), len(X), len(X) * D.size)


def lasso(options):
    """The lasso on 20,480 patches, 256 atoms, l1 = 0.15."""
    D, X = data.patch_dictionary(options), data.patches(options, options.size(20480))
    _race_lasso(options, D, X, 0.15, slow_peers=True)
    gaps = references.relative_gaps(D, X[:CHECKED], _head(jd.encode(jd.Lasso(0.15), D, X)), 0.15)
    print(f"\nOur mean relative duality gap is {gaps.mean():.1e}.")


def lasso_large(options):
    """The lasso on 2,048 Gaussian signals of 768 features, 2,048 atoms, about 40 non-zeros."""
    _race_lasso(options, data.unit(data.gaussian(0, 2048, 768)), data.gaussian(1, options.size(2048), 768), 2.2)


def lasso_spectra(options):
    """The non-negative lasso on 4,096 mixtures over 498 spectra, l1 = 0.01. SPAMS needs float64 for it."""
    _race_lasso(options, *data.spectra(options, options.size(4096)), 0.01, positive=True, spams_dtype="d")


def stains(options):
    """The non-negative lasso on the optical densities of a million pixels, over two stains and over three."""
    pixels = photographs.immunohistochemistry().reshape(-1, 3)
    pixels = pixels[np.random.default_rng(0).integers(len(pixels), size=options.size(1_000_000))]
    densities = -np.log((pixels.astype(np.float32) + 1) / 256)
    for atoms in (color.rgb_from_hed[[0, 2]], color.rgb_from_hed):
        _race_lasso(options, data.unit(atoms).astype(np.float32), densities, 0.02, positive=True)
        print()


def _bayes_in_numpy(D, x, noise_std, steps, fixed_point):
    priors = np.full(len(D), x @ x / len(D), np.float32)
    for _ in range(steps + 1):
        covariance = (D.T * priors) @ D + noise_std**2 * np.eye(len(x), dtype=np.float32)
        factor = lapack.spotrf(covariance, lower=True)[0]
        whitener = lapack.strtri(factor, lower=True)[0]
        whitened = whitener @ D.T
        q, s = (whitener @ x) @ whitened, np.einsum("fk,fk->k", whitened, whitened)
        mean = priors * q
        priors = priors * q**2 / s if fixed_point else mean**2 + priors - priors**2 * s
    return mean


def _race_bayes(options, rule):
    D, X = data.patch_dictionary(options), data.patches(options, options.size(2048))
    few = X[:256]

    def score(Z):
        return np.mean(np.sum((few - Z[: len(few)] @ D) ** 2, axis=1))

    def loop():
        return np.array([_bayes_in_numpy(D, x, 0.02, 10, isinstance(rule, jd.FixedPoint)) for x in few])

    contenders = [
        Contender("NumPy loop", loop, score, len(few) / len(X)),
        *ours(lambda: jd.encode(jd.SparseBayes(0.02, steps=10, rule=rule), D, X), lambda codes: score(codes.values)),
    ]
    floor = len(X) * 11 * D.size * 64  # Forming each covariance, and whitening the atoms by it.
    race(options, contenders, "squared residual", lambda score, peer: abs(score / peer - 1) < 0.01, len(X), floor)


def bayes(options):
    """Sparse Bayes on 2,048 patches, 256 atoms, 10 fixed-point steps."""
    _race_bayes(options, jd.FixedPoint())


def bayes_em(options):
    """The same with EM, which prunes almost nothing in 10 steps."""
    _race_bayes(options, jd.EM())


BENCHMARKS = [
    omp,
    omp_recursive,
    omp_gaussian,
    omp_large,
    omp_early_stop,
    lasso,
    lasso_large,
    lasso_spectra,
    stains,
    bayes,
    bayes_em,
]

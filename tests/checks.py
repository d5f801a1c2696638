"""Each coder, rule and restoration beside float64 NumPy.

A check returns its error, which has to be under its limit. `python -m benchmarks accelerator` runs them without pytest.
"""

import functools
import itertools

import jax
import numpy as np
import optax
import references

import jaxdict as jd
from jaxdict.restore.groups import filter_groups
from jaxdict.restore.search import Search


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


KEY = jax.random.key(0)
D = unit(normal(0, 48, 24))
X = normal(1, 256, 24)
MASK = np.random.default_rng(2).random(X.shape) < 0.8
GROUPS = np.arange(len(D)) // 3
COMPARED = 32  # The references are slow.


def _distance(found, expected):
    return np.linalg.norm(np.asarray(found) - expected) / np.linalg.norm(expected)


def _codes(coder, reference, D=D, X=X, mask=None):
    codes = jd.encode(coder, D, X, mask)
    if np.any(codes.status != jd.Status.OK):
        return np.inf
    seen = np.ones(X.shape, bool) if mask is None else mask
    return _distance(codes[:COMPARED], [reference(D * seen[i], X[i] * seen[i]) for i in range(COMPARED)])


def _omp(mask=None, **options):
    return _codes(jd.OMP(6, **options), functools.partial(references.omp, sparsity=6, **options), mask=mask)


def _nearly_parallel():
    atoms = 1 + 0.02 * D
    mixtures = abs(normal(3, len(X), 4)) @ atoms[:4] + 1e-3 * X
    return _codes(jd.Lasso(1e-3, positive=True), lambda D, x: references.lasso(D, x, 1e-3, 0, True), atoms, mixtures)


def _complex_lasso():
    atoms, signals = D + 1j * D[::-1], X + 1j * X[::-1]
    return references.relative_gaps(atoms, signals, jd.encode(jd.Lasso(1.0), atoms, signals).values, 1.0).max()


def _group_lasso():
    return references.relative_gaps(D, X, jd.encode(jd.GroupLasso(1.0, GROUPS), D, X).values, 1.0, groups=GROUPS).max()


def _joint_lasso():
    Z = np.asarray(jd.encode(jd.JointLasso(12.0), D, X), float)
    pulls, used = (X - Z @ D) @ D.T, Z.any(0)
    excess = np.linalg.norm(pulls, axis=0).max() / 12 - 1
    return max(excess, _distance(pulls[:, used], 12 * Z[:, used] / np.linalg.norm(Z[:, used], axis=0)))


def _bayes():
    priors = np.full(len(D), 0.5)
    coder = jd.SparseBayes(0.3, steps=3, rule=jd.EM(), prior_variances=priors, prune=0)
    expected = [
        references.sparse_bayes(*references.widen(D, x), priors, 0.09, 3, False, False)[0] for x in X[:COMPARED]
    ]
    return _distance(jd.encode(coder, D, X)[:COMPARED], expected)


def _rule(rule, reference):
    """Sixteen atoms, so that the batch settles them all."""
    atoms = D[:16]
    learner = jd.Alternating(jd.OMP(4), rule, jd.Upkeep(split=False))
    updated = np.asarray(jd.fit(learner, learner.init(atoms), X, key=KEY, steps=1)[0].dictionary)
    expected = unit(reference(atoms.astype(float), np.array([references.omp(atoms, x, 4) for x in X])))
    return _distance(updated * np.sign(np.sum(updated * expected, 1, keepdims=True)), expected)


def _gradient_step(atoms, Z):
    pull = Z.T @ (X - Z @ atoms) / np.sum(X**2)
    return atoms + 9 * (pull - np.sum(pull * atoms, 1, keepdims=True) * atoms)


def _waves(size):
    rows, columns = np.indices((size, size))
    return np.sin(rows / 3 + columns / 5) + np.cos(columns / 2)


def _denoise():
    noisy = (_waves(20) + 0.2 * normal(4, 20, 20)).astype(np.float32)
    atoms = unit(normal(5, 40, 16))
    sums, weights = np.zeros((2, 20, 20))
    for corner in itertools.product(range(17), repeat=2):
        window = tuple(slice(start, start + 4) for start in corner)
        patch = noisy[window].astype(float).ravel()
        z = references.omp(atoms, patch - patch.mean(), 16, 0.2 * 4.65, order_recursive=True)
        weight = 1 / (1 + np.count_nonzero(z))
        sums[window] += weight * (patch.mean() + z @ atoms).reshape(4, 4)
        weights[window] += weight
    return _distance(jd.denoise(noisy, 0.2, dictionary=atoms, patch_shape=(4, 4), groups=False), sums / weights)


def _denoise_with_learning():
    clean = _waves(64)
    return _distance(jd.denoise(clean + 0.2 * normal(6, 64, 64), 0.2, key=KEY, steps=3), clean)


def _inpaint():
    clean, mask = _waves(48), np.random.default_rng(7).random((48, 48)) < 0.5
    return _distance(jd.inpaint(clean * mask, mask, key=KEY, steps=2, stride=2), clean)


def _groups():
    guide = _waves(20)[..., None].astype(np.float32) + 0.1 * normal(8, 20, 20, 1)
    signals = guide + 0.2 * normal(9, 20, 20, 1), np.full_like(guide, 0.04), guide
    expected = references.group_pass(*signals, (4, 4), [range(0, 17, 4)] * 2, 5, 16)
    return _distance(filter_groups(Search((4, 4), (4, 4), (5, 5), 16), *signals), expected)


def _reconstruct():
    def blur(x):
        return (x + jax.numpy.roll(x, 1, 0)) / 2

    clean = _waves(48).astype(np.float32)
    return _distance(jd.reconstruct(blur(clean) + 0.05 * normal(6, 48, 48), blur, (48, 48), 0.05, key=KEY), clean)


def _recover():
    sensing = normal(8, 16, 24)
    expected = [references.omp(D @ sensing.T, sensing @ x, 4) @ D for x in X[:COMPARED]]
    return _distance(jd.recover(jd.OMP(4), D, X @ sensing.T, sensing)[:COMPARED], expected)


def _convolutional(coder, reference):
    filters, x = unit(normal(9, 3, 8)), normal(10, 40)
    codes = jd.conv.encode(coder, filters, x)
    expected = reference(references.convolution_matrix(filters, x.shape), x)
    return _distance(np.ravel(codes), expected) if codes.status == jd.Status.OK else np.inf


def _convolutional_learning():
    truth = unit(normal(11, 2, 10))
    x = sum(map(np.convolve, normal(12, 2, 2000) > 2.5, truth)).astype(np.float32)
    learner = jd.conv.Alternating(jd.Lasso(0.05, positive=True))
    state, _ = jd.fit(learner, learner.init(jd.conv.sample_dictionary(KEY, x, 2, 16)), x, key=KEY, steps=20)
    return 1 - min(max(np.correlate(atom, one, "full").max() for atom in np.asarray(state.dictionary)) for one in truth)


CHECKS = {
    "OMP": (_omp, 1e-4),
    "OMP, order-recursive and masked": (lambda: _omp(MASK, order_recursive=True), 1e-4),
    "OMP, non-negative": (lambda: _omp(positive=True), 1e-4),
    "MatchingPursuit": (lambda: _codes(jd.MatchingPursuit(6), lambda D, x: references.matching_pursuit(D, x, 6)), 1e-4),
    "Lasso, masked": (lambda: _codes(jd.Lasso(0.3), lambda D, x: references.lasso(D, x, 0.3), mask=MASK), 1e-4),
    "Lasso, nearly parallel atoms": (_nearly_parallel, 1e-3),
    "Lasso, complex": (_complex_lasso, 1e-4),
    "GroupLasso": (_group_lasso, 1e-4),
    "JointLasso": (_joint_lasso, 1e-3),
    "Simplex": (lambda: _codes(jd.Simplex(), references.simplex, X=X / 4), 1e-4),
    "BasisPursuit": (lambda: _codes(jd.BasisPursuit(1.5), lambda D, x: references.basis_pursuit(D, x, 1.5)), 1e-3),
    "SparseBayes": (_bayes, 1e-4),
    "MOD": (lambda: _rule(jd.MOD(), lambda _, Z: np.linalg.lstsq(Z, X)[0]), 1e-4),
    "KSVD": (lambda: _rule(jd.KSVD(), lambda D, Z: references.ksvd_sweep(D, Z, X, False)), 1e-4),
    "KSVD, exact": (lambda: _rule(jd.KSVD(exact=True), lambda D, Z: references.ksvd_sweep(D, Z, X, True)), 1e-3),
    "BlockDescent": (lambda: _rule(jd.BlockDescent(), lambda D, Z: references.block_sweep(D, Z.T @ Z, Z.T @ X)), 1e-4),
    "Gradient": (lambda: _rule(jd.Gradient(optax.sgd(9.0)), _gradient_step), 1e-4),
    "denoise": (_denoise, 1e-4),
    "groups of patches": (_groups, 1e-4),
    "recover": (_recover, 1e-4),
    "conv, Lasso": (lambda: _convolutional(jd.Lasso(0.5), lambda D, x: references.lasso(D, x, 0.5)), 1e-3),
    "conv, MatchingPursuit": (
        lambda: _convolutional(jd.MatchingPursuit(6), lambda D, x: references.matching_pursuit(D, x, 6)),
        1e-4,
    ),
    # These depend on random draws, so they are set against the truth.
    "conv, learning": (_convolutional_learning, 0.01),
    "denoise, with learning": (_denoise_with_learning, 0.08),
    "inpaint": (_inpaint, 0.03),
    "reconstruct": (_reconstruct, 0.03),
}

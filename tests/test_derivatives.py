"""Derivatives against central differences in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, close, compilations, labelled, normal, planted, quick, random_mask, slow
from jax.test_util import check_grads

import jaxdict as jd

pytestmark = pytest.mark.usefixtures("x64")
CODERS = {
    "omp": lambda setting: jd.OMP(3, setting),
    "lasso": lambda setting: jd.Lasso(setting, setting / 2, tolerance=1e-14),
    "positive": lambda setting: jd.Lasso(setting, positive=True, tolerance=1e-14),
    "group": lambda setting: jd.GroupLasso(setting, np.arange(8) // 2, setting / 2, tolerance=1e-14),
    "joint": lambda setting: jd.JointLasso(3 * setting, tolerance=1e-14),
    "bayes": lambda setting: jd.SparseBayes(setting, steps=4, tolerance=0),
    "bayes-cut": lambda setting: jd.SparseBayes(None, 2, 3, jd.EM(), prior_variances=setting * jnp.ones(8)),
    "matching-pursuit": lambda setting: jd.MatchingPursuit(4),
    "weighted": lambda setting: jd.Lasso(setting * np.arange(40.0).reshape(5, 8) / 20, tolerance=1e-14),
    "basis-pursuit": lambda setting: jd.BasisPursuit(setting, tolerance=1e-14),
    "exact-basis-pursuit": lambda setting: jd.BasisPursuit(0 * setting, tolerance=1e-14),
    "simplex": lambda setting: jd.Simplex(),
}


def problem(dtype=float, n=5):
    D, _, X = planted(0, n=n, atoms=8, features=6, sparsity=2, noise=0.2, dtype=dtype)
    return D * np.linspace(0.7, 1.5, 8)[:, None], X


def check(function, *arguments, order=2, tolerance=1e-5):
    """Compares the gradient, and the Hessian's product, with differences along one direction."""

    def scalar(arguments):
        result = function(*arguments)
        return jnp.sum(jnp.sin((result * normal(7, *result.shape, dtype=result.dtype)).real))

    direction = tuple(normal(seed, *np.shape(a), dtype=np.asarray(a).dtype) for seed, a in enumerate(arguments))

    def moved(distance):
        return tuple(a + distance * d for a, d in zip(arguments, direction, strict=True))

    def along(gradient):
        return sum(np.sum(g * d).real for g, d in zip(gradient, direction, strict=True))

    both = jax.value_and_grad(scalar)
    run = jax.jit(lambda at: jax.jvp(both, (at,), (direction,)) if order == 2 else (both(at), None))
    (_, gradient), tangents = run(moved(0.0))
    (high, high_gradient), (low, low_gradient) = (run(moved(distance))[0] for distance in (1e-6, -1e-6))
    assert abs(along(gradient)) > 1e-4
    close(along(gradient), (high - low) / 2e-6, tolerance)
    if order == 2:
        close(tangents[0], along(gradient), 1e-9)
        for found, above, below in zip(tangents[1], high_gradient, low_gradient, strict=True):
            np.testing.assert_allclose(found, (above - below) / 2e-6, rtol=10 * tolerance, atol=10 * tolerance)


@pytest.mark.parametrize("name", quick(CODERS, "omp", "lasso", "group", "basis-pursuit", "simplex"))
def test_first_and_second_derivatives_of_every_coder(name):
    mask = random_mask(0, (5, 6), 0.85)
    check(
        lambda D, X, setting: jd.encode(CODERS[name](setting), D, jnp.where(mask, X, np.nan), mask).dense(),
        *problem(),
        0.2,
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["omp", "lasso", "bayes", "matching-pursuit", "basis-pursuit", "simplex"])
@pytest.mark.parametrize("dtype", [float, complex])
def test_pure_jax_without_a_mask(name, dtype):
    with jd.native.disabled():
        check(lambda D, X, setting: jd.encode(CODERS[name](setting), D, X).dense(), *problem(dtype), 0.2, order=1)


@pytest.mark.parametrize("make", [jd.Lasso, lambda l1: jd.GroupLasso(l1, np.arange(8) // 2)], ids=["lasso", "group"])
def test_the_default_tolerance_is_tight_enough_for_finite_differences(make):
    code = jax.jit(lambda D, X, l1: jd.encode(make(l1), D, X).dense())
    for seed in range(10):
        D, _, X = planted(seed, n=5, atoms=8, features=6, sparsity=2, noise=0.2, dtype=float)
        check_grads(code, (D, X, np.float64(0.2)), order=1, modes=["fwd"], eps=1e-5)


def test_omp_among_nearly_parallel_atoms_in_float32():
    D, X = (array.astype(np.float32) + 1000 for array in problem())
    jacobian = jax.jit(jax.jacfwd(lambda x: jd.encode(jd.OMP(3), D, x).dense()))(X[0])
    used = np.asarray(jacobian).any(1)
    assert used.sum() == 3
    close(np.asarray(jacobian)[used], np.linalg.pinv(D[used].astype(float)).T, 0.05)


def test_the_lasso_by_hand():
    def code(x, l1):
        return jd.encode(jd.Lasso(l1), np.eye(3), x).dense()

    by_signal, by_penalty = jax.jit(jax.jacrev(code, (0, 1)))(np.array([3, 0.5, 0]), 1.0)
    close(by_signal, np.diag([1, 0, 0]))
    close(by_penalty, [-1, 0, 0])
    close(jax.jit(jax.hessian(lambda x: jnp.sum(code(x, 1.0) ** 2)))(np.array([3, 0.5, 0])), np.diag([2, 0, 0]))


@pytest.mark.parametrize("name", quick(CODERS, "omp", "lasso", "bayes"))
def test_finite_at_zero_signals_empty_codes_nan_and_duplicate_atoms_without_recompiling(name):
    D, X = (array.astype(np.float32) for array in problem())
    D[1], D[2], D[3], X[0], X[1], X[2, 0] = D[0], D[0], 0, 0, 1e-3 * X[1], np.nan
    gradient = jax.jit(
        jax.grad(lambda coder, D, X: jnp.sum(jd.encode(coder, D, X).dense() * np.arange(8, dtype="f")[None]), (0, 1, 2))
    )
    coders = [CODERS[name](setting) for setting in (0.1, 0.3, 100.0)]
    results = [gradient(coders[0], D, X)]
    with compilations() as events:
        results += [gradient(coder, D, X) for coder in coders[1:]]
    assert not events and all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))
    assert np.any(results[0][1]) and not np.any(results[0][2][2])


@pytest.mark.parametrize("name", ["omp", slow("lasso"), slow("bayes"), slow("matching-pursuit")])
def test_grad_vmap_and_chunks_compose(name):
    D, X = problem(n=1100)

    def loss(D, X):
        return jnp.sum(jnp.sin(jd.encode(CODERS[name](0.2), D, X).dense()))

    dictionaries, gradient = np.stack([D, D[::-1]]), jax.jit(jax.grad(loss))
    expected = [gradient(D, X[:550]) + gradient(D, X[550:]) for D in dictionaries]
    close(jax.jit(jax.vmap(jax.grad(loss), (0, None)))(dictionaries, X), expected, 1e-8)
    close(jax.grad(lambda stack: jax.jit(jax.vmap(loss, (0, None)))(stack, X).sum())(dictionaries), expected, 1e-8)


@pytest.mark.parametrize(
    ("coder", "rule", "masked"),
    [
        slow("omp", jd.KSVD(), True),
        slow("omp", jd.KSVD(exact=True), False),
        slow("lasso", jd.KSVD(exact=True), False),
        slow("omp", jd.MOD(), True),
        slow("lasso", jd.MOD(), False),
        slow("simplex", jd.BlockDescent(), False),
        slow("basis-pursuit", jd.BlockDescent(), False),
        ("lasso", jd.BlockDescent(), True),
        slow("bayes", jd.Gradient(optax.sgd(1.0)), False),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_through_fit(coder, rule, masked):
    def learn(D, X, setting):
        learner, mask = jd.Alternating(CODERS[coder](setting), rule), random_mask(0, X.shape, 0.9) if masked else None
        return jd.fit(learner, learner.init(D), X, key=KEY, steps=2, mask=mask)[0].dictionary

    check(learn, *problem(n=150), 0.2, order=1, tolerance=1e-4)


@pytest.mark.slow
def test_through_recover_patches_and_denoise():
    D, X = problem()
    sensing = normal(0, 4, 6, dtype=float)
    check(lambda D, X, sensing: jd.recover(CODERS["lasso"](0.2), D, X @ sensing.T, sensing), D, X, sensing, order=1)
    check(
        lambda X: jd.patches.assemble(
            jd.patches.extract(X, (2, 3), 2) ** 2 * np.arange(6.0).reshape(1, 2, 3), (5, 6), 2
        ),
        X,
    )
    check(lambda D, X: jd.denoise(X, 0.2, dictionary=D, patch_shape=(2, 3)), D, X, order=1)


@pytest.mark.slow
@pytest.mark.optimised
def test_through_groups_in_colour_and_the_level():
    D, X = normal(0, 20, 27, dtype=float), normal(1, 12, 13, 3, dtype=float).cumsum(0)
    check(lambda D, X, std: jd.denoise(X, std, dictionary=D), D, X, np.array([0.5, 0.6, 0.7]), order=1)


@pytest.mark.slow
@pytest.mark.optimised
def test_through_reconstruct():
    def restored(measurements, weight, std):
        return jd.reconstruct(measurements, lambda x: x + weight * jnp.roll(x, 1, 0), (12, 13), std, key=KEY, steps=1)

    # Its conjugate gradients stop at 1e-3, and are differentiated as if they had not.
    check(restored, normal(1, 12, 13, dtype=float).cumsum(0), 0.6, 0.5, order=1, tolerance=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("local", [False, True])
def test_through_fddl(local):
    X, labels = labelled(0, 6, (8, 6))
    start = jd.FDDL(2, 2, local=local).init(KEY, X.astype(float), labels)

    def errors(X, l1, fisher):
        fddl = jd.FDDL(2, 2, l1, fisher, local=local)
        return fddl.class_errors(jd.fit(fddl, start, X, labels=labels, key=KEY, steps=2)[0], X)

    check(errors, X.astype(float), 0.05, 0.1, order=1)


@pytest.mark.slow
def test_weights_for_each_signal_are_differentiated_across_chunks():
    D, X = problem(n=1100)
    check(lambda l1: jd.encode(jd.Lasso(l1), D, X).dense(), 0.1 + abs(normal(0, 1100, 8, dtype=float)) / 9, order=1)

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, normal, planted, random_mask, run_python, slow

import jaxdict as jd
from jaxdict.native import calls, library

pytestmark = pytest.mark.skipif(not jd.native.enabled(), reason=jd.native.describe())


def test_the_switch_reaches_functions_that_are_already_compiled():
    D, _, X = planted(0)
    code = jax.jit(lambda X: jd.encode(jd.OMP(3), D, X).values)

    def uses_kernel():
        return "jaxdict_omp" in code.trace(X).lower(lowering_platforms=("cpu",)).as_text()

    assert uses_kernel() and jd.native.describe().startswith("native")
    with jd.native.disabled():
        assert not uses_kernel() and jd.native.available() and "switched off" in jd.native.describe()
    assert uses_kernel()


def test_the_environment_switches_the_kernels_off():
    assert "False" in run_python("-c", "import jaxdict; print(jaxdict.native.enabled())", JAXDICT_NATIVE="0")


def test_kernels_built_for_a_newer_jaxlib_are_not_registered(monkeypatch):
    monkeypatch.setattr("jaxlib.version.__version__", "0.9.0")
    assert "reinstall" in library._load.__wrapped__()


@pytest.mark.skipif("JAXDICT_INSTRUCTIONS" in os.environ, reason="this is the inner run")
@pytest.mark.parametrize("instructions", [slow("baseline"), slow("avx2")])
def test_lesser_instruction_sets(instructions):
    chosen = "native and (reference or hard_inputs or close_correlations or test_optimality) and not complex"
    output = run_python(
        "-m", "pytest", "-q", "-k", chosen, "--ignore", __file__, cwd=ROOT, JAXDICT_INSTRUCTIONS=instructions
    )
    assert " passed" in output


def hostile(seed, *shape):
    """Ordinary numbers, strewn with the worst that float32 has."""
    values, rng = normal(seed, *shape), np.random.default_rng(seed)
    worst = rng.choice(np.float32([0, 1e-44, 1e-38, 3e38, -3e38, np.inf, np.nan]), shape)
    return np.where(rng.random(shape) < [0, 0.01, 0.3][seed % 3], worst, values)


@pytest.mark.parametrize(("atoms", "features", "count"), [(1, 1, 1), (65, 7, 13), (3, 33, 200)])
@pytest.mark.parametrize("masked", [False, True])
def test_hostile_values_stay_in_bounds(atoms, features, count, masked):
    """Calls the kernels without the checks in front of them. `.ci/sanitize` runs this under ASan."""

    @jax.jit
    def run(D, X, mask, setting, indices):
        found = [calls.omp(D, X, mask, setting, 5, positive=flag, order_recursive=flag)[1] for flag in (False, True)]
        if mask is not None:
            found.append(
                calls.omp(D, X, mask, setting, 5, positive=False, order_recursive=True, allowed=X @ D.T > 0)[1]
            )
        settings = {"l2": setting, "tolerance": setting, "max_residual": setting}
        fitted = [
            calls.lasso(D, X, mask, start, form=form, positive=positive, max_steps=99, l1=l1, **settings)
            for form, positive, l1, start in [
                (calls.PENALISED, False, setting, None),
                (calls.PENALISED, True, X @ D.T, X @ D.T),
                (calls.BASIS_PURSUIT, False, setting, X @ D.T),
                (calls.SIMPLEX, True, setting, None),
            ]
        ]
        fitted += [
            calls.bayes(D, X, mask, noise, setting, setting, setting, None, steps=3, rule=1)
            for noise in (None, setting)
        ]
        fitted.append(calls.solve_on_support(D, X @ D.T, setting, X @ D.T > 0, mask))
        swept = calls.atom_sweep(D, D @ D.T, D[::-1], setting, positive=False)
        return (
            jnp.stack(found),
            fitted,
            swept,
            calls.ksvd_sweep(D, X, indices, X[:, :1], mask, D[:, 0], damping=1e-3, refit=True, positive=True),
        )

    for seed in range(12):
        D, X = hostile(seed, atoms, features), hostile(seed // 3, count, features)
        mask = random_mask(seed, X.shape) if masked else None
        wild = np.random.default_rng(seed).integers(-5, atoms + 5, (count, 1), np.int32)
        found, *_ = jax.block_until_ready(run(D, X, mask, np.float32([0, 0.1, np.nan, -1][seed % 4]), wild))
        assert 0 <= found.min() <= found.max() < atoms


@pytest.mark.parametrize(
    ("shape", "size"), [((1, 1, 1), (1,)), ((5, 2, 17), (2100,)), slow((3, 1, 2, 3, 5), (9, 20, 70))]
)
def test_hostile_values_stay_in_bounds_in_convolutions(shape, size):
    @jax.jit
    def run(D, X, mask, used, setting):
        settings = jnp.full((2, len(D)), setting)
        lags = [2 * width - 1 for width in shape[2:]]
        _, values = calls.conv_lasso(
            D, X, mask, used, [settings] * 3, setting, None, None, positive=False, max_steps=30
        )
        gram, *others = calls.conv_statistics(values, X, lags, [width + 2 for width in shape[2:]])
        again = calls.conv_lasso(D, X, None, used, [settings] * 3, setting, values, gram, positive=True, max_steps=30)
        few = jnp.where(jnp.arange(values.size).reshape(values.shape) % 97 == 0, values, 0)
        return values, others, again, calls.conv_synthesis(values, D), calls.conv_support(D, few, few, settings, mask)

    for seed in range(6):
        X = hostile(seed // 2, 2, shape[1], *size)
        used = np.int32([[-1] * len(size), [10**6] * len(size)])
        arrays = hostile(seed, *shape), X, random_mask(seed, X.shape), used
        values, *_ = jax.block_until_ready(run(*arrays, np.float32([0.5, 0, np.nan, -1][seed % 4])))
        assert not np.any(values[0])  # It has no positions.


def test_mismatched_positions_of_patches_are_refused():
    planes, offsets = jnp.ones((1, 50)), jnp.arange(4)
    with pytest.raises(Exception, match="outside the signal"):
        calls.combining(planes, planes, planes, jnp.array([[0, 47]]), offsets)[0].block_until_ready()
    with pytest.raises(Exception, match="outside the signal"):
        calls.matching(
            planes, jnp.ones(50, bool), jnp.array([1]), offsets, jnp.array([-2]), width=5, group=2
        ).block_until_ready()


def test_mismatched_operands_are_refused():
    with pytest.raises(Exception, match="wrong shape"):
        calls.ksvd_sweep(
            jnp.eye(4),
            jnp.ones((5, 3)),
            jnp.zeros((5, 2), int),
            jnp.ones((5, 2)),
            None,
            jnp.zeros(4),
            damping=0.0,
            refit=True,
            positive=False,
        ).block_until_ready()

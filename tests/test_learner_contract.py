"""What every update rule promises under `fit`."""

import chex
import jax
import numpy as np
import pytest
from helpers import KEY, UPDATE_RULES, close, compilations, planted, quick, random_mask, slow, unit

import jaxdict as jd

TRUTH, _, X = planted(0, n=300, atoms=12, features=10, sparsity=2, noise=0.02)
START = unit(TRUTH + 0.5 * planted(1, atoms=12, features=10)[0])
MASK = random_mask(2, X.shape, 0.85)


@pytest.fixture(params=UPDATE_RULES)
def learner(request):
    return jd.Alternating(jd.OMP(2), UPDATE_RULES[request.param])


# The rules with a kernel are quick tests in pure JAX too. For the others, only the coder would differ.
ON_PATHS = [(name, "native") for name in UPDATE_RULES]
ON_PATHS += [(name, "jax") if name in ("ksvd", "block-descent") else slow(name, "jax") for name in UPDATE_RULES]
on_paths = pytest.mark.parametrize(("learner", "path"), ON_PATHS, indirect=True)


def learn(learner, X=X, start=START, steps=30, **options):
    return jd.fit(learner, learner.init(start), X, key=KEY, steps=steps, **options)


def assert_unit_atoms(dictionary):
    close(np.linalg.norm(dictionary, axis=-1), np.ones(dictionary.shape[:-1]), 1e-5)


@on_paths
def test_finds_the_planted_atoms(learner, path):
    state, history = learn(learner)
    assert_unit_atoms(state.dictionary)
    chex.assert_tree_shape_prefix(history, (30,))
    assert history.loss[-1] < 0.2 * history.loss[0] and state.step == 30
    assert jd.metrics.atoms_recovered(TRUTH, state.dictionary) == 12


@on_paths
@pytest.mark.slow_in_jax
def test_learns_from_the_observed_entries_alone(learner, path):
    state, _ = learn(learner, np.where(MASK, X, np.nan), mask=MASK)
    assert jd.metrics.atoms_recovered(TRUTH, state.dictionary) == 12
    chex.assert_trees_all_equal(state, learn(learner, np.where(MASK, X, np.float32(1e30)), mask=MASK)[0])


@pytest.mark.parametrize(
    "coder", [jd.Lasso(0.1), jd.SparseBayes(0.25, steps=8)], ids=lambda coder: type(coder).__name__
)
@pytest.mark.parametrize("learner", quick(UPDATE_RULES, "block-descent"), indirect=True)
def test_other_coders_learn_from_masked_minibatches(learner, coder):
    learner = jd.Alternating(coder, learner.update)
    state, history = learn(learner, np.where(MASK, X, np.nan), mask=MASK, batch_size=160, steps=300)
    assert np.isfinite(history.loss).all() and jd.metrics.atoms_recovered(TRUTH, START, 0.02) == 0
    assert jd.metrics.atoms_recovered(TRUTH, state.dictionary, 0.02) >= 11


@pytest.mark.slow
@pytest.mark.parametrize("learner", UPDATE_RULES, indirect=True)
def test_learns_complex_atoms_from_a_real_start(learner):
    truth, _, X = planted(0, n=300, atoms=12, features=10, sparsity=2, noise=0.02, dtype=np.complex64)
    state, history = learn(learner, X, truth.real)
    assert state.dictionary.dtype == np.complex64 and history.loss.dtype == np.float32
    assert jd.metrics.atoms_recovered(truth, state.dictionary) >= 11


@on_paths
def test_bad_signals_count_for_nothing(learner, path):
    damaged, blanked = X.copy(), X.copy()
    damaged[3, 1], damaged[7], blanked[[3, 7]] = np.nan, np.inf, 0
    state, history = learn(learner, damaged)
    assert np.all(history.skipped == 2)
    close(state.dictionary, learn(learner, blanked)[0].dictionary, 1e-3)


@pytest.mark.parametrize("fill", [0.0, np.nan])
@on_paths
def test_no_information_changes_nothing(learner, path, fill):
    close(learn(learner, np.full_like(X, fill))[0].dictionary, START, 1e-6)


@pytest.mark.parametrize("scale", [2.0**-80, 2.0**80])
@on_paths
def test_the_units_of_the_data_do_not_matter(learner, path, scale):
    close(learn(learner, X * np.float32(scale))[0].dictionary, learn(learner)[0].dictionary)


@pytest.mark.parametrize("learner", quick(UPDATE_RULES, "mod"), indirect=True)
def test_fewer_signals_than_atoms(learner):
    assert_unit_atoms(learn(learner, X[:3], jd.sample_dictionary(KEY, X[:3], 12))[0].dictionary)


@pytest.mark.parametrize("learner", quick(UPDATE_RULES, "ksvd", "gradient"), indirect=True)
def test_dead_atoms_come_back(learner):
    learner = jd.Alternating(jd.OMP(1), learner.update)
    state, history = learn(learner, np.repeat(np.eye(3), 10, axis=0), np.eye(3)[[0, 0, 1]])
    assert jd.metrics.atoms_recovered(np.eye(3), state.dictionary) == 3 and history.error[-1] < 1e-5


@pytest.mark.parametrize("learner", quick(UPDATE_RULES, "ksvd"), indirect=True)
def test_signs_do_not_cancel(learner):
    state, _ = learn(jd.Alternating(jd.OMP(1), learner.update), [[-3, -4], [-6, -8]], [[1, 0]])
    close(np.abs(state.dictionary), [[0.6, 0.8]], 1e-2)


@pytest.mark.parametrize(
    ("learner", "path"),
    [("ksvd", "native"), ("block-descent", "native"), *(slow(name, "jax") for name in UPDATE_RULES)],
    indirect=True,
)
def test_vmap_equals_a_loop(learner, path):
    starts = np.stack([START, TRUTH])
    batched = jax.jit(jax.vmap(lambda start: learn(learner, start=start)[0].dictionary))(starts)
    close(batched, [learn(learner, start=start)[0].dictionary for start in starts], 1e-3)


def test_new_values_do_not_recompile(learner):
    learn(learner)
    others = [jd.Alternating(jd.OMP(2, limit), learner.update, jd.Upkeep(1 - limit)) for limit in (0.01, 0.05)]
    with compilations() as events:
        for other in others:
            learn(other, 2 * X, TRUTH)
    assert not events


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_precision_is_kept(learner, x64, dtype):
    state, history = jax.eval_shape(lambda: learn(learner, X.astype(dtype), batch_size=64, validation=X, patience=2))
    assert state.dictionary.dtype == history.loss.dtype == dtype

"""FDDL with `local=True`."""

import chex
import jax
import numpy as np
import pytest
import references
from helpers import KEY, close, labelled, random_mask, unit
from sklearn.datasets import load_digits
from sklearn.linear_model import Lasso

import jaxdict as jd

X, Y = labelled(0)
TEST, TRUTH = labelled(1)
LOCAL = jd.FDDL(3, 4, l1=0.02, fisher=0.1, local=True, mean_weight=0.05, eta=1.5)


def learn(fddl=LOCAL, X=X, labels=Y, mask=None, steps=8, **options):
    return jd.fit(fddl, fddl.init(KEY, X, labels, mask), X, labels=labels, mask=mask, key=KEY, steps=steps, **options)


def spread_out(codes):
    """Over all twelve atoms."""
    return np.einsum("nc,nk->nck", np.eye(3)[Y], codes).reshape(len(Y), 12)


def fisher_term(Z):
    """As the paper writes it."""
    means = np.stack([Z[c == Y].mean(0) for c in range(3)])[Y]
    return 0.1 * (np.sum((Z - means) ** 2) - np.sum((means - Z.mean(0)) ** 2) + 1.5 * np.sum(Z**2)) / 2


@pytest.mark.slow_in_jax
def test_a_step_reports_the_written_objective_and_sweeps_each_class(path):
    before, _ = learn(steps=2)
    after, info = jd.fit(LOCAL, before, X, labels=Y, key=KEY, steps=1)
    D, Z = np.asarray(before.dictionary, float), spread_out(after.codes)
    terms = np.sum((X - Z @ D) ** 2) / 2, 0.02 * np.abs(Z).sum(), fisher_term(Z)
    close(np.ravel([info.fidelity, info.sparsity, info.fisher]), np.divide(terms, len(X)))
    close(after.dictionary, references.block_sweep(D, Z.T @ Z, Z.T @ X))


def test_learning_ends_at_codes_that_are_optimal():
    state, history = learn(steps=400)
    assert np.diff(history.loss).max() < 1e-6
    D, Z = np.asarray(state.dictionary, float), spread_out(state.codes)
    nudges = 1e-4 * np.eye(Z.size).reshape(-1, *Z.shape)
    by_fisher = np.reshape([(fisher_term(Z + nudge) - fisher_term(Z - nudge)) / 2e-4 for nudge in nudges], Z.shape)
    gradient = (Z @ D - X) @ D.T + by_fisher
    assert np.abs(gradient + 0.02 * np.sign(Z))[Z != 0].max() < 1e-3
    assert np.abs(gradient)[spread_out(np.ones((len(Y), 4))) > 0].max() < 0.021


@pytest.mark.parametrize("learner", [LOCAL, jd.FDDL(3, 4, l1=0.02, fisher=0.1)], ids=["local", "global"])
def test_class_errors_follow_the_rule_whichever_way_the_atoms_were_learned(learner):
    state, _ = learn(learner)
    codes = np.asarray(state.codes) if learner is not LOCAL else spread_out(state.codes)
    expected = []
    for c, D in enumerate(np.reshape(state.dictionary, (3, 4, 16))):
        Z = (
            Lasso(0.02 / 16, fit_intercept=False, tol=1e-10, max_iter=10**5)
            .fit(np.float64(D.T), np.float64(TEST.T))
            .coef_
        )
        distances = np.sum((Z - codes[c == Y, 4 * c : 4 * c + 4].mean(0)) ** 2, 1)
        expected.append(np.sum((TEST - Z @ D) ** 2, 1) / 2 + 0.02 * np.abs(Z).sum(1) + 0.05 * distances)
    close(LOCAL.class_errors(state, TEST), np.transpose(expected))


@pytest.mark.optimised
def test_learning_helps_on_digits():
    images, digits = load_digits(return_X_y=True)
    images = unit(images.astype(np.float32))
    fddl = jd.FDDL(10, 8, local=True)
    start = fddl.init(KEY, images[::2], digits[::2])
    before, after = (
        np.mean(fddl.predict(state, images[1::2]) == digits[1::2])
        for state in (start, learn(fddl, images[::2], digits[::2])[0])
    )
    assert after > max(before + 0.02, 0.97)


@pytest.mark.slow
def test_missing_entries_are_never_read():
    mask = random_mask(0, X.shape)
    state, history = learn(X=np.where(mask, X, np.nan), mask=mask, steps=20)
    assert np.diff(history.loss).max() < 1e-6
    chex.assert_trees_all_equal(state, learn(X=np.where(mask, X, np.float32(1e30)), mask=mask, steps=20)[0])
    assert np.mean(LOCAL.predict(state, np.where(mask, TEST, np.nan), mask) == TRUTH) > 0.9


def test_bad_signals_and_small_or_empty_classes():
    labels = np.where(Y == 2, -1, Y)
    assert 2 not in LOCAL.predict(learn(labels=labels)[0], TEST)
    damaged = X.copy()
    labels[np.flatnonzero(Y == 2)[:2]] = 2
    damaged[np.flatnonzero(Y == 2)[0], 0] = np.nan
    state, history = learn(X=damaged, labels=labels)
    assert np.all(history.skipped == 1) and state.class_counts.tolist() == [30, 20, 1]
    close(np.linalg.norm(state.dictionary, axis=1), [1] * 9 + [0] * 3)
    assert LOCAL.predict(state, damaged)[labels == 2].tolist() == [-1, 2]


def test_a_state_keeps_to_its_rule():
    plain = jd.FDDL(3, 4)
    with pytest.raises(ValueError, match="learned for the local rule"):
        plain.predict(LOCAL.init(KEY, X, Y), X)
    with pytest.raises(ValueError, match="local=False"):
        jd.fit(plain, LOCAL.init(KEY, X, Y), X, labels=Y, key=KEY, steps=1)


def test_too_many_codes_are_refused_at_once_unless_they_are_local():
    signals = np.ones((5_000_000, 2), np.float32)
    labels = np.arange(len(signals)) % 2000
    with pytest.raises(jd.TooLargeError, match="local=True"):
        jd.FDDL(2000, 20).init(KEY, signals, labels)
    assert jd.FDDL(2000, 2, local=True).init(KEY, signals[:500_000], labels[:500_000]).codes.shape == (500_000, 2)


@pytest.mark.parametrize("local", [False, True])
def test_memory_does_not_follow_rows_times_classes_times_features(local):
    fddl = jd.FDDL(200, 20, local=local)
    shapes = (4000, 512), (200, 20 if local else 4000), (200,)
    state = jd.ClassifierState(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    signals = jax.ShapeDtypeStruct((20_000, 512), np.float32)
    compiled = jax.jit(jd.FDDL.predict).lower(fddl, state, signals).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < (1e9 if jax.default_backend() == "cpu" else 8e9)


@pytest.mark.slow
def test_vmap_over_penalties_and_folds_equals_a_loop():
    def errors(l1, fold):
        fddl = jd.FDDL(3, 4, l1, local=True)
        labels = jax.numpy.where(np.arange(len(Y)) % 2 == fold, -1, Y)
        return fddl.class_errors(learn(fddl, labels=labels)[0], TEST)

    penalties = np.float32([0.01, 0.1])
    batched = jax.jit(jax.vmap(jax.vmap(errors, (None, 0)), (0, None)))(penalties, np.arange(2))
    close(batched, [[errors(l1, fold) for fold in range(2)] for l1 in penalties], 1e-3)


@pytest.mark.slow
def test_views_validate_and_decorrelate():
    views, labels = (X, labelled(5)[0]), (Y, labelled(5)[1])
    found = []
    for weight in (0.0, 1.0):
        multi = jd.MultiView(LOCAL, weight)
        validation = {"validation": (TEST, TEST), "validation_labels": (TRUTH, TRUTH)}
        state, history = learn(multi, views, labels, steps=30, **validation)
        found.append(np.sum(np.corrcoef(*(view.dictionary for view in state.views))[:12, 12:] ** 2))
        assert np.diff(history.loss).max() < 1e-6 and history.validation_error[-1] < 0.1
        assert np.mean(multi.predict(state, (TEST, TEST)) == TRUTH) > 0.9
    assert found[1] < 0.5 * found[0]
    close(history.decorrelation[-1], found[1] / 24, 0.1)

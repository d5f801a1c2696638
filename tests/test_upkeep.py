import numpy as np
import pytest
from helpers import KEY, close, normal, planted

import jaxdict as jd


def learn(X, start, steps, sparsity=1, upkeep=True, **settings):
    learner = jd.Alternating(jd.OMP(sparsity), jd.KSVD(), jd.Upkeep(**settings) if upkeep else None)
    return jd.fit(learner, learner.init(start), X, key=KEY, steps=steps)


def test_worn_atoms_take_distinct_signals():
    axes = np.eye(5)
    X = np.repeat(axes[:4] * [[1], [5], [3], [2]], 10, axis=0)
    state, history = learn(X, axes[[0, 0, 0, 4]], 1)
    assert history.replaced[0] == 3
    close(np.abs(state.dictionary), axes[:4])


def test_without_upkeep_dead_atoms_stay():
    start = np.eye(3)[[0, 0, 1]]
    close(learn(np.repeat(np.eye(3), 10, axis=0), start, 3, upkeep=False)[0].dictionary, start)


def test_a_settled_dictionary_is_left_alone():
    X = normal(0, 500, 6) * np.float32([3, 2, 1.5, 1.4, 1, 1])
    _, history = learn(X, np.eye(6)[:3], 10, sparsity=3)
    assert not history.replaced.any() and np.all(np.diff(history.loss) < 1e-5)


@pytest.mark.slow
def test_splitting_recovers_more_atoms():
    found = {True: [], False: []}
    for seed in range(8):
        truth, _, X = planted(seed, n=1500, atoms=50, features=20, noise=0.05)
        for split, counts in found.items():
            state, _ = learn(X, jd.sample_dictionary(KEY, X, 50), 80, sparsity=3, split=split)
            counts.append(jd.metrics.atoms_recovered(truth, state.dictionary))
    assert np.mean(found[True]) >= 49 > np.mean(found[False])

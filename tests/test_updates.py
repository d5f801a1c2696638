"""One step of each rule, against its formula."""

import numpy as np
import pytest
import references
from helpers import KEY, close, normal, planted, random_mask, unit

import jaxdict as jd

pytestmark = pytest.mark.usefixtures("x64")


def one_step(rule, dtype=float, mask=None, atoms=14, sparsity=3):
    """The start, codes and signals of a step, and the dictionary after it."""
    D, X = unit(normal(0, atoms, 9, dtype=dtype)), normal(1, 600, 9, dtype=dtype)
    learner = jd.Alternating(jd.OMP(sparsity), rule, upkeep=None)
    state, _ = learner.step(learner.init(D), X, key=KEY, mask=mask)
    return D, np.asarray(jd.encode(learner.coder, D, X, mask).dense()), X, np.asarray(state.dictionary)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("exact", [False, True])
def test_ksvd_matches_the_reference(path, exact, dtype):
    D, Z, X, updated = one_step(jd.KSVD(exact), dtype)
    expected = references.ksvd_sweep(D, Z, X, exact)
    phases = np.sum(updated * expected.conj(), axis=1, keepdims=True) if exact else 1
    close(updated, phases * expected, 1e-9)


def test_masked_ksvd_is_the_same_on_both_paths():
    mask = random_mask(2, (600, 9))
    with jd.native.disabled():
        expected = one_step(jd.KSVD(), mask=mask)[3]
    close(one_step(jd.KSVD(), mask=mask)[3], expected, 1e-9)


def test_exact_masked_ksvd_completes_a_rank_one_matrix():
    atom, mask = unit(normal(0, 1, 9, dtype=float)), random_mask(1, (200, 9), 0.6)
    learner = jd.Alternating(jd.OMP(1), jd.KSVD(exact=True))
    state, _ = learner.step(learner.init(atom + 0.2), normal(2, 200, 1) * atom, key=KEY, mask=mask)
    close(state.dictionary, atom, 1e-6)


@pytest.mark.parametrize(("dtype", "atoms", "sparsity"), [(float, 14, 3), (complex, 14, 3), (complex, 70, 2)])
def test_mod_is_least_squares(dtype, atoms, sparsity):
    _, Z, X, updated = one_step(jd.MOD(), dtype, atoms=atoms, sparsity=sparsity)
    close(updated, unit(np.linalg.lstsq(Z, X)[0]), 1e-9)


def test_masked_mod_is_least_squares_for_each_feature():
    mask = random_mask(2, (600, 9))
    _, Z, X, updated = one_step(jd.MOD(), mask=mask)
    columns = [np.linalg.lstsq(Z[seen], x[seen])[0] for x, seen in zip(X.T, mask.T, strict=True)]
    close(updated, unit(np.stack(columns, 1)), 1e-8)


def test_mod_survives_singular_codes():
    D, _, X = planted(0)
    X = np.tile(X[:2], (20, 1))  # Eight atoms in use, and codes of rank two.
    learner = jd.Alternating(jd.OMP(4), jd.MOD(), upkeep=None)
    state, history = jd.fit(learner, learner.init(D), X, key=KEY, steps=2)
    Z = np.asarray(jd.encode(learner.coder, D, X).dense(), float)
    unused = ~Z.any(0)
    assert history.error[1] < 1e-3
    close(state.dictionary[unused], D[unused], 1e-6)

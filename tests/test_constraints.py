"""Every rule and upkeep obey a constraint, and still learn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import references
from helpers import KEY, UPDATE_RULES, close, normal, quick, random_mask, slow, unit
from outsiders import Jacobi
from scipy.optimize import minimize

import jaxdict as jd

RULES = UPDATE_RULES | {"users": Jacobi()}
# Non-negative atoms of four entries. The start has a duplicate, so that upkeep has to act.
TRUTH = unit(np.where(normal(0, 10, 24).argsort(1) < 4, 0.5 + abs(normal(1, 10, 24)), 0)).astype("f")
X = np.einsum("nk,nkf->nf", 0.5 + abs(normal(2, 400, 2)), TRUTH[normal(3, 400, 10).argsort(1)[:, :2]])
X += 0.02 * normal(4, *X.shape)
START = (TRUTH + 0.1 * normal(5, 10, 24))[[0, 0, *range(2, 10)]]


def learn(rule, constraint, start=START, **options):
    learner = jd.Alternating(jd.OMP(2), rule, constraint=constraint)
    state, history = jd.fit(learner, learner.init(start), X, key=KEY, steps=40, **options)
    close(np.linalg.norm(state.dictionary, axis=1), np.ones(len(start)), 1e-5)
    return np.asarray(state.dictionary), history


@pytest.mark.parametrize("name", quick(RULES, "mod", "ksvd", "users"))
@pytest.mark.parametrize("mask", [None, slow(random_mask(0, X.shape, 0.9))], ids=["whole", "masked"])
def test_sparse_non_negative_atoms_beside_a_frozen_one(name, mask):
    start, constraint = np.vstack([START, normal(6, 1, 24)]), (jd.NonNegative(), jd.SparseAtoms(4), jd.Frozen([-1]))
    D, history = learn(RULES[name], constraint, start, mask=mask)
    assert D[:-1].min() >= 0 and np.count_nonzero(D[:-1], axis=1).max() <= 4
    assert np.array_equal(
        D[-1], jd.Alternating(jd.OMP(2), RULES[name], constraint=constraint).init(start).dictionary[-1]
    )
    assert D[-1].min() < 0 and history.replaced.any() and jd.metrics.atoms_recovered(TRUTH, D) == 10


@pytest.mark.parametrize("name", quick(RULES, "block-descent"))
def test_a_rules_own_constraint_is_obeyed(name):
    rule = RULES[name]
    kind = type("Clipped", (type(rule),), {"constrain": lambda self, atoms: jnp.maximum(atoms, 0)})
    clipped = kind(rule.optimiser) if name == "gradient" else kind(True) if name == "ksvd-exact" else kind()
    D, _ = learn(clipped, None)
    assert D.min() == 0 and jd.metrics.atoms_recovered(TRUTH, D) == 10
    close(D, learn(rule, jd.NonNegative())[0], 2e-3)  # For the sweeps, this compares pure JAX with the kernels.


def test_a_frozen_duplicate_stays_and_its_twin_goes():
    D, _ = learn(jd.KSVD(), jd.Frozen(np.arange(10) == 1), TRUTH[[0, 0, *range(2, 10)]])
    close(D[1], TRUTH[0], 1e-6)
    assert jd.metrics.atoms_recovered(TRUTH[1:2], D[:1]) == 1


def test_positions_and_booleans_are_told_apart():
    def start(atoms):
        return jd.Alternating(jd.OMP(1), jd.KSVD(), constraint=(jd.NonNegative(), jd.Frozen(atoms))).init([[3, -4]] * 2)

    assert start([0, 1]).dictionary[0, 1] < 0 == start([False, True]).dictionary[0, 1]


def one_step(rule, constraint):
    learner = jd.Alternating(jd.OMP(2), rule, upkeep=None, constraint=constraint)
    state = learner.init(TRUTH + 0.1 * abs(normal(5, 10, 24, dtype=float)))
    D, Z = np.asarray(state.dictionary), np.asarray(jd.encode(learner.coder, state.dictionary, X))
    return D, Z, np.asarray(learner.step(state, X, key=KEY)[0].dictionary)


def test_mod_fits_the_free_atoms_around_the_frozen_ones(x64):
    D, Z, updated = one_step(jd.MOD(), jd.Frozen(range(3)))
    close(updated, np.vstack([D[:3], unit(np.linalg.lstsq(Z[:, 3:], X - Z[:, :3] @ D[:3])[0])]), 1e-9)


def test_non_negative_mod_reaches_the_constrained_minimum(x64):
    D, Z, updated = one_step(jd.MOD(), jd.NonNegative())

    def error(atoms):
        return np.sum((X - Z @ unit(atoms.reshape(D.shape))) ** 2)

    assert error(updated) <= minimize(error, D.ravel(), bounds=[(0, None)] * D.size).fun * (1 + 1e-6)


def test_non_negative_ksvd_projects_each_atom_in_turn(x64):
    D, Z, updated = one_step(jd.KSVD(), jd.NonNegative())
    close(updated, references.ksvd_sweep(D, Z, X, False, positive=True), 1e-9)


@pytest.mark.slow
def test_a_constraints_arrays_can_be_mapped_and_differentiated(x64):
    class Subspace(jd.Constraint):
        normal: jax.Array

        def project(self, atoms):
            return atoms - (atoms @ self.normal)[:, None] * self.normal[None] / (self.normal @ self.normal)

    @jax.jit
    def atoms(normal):
        learner = jd.Alternating(jd.OMP(2), jd.BlockDescent(), None, Subspace(normal))
        return jd.fit(learner, learner.init(TRUTH.astype(float)), X.astype(float), key=KEY, steps=2)[0].dictionary

    normals = normal(0, 2, 24, dtype=float)
    assert abs(np.einsum("vkf,vf->vk", jax.vmap(atoms)(normals), normals)).max() < 1e-12
    differences = (atoms(normals[0] + 1e-6 * normals[1]) - atoms(normals[0] - 1e-6 * normals[1])) / 2e-6
    close(jax.jvp(atoms, (normals[0],), (normals[1],))[1], differences, 1e-4)


def test_an_atom_with_nothing_allowed_in_it_is_stood_in_for():
    class Tail(jd.Constraint):
        def project(self, atoms):
            return atoms.at[:, :2].set(0)

    D = jd.Alternating(jd.OMP(1), jd.KSVD(), constraint=Tail()).init(np.eye(4)[:2]).dictionary
    assert not D[:, :2].any() and np.allclose(np.linalg.norm(D, axis=1), 1)

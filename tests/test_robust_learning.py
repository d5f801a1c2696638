"""No batch and no upkeep wrecks a good dictionary."""

import itertools

import jax
import numpy as np
import optax
import pytest
from helpers import KEY, UPDATE_RULES, close, normal, quick, slow, unit

import jaxdict as jd

TRUTH = unit(normal(0, 50, 20))
CODERS = {
    "omp": jd.OMP(3),
    "lasso": jd.Lasso(0.1),
    "bayes": jd.SparseBayes(0.05, steps=10),
    "bayes-cut": jd.SparseBayes(0.05, 5, steps=10),
    "group-lasso": jd.GroupLasso(0.1, np.arange(50)),
    "joint-lasso": jd.JointLasso(0.01),
}
RULES = UPDATE_RULES | {"gradient": jd.Gradient(optax.sgd(10.0))}
# These cover each rule and the main coders. The other pairs are slow tests.
QUICK = {*(("omp", rule) for rule in RULES), ("lasso", "block-descent"), ("lasso", "ksvd"), ("bayes", "mod")}


def signals(seed, count=512):
    rng, Z = np.random.default_rng(seed), np.zeros((count, 50), np.float32)
    np.put_along_axis(Z, rng.random(Z.shape).argsort(1)[:, :3], rng.normal(size=(count, 3)), 1)
    return Z @ TRUTH + 0.02 * normal(seed + 1000, count, 20)


def with_value(value, count=512, where=np.s_[0, 3]):
    X = signals(77, count)
    X[where] = value
    return X


def stream(learner, state, batches):
    # A first batch of nothing pads all the others to one size.
    return jd.fit_stream(learner, state, [np.zeros((512, 20), np.float32), *batches], key=KEY)


def found(state):
    return jd.metrics.atoms_recovered(TRUTH, state.dictionary)


TINY_OR_WILD = {
    "one signal": [signals(1, 1)],
    "five signals": [signals(2, 5)],
    "forty signals": [signals(3, 40)],
    "a hundred signals": [signals(4, 100)],
    "a value of 10": [with_value(10)],
    "a value of 50": [with_value(50)],
    "a value of 1e20": [with_value(1e20)],
    "many fill values": [with_value(-9999, where=np.s_[:60, 3])],
    "two wild values": [with_value([1e12, -3e11], where=np.s_[0, :2])],
}
# To see that these are odd, a learner must have seen others.
UNUSUAL = {
    "silence": [0.005 * normal(seed, 512, 20) for seed in range(2)],
    "long silence": [0.02 * normal(seed, 512, 20) for seed in range(20)],
    "silence that starts within a batch": [np.vstack([signals(5, 12), 0.005 * normal(1, 500, 20)])],
    "a burst of noise": [10 * normal(3, 512, 20)],
    "a long outage": [with_value(-9999, where=np.s_[:])] * 20,
    "a huge burst of noise": [1e6 * normal(3, 512, 20), signals(6)],
    "one fill value alone": [with_value(-9999, 1)],
    "one wild signal alone": [with_value(1e20, 1)],
    "a dead sensor": [with_value(-9999, where=np.s_[:, 3])],
    "many tiny batches": [signals(seed, 8) for seed in range(20)],
}


@pytest.mark.parametrize(
    ("coder", "rule"),
    [pair if pair in QUICK else slow(*pair) for pair in itertools.product(CODERS, RULES)],
)
@pytest.mark.optimised
def test_no_batch_wrecks_a_good_dictionary(coder, rule):
    learner = jd.Alternating(CODERS[coder], RULES[rule])
    fresh = learner.init(TRUTH)
    learned, _ = stream(learner, fresh, [signals(100 + seed) for seed in range(6)])
    assert found(learned) == 50
    for name, batches in (TINY_OR_WILD | UNUSUAL).items():
        for state in (learned, fresh) if name in TINY_OR_WILD else (learned,):
            assert found(stream(learner, state, batches)[0]) == 50, (name, state is fresh)


@pytest.mark.slow_in_jax
def test_silence_under_the_penalty_costs_a_new_learner_nothing(path):
    learner = jd.Alternating(CODERS["lasso"], RULES["block-descent"])
    state, history = stream(learner, learner.init(TRUTH), UNUSUAL["silence"] * 3)
    close(state.dictionary, TRUTH, 1e-6)
    assert not history.replaced.any()


@pytest.mark.slow_in_jax
def test_a_fill_value_is_skipped_and_learning_goes_on(path):
    learner = jd.Alternating(CODERS["omp"], RULES["block-descent"])
    start, batches = learner.init(jd.sample_dictionary(KEY, signals(0), 50)), [signals(seed) for seed in range(400)]
    batches[3][5] = np.nan
    expected, _ = stream(learner, start, batches)
    batches[3][5] = signals(3)[5]
    batches[3][5, 7] = 1e20
    state, history = stream(learner, start, batches)
    assert history.skipped.sum() == 1 and found(state) == found(expected) == 50


def test_silence_is_counted_and_new_units_are_followed():
    learner = jd.Alternating(CODERS["omp"], RULES["ksvd"])
    state, _ = stream(learner, learner.init(TRUTH), [signals(seed) for seed in range(6)])
    assert stream(learner, state, UNUSUAL["silence"])[1].skipped.tolist() == [0, 512, 512]
    turned = np.linalg.qr(np.eye(20) + 0.03 * normal(5, 20, 20))[0].astype(np.float32)
    turned *= np.sign(turned.diagonal())
    for factor in (1 / 255, 255):
        batches = [signals(seed) * factor for seed in range(10)] + [
            signals(seed) @ turned * factor for seed in range(20)
        ]
        assert (
            jd.metrics.atoms_recovered(TRUTH @ turned, stream(learner, state, batches)[0].dictionary)
            == 50
            > jd.metrics.atoms_recovered(TRUTH @ turned, TRUTH)
        )


@pytest.mark.parametrize("factor", [0.1, 1 / 32768, 32768])
def test_fit_follows_new_data_in_other_units(factor):
    learner = jd.Alternating(CODERS["omp"], RULES["block-descent"])
    other = unit(TRUTH + 0.08 * normal(7, 50, 20))
    Z = np.asarray(jd.encode(learner.coder, TRUTH, signals(0, 4000)))
    state, _ = jd.fit(learner, learner.init(other), Z @ other, key=KEY, steps=200, batch_size=512)
    assert found(state) < 5
    state, history = jd.fit(learner, state, np.float32(factor) * (Z @ TRUTH), key=KEY, steps=200, batch_size=512)
    assert found(state) == 50 and np.count_nonzero(history.skipped) <= 3


def test_rare_events_are_not_taken_for_fill_values():
    X, rows = 1e-3 * normal(0, 512, 20), np.arange(0, 512, 12)
    X[rows, rows % 5] += 1 + 0.1 * normal(1, len(rows))
    learner = jd.Alternating(CODERS["omp"], RULES["ksvd"])
    _, history = stream(learner, learner.init(TRUTH), [X] * 40)
    assert not history.skipped.any() and history.error[1] > 0.4 and history.error[-1] < 0.05


@pytest.mark.parametrize("rule", ["ksvd", "block-descent"])
def test_no_loud_spell_makes_silence_of_the_data_after_it(rule):
    learner, good = jd.Alternating(CODERS["omp"], RULES[rule]), [signals(seed) for seed in range(100)]
    learned, _ = stream(learner, learner.init(TRUTH), good[:30])
    spells = [(learned, [100 * normal(seed, 512, 20) for seed in range(length)]) for length in (3, 8, 30)]
    spells += [(state, [with_value(-9999, where=np.s_[:])] * 30) for state in (learned, learner.init(TRUTH))]
    spells += [(learner.init(TRUTH), [with_value(-9999, where=np.s_[:300])])]
    for number, (state, spell) in enumerate(spells):
        _, history = stream(learner, stream(learner, state, spell)[0], good)
        assert not history.skipped.any(), number


def test_loud_events_are_learned_between_stretches_of_hum():
    hum = 0.01 * np.sin(0.31 * np.arange(512 * 20, dtype=np.float32)).reshape(512, 20)
    batches = [signals(seed) if seed % 10 >= 8 else hum + 1e-3 * normal(seed, 512, 20) for seed in range(200)]
    learner = jd.Alternating(CODERS["omp"], RULES["block-descent"])
    _, history = stream(learner, learner.init(unit(normal(3, 64, 20))), batches)
    assert history.error[-1] < 0.5 * history.error[9] and not history.skipped.any()


@pytest.mark.parametrize(("rounding", "centred"), [(1e-8, False), (1e-8, True), (1e-15, True)])
def test_the_corners_in_a_flat_picture_are_not_taken_for_fill_values(rounding, centred):
    X, edges = rounding * normal(0, 512, 20), np.arange(20) <= np.arange(40)[:, None] % 19
    X[:40] = edges - (edges.mean(1, keepdims=True) if centred else 0.02)
    learner = jd.Alternating(CODERS["omp"], RULES["ksvd"])
    assert not stream(learner, learner.init(TRUTH), [X] * 3)[1].skipped.any()


def test_a_stream_may_begin_with_silence():
    learner = jd.Alternating(CODERS["omp"], RULES["ksvd"])
    batches = [*UNUSUAL["silence"] * 10, *(signals(seed) for seed in range(200))]
    state, history = stream(learner, learner.init(unit(normal(9, 50, 20))), batches)
    assert found(state) >= 49 and not history.skipped.any()


@pytest.mark.slow_in_jax
@pytest.mark.parametrize("rule", ["mod", "ksvd"])
def test_the_short_last_batch_of_an_epoch(path, rule):
    learner, X = jd.Alternating(CODERS["omp"], RULES[rule]), signals(0, 2088)
    assert found(jd.fit_stream(learner, learner.init(TRUTH), X, key=KEY, batch_size=512)[0]) == 50
    if path == "native":
        assert found(jd.fit(learner, learner.init(TRUTH), X, key=KEY, steps=5, batch_size=512)[0]) == 50


@pytest.mark.slow
def test_small_batches_suit_rules_without_memory():
    learner, X = jd.Alternating(CODERS["omp"], RULES["ksvd"]), signals(0, 5000)
    state, _ = jd.fit(learner, learner.init(X[:50]), X, key=KEY, steps=800, batch_size=64)
    assert found(state) >= 48


@pytest.mark.parametrize("rule", ["ksvd", slow("block-descent")])
def test_opposite_atoms_both_serve_a_non_negative_coder(rule):
    X = np.repeat([[1, 0], [-1, 0], [0, 1]], [10, 10, 1], axis=0)
    learner = jd.Alternating(jd.OMP(1, positive=True), RULES[rule])
    state, _ = jd.fit(learner, learner.init(X[[0, 10]]), X, key=KEY, steps=5)
    close(state.dictionary, X[[0, 10]])


@pytest.mark.parametrize("rule", ["ksvd", slow("mod"), slow("block-descent")])
def test_similar_true_atoms_stay(rule):
    truth = unit(np.float32([[1, 0.05, 0], [1, -0.05, 0]]))
    X = np.repeat(truth, 500, axis=0) + 0.03 * normal(0, 1000, 3)
    learner = jd.Alternating(jd.OMP(1), RULES[rule])
    state, history = jd.fit(learner, learner.init(truth), X, key=KEY, steps=20)
    assert not history.replaced.any() and np.sum(np.asarray(state.dictionary) * truth, 1).min() > np.cos(np.radians(1))


OPTIMISERS = {
    "lbfgs": optax.lbfgs(),
    "polyak": optax.polyak_sgd(10.0),
    "plateau": optax.chain(optax.adam(0.02), optax.contrib.reduce_on_plateau()),
    "multi-steps": optax.MultiSteps(optax.adam(0.02), 2),
    "rprop": optax.rprop(0.01),
    "adagrad": optax.adagrad(3.0),
    "schedule-free": optax.contrib.schedule_free_adamw(0.02),
    "adafactor": optax.adafactor(0.05, min_dim_size_to_factor=8),
}


@pytest.mark.parametrize("name", quick(OPTIMISERS, "multi-steps", "schedule-free"))
def test_any_optimiser_learns_and_starts_a_replaced_atom_afresh(name):
    rule, X = jd.Gradient(OPTIMISERS[name]), signals(0, 1000)
    learner = jd.Alternating(jd.OMP(3), rule)
    start = unit(TRUTH + 0.06 * normal(1, 50, 20))
    start[1] = start[0]
    state, history = stream(learner, learner.init(start), [X[:512]])
    assert history.replaced.sum() == 1
    fresh = rule.init(state.dictionary)
    for kept, new in zip(*map(jax.tree.leaves, (state.memory, fresh)), strict=True):
        if kept.shape[-2:] == (50, 20):
            assert np.array_equal(kept[..., 1, :], new[..., 1, :])
    _, history = stream(learner, state, [X[:512], X[-512:]] * 20)
    assert history.loss[-1] < 0.6 * history.loss[2]
